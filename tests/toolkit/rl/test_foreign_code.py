"""Whatever changes a live model's forward pass and would not reach the rollout is refused by name."""

import functools
import re

import pytest
import torch
from support import stock_megatron
from torch.nn.utils import parametrize, prune

import megaroll
from megaroll import rl
from megaroll.base.errors import UnsupportedError
from megaroll.models import foreign_code

PAIR = [[1, 2, 3]], [[4, 5]]
FC1 = "decoder.layers.1.mlp.linear_fc1"


def doubled(module, inputs, output):
    return 2 * output[0], output[1]


class Doubling(torch.nn.Module):
    def forward(self, x):
        return 2 * x


class Cooling(torch.nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs) / 0.7


class PassingOn(Cooling):
    def forward(self, *args, **kwargs):
        return self.module(*args, **kwargs)


def hook(model, patch):
    model.get_submodule(FC1).register_forward_hook(doubled)


def hook_in_a_partial(model, patch):
    model.embedding.register_forward_hook(functools.partial(lambda factor, *call: factor * call[2], 2))


def pre_hook(model, patch):
    model.get_submodule(FC1).register_forward_pre_hook(lambda module, inputs: (inputs[0] + 1,))


def hook_in_place(model, patch):
    def steer(module, inputs, output):
        output[0][..., 0] += 1

    model.decoder.layers[0].self_attention.register_forward_hook(steer)


def hook_on_the_root(model, patch):
    model.register_forward_hook(lambda module, inputs, logits: logits.tanh())


def global_hook(model, patch):
    fc1 = model.get_submodule(FC1)
    patch.setitem(
        torch.nn.modules.module._global_forward_hooks,
        -1,
        lambda module, *call: doubled(module, *call) if module is fc1 else None,
    )


def replaced_forward(model, patch):
    mlp = model.decoder.layers[0].mlp
    mlp.forward = functools.wraps(mlp.forward)(lambda x, **_: (x, None))


def patched_class(model, patch):
    patch.setattr(type(model.decoder.layers[0].mlp), "forward", lambda self, x, **_: (x, None))


def subclass(model, patch):
    attention = model.decoder.layers[0].self_attention

    class Halved(type(attention)):
        def get_query_key_value_tensors(self, *args, **kwargs):
            return [each / 2 for each in super().get_query_key_value_tensors(*args, **kwargs)]

    attention.__class__ = Halved


def parametrization(model, patch):
    parametrize.register_parametrization(model.get_submodule(FC1), "weight", Doubling())


def pruning(model, patch):
    prune.l1_unstructured(model.get_submodule(FC1), "weight", 0.5)


def replaced_dropout(model, patch):
    model.embedding.embedding_dropout = Doubling()


CHANGES = {
    hook: rf"hook \(doubled\) on {FC1}",
    hook_in_a_partial: "hook .* on embedding",
    pre_hook: f"hook .* on {FC1}",
    hook_in_place: r"steer\) on decoder.layers.0.self_attention",
    hook_on_the_root: "hook .* on the model",
    global_hook: "on every module",
    replaced_forward: "`forward` on decoder.layers.0.mlp",
    patched_class: "MLP.forward at decoder.layers.0.mlp",
    subclass: "Halved.get_query_key_value_tensors at decoder.layers.0.self_attention",
    parametrization: FC1,
    pruning: FC1,
    replaced_dropout: "Doubling.forward at embedding.embedding_dropout",
}


@pytest.fixture(scope="module", autouse=True)
def megatron_on_a_cpu():
    with stock_megatron.on_cpu():
        yield


@pytest.fixture(params=["megatron", "training_model"])
def model(request, tiny):
    if request.param == "megatron":
        return stock_megatron.build(stock_megatron.LLAMA_ARGS)
    return rl.training_model(tiny())


def attach(model):
    return megaroll.attach(model, vocab_size=128, kv_cache_tokens=64)


def scores(engine):
    return engine.score(*PAIR)[0].generated_log_probs


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_an_attached_engine_refuses_it_whenever_it_comes(model, change, monkeypatch):
    with attach(model) as engine:
        scores(engine)
        change(model, monkeypatch)
        for call in (lambda: scores(engine), engine.step, lambda: attach(model)):
            with pytest.raises(UnsupportedError, match=CHANGES[change]):
                call()


@pytest.mark.parametrize("change", CHANGES, ids=lambda change: change.__name__)
def test_the_training_pass_applies_it_or_refuses_it(model, change, monkeypatch):
    plain = rl.log_probs(model, *PAIR, vocab_size=128)[0]
    change(model, monkeypatch)
    try:
        changed = rl.log_probs(model, *PAIR, vocab_size=128)[0]
    except UnsupportedError as error:
        assert re.search(CHANGES[change], str(error))
    else:
        assert not torch.equal(changed, plain)


def test_a_loaded_engine_and_its_update_refuse_it(tiny):
    trainer = rl.training_model(tiny())
    with megaroll.load(tiny()) as engine:
        hook(trainer, None)
        with pytest.raises(UnsupportedError, match=CHANGES[hook]):
            engine.update_weights(trainer)
        hook(engine.model, None)
        with pytest.raises(UnsupportedError, match=CHANGES[hook]):
            scores(engine)


@pytest.mark.parametrize("change", [parametrization, pruning], ids=lambda change: change.__name__)
def test_an_update_refuses_a_weight_that_is_computed(tiny, change):
    trainer = rl.training_model(tiny())
    change(trainer, None)
    with megaroll.load(tiny()) as engine, pytest.raises(UnsupportedError, match=FC1):
        engine.update_weights(trainer)


def test_wrappers(model):
    with attach(model) as plain, attach(PassingOn(model)) as wrapped:
        assert scores(wrapped) == scores(plain)
    for call in (attach, lambda wrapper: rl.log_probs(wrapper, *PAIR)):
        with pytest.raises(UnsupportedError, match=r"Cooling\.forward at its wrapper"):
            call(Cooling(model))
        with pytest.raises(UnsupportedError, match=r"Cooling\.forward at its wrapper"):
            call(torch.compile(Cooling(model), backend="eager"))


def test_an_observer_gets_one_warning(model, caplog):
    foreign_code._warn_of_observer.cache_clear()
    seen = []
    with attach(model) as engine:
        expected = scores(engine)
        for layer in model.decoder.layers:
            layer.mlp.register_forward_hook(lambda *call: seen.append(call))
        model.loss = Doubling()  # no part of the forward pass
        assert scores(engine) == scores(engine) == rl.log_probs(model, *PAIR)[0].tolist() == expected
    assert caplog.text.count("seems only to observe") == 1


def test_a_user_can_vouch_for_code(model, caplog):
    @rl.preserves_outputs
    class Timed(PassingOn):
        def forward(self, *args):
            with torch.profiler.record_function("forward"):
                return self.module(*args)

    model.get_submodule(FC1).register_forward_hook(rl.preserves_outputs(lambda module, inputs, output: output))
    with attach(Timed(model)) as engine:
        assert scores(engine) == rl.log_probs(Timed(model), *PAIR)[0].tolist()
    assert "hook" not in caplog.text
