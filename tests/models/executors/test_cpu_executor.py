"""The recorder reuses buffers and fuses sums. Random graphs of operations show that this never changes a value."""

import random

import pytest
import torch

import megaroll
from megaroll.models.executors.autograd import AutogradExecutor
from megaroll.models.executors.cpu import CpuExecutor
from megaroll.models.layers.mlp import activation_of
from megaroll.ops import memory


@pytest.fixture(scope="module")
def layer(tiny):
    with megaroll.load(tiny("gpt2")) as engine:
        yield engine.model.decoder.layers[0]


def random_graph(ex, x, layer, seed):
    """Keeps a few values alive, and drops, reuses or consumes them at random."""
    rng = random.Random(seed)
    mlp = layer.mlp
    unary = [
        lambda x: ex.norm(x, layer.input_layernorm),
        lambda x: ex.scale(x, 0.7),
        lambda x: ex.call(torch.neg, x, layer.config.hidden_size),
        lambda x: ex.row_linear(ex.column_linear(x, mlp.linear_fc1, activation_of(mlp)), mlp.linear_fc2),
    ]
    live = [x]
    for _ in range(30):
        rng.shuffle(live)
        choice = rng.random()
        if len(live) > 1 and choice < 0.2:
            live.append(ex.add(live.pop(), live.pop()))
        elif len(live) > 1 and choice < 0.35:
            live += ex.add_norm(live.pop(), live.pop(), layer.pre_mlp_layernorm)
        elif choice < 0.45:  # the residual is also the product's input
            live.append(ex.add(ex.row_linear(live[-1], layer.self_attention.linear_proj), live.pop()))
        else:
            live.append(rng.choice(unary)(live.pop() if choice < 0.7 else live[-1]))
    while len(live) > 1:
        live.append(ex.add(live.pop(), live.pop()))
    return live[0]


@pytest.mark.parametrize("seed", range(20))
def test_a_recording_has_the_bits_of_the_modules(layer, seed):
    ex = CpuExecutor(8, batch=None)
    first = ex.new_input(layer.config.hidden_size)
    source = first.tensor
    result = ex.result(random_graph(ex, first, layer, seed))
    for count in (5, 1):
        x = torch.randn(count, layer.config.hidden_size, generator=torch.Generator().manual_seed(seed))
        source[:count] = x
        ex.num_tokens.value = count
        ex.run()
        assert torch.equal(result[:count], random_graph(AutogradExecutor(None), x, layer, seed))


def test_a_consumed_value_cannot_be_read(layer):
    ex = CpuExecutor(1, batch=None)
    residual = ex.new_input(layer.config.hidden_size)
    ex.add(ex.scale(residual, 2.0), residual)
    with pytest.raises(RuntimeError, match="consumed"):
        ex.scale(residual, 2.0)


def test_more_layers_take_no_more_buffers(tiny, monkeypatch):
    def num_buffers(num_layers):
        with megaroll.load(tiny(num_hidden_layers=num_layers)) as engine, monkeypatch.context() as patch:
            engine.generate([[1]], sampling_params=megaroll.SamplingParams(max_tokens=1))
            sizes, zeros = [], memory.zeros
            patch.setattr(memory, "zeros", lambda *args: sizes.append(args) or zeros(*args))
            engine.generate([list(range(40))], sampling_params=megaroll.SamplingParams(max_tokens=1))  # records anew
            return len(sizes)

    assert 0 < num_buffers(2) == num_buffers(6)
