"""The static part of a Python value: what is left when its tensors are taken out.

::

    tree, leaves = flatten_result({"out": x, "mode": "sum"})
    # Dictionary(dict, keys=('out', 'mode'), children=(Slot(0), 'sum')) and [x]
    tree.build(UnflattenContext([y]))  # {"out": y, "mode": "sum"}

That is a pytree's spec, with three things more. A tree compares by value, so that equal calls share
an operator. It has a text that is the same in every process, from which the operator is named. And
it can stand for any object that is nothing but its attributes, whether it is registered or not.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import inspect
import numbers
import operator
import types
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._compat.dispatch import PYTREE_NODES, is_structseq_class, tree_leaves
from fxkit._operators.constants import describe_constant as describe_constant
from fxkit._operators.constants import is_plain_object, same_constant
from fxkit._operators.constants import stable_repr as stable_repr
from fxkit._state.equality import ATOMS, identical, is_immutable
from fxkit._state.structure import attributes_of as attributes_of
from fxkit._state.unpickling import imported
from fxkit._stored import stored

#: How a value is reached: a tracer's handle or ``None``, then steps of ``(getter, key)``.
Path = tuple[Any, ...]
#: The schema type of each type of number.
NUMBER_KINDS: dict[type, str] = {
    int: "SymInt",
    torch.SymInt: "SymInt",
    float: "float",
    torch.SymFloat: "float",
    bool: "bool",
    torch.SymBool: "bool",
}
#: FX turns the containers in a node's arguments into these.
_PLAIN_KINDS: dict[type, Any] = {immutable_list: list, immutable_dict: dict}


class UnflattenContext:
    """One building of a tree: the operands that go in, and the copies that came out."""

    def __init__(
        self, operands: Sequence[Any], body: Any = None, objects: dict[int, Any] | None = None
    ) -> None:
        self.operands = operands
        self.body = body
        #: The lists, dicts and objects among the arguments, which the body may change, by index.
        self.objects = {} if objects is None else objects
        #: Those are the caller's own, so building a result should change them.
        self.is_callers = objects is not None
        #: Some operand has been given a class with its own ``__torch_function__``.
        self.has_subclasses = False
        self.modules: list[Any] = []
        #: Each is called after the body, and names what it changed but must not, or gives ``None``.
        self.checks: list[Callable[[], str | None]] = []
        #: For each buffer of a replica: its name, its tensor, and what the body has left there.
        self.buffers: list[tuple[str, Any, Any]] = []

    def forbid_changes(self, where: str, contents: Callable[[], Collection[Any]]) -> None:
        """Add a check that ``contents`` gives the same objects after the body as it does now."""
        before = list(contents())
        self.checks.append(lambda: None if identical(before, contents()) else where)


class Tree:
    __slots__ = ()

    def build(self, context: UnflattenContext) -> Any:
        """A fresh copy of the value, around the context's operands."""
        raise NotImplementedError

    def __getstate__(self) -> dict[str, Any]:
        """What a tree has worked out for itself stays out of files."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}


def subtrees(value: Any) -> Iterator[Tree]:
    """Every tree in a tree, or in a tuple or dataclass of them, parents first."""
    if isinstance(value, Tree):
        yield value
    if isinstance(value, tuple):
        for item in value:
            yield from subtrees(item)
    elif dataclasses.is_dataclass(type(value)):
        yield from subtrees(tuple(getattr(value, f.name) for f in dataclasses.fields(value)))


@stored("Slot")
@dataclass(unsafe_hash=True)
class Slot(Tree):
    """An operand, or a leaf of a result."""

    index: int

    def build(self, context: UnflattenContext) -> Any:
        return context.operands[self.index]


#: The tree of a result that is one tensor or number.
SINGLE = Slot(0)


@stored("Constant")
class Constant(Tree):
    """A value that is used as it is."""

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


class DictBuilder:
    """Builds a dict from named trees. Most are constants, so those are copied in one go."""

    def __init__(self, entries: Iterable[tuple[Any, Tree]]) -> None:
        trees = dict(entries)
        self._template = {key: getattr(tree, "value", None) for key, tree in trees.items()}
        self._others = [(key, tree) for key, tree in trees.items() if type(tree) is not Constant]

    def __call__(self, context: UnflattenContext) -> dict[Any, Any]:
        built = self._template.copy()
        for key, tree in self._others:
            built[key] = tree.build(context)
        return built


@stored("named_constant")
def named_constant(name: str) -> Constant:
    """A Python module, or a memory format such as ``torch.channels_last``."""
    constant = getattr(torch, name.removeprefix("torch."), None)
    return Constant(constant if isinstance(constant, torch.memory_format) else imported(name))


def _not_compared(default: Any) -> Any:
    return field(default=default, compare=False, repr=False)


class _Mutable(Tree):
    """A tree whose copy the body could change. With neither field set, nobody minds if it does."""

    #: Its name for the error, if a change is refused.
    where: str
    #: Its position in ``UnflattenContext.objects``, if the caller gets the body's changes.
    index: int | None

    def _announce(self, context: UnflattenContext, value: Any) -> Any:
        """Call it before building the children, which may refer to the value."""
        if self.index is not None:
            context.objects[self.index] = value
        return value


@stored("Container")
@dataclass(unsafe_hash=True)
class Container(_Mutable):
    """A tuple, a list, a named tuple or a slice."""

    kind: Any
    children: tuple[Tree, ...]
    where: str = _not_compared("")
    index: int | None = _not_compared(None)

    def build(self, context: UnflattenContext) -> Any:
        if self.kind is not list:
            items = [child.build(context) for child in self.children]
            takes_fields = self.kind is slice or hasattr(self.kind, "_fields")
            return self.kind(*items) if takes_fields else self.kind(items)
        value = self._announce(context, [])
        value.extend([child.build(context) for child in self.children])
        if self.where:
            context.forbid_changes(self.where, lambda: value)
        return value


@stored("Dictionary")
@dataclass(unsafe_hash=True)
class Dictionary(_Mutable):
    kind: Any
    keys: tuple[Constant, ...]
    children: tuple[Tree, ...]
    where: str = _not_compared("")
    index: int | None = _not_compared(None)

    def build(self, context: UnflattenContext) -> Any:
        value = self._announce(context, self.kind())
        for position, key in enumerate(self.keys):
            value[key.value] = self.children[position].build(context)
        if self.where:
            context.forbid_changes(self.where, lambda: (*value, *value.values()))
        return value


@stored("Record")
@dataclass(unsafe_hash=True)
class Record(_Mutable):
    """An object that is nothing but its attributes. Its ``__init__`` does not run again."""

    kind: Any
    names: tuple[str, ...]
    children: tuple[Tree, ...]
    where: str = _not_compared("")
    index: int | None = _not_compared(None)

    def build(self, context: UnflattenContext) -> Any:
        value = self.kind() if self.kind is types.SimpleNamespace else object.__new__(self.kind)
        self._announce(context, value)
        # Dynamo traces the building of a result, and takes only the plain way.
        if not is_dynamo_compiling() and self._attributes is not None:
            vars(value).update(self._attributes(context))
        else:
            for position, name in enumerate(self.names):
                object.__setattr__(value, name, self.children[position].build(context))
        if self.where:
            context.forbid_changes(self.where, lambda: attributes_of(value).values())
        return value

    @functools.cached_property
    def _attributes(self) -> DictBuilder | None:
        """It builds the ``__dict__``, unless some attribute is a slot or a property."""
        members = (inspect.getattr_static(self.kind, name, None) for name in self.names)
        if not self.names or any(map(inspect.isdatadescriptor, members)):
            return None
        return DictBuilder(zip(self.names, self.children, strict=True))


@stored("Registered")
@dataclass(unsafe_hash=True)
class Registered(_Mutable):
    """An instance of a class that PyTorch's pytrees know."""

    kind: Any
    context: Any = field(hash=False)
    children: tuple[Tree, ...]
    where: str = _not_compared("")
    index: int | None = _not_compared(None)

    def build(self, context: UnflattenContext) -> Any:
        children = [child.build(context) for child in self.children]
        value = PYTREE_NODES[self.kind].unflatten_fn(children, self.context)
        if self.where:
            context.forbid_changes(
                self.where, lambda: (*tree_leaves(value), *attributes_of(value).values())
            )
        return self._announce(context, value)


