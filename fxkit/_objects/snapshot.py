"""Remember the state of a model and its inputs, see what changed, and put it back."""

from __future__ import annotations

import collections
import contextlib
import functools
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._objects.places import (
    Cell,
    Entries,
    Items,
    Pickled,
    Place,
    Slots,
    Values,
    Variable,
    has_visible_attributes,
    is_pickled,
)
from fxkit._objects.structure import LITERALS

_ATOMS = frozenset({*LITERALS, type, types.FunctionType, types.BuiltinFunctionType, torch.Size})
_OFTEN_EMPTY = frozenset({collections.OrderedDict, dict, set})
_CONTAINERS = (dict, list, set, collections.deque, bytearray)


class Snapshot:
    """Everything mutable that can be reached from some objects, as it is now."""

    def __init__(
        self, *, values: bool, skipping: Container[nn.Module] = (), defers_parameters: bool = False
    ) -> None:
        """With ``defers_parameters``, call ``copy_parameters`` before anything can write to one."""
        self._defers_parameters, self._deferred = defers_parameters, dict[int, Values]()
        self.places: list[Place] = []
        self._by_key, self._indexed = dict[Any, Place](), 0
        self._keeps_values, self._skipping = values, skipping
        self._values: list[Values] = []
        #: The many empty dicts of hooks are checked in one go.
        self._empty: dict[int, Any] = {}
        self._seen: dict[int, Any] = {}
        self._roots: list[Place | tuple[Any, str]] = []

    def __contains__(self, value: Any) -> bool:
        return id(value) in self._seen or id(value) in self._empty

    def has_seen(self, value: Any) -> bool:
        """Like ``in``, but it leaves out containers that were empty."""
        return id(value) in self._seen

    def held(self, place: Place) -> Any:
        """What that place held when the snapshot was taken, or ``None`` if that is not known."""
        for one in self.places[self._indexed :]:
            self._by_key.setdefault(one.key, one)
        self._indexed = len(self.places)
        if place.key in self._empty:
            return type(place.saved)()
        return getattr(self._by_key.get(place.key), "saved", None)

    def add(self, value: Any, label: str = "") -> None:
        self._roots.append((value, label))
        self._walk([(value, label, None)])

    def add_place(self, place: Place, label: str) -> None:
        if isinstance(place, Cell):
            self._seen[id(place.holder)] = place.holder
        self._roots.append(place)
        self._walk(self._note(place, label, None))

    def again(self) -> Snapshot:
        """A new snapshot from the same starting points, without the values of tensors."""
        later = Snapshot(values=False)
        for root in self._roots:
            if isinstance(root, Place):
                later.add_place(root.as_it_is_now(), root.label)
            else:
                later.add(*root)
        return later

    def add_tensor(self, tensor: Tensor) -> None:
        self._seen[id(tensor)] = tensor
        if self._keeps_values and not (nn.parameter.is_lazy(tensor) or tensor.is_meta):
            self._deferred[id(tensor)] = Values(tensor)
            if not (self._defers_parameters and type(tensor) is nn.Parameter):
                self.copy_parameters([tensor])

    def copy_parameters(self, among: Iterable[Any] | None = None) -> None:
        for key in list(self._deferred) if among is None else map(id, among):
            if values := self._deferred.pop(key, None):
                values.keep_copy()
                self._values.append(values)

    def _walk(self, start: Iterable[tuple[Any, str, nn.Module | None]]) -> None:
        pending, seen = list(start), self._seen
        while pending:
            value, label, owner = pending.pop()
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if isinstance(value, nn.Module):
                if value not in self._skipping:
                    pending += self._note(Entries(vars(value)), type(value).__name__, value)
            elif isinstance(value, Tensor):
                self.add_tensor(value)
            else:
                pending += self._inside(value, label, owner)

    def _inside(self, value: Any, label: str, owner: Any) -> list[tuple[Any, str, Any]]:
        found: list[tuple[Any, str, Any]] = []
        if isinstance(value, _CONTAINERS):
            kind = Entries if isinstance(value, dict) else Items
            found = self._note(kind(value), label, owner)
        elif isinstance(value, tuple | frozenset):
            found = [(item, label, owner) for item in value if type(item) not in _ATOMS]
        elif isinstance(value, types.MethodType):
            return [(value.__self__, label, owner)]
        elif isinstance(value, functools.partial):
            return [(part, label, owner) for part in (value.func, value.args, value.keywords)]
        elif is_pickled(value):
            return self._note(Pickled(value), label, owner)
        if has_visible_attributes(value.__class__):
            if hasattr(type(value), "__slots__"):
                found += self._note(Slots(value), label, owner)
            elif isinstance(getattr(value, "__dict__", None), dict):
                found += self._note(Entries(vars(value)), label, owner)
        return found

    def _note(self, place: Place, label: str, owner: Any) -> list[tuple[Any, str, Any]]:
        """Keep a place, and return what must be looked into."""
        place.label, place.owner = label, owner
        self.places.append(place)
        if isinstance(place, Items):
            return [(item, label, owner) for item in place.saved if type(item) not in _ATOMS]
        found = []
        for key, item in place.saved.items() if isinstance(place, Entries) else ():
            kind = type(item)
            if kind in _ATOMS:
                continue
            if kind in _OFTEN_EMPTY and not item:
                self._empty[id(item)] = item
            elif isinstance(item, nn.Module) and _shares_members(item, owner):
                constants = vars(item).keys() - vars(owner).keys()
                found += [(vars(item)[name], f"{label}.{name}", owner) for name in constants]
            else:
                is_named = isinstance(key, str) and not isinstance(place, Variable | Cell)
                found.append((item, f"{label}.{key}" if is_named else label, owner))
        return found

    def changes(self) -> list[Place]:
        """The places that hold something else by now. The values of tensors do not count."""
        changed = [place for place in self.places if place.has_changed()]
        return [*changed, *self._filled()] if any(self._empty.values()) else changed

    def _filled(self) -> Iterator[Place]:
        """The containers that were empty, and are no more."""
        for around in (one for one in self.places if isinstance(one, Entries)):
            for key, holder in around.saved.items():
                if id(holder) in self._empty and holder:
                    place = Entries(holder) if isinstance(holder, dict) else Items(holder)
                    place.saved.clear()
                    place.owner, label = around.owner, around.label
                    place.label = label if key in ("", label) else f"{label}.{key}"
                    yield place

    def restore(self, changes: list[Place] | None = None, *, tensors: bool = True) -> None:
        """``changes`` saves a second search, if they have just been found."""
        for place in self.changes() if changes is None else changes:
            place.restore()
        with torch.no_grad():
            # Of tensors that share memory, the one that was copied first has the oldest values.
            for values in (*self._deferred.values(), *reversed(self._values)) if tensors else ():
                values.restore()


def _shares_members(module: nn.Module, owner: Any) -> bool:
    """Whether it is a graph module's stand-in for the model, and so no module of its own."""
    return owner is not None and vars(module).get("_modules") is vars(owner).get("_modules")


@contextlib.contextmanager
def preserved(*things: Any) -> Iterator[Snapshot]:
    """Put back a module's attributes, hooks, buffers and parameters, and the values of inputs."""
    snapshot = Snapshot(values=True)
    for thing in things:
        snapshot.add(thing)
    try:
        yield snapshot
    finally:
        snapshot.restore()
