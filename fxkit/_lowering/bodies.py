"""What an operator computes, for those who do not want to call it.

``python_body`` is the one source: a Python function that takes an operator's arguments, returns its
results, and calls only PyTorch. Each user traces it at the level of the graph that it goes into:

==================================  ==============================================================
``body``, ``dissolve`` after AOT    ``aten_body``: functional ATen operators, below autograd
``backend``                         ATen operators above autograd, in Dynamo's fake mode
``dissolve`` of a lowered module    fxkit's tracer, which follows ``train()`` and ``eval()``
``to_onnx``                         the ONNX exporter, which needs the ``symbolic``s inside
==================================  ==============================================================

``inline`` then puts a traced body in the place of its node.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.targets import box_of
from fxkit._compat import aot_autograd, shapes
from fxkit._compat.aot_autograd import training_recurrent_layers
from fxkit._compat.dispatch import aten, outside_capture, schema_of, tree_leaves
from fxkit._errors import LoweringError, check_node, first_line
from fxkit._graph.module import GraphModule, fresh_name
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import (
    OPERAND_SKETCHES,
    OperatorCall,
    call_of,
    fetch_target,
    has_noted_value,
    noted_value,
    operator_call,
)
from fxkit._operators import forward
from fxkit._operators.backward import empty_residual
from fxkit._operators.definition import Definition
from fxkit._operators.gradients import differentiate
from fxkit._operators.inference import infer_metadata
from fxkit._operators.metadata import Purity, layout_of
from fxkit._operators.operator import Operator
from fxkit._operators.plan import Plan, as_returned
from fxkit._state.dry_run import dry_run
from fxkit._state.thread import thread_state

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
    return node.all_input_nodes if aot_autograd.is_functionalizing(node) else call.args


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
    if node.target is not call.operator.op and not aot_autograd.is_functionalizing(node):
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
        aot_autograd.accept_any_strides(module.graph)
    inputs.add_checks(module.graph, box.name)
    module.recompile()
    return module


def _why_no_second_run(call: OperatorCall) -> str | None:
    """A taped backward runs the body again, for which it needs the operands as they were."""
    plan = call.operator.gradient
    if (
        call.operator.is_backward
        and plan
        and plan.style == "taped"
        and (plan.forward.draws or plan.forward.written or plan.omitted or not call.args[-1])
    ):
        return "its backward has a tape, and the body would not do the same if it ran again"
    return None


def _traced(
    node: fx.Node, call: OperatorCall, examples: Sequence[Any], inputs: SymbolicInputs
) -> fx.GraphModule:
    function, arguments = python_body(call.operator), body_arguments(node, call)
    if aot_autograd.is_functionalizing(node):
        function = call_of(node)
        examples = list(map(example_of, arguments))
        bases = fx.map_arg(node.kwargs["_all_bases"], example_of)
        if aot_autograd.addresses_memory(node) and not all(
            layout_of(base)[1] and shapes.hint(base.storage_offset()) == 0
            for base in tree_leaves(bases)
        ):
            raise NotImplementedError("it writes to a view of a tensor that is a slice itself")
    args = [
        inputs.input_for(position, example) if isinstance(arg, fx.Node) else arg
        for position, (arg, example) in enumerate(zip(arguments, examples, strict=True))
    ]
    module = aot_autograd.trace_on_fakes(function, args, inputs.mode)
    module = aot_autograd.functionalized(module, args, inputs.mode)
    aot_autograd.drop_detaches(module.graph)
    module.graph.eliminate_dead_code()
    return module


def _taking_the_nodes_arguments(
    module: fx.GraphModule, node: fx.Node, call: OperatorCall
) -> fx.GraphModule:
    """The same graph behind the node's own parameters: with their names, and their lists."""
    graph = fx.Graph()
    if aot_autograd.is_functionalizing(node):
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


# Fake arguments to trace a body with, and the checks that say for which real ones it holds.
#
# A trace is right only for arguments that take the same path. For `box(x)` in a graph where `x`
# has the shape `(s0, 8)`, the example has the shape `(n0, 8)`, with a symbol of its own so that
# tracing adds no guard to that graph. If the body then asks whether `n0 > 4`, its graph gets:
#
#     aten._assert_scalar(aten.sym_size(x, 0) > 4, "...")
#
# A graph from AOTAutograd, export or Dynamo vouches for dtypes and static sizes itself. A lowered
# module takes any input, so there every size is symbolic, and the rest is checked too.


#: Computes a number from the proxies of a body's placeholders.
Read = Callable[[list[fx.Proxy]], Any]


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
        with aot_autograd.ignoring_new_symbols(
            self.mode
        ):  # No node of the trace computes an input.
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
                    aot_autograd.assert_tensor_metadata, (placeholders[position],), expected
                )
            checks = [read(inputs) == value for read, value in self._fixed]
            conditions = self._sandbox.conditions()
            used = set().union(*(condition.free_symbols for condition in conditions))
            values = {symbol: read(inputs) for symbol, read in self._symbols if symbol in used}
            checks += [shapes.evaluate(c, values) for c in conditions if c.free_symbols]
            for check in checks:
                graph.call_function(aot_autograd.assert_scalar, (check.node, message))


