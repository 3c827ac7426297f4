"""Megatron's GPTModel, built over our parts."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base.rounding import round_up
from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.layers import rope
from megaroll.models.layers.attention import AttentionContext
from megaroll.models.layers.linear import ColumnLinear, Embedding
from megaroll.models.layers.spec import block_spec
from megaroll.models.parallel import collectives, mappings
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import CosSin

_rotations = functools.lru_cache(4)(rope.rotations)


class LanguageModel(compat.GPTModel):
    """One rank's part of a model. It is built without weights; `weights.load` gives it them.

    A step calls `embed`, `run_layers` and `logits` in place of `forward`, which knows no per-token positions.
    `chunks` lists this rank's layers in each virtual stage, for a model that follows a trainer's layout.
    """

    tokenizer: Any = None  # the checkpoint's, for a model in training
    image_settings: Any = None  # the checkpoint's, of its image processor
    chosen_dtype: torch.dtype | None = None  # None keeps the precision that weights come in
    placeholder_tokens: tuple[int, ...] = ()  # tokens that only mark the place of other embeddings, and are never drawn

    def __init__(
        self,
        architecture: Architecture,
        config: Any,
        groups: Any,
        ranks: Ranks,
        device: torch.device,
        end_tokens: tuple[int, ...] = (),
        chunks: Sequence[Sequence[int]] | None = None,
    ) -> None:
        stage, shards = collectives.rank_in(groups.pp), collectives.size_of(groups.tp)
        rows = round_up(architecture.padded_vocab_size, shards)
        layers = None if chunks is None else [layer for chunk in chunks for layer in chunk]
        with compat.quietly(), torch.device("meta"):
            super().__init__(
                config,
                block_spec(config, architecture.activation, stage, layers=layers),
                vocab_size=rows,
                max_sequence_length=architecture.max_positions,
                pre_process=stage == 0,
                post_process=stage == collectives.size_of(groups.pp) - 1,
                share_embeddings_and_output_weights=architecture.tied_embeddings,
                position_embedding_type="learned_absolute" if architecture.learned_positions else "none",
                pg_collection=groups,
            )
            # These two have no slot in a spec.
            shared = {"config": config, "init_method": config.init_method, "tp_group": groups.tp}
            if self.pre_process:
                self.embedding.word_embeddings = Embedding(rows, config.hidden_size, **shared)
            if self.post_process:
                tied = self.pre_process and architecture.tied_embeddings
                self.output_layer = ColumnLinear(
                    config.hidden_size, rows, bias=False, skip_weight_param_allocation=tied, **shared
                )
                self.output_layer.wide = True
                if tied:
                    self.embedding.word_embeddings.tied = True
        self.architecture, self.ranks, self.device, self.end_tokens = architecture, ranks, device, end_tokens
        self.kernels = kernels_for(device)
        self.activation_dtype = self.kernels.activation_dtype(config.params_dtype)
        self.first_layer: int = self.decoder.layers[0].layer_number - 1 if self.decoder.layers else 0
        # Before each of these layers (or after the last) the hidden states go round the other ranks.
        self.relays = list(itertools.accumulate(map(len, chunks[:-1]))) if chunks else []
        for index, layer in enumerate(self.decoder.layers):
            layer.self_attention.core_attention.skipped_layers = layer.layer_number - 1 - self.first_layer - index
        self.eval()

    def setup_embeddings_and_output_layer(self) -> None:
        """Nothing to copy between stages: each reads a tied table for itself."""

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """The layers, query groups and head size of this rank's KV cache."""
        groups = max(1, self.config.num_query_groups // collectives.size_of(self.pg_collection.tp))
        return len(self.decoder.layers), groups, self.config.kv_channels

    def rotations(self, length: int) -> CosSin | None:
        """For whole sequences of up to `length` tokens."""
        if (settings := self.architecture.rope) is None:
            return None
        return _rotations(settings, self.config.kv_channels, 1 << length.bit_length(), self.device)

    def forward(self, input_ids: Any, position_ids: Any, attention_mask: Any = None, **more: Any) -> Tensor:
        """Megatron's own, on [batch, length] tokens. Our attention applies RoPE, so it gets the table too."""
        length, count = input_ids.shape[::-1] if self.pre_process else self.decoder.input_tensor.shape[:2]
        sequences = WholeSequences.of_megatron(
            length, count, attention_mask, more.get("packed_seq_params"), self.rotations(length), self.device
        )
        if more.pop("runtime_gather_output", None) and self.post_process:
            return mappings.gather_from_region(
                super().forward(input_ids, position_ids, sequences, **more), self.pg_collection.tp, -1
            )
        return super().forward(input_ids, position_ids, sequences, **more)

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""
        return self.embedding(tokens[None], positions[None])[:, 0]

    def encode(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """The embeddings [length, hidden] for each source that a request brings. Here, they are the sources."""
        return [source.to(self.device, self.activation_dtype) for source in sources]

    def run_layers(self, hidden: Tensor, context: AttentionContext | WholeSequences) -> Tensor:
        """The general path: Megatron's own decoder, with the final norm on the last stage."""
        hidden = hidden[:, None]
        if self.relays:
            return self._run_chunks(hidden, context)[:, 0]
        self.set_input_tensor(hidden)
        try:
            return self.decoder(hidden, attention_mask=context)[:, 0]
        finally:
            self.set_input_tensor(None)

    def serve_experts(self) -> None:
        """Take part in a step of the replicas that share our experts, with no tokens of our own."""
        for layer in self.decoder.layers:
            if layer.is_moe_layer:
                layer.mlp(torch.empty(0, self.config.hidden_size, dtype=self.activation_dtype, device=self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the whole vocabulary, so that a softmax never depends on how it is sharded."""
        tied = self.embedding.word_embeddings.weight if self.output_layer.weight is None else None
        return mappings.gather_from_region(self.output_layer(hidden, tied)[0], self.pg_collection.tp, -1)

    def _run_chunks(self, hidden: Tensor, context: AttentionContext | WholeSequences) -> Tensor:
        stages, layers = self.pg_collection.pp, self.decoder.layers
        for chunk, (start, end) in enumerate(itertools.pairwise([0, *self.relays, len(layers)])):
            if chunk:
                hidden = mappings.receive(mappings.send_on(hidden, stages), hidden.shape, hidden.dtype, stages)
            for layer in layers[start:end]:
                hidden, _ = layer(hidden, attention_mask=context)
        return self.decoder.final_layernorm(hidden) if self.post_process else hidden
