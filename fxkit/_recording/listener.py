"""The run that this thread is in, the wrappers that report to it, and the ways it ends early."""

from __future__ import annotations

import functools
import inspect
import os
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx, nn

from fxkit._compat.patching import Patches
from fxkit._errors import TraceError
from fxkit._graph.runtime import with_auto_leaves
from fxkit._recording.call_stack import Scope

#: The ``Run`` that the patches report to. It stands on them, so they cannot import its class.
Listener = Any


class _Active(threading.local):
    #: It stays set inside a leaf or a box, where nothing is recorded.
    listener: Listener | None = None
    #: The training flags that this thread sees, in place of those that other threads see. A module
    #: whose entry is ``None`` has its own flag, but an assignment goes into the entry.
    flags: dict[nn.Module, bool | None] = {}
    #: Whether a leaf or a box is running on tensors that have no values.
    is_leaf_on_meta = False


active = _Active()


def recording() -> Listener | None:
    """The listener, if the calling code is being traced right now."""
    listener = active.listener
    return listener if listener is not None and listener.recorder.observers.is_recording() else None


# Replace a function by one that asks this thread's listener, if it is recording.


#: Takes the listener, the original function, and the arguments of the call.
Handler = Callable[..., Any]


def intercept(patches: Patches, owner: Any, name: str, handler: Handler) -> None:
    """Have traced code call ``handler`` in place of ``owner.name``."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = None if torch.compiler.is_dynamo_compiling() else recording()
        if listener is None:
            return original(*args, **kwargs)
        return handler(listener, original, *args, **kwargs)

    patches.set(owner, name, call)


def refusing(what: str) -> Handler:
    """A handler for something that no graph can do again."""

    def refuse(listener: Listener, /, *_: Any, **__: Any) -> NoReturn:
        raise listener.recorder.refuse(f"A graph cannot replay {what}.")

    return refuse


# How a run of the model ends early, what refusals advise, and the leaves that would help.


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


class LeafCandidate(NamedTuple):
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

    leaf: LeafCandidate
    reason: str
    #: ``None`` for a refusal.
    guard: fx.Node | None


class Obstacles:
    """The obstacles of one run. They are kept only for ``auto_leaves``, and else give advice."""

    def __init__(
        self, leaf_for: Callable[[Sequence[Scope]], LeafCandidate | None], are_kept: bool
    ) -> None:
        self.leaf_for, self._are_kept = leaf_for, are_kept
        #: If there is one in the end, the run's graph is not used.
        self.found: list[Obstacle] = []
        #: The calls in which the run has gone on after a refusal, so that they may act strangely.
        self.disturbed: list[Scope] = []

    def note(
        self, leaf: LeafCandidate, what: str, where: str, guard: fx.Node | None = None
    ) -> None:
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
