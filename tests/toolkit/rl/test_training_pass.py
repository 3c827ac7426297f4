"""The options of `rl.log_probs`: entropy, auxiliary losses, replayed routing, and the ways to save memory."""

import contextvars
import gc
import json
import weakref
from unittest import mock

import pytest
import torch
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.transformer.moe import router_replay
from support import forked, pass_ranks, stock_megatron, training
from support.paths import ROOT
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE

import megaroll
from megaroll import MegarollError, SamplingParams, rl
from megaroll.models.training import sequences

LAYOUTS = [
    *[(name, "tp") for name in ("gpt", "windowed", "moe")],
    *[(name, "pp") for name in ("gpt", "sigmoid-moe")],
    *[("moe", "ep"), ("moe", "tp-ep"), ("llama", "vpp")],
]


@pytest.fixture(scope="module")
def expected(runs):
    with stock_megatron.on_cpu():
        found = {name: pass_ranks.stock_results(name) for name in MODELS}
    for name, results in found.items():
        torch.save(results, runs / f"{name}.pass.pt")
    return found


@pytest.fixture(scope="module")
def launched(runs, expected):
    jobs = [*(["frugal", *case] for case in LAYOUTS), ["kept_by_sequence_parallelism"], ["stages_overlap"]]
    jobs.append(["adapted"])
    done = forked.run_ranks(2, ROOT / "tests" / "support" / "pass_ranks.py", runs, json.dumps(jobs))
    assert done.returncode == 0, done.stderr[-6000:]
    results = [json.loads((runs / f"pass.{rank}.json").read_text()) for rank in range(2)]
    return lambda *job: [each[json.dumps(job)] for each in results]


def grads_of(model):
    grads = {path: parameter.grad for path, parameter in model.named_parameters()}
    model.zero_grad()
    return grads


