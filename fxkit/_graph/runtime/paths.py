"""Nodes that pick one of two traced paths."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat.tracing import is_in_dispatch_mode
from fxkit._errors import GuardError
from fxkit._graph.runtime.nodes import has_effect, stays_a_node
from fxkit._stored import stored


@stored("pick")
@has_effect
@stays_a_node
def pick(condition: Any, first: Any, second: Any, *operands: Any) -> Any:
    """Run ``first`` if the condition holds, and else ``second``. Both return a tuple."""
    if torch.compiler.is_dynamo_compiling():
        is_unknown = isinstance(condition, Tensor) or torch.compiler.is_exporting()
        is_unknown = is_unknown and condition is not True and condition is not False
    else:
        is_unknown = type(condition) is not bool and is_in_dispatch_mode()
    if not is_unknown:
        return (first if condition else second)(*operands)
    if not torch.compiler.is_dynamo_compiling():
        first, second = first.for_dynamo(), second.for_dynamo()
    return torch.cond(
        condition,
        lambda: tuple([unaliased(result) for result in first(*operands)]),
        lambda: tuple([unaliased(result) for result in second(*operands)]),
    )


def unaliased(result: Any) -> Any:
    """A path's result for ``torch.cond``, which refuses a view of an operand, or other strides."""
    is_tensor = isinstance(result, Tensor)
    return result.clone(memory_format=torch.contiguous_format) if is_tensor else result


@stored("choose")
@stays_a_node
def choose(condition: bool, first: Any, second: Any) -> Any:
    """One of two values that are both at hand."""
    return first if condition else second


@stored("modes_are")
@stays_a_node
def modes_are(patterns: list[str], *flags: bool) -> bool:
    """Whether the training flags match a pattern, which has a ``t`` or an ``f`` for each."""
    return "".join(["t" if flag else "f" for flag in flags]) in patterns


@stored("guard_modes")
@has_effect
@stays_a_node
def guard_modes(patterns: list[str], where: str, *flags: bool) -> None:
    """Raise ``GuardError`` unless the model was traced in the modes that it is in now."""
    if not modes_are(patterns, *flags):
        raise GuardError(
            f"The model branches on `training` or on the grad mode, and was not traced in the "
            f"modes that it has now.\n  {where}\nPut the model in these modes, and trace it again "
            "with an example that works in them."
        )


@stored("mode_of")
def mode_of(root: nn.Module) -> str:
    """The ``train()`` or ``eval()`` of a model and its parts, in words."""
    others = [name for name, part in root.named_modules() if part.training != root.training]
    mode = "train()" if root.training else "eval()"
    is_function = type(root) is nn.Module  # What it closes over has modes of its own.
    return f"{mode} but for {', '.join(others)}" if others and not is_function else mode
