"""The many spellings of Megatron's tensors, brought to those of `tensor_shapes`."""

import re
from collections.abc import Iterable, Iterator, Mapping

from megaroll.base.errors import CheckpointError
from megaroll.checkpoints.lazy import LazyTensor, concatenate
from megaroll.models.layers.block import Block
from megaroll.models.layers.recurrent import DeltaNetMixer, MambaMixer
from megaroll.models.layers.registry import BLOCKS

Named = Iterator[tuple[str, LazyTensor]]

_FUSED_NORMS = {
    "mlp.linear_fc1.layer_norm_": "pre_mlp_layernorm.",
    "encoder.linear_fc1.layer_norm_": "encoder.linear_fc1.layer_norm.",  # a vision projector's
    "encoder.layer_norm_": "encoder.layer_norm.",
}
# What Megatron-Bridge calls sandwich norms.
_POST_NORMS = {
    "self_attention.linear_proj.post_layernorm.": "post_self_attn_layernorm.",
    "mlp.linear_fc2.post_layernorm.": "post_mlp_layernorm.",
}
LAYER = re.compile(r"(?<=^decoder\.layers\.)\d+")
EXPERT = re.compile(r"(?<=\.local_experts\.)\d+")
_WRAPPERS = re.compile(r"^(module\.|model\.|language_model\.)+")
_HARMLESS = re.compile(
    r"^(chained_\d+\.)?optimizer[._]|^(rng_state|rerun_state_machine)"
    r"|_extra_state|\.(inv_freq|local_tokens_per_expert|global_tokens_per_expert|ga_steps)$"
)
_STACKED_LAYERS = re.compile(r"((?:vision_model\.)?decoder\.(?:layers|deepstack_merger_list))\.(\D.*)")
_EXPERTS = re.compile(r"(.*\.mlp\.experts)\.(?:experts\.)?(?:(\d+)\.)?(linear_fc[12]\.[a-z_]+)(\d+)?")
# What a HybridModel calls these, and slime its delta net's norm.
_OTHER_SPELLINGS = [
    (re.compile(theirs), ours)
    for theirs, ours in {
        r"^decoder\.final_norm\.": "decoder.final_layernorm.",
        r"^(decoder\.layers\.\d+)\.mixer\.": r"\1.self_attention.",
        r"^(decoder\.layers\.\d+)\.(norm|self_attention\.input_layernorm)\.": r"\1.input_layernorm.",
        r"\.conv1d_(weight|bias)": r".conv1d.\1",
    }.items()
]
# A distributed checkpoint has each part of a recurrent block's fused tensors under a key of its own.
_PARTS = [
    (module, names)
    for mixer in (DeltaNetMixer, MambaMixer)
    for module, names in ((".in_proj.", mixer.projected_names), (".conv1d.", mixer.convolved_names))
]
_GROUPED_GEMM = re.compile(r"(.*\.mlp\.experts)\.weight([12])")


def normalize(tensors: Mapping[str, LazyTensor], num_experts: int = 0) -> dict[str, LazyTensor]:
    """Accepts local and Transformer Engine names, stacked layers and every grouping of experts.

    What does not shape the output is dropped; see `mtp.py`. Layers and experts keep the numbers that
    they came with. `num_experts` is how many a layer has among `tensors`.
    """
    named: Named = ((_WRAPPERS.sub("", name), tensor) for name, tensor in tensors.items())
    named = ((name, tensor) for name, tensor in named if not (is_harmless(name) or name.startswith("mtp.")))
    prefixes = fused_norms() | _POST_NORMS
    for block in BLOCKS.values():
        prefixes |= block.other_names
    result = {}
    for name, tensor in _single_experts(_single_layers(named), num_experts):
        for pattern, ours in _OTHER_SPELLINGS:
            name = pattern.sub(ours, name)
        for theirs, local in prefixes.items():
            name = name.replace(theirs, local)
        result[name] = tensor
    # A checkpoint with singleton shards keeps a gated layer's gate in weight_w, and its up rows in weight_v.
    for gate in [name for name in result if name.endswith("_w") and name[:-1] + "v" in result]:
        result[gate[:-2]] = concatenate([result.pop(gate), result.pop(gate[:-1] + "v")])
    for module, parts in _PARTS:
        for whole in [name.rpartition(".")[0] for name in result if name.endswith(f".{parts[0]}") and module in name]:
            if all(f"{whole}.{part}" in result for part in parts):
                result[whole] = concatenate([result.pop(f"{whole}.{part}") for part in parts])
    return result


def fused_norms(blocks: Iterable[type[Block]] = BLOCKS.values()) -> dict[str, str]:
    """Transformer Engine fuses a norm into the linear layer after it: its prefixes, and ours."""
    return _FUSED_NORMS | {fused: ours for block in blocks for fused, ours in block.fused_norms.items()}


def is_harmless(name: str) -> bool:
    """Whether a stored entry is known to have no bearing on the next token."""
    return bool(_HARMLESS.search(_WRAPPERS.sub("", name)))


def is_mtp(name: str) -> bool:
    return _WRAPPERS.sub("", name).startswith("mtp.")


def renumbered(name: str, number: re.Pattern[str], offset: int) -> str:
    """`name` with `offset` added to its LAYER or its EXPERT."""
    return number.sub(lambda found: str(int(found[0]) + offset), name)


def _single_layers(named: Named) -> Named:
    for name, tensor in named:
        if (stacked := _STACKED_LAYERS.fullmatch(name)) and len(tensor.shape) > 1:
            yield from ((f"{stacked[1]}.{layer}.{stacked[2]}", part) for layer, part in enumerate(tensor.unbind()))
        else:
            yield name, tensor


def _single_experts(named: Named, num_experts: int) -> Named:
    for name, tensor in named:
        if found := _EXPERTS.fullmatch(name):
            root, number, leaf = found[1], found[2] or found[4], found[3]
            parts = {int(number): tensor} if number else dict(enumerate(tensor.unbind()))
        elif num_experts and (found := _GROUPED_GEMM.fullmatch(name)):
            root, leaf = found[1], f"linear_fc{found[2]}.weight"
            parts = dict(enumerate(_ungroup(tensor, found[2] == "1", num_experts)))
        else:
            yield name, tensor
            continue
        yield from ((f"{root}.local_experts.{expert}.{leaf}", part) for expert, part in parts.items())


def _ungroup(tensor: LazyTensor, first: bool, num_experts: int) -> list[LazyTensor]:
    """Whatever its shape says, GroupedMLP's memory is one expert after another, each with its inputs first."""
    rows, columns = tensor.shape
    if (columns if first else rows) % num_experts:
        raise CheckpointError(f"Grouped weights of shape {list(tensor.shape)} do not hold {num_experts} experts.")
    shape = (rows, columns // num_experts) if first else (rows // num_experts, columns)
    return [expert.transposed() for expert in tensor.reshaped((num_experts, *shape)).unbind()]
