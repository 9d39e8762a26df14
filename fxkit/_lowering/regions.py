"""Turn each connected region of tagged nodes into one call of a box.

With ``a``, ``b`` and ``d`` tagged::

    a = x.sin()                    b = region_1(x)
    b = a * 2              ->      c = b.cumsum(0)
    c = b.cumsum(0)                d = region_2(b, c)
    d = b * c

``b`` and ``d`` are connected, but a value leaves through ``c`` and comes back, so there is a cut.

A region runs where its last node stood. The untagged nodes between its first and its last one then
change places with some of its nodes. That is allowed only if they are pure and the region at most
draws random numbers; otherwise it is cut there too. Purity is found by running a node on fakes.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import SKETCH, sketch
from fxkit._boxes.targets import box_in_namespace, box_of
from fxkit._compat import shapes
from fxkit._compat.dispatch import tree_leaves
from fxkit._graph.outline import USERS, copy_value_meta, outline, reachable
from fxkit._graph.pickling import graph_from_state, graph_state
from fxkit._graph.runtime import augmented, guard
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import is_runtime_helper, is_selected
from fxkit._lowering.planner import Planner
from fxkit._operators.metadata import Purity
from fxkit._operators.tree import Constant
from fxkit._state.functions import taking
from fxkit._stored import stored


@stored("Region")
class RegionBody:
    """The body of a region's box: a graph with no state, which compares by what it computes."""

    def __init__(self, name: str, graph: fx.Graph) -> None:
        """The graph's nodes are named by their position, so that equal graphs read the same."""
        self.__name__, self._graph = name, graph
        taking([node.name for node in graph.find_nodes(op="placeholder")], self)
        # The generated function never reads its `self`, since modules come in as arguments.
        self._forward = type(fx.GraphModule(nn.Module(), graph)).forward
        self._text = name, *(repr((node.args, node.kwargs)) for node in graph.nodes)
        # The text alone would miss the targets, and constants whose `repr` leaves something out.
        leaves = tree_leaves([(node.target, node.args, node.kwargs) for node in graph.nodes])
        self._constants = [
            Constant(leaf) for leaf in leaves if not isinstance(leaf, fx.Node | slice)
        ]

    def __call__(self, *inputs: Any) -> Any:
        return self._forward(None, *inputs)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RegionBody):
            return NotImplemented
        return self._text == other._text and self._constants == other._constants

    def __hash__(self) -> int:
        return hash(self._text)

    def __getstate__(self) -> tuple[str, Any]:
        return self.__name__, graph_state(self._graph)

    def __setstate__(self, state: tuple[str, Any]) -> None:
        RegionBody.__init__(self, state[0], graph_from_state(state[1]))

    def __repr__(self) -> str:
        return f"Region({self.__name__!r})"


class RegionMaker:
    """Replaces the regions of one module's graphs. Equal regions get one box."""

    def __init__(self, tag: str, planner: Planner) -> None:
        self._tag = tag
        self._purity = functools.cache(functools.partial(_purity_of, planner))
        self._boxes: dict[RegionBody, Box[..., Any]] = {}

    def replace_regions(self, owner: fx.GraphModule) -> list[fx.Node]:
        """Put a call of a box in the place of each region, and return those calls."""
        regions = _find_regions(owner.graph, self._is_member, self._purity)
        calls = [self._replace(region) for region in regions if _may_compute_tensors(region)]
        owner.recompile()
        return calls

    def _is_member(self, node: fx.Node) -> bool:
        if not node.op.startswith("call_"):
            return False
        if is_runtime_helper(node.target):
            return node.target is augmented and self._tag in tags(node)
        return self._tag in tags(node) or is_selected(node, self._tag)

    def _replace(self, region: list[fx.Node]) -> fx.Node:
        region = sorted(region)  # Replacing an earlier region may have moved some of its nodes.
        graph, last = region[0].graph, region[-1]
        dependents = sorted(reachable(region, USERS, lambda node: node < last) - set(region))
        for node in region:
            if node.op == "call_module":
                _take_module_as_argument(node)
        outlined = outline(region)
        with graph.inserting_before(last):
            call = graph.call_function(self._box_for(outlined.graph), tuple(outlined.inputs))
            call.meta = {
                k: last.meta[k] for k in ("stack_trace", "nn_module_stack") if k in last.meta
            }
            tags(call).update(set.intersection(*(set(tags(node)) for node in region)))
            tags(call).update([self._tag, OPAQUE])
            _hand_out_results(call, outlined.results)
        for node in dependents:
            last.prepend(node)
        for node in reversed(region):
            graph.erase_node(node)
        return call

    def _box_for(self, graph: fx.Graph) -> Box[..., Any]:
        output = graph.output_node()
        results: Any = output.args[0]
        if len(results) < 2:
            output.args = (results[0] if results else None,)
        for position, node in enumerate(graph.nodes):
            node.name, node.meta, node.type = f"value_{position}", {}, None
            if node.op == "placeholder":
                node.name = node.target = f"input_{position}"
        region = RegionBody(self._tag, graph)
        if region not in self._boxes:
            self._boxes[region] = box_in_namespace(region, "fxkit_regions")
        return self._boxes[region]


