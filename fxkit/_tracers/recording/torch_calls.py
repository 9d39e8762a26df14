"""Spell a call that reaches ``__torch_function__`` as a node, as symbolic tracing would.

``x + 1`` and ``x.add(1)`` both arrive as ``Tensor.add``, and ``x.T`` as the ``__get__`` of a
descriptor. They become ``operator.add(x, 1)``, the method ``x.add(1)`` and ``getattr(x, "T")``.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from types import FrameType
from typing import Any, NamedTuple

from fxkit._compat.cpython import questions
from fxkit._compat.tracing import is_mutating_operator
from fxkit._graph import runtime

#: The names in ``operator`` of Python's binary operators, each of which has a form like ``+=``.
BINARY_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul"),
    *("lshift", "rshift", "and_", "or_", "xor"),
)
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
#: The functions behind ``+=`` and its kin, by their names.
AUGMENTED = {
    name: getattr(operator, name) for name in (f"i{name.rstrip('_')}" for name in BINARY_OPERATORS)
}
SEEDING = "A graph cannot replay the seeding of this generator."

_OPERATORS = frozenset(
    {*BINARY_OPERATORS, *COMPARISONS, *AUGMENTED, "neg", "pos", "invert", "getitem", "setitem"}
)
#: Where a tensor's method has another name than Python's operator.
_OPERATOR_NAMES = {
    "div": "truediv",
    "idiv": "itruediv",
    "remainder": "mod",
    "iremainder": "imod",
    "positive": "pos",
    "bitwise_not": "invert",
    "and": "and_",
    "or": "or_",
}


class Call(NamedTuple):
    """The parts of a node, and the plain name of what it calls or reads."""

    op: str
    target: Any
    name: str
    args: tuple[Any, ...]


def split_call(func: Any, args: Sequence[Any], caller: FrameType | None) -> Call:
    """The node for a call. ``caller`` tells ``a + b`` from ``a.add(b)``, if it is given."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        if name == "__get__":
            return Call("call_function", getattr, attribute, (args[0], attribute))
        return Call("call_function", runtime.store, name, (args[0], attribute, args[1]))
    if not getattr(func, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return Call("call_function", func, name, tuple(args))
    found = _as_operator(name)
    if found and (name.startswith("__") or (caller is not None and _is_operator(caller))):
        function, is_swapped = found
        return Call("call_function", function, name, tuple(args[::-1] if is_swapped else args))
    return Call("call_method", name, name, tuple(args))


@functools.cache
def _as_operator(method: str) -> tuple[Callable[..., Any], bool] | None:
    """The function of ``operator`` behind a method, and whether its operands are swapped."""
    is_special, name = method.startswith("__"), method.strip("_")
    if not is_special and method.endswith("_"):
        name = f"i{name}"
    if (plain := _OPERATOR_NAMES.get(name, name)) in _OPERATORS:
        return getattr(operator, plain), False
    reflected = _OPERATOR_NAMES.get(name[1:], name[1:])
    if is_special and name.startswith("r") and reflected in _OPERATORS:
        return getattr(operator, reflected), True
    return None


def _is_operator(frame: FrameType) -> bool:
    while frame.f_back and frame.f_code.co_filename.endswith(("overrides.py", "_tensor.py")):
        frame = frame.f_back  # Some of a tensor's operators are written in Python.
    return questions.is_at_operator(frame)


def name_of(target: Any) -> str:
    """The name of a node's function or method."""
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def writes_in_place(target: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether PyTorch's conventions say that a call writes: ``add_``, ``+=``, ``out=``."""
    name = name_of(target)
    if name.endswith("__"):
        return name.strip("_") in (*AUGMENTED, "setitem")
    if name.endswith("_"):
        return name not in ("and_", "or_", "is_", "not_")
    if kwargs and (kwargs.get("inplace") is True or kwargs.get("out") is not None):
        return True
    return (
        target is operator.setitem or target is AUGMENTED.get(name) or is_mutating_operator(target)
    )
