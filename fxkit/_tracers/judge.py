"""Judge what a model does to its Python state, for the captures that keep only its operators.

AOTAutograd and ``torch.export`` see that state changes, but cannot tell whether that matters::

    if self.table is None: self.table = torch.arange(8)   # A cache. Each call can compute it anew.
    self.last = x.mean()                                  # A note. Nothing reads it.
    self.mean = 0.9 * self.mean + x.mean()                # State. The next call reads it.
    self.calls += 1                                       # State that no graph can hold.

The tracer can, since it follows where values come from and calls the model twice. So it is asked,
and all captures give one answer. That costs a trace, but only for a model that changes something.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx

from fxkit._errors import TraceError, last_line, without_warnings
from fxkit._graph import runtime
from fxkit._graph.module import graph_modules
from fxkit._graph.shared_state import SHARED_STATE
from fxkit._state.changes import Change
from fxkit._state.dry_run import dry_run
from fxkit._tracers.tracer import trace

_FIX = (
    "Keep such state in a buffer or an argument, or in a box with effects=True. If it is a cache, "
    "fill it with an eager call first."
)


def lost_notes(
    changes: list[Change], model: Callable[..., Any], args: Any, kwargs: Any, trains: bool = False
) -> list[Change]:
    """Those of a model's changes that are no caches, and that no later call reads.

    Raises:
        TraceError: A later call reads one of them, or the capture ``trains`` a cached weight.
    """
    if not changes:
        return []
    with without_warnings():  # The capture itself has shown the model's warnings.
        try:
            traced = trace(model, args, kwargs)
        except TraceError as error:
            raise lost_state(changes[0].name, f"\n{error}") from error
        refuse_state_that_is_read(traced)
        for weight in vars(traced)[SHARED_STATE].cached if trains else ():
            if weight.tensor.requires_grad and weight.training in (None, traced.training):
                raise lost_state(f"a cache of {weight.name}")
        with dry_run(traced, args, kwargs) as run:
            traced(*args, **kwargs)
            repeated = {change.key for change in run.changes()}
    return [change for change in changes if change.key in repeated]


def refuse_state_that_is_read(traced: fx.GraphModule) -> None:
    """Refuse a graph that assigns to an attribute which it also reads."""
    nodes = [node for owner in graph_modules(traced) for node in owner.graph.nodes]
    read = {str(node.target).rpartition(".")[2] for node in nodes if node.op == "get_attr"}
    read |= {node.args[1] for node in nodes if node.target is runtime.member}
    for node in nodes:
        if node.target is runtime.store and node.args[1] in read:
            raise lost_state(str(node.args[1]), f"\n{last_line(node)}")


def lost_state(name: str, where: str = "") -> TraceError:
    """The error for a change of state that a capture would not make."""
    return TraceError(f"The model changes {name}, which its capture would not. {_FIX}{where}")
