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

from fxkit._boxes.sketch import sketch
from fxkit._graph import runtime
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.assembly.joining import Join
from fxkit._tracers.assembly.pairing import call_key, exact_keys, pair_throughout
from fxkit._tracers.recording.errors import brief
from fxkit._tracers.recording.node_meta import (
    CONTEXTS,
    SKETCH,
    arguments_key,
    constant_key,
    leaves_of,
    type_key,
)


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


def merge_modes(
    editor: GraphEditor, flags: list[ModeFlag], modes: list[ModeGraph], are_independent: bool
) -> fx.Graph:
    """The first mode's graph, extended by the others.

    The flags ``are_independent`` if each was read by its own module, and none calls another.
    """
    graphs = {mode.pattern: mode.outcome for mode in modes if isinstance(mode.outcome, fx.Graph)}
    errors = [mode.outcome for mode in modes if isinstance(mode.outcome, Exception)]
    graph = next(iter(graphs.values()))
    if len(modes) == 1 or (
        are_independent and not errors and _choose_numbers(editor, flags, graphs)
    ):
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
    node: fx.Node = next(node for node in graph.nodes if node.op != "placeholder")
    return node


def _failure_note(errors: list[Exception]) -> str:
    if not errors or not errors[0].args:  # One with no message stands for a mode that was left out.
        return ""
    first_line = str(errors[0]).strip().partition("\n")[0]
    return f"\nTracing the other mode failed with {type(errors[0]).__name__}: {first_line}"


def _choose_numbers(
    editor: GraphEditor, flags: list[ModeFlag], graphs: dict[str, fx.Graph]
) -> bool:
    """Merge graphs that differ only in numbers inside the modules that asked, if they do.

    That is so for ``self.p if self.training else 0.0``. Each number then follows its own module's
    flag, and any mixture of modes works with no guard.
    """
    listings = [list(graph.nodes) for graph in graphs.values()]
    if len(set(map(len, listings))) > 1:
        return False
    index_of = {flag.path: index for index, flag in enumerate(flags)}
    edits = []
    for row, keys in zip(
        zip(*listings, strict=True), zip(*map(exact_keys, listings), strict=True), strict=True
    ):
        if len(set(keys)) == 1:
            continue
        stack = [path for path, _ in row[0].meta.get("nn_module_stack", {}).values()]
        index = next((index_of[path] for path in [*reversed(stack), ""] if path in index_of), None)
        if index is None:
            return False
        # Nodes whose module has the same flag must be equal, and the two kinds almost so.
        by_flag = {pattern[index]: node for pattern, node in zip(graphs, row, strict=True)}
        outcomes = {(pattern[index], key) for pattern, key in zip(graphs, keys, strict=True)}
        if (
            len(outcomes) != 2
            or len(by_flag) != 2
            or not _differ_in_numbers(by_flag["t"], by_flag["f"])
        ):
            return False
        edits.append((row[0], flags[index], by_flag["t"], by_flag["f"]))
    for edit in edits:
        _insert_choices(editor, *edit)
    return True


def _differ_in_numbers(first: fx.Node, second: fx.Node) -> bool:
    def key(node: fx.Node) -> Hashable:
        return arguments_key((node.args, node.kwargs), lambda used: used.name, of_constant)

    def of_constant(value: Any) -> Hashable:
        return type_key(value) if type(value) is float else constant_key(value)

    return call_key(first) == call_key(second) and key(first) == key(second)


def _insert_choices(
    editor: GraphEditor, node: fx.Node, flag: ModeFlag, training: fx.Node, evaluating: fx.Node
) -> None:
    """Replace each argument of ``node`` that differs between the other two by a ``choose`` node."""
    sides = (leaves_of((side.args, side.kwargs)) for side in (training, evaluating))
    pairs = zip(*sides, strict=True)

    def merged(value: Any) -> Any:
        pair = next(pairs)
        if type(value) is not float or repr(pair[0]) == repr(pair[1]):
            return value
        with editor.inserting_before(node, node.meta.get(CONTEXTS, ())) as add:
            choice = add(runtime.choose, add(flag.target), *pair)
        choice.meta[SKETCH] = sketch(value)
        return choice

    node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), merged)
