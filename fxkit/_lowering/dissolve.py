"""Replace operators with their bodies again."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from operator import getitem
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops import Definition, Operator, operands_of, operator_of
from fxkit._boxes.ops.infer.inference import infer_metadata
from fxkit._boxes.ops.infer.metadata import Operands, Purity
from fxkit._boxes.ops.infer.real_runs import FILLS, made_up
from fxkit._boxes.targets import Apply
from fxkit._compat import shapes
from fxkit._errors import FxkitError, LoweringError, user_line
from fxkit._graph.module import copy_graphs, graph_modules
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.planning import attribute
from fxkit._objects.thread import thread_state
from fxkit._tracers import trace
from fxkit._tracers.example.inputs import Varying

Graphs = TypeVar("Graphs", fx.GraphModule, ExportedProgram)
Chosen = Callable[[Definition], bool]


def dissolve(module_or_program: Graphs, boxes: Any = None) -> Graphs:
    """A copy in which boxes are replaced by their bodies, for runtimes without Python.

    Args:
        module_or_program: A lowered ``GraphModule`` or an ``ExportedProgram``.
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
    is_program = isinstance(module_or_program, ExportedProgram)
    module = getattr(module_or_program, "graph_module", module_or_program)
    if not isinstance(module, fx.GraphModule):
        raise LoweringError(
            f"dissolve takes a lowered GraphModule or an ExportedProgram, not a "
            f"{type(module_or_program).__name__}."
        )
    present = [box for node in _nodes(module) if (box := box_of(node))]
    chosen = _chooser(boxes, present)
    for node in _nodes(module):
        if (box := box_of(node)) and chosen(box):
            _check(node, box, is_program)
    with thread_state(dissolves=chosen):
        if is_program:
            return _dissolve_program(module_or_program, chosen)  # type: ignore[arg-type, return-value]
        result = copy_graphs(module)
        for owner in list(graph_modules(result)):
            for node in list(owner.graph.nodes):
                if (operator := operator_of(node.target)) and chosen(operator.box):
                    _inline(owner, node, operator)
            owner.recompile()
        return result  # type: ignore[return-value]


def _nodes(module: fx.GraphModule) -> Iterator[fx.Node]:
    return (node for owner in graph_modules(module) for node in owner.graph.nodes)


def _chooser(boxes: Any, present: list[Any]) -> Chosen:
    if boxes is None:
        return lambda box: True
    names = set()
    is_several = isinstance(boxes, list | tuple | set) or hasattr(boxes, "for_this_thread")
    for wanted in boxes if is_several else [boxes]:
        name = getattr(box_of(wanted), "name", wanted)
        found = {box.name for box in present if box.name == name or box.target is wanted}
        if not found:
            known = ", ".join(sorted({box.name for box in present})) or "none"
            raise LoweringError(f"{wanted!r} is no box of this graph. Its boxes are: {known}.")
        names |= found
    return lambda box: box.name in names


def _untraceable(box: Definition, why: str, cause: BaseException | None = None) -> LoweringError:
    return box.error(
        f"cannot be dissolved: {why} Name the other boxes in boxes= to keep it.", cause
    )


def _check(node: fx.Node, box: Definition, is_program: bool) -> None:
    operator = operator_of(node.target)
    if operator is None:
        raise _untraceable(box, "its node is no operator yet. Call fxkit.lower first.")
    if operator.body is None:
        raise _untraceable(box, "it passes a residual to its backward. Dissolve before capturing.")
    plan, purity = operator.plan, operator.plan.purity
    if plan.is_composite and (operands := _examples(node, None)) is not None:
        purity = infer_metadata(plan.signature, operands, None, ()).metadata.purity
    if box.effects or purity is Purity.EFFECTS:
        raise _untraceable(box, "it has effects, which a trace of its body would not repeat.")
    if purity is Purity.OPAQUE and not operator.is_backward:
        raise _untraceable(box, "its body needs real values, as NumPy or a branch on one does.")
    loses_backward = box.backward is not None or (is_program and isinstance(box.body, Apply))
    if loses_backward and not operator.is_backward:
        warnings.warn(
            f"Box {box.name} has a registered backward. Once it is dissolved, its gradient is that "
            "of its body.",
            stacklevel=3,
        )


