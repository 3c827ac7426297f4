"""What a function's own bytecode shows of its effect on a forward pass. In doubt, the answer is no."""

import dis
import itertools
from types import CodeType, FunctionType

_RETURN_NOTHING = {"append", "extend", "update"}  # methods of containers that tensors do not have
_DELEGATING_NAMES = {"module", "forward", "super"}
_LOADS_OF_METHODS = ("LOAD_ATTR", "LOAD_METHOD")


def only_observes(hook: FunctionType) -> bool:
    """Whether a hook returns nothing, and writes in place to nothing that it reached through a local variable."""
    instructions = list(dis.get_instructions(hook))
    if _writes_through_locals(hook.__code__, frozenset()):
        return False
    methods = {_start(each): each.argval for each in instructions if each.opname in _LOADS_OF_METHODS}
    for previous, instruction in itertools.pairwise(instructions):
        if instruction.opname == "RETURN_CONST" and instruction.argval is not None:
            return False
        if instruction.opname == "RETURN_VALUE":
            is_none = previous.opname == "LOAD_CONST" and previous.argval is None
            is_recording = previous.opname.startswith("CALL") and methods.get(_start(previous)) in _RETURN_NOTHING
            if instruction.is_jump_target or not (is_none or is_recording):
                return False
    return True


def only_delegates(method: FunctionType) -> bool:
    """Whether a method does no more than call `self.module`, or the same method of its base class."""
    code = method.__code__
    if not code.co_names or not {*code.co_names} <= {*_DELEGATING_NAMES, code.co_name}:
        return False
    computes = any(
        each.opname.startswith(("BINARY", "UNARY", "STORE", "MAKE_FUNCTION")) for each in dis.get_instructions(code)
    )
    return not computes and {*code.co_freevars} <= {"__class__"}


def _writes_through_locals(code: CodeType, outer_locals: frozenset[str]) -> bool:
    names = outer_locals | {*code.co_varnames, *code.co_cellvars} - {"self"}
    instructions = list(dis.get_instructions(code))
    # An operation's source range starts where that of its target does, as `out` in `out[0].mul_(2)`.
    reads = (each for each in instructions if "LOAD_FAST" in each.opname or each.opname == "LOAD_DEREF")
    starts = {_start(each) for each in reads if isinstance(each.argval, tuple) or each.argval in names}
    if any(_writes(each) and _start(each) in starts for each in instructions):
        return True
    return any(_writes_through_locals(inner, names) for inner in code.co_consts if isinstance(inner, CodeType))


def _writes(instruction: dis.Instruction) -> bool:
    if instruction.opname in _LOADS_OF_METHODS:  # torch's in-place methods end in an underscore
        return instruction.argval.endswith("_") and not instruction.argval.endswith("__")
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")
    return instruction.opname in ("STORE_SUBSCR", "STORE_SLICE") or (instruction.opname, instruction.argval) == (
        "STORE_ATTR",
        "data",
    )


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None] | None:
    positions = instruction.positions
    return positions and (positions.lineno, positions.col_offset)
