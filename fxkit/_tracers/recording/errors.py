"""How a run of the model ends early, what refusals advise, and the leaves that would help."""

from __future__ import annotations

import functools
import inspect
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import fx, nn

from fxkit._errors import TraceError, user_line
from fxkit._graph.runtime.guards import with_auto_leaves
from fxkit._tracers.recording.call_stack import Scope

KEEP_WHOLE = "Keep that code as one node: pass its function in wrap= or its module in leaves=."
NEEDS_EXAMPLE = (
    "Trace with an example, as in fxkit.trace(model, args), or keep that code as one node: "
    "pass its function in wrap= or its module in leaves=."
)


class StartAgain(BaseException):
    """A run has learnt something that it should have known from its start.

    Whoever raises it has noted that for the next attempt. It is no ``Exception``, so that the
    model's own ``except Exception`` lets it through.
    """


def refusal(what: str, where: str, fix: str = KEEP_WHOLE) -> TraceError:
    """An error of three parts: what the model does, the line that does it, and the way out."""
    return TraceError("\n".join(part for part in (what, where, fix) if part))


class Leaf(NamedTuple):
    """A call that could be kept whole: of one module, or of the functions that share some code."""

    name: str
    targets: tuple[Any, ...]

    @property
    def label(self) -> str:
        """What messages call it. Layers of one class share it, so that their guards are equal."""
        is_module = isinstance(self.targets[0], nn.Module)
        return type(self.targets[0]).__name__ if is_module else self.name


class Obstacle(NamedTuple):
    """A guard or a refusal, and the leaf that would avoid it."""

    leaf: Leaf
    reason: str
    #: ``None`` for a refusal.
    guard: fx.Node | None


class Obstacles:
    """The obstacles of one run. They are kept only for ``auto_leaves``, and else give advice."""

    def __init__(self, leaf_for: Callable[[Sequence[Scope]], Leaf | None], are_kept: bool) -> None:
        self.leaf_for, self._are_kept = leaf_for, are_kept
        #: If there is one in the end, the run's graph is not used.
        self.found: list[Obstacle] = []
        #: The calls in which the run has gone on after a refusal, so that they may act strangely.
        self.disturbed: list[Scope] = []

    def note(self, leaf: Leaf, what: str, where: str, guard: fx.Node | None = None) -> None:
        """Keep an obstacle. ``where`` is its line, as a traceback shows it."""
        if self._are_kept and not any(map(self._is_disturbed, leaf.targets)):
            self.found.append(Obstacle(leaf, f"{what}\n  {brief(where)}", guard))

    def _is_disturbed(self, target: Any) -> bool:
        scope = getattr(inspect.unwrap(target), "__code__", target)
        return any(scope is other for other in self.disturbed)

    def drop(self, guard: fx.Node) -> None:
        """A guard has turned out to be needless, or to be no reason for a leaf."""
        self.found[:] = [obstacle for obstacle in self.found if obstacle.guard is not guard]

    def refusal(self, what: str, where: str, fix: str, scopes: Sequence[Scope]) -> TraceError:
        """Keep the obstacle for a refusal inside these calls, and return its error."""
        if leaf := self.leaf_for(scopes):
            self.note(leaf, what, where)
        return refusal(what, where, with_auto_leaves(fix, leaf.label if leaf else ""))


@functools.lru_cache(maxsize=1024)
def brief(where: str) -> str:
    """A line of a traceback as ``file.py:12: source``, which keeps generated code readable."""
    found = re.match(r'\s*File "(.*)", line (\d+), in .*\n?(.*)', where)
    return f"{os.path.basename(found[1])}:{found[2]}: {found[3].strip()}" if found else where


def explain_failure(error: Exception, advice: str) -> tuple[str, str, str]:
    """The parts of the refusal for an exception that has come out of the model's call."""
    if str(error).startswith("Creating a new Tensor subclass"):
        what = "The model calls a subclass of Tensor on a tensor, which no dispatch mode allows."
        return what, user_line(error), "Write x.as_subclass(Subclass) in place of Subclass(x)."
    return (
        f"The model raised {type(error).__name__} while it was traced: {error}",
        user_line(error),
        advice,
    )
