"""``no_grad``, autocast and checkpoints: first a note on each node, in the end nodes of their own.

Noting them keeps the graph flat while paths are being merged.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch.utils.checkpoint
from torch import fx

from fxkit._graph import runtime
from fxkit._tracers.assembly.editor import copy_value_notes, free_variables, outline
from fxkit._tracers.recording.node_meta import CONTEXTS

if TYPE_CHECKING:
    from fxkit._tracers.runs.capture import Capture
    from fxkit._tracers.runs.run import Run

Context = tuple[Any, ...]
CHECKPOINT = "checkpoint"
_CHECKPOINT_DEFAULTS = {
    "preserve_rng_state": True,
    "context_fn": torch.utils.checkpoint.noop_context_fn,
    "determinism_check": "default",
    "debug": False,
    "early_stop": True,
    "respect_saved_tensors_hooks": None,
}


class Contexts:
    """The contexts that the model's code is in, outermost first."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._entries: list[tuple[Context, Any]] = []
        self._checkpoints = itertools.count()
        self.current: tuple[Context, ...] = ()

    def enter(self, context: Context, owner: Any) -> None:
        self._entries.append((context, owner))
        self._update()

    def leave(self, owner: Any) -> None:
        """Leaving a grad mode also undoes the switches that were thrown inside it."""
        found = [index for index, entry in enumerate(self._entries) if entry[1] is owner]
        if found:
            (context, _), *inner = self._entries[found[-1] :]
            kept = [entry for entry in inner if entry[0][0] != context[0]]
            self._entries[found[-1] :] = kept
            self._update()

    def _update(self) -> None:
        self.current = tuple(
            context for context, _ in itertools.groupby(c for c, _ in self._entries)
        )

    def fixes(self, *kinds: str) -> bool:
        return any(context[0] in kinds for context in self.current)

    @contextlib.contextmanager
    def checkpoint(self, **options: Any) -> Iterator[None]:
        chosen = tuple(
            (name, value)
            for name, value in options.items()
            if name not in _CHECKPOINT_DEFAULTS or value != _CHECKPOINT_DEFAULTS[name]
        )
        self._run.forget_helpers()
        self.enter((CHECKPOINT, next(self._checkpoints), chosen), options)
        try:
            yield
        finally:
            self.leave(options)
            self._run.forget_helpers()


def materialise(capture: Capture, graph: fx.Graph) -> None:
    """Turn the notes into nodes that enter and leave modes, and into checkpointed subgraphs."""
    nodes = [node for node in graph.nodes if node.op not in ("placeholder", "output")]
    _materialise(capture, nodes, 0, None)
    for node in graph.nodes:
        node.meta.pop(CONTEXTS, None)


def _materialise(capture: Capture, nodes: list[fx.Node], depth: int, outer: fx.Node | None) -> None:
    def context_of(node: fx.Node) -> Any:
        return node.meta.get(CONTEXTS, ())[depth : depth + 1]

    for found, group in [(key, list(group)) for key, group in itertools.groupby(nodes, context_of)]:
        if not found:
            for node in group if outer is not None else ():
                if node.target in (runtime.guard, runtime.check_assert):
                    node.update_kwarg("modes", outer)
        elif found[0][0] == CHECKPOINT:
            _checkpoint(capture, group, depth + 1, dict(found[0][2]))
        else:
            with capture.inserting_before(group[0]) as add:
                entered = add(runtime.enter_mode, *found[0], **({"outer": outer} if outer else {}))
            with capture.inserting_before(group[-1].next) as add:
                add(runtime.leave_mode, entered)
            _materialise(capture, group, depth + 1, entered)


def _checkpoint(
    capture: Capture, nodes: list[fx.Node], depth: int, options: dict[str, Any]
) -> None:
    inside = set(nodes)
    results = [node for node in nodes if not inside.issuperset(node.users)]
    operands = free_variables(nodes, ())
    body = outline(nodes, {node: node for node in operands}, operands, results, depth)
    name = capture.add_subgraph("checkpointed", body)
    with capture.inserting_before(nodes[0]) as add:
        if "context_fn" in options:
            options["context_fn"] = add(capture.names.constant(options["context_fn"]))
        call = add(runtime.run_checkpointed, add(name), *operands, **options)
        for index, result in enumerate(results):
            item = copy_value_notes(result, add(operator.getitem, call, index))
            result.replace_all_uses_with(item, lambda user: user not in inside)
    for node in reversed(nodes):
        node.graph.erase_node(node)
