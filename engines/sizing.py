"""An engine's limits, from its options, its model and the machine."""

import os
from typing import NamedTuple

import torch

from megaroll.base import machine
from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.base.rounding import power_of_two
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.groups import GATHERED_TOKENS
from megaroll.ops import native
from megaroll.ops.backends import uses_triton


class Defaults(NamedTuple):
    batch_size: int
    batch_tokens: int
    memory_fraction: float
    logits_rows: int  # at a time: scoring a long text would otherwise hold tokens x vocabulary floats


_CPU = Defaults(128, 512, 0.5, 128)
_GPU = Defaults(512, 8192, 0.9, 1024)
_GPU_DRAFT_ROWS = 16  # the smallest tile of a product
_MAX_AUTOMATIC_TOKENS = 1 << 22  # for small models, whose blocks cost less than keeping track of them


def defaults(model: LanguageModel) -> Defaults:
    return _GPU if uses_triton(model.device) else _CPU


def draft_rows(options: EngineOptions, model: LanguageModel) -> int:
    """How many rows a step may be filled up to with draft tokens; 0 for no speculation."""
    if uses_triton(model.device):  # a draft needs the last token on the host, so the GPU would wait for it
        return _GPU_DRAFT_ROWS if options.speculation else 0
    # With experts, a draft's rows would each read weights of their own, so they are not free.
    speculates = model.architecture.experts is None if options.speculation is None else options.speculation
    return native.chosen().tile_rows if speculates else 0


def num_threads(options: EngineOptions) -> int:
    if options.num_threads is not None:
        return options.num_threads
    share = machine.cores_per_rank()
    # torchrun sets OMP_NUM_THREADS to 1 unasked, so beside other ranks that value says nothing.
    unasked = machine.local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1"
    return share if unasked else min(share, torch.get_num_threads())


def num_blocks(options: EngineOptions, model: LanguageModel) -> int:
    token_bytes = max(1, model.cache_bytes_per_token)  # a stage may have no layer with a cache
    fitting = _spare_memory(options, model) // token_bytes
    if options.kv_cache_tokens is None:
        fraction = options.kv_cache_memory_fraction or defaults(model).memory_fraction
        tokens = min(int(fitting * fraction), _MAX_AUTOMATIC_TOKENS)
        if tokens < max(2, options.block_size):
            raise InvalidInputError("No memory is left for the KV cache; free some, or raise kv_cache_memory_fraction.")
        return tokens // options.block_size
    if options.kv_cache_tokens > fitting:
        raise InvalidInputError(
            f"kv_cache_tokens is {options.kv_cache_tokens:,}, but free memory holds {fitting:,} tokens; lower it."
        )
    return -(-options.kv_cache_tokens // options.block_size)


def commits_cache(model: LanguageModel) -> bool:
    """Whether the KV cache takes all its memory at once, and not as blocks are first used."""
    return uses_triton(model.device)


def num_blocks_on_waking(options: EngineOptions, model: LanguageModel, first_blocks: int) -> int:
    """The first size, unless that came from free memory of which a trainer has since taken too much."""
    if options.kv_cache_tokens is not None or not commits_cache(model):
        return first_blocks
    if first_blocks * options.block_size * model.cache_bytes_per_token <= _spare_memory(options, model):
        return first_blocks
    return num_blocks(options, model)


def _spare_memory(options: EngineOptions, model: LanguageModel) -> int:
    if model.device.type != "cuda":
        return machine.free_memory() // machine.local_ranks()
    torch.cuda.empty_cache()
    return max(0, torch.cuda.mem_get_info(model.device)[0] - step_bytes(options, model))


def step_bytes(options: EngineOptions, model: LanguageModel) -> int:
    """A bound on what a GPU step needs beside the weights and the KV cache."""
    shape = model.architecture
    experts = model.architecture.experts
    tokens = options.max_batch_tokens or _GPU.batch_tokens
    shards = model.config.tensor_model_parallel_size
    heads = (core.num_heads * (core.state.key_size + core.state.value_size) for core in model.attention_cores)
    inner = max(shape.ffn_hidden_size, shards * max(heads, default=0))
    outer = (4 + shards) * shape.hidden_size  # residuals, and the partial sums of products and of ranks
    if experts is not None:
        inner = max(inner, experts.topk * experts.ffn_hidden_size)
        outer = experts.topk * outer
    logits = min(tokens, _GPU.logits_rows) * shape.padded_vocab_size * (2 if shards == 1 else 3)
    tokens = max(tokens, min(tokens * model.config.expert_model_parallel_size, GATHERED_TOKENS))
    sequences = options.max_batch_size or _GPU.batch_size
    edits = 3 * min(sequences, _GPU.logits_rows) * shape.vocab_size  # token counts, biases and edited logits
    length = power_of_two(min(options.max_length or shape.max_positions, 1 << 20))
    cos_sin = sum(rope.head_size for rope in set(model.ropes))
    tables = length * cos_sin + min(sequences * length // options.block_size, 1 << 25)
    # The last term is for graphs, attention's splits, the sampler's candidates, and the buffers of NCCL and cuBLAS.
    return 4 * (tokens * (2 * inner // shards + outer) + logits + edits + tables) + (1 << 30)


def max_length(options: EngineOptions, model: LanguageModel, cache_tokens: int) -> int:
    architecture = model.architecture
    if options.max_length is None:
        return min(architecture.max_positions, cache_tokens)
    if architecture.learned_positions and options.max_length > architecture.max_positions:
        raise InvalidInputError(
            f"max_length is {options.max_length:,}, but the model has {architecture.max_positions:,} positions; "
            "lower it."
        )
    if options.max_length > cache_tokens:
        raise InvalidInputError(
            f"max_length is {options.max_length:,}, but the KV cache holds {cache_tokens:,} tokens; "
            "lower it, or raise kv_cache_tokens."
        )
    return options.max_length
