"""The run that this thread is in, as the patches see it."""

from __future__ import annotations

import threading
from typing import Any

from torch import nn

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
