"""Which parts of a model follow `compute_dtype` and `quantization`."""

from dataclasses import asdict, replace

import torch

from megaroll.base.errors import InvalidInputError, UnsupportedError
from megaroll.base.options import Precision
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.linear import ColumnLinear, RowLinear, WholeLinear
from megaroll.ops.backends import uses_triton


def weight_dtype(precision: Precision, device: torch.device, chosen: torch.dtype | None) -> torch.dtype | None:
    """What the weights are loaded in, if not as stored. A GPU computes in its weights' precision."""
    if chosen is None and uses_triton(device) and precision.compute_dtype != "auto":
        return getattr(torch, precision.compute_dtype)
    return chosen


def set_precision(model: LanguageModel, precision: Precision) -> None:
    """Call it before the model has matrices or a stage.

    Routers, norms, adapters and an embedding table that is only looked up stay float32, and images are not quantized.
    """
    if uses_triton(model.device):
        _check_for_gpu(precision, model.activation_dtype)
    elif precision != model.precision:
        rounded = "bfloat16" if precision.compute_dtype == "bfloat16" else None
        for name, module in model.named_modules():
            if isinstance(module, ColumnLinear | RowLinear | WholeLinear):
                module.operand_precision = rounded if name.startswith("vision_") else precision.quantization or rounded
            if isinstance(module, CoreAttention):
                module.state = replace(module.state, dtype=torch.bfloat16 if rounded else None)
            # A tied table is the output layer's matrix. A first stage of several must read the same values.
            if isinstance(module, LanguageModel) and module.pre_process and module.architecture.tied_embeddings:
                module.embedding.word_embeddings.operand_precision = precision.quantization or rounded
    model.precision = precision


def check_precision(model: LanguageModel, chosen: Precision) -> None:
    """For an engine on a model that is already built."""
    actual = asdict(model.precision)
    if actual["compute_dtype"] == "auto":  # on a GPU that may be float16, which is no option
        actual["compute_dtype"] = str(model.activation_dtype).removeprefix("torch.")
    for name, value in asdict(chosen).items():
        if value not in ("auto", None, actual[name]):
            raise InvalidInputError(
                f"This model was not loaded with {name}={value!r}; pass that to megaroll.load or megaroll.attach."
            )


def _check_for_gpu(precision: Precision, weights: torch.dtype) -> None:
    if precision.quantization is not None:
        raise UnsupportedError(f"quantization={precision.quantization!r} runs only on a CPU; leave it out.")
    if precision.compute_dtype not in ("auto", name := str(weights).removeprefix("torch.")):
        raise UnsupportedError(
            f"A GPU computes in the weights' precision, which is {name}, not {precision.compute_dtype}; "
            "leave compute_dtype out, or give the weights that precision."
        )
