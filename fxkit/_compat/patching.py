"""The one way in which fxkit changes other people's objects for a while.

Ctrl-C can arrive between any two instructions, and must leave no patch behind. So the way to undo a
change is noted before the change is made, and undoing twice does no harm.
"""

from __future__ import annotations

import contextlib
import inspect
import threading
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, MutableMapping
from typing import Any, ClassVar

#: Stands for the value of an entry or a variable that does not exist.
ABSENT: Any = object()
#: Stands for a value that exists, and cannot be found out.
UNKNOWN: Any = object()


class PatchLog:
    """What any thread patches or unpatches while this object lives.

    A dry run compares namespaces before and after, and must not take a patch for the model's doing.
    """

    def __init__(self) -> None:
        self._keys: dict[int, set[object]] = {}
        _logs.append(weakref.ref(self, _logs.remove))

    def keys_in(self, holder: object) -> Collection[object]:
        """The patched names of a class or an object, or the patched keys of a dict."""
        return self._keys.get(_namespace_id(holder), ())

    @staticmethod
    def note(holder: object, key: object) -> None:
        for log in filter(None, [reference() for reference in _logs.copy()]):
            log._keys.setdefault(_namespace_id(holder), set()).add(key)


_logs: list[weakref.ref[PatchLog]] = []


def _namespace_id(holder: object) -> int:
    return id(holder if isinstance(holder, type | dict) else getattr(holder, "__dict__", holder))


class Patches(contextlib.ExitStack):
    """Changes that are undone, last first, when the stack closes."""

    def set(self, owner: object, name: str, value: object) -> None:
        """Set an attribute. One that a class only inherited is deleted again afterwards."""
        old = vars(owner).get(name, ABSENT) if isinstance(owner, type) else getattr(owner, name)

        def put(value: object) -> None:
            if value is not ABSENT:
                setattr(owner, name, value)
            elif name in vars(owner):
                delattr(owner, name)

        self._apply(_Replacement(owner, name, old, put), value)

    def set_item(self, mapping: MutableMapping[Any, Any], key: object, value: object) -> None:
        """Set an entry. One that was not there is removed again afterwards."""

        def put(value: object) -> None:
            if value is ABSENT:
                mapping.pop(key, None)
            else:
                mapping[key] = value

        self._apply(_Replacement(mapping, key, mapping.get(key, ABSENT), put), value)

    def _apply(self, patch: _Replacement, value: object) -> None:
        # An interrupt while the stack closes costs it one callback, so each is there twice.
        self.callback(patch.undo)
        self.callback(patch.undo)
        patch.apply(value)


class _Replacement:
    """One change of one attribute or entry.

    Two threads may patch the same one, and finish in either order. If the first finishes first, it
    leaves the second's patch in place, and hands it the value that is to be put back in the end.
    """

    #: The patches that are in place for each holder and key, oldest first.
    _stacks: ClassVar[dict[tuple[int, object], list[_Replacement]]] = {}

    def __init__(
        self, holder: object, key: object, old: object, put: Callable[[Any], None]
    ) -> None:
        self._holder, self._key, self._old, self._put = holder, key, old, put

    def apply(self, value: object) -> None:
        self._stacks.setdefault((id(self._holder), self._key), []).append(self)
        PatchLog.note(self._holder, self._key)
        self._put(value)

    def undo(self) -> None:
        stack = self._stacks.get((id(self._holder), self._key), [])
        if self not in stack:
            return
        if later := stack[stack.index(self) + 1 :]:
            later[0]._old = self._old
        else:
            PatchLog.note(self._holder, self._key)
            self._put(self._old)
        stack.remove(self)
        if not stack:
            self._stacks.pop((id(self._holder), self._key), None)


class SharedPatches:
    """Patches that stay for as long as anybody, in any thread, holds them."""

    def __init__(self, install: Callable[[Patches], object]) -> None:
        self._install = install
        self._patches = Patches()
        self._is_installed = False
        self._holders: set[object] = set()
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Have the patches in place for the length of a block."""
        holder = object()
        try:
            try:
                self._acquire(holder)
                yield
            finally:
                self._release(holder)
        except KeyboardInterrupt:  # It may have cut the release short.
            self._release(holder)
            raise

    def _acquire(self, holder: object) -> None:
        with self._lock:
            self._holders.add(holder)
            if not self._is_installed:
                self._patches.close()  # Another holder may have failed halfway.
                self._install(self._patches)
                self._is_installed = True

    def _release(self, holder: object) -> None:
        with self._lock:
            self._holders.discard(holder)
            if not self._holders:
                self._is_installed = False
                self._patches.close()


def thread_patches(
    replacements: Callable[[], Iterable[tuple[object, str, Callable[..., Any]]]],
) -> Callable[[], contextlib.AbstractContextManager[None]]:
    """Make a kind of block in which one thread alone sees some functions replaced.

    ``replacements()`` gives each module or class with a name and what is to stand there.
    """
    thread = threading.local()

    def choosing(original: Callable[..., Any], new: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (new if getattr(thread, "is_held", False) else original)(
            *args, **kwargs
        )

    @SharedPatches
    def shared(patches: Patches) -> None:
        for owner, name, new in replacements():
            chosen = choosing(getattr(owner, name), new)
            is_method = not isinstance(owner, type) or inspect.isfunction(vars(owner).get(name))
            patches.set(owner, name, chosen if is_method else staticmethod(chosen))

    @contextlib.contextmanager
    def held() -> Iterator[None]:
        with Patches() as patches, shared.held():
            patches.set_item(vars(thread), "is_held", True)
            yield

    return held
