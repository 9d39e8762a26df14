"""Notice and undo what a rehearsed body does to the Python objects around it."""

from __future__ import annotations

import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn

from fxkit._errors import is_user_file
from fxkit._ops.definition import Definition
from fxkit._ops.functions import EMPTY, cell_value, global_names
from fxkit._ops.state import Replica
from fxkit._ops.tree import ATOMS, Constant, identical, walk

_DEPTH = 4


def held_by(tree: Any) -> Iterator[Any]:
    """The objects that a tree shares with the user, and the ``forward`` of its modules."""
    for part in walk(tree):
        if isinstance(part, Constant) and type(part.value) not in ATOMS:
            yield part.value
        elif isinstance(part, Replica):
            yield part.kind.forward


class Surroundings:
    """The cells, globals, containers and attributes that some objects lead to, as they are now."""

    def __init__(self, roots: list[Any]) -> None:
        self._seen: dict[int, Any] = {}
        self._places: list[tuple[Callable[[], list[Any]], list[Any], Callable[[], object]]] = []
        self._caches: list[tuple[Any, int]] = []
        for root in roots:
            self._visit(root, _DEPTH)

    def objects(self) -> list[Any]:
        return list(self._seen.values())

    def values(self) -> tuple[Any, ...]:
        """The plain values among them, on which the shape of a result may depend."""
        held = (value for _, contents, _ in self._places for value in contents)
        return tuple(repr(value) for value in held if type(value) in ATOMS)

    def restore(self) -> bool:
        """Put everything back, and say whether anything had changed."""
        for cached, size in self._caches:
            if cached.cache_info().currsize != size:
                cached.cache_clear()  # It may hold a fake tensor now.
        changed = [undo for read, before, undo in self._places if not identical(before, read())]
        for undo in changed:
            undo()
        return bool(changed)

    def _keep(self, read: Callable[[], list[Any]], undo: Callable[[], object], depth: int) -> None:
        contents = read()
        self._places.append((read, contents, undo))
        for value in contents:
            self._visit(value, depth - 1)

    def _visit(self, value: Any, depth: int) -> None:
        if not depth or type(value) in ATOMS or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, types.FunctionType):
            self._visit_function(value, depth)
        elif isinstance(value, types.MethodType | types.BuiltinMethodType):
            self._visit(getattr(value, "__func__", None), depth)
            self._visit(value.__self__, depth)
        elif isinstance(value, functools.partial):
            self._visit((value.func, *value.args, *value.keywords.values()), depth)
        elif isinstance(value, tuple):
            for item in value:
                self._visit(item, depth)
        elif isinstance(value, dict):
            undo = functools.partial(_refill, value, dict(value))
            self._keep(lambda: [*value, *value.values()], undo, depth)
        elif isinstance(value, list | set):
            self._keep(lambda: list(value), functools.partial(_refill, value, list(value)), depth)
        elif callable(getattr(type(value), "cache_info", None)):
            self._caches.append((value, value.cache_info().currsize))
        elif isinstance(value, Definition):
            self._visit(value.body, depth)
        elif _has_state_of_its_own(value):
            self._visit(vars(value), depth)

    def _visit_function(self, function: types.FunctionType, depth: int) -> None:
        if not is_user_file(function.__code__.co_filename):
            return
        for cell in function.__closure__ or ():
            if (old := cell_value(cell)) is not EMPTY:
                undo = functools.partial(setattr, cell, "cell_contents", old)
                self._keep(lambda cell=cell: [cell_value(cell)], undo, depth)  # type: ignore[misc]
        scope = function.__globals__
        names = [name for name in global_names(function.__code__) if name in scope]
        undo = functools.partial(scope.update, {name: scope[name] for name in names})
        self._keep(lambda: [scope.get(name) for name in names], undo, depth)
        self._visit(function.__defaults__, depth)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    if isinstance(container, dict):
        for key, value in contents.items():  # A Counter's ``update`` would add.
            container[key] = value
    else:
        (container.extend if isinstance(container, list) else container.update)(contents)


def _has_state_of_its_own(value: Any) -> bool:
    shared = type, types.ModuleType, Tensor, nn.Module, logging.Logger
    from_a_library = str(type(value).__module__).partition(".")[0] in ("torch", "fxkit")
    return hasattr(value, "__dict__") and not isinstance(value, shared) and not from_a_library
