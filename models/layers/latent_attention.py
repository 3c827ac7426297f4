"""The multi-latent attention block, with the names of Megatron's MLASelfAttention, which needs Transformer Engine.

The cache holds a token's latent and its one RoPE key, in place of each head's key and value. So the up projection of
the keys is folded into the queries, and that of the values into the outputs, in prefill and training as in decode.
"""

import copy
from dataclasses import replace
from typing import Any, ClassVar

import torch.distributed as dist
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import CheckpointError
from megaroll.models import compat
from megaroll.models.architecture import Architecture
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.layers.block import Block, Shapes, linear_shapes, norm_shapes, under
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.latent_settings import Latent
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.parallel import collectives, mappings
from megaroll.models.state import PagedKV
from megaroll.models.training.sequences import WholeSequences
from megaroll.ops import interface
from megaroll.ops.interface import UNROUNDED, HeadRows, Operands


class DownProjection(ColumnLinear):
    """Whole on every TP rank, as under Transformer Engine. That saves a collective."""

    is_whole = True

    def __init__(self, inputs: int, outputs: int, *, tp_group: collectives.Group, **more: Any) -> None:
        super().__init__(inputs, outputs, tp_group=dist.ProcessGroup(dist.HashStore(), 0, 1), **more)
        self._copies = tp_group
        vars(self.weight)["tensor_model_parallel"] = False
        if self.config.perform_initialization and not self.config.use_cpu_initialization:
            self.config.init_method(self.weight)  # again, from the generator that the TP ranks have in common

    def sharded_state_dict(self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None) -> Any:
        groups = {"tp_group": self._copies, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        state = self.state_dict(keep_vars=True)
        return compat.make_sharded_tensors_for_checkpoint(state, prefix, {}, sharded_offsets, **groups)


class UpProjection(ColumnLinear):
    @property
    def operands(self) -> Operands:
        """Half of it is multiplied transposed, across the pairs and groups that rounding would make."""
        return UNROUNDED


class QueryNorm(Norm):
    """Trainers add up the TP ranks' gradients of whatever is called `q_layernorm`, and here each has all of it."""

    num_copies = 1

    def normalize(self, x: Tensor, settings: interface.Norm) -> Tensor:
        weight, bias = (
            None if each is None else mappings.scale_grad(each, 1 / self.num_copies)
            for each in (settings.weight, settings.bias)
        )
        return super().normalize(x, settings._replace(weight=weight, bias=bias))


class LatentAttention(compat.MegatronModule, Block):
    """A query head ends in RoPE's channels, and so does the down projection. An up head is a key, then a value."""

    settings = Latent
    tp_axes: ClassVar = {
        "linear_q_proj.weight": 0,
        "linear_q_up_proj.weight": 0,
        "linear_kv_up_proj.weight": 0,
        "linear_proj.weight": 1,
    }
    fused_norms: ClassVar = {
        "self_attention.linear_q_up_proj.layer_norm_": "self_attention.q_layernorm.",
        "self_attention.linear_kv_up_proj.layer_norm_": "self_attention.kv_layernorm.",
    }
    saved_unfused = True
    lora_targets: ClassVar = tuple(f"linear_{name}_proj" for name in ("q", "q_down", "q_up", "kv_down", "kv_up"))
    extra_modules = ("rotary_pos_emb",)  # which `Latent.copied` checks

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        sizes = architecture.mixer
        assert isinstance(sizes, Latent)
        if sizes.q_lora_rank is not None:
            checks.integer("q_lora_rank", sizes.q_lora_rank, 1, 2**31 - 1)
        checks.integer("kv_lora_rank", sizes.kv_lora_rank, 1, 2**31 - 1)
        checks.integer("v_head_dim", sizes.v_head_dim, 1, 2**31 - 1)
        if checks.integer("RoPE's channels", sizes.qk_pos_emb_head_dim, 2, architecture.kv_channels - 1) % 2:
            raise CheckpointError("RoPE has an odd number of channels; correct the model's settings.")
        if architecture.qk_layernorm:
            checks.number("attention_latent_norm_epsilon", sizes.attention_latent_norm_epsilon, 0)

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        sizes = architecture.mixer
        assert isinstance(sizes, Latent)
        hidden_size = architecture.hidden_size
        num_heads = architecture.num_attention_heads
        queries = num_heads * architecture.kv_channels
        keys_and_values = queries + num_heads * (sizes.v_head_dim - sizes.qk_pos_emb_head_dim)
        shapes: Shapes = {}
        if sizes.q_lora_rank is None:
            shapes["linear_q_proj.weight"] = (queries, hidden_size)
        else:
            shapes["linear_q_down_proj.weight"] = (sizes.q_lora_rank, hidden_size)
            shapes["linear_q_up_proj.weight"] = (queries, sizes.q_lora_rank)
        shapes["linear_kv_down_proj.weight"] = (sizes.kv_lora_rank + sizes.qk_pos_emb_head_dim, hidden_size)
        shapes["linear_kv_up_proj.weight"] = (keys_and_values, sizes.kv_lora_rank)
        for name, rank in (("q_layernorm", sizes.q_lora_rank), ("kv_layernorm", sizes.kv_lora_rank)):
            if architecture.qk_layernorm and rank:
                shapes |= under(name, norm_shapes(architecture.normalization, rank))
        if architecture.softmax_type == "learnable":
            shapes["core_attention.softmax_offset"] = (num_heads,)
        output = linear_shapes(hidden_size, num_heads * sizes.v_head_dim, architecture.add_bias_linear)
        return shapes | under("linear_proj", output)

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        return {"attention heads": architecture.num_attention_heads}

    def __init__(
        self,
        config: compat.TransformerConfig,
        *,
        layer_number: int,
        architecture: Architecture,
        pg_collection: compat.ProcessGroupCollection,
        **_: Any,
    ) -> None:
        super().__init__(config)
        sizes = architecture.mixer
        assert isinstance(sizes, Latent) and architecture.rope is not None
        self.tp_group = pg_collection.tp
        shapes = self.tensor_shapes(architecture)
        # With sequence parallelism the tokens are gathered on entry, so only the last layer runs with it.
        inner = copy.copy(config)
        inner.sequence_parallel = False

        def column(name: str, kind: type[ColumnLinear]) -> Any:
            if (shape := shapes.get(f"{name}.weight")) is None:
                return None
            return kind(*shape[::-1], config=inner, init_method=config.init_method, bias=False, tp_group=self.tp_group)

        def norm(name: str, kind: type[Norm]) -> Any:
            shape = shapes.get(f"{name}.weight")
            epsilon = sizes.attention_latent_norm_epsilon
            return None if shape is None or epsilon is None else kind(inner, shape[0], epsilon)

        self.linear_q_proj = column("linear_q_proj", ColumnLinear)
        self.linear_q_down_proj = column("linear_q_down_proj", DownProjection)
        self.q_layernorm = norm("q_layernorm", QueryNorm)
        self.linear_q_up_proj = column("linear_q_up_proj", ColumnLinear)
        self.linear_kv_down_proj = column("linear_kv_down_proj", DownProjection)
        self.kv_layernorm = norm("kv_layernorm", Norm)
        self.linear_kv_up_proj = column("linear_kv_up_proj", UpProjection)
        if self.q_layernorm is not None:
            self.q_layernorm.num_copies = collectives.size_of(self.tp_group)

        rope_size = sizes.qk_pos_emb_head_dim
        scale = architecture.softmax_scale or architecture.kv_channels**-0.5
        core = self.core_attention = CoreAttention(config, layer_number, scale, pg_collection)
        core.softcap = architecture.attn_logit_softcapping or 0.0
        core.rope = RotaryEmbedding(architecture.rope, rope_size)
        rank = sizes.kv_lora_rank
        core.state = replace(core.state, num_groups=1, key_size=rank + rope_size, value_size=rank, values_in_keys=True)
        plain_size = architecture.kv_channels - rope_size
        self.linear_kv_up_proj.head_parts = (
            HeadRows(core.num_heads, range(plain_size), transposed=True, passed=rope_size),
            HeadRows(core.num_heads, range(plain_size, plain_size + sizes.v_head_dim)),
        )
        self.linear_proj = RowLinear(
            *shapes["linear_proj.weight"][::-1],
            config=config,
            init_method=config.output_layer_init_method,
            bias=architecture.add_bias_linear,
            input_is_parallel=True,
            skip_bias_add=True,
            tp_group=self.tp_group,
        )

    @property
    def state(self) -> PagedKV:
        return self.core_attention.state

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        return ex.row_linear(self._attend(ex, x), self.linear_proj)

    def forward(
        self, hidden_states: Tensor, attention_mask: Tensor | None = None, *, packed_seq_params: Any = None, **_: Any
    ) -> tuple[Tensor, Tensor | None]:
        """For Megatron's own layer. As in its module, a token's position is its index in its sequence."""
        if self.config.sequence_parallel:
            hidden_states = mappings.gather_from_region(hidden_states, self.tp_group, 0)
        length, batch_size, _size = hidden_states.shape
        device = hidden_states.device
        sequences = WholeSequences.of_megatron(length, batch_size, attention_mask, packed_seq_params, device)
        return self.linear_proj(self._attend(AutogradExecutor(sequences), hidden_states))

    def _attend(self, ex: Executor[Value], x: Value) -> Value:
        if self.linear_q_proj is not None:
            queries = ex.column_linear(x, self.linear_q_proj)
        else:
            queries = ex.column_linear(x, self.linear_q_down_proj)
            if self.q_layernorm is not None:
                queries = ex.norm(queries, self.q_layernorm)
            queries = ex.column_linear(queries, self.linear_q_up_proj)
        keys = ex.column_linear(x, self.linear_kv_down_proj)
        return ex.latent_attention(queries, keys, self.core_attention, self.kv_layernorm, self.linear_kv_up_proj)
