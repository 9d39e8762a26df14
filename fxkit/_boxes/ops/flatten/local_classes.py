"""Pickle a class that a function has made, through a global that is of that class.

A decorator may turn a function into a module of such a class, as that of ``kernels`` does with the
rotary embeddings of transformers.
"""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

from fxkit._errors import FxkitError
from fxkit._stored import stored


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
