"""The decoder layer, described once. Every executor runs this description, for language models and vision towers."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor

from megaroll.base.errors import InvalidInputError
from megaroll.models import compat, foreign_code
from megaroll.models.architecture import Architecture, LayerBlocks
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.executors.tracing import ModuleTracer, is_identity, unknown_submodule
from megaroll.models.layers.block import Block, Shapes, norm_shapes, under
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.registry import BLOCKS
from megaroll.models.state import State
from megaroll.models.training.sequences import WholeSequences


def decoder_layer(
    ex: Executor[Value], layer: "DecoderLayer", branch: Value, residual: Value | None
) -> tuple[Value, Value | None]:
    """The hidden states are `branch + residual`, going in and coming out. Leaving the sum open lets it fuse."""
    branch = _scaled(ex, branch, layer.input_multiplier)
    for norm, block in layer.sublayers:
        residual, x = ex.add_norm(branch, residual, norm)
        branch = block.emit(ex, x)
        del x  # the CPU executor reuses the buffer of a value that nothing refers to
        if (post_norm := layer.norm_after(block)) is not None:
            branch = ex.norm(branch, post_norm)
        branch = _scaled(ex, branch, layer.residual_multiplier)
    return branch, residual


def decoder_stack(
    ex: Executor[Value],
    layers: Iterable["DecoderLayer"],
    hidden: Value,
    final_norm: Norm | None,
    deepstack: Sequence[Value] = (),
) -> Value:
    """`deepstack[k]` holds image features that are added after layer k."""
    branch = hidden
    residual = None
    for index, layer in enumerate(layers):
        branch, residual = decoder_layer(ex, layer, branch, residual)
        if index < len(deepstack):
            residual = ex.add(branch, residual)
            branch = deepstack[index]
    if final_norm is None:
        return ex.add(branch, residual)
    assert not isinstance(ex, AutogradExecutor), "it would call the norm, whose `forward` has the multiplier too"
    return _scaled(ex, ex.add_norm(branch, residual, final_norm)[1], final_norm.logits_multiplier)


def _scaled(ex: Executor[Value], x: Value, factor: float) -> Value:
    return x if factor == 1 else ex.scale(x, factor)


def states_of(layers: Iterable["DecoderLayer"]) -> list[State]:
    """What their blocks keep of earlier tokens, in the order in which they run."""
    return [block.state for layer in layers for _, block in layer.sublayers if block.state is not None]


def layer_shapes(architecture: Architecture, blocks: LayerBlocks) -> Shapes:
    """The stored tensors of a layer."""
    norm = norm_shapes(architecture.normalization, architecture.hidden_size)
    post_norm = norm if architecture.post_norms else {}
    shapes: Shapes = {}
    if blocks.mixer is not None:
        shapes |= under("input_layernorm", norm)
        shapes |= under("self_attention", BLOCKS[blocks.mixer].tensor_shapes(architecture))
        shapes |= under("post_self_attn_layernorm", post_norm)
    if blocks.mlp is not None:
        shapes |= under("pre_mlp_layernorm", norm)
        shapes |= under("mlp", BLOCKS[blocks.mlp].tensor_shapes(architecture))
        shapes |= under("post_mlp_layernorm", post_norm)
    return shapes


class MegatronLayer(compat.TransformerLayer):
    """Our blocks under Megatron's own forward pass, which applies a trainer's RoPE, dropout and recomputation.

    `rl.layer_spec` puts it in an unmodified GPTModel.
    """

    def __init__(self, config: compat.TransformerConfig, *, architecture: Architecture, **more: Any) -> None:
        super().__init__(config, **more)
        mixer, mlp = architecture.blocks_of(self.layer_number - 1)
        if mixer is not None and not isinstance(self.self_attention, BLOCKS[mixer]):
            raise InvalidInputError(
                "This spec was made for another stage's layers; call rl.layer_spec for each, with its vp_stage."
            )
        # Not through the spec: releases differ in the MLP specs that they take, and in the groups that they pass on.
        if mlp is not None:
            self.mlp = compat.build_module(
                BLOCKS[mlp],
                config,
                layer_number=self.layer_number,
                architecture=architecture,
                pg_collection=self.pg_collection,
            )
            self.is_moe_layer = isinstance(self.mlp, compat.MoELayer)


class DecoderLayer(MegatronLayer):
    """A layer of our own models. Its forward pass is `decoder_layer`."""

    def __init__(
        self,
        config: compat.TransformerConfig,
        *,
        architecture: Architecture,
        layer_number: int,
        number_in_stage: int,
        **more: Any,
    ) -> None:
        # Megatron numbers a stage's layers consecutively, which those of several virtual stages are not.
        super().__init__(config, architecture=architecture, layer_number=number_in_stage, **more)
        # The first layer has no residual yet, so its branch is the embeddings.
        self.input_multiplier = architecture.embedding_multiplier if self.layer_number == 1 else 1.0
        self.residual_multiplier = architecture.residual_multiplier

        def post_norm(block: object) -> Norm | None:
            has_one = architecture.post_norms and isinstance(block, Block)
            epsilon = architecture.post_norm_epsilon or config.layernorm_epsilon
            return Norm(config, config.hidden_size, epsilon) if has_one else None

        # megatron-core has no slot for sandwich norms. These are the names of slime's patch.
        self.post_self_attn_layernorm = post_norm(self.self_attention)
        self.post_mlp_layernorm = post_norm(self.mlp)

    def norm_after(self, block: Block) -> Norm | None:
        return self.post_mlp_layernorm if block is self.mlp else self.post_self_attn_layernorm

    @property
    def sublayers(self) -> list[tuple[Norm, Block]]:
        """The mixer and the MLP, each with the norm before it. Either may be absent."""
        pairs = (self.input_layernorm, self.self_attention), (self.pre_mlp_layernorm, self.mlp)
        return [(norm, block) for norm, block in pairs if isinstance(block, Block)]

    def check_submodules(self, calls_modules: bool = False) -> None:
        """Refuse a submodule that `decoder_layer` would skip, or whose own code the executor would not run.

        An executor that `calls_modules` runs any linear layer or norm, but like the others only a block's `emit`.
        """
        path = f"decoder.layers.{self.layer_number - 1}"
        for name in ("self_attention", "mlp"):
            block = getattr(self, name)
            if not isinstance(block, Block) and not is_identity(block):
                raise unknown_submodule(f"{path}.{name}", block)
            foreign_code.check_module(getattr(self, name), f"{path}.{name}")
        tracer = ModuleTracer(calls_modules)
        decoder_layer(tracer, self, None, None)
        tracer.check(self, path)
        for holder in getattr(self.self_attention, "weight_holders", ()):
            foreign_code.check_module(holder, f"{path}.self_attention")

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        *,
        executor: AutogradExecutor | None = None,
        packed_seq_params: Any = None,
        **_: Any,
    ) -> tuple[Tensor, None]:
        """Megatron's TransformerBlock passes [length, batch, hidden size] with a mask, and no executor."""
        self.check_submodules(calls_modules=True)
        if executor is None:
            length, batch_size, _size = hidden_states.shape
            device = hidden_states.device
            executor = AutogradExecutor(
                WholeSequences.of_megatron(length, batch_size, attention_mask, packed_seq_params, device)
            )
        return decoder_stack(executor, [self], hidden_states, None), None
