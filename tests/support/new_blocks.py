"""Blocks that the source knows nothing of, a model made of them, and that model in plain torch."""

import copy
from dataclasses import replace
from typing import ClassVar

import torch
import torch.nn.functional as F

from megaroll import SamplingParams, loading, rl
from megaroll.assembly import new_engine
from megaroll.base.options import Layout
from megaroll.checkpoints.lazy import in_memory
from megaroll.checkpoints.source import open_checkpoint
from megaroll.models import weights
from megaroll.models.architecture import LayerBlocks
from megaroll.models.layers.attention import Attention
from megaroll.models.layers.block import Block, linear_shapes, norm_shapes, under
from megaroll.models.layers.linear import ColumnLinear, RowLinear
from megaroll.models.layers.norm import Norm
from megaroll.models.layers.registry import BLOCKS
from megaroll.models.parallel.ranks import Ranks
from megaroll.models.shapes import tensor_shapes
from megaroll.ops.interface import Activation

RESIDUAL_SCALE = 0.3
SMALL_HEADS = {"num_query_groups": 4, "kv_channels": 8}
SMALL_HEADS_ROPE_BASE = 50.0
PROMPTS = [list(range(20, 41)), [7, 8, 9], [5]]


class SandwichAttention(Attention):
    """A norm after attention, and a scaled residual branch."""

    @classmethod
    def tensor_shapes(cls, architecture):
        norm = norm_shapes(architecture.normalization, architecture.hidden_size)
        return super().tensor_shapes(architecture) | under("post_layernorm", norm)

    def __init__(self, config, **more):
        super().__init__(config, **more)
        self.post_layernorm = Norm(config, config.hidden_size, config.layernorm_epsilon)

    def emit(self, ex, x):
        return ex.scale(ex.norm(super().emit(ex, x), self.post_layernorm), RESIDUAL_SCALE)


class SmallHeadAttention(Attention):
    """Its KV cache has another shape than the other layers', and its RoPE another base."""

    @classmethod
    def tensor_shapes(cls, architecture):
        return super().tensor_shapes(replace(architecture, **SMALL_HEADS))

    def __init__(self, config, *, architecture, **more):
        config = copy.copy(config)
        vars(config).update(SMALL_HEADS)
        rope = replace(architecture.rope, base=SMALL_HEADS_ROPE_BASE)
        super().__init__(config, architecture=replace(architecture, rope=rope), **more)


class TwoPathMLP(torch.nn.Module, Block):
    """No subclass of Megatron's. It has two values of one width alive at once, and a step in plain torch."""

    tp_axes: ClassVar = {"left.weight": 0, "left.bias": 0, "right.weight": 0, "down.weight": 1}

    @classmethod
    def tensor_shapes(cls, architecture):
        size = architecture.hidden_size
        linears = {"left": True, "right": False, "down": True}
        return {k: v for name, bias in linears.items() for k, v in under(name, linear_shapes(size, size, bias)).items()}

    def __init__(self, config, *, pg_collection, **_):
        super().__init__()
        size = config.hidden_size
        shared = {"config": config, "init_method": config.init_method, "tp_group": pg_collection.tp}
        self.left = ColumnLinear(size, size, bias=True, **shared)
        self.right = ColumnLinear(size, size, bias=False, **shared)
        self.down = RowLinear(size, size, bias=True, input_is_parallel=True, skip_bias_add=True, **shared)

    def emit(self, ex, x):
        left = ex.column_linear(x, self.left, Activation("gelu"))
        right = ex.column_linear(x, self.right)
        right = ex.call(torch.abs, right, self.right.output_size_per_partition)
        return ex.add(ex.row_linear(ex.add(left, right), self.down), x)


BLOCKS.update(sandwich=SandwichAttention, small_heads=SmallHeadAttention, two_paths=TwoPathMLP)
LAYERS = (
    LayerBlocks("sandwich", "mlp"),
    LayerBlocks(None, "two_paths"),
    LayerBlocks("small_heads", None),
    LayerBlocks("sandwich", "two_paths"),
)


def random_model(llama_folder):
    """A Llama's checkpoint with LAYERS in place of its own, and its tensors."""
    return with_random_tensors(llama_folder, num_layers=len(LAYERS), blocks=LAYERS, tied_embeddings=False)


def with_random_tensors(folder, seed=0, dtype=torch.float32, **changes):
    """A checkpoint like that in `folder`, with `changes` to its architecture, and its tensors."""
    checkpoint = open_checkpoint(folder)
    architecture = replace(checkpoint.architecture, **changes)
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, shape in tensor_shapes(architecture).items():
        noise = torch.randn(shape, generator=generator)
        tensors[name] = (1 + 0.3 * noise if "layernorm" in name else noise * shape[-1] ** -0.5).to(dtype)
    lazy = {name: in_memory(tensor) for name, tensor in tensors.items()}
    return replace(checkpoint, architecture=architecture, tensors=lazy), tensors


