"""A small RL run with every piece of the loop, and what ranks run for tests/toolkit/rl/test_loop_ranks.py."""

import asyncio
import random
import time

import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from support import training
from support.training import TEMPERATURE, VOCAB_SIZE

import megaroll
from megaroll import SamplingParams, rl
from megaroll.checkpoints.megatron.live import LiveModel
from megaroll.models.lora.trained import TARGETS

LAYOUTS = {"tp": {"tensor_parallel": 2}, "pp": {"pipeline_parallel": 2}, "ep": {"expert_parallel": 2}, "dp": {}}
SMALL = {"kv_cache_tokens": 1024}
SAMPLED = SamplingParams(n=2, max_tokens=6, seed=3, temperature=TEMPERATURE, logprobs_mode="scaled")


def build(source, layout="dp", dtype="float32", lora=False):
    model = rl.training_model(source, dtype=dtype, **LAYOUTS[layout])
    if lora:
        rl.add_lora(model, rank=3, alpha=5)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [{"params": [each for each in trained if (each.ndim > 1) == is_matrix]} for is_matrix in (True, False)]
    groups[1]["weight_decay"] = 0
    return model, torch.optim.AdamW(groups, lr=1e-2 if lora else 1e-3)


def run(source, folder, steps, resume=False, **settings):
    """Partial rollouts, clipping and a decaying rate. It saves each step, and returns what each step saw."""
    model, optimizer = build(source, **settings)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    first, rollouts, history = 0, None, []
    if resume:
        first, rollouts, extra = rl.load_checkpoint(model, folder, optimizer=optimizer)
        schedule.load_state_dict(extra["schedule"])
    params = [SamplingParams(n=2, max_tokens=size, ignore_eos=True) for size in (3, 8, 20)]
    with megaroll.attach(model, random_seed=0, **SMALL) as engine:
        for step in range(first, steps):
            prompts = [[1, 2, 3] * 6, [4, step], [5]]
            rollouts = rl.rollout(engine, prompts, sampling_params=params, min_groups=2, resume=rollouts, step=step)
            values = torch.nn.utils.rnn.pad_sequence(rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens), True)
            current = rollouts.weight_versions == engine.weight_version
            assert current.any() and torch.equal(values[current], rollouts.log_probs[current])
            (values * (rollouts.token_ids % 2 - 0.5)).sum().backward()
            rl.finalize_grads(model)
            norm = rl.clip_grad_norm(model, 1.0).item()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            history.append((rollouts, norm))
            extra = {"schedule": schedule.state_dict()}
            rl.save_checkpoint(model, folder, step + 1, optimizer=optimizer, rollouts=rollouts, extra=extra)
    return history


def stored(folder):
    """The bytes of an iteration's weights and optimizer tensors."""
    paths = [*folder.glob("*.distcp"), *folder.rglob("*.safetensors")]
    assert len(paths) == 2
    return {path.name: path.read_bytes() for path in paths}


def interrupted(source, folder, settings):
    whole = run(source, folder / "whole", 3, **settings)
    parts = run(source, folder / "parts", 2, **settings) + run(source, folder / "parts", 3, True, **settings)
    return whole, parts


def saved_again(source, folder, again, settings):
    """Load a run on this layout, and save it. Returns this replica's rollouts."""
    model, optimizer = build(source, **settings)
    step, rollouts, extra = rl.load_checkpoint(model, folder, optimizer=optimizer)
    rl.save_checkpoint(model, again, step, optimizer=optimizer, rollouts=rollouts, extra=extra)
    return rollouts


def backward(model, replicas=1, **settings):
    """On `training.batch()`, which the replicas split."""
    own = slice(dist.get_rank() if replicas > 1 else 0, None, replicas)
    prompts, continuations, factors = (part[own] for part in training.batch())
    values = rl.log_probs(model, prompts, continuations, temperature=TEMPERATURE, vocab_size=VOCAB_SIZE, **settings)
    (replicas * training.weighted(values, factors)).backward()
    rl.finalize_grads(model)


def clipped(source, layout):
    """The norm before and after clipping to 0.5."""
    model, _ = build(source, layout)
    backward(model, 2 if layout in ("dp", "ep") else 1)
    return rl.clip_grad_norm(model, 0.5).item(), rl.clip_grad_norm(model, float("inf")).item()


def part_of(whole, shard):
    rows, columns = shard.part
    return whole[[row for run in rows for row in run], columns.start : columns.stop]


@torch.no_grad()
def randomize(adapter):
    """The same factors on every layout. Returns them whole."""
    generator = torch.Generator().manual_seed(0)
    wholes = {name: torch.randn(shape, generator=generator) / 8 for name, shape in adapter.shapes.items()}
    for shard in adapter.shards():
        shard.tensor.copy_(part_of(wholes[shard.name], shard))
    return wholes


def merged_gradients(stock, wholes, scale):
    """Of the factors, from a stock model that has `scale * b @ a` merged into its weights."""
    weights = dict(stock.named_parameters())
    names = [name.removesuffix(".lora_a") for name in wholes if name.endswith("_a")]
    for name in names:
        weights[f"{name}.weight"].data += scale * wholes[f"{name}.lora_b"] @ wholes[f"{name}.lora_a"]
    _, grads = training.stock_gradients(stock)
    of_a = {f"{name}.lora_a": scale * wholes[f"{name}.lora_b"].T @ grads[f"{name}.weight"] for name in names}
    return of_a | {f"{name}.lora_b": scale * grads[f"{name}.weight"] @ wholes[f"{name}.lora_a"].T for name in names}


