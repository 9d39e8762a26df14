"""Keep a child from running twice, when a variant finds out late that it does not fit the call.

::

    h = self.child(x)       # The variant has made this call, with the child's hooks and draws,
    if h.shape[0] > 4: ...  # and only now sees that the model would go another way.

The next attempt at that call starts from the top. Its ``self.child(x)`` gets the first one's ``h``.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from fxkit._compat.modules import OWN_CALL, call_of
from fxkit._compat.patching import Patches

#: Has ``results``, those of the attempt that this thread is in.
_thread = threading.local()


def call_and_keep(child: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Call a child from a variant that may yet give up."""
    result = child(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():
        _thread.results.setdefault(child, []).append(result)
    return result


class Attempts(dict[nn.Module, list[Any]]):
    """What each child has returned in the attempts at one call, in order."""

    def make(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make an attempt, in which the calls of children that have been made are not repeated."""
        thread, results = threading.get_ident(), dict[nn.Module, list[Any]]()

        def again(
            call: Callable[..., Any], earlier: list[Any], /, *args: Any, **kwargs: Any
        ) -> Any:
            is_known = earlier and threading.get_ident() == thread
            return earlier.pop(0) if is_known else call(*args, **kwargs)

        with Patches() as patches:
            patches.set_item(vars(_thread), "results", results)
            for child, earlier in self.items():
                replay = functools.partial(again, call_of(child), earlier.copy())
                patches.set_item(vars(child), OWN_CALL, replay)
            try:
                return function(*args, **kwargs)
            finally:
                self |= {c: made for c, made in results.items() if len(made) > len(self.get(c, ()))}
