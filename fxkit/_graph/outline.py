"""Copy some nodes of a graph into a graph of their own.

For ``a = x.sin(); b = a * y; c = b + a`` and the nodes ``a`` and ``b``::

    free_variables([a, b])  # [x, y]
    used_outside([a, b])    # [a, b]
    outline([a, b])         # def forward(x, y): a = x.sin(); b = a * y; return (a, b)

The original graph is left as it is. What takes the nodes' place there is the caller's choice.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from torch import fx

from fxkit._graph.pickling import copy_node

T = TypeVar("T")
#: The entries of ``node.meta`` that describe a node's value, and not its call.
VALUE_KEYS = ("fxkit_sketch", "tensor_meta", "val", "example_value", "type")


class Outlined(NamedTuple):
    """A graph that takes ``inputs`` and returns the tuple of ``results``."""

    graph: fx.Graph
    #: These two are in terms of the original graph.
    inputs: list[fx.Node]
    results: list[Any]
    #: The node of the new graph that stands for each original one.
    copies: dict[fx.Node, fx.Node]


def copy_value_meta(source: fx.Node, target: fx.Node) -> fx.Node:
    """Note that ``target`` has the value of ``source``, and return it."""
    target.meta.update({key: source.meta[key] for key in VALUE_KEYS if key in source.meta})
    return target


def free_variables(nodes: Sequence[fx.Node], results: Any = ()) -> list[fx.Node]:
    """The nodes from outside that these nodes or the results use, in the order of first use."""
    used = [source for node in nodes for source in node.all_input_nodes]
    fx.map_arg(results, used.append)
    inside = set(nodes)
    return list(dict.fromkeys(node for node in used if node not in inside))


def used_outside(nodes: Sequence[fx.Node]) -> list[fx.Node]:
    """Those of the nodes that some other node uses."""
    inside = set(nodes)
    return [node for node in nodes if not inside.issuperset(node.users)]


def outline(
    nodes: Sequence[fx.Node],
    inputs: Sequence[fx.Node] | None = None,
    results: Sequence[Any] | None = None,
    passed_as: Mapping[fx.Node, fx.Node] | None = None,
) -> Outlined:
    """Copy ``nodes``, which are in order, into a new graph.

    Args:
        nodes: What to copy. The copies keep their names and get a ``meta`` of their own.
        inputs: The nodes that become placeholders. By default the free variables.
        results: What to return. By default the nodes that are used outside.
        passed_as: For a free variable that is none of ``inputs``, the input that has its value.
    """
    results = used_outside(nodes) if results is None else results
    inputs = free_variables(nodes, results) if inputs is None else inputs
    graph = fx.Graph()
    placeholders = {node: copy_value_meta(node, graph.placeholder(node.name)) for node in inputs}
    for placeholder in placeholders.values():
        placeholder.target = placeholder.name
    copies = placeholders | {node: placeholders[given] for node, given in (passed_as or {}).items()}
    for node in nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = copy_node(node, graph, args, kwargs)
    graph.output(fx.map_arg(tuple(results), copies.__getitem__))
    return Outlined(graph, list(inputs), list(results), copies)


def reachable(
    nodes: Iterable[T],
    neighbours: Callable[[T], Iterable[T]],
    is_inside: Callable[[T], bool] = lambda node: True,
) -> set[T]:
    """Some nodes and all that ``neighbours`` leads to from them, as far as they lie inside."""
    found, pending = set[T](), list(nodes)
    while pending:
        if (node := pending.pop()) not in found and is_inside(node):
            found.add(node)
            pending += neighbours(node)
    return found


#: The neighbours of a node, against the flow of values and with it.
INPUTS, USERS = operator.attrgetter("all_input_nodes"), operator.attrgetter("users")
