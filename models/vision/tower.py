"""Megatron's CLIPViTModel, built over our layers."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megaroll.models import compat
from megaroll.models.architecture import Vision
from megaroll.models.layers.core_attention import CoreAttention
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.spec import decoder_spec
from megaroll.models.training import autograd, live_matrices, sequences
from megaroll.ops.backends import kernels_for


class Tower(compat.CLIPViTModel):
    def __init__(
        self,
        vision: Vision,
        config: compat.TransformerConfig,
        groups: compat.ProcessGroupCollection,
        device: torch.device,
    ) -> None:
        rows, columns = vision.grid
        with _NotOnCuda():
            super().__init__(
                config,
                decoder_spec(config, vision.tower, 0),
                ln_pre_impl=Norm,
                ln_post_impl=Norm,
                add_class_token=vision.class_tokens > 0,
                class_token_len=vision.class_tokens,
                patch_dim=vision.patch_size,
                img_h=rows * vision.patch_size,
                img_w=columns * vision.patch_size,
                model_subtype=vision.kind,
                pg_collection=groups,
            )
        self.conv1: torch.nn.Module = _Patches(self.conv1)
        self.position_ids = torch.arange(vision.num_positions, device=device)[None]
        if not vision.final_norm:
            self.ln_post = None
        for module in self.modules():
            if isinstance(module, CoreAttention) and not vision.causal:
                module.full_length = vision.num_positions

    def forward(self, pixels: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        with sequences.shared_by_layers():
            return super().forward(pixels, attention_mask)

    def embed(self, pixels: Tensor) -> Tensor:
        """What `forward` gives its first layer, as [tiles * positions, hidden size]."""
        x = self.conv1(pixels).flatten(2).transpose(1, 2)
        if self.add_class_token:
            x = torch.cat([self.class_token.expand(len(x), -1, -1), x], dim=1)
        x = x + self.position_embeddings(self.position_ids)
        return (x if self.ln_pre is None else self.ln_pre(x)).flatten(0, 1)


class _NotOnCuda(TorchFunctionMode):
    """CLIPViTModel's constructor calls `.cuda()` on its position ids."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.cuda else function(*args, **kwargs or {})


class _Patches(torch.nn.Module):
    """The tower's convolution, which is one product with the flattened patches."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.weight = convolution.weight
        self.bias = convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        size = self.weight.shape[-1]
        kernels = kernels_for(pixels.device)
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()
        matrix = live_matrices.matrix_of(self.weight, False)
        out = autograd.linear(
            self.weight.flatten(1), self.bias, patches, lambda x: kernels.linear(x, matrix, self.bias)
        )
        return out.permute(0, 3, 1, 2)
