"""Report which of the user's functions one thread starts, and which built-ins those call.

However a function is reached, through a table, a property or ``getattr``, Python announces its
start. From 3.12 that is ``sys.monitoring``, which serves several tools at once. Before, it is
``sys.setprofile``, so a profiler misses the time in which a monitor is on. Debuggers use neither.

Python makes no announcements while a debugger has control, which is how ``is_debugger_running``
tells what is typed at a prompt from what the program does. What the garbage collector starts in
between, such as a finalizer or one of ``gc.callbacks``, is not reported.
"""

from __future__ import annotations

import contextlib
import gc
import sys
import threading
from collections.abc import Callable, Container, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar

from fxkit._compat.patching import UNKNOWN, Patches, SharedPatches
from fxkit._errors import TraceError, is_user_file

T = TypeVar("T")

#: ``sys.monitoring``, or ``None`` before Python 3.12.
_monitoring: Any = getattr(sys, "monitoring", None)
#: The tool ids that Python has not set aside for debuggers, coverage and profilers.
_FREE_IDS = (4, 3)


class CallMonitor:
    """Calls ``on_start(frame)`` and ``on_builtin(function, first_argument)``, which must not raise.

    ``builtins`` holds the ``id`` of each function that ``on_builtin`` is for.
    """

    def __init__(
        self,
        on_start: Callable[[FrameType], None],
        on_builtin: Callable[[Any, Any], None],
        builtins: Container[int],
    ) -> None:
        self.on_start, self.on_builtin, self.builtins = on_start, on_builtin, builtins
        self.is_on = False
        self.has_heard_probe = False
        self._is_reporting = False

    def call(self, function: Callable[[], T]) -> T:
        """Call a function with the monitor on."""
        outer, profiler = _thread.monitor, sys.getprofile()
        try:
            with _events.held():
                _thread.monitor, _thread.is_collecting = self, False
                self.start()
                if self.is_debugger_running():  # Python would report none of the model's calls.
                    raise TraceError("Start the trace in the program, not at a debugger's prompt.")
                return function()
        finally:
            self.stop()
            _thread.monitor = outer
            if _monitoring is None:
                _give_back(profiler)

    def start(self) -> None:
        self.is_on = True
        if _monitoring is None:
            sys.setprofile(_profile)

    def stop(self) -> bool:
        """Turn it off, and return whether it was on."""
        if _monitoring is None:
            sys.setprofile(None)
        was_on, self.is_on = self.is_on, False
        return was_on

    def is_debugger_running(self) -> bool:
        """Whether the calling code was started by a debugger that has stopped the program."""
        is_attached = sys.gettrace() is not None or (
            _monitoring is not None and _monitoring.get_tool(_monitoring.DEBUGGER_ID)
        )
        if not is_attached or self._is_reporting:
            return False
        self.has_heard_probe, profiler = False, sys.getprofile()
        if _monitoring is None:
            sys.setprofile(_profile)
        _probe()
        if _monitoring is None:
            _give_back(profiler)
        return not self.has_heard_probe

    def report(self, callback: Callable[..., None], *arguments: Any) -> None:
        """Run a callback. Python announces nothing meanwhile, just as for a debugger."""
        if _thread.is_collecting:
            return
        self._is_reporting = True
        try:
            callback(*arguments)
        finally:
            self._is_reporting = False


class _Monitored(threading.local):
    monitor: CallMonitor | None = None
    is_collecting = False


_thread = _Monitored()


def _probe() -> None:
    """Does nothing, but its start is announced."""


@contextlib.contextmanager
def unmonitored() -> Iterator[None]:
    """Spare PyTorch's own Python the cost of this thread's monitor, for the length of a block."""
    monitor = _thread.monitor
    was_on = monitor is not None and monitor.is_on and monitor.stop()
    try:
        yield
    finally:
        if monitor is not None and was_on:
            monitor.start()


def _before_gc_callbacks(phase: str, info: dict[str, int]) -> None:
    _thread.is_collecting = True


def _after_gc_callbacks(phase: str, info: dict[str, int]) -> None:
    _thread.is_collecting = phase == "start"


def _watch_collections(patches: Patches) -> None:
    def remove() -> None:
        ours = _before_gc_callbacks, _after_gc_callbacks
        gc.callbacks[:] = [callback for callback in gc.callbacks if callback not in ours]

    patches.callback(remove)
    gc.callbacks[:] = [_before_gc_callbacks, *gc.callbacks, _after_gc_callbacks]


# Before Python 3.12.


def _profile(frame: FrameType, event: str, argument: Any) -> None:
    if event == "call":
        code = frame.f_code
        if code is _probe.__code__ and _thread.monitor:
            _thread.monitor.has_heard_probe = True
        elif is_user_file(code.co_filename) and (monitor := _thread.monitor) and monitor.is_on:
            monitor.report(monitor.on_start, frame)
    elif event == "c_call" and (monitor := _thread.monitor) and id(argument) in monitor.builtins:
        is_users_call = is_user_file(frame.f_code.co_filename)
        if monitor.is_on and is_users_call:
            monitor.report(monitor.on_builtin, argument, UNKNOWN)


def _give_back(profiler: Any) -> None:
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:  # `cProfile` is installed from C.
        profiler.enable()


# From Python 3.12. Events are on for all threads, so each callback looks for its thread's monitor.


def _install(patches: Patches) -> None:
    _watch_collections(patches)
    if _monitoring is None:
        return
    tool = next((tool for tool in _FREE_IDS if _monitoring.get_tool(tool) is None), None)
    if tool is None:
        raise TraceError(
            "Tracing needs one of sys.monitoring's tool ids 3 and 4. Free one of them."
        )
    events, with_call_events = _monitoring.events, dict[int, CodeType]()

    def on_start(code: CodeType, offset: int) -> Any:
        monitor = _thread.monitor
        if not is_user_file(code.co_filename):
            if code is not _probe.__code__:
                return _monitoring.DISABLE
            if monitor is not None:
                monitor.has_heard_probe = True
        elif monitor is not None and monitor.is_on:
            if id(code) not in with_call_events:
                with_call_events[id(code)] = code
                _monitoring.set_local_events(tool, code, events.CALL)
            monitor.report(monitor.on_start, sys._getframe(1))
        return None

    def on_call(code: CodeType, offset: int, function: Any, first: Any) -> None:
        monitor = _thread.monitor
        if monitor is not None and monitor.is_on and id(function) in monitor.builtins:
            first = UNKNOWN if first is _monitoring.MISSING else first
            monitor.report(monitor.on_builtin, function, first)

    def release() -> None:
        if _monitoring.get_tool(tool) == "fxkit":
            _monitoring.set_events(tool, 0)
            for code in with_call_events.values():
                _monitoring.set_local_events(tool, code, 0)
            for event in (events.PY_START, events.CALL):
                _monitoring.register_callback(tool, event, None)
            _monitoring.free_tool_id(tool)

    patches.callback(release)
    patches.callback(release)  # Ctrl-C may cut one of them short.
    _monitoring.use_tool_id(tool, "fxkit")
    _monitoring.register_callback(tool, events.PY_START, on_start)
    _monitoring.register_callback(tool, events.CALL, on_call)
    _monitoring.set_events(tool, events.PY_START)


_events = SharedPatches(_install)
