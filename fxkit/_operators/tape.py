"""The autograd graph of one call of a body, kept from the forward operator for the backward one.

A compiler takes the two operators for unrelated functions. It passes the operands to both, and in
between it may do what it likes with their memory::

    h = linear(x)                    # Checkpointed, so the compiler does not keep it.
    y, residual = norm.train(h)      # The body's graph saves `h`.
    z = linear(y, out=h)             # The memory of `h` is reused, and no version is bumped.
    ...
    grad = norm_backward(residual, grad, linear(x))

The graph must therefore read the backward operator's arguments, and not the memory that it saved.
``Tape.follow`` sees to that. Usually the two are the same memory, and it has nothing to do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from fxkit._compat import autograd, dispatch
from fxkit._graph.outline import reachable
from fxkit._operators.gradients import Gradients
from fxkit._state.equality import same_values


class _Held(NamedTuple):
    alias: Tensor
    version: int
    #: How many of the graph's tensors share its memory.
    users: int


class Tape:
    """Records one call: make it, call ``stand_ins``, run the body, then call ``finish``."""

    def __init__(self, operands: Sequence[Any], omitted: Sequence[int]) -> None:
        """``omitted`` are the operands that the backward operator will not be given."""
        self._sources: dict[int, GradientEdge] = {}
        self._results: list[GradientEdge | None] = []
        self._omitted = omitted
        self._users_before = list(map(dispatch.users_of_memory, self._tensors(operands)))
        #: The operands whose memory the graph holds, by their position among the plain tensors.
        self._held: dict[int, _Held] = {}

    def _tensors(self, operands: Sequence[Any]) -> list[Tensor]:
        return dispatch.plain_tensors([v for i, v in enumerate(operands) if i not in self._omitted])

    def stand_ins(
        self, operands: Sequence[Any], needs: Sequence[int], on_escape: Callable[[], Exception]
    ) -> list[Any]:
        """The operands for the body, of which those in ``needs`` require a gradient.

        ``on_escape`` makes the error for a gradient that arrives by another way than ``backward``,
        as it does when a loss depends on a tensor that the body has stored.
        """
        inputs, self._sources = autograd.differentiable_aliases(operands, needs, on_escape)
        return inputs

    def set_results(self, results: Sequence[Any]) -> None:
        """Note the values whose gradients ``backward`` will be given."""
        self._results = [
            get_gradient_edge(result) if result.requires_grad else None for result in results
        ]

    def finish(self, operands: Sequence[Any]) -> None:
        """Note which operands the graph has kept. The stand-ins must have been dropped by now."""
        tensors = self._tensors(operands)
        users = list(map(dispatch.users_of_memory, tensors))
        for position, (now, before) in enumerate(zip(users, self._users_before, strict=True)):
            if now > before:
                alias = tensors[position].detach()
                self._held[position] = _Held(alias, dispatch.version(alias), now - before)

    def was_written_to(self, operands: Sequence[Any]) -> bool:
        """Whether one of these operands is what the graph has kept, and has been changed since."""
        tensors = self._tensors(operands)
        return any(
            old.data_ptr() == tensors[position].data_ptr() and dispatch.version(old) != version
            for position, (old, version, _) in self._held.items()
        )

    def follow(self, operands: Sequence[Any]) -> bool:
        """Make the graph read these operands. ``False`` if it is lost, because it cannot."""
        tensors = self._tensors(operands)
        moved = {
            dispatch.storage_id(old)
            for position, (old, _, _) in self._held.items()
            if old.data_ptr() != tensors[position].data_ptr()
        }
        return all(self._follow_storage(storage, tensors) for storage in moved)

    def _follow_storage(self, storage: int, tensors: Sequence[Tensor]) -> bool:
        """Move the graph's tensors from one storage to a copy that has the right values."""
        held = {at: kept for at, kept in self._held.items() if _lies_in(kept.alias, storage)}
        pairs = [(old, tensors[position]) for position, (old, _, _) in held.items()]
        nodes = reachable((edge.node for edge in self._results if edge), autograd.next_nodes)
        saved = dispatch.plain_tensors([t for node in nodes for t in autograd.saved_by(node)])
        saved += map(dispatch.base_of, list(saved))
        readers = {id(tensor): tensor for tensor in saved if _lies_in(tensor, storage)}
        if len(readers) < max(kept.users for kept in held.values()):
            # Something else holds it too, such as an array that a custom function has put on `ctx`.
            return all(same_values(old, new) for old, new in pairs)

        first = pairs[0][0]
        copy = torch.UntypedStorage(first.untyped_storage().nbytes(), device=first.device)
        for tensor in (*readers.values(), *(old for old, _ in pairs)):
            dispatch.move_to_storage(tensor, copy)
        for old, new in pairs:
            # An expanded dimension has one element in memory, and `copy_` refuses to repeat itself.
            once = tuple(slice(None if stride else 1) for stride in old.stride())
            old.data[once].copy_(new[once])
        return True

    def backward(self, grads: Sequence[Tensor | None], *, keep_graph: bool) -> Gradients:
        """The gradients of the operands, given one or ``None`` for each result."""
        pairs = zip(self._results, grads, strict=True)
        return self.gradients_from(
            [(edge, grad) for edge, grad in pairs if edge and grad is not None], keep_graph
        )

    def gradients_from(
        self, seeds: Sequence[tuple[GradientEdge, Tensor]], keep_graph: bool
    ) -> Gradients:
        """The gradients of the operands, given those of some values in the graph."""
        if not seeds:
            return {}
        edges, grads = zip(*seeds, strict=True)
        found = autograd.run_backward(edges, grads, list(self._sources.values()), keep_graph)
        return dict(zip(self._sources, found, strict=True))


def _lies_in(tensor: Tensor, storage: int) -> bool:
    return dispatch.storage_id(tensor) == storage
