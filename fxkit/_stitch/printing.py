"""Follow computed values into the text that a model prints.

Python builds text out of sight, with f-strings, ``%`` and ``+``. So the text of a value carries
invisible marks, by which it is found again when it reaches a stream.
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

from torch import fx

from fxkit._compat.patching import Patches
from fxkit._compat.stitching import disabled
from fxkit._errors import is_user_file
from fxkit._graph.runtime.printing import escape

_START, _END, _FIRST_NUMBER = "\u2063", "\u2064", 0xF0000
_MARKED = re.compile(f"{_START}[^{_END}]*{_END}(.)")
#: These write on their own terms: once, or at a level that can change.
_NOT_PRINTS = ("warnings", "logging")


class Marks:
    """The values that marked text stands for."""

    def __init__(self) -> None:
        self._fields: list[tuple[str, fx.Node]] = []
        self._unused: set[int] = set()

    def mark(self, text: str, field: str, node: fx.Node) -> str:
        """``field``, such as ``{:.2f}``, makes that text of the node's value."""
        self._unused.add(number := len(self._fields))
        self._fields.append((field, node))
        return f"{_START}{text}{_END}{chr(_FIRST_NUMBER + number)}"

    def template(self, text: str) -> tuple[str, list[fx.Node]]:
        """The text as a template for ``str.format``, and the nodes that fill it."""
        nodes = []

        def field_for(marked: re.Match[str]) -> str:
            self._unused.discard(number := ord(marked[1]) - _FIRST_NUMBER)
            field, node = self._fields[number]
            nodes.append(node)
            return field

        return _MARKED.sub(field_for, escape(text)), nodes

    def all_printed(self) -> bool:
        """If not, the model has used some text for something else."""
        return not self._unused


@contextlib.contextmanager
def diverted(take: Callable[[str, str], None]) -> Iterator[None]:
    """Hand what this thread prints to ``take``, after the name of the stream."""
    with Patches() as patches:
        for name in ("stdout", "stderr"):
            patches.set(sys, name, _Stream(getattr(sys, name), name, take))
        yield


class _Stream:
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
    frame: Any = sys._getframe()
    while frame and not is_user_file(frame.f_code.co_filename):
        frame = frame.f_back
    return not frame or frame.f_globals.get("__name__") not in _NOT_PRINTS