# Any operator of a box as a Python function that a tracer can see through.
#
# Most operators carry such a function. A backward that runs the body again is built here from the
# forward one, and so is the backward of a tape, which only the real operators have.


def python_body(operator: Operator) -> Callable[..., Any]:
    """A function that takes the operator's unpacked arguments and returns what it returns."""
    if operator.body is not None:
        return operator.body
    assert operator.gradient is not None
    if operator.is_backward:
        return functools.partial(_derived_backward, operator)
    return functools.partial(_taped_forward, operator.plan)


def why_untraceable(operator: Operator, operands: Sequence[Any] | None) -> str | None:
    """The reason why no graph can stand for an operator, or ``None``.

    ``operands`` are fake values for those of its forward call, if any are known.
    """
    plan, purity = operator.plan, operator.plan.purity
    if plan.is_composite and operands is not None:
        # A composite operator serves many kinds of call, so its plan does not say.
        purity = infer_metadata(plan.signature, operands, None, ()).metadata.purity
    if operator.box.effects or purity is Purity.EFFECTS:
        return "it has effects, which a trace of its body would not repeat"
    gradient = operator.gradient
    runs_forward = gradient is None or gradient.style != "registered"
    if purity is Purity.OPAQUE and runs_forward:
        return "its body needs real values, as NumPy or a branch on one does"
    return None


def _taped_forward(plan: Plan, *operands: Any) -> tuple[Any, ...]:
    """The results of the forward operator, and a residual that nothing reads."""
    return *forward.returned_by_body(plan, *operands), empty_residual(plan).zero_()


def _derived_backward(operator: Operator, *args: Any) -> Any:
    """The gradients that autograd finds in a second run of the body."""
    gradient, plan = operator.gradient, operator.plan
    assert gradient is not None
    _, seeds, operands, _ = gradient.split(args)
    grads = gradient.for_each_result(seeds)
    found = differentiate(
        lambda inputs: forward.returned_by_body(plan, *inputs), operands, grads, gradient.inputs
    )

    def result(index: int) -> Tensor:
        grad, operand = found.get(index), operands[index]
        if grad is None and all(value is not None for value in seeds):
            raise operator.box.error(f"gives {plan.signature.form.names[index]} no gradient now.")
        if grad is None:  # Only a result that nothing uses leads to it.
            return torch.zeros_like(operand)
        # The graph around the operator counts on the strides of the operand.
        like = torch.empty_like(operand)
        return grad if grad.stride() == like.stride() else like.copy_(grad)

    return as_returned([result(index) for index in gradient.given])


# Put a traced body in the place of the node that called it.


#: The entries of ``node.meta`` that say where a call came from, and how a compiler must treat it.
_INHERITED = ("stack_trace", "nn_module_stack", "partitioner_tag", "recompute", "ac_graph_id")


def inline(node: fx.Node, body: fx.GraphModule, args: Sequence[Any]) -> list[fx.Node]:
    """Replace ``node`` with the nodes of ``body``, whose placeholders stand for ``args``.

    The new nodes get the node's tags and its place in the source, and are returned in order. The
    caller recompiles the module.
    """
    graph, owner = node.graph, node.graph.owning_module
    assert owner is not None
    copies: dict[fx.Node, Any] = dict(
        zip(body.graph.find_nodes(op="placeholder"), args, strict=True)
    )
    added = []
    with graph.inserting_before(node):
        for inner in body.graph.nodes:
            if inner.op in ("placeholder", "output"):
                continue
            copy = copies[inner] = graph.node_copy(inner, copies.__getitem__)
            if inner.op in ("get_attr", "call_module"):
                copy.target = _attach(owner, fetch_target(inner))
            _inherit(node, copy)
            added.append(copy)
    _replace_uses(node, fx.map_arg(body.graph.output_node().args[0], copies.__getitem__))
    graph.erase_node(node)
    return added


def _inherit(call: fx.Node, copy: fx.Node) -> None:
    for key in _INHERITED:
        if key in call.meta and not copy.meta.get(key):
            copy.meta[key] = call.meta[key]
    is_box = OPAQUE in tags(copy)
    if custom := call.meta.get("custom"):
        copy.meta["custom"] = {**custom, **copy.meta.get("custom", {})}
    if not is_box:
        tags(copy).discard(OPAQUE)


def _replace_uses(node: fx.Node, result: Any) -> None:
    """Give ``result`` to the users of a node. It may be a constant, or a tuple to pick from."""
    for user in list(node.users):
        if isinstance(result, tuple | list) and user.target is operator.getitem:
            index: Any = user.args[1]
            _replace_uses(user, result[index])
            node.graph.erase_node(user)
        else:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda given: result if given is node else given
            )


def _attach(owner: fx.GraphModule, value: object) -> str:
    """Make a constant or a subgraph of a body an attribute, outside the ``state_dict``."""
    name = fresh_name("_dissolved", lambda name: hasattr(owner, name))
    if isinstance(value, Tensor):
        owner.register_buffer(name, value, persistent=False)
    elif isinstance(value, nn.Module):
        owner.add_module(name, value)
    else:
        setattr(owner, name, value)
    return name
