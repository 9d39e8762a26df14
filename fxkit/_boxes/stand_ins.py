"""Functions that stand where a ``forward`` or an ``apply`` was, and call a box in its place.

A module stays an instance of its class when it becomes a box. Only its ``forward`` is replaced, on
the class or on the instance. What the stand-in calls is its mark: the box itself after ``wrap``, or
a ``Site``, which finds the box, while a registry is at work.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from fxkit._operators.definition import Definition
from fxkit._stored import stored

#: Where a marked instance keeps a ``forward`` that it had been given before.
OWN_FORWARD = "_fxkit_forward"
#: The attribute of a stand-in function that holds its code and its mark.
MARK = "__fxkit_mark__"


def is_module_target(target: Any) -> bool:
    """Whether it is a module or a class of modules."""
    return issubclass(target if isinstance(target, type) else type(target), nn.Module)


def is_function_class(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, torch.autograd.Function)


def stand_in(original: Any, mark: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks like ``original`` and calls the mark."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return mark(*args, **kwargs)

    # Dynamo counts recompilations by code object, so each gets its own.
    call.__code__ = call.__code__.replace(co_name=getattr(original, "__name__", "call"))
    functools.update_wrapper(call, original, updated=())
    setattr(call, MARK, (call.__code__, mark))
    return call


@stored("_call_marked")
def _call_marked(mark: Any, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return mark(module, *args, **kwargs)


def instance_attributes(module: nn.Module, mark: Callable[..., Any]) -> dict[str, Any]:
    """The attributes that mark one module.

    Its stand-in is a partial, which unlike a closure follows it through copies and pickles.
    """
    forward = functools.partial(_call_marked, mark, module)
    old = vars(module).get("forward")
    vars(forward)["__wrapped__"] = getattr(old, "__wrapped__", old) if old else module.forward
    if isinstance(module, fx.GraphModule):
        # Dynamo files its notes on a graph module under `forward.__code__`. Any key will do.
        vars(forward)["__code__"] = _call_marked
    if old is not None and mark_on(old) is None:
        return {"forward": forward, OWN_FORWARD: old}
    return {"forward": forward}


def mark_on(function: Any) -> Any:
    """The box or site that a stand-in calls, or ``None`` for anything else."""
    if isinstance(function, functools.partial):
        return function.args[0] if function.func is _call_marked else None
    if not isinstance(function, types.FunctionType):
        return None
    # ``functools.wraps`` copies the attribute to wrappers, which are no stand-ins themselves.
    code, mark = getattr(function, MARK, (None, None))
    return mark if function.__code__ is code else None


def unmarked(function: Any) -> Any:
    """The function that a stand-in has replaced, or any other function itself."""
    while (mark := mark_on(function)) is not None and not isinstance(function, functools.partial):
        function = mark.body
    return function


def definition_of(module: nn.Module | type[nn.Module]) -> Definition | None:
    """The box that the ``forward`` of a module, or of a class of modules, calls in this thread."""
    if isinstance(module, type):
        # A class of TorchScript's has no `forward` but on its instances.
        return _box_behind(mark_on(getattr(module, "forward", None)))
    if "forward" not in vars(module):
        return definition_of(type(module))
    mark = mark_on(vars(module)["forward"])
    # A site with no box in this thread calls the forward of the class, which may have one.
    falls_through = mark is not None and OWN_FORWARD not in vars(module)
    return _box_behind(mark) or (definition_of(type(module)) if falls_through else None)


def _box_behind(mark: Any) -> Definition | None:
    return mark if mark is None or isinstance(mark, Definition) else mark.box()
