"""An engine's limits, from its options, its model and the machine."""

import os
from typing import NamedTuple

import torch

from megaroll.base import machine
from megaroll.base.errors import InvalidInputError
from megaroll.base.options import EngineOptions
from megaroll.base.rounding import cdiv, power_of_two
from megaroll.engines.scheduling.cache_sizes import CacheSizes
from megaroll.engines.scheduling.window_blocks import blocks_per_sequence
from megaroll.engines.step import multimodal
from megaroll.models.architecture import NativeVision
from megaroll.models.language_model import LanguageModel
from megaroll.models.parallel.groups import GATHERED_BYTES, GATHERED_TOKENS
from megaroll.models.state import Recurrent, bytes_per_token, windowed
from megaroll.models.vision.model import GPU_ROWS, VisionLanguageModel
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
# With `kv_cache_tokens`: a cache of few tokens has room for few sequences, which need few slots.
_TOKENS_PER_STATE_SLOT = 32
_MIN_STATE_SLOTS = 8


class _Costs(NamedTuple):
    """In bytes on this rank."""

    token: int
    window: int  # in tokens, of the layers that have blocks of their own
    window_token: int
    slot: int

    def of(self, sizes: CacheSizes) -> int:
        paged = sizes.num_blocks * max(1, self.token) + sizes.num_window_blocks * self.window_token
        return paged * sizes.block_size + sizes.num_state_slots * self.slot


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


