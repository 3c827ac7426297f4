"""A slow transformer that picks a frame's first code, and a fast one that fills in the others. Both are GPTModels."""

import copy
from typing import Any

import torch
from torch import Tensor

from megaroll.base.options import Layout
from megaroll.base.rounding import round_up
from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import Embedding
from megaroll.models.parallel import collectives
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.speech.codec import Codec
from megaroll.ops.interface import Matrix


class SpeechModel(LanguageModel):
    """The slow transformer. The first pipeline stage has `codebook_embeddings`, and the last `audio_decoder`."""

    codec: Codec  # whole on every rank, and no part of the state dict

    def __init__(
        self, architecture: Architecture, config: Any, groups: Any, ranks: Ranks, device: torch.device, *more: Any
    ) -> None:
        super().__init__(architecture, config, groups, ranks, device, *more)
        assert architecture.speech is not None
        self.speech = speech = architecture.speech
        shards = collectives.size_of(groups.tp)
        if self.pre_process:
            rows = round_up(speech.num_codebooks * speech.codebook_size, shards)
            with compat.quietly(), torch.device("meta"):
                self.codebook_embeddings = Embedding(
                    rows, config.hidden_size, config=config, init_method=config.init_method, tp_group=groups.tp
                )
        if self.post_process:
            one_stage = copy.copy(groups)
            one_stage.pp = groups.cp  # this rank alone
            fast_config = transformer_config(speech.fast, Layout(tensor_parallel=shards), config.params_dtype)
            self.audio_decoder = LanguageModel(speech.fast, fast_config, one_stage, ranks, device)
        self.eval()

    def embed_frames(self, semantic_embeddings: Tensor, frames: Tensor) -> Tensor:
        """The first layer's input at audio positions, from their tokens' embeddings and `frames` [time, codebook]."""
        count = self.speech.num_codebooks
        size = self.speech.codebook_size
        rows = self.codebook_embeddings(frames + size * torch.arange(count, dtype=frames.dtype, device=frames.device))
        # Not `sum`, whose order depends on the number of frames.
        total = collectives.tree_sum([semantic_embeddings.float(), *rows.float().unbind(1)])
        return (total * (count + 1) ** -0.5).to(semantic_embeddings.dtype)

    def semantic_head(self) -> Matrix:
        """A copy of the output layer's rows for the tokens that can be sampled: the semantic ones, then the end token.

        All ranks of a TP group must call, and each gets the whole of it.
        """
        layer: Any = self.output_layer
        group = self.pg_collection.tp
        tokens = torch.tensor([*self.speech.semantic_tokens, self.speech.end_token], dtype=torch.int32)
        first = collectives.rank_in(group) * layer.output_size_per_partition
        rows = collectives.add_across(self.kernels.embed(layer.matrix, tokens.to(self.device), first), group)
        owner = layer if layer.weight is not None else self.embedding.word_embeddings
        head = self.kernels.empty_matrix(len(rows), self.config.hidden_size, owner.matrix_dtype)
        head.write(0, rows)
        return head