def adapted(source, layout, expected, settings):
    """With a random adapter: the largest error of its gradients, and whether the rollouts have the trainer's bits."""
    return check_adapter(build(source, layout, lora=True)[0], layout, expected, settings)


def check_adapter(model, layout, expected, settings):
    adapter = LiveModel(model).adapter
    randomize(adapter)
    backward(model, 2 if layout in ("dp", "ep") else 1, **settings)
    errors = [
        training.relative_error(getattr(each.tensor, "main_grad", each.tensor.grad), part_of(expected[each.name], each))
        for each in adapter.shards()
    ]
    with megaroll.attach(model, vocab_size=VOCAB_SIZE, **SMALL) as engine:
        rollouts = rl.rollout(engine, [list(range(20)), [3]], sampling_params=SAMPLED)
    values = rl.log_probs(model, rollouts.prompt_tokens, rollouts.tokens, temperature=TEMPERATURE, **settings)
    return max(errors), [each.tolist() for each in values] == [sample.log_probs for sample in rollouts.samples]


async def late_replies(sample):
    await asyncio.sleep(sample.tokens[-1] % 4 / 50)
    return training.two_more_turns(sample)


def late_plain_replies(sample):
    time.sleep(sample.tokens[-1] % 4 / 50)
    return training.two_more_turns(sample)


def with_environments(source, layout):
    """For each way to run the environment: the trajectories. Under EP, rank 1 has no prompts."""
    model, _ = build(source, layout)
    prompts = [] if layout == "ep" and dist.get_rank() else [[1, 2, 3], [4]]
    ways = [
        {"environment": training.two_more_turns},
        {"environment": late_replies},
        {"environment": late_plain_replies, "environment_threads": 3},
    ]
    with megaroll.attach(model, **SMALL) as engine:
        found = [rl.rollout(engine, prompts, sampling_params=SAMPLED, step=0, **way) for way in ways]
    return [training.trajectories(each.samples) for each in found]


def play_with_adapter(source, seed):
    """Random engine options, partial rollouts and late replies, with other adapters in the batch.

    Returns pairs: a token's log-probability under the adapter that was being trained, and the trainer's.
    """
    rng = random.Random(seed)
    model = rl.training_model(source.folders[0])
    adapter = rl.add_lora(model, rank=rng.choice([1, 17]), targets=rng.sample(list(TARGETS)[:4], rng.randint(1, 4)))
    randomize(adapter)
    options = {
        "kv_cache_tokens": rng.choice([128, 1024]),
        "block_size": rng.choice([1, 5, 16]),
        "max_batch_size": rng.choice([3, 64]),
        "max_batch_tokens": rng.choice([9, 256]),
        "max_loras": 1,
    }
    loras = [None, None, *source.adapters[:2]]
    rollouts, checked = None, []
    with megaroll.attach(model, random_seed=seed, **options) as engine:
        for step in range(2):
            params = [SamplingParams(n=2, max_tokens=rng.randint(1, 9), lora=lora) for lora in loras]
            settings = {"min_groups": None if step else 1, "resume": rollouts, "environment": late_replies}
            rollouts = rl.rollout(engine, [[1, 2, 3] * 4] * 4, sampling_params=params, step=step, **settings)
            for sample in (sample for sample in rollouts.samples if sample.sampling_params.lora is None):
                (values,) = rl.log_probs(model, [sample.prompt_tokens], [sample.tokens])
                each = zip(sample.log_probs, values.tolist(), sample.weight_versions, strict=True)
                checked += [(found, expected) for found, expected, version in each if version == step]
            adapter.layers[0].b.data.mul_(1.5)
    return checked


def stock(folder, name, layout):
    from support import rl_ranks  # it reads its folder from the command line

    rl_ranks.FOLDER, rl_ranks.RANK = folder, dist.get_rank()
    return rl_ranks.stock(name, layout)


def adapted_stock(folder, name, layout, expected):
    """As `adapted`, on Megatron's own chunks under its DistributedDataParallel."""
    with stock(folder, name, layout) as chunks:
        rl.add_lora(chunks, rank=3, alpha=5)
        wrapped = [DistributedDataParallel(each.config, DistributedDataParallelConfig(), each) for each in chunks]
        return check_adapter(wrapped, layout, expected, {})


def explained(folder, name, layout):
    """A stock model in which a hook changes the last layer but one."""
    with stock(folder, name, layout) as chunks:
        with megaroll.attach(chunks, vocab_size=VOCAB_SIZE, **SMALL) as engine:
            rollouts = rl.rollout(engine, [list(range(9)), [3]], sampling_params=SAMPLED)
        before = rl.explain_mismatch(chunks, rollouts, temperature=TEMPERATURE)
        for layer in (layer for chunk in chunks for layer in chunk.decoder.layers):
            if layer.layer_number == chunks[0].config.num_layers - 1:
                layer.self_attention.register_forward_hook(lambda _module, _inputs, out: (out[0] * 1.1, out[1]))
        return before, rl.explain_mismatch(chunks, rollouts, temperature=TEMPERATURE)
