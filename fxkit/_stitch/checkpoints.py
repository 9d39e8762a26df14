"""Put the pieces that ran inside a checkpoint into a checkpoint again."""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._stitch import pieces


@dataclass(eq=False)
class Region:
    """One checkpoint. The nodes that lie in it name it in ``meta["regions"]``."""

    options: dict[str, Any]


def checkpoint_arguments(*tensors: Tensor) -> None:
    """On the tape, the first node of a reentrant checkpoint."""


def checkpoint_result(tensor: Tensor) -> None:
    """On the tape, a tensor that a reentrant checkpoint returns."""


def refuse_leaks(tape: fx.Graph) -> None:
    """What leaves a reentrant checkpoint by a side door has no gradient, but a result has one."""
    for node in tape.nodes:
        regions = node.meta.get("regions", ())
        closed = {region for region in regions if region.options["use_reentrant"]}
        if node.target is checkpoint_result:
            closed.remove(regions[-1])
        if not all(closed.issubset(user.meta.get("regions", ())) for user in node.users):
            raise TraceError(
                "Cannot stitch: a value leaves a reentrant checkpoint without being returned.\n"
                f"{node.meta['stack_trace']}\nReturn it, or pass use_reentrant=False."
            )


def outline_checkpoints(
    graph: fx.Graph, modules: dict[str, nn.Module], depth: int = 0
) -> dict[str, nn.Module]:
    """Move each checkpoint at this depth into a module, and return the modules that are left."""

    def region_of(node: fx.Node) -> Region | None:
        return next(iter(node.meta.get("regions", ())[depth:]), None)

    children: dict[str, nn.Module] = {}
    numbers = itertools.count()
    for region, nodes in [
        (key, list(group)) for key, group in itertools.groupby([*graph.nodes], region_of)
    ]:
        if region is not None:
            name = f"checkpoint_{next(numbers)}"
            body = _outline(graph, nodes, name, region)
            owner = nn.ModuleDict(outline_checkpoints(body, modules, depth + 1))
            children[name] = pieces.module_of(body, owner, "Checkpoint")
            continue
        for node in nodes:
            node.meta.pop("regions", None)
            if node.op == "call_module":
                children[str(node.target)] = modules[str(node.target)]
    return children


def _outline(graph: fx.Graph, nodes: list[fx.Node], name: str, region: Region) -> fx.Graph:
    arguments = None
    if region.options["use_reentrant"]:
        marker, *nodes = nodes
        arguments = marker.all_input_nodes
        place = marker.next
        graph.erase_node(marker)
    else:
        place = nodes[0]
    needed = pieces.inputs_of(nodes)
    arguments = needed if arguments is None else arguments
    # A reentrant checkpoint gives gradients only if one of its own arguments needs one.
    closure = [node for node in needed if node not in arguments]
    body, _, returns = pieces.outline(nodes, [*closure, *arguments])
    for node, twin in zip(
        nodes, [one for one in body.nodes if one.op.startswith("call_")], strict=True
    ):
        twin.meta["regions"] = node.meta["regions"]

    with graph.inserting_before(place):
        function = graph.create_node("get_attr", name)
        if closure:
            function = graph.call_function(functools.partial, (function, *closure))
        call = graph.call_function(runtime.run_checkpointed, (function, *arguments), region.options)
        for position, node in enumerate(returns):
            item = graph.call_function(operator.getitem, (call, position))
            item.meta = pieces.notes_of(node)
            for user in set(node.users).difference(nodes):
                user.replace_input_with(node, item)
    for node in reversed(nodes):
        graph.erase_node(node)
    return body
