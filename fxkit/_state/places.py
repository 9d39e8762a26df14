"""The kinds of mutable storage in Python, each of which can be read, compared and put back.

A ``Place`` keeps a shallow copy of what it held when it was made::

    place = Items(history)
    history.append(1)
    place.has_changed()  # True
    place.restore()      # `history` is the same list, with its old items.
"""

from __future__ import annotations

import array
import collections
import contextvars
import copy
import functools
import inspect
import operator
import pickle
import random
import sys
import types
import zlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat.patching import ABSENT
from fxkit._errors import FxkitError
from fxkit._state.equality import identical, is_same
from fxkit._state.functions import cell_value
from fxkit._state.structure import attributes_of, builtin_base, stored_items

_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList", "_local")
_LEFT_ALONE = {"torch", "fxkit", "numpy", "logging", "threading", "queue", "_io", "enum"}
_LEFT_ALONE |= {"_pytest", "pluggy"}  # Under pytest, each `assert` leads to the whole session.
_SEQUENCE_ITERATORS: tuple[type, ...] = type(iter([])), type(iter(())), type(iter(range(0)))

_DYNAMOS_GLOBALS = "__compiled_fn", "__resume_at"


class Place:
    """Something that can change, with a copy of what it held."""

    #: How an error names it.
    label = ""
    #: The innermost module that it belongs to.
    owner: nn.Module | None = None
    #: Whether it belongs to an installed package, and not to the model or the user's project.
    is_library = False

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved = self.read()

    @property
    def key(self) -> Any:
        """Equal for two places that are one and the same."""
        return id(self.holder)

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, saved: Any) -> None:
        raise NotImplementedError

    def children(self) -> Iterable[tuple[Any, Any]]:
        """The objects that it held, each after its key."""
        return ()

    def has_changed(self) -> bool:
        return bool(self.read() != self.saved)

    def restore(self) -> None:
        self.write(self.saved)

    def as_it_is_now(self) -> Place:
        place = copy.copy(self)
        place.saved = self.read()
        return place


class Entries(Place):
    """A dict, which may be the ``__dict__`` of an object."""

    def read(self) -> dict[Any, Any]:
        return self.holder.copy() if type(self.holder) is dict else stored_items(self.holder)

    def write(self, saved: dict[Any, Any]) -> None:
        base, now = builtin_base(type(self.holder)) or dict, self.read()
        # Another thread may be reading, so the dict is never empty in between.
        for key in [key for key in now if key not in saved]:
            base.__delitem__(self.holder, key)
        is_in_order = [key for key in now if key in saved] == list(saved)
        for key, value in saved.items():
            if not is_in_order and key in now:
                base.__delitem__(self.holder, key)
            base.__setitem__(self.holder, key, value)

    def has_changed(self) -> bool:
        now = self.holder if type(self) is Entries and type(self.holder) is dict else self.read()
        return not (identical(now.values(), self.saved.values()) and identical(now, self.saved))

    def children(self) -> Iterable[tuple[Any, Any]]:
        return self.saved.items()

    def accept(self, keys: Iterable[Any]) -> None:
        """Take what these entries hold now for what they have always held."""
        now = self.read()
        for key in keys:
            if key in now:
                self.saved[key] = now[key]
            else:
                self.saved.pop(key, None)

    def changed_keys(self) -> list[Any]:
        now, saved = self.read(), self.saved
        return [key for key in saved | now if now.get(key, ABSENT) is not saved.get(key, ABSENT)]


class Variable(Entries):
    """One global variable or class attribute."""

    def __init__(self, namespace: Any, name: str, *, is_library: bool = False) -> None:
        self.name, self.is_library = name, is_library
        super().__init__(namespace)

    @property
    def key(self) -> Any:
        return id(self.holder), self.name

    def read(self) -> dict[Any, Any]:
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {self.name: names[self.name]} if self.name in names else {}

    def write(self, saved: dict[Any, Any]) -> None:
        if isinstance(self.holder, dict):
            self.holder.update(saved) if saved else self.holder.pop(self.name, None)
        elif saved:
            setattr(self.holder, self.name, saved[self.name])
        else:
            delattr(self.holder, self.name)


