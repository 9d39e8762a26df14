"""Move nodes into a graph of their own."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import fx

from fxkit._graph.pickling import copy_node
from fxkit._tracers.recording.node_meta import CONTEXTS, SKETCH, leaves_of


def copy_value_notes(source: fx.Node, target: fx.Node) -> fx.Node:
    """Say that ``target`` has the value of ``source``."""
    target.meta.update(
        {key: source.meta[key] for key in (SKETCH, "tensor_meta") if key in source.meta}
    )
    return target


def free_variables(nodes: Sequence[fx.Node], results: Any) -> list[fx.Node]:
    """The nodes from outside that these nodes, or the results, use."""
    used = [one for node in nodes for one in node.all_input_nodes]
    used += [one for one in leaves_of(results) if isinstance(one, fx.Node)]
    inside = set(nodes)
    return list(dict.fromkeys(one for one in used if one not in inside))


def outline(
    nodes: Sequence[fx.Node],
    passed_as: Mapping[fx.Node, fx.Node],
    operands: Sequence[fx.Node],
    results: Sequence[Any],
    depth: int,
) -> fx.Graph:
    """A graph that takes ``operands`` and returns a tuple. It is called ``depth`` contexts deep."""
    graph = fx.Graph()
    inputs = {one: copy_value_notes(one, graph.placeholder(one.name)) for one in operands}
    twins = {node: inputs[operand] for node, operand in passed_as.items()}
    for node in nodes:
        twin = twins[node] = copy_node(
            node, graph, *fx.map_arg((node.args, node.kwargs), twins.__getitem__)
        )
        twin.meta[CONTEXTS] = node.meta.get(CONTEXTS, ())[depth:]
    graph.output(fx.map_arg(tuple(results), twins.__getitem__))
    return graph
