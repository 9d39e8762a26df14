"""What makes a function fit to be the target of a node."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import fx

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
