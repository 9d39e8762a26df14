"""A function's instructions, spelled the same on every Python that fxkit is tested on.

Each release fuses, splits and renames instructions. ``if mask is None`` is three instructions on
Python 3.10, and two with other names on 3.11 and on 3.14. ``steps`` gives these three for all::

    LOAD_LOCAL mask;  LOAD_CONST None;  IS_OP;  and then POP_JUMP_IF_TRUE or POP_JUMP_IF_FALSE

Why bytecode is read at all: Python tells an object nothing about ``is``, ``assert`` or where its
text goes, and source text is not always at hand. What is read only ever adds a guard or a refusal,
or removes a guard that the run itself then shows to be needless.
"""

from __future__ import annotations

import bisect
import dis
import functools
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

#: The latest Python whose bytecode the tests cover.
NEWEST_KNOWN = (3, 14)

#: These only prepare the next instruction, so they count as its beginning.
_PREFIXES = frozenset({"NOP", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN", "TO_BOOL", "PRECALL"})
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})
_NAMES = {
    **dict.fromkeys(("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_FAST_BORROW"), "LOAD_LOCAL"),
    **dict.fromkeys(("CALL_FUNCTION", "CALL_FUNCTION_KW", "CALL_FUNCTION_EX"), "CALL"),
    **dict.fromkeys(("CALL_METHOD", "CALL_KW"), "CALL"),
    "LOAD_DEREF": "LOAD_LOCAL",
    "STORE_FAST": "STORE_LOCAL",
    "STORE_DEREF": "STORE_LOCAL",
    "LOAD_SMALL_INT": "LOAD_CONST",
    "LOAD_METHOD": "LOAD_ATTR",
    "JUMP_IF_NOT_EXC_MATCH": "CHECK_EXC_MATCH",
}
_FUSED = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_LOCAL", "LOAD_LOCAL"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_LOCAL", "LOAD_LOCAL"),
    "STORE_FAST_LOAD_FAST": ("STORE_LOCAL", "LOAD_LOCAL"),
    "STORE_FAST_STORE_FAST": ("STORE_LOCAL", "STORE_LOCAL"),
}


class Step(NamedTuple):
    """One instruction."""

    name: str
    #: Its argument: a name, a constant, or the offset that it jumps to.
    value: Any
    offset: int
    #: By how much it grows the stack.
    effect: int
    is_jump: bool = False


class IdentityTest:
    """The constant through which rewritten code asks ``left is right``. See ``identity``."""

    def __init__(self, answer: Callable[[Any, Any], bool]) -> None:
        self._answer = answer

    def __contains__(self, operands: tuple[Any, Any]) -> bool:
        return self._answer(*operands)


def per_code(function: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """Cache a function of a code object, by identity and for as long as the code lives.

    ``functools.cache`` would hash the code, which reads all of it, and would keep it alive.
    """
    known: dict[int, T] = {}

    @functools.wraps(function)
    def cached(code: CodeType) -> T:
        if id(code) not in known:
            known[id(code)] = function(code)
            weakref.finalize(code, known.pop, id(code), None)
        return known[id(code)]

    return cached


@per_code
def steps(code: CodeType) -> tuple[Step, ...]:
    """The code's own instructions, without those of the functions inside it."""
    found: list[Step] = []
    start, carried = None, 0
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        carried += dis.stack_effect(instruction.opcode, instruction.arg)
        if instruction.opname not in _PREFIXES:
            found += _spelled_alike(instruction, start, carried)
            start, carried = None, 0
        if instruction.opname == "CONTAINS_OP" and type(found[-2].value) is IdentityTest:
            found[-3:] = [Step("IS_OP", instruction.arg, found[-3].offset, -1)]
    return tuple(found)


def _spelled_alike(instruction: dis.Instruction, offset: int, effect: int) -> Iterator[Step]:
    name, value = instruction.opname, instruction.argval
    if name.startswith("POP_JUMP"):
        name = name.replace("_FORWARD", "").replace("_BACKWARD", "")
    if name in _FUSED:
        for part, variable in zip(_FUSED[name], value, strict=True):
            yield Step(part, variable, offset, 1 if part == "LOAD_LOCAL" else -1)
    elif name in ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"):
        yield Step("LOAD_CONST", None, offset, 1)
        yield Step("IS_OP", int("NOT" in name), offset, -1)
        yield Step("POP_JUMP_IF_TRUE", value, offset, -1, is_jump=True)
    elif name == "RETURN_CONST":
        yield Step("LOAD_CONST", value, offset, 1)
        yield Step("RETURN_VALUE", None, offset, -1)
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        yield Step("BINARY_SUBSCR", None, offset, effect)
    elif name == "BINARY_OP" and instruction.argrepr == "%":
        yield Step("BINARY_MODULO", None, offset, effect)
    elif name.startswith("INPLACE_") or (name == "BINARY_OP" and instruction.argrepr.endswith("=")):
        yield Step("INPLACE_OP", None, offset, effect)
    elif name == "LOAD_COMMON_CONSTANT" and "AssertionError" in instruction.argrepr:
        yield Step("LOAD_ASSERTION_ERROR", None, offset, effect)
    else:
        yield Step(_NAMES.get(name, name), value, offset, effect, instruction.opcode in _JUMPS)


def index_at(code: CodeType, offset: int) -> int:
    """The position among ``steps(code)`` of the instruction that covers an offset."""
    listing = steps(code)
    index = bisect.bisect_right(listing, offset, key=lambda step: step.offset) - 1
    while index > 0 and listing[index - 1].offset == listing[index].offset:
        index -= 1
    return index


def current(frame: FrameType) -> Step:
    """The instruction that a frame is running."""
    return steps(frame.f_code)[index_at(frame.f_code, frame.f_lasti)]


def truth_test(frame: FrameType) -> tuple[int, dict[bool, int]] | None:
    """The position of the jump for which a frame asks a truth value, and where each answer leads."""
    code, listing = frame.f_code, steps(frame.f_code)
    index = index_at(code, frame.f_lasti)
    index += listing[index].name == "COMPARE_OP"
    if (jump := listing[index]).name not in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"):
        return None
    jumps_if = jump.name == "POP_JUMP_IF_TRUE"
    return index, {jumps_if: index_at(code, jump.value), not jumps_if: index + 1}


def consumer(listing: tuple[Step, ...], index: int) -> tuple[int, int] | None:
    """Which later step takes the value that step ``index`` pushed, or ``None`` after a jump.

    The second number is how many values below it that step takes too: in ``f(a, b)`` it is 0 for
    ``f``, and more for the arguments.
    """
    depth = 1
    for later in range(index + 1, len(listing)):
        step = listing[later]
        if step.is_jump:
            return (later, 0) if depth == 1 and step.name.startswith("POP_JUMP") else None
        depth += step.effect
        if depth <= 1:
            return later, 1 - depth
    return None
