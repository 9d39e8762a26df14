"""``fxkit.body``: trace what an operator computes into functional ATen operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops import Definition
from fxkit._compat.aot import make_fx
from fxkit._compat.aot.recurrent import training_recurrent_layers
from fxkit._compat.dispatch import outside_capture, schema_of
from fxkit._errors import FxkitError, LoweringError
from fxkit._graph.module import GraphModule
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.bodies.examples import SymbolicInputs, example_args
from fxkit._lowering.bodies.inlining import inline
from fxkit._lowering.bodies.python import python_body, traced_residual, why_untraceable
from fxkit._lowering.calls import OPERAND_SKETCHES, OperatorCall, operator_call
from fxkit._objects.dry_run import dry_run
from fxkit._objects.thread import thread_state

aten = torch.ops.aten
#: Says which of the boxes inside a body are replaced by their own bodies.
Chosen = Callable[[Definition], bool]


class Untraceable(LoweringError):
    """A body that no graph can hold. Each caller words the error for its own users."""

    def __init__(self, box: Definition, reason: str) -> None:
        super().__init__(f"Box {box.name} has no graph: {reason}.")
        self.box, self.reason = box, reason


def body(node: fx.Node) -> fx.GraphModule:
    """What a box's operator computes, as a graph of ATen operators that takes the node's arguments.

    It serves forward, training and backward nodes, so a runtime without Python can fall back on it
    for the boxes that it does not know. Boxes inside the body are replaced too. It lies below
    autograd, like the operator's kernel: for a gradient, take the body of the backward node.

    Raises:
        LoweringError: The body has effects or needs real values, or the node is no operator.

    Example:
        >>> program = torch.export.export(nn.Sequential(fxkit.wrap(nn.SiLU())), (torch.ones(2),))
        >>> node = next(node for node in program.graph.nodes if fxkit.box_of(node))
        >>> [inner.name for inner in fxkit.body(node).graph.nodes]
        ['input_1', 'silu', 'output']
    """
    if not isinstance(node, fx.Node):
        raise FxkitError(
            f"body() takes one fx.Node, not a {type(node).__name__}. "
            "Loop over `module.graph.nodes`."
        )
    call = operator_call(node)
    if call is None and (box_of(node) is not None or OPAQUE in tags(node)):
        raise LoweringError(f"The node {node.name} is no operator yet. Call fxkit.lower first.")
    if call is None:
        raise LoweringError(
            f"The node {node.name} calls no box, so it has no body. "
            "Test with fxkit.box_of(node) first."
        )
    try:
        return _taking_the_nodes_arguments(aten_body(node, lambda box: True), call)
    except Untraceable as error:
        problem = f"has no body to give: {error.reason}. Implement its operator instead."
        raise error.box.error(problem, error.__cause__) from error.__cause__


def aten_body(node: fx.Node, chosen: Chosen) -> fx.GraphModule:
    """The body of an operator's node, with a placeholder for each of its unpacked arguments.

    Raises:
        Untraceable: There is no such graph.
    """
    call = operator_call(node)
    assert call is not None
    box, examples = call.operator.box, example_args(node, call)
    operands = examples and OperatorCall(call.operator, examples).operands
    if reason := why_untraceable(call.operator, operands) or _why_no_second_run(call):
        raise Untraceable(box, reason)
    if examples is None:
        raise Untraceable(box, "the shapes of its operands are unknown. Lower with an example")
    if node.target is not call.operator.op:
        raise Untraceable(box, f"its operator is inside {node.target}")

    inputs = SymbolicInputs(takes_any_input=bool(node.meta.get(OPERAND_SKETCHES)))

    def is_traced_through(inner: Definition) -> bool:
        # A box with a backward of its own must become operators first, or autograd would skip that.
        return chosen(inner) and inner.backward is None and not inner.effects

    try:
        with (
            outside_capture(),
            dry_run(box.body, box.backward, on_fakes=True),
            thread_state(tracer=None, dissolves=is_traced_through),
            training_recurrent_layers(),
            torch.no_grad(),
        ):
            module = _traced(call, examples, inputs)
    except Exception as error:
        summary = str(error).strip().partition("\n")[0]
        raise Untraceable(box, f"tracing it fails ({type(error).__name__}: {summary})") from error

    for inner in list(module.graph.nodes):
        if (inner_call := operator_call(inner)) and chosen(inner_call.operator.box):
            inline(inner, aten_body(inner, chosen), inner_call.args)
    if node.meta.get(OPERAND_SKETCHES):
        _accept_any_strides(module.graph)
    inputs.add_checks(module.graph, box.name)
    module.recompile()
    return module


def _why_no_second_run(call: OperatorCall) -> str | None:
    """A derived backward runs the body again, for which it needs the operands as they were."""
    gradient = call.operator.gradient
    if not (call.operator.is_backward and gradient and gradient.style == "taped"):
        return None
    is_intact = call.args[-1]
    if is_intact or gradient.forward.written:  # The residual has the operands of a box that writes.
        return None
    return "its arguments are changed in place after the call, so its backward cannot run it again"


def _traced(call: OperatorCall, examples: Sequence[Any], inputs: SymbolicInputs) -> fx.GraphModule:
    args = [
        inputs.input_for(position, example) if isinstance(arg, fx.Node) else arg
        for position, (arg, example) in enumerate(zip(call.args, examples, strict=True))
    ]
    with make_fx.running_on_fakes(inputs.mode):
        if (residual := traced_residual(call.operator, args)) is not None:
            args[0] = residual

    module = make_fx.trace_on_fakes(python_body(call.operator), args, inputs.mode)
    for detach in module.graph.find_nodes(op="call_function", target=aten.detach.default):
        detach.replace_all_uses_with(detach.all_input_nodes[0])  # Autograd has run.
        module.graph.erase_node(detach)
    if any(map(make_fx.is_mutating, module.graph.nodes)):
        module.recompile()
        module = make_fx.trace_on_fakes(torch.func.functionalize(module.forward), args, inputs.mode)
    if call.operator.is_backward:
        # Its random operators are those of the second run, whose results came from the residual.
        module.graph.eliminate_dead_code(lambda node: node.is_impure(impure_random=False))
    else:
        module.graph.eliminate_dead_code()
    return module


def _accept_any_strides(graph: fx.Graph) -> None:
    """A ``view`` is in the graph because the example's strides allowed one."""
    for target in aten.view.default, make_fx.unsafe_view:
        for node in graph.find_nodes(op="call_function", target=target):
            node.target = aten.reshape.default


def _taking_the_nodes_arguments(module: fx.GraphModule, call: OperatorCall) -> fx.GraphModule:
    """The same graph behind the operator's schema: with its names, and its lists of operands."""
    graph = fx.Graph()
    placeholders = []
    for argument in schema_of(call.operator.op).arguments:
        if not argument.kwarg_only:  # The one keyword only tells overloads apart.
            placeholder = graph.placeholder(argument.name)
            placeholder.target = placeholder.name  # The graph has made it a legal name.
            placeholders.append(placeholder)
    packing = call.operator.packing
    args: list[Any] = list(placeholders)
    for position, members in enumerate(packing.lists.values(), len(args) - len(packing.lists)):
        items = range(len(members))
        args[position] = [graph.call_function(operator.getitem, (args[position], i)) for i in items]
    inner = module.graph.find_nodes(op="placeholder")
    copies = dict(zip(inner, packing.unpack(args), strict=True))
    for original, copy in copies.items():
        copy.meta = dict(original.meta)
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph, "Body")
