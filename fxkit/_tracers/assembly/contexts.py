"""Turn the notes on nodes about modes and checkpoints into nodes.

A stretch of nodes noted with ``("grad", False)`` gets an ``enter_mode`` before it and a
``leave_mode`` after it. A stretch in a checkpoint moves into a subgraph, which one
``run_checkpointed`` node calls.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any

from torch import fx

from fxkit._graph import runtime
from fxkit._graph.outline import copy_value_meta, free_variables, used_outside
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.recording.node_meta import CHECKPOINT, CONTEXTS, Context


def add_context_nodes(editor: GraphEditor, graph: fx.Graph) -> None:
    """Do that for one graph. Its new subgraphs still have the notes of their inner contexts."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    _add_at_depth(editor, nodes, 0, None)


def _add_at_depth(
    editor: GraphEditor, nodes: list[fx.Node], depth: int, outer: fx.Node | None
) -> None:
    """``nodes`` share their first ``depth`` contexts, of which ``outer`` enters the last."""

    def context_of(node: fx.Node) -> Context | None:
        contexts = node.meta.get(CONTEXTS, ())
        return contexts[depth] if depth < len(contexts) else None

    stretches = [(context, list(group)) for context, group in itertools.groupby(nodes, context_of)]
    for context, stretch in stretches:
        if context is None:
            for node in stretch if outer is not None else ():
                if node.target in (runtime.guard, runtime.check_assert):
                    node.update_kwarg("modes", outer)  # It leaves them before it raises.
        elif context[0] == CHECKPOINT:
            _checkpoint(editor, stretch, depth + 1, dict(context[2]))
        else:
            options = {"outer": outer} if outer else {}
            with editor.inserting_before(stretch[0]) as add:
                entered = add(runtime.enter_mode, *context, **options)
            with editor.inserting_before(stretch[-1].next) as add:
                add(runtime.leave_mode, entered)
            _add_at_depth(editor, stretch, depth + 1, entered)


def _checkpoint(
    editor: GraphEditor, nodes: list[fx.Node], depth: int, options: dict[str, Any]
) -> None:
    inside, operands, results = set(nodes), free_variables(nodes), used_outside(nodes)
    name = editor.add_outlined("checkpointed", nodes, operands, results, depth)
    with editor.inserting_before(nodes[0]) as add:
        if "context_fn" in options:
            options["context_fn"] = add(editor.names.constant(options["context_fn"]))
        call = add(runtime.run_checkpointed, add(name), *operands, **options)
        for index, result in enumerate(results):
            item = copy_value_meta(result, add(operator.getitem, call, index))
            result.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        node.graph.erase_node(node)
