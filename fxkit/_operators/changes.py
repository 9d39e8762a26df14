"""Pass a body's changes to its arguments on to the caller's own objects.

A body gets copies of the lists, dicts and objects among its arguments, built around the operands.
What it assigns in them becomes a part of its result::

    def attend(x, history):
        history.rows = torch.cat([history.rows, x])
        return x @ history.rows.T

    attend(Tensor x, Tensor history_rows) -> (Tensor, Tensor)     # The operator.
    Changing(Slot(0), updates=(Update(0, attributes={"rows": Slot(1)}),))  # Its result's tree.

So inference, the operator and its backward see only a function with one more result, and the
gradient of ``history.rows`` needs nothing special. Whoever holds the caller's objects, be it the
box, Dynamo or a lowered graph, builds the tree with them, which makes the assignments.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from fxkit._compat.dispatch import PYTREE_NODES, overrides_torch_function, storage_id
from fxkit._compat.patching import ABSENT
from fxkit._compat.watching import without_torch_function
from fxkit._graph.runtime import build, refill
from fxkit._operators.constants import describe_constant
from fxkit._operators.definition import Definition
from fxkit._operators.tree import Flattened, Flattener, Path, Tree, UnflattenContext, flatten_result
from fxkit._state.changes import Tracked
from fxkit._state.equality import ATOMS, is_same
from fxkit._state.structure import builtin_base, stored_items
from fxkit._stored import stored


@stored("SameObject")
@dataclass(unsafe_hash=True)
class SameObject(Tree):
    """A list, dict or object among the arguments that was met before."""

    index: int

    def build(self, context: UnflattenContext) -> Any:
        return context.objects[self.index]


@stored("Collection")
@dataclass(unsafe_hash=True)
class Collection(Tree):
    """A set among the arguments, or an instance of a subclass of ``list``, ``dict`` or ``set``."""

    kind: Any
    #: A plain list or dict of its items, and a dict of its attributes.
    items: Tree
    attributes: Tree
    index: int = field(compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        no_items = builtin_base(self.kind)()
        value = context.objects[self.index] = build(self.kind, no_items, {})
        refill(value, self.items.build(context), self.attributes.build(context), [])
        return value


@stored("AsSubclass")
@dataclass(unsafe_hash=True)
class AsSubclass(Tree):
    """A tensor whose class overrides ``__torch_function__``. Dynamo's graph has a plain one."""

    kind: Any
    tensor: Tree

    def build(self, context: UnflattenContext) -> Any:
        context.has_subclasses = True
        return self.tensor.build(context).as_subclass(self.kind)


@stored("Item")
@dataclass(unsafe_hash=True)
class Item(Tree):
    """A float that keeps changing. A compiled graph can pass one only inside a tensor."""

    tensor: Tree

    def build(self, context: UnflattenContext) -> Any:
        return self.tensor.build(context).item()


@stored("Update")
@dataclass(unsafe_hash=True)
class Update(Tree):
    """What the body has done to one of its arguments. Building it does the same to the caller's."""

    index: int
    #: All items of a list or a dict, or the constant ``None`` for any other object.
    items: Tree
    #: A dict of the attributes that were assigned.
    assigned: Tree
    deleted: tuple[str, ...]

    def build(self, context: UnflattenContext) -> None:
        items, assigned = self.items.build(context), self.assigned.build(context)
        refill(context.objects[self.index], items, assigned, list(self.deleted))


@stored("Changing")
@dataclass(unsafe_hash=True)
class Changing(Tree):
    """A result that only the caller can build.

    The body has changed its arguments, or returns one of those objects, or a tensor subclass.
    """

    result: Tree
    updates: tuple[Update, ...]

    def build(self, context: UnflattenContext) -> Any:
        if not context.is_callers:  # It is on its way out of an operator.
            return Flattened(self, list(context.operands))
        for update in self.updates:
            update.build(context)
        return self.result.build(context)


def deliver(result: Any, objects: list[Any]) -> Any:
    """Make the changes that come with a result, if any do, and return the result proper."""
    if type(result) is not Flattened:
        return result
    return result.tree.build(UnflattenContext(result.leaves, objects=dict(enumerate(objects))))


