"""Find out whether traced code makes a change, or a leaf or a box, and on which line.

A leaf that counts its calls goes on counting when the graph runs. Traced code that counts is
frozen. Both leave the same change behind, so the model is run once more, and the state is looked
at whenever the run pauses or resumes: what changes during a pause is not the traced code's doing.

That alone decides a refusal. Only then does a last run use ``sys.settrace`` to name the line.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from fxkit._errors import format_line
from fxkit._tracers.recording.call_stack import Scope
from fxkit._tracers.runs.run import Run

#: Says whether something has changed since it was last called.
HasChanged = Callable[[], bool]


class Culprit(NamedTuple):
    """The line that makes a change, and the calls that it is in, innermost first."""

    line: str
    scopes: list[Scope]
    #: What the user calls the thing that it changes.
    name: str = ""


class _Found(BaseException):
    """Ends a run early. The model's own ``except Exception`` must not catch it."""


def is_changed_by_traced_code(run: Run, has_changed: HasChanged) -> bool:
    """Execute a run, and tell whether a change falls outside its pauses."""
    changes_before_pauses = []

    def before_pause() -> None:
        changes_before_pauses.append(has_changed())

    run.recorder.observers.around_pauses = before_pause, has_changed
    run.execute()  # It ends with a pause, in which it adds its output.
    return any(changes_before_pauses)


def find_lines(run: Run, has_changed: HasChanged, name: Callable[[], str]) -> list[Culprit]:
    """Execute a run up to the first line of traced code that makes a change.

    ``name()`` says what has changed. For ``auto_leaves`` the run goes on, and finds all such lines.
    """
    recorder, observers = run.recorder, run.recorder.observers
    latest, is_found = Culprit(run.capture.first_line, []), False
    found: list[Culprit] = []

    def look() -> None:
        nonlocal is_found
        is_found = is_found or has_changed()

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal latest, is_found
        if not observers.is_on() or not recorder.stack.is_model_frame(frame):
            return None
        if event != "call":
            with recorder.paused():  # This calls `look`.
                pass
            if is_found:
                found.append(latest._replace(name=name()))
                is_found = False
                if not run.capture.search.is_on:
                    raise _Found
            if event == "return" and frame.f_back and recorder.stack.is_model_frame(frame.f_back):
                frame = frame.f_back
            latest = Culprit(format_line(frame, frame.f_lineno), recorder.stack.scopes(frame))
        return on_line

    observers.around_pauses = look, has_changed
    debugger = sys.gettrace()
    sys.settrace(on_line)
    try:
        run.execute()
    except _Found:
        pass
    finally:
        sys.settrace(debugger)
    return found or [latest._replace(name=name())]
