"""``no_grad``, autocast and inference mode, as a node that enters and a node that leaves."""

from __future__ import annotations

from types import TracebackType
from typing import Any

import torch

from fxkit._compat.tracing import switch_back, switch_mode
from fxkit._graph.runtime.nodes import has_effect
from fxkit._stored import stored


class Entered:
    """A mode that is switched on, inside the mode ``outer``."""

    def __init__(self, kind: str, before: Any, outer: Entered | None) -> None:
        self.kind, self.before, self.outer = kind, before, outer
        self.is_open = True


@stored("enter_mode")
@has_effect
def enter_mode(kind: str, *settings: Any, outer: Entered | None = None) -> Entered:
    """Enter ``("grad", enabled)``, ``("inference", enabled)`` or ``("autocast", *arguments)``."""
    return Entered(kind, switch_mode(kind, *settings), outer)


@stored("leave_mode")
@has_effect
def leave_mode(entered: Entered) -> None:
    if entered.is_open:
        entered.is_open = False
        switch_back(entered.kind, entered.before)


def callers_grad_mode(entered: Entered | None) -> bool:
    enabled = torch.is_grad_enabled()
    while entered is not None:
        enabled = entered.before if entered.kind == "grad" else enabled
        entered = entered.outer
    return enabled


def leave_all(entered: Entered | None) -> None:
    """Give the caller their own modes back, before an error is raised."""
    while entered is not None:
        leave_mode(entered)
        entered = entered.outer


def leave_after_error(traceback: TracebackType | None) -> None:
    """Leave the modes that the generated code at the top of ``traceback`` was in."""
    if traceback is not None:
        for value in reversed(list(traceback.tb_frame.f_locals.values())):
            if isinstance(value, Entered):
                leave_mode(value)
