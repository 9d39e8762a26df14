"""Make a box for any kind of target, and find the box of a module, a node or an operator.

A pickled box holds one of the functions that make a box as its recipe.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.stand_ins import (
    OWN_FORWARD,
    definition_of,
    is_function_class,
    is_module_target,
    mark_on,
    unmarked,
)
from fxkit._errors import FxkitError
from fxkit._operators.operator import operator_of
from fxkit._operators.signature import call_module
from fxkit._state.functions import rebound
from fxkit._stored import stored


@stored("Apply")
@dataclass(frozen=True)
class Apply:
    """The ``apply`` of an ``autograd.Function``, whatever has been put in its place since."""

    kind: Any

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for base in self.kind.__mro__:
            found = vars(base).get("apply")
            if site := mark_on(getattr(found, "__func__", None)):
                found = site.replaced
            if found is not None:
                return found.__get__(None, self.kind)(*args, **kwargs)


@stored("call_own_forward")
def call_own_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """The body for a module that has been given a ``forward`` of its own."""
    return vars(module).get(OWN_FORWARD, module.forward)(*args, **kwargs)


@stored("function_box")
def function_box(target: Any, options: dict[str, Any]) -> Box[..., Any]:
    """A box for any callable that is no module."""
    if is_function_class(owner := getattr(target, "__self__", None)) and target.__name__ == "apply":
        target = owner
    body = Apply(target) if is_function_class(target) else unmarked(target)
    if isinstance(body, types.FunctionType):
        body = rebound(body, {})  # A registry may swap the code of the original.
    plain = inspect.unwrap(body) if isinstance(body, types.FunctionType) else body
    if inspect.isgeneratorfunction(plain) or inspect.iscoroutinefunction(plain):
        raise FxkitError(
            f"{target.__name__} cannot be a box: it must return its result, not yield it."
        )
    box = Box(body, target, options)
    box.recipe = function_box, target
    return box


@stored("module_box")
def module_box(kind: type[nn.Module], body: Any, options: dict[str, Any]) -> Box[..., Any]:
    """A box for modules of a class. ``body`` is ``None`` for the class's ``forward``."""
    if body is None and kind.forward is nn.Module.forward:
        raise FxkitError(
            f"{kind.__name__} has no forward, so it cannot be a box. Box the modules inside it."
        )
    box = Box(body or unmarked(kind.forward), kind, options, is_module=True)
    box.recipe = module_box, kind, body
    return box


def new_box(target: Any, options: dict[str, Any]) -> Box[..., Any]:
    """A box for a target, which is left as it is."""
    if not is_module_target(target):
        return function_box(target, options)
    if isinstance(target, type):
        return module_box(target, None, options)
    state = vars(target)
    has_own = OWN_FORWARD in state or ("forward" in state and mark_on(state["forward"]) is None)
    return module_box(type(target), call_own_forward if has_own else None, options)


def box_in_namespace(target: Callable[..., Any], namespace: str, **options: Any) -> Box[..., Any]:
    """A box for something whose own path is private, and so would make a poor namespace.

    With ``name=``, loading would take any box of that name for this one.
    """
    box = new_box(target, options)
    box.name = f"{namespace}::{box.name.partition('::')[2]}"
    return box


def whole_call_box(module: nn.Module, inner: Box[..., Any] | None) -> Box[..., Any]:
    """A box around a module's hooks and its ``forward``, which may be a box too."""
    return module_box(type(module), call_module, inner.options if inner else {})


# Find the box of a module, a node or an operator.


def box_of(thing: object) -> Box[..., Any] | None:
    """The box of a marked module or of a node, forward or backward. ``None`` if it has none.

    Example:
        >>> model = nn.Sequential(fxkit.wrap(nn.Linear(2, 2), name="docs::dense"))
        >>> fxkit.box_of(model[0])
        <Box docs::dense>
        >>> [fxkit.box_of(node) for node in fxkit.trace(model).graph.nodes]
        [None, <Box docs::dense>, None]
    """
    if isinstance(thing, fx.Node):
        return _box_of_node(thing)
    if is_module_target(thing):
        thing = definition_of(cast("nn.Module", thing))
    elif operator := operator_of(thing):
        thing = operator.box
    return thing if isinstance(thing, Box) else None


def _box_of_node(node: fx.Node) -> Box[..., Any] | None:
    if node.op == "call_module":
        if noted := node.meta.get("fxkit_box"):
            return box_of(noted)
        owner = node.graph.owning_module
        return None if owner is None else box_of(owner.get_submodule(str(node.target)))
    if node.op != "call_function":
        return None
    target = getattr(node.target, "__func__", node.target)
    if not isinstance(target, type) and (box := box_of(target)):
        return box
    # Higher-order operators, such as the one that orders effects, take theirs as an argument.
    return next((box_of(arg) for arg in node.args[:2] if operator_of(arg)), None)
