"""Cut a joint graph in two where backward begins, so that nothing is computed twice."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from fxkit._graph.module import GraphModule

aten = torch.ops.aten


def split(
    joint: Any, labels: Sequence[tuple[str, str]], loss: int, is_backward: Callable[[fx.Node], bool]
) -> tuple[GraphModule, GraphModule, GraphModule, list[str]]:
    """The joint, forward and backward graphs, and the names of the values between the last two.

    ``labels`` holds the name and the role of each input.
    """
    graph = fx.Graph()
    env: dict[fx.Node, fx.Node] = {}
    for node, (name, role) in zip(joint.inputs, labels, strict=True):
        env[node] = _placeholder(graph, node, name)
        env[node].meta["fxkit_input"] = role, name
    inputs = list(env.values())

    def copied(values: Iterable[Any]) -> list[Any]:
        return [env[value] if isinstance(value, fx.Node) else value for value in values]

    def copy(node: fx.Node) -> None:
        if node.target is aten.detach.default:  # Autograd's business, and it is done.
            env[node] = env[node.all_input_nodes[0]]
        else:
            env[node] = graph.node_copy(node, env.__getitem__)

    late = set(joint.tangents)
    body = [node for node in joint.module.graph.nodes if node.op not in ("placeholder", "output")]
    for node in body:
        if is_backward(node) or not late.isdisjoint(node.all_input_nodes):
            late.add(node)
        else:
            copy(node)
    results = copied([*joint.outputs, *joint.written.values()])
    early = set(graph.nodes)
    for tangent, index in joint.tangents.items():
        # Only the loss has a gradient. An input that was written to is like any other result.
        make = aten.ones_like.default if index == loss else aten.zeros_like.default
        like = results[loss] if index == loss else _written(joint, tangent, env)
        env[tangent] = graph.create_node("call_function", make, (like,), name="seed")
        env[tangent].meta["val"] = tangent.meta["val"]
    for node in body:
        if node in late:
            copy(node)
    gradients = copied(joint.gradients.values())
    graph.output((*results, *gradients))
    graph.eliminate_dead_code()

    forward = [node for node in graph.nodes if node in early and node.op != "placeholder"]
    backward = [node for node in graph.nodes if node not in early and node.op != "output"]
    wanted = [*(one for node in backward for one in node.all_input_nodes), *gradients]
    crossing = [node for node in dict.fromkeys(wanted) if node in early]
    # Constants and subgraphs are attributes, which each graph fetches for itself.
    backward = [*(node for node in crossing if node.op == "get_attr"), *backward]
    saved = [node for node in crossing if node.op != "get_attr"]
    return (
        GraphModule(joint.module, graph, "Joint"),
        GraphModule(joint.module, _part(inputs, forward, [*results, *saved]), "Forward"),
        GraphModule(joint.module, _part(saved, backward, gradients), "Backward"),
        [node.name for node in saved],
    )


def _written(joint: Any, tangent: fx.Node, env: dict[fx.Node, fx.Node]) -> fx.Node:
    return env[joint.written[tangent.meta["desc"].output.mutated_input.idx]]


def _placeholder(graph: fx.Graph, like: fx.Node, name: str) -> fx.Node:
    node = graph.placeholder("_".join(re.findall(r"[A-Za-z0-9]+", name)) or "input")
    node.target = node.name  # The graph has made it unique and legal.
    node.meta = {key: value for key, value in like.meta.items() if key != "desc"}
    return node


def _part(inputs: list[fx.Node], nodes: list[fx.Node], outputs: list[Any]) -> fx.Graph:
    graph, env = fx.Graph(), {}
    for node in inputs:
        env[node] = graph.placeholder(node.name)
        env[node].meta = dict(node.meta)
    for node in nodes:
        env[node] = graph.node_copy(node, env.__getitem__)
    graph.output(fx.map_arg(tuple(outputs), env.__getitem__))
    return graph
