"""A language model that also holds Megatron's CLIPViTModel and MultimodalProjector, built over our parts."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from megaroll.base.options import Layout
from megaroll.models import compat
from megaroll.models.architecture import Architecture, Vision
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Function, Norm
from megaroll.models.layers.spec import Layer, block_spec
from megaroll.models.parallel import collectives, mappings
from megaroll.models.training import autograd, live_matrices
from megaroll.models.training.sequences import WholeSequences
from megaroll.models.vision.cpu_tower import FusedTile
from megaroll.ops.backends import kernels_for, uses_triton
from megaroll.ops.interface import Softmax

_GPU_ROWS = 8192  # patches in one pass of the tower


class VisionLanguageModel(LanguageModel):
    """The first pipeline stage has `vision_model` and `vision_projection`, named as in Megatron's LLaVAModel."""

    def __init__(self, architecture: Architecture, config: Any, groups: Any, *more: Any) -> None:
        super().__init__(architecture, config, groups, *more)
        assert architecture.vision is not None
        self.vision = vision = architecture.vision
        self.placeholder_tokens = (vision.image_token,)
        if self.pre_process:
            layout = Layout(tensor_parallel=collectives.size_of(groups.tp))
            tower_config = transformer_config(vision.tower, layout, config.params_dtype)
            with compat.quietly(), torch.device("meta"):
                self.vision_model = Tower(vision, tower_config, groups, self.device)
                self.vision_projection = _projector(vision, architecture.hidden_size, tower_config, groups)
        self.eval()

    def encode(self, sources: Sequence[Tensor]) -> list[Tensor]:
        """The embeddings of each tile [3, height, width]. They are differentiable in a model that is being trained."""
        vision, embeddings = self.vision, list[Tensor]()
        count = max(1, _GPU_ROWS // vision.num_positions) if uses_triton(self.device) else 1
        fused = FusedTile(self.vision_model, not vision.causal) if sources and self._can_fuse else None
        for first in range(0, len(sources), count):
            pixels = torch.stack(list(sources[first : first + count])).to(self.device, self.activation_dtype)
            way = fused or _WholeTiles(vision, len(pixels), self.device)
            features = _shuffled(self.vision_model(pixels, way)[:, vision.dropped_tokens :], vision)
            embeddings += self.vision_projection(features).unbind()
        return embeddings

    @property
    def _can_fuse(self) -> bool:
        attention = self.vision_model.decoder.layers[0].self_attention
        packed = attention.linear_qkv.matrix is not None
        return packed and not uses_triton(self.device) and not attention.shares_groups


def model_class(architecture: Architecture) -> type[LanguageModel]:
    return LanguageModel if architecture.vision is None else VisionLanguageModel


class Tower(compat.CLIPViTModel):
    def __init__(self, vision: Vision, config: Any, groups: Any, device: torch.device) -> None:
        spec, (rows, columns) = block_spec(config, vision.tower.activation, 0), vision.grid
        for layer in spec.layer_specs:
            layer.module = _TowerLayer
        with _NotOnCuda():
            super().__init__(
                config,
                spec,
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


class _NotOnCuda(TorchFunctionMode):
    """CLIPViTModel's constructor calls `.cuda()` on its position ids."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if function is Tensor.cuda else function(*args, **kwargs or {})


class _Patches(torch.nn.Module):
    """The tower's convolution, which is one product with the flattened patches."""

    def __init__(self, convolution: Any) -> None:
        super().__init__()
        self.weight, self.bias = convolution.weight, convolution.bias

    def forward(self, pixels: Tensor) -> Tensor:
        size, kernels = self.weight.shape[-1], kernels_for(pixels.device)
        patches = pixels.unfold(2, size, size).unfold(3, size, size).permute(0, 2, 3, 1, 4, 5).flatten(3).contiguous()
        matrix = live_matrices.matrix_of(self.weight, False)
        out = autograd.linear(
            self.weight.flatten(1), self.bias, patches, lambda x: kernels.linear(x, matrix, self.bias)
        )
        return out.permute(0, 3, 1, 2)


class _TowerLayer(Layer):
    def forward(self, hidden_states: Tensor, attention_mask: Any = None, **more: Any) -> Any:
        if isinstance(attention_mask, FusedTile):
            return attention_mask.run(self, hidden_states), None
        return super().forward(hidden_states, attention_mask=attention_mask, **more)


class _WholeTiles(WholeSequences):
    """The rows of a batch of [positions, tiles], in which a patch sees all of its tile."""

    def __init__(self, vision: Vision, count: int, device: torch.device) -> None:
        rows = torch.arange(vision.num_positions * count, device="cpu").view(-1, count)
        super().__init__(list(rows.T.numpy()), None, device)
        self._length = None if vision.causal else vision.num_positions

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, rotated: bool, softmax: Softmax) -> Tensor:
        return super().attend(queries, keys, values, rotated, softmax._replace(length=self._length))


class _ProjectorInput(ColumnLinear):
    """The projector's first layer. Transformer Engine's may hold a norm, and an affine one gathers its outputs."""

    gather_output: bool
    input_size: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        config = self.config
        self.layer_norm = Norm(config, self.input_size, config.layernorm_epsilon) if config.normalization else None
        self.skip_bias_add = False

    def forward(self, x: Tensor, weight: Tensor | None = None, **_: Any) -> tuple[Tensor, Tensor | None]:
        out = super().forward(x if self.layer_norm is None else self.layer_norm(x))[0]
        return mappings.gather_from_region(out, self.tp_group, -1) if self.gather_output else out, None


def _projector(vision: Vision, outputs: int, tower_config: Any, groups: Any) -> Any:
    config, projector = copy.copy(tower_config), vision.projector
    vars(config).update(vars(projector), hidden_size=outputs, activation_func=Function(projector.activation))
    config.activation_func_clamp_value, config.glu_linear_offset = None, 0.0
    linears = compat.MLPSubmodules(linear_fc1=_ProjectorInput, linear_fc2=RowLinear)
    kind = "affine" if projector.ffn_hidden_size is None else "mlp"
    return compat.MultimodalProjector(config, linears, kind, vision.feature_size, tp_group=groups.tp)


def _shuffled(features: Tensor, vision: Vision) -> Tensor:
    """Pixel shuffle: each square of patches in [tiles, patches, hidden] becomes one token."""
    if (side := vision.shuffle) == 1:
        return features
    rows, columns = vision.grid
    squares = features.unflatten(1, (rows // side, side, columns // side, side)).transpose(2, 3)
    return squares.reshape(len(features), vision.tokens_per_tile, vision.feature_size)