def assert_gradients(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    for path, grad in found.items():
        assert training.relative_error(grad, expected[path]) < tolerance, path


@pytest.mark.parametrize("name", MODELS)
def test_entropies_and_gradients_are_the_stock_models_however_memory_is_saved(runs, expected, name):
    model, balanced = rl.training_model(runs / name), "moe" in name
    wanted = expected[name]["balanced" if balanced else "plain"]
    values = pass_ranks.backward(model, balanced=balanced)
    torch.testing.assert_close(
        [list(map(torch.tensor, rows)) for rows in values], expected[name]["values"], atol=1e-4, rtol=0
    )
    assert_gradients(grads_of(model), wanted)
    assert pass_ranks.backward(model, balanced=balanced, max_batch_tokens=65) == values
    kept = grads_of(model)
    assert_gradients(kept, wanted)
    assert pass_ranks.backward(model, balanced=balanced, **pass_ranks.FRUGAL) == values
    assert all(torch.equal(grad, kept[path]) for path, grad in grads_of(model).items())
    tokens, starts, _ = pass_ranks.batch()
    with megaroll.load(runs / name) as engine:
        pairs = [(each[:start], each[start:]) for each, start in zip(tokens, starts, strict=True)]
        scored = engine.score(*map(list, zip(*pairs, strict=True)), temperature=TEMPERATURE)
    assert values[0] == [result.generated_log_probs for result in scored]


@pytest.mark.parametrize(("name", "layout"), LAYOUTS)
def test_two_ranks_have_the_bits_of_one_and_the_stock_gradients(runs, launched, name, layout):
    alone = pass_ranks.backward(rl.training_model(runs / name))
    for rank, found in enumerate(launched("frugal", name, layout)):
        own = [slice(1), slice(1, None)][rank] if layout == "ep" else slice(None)
        assert found["values"] == [rows[own] for rows in alone]
        assert found["error"] < 1e-4


def test_an_adapter_trains_under_sequence_parallelism_and_recomputation(launched):
    for base, plain, frugal, error in launched("adapted"):
        assert base != plain == frugal and error < 1e-5


def test_sequence_parallelism_halves_what_is_kept_and_refuses_hooks(launched):
    for share, refusal in launched("kept_by_sequence_parallelism"):
        assert 0.5 <= share < 0.65 and "forward hook" in refusal


def test_microbatches_overlap_across_stages(launched):
    assert launched("stages_overlap") == [{"forward": 3, "backward": 3}] * 2


def test_a_microbatch_keeps_to_its_budget_and_counts_a_shared_prompt_once(runs):
    model, sizes = rl.training_model(runs / "llama"), []
    model.decoder.layers[0].register_forward_pre_hook(lambda module, inputs: sizes.append(len(inputs[0])))
    prompts = [[1] * 10] * 3 + [[2] * 30, [3], [4]]
    rl.log_probs(model, prompts, [[index, 5, 6] for index in range(6)], max_batch_tokens=15)
    assert sizes == [14, 12, 32, 6]


def test_recomputation_runs_in_the_forward_context_once_and_is_freed(runs):
    model, factor = rl.training_model(runs / "sigmoid-moe"), contextvars.ContextVar("factor", default=1.0)
    model.decoder.layers[0].input_layernorm.register_forward_hook(lambda *call: call[2] * factor.get())
    context, grads, counts = contextvars.copy_context(), [], []
    context.run(factor.set, 2.0)
    for recompute in (False, True):
        context.run(rl.log_probs, model, [[1, 2]], [[3, 4]], recompute=recompute)[0].sum().backward()
        grads.append(grads_of(model))
        counts.append(model.decoder.layers[0].mlp.router.local_tokens_per_expert.sum().item())
    assert all(torch.equal(grad, grads[0][path]) for path, grad in grads[1].items()) and counts == [9, 18]

    made, init = [], sequences.WholeSequences.__init__
    with mock.patch.object(sequences.WholeSequences, "__init__", lambda *a: made.append(weakref.ref(a[0])) or init(*a)):
        rl.log_probs(model, [[1, 2]], [[3, 4]], recompute=True, return_aux_losses=True)
    gc.collect()
    assert [each() for each in made] == [None]

    (values,) = rl.log_probs(model, [[1, 2]], [[3, 4]], recompute=True)
    with torch.no_grad():
        model.decoder.layers[1].input_layernorm.weight.add_(1)
    with pytest.raises(MegarollError, match="weights changed"):
        values.sum().backward()


def test_experts_are_grouped_unless_a_hook_needs_them_called(runs):
    model = rl.training_model(runs / "moe")
    linear = model.decoder.layers[0].mlp.experts.local_experts[0].linear_fc1
    with mock.patch.object(linear, "multiply", wraps=linear.multiply) as multiply:
        grouped, grads = pass_ranks.backward(model), grads_of(model)
        assert not multiply.called
        linear.register_forward_hook(lambda *_: None)
        assert pass_ranks.backward(model) == grouped and multiply.called
    assert_gradients(grads, grads_of(model), 1e-5)


@pytest.mark.parametrize("name", ["moe", "sigmoid-moe"])
def test_replayed_routing_is_megatrons(runs, name):
    model = rl.training_model(runs / name)
    params = SamplingParams(n=2, max_tokens=5, seed=0, routed_experts=True, ignore_eos=True)
    with megaroll.attach(model) as engine:
        rollouts = rl.rollout(engine, [[1, 2, 3, 4], [5]], sampling_params=params)
    pairs, routes = (rollouts.prompt_tokens, rollouts.tokens), rollouts.routed_experts
    for given in (routes, [None, *(sample.routed_experts for sample in rollouts.samples[1:])]):
        assert torch.equal(torch.stack(rl.log_probs(model, *pairs, routed_experts=given)), rollouts.log_probs)

    # Now the samples of a prompt disagree about its routing, and with the router.
    routes[1:, :3] = (routes[1:, :3] + 1) % 8
    values = rl.log_probs(model, *pairs, routed_experts=routes, recompute=True, max_batch_tokens=16)
    assert (torch.stack(values) - rollouts.log_probs)[1:].abs().amax(1).min() > 1e-3
    torch.cat(values).sum().backward()
    with stock_megatron.on_cpu(), mock.patch.object(router_replay.RouterReplay, "global_router_replay_instances", []):
        stock = stock_megatron.build(MODELS[name] | {"moe_enable_routing_replay": True})
        for prompt, tokens, given, ours in zip(*pairs, routes, values, strict=True):
            router_replay.RouterReplay.set_replay_data(given[: len(prompt + tokens) - 1].long().unbind(1))
            router_replay.RouterReplay.set_global_router_replay_action(router_replay.RouterReplayAction.REPLAY_FORWARD)
            with torch.enable_grad():
                (theirs,) = training.stock_log_probs(stock, [prompt], [tokens], temperature=1)
                theirs.sum().backward()
            torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)
    assert_gradients(grads_of(model), grads_of(stock))


