"""Turn the model's Python values into the arguments of nodes.

Literals and plain containers are written out, and a traced value becomes its node. Any other object
is one of three kinds::

    leaf(x, self.config)     # It was there before the call: a constant, read by `get_attr`.
    leaf(x, Pair(x, y))      # The model made it: a node builds it anew on each call.
    leaf(x, cache)           # An argument, or built earlier: it is tracked, and has a node. What
                             # traced code did to it since is first written back by a node.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from types import BuiltinMethodType, CellType, FunctionType, MethodType
from typing import Any, Protocol

import torch
from torch import Tensor, fx, nn

from fxkit._compat.dispatch import OpOverload
from fxkit._compat.patching import ABSENT
from fxkit._compat.tracing import HigherOrderOperator, is_proxyable
from fxkit._graph import runtime
from fxkit._graph.runtime import describe
from fxkit._recording.recorder import GraphRecorder, leaves_of
from fxkit._state.changes import PythonState, Tracked
from fxkit._state.equality import identical
from fxkit._state.functions import cell_value, rebound
from fxkit._state.structure import LITERALS, attributes_of, is_numpy_item, is_structure, items_of
from fxkit._state.walk import children, walk

_WRITTEN_OUT = frozenset({*LITERALS, fx.Node, OpOverload}) - {range}
_LISTS = (list, fx.immutable_collections.immutable_list)
_DICTS = (dict, fx.immutable_collections.immutable_dict)
#: Beside structures, these are the objects that a graph can make anew from their parts.
_REBUILT = (FunctionType, MethodType, functools.partial, slice)


class Values(Protocol):
    """The values that flow in one kind of run: proxies, or real tensors and traced numbers."""

    #: Whether they are real.
    are_real: bool

    def is_traced(self, value: Any) -> bool:
        """Whether a node computes it."""

    def is_data(self, value: Any) -> bool:
        """Whether it may depend on the values of the inputs, or on chance."""

    def node_of(self, value: Any) -> Any:
        """The node of a traced value or of any tensor."""

    def pin(self, tensor: Tensor) -> None:
        """Read a module's tensor now, since its attribute is about to be assigned."""

    def plain(self, value: Any) -> Any:
        """The value with traced numbers replaced by what they are on the example."""

    def fixed_key(self, key: Any) -> Any:
        """A key of a dict with traced numbers replaced by plain ones, under guards."""

    def note_value(self, node: fx.Node, value: Any, contents: Iterable[Any] = ()) -> None:
        """Say in a node's ``meta`` what its value, which has these contents, is on the example."""


