"""Float32 master weights behind 16-bit Parameters, for any optimizer that derives from torch's.

A step of 1e-6 is below half a unit in the last place of most bfloat16 weights, so in that precision it does nothing.
During `optimizer.step()` each such Parameter therefore gives its place in the optimizer to its master, and afterwards
takes the master's rounded value. torch's step hooks do this, and leave every other Parameter alone.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

_HOOK_ID = -1  # torch's count from 0

_masters = WeakIdKeyDictionary()  # by Parameter; None until its first step, so a frozen one costs nothing
_replaced = WeakIdKeyDictionary()  # by optimizer in a step: (list of a group, index, the Parameter that belongs there)


def keep_master_weights(parameters: Iterable[Tensor]) -> None:
    for parameter in parameters:
        if parameter.dtype != torch.float32:
            _install_hook()
            _masters[parameter] = None


def has_master(parameter: Tensor) -> bool:
    return parameter.dtype != torch.float32 and parameter in _masters


@torch.no_grad()
def master_of(parameter: Tensor) -> Tensor:
    """Where something else has written to the Parameter since the last step, its value wins."""
    if (master := _masters[parameter]) is None or master.shape != parameter.shape:
        master = _masters[parameter] = parameter.float()
        vars(master).update(vars(parameter))  # the marks that some optimizers read
        return master.requires_grad_()
    master.data = master.to(parameter.device)
    return master.copy_(torch.where(master.to(parameter.dtype) == parameter, master, parameter))


@torch.no_grad()
def reset(parameter: Tensor) -> None:
    """After a load: a master that happens to round to the loaded value is still that of other weights."""
    if has_master(parameter) and _masters[parameter] is not None:
        master_of(parameter).copy_(parameter)


@torch.no_grad()
def end_step(optimizer: Optimizer, *_: object) -> None:
    """Put the Parameters back. It also completes a step that raised."""
    for parameters, index, parameter in _replaced.pop(optimizer, ()):
        master = parameters[index]
        parameters[index] = parameter
        parameter.copy_(master)
        _hand_over(optimizer, master, parameter)


@functools.cache
def _install_hook() -> None:
    register_optimizer_step_pre_hook(_hook_into)


def _hook_into(optimizer: Optimizer, *_: object) -> None:
    """Ours become its innermost hooks, so that all others find the gradients and new values in the Parameters."""
    end_step(optimizer)
    if not any(has_master(parameter) for group in optimizer.param_groups for parameter in group["params"]):
        return
    # A wrapper leaves the masters to the optimizer inside it: ZeRO's writes other ranks' results to the Parameters.
    if _wraps_another(optimizer):
        return
    for name, hook, last in ("pre", _before_step, True), ("post", end_step, False):
        hooks = getattr(optimizer, f"_optimizer_step_{name}_hooks")  # torch's own methods can only append
        hooks[_HOOK_ID] = hook
        hooks.move_to_end(_HOOK_ID, last)


def _wraps_another(optimizer: Optimizer) -> bool:
    for value in vars(optimizer).values():
        members = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else [value]
        if any(isinstance(member, Optimizer) and member is not optimizer for member in members):
            return True
    return False


def _before_step(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not _begin_step(optimizer):
        return None
    if callable(closure := kwargs.get("closure")):
        return args, kwargs | {"closure": _outside_step(optimizer, closure)}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _outside_step(optimizer, args[1]), *args[2:]), kwargs
    return None


@torch.no_grad()
def _begin_step(optimizer: Optimizer) -> bool:
    """Returns whether the optimizer has any Parameter of ours."""
    found = False
    for group in optimizer.param_groups:
        parameters = group["params"]
        for index, parameter in enumerate(parameters):
            if not (parameter.requires_grad and has_master(parameter)):
                continue
            found = True
            master = master_of(parameter)
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():  # `load_state_dict` casts it to the Parameter's precision
                if isinstance(value, Tensor) and value.dtype == parameter.dtype:
                    state[key] = value.float()
            _hand_over(optimizer, parameter, master)
            parameters[index] = master
            _replaced.setdefault(optimizer, []).append((parameters, index, parameter))
    return found


def _hand_over(optimizer: Optimizer, source: Tensor, target: Tensor) -> None:
    """The gradient is always with the tensor that the optimizer holds, where `zero_grad` finds it."""
    if source.grad is not None:
        grad = source.grad.to(target.dtype)
        target.grad = grad if target.grad is None else target.grad + grad
        source.grad = None
    if source in optimizer.state:
        optimizer.state[target] = optimizer.state.pop(source)


def _outside_step(optimizer: Optimizer, closure: Callable[[], Any]) -> Callable[[], Any]:
    def evaluate() -> Any:
        end_step(optimizer)
        loss = closure()
        _begin_step(optimizer)
        return loss

    return evaluate
