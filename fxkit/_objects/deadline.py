"""Stop Python code that runs for too long, in any thread."""

from __future__ import annotations

import contextlib
import ctypes
import threading
from collections.abc import Iterator


class _Expired(BaseException):
    """It is no ``Exception``, so that the code that is being stopped does not catch it."""


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    """Raise ``TimeoutError`` if the block still runs after this time.

    A signal would reach only the main thread, and a trace function would displace a debugger. So a
    timer has the interpreter raise an exception in this thread, as it does for Ctrl-C. A call into
    C is stopped only when it returns.
    """
    thread, lock = ctypes.c_ulong(threading.get_ident()), threading.Lock()
    is_running = True

    def expire() -> None:
        with lock:
            if is_running:
                ctypes.pythonapi.PyThreadState_SetAsyncExc(thread, ctypes.py_object(_Expired))

    timer = threading.Timer(seconds, expire)
    timer.daemon = True
    try:
        try:
            timer.start()
            yield
        finally:
            with lock:
                is_running = False
            timer.cancel()
            timer.join()
    except _Expired:
        raise TimeoutError(f"it was stopped after {seconds:.0f} seconds") from None
