"""Remember the state of a model and its inputs, see what changed, and put it back."""

from __future__ import annotations

import collections
import contextlib
import copy
import functools
import operator
import pickle
import random
import sys
import types
from collections.abc import Container, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._runtime.objects import LITERALS, attributes_of, builtin_base, stored_items

_ATOMS = frozenset({*LITERALS, type, types.FunctionType, types.BuiltinFunctionType, torch.Size})
_CONTAINERS = (dict, list, set, collections.deque, bytearray)
_NAMESPACES = ("SimpleNamespace", "Namespace", "UserDict", "UserList")
_LEFT_ALONE = ("torch", "fxkit", "numpy", "logging", "threading", "queue", "_io", "enum")
_ABSENT: Any = object()


class Place:
    """Something that can change, with a copy of what it held."""

    #: How an error names it.
    label = ""
    #: The innermost module that it belongs to.
    owner: nn.Module | None = None

    def __init__(self, holder: Any) -> None:
        self.holder = holder
        self.saved = self.read()

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, saved: Any) -> None:
        raise NotImplementedError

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
        now = self.read()
        return not (_same(now.values(), self.saved.values()) and _same(now, self.saved))

    def changed_keys(self) -> list[Any]:
        now, saved = self.read(), self.saved
        return [key for key in saved | now if now.get(key, _ABSENT) is not saved.get(key, _ABSENT)]


class Variable(Entries):
    """One global variable or class attribute."""

    def __init__(self, namespace: Any, name: str) -> None:
        self.name = name
        super().__init__(namespace)

    def read(self) -> dict[Any, Any]:
        names = self.holder if isinstance(self.holder, dict) else vars(self.holder)
        return {self.name: names[self.name]} if self.name in names else {}

    def write(self, saved: dict[Any, Any]) -> None:
        if isinstance(self.holder, dict):
            self.holder.update(saved) if saved else self.holder.pop(self.name)
        elif saved:
            setattr(self.holder, self.name, saved[self.name])
        else:
            delattr(self.holder, self.name)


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
    """A variable of a closure."""

    def read(self) -> dict[Any, Any]:
        try:
            return {"": self.holder.cell_contents}
        except ValueError:  # It is not assigned yet.
            return {}

    def write(self, saved: dict[Any, Any]) -> None:
        if saved:
            self.holder.cell_contents = saved[""]
        else:
            del self.holder.cell_contents


class Items(Place):
    """A list, a set or a deque."""

    def read(self) -> list[Any]:
        return list(self.holder)

    def write(self, saved: list[Any]) -> None:
        self.holder.clear()
        (self.holder.update if isinstance(self.holder, set) else self.holder.extend)(saved)

    def has_changed(self) -> bool:
        return not _same(self.holder, self.saved)


class Pickled(Place):
    """A NumPy array, a generator of random numbers or a counter."""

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
            elif hasattr(holder, "set_state"):
                holder.set_state(old.get_state())
            else:
                holder[...] = old


class Values(Place):
    """The values of a tensor. They are kept on the host, since the device may be full."""

    def __init__(self, tensor: Tensor) -> None:
        self.holder, self.data = tensor, tensor.data
        self.saved = None
        self.requires_grad = tensor.requires_grad
        self.grad = tensor.grad if tensor.is_leaf else None
        self.grad_values = self.grad if self.grad is None else self.grad.to("cpu", copy=True)
        self.hooks = copy.copy(tensor._backward_hooks)

    def keep_copy(self) -> None:
        self.saved = self.data.to("cpu", copy=True)

    def restore(self) -> None:
        """Versions are no guide: ``.data`` and batch norm's kernels write without raising them."""
        tensor, data = self.holder, self.data
        is_plain = type(data) is Tensor and data.layout is torch.strided and not data.is_quantized
        if is_plain and (tensor.dtype != data.dtype or not tensor.is_set_to(data)):
            tensor.data = data
        if self.saved is not None and not (is_plain and _same_bits(data.cpu(), self.saved)):
            with torch.inference_mode(data.is_inference()):
                data.copy_(self.saved)
        if tensor.grad_fn is not None and not self.requires_grad:
            tensor.detach_()
        if tensor.is_leaf:
            tensor.requires_grad = self.requires_grad
            if self.grad is not None and self.grad_values is not None:
                self.grad.data.copy_(self.grad_values)
            tensor.grad = self.grad
        for key in list(tensor._backward_hooks or ()):
            if key not in (self.hooks or ()):
                del tensor._backward_hooks[key]


