"""The source lines of nodes, and the limit on their number."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING

from torch import fx

from fxkit._errors import TraceError, format_line
from fxkit._tracers import bytecode
from fxkit._tracers.current import KEEP_WHOLE, holds_model_code, refusal

if TYPE_CHECKING:
    from fxkit._tracers.run import Run


class Lines:
    def __init__(self, run: Run, max_nodes: int) -> None:
        self._run, self._max_nodes = run, max_nodes
        self._count = itertools.count(1)
        #: Where each frame stood when the limit came near.
        self._earlier: dict[FrameType, int] = {}
        #: The frame that called the current module, and the text of all frames up to it.
        self._outer: tuple[FrameType | None, str] = None, ""

    @contextlib.contextmanager
    def below(self, frame: FrameType) -> Iterator[None]:
        """While ``frame`` waits for a module, the frames around it need no second look."""
        before = self._outer
        self._outer = frame, self._stack_trace(frame) if before[0] else ""
        try:
            yield
        finally:
            self._outer = before

    def _stack_trace(self, frame: FrameType | None) -> str:
        (last, outer), text, run = self._outer, "", self._run
        while frame is not last and frame is not None:
            if holds_model_code(frame.f_code.co_filename) and not run.tracer.owns(frame):
                text = f"{run.capture.line_of(frame)}\n{text}"
            frame = frame.f_back
        return outer + text

    def see_node(self, node: fx.Node) -> None:
        if trace := self._stack_trace(sys._getframe(2)):
            node.meta.setdefault("stack_trace", trace)
        count = next(self._count)
        if count >= 0.9 * self._max_nodes and not self._earlier:
            self._earlier = {frame: frame.f_lasti for frame in self._run.frames()}
        if count > self._max_nodes:
            raise self._run.remember(self._too_many_nodes())

    def _too_many_nodes(self) -> TraceError:
        """The loop is in the innermost frame that has lasted through the latest nodes."""
        where = self._run.where()
        for frame in (one for one in self._run.frames() if one in self._earlier):
            if line := bytecode.loop_line(frame, self._earlier[frame]):
                where = format_line(frame, line)
                break
        what = f"The graph has passed {self._max_nodes} nodes, since tracing unrolls this loop."
        return refusal(what, where, f"{KEEP_WHOLE} Or raise max_nodes=.")
