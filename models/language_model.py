"""Megatron's GPTModel, built over our parts."""

from typing import Any

import torch
from torch import Tensor

from megaroll.models import collectives, compat
from megaroll.models.architecture import Architecture
from megaroll.models.attention import AttentionContext
from megaroll.models.linear import ColumnLinear, Embedding
from megaroll.models.ranks import Ranks
from megaroll.models.spec import block_spec
from megaroll.ops.backends import kernels_for


class LanguageModel(compat.GPTModel):
    """One rank's part of a model. It is built without weights; `weights.load` gives it them.

    A step calls `embed`, `run_layers` and `logits` in place of `forward`, which knows no per-token positions.
    """

    def __init__(
        self,
        architecture: Architecture,
        config: Any,
        groups: Any,
        ranks: Ranks,
        device: torch.device,
        end_tokens: tuple[int, ...] = (),
    ) -> None:
        stage, shards = collectives.rank_in(groups.pp), collectives.size_of(groups.tp)
        rows = -(-architecture.padded_vocab_size // shards) * shards
        with compat.quietly(), torch.device("meta"):
            super().__init__(
                config,
                block_spec(config, architecture.activation, stage),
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
        self.architecture, self.ranks, self.device, self.end_tokens = architecture, ranks, device, end_tokens
        self.kernels = kernels_for(device)
        self.activation_dtype = self.kernels.activation_dtype(config.params_dtype)
        self.first_layer: int = self.decoder.layers[0].layer_number - 1 if self.decoder.layers else 0
        self.eval()

    def setup_embeddings_and_output_layer(self) -> None:
        """Nothing to copy between stages: each reads a tied table for itself."""

    @property
    def kv_shape(self) -> tuple[int, int, int]:
        """The layers, query groups and head size of this rank's KV cache."""
        groups = max(1, self.config.num_query_groups // collectives.size_of(self.pg_collection.tp))
        return len(self.decoder.layers), groups, self.config.kv_channels

    def embed(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""
        return self.embedding(tokens[None], positions[None])[:, 0]

    def run_layers(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        """The general path: Megatron's own decoder, with the final norm on the last stage."""
        hidden = hidden[:, None]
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
        shards = collectives.gather(self.output_layer(hidden)[0], self.pg_collection.tp)
        return shards[0] if len(shards) == 1 else torch.cat(shards, dim=-1)
