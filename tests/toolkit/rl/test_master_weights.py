import pytest
import torch

from megaroll import rl

OPTIMIZERS = {
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=1e-5),
    "fused": lambda parameters: torch.optim.AdamW(parameters, lr=1e-5, fused=True),
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=1e-5, momentum=0.9),
    "adagrad": lambda parameters: torch.optim.Adagrad(parameters, lr=1e-4),  # its state exists before the first step
}


def give_gradients(parameters):
    generator = torch.Generator().manual_seed(0)
    for parameter in parameters:
        parameter.grad = torch.randn(parameter.shape, generator=generator).bfloat16().to(parameter.dtype)


def stepped(parameters, optimizer, steps=20):
    for _ in range(steps):
        give_gradients(parameters)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([parameter.detach().flatten().bfloat16() for parameter in parameters])


def with_float32_twin(runs, **settings):
    ours = list(rl.training_model(runs / "gpt", dtype="bfloat16", **settings).decoder.layers[0].parameters())
    return ours, [torch.nn.Parameter(parameter.detach().float()) for parameter in ours]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_bfloat16_parameters_follow_a_float32_run(runs, name):
    ours, twin = with_float32_twin(runs)
    start = stepped(ours, None, 0)
    optimizer = OPTIMIZERS[name](ours)
    assert torch.equal(found := stepped(ours, optimizer), stepped(twin, OPTIMIZERS[name](twin)))
    assert (found != start).float().mean() > 0.2 and {parameter.dtype for parameter in ours} == {torch.bfloat16}
    assert list(map(id, optimizer.param_groups[0]["params"])) == list(map(id, ours))
    assert set(map(id, optimizer.state)) == set(map(id, ours))


def test_other_parameters_and_models_without_masters_are_left_alone(runs):
    with_float32_twin(runs)  # so that the hooks exist
    ours, _ = with_float32_twin(runs, master_weights=False)
    start = stepped(ours, None, 0)
    optimizer = OPTIMIZERS["adamw"](ours)
    assert (stepped(ours, optimizer) != start).float().mean() < 0.05
    assert optimizer.state[ours[0]]["exp_avg"].dtype == torch.bfloat16


def test_writes_closures_reloaded_state_and_a_failed_step_lose_nothing(runs):
    results = []
    for parameters in with_float32_twin(runs):
        optimizer = torch.optim.SGD(parameters, lr=1e-4)
        stepped(parameters, optimizer, 3)
        parameters[2].data[0] = 7
        optimizer.load_state_dict(optimizer.state_dict())
        optimizer.step(lambda: give_gradients(parameters))  # noqa: B023
        optimizer.param_groups[0]["lr"] = None
        with pytest.raises(TypeError):
            optimizer.step()
        optimizer.param_groups[0]["lr"] = 1e-4
        optimizer.zero_grad()
        assert all(parameter.grad is None for parameter in parameters)
        results.append(stepped(parameters, optimizer))
    assert torch.equal(*results)


def test_an_optimizers_own_hooks_find_gradients_and_new_values_in_the_parameters(runs):
    ours, _ = with_float32_twin(runs)
    optimizer = torch.optim.SGD(ours, lr=1.0)
    stepped(ours, optimizer, 1)
    untouched = ours[0].detach().clone()
    seen = []

    def before(*_):
        ours[0].grad.zero_()

    def after(*_):
        seen.append(ours[1].detach().clone())
        ours[2].data.fill_(7)

    optimizer.register_step_pre_hook(before)
    optimizer.register_step_post_hook(after)
    stepped(ours, optimizer, 2)
    assert torch.equal(ours[0], untouched) and torch.equal(ours[1], seen[1]) and (ours[2] == 7).all()


class Sharded(torch.optim.Optimizer):
    """As torch's ZeroRedundancyOptimizer: it steps some Parameters, and receives the first from another rank."""

    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.received = parameters[0]
        self.inner = OPTIMIZERS["adamw"](parameters[1:])

    def step(self):
        self.inner.step()
        self.received.data.add_(1).round_()


def test_what_a_wrapping_optimizer_writes_is_kept(runs):
    assert torch.equal(*(stepped(parameters, Sharded(parameters)) for parameters in with_float32_twin(runs)))


def test_loaded_weights_leave_nothing_of_the_earlier_masters(runs, tmp_path):
    model = rl.training_model(runs / "gpt", dtype="bfloat16")
    rl.save_checkpoint(model, tmp_path, 0)
    parameters = list(model.decoder.layers[0].parameters())
    first = stepped(parameters, OPTIMIZERS["adamw"](parameters))
    rl.load_checkpoint(model, tmp_path)
    assert torch.equal(stepped(parameters, OPTIMIZERS["adamw"](parameters)), first)