@stored("registered_child")
def registered_child(value: Any, index: int) -> Any:
    """The getter for a step of a ``Path`` into a registered class."""
    return list(PYTREE_NODES[type(value)].flatten_fn(value)[0])[index]


def child_names(value: Any) -> list[str] | None:
    """Which attribute each child of a registered object is, if they and constants are all it has.

    A class may well register a mere summary of itself, as transformers' caches do for export. A
    copy that is made from that is not the object, and the answer is ``None``.
    """
    attributes, names = attributes_of(value), []
    for child in PYTREE_NODES[type(value)].flatten_fn(value)[0]:
        found = [name for name, held in attributes.items() if held is child]
        if not found or (len(found) > 1 and not is_immutable(child)):
            return None
        names.append(found[0])
        del attributes[found[0]]
    is_whole = all(type(held) in ATOMS or is_immutable(held) for held in attributes.values())
    return names if is_whole else None


@stored("Assemble")
class Assemble:
    """Builds a result from its leaves. Graphs call it for results that are objects."""

    __name__ = "assemble"

    def __init__(self, tree: Tree) -> None:
        self.tree = tree

    def __call__(self, *leaves: Any, objects: dict[int, Any] | None = None) -> Any:
        return self.tree.build(UnflattenContext(leaves, None, objects))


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
    """Takes results apart. Every tensor and number becomes a leaf.

    The methods take a value, the ``Path`` to it, and ``where``, which is its name for errors.
    """

    def __init__(self, *, takes_objects: bool = True) -> None:
        """With ``takes_objects``, a result may hold plain objects, such as a new cache."""
        self.leaves: list[Any] = []
        self.paths: list[Path] = []
        self._takes_objects = takes_objects
        #: The objects that have been taken apart although they are no pytrees.
        self.plain_objects: list[Any] = []

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if isinstance(value, Tensor) or number_kind(value):
            return self.slot(value, path)
        return self.container(value, path, where) or self.other(value, path, where)

    def slot(self, value: Any, path: Path) -> Slot:
        self.leaves.append(value)
        self.paths.append(path)
        return Slot(len(self.leaves) - 1)

    def other(self, value: Any, path: Path, where: str) -> Tree:
        """The tree of a value that is neither a leaf nor a container."""
        if type(value) in ATOMS or is_immutable(value):
            return Constant(value)
        # Of an object that comes twice, or that holds itself, the caller would get two copies.
        is_repeated = any(value is other for other in self.plain_objects)
        if not self._takes_objects or not is_plain_object(value) or is_repeated:
            raise Unsupported(value, where)
        self.plain_objects.append(value)
        return self.record(value, path, where)

    def container(self, value: Any, path: Path, where: str) -> Tree | None:
        """The tree of a pytree node or a dataclass, and ``None`` for anything else."""
        kind = _PLAIN_KINDS.get(type(value), type(value))
        if kind in (tuple, list, torch.Size) or _is_named_tuple(kind):
            on_change = self.on_change(value, path, where) if kind is list else {}
            children = self._children(operator.getitem, enumerate(value), path, where)
            return Container(kind, children, **on_change)
        if kind is slice:
            parts = [(name, getattr(value, name)) for name in ("start", "stop", "step")]
            return Container(slice, self._children(getattr, parts, path, where))
        if kind in (dict, collections.OrderedDict):
            on_change = self.on_change(value, path, where)
            children = self._children(operator.getitem, value.items(), path, where)
            return Dictionary(kind, tuple(map(Constant, value)), children, **on_change)
        if kind in PYTREE_NODES and (tree := self.registered(value, path, where)):
            return tree
        if dataclasses.is_dataclass(kind):
            return self.record(value, path, where)
        return None

    def registered(self, value: Any, path: Path, where: str) -> Tree | None:
        """The tree of an instance of a class that PyTorch's pytrees know.

        It is ``None`` for an object that is better taken apart by its attributes.
        """
        kind = type(value)
        if self._takes_objects and is_plain_object(value) and child_names(value) is None:
            return None
        is_refillable = kind in (collections.defaultdict, collections.deque)
        on_change = self.on_change(value if is_refillable else None, path, where)
        items, context = PYTREE_NODES[kind].flatten_fn(value)
        children = self._children(registered_child, enumerate(items), path, where)
        return Registered(kind, context, children, **on_change)

    def record(self, value: Any, path: Path, where: str) -> Tree:
        on_change = self.on_change(value, path, where)
        attributes = self.attributes(value)
        children = self._children(getattr, attributes.items(), path, where)
        return Record(type(value), tuple(attributes), children, **on_change)

    def attributes(self, value: Any) -> dict[str, Any]:
        """An object's attributes, with a dataclass's fields first."""
        fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
        names = [declared.name for declared in fields if hasattr(value, declared.name)]
        return {name: getattr(value, name) for name in names} | attributes_of(value)

    def on_change(self, value: Any, path: Path, where: str) -> dict[str, Any]:
        """The ``index`` or the ``where`` for the tree of a mutable value. A result has neither.

        ``value`` is ``None`` for one whose changes could not be passed on.
        """
        return {}

    def _children(
        self, get: Any, items: Iterable[tuple[Any, Any]], path: Path, where: str
    ) -> tuple[Tree, ...]:
        template = "{}.{}" if get is getattr else "{}[{!r}]"
        return tuple(
            self.flatten(item, (*path, (get, key)), template.format(where, key))
            for key, item in items
        )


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


class Flattened(NamedTuple):
    """A result that has been taken apart."""

    tree: Tree
    leaves: list[Any]


def flatten_result(value: Any, *, takes_objects: bool = True) -> Flattened:
    """Take a result apart, unless that has been done."""
    if isinstance(value, Tensor):
        return Flattened(SINGLE, [value])
    if type(value) is Flattened:
        return value
    flattener = Flattener(takes_objects=takes_objects)
    return Flattened(flattener.flatten(value, (None,), "the result"), flattener.leaves)
