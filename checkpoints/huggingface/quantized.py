"""Released weights in FP8 blocks and MXFP4, as plain tensors that are expanded when a part is read."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base import checks
from megaroll.base.errors import CheckpointError, UnsupportedError
from megaroll.base.rounding import cdiv
from megaroll.checkpoints.lazy import Index, LazyTensor, View

KEY = "quantization_config"
_FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # the fourth bit is the sign
_MX_BLOCK = 32


def without_quantization(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The config of the expanded model. Raises for a method that `expanded` does not know."""
    if given := settings.get(KEY):
        method = given.get("quant_method") if isinstance(given, Mapping) else given
        if not isinstance(given, Mapping) or method not in ("fp8", "mxfp4"):
            raise UnsupportedError(
                f"{KEY} with quant_method={method!r:.40} is not supported, only fp8 and mxfp4; "
                "use the unquantized model."
            )
        if method == "fp8":
            _block_size(given)
    return {name: value for name, value in settings.items() if name != KEY}


def expanded(tensors: Mapping[str, LazyTensor], settings: Mapping[str, Any], dtype: Any) -> dict[str, LazyTensor]:
    """`tensors` as the unquantized model stores them. `settings` are config.json's, and `dtype` is its config's."""
    given, result = settings.get(KEY) or {}, dict(tensors)
    if given.get("quant_method") == "fp8":
        dtype = dtype if dtype in (torch.float16, torch.float32) else torch.bfloat16
        for name in [name for name in tensors if f"{name}_scale_inv" in tensors]:
            result[name] = _of_fp8(name, tensors[name], result.pop(f"{name}_scale_inv"), _block_size(given), dtype)
            # Activations are not quantized here.
            result.pop(f"{name.removesuffix('weight')}activation_scale", None)
    elif given.get("quant_method") == "mxfp4":
        dtype = dtype if dtype == torch.float32 else torch.bfloat16  # float16 lacks the range
        for name in [name.removesuffix("_blocks") for name in tensors if name.endswith("_blocks")]:
            if f"{name}_scales" in tensors:
                result[name] = _of_mxfp4(name, result.pop(f"{name}_blocks"), result.pop(f"{name}_scales"), dtype)
    return result


def _block_size(given: Mapping[str, Any]) -> tuple[int, int]:
    size = given.get("weight_block_size")
    if not isinstance(size, list) or len(size) != 2:
        raise UnsupportedError(
            f"{KEY} with weight_block_size={size!r:.40} is not supported; use FP8 in blocks, or the unquantized model."
        )
    return checks.integer("weight_block_size", size[0], 1, 1 << 20), checks.integer(
        "weight_block_size", size[1], 1, 1 << 20
    )


def _of_fp8(
    name: str, values: LazyTensor, scales: LazyTensor, block: tuple[int, int], dtype: torch.dtype
) -> LazyTensor:
    """Each block of the last two axes is multiplied by its scale. Those at the edges may be partial."""
    if values.dtype not in _FP8 or scales.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise UnsupportedError(
            f"{name} is stored as {values.dtype} with scales of {scales.dtype}, which is not FP8 in blocks; "
            "use the unquantized model."
        )
    sides = (1,) * (len(values.shape) - 2) + block
    if len(values.shape) < 2 or scales.shape != tuple(map(cdiv, values.shape, sides)):
        raise CheckpointError(
            f"{name} is {list(values.shape)} and its scales {list(scales.shape)}, which does not fit "
            f"weight_block_size={list(block)}; copy the model again."
        )

    def fill(out: Tensor, start: Index) -> None:
        first = [at // side for at, side in zip(start, sides, strict=True)]
        ends = [cdiv(at + size, side) for at, size, side in zip(start, out.shape, sides, strict=True)]
        factors = _box(scales, first, [end - at for at, end in zip(first, ends, strict=True)]).float()
        for axis in (-1, -2):
            places = torch.arange(start[axis], start[axis] + out.shape[axis], device="cpu")
            factors = factors.index_select(axis, places // sides[axis] - first[axis])
        out.copy_(_box(values, start, out.shape).float().mul_(factors).to(dtype))

    return View(values.shape, dtype, fill)


def _of_mxfp4(name: str, blocks: LazyTensor, scales: LazyTensor, dtype: torch.dtype) -> LazyTensor:
    """`blocks` are [experts, outputs, blocks, bytes], a byte's low half first. The result has its inputs first."""
    are_bytes = blocks.dtype == scales.dtype == torch.uint8
    if not are_bytes or len(scales.shape) != 3 or blocks.shape != (*scales.shape, _MX_BLOCK // 2):
        raise CheckpointError(
            f"{name} has blocks of {list(blocks.shape)} in {blocks.dtype} and scales of {list(scales.shape)} in "
            f"{scales.dtype}, which is not MXFP4; copy the model again."
        )
    numbers = torch.tensor([*_E2M1, *(-number for number in _E2M1)], dtype=torch.float32, device="cpu")
    pairs = torch.stack([numbers.repeat(16), numbers.repeat_interleave(16)], dim=1)  # by byte

    def fill(out: Tensor, start: Index) -> None:
        (expert, first_input, output), (experts, inputs, outputs) = start, out.shape
        first, skipped = divmod(first_input, _MX_BLOCK)
        corner, size = (expert, output, first), (experts, outputs, cdiv(skipped + inputs, _MX_BLOCK))
        codes = _box(blocks, (*corner, 0), (*size, _MX_BLOCK // 2))
        values = pairs.index_select(0, codes.flatten().int()).view(*size, _MX_BLOCK)
        values *= torch.exp2(_box(scales, corner, size).float() - 127)[..., None]
        out.copy_(values.flatten(2)[..., skipped : skipped + inputs].mT.to(dtype))

    experts, outputs, count = scales.shape
    return View((experts, count * _MX_BLOCK, outputs), dtype, fill)


def _box(tensor: LazyTensor, start: Sequence[int], size: Sequence[int]) -> Tensor:
    out = torch.empty(tuple(size), dtype=tensor.dtype, device="cpu")
    if out.numel():
        tensor.fill(out, tuple(start))
    return out
