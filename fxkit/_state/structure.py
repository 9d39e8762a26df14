"""What one Python object is made of: its built-in base, its items and its attributes.

Generated graphs call these functions too, so Dynamo must be able to trace them.
"""

from __future__ import annotations

import collections
import enum
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import BackwardHook

from fxkit._compat.dispatch import tree_leaves
from fxkit._compat.tracing import constant_under_dynamo

#: Values that generated code can spell out.
LITERALS = (
    *(type(None), bool, int, float, complex, str, bytes, type(...), enum.Enum, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_HEAP_TYPE = 1 << 9
_BASES = (collections.OrderedDict, dict, list, tuple, set, types.SimpleNamespace, object)


@constant_under_dynamo
def _base_index(kind: type) -> int:
    """The position of ``builtin_base`` among ``_BASES``, since Dynamo folds only plain results."""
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
def slot_names(kind: type) -> tuple[str, ...]:
    """The attributes that the instances of a class keep outside their ``__dict__``."""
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
    base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
    return dict(base.items(value))  # In one step, since another thread may be adding to it.


def attributes_of(value: Any) -> dict[str, Any]:
    """An object's own attributes by name, from its ``__dict__`` and its slots."""
    kind = type(value)
    if kind is list or kind is tuple or kind is dict or kind is torch.Size:
        return {}
    found = dict(vars(value).items()) if _has_dict(kind) else {}
    for name in slot_names(kind):
        if hasattr(value, name):
            found[name] = getattr(value, name)
    if isinstance(value, collections.defaultdict):
        found["default_factory"] = value.default_factory
    return found


def tensors_in(tree: Any) -> list[Tensor]:
    """The tensors of a pytree, in order."""
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