@pytest.mark.parametrize("name", ["gpt", "moe"])
def test_main_grad_takes_the_gradients_of_bfloat16_matrices_unrounded(name):
    with stock_megatron.on_cpu(), mock.patch("torch.cuda.current_stream"):
        chunk = stock_megatron.build(MODELS[name]).bfloat16()
        wide = stock_megatron.build(MODELS[name]).bfloat16().float()
        with torch.enable_grad():
            config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
            model = DistributedDataParallel(chunk.config, config, chunk)
            weight = chunk.decoder.layers[0].self_attention.linear_qkv.weight
            (asked,) = torch.autograd.grad(rl.log_probs(model, [[1, 2]], [[3]], vocab_size=VOCAB_SIZE)[0], weight)
            assert asked.any() and not weight.main_grad.any()
            for each in (model, wide):
                pass_ranks.backward(each, **pass_ranks.FRUGAL)
    matrices = {path: each for path, each in chunk.named_parameters() if each.ndim == 2}
    matrices = {path: each for path, each in matrices.items() if "position" not in path and "gate_weight" not in path}
    expected = grads_of(wide)
    assert all(parameter.grad is None for parameter in chunk.parameters())
    assert_gradients(
        {path: each.main_grad for path, each in matrices.items()}, {p: expected[p] for p in matrices}, 1e-5
    )


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("gpt", {"routed_experts": [None]}, "no experts"),
        ("gpt", {"return_aux_losses": True}, "no experts"),
        ("gpt", {"max_batch_tokens": 0}, "max_batch_tokens"),
        ("gpt", {"recompute": "full"}, "recompute"),
        ("moe", {"routed_experts": []}, "each of the 1 sequences"),
        ("moe", {"routed_experts": [[[[0, 1, 2]]] * 2]}, "2 expert layers"),
        ("moe", {"routed_experts": [[[[0, 1, 2]], []]]}, "2 expert layers"),
        ("moe", {"routed_experts": [[[[0, 1, 1]] * 2] * 2]}, "different experts"),
        ("moe", {"routed_experts": [[[[0, 1, 8]] * 2] * 2]}, "from 0 to 7"),
        ("moe", {"routed_experts": [[[[0, 1, 2]] * 2]]}, "from the start of the prompt"),
    ],
)
def test_bad_options(runs, name, settings, cause):
    with pytest.raises(MegarollError, match=cause):
        rl.log_probs(rl.training_model(runs / name), [[1, 2]], [[3]], **settings)


def test_an_empty_call_has_the_same_form(runs):
    values, entropies, losses = rl.log_probs(
        rl.training_model(runs / "moe"), [[1]], [[]], return_entropy=True, return_aux_losses=True
    )
    assert len(values[0]) == len(entropies[0]) == 0 and losses == dict.fromkeys(pass_ranks.COEFFICIENTS, 0)
