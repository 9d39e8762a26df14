"""Cut a joint graph in two where backward begins, so that nothing is computed twice.

PyTorch's partitioners need tags that only ``torch.compile`` sets, and may recompute. Here a node
belongs to backward if autograd recorded it or it needs a gradient, and every value that crosses the
cut is saved. The gradient of the loss is no input: backward begins with ``ones_like(loss)``.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxkit._graph.module import GraphModule
from fxkit._graph.outline import free_variables, outline

if TYPE_CHECKING:
    from fxkit._compat.aot.joint import Joint

aten = torch.ops.aten
#: The key, in a placeholder's ``meta``, of its role and name, such as ``("parameter", "0.bias")``.
INPUT_LABEL = "fxkit_input"


def split(
    joint: Joint, labels: Sequence[tuple[str, str]], loss: int
) -> tuple[GraphModule, GraphModule, GraphModule, list[str]]:
    """The joint, forward and backward graphs, and the names of the values between the last two.

    Args:
        joint: What AOTAutograd has traced.
        labels: The role and the name of each input.
        loss: The position of the loss among the outputs.
    """
    graph, early, results, gradients = _forward_first(joint, labels, loss)
    inputs = graph.find_nodes(op="placeholder")
    forward = [node for node in graph.nodes if node in early and node.op != "placeholder"]
    backward = [node for node in graph.nodes if node not in early and node.op != "output"]
    crossing = free_variables(backward, gradients)
    # Constants and subgraphs are attributes, which each graph fetches for itself.
    attributes = [node for node in crossing if node.op == "get_attr"]
    saved = [node for node in crossing if node.op != "get_attr"]

    def part(name: str, nodes: list[fx.Node], given: list[fx.Node], returned: Any) -> GraphModule:
        outlined = outline(nodes, given, returned)
        for node in given:
            outlined.copies[node].meta = dict(node.meta)
        return GraphModule(joint.module, outlined.graph, name)

    return (
        GraphModule(joint.module, graph, "Joint"),
        part("Forward", forward, inputs, [*results, *saved]),
        part("Backward", [*attributes, *backward], saved, gradients),
        [node.name for node in saved],
    )


def _forward_first(
    joint: Joint, labels: Sequence[tuple[str, str]], loss: int
) -> tuple[fx.Graph, set[fx.Node], list[Any], list[Any]]:
    """A copy with all of forward before backward, its forward nodes, its results and gradients."""
    graph = fx.Graph()
    copies = {
        node: _placeholder(graph, node, label)
        for node, label in zip(joint.inputs, labels, strict=True)
    }

    def copy(nodes: list[fx.Node]) -> None:
        for node in nodes:
            if node.target is aten.detach.default:  # It was for autograd, which has run.
                copies[node] = copies[node.all_input_nodes[0]]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)

    calls = [node for node in joint.module.graph.nodes if node.op not in ("placeholder", "output")]
    late = set(joint.tangents)
    for node in calls:
        if node in joint.backward or not late.isdisjoint(node.all_input_nodes):
            late.add(node)

    copy([node for node in calls if node not in late])
    early = set(graph.nodes)
    results = list(fx.map_arg([*joint.outputs, *joint.written.values()], copies.__getitem__))
    for tangent, value in joint.tangents.items():
        # Only the loss has a gradient. The new value of an input is like any other result.
        is_loss = value == ("output", loss)
        like = results[loss] if is_loss else copies[joint.written[value[1]]]
        make = aten.ones_like.default if is_loss else aten.zeros_like.default
        copies[tangent] = graph.create_node("call_function", make, (like,), name="seed")
        copies[tangent].meta["val"] = tangent.meta["val"]
        copies[tangent].stack_trace = like.stack_trace
    copy([node for node in calls if node in late])
    gradients = [copies[node] for node in joint.gradients.values()]
    graph.output((*results, *gradients))
    graph.eliminate_dead_code()
    return graph, early, results, gradients


def _placeholder(graph: fx.Graph, like: fx.Node, label: tuple[str, str]) -> fx.Node:
    node = graph.placeholder("_".join(re.findall(r"[A-Za-z0-9]+", label[1])) or "input")
    node.target = node.name  # The graph has made it unique and legal.
    node.meta = {key: value for key, value in like.meta.items() if key != "desc"}
    node.meta[INPUT_LABEL] = label
    return node
