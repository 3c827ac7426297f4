"""Models, a batch and a training loop for the tests of `megaroll.rl`, in one process or on several ranks."""

import contextlib
import random

import torch
from support import stock_megatron
from torch.multiprocessing.reductions import StorageWeakRef

from megaroll import SamplingParams, rl

VOCAB_SIZE = 120  # of 128 rows
TEMPERATURE = 0.7
LLAMA = stock_megatron.LLAMA_ARGS | {"hidden_dropout": 0.0, "attention_dropout": 0.0}
MOE = LLAMA | {
    "num_experts": 8,
    "moe_router_topk": 3,
    "moe_ffn_hidden_size": 16,
    "moe_router_load_balancing_type": "none",
}
MODELS = {
    "llama": LLAMA | {"num_layers": 4},
    "gpt": LLAMA
    | {
        "normalization": "LayerNorm",
        "position_embedding_type": "learned_absolute",
        "swiglu": False,
        "add_bias_linear": True,
        "group_query_attention": False,
        "untie_embeddings_and_output_weights": False,
    },
    # With one query group, both ranks of TP 2 hold the same keys.
    "windowed": LLAMA
    | {
        "num_query_groups": 1,
        "qk_layernorm": True,
        "window_size": (5, 0),
        "window_attn_skip_freq": 2,
        "softmax_type": "learnable",
        "use_rope_scaling": True,
        "rope_scaling_factor": 32.0,
        "rotary_percent": 0.5,
    },
    "latent": LLAMA | stock_megatron.LATENT_ARGS,
    "moe": MOE | {"moe_shared_expert_intermediate_size": 16, "moe_shared_expert_gate": True},
    "sigmoid-moe": MOE | {"moe_router_score_function": "sigmoid", "moe_router_enable_expert_bias": True},
}


def batch():
    """Prompts, continuations and a weight for each token. Some share a prefix, and two are the same."""
    rng = random.Random(0)
    stem, other, *tails = ([rng.randrange(VOCAB_SIZE) for _ in range(size)] for size in (9, 1, 7, 20, 3, 12))
    prompts, continuations = [stem, stem, other, stem + tails[3][:2], stem], [*tails, tails[0]]
    return prompts, continuations, [torch.tensor([rng.gauss(0, 1) for _ in tail]) for tail in continuations]


def weighted(values, weights):
    return sum((each * weight).sum() for each, weight in zip(values, weights, strict=True))


def stock_logits(model, tokens):
    return model(torch.tensor([tokens]), torch.arange(len(tokens))[None], None)[0]


def stock_log_probs(model, prompts, continuations, temperature=TEMPERATURE, vocab_size=VOCAB_SIZE):
    values = []
    for prompt, continuation in zip(prompts, continuations, strict=True):
        logits = stock_logits(model, (prompt + continuation)[:-1])[len(prompt) - 1 :, :vocab_size]
        values.append((logits / temperature).log_softmax(-1)[range(len(continuation)), continuation])
    return values


def stock_gradients(model, **settings):
    prompts, continuations, weights = batch()
    with torch.enable_grad():
        values = stock_log_probs(model, prompts, continuations, **settings)
        named = dict(model.named_parameters())
        grads = torch.autograd.grad(weighted(values, weights), named.values(), materialize_grads=True)
    return [each.detach() for each in values], dict(zip(named, grads, strict=True))


def relative_error(found, expected):
    return ((found - expected).norm() / expected.norm().clamp(min=1e-3)).item()


@contextlib.contextmanager
def saved_bytes(model):
    """The size of each storage that autograd keeps meanwhile, other than the weights'."""
    weights, sizes = {StorageWeakRef(each.untyped_storage()) for each in model.parameters()}, {}

    def note(tensor):
        if (storage := StorageWeakRef(tensor.untyped_storage())) not in weights:
            sizes[storage] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield sizes


def train(model, engine, steps=20, update=lambda: None, own=0):
    """Real optimizer steps. Returns the largest mismatch, the versions and a fixed text's scores."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    params = SamplingParams(n=2, max_tokens=4, temperature=TEMPERATURE, logprobs_mode="scaled", seed=0)
    mismatch, versions, scores = 0.0, [], []
    for step in range(steps):
        rollouts = rl.rollout(engine, [[1 + own, 2, 3 + step], list(range(5, 24))], sampling_params=params)
        values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens, temperature=TEMPERATURE)
        values = torch.nn.utils.rnn.pad_sequence(values, batch_first=True)
        mismatch = max(mismatch, (values - rollouts.log_probs).abs().max().item())
        versions += set(rollouts.weight_versions[rollouts.mask].tolist())
        (-values * (rollouts.token_ids % 2 - 0.5)).sum().backward()
        rl.finalize_grads(model)
        optimizer.step()
        optimizer.zero_grad()
        update()
        if step in (0, steps - 1):
            scores.append(engine.score([[1, 2]], [[3, 4]])[0].generated_log_probs)
    return {"mismatch": mismatch, "versions": versions, "scores": scores}


def assert_trained_exactly(result, steps=20):
    assert result["mismatch"] == 0
    assert result["versions"] == list(range(steps))
    assert result["scores"][0] != result["scores"][1]


def two_more_turns(sample):
    return [7, 8, sample.tokens[-1]] * 6 if len(sample.turns) < 3 else None


def trajectories(samples):
    names = ("prompt_index", "sample_index", "tokens", "mask", "log_probs", "routed_experts", "finish_reason")
    return sorted([getattr(sample, name) for name in names] for sample in samples)


def in_pieces(engine, min_groups, **params):
    """The same groups whether or not they are cut and resumed. Returns them, and the number of calls."""
    params = [
        SamplingParams(n=2, seed=1, max_tokens=size, ignore_eos=True, presence_penalty=0.5, **params)
        for size in (2, 7, 4)
    ]
    settings = {"environment": two_more_turns, "min_groups": min_groups}
    rollouts = rl.rollout(engine, [[1, 2, 3], [4, 5], [6]], sampling_params=params, **settings)
    samples, calls = rollouts.samples, 1
    while rollouts.unfinished:
        rollouts = rl.rollout(engine, [], sampling_params=[], resume=rollouts, **settings)
        samples, calls = samples + rollouts.samples, calls + 1
    return trajectories(samples), calls
