"""Find the box of a module, a node or an operator."""

from __future__ import annotations

from typing import Any, cast

from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.ops.operator import operator_of
from fxkit._boxes.stand_ins import definition_of, is_module_target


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