def cache_sizes(options: EngineOptions, model: LanguageModel) -> CacheSizes:
    """This rank's proposal. One budget covers all pools, and recurrent state takes at most half of it."""
    costs = _costs(options, model)
    spare = _spare_memory(options, model)
    fraction = _memory_fraction(options, model)
    size = options.block_size
    if (tokens := options.kv_cache_tokens) is not None:
        blocks = cdiv(tokens, size)
        sizes = CacheSizes(blocks, size, costs.window, _window_blocks(options, model, costs, blocks, blocks))
        if tokens > (fitting := (spare - costs.slot) * blocks * size // costs.of(sizes)):
            raise InvalidInputError(
                f"kv_cache_tokens is {tokens:,}, but free memory holds {max(0, fitting):,} tokens; lower it."
            )
        slots = _state_slots(options, model, costs, int((spare - costs.of(sizes)) * fraction))
        return sizes._replace(num_state_slots=min(slots, max(_MIN_STATE_SLOTS, tokens // _TOKENS_PER_STATE_SLOT)))
    slots = _state_slots(options, model, costs, int(spare * fraction))
    token_bytes = max(1, costs.token + costs.window_token)  # a stage may have no layer with a cache
    blocks = _automatic_blocks(options, model, spare - int(slots * costs.slot / fraction), token_bytes)
    sizes = CacheSizes(blocks, size, costs.window, 0, slots)
    if not costs.window or blocks < blocks_per_sequence(costs.window, size):
        return sizes._replace(num_window_blocks=sizes.min_window_blocks)
    # What the windowed layers do without goes to the others, which then hold more or longer sequences.
    window_blocks = max(sizes.min_window_blocks, _window_blocks(options, model, costs, blocks, blocks * 4 // 5))
    most = _MAX_AUTOMATIC_TOKENS // size
    blocks = blocks + (blocks - window_blocks) * costs.window_token // costs.token if costs.token else most
    return sizes._replace(num_blocks=min(blocks, most), num_window_blocks=window_blocks)


def _costs(options: EngineOptions, model: LanguageModel) -> _Costs:
    longest = options.max_length or model.architecture.max_positions
    apart = windowed(model.states)
    if (window := max((state.window or 0 for state in apart), default=0)) >= longest:
        apart = []
    token, window_token = (
        bytes_per_token(states, model.kernels, model.activation_dtype)
        for states in ([state for state in model.states if state not in apart], apart)
    )
    if options.speculation == "mtp" and model.mtp is not None:
        token += model.mtp.layers[0].body.cache_bytes_per_token
    return _Costs(token, window if apart else 0, window_token, model.state_bytes_per_slot)


def _memory_fraction(options: EngineOptions, model: LanguageModel) -> float:
    return options.kv_cache_memory_fraction or defaults(model).memory_fraction


def _automatic_blocks(options: EngineOptions, model: LanguageModel, spare: int, token_bytes: int) -> int:
    tokens = min(int(spare // token_bytes * _memory_fraction(options, model)), _MAX_AUTOMATIC_TOKENS)
    if tokens < max(2, options.block_size):
        raise InvalidInputError("No memory is left for the KV cache; free some, or raise kv_cache_memory_fraction.")
    return tokens // options.block_size


def _window_blocks(options: EngineOptions, model: LanguageModel, costs: _Costs, blocks: int, most: int) -> int:
    """Enough for a full batch if `most` allows, and for the prefix cache at least a quarter of `blocks`."""
    if not costs.window:
        return 0
    if not costs.token:
        return blocks
    sequences = options.max_batch_size or defaults(model).batch_size
    step_tokens = (options.max_batch_tokens or defaults(model).batch_tokens) * model.ranks.num_stages
    # Each sequence also has a block of the watermark.
    for_batch = sequences * (blocks_per_sequence(costs.window, options.block_size) + 1)
    return min(most, max(for_batch + cdiv(step_tokens, options.block_size), blocks // 4))


def _state_slots(options: EngineOptions, model: LanguageModel, costs: _Costs, budget: int) -> int:
    """For each sequence its own, its latest snapshot and that of a prompt, and some for draft tokens."""
    if not costs.slot:
        return 0
    wanted = 3 * (options.max_batch_size or defaults(model).batch_size) + 2 * _GPU_DRAFT_ROWS
    share = budget // 2 if costs.token or costs.window_token else budget * 15 // 16
    return max(1, min(wanted, share // costs.slot))


def commits_cache(model: LanguageModel) -> bool:
    """Whether the KV cache takes all its memory at once, and not as blocks are first used."""
    return uses_triton(model.device)


def num_blocks_on_waking(options: EngineOptions, model: LanguageModel, first: CacheSizes) -> int:
    """The first size, unless that came from free memory of which a trainer has since taken too much."""
    if options.kv_cache_tokens is not None or not commits_cache(model):
        return first.num_blocks
    spare = _spare_memory(options, model)
    if (total := _costs(options, model).of(first)) <= spare:
        return first.num_blocks
    # The other pools shrink with the blocks, so each token accounts for its share of them.
    return _automatic_blocks(options, model, spare, cdiv(total, first.num_blocks * first.block_size))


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
    projections = (state.shape.width for state in model.states if isinstance(state, Recurrent))
    inner = max(shape.ffn_hidden_size, shards * max((*heads, *projections), default=0))
    outer = (4 + shards) * shape.hidden_size  # residuals, and the partial sums of products and of ranks
    if experts is not None:
        inner = max(inner, experts.topk * experts.ffn_hidden_size)
        outer = experts.topk * outer
    logits = min(tokens, _GPU.logits_rows) * shape.padded_vocab_size * (2 if shards == 1 else 3)
    token_floats = 2 * inner // shards + outer
    gathered = max(GATHERED_TOKENS * token_floats, GATHERED_BYTES // 4)
    layer = max(tokens * token_floats, min(tokens * token_floats * model.config.expert_model_parallel_size, gathered))
    sequences = options.max_batch_size or _GPU.batch_size
    edits = 3 * min(sequences, _GPU.logits_rows) * shape.vocab_size  # token counts, biases and edited logits
    length = power_of_two(min(options.max_length or shape.max_positions, 1 << 20))
    cos_sin = sum(rope.head_size for rope in set(model.ropes))
    tables = length * cos_sin + min(sequences * length // options.block_size, 1 << 25)
    passing = 4 * (layer + logits)
    if isinstance(model, VisionLanguageModel) and model.pre_process:
        tower, embeddings = vision_bytes(options, model)
        passing = max(passing, tower) + embeddings  # the tower is done before the layers start
    # The last term is for graphs, attention's splits, the sampler's candidates, and the buffers of NCCL and cuBLAS.
    return passing + 4 * (edits + tables) + (1 << 30)


def vision_bytes(options: EngineOptions, model: VisionLanguageModel) -> tuple[int, int]:
    """Bounds on the largest pass of the tower on a GPU, and on the embeddings that a step holds."""
    vision = model.vision
    tower = vision.tower
    if isinstance(vision, NativeVision):  # a frame is encoded whole, however few of its tokens the step has
        frame_tokens = min(model.max_frame_tokens, options.max_length or model.architecture.max_positions)
        patches = max(GPU_ROWS, frame_tokens * vision.merge_size**2)
        pixels = vision.pixels_per_patch
        num_outputs = 1 + len(vision.deepstack_layers)
    else:
        frame_tokens = vision.tokens_per_tile
        patches = max(GPU_ROWS, vision.num_positions)
        pixels = 3 * vision.patch_size**2
        num_outputs = 1
    shards = model.config.tensor_model_parallel_size
    itemsize = model.activation_dtype.itemsize
    inner = max(tower.ffn_hidden_size, 5 * tower.hidden_size)  # or queries, keys, values, and attention's two results
    # Besides: the outputs so far, the input, two residuals, a norm and the scratch KV cache; and float32 partial sums.
    activations = 2 * pixels + inner // shards + (num_outputs + 6) * tower.hidden_size
    per_patch = itemsize * activations + 4 * (2 + shards) * tower.hidden_size
    per_token = itemsize * num_outputs * model.architecture.hidden_size
    new_tokens = (options.max_batch_tokens or _GPU.batch_tokens) + frame_tokens  # twice, as they are copied
    return patches * per_patch, max(multimodal.CACHE_BYTES, frame_tokens * per_token) + 2 * new_tokens * per_token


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
