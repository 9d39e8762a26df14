"""Stop a trace whose graph grows too large, and name the loop that makes it so."""

from __future__ import annotations

from types import FrameType

from torch import fx

from fxkit._compat.cpython import questions
from fxkit._errors import format_line
from fxkit._tracers.recording.errors import KEEP_WHOLE
from fxkit._tracers.recording.recorder import GraphRecorder


class NodeLimit:
    """Is called with each new node."""

    def __init__(self, recorder: GraphRecorder, max_nodes: int) -> None:
        self._recorder, self._max_nodes, self._count = recorder, max_nodes, 0
        #: Where each frame stood when the limit came near.
        self._earlier: dict[FrameType, int] = {}

    def __call__(self, node: fx.Node) -> None:
        self._count += 1
        if self._count >= 0.9 * self._max_nodes and not self._earlier:
            self._earlier = {frame: frame.f_lasti for frame in self._recorder.stack.frames()}
        if self._count > self._max_nodes:
            what = f"The graph has passed {self._max_nodes} nodes, since tracing unrolls this loop."
            raise self._recorder.refuse(
                what, f"{KEEP_WHOLE} Or raise max_nodes=.", self._loop_line()
            )

    def _loop_line(self) -> str:
        """The loop is in the innermost frame that has lasted through the latest nodes."""
        for frame in self._recorder.stack.frames():
            if frame in self._earlier and (
                line := questions.loop_line(frame, self._earlier[frame])
            ):
                return format_line(frame, line)
        return ""