class Namespace(Entries):
    """All variables of a class, a Python module or a dict of globals, but for Python's own."""

    def read(self) -> dict[Any, Any]:
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {
            name: value
            for name, value in list(names.items())
            if not name.startswith(("__", "_abc_"))
            # Dynamo keeps the functions that it generates among the globals of what it compiles.
            or (isinstance(value, types.FunctionType) and not name.startswith(_DYNAMOS_GLOBALS))
        }

    def changed_keys(self) -> list[Any]:
        """A submodule that was imported meanwhile is no change."""
        now = self.read()
        keys = super().changed_keys()
        return [key for key in keys if key in self.saved or not inspect.ismodule(now[key])]

    def has_changed(self) -> bool:
        return bool(self.changed_keys())

    def restore(self) -> None:
        for name in self.changed_keys():
            Variable(self.holder, name).write(
                {name: self.saved[name]} if name in self.saved else {}
            )


class Slots(Entries):
    """The attributes of an object that has ``__slots__``."""

    def read(self) -> dict[Any, Any]:
        return attributes_of(self.holder)

    def write(self, saved: dict[Any, Any]) -> None:
        for name in self.read().keys() - saved.keys():
            object.__delattr__(self.holder, name)
        for name, value in saved.items():
            object.__setattr__(self.holder, name, value)


class Cell(Entries):
    """A variable of a closure. Its one key is the empty string."""

    def __init__(self, cell: Any, name: str = "") -> None:
        self.name = name
        super().__init__(cell)

    def children(self) -> Iterable[tuple[Any, Any]]:
        return [(self.name, value) for value in self.saved.values()]

    def read(self) -> dict[Any, Any]:
        return {} if (value := cell_value(self.holder)) is ABSENT else {"": value}

    def write(self, saved: dict[Any, Any]) -> None:
        if saved:
            self.holder.cell_contents = saved[""]
        else:
            del self.holder.cell_contents


class ContextValue(Cell):
    """A ``ContextVar``. Python cannot take the value from one that had neither it nor a default."""

    def read(self) -> dict[Any, Any]:
        try:
            return {"": self.holder.get()}
        except LookupError:
            return {}

    def write(self, saved: dict[Any, Any]) -> None:
        if saved:
            self.holder.set(saved[""])


class Items(Place):
    """A list, a set or a deque."""

    def read(self) -> list[Any]:
        return list(self.holder)

    def write(self, saved: list[Any]) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(saved)

    def children(self) -> Iterable[tuple[Any, Any]]:
        return enumerate(self.saved)

    def has_changed(self) -> bool:
        return not identical(self.holder, self.saved)


class Bytes(Place):
    """An ``array.array``."""

    def read(self) -> bytes:
        return bytes(self.holder)

    def write(self, saved: bytes) -> None:
        self.holder[:] = array.array(self.holder.typecode, saved)


class Position(Place):
    """How far an iterator has come. Only one over a list or a tuple can be put back."""

    def read(self) -> list[Any]:
        if not isinstance(self.holder, types.GeneratorType):
            _, _, *index = self.holder.__reduce__()
            return [operator.length_hint(self.holder), index[0] if index else None]
        frame = self.holder.gi_frame
        return [] if frame is None else [frame.f_lasti, *frame.f_locals.values()]

    def has_changed(self) -> bool:
        return not is_same(self.read(), self.saved)

    def write(self, saved: list[Any]) -> None:
        index = None if isinstance(self.holder, types.GeneratorType) else saved[-1]
        if index is not None:
            self.holder.__setstate__(index)
        elif not self.is_library:
            raise FxkitError(
                f"The code takes items from `{self.label}`, which a capture cannot put back. Keep "
                "that code in a box with effects=True, which never runs at capture."
            )


