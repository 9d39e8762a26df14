"""Notice and undo what a rehearsed body does to the Python objects around it."""

from __future__ import annotations

import collections
import functools
import math
import types
from collections.abc import Iterator
from typing import Any

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.replicas import Replica
from fxkit._boxes.ops.flatten.tree import ATOMS, Constant, subtrees
from fxkit._errors import is_user_file
from fxkit._objects.functions import global_names
from fxkit._objects.places import (
    Cell,
    Entries,
    Items,
    Pickled,
    Place,
    Variable,
    has_visible_attributes,
    is_pickled,
)

#: How many references away from a body its state is looked for.
_DEPTH = 5


def held_by(tree: Any) -> Iterator[Any]:
    """The objects that a tree shares with the user, and the ``forward`` of its modules."""
    for part in subtrees(tree):
        if isinstance(part, Constant) and type(part.value) not in ATOMS:
            yield part.value
        elif isinstance(part, Replica):
            yield part.kind.forward
            if is_user_file(getattr(part.kind.forward, "__code__", held_by.__code__).co_filename):
                yield _Named(part.kind, part.kind.forward.__code__.co_names)


class _Named:
    """A class or a Python module, of which only the attributes that some code names matter."""

    def __init__(self, owner: Any, names: tuple[str, ...]) -> None:
        self.owner, self.names = owner, names


class Surroundings:
    """The cells, globals, containers and attributes that some objects lead to, as they are now."""

    def __init__(self, roots: list[Any], *, arrays: bool = True, largest: float = math.inf) -> None:
        """To save time, leave out NumPy's ``arrays`` and generators, or containers above a size."""
        self._keeps_arrays, self._largest = arrays, largest
        self._seen: dict[int, Any] = {}
        self.places: list[Place] = []
        self._caches: list[tuple[Any, int]] = []
        for root in roots:
            self._visit(root, _DEPTH)

    def objects(self) -> list[Any]:
        return list(self._seen.values())

    def names(self) -> set[Any]:
        """The attributes, globals and constants that the functions among them mention."""
        codes = [one.__code__ for one in self.objects() if isinstance(one, types.FunctionType)]
        return {
            name
            for code in codes
            for name in (*code.co_names, *code.co_consts)
            if type(name) is str
        }

    def named_values(self) -> list[Any]:
        """What those functions can take from a variable, or by a name that they mention."""
        names = self.names() | {""}
        entries = (place.saved.items() for place in self.places if isinstance(place, Entries))
        return [value for items in entries for key, value in items if key in names]

    def values(self) -> tuple[str, ...]:
        """The plain values among them, on which the shape of a result may depend."""
        held = (value for place in self.places for value in _contents(place))
        return tuple(repr(value) for value in held if type(value) in ATOMS)

    def restore(self) -> list[Any]:
        """Put everything back, and return the objects that had changed."""
        for cached, size in self._caches:
            if cached.cache_info().currsize != size:
                cached.cache_clear()  # It may hold a fake tensor now.
        changed = [place for place in self.places if place.has_changed()]
        for place in changed:
            place.restore()
        return [place.holder for place in changed]

    def _keep(self, place: Place, depth: int, names: tuple[str, ...] = ()) -> None:
        self.places.append(place)
        for value in _contents(place):
            is_namespace = isinstance(value, type | types.ModuleType)
            self._visit(_Named(value, names) if is_namespace else value, depth - 1)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or type(value) in ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, _Named):
            self._visit_namespace(value, depth)
        elif isinstance(value, Definition):
            self._visit(value.body, depth)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit((getattr(value, "__func__", None), value.__self__), depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), depth)
        elif type(value) in (tuple, list, dict, set) and len(value) > self._largest:
            return
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, depth)
        elif isinstance(value, dict):
            self._keep(Entries(value), depth)
        elif isinstance(value, list | set | collections.deque):
            self._keep(Items(value), depth)
        elif is_pickled(value):
            self.places += [Pickled(value)] if self._keeps_arrays else []
        elif callable(getattr(type(value), "cache_info", None)):
            self._caches.append((value, value.cache_info().currsize))
        elif hasattr(value, "__dict__") and has_visible_attributes(value.__class__):
            self._visit_attributes(vars(value), depth)

    def _visit_attributes(self, attributes: dict[str, Any], depth: int) -> None:
        if id(attributes) not in self._seen:
            self._seen[id(attributes)] = attributes
            self._keep(Entries(attributes), depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        code, scope = function.__code__, function.__globals__
        if not is_user_file(code.co_filename):
            return
        for cell in function.__closure__ or ():
            self._keep(Cell(cell), depth, code.co_names)
        for name in global_names(code):
            self._keep(Variable(scope, name), depth, code.co_names)
        self._visit(function.__defaults__, depth)

    def _visit_namespace(self, named: _Named, depth: int) -> None:
        owner = named.owner
        home = owner.__module__ if isinstance(owner, type) else owner.__name__
        members = {} if _is_a_library(home) else vars(owner)
        for name in named.names:
            if name in members and not callable(members[name]) and not name.startswith("__"):
                self._keep(Variable(owner, name), depth)


def _contents(place: Place) -> list[Any]:
    saved = place.saved
    return (
        [] if isinstance(place, Pickled) else list(saved.values() if type(saved) is dict else saved)
    )


def _is_a_library(module: object) -> bool:
    return str(module).partition(".")[0] in ("torch", "fxkit", "numpy", "sys", "os")
