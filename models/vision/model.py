"""A language model that also holds Megatron's CLIPViTModel and MultimodalProjector, built over our parts."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megaroll.base.options import Layout
from megaroll.models import compat
from megaroll.models.architecture import Architecture, Vision
from megaroll.models.config import transformer_config
from megaroll.models.language_model import LanguageModel
from megaroll.models.layers.activation import Function
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.parallel import collectives, mappings
from megaroll.models.vision.tower import Tower
from megaroll.models.vision.tower_runner import new_tower_runner
from megaroll.ops.backends import uses_triton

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
        if not sources:
            return []
        tower = self.vision_model
        tiles_per_pass = max(1, _GPU_ROWS // self.vision.num_positions) if uses_triton(self.device) else 1
        runner = None
        if self._has_matrices:
            max_tiles = min(tiles_per_pass, len(sources))
            runner = new_tower_runner(tower, max_tiles, self.device, self.activation_dtype, self.ranks.shared_memory)
        embeddings: list[Tensor] = []
        for first in range(0, len(sources), tiles_per_pass):
            pixels = torch.stack(list(sources[first : first + tiles_per_pass])).to(self.device, self.activation_dtype)
            features = tower(pixels) if runner is None else runner(tower.embed(pixels)).unflatten(0, (len(pixels), -1))
            shuffled = _shuffled(features[:, self.vision.dropped_tokens :], self.vision)
            embeddings += self.vision_projection(shuffled).unbind()
        return embeddings

    @property
    def _has_matrices(self) -> bool:
        """The fast executors read them. A model in training has none."""
        return self.embedding.word_embeddings.matrix is not None


def model_class(architecture: Architecture) -> type[LanguageModel]:
    return LanguageModel if architecture.vision is None else VisionLanguageModel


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
