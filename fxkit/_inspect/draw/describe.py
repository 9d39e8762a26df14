"""The words for a node in a picture."""

from __future__ import annotations

import itertools
import operator
from typing import Any

import torch
from torch import fx

from fxkit._boxes.ops.operator import operator_of
from fxkit._boxes.sketch import SKETCH, TreeSketch
from fxkit._graph.runtime import pick, run_checkpointed

TIMES = "\N{MULTIPLICATION SIGN}"
#: From this many on, the parameters and buffers of one call are drawn as one.
MANY = 4
#: The entries of ``node.meta`` that may give a shape, the most exact first.
_VALUE_KEYS = ("val", "example_value", SKETCH, "tensor_meta")


def shape_of(node: fx.Node) -> str:
    """The shape of the node's value, if whoever made the graph noted it."""
    return shape_text(next((node.meta[key] for key in _VALUE_KEYS if key in node.meta), None))


def shape_text(value: Any) -> str:
    """The sizes of a tensor or a sketch, and its dtype unless that is ``float32``."""
    if isinstance(value, TreeSketch):
        value = value.leaves[0] if len(value.leaves) == 1 else None
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return ""
    sizes = TIMES.join(map(str, value.shape)) or "scalar"
    return sizes if value.dtype is torch.float32 else f"{sizes} {_short(value.dtype)}"


def summary_of(names: list[str]) -> str:
    """One name for many parameters or buffers: the module that they have in common."""
    parts = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = [part[0] for part in itertools.takewhile(lambda part: len(set(part)) == 1, parts)]
    return ".".join([*shared, "*"])


def title_of(node: fx.Node) -> str:
    """What the node calls, without its namespace or overload."""
    if node.op == "call_module" and (owner := node.graph.owning_module) is not None:
        return type(owner.get_submodule(str(node.target))).__name__
    if isinstance(node.target, str):
        return node.target
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if isinstance(owner := getattr(target, "__self__", None), type):
        return owner.__name__
    return str(getattr(target, "__name__", type(target).__name__))


def constants_of(node: fx.Node) -> str:
    """The arguments that are no edges."""
    args = node.args
    defined = operator_of(node.target)
    if defined and defined.is_backward and defined.gradient and defined.gradient.style == "taped":
        args = args[:-1]  # It is for the residual, and means nothing to a reader.
    positional = [_short(value) for value in args if _is_shown(value)]
    named = [f"{key}={_short(value)}" for key, value in node.kwargs.items() if _is_shown(value)]
    return ", ".join(positional + named)


def _is_shown(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_shown, value))
    return isinstance(value, int | float | str | slice | torch.dtype | type(...))


def _short(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_short, value))}]"
    if isinstance(value, slice):
        bounds = [value.start, value.stop]
        if value.step is not None:
            bounds.append(value.step)
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return f"{value:.4g}" if isinstance(value, float) else str(value).removeprefix("torch.")


def modules_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """The modules whose calls made the node, outermost first: the call, the path and the class."""
    found = []
    for call, (path, kind) in (node.meta.get("nn_module_stack") or {}).items():
        is_the_node = node.op == "call_module" and path == node.target
        if path not in ("", "L['self']") and not is_the_node:
            name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
            found.append((call, path.removeprefix("L['self']."), name))
    return found


def is_unpacking(node: fx.Node) -> bool:
    """Whether the node only takes one of the results of a call that has several."""
    if node.target is not operator.getitem or not isinstance(node.args[1], int):
        return False
    source = node.args[0]
    if not isinstance(source, fx.Node) or not source.op.startswith("call_") or not node.users:
        return False
    is_known = any(key in source.meta for key in _VALUE_KEYS)
    return (is_known and not _is_tensor(source)) or source.target in (pick, run_checkpointed)


def _is_tensor(node: fx.Node) -> bool:
    return any(hasattr(node.meta.get(key), "dtype") for key in _VALUE_KEYS)
