"""How a run hears of PyTorch's functions, and how it stops listening for a while."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from torch.overrides import TorchFunctionMode

from fxkit._compat.tracing import put_on_function_mode, take_off_function_mode
from fxkit._objects.thread import this_thread
from fxkit._tracers.recording.current import active

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run


class Pause:
    """Inside it code runs as in eager mode, unrecorded."""

    __slots__ = ("_had_mode", "_outer", "_run", "_tracer", "_was_watching")

    def __init__(self, run: Run) -> None:
        self._run = run

    def __enter__(self) -> None:
        run = self._run
        if run.around_pauses:
            run.around_pauses[0]()
        self._tracer, this_thread.tracer = this_thread.tracer, None
        self._outer, run.paused_in = run.paused_in, sys._getframe(1)
        self._was_watching = run.watcher.stop()
        self._had_mode = take_off_function_mode(run.function_mode)

    def __exit__(self, *error: object) -> None:
        run = self._run
        if run.around_pauses:
            run.around_pauses[1]()
        if self._had_mode:
            put_on_function_mode(run.function_mode)
        if self._was_watching:
            run.watcher.start()
        this_thread.tracer, run.paused_in = self._tracer, self._outer


class FunctionMode(TorchFunctionMode):
    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        run = self._run
        if this_thread.tracer is not run.tracer or active.run is not run:
            return run.see_unrecorded(func(*run.plain(args), **run.plain(kwargs or {})))
        if getattr(func, "__name__", "") == "_set_grad_enabled":
            run.contexts.enter(("grad", *args), None)
            return func(*args)
        with Pause(run):
            return run.call_torch(func, args, kwargs or {}, sys._getframe(1))
