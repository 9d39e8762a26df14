"""The run that this thread is in, as the patches see it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Protocol

from torch import nn

from fxkit._tracers.recording.arguments import Values
from fxkit._tracers.recording.recorder import GraphRecorder
from fxkit._tracers.recording.text import Text


class Listener(Protocol):
    """What the patches report to. ``runs.run.Run`` documents the methods."""

    recorder: GraphRecorder
    text: Text
    values: Values

    def call_module(self, module: nn.Module, args: Any, kwargs: Any) -> Any: ...

    def call_opaque(self, op: str, target: Any, args: Any, kwargs: Any) -> Any: ...

    def call_wrapped(self, function: Any, args: Any, kwargs: Any) -> Any: ...

    def call_builtin(self, function: Any, args: Any, kwargs: Any) -> Any: ...

    def apply_function(
        self, function: Any, forward: Callable[..., Any], context: Any, args: Any, kwargs: Any
    ) -> Any: ...

    def is_same(self, left: Any, right: Any) -> bool: ...

    def excuse_condition(self) -> None: ...

    def is_leaf(self, module: nn.Module) -> bool: ...

    def on_assign(self, module: nn.Module, name: str, value: Any) -> None: ...

    def on_assign_in_leaf(self, module: nn.Module, name: str) -> None: ...

    def on_read_training(self, module: nn.Module) -> None: ...

    def on_read_member(self, name: str, value: Any) -> Any: ...

    def on_read_attribute(self, owner: Any, name: str, value: Any) -> Any: ...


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
