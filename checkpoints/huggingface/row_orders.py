"""Where the rows of transformers' projections lie in Megatron's fused layer, if they do not just follow each other."""

import itertools

from megaroll.models.architecture import Architecture

# A delta net's projections, and their parts among those of Megatron's `in_proj`: query, key, value, z, beta, alpha.
_QWEN3_5 = {"in_proj_qkv": (0, 1, 2), "in_proj_z": (3,), "in_proj_b": (4,), "in_proj_a": (5,)}
_QWEN3_NEXT = {"in_proj_qkvz": (0, 1, 2, 3), "in_proj_ba": (4, 5)}  # which alternate by key head


def fused_rows(model: Architecture, projection: str) -> list[range] | None:
    """Megatron's rows for those of the module called `projection`, in their order."""
    if model.attention_output_gate and projection in ("q_proj", "k_proj", "v_proj"):
        return _gated_attention_rows(model, projection)
    parts = _QWEN3_5.get(projection) or _QWEN3_NEXT.get(projection)
    if parts is None or (net := model.delta_net) is None:
        return None
    keys, values = net.num_key_heads * net.key_head_dim, net.num_value_heads * net.value_head_dim
    sizes = keys, keys, values, values, net.num_value_heads, net.num_value_heads
    firsts = list(itertools.accumulate(sizes, initial=0))
    turns = net.num_key_heads if projection in _QWEN3_NEXT else 1
    return [
        _run(firsts[part] + turn * sizes[part] // turns, sizes[part] // turns)
        for turn in range(turns)
        for part in parts
    ]


def _gated_attention_rows(model: Architecture, projection: str) -> list[range]:
    """`q_proj` has each head's query and then its gate. Megatron has a group's queries, their gates, key and value."""
    size = model.kv_channels
    heads = model.num_attention_heads // model.num_query_groups
    places = {
        "q_proj": [place for head in range(heads) for place in (head, heads + head)],
        "k_proj": [2 * heads],
        "v_proj": [2 * heads + 1],
    }[projection]
    groups = range(model.num_query_groups)
    return [_run((group * (2 * heads + 2) + place) * size, size) for group in groups for place in places]


def _run(first: int, count: int) -> range:
    return range(first, first + count)
