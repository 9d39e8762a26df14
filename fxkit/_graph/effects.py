"""Nodes with an effect, such as a print, which no tracer may open and no compiler may drop."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx

from fxkit._compat.tracing import is_in_dispatch_mode
from fxkit._stored import stored

F = TypeVar("F", bound=Callable[..., Any])

#: Holds the operators that stand for guards and prints under ``torch.compile`` and export.
LIBRARY = torch.library.Library("fxkit_runtime", "DEF")


def stays_a_node(function: F) -> F:
    """Keep the call whole when PyTorch's own tracer traces a generated graph again."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        for arg in args:
            if isinstance(arg, fx.Proxy):
                return arg.tracer.create_proxy("call_function", call, args, kwargs)
        return function(*args, **kwargs)

    return cast(F, call)


def has_effect(function: F) -> F:
    """Keep the call through dead-code elimination."""
    fx.node.has_side_effect(function)
    return function


def define_effect(schema: str, kernel: Callable[..., None]) -> Any:
    """An operator with no result, which no compiler may delete."""
    name = LIBRARY.define(schema, tags=[torch.Tag.cudagraph_unsafe])
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{LIBRARY.ns}::{name}", lambda *args: None, lib=LIBRARY)
    return has_effect(getattr(getattr(torch.ops, LIBRARY.ns), name).default)


# A node that prints.


_DTYPES = {"b": torch.bool, "i": torch.int64, "f": torch.float64}


def escape(text: str) -> str:
    """A template that stands for exactly this text."""
    return text.replace("{", "{{").replace("}", "}}")


@stored("print_text")
@has_effect
@stays_a_node
def print_text(template: str, *values: Any, stream: str = "stdout") -> None:
    """Write ``template.format(*values)`` to ``sys.stdout`` or ``sys.stderr``."""
    is_captured = torch.compiler.is_dynamo_compiling() or is_in_dispatch_mode()
    if not is_captured:
        getattr(sys, stream).write(template.format(*values))
        return
    kinds = "".join([_kind(value) for value in values])
    tensors = [_as_tensor(value, kind) for value, kind in zip(values, kinds, strict=True)]
    # An operator needs one tensor at least, for the dispatcher to find a kernel.
    print_op(template, tensors or [torch.empty(0)], kinds, stream)


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return "t"
    if isinstance(value, tuple):
        return "s"
    if isinstance(value, bool | torch.SymBool):
        return "b"
    return "i" if isinstance(value, int | torch.SymInt) else "f"


def _as_tensor(value: Any, kind: str) -> Tensor:
    if kind == "s":
        return torch.empty((0, *value))
    return value.detach() if kind == "t" else torch.scalar_tensor(value, dtype=_DTYPES[kind])


def _print(template: str, tensors: list[Tensor], kinds: str, stream: str) -> None:
    values = [
        tensor if kind == "t" else tensor.shape[1:] if kind == "s" else tensor.item()
        for tensor, kind in zip(tensors, kinds, strict=False)
    ]
    getattr(sys, stream).write(template.format(*values))


print_op = define_effect(
    "print(str template, Tensor[] values, str kinds, str stream) -> ()", _print
)
