"""The source lines of nodes, and the limit on their number."""

from __future__ import annotations

import contextlib
import itertools
import sys
from collections.abc import Iterator
from types import FrameType
from typing import TYPE_CHECKING, NamedTuple

from torch import fx

from fxkit._compat import bytecode
from fxkit._errors import TraceError, format_line
from fxkit._tracers.recording.current import KEEP_WHOLE, holds_model_code, line_of, refusal

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run


class _Outer(NamedTuple):
    #: The frame that called the current module.
    last: FrameType | None
    #: The frames of the model's code up to it, innermost first, and their text.
    frames: tuple[FrameType, ...]
    stack_trace: str


class Lines:
    def __init__(self, run: Run, max_nodes: int) -> None:
        self._run, self._max_nodes = run, max_nodes
        self._count = itertools.count(1)
        #: Where each frame stood when the limit came near.
        self._earlier: dict[FrameType, int] = {}
        self._outer = _Outer(None, (), "")

    @contextlib.contextmanager
    def below(self, frame: FrameType) -> Iterator[None]:
        """While ``frame`` waits for a module, the frames around it need no second look."""
        before = self._outer
        inner = self._inner_frames(frame) if before.last else []
        self._outer = _Outer(frame, (*inner, *before.frames), self._stack_trace(inner))
        try:
            yield
        finally:
            self._outer = before

    @property
    def is_inside(self) -> bool:
        return self._outer.last is not None

    def frames(self) -> Iterator[FrameType]:
        """The frames of the model's code, innermost first."""
        return itertools.chain(self._inner_frames(sys._getframe(1)), self._outer.frames)

    def _inner_frames(self, frame: FrameType | None) -> list[FrameType]:
        last, found = self._outer.last, []
        while frame is not last and frame is not None:
            if holds_model_code(frame.f_code.co_filename) and not self._run.tracer.owns(frame):
                found.append(frame)
            frame = frame.f_back
        return found

    def _stack_trace(self, inner: list[FrameType]) -> str:
        text = self._outer.stack_trace
        for frame in reversed(inner):
            text = f"{text}{line_of(frame)}\n"
        return text

    def see_node(self, node: fx.Node) -> None:
        if trace := self._stack_trace(self._inner_frames(self._run.paused_in or sys._getframe(2))):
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
