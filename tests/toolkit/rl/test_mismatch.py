"""Each known cause is put into a stock megatron-core model, alone."""

import contextlib
import dataclasses

import pytest
import torch
from support import rl_loop, stock_megatron, training
from support.rl_loop import SAMPLED, SMALL
from support.training import MODELS, TEMPERATURE, VOCAB_SIZE

import megaroll
from megaroll import MegarollError, rl


@contextlib.contextmanager
def sampled(name="llama", vocab_size=128, params=SAMPLED, dtype=torch.float32, **settings):
    with stock_megatron.on_cpu():
        model = stock_megatron.build(MODELS[name] | settings).to(dtype)
        with megaroll.attach(model, vocab_size=vocab_size, **SMALL) as engine:
            rollouts = rl.rollout(engine, [[1, 2, 3], [4]], sampling_params=params, environment=training.two_more_turns)
        yield model, rollouts


def explain(model, rollouts, temperature=TEMPERATURE):
    return rl.explain_mismatch(model, rollouts, temperature=temperature)


def test_nothing_is_blamed_until_something_is_wrong():
    with sampled() as (model, rollouts):
        found = explain(model, rollouts)
        assert found.max_gap < 1e-4 and not found.causes and found.first_layer is None
        assert list(explain(model, rollouts, 1.0).causes) == ["temperature"]
        with model.decoder.layers[2].mlp.register_forward_hook(lambda _module, _inputs, out: (out[0] * 1.1, out[1])):
            found = explain(model, rollouts)
        assert list(found.causes) == ["added code"] and "opens at decoder.layers.2" in str(found)
        model.decoder.layers[1].mlp.linear_fc2.weight.mul_(1.1)
        found = explain(model, rollouts)
        assert list(found.causes) == ["weights"] and found.first_layer is None
        with pytest.raises(MegarollError, match="no finished sample"):
            explain(model, rl.Rollouts([], []))


@pytest.mark.heavy
def test_our_own_model_differs_in_nothing(tiny):
    model = rl.training_model(tiny("granite"))
    rl_loop.randomize(rl.add_lora(model))
    with megaroll.attach(model) as engine:
        found = explain(model, rl.rollout(engine, [[1, 2, 3]], sampling_params=SAMPLED))
    assert found.max_gap < 1e-5 and not found.causes and found.first_layer is None


def test_the_gap_is_that_of_megatrons_loss_over_a_padded_vocabulary():
    with sampled("gpt", VOCAB_SIZE) as (model, rollouts):
        found = explain(model, rollouts)
        values = training.stock_log_probs(model, rollouts.prompt_tokens, rollouts.tokens, vocab_size=None)
    gaps = (torch.nn.utils.rnn.pad_sequence(values, batch_first=True) - rollouts.log_probs)[rollouts.mask].abs()
    assert (found.max_gap, found.mean_gap) == pytest.approx((gaps.max().item(), gaps.mean().item()), abs=1e-5)
    assert list(found.causes) == ["padded vocabulary"] and found.max_gap > 0.01


def test_dropout_is_named_and_the_trainer_is_left_as_it_was():
    with sampled(hidden_dropout=0.1) as (model, rollouts):
        state = torch.get_rng_state()
        found = explain(model.train(), rollouts)
        assert torch.equal(state, torch.get_rng_state()) and all(module.training for module in model.modules())
        assert not any(module._forward_hooks for module in model.modules())
    assert list(found.causes) == ["dropout"] and found.first_layer == "embedding"
    assert "hidden_dropout=0.1" in str(found)


def test_truncated_log_probabilities_are_named():
    with sampled(params=dataclasses.replace(SAMPLED, logprobs_mode="sampled", top_k=3)) as (model, rollouts):
        found = explain(model, rollouts)
    assert list(found.causes) == ["logprobs_mode"] and "top_k" in str(found)


@pytest.mark.heavy
def test_bfloat16_rounds_differently_and_flips_experts():
    with sampled("moe", dtype=torch.bfloat16) as (model, rollouts):
        found = explain(model, rollouts)
    assert set(found.causes) == {"precision", "routing"} and found.first_layer == "decoder.layers.0"
