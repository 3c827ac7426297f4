"""Latent attention under autograd.

The values are the engine's: the up projection is folded into the queries and the outputs. The gradients are those of
the same function with each head's keys and values expanded, which takes a third of the arithmetic.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.models.layers.core_attention import AttentionBackend, CoreAttention
from megaroll.models.layers.linear import ColumnLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.lora import active
from megaroll.models.parallel import mappings
from megaroll.models.training import autograd
from megaroll.models.training.sequences import WholeSequences


def attend(
    backend: AttentionBackend, queries: Tensor, keys: Tensor, core: CoreAttention, norm: Norm | None, up: ColumnLinear
) -> Tensor:
    """`Executor.latent_attention`."""
    of_keys, of_values = up.head_parts
    leading = queries.shape[:-1]
    queries = queries.flatten(0, -2).unflatten(1, (core.num_heads, -1))
    latent, rope_key = keys.split([core.state.value_size, of_keys.passed], dim=-1)
    if norm is not None:
        latent = norm(latent)
    rope_key = rope_key.flatten(0, -2)[:, None]
    softmax = core.softmax(queries.device)
    is_tracked = autograd.tracked(queries, latent, rope_key, softmax.sinks, *active.parameters_read_by(up))
    # Before its weight is read: a distributed optimizer may still have to gather that, in a hook.
    expanded = up(latent)[0] if is_tracked or up._forward_pre_hooks else latent

    with torch.no_grad():
        matrix = up.live_matrix(up.weight) if up.matrix is None else up.matrix
        absorbed = active.head_linear(up, matrix, queries, of_keys)
        key = torch.cat([latent.flatten(0, -2)[:, None], rope_key], dim=-1)
        attended = backend.attend(absorbed, key, key, core.state, core.rope, softmax)
        out = active.head_linear(up, matrix, attended, of_values)
    if not is_tracked:
        return out.view(*leading, -1)

    assert isinstance(backend, WholeSequences)
    plain_size, value_size = len(of_keys.rows), len(of_values.rows)
    expanded = expanded.flatten(0, -2).unflatten(1, (core.num_heads, -1))
    plain_keys, values = expanded.split([plain_size, value_size], dim=-1)
    rope_keys = mappings.copy_to_region(rope_key, core.tp_group).expand(-1, core.num_heads, -1)
    # The backward kernels want RoPE's channels first, and one size for all.
    parts = out, queries.roll(of_keys.passed, -1), torch.cat([rope_keys, plain_keys], dim=-1), values
    size = max(queries.shape[-1], value_size)
    out, queries, keys, values = (F.pad(each, (0, size - each.shape[-1])) for each in parts)
    return backend.with_grads(out, queries, keys, values, core.rope, softmax)[..., :value_size].reshape(*leading, -1)
