"""What a Python function closes over and names, and how to copy or compare one."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import math
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from fxkit._compat.patching import ABSENT
from fxkit._stored import stored

#: Copies share it, so that they compare equal.
_EMPTY_CELL = types.CellType()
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
    """What a closure's variable holds, or ``ABSENT`` if it is not assigned yet."""
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def surroundings(function: types.FunctionType) -> Iterator[tuple[int | str, Any]]:
    """The function's cells by position and the globals that it uses by name, with their values."""
    yield from enumerate(map(cell_value, function.__closure__ or ()))
    scope = function.__globals__
    yield from ((name, scope[name]) for name in global_names(function.__code__) if name in scope)


def rebound(function: types.FunctionType, values: dict[int | str, Any]) -> types.FunctionType:
    """A copy of the function that sees other values in some cells and globals, or ``ABSENT``."""
    cells = enumerate(function.__closure__ or ())
    new = {i: _EMPTY_CELL if v is ABSENT else types.CellType(v) for i, v in values.items()}
    closure = tuple(new.get(i, cell) for i, cell in cells)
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
        (value := first.__globals__.get(name, ABSENT)) is second.__globals__.get(name, ABSENT)
        and (value is ABSENT or isinstance(value, types.ModuleType) or callable(value))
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


def taking(names: Iterable[str], function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, which from now on shows tracers one parameter for each name."""
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    vars(function)["__signature__"] = inspect.Signature([inspect.Parameter(n, kind) for n in names])
    return function


def names_of_positions(model: Any, count: int) -> list[str]:
    """The name of each of the first positional parameters of a module or a function."""
    names: list[str] = []
    with contextlib.suppress(ValueError):  # A built-in has no signature.
        listed = signature_of_function(getattr(model, "forward", model)).parameters.values()
        names += [p.name for p in listed if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [*names, *(f"args[{index}]" for index in range(len(names), count))][:count]


@stored("_itself")
def itself(value: Any) -> Any:
    """The identity function."""
    return value