def _examples(node: fx.Node, fill: Any) -> list[Any] | None:
    """Made-up operands like those that the node was planned for, if anything is known of them."""
    with shapes.Sandbox().mode:
        if sketches := node.meta.get("fxkit_operands"):
            like = [sketch.make() for sketch in sketches]
        elif all("val" in one.meta for one in node.all_input_nodes):
            like = list(fx.map_arg(operands_of(node), lambda one: one.meta["val"]))
        else:
            return None
    if fill is None:
        return like
    seen = Operands(like)
    return made_up(seen.pattern, dict(zip(seen.values, seen.hints, strict=True)), fill)


def _dissolve_program(program: ExportedProgram, chosen: Chosen) -> ExportedProgram:
    try:
        result: ExportedProgram = program.run_decompositions({})
    except FxkitError:
        raise
    except Exception as error:
        raise LoweringError(
            f"A box of this program cannot be dissolved: {error}\n{user_line(error)}\n"
            "Name the other boxes in boxes= to keep it."
        ) from error
    for node in _nodes(result.graph_module):
        if (box := box_of(node)) and chosen(box):
            raise _untraceable(box, "it takes no tensor, or the program is in inference mode.")
    return result


def _inline(owner: fx.GraphModule, node: fx.Node, operator: Operator) -> None:
    body = _traced_body(node, operator)
    graph = owner.graph
    placeholders = body.graph.find_nodes(op="placeholder")
    varying = [one for one in operands_of(node) if isinstance(one, fx.Node)]
    env = dict(zip(placeholders, varying, strict=True))
    inherited = tags(node) - {OPAQUE}
    with graph.inserting_before(node):
        for inner in body.graph.nodes:
            if inner.op == "output":
                result = fx.map_arg(inner.args[0], env.__getitem__)
            elif inner.op != "placeholder":
                env[inner] = graph.node_copy(inner, env.__getitem__)
                tags(env[inner]).update(inherited)
                if inner.op in ("get_attr", "call_module"):
                    env[inner].target = _attach(owner, attribute(body, str(inner.target)))
    for user in list(node.users):
        if isinstance(result, tuple) and user.target is getitem:
            user.replace_all_uses_with(result[user.args[1]])  # type: ignore[index]
            graph.erase_node(user)
        else:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda one: result if one is node else one
            )
    graph.erase_node(node)


def _traced_body(node: fx.Node, operator: Operator) -> fx.GraphModule:
    """The body as a graph of the node's arguments that are nodes themselves."""
    varying = [index for index, one in enumerate(operands_of(node)) if isinstance(one, fx.Node)]

    def body(*given: Any) -> Any:
        operands = operands_of(node)
        for index, value in zip(varying, given, strict=True):
            operands[index] = value
        return operator.body(*operands)  # type: ignore[misc]

    names = ", ".join(f"operand_{index}" for index in varying)
    function = eval(f"lambda {names}: body({names})", {"body": body})
    examples = _examples(node, FILLS[0])
    try:
        if examples is None:
            return trace(function)
        given = (examples[index] for index in varying)
        args = tuple(Varying(one) if type(one) in (int, float) else one for one in given)
        # The switches are the modules' modes, so follow both.
        modes = [
            tuple(mode if type(one) is bool else one for one in args) for mode in (True, False)
        ]
        has_modes = any(type(one) is bool for one in args)
        return trace(function, args, more_examples=[(one, {}) for one in modes if has_modes])
    except FxkitError as error:
        raise _untraceable(operator.box, f"{error}\n", error) from error


def _attach(owner: fx.GraphModule, value: Any) -> str:
    names = (f"_dissolved{index}" for index in itertools.count())
    name = next(one for one in names if not hasattr(owner, one))
    if isinstance(value, Tensor):
        owner.register_buffer(name, value, persistent=False)
    elif isinstance(value, torch.nn.Module):
        owner.add_module(name, value)
    else:
        setattr(owner, name, value)
    return name
