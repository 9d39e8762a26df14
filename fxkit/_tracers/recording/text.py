"""Record prints, and decide what a model gets when it makes text of a traced value.

``f"{n} rows"`` freezes ``n``, which matters only if the text can reach the result::

    raise ValueError(f"{n} rows")   # only raised: plain text
    print(f"{n} rows")              # marked text, which becomes a field of a print node
    logger.info(f"{n} rows")        # marked text, which the patched logger unmarks
    table[f"{n} rows"]              # plain text under a guard on `n`

Text is marked if the bytecode only hands it to calls whose results are dropped. That is checked by
what then happens: if a mark is never seen again, as in ``update(settings, f"{n}")``, the trace
starts again and that line gets plain text under a guard.
"""

from __future__ import annotations

import contextlib
import io
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

from torch import fx

from fxkit._compat.cpython import questions
from fxkit._objects.thread import thread_state
from fxkit._tracers.recording.marks import Marks, add_print
from fxkit._tracers.recording.recorder import GraphRecorder


class Text(io.StringIO):
    """Stands for this thread's ``sys.stdout`` during a run."""

    def __init__(self, recorder: GraphRecorder, unprinted: set[Hashable]) -> None:
        """``unprinted`` holds the places whose marks an earlier run did not see again."""
        super().__init__()
        self.marks = Marks()
        self._recorder, self._unprinted = recorder, unprinted
        self._is_printing = False

    def of_value(self, plain: str, field: str, node: Callable[[], fx.Node]) -> str | None:
        """The text for a traced value, or ``None`` if the result may depend on that text.

        ``plain`` is what the field of ``str.format``, such as ``{:.2f}``, gives in eager mode.
        """
        if self._is_printing:
            return self.marks.mark(plain, field, node())
        frame = self._recorder.stack.innermost()
        if frame is None or self._recorder.stack.is_in_override():
            return plain
        use = questions.text_use(frame)
        if use == "raised":
            return plain
        if use == "passed" and (place := _place_of(frame)) not in self._unprinted:
            return self.marks.mark(plain, field, node(), place)
        return None

    def note_lost_marks(self) -> bool:
        """Remember the places whose marks were not seen again, and return whether there are any."""
        lost = set(self.marks.unseen.values()) - {None}
        self._unprinted |= lost
        return bool(lost)

    @contextlib.contextmanager
    def printing(self) -> Iterator[None]:
        """A block in which all text is known to go into a node."""
        before, self._is_printing = self._is_printing, True
        try:
            yield
        finally:
            self._is_printing = before

    def print(self, *values: Any, file: Any = None, flush: bool = False, **options: Any) -> None:
        """Stands for the built-in ``print``."""
        stream = "stderr" if file is sys.stderr else "stdout"
        if file is not None and file is not getattr(sys, stream):
            raise self._recorder.refuse("A graph cannot replay a print to a file.")
        printed = io.StringIO()
        with self.printing():
            print(*values, file=printed, **options)
        self._record(printed.getvalue(), stream)

    def write(self, text: str) -> int:
        """Record what traced code writes. A leaf prints again by itself, so its text is dropped."""
        observers = self._recorder.observers
        if self._recorder.stack.is_in_override() or observers.monitor.is_debugger_running():
            with thread_state(printed=None):
                return sys.stdout.write(text)
        if observers.is_recording():
            self._record(text, "stdout")
        return len(text)

    def _record(self, text: str, stream: str) -> None:
        add_print(self._recorder.effect, self._recorder.graph, *self.marks.template(text), stream)


def _place_of(frame: FrameType) -> Hashable:
    """An instruction, by a key that is the same for each copy of its function's code."""
    code = frame.f_code
    return code.co_filename, code.co_firstlineno, code.co_name, frame.f_lasti
