"""Code that a user has added to a model's forward pass: hooks, wrappers, subclasses and patched methods.

Our executors read a module's weights and settings and never run such code, so what could change an output is refused.
"""

import functools
import inspect
import logging
import re
from collections.abc import Iterator
from types import FunctionType
from typing import TypeVar

from torch.nn import Module
from torch.nn.modules import module as torch_modules

from megaroll.base import bytecode
from megaroll.base.errors import UnsupportedError
from megaroll.models.layers.registry import BLOCKS

logger = logging.getLogger(__name__)

T = TypeVar("T")

_QWEN_VL = "megatron.bridge.models.qwen_vl."  # of Bridge's own forward passes, ours follow only these
# The packages whose modules do what their config says. Their hooks gather parameters or log, but torch's also quantize.
MEGATRON_PACKAGES: tuple[str, ...] = ("megatron.core.", "transformer_engine.", "apex.", "megaroll.", "wandb.", "torch.")
MEGATRON_PACKAGES += (_QWEN_VL, "mamba_ssm.")  # the last has the gated norm of Megatron's Mamba

_DECORATOR_PACKAGES = ("contextlib.", "functools.", "warnings.", "typing_extensions.", "nvtx.")
_MARK = "_megaroll_preserves_outputs"
_OUTSIDE_THE_FORWARD_PASS = re.compile(
    r"__(?!call__)\w+__|.*state.*|_?(init|reset|setup|load|save).*|extra_repr|train|eval|set_input_tensor|zero_grad.*"
)


def preserves_outputs(code: T) -> T:
    """Declare that a hook, a method or a module class leaves the model's logits as they are. Returns it.

    megaroll then accepts a model that has it, and does not run it.
    """
    target = code.__func__ if inspect.ismethod(code) else code
    setattr(target, _MARK, True)
    return code


def check_tree(root: Module, path: str, trusted: tuple[str, ...] = MEGATRON_PACKAGES) -> None:
    """Raise UnsupportedError if foreign code could change the output of `root` or of a module in it."""
    for hook in (*torch_modules._global_forward_pre_hooks.values(), *torch_modules._global_forward_hooks.values()):
        _check_hook(hook, "every module", trusted)
    checked = set[type]()
    for name, module in root.named_modules(prefix=path):
        _check_instance(module, name or "the model", trusted)
        if type(module) not in checked:
            checked.add(type(module))
            _check_class(type(module), name or "the model", trusted)


def check_module(module: Module, place: str) -> None:
    """Like `check_tree`, without its submodules."""
    _check_instance(module, place, MEGATRON_PACKAGES)
    _check_class(type(module), place, MEGATRON_PACKAGES)


def _check_instance(module: Module, place: str, trusted: tuple[str, ...]) -> None:
    for hook in (*module._forward_pre_hooks.values(), *module._forward_hooks.values()):
        _check_hook(hook, place, trusted)
    kind: type = type(module)
    for name in vars(module).keys() & _methods_in_the_forward_pass(kind):
        _check_method(vars(module)[name], f"a replaced `{name}` on {place}", trusted)


def _check_class(kind: type, place: str, trusted: tuple[str, ...]) -> None:
    known = [base for base in kind.__mro__ if base.__module__.startswith(trusted) or base in BLOCKS.values()]
    overridable = {"forward"}.union(*map(_methods_in_the_forward_pass, known))
    replaced = set[str]()  # by a subclass that does not call its base's
    for base in kind.__mro__:
        # Of a known class only `forward` is looked at, in case it was patched.
        for name in (vars(base).keys() & ({"forward"} if base in known else overridable)) - replaced:
            method = vars(base)[name]
            if not (vars(base).get(_MARK) or _is_own_method_of_a_block(base, method)):
                _check_method(method, f"{base.__name__}.{name} at {place}", trusted)
            if isinstance(method, FunctionType) and "super" not in method.__code__.co_names:
                replaced.add(name)


def _is_own_method_of_a_block(kind: type, method: object) -> bool:
    return kind in BLOCKS.values() and getattr(method, "__qualname__", "").startswith(kind.__qualname__)


def _check_method(method: object, what: str, trusted: tuple[str, ...]) -> None:
    if not all(bytecode.only_delegates(function) for function in _foreign_functions(method, trusted)):
        raise _refusal(what)


def _check_hook(hook: object, place: str, trusted: tuple[str, ...]) -> None:
    for function in _foreign_functions(hook, tuple(package for package in trusted if package != "torch.")):
        if not bytecode.only_observes(function):
            raise _refusal(f"a forward hook ({function.__qualname__}) on {place}")
        _warn_of_observer(f"{function.__module__}.{function.__qualname__}")


def _foreign_functions(code: object, trusted: tuple[str, ...]) -> Iterator[FunctionType]:
    """The Python functions behind a callable, through partials, bound methods and decorators."""
    while callable(code) and not getattr(code, _MARK, False):
        if isinstance(code, functools.partial):
            code = code.func
        elif inspect.ismethod(code):
            code = code.__func__
        elif isinstance(code, FunctionType):
            package = f"{code.__globals__.get('__name__')}."  # `wraps` copies `__module__`
            if not package.startswith(trusted + _DECORATOR_PACKAGES):
                yield code
            code = getattr(code, "__wrapped__", None)
        else:
            call = type(code).__call__
            code = call if isinstance(call, FunctionType) else getattr(code, "__wrapped__", None)


@functools.lru_cache(256)
def _methods_in_the_forward_pass(kind: type) -> frozenset[str]:
    names = (name for base in kind.__mro__ for name, value in vars(base).items() if isinstance(value, FunctionType))
    inert = vars(Module).keys() - {"forward", "__call__", "_call_impl"}
    return frozenset(name for name in names if name not in inert and not _OUTSIDE_THE_FORWARD_PASS.fullmatch(name))


@functools.cache
def _warn_of_observer(name: str) -> None:
    logger.warning(
        "The forward hook %s seems only to observe, and megaroll may not call it. If it changes a tensor in place, "
        "remove it; if not, mark it with rl.preserves_outputs to silence this warning.",
        name,
    )


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"The model has {what}, which megaroll does not run, so its log-probabilities could differ from the "
        "trainer's. Remove it; or, if it leaves the logits as they are, mark it with rl.preserves_outputs."
    )
