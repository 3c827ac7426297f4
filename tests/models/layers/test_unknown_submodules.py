"""A part of a layer that our executors would skip is refused by name, at every entrance."""

import pytest
import torch
from support import stock_megatron

import megaroll
from megaroll import rl
from megaroll.base.errors import UnsupportedError
from megaroll.models.layers.norm import Norm

PLACES = ["post_layernorm", "cross_attention", "self_attention.gate", "self_attention.q_layernorm", "mlp.scale"]


class Halve(torch.nn.Module):
    """It has no parameter that would give it away."""

    def forward(self, x):
        return x / 2


def put(model, place, module):
    parent, _, name = f"decoder.layers.1.{place}".rpartition(".")
    setattr(model.get_submodule(parent), name, module)


def refused(place):
    return pytest.raises(UnsupportedError, match=rf"decoder\.layers\.1\.{place}\b")


@pytest.mark.parametrize("place", [*PLACES, "mlp", "input_layernorm", "self_attention.linear_proj"])
def test_in_our_own_model(tiny, place):
    with megaroll.load(tiny()) as engine:
        put(engine.model, place, Halve())
        with refused(place):
            megaroll.TextEngine(engine.text_generation_controller)


@pytest.mark.parametrize("place", [*(place for place in PLACES if "q_layernorm" not in place), "mlp"])
def test_in_a_training_model(tiny, place):
    model = rl.training_model(tiny("mixtral"))
    put(model, place, Halve())
    with refused(place):
        rl.log_probs(model, [[1, 2]], [[3]])
    with refused(place):
        model(torch.tensor([[1, 2]]), torch.tensor([[0, 1]]), None)
    with refused(place):
        megaroll.attach(model)


@pytest.mark.parametrize("place", PLACES)
def test_in_a_trainers_unmodified_megatron_model(place):
    with stock_megatron.on_cpu():
        model = stock_megatron.build(stock_megatron.LLAMA_ARGS)
        with megaroll.attach(model, vocab_size=model.vocab_size, kv_cache_tokens=64) as engine:
            put(model, place, Halve())  # also when it comes after the engine
            with refused(place):
                engine.generate([[1, 2]])
        with refused(place):
            rl.log_probs(model, [[1, 2]], [[3]])


def test_a_norm_with_code_of_its_own_runs_in_training_alone(tiny):
    class Doubled(Norm):
        def forward(self, x):
            return 2 * super().forward(x)

    model = rl.training_model(tiny())
    (plain,) = rl.log_probs(model, [[1, 2]], [[3]])
    norm = model.decoder.layers[1].input_layernorm
    norm.__class__ = Doubled
    norm.weight.data /= 2
    assert torch.equal(rl.log_probs(model, [[1, 2]], [[3]])[0], plain)
    with refused("input_layernorm"):
        megaroll.attach(model)
