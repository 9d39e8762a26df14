"""A change of Python state: one entry of a place, with its old and its new value."""

from __future__ import annotations

from typing import Any, NamedTuple

from fxkit._compat.modules import BUFFERS, CALL_HOOKS, derived_attributes
from fxkit._compat.patching import ABSENT
from fxkit._objects.equality import is_same
from fxkit._objects.places import Cell, Entries, Place, Variable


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
    def may_be_a_cache(self) -> bool:
        """Whether it fills in something that was missing, as a first call often does."""
        return isinstance(self.place, Entries) and (self.old is ABSENT or self.old is None)

    @property
    def is_harmless(self) -> bool:
        """Whether it makes no difference to any later call.

        PyTorch computes some attributes anew before each call, as ``weight_norm`` does, and a library
        fills its own caches and registries when it is first used.
        """
        owner = self.place.owner if self.is_attribute else None
        is_derived = owner is not None and self.key in derived_attributes(vars(owner), hooks=True)
        is_librarys_cache = self.place.is_library and self.may_be_a_cache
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
