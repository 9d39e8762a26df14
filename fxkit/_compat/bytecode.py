"""Read a function's instructions, to learn what Python does not tell a value about its use.

Each release fuses, splits and renames instructions. ``if mask is None`` is three instructions on
Python 3.10, and two with other names on 3.11 and on 3.14. ``steps`` gives these three for all::

    LOAD_LOCAL mask;  LOAD_CONST None;  IS_OP;  and then POP_JUMP_IF_TRUE or POP_JUMP_IF_FALSE

Why bytecode is read at all: Python tells an object nothing about ``is``, ``assert`` or where its
text goes, and source text is not always at hand. What is read only ever adds a guard or a refusal,
or removes a guard that the run itself then shows to be needless.
"""

from __future__ import annotations

import bisect
import collections
import dis
import functools
import inspect
import itertools
import types
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple, TypeVar

from fxkit._errors import is_user_file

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


class Instruction(NamedTuple):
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
def steps(code: CodeType) -> tuple[Instruction, ...]:
    """The code's own instructions, without those of the functions inside it."""
    found: list[Instruction] = []
    start, carried = None, 0
    for instruction in dis.get_instructions(code):
        start = instruction.offset if start is None else start
        carried += dis.stack_effect(instruction.opcode, instruction.arg)
        if instruction.opname not in _PREFIXES:
            found += _spelled_alike(instruction, start, carried)
            start, carried = None, 0
        if instruction.opname == "CONTAINS_OP" and type(found[-2].value) is IdentityTest:
            found[-3:] = [Instruction("IS_OP", instruction.arg, found[-3].offset, -1)]
    return tuple(found)


def _spelled_alike(instruction: dis.Instruction, offset: int, effect: int) -> Iterator[Instruction]:
    name, value = instruction.opname, instruction.argval
    if name.startswith("POP_JUMP"):
        name = name.replace("_FORWARD", "").replace("_BACKWARD", "")
    if name in _FUSED:
        for part, variable in zip(_FUSED[name], value, strict=True):
            yield Instruction(part, variable, offset, 1 if part == "LOAD_LOCAL" else -1)
    elif name in ("POP_JUMP_IF_NONE", "POP_JUMP_IF_NOT_NONE"):
        yield Instruction("LOAD_CONST", None, offset, 1)
        yield Instruction("IS_OP", int("NOT" in name), offset, -1)
        yield Instruction("POP_JUMP_IF_TRUE", value, offset, -1, is_jump=True)
    elif name == "RETURN_CONST":
        yield Instruction("LOAD_CONST", value, offset, 1)
        yield Instruction("RETURN_VALUE", None, offset, -1)
    elif name == "BINARY_OP" and instruction.argrepr == "[]":
        yield Instruction("BINARY_SUBSCR", None, offset, effect)
    elif name == "BINARY_OP" and instruction.argrepr == "%":
        yield Instruction("BINARY_MODULO", None, offset, effect)
    elif name.startswith("INPLACE_") or (name == "BINARY_OP" and instruction.argrepr.endswith("=")):
        yield Instruction("INPLACE_OP", None, offset, effect)
    elif name == "LOAD_COMMON_CONSTANT" and "AssertionError" in instruction.argrepr:
        yield Instruction("LOAD_ASSERTION_ERROR", None, offset, effect)
    else:
        yield Instruction(
            _NAMES.get(name, name), value, offset, effect, instruction.opcode in _JUMPS
        )


def index_at(code: CodeType, offset: int) -> int:
    """The position among ``steps(code)`` of the instruction that covers an offset."""
    listing = steps(code)
    index = bisect.bisect_right(listing, offset, key=lambda step: step.offset) - 1
    while index > 0 and listing[index - 1].offset == listing[index].offset:
        index -= 1
    return index


def current(frame: FrameType) -> Instruction:
    """The instruction that a frame is running."""
    return steps(frame.f_code)[index_at(frame.f_code, frame.f_lasti)]