class Arguments:
    """``create_arg`` for one run."""

    def __init__(self, recorder: GraphRecorder, values: Values, before: PythonState) -> None:
        """``before`` knows which objects were there before the trace."""
        self.values = values
        #: The objects that have a node, by their ``id``.
        self.tracked: dict[int, Tracked] = {}
        self._recorder, self._before = recorder, before
        self._create_arg: Callable[[Any], Any] = recorder.tracer.create_arg
        self._wants_references = self._tracks_containers = False
        self._being_built: set[int] = set()

    # Looking into values.

    def contents(self, value: Any, closed: Container[int] = ()) -> Iterator[Any]:
        """The value and everything in it that a graph could build.

        Modules are not entered, nor are the objects whose ``id`` is in ``closed``.
        """

        def is_open(part: Any) -> bool:
            if self.values.is_traced(part) or id(part) in closed:
                return False
            return type(part) in _REBUILT or is_structure(part)

        return walk(value, opaque=True, into=is_open)

    def holds_traced(self, value: Any) -> bool:
        """Whether a traced value is among its ``contents``."""
        return any(map(self.values.is_traced, self.contents(value)))

    def holds_data(self, value: Any) -> bool:
        """Whether one that depends on the inputs' values is."""
        return any(map(self.values.is_data, self.contents(value)))

    def _hides_traced(self, value: Any) -> bool:
        """Like ``holds_traced``, but it looks into any new object, such as an iterator."""

        def is_new(part: Any) -> bool:
            return not (self.values.is_traced(part) or self._before.has_seen(part))

        return any(map(self.values.is_traced, walk(value, opaque=True, into=is_new)))

    def check_constant(self, value: Any) -> None:
        """Refuse an object that would be kept as it is, although it holds values of this call."""
        if self._hides_traced(value):
            raise self._recorder.refuse(
                f"A graph cannot make this {type(value).__name__} anew, as it holds traced values.",
                "Pass those values themselves, or in a list, a tuple, a dict or a dataclass.",
            )

    # Converting.

    @contextlib.contextmanager
    def by_reference(self, may_change: bool = False) -> Iterator[None]:
        """Pass tracked lists and dicts themselves. If the callee ``may_change`` any, track all."""
        before = self._wants_references, self._tracks_containers
        self._wants_references, self._tracks_containers = True, may_change
        try:
            yield
        finally:
            self._wants_references, self._tracks_containers = before

    def of_call(
        self, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The ``args`` and ``kwargs`` of a node."""
        convert = self._create_arg
        return tuple(map(convert, args)), {name: convert(value) for name, value in kwargs.items()}

    def convert(self, value: Any) -> Any:
        """One argument. Its parts go through ``tracer.create_arg``, which may be overridden."""
        kind, convert = type(value), self._create_arg
        if kind in _WRITTEN_OUT:
            return value
        if kind is tuple:
            return tuple([convert(item) for item in value])
        if isinstance(value, Tensor) or self.values.is_traced(value):
            if self.tracked and id(behind := self.values.plain(value)) in self.tracked:
                self._write_back_inside(behind)  # It is a stand-in for that object.
            return self.values.node_of(value)
        if id(value) in self.tracked and (self._wants_references or kind not in (list, dict)):
            self._write_back_inside(value)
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
        key = self.values.fixed_key(key)
        if not all(isinstance(part, LITERALS) for part in (key if type(key) is tuple else [key])):
            raise self._recorder.refuse(
                f"A graph cannot hold a dict with a {type(key).__name__} as a key."
            )
        return key

    def _convert_object(self, value: Any) -> Any:
        recorder = self._recorder
        if is_proxyable(value):
            return self._constant(value)
        if hasattr(type(value), "__fx_create_arg__"):
            return value.__fx_create_arg__(recorder.tracer)
        if is_numpy_item(value):
            return value.item()  # Its repr is no code that a graph can run.
        if type(value) is torch.Size:
            sizes = [self._create_arg(size) for size in value]
            return recorder.helper(torch.Size, sizes) if self._wants_references else tuple(sizes)
        if isinstance(value, (*LITERALS, HigherOrderOperator)):
            return value
        if isinstance(value, nn.Module):
            self.check_constant(value)
            return recorder.attribute(recorder.names.target_of(value))
        if isinstance(value, FunctionType):
            return self._function(value)
        is_new = value not in self._before
        if (is_new or self.holds_traced(value)) and (node := self._rebuilt(value, is_new)):
            return node
        self.check_constant(value)
        if is_new and type(value).__name__ == "ndarray":
            key = value.dtype, value.shape, value.tobytes()  # Each call may write to its own copy.
            return recorder.helper("copy", self._constant(value.copy(), key))
        if isinstance(value, MethodType):  # Each look-up of a method gives another object.
            return self._constant(value, (id(value.__self__), id(value.__func__)))
        return self._constant(value)

    def _constant(self, value: Any, key: Any = None) -> fx.Node:
        return self._recorder.attribute(self._recorder.names.constant(value, key))

    def _rebuilt(self, value: Any, is_new: bool) -> fx.Node | None:
        """A node that makes the object anew on each call, if its kind allows that."""
        recorder, convert = self._recorder, self._create_arg
        if isinstance(value, functools.partial):
            function, args, keywords = convert((value.func, value.args, value.keywords))
            return recorder.helper(functools.partial, function, *args, **keywords)
        if isinstance(value, MethodType) and is_structure(value.__self__):
            return recorder.helper(getattr, convert(value.__self__), value.__name__)
        if is_structure(value):
            return self._structure(value)
        if type(value) is BuiltinMethodType and self.values.is_traced(value.__self__):
            return recorder.helper(getattr, self.values.node_of(value.__self__), value.__name__)
        if is_new and type(value) is collections.deque:
            return recorder.helper(collections.deque, *convert((list(value), value.maxlen)))
        if is_new and isinstance(value, torch.Generator):
            raise recorder.refuse("A graph cannot replay a generator that the model makes itself.")
        if is_new and isinstance(value, Iterator):
            raise recorder.refuse(
                "A graph cannot make an iterator anew on each call.", "Pass a list."
            )
        return None

    def _function(self, function: FunctionType) -> fx.Node:
        """A closure over traced values is made anew on each call, from a copy without them."""
        code = function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        values = {name: cell_value(cell) for name, cell in cells.items()}
        traced = {
            name: value
            for name, value in values.items()
            if self.holds_traced(value) or self._hides_traced(value)
        }
        # Each run makes its own function object. These keys give equal ones the same name.
        defaults = function.__defaults__, function.__kwdefaults__
        held = [value for name, value in values.items() if name not in traced]
        held += [] if self.holds_traced(defaults) else leaves_of(defaults)
        fixed = [describe(value) if isinstance(value, LITERALS) else id(value) for value in held]
        if "<locals>" in function.__qualname__ and function not in self._before:
            # A loop goes on to rebind the variables that it closes over.
            now = enumerate(values.values())
            function = rebound(function, {at: value for at, value in now if value is not ABSENT})
            cells = dict(zip(cells, function.__closure__ or (), strict=True))
        if not traced and not self.holds_traced(defaults):
            return self._constant(function, (code, *fixed))
        closure = tuple(CellType() if name in traced else cell for name, cell in cells.items())
        template = FunctionType(code, function.__globals__, None, None, closure)
        node = self._constant(template, (code, *fixed, *traced))
        return self._recorder.helper(runtime.rebind, node, *self._create_arg((traced, *defaults)))

    def _structure(self, value: Any) -> fx.Node:
        recorder, kind = self._recorder, type(value)
        if id(value) in self._being_built:
            raise recorder.refuse(f"A graph cannot make a {kind.__name__} that contains itself.")
        self._being_built.add(id(value))
        items, attributes = items_of(value), attributes_of(value)
        if isinstance(value, tuple) and hasattr(kind, "_fields") and not attributes:
            node = recorder.helper(kind, *self._create_arg(items))
        elif kind in (list, dict):
            node = recorder.helper(kind, self._parts(items, {})[0])
        elif (fields := self._constructor_arguments(value)) is not None:
            node = recorder.helper(kind, **self._create_arg(fields))
        else:
            with self.by_reference(may_change=True):
                parts = self._parts(items, attributes)
            node = recorder.helper(runtime.build, self._constant(kind), *parts)
        self._being_built.remove(id(value))
        self.values.note_value(node, value, self.contents(value))
        self.tracked[id(value)] = Tracked(value, node)
        return node

    def _parts(self, items: Any, attributes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        convert = self._create_arg
        if isinstance(items, dict):
            items = {self._key(key): convert(item) for key, item in items.items()}
        elif items is not None:
            items = [convert(item) for item in items]
        return items, {name: convert(value) for name, value in attributes.items()}

    def _constructor_arguments(self, value: Any) -> dict[str, Any] | None:
        """The fields of a dataclass, if its constructor makes the very same object of them."""
        if not dataclasses.is_dataclass(value):
            return None
        if not all(field.init for field in dataclasses.fields(value)):
            return None
        if hasattr(value, "__post_init__") and not self.values.are_real:
            return None
        kind: Any = type(value)
        attributes = attributes_of(value)
        fields = {field.name: attributes.get(field.name) for field in dataclasses.fields(value)}
        try:
            again = kind(**fields)
        except Exception:  # It has a constructor of its own, so it is built without one.
            return None
        old, new = ([part for _, part in children(version)] for version in (value, again))
        return fields if describe(again) == describe(value) and identical(old, new) else None

    # Writing back.

    def write_back_all(self) -> None:
        """Replay on the graph's objects all that traced code has done to the tracked ones."""
        for tracked in list(self.tracked.values()):
            self._write_back(tracked.value)

    def _write_back_inside(self, value: Any) -> None:
        for part in list(self.contents(value)):
            if id(part) in self.tracked:
                self._write_back(part)

    def _write_back(self, value: Any) -> None:
        tracked = self.tracked[id(value)]
        if changes := tracked.changes():
            self.tracked[id(value)] = Tracked(value, tracked.node)
            with self.by_reference(may_change=True):
                parts = self._parts(changes.items, changes.assigned)
            self._recorder.effect(runtime.refill, tracked.node, *parts, changes.deleted)
