"""Find what the rest of a graph could notice of a replacement, although the values are equal.

A region's steps are spread among other nodes, and the box runs all at once, where the last result
stood. Nothing in between may write to what the region has read, draw random numbers out of turn, or
count on a tensor inside the region.
"""

from __future__ import annotations

import bisect
from collections.abc import Container, Sequence

from torch import fx

from fxkit._recognize.regions import Region
from fxkit._recognize.steps import Steps, is_functional, only_reads


def why_not_replaceable(steps: Steps, region: Region, claimed: Container[fx.Node]) -> str:
    """The reason, which calls the region "it", or ``""``."""
    if len({steps[node].segment for node in region.cut.members}) > 1:
        return "a call that may switch a mode stands between its results"
    return (
        _why_inside_is_needed(steps, region)
        or _why_circular(steps, region)
        or _why_written_meanwhile(steps, region)
        or _why_draws_differ(steps, region)
        or _why_cannot_wait(steps, region, claimed)
    )


def waiting_for(results: Sequence[fx.Node]) -> list[fx.Node]:
    """The nodes before the last result that depend on an earlier one, in order.

    They must move behind the box. The region's own steps may be among them.
    """
    last = max(results)
    found: set[fx.Node] = set()
    pending = list(results)
    while pending:
        users = {user for user in pending.pop().users if user < last} - found
        pending += users
        found |= users
    return sorted(found)


def _why_inside_is_needed(steps: Steps, region: Region) -> str:
    """A step that other nodes use stays in the graph, but the results no longer come from it."""
    members = region.cut.members
    for member in region.nodes:
        if member in members and member not in region.results:
            for user in member.users:
                if _is_unknown(steps, user):
                    return f"the node {user.name} is given a tensor inside it, and may set a hook"
    for writer in members.intersection(map(steps.writers.get, region.cut.leaves)):
        if writer not in region.results and not members.issuperset(steps.readers(writer)):
            return "it writes to one of its tensors, and other nodes use what it has written"
    for result in region.results:
        source = result
        while source in members and steps[source].behaviour.is_view:
            source = steps[source].tensor_inputs[0]
            if source in members and not members.issuperset(steps.readers(source)):
                return "its result is a view of a tensor that other nodes use"
    return ""


def _why_circular(steps: Steps, region: Region) -> str:
    """The region would have to run before the box that replaces it."""
    members, leaves = region.cut.members, region.cut.leaves
    last_leaf = max(leaves)
    seen, pending = set(members), list(members)
    while pending:
        readers = {node for node in steps.readers(pending.pop()) if node <= last_leaf} - seen
        if not readers.isdisjoint(leaves):
            return "one of its tensors is computed from one inside it"
        pending += readers
        seen |= readers
    return ""


def _why_written_meanwhile(steps: Steps, region: Region) -> str:
    members = region.cut.members
    between = _between(steps, steps.opaque, min(members), max(members))
    are_layers = steps.layers_own_their_results and all(n.op == "call_module" for n in between)
    for opaque in between[-1:]:
        earlier = [member for member in members if member < opaque]
        read = [given for member in earlier for given in steps[member].tensor_inputs]
        if _can_be_reached(steps, [*earlier, *read], are_layers):
            return f"the node {opaque.name} stands in its middle, and may write to its tensors"
    return ""


def _can_be_reached(steps: Steps, tensors: list[fx.Node], by_layers: bool) -> bool:
    """Whether code that is no step has made one of these tensors or been given it, or a view.

    ``by_layers`` asks about layers alone, which cannot reach what another layer has returned.
    """

    def is_alias(node: fx.Node) -> bool:
        behaviour = steps[node].behaviour if node in steps else None
        return behaviour is not None and (behaviour.is_view or behaviour.written is not None)

    seen, pending = set(tensors), list(tensors)
    while pending:
        node = pending.pop()
        if node not in steps and not (by_layers and node.op == "call_module"):
            return True
        users = steps.readers(node)
        if any(user not in steps and user.op != "output" for user in users):
            return True
        aliases = {user for user in users if user in steps and is_alias(user)}
        aliases.update(steps[node].tensor_inputs if is_alias(node) else ())
        pending += aliases - seen
        seen |= aliases
    return False


def _why_draws_differ(steps: Steps, region: Region) -> str:
    own = [node for node in region.nodes if steps[node].behaviour.draws]
    if not own:
        return ""
    if _between(steps, steps.drawing, own[0], max(region.results)) != own:
        return "other random numbers may be drawn in its middle"
    # A step that other nodes use stays in the graph, where it would draw a second time.
    inside = set(region.nodes)
    later = [node for node in region.nodes if node >= own[0] and node not in region.results]
    if any(not inside.issuperset(node.users) for node in later):
        return "other nodes use its random numbers"
    return ""


def _why_cannot_wait(steps: Steps, region: Region, claimed: Container[fx.Node]) -> str:
    waiting = [node for node in waiting_for(region.results) if node not in region.nodes]
    if not waiting:
        return ""
    if not set(waiting).isdisjoint(region.inputs):
        return "one of its inputs is computed from one of its results"
    if _between(steps, steps.opaque, waiting[0], max(region.results)):
        return "a call that may write stands between its results"
    for node in waiting:
        can_move = not steps[node].behaviour.draws if node in steps else only_reads(node)
        if node in claimed or not can_move:
            return f"the node {node.name} needs one of its results before the others are there"
    return ""


def _is_unknown(steps: Steps, node: fx.Node) -> bool:
    """Whether the node may do anything to a tensor that it is given, or hand it on."""
    if node in steps or node.op == "output" or is_functional(node):
        return False
    return node in steps.with_tensors or not only_reads(node)


def _between(steps: Steps, nodes: list[fx.Node], first: fx.Node, last: fx.Node) -> list[fx.Node]:
    """Those of some nodes, which are in order, from ``first`` to ``last``."""
    place = steps.position.__getitem__
    start = bisect.bisect_left(nodes, place(first), key=place)
    return nodes[start : bisect.bisect_right(nodes, place(last), key=place)]
