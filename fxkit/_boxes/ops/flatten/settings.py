"""Notice when a module or an object no longer has the settings that are built into an operator.

The true test is to flatten the value again and compare the trees. That takes a millisecond for a
layer of a language model, which is too long for every step. So once a value has passed, the ``id``
of everything that flattening looked at is noted, and while those stay the same, it passes again.
"""

from __future__ import annotations

import functools
import operator
import types
from collections.abc import Callable, Iterable, Set
from typing import Any

from torch import nn

from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.flatten.replicas import Replica
from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import Record, Registered, Tree, Unsupported, subtrees
from fxkit._compat import modules
from fxkit._objects.functions import surroundings
from fxkit._objects.structure import attributes_of

#: One piece of compiled code may serve every layer of a model.
_MOST_VALUES = 1024
_Reader = Callable[[Any], Iterable[Any]]


class _Identities:
    """The ids of all that flattening read of a value. It holds none of its tensors or modules."""

    def __init__(self, value: Any, opened: Set[int], tree: Tree) -> None:
        """``opened`` has the ids of the objects that were taken apart to give ``tree``."""
        #: It keeps the constants alive, so that no new value can be given the id of an old one.
        self._tree = tree
        #: For each opened object, its position in ``found``, and how to list what it holds.
        self._steps: list[tuple[int, _Reader]] = []
        found, unread = [value], {*opened, id(value)}
        for position, part in enumerate(found):
            if id(part) in unread:
                unread.remove(id(part))
                self._steps.append((position, read := _reader_for(part)))
                found += read(part)
        self._ids = list(map(id, found))

    def match(self, value: Any) -> bool:
        found = [value]
        try:
            for position, read in self._steps:
                found += read(found[position])
        except (AttributeError, LookupError, TypeError):  # Another kind of object is there now.
            return False
        return list(map(id, found)) == self._ids


class Settings:
    """The tree of a value as it is now. Its tensors may be exchanged freely."""

    def __init__(
        self,
        value: Any,
        new_flattener: Callable[[], CallFlattener],
        *,
        is_callee: bool = True,
    ) -> None:
        """The callee is a box, for what its body holds, or a module whose hooks have run."""
        self._new_flattener, self._is_callee = new_flattener, is_callee
        self._passed: dict[int, _Identities] = {}
        self._expected, opened = self._flatten(value)
        self._remember(value, self._expected, opened)

    def hold_for(self, value: Any) -> bool:
        """Whether the value has the same tree."""
        passed = self._passed.get(id(value))
        if passed and passed.match(value):
            return True
        tree, opened = self._flatten(value)
        if tree != self._expected:
            return False
        self._remember(value, tree, opened)
        return True

    def difference(self, value: Any) -> str:
        """The name of an attribute that has changed, or ``""`` if something else has."""
        tree = self._flatten(value)[0]
        for old, new in zip(subtrees(self._expected), subtrees(tree), strict=False):
            before, now = _settings_in(old), _settings_in(new)
            for name in before | now:
                if before.get(name) != now.get(name):
                    return name
        return ""

    def _flatten(self, value: Any) -> tuple[Tree | None, Set[int]]:
        flattener = self._new_flattener()
        try:
            if not self._is_callee:
                tree = flattener.state(value, (None,), "")
            elif isinstance(value, Definition):
                tree = flattener.body(value.body, (None,))
            else:
                tree = flattener.module(value, (None,), type(value).__name__, called=False)
        except (Unsupported, AttributeError):  # Another kind of object has taken its place.
            return None, set()
        return tree, flattener.opened

    def _remember(self, value: Any, tree: Tree | None, opened: Set[int]) -> None:
        # Only its own function can tell what a registered class holds.
        if tree is None or any(isinstance(part, Registered) for part in subtrees(tree)):
            return
        if len(self._passed) > _MOST_VALUES:
            self._passed.clear()
        self._passed[id(value)] = _Identities(value, opened, tree)


def _reader_for(value: Any) -> _Reader:
    """A function that lists what flattening reads of such an object."""
    if isinstance(value, nn.Module):
        return modules.contents
    if isinstance(value, dict):
        return lambda items: [*items, *items.values()]
    if isinstance(value, list | tuple | set):
        return list
    if isinstance(value, types.FunctionType):
        return lambda function: [held for _, held in surroundings(function)]
    if isinstance(value, types.MethodType):
        return operator.attrgetter("__self__", "__func__")
    if isinstance(value, functools.partial):
        return operator.attrgetter("func", "args", "keywords")
    if isinstance(value, Definition):
        return lambda box: [box.body]
    return lambda record: attributes_of(record).values()


def _settings_in(tree: Tree) -> dict[str, Tree]:
    if isinstance(tree, Replica):
        return {f"{tree.where}.{name}": setting for name, setting in tree.settings}
    pairs = zip(tree.names, tree.children, strict=True) if isinstance(tree, Record) else ()
    return {f"{getattr(tree, 'where', '')}.{name}": setting for name, setting in pairs}
