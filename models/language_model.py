"""Megatron's GPTModel, built over our parts."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base.options import Precision
from megaroll.base.rounding import round_up
from megaroll.models import compat, state
from megaroll.models.architecture import Architecture
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.layers.activation import Function
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.decoder_layer import DecoderLayer, states_of
from megaroll.models.layers.linear import ColumnLinear, Embedding
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.layers.spec import decoder_spec
from megaroll.models.lora import active
from megaroll.models.mtp import MtpBlock
from megaroll.models.parallel import collectives, mappings
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.training import sequences
from megaroll.models.training.recomputation import recomputed
from megaroll.ops.backends import kernels_for


class OutputLayer(ColumnLinear):
    wide = True
    softcap: float | None = None

    def forward(self, x: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, None]:
        return self.capped(super().forward(x, weight)[0]), None

    def capped(self, logits: Tensor) -> Tensor:
        """`ops.head.Logits` records the same three steps."""
        if self.softcap is None:
            return logits
        return Function("tanh")(logits * (1 / self.softcap)) * self.softcap


class LanguageModel(compat.GPTModel):
    """One rank's part of a model. It is built without weights; `weights.load` gives it them.

    A step calls `embed`, `run_layers` and `logits` in place of `forward`, which knows no per-token positions.
    `chunks` lists this rank's layers in each virtual stage, for a model that follows a trainer's layout.
    """

    tokenizer: Any = None  # the checkpoint's, for a model in training
    generation_config: Mapping[str, Any] | None = None  # the checkpoint's, for a model in training
    unknown_settings: frozenset[str] = frozenset()  # the names that checkpoints have been warned about
    image_settings: Any = None  # the checkpoint's, of its image processor
    chosen_dtype: torch.dtype | None = None  # None keeps the precision that weights come in
    precision = Precision()  # see `set_precision`
    placeholder_tokens: tuple[int, ...] = ()  # they only mark the place of other embeddings, and are never sampled
    mrope_axes: Sequence[int] = ()  # under mRoPE, what each pair of channels turns with: 0 time, 1 row, 2 column

    def __init__(
        self,
        architecture: Architecture,
        config: compat.TransformerConfig,
        groups: compat.ProcessGroupCollection,
        ranks: Ranks,
        device: torch.device,
        end_tokens: tuple[int, ...] = (),
        chunks: Sequence[Sequence[int]] | None = None,
    ) -> None:
        stage = collectives.rank_in(groups.pp)
        rows = round_up(architecture.padded_vocab_size, collectives.size_of(groups.tp))
        layers = None if chunks is None else [layer for chunk in chunks for layer in chunk]
        with compat.quietly(), torch.device("meta"):
            super().__init__(
                config,
                decoder_spec(config, architecture, stage, layers),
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
                self.output_layer = OutputLayer(
                    config.hidden_size, rows, bias=False, skip_weight_param_allocation=tied, **shared
                )
                self.output_layer.softcap = architecture.final_logit_softcapping
                self.decoder.final_layernorm.logits_multiplier = 1 / architecture.logits_scaling
                if tied:
                    self.embedding.word_embeddings.tied = True
        self.architecture = architecture
        self.ranks = ranks
        self.device = device
        self.end_tokens = end_tokens
        self.kernels = kernels_for(device)
        self.activation_dtype = self.kernels.activation_dtype(config.params_dtype)
        # Before each of these layers (or after the last) the hidden states go round the other ranks.
        self.virtual_stage_starts = list(itertools.accumulate(map(len, chunks[:-1]))) if chunks else []
        self.mtp = MtpBlock(self, LanguageModel) if architecture.mtp_layers and self.post_process else None
        self.eval()

    def setup_embeddings_and_output_layer(self) -> None:
        """Nothing to copy between stages: each reads a tied table for itself."""

    @property
    def states(self) -> list[state.State]:
        return states_of(self.decoder.layers)

    @property
    def cache_bytes_per_token(self) -> int:
        """On this rank."""
        return state.bytes_per_token(self.states, self.kernels, self.activation_dtype)

    @property
    def state_bytes_per_slot(self) -> int:
        """Of one sequence's recurrent state, on this rank."""
        return state.bytes_per_slot(self.states)

    @property
    def attention_cores(self) -> list[CoreAttention]:
        return [module for module in self.decoder.modules() if isinstance(module, CoreAttention)]

    @property
    def ropes(self) -> list[RotaryEmbedding]:
        return [core.rope for core in self.attention_cores if core.rope is not None]

    @property
    def final_norm(self) -> Norm | None:
        """Only the last stage has it."""
        return self.decoder.final_layernorm if self.post_process else None

    def check_submodules(self) -> None:
        """Refuse a layer with a submodule that our executors would not run."""
        for module in self.modules():
            if isinstance(module, DecoderLayer):
                module.check_submodules()

    def forward(self, input_ids: Any, position_ids: Any, attention_mask: Any = None, **more: Any) -> Tensor:
        """Megatron's own, on [batch, length] tokens. Our output layer leaves gathering the logits to us."""
        gathers = more.pop("runtime_gather_output", None) and self.post_process
        with sequences.shared_by_layers():
            out = super().forward(input_ids, position_ids, attention_mask, **more)
        return mappings.gather_from_region(out, self.pg_collection.tp, -1) if gathers else out

    def sharded_state_dict(self, prefix: str = "", *args: Any, **kwargs: Any) -> Any:
        """Under the keys of a HybridModel, if the architecture is one's."""
        if not self.architecture.is_hybrid:
            return super().sharded_state_dict(prefix, *args, **kwargs)
        sharded = super(compat.GPTModel, self).sharded_state_dict(prefix, *args, **kwargs)
        compat.apply_prefix_mapping(sharded, {f"{prefix}decoder.final_layernorm.": f"{prefix}decoder.final_norm."})
        return sharded

    def embed(self, tokens: Tensor, position_ids: Tensor) -> Tensor:
        """[tokens] to [tokens, hidden]."""
        return self.embedding(tokens[None], position_ids[None])[:, 0]

    def encode(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """The embeddings [length, hidden] for each source that a request brings. Here, they are the sources."""
        return [source.to(self.device, self.activation_dtype) for source in sources]

    def split_deepstack(self, hidden: Tensor) -> tuple[Tensor, list[Tensor]]:
        """`encode` may give more than `hidden_size` numbers a token. The others are added after the first layers."""
        if hidden.shape[1] == self.config.hidden_size:
            return hidden, []
        first, *deepstack = (part.contiguous() for part in hidden.split(self.config.hidden_size, dim=1))
        return first, deepstack

    def run_layers(self, hidden: Tensor, executor: AutogradExecutor, recompute: bool = False) -> Tensor:
        """This rank's layers on [tokens, hidden size], with the final norm on the last stage. Differentiable."""
        hidden, deepstack = self.split_deepstack(hidden)
        hidden = hidden[:, None]  # Megatron's [length, batch, hidden size], as hooks on the modules expect
        layers = self.decoder.layers
        stages = self.pg_collection.pp
        for chunk, (start, end) in enumerate(itertools.pairwise([0, *self.virtual_stage_starts, len(layers)])):
            if chunk:
                hidden = mappings.receive(mappings.send_on(hidden, stages), hidden.shape, hidden.dtype, stages)
            for layer in layers[start:end]:
                run = functools.partial(_run_layer, layer, executor)
                hidden = recomputed(run, hidden, active.parameters_read_by(layer)) if recompute else run(hidden)
                if deepstack:
                    hidden = hidden + deepstack.pop(0)[:, None]
        return (hidden if self.final_norm is None else executor.norm(hidden, self.final_norm))[:, 0]

    def serve_experts(self) -> None:
        """Take part in a step of the replicas that share our experts, with no tokens of our own."""
        for layer in self.decoder.layers:
            if layer.is_moe_layer:
                layer.mlp(torch.empty(0, self.config.hidden_size, dtype=self.activation_dtype, device=self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        """Over the whole vocabulary, so that a softmax never depends on how it is sharded."""
        return mappings.gather_from_region(self.logits_shard(hidden), self.pg_collection.tp, -1)

    def logits_shard(self, hidden: Tensor) -> Tensor:
        """Over this rank's part of the vocabulary."""
        tied = self.embedding.word_embeddings.weight if self.output_layer.weight is None else None
        return self.output_layer(hidden, tied)[0]


def _run_layer(layer: DecoderLayer, executor: AutogradExecutor, hidden: Tensor) -> Tensor:
    return layer(hidden, executor=executor)[0]