def truth_test(frame: FrameType) -> tuple[int, dict[bool, int]] | None:
    """The jump for which a frame asks a truth value, by its position, and both its targets."""
    code, listing = frame.f_code, steps(frame.f_code)
    index = index_at(code, frame.f_lasti)
    index += listing[index].name == "COMPARE_OP"
    if (jump := listing[index]).name not in ("POP_JUMP_IF_TRUE", "POP_JUMP_IF_FALSE"):
        return None
    jumps_if = jump.name == "POP_JUMP_IF_TRUE"
    return index, {jumps_if: index_at(code, jump.value), not jumps_if: index + 1}


def consumer(listing: tuple[Instruction, ...], index: int) -> tuple[int, int] | None:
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


# Recognise that a truth test belongs to an `assert` statement.
#
# `assert a and b, "text"` compiles to two conditional jumps and a failure:
#
#     a;  POP_JUMP_IF_FALSE fail;  b;  POP_JUMP_IF_TRUE end
#     fail: LOAD_ASSERTION_ERROR;  LOAD_CONST "text";  CALL;  RAISE_VARARGS
#     end:
#
# When Python asks for the truth of `a`, its frame stands at the first jump, and where the two
# outcomes lead tells what the statement needs.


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


def _failure_ahead(listing: tuple[Instruction, ...], index: int) -> int | None:
    """Where the statement raises ``AssertionError``, unless it ends before."""
    for position in range(index, len(listing)):
        if listing[position].name == _FAILURE:
            return position
        if listing[position].name.startswith(("STORE_", "RETURN", "RAISE")):
            break
    return None


def _constant_message(listing: tuple[Instruction, ...], failure: int) -> str | None:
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


# What a function or a class may assign when it runs, as far as its code tells.


@functools.lru_cache(maxsize=4096)
def assigned_variables(code: types.CodeType) -> frozenset[str]:
    """The globals, and the variables of its closure, that it or code nested in it may assign."""
    stores = ("STORE_DEREF", "STORE_GLOBAL")
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in stores)
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return own.union(*map(assigned_variables, nested)).difference(code.co_cellvars)


@functools.lru_cache(maxsize=4096)
def assigned_attributes(code: types.CodeType) -> frozenset[str]:
    """The attributes that the code assigns, of whatever object."""
    steps = dis.get_instructions(code)
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def methods_behind(kind: type, *entries: str) -> list[types.FunctionType]:
    """The user's methods that the entries may lead to, without their decorators."""
    found, seen, pending = list[types.FunctionType](), {"__init__"}, set(entries)
    while pending:
        seen |= pending
        tables = map(vars, kind.__mro__)
        members = (table[name] for table in tables for name in pending & table.keys())
        methods = list(filter(None, map(_users_function, members)))
        found += methods
        pending = {name for method in methods for name in method.__code__.co_names} - seen
    return found


def _users_function(member: object) -> types.FunctionType | None:
    member = member.__func__ if type(member) is staticmethod else member
    function = inspect.unwrap(member) if isinstance(member, types.FunctionType) else None
    if isinstance(function, types.FunctionType) and is_user_file(function.__code__.co_filename):
        return function
    return None


# What a function does with a value, where Python does not tell the value itself.


#: Where text goes. See ``text_use``.
TextUse = Literal["raised", "passed", "other"]
#: ``None``, ``True`` or ``False``.
Singleton = bool | None

_OPERATORS = ("BINARY_", "INPLACE_", "UNARY_", "COMPARE_OP")
_STATEMENT_ENDS = ("POP_", "STORE_", "JUMP", "RESUME", "RETURN", "RAISE", "FOR_ITER", "END_")
MUTATING_METHODS = frozenset(
    {"append", "extend", "insert", "pop", "popitem", "remove", "clear", "update", "setdefault"}
)
#: Through how many assignments text is followed.
_MOST_ASSIGNMENTS = 3


# The value that a frame is computing.


def is_at_operator(frame: FrameType) -> bool:
    """Whether the source says ``a + b`` here, and not ``a.add(b)``."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith(_OPERATORS)


def consuming(frame: FrameType) -> Instruction | None:
    """The instruction that takes a frame's next value, such as the call in ``f(x.dtype)``."""
    listing = steps(frame.f_code)
    found = consumer(listing, index_at(frame.f_code, frame.f_lasti))
    return found and listing[found[0]]


