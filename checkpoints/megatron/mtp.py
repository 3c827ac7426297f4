"""The tensors of multi-token prediction (MTP) layers, under Megatron's names."""

import re
from collections.abc import Mapping

from megaroll.checkpoints.lazy import LazyTensor
from megaroll.checkpoints.megatron import names

_IN_MTP = re.compile(r"(?:module\.|model\.|language_model\.)*mtp\.layers\.(\d+)\.(.+)")
_DECODER_LAYER = re.compile(r"^(transformer_layer|mtp_model_layer)\.")  # newer releases have the second name
_AS_DECODER = re.compile(r"^decoder\.layers\.(\d+)\.")


def normalize(tensors: Mapping[str, LazyTensor], num_experts: int = 0) -> dict[str, LazyTensor]:
    """Those that `names.normalize` drops, under the names of `tensor_shapes`."""
    own = {}
    of_decoder = {}
    for name, tensor in tensors.items():
        if not (found := _IN_MTP.fullmatch(name)) or names.is_harmless(found[2]):
            continue
        if _DECODER_LAYER.match(found[2]):
            of_decoder[_DECODER_LAYER.sub(f"decoder.layers.{found[1]}.", found[2])] = tensor
        else:
            own[f"mtp.layers.{found[1]}.{found[2]}"] = tensor
    return own | {from_decoder(name): tensor for name, tensor in names.normalize(of_decoder, num_experts).items()}


def from_decoder(name: str) -> str:
    """What a tensor of decoder layer K is called in MTP layer K."""
    return _AS_DECODER.sub(r"mtp.layers.\1.transformer_layer.", name)
