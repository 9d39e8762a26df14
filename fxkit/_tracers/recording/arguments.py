"""Turn the model's values into the arguments of nodes."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from fxkit._compat.tracing import HigherOrderOperator, OpOverload, is_proxyable
from fxkit._graph import runtime
from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import (
    LITERALS,
    attributes_of,
    is_numpy_item,
    is_structure,
    items_of,
)
from fxkit._objects.equality import identical
from fxkit._objects.places import Cell
from fxkit._tracers.hidden import hides_traced, refuse_hidden

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

_PLAIN = frozenset({*LITERALS, fx.Node, OpOverload}) - {range}
_LISTS = (list, fx.immutable_collections.immutable_list)
_DICTS = (dict, fx.immutable_collections.immutable_dict)


class Tracked:
    """An object that exists when the graph runs too, with what it holds there by now."""

    def __init__(self, value: Any, node: Any) -> None:
        self.value, self.node = value, node
        self.items, self.attributes = items_of(value), attributes_of(value)

    def has_changed(self) -> bool:
        now = attributes_of(self.value)
        return self.has_other_items() or not identical(now.values(), self.attributes.values())

    def has_other_items(self) -> bool:
        now = items_of(self.value)
        if isinstance(now, dict):
            return list(now) != list(self.items) or not identical(now.values(), self.items.values())
        return now is not None and not identical(now, self.items)


def parts_of(value: Any) -> list[Any]:
    """What a structure, a closure or a partial function holds."""
    if isinstance(value, FunctionType):
        cells = [Cell(cell).saved.get("") for cell in value.__closure__ or ()]
        return [*cells, value.__defaults__, value.__kwdefaults__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, MethodType):
        return [value.__self__]
    if type(value) is slice:
        return [value.start, value.stop, value.step]
    if not is_structure(value):
        return []
    items = items_of(value) or []
    return [*(items.values() if isinstance(items, dict) else items), *attributes_of(value).values()]


class Arguments:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.tracked: dict[int, Tracked] = {}
        self._wants_references = self._tracks_containers = False
        self._being_built: set[int] = set()

    def contents(self, value: Any) -> Iterator[Any]:
        """The value and everything inside it, without going into modules."""
        pending, seen = [value], {}
        while pending:
            one = pending.pop()
            if type(one) not in _PLAIN and id(one) not in seen:
                seen[id(one)] = one
                yield one
                if not self._run.is_traced(one):
                    pending += parts_of(one)

    @contextlib.contextmanager
    def by_reference(self, may_change: bool = False) -> Iterator[None]:
        """Pass the caller's own lists and dicts. If the callee may change any, each gets a node."""
        before = self._wants_references, self._tracks_containers
        self._wants_references, self._tracks_containers = True, may_change
        try:
            yield
        finally:
            self._wants_references, self._tracks_containers = before

    def of_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        convert = self._run.tracer.create_arg
        return tuple(map(convert, args)), dict(zip(kwargs, map(convert, kwargs.values())))  # noqa: B905

    def convert(self, value: Any) -> Any:
        kind, run = type(value), self._run
        if kind in _PLAIN:
            return value
        if kind is Tensor:
            return run.node_of(value)
        convert = run.tracer.create_arg
        if kind is tuple:
            return tuple([convert(item) for item in value])
        if isinstance(value, Tensor) or run.is_traced(value):
            return run.node_of(value)
        if id(value) in self.tracked and (self._wants_references or kind not in (list, dict)):
            self._write_back(value)
            return self.tracked[id(value)].node
        if self._tracks_containers and kind in (list, dict):
            return self._convert_object(value)
        if kind in _LISTS:
            return [convert(item) for item in value]
        if kind in _DICTS:
            return {self._key(key): convert(item) for key, item in value.items()}
        if kind is slice:
            return slice(convert(value.start), convert(value.stop), convert(value.step))
        return self._convert_object(value)

    def _key(self, key: Any) -> Any:
        key = self._run.plain_key(key)
        if not all(isinstance(one, LITERALS) for one in (key if type(key) is tuple else [key])):
            raise self._run.refusal(
                f"A graph cannot hold a dict with a {type(key).__name__} as a key."
            )
        return key

    def _convert_object(self, value: Any) -> Any:
        run, names = self._run, self._run.capture.names
        if is_proxyable(value):
            return run.attribute(names.constant(value))
        if hasattr(type(value), "__fx_create_arg__"):
            return value.__fx_create_arg__(run.tracer)
        if is_numpy_item(value):
            return value.item()  # Its repr is no code that a graph can run.
        if type(value) is torch.Size:
            sizes = [run.tracer.create_arg(size) for size in value]
            return run.helper(torch.Size, sizes) if self._wants_references else tuple(sizes)
        if isinstance(value, (*LITERALS, HigherOrderOperator)):
            return value
        if isinstance(value, nn.Module):
            refuse_hidden(run, value)
            return run.attribute(names.target_of(value))
        existed = value in run.capture.snapshot
        if isinstance(value, torch.Generator) and not existed:
            raise run.refusal("A graph cannot replay a generator that the model makes itself.")
        if isinstance(value, FunctionType):
            return self._function(value)
        if not existed or run.holds_traced(value):
            if isinstance(value, functools.partial):
                function, args, keywords = run.tracer.create_arg(tuple(parts_of(value)))
                return run.helper(functools.partial, function, *args, **keywords)
            if isinstance(value, MethodType) and is_structure(value.__self__):
                return run.helper(getattr, run.tracer.create_arg(value.__self__), value.__name__)
            if is_structure(value):
                return self._build(value)
        if type(value) is collections.deque and not existed:
            return run.helper(
                collections.deque, *run.tracer.create_arg((list(value), value.maxlen))
            )
        if type(value) is BuiltinMethodType and run.is_traced(value.__self__):
            return run.helper(getattr, run.node_of(value.__self__), value.__name__)
        if not existed and isinstance(value, Iterator):
            raise run.refusal("A graph cannot make an iterator anew on each call.", "Pass a list.")
        refuse_hidden(run, value)
        if type(value).__name__ == "ndarray" and not existed:
            return run.attribute(
                names.constant(value.copy(), (value.dtype, value.shape, value.tobytes()))
            )
        is_method = isinstance(value, MethodType)
        key = (id(value.__self__), id(value.__func__)) if is_method else None
        return run.attribute(names.constant(value, key))

    def _function(self, function: FunctionType) -> fx.Node:
        """A closure over traced values is made anew on each call, from a copy without them."""
        run = self._run
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        values = {name: Cell(cell).saved.get("") for name, cell in cells.items()}
        traced = {
            name: value
            for name, value in values.items()
            if run.holds_traced(value) or hides_traced(run, value)
        }
        defaults = function.__defaults__, function.__kwdefaults__
        fixed = [
            describe(value) if isinstance(value, LITERALS) else id(value)
            for name, value in values.items()
            if name not in traced
        ]
        if not traced and not run.holds_traced(defaults):
            key = function.__code__, *fixed, describe(defaults)
            return run.attribute(run.capture.names.constant(function, key))
        closure = tuple(CellType() if name in traced else cell for name, cell in cells.items())
        template = FunctionType(function.__code__, function.__globals__, None, None, closure)
        name = run.capture.names.constant(template, (function.__code__, *fixed, *traced))
        return run.helper(
            runtime.rebind, run.attribute(name), *run.tracer.create_arg((traced, *defaults))
        )

    def _build(self, value: Any) -> fx.Node:
        run, kind = self._run, type(value)
        if id(value) in self._being_built:
            raise run.refusal(f"A graph cannot make a {kind.__name__} that contains itself.")
        self._being_built.add(id(value))
        items, attributes = items_of(value), attributes_of(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields") and not attributes:
            node = run.helper(kind, *run.tracer.create_arg(items))
        elif kind in (list, dict):
            node = run.helper(kind, self._contents_as_arguments(items, {})[0])
        elif (fields := self._constructor_arguments(value)) is not None:
            node = run.helper(kind, **run.tracer.create_arg(fields))
        else:
            with self.by_reference(may_change=True):
                contents = self._contents_as_arguments(items, attributes)
            node = run.helper(
                runtime.build, run.attribute(run.capture.names.constant(kind)), *contents
            )
        self._being_built.remove(id(value))
        run.note_value(node, value)
        self.tracked[id(value)] = Tracked(value, node)
        return node

    def _contents_as_arguments(self, items: Any, attributes: dict[str, Any]) -> tuple[Any, Any]:
        convert = self._run.tracer.create_arg
        if isinstance(items, dict):
            items = {self._key(key): convert(item) for key, item in items.items()}
        elif items is not None:
            items = [convert(item) for item in items]
        return items, {name: convert(value) for name, value in attributes.items()}

    def _constructor_arguments(self, value: Any) -> dict[str, Any] | None:
        """The fields of a dataclass, if its constructor makes the very same of them again."""
        kind: Any = type(value)
        if not dataclasses.is_dataclass(value):
            return None
        attributes = attributes_of(value)
        fields = {field.name: attributes.get(field.name) for field in dataclasses.fields(value)}
        if not all(field.init for field in dataclasses.fields(value)):
            return None
        if hasattr(value, "__post_init__") and not self._run.has_values:
            return None
        try:
            again = kind(**fields)
        except Exception:  # It has a constructor of its own, so it is built without one.
            return None
        is_same = describe(again) == describe(value) and identical(parts_of(again), parts_of(value))
        return fields if is_same else None

    def write_back_all(self) -> None:
        for tracked in list(self.tracked.values()):
            self._write_back_one(tracked)

    def _write_back(self, value: Any) -> None:
        for one in list(self.contents(value)):
            if id(one) in self.tracked:
                self._write_back_one(self.tracked[id(one)])

    def _write_back_one(self, tracked: Tracked) -> None:
        """Replay on the graph's object what traced code has done to this one."""
        tracked = self.tracked[id(tracked.value)]
        now, absent = Tracked(tracked.value, tracked.node), object()
        items = now.items if tracked.has_other_items() else None
        changed = {
            name: value
            for name, value in now.attributes.items()
            if tracked.attributes.get(name, absent) is not value
        }
        deleted = [name for name in tracked.attributes if name not in now.attributes]
        if items is not None or changed or deleted:
            self.tracked[id(now.value)] = now
            with self.by_reference(may_change=True):
                contents = self._contents_as_arguments(items, changed)
            self._run.effect(runtime.refill, now.node, *contents, deleted)
