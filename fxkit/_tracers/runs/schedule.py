"""Trace every call in every mode that the model asks about, and merge the graphs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import fx

from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._objects.places import Place
from fxkit._tracers.assembly.joining import Join
from fxkit._tracers.assembly.pairing import exact_keys, pair_ends, pair_throughout
from fxkit._tracers.recording.current import brief, refusal
from fxkit._tracers.recording.node_meta import CONTEXTS, HELPER, drop_unused_helpers
from fxkit._tracers.runs.attributes import GRAD, Mode
from fxkit._tracers.runs.second_run import check_independence, settled_runs

if TYPE_CHECKING:
    from fxkit._tracers.runs.capture import Capture
    from fxkit._tracers.runs.run import Run

MakeRun = Callable[[Mode], "Run"]


class _Variant(NamedTuple):
    mode: Mode
    #: ``None`` if the model fails in this mode.
    graph: fx.Graph | None
    failure: str = ""


def trace_variants(capture: Capture, calls: Sequence[MakeRun]) -> fx.Graph:
    while True:
        runs: list[Run] = []
        graph = _trace_and_merge(capture, calls, runs)
        stored = {key for run in runs for key in run.state.stores}
        misjudged = {key for run in runs for key in run.state.assumed & stored} - capture.varying
        if not misjudged:
            return graph
        capture.varying |= misjudged


def _trace_and_merge(capture: Capture, calls: Sequence[MakeRun], kept: list[Run]) -> fx.Graph:
    """The runs whose graphs are used go into ``kept``."""
    asked: dict[Any, str] = {}
    paths: dict[tuple[MakeRun, Mode], Run] = {}

    def trace(mode: Mode) -> fx.Graph:
        runs = [(call, run) for call in calls for run in settled_runs(call, mode, asked)]
        kept.extend(run for _, run in runs)
        graph = _merge_calls(capture, [run.graph for _, run in runs], 0)
        paths.update({(call, mode): run for call, run in reversed(runs)})
        drop_unused_helpers(list(graph.nodes))
        return graph

    given = Mode(None, torch.is_grad_enabled())
    variants = [_Variant(given, trace(given))]
    if train_does_more := capture.flags.train_does_more():
        for module in capture.flags.with_own_train:
            asked.setdefault(module, capture.first_line())
    others = [
        Mode(train, grad) for grad in (given.grad, not given.grad) for train in (None, True, False)
    ]
    # A mode may ask about more than those before it did, so look again after each.
    while mode := next((one for one in others if _is_new(capture, one, variants, asked)), None):
        try:
            variants.append(_Variant(mode, trace(mode)))
        except Exception as error:  # Such as a loss that needs labels: that mode gets a guard.
            variants.append(_failed(mode, error))
    for (first, earlier), (second, later) in itertools.permutations(paths.items(), 2):
        # What `train` assigns, it assigns again on the way to the other mode.
        if train_does_more and first[1].train != second[1].train:
            continue
        before, after = (functools.partial(call, mode) for call, mode in (first, second))
        if place := _first_missing(earlier.settings, later.settings):
            check_independence(before, after, place)
        elif place := _first_missing(earlier.replaced_settings, later.replaced_settings):
            try:
                check_independence(before, after, place)
            except TraceError as error:  # The mode that was asked for is still good by itself.
                if first[1] == second[1] == given:
                    raise
                mode = first[1] if second[1] == given else second[1]
                variants = [_failed(mode, error) if one.mode == mode else one for one in variants]
    return _merge_modes(capture, variants, asked)


def _failed(mode: Mode, error: Exception) -> _Variant:
    first_line = str(error).strip().partition("\n")[0]
    return _Variant(mode, None, f"{type(error).__name__}: {first_line}")


def _first_missing(some: dict[Any, Place], others: dict[Any, Place]) -> Place | None:
    return next((place for key, place in some.items() if key not in others), None)


def _pattern(capture: Capture, mode: Mode, asked: dict[Any, str]) -> str:
    return "".join("t" if capture.flags.value(mode, key) else "f" for key in asked)


def _is_new(capture: Capture, mode: Mode, variants: list[_Variant], asked: dict[Any, str]) -> bool:
    pattern = _pattern(capture, mode, asked)
    return all(pattern != _pattern(capture, variant.mode, asked) for variant in variants)


def _merge_modes(capture: Capture, variants: list[_Variant], asked: dict[Any, str]) -> fx.Graph:
    if len(variants) == 1 and variants[0].graph is not None:
        return variants[0].graph
    groups: dict[Any, tuple[fx.Graph, list[str]]] = {}
    for mode, graph, _ in variants:
        if graph is not None:
            key = tuple(exact_keys(list(graph.nodes)))
            groups.setdefault(key, (graph, []))[1].append(_pattern(capture, mode, asked))
    failures = [
        f"\nTracing the other mode failed with {one.failure}" for one in variants if one.failure
    ]
    (graph, patterns), *rest = groups.values()
    if not rest and not failures:
        return graph

    start = next(node for node in graph.nodes if node.op != "placeholder")
    where = brief(next(iter(asked.values()))) + "".join(failures[:1])
    known = [pattern for _, some in groups.values() for pattern in some]
    with capture.inserting_before(start) as add:
        flags = [
            add(torch.is_grad_enabled if key is GRAD else capture.flags.target(key))
            for key in asked
        ]
        if len(flags) == 1 and rest:
            conditions = flags
            if patterns == ["f"]:
                conditions = [add(runtime.modes_are, patterns, *flags)]
        else:
            add(runtime.guard_modes, known, where, *flags)
            conditions = []
            for _, more in rest:
                conditions.append(add(runtime.modes_are, patterns, *flags))
                patterns = patterns + more
    for condition, (other, _) in zip(conditions, rest, strict=True):
        first = list(graph.nodes)
        second = [node for node in other.nodes if node.op != "placeholder"]
        inputs = zip(other.nodes, graph.find_nodes(op="placeholder"), strict=False)
        first = first[first.index(conditions[-1]) + 1 :]
        Join(capture, condition, dict(inputs))(first, second, pair_throughout(first, second))
    return graph


def _merge_calls(capture: Capture, graphs: list[fx.Graph], start: int) -> fx.Graph:
    """Merge graphs whose first ``start`` nodes agree. Those stay as they are."""
    if len(graphs) == 1:
        return graphs[0]
    listings = [list(graph.nodes) for graph in graphs]
    rows = enumerate(zip(*map(exact_keys, listings), strict=False))
    split = next((at for at, row in rows if at >= start and len(set(row)) > 1), None)
    if split is None:
        return graphs[0]
    guards = [nodes[split] for nodes in listings]
    _check_parting(guards, listings)
    value, aspect, expected, _ = guards[0].args
    keys = [exact_keys(nodes[: split + 1])[-1] for nodes in listings]
    same, others = (
        [graph for graph, key in zip(graphs, keys, strict=True) if (key == keys[0]) is agrees]
        for agrees in (True, False)
    )
    first = list(_merge_calls(capture, same, split + 1).nodes)
    second = list(_merge_calls(capture, others, split).nodes)
    twins = dict(zip(second[:split], first[:split], strict=True))
    with capture.inserting_before(guards[0], guards[0].meta.get(CONTEXTS, ())) as add:
        condition = add(runtime.holds, value, aspect, expected)
    condition.meta[HELPER] = True
    if guards[0].stack_trace:
        condition.stack_trace = guards[0].stack_trace
    graphs[0].erase_node(guards[0])
    ours = drop_unused_helpers(first[split + 1 :])
    theirs = drop_unused_helpers(second[split + (aspect == "bool") :])
    Join(capture, condition, twins)(ours, theirs, pair_ends(ours, theirs))
    return graphs[0]


def _check_parting(guards: list[fx.Node], listings: list[list[fx.Node]]) -> None:
    questions = {
        (nodes.index(node.all_input_nodes[0]), node.args[1])
        if node.target is runtime.guard
        else None
        for node, nodes in zip(guards, listings, strict=True)
    }
    if len(questions) > 1 or None in questions:
        raise _parted_without_reason(guards[0])


def _parted_without_reason(node: fx.Node) -> TraceError:
    where = "\n".join((node.stack_trace or "").splitlines()[-2:])
    return refusal(
        "The examples take different paths here, for no reason that a graph can test.", where
    )
