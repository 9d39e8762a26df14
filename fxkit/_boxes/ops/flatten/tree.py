"""The static part of a Python value: what is left when its tensors are taken out.

A tree compares by value, so that equal calls share an operator, and builds a fresh copy of the
value around other tensors.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import numbers
import operator
import pkgutil
import re
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._compat.dispatch import PYTREE_NODES, is_structseq_class
from fxkit._objects.equality import identical
from fxkit._objects.functions import same_function
from fxkit._stored import first_path, stored

#: How a value is reached: a tracer's handle or ``None``, then steps of ``(getter, key)``.
Path = tuple[Any, ...]
NUMBER_KINDS: dict[type, str] = {
    int: "SymInt",
    torch.SymInt: "SymInt",
    float: "float",
    torch.SymFloat: "float",
    bool: "bool",
    torch.SymBool: "bool",
}
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device})
_IMMUTABLE = (
    *(type, enum.Enum, types.ModuleType, types.EllipsisType, types.BuiltinFunctionType),
    *(torch.layout, torch.memory_format, torch.qscheme, torch.finfo, torch.iinfo),
)


class UnflattenContext:
    """One building of a tree: the operands that go in, and the copies that came out."""

    def __init__(self, operands: Sequence[Any], body: Any = None) -> None:
        self.operands = operands
        self.body = body
        self.modules: list[Any] = []
        #: Each says afterwards what the body changed that a graph cannot give back, or ``None``.
        self.checks: list[Callable[[], str | None]] = []
        #: For each buffer of a replica: its name, its tensor, and what the body has left there.
        self.buffers: list[tuple[str, Any, Any]] = []

    def watch(self, where: str, contents: Callable[[], Iterable[Any]]) -> None:
        before = list(contents())
        self.checks.append(lambda: None if identical(before, list(contents())) else where)


class Tree:
    __slots__ = ()

    def build(self, context: UnflattenContext) -> Any:
        raise NotImplementedError


def subtrees(value: Any) -> Iterator[Tree]:
    """Every tree in a tree, or in a tuple or dataclass of them, parents first."""
    if isinstance(value, Tree):
        yield value
    if isinstance(value, tuple):
        for item in value:
            yield from subtrees(item)
    elif dataclasses.is_dataclass(type(value)):
        yield from subtrees(tuple(vars(value).values()))


walk = subtrees


@stored("Slot")
@dataclass(unsafe_hash=True)
class Slot(Tree):
    index: int

    def build(self, context: UnflattenContext) -> Any:
        return context.operands[self.index]


@stored("Constant")
class Constant(Tree):
    """A value that is used as it is. Its ``repr`` is the same in every process."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def build(self, context: UnflattenContext) -> Any:
        return self.value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Constant) and same_constant(self.value, other.value)

    def __hash__(self) -> int:
        kind = type(self.value)
        return hash(self.value) if kind in (int, str, bool) else hash(kind.__name__)

    def __repr__(self) -> str:
        return describe_constant(self.value)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pickle cannot name a module, nor, before protocol 4, a memory format.
        if isinstance(self.value, types.ModuleType):
            return named_constant, (self.value.__name__,)
        if isinstance(self.value, torch.memory_format):
            return named_constant, (str(self.value),)
        return Constant, (self.value,)


@stored("named_constant")
def named_constant(name: str) -> Constant:
    return Constant(pkgutil.resolve_name(name))


def same_constant(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, float | complex):
        return repr(first) == repr(second)  # Tells -0.0 from 0.0, and finds nan equal to nan.
    if isinstance(first, types.FunctionType):
        return same_function(first, second)
    return is_immutable(first) and bool(first == second)


def is_immutable(value: Any) -> bool:
    """Python's convention is that only immutable objects hash by their value."""
    kind: Any = type(value)
    by_value = kind.__eq__ is not object.__eq__ and kind.__hash__ not in (None, object.__hash__)
    return isinstance(value, _IMMUTABLE) or value is None or by_value


