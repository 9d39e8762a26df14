"""Remember all Python state that a model can reach, see what changed, and put it back.

::

    state = PythonState(model, args)
    model(*args)
    [place.label for place in state.changed_places()]  # ['Block.history', 'STEP']
    state.restore()

The values of tensors are no part of it; ``dry_run`` covers both.
"""

from __future__ import annotations

import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from fxkit._compat.patching import PatchLog
from fxkit._objects.functions import mentioned_names
from fxkit._objects.places import Array, Cell, Entries, Items, Place, Position, Variable, is_pickled
from fxkit._objects.walk import Visit, visits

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

    def restore(self, changed: list[Place] | None = None) -> None:
        """Put back what has changed. ``changed`` saves a second search, if it was just found."""
        places = self.changed_places() if changed is None else changed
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
