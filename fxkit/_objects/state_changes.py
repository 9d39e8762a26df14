"""The one policy for Python state that a model changes while it is captured.

A graph does not run the model's Python again, so each change gets one of three verdicts::

    self.scale = 2.0        # IGNORE, if it was 2.0 before
    self.last = x.mean()    # REPLAY: the graph must assign it too
    self.calls += 1         # REFUSE

A capture that cannot replay an assignment refuses it. A capture that runs the model a second time
may also accept a change that ``may_be_a_cache``, if that run changes nothing more and computes the
same.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple

from torch import Tensor, nn

from fxkit._compat.modules import BUFFERS, CALL_HOOKS, derived_attributes
from fxkit._objects.equality import is_same
from fxkit._objects.places import Cell, Entries, Place, Variable
from fxkit._objects.walk import walk


class _Absent:
    def __repr__(self) -> str:
        return "ABSENT"


#: Stands for the value of an entry that does not exist.
ABSENT: Any = _Absent()


class Verdict(enum.Enum):
    #: It makes no difference to any later call.
    IGNORE = enum.auto()
    #: It assigns tensors to an attribute or a buffer of a module.
    REPLAY = enum.auto()
    REFUSE = enum.auto()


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
    def verdict(self) -> Verdict:
        if is_same(self.old, self.new) or self._is_derived():
            return Verdict.IGNORE
        # A library fills its own caches and registries when it is first used.
        if self.place.is_library and self.may_be_a_cache:
            return Verdict.IGNORE
        if self.is_attribute and not isinstance(self.new, nn.Module | nn.Parameter):
            values = walk(self.new, into=lambda value: not isinstance(value, nn.Module))
            if isinstance(self.old, Tensor) or any(isinstance(value, Tensor) for value in values):
                return Verdict.REFUSE if self.new is ABSENT else Verdict.REPLAY
        return Verdict.REFUSE

    @property
    def adds_a_hook(self) -> bool:
        """Whether it registers a hook on a module, as libraries do during their first call."""
        state = {} if self.place.owner is None else vars(self.place.owner)
        return self.old is ABSENT and any(self.place.holder is state.get(n) for n in CALL_HOOKS)

    def _is_derived(self) -> bool:
        """Whether PyTorch computes it anew before each call, as ``weight_norm`` does."""
        owner = self.place.owner
        if owner is None or not self.is_attribute:
            return False
        return self.key in derived_attributes(vars(owner), hooks=True)


def changes_in(place: Place) -> list[Change]:
    """What has changed in a place since it was made."""
    now = place.read()
    if not isinstance(place, Entries):
        return [Change(place, None, place.saved, now)] if place.has_changed() else []
    return [
        Change(place, key, place.saved.get(key, ABSENT), now.get(key, ABSENT))
        for key in place.changed_keys()
    ]
