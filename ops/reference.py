"""The kernels in plain torch (see `interface.Kernels`): what tests compare the others with.

It is slow, and its bits depend on the batch.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megaroll.ops.adapters import Bank, Groups, LowRank
from megaroll.ops.interface import Activation, AttentionMetadata, CosSin, HeadRows, Norm, Softmax
from megaroll.ops.sampler_types import LOGPROBS_MODES, NONE, NOT_FINITE, NOTHING_ALLOWED, SamplerOutput

ADAPTER_TILE = 8
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "exp": torch.exp,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}


class PlainMatrix:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def write(self, first_row: int, rows: Tensor) -> None:
        self.weight[first_row : first_row + len(rows)] = rows

    def unpack(self) -> Tensor:
        return self.weight


class PlainCache:
    def __init__(self, blocks: Tensor, latent_size: int) -> None:
        self.latent_size = latent_size
        self.blocks = blocks  # [layer, (keys, values), block, slot, group, size]

    def copy_blocks(self, pairs: Sequence[tuple[int, int]]) -> None:
        for source, destination in pairs:
            self.blocks[:, :, destination] = self.blocks[:, :, source]


def activation_dtype(weights: torch.dtype) -> torch.dtype:
    return torch.float32


def empty_matrix(outputs: int, inputs: int, dtype: torch.dtype, gated: bool = False) -> PlainMatrix:
    return PlainMatrix(torch.zeros(outputs, inputs, dtype=dtype))


def wrap_matrix(weight: Tensor, gated: bool = False) -> PlainMatrix:
    return PlainMatrix(weight)


def kv_cache(
    layers: int, groups: int, head_size: int, blocks: int, block_size: int, dtype: torch.dtype, latent_size: int = 0
) -> PlainCache:
    shape = layers, 1 if latent_size else 2, blocks, block_size, groups, head_size
    return PlainCache(torch.zeros(shape, dtype=dtype), latent_size)


def kv_bytes_per_token(layers: int, groups: int, head_size: int, dtype: torch.dtype, latent_size: int = 0) -> int:
    return layers * (1 if latent_size else 2) * groups * head_size * dtype.itemsize


def embed(table: PlainMatrix, ids: Tensor, first_id: int = 0) -> Tensor:
    rows = ids.long() - first_id
    ours = (rows >= 0) & (rows < len(table.weight))
    return table.weight[rows * ours].float() * ours[..., None]


def linear(x: Tensor, matrix: PlainMatrix, bias: Tensor | None = None, leaves: int = 1, wide: bool = False) -> Tensor:
    x = x.float() if wide else x
    return F.linear(x, matrix.weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


def head_linear(x: Tensor, matrix: PlainMatrix, part: HeadRows) -> Tensor:
    matrices = part.of(matrix.weight).to(x.dtype)
    inputs = matrices.shape[2]
    return torch.cat([torch.einsum("thi,hoi->tho", x[..., :inputs], matrices), x[..., inputs:]], dim=-1)


def shrink(x: Tensor, bank: Bank, groups: Groups, leaves: int = 1) -> Tensor:
    out = torch.zeros(len(x), bank.width)
    for rows, factors in _adapted_rows(bank, groups):
        a = factors.a.transpose(0, 1).flatten(1)
        out[rows, : a.shape[1]] = x[rows].float() @ a
    return out


def expand(x: Tensor, bank: Bank, groups: Groups, out: Tensor) -> None:
    for rows, factors in _adapted_rows(bank, groups):
        for (first, count, part), b in zip(bank.tiles.tolist(), factors.b, strict=True):
            first_rank, rank, _ = factors.parts[part]
            out[rows, first : first + count] += x[rows, first_rank : first_rank + rank] @ b[:rank, :count]


def _adapted_rows(bank: Bank, groups: Groups) -> Iterator[tuple[list[int], LowRank]]:
    for slot, count, *rows in groups.table[: groups.count.value].tolist():
        if slot in bank.stored:
            yield rows[:count], bank.stored[slot]


def normalize(x: Tensor, norm: Norm) -> Tensor:
    shape = x.shape[-1:]
    y = F.layer_norm(x, shape, eps=norm.epsilon) if norm.centered else F.rms_norm(x, shape, eps=norm.epsilon)
    if norm.weight is not None:
        y = y * (norm.weight.to(x.dtype) + norm.weight_offset)
    return y if norm.bias is None else y + norm.bias


def activate(x: Tensor, activation: Activation) -> Tensor:
    function = FUNCTIONS[activation.function]
    if not activation.gated:
        return function(x)
    gate, up = x.chunk(2, dim=-1)
    if activation.clamp is not None:
        gate = gate.clamp(max=activation.clamp)
        up = up.clamp(-activation.clamp, activation.clamp)
    return function(gate) * (up + activation.linear_offset)


def rotate(heads: Tensor, cos_sin: CosSin | None) -> Tensor:
    """RoPE on [tokens, heads, size]."""
    if cos_sin is None:
        return heads
    cosines, sines = cos_sin.rows[:, :, None].unbind(1)
    pairs = cosines.shape[-1]
    turned = heads[..., : 2 * pairs]
    rest = heads[..., 2 * pairs :]
    a, b = (turned[..., 0::2], turned[..., 1::2]) if cos_sin.interleaved else turned.chunk(2, dim=-1)
    halves = [a * cosines - b * sines, b * cosines + a * sines]
    return torch.cat([torch.stack(halves, dim=-1 if cos_sin.interleaved else -2).flatten(-2), rest], dim=-1)


def attend(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    cos_sin: CosSin | None,
    cache: PlainCache,
    layer: int,
    metadata: AttentionMetadata,
    softmax: Softmax,
) -> Tensor:
    block_size = cache.blocks.shape[3]
    slots = cache.blocks[layer].flatten(1, 2)

    def slots_of(starts: Tensor, positions: Tensor) -> Tensor:
        return metadata.tables[starts + positions // block_size].long() * block_size + positions % block_size

    latent = cache.latent_size
    queries, keys = (torch.cat([x[..., :latent], rotate(x[..., latent:], cos_sin)], dim=-1) for x in (queries, keys))
    written = keys[None] if latent else torch.stack([keys, values])
    slots[:, slots_of(metadata.table_starts, metadata.positions)] = written.to(slots.dtype)
    out = torch.empty_like(queries[..., : latent or None])
    ends = metadata.positions + 1 if softmax.length is None else torch.zeros_like(metadata.positions) + softmax.length
    for token, end in enumerate(ends.tolist()):
        visible = torch.arange(max(0, end - (softmax.window or end)), end)
        seen = slots[:, slots_of(metadata.table_starts[token], visible)].to(queries.dtype)
        seen = seen.repeat_interleave(queries.shape[1] // keys.shape[1], dim=2)
        seen_keys, seen_values = seen[0], seen[-1, ..., : latent or None]
        scores = torch.einsum("hd,phd->hp", queries[token], seen_keys) * softmax.scale
        if softmax.softcap:
            scores = softmax.softcap * torch.tanh(scores / softmax.softcap)
        if softmax.sinks is not None:
            scores = torch.cat([scores, softmax.sinks[:, None]], dim=1)
        out[token] = torch.einsum("hp,phd->hd", scores.softmax(-1)[:, : len(visible)], seen_values)
    return out


def uniform(seed: int, sample: int, position: int) -> float:
    """Philox4x32-10 (Salmon et al., 2011), as a number in [0, 1)."""
    low = 0xFFFFFFFF
    counter = (position, sample, 0, 0)
    key = (seed & low, seed >> 32)
    for _ in range(10):
        a = 0xD2511F53 * counter[0]
        b = 0xCD9E8D57 * counter[2]
        counter = (b >> 32 ^ counter[1] ^ key[0], b & low, a >> 32 ^ counter[3] ^ key[1], a & low)
        key = (key[0] + 0x9E3779B9 & low, key[1] + 0xBB67AE85 & low)
    return ((counter[0] << 32 | counter[1]) >> 11) / 2**53


def sample(
    logits: Tensor,
    metadata: np.ndarray,
    vocab_size: int,
    softmax_size: int,
    edited: Tensor | None = None,
    masks: np.ndarray | None = None,
) -> SamplerOutput:
    output = SamplerOutput.empty(metadata)
    for index, entry in enumerate(metadata):
        row = logits[entry["row"]].double()
        token = int(entry["target"])
        mode = (*LOGPROBS_MODES, "edge")[entry["mode"]]
        reported = (row[:softmax_size] / (1 if mode == "raw" else entry["temperature"] or 1)).log_softmax(-1)
        if token == NONE:
            source = row[:vocab_size] if edited is None or entry["edited_row"] == NONE else edited[entry["edited_row"]]
            if masks is not None and entry["mask_row"] != NONE:
                allowed = np.unpackbits(masks[entry["mask_row"]].view(np.uint8), count=vocab_size, bitorder="little")
                source = source.masked_fill(torch.from_numpy(allowed) == 0, -torch.inf)
            token, distribution = _choose(source.double(), entry)
            if mode == "edge" and token >= 0:
                edge = source[distribution.isfinite()].min()
                output.tokens[index] = (distribution.isfinite() & (source == edge)).nonzero().max()
                output.log_probs[index] = edge
                continue
            reported = distribution if mode == "sampled" else reported
        output.tokens[index] = NOT_FINITE if token >= 0 and reported.isnan().any() else token
        output.log_probs[index] = reported[token]
        top, top_tokens = reported[:vocab_size].sort(descending=True, stable=True)
        count = min(entry["num_top"], int(top.isfinite().sum()))
        output.top_tokens[index, :count] = top_tokens[:count]
        output.top_log_probs[index, :count] = top[:count]
    return output


def _choose(logits: Tensor, entry: np.void) -> tuple[int, Tensor]:
    """A token, and the log-probabilities that it was sampled from."""
    probs = (logits / (entry["temperature"] or 1)).softmax(-1)
    if probs.isnan().any():
        return NOTHING_ALLOWED if logits.isneginf().all() else NOT_FINITE, probs
    order = logits.argsort(descending=True, stable=True)
    top_k = 1 if entry["temperature"] == 0 else int(entry["top_k"])
    ranked = probs[order[: top_k or None]]
    kept = (ranked.cumsum(0) - ranked < entry["top_p"] * ranked.sum()) & (ranked >= entry["min_p"] * ranked[0])
    filtered = torch.zeros_like(probs).index_put((order[: len(kept)],), ranked * kept)
    filtered /= filtered.sum()
    # After top-k the candidates are walked by rank; otherwise by id, which needs no sort.
    walk = order if 0 < top_k < len(logits) else torch.arange(len(logits))
    quantile = uniform(int(entry["seed"]), int(entry["sample"]), int(entry["position"]))
    return int(walk[(filtered[walk].cumsum(0) <= quantile).sum()]), filtered.log()
