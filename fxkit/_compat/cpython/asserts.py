"""Recognise that a truth test belongs to an ``assert`` statement.

``assert a and b, "text"`` compiles to two conditional jumps and a failure::

    a;  POP_JUMP_IF_FALSE fail;  b;  POP_JUMP_IF_TRUE end
    fail: LOAD_ASSERTION_ERROR;  LOAD_CONST "text";  CALL;  RAISE_VARARGS
    end:

When Python asks for the truth of ``a``, its frame stands at the first jump, and where the two
outcomes lead tells what the statement needs.
"""

from __future__ import annotations

from types import CodeType, FrameType
from typing import NamedTuple

from fxkit._compat.cpython.bytecode import Step, index_at, steps, truth_test

_FAILURE = "LOAD_ASSERTION_ERROR"


class AssertTest(NamedTuple):
    """One truth test inside an ``assert`` statement."""

    #: The outcome that carries on with the statement, or passes it.
    outcome: bool
    #: Whether the other outcome fails the statement. If not, it passes it, as in ``a or b``.
    is_needed: bool
    #: The offset at which the statement fails, which tells one statement from another.
    failure: int
    #: The message, if it is a constant. ``None`` if it has to be computed.
    message: str | None


def assert_test(frame: FrameType) -> AssertTest | None:
    """What hangs on the truth test that a frame is making, or ``None`` if it is in no assert."""
    code, listing, test = frame.f_code, steps(frame.f_code), truth_test(frame)
    if test is None or (failure := _failure_ahead(listing, test[0])) is None:
        return None
    index, leads_to = test[0], {answer: _skip_tidying(code, at) for answer, at in test[1].items()}
    offset, message = listing[failure].offset, _constant_message(listing, failure)
    for outcome in (True, False):
        # Most versions of Python give a chained comparison its own copy of the failure.
        if listing[leads_to[not outcome]].name == _FAILURE:
            return AssertTest(outcome, True, offset, message)
    for outcome in (True, False):
        if index < leads_to[outcome] < failure and not index < leads_to[not outcome] < failure:
            return AssertTest(outcome, False, offset, message)
    return None


def _failure_ahead(listing: tuple[Step, ...], index: int) -> int | None:
    """Where the statement raises ``AssertionError``, unless it ends before."""
    for position in range(index, len(listing)):
        if listing[position].name == _FAILURE:
            return position
        if listing[position].name.startswith(("STORE_", "RETURN", "RAISE")):
            break
    return None


def _constant_message(listing: tuple[Step, ...], failure: int) -> str | None:
    names = [step.name for step in listing[failure + 1 : failure + 4]]
    if names[0] == "RAISE_VARARGS":
        return ""
    is_constant = names == ["LOAD_CONST", "CALL", "RAISE_VARARGS"]
    return str(listing[failure + 1].value) if is_constant else None


def _skip_tidying(code: CodeType, index: int) -> int:
    """Step over what a chained comparison does to drop its middle operand."""
    listing = steps(code)
    while listing[index].name in ("POP_TOP", "JUMP_FORWARD"):
        step = listing[index]
        index = index + 1 if step.name == "POP_TOP" else index_at(code, step.value)
    return index
