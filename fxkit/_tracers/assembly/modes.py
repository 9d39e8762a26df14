"""Merge the graphs of a model's modes into one that reads the flags on each call.

Each graph comes with its pattern, which has a ``t`` or an ``f`` for each flag that the model asked
about. The merged graph picks only where they differ, and guards against patterns that were not
traced, such as one part of the model in ``train()`` and another in ``eval()``.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._errors import first_line
from fxkit._graph import runtime
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.assembly.joining import Join
from fxkit._tracers.assembly.pairing import exact_keys, pair_throughout
from fxkit._tracers.recording.errors import brief


class ModeFlag(NamedTuple):
    """A flag that the model has asked about."""

    #: The name of the module whose ``training`` it is, or ``None`` for the grad mode.
    path: str | None
    line: str

    @property
    def target(self) -> Any:
        """The target of a node that reads it."""
        return torch.is_grad_enabled if self.path is None else f"{self.path}.training".lstrip(".")


class ModeGraph(NamedTuple):
    """What came of tracing in one mode."""

    pattern: str
    outcome: fx.Graph | Exception


def merge_modes(editor: GraphEditor, flags: list[ModeFlag], modes: list[ModeGraph]) -> fx.Graph:
    """The first mode's graph, extended by the others."""
    graphs = {mode.pattern: mode.outcome for mode in modes if isinstance(mode.outcome, fx.Graph)}
    errors = [mode.outcome for mode in modes if isinstance(mode.outcome, Exception)]
    graph = next(iter(graphs.values()))
    if len(modes) == 1:
        return graph

    groups: dict[Hashable, tuple[fx.Graph, list[str]]] = {}
    for pattern, other in graphs.items():
        groups.setdefault(tuple(exact_keys(list(other.nodes))), (other, []))[1].append(pattern)
    if len(groups) == 1 and not errors:
        return graph
    (_, patterns), *rest = groups.values()

    # One condition for each further graph: whether the flags fit one of those before it.
    conditions = []
    with editor.inserting_before(_first_computation(graph)) as add:
        reads = [add(flag.target) for flag in flags]
        if len(flags) == 1 and rest:
            conditions.append(
                reads[0] if patterns == ["t"] else add(runtime.modes_are, patterns, *reads)
            )
        else:
            known = [pattern for _, some in groups.values() for pattern in some]
            add(runtime.guard_modes, known, brief(flags[0].line) + _failure_note(errors), *reads)
            for _, more in rest:
                conditions.append(add(runtime.modes_are, patterns, *reads))
                patterns = patterns + more
    for condition, (other, _) in zip(conditions, rest, strict=True):
        first = list(graph.nodes)
        first = first[first.index(conditions[-1]) + 1 :]
        second = [node for node in other.nodes if node.op != "placeholder"]
        inputs = dict(zip(other.nodes, graph.find_nodes(op="placeholder"), strict=False))
        join = Join(editor, condition, inputs, may_choose=True)
        join(first, second, pair_throughout(first, second))
    return graph


def _first_computation(graph: fx.Graph) -> fx.Node:
    return next(node for node in graph.nodes if node.op != "placeholder")


def _failure_note(errors: list[Exception]) -> str:
    if not errors or not errors[0].args:  # One with no message stands for a mode that was left out.
        return ""
    return f"\nTracing the other mode failed with {first_line(errors[0])}"
