"""Remember all Python state that a model can reach, see what changed, and put it back.

::

    state = PythonState(model, args)
    model(*args)
    [place.label for place in state.changed_places()]  # ['Block.history', 'STEP']
    state.restore(state.changed_places())

The values of tensors are no part of it; ``dry_run`` covers both.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxkit._compat.modules import BUFFERS, CALL_HOOKS, derived_attributes
from fxkit._compat.patching import ABSENT, PatchLog
from fxkit._state.equality import identical, is_same
from fxkit._state.functions import mentioned_names
from fxkit._state.places import Array, Cell, Entries, Items, Place, Position, Variable, is_pickled
from fxkit._state.structure import attributes_of, items_of
from fxkit._state.walk import Visit, visits

#: A larger NumPy array is copied only if some code names it.
_SMALL_ARRAY_BYTES = 2**22


class PythonState:
    """Every mutable place that a walk with ``code=True`` finds, with what it holds now."""

    def __init__(self, *roots: object, into: Callable[[Any], bool] | None = None) -> None:
        #: What the walk has found, for callers that need it too.
        self.places: list[Place] = []
        self.tensors: list[Tensor] = []
        self.functions: list[types.FunctionType] = []
        self._into, self._patched = into, PatchLog()
        self._roots: list[tuple[str, object]] = []
        self._seen: dict[int, Any] = {}
        self._by_key: dict[Any, Place] = {}
        self._visit_of: dict[Any, Visit] = {}
        #: Containers that were empty. They are many, so they get a place only once they are filled.
        self._empty: dict[int, Any] = {}
        self._caches: list[tuple[Any, int]] = []
        self._large_arrays: list[tuple[Array, Visit]] = []
        for root in roots:
            self.add(root)

    def add(self, root: object, label: str = "") -> None:
        """Remember what another object leads to. ``label`` names it in errors."""
        if id(root) in self._seen:
            return
        self._roots.append((label, root))
        for visit in visits([(label, root)], self._seen, code=True, into=self._into):
            value, kind = visit.value, type(visit.value)
            if issubclass(kind, Tensor):
                self.tensors.append(value)
            elif kind is types.FunctionType:
                self.functions.append(value)
            elif hasattr(kind, "cache_info") and hasattr(kind, "cache_clear"):
                self._caches.append((value, value.cache_info().misses))
            for place in visit.places:
                self._keep(place, visit)
        self._copy_named_arrays()

    def _keep(self, place: Place, visit: Visit) -> None:
        if self._by_key.setdefault(key := place.key, place) is not place:
            return
        self.places.append(place)
        self._visit_of[key] = visit
        if isinstance(place, Array):
            if place.holder.nbytes <= _SMALL_ARRAY_BYTES:
                place.keep_copy()
            else:
                self._large_arrays.append((place, visit))
        self._empty.update(visit.empty)

    def _copy_named_arrays(self) -> None:
        """Copy the large arrays that are arguments, or lie in something that a function names."""
        if not self._large_arrays:
            return
        names = frozenset().union(*(mentioned_names(f.__code__) for f in self.functions))
        for place, visit in self._large_arrays:
            keys = [step.key for step in _way_to(visit) if step.parent and type(step.key) is str]
            if not keys or keys[-1] in names:
                place.keep_copy()

    def __contains__(self, value: object) -> bool:
        """Whether the object was there when the state was taken."""
        return id(value) in self._seen or id(value) in self._empty

    def has_seen(self, value: object) -> bool:
        """Like ``in``, but it leaves out containers that were empty."""
        return id(value) in self._seen

    def held(self, place: Place) -> Any:
        """What a place held when the state was taken, or ``None`` if that is not known."""
        if place.key in self._by_key:
            return self._by_key[place.key].saved
        return type(place.saved)() if place.key in self._empty else None

    def object_of(self, place: Place) -> Any:
        """The object in which the walk found a place, such as the owner of a ``__dict__``."""
        return self._visit_of[place.key].value if place.key in self._visit_of else None

    def new_places(self, values: Iterable[object]) -> list[Place]:
        """The places in those of ``values``, and in their parts, that have been made since."""

        def is_new(value: Any) -> bool:
            is_plain = not (issubclass(type(value), Tensor | nn.Module) or is_pickled(value))
            return is_plain and value not in self

        found = visits([(None, value) for value in values], {}, into=is_new)
        return [place for visit in found for place in visit.places]

    def again(self) -> PythonState:
        """The state as it is now, from the same roots."""
        later = PythonState(into=self._into)
        for label, root in self._roots:
            later.add(root, label)
        return later

    def changed_places(self) -> list[Place]:
        """The places that hold something else by now, each with its label and its owner."""
        changed = [
            _described(place, self._visit_of[place.key])
            for place in self.places
            if place.has_changed() and self._is_more_than_patched(place)
        ]
        return [*changed, *self._filled()] if any(self._empty.values()) else changed

    def _is_more_than_patched(self, place: Place) -> bool:
        if not isinstance(place, Entries) or not (keys := self._patched.keys_in(place.holder)):
            return True
        place.accept(list(keys))
        return bool(place.changed_keys())

    def _filled(self) -> Iterator[Place]:
        """The containers that were empty, and are no more."""
        filled = {key for key, holder in self._empty.items() if holder and key not in self._by_key}
        for around in self.places:
            for key, holder in around.children():
                if id(holder) in filled:
                    filled.remove(id(holder))
                    place = Entries(holder) if isinstance(holder, dict) else Items(holder)
                    place.saved.clear()
                    yield _described(place, Visit(holder, key, self._visit_of[around.key], [], {}))

    def restore(self, places: list[Place]) -> None:
        """Put back what these changed places held."""
        # An array that has no copy raises, and so does a generator, so those come last.
        for place in sorted(places, key=lambda place: isinstance(place, Array | Position)):
            place.restore()

    def clear_filled_caches(self) -> None:
        """Empty each ``lru_cache`` that has got a new entry, which may be a fake tensor."""
        for cached, misses in self._caches:
            if cached.cache_info().misses != misses:
                cached.cache_clear()


def _way_to(visit: Visit) -> list[Visit]:
    way = [visit]
    while way[-1].parent is not None:
        way.append(way[-1].parent)
    return way[::-1]


def _described(place: Place, visit: Visit) -> Place:
    """Name a place from the nearest module, class or variable on the way to it."""
    label, owner, is_library = "", None, False
    for step in _way_to(visit):
        around = step.parent
        if around is not None and around.places:
            holders = [p for p in around.places if any(c is step.value for _, c in p.children())]
            is_library |= any(holder.is_library for holder in holders)
        if isinstance(step.value, nn.Module):
            label, owner, is_library = type(step.value).__name__, step.value, False
        elif isinstance(step.value, type | types.ModuleType | types.FunctionType):
            label, owner, is_library = step.value.__name__, None, False
        elif around is None or isinstance(around.value, types.FunctionType):
            label = step.key if step.key and not step.key.startswith("__") else label
        elif type(step.key) is str:
            label = f"{label}.{step.key}".lstrip(".")
    if isinstance(place, Variable | Cell):
        is_global = isinstance(place, Cell) or isinstance(place.holder, dict)
        label = place.name if is_global else f"{place.holder.__name__}.{place.name}"
    place.label, place.owner = label or type(visit.value).__name__, owner
    place.is_library |= is_library
    return place


# A change of Python state: one entry of a place, with its old and its new value.


class Change(NamedTuple):
    """One entry of a dict-like place that has changed, or all of any other place."""

    place: Place
    #: ``None`` unless the place is an ``Entries``.
    key: Any
    old: Any
    new: Any

    @property
    def name(self) -> str:
        """What the user calls it, such as ``Block.calls``."""
        label = self.place.label.removesuffix(f".{BUFFERS}")
        is_named = type(self.key) is str and not isinstance(self.place, Variable | Cell)
        return f"{label}.{self.key}" if is_named else label

    @property
    def address(self) -> tuple[int, Any]:
        """The ``id`` of what holds the state, and its key there or ``None`` for all of it.

        A dict that is filled with entries which have no names is a cache, and counts whole.
        """
        is_table = type(self.place) is Entries and not (type(self.key) is str and self.place.saved)
        is_whole = isinstance(self.place, Cell) or (is_table and self.old is ABSENT)
        return id(self.place.holder), None if is_whole and not self.adds_a_hook else self.key

    @property
    def is_attribute(self) -> bool:
        """Whether it is an attribute or a buffer of the module ``place.owner``."""
        state = {} if self.place.owner is None else vars(self.place.owner)
        return self.place.holder is state or self.place.holder is state.get(BUFFERS)

    @property
    def fills_a_gap(self) -> bool:
        """Whether it fills in something that was missing, as a first call often does."""
        return isinstance(self.place, Entries) and (self.old is ABSENT or self.old is None)

    @property
    def is_harmless(self) -> bool:
        """Whether it makes no difference to any later call.

        PyTorch computes some attributes anew before each call, as ``weight_norm`` does, and a
        library fills its own caches and registries when it is first used.
        """
        owner = self.place.owner if self.is_attribute else None
        is_derived = owner is not None and self.key in derived_attributes(vars(owner), hooks=True)
        is_librarys_cache = self.place.is_library and self.fills_a_gap
        return is_same(self.old, self.new) or is_derived or is_librarys_cache

    @property
    def adds_a_hook(self) -> bool:
        """Whether it registers a hook on a module, as libraries do during their first call."""
        state = {} if self.place.owner is None else vars(self.place.owner)
        return self.old is ABSENT and any(self.place.holder is state.get(n) for n in CALL_HOOKS)


def changes_in(place: Place) -> list[Change]:
    """What has changed in a place since it was made."""
    now = place.read()
    if not isinstance(place, Entries):
        return [Change(place, None, place.saved, now)] if place.has_changed() else []
    return [
        Change(place, key, place.saved.get(key, ABSENT), now.get(key, ABSENT))
        for key in place.changed_keys()
    ]


# Notice what the model does to an object that also exists when the graph runs.
#
# For `batch["hidden"] = h`, where `batch` is an argument, the graph must change the caller's
# dict too. `Tracked(batch, node).changes()` gives the arguments of the `runtime.refill` node that
# does so.


class Changes(NamedTuple):
    #: All items of a container as a plain list or dict, or ``None`` if they are as they were.
    items: Any
    assigned: dict[str, Any]
    deleted: list[str]


class Tracked:
    """An object, its node, and the items and attributes that the graph's object has by now."""

    def __init__(self, value: Any, node: Any, items: Callable[[Any], Any] = items_of) -> None:
        self.value, self.node, self._items_of = value, node, items
        self.items, self.attributes = items(value), attributes_of(value)

    def changes(self) -> Changes | None:
        """How the object itself differs from what it was. What lies deeper does not count."""
        items, attributes = self._items_of(self.value), attributes_of(self.value)
        assigned = {
            name: value
            for name, value in attributes.items()
            if name not in self.attributes or self.attributes[name] is not value
        }
        deleted = [name for name in self.attributes if name not in attributes]
        if not self._has_items(items):
            return Changes(items, assigned, deleted)
        return Changes(None, assigned, deleted) if assigned or deleted else None

    def _has_items(self, items: Any) -> bool:
        if isinstance(items, dict):
            return list(items) == list(self.items) and identical(
                items.values(), self.items.values()
            )
        return items is None or identical(items, self.items)
