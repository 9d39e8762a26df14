"""Read from a leaf, when the graph runs, what the leaf assigns, such as an auxiliary loss."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fxkit._graph.runtime.guards import describe
from fxkit._graph.runtime.objects import LITERALS
from fxkit._objects.assignments import assigned_attributes, methods_behind
from fxkit._tracers.recording.interception import patches as interception
from fxkit._tracers.recording.interception.functions import names_in

if TYPE_CHECKING:
    from fxkit._tracers.runs.capture import Capture
    from fxkit._tracers.runs.run import Run

_FIX = "A leaf assigns this attribute. Return the value from the leaf, or trace through the leaf."


def listen(capture: Capture) -> None:
    modules = capture.names.modules
    for kind in {kind for kind in map(type, modules) if not kind.__module__.startswith("torch.")}:
        codes = [one.__code__ for one in methods_behind(kind, "forward")]
        assigned = frozenset[str]().union(*map(assigned_attributes, codes)) - {"training"}
        if assigned and any(capture.is_in_leaf(one) for one in modules if type(one) is kind):
            has_modes = any("training" in names_in(code) for code in codes)
            interception.hear_attributes(kind, assigned, functools.partial(_read, has_modes))


def _read(has_modes: bool, run: Run, module: nn.Module, name: str, value: Any) -> Any:
    capture = run.capture
    with run.paused():
        if module not in capture.names.modules or not capture.is_in_leaf(module):
            return value
        if run.has_values:
            is_plain = isinstance(value, (*LITERALS, tuple)) and not run.holds_traced(value)
            is_read = is_plain or isinstance(value, Tensor)
        else:  # The leaf has not run, so all that can be told is that it has stored nothing yet.
            is_read = value is None
        # Before its call, `None` asks for a warm-up. The graph does what a first call does.
        if not is_read or (value is None and not _was_called(run, module)):
            return value
        if has_modes:
            run.state.ask_training(module)
        capture.read_leaves.add(module)
        node = run.attribute(capture.names.member(module, name), is_shared=False)
        if type(value) not in (int, float, torch.Size):
            run.guard(node, "structure", describe(value, exact=False), fix=_FIX)
        return value if value is None or isinstance(value, Tensor) else run.live_value(value, node)


def _was_called(run: Run, module: nn.Module) -> bool:
    """Whether this run has called the module, or a leaf around it."""
    path = run.capture.names.modules[module]
    while path and run.capture.is_in_leaf(run.capture.module_at(path)):
        if path in run.tracer.num_calls:
            return True
        path = path.rpartition(".")[0]
    return False
