"""Record prints, and decide what a model gets when it makes text of a traced value.

``f"{n} rows"`` freezes ``n``, which matters only if the text can reach the result::

    raise ValueError(f"{n} rows")   # only raised: plain text
    print(f"{n} rows")              # marked text, which becomes a field of a print node
    logger.info(f"{n} rows")        # marked text, which the patched logger unmarks
    table[f"{n} rows"]              # plain text under a guard on `n`

Text is marked if the bytecode only hands it to calls whose results are dropped. That is checked by
what then happens: if a mark is never seen again, as in ``update(settings, f"{n}")``, or comes by
way of a variable that has a second use, the trace starts again and that line gets plain text under
a guard.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import re
import sys
from collections.abc import Callable, Hashable, Iterator
from types import FrameType
from typing import Any

from torch import fx

from fxkit._compat import bytecode
from fxkit._graph.effects import escape, print_text
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.thread import thread_state


class TracedText:
    """Sends a traced value's ``repr``, ``str`` and ``format`` to its ``_text``, as a field."""

    _text: Any

    def __repr__(self) -> str:
        return self._text("{!r}")

    def __str__(self) -> str:
        return self._text("{!s}")

    def __format__(self, spec: str) -> str:
        return self._text(f"{{:{spec}}}")


class Text(io.StringIO):
    """Stands for this thread's ``sys.stdout`` during a run."""

    def __init__(self, recorder: GraphRecorder, unprinted: set[Hashable]) -> None:
        """``unprinted`` holds the places whose marks an earlier run did not see again."""
        super().__init__()
        self.marks = Marks(recorder.stack.frames)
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
        use = bytecode.text_use(frame)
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
        """Add a node that prints, or extend the last one, as ``print`` writes a line in pieces."""
        template, values = self.marks.template(text)
        options = {} if stream == "stdout" else {"stream": stream}
        last = next(iter(reversed(self._recorder.graph.nodes)), None)
        if last is not None and last.target is print_text and last.kwargs == options:
            before = str(last.args[0])
            if not before.endswith("\n"):
                last.args = (before + template, *last.args[1:], *values)
                return
        self._recorder.effect(print_text, template, *values, **options)


def _place_of(frame: FrameType) -> Hashable:
    """An instruction, by a key that is the same for each copy of its function's code."""
    code = frame.f_code
    return code.co_filename, code.co_firstlineno, code.co_name, frame.f_lasti


# Find traced values again in the text that a model builds from them.
#
# Python builds text out of sight, with f-strings, `%` and `+`. So the text of a traced value is
# put between invisible marks, followed by a character that numbers it:
#
#     text = "loss " + marks.mark("0.30", "{:.2f}", node)
#     marks.template(text)  # ("loss {:.2f}", [node])
#     marks.unseen          # {}, since the mark has been seen again
#
# A mark that is never seen again has gone somewhere else, where it may have changed the result.


_START, _END = "\u2063", "\u2064"
_MARKED = re.compile(f"{_START}([^{_END}]*){_END}(.)")
#: Characters of a private-use plane. They differ from run to run, or a cache around a logger, as
#: in ``warning_once``, would swallow the second run's marks.
_LABELS = itertools.cycle(range(0xF0000, 0xFFFFE))


class Marks:
    """The values that marked text stands for."""

    def __init__(self, frames: Callable[[], Iterator[FrameType]]) -> None:
        """``frames()`` gives those of the model's code that are running."""
        self._frames = frames
        self._fields: dict[str, tuple[str, fx.Node]] = {}
        #: For each mark that has not been seen again, where it was made.
        self.unseen: dict[str, Hashable] = {}

    def mark(self, text: str, field: str, node: fx.Node, origin: Hashable = None) -> str:
        """Mark the text that ``field``, such as ``{:.2f}``, makes of the node's value."""
        label = chr(next(_LABELS))
        self._fields[label], self.unseen[label] = (field, node), origin
        return f"{_START}{text}{_END}{label}"

    def template(self, text: str) -> tuple[str, list[fx.Node]]:
        """The text as a template for ``str.format``, and the nodes that fill it."""
        nodes = []

        def field_for(marked: re.Match[str]) -> str:
            if marked[2] not in self._fields:  # An earlier run has left it behind.
                return marked[1]
            self._see(marked[2])
            field, node = self._fields[marked[2]]
            nodes.append(node)
            return field

        return _MARKED.sub(field_for, escape(text)), nodes

    def unmark(self, text: str) -> str:
        """The text as it is in eager mode, for a place that the graph does not write to."""
        for marked in _MARKED.finditer(text):
            self._see(marked[2])
        return _MARKED.sub(r"\1", text)

    def _see(self, label: str) -> None:
        """Count a mark as seen again, unless a variable on its way takes it elsewhere too."""
        if self.unseen.get(label) is None or not any(
            type(text) is str and label in text and bytecode.uses_of_text(frame.f_code, name) > 1
            for frame in self._frames()
            for name, text in frame.f_locals.items()
        ):
            self.unseen.pop(label, None)