def describe_constant(value: Any, depth: int = 1) -> str:
    """Text for a constant that is the same in every process. Overload names are made from it."""
    if isinstance(value, types.ModuleType):
        return value.__name__
    if hasattr(value, "__qualname__"):
        return first_path(value)
    if isinstance(value, set | frozenset):
        return repr(sorted(map(describe_constant, value)))
    if is_immutable(value) and (text := stable_repr(value)):
        return text
    if isinstance(value, tuple) and "frozenset({" in repr(value):
        return repr(list(map(describe_constant, value)))
    settings = getattr(value, "__dict__", {}) if depth else {}
    described = {name: describe_constant(setting, 0) for name, setting in settings.items()}
    return f"{first_path(type(value))}{described or ''}"


def stable_repr(value: Any) -> str | None:
    """The value's ``repr``, unless that shows an address or the order of a set."""
    text = repr(value)
    unstable = " at 0x" if isinstance(value, str | bytes) else r"0x[0-9a-f]{8}|[=(]\{[^:{}]*,"
    return None if re.search(unstable, text) else text


@stored("Container")
@dataclass(unsafe_hash=True)
class Container(Tree):
    kind: Any
    children: tuple[Tree, ...]
    where: str = field(default="", compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        items = [child.build(context) for child in self.children]
        if self.kind is slice or hasattr(self.kind, "_fields"):
            return self.kind(*items)
        value = self.kind(items)
        if self.where:
            context.watch(self.where, lambda: value)
        return value


@stored("Dictionary")
@dataclass(unsafe_hash=True)
class Dictionary(Tree):
    kind: Any
    keys: tuple[Constant, ...]
    children: tuple[Tree, ...]
    where: str = field(default="", compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        value = self.kind()
        for index, key in enumerate(self.keys):
            value[key.value] = self.children[index].build(context)
        if self.where:
            context.watch(self.where, lambda: (*value, *value.values()))
        return value


@stored("Record")
@dataclass(unsafe_hash=True)
class Record(Tree):
    """An object that is nothing but its attributes. Its ``__init__`` does not run again."""

    kind: Any
    names: tuple[str, ...]
    children: tuple[Tree, ...]
    where: str = field(default="", compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        value = self.kind() if self.kind is types.SimpleNamespace else object.__new__(self.kind)
        for index, name in enumerate(self.names):
            object.__setattr__(value, name, self.children[index].build(context))
        if self.where:
            context.watch(self.where, lambda: attributes_of(value).values())
        return value


def attributes_of(value: Any) -> dict[str, Any]:
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    declared = {one.name: getattr(value, one.name) for one in fields if hasattr(value, one.name)}
    return declared | getattr(value, "__dict__", {})


@stored("Registered")
@dataclass(unsafe_hash=True)
class Registered(Tree):
    """A class that PyTorch's pytrees know."""

    kind: Any
    context: Any = field(hash=False)
    children: tuple[Tree, ...]
    where: str = field(default="", compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        children = [child.build(context) for child in self.children]
        value = PYTREE_NODES[self.kind].unflatten_fn(children, self.context)
        if self.where:
            context.watch(self.where, lambda: _registered_leaves(value))
        return value


@stored("registered_child")
def registered_child(value: Any, index: int) -> Any:
    return list(PYTREE_NODES[type(value)].flatten_fn(value)[0])[index]


def _registered_leaves(value: Any) -> list[Any]:
    if type(value) not in PYTREE_NODES:
        return [value]
    children = PYTREE_NODES[type(value)].flatten_fn(value)[0]
    return [leaf for child in children for leaf in _registered_leaves(child)]


@dataclass
class Traced:
    """An example value together with what stands for it in a tracer's graph."""

    value: Any
    handle: Any
    #: The numbers in it are only examples too.
    varies: bool = False

    def __call__(self) -> None:
        raise NotImplementedError("It is callable only so that a partial can hold it.")


class Unsupported(Exception):
    """A value that no operator can take or return. Callers say whose it is."""

    def __init__(self, value: Any, where: str) -> None:
        self.kind = type(value).__name__
        super().__init__(f"{where}, of type {self.kind}")


class Flattener:
    """Takes results apart. Every tensor and number becomes a leaf."""

    #: Whether the mutable containers that the tree builds are checked for changes.
    watches = False

    def __init__(self) -> None:
        self.leaves: list[Any] = []
        self.paths: list[Path] = []

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if isinstance(value, Tensor) or number_kind(value):
            return self.slot(value, path)
        return self.container(value, path, where) or self.other(value, path, where)

    def slot(self, value: Any, path: Path) -> Slot:
        self.leaves.append(value)
        self.paths.append(path)
        return Slot(len(self.leaves) - 1)

    def other(self, value: Any, path: Path, where: str) -> Tree:
        if is_immutable(value):
            return Constant(value)
        raise Unsupported(value, where)

    def container(self, value: Any, path: Path, where: str) -> Tree | None:
        kind = _PLAIN_KINDS.get(type(value), type(value))
        watched = where if self.watches else ""
        if kind in (tuple, list, torch.Size) or _is_named_tuple(kind):
            children = self._children(operator.getitem, enumerate(value), path, where)
            return Container(kind, children, watched if kind is list else "")
        if kind is slice:
            parts = [(name, getattr(value, name)) for name in ("start", "stop", "step")]
            return Container(slice, self._children(getattr, parts, path, where))
        if kind in (dict, collections.OrderedDict):
            children = self._children(operator.getitem, value.items(), path, where)
            return Dictionary(kind, tuple(map(Constant, value)), children, watched)
        if kind in PYTREE_NODES:
            items, context = PYTREE_NODES[kind].flatten_fn(value)
            children = self._children(registered_child, enumerate(items), path, where)
            return Registered(kind, context, children, watched)
        if dataclasses.is_dataclass(kind):
            return self.record(value, path, where)
        return None

    def record(self, value: Any, path: Path, where: str) -> Tree:
        attributes = self.attributes(value)
        children = self._children(getattr, attributes.items(), path, where)
        return Record(type(value), tuple(attributes), children, where if self.watches else "")

    def attributes(self, value: Any) -> dict[str, Any]:
        return attributes_of(value)

    def _children(
        self, get: Any, items: Iterable[tuple[Any, Any]], path: Path, where: str
    ) -> tuple[Tree, ...]:
        template = "{}.{}" if get is getattr else "{}[{!r}]"
        return tuple(
            self.flatten(item, (*path, (get, key)), template.format(where, key))
            for key, item in items
        )


_PLAIN_KINDS: dict[type, Any] = {immutable_list: list, immutable_dict: dict}


@functools.lru_cache(maxsize=256)
def _is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and (hasattr(kind, "_fields") or is_structseq_class(kind))


def number_kind(value: Any) -> str | None:
    """The schema type of a number, NumPy's included."""
    if kind := NUMBER_KINDS.get(type(value)):
        return kind
    if type(value).__module__ != "numpy":
        return None
    if isinstance(value, numbers.Real):
        return "SymInt" if isinstance(value, numbers.Integral) else "float"
    return "bool" if type(value).__name__ in ("bool", "bool_") else None


SINGLE = Slot(0)


def flatten_result(value: Any) -> tuple[Tree, list[Any]]:
    if isinstance(value, Tensor):
        return SINGLE, [value]
    flattener = Flattener()
    return flattener.flatten(value, (None,), "the result"), flattener.leaves


@stored("Assemble")
class Assemble:
    """Builds a result from its leaves. Graphs call it for results that are objects."""

    __name__ = "assemble"

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __call__(self, *leaves: Any) -> Any:
        return self.tree.build(UnflattenContext(leaves))
