import pytest
import torch

from megaroll.base.bytecode import only_delegates, only_observes

seen, by_name, vector = [], {}, torch.ones(2)


class Counter:
    def hook(self, module, inputs, output):
        self.calls += 1
        self.last["output"] = output.detach()
        self.last["call"] = inputs, output
        self.last["whole"] = output


def records(module, inputs, output):
    if not module.training:
        return
    by_name[type(module).__name__] = output[0].detach().clone()
    seen.append(torch.norm(output[0]))
    by_name.update(last=output)


def steers(module, inputs, output):
    hidden = output[0]
    hidden += vector


def masks(module, inputs, output):
    output[0][:, 1:] = 0


def scales(module, inputs, output):
    output[0].data.mul_(2)


def scales_each(module, inputs, output):
    [output[index].mul_(2) for index in range(2)]


def copies_input(module, inputs, output):
    output[0] = inputs


def swaps_data(module, inputs, output):
    output.data = vector


def clips(module, inputs, output):
    torch.relu_(output)


def writes_out(module, inputs, output):
    torch.mul(output, 2, out=output)


def drops_the_mask(module, args, kwargs):
    kwargs.pop("attention_mask")


def sometimes_returns(module, inputs, output):
    if module.training:
        return 2 * output
    return None


@pytest.mark.parametrize("hook", [records, Counter.hook, lambda *_: None, lambda *call: seen.append(call[2].float())])
def test_observers(hook):
    assert only_observes(hook)


@pytest.mark.parametrize(
    "hook",
    [
        *(steers, masks, scales, scales_each, copies_input, swaps_data, sometimes_returns),
        *(clips, writes_out, drops_the_mask),
        lambda module, args, kwargs: kwargs.update(attention_mask=None),
        lambda module, inputs, output: output * 2,
        lambda module, inputs, output: output.add(vector),
        lambda module, inputs, output: seen.append(1) or output * 2,
        lambda module, inputs, output: output * 2 if module.training else None,
        lambda module, inputs, output: seen.append(output.mul_(2)),
        lambda module, inputs, output: seen.append((inputs, output.mul_(2))),
    ],
)
def test_hooks_that_can_change_an_output(hook):
    assert not only_observes(hook)


class Wrapper(torch.nn.Module):
    def passes_on(self, *args, **kwargs):
        """A docstring changes nothing."""
        return self.module(*args, **kwargs)

    def forward(self, ids, positions, mask=None):
        return super().forward(ids, positions, attention_mask=mask)

    def cools(self, *args):
        return self.module(*args) / 0.7

    def skips(self, hidden):
        self.module(hidden)
        return hidden

    def sometimes_skips(self, hidden, skip=True):
        return hidden if skip else self.module(hidden)

    def caps(self, *args):
        return torch.tanh(self.module(*args))


def test_delegation():
    assert only_delegates(Wrapper.passes_on) and only_delegates(Wrapper.forward)
    assert not only_delegates(Wrapper.cools) and not only_delegates(Wrapper.caps)
    assert not only_delegates(Wrapper.skips) and not only_delegates(Wrapper.sometimes_skips)
    change = torch.tanh
    assert not only_delegates(lambda self, x: change(self.module(x))) and not only_delegates(lambda self, x: x)
