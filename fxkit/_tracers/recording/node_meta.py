"""What tracers note in ``node.meta``, and how they compare the arguments of nodes."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

from torch import fx

#: The modes and checkpoints that a node runs in, outermost first. It is removed at the end.
CONTEXTS = "fxkit_contexts"
#: Marks the tracer's own nodes, such as sizes, which go if unused. It is removed at the end.
HELPER = "fxkit_helper"
#: Marks calls that matter even if their result is unused. It is removed at the end.
EFFECT = "fxkit_effect"
#: The box of the module that a ``call_module`` node calls.
BOX = "fxkit_box"

#: One entry of ``meta[CONTEXTS]``: the arguments of ``runtime.enter_mode``, such as
#: ``("grad", False)``, or ``(CHECKPOINT, number, options)``.
Context = tuple[Any, ...]
CHECKPOINT = "checkpoint"


def drop_unused_helpers(nodes: list[fx.Node]) -> list[fx.Node]:
    """Erase the helper nodes that nothing uses, and return the nodes that are left."""
    kept = []
    for node in reversed(nodes):
        if not node.users and HELPER in node.meta:
            node.graph.erase_node(node)
        else:
            kept.append(node)
    return kept[::-1]


def leaves_of(value: Any) -> list[Any]:
    """Everything inside tuples, lists, dicts and slices, the containers that nodes can hold."""
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def constant_key(value: Any) -> Hashable:
    """A key that tells ``1`` from ``1.0`` and ``True``, and finds NaN equal to itself."""
    return (type(value), repr(value))


def type_key(value: Any) -> Hashable:
    """A key that is the same for all values of one type."""
    return id(type(value))


def arguments_key(
    value: Any,
    of_node: Callable[[fx.Node], Hashable] = lambda node: node,
    of_constant: Callable[[Any], Hashable] = constant_key,
) -> Hashable:
    """A hashable form of a node's arguments, with a key for each node and each constant in them."""
    if isinstance(value, fx.Node):
        return of_node(value)
    if isinstance(value, tuple | list):
        items = [arguments_key(item, of_node, of_constant) for item in value]
        return isinstance(value, list), *items
    if isinstance(value, dict):
        return "dict", *value, arguments_key(list(value.values()), of_node, of_constant)
    if isinstance(value, slice):
        return "slice", arguments_key((value.start, value.stop, value.step), of_node, of_constant)
    return of_constant(value)