class Array(Place):
    """A NumPy array. Nothing tells when one is written to, so a checksum shows it afterwards.

    A copy is made only by ``keep_copy``, since the array may be a data set that nobody reads.
    """

    _copy: Any = None

    def read(self) -> Any:
        numpy, checksum = sys.modules["numpy"], 0
        flags = ["external_loop", "buffered", "zerosize_ok"]
        for chunk in numpy.nditer(self.holder, flags, buffersize=2**16):
            checksum = zlib.crc32(chunk.tobytes(), checksum)
        return self.holder.shape, checksum

    def keep_copy(self) -> None:
        self._copy = self.holder.copy() if self._copy is None else self._copy

    def write(self, saved: Any) -> None:
        if self._copy is None:
            raise FxkitError(
                f"The model wrote to the large NumPy array `{self.label}` from code that fxkit "
                "cannot see, so the write could not be undone. Keep it in a box with effects=True."
            )
        self.holder[...] = self._copy


class Pickled(Place):
    """A generator of random numbers, or an ``itertools.count``, which cannot be put back."""

    def read(self) -> Any:
        holder = self.holder
        if isinstance(holder, torch.Generator):
            return holder.get_state().tolist()
        if type(holder).__module__ == "itertools":
            return repr(holder)
        return pickle.dumps(getattr(holder, "bit_generator", holder))

    def write(self, saved: Any) -> None:
        holder = self.holder
        if isinstance(holder, torch.Generator):
            holder.set_state(torch.tensor(saved, dtype=torch.uint8))
        elif isinstance(saved, bytes):
            old = pickle.loads(saved)
            if isinstance(holder, random.Random):
                holder.setstate(old.getstate())
            elif hasattr(holder, "bit_generator"):
                holder.bit_generator.state = old.state
            else:
                holder.set_state(old.get_state())


def places_in(value: Any) -> list[Place]:
    """The mutable storage in one object that is neither a function nor a namespace."""
    kind = type(value)
    if kind is dict or kind is collections.OrderedDict:
        return [Entries(value)]
    if issubclass(kind, nn.Module):
        return [Entries(vars(value))]
    if issubclass(kind, Tensor):  # Its values are the business of ``TensorState``.
        has_attributes = kind in (Tensor, nn.Parameter) and vars(value)
        return [Entries(vars(value))] if has_attributes else []
    places: list[Place] = []
    if issubclass(kind, dict):
        places.append(Entries(value))
    elif issubclass(kind, list | set | collections.deque | bytearray):
        places.append(Items(value))
    elif kind is contextvars.ContextVar:
        return [ContextValue(value, value.name)]
    elif kind is array.array:
        return [Bytes(value)]
    elif kind in _SEQUENCE_ITERATORS or (kind is types.GeneratorType and not value.gi_running):
        return [Position(value)]
    elif is_pickled(value):
        return [Array(value) if kind.__name__ == "ndarray" else Pickled(value)]
    if has_visible_attributes(kind):  # type: ignore[arg-type]
        if hasattr(kind, "__slots__"):
            places.append(Slots(value))
        elif isinstance(getattr(value, "__dict__", None), dict):
            places.append(Entries(vars(value)))
    return places


def is_pickled(value: Any) -> bool:
    kind = type(value)
    if kind.__module__.startswith("numpy"):
        return kind.__name__ in ("Generator", "RandomState") or (
            kind.__name__ == "ndarray" and value.flags.writeable and value.dtype != object
        )
    is_counter = kind.__module__ == "itertools" and kind.__name__ == "count"
    return is_counter or kind is random.Random or kind is torch.Generator


@functools.lru_cache(maxsize=256)
def has_visible_attributes(kind: Any) -> bool:
    """Loggers, locks, graphs and the like have lives of their own, and are left alone."""
    if issubclass(kind, type | types.ModuleType):
        return False
    if kind.__name__ in _NAMESPACES:
        return True
    # Compiled code may point into such an object's attributes, as Numba's does, so putting old
    # ones back could crash the process.
    if any(map(_is_an_extension_type, kind.__mro__)):
        return False
    packages = {str(base.__module__).partition(".")[0] for base in kind.__mro__}
    return packages.isdisjoint(_LEFT_ALONE) and (
        str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names
    )


def _is_an_extension_type(kind: type) -> bool:
    is_compiled = isinstance(vars(kind).get("__new__"), types.BuiltinFunctionType)
    return is_compiled and str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names
