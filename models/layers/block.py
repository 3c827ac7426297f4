"""What a block of a decoder layer says about itself."""

from typing import ClassVar

from megaroll.models.architecture import Architecture, MixerSettings
from megaroll.models.executors.protocol import Executor, Value
from megaroll.models.state import State

Shapes = dict[str, tuple[int, ...]]


class Block:
    """Mixed into the module that is a layer's mixer, such as attention, or its MLP. `registry.BLOCKS` names them.

    The layer builds one as `cls(config, layer_number=..., architecture=..., pg_collection=...)`, and newer releases
    of Megatron add keywords of their own. `config` is the TransformerConfig, and `layer_number` counts from 1.
    Our models run a block's `emit`. The `forward` that it may inherit from Megatron runs only under `rl.layer_spec`.
    """

    settings: ClassVar[type[MixerSettings] | None] = None  # the class of `Architecture.mixer`, if it reads that
    # The axis along which TP shards a tensor, by the last two or three parts of its name. Others are whole.
    tp_axes: ClassVar[dict[str, int]] = {}
    # Of a mixer: other prefixes in its layer, and ours for each. Transformer Engine fuses a norm into a linear layer.
    fused_norms: ClassVar[dict[str, str]] = {}
    other_names: ClassVar[dict[str, str]] = {}  # these are only read
    saved_unfused: ClassVar[bool] = False  # whether Megatron's local spec saves that layer's norms under our names
    saved_as: ClassVar[str] = "self_attention."
    lora_targets: ClassVar[tuple[str, ...]] = ()  # its own kinds of linear layer that take adapters
    extra_modules: ClassVar[tuple[str, ...]] = ()  # those of Megatron's module whose work ours does without them

    @classmethod
    def check(cls, architecture: Architecture) -> None:
        """Refuse settings that it cannot run, and numbers that no model has."""

    @classmethod
    def tensor_shapes(cls, architecture: Architecture) -> Shapes:
        """Each stored tensor's name within the block, and its unsharded shape."""
        raise NotImplementedError

    @classmethod
    def sharded_sizes(cls, architecture: Architecture, tp: int) -> dict[str, int]:
        """The sizes that `tp` must divide, by what an error calls them."""
        return {}

    @classmethod
    def stored_parts(cls, architecture: Architecture) -> dict[str, dict[str, int]]:
        """For a tensor whose parts TP shards one by one: the name and the unsharded rows of each.

        The module that holds it has this rank's rows of each in `tp_parts`.
        """
        return {}

    @property
    def state(self) -> State | None:
        """What the block keeps of earlier tokens, on this rank."""
        return None

    def emit(self, ex: Executor[Value], x: Value) -> Value:
        """The block's arithmetic, from the normalized hidden states to the branch that joins the residual."""
        raise NotImplementedError


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def linear_shapes(outputs: int, inputs: int, bias: bool) -> Shapes:
    return {"weight": (outputs, inputs), "bias": (outputs,)} if bias else {"weight": (outputs, inputs)}


def norm_shapes(normalization: str, size: int) -> Shapes:
    return {"weight": (size,), "bias": (size,)} if normalization == "LayerNorm" else {"weight": (size,)}
