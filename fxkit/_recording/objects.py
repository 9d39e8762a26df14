"""Stand-ins for values that the model may only pass on, such as a cache, a dtype or ``None``.

A graph need not fix a value that Python never looks at::

    mask = make_mask(x)      # A leaf. It returns `None` on the example, and a tensor next time.
    y = attend(x, mask)      # The stand-in only passes through, so the call gets its node.
    if mask is None: ...     # Python looks at it, which adds a guard.

A ``TracedObject`` acts as its value, but first reports each use to its ``Source``. Python asks an
object about all but ``is`` and ``type``, and those two are rewritten in the model's code. PyTorch's
functions take it for any parameter, because it has a ``__torch_function__``. Other C code may
reject it, and the trace then starts again with fewer of them.
"""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import fx

from fxkit._graph.runtime import refill
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.structure import attributes_of, is_structure, items_of


class Source:
    """Where a ``TracedObject`` comes from. Its methods are called while the run is paused."""

    def __init__(
        self, recorder: GraphRecorder, value: Any, node: fx.Node, on_read: Callable[[], object]
    ) -> None:
        """``on_read`` adds the guard that lets Python use the value."""
        self.recorder, self.value, self.node, self.on_read = recorder, value, node, on_read
        self.is_live = True

    def release(self) -> None:
        """The run is over. A stand-in that the model has kept must keep nothing else alive."""
        value = self.value
        vars(self).clear()
        self.value, self.is_live = value, False

    def attribute(self, name: str) -> Any:
        """What the model gets for an attribute that is no method."""
        self.on_read()
        return getattr(self.value, name)

    def assign(self, name: str, value: Any) -> None:
        """The model sets an attribute."""
        self.on_read()
        setattr(self.value, name, value)

    def call(self, args: Any, kwargs: Any) -> Any:
        """The result if the model calls the value, or ``NotImplemented`` to trace through that."""
        return NotImplemented


class TracedObject:
    """It has no attributes of its own, which could hide those of its value."""

    __slots__ = ("_source",)

    def __init__(self, source: Source) -> None:
        object.__setattr__(self, "_source", source)

    def __getattribute__(self, name: str) -> Any:
        source = source_of(self)
        if name == "__class__":
            return type(source.value)
        if name == "__torch_function__":
            return TracedObject.__torch_function__
        if not _is_recording(source):
            return getattr(source.value, name)
        # A method gets the stand-in for `self`, so that it can be a leaf or be seen to read.
        member = inspect.getattr_static(source.value, name, None)
        if member is inspect.getattr_static(type(source.value), name, None):
            if isinstance(member, FunctionType):
                return MethodType(member, self)
            if type(member) is property and name != "training":
                return member.__get__(self)
        with source.recorder.paused():
            return source.attribute(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not _is_recording(source := source_of(self)):
            return setattr(source.value, name, value)
        with source.recorder.paused():
            return source.assign(name, value)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        source = source_of(self)
        result = source.call(args, kwargs) if _is_recording(source) else NotImplemented
        return (
            _special(self, "__call__", _call, *args, **kwargs)
            if result is NotImplemented
            else result
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args = [value_of(arg) for arg in args]
        return func(*args, **{name: value_of(value) for name, value in (kwargs or {}).items()})


def source_of(traced: TracedObject) -> Source:
    return object.__getattribute__(traced, "_source")


def value_of(value: Any) -> Any:
    """The value behind a stand-in, with no guard. Any other value is given back."""
    return source_of(value).value if type(value) is TracedObject else value


def read(value: Any) -> Any:
    """Like ``value_of``, for a value that the result is going to depend on."""
    if type(value) is TracedObject and (source := source_of(value)).is_live:
        with source.recorder.paused():
            source.on_read()
    return value_of(value)


def _is_recording(source: Source) -> bool:
    return source.is_live and source.recorder.observers.is_recording()


# Special methods, which Python looks up on the class.


def _call(callee: Any, /, *args: Any, **kwargs: Any) -> Any:
    return callee(*args, **kwargs)


def _special(traced: TracedObject, name: str, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    source = source_of(traced)
    if not _is_recording(source):
        return function(source.value, *map(value_of, args), **kwargs)
    if isinstance(method := getattr(type(source.value), name, None), FunctionType):
        return method(traced, *args, **kwargs)
    is_stored = name in ("__setitem__", "__call__")
    return function(read(traced), *(args if is_stored else map(read, args)), **kwargs)


def _add_special_methods() -> None:
    functions: dict[str, Any] = {
        name: getattr(operator, f"__{name}__")
        for name in (
            *("eq", "ne", "lt", "le", "gt", "ge", "contains", "getitem", "setitem", "delitem"),
            *("add", "sub", "mul", "truediv", "matmul", "or", "and", "neg", "iadd", "ior"),
        )
    }
    for name in ("add", "sub", "mul", "truediv", "matmul", "or", "and"):
        functions[f"r{name}"] = lambda value, other, apply=functions[name]: apply(other, value)
    functions |= {"bool": bool, "len": len, "iter": iter, "reversed": reversed, "hash": hash}
    functions |= {"repr": repr, "str": str, "format": format, "delattr": delattr, "copy": copy.copy}
    functions |= {"enter": lambda value: value.__enter__()}
    functions |= {"exit": lambda value, *error: value.__exit__(*error)}

    def method_for(name: str, function: Any) -> Any:
        return lambda self, *args: _special(self, name, function, *args)

    for name, function in functions.items():
        setattr(TracedObject, f"__{name}__", method_for(f"__{name}__", function))


_add_special_methods()


@contextlib.contextmanager
def values_inside(objects: Iterable[Any]) -> Iterator[None]:
    """Put values in place of the stand-ins that some objects hold, for the length of a block.

    A leaf must not meet a stand-in, since its ``is`` tests are not rewritten.
    """
    swapped = []
    for holder in objects:
        if type(holder) is not TracedObject and is_structure(holder):
            for key, part in _parts_of(holder).items():
                if (value := _without_stand_ins(part)) is not part:
                    swapped.append((holder, key, part, value))
    for holder, key, _, value in swapped:
        _put(holder, key, value)
    try:
        yield
    finally:
        for holder, key, part, value in swapped:
            if _parts_of(holder).get(key, part) is value:
                _put(holder, key, part)


def _without_stand_ins(value: Any) -> Any:
    if type(value) is not tuple:
        return value_of(value)
    items = tuple(map(_without_stand_ins, value))
    return value if all(map(operator.is_, items, value)) else items


def _parts_of(holder: Any) -> dict[tuple[str, Any], Any]:
    """What can be exchanged in an object, by whether it is an item or an attribute, and its key."""
    items = items_of(holder) if isinstance(holder, list | dict) else []
    pairs = items.items() if isinstance(items, dict) else enumerate(items)
    found = {("item", key): item for key, item in pairs}
    return found | {("attribute", name): part for name, part in attributes_of(holder).items()}


def _put(holder: Any, place: tuple[str, Any], value: Any) -> None:
    kind, key = place
    if kind == "attribute":
        refill(holder, None, {key: value}, [])
    else:
        base: Any = dict if isinstance(holder, dict) else list
        base.__setitem__(holder, key, value)
