"""The one way through Python objects: ``children`` takes a step, and ``walk`` takes them all.

A walk follows data: items, attributes and slots, and what partials, methods and closures hold::

    scale = torch.ones(1)
    walk({"f": lambda x: x * scale})  # the dict, the lambda, and `scale` if it is a local

With ``code=True`` it also goes wherever running the objects could lead: from an object to its
class, from a class to its methods, from a function to the globals that it names. For the user's own
project that is all that code can reach, however it gets there, so nothing is predicted about what
will run. An installed package is too large for that. There the walk enters only a class's
``forward``, ``backward`` and ``__call__``, and of other namespaces what the function at hand names.
It never enters the code of PyTorch, fxkit or the standard library.
"""

from __future__ import annotations

import collections
import functools
import gc
import sys
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._errors import is_installed, is_user_file
from fxkit._state.functions import global_names, imported_modules, mentioned_names
from fxkit._state.places import (
    Cell,
    Entries,
    Namespace,
    Place,
    Position,
    Variable,
    has_visible_attributes,
    places_in,
)
from fxkit._state.structure import LITERALS

#: Values with nothing inside. A walk leaves them out.
_ATOMS = frozenset({*LITERALS, torch.Size, object})
_OFTEN_EMPTY = frozenset({collections.OrderedDict, dict, set})
_ENTRY_POINTS = "forward", "backward", "__call__"

Child = tuple[Any, Any]


class Visit(NamedTuple):
    """One object of a walk, and how the walk came to it."""

    value: Any
    key: Any
    parent: Visit | None
    #: The mutable storage in the object itself, as it was when the walk passed.
    places: list[Place]
    #: A module has a dozen empty dicts of hooks. They get no visits, and are listed here by ``id``.
    empty: dict[int, Any]


def children(value: object, *, code: bool = False, opaque: bool = False) -> list[Child]:
    """The objects that ``value`` holds directly, each after its index, key or name.

    With ``opaque=True`` that includes whatever the garbage collector sees in objects that cannot be
    taken apart, such as iterators. Those have the key ``None``.
    """
    places, fixed = _parts(value, code, opaque)
    return [*fixed, *(child for place in places for child in place.children())]


def walk(
    *roots: object,
    code: bool = False,
    opaque: bool = False,
    into: Callable[[Any], bool] | None = None,
) -> Iterator[Any]:
    """Each object that the roots lead to, once, nearest first, but for literals.

    An object for which ``into`` is false is given, but not looked into.
    """
    starts = [(None, root) for root in roots]
    return (visit.value for visit in visits(starts, {}, code=code, opaque=opaque, into=into))


def visits(
    roots: list[Child],
    seen: dict[int, Any],
    *,
    code: bool = False,
    opaque: bool = False,
    into: Callable[[Any], bool] | None = None,
) -> Iterator[Visit]:
    """``walk`` with the way to each object. It skips what is in ``seen``, and adds to that."""
    pending: collections.deque[tuple[Any, Any, Visit | None]] = collections.deque(
        (key, root, None) for key, root in roots if type(root) not in _ATOMS
    )
    while pending:
        key, value, parent = pending.popleft()
        if id(value) in seen:
            continue
        seen[id(value)] = value
        places, found = _parts(value, code, opaque) if into is None or into(value) else ([], [])
        visit, is_module = Visit(value, key, parent, places, {}), issubclass(type(value), nn.Module)
        for group in found, *[place.children() for place in places]:
            for key, child in group:
                kind = type(child)
                if is_module and kind in _OFTEN_EMPTY and not child:
                    visit.empty[id(child)] = child
                elif kind not in _ATOMS and id(child) not in seen:
                    pending.append((key, child, visit))
        yield visit


def _parts(value: Any, code: bool, opaque: bool) -> tuple[list[Place], list[Child]]:
    """An object's mutable storage, and the children that it cannot exchange."""
    kind = type(value)
    if kind is types.FunctionType:
        return _function_parts(value, code)
    if issubclass(kind, type | types.ModuleType):
        is_local = isinstance(value, type) and "<locals>" in value.__qualname__
        return _namespace_parts(value) if code or (opaque and is_local) else ([], [])
    places, fixed = places_in(value), fixed_children(value)
    if code and isinstance(value, fx.GraphModule):
        fixed += [(None, node.target) for node in value.graph.nodes if node.op == "call_function"]
    if code and kind is weakref.ref:
        fixed.append((None, value()))
    if code and kind.__module__ != "builtins":
        fixed.append((kind.__name__, kind))
    is_known = fixed or issubclass(kind, Tensor) or any(type(p) is not Position for p in places)
    if opaque and not is_known and str(kind.__module__).partition(".")[0] != "fxkit":
        fixed = [(None, held) for held in _referents(value)]
    return places, fixed


