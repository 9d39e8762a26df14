"""What the current thread is doing, as far as a box needs to know."""

from __future__ import annotations

import contextlib
import io
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch


class _Thread(threading.local):
    #: Some attribute below has been set. Every call of a box reads this one, and only this one.
    is_busy = False
    #: The tracer whose ``call_box`` gets each call of a box. It is ``None`` inside a leaf or a box.
    tracer: Any = None
    #: The registry that this tracer was given as ``wrap=``.
    registry: Any = None
    #: A ``dry_run`` is under way, so a box with effects gives zeros instead of running.
    in_dry_run: bool = False
    #: Says which boxes run their bodies even under capture, while ``dissolve`` is at work.
    dissolves: Callable[[Any], bool] | None = None
    #: Where this thread's printing goes, if not to ``sys.stdout``.
    printed: io.StringIO | None = None
    #: Collects the code that is running, for a capture that will guard what it has read.
    ran: dict[Any, Any] | None = None
    #: While ``patch`` runs its example, it is shown each call of a box, before the call is made.
    observer: Any = None


this_thread = _Thread()


@contextlib.contextmanager
def thread_state(**values: Any) -> Iterator[None]:
    """Set attributes of ``this_thread`` for the length of a block.

    Autograd would run an accelerator's backward on a thread of its own, which has none of them. So
    meanwhile it runs on this one, as it does while AOTAutograd traces.
    """
    values["is_busy"] = True
    before = {name: getattr(this_thread, name) for name in values}
    try:
        vars(this_thread).update(values)
        with torch.autograd.set_multithreading_enabled(False):
            yield
    finally:
        vars(this_thread).update(before)
