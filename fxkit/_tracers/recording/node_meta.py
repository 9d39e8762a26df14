"""What tracers note on nodes, and what they can tell from a node's call."""

from __future__ import annotations

import operator
from typing import Any

from torch import fx

from fxkit._compat.tracing import is_mutating_operator

#: The modes and checkpoints that a node runs in, outermost first. It is removed at the end.
CONTEXTS = "fxkit_contexts"
#: Set on the tracer's own nodes, such as sizes, which go if unused. It is removed at the end.
HELPER = "fxkit_helper"
#: Set on calls that matter even if their result is unused. It is removed at the end.
EFFECT = "fxkit_effect"
SKETCH = "fxkit_sketch"
BOX = "fxkit_box"


def words(text: str) -> frozenset[str]:
    return frozenset(text.split())


AUGMENTED = {
    f"i{name}": getattr(operator, f"i{name}")
    for name in words("add sub mul truediv floordiv mod pow matmul and or xor lshift rshift")
}
_WRITERS = frozenset({*AUGMENTED.values(), operator.setitem})


def name_of(target: Any) -> str:
    return target if isinstance(target, str) else getattr(target, "__name__", "")


def writes_in_place(target: Any, kwargs: Any) -> bool:
    name = name_of(target)
    if name.endswith("__"):
        return name.strip("_") in (*AUGMENTED, "setitem")
    if name.endswith("_"):
        return name not in ("and_", "or_", "is_", "not_")
    if kwargs and (kwargs.get("inplace") is True or kwargs.get("out") is not None):
        return True
    return target in _WRITERS or is_mutating_operator(target)


def updates_statistics(name: str) -> bool:
    """Whether the call may write to arguments after its first, though nothing says so."""
    return name.endswith(("batch_norm", "instance_norm"))


def drop_unused_helpers(nodes: list[fx.Node]) -> list[fx.Node]:
    """Erase them, and return the nodes that are left."""
    kept = []
    for node in reversed(nodes):
        if not node.users and HELPER in node.meta:
            node.graph.erase_node(node)
        else:
            kept.append(node)
    return kept[::-1]


def leaves_of(value: Any) -> list[Any]:
    """Everything inside tuples, lists, dicts and slices."""
    found: list[Any] = []
    fx.node.map_aggregate(value, found.append)
    return found


def frozen(value: Any, leaf: Any) -> Any:
    """A hashable picture of a node's arguments, with ``leaf`` applied to what is no container."""
    if isinstance(value, tuple | list):
        return (isinstance(value, list), *[frozen(item, leaf) for item in value])
    if isinstance(value, dict):
        return ("dict", *[(key, frozen(item, leaf)) for key, item in value.items()])
    if isinstance(value, slice):
        return ("slice", frozen((value.start, value.stop, value.step), leaf))
    return leaf(value)


def constant_key(value: Any) -> Any:
    """Unlike ``==``, it tells 1 from 1.0 and ``True``, and finds NaN equal to itself."""
    return type(value), repr(value)
