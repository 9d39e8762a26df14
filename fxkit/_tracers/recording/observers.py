"""The three ways in which a run sees what this thread does, and the switch that pauses them.

A ``TorchFunctionMode`` sees the calls that become nodes. A dispatch mode sees the operators that
run without such a call, from C++. A ``CallMonitor`` sees which Python functions start. All three
are paused while the tracer does its own work, and while a leaf or a box runs.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from fxkit._boxes.ops.built_ins import box_of_built_in
from fxkit._compat import tracing
from fxkit._compat.cpython.monitoring import CallMonitor
from fxkit._compat.watching import OperatorWatcher
from fxkit._objects.thread import this_thread, thread_state

_PAUSED_ALREADY = contextlib.nullcontext()


class Observers:
    """The modes and the monitor of one run."""

    def __init__(self, tracer: Any, listener: Any, monitor: CallMonitor) -> None:
        self.tracer, self.listener, self.monitor = tracer, listener, monitor
        self.function_mode = _FunctionMode(self)
        self.dispatch_mode = OperatorWatcher(self._on_operator)
        #: If set, these two are called just after each pause begins and just before it ends.
        self.around_pauses: tuple[Callable[[], object], Callable[[], object]] | None = None

    def observe(self, function: Callable[[], None]) -> None:
        """Call a function with all three on."""
        with (
            thread_state(tracer=self.tracer),
            self.function_mode,
            self.dispatch_mode.in_this_thread(),
        ):
            self.monitor.call(function)

    def is_on(self) -> bool:
        """Whether this thread is in the run, and the run is not paused."""
        return this_thread.tracer is self.tracer

    def is_recording(self) -> bool:
        """Whether the calling code is traced code: not paused, and not typed into a debugger."""
        return this_thread.tracer is self.tracer and not self.monitor.is_debugger_running()

    def paused(self) -> contextlib.AbstractContextManager[None]:
        """A block in which code runs as in eager mode, unrecorded."""
        return _PAUSED_ALREADY if this_thread.tracer is None else _Pause(self)

    @contextlib.contextmanager
    def resumed(self) -> Iterator[None]:
        """A block inside a pause in which calls of PyTorch are recorded again."""
        with thread_state(tracer=self.tracer), self.function_mode:
            yield

    def _on_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.is_recording():
            return operator(*args, **kwargs)
        with self.paused():
            return self.listener.on_operator(operator, args, kwargs)


class _Pause:
    """There are several for each node, so this is a class and no generator."""

    __slots__ = ("_observers", "_state")

    def __init__(self, observers: Observers) -> None:
        self._observers = observers

    def __enter__(self) -> None:
        observers = self._observers
        self._state = (
            observers.monitor.stop(),
            this_thread.tracer,
            tracing.take_off_dispatch_mode(observers.dispatch_mode),
            tracing.take_off_function_mode(observers.function_mode),
        )
        this_thread.tracer = None
        if observers.around_pauses:
            observers.around_pauses[0]()

    def __exit__(self, *error: object) -> None:
        observers = self._observers
        if observers.around_pauses:
            observers.around_pauses[1]()
        had_monitor, this_thread.tracer, had_dispatch_mode, had_function_mode = self._state
        if had_function_mode:
            tracing.put_on_function_mode(observers.function_mode)
        if had_dispatch_mode:
            tracing.put_on_dispatch_mode(observers.dispatch_mode)
        if had_monitor:
            observers.monitor.start()


class _FunctionMode(TorchFunctionMode):
    def __init__(self, observers: Observers) -> None:
        super().__init__()
        self._observers = observers

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        observers = self._observers
        if not observers.is_recording():
            return observers.listener.on_unrecorded_function(func, args, kwargs or {})
        if box := box_of_built_in(func):
            return box(*args, **(kwargs or {}))
        with _Pause(observers):
            return observers.listener.on_torch_function(func, args, kwargs or {}, sys._getframe(1))
