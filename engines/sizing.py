"""An engine's limits, from its options, its model and the machine."""

import os

import torch

from megaroll.base import machine
from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.models.language_model import LanguageModel

DEFAULT_BATCH_SIZE = 128
DEFAULT_BATCH_TOKENS = 512
_MAX_AUTOMATIC_TOKENS = 1 << 22  # for small models, whose blocks cost less than keeping track of them


def num_threads(options: EngineOptions) -> int:
    if options.num_threads is not None:
        return options.num_threads
    share = max(1, machine.usable_cores() // machine.local_ranks())
    # torchrun sets OMP_NUM_THREADS to 1 unasked, so beside other ranks that value says nothing.
    unasked = machine.local_ranks() > 1 and os.environ.get("OMP_NUM_THREADS", "1") == "1"
    return share if unasked else min(share, torch.get_num_threads())


def num_blocks(options: EngineOptions, model: LanguageModel) -> int:
    token_bytes = model.kernels.kv_bytes_per_token(*model.kv_shape, model.activation_dtype)
    fitting = machine.free_memory() // machine.local_ranks() // token_bytes
    if options.kv_cache_tokens is None:
        tokens = min(int(fitting * options.kv_cache_memory_fraction), _MAX_AUTOMATIC_TOKENS)
        if tokens < max(2, options.block_size):
            raise InvalidInputError("No memory is left for the KV cache; free some, or raise kv_cache_memory_fraction.")
        return tokens // options.block_size
    if options.kv_cache_tokens > fitting:
        raise InvalidInputError(
            f"kv_cache_tokens is {options.kv_cache_tokens:,}, but free memory holds {fitting:,} tokens; lower it."
        )
    return -(-options.kv_cache_tokens // options.block_size)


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
