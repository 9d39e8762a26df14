"""What a Python function closes over and names, and how to copy or compare one."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import math
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

EMPTY: Any = object()

#: The key under which the globals of a ``rebound`` copy have those that they were copied from.
ORIGINAL_GLOBALS = "__fxkit_globals__"


def signature_of_function(function: Callable[..., Any], **options: Any) -> inspect.Signature:
    """``inspect.signature``, also for annotations that name what does not exist at run time.

    From Python 3.14 annotations are evaluated when they are first read. One that cannot be is
    given as its source text, as under ``from __future__ import annotations``.
    """
    if sys.version_info >= (3, 14) and not options.get("eval_str"):
        import annotationlib

        try:
            return inspect.signature(function, **options)
        except (NameError, AttributeError):
            options["annotation_format"] = annotationlib.Format.STRING
    return inspect.signature(function, **options)


@functools.lru_cache(maxsize=4096)
def global_names(code: types.CodeType) -> tuple[str, ...]:
    """The globals that the code, or code nested in it, reads or writes.

    Their order is that of an operator's operands, so it must not depend on the version of Python.
    A comprehension counts as nested code, as it was before Python 3.12.
    """
    own, inlined, end = list[str](), list[str](), 0.0
    for step in dis.get_instructions(code):
        if step.opname == "LOAD_FAST_AND_CLEAR" and step.offset >= end:  # A comprehension begins.
            end = math.inf
        elif step.opname == "FOR_ITER" and end == math.inf:
            end = step.argval
        elif step.opname.endswith("_GLOBAL"):
            (inlined if step.offset < end else own).append(step.argval)
    nested = [name for inner in nested_code(code) for name in global_names(inner)]
    return tuple(dict.fromkeys([*own, *inlined, *nested]))


@functools.lru_cache(maxsize=4096)
def mentioned_names(code: types.CodeType) -> frozenset[str]:
    """The globals, attributes and strings that the code, or code nested in it, spells out."""
    strings = (constant for constant in code.co_consts if type(constant) is str)
    return frozenset([*code.co_names, *strings]).union(*map(mentioned_names, nested_code(code)))


@functools.lru_cache(maxsize=4096)
def imported_modules(code: types.CodeType) -> tuple[str, ...]:
    """The modules that ``import`` statements in the code name."""
    names = [step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME"]
    return (*names, *(name for inner in nested_code(code) for name in imported_modules(inner)))


def nested_code(code: types.CodeType) -> list[types.CodeType]:
    """The code of the functions, lambdas and classes that are defined directly inside."""
    return [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]


def cell_value(cell: types.CellType) -> Any:
    """What a closure's variable holds, or ``EMPTY`` if it is not assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return EMPTY


def surroundings(function: types.FunctionType) -> Iterator[tuple[int | str, Any]]:
    """The function's cells by position and the globals that it uses by name, with their values."""
    yield from enumerate(map(cell_value, function.__closure__ or ()))
    scope = function.__globals__
    yield from ((name, scope[name]) for name in global_names(function.__code__) if name in scope)


def rebound(function: types.FunctionType, values: dict[int | str, Any]) -> types.FunctionType:
    """A copy of the function that sees other values in some cells and globals."""
    cells = enumerate(function.__closure__ or ())
    closure = tuple(types.CellType(values[i]) if i in values else cell for i, cell in cells)
    scope = function.__globals__
    if named := {name: value for name, value in values.items() if isinstance(name, str)}:
        scope = {ORIGINAL_GLOBALS: scope} | scope | named
    copy = types.FunctionType(function.__code__, scope, None, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    for name in functools.WRAPPER_ASSIGNMENTS:  # From Python 3.14 they leave annotations deferred.
        if hasattr(function, name):
            setattr(copy, name, getattr(function, name))
    vars(copy).update(vars(function))
    return copy


def same_function(first: Any, second: Any) -> bool:
    """Whether two callables do the same for good, as when a notebook's cell runs again."""
    if first is second or not type(first) is type(second) is types.FunctionType:
        return first is second
    if code_text(first.__code__) != code_text(second.__code__):
        return False
    if _defaults(first) != _defaults(second):
        return False
    cells = zip(first.__closure__ or (), second.__closure__ or (), strict=True)
    if not all(cell is other for cell, other in cells):
        return False
    if first.__globals__ is second.__globals__:
        return True
    # Two scopes can drift apart later, except in what they import.
    return all(
        (value := first.__globals__.get(name, EMPTY)) is second.__globals__.get(name, EMPTY)
        and (value is EMPTY or isinstance(value, types.ModuleType) or callable(value))
        for name in global_names(first.__code__)
    )


def _defaults(function: types.FunctionType) -> list[Any]:
    values = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    return [repr(value) if isinstance(value, int | float | str) else id(value) for value in values]


def code_text(code: types.CodeType, ordered: Callable[[Any], Any] | None = None) -> str:
    """The code without its place in a file. ``ordered`` may put each set's items in some order."""

    def text(constant: Any) -> str:
        if isinstance(constant, types.CodeType):
            return repr(code_text(constant, ordered))
        if not (isinstance(constant, frozenset) and constant):
            return repr(constant)
        items = (ordered and ordered(constant)) or sorted(constant, key=repr)
        return f"frozenset({{{', '.join(map(repr, items))}}})"

    names = code.co_names, code.co_varnames, code.co_freevars, code.co_argcount
    return f"({code.co_code!r}, [{', '.join(map(text, code.co_consts))}], {names!r})"


def returns_a_value(function: Any) -> bool:
    """Whether a ``return`` statement has a value. A lambda has no choice, so it does not count."""
    code = getattr(function, "__code__", None)
    if code is None or code.co_name == "<lambda>":
        return False
    steps = list(dis.get_instructions(code))
    return any(
        (step.opname == "RETURN_CONST" and step.argval is not None)
        or (step.opname == "RETURN_VALUE" and (last.opname, last.argval) != ("LOAD_CONST", None))
        for last, step in zip(steps, steps[1:], strict=False)  # noqa: RUF007
    )


def compares_identities(code: types.CodeType) -> bool:
    """Whether the code has an ``is`` between two values of which the second is no constant."""
    pairs = itertools.pairwise(dis.get_instructions(code))
    return any(step.opname == "IS_OP" and last.opname != "LOAD_CONST" for last, step in pairs)


def assigned_names(code: types.CodeType) -> set[str]:
    """The attributes and the globals that the code assigns to."""
    steps = dis.get_instructions(code)
    return {step.argval for step in steps if step.opname in ("STORE_ATTR", "STORE_GLOBAL")}
