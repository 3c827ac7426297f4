"""What a function's own bytecode shows of its effect on a forward pass. In doubt, the answer is no."""

import dis
import itertools
from types import CodeType, FunctionType, ModuleType

_RETURN_NOTHING = {"append", "extend", "update"}  # methods of containers that tensors do not have
_CHANGE_A_DICT = {"update", "pop", "setdefault", "clear"}  # such as the keyword arguments that a pre-hook gets
_IN_PLACE_KEYWORDS = {"out", "inplace"}
_DELEGATING_NAMES = {"module", "forward", "super"}
_LOADS_OF_NAMES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")
_LOADS_OF_METHODS = ("LOAD_ATTR", "LOAD_METHOD")


def only_observes(hook: FunctionType) -> bool:
    """Whether a hook returns nothing, and writes in place to nothing that it reached through a local variable."""
    instructions = list(dis.get_instructions(hook))
    # A function of a module, such as `torch.relu_`, writes to its argument.
    modules = frozenset(name for name in hook.__code__.co_names if isinstance(hook.__globals__.get(name), ModuleType))
    if _writes_through(hook.__code__, modules):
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
    operations = [each.opname for each in dis.get_instructions(code)]
    computes = any(name.startswith(("BINARY", "UNARY", "STORE", "MAKE_FUNCTION")) for name in operations)
    may_skip = any("JUMP" in name or name == "POP_TOP" for name in operations)  # the call, or its result
    return not (computes or may_skip) and {*code.co_freevars} <= {"__class__"}


def _writes_through(code: CodeType, outer_names: frozenset[str]) -> bool:
    """Whether it writes in place to what it reached through its local variables or `outer_names`."""
    names = outer_names | {*code.co_varnames, *code.co_cellvars} - {"self"}
    instructions = list(dis.get_instructions(code))
    if any(isinstance(keywords, tuple) and _IN_PLACE_KEYWORDS.intersection(keywords) for keywords in code.co_consts):
        return True
    for owner, method in itertools.pairwise(instructions):
        if method.opname in _LOADS_OF_METHODS and method.argval in _CHANGE_A_DICT and "LOAD_FAST" in owner.opname:
            return True
    # An operation's source range starts where that of its target does, as `out` in `out[0].mul_(2)`.
    name_at = {}
    lines_with_hidden_local = set()
    for read in (each for each in instructions if any(load in each.opname for load in _LOADS_OF_NAMES)):
        if isinstance(read.argval, tuple):  # Python 3.13 fuses two instructions, and keeps only the first's range
            name_at[_start(read)] = read.argval[0]
            if read.argval[1] in names:
                lines_with_hidden_local.add(_start(read)[0])
        else:
            name_at[_start(read)] = read.argval
    for start in (_start(each) for each in instructions if _writes(each)):
        if name_at[start] in names if start in name_at else start[0] in lines_with_hidden_local:
            return True
    return any(_writes_through(inner, names) for inner in code.co_consts if isinstance(inner, CodeType))


def _writes(instruction: dis.Instruction) -> bool:
    if instruction.opname in _LOADS_OF_METHODS:  # torch's in-place methods end in an underscore
        return instruction.argval.endswith("_") and not instruction.argval.endswith("__")
    if instruction.opname == "BINARY_OP":
        return instruction.argrepr.endswith("=")
    if instruction.opname == "STORE_ATTR":
        return instruction.argval == "data"
    return instruction.opname in ("STORE_SUBSCR", "STORE_SLICE")


def _start(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    positions = instruction.positions or dis.Positions()
    return positions.lineno, positions.col_offset
