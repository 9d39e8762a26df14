"""What a function does with a value, where Python does not tell the value itself."""

from __future__ import annotations

import collections
import dis
import itertools
from types import CodeType, FrameType
from typing import Any, Literal

from fxkit._compat.cpython import bytecode
from fxkit._compat.cpython.bytecode import Step, per_code, steps

#: Where text goes. See ``text_use``.
TextUse = Literal["raised", "passed", "other"]
#: ``None``, ``True`` or ``False``.
Singleton = bool | None

_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP")
_STATEMENT_ENDS = ("POP_", "STORE_", "JUMP", "RESUME", "RETURN", "RAISE", "FOR_ITER", "END_")
_MUTATING_METHODS = frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault"}
)
#: Through how many assignments text is followed.
_MOST_ASSIGNMENTS = 3


# The value that a frame is computing.


def is_at_operator(frame: FrameType) -> bool:
    """Whether the source says ``a + b`` here, and not ``a.add(b)``."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_OPERATORS)


def consuming(frame: FrameType) -> Step | None:
    """The instruction that takes a frame's next value, such as the call in ``f(x.dtype)``."""
    listing = steps(frame.f_code)
    found = bytecode.consumer(listing, bytecode.index_at(frame.f_code, frame.f_lasti))
    return found and listing[found[0]]


def is_unpacked(frame: FrameType) -> bool:
    """Whether the value goes straight into a fixed number of variables, as in ``q, k = f(x)``."""
    listing, index = steps(frame.f_code), bytecode.index_at(frame.f_code, frame.f_lasti)
    return any(step.name == "UNPACK_SEQUENCE" for step in listing[index : index + 2])


def raises_otherwise(frame: FrameType, outcome: bool) -> bool:
    """Whether the other outcome of a truth test leads straight to a ``raise``."""
    test = bytecode.truth_test(frame)
    following = steps(frame.f_code)[test[1][not outcome] :] if test else ()
    ends = (step for step in following if step.is_jump or step.name.startswith(("RETURN", "RAISE")))
    return any(step.name.startswith("RAISE") for step in itertools.islice(ends, 1))


def expects_unhashable(frame: FrameType) -> bool:
    """Whether a call is made by code that catches ``TypeError``, as caches of shapes do."""
    return bytecode.current(frame).name == "CALL" and any(
        load.value == "TypeError" and match.name == "CHECK_EXC_MATCH"
        for load, match in itertools.pairwise(steps(frame.f_code))
    )


def text_use(frame: FrameType) -> TextUse:
    """What becomes of the text that a frame is making.

    ``"raised"``: it only goes into exceptions, or nowhere. ``"passed"``: it also goes into calls
    whose results are dropped, as in ``show(f"{n} rows")``. ``"other"``: anything else.
    """
    return _text_use(frame.f_code, bytecode.index_at(frame.f_code, frame.f_lasti), 0)


def _text_use(code: CodeType, index: int, assignments: int) -> TextUse:
    listing, start, end = steps(code), index, index
    while start and not listing[start - 1].name.startswith(_STATEMENT_ENDS):
        start -= 1
    while not listing[end].name.startswith(_STATEMENT_ENDS) and end + 1 < len(listing):
        end += 1
    last = listing[end]
    if last.name.startswith("RAISE"):
        return "raised"
    if last.name == "STORE_LOCAL":
        is_shared = last.value in (*code.co_cellvars, *code.co_freevars)
        if is_shared or assignments == _MOST_ASSIGNMENTS:
            return "other"
        uses = {
            _text_use(code, position, assignments + 1)
            for position, step in enumerate(listing)
            if (step.name, step.value) == ("LOAD_LOCAL", last.value)
            and not start <= position <= end
        }
        if "other" in uses:
            return "other"
        return "passed" if "passed" in uses else "raised"
    if last.name == "POP_TOP":
        return "passed"
    # The body of `lambda: print(f"{x}")` returns what a later call gives.
    returns_a_call = last.name == "RETURN_VALUE" and listing[end - 1].name == "CALL"
    return "passed" if returns_a_call and index < end - 1 else "other"


# A function as a whole.


def _is_singleton(step: Step) -> bool:
    return step.name == "LOAD_CONST" and (step.value is None or type(step.value) is bool)


