"""The one way in which fxkit changes other people's objects for a while."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

_ABSENT: Any = object()


class Patches(contextlib.ExitStack):
    """Changes that are undone, last first, when the stack closes."""

    def set(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute. One that a class only inherited is deleted again afterwards."""
        old = vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name)
        setattr(owner, name, value)
        if old is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, old)

    def set_item(self, mapping: MutableMapping[Any, Any], key: Any, value: Any) -> None:
        old = mapping.get(key, _ABSENT)
        mapping[key] = value
        if old is _ABSENT:
            self.callback(mapping.pop, key, None)
        else:
            self.callback(mapping.__setitem__, key, old)


class SharedPatches:
    """Patches that stay for as long as anybody, in any thread, holds them."""

    def __init__(self, install: Callable[[Patches], None]) -> None:
        self._install = install
        self._patches = Patches()
        self._holders = 0
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                with Patches() as patches:
                    self._install(patches)
                    self._patches = patches.pop_all()
            self._holders += 1
        try:
            yield
        finally:
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._patches.close()
