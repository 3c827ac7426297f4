from fractions import Fraction

import pytest
import torch
from support import rl_loop, stock_megatron, training

import megaroll
from megaroll import JsonSchema, MegarollError, SamplingParams, rl


@pytest.mark.parametrize(
    "settings", [{"dtype": "bfloat16"}, pytest.param({"lora": True}, marks=pytest.mark.heavy)], ids=str
)
def test_a_resumed_run_is_the_uninterrupted_one(runs, tmp_path, settings):
    whole, parts = rl_loop.interrupted(runs / "gpt", tmp_path, settings)
    assert parts == whole and whole[1][0].unfinished
    assert rl_loop.stored(tmp_path / "parts/iter_0000003") == rl_loop.stored(tmp_path / "whole/iter_0000003")
    assert rl_loop.stored(tmp_path / "whole/iter_0000002") != rl_loop.stored(tmp_path / "whole/iter_0000003")


def test_a_step_replaces_the_count_of_calls(tiny):
    with megaroll.load(tiny()) as engine:
        counted = [rl.rollout(engine, [[1]], sampling_params=rl_loop.SAMPLED).tokens for _ in range(2)]
        given = [rl.rollout(engine, [[1]], sampling_params=rl_loop.SAMPLED, step=step).tokens for step in (0, 1)]
    assert given == counted and given[0] != given[1]


def test_clipping_is_that_of_torch(runs):
    model, _ = rl_loop.build(runs / "gpt")
    rl_loop.backward(model)
    twins = [torch.nn.Parameter(parameter.detach()) for parameter in model.parameters()]
    for twin, parameter in zip(twins, model.parameters(), strict=True):
        twin.grad = parameter.grad.clone()
    for limit in (1e6, 0.5):
        torch.testing.assert_close(rl.clip_grad_norm(model, limit), torch.nn.utils.clip_grad_norm_(twins, limit))
        torch.testing.assert_close([each.grad for each in model.parameters()], [each.grad for each in twins])
    with pytest.raises(MegarollError, match="max_norm"):
        rl.clip_grad_norm(model, -1)


def test_a_stock_model_resumes_and_megatron_still_reads_the_iteration(runs, tmp_path):
    with stock_megatron.on_cpu():
        model, other, third = (stock_megatron.build(training.MODELS["sigmoid-moe"], seed) for seed in range(3))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        folder = rl.save_checkpoint(model, tmp_path, 4, optimizer=optimizer, vocab_size=training.VOCAB_SIZE)
        assert rl.load_checkpoint(other, tmp_path) == (4, None, None)
        stock_megatron.load_dist(third, folder)
        for each in (other, third):
            torch.testing.assert_close(stock_megatron.weights(each), stock_megatron.weights(model), atol=0, rtol=0)


def test_what_does_not_fit_is_refused_and_changes_nothing(tiny, tmp_path):
    model, optimizer = rl_loop.build(tiny())
    params = SamplingParams(max_tokens=2, structured_output=JsonSchema({"type": "integer"}), logit_bias={1: 2})
    with megaroll.attach(model) as engine:
        rollouts = rl.rollout(engine, [[{"role": "user", "content": "why"}]], sampling_params=params)
    rl.save_checkpoint(model, tmp_path, 0)
    folder = rl.save_checkpoint(model, tmp_path, 1, optimizer=optimizer, rollouts=rollouts, extra=[1])
    assert rl.load_checkpoint(model, tmp_path) == (1, rollouts, [1])

    factored = torch.optim.Adafactor(model.parameters())
    rl_loop.backward(model)
    factored.step()
    before = [parameter.clone() for parameter in model.parameters()]
    for cause, arguments in {
        "Fraction": {"extra": Fraction(1)},
        "rollouts must be": {"rollouts": [1]},
        "cannot be resharded": {"optimizer": factored},
        "not the model's": {"optimizer": torch.optim.SGD(torch.nn.Linear(1, 1).parameters())},
    }.items():
        with pytest.raises(MegarollError, match=cause):
            rl.save_checkpoint(model, tmp_path, 2, **arguments)
    swapped = torch.optim.AdamW([{"params": group["params"]} for group in optimizer.param_groups[::-1]])
    for cause, (iteration, other) in {
        "without an optimizer": (0, optimizer),
        "was AdamW with 2": (1, factored),
        "another group": (1, swapped),
        "no iteration 2": (2, None),
    }.items():
        with pytest.raises(MegarollError, match=cause):
            rl.load_checkpoint(model, tmp_path, iteration, optimizer=other)
    state = folder / "training_state/state.pt"
    for cause, content in {"format version 2": {"version": 2}, "runs no code": Fraction(1), "damaged": {}}.items():
        torch.save(content, state)
        with pytest.raises(MegarollError, match=cause):
            rl.load_checkpoint(model, tmp_path, optimizer=optimizer)
    assert all(map(torch.equal, before, model.parameters()))
