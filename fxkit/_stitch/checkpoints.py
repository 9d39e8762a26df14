"""Put the pieces that ran inside a checkpoint into a checkpoint again.

A break inside ``checkpoint(block, x)`` cuts the block into several pieces. Their calls move into a
module of their own::

    a = self.piece_1(x)        becomes      result = run_checkpointed(self.checkpoint_0, x)
    print_text("inside")                    b = result[0]
    b = self.piece_2(a)
"""

from __future__ import annotations

import functools
import itertools
import operator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, fx, nn

from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._graph.outline import free_variables, outline
from fxkit._stitch import pieces
from fxkit._stitch.node_meta import CHECKPOINTS


@dataclass(eq=False)
class Checkpoint:
    """One call of ``torch.utils.checkpoint.checkpoint``."""

    options: dict[str, Any]

    @property
    def is_reentrant(self) -> bool:
        return bool(self.options["use_reentrant"])


def checkpoint_arguments(*tensors: Tensor) -> None:
    """Marks, in the flat graph, the start of a reentrant checkpoint. It never runs."""


def checkpoint_result(tensor: Tensor) -> None:
    """Marks, in the flat graph, a tensor that a reentrant checkpoint returns. It never runs."""


def refuse_leaks(flat_graph: fx.Graph) -> None:
    """Refuse a value that is used outside a reentrant checkpoint which did not return it.

    In the model such a value has no gradient. In the module it would be a result, and have one.
    """
    for node in flat_graph.nodes:
        around = node.meta.get(CHECKPOINTS, ())
        if node.target is checkpoint_result:
            around = around[:-1]
        reentrant = {checkpoint for checkpoint in around if checkpoint.is_reentrant}
        if not all(reentrant.issubset(user.meta.get(CHECKPOINTS, ())) for user in node.users):
            raise TraceError(
                "Cannot stitch: a value leaves a reentrant checkpoint without being returned.\n"
                f"{node.meta['stack_trace']}\nReturn it, or pass use_reentrant=False."
            )


def outline_checkpoints(
    graph: fx.Graph, piece_modules: dict[str, nn.Module], depth: int = 0
) -> dict[str, nn.Module]:
    """Move each checkpoint into a module, and return the modules that the graph still calls.

    ``depth`` is the number of checkpoints that the graph itself lies in.
    """

    def checkpoint_of(node: fx.Node) -> Checkpoint | None:
        around: tuple[Checkpoint, ...] = node.meta.get(CHECKPOINTS, ())
        return around[depth] if len(around) > depth else None

    # FX's own iterator starts over once it has ended, which `groupby` would never get out of.
    grouped = itertools.groupby(list(graph.nodes), checkpoint_of)
    groups = [(checkpoint, list(nodes)) for checkpoint, nodes in grouped]
    children: dict[str, nn.Module] = {}
    numbers = itertools.count()
    for checkpoint, nodes in groups:
        if checkpoint is None:
            for node in nodes:
                node.meta.pop(CHECKPOINTS, None)
                if node.op == "call_module":
                    children[str(node.target)] = piece_modules[str(node.target)]
        else:
            name = f"checkpoint_{next(numbers)}"
            body = _replace_with_call(graph, nodes, name, checkpoint)
            owner = nn.ModuleDict(outline_checkpoints(body, piece_modules, depth + 1))
            children[name] = pieces.module_of(body, owner, "Checkpoint")
    return children


def _replace_with_call(
    graph: fx.Graph, nodes: list[fx.Node], name: str, checkpoint: Checkpoint
) -> fx.Graph:
    """Replace the nodes with a checkpointed call of the attribute ``name``, and return its body."""
    following = nodes[-1].next
    if checkpoint.is_reentrant:
        # It gives gradients only if one of its own arguments needs one, so those stay the model's.
        marker, *nodes = nodes
        arguments = marker.all_input_nodes
        graph.erase_node(marker)
    else:
        arguments = free_variables(nodes)
    closure = [node for node in free_variables(nodes) if node not in arguments]
    body = outline(nodes, [*closure, *arguments])

    with graph.inserting_before(following):
        function = graph.create_node("get_attr", name)
        if closure:
            function = graph.call_function(functools.partial, (function, *closure))
        call = graph.call_function(
            runtime.run_checkpointed, (function, *arguments), checkpoint.options
        )
        for position, result in enumerate(body.results):
            item = graph.call_function(operator.getitem, (call, position))
            item.meta = pieces.kept_meta(result)
            for user in set(result.users).difference(nodes):
                user.replace_input_with(result, item)
    for node in reversed(nodes):
        graph.erase_node(node)
    return body.graph
