"""Qwen-VL's tower, which takes frames of any size. Its modules have the names that Megatron-Bridge gives Qwen3-VL's."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megaroll.models import compat
from megaroll.models.architecture import NativeVision, Rope
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.layers.activation import Function
from megaroll.models.layers.mlp import LINEARS
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.rope import RotaryEmbedding
from megaroll.models.layers.spec import decoder_spec
from megaroll.models.training import autograd, live_matrices
from megaroll.models.training.recomputation import recomputed
from megaroll.models.training.sequences import WholeSequences
from megaroll.models.vision.patch_layout import PatchLayout, bilinear_taps
from megaroll.ops.backends import kernels_for
from megaroll.ops.interface import Activation


@dataclass(frozen=True)
class AxialRotaryEmbedding(RotaryEmbedding):
    """2D RoPE: half of the pairs turn with a patch's row, and half with its column, at the same frequencies."""

    def table(self, num_positions: int, device: torch.device) -> Tensor:
        return RotaryEmbedding(self.rope, self.head_size // 2).table(num_positions, device).repeat(1, 1, 2)

    def position_ids(self, layout: PatchLayout) -> np.ndarray:
        return layout.places.repeat(self.head_size // 4, axis=1)


class NativeTower(compat.MegatronModule):
    def __init__(self, vision: NativeVision, outputs: int, config: Any, groups: Any) -> None:
        super().__init__(config)
        self.vision = vision
        self.tp_group = groups.tp
        self.rope = AxialRotaryEmbedding(Rope(base=vision.rope_base), config.kv_channels)
        self.patch_embed = _PatchEmbedding(vision, config)
        self.pos_embed = None
        if vision.num_position_embeddings:
            shape = vision.num_position_embeddings, config.hidden_size
            self.pos_embed = torch.nn.Embedding(*shape, _weight=torch.empty(shape, dtype=config.params_dtype))
        spec = decoder_spec(config, vision.tower, 0)
        self.decoder = compat.TransformerBlock(config, spec, post_process=False, pg_collection=groups)
        for layer in self.decoder.layers:
            layer.self_attention.core_attention.rope = self.rope
        self.merger = _Merger(vision, config.hidden_size, outputs, config, groups)
        # Not a ModuleList, whose tensors Megatron's checkpoints would take for unsharded.
        mergers = self.decoder.deepstack_merger_list = compat.MegatronModule(config)
        mergers.tp_group = groups.tp
        for index in range(len(vision.deepstack_layers)):
            mergers.add_module(str(index), _Merger(vision, vision.feature_size, outputs, config, groups))

    def embed(self, patches: Tensor, layout: PatchLayout) -> Tensor:
        """The first layer's input, from [patches, pixels] in the order of `layout`."""
        hidden = self.patch_embed(patches)
        if self.pos_embed is None:
            return hidden
        taps = bilinear_taps(layout, math.isqrt(self.vision.num_position_embeddings))
        rows, weights = (torch.from_numpy(each).to(hidden.device) for each in taps)
        terms = (self.pos_embed(row).float() * weight[:, None] for row, weight in zip(rows, weights, strict=True))
        return hidden + functools.reduce(torch.add, terms).to(hidden.dtype)

    def run_layers(self, hidden: Tensor, layout: PatchLayout, recompute: bool) -> list[Tensor]:
        """The hidden states after each of `deepstack_layers`, and after the last. Differentiable."""
        position_ids = self.rope.position_ids(layout)
        backends = {
            windowed: _Bidirectional(layout.window_lengths if windowed else layout.frame_lengths, position_ids, hidden)
            for windowed in set(map(self.vision.has_window, range(len(self.decoder.layers))))
        }
        hidden = hidden[:, None]
        outputs = []
        for index, layer in enumerate(self.decoder.layers):
            run = functools.partial(_run_layer, layer, AutogradExecutor(backends[self.vision.has_window(index)]))
            hidden = recomputed(run, hidden, layer.parameters()) if recompute else run(hidden)
            if index in self.vision.deepstack_layers:
                outputs.append(hidden[:, 0])
        return [*outputs, hidden[:, 0]]

    def merge(self, outputs: Sequence[Tensor]) -> Tensor:
        """From the results of `run_layers` to a row for each token: its embedding, and then its deepstack features."""
        *early, last = outputs
        mergers = self.decoder.deepstack_merger_list.children()
        return torch.cat([self.merger(last), *(merger(x) for merger, x in zip(mergers, early, strict=True))], dim=1)


def _run_layer(layer: torch.nn.Module, executor: AutogradExecutor, hidden: Tensor) -> Tensor:
    return layer(hidden, executor=executor)[0]


class _Bidirectional:
    """An `AttentionBackend` in which a patch sees all of its own run of patches."""

    def __init__(self, lengths: np.ndarray, position_ids: np.ndarray, like: Tensor) -> None:
        runs = np.split(np.arange(len(like)), lengths.cumsum()[:-1])
        self._sequences = WholeSequences(runs, like.device, position_ids)
        self._lengths = torch.tensor(lengths.repeat(lengths), dtype=torch.int32, device=like.device)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, state: Any, rope: Any, softmax: Any) -> Tensor:
        return self._sequences.attend(queries, keys, values, state, rope, softmax._replace(length=self._lengths))

    def recur(self, projected: Tensor, state: Any, recurrence: Any) -> Tensor:
        raise NotImplementedError("A vision tower has no recurrent layers.")


class _PatchEmbedding(torch.nn.Module):
    """A convolution whose stride is its size, and so one product with the flattened patches."""

    def __init__(self, vision: NativeVision, config: Any) -> None:
        super().__init__()
        self.proj = torch.nn.Module()
        shape = config.hidden_size, 3, vision.temporal_patch_size, vision.patch_size, vision.patch_size
        self.proj.weight = torch.nn.Parameter(torch.empty(shape, dtype=config.params_dtype))
        bias = torch.nn.Parameter(torch.empty(shape[0], dtype=config.params_dtype))
        self.proj.register_parameter("bias", bias if vision.patch_bias else None)

    def forward(self, patches: Tensor) -> Tensor:
        proj: Any = self.proj
        kernels = kernels_for(patches.device)
        matrix = live_matrices.matrix_of(proj.weight, False)
        return autograd.linear(
            proj.weight.flatten(1), proj.bias, patches, lambda x: kernels.linear(x, matrix, proj.bias)
        )


class _Merger(compat.MLP):
    """An MLP that makes one token of a square of patches. Its norm is of each patch, or of the whole square."""

    def __init__(self, vision: NativeVision, norm_size: int, outputs: int, tower_config: Any, groups: Any) -> None:
        config = copy.copy(tower_config)
        config.hidden_size = outputs
        config.gated_linear_unit = False
        config.activation_func = Function(vision.merger_activation)
        size = config.ffn_hidden_size = vision.feature_size
        super().__init__(config, LINEARS, input_size=size, ffn_hidden_size=size, tp_group=groups.tp)
        self.patch_norm = Norm(config, norm_size, config.layernorm_epsilon)
        self._sizes = norm_size, size

    def forward(self, hidden: Tensor) -> Tensor:
        norm_size, size = self._sizes
        x, bias = self.linear_fc1(self.patch_norm(hidden.reshape(-1, norm_size)).view(-1, size))
        x, bias = self.linear_fc2(autograd.activate(x + bias, Activation(self.config.activation_func.name)))
        return x + bias
