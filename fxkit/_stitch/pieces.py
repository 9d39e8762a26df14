"""Make the module of one piece."""

from __future__ import annotations

import operator
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.sketch import TreeSketch, sketch
from fxkit._compat import stitching as dynamo
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._graph.module import GraphModule

_ASIDES = r" with argument types| with config\.| \(reason:|\. "
_NOTES = ("stack_trace", "nn_module_stack", "custom", "fxkit_sketch")


def notes_of(node: fx.Node) -> dict[str, Any]:
    """The part of a node's ``meta`` that holds nothing of the recording."""
    notes = {key: node.meta[key] for key in _NOTES if node.meta.get(key)}
    example = dynamo.example_of(node)
    if isinstance(example, torch.Tensor) and all(type(size) is int for size in example.shape):
        notes["fxkit_sketch"] = sketch(example)
    return notes


def copy_into(graph: fx.Graph, node: fx.Node, twin_of: Any) -> fx.Node:
    args, kwargs = fx.map_arg((node.args, node.kwargs), twin_of)
    twin = graph.create_node(node.op, node.target, args, kwargs, node.name)
    twin.meta = notes_of(node)
    return twin


def inputs_of(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    inside = set(nodes)
    sources = dict.fromkeys(source for node in nodes for source in node.all_input_nodes)
    return [source for source in sources if source not in inside]


def outline(
    nodes: Sequence[fx.Node], first: Sequence[fx.Node] = ()
) -> tuple[fx.Graph, list[fx.Node], list[fx.Node]]:
    """A graph of these nodes, with the nodes that it takes and those that it returns.

    It takes ``first`` whether it needs them or not.
    """
    inside = set(nodes)
    takes = list(dict.fromkeys([*first, *inputs_of(nodes)]))
    returns = [node for node in nodes if not inside.issuperset(node.users)]
    graph = fx.Graph()
    twins = {node: _placeholder_for(graph, node) for node in takes}
    for node in nodes:
        twins[node] = copy_into(graph, node, twins.__getitem__)
    graph.output(tuple(twins[node] for node in returns))
    return graph, takes, returns


def _placeholder_for(graph: fx.Graph, node: fx.Node) -> fx.Node:
    placeholder = graph.placeholder(node.name)
    placeholder.target = placeholder.name
    placeholder.meta = {key: value for key, value in node.meta.items() if key == "fxkit_sketch"}
    return placeholder


def compiled_graph(module: fx.GraphModule, args: Sequence[Any]) -> tuple[fx.Graph, nn.Module]:
    """A copy of Dynamo's graph that takes the nodes among ``args``, and its attributes' owner."""
    graph, owner = _plain_copy(module)
    for placeholder, arg in zip(graph.find_nodes(op="placeholder"), args, strict=True):
        if not isinstance(arg, fx.Node):
            _replace(placeholder, arg)
            continue
        with graph.inserting_before(placeholder):
            renamed = _placeholder_for(graph, arg)
        _replace(placeholder, renamed)
        if isinstance(arg.meta.get("fxkit_sketch"), TreeSketch):
            # A number, which Dynamo was given inside a tensor.
            for item in list(renamed.users):
                _replace(item, renamed)
    return graph, owner


def _replace(node: fx.Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg(
            (user.args, user.kwargs), lambda one: value if one is node else one
        )
    node.graph.erase_node(node)


def _plain_copy(module: fx.GraphModule) -> tuple[fx.Graph, nn.Module]:
    graph, owner = fx.Graph(), nn.Module()
    twins: dict[fx.Node, fx.Node] = {}
    for node in module.graph.nodes:
        twin = twins[node] = copy_into(graph, node, twins.__getitem__)
        if node.op == "placeholder":
            twin.target = twin.name
        elif node.op in ("get_attr", "call_module"):
            value = operator.attrgetter(str(node.target))(module)
            twin.target = str(node.target).replace(".", "_")
            if isinstance(value, fx.GraphModule):
                value = module_of(*_plain_copy(value), twin.name)
                setattr(owner, twin.target, value)
            else:  # It stays out of the state_dict.
                vars(owner)[twin.target] = value
        elif dynamo.is_checkpoint(node):
            # Dynamo's own node only marks the region, and draws other random numbers in backward.
            twin.target = runtime.run_checkpointed
            twin.kwargs = {**twin.kwargs, "use_reentrant": False}
    return graph, owner


def module_of(graph: fx.Graph, owner: nn.Module, name: str) -> GraphModule:
    module = GraphModule(nn.Module(), fx.Graph(), name)
    vars(module).update({k: v for k, v in vars(owner).items() if k not in vars(module)})
    for child_name, child in owner.named_children():
        module.add_module(child_name, child)
    module.graph = graph
    return module


def break_of(module: fx.GraphModule | None) -> tuple[str | None, str | None, int | None]:
    """The reason, the file and the line of the break that ended one of Dynamo's graphs."""
    if module is None or (found := dynamo.break_of(module)) is None:
        return None, None, None
    reason, stack = found
    frames = [frame for frame in stack if is_user_file(frame.filename)] or stack
    # The title alone often leaves out what it was that Dynamo could not trace.
    explanation = re.search(r"Explanation: (.*)", reason)
    if reason.startswith("generic_jump"):
        reason = "Data-dependent branching on a tensor or a computed number"
    elif explanation:
        summary = re.sub(r"<function (\S+) at 0x\w+>", r"\1", explanation[1])
        reason = f"{re.split(_ASIDES, summary)[0].strip()}\n{reason}"
    return reason, frames[-1].filename, frames[-1].lineno
