"""``fxkit.body``: trace what an operator computes into functional ATen operators."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.metadata import layout_of
from fxkit._compat import shapes
from fxkit._compat.aot import make_fx
from fxkit._compat.aot.recurrent import training_recurrent_layers
from fxkit._compat.dispatch import outside_capture, schema_of, tree_leaves
from fxkit._errors import LoweringError, check_node, first_line
from fxkit._graph.module import GraphModule
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.bodies.examples import SymbolicInputs, example_args, example_of
from fxkit._lowering.bodies.inlining import inline
from fxkit._lowering.bodies.python import python_body, why_untraceable
from fxkit._lowering.calls import OPERAND_SKETCHES, OperatorCall, call_of, operator_call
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
    check_node("body", node)
    call = operator_call(node)
    if call is None and (box_of(node) is not None or OPAQUE in tags(node)):
        raise LoweringError(f"The node {node.name} is no operator yet. Call fxkit.lower first.")
    if call is None:
        raise LoweringError(
            f"The node {node.name} calls no box, so it has no body. "
            "Test with fxkit.box_of(node) first."
        )
    try:
        module = aten_body(node, lambda box: True)
    except Untraceable as error:
        problem = f"has no body to give: {error.reason}. Implement its operator instead."
        raise error.box.error(problem, error.__cause__) from error.__cause__
    return _taking_the_nodes_arguments(module, node, call)


def body_arguments(node: fx.Node, call: OperatorCall) -> Sequence[Any]:
    """What each placeholder of a node's ``aten_body`` stands for."""
    return node.all_input_nodes if make_fx.is_functionalizing(node) else call.args


def aten_body(node: fx.Node, chosen: Chosen) -> fx.GraphModule:
    """The body of an operator's node, with a placeholder for each of its ``body_arguments``.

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
    if node.target is not call.operator.op and not make_fx.is_functionalizing(node):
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
            module = _traced(node, call, examples, inputs)
    except Exception as error:
        raise Untraceable(box, f"tracing it fails ({first_line(error)})") from error

    for inner in list(module.graph.nodes):
        if (inner_call := operator_call(inner)) and chosen(inner_call.operator.box):
            inline(inner, aten_body(inner, chosen), body_arguments(inner, inner_call))
    if node.meta.get(OPERAND_SKETCHES):
        make_fx.accept_any_strides(module.graph)
    inputs.add_checks(module.graph, box.name)
    module.recompile()
    return module


def _why_no_second_run(call: OperatorCall) -> str | None:
    """A taped backward runs the body again, for which it needs the operands as they were."""
    gradient = call.operator.gradient
    if not (call.operator.is_backward and gradient and gradient.style == "taped"):
        return None
    if gradient.forward.draws or gradient.forward.written or gradient.omitted or not call.args[-1]:
        return "its backward has a tape, and the body would not do the same if it ran again"
    return None


def _traced(
    node: fx.Node, call: OperatorCall, examples: Sequence[Any], inputs: SymbolicInputs
) -> fx.GraphModule:
    function, arguments = python_body(call.operator), body_arguments(node, call)
    if make_fx.is_functionalizing(node):
        function = call_of(node)
        examples = list(map(example_of, arguments))
        bases = fx.map_arg(node.kwargs["_all_bases"], example_of)
        if make_fx.addresses_memory(node) and not all(map(_fills_its_memory, tree_leaves(bases))):
            raise NotImplementedError("it writes to a view of a tensor that is a slice itself")
    args = [
        inputs.input_for(position, example) if isinstance(arg, fx.Node) else arg
        for position, (arg, example) in enumerate(zip(arguments, examples, strict=True))
    ]
    module = make_fx.trace_on_fakes(function, args, inputs.mode)
    module = make_fx.functionalized(module, args, inputs.mode)
    make_fx.drop_detaches(module.graph)
    module.graph.eliminate_dead_code()
    return module


def _fills_its_memory(tensor: torch.Tensor) -> bool:
    return layout_of(tensor)[1] and shapes.hint(tensor.storage_offset()) == 0


def _taking_the_nodes_arguments(
    module: fx.GraphModule, node: fx.Node, call: OperatorCall
) -> fx.GraphModule:
    """The same graph behind the node's own parameters: with their names, and their lists."""
    graph = fx.Graph()
    if make_fx.is_functionalizing(node):
        supplied = _wrappers_parameters(graph, node)
    else:
        supplied = _operators_parameters(graph, call)
    copies = dict(zip(module.graph.find_nodes(op="placeholder"), supplied, strict=True))
    for original, copy in copies.items():
        copy.meta = dict(original.meta)
    graph.output(graph.graph_copy(module.graph, copies))
    return GraphModule(module, graph, "Body")


def _operators_parameters(graph: fx.Graph, call: OperatorCall) -> list[fx.Node]:
    """Add a placeholder for each argument of the schema, and return a node for each operand."""
    args: list[Any] = []
    for argument in schema_of(call.operator.op).arguments:
        if not argument.kwarg_only:  # The one keyword only tells overloads apart.
            placeholder = graph.placeholder(argument.name)
            placeholder.target = placeholder.name  # The graph has made it a legal name.
            args.append(placeholder)
    packing = call.operator.packing
    for position, members in enumerate(packing.lists.values(), len(args) - len(packing.lists)):
        items = range(len(members))
        args[position] = [graph.call_function(operator.getitem, (args[position], i)) for i in items]
    return list(packing.unpack(args))


def _wrappers_parameters(graph: fx.Graph, node: fx.Node) -> list[fx.Node]:
    """Add a placeholder for the operator and each keyword, and return a node for each input."""
    graph.placeholder("_operator")
    placeholders = {name: graph.placeholder(name) for name in node.kwargs}
    supplied: dict[fx.Node, fx.Node] = {}

    def pair(given: Any, source: fx.Node) -> None:
        if isinstance(given, fx.Node):
            supplied.setdefault(given, source)
        for index, item in enumerate(given if isinstance(given, list | tuple) else ()):
            if isinstance(item, fx.Node):
                pair(item, graph.call_function(operator.getitem, (source, index)))

    for name, given in node.kwargs.items():
        pair(given, placeholders[name])
    return [supplied[given] for given in node.all_input_nodes]
