"""Ask what a running frame is about to do with a value."""

from __future__ import annotations

import bisect
import dis
import functools
import itertools
import re
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Literal, NamedTuple, TypeVar

T = TypeVar("T")
Instructions = tuple[dis.Instruction, ...]
Sink = Literal["print", "message", "other"]

_FILLERS = ("NOP", "EXTENDED_ARG", "KW_NAMES", "NOT_TAKEN", "TO_BOOL")
_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP")
_STATEMENT_ENDS = ("POP_", "STORE_", "JUMP", "RESUME", "RETURN", "RAISE", "FOR_ITER", "END_")
_PRINTERS = re.compile(r"p?print|write")
_MESSENGERS = re.compile(r".*(assert|check|warn|log|debug|info|error|record_function).*", re.I)


def per_code(function: Callable[[CodeType], T]) -> Callable[[CodeType], T]:
    """A cache by identity, for as long as the code lives. Hashing code reads all of it."""
    known: dict[int, T] = {}

    @functools.wraps(function)
    def cached(code: CodeType) -> T:
        if id(code) not in known:
            known[id(code)] = function(code)
            weakref.finalize(code, known.pop, id(code), None)
        return known[id(code)]

    return cached


@per_code
def instructions(code: CodeType) -> Instructions:
    return tuple(one for one in dis.get_instructions(code) if one.opname not in _FILLERS)


def _index(code: CodeType, offset: int) -> int:
    return bisect.bisect_right(instructions(code), offset, key=lambda one: one.offset) - 1


def current(frame: FrameType) -> dis.Instruction:
    return instructions(frame.f_code)[_index(frame.f_code, frame.f_lasti)]


def is_call(instruction: dis.Instruction) -> bool:
    name = instruction.opname
    return name.startswith(("CALL", "PRECALL")) and not name.startswith("CALL_INTRINSIC")


