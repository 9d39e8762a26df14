"""Notice what the model does to an object that also exists when the graph runs.

For ``batch["hidden"] = h``, where ``batch`` is an argument, the graph must change the caller's
dict too. ``Tracked(batch, node).changes()`` gives the arguments of the ``runtime.refill`` node that
does so.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from fxkit._objects.equality import identical
from fxkit._objects.structure import attributes_of, items_of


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
