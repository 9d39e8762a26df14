"""Compare and describe the values that are built into an operator, such as a module's settings."""

from __future__ import annotations

import re
import types
from typing import Any

from fxkit._objects.equality import ATOMS, is_immutable, is_same
from fxkit._objects.functions import same_function
from fxkit._stored import first_path


def same_constant(first: Any, second: Any) -> bool:
    """Whether an operator that was made for one value serves the other, now and later."""
    if first is second or type(first) is not type(second):
        return first is second
    if type(first) in ATOMS or isinstance(first, float | complex):
        return is_same(first, second)
    if isinstance(first, types.FunctionType):
        return same_function(first, second)
    return is_immutable(first) and bool(first == second)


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


def is_plain_object(value: Any) -> bool:
    """Whether a copy of its attributes is a copy of the object. Engines such as FSDP are not."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace:
        return True
    from_a_library = kind.__module__.partition(".")[0] in ("torch", "fxkit")
    has_attributes = hasattr(value, "__dict__") or hasattr(kind, "__slots__")
    return has_attributes and kind.__new__ is object.__new__ and not from_a_library