@per_code
def compared_with_singletons(code: CodeType) -> dict[str, set[Singleton]]:
    """For ``mask is None`` and ``flag is True``: ``{"mask": {None}, "flag": {True}}``."""
    listing, found = steps(code), collections.defaultdict[str, set[Singleton]](set)
    for first, second, test in zip(listing, listing[1:], listing[2:], strict=False):
        for variable, constant in (first, second), (second, first):
            if test.name == "IS_OP" and variable.name == "LOAD_LOCAL" and _is_singleton(constant):
                found[variable.value].add(constant.value)
    return dict(found)


@per_code
def compared_by_identity(code: CodeType) -> frozenset[str]:
    """The variables that the code compares with one another, as in ``query is key``."""
    listing, names = steps(code), set[str]()
    for left, right, test in zip(listing, listing[1:], listing[2:], strict=False):
        if test.name == "IS_OP" and right.name == "LOAD_LOCAL":
            names.update(step.value for step in (left, right) if step.name == "LOAD_LOCAL")
    return frozenset(names)


@per_code
def may_compare_objects(code: CodeType) -> bool:
    """Whether it uses ``id``, or an ``is`` whose right side is no constant and no global."""
    listing = steps(code)
    for index, step in enumerate(listing):
        if (step.name, step.value) == ("LOAD_GLOBAL", "id"):
            return True
        if step.name == "IS_OP":
            root = next(load for load in reversed(listing[:index]) if load.name != "LOAD_ATTR")
            if root.name in ("LOAD_LOCAL", "BINARY_SUBSCR", "CALL"):
                return True
    return False


@per_code
def may_return_none(code: CodeType) -> bool:
    """Whether it says ``return None``, or can come to its end."""
    return any(
        (load.name, load.value, end.name) == ("LOAD_CONST", None, "RETURN_VALUE")
        for load, end in itertools.pairwise(steps(code))
    )


@per_code
def returns_fixed_length(code: CodeType) -> bool:
    """Whether each ``return`` spells out its items, as ``return out, weights`` does."""
    pairs = itertools.pairwise(steps(code))
    last_steps = [step.name for step, end in pairs if end.name == "RETURN_VALUE"]
    return all(name in ("BUILD_TUPLE", "BUILD_LIST") for name in last_steps)


@per_code
def has_loop(code: CodeType) -> bool:
    """Whether it has a ``for``, a ``while`` or a comprehension."""
    return any(
        step.name == "GET_ITER" or (step.is_jump and step.value < step.offset)
        for step in steps(code)
    )


@per_code
def has_patterns(code: CodeType) -> bool:
    """Whether it has a ``match`` statement that asks for a class, which no object is told of."""
    return any(step.name.startswith("MATCH_") for step in steps(code))


@per_code
def matches_sequences(code: CodeType) -> bool:
    """Whether a ``match`` statement in it has a pattern such as ``case (3, _)``."""
    return any(step.name == "MATCH_SEQUENCE" for step in steps(code))


@per_code
def may_change_its_arguments(code: CodeType) -> bool:
    """Whether it says ``cache[k] = x``, ``del cache[k]`` or ``found.append(x)`` of a parameter."""
    listing = steps(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for index, step in enumerate(listing[:-1]):
        if step.name != "LOAD_LOCAL" or step.value not in parameters:
            continue
        following = listing[index + 1]
        if following.name == "LOAD_ATTR" and following.value in _MUTATING_METHODS:
            return True
        if _is_subscripted_for_a_change(listing, index):
            return True
    return False


def _is_subscripted_for_a_change(listing: tuple[Step, ...], index: int) -> bool:
    """Whether exactly one value, the key, lies above the loaded one at the next such store."""
    depth = 1
    for step in listing[index + 1 :]:
        if step.name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
            return depth == 2
        depth += step.effect
        if depth <= 1 or step.is_jump:
            return False
    return False


def returns_a_value(function: Any) -> bool:
    """Whether a ``return`` statement has a value. A lambda has no choice, so it does not count."""
    code = getattr(function, "__code__", None)
    pairs = itertools.pairwise(steps(code) if code and code.co_name != "<lambda>" else ())
    return any(
        end.name == "RETURN_VALUE" and load[:2] != ("LOAD_CONST", None) for load, end in pairs
    )
