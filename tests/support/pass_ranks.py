"""The options of `rl.log_probs` beside a stock model. As a script, what each rank runs: `pass_ranks.py FOLDER`."""

import json
import os
import random
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support import forked, stock_megatron, training
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE

from megaroll import MegarollError, rl
from megaroll.models.training import scores

COEFFICIENTS = {"aux_loss": 3.0, "seq_aux_loss": 5.0, "z_loss": 0.7}
LENGTH = 39
FRUGAL = {"recompute": True, "max_batch_tokens": 65, "sequence_parallel": True}


def batch():
    """Sequences of one length, so that a stock model takes them at once. They fork inside and after a cache block."""
    rng = random.Random(1)
    trunk, *others = ([rng.randrange(VOCAB_SIZE) for _ in range(LENGTH)] for _ in range(5))
    sequences = [trunk, trunk[:18] + others[0][18:], trunk[:18] + others[0][18:34] + others[1][34:], *others[2:], trunk]
    starts = [18, 18, 30, 1, 37, 5]
    factors = torch.randn(2, len(sequences), LENGTH, generator=torch.Generator().manual_seed(0))
    return sequences, starts, factors


def stock_results(name):
    """The scores, and the gradients without and with Megatron's auxiliary losses."""
    sequences, starts, factors = batch()
    tokens = torch.tensor(sequences)
    balancing = {
        "moe_router_load_balancing_type": ["aux_loss", "seq_aux_loss"],
        "moe_aux_loss_coeff": [COEFFICIENTS["aux_loss"], COEFFICIENTS["seq_aux_loss"]],
        "moe_z_loss_coeff": COEFFICIENTS["z_loss"],
    }
    found = {}
    for kind, settings in {"plain": {}, **({"balanced": balancing} if "moe" in name else {})}.items():
        model = stock_megatron.build(MODELS[name] | settings).train()
        with torch.enable_grad():
            logits = model(tokens[:, :-1], torch.arange(LENGTH - 1).expand(len(tokens), -1), None)
            every = (logits[..., :VOCAB_SIZE] / TEMPERATURE).log_softmax(-1)
            both = every.gather(2, tokens[:, 1:, None])[..., 0], -(every.exp() * every).sum(-1)
            values = [[row[start - 1 :] for row, start in zip(rows, starts, strict=True)] for rows in both]
            named = dict(model.named_parameters())
            grads = torch.autograd.grad(loss(values, factors), named.values(), materialize_grads=True)
        found[kind] = dict(zip(named, grads, strict=True))
    return found | {"values": [[each.detach() for each in rows] for rows in values]}


def loss(values, factors):
    terms = (zip(rows, weights, strict=True) for rows, weights in zip(values, factors, strict=True))
    return sum(row @ weight[: len(row)] for pairs in terms for row, weight in pairs)


def backward(model, own=slice(None), balanced=False, **options):
    """Returns the log-probabilities and the entropies, as lists."""
    sequences, starts, factors = batch()
    pairs = [(tokens[:start], tokens[start:]) for tokens, start in zip(sequences, starts, strict=True)][own]
    settings = {"temperature": TEMPERATURE, "vocab_size": VOCAB_SIZE, "return_entropy": True}
    with mock.patch.object(scores, "CHUNK_ROWS", 19 if options else scores.CHUNK_ROWS):
        results = rl.log_probs(model, *zip(*pairs, strict=True), return_aux_losses=balanced, **settings, **options)
    total = loss(results[:2], factors[:, own])
    if balanced:
        total = total + sum(COEFFICIENTS[name] * value for name, value in results[2].items())
    total.backward()
    rl.finalize_grads(model)
    return [[each.tolist() for each in rows] for rows in results[:2]]


def frugal(name, layout):
    """Replicas that share experts get one sequence and five, so that one of them has too few microbatches."""
    own = [slice(1), slice(1, None)][RANK] if layout == "ep" else slice(None)
    balanced = "moe" in name and layout != "ep"
    expected = torch.load(FOLDER / f"{name}.pass.pt")["balanced" if balanced else "plain"]

    def check(model, options):
        values = backward(model, own, balanced, **options)
        return {"values": values, "error": rl_ranks.gradient_error(model, expected, 2 if layout == "ep" else 1)}

    if layout in rl_ranks.LAYOUTS:
        return check(rl_ranks.trainer(name, layout), FRUGAL)
    with rl_ranks.stock(name, layout) as chunks:
        chunks[0].config.sequence_parallel = True  # Megatron's local spec cannot be built with it
        return check(chunks, FRUGAL | {"sequence_parallel": None})


def adapted():
    """With an adapter that is being trained: the scores without it, with it and when frugal, and the gradients' gap."""
    model = rl_ranks.trainer("gpt", "tp")
    base = backward(model)
    adapter = rl.add_lora(model)
    for name, parameter in adapter.named_parameters():
        if name.endswith(".b"):
            parameter.data.copy_(torch.linspace(-0.1, 0.1, parameter.numel()).view_as(parameter))
    values, grads = [], []
    for options in ({}, FRUGAL):
        values.append(backward(model, **options))
        grads.append([parameter.grad for parameter in adapter.parameters()])
        adapter.zero_grad()
    return base, *values, max(map(training.relative_error, *grads))


def kept_by_sequence_parallelism():
    """The share of the saved bytes that remains, and what it says to a hook, which it would not run."""
    model, saved = rl_ranks.trainer("llama", "tp"), {}
    for sequence_parallel in (False, True):
        with training.saved_bytes(model) as sizes:
            rl.log_probs(model, [list(range(63))], [[1]], recompute=True, sequence_parallel=sequence_parallel)
        saved[sequence_parallel] = sum(sizes.values())
    model.decoder.layers[0].input_layernorm.register_forward_hook(lambda module, inputs, output: 2 * output)
    try:
        rl.log_probs(model, [[1, 2]], [[1]], sequence_parallel=True)
    except MegarollError as error:
        return saved[True] / saved[False], str(error)


def stages_overlap():
    """The last stage waits, inside its first microbatch, for the first to begin its second; and back again."""
    model, calls = rl_ranks.trainer("llama", "pp"), {"forward": 0, "backward": 0}
    store = dist.FileStore(str(FOLDER / "overlap"), 2)

    def meet(direction, ahead):
        calls[direction] += 1
        if ahead and calls[direction] == 2:
            store.set(direction, "")
        elif not ahead and calls[direction] == 1:
            store.wait([direction])

    def hook(module, inputs, output):
        meet("forward", RANK == 0)
        output.register_hook(lambda _: meet("backward", RANK == 1))

    model.decoder.layers[0].input_layernorm.register_forward_hook(hook)
    torch.cat(rl.log_probs(model, [[1], [2], [3]], [[4, 5]] * 3, max_batch_tokens=2)).sum().backward()
    return calls


if __name__ == "__main__":
    from support import rl_ranks

    RANK, FOLDER = int(os.environ["RANK"]), Path(sys.argv[1])
    dist.init_process_group("gloo")
    results = {}
    for call, *arguments in json.loads(sys.argv[2]):
        results[json.dumps([call, *arguments])] = globals()[call](*arguments)
        forked.close_groups()
    (FOLDER / f"pass.{RANK}.json").write_text(json.dumps(results))
    dist.barrier()
