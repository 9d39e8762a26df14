"""Compare and describe the values that are built into an operator, such as a module's settings."""

from __future__ import annotations

import re
import sys
import types
from typing import Any, NamedTuple

from fxkit._errors import FxkitError
from fxkit._state.equality import ATOMS, is_immutable, is_same
from fxkit._state.functions import same_function
from fxkit._stored import first_path, stored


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


# Pickle a class that a function has made, through a global that is of that class.
#
# A decorator may turn a function into a module of such a class, as that of `kernels` does with the
# rotary embeddings of transformers.


class _ClassOfGlobal(NamedTuple):
    module: str
    name: str

    def __reduce__(self) -> tuple[Any, ...]:
        return class_of_global, tuple(self)


def picklable_class(kind: type) -> Any:
    """The class itself, or something that unpickles as it."""
    if "<locals>" not in kind.__qualname__:
        return kind
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    names = (name for name, value in namespace.items() if type(value) is kind)
    return next((_ClassOfGlobal(kind.__module__, name) for name in names), kind)


@stored("class_of_global")
def class_of_global(module: str, name: str) -> type:
    """The class of a global variable."""
    if not hasattr(sys.modules.get(module), name):
        raise FxkitError(f"The file needs {module}.{name}. Run `import {module}` first.")
    return type(getattr(sys.modules[module], name))