def _purity_of(planner: Planner, node: fx.Node) -> Purity:
    """How a node may be moved. One that writes, or of which nothing is known, counts as effects."""
    if not node.op.startswith("call_") or node.target is guard:
        return Purity.PURE  # A guard only reads. If it fails, the call has no result anyway.
    if is_runtime_helper(node.target):
        return Purity.EFFECTS
    return planner.purity_of(node)


def _find_regions(
    graph: fx.Graph, is_member: Callable[[fx.Node], bool], purity: Callable[[fx.Node], Purity]
) -> list[list[fx.Node]]:
    """The regions, each in the graph's order. A node joins as many of its inputs' as it can."""
    nodes = list(graph.nodes)
    position = {node: index for index, node in enumerate(nodes)}
    region_of: dict[fx.Node, list[fx.Node]] = {}

    def can_be_one_call(members: list[fx.Node]) -> bool:
        inside = set(members)
        span = nodes[position[members[0]] : position[members[-1]]]
        between = [node for node in span if node not in inside and node.op.startswith("call_")]
        if not between:
            return True
        return (
            not _comes_back(members, region_of, position)
            and all(purity(node) is Purity.PURE for node in between)
            and all(purity(node) in (Purity.PURE, Purity.RANDOM) for node in members)
        )

    for node in filter(is_member, nodes):
        sources = {id(region_of[n]): region_of[n] for n in node.all_input_nodes if n in region_of}
        latest_first = sorted(sources.values(), key=lambda region: -position[region[-1]])
        region = [node]
        for count in range(len(latest_first), 0, -1):
            joined = [member for source in latest_first[:count] for member in source]
            candidate = sorted([*joined, node], key=position.__getitem__)
            if can_be_one_call(candidate):
                region = candidate
                break
        region_of.update(dict.fromkeys(region, region))
    return [region for node, region in region_of.items() if node is region[-1]]


def _comes_back(
    members: list[fx.Node], region_of: dict[fx.Node, list[fx.Node]], position: dict[fx.Node, int]
) -> bool:
    """Whether a value leaves the members and comes back. Each other region counts as one node."""
    inside, end = set(members), position[members[-1]]
    outside = reachable(
        (user for member in members for user in member.users if user not in inside),
        lambda node: [*node.users, *region_of.get(node, ())],
        lambda node: position[node] <= end,
    )
    return not inside.isdisjoint(outside)


def _take_module_as_argument(node: fx.Node) -> None:
    """Turn ``self.linear(x)`` into ``linear(x)``, so that its parameters become operands."""
    with node.graph.inserting_before(node):
        module = node.graph.create_node("get_attr", node.target)
    box = box_of(node)
    if box is not None and "fxkit_box" in node.meta:  # It was a box only while it was traced.
        node.op, node.target = "call_function", box
    else:
        node.op, node.target = "call_method", "__call__"
    node.args = (module, *node.args)


def _hand_out_results(call: fx.Node, results: list[fx.Node]) -> None:
    """Give the call's results to the nodes that used the region's."""
    if len(results) == 1:
        results[0].replace_all_uses_with(copy_value_meta(results[0], call))
        return
    for index, result in enumerate(results):
        item = call.graph.call_function(operator.getitem, (call, index))
        result.replace_all_uses_with(copy_value_meta(result, item))
    if all(SKETCH in result.meta for result in results):
        call.meta[SKETCH] = sketch(_fake_values(results) or None)


def _fake_values(nodes: Iterable[fx.Node]) -> tuple[Any, ...]:
    with shapes.Sandbox().mode:
        return tuple(node.meta[SKETCH].make() for node in nodes)


def _may_compute_tensors(region: list[fx.Node]) -> bool:
    """False for a region that is known to work on sizes and other numbers alone."""
    if not all(SKETCH in node.meta and node.users for node in region):
        return True
    return any(isinstance(leaf, Tensor) for leaf in tree_leaves(_fake_values(region)))