def is_at_operator(frame: FrameType) -> bool:
    """Whether the source says ``a + b`` here, and not ``a.add(b)``."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_OPERATORS)


def consumer(listing: Instructions, index: int) -> tuple[int, int] | None:
    """Who takes the value that an instruction pushed: its index, and how deep it reaches below."""
    depth = 1
    for later in range(index + 1, len(listing)):
        one = listing[later]
        if one.opcode in dis.hasjrel or one.opcode in dis.hasjabs:
            return None
        depth += dis.stack_effect(one.opcode, one.arg)
        if depth <= 1:
            return later, 1 - depth
    return None


def consuming(frame: FrameType) -> Instructions:
    """The instruction that takes the value being computed. On Python 3.11 a call is two."""
    listing = instructions(frame.f_code)
    found = consumer(listing, _index(frame.f_code, frame.f_lasti))
    if found is None:
        return ()
    return listing[found[0] : found[0] + 1 + (listing[found[0]].opname == "PRECALL")]


def expects_unhashable(frame: FrameType) -> bool:
    """Whether a call is made by code that catches ``TypeError``, as caches of shapes do."""
    listing = instructions(frame.f_code)
    return is_call(current(frame)) and any(
        first.argval == "TypeError" and "EXC_MATCH" in second.opname
        for first, second in itertools.pairwise(listing)
    )


def compared_with_none(code: CodeType) -> set[str]:
    """The local variables that the code tests with ``is None`` or ``is not None``."""
    listing = instructions(code)
    return {
        one.argval if isinstance(one.argval, str) else one.argval[-1]
        for one, then in itertools.pairwise(listing)
        if one.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
        and (then.opname.endswith("NONE") or (then.opname == "LOAD_CONST" and then.argval is None))
    }


@per_code
def compared_by_identity(code: CodeType) -> frozenset[str]:
    """The local variables that the code compares with one another, as in ``query is key``."""
    listing, names = instructions(code), set[str]()
    for index, one in enumerate(listing):
        if one.opname == "IS_OP" and listing[index - 1].opname.startswith("LOAD_FAST"):
            for load in listing[index - 2 : index]:
                if load.opname.startswith("LOAD_FAST"):
                    names.update(load.argval if isinstance(load.argval, tuple) else [load.argval])
    return frozenset(names)


@per_code
def matches_sequences(code: CodeType) -> bool:
    return any(one.opname == "MATCH_SEQUENCE" for one in instructions(code))


def loop_line(frame: FrameType, earlier: int) -> int | None:
    """The first line of the innermost loop that holds both the current and an earlier offset."""
    low, high = sorted((earlier, frame.f_lasti))
    loops = [
        (one.argval, one.offset)
        for one in instructions(frame.f_code)
        if "JUMP" in one.opname and one.argval <= low and high <= one.offset
    ]
    ends = max(loops, default=())  # The head of a `while` is at its end, that of a `for` first.
    spans = frame.f_code.co_lines()
    lines = [line for start, end, line in spans if line and any(start <= at < end for at in ends)]
    return min(lines, default=None)


# Text.


def sink(frame: FrameType) -> Sink:
    """Where the text that the frame is making goes: to a print, into a message, or elsewhere."""
    return _sink(instructions(frame.f_code), _index(frame.f_code, frame.f_lasti), 0)


def _sink(listing: Instructions, index: int, depth: int) -> Sink:
    start = end = index
    while start and not listing[start - 1].opname.startswith(_STATEMENT_ENDS):
        start -= 1
    while not listing[end].opname.startswith(_STATEMENT_ENDS) and end + 1 < len(listing):
        end += 1
    last = listing[end]
    if last.opname.startswith("RAISE"):
        return "message"
    if last.opname == "STORE_FAST" and depth < 3:
        uses = [
            _sink(listing, at, depth + 1)
            for at, one in enumerate(listing)
            if one.opname.startswith("LOAD_FAST")
            and last.argval in (one.argval if isinstance(one.argval, tuple) else [one.argval])
            and not start <= at <= end
        ]
        return "other" if "other" in uses else "print" if "print" in uses else "message"
    if last.opname not in ("POP_TOP", "RETURN_VALUE"):
        return "other"
    name = [*("",), *_callee(listing[start:end])][-1]
    if _PRINTERS.fullmatch(name):
        return "print"
    return "message" if last.opname == "POP_TOP" and _MESSENGERS.fullmatch(name) else "other"


def _callee(statement: Instructions) -> Iterator[str]:
    """The parts of the dotted name that a statement starts with."""
    loads = [one for one in statement if one.opname != "PUSH_NULL"]
    for position, one in enumerate(loads):
        if position and one.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
            return
        yield str(getattr(one.argval, "__name__", one.argval)).strip("_")


# Assert statements.


class Test(NamedTuple):
    """One truth test inside an ``assert`` statement."""

    #: The outcome that carries on with the statement, or passes it.
    outcome: bool
    #: Whether the other outcome fails the statement. If not, it passes it, as in ``a or b``.
    is_needed: bool
    #: The offset at which the statement fails, which tells one statement from another.
    failure: int
    #: The message, if it is a constant. ``None`` if it has to be computed.
    message: str | None


def assert_test(frame: FrameType) -> Test | None:
    """If the frame is testing a condition of an ``assert``, what hangs on it."""
    code = frame.f_code
    listing, index = instructions(code), _index(code, frame.f_lasti)
    index += listing[index].opname == "COMPARE_OP"
    jump = listing[index]
    if not (jump.opname.startswith("POP_JUMP") and jump.opname.endswith(("TRUE", "FALSE"))):
        return None
    ahead = (at for at in range(index, len(listing)) if _loads_assertion_error(listing[at]))
    failure = next(ahead, None)
    if failure is None or any(_ends_statement(one) for one in listing[index:failure]):
        return None
    end = next(at for at in range(failure, len(listing)) if listing[at].opname == "RAISE_VARARGS")
    jumps_if = jump.opname.endswith("TRUE")
    goes_to = {
        jumps_if: _follow(code, _index(code, jump.argval - 1) + 1),
        not jumps_if: _follow(code, index + 1),
    }
    text = listing[failure + 1 : end]
    constant = [one.argval for one in text if not is_call(one)]
    is_constant = len(constant) == 1 and text[0].opname == "LOAD_CONST"
    message = str(constant[0]) if is_constant else None if text else ""
    for outcome in (True, False):
        # Most versions of Python give a chained comparison a copy of the failure.
        if _loads_assertion_error(listing[goes_to[not outcome]]):
            return Test(outcome, True, listing[failure].offset, message)
    for outcome in (True, False):
        if index < goes_to[outcome] < failure and not index < goes_to[not outcome] < failure:
            return Test(outcome, False, listing[failure].offset, message)
    return None


def _loads_assertion_error(one: dis.Instruction) -> bool:
    is_common = one.opname == "LOAD_COMMON_CONSTANT" and "AssertionError" in one.argrepr
    return is_common or one.opname == "LOAD_ASSERTION_ERROR"


def _ends_statement(one: dis.Instruction) -> bool:
    return one.opname.startswith(("STORE_", "RETURN", "RAISE"))


def _follow(code: CodeType, index: int) -> int:
    """Step over the tidying up that follows a chained comparison."""
    listing = instructions(code)
    while listing[index].opname in ("POP_TOP", "JUMP_FORWARD"):
        one = listing[index]
        index = index + 1 if one.opname == "POP_TOP" else _index(code, one.argval - 1) + 1
    return index