def _same_bits(first: Tensor, second: Tensor) -> bool:
    if torch.equal(first, second):
        return True
    return bool(((first == second) | ((first != first) & (second != second))).all())


def _same(first: Any, second: Any) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Snapshot:
    """Everything mutable that can be reached from some objects, as it is now."""

    def __init__(
        self, *, values: bool, skipping: Container[nn.Module] = (), defers_parameters: bool = False
    ) -> None:
        """With ``defers_parameters``, call ``copy_parameters`` before anything can write to one."""
        self._defers_parameters, self._deferred = defers_parameters, dict[int, Values]()
        self.places: list[Place] = []
        self._keeps_values, self._skipping = values, skipping
        self._values: list[Values] = []
        #: The many empty dicts of hooks are checked in one go.
        self._empty: list[Any] = []
        self._empty_owners: list[tuple[str, Any, nn.Module | None]] = []
        self._seen: dict[int, Any] = {}
        self._roots: list[Place | tuple[Any, str]] = []

    def __contains__(self, value: Any) -> bool:
        if id(value) in self._seen:
            return True
        return isinstance(value, dict | set) and any(value is one for one in self._empty)

    def has_seen(self, value: Any) -> bool:
        """Like ``in``, but quick, since it leaves out containers that were empty."""
        return id(value) in self._seen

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
            if isinstance(item, nn.Module) and _shares_members(item, owner):
                constants = vars(item).keys() - vars(owner).keys()
                found += [(vars(item)[name], f"{label}.{name}", owner) for name in constants]
            elif kind in (collections.OrderedDict, dict, set) and not item:
                self._empty.append(item)
                self._empty_owners.append((label, key, owner))
            else:
                is_named = isinstance(key, str) and not isinstance(place, Variable | Cell)
                found.append((item, f"{label}.{key}" if is_named else label, owner))
        return found

    def changes(self) -> list[Place]:
        """The places that hold something else by now. The values of tensors do not count."""
        changed = [place for place in self.places if place.has_changed()]
        if any(self._empty):
            for holder, (label, key, owner) in zip(self._empty, self._empty_owners, strict=True):
                if holder:
                    place = Entries(holder) if isinstance(holder, dict) else Items(holder)
                    place.saved, place.owner = type(place.saved)(), owner
                    place.label = label if key in ("", label) else f"{label}.{key}"
                    changed.append(place)
        return changed

    def restore(self, changes: list[Place] | None = None) -> None:
        """``changes`` saves a second search, if they have just been found."""
        for place in self.changes() if changes is None else changes:
            place.restore()
        with torch.no_grad():
            # Of tensors that share memory, the one that was copied first has the oldest values.
            for values in (*self._deferred.values(), *reversed(self._values)):
                values.restore()


def _shares_members(module: nn.Module, owner: Any) -> bool:
    """Whether it is a graph module's stand-in for the model, and so no module of its own."""
    return owner is not None and vars(module).get("_modules") is vars(owner).get("_modules")


def is_pickled(value: Any) -> bool:
    kind = type(value)
    if kind.__module__.startswith("numpy"):
        return kind.__name__ in ("Generator", "RandomState") or (
            kind.__name__ == "ndarray" and value.flags.writeable and value.dtype != object
        )
    is_counter = kind.__module__ == "itertools" and kind.__name__ == "count"
    return is_counter or kind is random.Random or kind is torch.Generator


@functools.lru_cache(maxsize=256)
def has_visible_attributes(kind: type) -> bool:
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
