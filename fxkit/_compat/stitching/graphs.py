"""Read the graphs that Dynamo hands to a backend."""

from __future__ import annotations

import traceback
import types
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.utils import get_traced_code

#: What Dynamo's graphs call to switch gradients on and off.
SET_GRAD_ENABLED = torch._C._set_grad_enabled


def break_of(module: fx.GraphModule) -> tuple[str, list[traceback.FrameSummary]] | None:
    """Why Dynamo ended this graph and where, unless it ran to the end of its function."""
    reason: Any = module.compile_subgraph_reason
    return (reason.reason, reason.user_stack) if reason.graph_break else None


def code_being_compiled() -> list[types.CodeType]:
    """In a backend: the code of the frame and of each call that Dynamo inlined into it."""
    return get_traced_code() or []


def example_of(node: fx.Node) -> Any:
    """The fake tensor or symbolic number that Dynamo had for a node."""
    return node.meta.get("example_value")


def has_symbolic_shape(example: object) -> bool:
    """Whether a fake tensor stands for tensors of more than one shape."""
    return isinstance(example, Tensor) and not all(type(size) is int for size in example.shape)


def follows_from_sizes(example: object) -> bool:
    """Whether a symbolic integer is computed from the sizes of inputs, and not from values."""
    return isinstance(example, torch.SymInt) and example.node.hint is not None


def is_checkpoint(node: fx.Node) -> bool:
    """Whether the node calls a subgraph that the model had in ``torch.utils.checkpoint``."""
    return getattr(node.target, "__name__", "") == "tag_activation_checkpoint"


def keeps_backward(node: fx.Node) -> bool:
    """Whether this is the call of an ``autograd.Function`` that Dynamo did not just inline."""
    return getattr(node.target, "__name__", "") == "autograd_function_apply"


def read_sizes_from_tensors(module: fx.GraphModule) -> None:
    """Make a graph read each size from the tensor that has it, if it takes that tensor.

    Dynamo passes symbolic sizes as arguments of their own. Those are unused afterwards::

        def forward(s0, x): return x.view(s0, -1)
        def forward(s0, x): return x.view(x.size(0), -1)
    """
    graph = module.graph
    placeholders = graph.find_nodes(op="placeholder")
    holders: dict[Any, tuple[fx.Node, int]] = {}
    for node in placeholders:
        for dim, size in enumerate(getattr(example_of(node), "shape", ())):
            if isinstance(size, torch.SymInt):
                holders.setdefault(size.node.expr, (node, dim))
    first_call = next(node for node in graph.nodes if node.op != "placeholder")
    for node in placeholders:
        size = example_of(node)
        if isinstance(size, torch.SymInt) and node.users and size.node.expr in holders:
            with graph.inserting_before(first_call):
                read = graph.call_method("size", holders[size.node.expr])
            read.meta["example_value"] = size
            node.replace_all_uses_with(read)
    module.recompile()