def fixed_children(value: Any) -> list[Child]:
    """What a tuple, a method, a partial or a decorator holds for good."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return list(enumerate(value))
    for kinds, names in _HELD_BY_NAME:
        if issubclass(kind, kinds):
            return [(name, getattr(value, name)) for name in names]
    if issubclass(kind, nn.Module | Tensor) or not callable(value):
        return []
    if has_visible_attributes(kind):  # type: ignore[arg-type]
        return []
    # Boxes, caches and most decorators show what they call in this way.
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return [] if wrapped is None else [("__wrapped__", wrapped)]


_HELD_BY_NAME: list[tuple[Any, tuple[str, ...]]] = [
    (types.MethodType, ("__self__", "__func__")),
    (types.BuiltinMethodType, ("__self__",)),
    ((functools.partial, functools.partialmethod), ("func", "args", "keywords")),
    ((staticmethod, classmethod), ("__func__",)),
    (property, ("fget", "fset")),
    (functools.cached_property, ("func",)),
    (slice, ("start", "stop", "step")),
]


def _function_parts(function: types.FunctionType, code: bool) -> tuple[list[Place], list[Child]]:
    body, attributes = function.__code__, vars(function)
    cells = zip(body.co_freevars, function.__closure__ or (), strict=True)
    places: list[Place] = [Cell(cell, name) for name, cell in cells]
    fixed: list[Child] = [("__defaults__", function.__defaults__)]
    fixed.append(("__kwdefaults__", function.__kwdefaults__))
    if not code:
        return places, fixed
    if not is_user_file(body.co_filename):
        # Its own state is not the model's, but what it wraps is.
        held = [child for place in places for child in place.children()] + list(attributes.items())
        return [], [(key, child) for key, child in held if callable(child)]
    scope, is_library = function.__globals__, is_installed(body.co_filename)
    names = global_names(body)
    if not is_library and {"globals", "eval", "exec"}.intersection(names):
        places.append(Namespace(scope))
    variables = [Variable(scope, name) for name in names]
    modules = [(name, sys.modules.get(name)) for name in imported_modules(body)]
    used = [child for place in (*places, *variables) for child in place.children()] + modules
    for _, namespace in used:
        if issubclass(type(namespace), type | types.ModuleType) and _is_library(namespace):
            named = [name for name in mentioned_names(body) if name in vars(namespace)]
            variables += [Variable(namespace, name, is_library=True) for name in named]
    for variable in variables:
        variable.is_library |= is_library
    return [*places, *variables, Entries(attributes)], fixed + modules


def _namespace_parts(namespace: type | types.ModuleType) -> tuple[list[Place], list[Child]]:
    """The parts of a class or of a Python module."""
    members, filename = vars(namespace), file_of(namespace)
    if not is_user_file(filename):
        return [], []
    if not isinstance(namespace, type):
        return ([] if is_installed(filename) else [Namespace(namespace)]), []
    bases: list[Child] = [(base.__name__, base) for base in namespace.__bases__]
    if is_installed(filename):
        return [], bases + [(name, members.get(name)) for name in _ENTRY_POINTS]
    return [Namespace(namespace)], bases


def file_of(namespace: Any) -> str:
    """Where a class or a module is defined. Code that has no file is the user's."""
    name = namespace.__module__ if isinstance(namespace, type) else namespace.__name__
    package = str(name).partition(".")[0]
    if package in ("torch", "fxkit", "numpy") or package in sys.stdlib_module_names:
        return torch.__file__
    modules = (getattr(sys.modules.get(key), "__dict__", {}) for key in (name, package))
    return next(filter(None, (module.get("__file__") for module in modules)), "<typed>")


def _is_library(namespace: Any) -> bool:
    filename = file_of(namespace)
    return is_user_file(filename) and is_installed(filename)


def _referents(value: Any) -> list[Any]:
    if type(value) is weakref.ref:
        return [value()]
    if type(value).__name__ == "ndarray":
        return list(value.flat) if value.dtype == object else []
    # A frame leads to its globals, and so to everything.
    return [
        held
        for held in gc.get_referents(value)
        if type(held) is not dict or "__builtins__" not in held
    ]
