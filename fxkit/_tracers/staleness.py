"""What a trace has read of its model, for the check that its graph makes before each call."""

from __future__ import annotations

from typing import Any

from torch import nn

from fxkit._graph.module import ROOT
from fxkit._graph.shared_state import SHARED_STATE, SharedState, Watched
from fxkit._objects.reads import Reads
from fxkit._objects.thread import this_thread
from fxkit._tracers.assembly.module import Copies
from fxkit._tracers.runs.capture import Capture


def shared_state_of(capture: Capture, copies: Copies) -> SharedState:
    """The check for a finished trace. The model must be as it was before it."""
    ran, modules, twins = capture.functions.ran, capture.names.modules, copies.twins
    if this_thread.ran is not None:
        this_thread.ran.update(ran)
    # What the model's own calls change has been judged: it is a cache, or the graph changes it too.
    ignored = capture.dry_run.undone | {
        (id(vars(module)), name)
        for module in modules
        for name in (*capture.leaf_attributes.get(type(module), ()), "training")
    }
    roots = [capture.model if capture.is_module_call else capture.function]
    leaves = {id(module) for module in modules if module not in twins}
    watched = [Watched(roots, Reads(roots, ran, ignored=ignored, leaves=leaves), _REMEDY, True)]

    def is_copied(value: Any) -> bool:
        return value in twins if isinstance(value, nn.Module) else isinstance(value, _CONTAINERS)

    if copies.passed:
        reads = Reads(copies.passed, None, copied=is_copied, ignored=ignored)
        watched.append(Watched(copies.passed, reads, _REMEDY, True))
    pairs = list(twins.items())
    for graph in capture.opened:  # One that was traced through has read a model of its own.
        if inner := vars(graph).get(SHARED_STATE):
            inner.check()
            watched += inner.watched
            copy_of = twins | {vars(graph)[ROOT]: twins.get(graph, graph)}
            pairs += [(module, copy_of.get(twin, twin)) for module, twin in inner.twins]
    return SharedState(tuple(watched), tuple(pairs), checks_afterwards=capture.calls_python)


_REMEDY = "capture the model"
_CONTAINERS = dict, list, set
