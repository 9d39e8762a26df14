"""Guard what Python decides by: the truth of a value, and the rank of a tensor.

A rank mostly follows from that of an input. After ``h = layer(x).relu()``, ``b, n, d = h.shape``
guards the rank of ``x``, and that one guard serves the whole model.
"""

from __future__ import annotations

from collections.abc import Callable
from types import FrameType

from torch import fx

from fxkit._compat.cpython import questions
from fxkit._tracers.example.values.facts import NO_INPUTS, FactsByNode
from fxkit._tracers.recording.recorder import GraphRecorder

TakeAssert = Callable[[fx.Node, FrameType, bool | None], bool | None]


class Decisions:
    """The guards of one run on conditions and ranks."""

    def __init__(
        self, recorder: GraphRecorder, facts: FactsByNode, take_assert: TakeAssert
    ) -> None:
        self._recorder, self._facts, self._take_assert = recorder, facts, take_assert
        #: The length on the example of each node that is a shape.
        self.lengths: dict[fx.Node, int] = {}
        self._known_ranks: set[fx.Node] = set()

    def decide(self, node: fx.Node, outcome: bool, *, is_tensor: bool = False) -> bool:
        """Guard a truth value that Python acts on. A tensor may change, so it is guarded anew."""
        recorder = self._recorder
        if self._facts[node].depends_on and (is_tensor or not recorder.is_guarded(node, "bool")):
            if self._is_taken_as_assert(node, outcome):
                recorder.count_as_guarded(node, "bool")
            else:
                frame = recorder.stack.innermost()
                only_checks = frame is not None and questions.raises_otherwise(frame, outcome)
                recorder.guard(node, "bool", outcome, once=not is_tensor, stays=only_checks)
        return outcome

    def _is_taken_as_assert(self, node: fx.Node, outcome: bool) -> bool:
        frame = self._recorder.stack.innermost()
        if frame is None:
            return False
        with self._recorder.observers.resumed():  # Its message may compute something.
            return self._take_assert(node, frame, outcome) is not None

    def fix_rank(self, tensor: fx.Node) -> None:
        """Python has learnt the rank of a tensor."""
        self._fix(tensor, "ndim")

    def fix_length(self, shape: fx.Node) -> None:
        """Python has learnt the length of a shape."""
        if _is_of_tensor(shape):
            self._fix(shape.all_input_nodes[0], "ndim")
        else:
            self._fix(shape, "len")

    def knows_length(self, shape: fx.Node) -> bool:
        """Whether the guards so far fix the length of a shape."""
        return _is_of_tensor(shape) and self._open_ranks(shape.all_input_nodes[0]) == NO_INPUTS

    def _open_ranks(self, node: fx.Node) -> frozenset[fx.Node] | None:
        sources = self._facts[node].rank_from
        return sources and sources - self._known_ranks

    def _fix(self, node: fx.Node, aspect: str) -> None:
        sources = self._open_ranks(node)
        if sources != NO_INPUTS:
            guarded = next(iter(sources)) if sources and len(sources) == 1 else node
            meta = guarded.meta.get("tensor_meta")
            rank = len(meta.shape) if meta else self.lengths[guarded]
            self._recorder.guard(guarded, aspect if guarded is node else "ndim", rank, stays=True)
            self._known_ranks.add(guarded)
        self._facts[node].rank_from = NO_INPUTS


def _is_of_tensor(shape: fx.Node) -> bool:
    return shape.target in (getattr, "size")
