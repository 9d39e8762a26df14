"""Find out which of Dynamo's graphs makes each call of a traced model.

The model runs under Dynamo as well, and both runs list the ATen operators that they execute::

    the trace    linear: t, addmm   |  relu: relu   max: max  |  item: _local_scalar_dense
    Dynamo       graph 0: t, addmm  |  graph 1: relu, max     |  eager: _local_scalar_dense

The two lists are then aligned, as ``diff`` aligns two files. They differ a little, for instance
inside a box. That can only move a boundary between two pieces, and never changes a result.
"""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx

from fxkit._compat.watching import OperatorWatcher, without_torch_function
from fxkit._errors import TraceError, explaining
from fxkit._objects.dry_run import dry_run

if TYPE_CHECKING:
    from fxkit._compat.frames import Break


@dataclasses.dataclass(eq=False)
class Stretch:
    """One run of one of Dynamo's graphs, or the eager work between two such runs."""

    #: ``None`` for eager work.
    ended_by: Break | None = None
    holds_a_checkpoint: bool = False


def operator_key(operator: Any, args: tuple[Any, ...]) -> Hashable:
    """What a call of an operator is aligned by."""
    is_dense = args and type(args[0]) is Tensor and not args[0].is_nested
    with without_torch_function():
        return str(operator), tuple(args[0].shape) if is_dense else ()


def stretches_of(
    operators: dict[fx.Node, list[Hashable]], model: Callable[..., Any], args: Any, kwargs: Any
) -> dict[fx.Node, Stretch]:
    """The stretch of each node that has run an operator. ``operators`` has their keys, in order."""
    keys, stretches = _run_under_dynamo(model, args, kwargs)
    nodes = [node for node, own in operators.items() for _ in own]
    traced = [key for own in operators.values() for key in own]
    opcodes = difflib.SequenceMatcher(None, traced, keys, autojunk=False).get_opcodes()
    found: dict[fx.Node, Stretch] = {}
    for kind in "replace", "equal":  # An operator that both runs have is the better evidence.
        for tag, start, end, first, last in opcodes:
            for at in range(start, end) if tag == kind else ():
                found[nodes[at]] = stretches[first + (at - start) * (last - first) // (end - start)]
    return found


def _run_under_dynamo(
    model: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[list[Hashable], list[Stretch]]:
    """The key of each operator that the call executes, and the stretch that it lies in."""
    from fxkit._compat import frames

    keys, stretches, current = list[Hashable](), list[Stretch](), [Stretch()]

    def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            keys.append(operator_key(operator, args))
            stretches.append(current[0])
        return operator(*args, **kwargs)

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            current[0] = Stretch(frames.break_of(module), frames.holds_a_checkpoint(module))
            result = module.forward(*operands)
            current[0] = Stretch()
            return result

        return run

    with (
        explaining(
            TraceError, "The model fails under Dynamo", "Keep that code whole with fxkit.wrap."
        ),
        dry_run(model, args, kwargs),
        OperatorWatcher(note).in_this_thread(),
    ):
        frames.run_under_dynamo(model, args, kwargs, backend)
    return keys, stretches