def build(checkpoint, device="cpu", dtype=torch.float32, training=False, **layout):
    load = weights.load_for_training if training else weights.load
    return loading.build_model(checkpoint, Layout(**layout), Ranks(), torch.device(device), dtype, load)


def engine_of(model, **options):
    return new_engine(model, None, {"kv_cache_tokens": 512} | options)


def sample(engine, max_tokens=5, prompts=PROMPTS):
    """(prompt, tokens, log-probabilities) of two samples for each prompt."""
    params = SamplingParams(n=2, max_tokens=max_tokens, seed=1, ignore_eos=True)
    results = engine.generate(prompts, sampling_params=params)
    assert [result.error for result in results] == [None] * len(results)
    return [(each.prompt_tokens, each.generated_tokens, each.generated_log_probs) for each in results]


def training_log_probs(model, samples):
    return rl.log_probs(model, [prompt for prompt, _, _ in samples], [tokens for _, tokens, _ in samples])


def on_ranks(llama_folder, layout):
    return _sample_and_score(random_model(llama_folder)[0], layout)


def folder_on_ranks(folder, layout):
    return _sample_and_score(open_checkpoint(folder), layout)


def _sample_and_score(checkpoint, layout):
    """What each rank of `layout` samples, and what its training pass says of those tokens."""
    with engine_of(build(checkpoint, **layout)) as engine:
        samples = sample(engine)
    return samples, [each.tolist() for each in training_log_probs(build(checkpoint, training=True, **layout), samples)]


def plain_log_probs(architecture, tensors, prompt, continuation):
    """The model in plain torch, with none of megaroll's code."""

    def linear(x, name):
        return F.linear(x, tensors[f"{name}.weight"], tensors.get(f"{name}.bias"))

    def norm(x, name):
        return F.rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], architecture.layernorm_epsilon)

    def attention(x, name, groups, size, base):
        heads = linear(x, f"{name}.linear_qkv").view(len(x), groups, -1, size)
        angles = torch.arange(len(x))[:, None] * base ** (-torch.arange(0, size, 2) / size)

        def rotated(x):
            first, second = x.transpose(0, 1).chunk(2, -1)
            return torch.cat(
                [first * angles.cos() - second * angles.sin(), second * angles.cos() + first * angles.sin()], -1
            )

        queries, keys, values = rotated(heads[:, :, :-2].flatten(1, 2)), rotated(heads[:, :, -2]), heads[:, :, -1]
        out = F.scaled_dot_product_attention(queries, keys, values.transpose(0, 1), is_causal=True, enable_gqa=True)
        return linear(out.transpose(0, 1).flatten(1), f"{name}.linear_proj")

    tokens = torch.tensor(prompt + continuation)
    hidden = tensors["embedding.word_embeddings.weight"][tokens[:-1]]
    for index, (mixer, mlp) in enumerate(LAYERS):
        layer = f"decoder.layers.{index}"
        name = f"{layer}.self_attention"
        if mixer == "sandwich":
            shape = architecture.num_query_groups, architecture.kv_channels, architecture.rope.base
            attended = attention(norm(hidden, f"{layer}.input_layernorm"), name, *shape)
            hidden = hidden + RESIDUAL_SCALE * norm(attended, f"{name}.post_layernorm")
        elif mixer == "small_heads":
            x = norm(hidden, f"{layer}.input_layernorm")
            hidden = hidden + attention(x, name, *SMALL_HEADS.values(), SMALL_HEADS_ROPE_BASE)
        name = f"{layer}.mlp"
        if mlp == "mlp":
            gate, up = linear(norm(hidden, f"{layer}.pre_mlp_layernorm"), f"{name}.linear_fc1").chunk(2, -1)
            hidden = hidden + linear(F.silu(gate) * up, f"{name}.linear_fc2")
        elif mlp == "two_paths":
            x = norm(hidden, f"{layer}.pre_mlp_layernorm")
            both = F.gelu(linear(x, f"{name}.left")) + linear(x, f"{name}.right").abs()
            hidden = hidden + linear(both, f"{name}.down") + x
    logits = linear(norm(hidden, "decoder.final_layernorm"), "output_layer")[:, : architecture.vocab_size]
    return logits.log_softmax(-1).gather(1, tokens[1:, None])[len(prompt) - 1 :, 0]
