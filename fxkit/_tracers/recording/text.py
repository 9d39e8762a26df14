"""Prints, and the text of traced values that is on its way into one."""

from __future__ import annotations

import contextlib
import io
import re
import sys
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import fx

from fxkit._compat import bytecode
from fxkit._graph import runtime
from fxkit._graph.runtime.printing import escape
from fxkit._objects.thread import thread_state
from fxkit._tracers.recording.current import recording

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

#: Unicode's private-use characters mark where a traced value goes.
_MARK = re.compile("\ue000(\\d+)\ue001")


class Text(io.StringIO):
    """Stands for this thread's ``sys.stdout``, and turns what is written into nodes."""

    def __init__(self, run: Run) -> None:
        super().__init__()
        self._run = run
        self._fields: list[tuple[fx.Node, str]] = []
        self._is_printing = False

    def sink(self) -> bytecode.Sink:
        """Where the text of a traced value would go right now."""
        if self._is_printing:
            return "print"
        if self._is_tracer_talking():
            return "message"
        return next(map(bytecode.sink, self._run.frames()), "message")

    @contextlib.contextmanager
    def printing(self) -> Iterator[None]:
        before, self._is_printing = self._is_printing, True
        try:
            yield
        finally:
            self._is_printing = before

    def mark(self, node: fx.Node, field: str) -> str:
        """Text that stands for the node, in a ``str.format`` field such as ``!r`` or ``:.2f``."""
        self._fields.append((node, field))
        return f"\ue000{len(self._fields) - 1}\ue001"

    def template(self, text: str) -> tuple[str, list[fx.Node]]:
        fields = [self._fields[int(number)] for number in _MARK.findall(text)]
        template = _MARK.sub(lambda found: "{" + self._fields[int(found[1])][1] + "}", escape(text))
        return template, [node for node, _ in fields]

    def print(self, *values: Any, file: Any = None, flush: bool = False, **options: Any) -> None:
        stream = "stderr" if file is sys.stderr else "stdout"
        if file is not None and file is not getattr(sys, stream):
            raise self._run.refusal("A graph cannot replay a print to a file.")
        printed = io.StringIO()
        with self.printing():
            print(*values, file=printed, **options)
        self._record(printed.getvalue(), stream)

    def write(self, text: str) -> int:
        if self._is_tracer_talking():
            with thread_state(printed=None):
                return sys.stdout.write(text)
        if recording():
            self._record(text, "stdout")
        return len(text)

    def _is_tracer_talking(self) -> bool:
        """Whether an override in the user's tracer is running, and not the model."""
        for frame, _ in traceback.walk_stack(sys._getframe()):
            if self._run.tracer.owns(frame):
                return True
            if frame.f_code.co_name in ("open_module", "call_root", "_evaluate"):
                return False
        return False

    def _record(self, text: str, stream: str) -> None:
        run = self._run
        template, values = self.template(text)
        options = {} if stream == "stdout" else {"stream": stream}
        last = next(iter(reversed(run.graph.nodes)), None)
        if last and last.target is runtime.print_text and last.kwargs == options:
            before = str(last.args[0])
            if not before.endswith("\n"):  # `print` writes a line in pieces.
                last.args = (before + template, *last.args[1:], *values)
                return
        run.effect(runtime.print_text, template, *values, **options)
