"""A language model that also holds a vision tower: Megatron's CLIPViTModel with its projector, or Qwen-VL's."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.base.options import Layout
from megaroll.models import compat
from megaroll.models.architecture import Architecture, NativeVision, Vision
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.activation import Function
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.parallel import collectives, mappings
from megaroll.models.shapes import check_deepstack
from megaroll.models.training.recomputation import recomputed
from megaroll.models.vision import native_runner
from megaroll.models.vision.native_tower import NativeTower
from megaroll.models.vision.patch_layout import patch_layout
from megaroll.models.vision.tower import Tower
from megaroll.models.vision.tower_runner import new_tower_runner
from megaroll.ops.backends import uses_triton

# The patches in one pass of the tower, unless one tile or frame has more.
GPU_ROWS = 8192
_CPU_ROWS = 1024


class VisionLanguageModel(LanguageModel):
    """The first pipeline stage has `vision_model`, and with a tower of tiles also `vision_projection`."""

    max_frame_tokens = 0  # that the image processors of its engines allow, unless a request has limits of its own

    def __init__(self, architecture: Architecture, config: Any, groups: Any, *more: Any) -> None:
        super().__init__(architecture, config, groups, *more)
        assert architecture.vision is not None
        self.vision = vision = architecture.vision
        self.placeholder_tokens = (vision.image_token,)
        if isinstance(vision, NativeVision):
            self.placeholder_tokens += (vision.video_token,)
            self.mrope_axes = vision.mrope_axes(architecture.num_rope_pairs)
            if self.pre_process:
                check_deepstack(vision, [*self.virtual_stage_starts, len(self.decoder.layers)][0])
        if self.pre_process:
            layout = Layout(tensor_parallel=collectives.size_of(groups.tp))
            tower_config = transformer_config(vision.tower, layout, config.params_dtype)
            with compat.quietly(), torch.device("meta"):
                if isinstance(vision, NativeVision):
                    self.vision_model: Any = NativeTower(vision, architecture.hidden_size, tower_config, groups)
                else:
                    self.vision_model = Tower(vision, tower_config, groups, self.device)
                    self.vision_projection = _projector(vision, architecture.hidden_size, tower_config, groups)
        self.eval()

    def encode(self, sources: Sequence[Tensor], recompute: bool = False) -> list[Tensor]:
        """The embeddings of each tile or frame. They are differentiable in a model that is being trained.

        A tile is [3, height, width], and a frame [rows, columns, patches of a token, pixels of a patch].
        """
        if not sources:
            return []
        if isinstance(self.vision, Vision):
            return self._encode_tiles(self.vision, sources, recompute)
        passes = _passes(sources, GPU_ROWS if uses_triton(self.device) else _CPU_ROWS)
        return [embeddings for frames in passes for embeddings in self._encode_frames(self.vision, frames, recompute)]

    def _encode_tiles(self, vision: Vision, tiles: Sequence[Tensor], recompute: bool) -> list[Tensor]:
        tower = self.vision_model
        tiles_per_pass = max(1, GPU_ROWS // vision.num_positions) if uses_triton(self.device) else 1
        runner = None
        if self._has_matrices:
            max_tiles = min(tiles_per_pass, len(tiles))
            runner = new_tower_runner(tower, max_tiles, self.device, self.activation_dtype, self.ranks.shared_memory)
        embeddings: list[Tensor] = []
        for first in range(0, len(tiles), tiles_per_pass):
            pixels = torch.stack(list(tiles[first : first + tiles_per_pass])).to(self.device, self.activation_dtype)
            if runner is not None:
                features = runner(tower.embed(pixels)).unflatten(0, (len(pixels), -1))
            else:
                features = recomputed(tower, pixels, tower.parameters()) if recompute else tower(pixels)
            embeddings += self.vision_projection(_shuffled(features[:, vision.dropped_tokens :], vision)).unbind()
        return embeddings

    def _encode_frames(self, vision: NativeVision, frames: Sequence[Tensor], recompute: bool) -> Sequence[Tensor]:
        tower = self.vision_model
        grids = [(frame.shape[0], frame.shape[1]) for frame in frames]
        layout = patch_layout(vision, grids)
        order, inverse = (torch.from_numpy(each).to(self.device) for each in (layout.order, np.argsort(layout.order)))
        tokens = torch.cat([frame.flatten(0, 1) for frame in frames]).to(self.device, self.activation_dtype)
        hidden = tower.embed((tokens if vision.window is None else tokens[order]).flatten(0, 1), layout)
        if self._has_matrices:
            outputs = native_runner.run_layers(tower, hidden, layout, self.ranks.shared_memory)
        else:
            outputs = tower.run_layers(hidden, layout, recompute)
        return tower.merge(outputs).index_select(0, inverse).split([rows * columns for rows, columns in grids])

    @property
    def _has_matrices(self) -> bool:
        """The fast executors read them. A model in training has none."""
        return self.embedding.word_embeddings.matrix is not None


def model_class(architecture: Architecture) -> type[LanguageModel]:
    return LanguageModel if architecture.vision is None else VisionLanguageModel


def _passes(frames: Sequence[Tensor], max_patches: int) -> Iterator[Sequence[Tensor]]:
    first = num_patches = 0
    for index, frame in enumerate(frames):
        size = frame.shape[:3].numel()
        if num_patches and num_patches + size > max_patches:
            yield frames[first:index]
            first, num_patches = index, 0
        num_patches += size
    yield frames[first:]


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
    config = copy.copy(tower_config)
    projector = vision.projector
    vars(config).update(vars(projector), hidden_size=outputs, activation_func=Function(projector.activation))
    config.activation_func_clamp_value = None
    config.glu_linear_offset = 0.0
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
