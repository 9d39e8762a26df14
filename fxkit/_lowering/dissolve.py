"""``fxkit.dissolve``: replace operators with their bodies again.

The body is always ``python_body`` of the operator. How it is traced depends on where it goes:

* In a graph of ``aot_graphs``, autograd has already run, and ``aten_body`` gives what is needed.
* A lowered module is yet to be trained, on any input and in either mode. So fxkit's tracer traces
  the body, and keeps its ``autograd.Function``s and both of its paths.
* An exported program is traced again by ``run_decompositions``, while the boxes call their bodies.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fxkit._aot.graphs import AotGraphs
from fxkit._boxes.registry import Registry
from fxkit._boxes.stand_ins import unmarked
from fxkit._boxes.targets import Apply, box_of
from fxkit._compat import aot_autograd, shapes
from fxkit._errors import FxkitError, LoweringError, explaining
from fxkit._graph.module import copy_graphs, graph_modules
from fxkit._lowering.bodies import (
    Chosen,
    Untraceable,
    aten_body,
    body_arguments,
    example_args,
    example_of,
    inline,
    python_body,
    why_untraceable,
)
from fxkit._lowering.calls import OPERAND_SKETCHES, OperatorCall, fetch_target, operator_call
from fxkit._operators.definition import Definition
from fxkit._state.functions import taking
from fxkit._state.thread import thread_state
from fxkit._tracers.inputs import Varying
from fxkit._tracers.tracer import trace

_KEEP_IT = "Name the other boxes in boxes= to keep it."
Graphs = TypeVar("Graphs", bound=fx.GraphModule | ExportedProgram | AotGraphs)


def dissolve(module_or_program: Graphs, boxes: Any = None) -> Graphs:
    """A copy in which boxes are replaced by their bodies, for runtimes without Python.

    Args:
        module_or_program: A lowered ``GraphModule``, an ``ExportedProgram``, or the result of
            ``aot_graphs`` or one of its graphs.
        boxes: One or several boxes, operator names, or functions and modules that have been
            lowered. All of them by default.

    Raises:
        LoweringError: A body cannot be traced, as one that uses NumPy or branches on values.

    Example:
        >>> model = nn.Sequential(fxkit.wrap(nn.Tanh()))
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> [node.name for node in fxkit.dissolve(program).graph.nodes]
        ['input', 'tanh', 'output']
    """
    whole = _module_with_all_boxes(module_or_program)
    chosen = _chooser(boxes, [box for node in _nodes(whole) if (box := box_of(node))])
    try:
        for node in _nodes(whole):
            if (box := box_of(node)) and chosen(box):
                _check(node, box, isinstance(module_or_program, ExportedProgram))
        return cast("Graphs", _dissolved(module_or_program, chosen))
    except Untraceable as error:
        problem = f"cannot be dissolved: {error.reason}. {_KEEP_IT}"
        raise error.box.error(problem, error.__cause__) from error.__cause__


def _dissolved(graphs: fx.GraphModule | ExportedProgram | AotGraphs, chosen: Chosen) -> object:
    if isinstance(graphs, ExportedProgram):
        return _dissolve_program(graphs, chosen)
    if isinstance(graphs, AotGraphs):
        return _dissolve_step(graphs, chosen)
    return _dissolve_module(graphs, chosen)


def _module_with_all_boxes(graphs: object) -> fx.GraphModule:
    if isinstance(graphs, ExportedProgram):
        return graphs.graph_module
    if isinstance(graphs, AotGraphs):
        return graphs.joint
    if isinstance(graphs, fx.GraphModule):
        return graphs
    raise LoweringError(
        "dissolve takes a lowered GraphModule, an ExportedProgram or the result of aot_graphs, "
        f"not a {type(graphs).__name__}."
    )


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for owner in graph_modules(module) for node in owner.graph.nodes)


def _chooser(boxes: object, present: list[Any]) -> Chosen:
    """The test for the boxes that the argument ``boxes`` names."""
    if boxes is None:
        return lambda box: True
    names = set()
    for selector in as_selectors(boxes):
        found = {box.name for box in present if selects(selector, box)}
        if not found:
            known = ", ".join(sorted({box.name for box in present})) or "none"
            raise LoweringError(f"{selector!r} is no box of this graph. Its boxes are: {known}.")
        names |= found
    return lambda box: box.name in names


def _is_below_autograd(node: fx.Node, call: OperatorCall) -> bool:
    """Whether the node comes from AOTAutograd, so that its gradient is a node of its own."""
    is_from_aot = "partitioner_tag" in node.meta or aot_autograd.is_functionalizing(node)
    return is_from_aot or call.operator.gradient is not None


def _check(node: fx.Node, box: Definition, is_program: bool) -> None:
    """Refuse a box that no graph can stand for, or whose backward would be lost."""
    call = operator_call(node)
    if call is None:
        raise Untraceable(box, "its node is no operator yet. Call fxkit.lower first")
    examples = example_args(node, call)
    operands = examples and OperatorCall(call.operator, examples).operands
    if reason := why_untraceable(call.operator, operands):
        raise Untraceable(box, reason)
    loses_backward = box.backward is not None or (is_program and isinstance(box.body, Apply))
    if loses_backward and not _is_below_autograd(node, call) and torch.is_grad_enabled():
        reason = "its backward would be lost. For inference, call dissolve under torch.no_grad()"
        raise Untraceable(box, reason)


def _keeping_backwards(chosen: Chosen) -> Chosen:
    """The same test, but a box inside another stays if its gradient would change."""
    return (lambda box: chosen(box) and box.backward is None) if torch.is_grad_enabled() else chosen


def _dissolve_program(program: ExportedProgram, chosen: Chosen) -> ExportedProgram:
    failing = explaining(LoweringError, "A box of this program cannot be dissolved", _KEEP_IT)
    with failing, thread_state(dissolves=_keeping_backwards(chosen)):
        result: ExportedProgram = program.run_decompositions({})
    for node in _nodes(result.graph_module):
        if (box := box_of(node)) and chosen(box):
            reason = "it takes no tensor, its backward would be lost, or this is inference mode"
            raise Untraceable(box, reason)
    return result


def _dissolve_step(graphs: AotGraphs, chosen: Chosen) -> AotGraphs:
    joint, forward, backward = (
        _dissolve_module(module, chosen)
        for module in (graphs.joint, graphs.forward, graphs.backward)
    )
    # Some saved values come from new nodes, which take over the names in `saved`.
    saved = backward.graph.find_nodes(op="placeholder")
    returned: Any = forward.graph.output_node().args[0]
    for placeholder, source in zip(saved, returned[len(returned) - len(saved) :], strict=True):
        if not any(node.name == placeholder.name for node in forward.graph.nodes):
            source.name = placeholder.name
    forward.recompile()
    return dataclasses.replace(graphs, joint=joint, forward=forward, backward=backward)


def _dissolve_module(module: fx.GraphModule, chosen: Chosen) -> fx.GraphModule:
    result = copy_graphs(module)
    bodies: dict[Hashable, fx.GraphModule] = {}
    for owner in list(graph_modules(result)):
        for node in list(owner.graph.nodes):
            call = operator_call(node)
            if call is None or not chosen(call.operator.box):
                continue
            if _is_below_autograd(node, call):
                _inline_below_autograd(node, call, chosen)
            else:
                supplied = [arg for arg in call.args if isinstance(arg, fx.Node)]
                constants = repr(fx.map_arg(call.args, lambda given: "node"))
                key = node.target, constants, repr(node.meta.get(OPERAND_SKETCHES) or node.name)
                if key not in bodies:  # Equal layers are traced once.
                    bodies[key] = _trace_for_any_input(node, call, chosen)
                inline(node, bodies[key], supplied)
        owner.recompile()
    return result


def _inline_below_autograd(node: fx.Node, call: OperatorCall, chosen: Chosen) -> None:
    """Inline the ATen body, and note its values in the fake mode of the graph that it is now in."""
    body = aten_body(node, chosen)
    examples: Any = example_args(node, call)
    values = {given: example_of(given) for given in node.all_input_nodes}
    added = inline(node, body, body_arguments(node, call))
    mode = aot_autograd.fake_mode_of(examples)
    if mode is None:
        return
    with aot_autograd.running_on_fakes(mode), torch.no_grad():
        for inner in added:
            if inner.op == "get_attr":
                values[inner] = fetch_target(inner)
            elif inner.target is not aot_autograd.assert_scalar:
                args, kwargs = fx.map_arg((inner.args, inner.kwargs), values.__getitem__)
                function: Any = inner.target
                values[inner] = inner.meta["val"] = function(*args, **kwargs)


def _trace_for_any_input(node: fx.Node, call: OperatorCall, chosen: Chosen) -> fx.GraphModule:
    """The body as a graph of those arguments of the node that are nodes themselves."""
    positions = [index for index, arg in enumerate(call.args) if isinstance(arg, fx.Node)]

    def body(*given: Any) -> Any:
        supplied = dict(zip(positions, given, strict=True))
        args = [supplied.get(index, arg) for index, arg in enumerate(call.args)]
        return python_body(call.operator)(*args)

    body = taking([f"operand_{index}" for index in positions], body)
    examples = example_args(node, call)
    try:
        with thread_state(dissolves=_keeping_backwards(chosen)):
            if examples is None:
                return trace(body)
            args = _as_example([examples[index] for index in positions])
            return trace(body, args, more_examples=_in_both_modes(args))
    except FxkitError as error:
        raise Untraceable(call.operator.box, f"{error}\n") from error


def _as_example(values: list[Any]) -> tuple[Any, ...]:
    """Fake tensors of plain sizes. The body needs no values, so none are made up for a kernel."""
    mode = shapes.Sandbox().mode

    def example(value: Any) -> Any:
        if not isinstance(value, Tensor):
            number = shapes.hint(value)
            number = shapes.LIKELY_SIZE if number is None else number
            return number if type(number) is bool else Varying(number)
        sizes, strides = (
            list(map(shapes.estimate, part)) for part in (value.shape, value.stride())
        )
        with mode:
            fake = torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)
            # A body may ask, as before it registers a hook. A leaf could not be written to.
            return fake.requires_grad_().clone() if value.requires_grad else fake

    return tuple(map(example, values))


def _in_both_modes(args: tuple[Any, ...]) -> list[tuple[tuple[Any, ...], dict[str, Any]]]:
    """More examples, for operands that are switches, as the ``training`` flags of modules are."""
    if not any(type(arg) is bool for arg in args):
        return []
    return [(tuple(mode if type(a) is bool else a for a in args), {}) for mode in (True, False)]


# Choose boxes by what a user names: `dissolve(boxes=...)` and `backend(keep=...)`.


def as_selectors(given: object) -> list[Any]:
    """One selector, several, or the targets of a registry, as a list."""
    if isinstance(given, list | tuple | set | frozenset | Registry):
        return [selector for item in given for selector in as_selectors(item)]
    return [given]


def selects(selector: Any, box: Definition) -> bool:
    """Whether the selector is the box, its operator's name, or what it was made of."""
    if isinstance(selector, str):
        return selector == box.name
    named = box_of(selector)
    if named is not None and named.name == box.name:
        return True
    # Equal modules share an operator, so one of them stands for its class.
    wanted = type(selector) if isinstance(selector, nn.Module) and named is None else selector
    return unmarked(getattr(box, "target", None)) is unmarked(wanted)