class ChangeFinder:
    """Remembers the copies that a body is about to get, and then finds what it has changed."""

    def __init__(self, context: UnflattenContext) -> None:
        self._objects = objects = context.objects
        self._before = {
            index: Tracked(value, None, plain_items)
            for index, value in objects.items()
            if type(value) is not Placeholder
        }

    def with_changes(self, result: Any) -> Any:
        """The result as it is if nothing has changed, and else flattened along with the changes."""
        flattener = _ResultFlattener(self._objects)
        tree = flattener.flatten(result, (None,), "the result")
        found = (self._update(index, flattener) for index in self._before)
        updates = tuple(update for update in found if update is not None)
        if not updates and not flattener.needs_the_caller:
            return result
        return Flattened(Changing(tree, updates), flattener.leaves)

    def _update(self, index: int, flattener: Flattener) -> Update | None:
        old = self._before[index]
        items, new, deleted = old.changes() or (None, {}, [])
        assigned = {
            name: value
            for name, value in new.items()
            if type(value) not in ATOMS or not is_same(old.attributes.get(name, ABSENT), value)
        }
        if items is None and not assigned and not deleted:
            return None
        where = f"what it stores in a {type(old.value).__name__}"
        trees = (flattener.flatten(part, (None,), where) for part in (items, assigned))
        return Update(index, next(trees), next(trees), tuple(deleted))


def plain_items(value: Any) -> list[Any] | dict[Any, Any] | None:
    """A plain list or dict of what a mutable container holds. ``None`` for any other object."""
    if isinstance(value, dict):
        return dict(value) if type(value) is dict else stored_items(value)
    if isinstance(value, set):
        return sorted(value, key=describe_constant)
    return list(value) if isinstance(value, list | collections.deque) else None


class _ResultFlattener(Flattener):
    """Refers to the arguments' objects by their index, so that they keep their identity."""

    def __init__(self, objects: dict[int, Any]) -> None:
        super().__init__()
        self._index_of = {id(value): index for index, value in objects.items()}
        #: Whether it has met a tensor subclass, or one of the arguments that is no pytree.
        self.needs_the_caller = False

    def flatten(self, value: Any, path: Path, where: str) -> Tree:
        if overrides_torch_function(type(value)):
            self.needs_the_caller = True
            return AsSubclass(type(value), self.slot(value.as_subclass(Tensor), path))
        if id(value) not in self._index_of:
            return super().flatten(value, path, where)
        is_pytree = type(value) in PYTREE_NODES or dataclasses.is_dataclass(type(value))
        self.needs_the_caller |= not is_pytree
        return SameObject(self._index_of[id(value)])


@stored("Withheld")
@dataclass(unsafe_hash=True)
class Withheld(Tree):
    """An object inside an argument that the body does not use, such as another layer's cache."""

    index: int
    where: str = field(compare=False, repr=False)

    def build(self, context: UnflattenContext) -> Any:
        context.objects[self.index] = placeholder = Placeholder(self.where)
        return placeholder


class PartIsWithheld(BaseException):
    """Its argument names a part. It is no ``Exception``, so that a body cannot catch it."""


class Placeholder:
    """What the body finds in place of a withheld object. Any use of it raises."""

    def __init__(self, where: str) -> None:
        object.__setattr__(self, "where", where)

    def _refuse(self, *args: object) -> NoReturn:
        raise PartIsWithheld(object.__getattribute__(self, "where"))

    __getattribute__ = __setattr__ = __delattr__ = __bool__ = __len__ = __iter__ = _refuse
    __getitem__ = __setitem__ = __delitem__ = __contains__ = __repr__ = _refuse
    __eq__ = __hash__ = _refuse


# Turn a body's assignments to buffers into writes, which is all that an operator can do.
#
# `self.mean = new` becomes `self.mean.copy_(new)` once the body has returned.


def write_back(box: Definition, buffers: Sequence[tuple[str, Any, Any]], result: Any) -> Any:
    """Write each buffer's new value into its old tensor, and return the result.

    ``buffers`` has the name, the old tensor and the present one of each. Where the result or a new
    value lies in memory that is about to be overwritten, it is copied first.
    """
    assigned = {id(old): (name, old, new) for name, old, new in buffers if new is not old}
    if not assigned:
        return result
    for name, old, new in buffers:
        if id(old) in assigned and assigned[id(old)][2] is not new:
            raise box.error(
                f"assigns to {assigned[id(old)][0]}, which is the same tensor as {name}. "
                "Register a tensor of its own for each buffer."
            )
    overwritten = {_memory_of(old) for _, old, _ in assigned.values()}

    def saved(value: Any) -> Any:
        is_at_risk = isinstance(value, Tensor) and _memory_of(value) in overwritten
        return value.clone() if is_at_risk else value

    if result is not NotImplemented:
        tree, leaves = flatten_result(result)
        result = tree.build(UnflattenContext(list(map(saved, leaves))))
    for old, new in [(old, saved(new)) for _, old, new in assigned.values()]:
        old.copy_(new)
    return result


def _memory_of(tensor: Tensor) -> int:
    with without_torch_function():  # A tracer may be listening, as under `dissolve`.
        return storage_id(tensor)
