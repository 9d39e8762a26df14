"""Train a compiled body by calling its two Inductor functions, once a call like it has been seen.

Building a replica, entering Dynamo and keeping a tape take longer than many a body. Dynamo's guards
are still checked on every call, so the body stays true to the settings that it reads.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.ops.flatten.state import Rebound
from fxkit._boxes.ops.flatten.tree import walk
from fxkit._boxes.ops.plan import GradientPlan
from fxkit._boxes.ops.run import forward
from fxkit._boxes.ops.run.compiled import CompiledGraphInfo, frame_of
from fxkit._compat import dispatch
from fxkit._compat.inductor import CompiledFwdBwd, Guards

#: Calls of further kinds keep a tape.
_REMEMBERED = 256


@dataclass
class _Replay:
    """How calls with one kind of operands reach a graph."""

    gradient: GradientPlan
    halves: CompiledFwdBwd
    guards: Guards
    #: The box's body, and the frame in which Dynamo saw it called, with hollow tensors.
    body: Any
    frame: dict[str, Any]
    #: For each argument of the graph, the position of its operand, or ``None`` and a size.
    arguments: Sequence[tuple[int | None, Any]]
    # Inductor lays out its buffers once, so what needed no copy on one call never does.
    has_fresh_result: bool = False
    has_fresh_gradients: bool | None = None

    def is_valid(self, body: Any) -> bool:
        if body is not self.body or not self.halves.are_ready():
            return False
        with dispatch.autograd_restored(), dispatch.grad_mode(True):
            return self.guards.hold(self.frame)


class Replayed:
    """What the forward function leaves for the backward one."""

    def __init__(
        self, replay: _Replay, operands: Sequence[Any], sizes: Any, tensors: Sequence[Tensor]
    ) -> None:
        self._replay, self.inputs, self._sizes, self._tensors = replay, operands, sizes, tensors
        self._versions = dispatch.versions_of_normal(tensors)

    def is_stale(self) -> bool:
        return dispatch.versions_of_normal(self._tensors) != self._versions

    def needs_no_checks(self, operands: Sequence[Any]) -> bool:
        """Whether ``backward`` gives just what the backward operator must return."""
        tensors = self._replay.gradient.forward.signature.tensors
        return (
            bool(self._replay.has_fresh_gradients)
            and not self.is_stale()
            and all(self.inputs[index] is operands[index] for index in tensors)
        )

    def backward(self, grad: Tensor, keep: bool) -> dict[int, Tensor]:
        replay, grad = self._replay, grad.resolve_neg().contiguous()
        args = [*self._sizes, *self._tensors, grad]
        if not keep:
            self._tensors = ()
        pairs = zip(replay.arguments, replay.halves.backward(args), strict=True)
        found = {index: one for (index, _), one in pairs if index is not None and one is not None}
        # A gradient may be ``grad`` itself, which Inductor would copy first if it were misaligned.
        if replay.has_fresh_gradients is None and not grad.storage_offset():
            replay.has_fresh_gradients = self._are_fresh(found, grad)
        return found

    def _are_fresh(self, found: dict[int, Tensor], grad: Tensor) -> bool:
        return (
            tuple(sorted(found)) == self._replay.gradient.given
            and len({id(one) for one in (grad, *found.values())}) > len(found)
            and all(forward.is_fresh_like(self.inputs[index], found[index]) for index in found)
        )


class Replays:
    """Those of one training operator, by kind of operands."""

    def __init__(self, gradient: GradientPlan) -> None:
        plan = gradient.forward
        self._gradient, self._signature = gradient, plan.signature
        self._known: dict[Hashable, _Replay | None] = {}
        #: The latest graph for each kind that has proved to need a tape.
        self._taped: dict[Hashable, object] = {}
        has_one_result = len(plan.outputs) == plan.result_count == 1 and gradient.outputs == (0,)
        # A replica is built once, and a rebound function holds a copy of its globals.
        copies = Rebound in map(type, walk(plan.signature.form))
        self._may_replay = has_one_result and not (copies or plan.autocast)

    def kind_of(self, operands: Sequence[Any]) -> Hashable:
        """All about the operands but the values of tensors. ``None`` if they need a tape."""
        if not (self._may_replay and self._signature.box.compile) or dispatch.is_transforming():
            return None
        kind = tuple(map(dispatch.description, operands))
        return None if None in kind else kind

    def run(self, kind: Hashable, operands: Sequence[Any]) -> tuple[list[Any], Replayed] | None:
        replay = self._known.get(kind)
        if replay is None or not replay.is_valid(self._signature.box.body):
            return None
        args = [size if index is None else operands[index] for index, size in replay.arguments]
        *values, sizes, tensors = replay.halves.forward(args)
        if not replay.has_fresh_result:
            address = values[0].data_ptr()
            values = forward.released(self._gradient.forward, values, operands)
            replay.has_fresh_result = values[0].data_ptr() == address
        return values, Replayed(replay, operands, sizes, tensors)

    def learn(
        self, kind: Hashable, inputs: Sequence[Any], result: Any, seen: CompiledGraphInfo
    ) -> None:
        """Remember a call that has gone through Dynamo with ``inputs`` for its operands."""
        is_full = kind not in self._known and len(self._known) >= _REMEMBERED
        if seen.graph is None or seen.graph is self._taped.get(kind) or is_full:
            return
        self._known[kind] = self._replay_of(inputs, result, seen)
        if self._known[kind] is None:
            self._taped[kind] = seen.graph

    def _replay_of(
        self, inputs: Sequence[Any], result: Any, seen: CompiledGraphInfo
    ) -> _Replay | None:
        assert seen.graph is not None
        places = {id(one): at for at, one in enumerate(inputs) if isinstance(one, Tensor)}
        arguments = [
            (places[id(one)], 0) if id(one) in places else (None, one) for one in seen.args
        ]
        if any(isinstance(one, Tensor) for _, one in arguments):
            return None
        if len(seen.results) != 1 or seen.results[0] is not result:
            return None
        halves, guards = CompiledFwdBwd.behind(result, len(arguments)), seen.graph.guards(seen.code)
        if halves is None or guards is None:
            return None
        call = self._signature.bind([_hollow(one) for one in inputs])
        frame = frame_of(call.function, (*call.module, *call.args), call.kwargs)
        if not guards.hold(frame):
            return None
        return _Replay(self._gradient, halves, guards, self._signature.box.body, frame, arguments)


def _hollow(operand: Any) -> Any:
    """A tensor that guards take for this one, and that has no memory."""
    if not isinstance(operand, Tensor):
        return operand
    hollow = torch.empty_strided(
        operand.shape, operand.stride(), dtype=operand.dtype, device=operand.device
    )
    hollow.untyped_storage().resize_(0)
    return hollow.requires_grad_(operand.requires_grad)