def is_unpacked(frame: FrameType) -> bool:
    """Whether the value goes straight into a fixed number of variables, as in ``q, k = f(x)``."""
    listing, index = steps(frame.f_code), index_at(frame.f_code, frame.f_lasti)
    return any(step.name == "UNPACK_SEQUENCE" for step in listing[index : index + 2])


def raises_otherwise(frame: FrameType, outcome: bool) -> bool:
    """Whether the other outcome of a truth test leads straight to a ``raise``."""
    test = truth_test(frame)
    following = steps(frame.f_code)[test[1][not outcome] :] if test else ()
    ends = (step for step in following if step.is_jump or step.name.startswith(("RETURN", "RAISE")))
    return any(step.name.startswith("RAISE") for step in itertools.islice(ends, 1))


def expects_unhashable(frame: FrameType) -> bool:
    """Whether a call is made by code that catches ``TypeError``, as caches of shapes do."""
    return current(frame).name == "CALL" and any(
        load.value == "TypeError" and match.name == "CHECK_EXC_MATCH"
        for load, match in itertools.pairwise(steps(frame.f_code))
    )


def text_use(frame: FrameType) -> TextUse:
    """What becomes of the text that a frame is making.

    ``"raised"``: it only goes into exceptions, or nowhere. ``"passed"``: it also goes into calls
    whose results are dropped, as in ``show(f"{n} rows")``. ``"other"``: anything else.
    """
    return _text_use(frame.f_code, index_at(frame.f_code, frame.f_lasti), 0)


def uses_of_text(code: CodeType, variable: str) -> int:
    """In how many places a variable's text goes anywhere but into an exception."""
    loads = (at for at, step in enumerate(steps(code)) if step[:2] == ("LOAD_LOCAL", variable))
    return sum(_text_use(code, at, 0) != "raised" for at in loads)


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


@per_code
def compared_with_singletons(code: CodeType) -> dict[str, set[Singleton]]:
    """For ``mask is None`` and ``flag is True``: ``{"mask": {None}, "flag": {True}}``."""
    listing, found = steps(code), collections.defaultdict[str, set[Singleton]](set)
    for first, second, test in zip(listing, listing[1:], listing[2:], strict=False):
        for variable, constant in (first, second), (second, first):
            names = variable.name, constant.name, test.name
            if names == ("LOAD_LOCAL", "LOAD_CONST", "IS_OP") and isinstance(
                constant.value, bool | None
            ):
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
def has_patterns(code: CodeType) -> bool:
    """Whether it has a ``match`` statement that asks for a class, which no object is told of."""
    return any(step.name.startswith("MATCH_") for step in steps(code))


@per_code
def matches_sequences(code: CodeType) -> bool:
    """Whether a ``match`` statement in it has a pattern such as ``case (3, _)``."""
    return any(step.name == "MATCH_SEQUENCE" for step in steps(code))


_STORES_TO_AN_ITEM = ("STORE_SUBSCR", 2), ("DELETE_SUBSCR", 1)


@per_code
def may_change_its_arguments(code: CodeType) -> bool:
    """Whether it says ``cache[k] = x``, ``del cache[k]`` or ``found.append(x)`` of a parameter."""
    listing = steps(code)
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    for index, step in enumerate(listing[:-1]):
        if step.name != "LOAD_LOCAL" or step.value not in parameters:
            continue
        following = listing[index + 1]
        if following.name == "LOAD_ATTR" and following.value in MUTATING_METHODS:
            return True
        taker = consumer(listing, index)  # Of the operands of a store, the key lies above it.
        if taker and (listing[taker[0]].name, taker[1]) in _STORES_TO_AN_ITEM:
            return True
    return False


def returns_a_value(function: Any) -> bool:
    """Whether a ``return`` statement has a value. A lambda has no choice, so it does not count."""
    code = getattr(function, "__code__", None)
    pairs = itertools.pairwise(steps(code) if code and code.co_name != "<lambda>" else ())
    return any(
        end.name == "RETURN_VALUE" and load[:2] != ("LOAD_CONST", None) for load, end in pairs
    )
