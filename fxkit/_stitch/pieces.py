"""Make the module of one piece, which keeps nothing of Dynamo's or of the recording alive."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxkit._boxes.sketch import TreeSketch, sketch
from fxkit._compat.stitching import graphs
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._graph.module import GraphModule
from fxkit._stitch.node_meta import FIXED_VALUE, FROM_OPERATOR, SKETCH

_KEPT_META = ("stack_trace", "nn_module_stack", "custom", SKETCH, FIXED_VALUE, FROM_OPERATOR)
#: Where the useful part of one of Dynamo's explanations ends.
_END_OF_SUMMARY = r" with argument types| with config\.| \(reason:|\. "


class Break(NamedTuple):
    """The graph break that ended a piece. All is ``None`` if none did."""

    reason: str | None = None
    filename: str | None = None
    lineno: int | None = None


def kept_meta(node: fx.Node) -> dict[str, Any]:
    """The part of a node's ``meta`` that belongs in the result."""
    meta = {key: node.meta[key] for key in _KEPT_META if node.meta.get(key)}
    example = graphs.example_of(node)
    if isinstance(example, Tensor) and not graphs.has_symbolic_shape(example):
        meta[SKETCH] = sketch(example)
    return meta


def copy_into(graph: fx.Graph, node: fx.Node, copy_of: Callable[[fx.Node], Any]) -> fx.Node:
    """Copy a node into another graph, with only its ``kept_meta``."""
    args, kwargs = fx.map_arg((node.args, node.kwargs), copy_of)
    copy = graph.create_node(node.op, node.target, args, kwargs, node.name)
    copy.meta = kept_meta(node)
    return copy


def compiled_graph(module: fx.GraphModule, args: Sequence[Any]) -> tuple[fx.Graph, nn.Module]:
    """Copy one of Dynamo's graphs, and return it with the module that holds its attributes.

    The copy takes only the nodes among ``args``, under their names. The others are built in.
    """
    graph, owner = _copy_with_subgraphs(module)
    for placeholder, arg in zip(graph.find_nodes(op="placeholder"), args, strict=True):
        if not isinstance(arg, fx.Node):
            _replace(placeholder, arg)
            continue
        with graph.inserting_before(placeholder):
            renamed = graph.placeholder(arg.name)
        renamed.target = renamed.name
        if SKETCH in arg.meta:
            renamed.meta[SKETCH] = arg.meta[SKETCH]
        _replace(placeholder, renamed)
        if isinstance(arg.meta.get(SKETCH), TreeSketch):
            # Dynamo was given this number inside a carrier, and the piece takes it as it is.
            for user in list(renamed.users):
                if user.target in ("item", "size") and user.args[0] is renamed:
                    _replace(user, renamed)
    return graph, owner


def _replace(node: fx.Node, value: Any) -> None:
    """Erase a node, and give its users another node or a literal."""
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda used: value if used is node else used
        )
    node.graph.erase_node(node)


def _copy_with_subgraphs(module: fx.GraphModule) -> tuple[fx.Graph, nn.Module]:
    graph, owner = fx.Graph(), nn.Module()
    copies: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        copy = copies[node] = copy_into(graph, node, copies.__getitem__)
        if node.op == "placeholder":
            copy.target = copy.name
        elif node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(str(node.target))(module)
            copy.target = str(node.target).replace(".", "_")
            if isinstance(value, fx.GraphModule):
                setattr(owner, copy.target, module_of(*_copy_with_subgraphs(value), copy.name))
            else:  # It stays out of the state_dict.
                vars(owner)[copy.target] = value
        elif graphs.is_checkpoint(node):
            # Dynamo's own node only marks the region, and draws other random numbers in backward.
            copy.target = runtime.run_checkpointed
            copy.kwargs = {**copy.kwargs, "use_reentrant": False}
    return graph, owner


def module_of(graph: fx.Graph, owner: nn.Module, name: str) -> GraphModule:
    """A graph module with the attributes of ``owner``, in which plain tensors stay plain."""
    module = GraphModule(nn.Module(), fx.Graph(), name)
    for attribute, value in vars(owner).items():
        vars(module).setdefault(attribute, value)
    for child_name, child in owner.named_children():
        module.add_module(child_name, child)
    for node in graph.find_nodes(op="call_function", target=operator.pow):
        if isinstance(node.args[0], int | float) and node.args[0] < 0:
            with graph.inserting_before(node):  # FX would write `-2 ** x`.
                spelled = graph.call_function(pow, node.args)
            spelled.meta = node.meta
            _replace(node, spelled)
    module.graph = graph
    return module


def break_of(module: fx.GraphModule) -> Break:
    """The break that ended one of Dynamo's graphs. The first line of its reason is a summary."""
    found = graphs.break_of(module)
    if found is None:
        return Break()
    reason, stack = found
    if reason.startswith("generic_jump"):
        reason = "Data-dependent branching on a tensor or a computed number"
    elif explanation := re.search(r"Explanation: (.*)", reason):
        # Dynamo's title alone often leaves out what it was that it could not trace.
        summary = re.sub(r"<function (\S+) at 0x\w+>", r"\1", explanation[1])
        reason = f"{re.split(_END_OF_SUMMARY, summary)[0].strip()}\n{reason}"
    frames = [frame for frame in stack if is_user_file(frame.filename)] or stack
    return Break(reason, frames[-1].filename, frames[-1].lineno)
