"""Find traced values again in the text that a model builds from them.

Python builds text out of sight, with f-strings, ``%`` and ``+``. So the text of a traced value is
put between invisible marks, followed by a character that numbers it::

    text = "loss " + marks.mark("0.30", "{:.2f}", node)
    marks.template(text)  # ("loss {:.2f}", [node])
    marks.all_printed()   # True, since the mark has been seen again

A mark that is never seen again has gone somewhere else, where it may have changed the result.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Hashable, Sequence

from torch import fx

from fxkit._graph import runtime
from fxkit._graph.runtime.printing import escape

_START, _END = "\u2063", "\u2064"
_MARKED = re.compile(f"{_START}([^{_END}]*){_END}(.)")
#: Characters of a private-use plane. They differ from run to run, or a cache around a logger, as
#: in ``warning_once``, would swallow the second run's marks.
_LABELS = itertools.cycle(range(0xF0000, 0xFFFFE))


class Marks:
    """The values that marked text stands for."""

    def __init__(self) -> None:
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
            self.unseen.pop(marked[2], None)
            field, node = self._fields[marked[2]]
            nodes.append(node)
            return field

        return _MARKED.sub(field_for, escape(text)), nodes

    def unmark(self, text: str) -> str:
        """The text as it is in eager mode, for a place that the graph does not write to."""
        for marked in _MARKED.finditer(text):
            self.unseen.pop(marked[2], None)
        return _MARKED.sub(r"\1", text)

    def all_printed(self) -> bool:
        """Whether every mark has been seen again."""
        return not self.unseen


def add_print(
    add: Callable[..., object],
    graph: fx.Graph,
    template: str,
    values: Sequence[fx.Node],
    stream: str,
) -> None:
    """Add a node that prints, with ``add(target, *args, **kwargs)``, or extend the last one.

    ``print`` writes a line in pieces, which should be one node.
    """
    options = {} if stream == "stdout" else {"stream": stream}
    last = next(iter(reversed(graph.nodes)), None)
    if last is not None and last.target is runtime.print_text and last.kwargs == options:
        before = str(last.args[0])
        if not before.endswith("\n"):
            last.args = (before + template, *last.args[1:], *values)
            return
    add(runtime.print_text, template, *values, **options)
