"""Trace the body of a pure box so that its nodes can stand in a graph which autograd has yet to see."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import (
    FakeTensorMode,
    tree_leaves,
    tree_map_only,
)
from fxkit._errors import first_line, without_warnings
from fxkit._lowering.calls import fetch_target
from fxkit._objects.dry_run import dry_run

aten = torch.ops.aten
#: A constant with more elements than this is not written out in a graph.
_LARGEST_CONSTANT = 4096


class MustStay(Exception):
    """A box cannot be opened. The message is the reason."""


def fresh_like(tensor: Tensor) -> Tensor:
    """A fake tensor that can be written to and differentiated without touching this one."""
    fresh = tensor.detach()
    if not tensor.requires_grad:
        return fresh
    with torch.enable_grad():
        fresh = fresh.requires_grad_()
        return fresh if tensor.is_leaf else _NoLeaf.apply(fresh)


class _NoLeaf(torch.autograd.Function):
    """Makes a tensor that is no leaf, and so may be written to, with the very same strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def trace_above_autograd(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, roots: Sequence[Any]
) -> fx.GraphModule:
    """The graph of ``function``, with each node's value noted as Dynamo notes it.

    ``roots`` lead to the Python state that the function can reach.

    Raises:
        MustStay: The graph would not do what the function does.
    """
    if not all(make_fx.is_plain_fake(v) for v in tree_leaves(inputs) if isinstance(v, Tensor)):
        raise MustStay("it is given a tensor subclass, or is called under torch.func")

    def fresh_inputs() -> list[Any]:
        with make_fx.running_on_fakes(mode):
            return list(tree_map_only(Tensor, fresh_like, inputs))

    try:
        with dry_run(*roots, on_fakes=True), without_warnings():
            with make_fx.ignoring_new_symbols(mode):
                module = make_fx.trace_on_fakes(function, fresh_inputs(), mode, pre_dispatch=True)
            _write_out_constants(module)
            with make_fx.running_on_fakes(mode):
                _NotingValues(module).run(*fresh_inputs())
    except MustStay:
        raise
    except Exception as error:  # Any body may fail on fake tensors. It still runs as an operator.
        raise MustStay(f"tracing its body fails ({first_line(error)})") from error
    return module


class _NotingValues(fx.Interpreter):
    """Gives each node the notes of Dynamo's nodes. Those of ``make_fx`` require no gradient."""

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        node.meta = {key: node.meta[key] for key in ("custom",) if key in node.meta}
        if node.target not in make_fx.MODE_SWITCHES:
            node.meta["example_value"] = value
        return value


def _write_out_constants(module: fx.GraphModule) -> None:
    """Turn the constant of ``torch.tensor([...])`` into that call again, as Dynamo has it.

    Any other constant is a tensor that the body found somewhere, and that may change.
    """
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = fetch_target(node)
        if not isinstance(value, Tensor):
            continue
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not is_literal or value.numel() > _LARGEST_CONSTANT:
            raise MustStay("its body reads a tensor that is none of its operands")
        for user in list(node.users):
            user.target, user.args = torch.tensor, (value.tolist(),)
            user.kwargs = {"dtype": value.dtype, "device": value.device}
        graph.erase_node(node)
