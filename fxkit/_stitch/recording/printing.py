"""Take what one thread prints, to either stream, in place of the terminal.

A dry run mutes only ``sys.stdout``. A stitch also replays writes to ``sys.stderr``, and so must
tell them from what loggers and warnings write there.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import sys
import threading
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from fxkit._compat.patching import Patches
from fxkit._compat.stitching.frames import disabled
from fxkit._compat.watching import skip_frames_under_dynamo
from fxkit._errors import is_user_file

#: These write on their own terms: once, or at a level that can change.
_NOT_PRINTS = logging.__file__, inspect.getfile(warnings.formatwarning)


@contextlib.contextmanager
def redirected_output(take: Callable[[str, str], None]) -> Iterator[None]:
    """Hand what this thread prints to ``take``, after the name of the stream."""
    with Patches() as patches:
        for name in ("stdout", "stderr"):
            patches.set(sys, name, _Stream(getattr(sys, name), name, take))
        yield


def intercept_loggers(patches: Patches, log: Callable[..., None]) -> None:
    """In this thread, have ``log(method, logger, *args, **kwargs)`` called for each message."""
    thread = threading.get_ident()

    def intercept(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def intercepted(*args: Any, **kwargs: Any) -> None:
            is_ours = threading.get_ident() == thread
            # The record is to name the caller's line, and not this one or that of `log`.
            kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + (2 if is_ours else 1)
            return log(method, *args, **kwargs) if is_ours else method(*args, **kwargs)

        skip_frames_under_dynamo(intercepted)
        return intercepted

    for level in ("debug", "info", "warning", "error", "critical", "log"):
        patches.set(logging.Logger, level, intercept(getattr(logging.Logger, level)))


class _Stream:
    """Stands in for a stream. What other threads write goes on to the real one."""

    def __init__(self, stream: TextIO, name: str, take: Callable[[str, str], None]) -> None:
        self._stream, self._name, self._take = stream, name, take
        self._thread = threading.get_ident()

    @disabled
    def write(self, text: str) -> int:
        if threading.get_ident() == self._thread and _is_a_print():
            self._take(self._name, text)
            return len(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_a_print() -> bool:
    """Whether the user's code is writing by itself, and not through a logger or a warning."""
    frame: types.FrameType | None = sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        if frame.f_code.co_filename in _NOT_PRINTS:
            return False
        frame = frame.f_back
    return True
