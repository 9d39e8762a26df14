"""Mark a module with its box, and find the box of a module or a node."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import fx, nn

from fxkit._boxes.ops import Definition, operator_of
from fxkit._compat.modules import is_plain_call
from fxkit._stored import stored

if TYPE_CHECKING:
    from fxkit._boxes.box import Box

#: Where a marked instance keeps a ``forward`` that it had been given before.
OWN_FORWARD = "_fxkit_forward"
#: The attribute of a stand-in function that holds its code, and its box or the site that finds one.
MARK = "__fxkit_mark__"


def is_module_target(target: Any) -> bool:
    return isinstance(target, nn.Module) or (
        isinstance(target, type) and issubclass(target, nn.Module)
    )


def is_function_class(target: Any) -> bool:
    return isinstance(target, type) and issubclass(target, torch.autograd.Function)


def mark_on(function: Any) -> Any:
    """The box or site that a stand-in calls, or ``None`` for anything else."""
    if isinstance(function, functools.partial):
        return function.args[0] if function.func is _call_marked else None
    if not isinstance(function, types.FunctionType):
        return None
    # ``functools.wraps`` copies the attribute to wrappers, which are no marks themselves.
    code, mark = getattr(function, MARK, (None, None))
    return mark if function.__code__ is code else None


def unmarked(function: Any) -> Any:
    while (mark := mark_on(function)) is not None and not isinstance(function, functools.partial):
        function = mark.body
    return function


def stand_in(original: Any, mark: Callable[..., Any]) -> Callable[..., Any]:
    """A function that looks like ``original`` and calls a box or a site."""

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
    """What marks one module. A partial, unlike a closure, follows it through copies and pickles."""
    forward = functools.partial(_call_marked, mark, module)
    old = vars(module).get("forward")
    is_own = old is not None and mark_on(old) is None
    vars(forward)["__wrapped__"] = getattr(old, "__wrapped__", old) if old else module.forward
    return {"forward": forward, OWN_FORWARD: old} if is_own else {"forward": forward}


def box_of(thing: object) -> Box[..., Any] | None:
    """The box of a marked module or of a node, forward or backward. ``None`` if it has none.

    Example:
        >>> model = nn.Sequential(fxkit.wrap(nn.Linear(2, 2), name="docs::dense"))
        >>> fxkit.box_of(model[0])
        <Box docs::dense>
        >>> [fxkit.box_of(node) for node in fxkit.trace(model).graph.nodes]
        [None, <Box docs::dense>, None]
    """
    if isinstance(thing, nn.Module) and "forward" not in vars(thing):
        return _box_of_mark(mark_on(type(thing).forward))
    if isinstance(thing, fx.Node):
        return _box_of_node(thing)
    if operator := operator_of(thing):
        thing = operator.box
    if isinstance(thing, Definition):
        return cast("Box[..., Any]", thing)
    if isinstance(thing, nn.Module):
        mark = mark_on(vars(thing)["forward"])
        found = _box_of_mark(mark)
        return found if found or mark is None or OWN_FORWARD in vars(thing) else box_of(type(thing))
    if is_module_target(thing):
        return _box_of_mark(mark_on(cast("Any", thing).forward))
    return None


def _box_of_mark(mark: Any) -> Box[..., Any] | None:
    if mark is None:
        return None
    return box_of(mark if isinstance(mark, Definition) else mark.box())


def _box_of_node(node: fx.Node) -> Box[..., Any] | None:
    if node.op == "call_module":
        owner = node.graph.owning_module
        found = node.meta.get("fxkit_box") or (
            owner and box_of(owner.get_submodule(str(node.target)))
        )
        return found or None
    # Higher-order operators, such as the one that orders effects, take theirs as an argument.
    wrapped = (one for one in node.args[:2] if operator_of(one))
    target = getattr(node.target, "__func__", node.target)
    candidates = (target, *wrapped) if node.op == "call_function" else ()
    return next(
        filter(None, (box_of(one) for one in candidates if not isinstance(one, type))), None
    )


def is_whole_call(box: Box[..., Any], module: nn.Module, tracer: Any) -> bool:
    """Whether a ``call_module`` node would do exactly what this call of ``forward`` does."""
    is_current = tracer.submodule_paths.get(module) == tracer.scope.module_path
    return is_current and box_of(module) is box and is_plain_call(module)
