"""Fake arguments to trace a body with, and the checks that say for which real ones it holds.

A trace is right only for arguments that take the same path. For ``box(x)`` in a graph where ``x``
has the shape ``(s0, 8)``, the example has the shape ``(n0, 8)``, with a symbol of its own so that
tracing adds no guard to that graph. If the body then asks whether ``n0 > 4``, its graph gets::

    aten._assert_scalar(aten.sym_size(x, 0) > 4, "...")

A graph from AOTAutograd, export or Dynamo vouches for dtypes and static sizes itself. A lowered
module takes any input, so there every size is symbolic, and the rest is checked too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._boxes.ops.infer.metadata import layout_of
from fxkit._compat import shapes
from fxkit._compat.aot import make_fx
from fxkit._lowering.calls import (
    OPERAND_SKETCHES,
    OperatorCall,
    fetch_target,
    has_noted_value,
    noted_value,
)

#: Computes a number from the proxies of a body's placeholders.
Read = Callable[[list[fx.Proxy]], Any]
aten = torch.ops.aten


def example_args(node: fx.Node, call: OperatorCall) -> list[Any] | None:
    """A value like each argument of the call, or ``None`` if the graph does not know them.

    The tensors are fake, except for those that the graph reads from its module.
    """
    if sketches := node.meta.get(OPERAND_SKETCHES):
        with shapes.Sandbox().mode:
            sketched = [sketch.make() for sketch in sketches]
        return [
            fetch_target(arg) if isinstance(arg, fx.Node) and arg.op == "get_attr" else example
            for arg, example in zip(call.args, sketched, strict=True)
        ]
    if all(arg.op == "get_attr" or has_noted_value(arg) for arg in node.all_input_nodes):
        return list(fx.map_arg(call.args, example_of))
    return None


def example_of(node: fx.Node) -> Any:
    """The value that is noted on a node, or the attribute that it reads."""
    return noted_value(node) if has_noted_value(node) else fetch_target(node)


class SymbolicInputs:
    """Makes the inputs for one trace, and afterwards writes what it assumed into the graph."""

    def __init__(self, *, takes_any_input: bool) -> None:
        self._sandbox = shapes.Sandbox()
        self.mode = self._sandbox.mode
        self._takes_any_input = takes_any_input
        #: The symbols made so far, and how to read the value of each from the arguments.
        self._symbols: list[tuple[Any, Read]] = []
        #: The symbol for each symbolic size of the node's own graph.
        self._by_expression: dict[Any, Any] = {}
        #: The numbers that the trace takes for constants although the graph supplies them.
        self._fixed: list[tuple[Read, Any]] = []
        self._dtypes: dict[int, tuple[torch.dtype, torch.device]] = {}

    def input_for(self, position: int, example: Any) -> Any:
        """The value to trace with, for the argument at ``position`` that a node supplies."""
        with make_fx.ignoring_new_symbols(self.mode):  # No node of the trace computes an input.
            if isinstance(example, Tensor):
                return self._tensor(position, example)
            return self._number(example, lambda inputs: inputs[position])

    def _tensor(self, position: int, example: Tensor) -> Tensor:
        def reader(op: Any, dim: int) -> Read:
            return lambda inputs: op(inputs[position], dim)

        sizes = [self._number(n, reader(aten.sym_size.int, d)) for d, n in enumerate(example.shape)]
        options: dict[str, Any] = {"dtype": example.dtype, "device": example.device}
        order, is_dense = layout_of(example)
        if self._takes_any_input:
            self._dtypes[position] = example.dtype, example.device
            self._fixed.append((lambda inputs: aten.dim.default(inputs[position]), example.ndim))
        with self.mode:
            if is_dense or self._takes_any_input:
                return torch.empty_permuted(sizes, order or [*range(example.ndim)], **options)
            strides = enumerate(example.stride())
            symbolic = [self._number(n, reader(aten.sym_stride.int, d)) for d, n in strides]
            return torch.empty_strided(sizes, symbolic, **options)

    def _number(self, example: Any, read: Read) -> Any:
        expression, hint = shapes.expression(example), shapes.hint(example)
        is_symbolic = shapes.is_formula(expression)
        if not (is_symbolic or self._takes_any_input):
            return expression
        if is_symbolic and expression in self._by_expression:
            return self._by_expression[expression]
        if isinstance(example, float | torch.SymFloat):
            number = shapes.unknown_number(self.mode, "float")
        elif hint is None:
            kind = "bool" if isinstance(example, torch.SymBool) else "SymInt"
            number = shapes.unknown_number(self.mode, kind)
        elif isinstance(example, bool | torch.SymBool) or hint < 2:  # Symbolic sizes start at 2.
            number = bool(hint) if isinstance(example, bool | torch.SymBool) else int(hint)
            self._fixed.append((read, number))
        else:
            number = self._sandbox.size(len(self._symbols), int(hint))
            self._symbols.append((shapes.variable(len(self._symbols)), read))
        if is_symbolic:
            self._by_expression[expression] = number
        return number

    def add_checks(self, graph: fx.Graph, box_name: str) -> None:
        """Begin a traced graph with assertions of all that the trace assumed."""
        placeholders = graph.find_nodes(op="placeholder")
        tracer = fx.proxy.GraphAppendingTracer(graph)
        inputs = [fx.Proxy(node, tracer) for node in placeholders]
        message = f"The body of {box_name} was traced for other sizes, modes or numbers."
        with graph.inserting_before(next(n for n in graph.nodes if n.op != "placeholder")):
            for position, (dtype, device) in self._dtypes.items():
                expected: dict[str, Any] = {"dtype": dtype, "device": device}
                graph.call_function(
                    make_fx.assert_tensor_metadata, (placeholders[position],), expected
                )
            checks = [read(inputs) == value for read, value in self._fixed]
            conditions = self._sandbox.conditions()
            used = set().union(*(condition.free_symbols for condition in conditions))
            values = {symbol: read(inputs) for symbol, read in self._symbols if symbol in used}
            checks += [shapes.evaluate(c, values) for c in conditions if c.free_symbols]
            for check in checks:
                graph.call_function(make_fx.assert_scalar, (check.node, message))
