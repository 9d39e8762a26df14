"""Take Python objects apart, and make or update them when a graph runs."""

from __future__ import annotations

import collections
import enum
import functools
import operator
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from fxkit._compat.tracing import constant_under_dynamo
from fxkit._graph.runtime.nodes import has_effect, stays_a_node
from fxkit._stored import stored

#: Values that generated code can spell out.
LITERALS = (
    *(type(None), bool, int, float, complex, str, bytes, type(...), enum.Enum, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_HEAP_TYPE = 1 << 9
_BASES = (collections.OrderedDict, dict, list, tuple, set, types.SimpleNamespace, object)


@constant_under_dynamo
def _base_index(kind: type) -> int:
    for base in kind.__mro__:
        if base in _BASES:
            return _BASES.index(base)
        if not base.__flags__ & _HEAP_TYPE or isinstance(vars(base).get("__new__"), type(len)):
            is_open = issubclass(kind, tuple) or kind is collections.defaultdict
            return _BASES.index(tuple if issubclass(kind, tuple) else dict) if is_open else -1
    return -1


def builtin_base(kind: type) -> Any:
    """The built-in type that holds all of an instance's data, or ``None`` if C code hides some."""
    index = _base_index(kind)
    return None if index < 0 else _BASES[index]


@constant_under_dynamo
def _slot_names(kind: type) -> tuple[str, ...]:
    return tuple(
        name
        for base in kind.__mro__
        if "__slots__" in vars(base)
        for name, slot in vars(base).items()
        if isinstance(slot, types.MemberDescriptorType)
    )


@constant_under_dynamo
def _has_dict(kind: type) -> bool:
    return kind.__dictoffset__ != 0


def is_structure(value: Any) -> bool:
    """Whether the value is fully described by its class, its items and its attributes."""
    if isinstance(value, list | tuple | dict):
        return True
    if isinstance(value, (*LITERALS, Tensor, nn.Module, BackwardHook)) or type(value) is object:
        return False
    return builtin_base(type(value)) is not None


def is_numpy_item(value: Any) -> bool:
    """Whether it is a NumPy scalar, or an array with no dimensions."""
    return type(value).__module__ == "numpy" and getattr(value, "shape", None) == ()


def items_of(value: Any) -> Any:
    """A plain list or dict of a container's items. ``None`` for any other object."""
    if isinstance(value, dict):
        return dict(value.items())
    return list(value) if isinstance(value, list | tuple | set) else None


def stored_items(value: dict[Any, Any]) -> dict[Any, Any]:
    """What a dict holds. The methods of a subclass may give something else, or make it anew."""
    keys = collections.OrderedDict.keys if isinstance(value, collections.OrderedDict) else dict.keys
    return {key: dict.__getitem__(value, key) for key in keys(value)}  # type: ignore[arg-type]


def attributes_of(value: Any) -> dict[str, Any]:
    kind = type(value)
    if kind is list or kind is tuple or kind is dict or kind is torch.Size:
        return {}
    found = dict(vars(value).items()) if _has_dict(kind) else {}
    for name in _slot_names(kind):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    if isinstance(value, collections.defaultdict):
        found["default_factory"] = value.default_factory
    return found


@stored("build")
@stays_a_node
def build(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """An object with these contents. Its ``__init__`` ran while tracing, and does not again."""
    if issubclass(kind, tuple):
        value = kind._make(items) if hasattr(kind, "_make") else kind(items)
    elif items is None:
        value = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    else:
        value = builtin_base(kind).__new__(kind)
        _set_items(value, items)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


@stored("refill")
@has_effect
@stays_a_node
def refill(value: Any, items: Any, changed: dict[str, Any], deleted: list[str]) -> None:
    """Change an object of the caller's as the model did."""
    if items is not None:
        value.clear()
        _set_items(value, items)
    for name in deleted:
        object.__delattr__(value, name)
    for name, attribute in changed.items():
        object.__setattr__(value, name, attribute)


def _set_items(value: Any, items: Any) -> None:
    if isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif isinstance(value, set):
        set.update(value, items)
    else:
        list.extend(value, items)


@stored("rebind")
@stays_a_node
def rebind(function: Any, cells: dict[str, Any], defaults: Any, keywords: Any) -> Any:
    """A copy of a closure, such as a gradient hook, that sees this call's values."""
    closure = tuple(
        types.CellType(cells[name]) if name in cells else cell
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        )
    )
    copy = types.FunctionType(function.__code__, function.__globals__, None, defaults, closure)
    copy.__kwdefaults__ = keywords and dict(keywords)
    return functools.update_wrapper(copy, function)


@stored("store")
@has_effect
@stays_a_node
def store(owner: Any, name: str, value: Any) -> None:
    """``owner.name = value``."""
    setattr(owner, name, value)


@stored("member")
@stays_a_node
def member(owner: Any, name: str) -> Any:
    """``owner.name``, for names that generated code cannot spell."""
    return getattr(owner, name)


@stored("augmented")
@stays_a_node
def augmented(name: str, left: Any, right: Any) -> Any:
    """``left += right`` and its kin. FX's own code for them also rebinds the name ``left``."""
    return getattr(operator, name)(left, right)


@stored("keep")
@has_effect
@stays_a_node
def keep(*values: Any) -> None:
    """Uses what FX would take for unused: the result of an in-place call, a subgraph's modules."""
