"""Judge what a model does besides calling operators, for captures that cannot replay it.

AOTAutograd and ``torch.export`` run the model on fake tensors, and keep only its operators. Whether
a change of Python state matters cannot be told from the change alone::

    if self.table is None:
        self.table = torch.arange(8)   # A cache. Each call of the graph can compute it anew.
    if self.first is None:
        self.first = x.detach()        # State. Later calls must find this very value.

fxkit's tracer can tell, since it follows where values come from. So it is asked, and all captures
give the same answer. That costs a trace, but only for a model that changes something.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from fxkit._errors import TraceError
from fxkit._objects.dry_run import dry_run
from fxkit._objects.state_changes import Change
from fxkit._tracers import trace

FIX = "make that code a box, with fxkit.wrap or a Registry, or pass fxkit.trace(model, args)."


def fills_only_caches(
    model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """Whether a trace of the model has no need to repeat any of its changes to Python state.

    Raises:
        TraceError: A trace cannot repeat one either.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The capture itself has shown the model's warnings.
        traced = trace(model, args, kwargs)
        with dry_run(traced, args, kwargs) as run:
            traced(*args, **kwargs)
            return not run.changes()


class StepEffects:
    """Watches the runs of a model under ``aot_graphs``, and refuses what a step would miss."""

    def __init__(
        self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self._example = model, args, kwargs
        self._changes: list[Change] = []

    @contextlib.contextmanager
    def watching(self, *arguments: object) -> Iterator[None]:
        """A dry run of the model. ``arguments`` are the copies that it is given."""
        with dry_run(*self._example, *arguments, on_fakes=True) as run:
            yield
            if run.printed:
                line = run.printed.strip().partition("\n")[0]
                raise TraceError(
                    f"The model prints {line!r}, which its graphs would not. To keep that, {FIX}"
                )
            if run.draws.from_python:
                raise TraceError(
                    f"The model draws from Python's or NumPy's generator. To keep that, {FIX}"
                )
            if run.draws.from_torch:  # An operator on fake tensors draws nothing.
                raise TraceError(
                    "The model seeds PyTorch's generator, which its graphs would not. Seed it "
                    "before each step instead."
                )
            self._changes += run.changes()

    def refuse_changes(self) -> None:
        """Raise if the runs have changed more than caches."""
        lasting = [change for change in self._changes if not change.may_be_a_cache]
        cause = None
        if self._changes and not lasting:
            try:
                lasting = [] if fills_only_caches(*self._example) else self._changes
            except TraceError as error:
                lasting, cause = self._changes, error
        if lasting:
            raise TraceError(
                f"The model changes {lasting[0].name}, which its graphs would not. Keep such state "
                "in a buffer, or in a box with effects=True. If it is a cache, fill it with an "
                "eager call first."
            ) from cause
