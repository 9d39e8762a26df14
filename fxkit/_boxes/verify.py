"""Compare a box's kernel and registered backward with its body, on a real call's operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fxkit._boxes.box import Box
from fxkit._errors import first_line
from fxkit._operators.eager import call_eagerly
from fxkit._operators.signature import signature_of
from fxkit._operators.tree import flatten_result
from fxkit._state.equality import difference
from fxkit._state.isolation import drawing_again


def why_not_the_body(
    box: Box[..., Any], args: Sequence[Any], kwargs: dict[str, Any], *, backward: bool
) -> str:
    """How the kernel, and if asked the backward, differs from the body. Empty if neither does."""
    backward = backward and box.backward is not None
    if box.effects or not (box.kernels or backward):
        return ""
    signature, operands = signature_of(box, args, kwargs)
    expected, expected_grads = _outcome(signature.run_body, operands, backward)
    try:
        actual, grads = _outcome(lambda inputs: call_eagerly(signature, inputs), operands, backward)
    except Exception as error:
        return f"its kernel or backward raises {first_line(error)}"
    if len(actual) != len(expected):
        return f"its kernel returns {len(actual)} tensors, and its body {len(expected)}"
    for ours, theirs in zip(expected, actual, strict=True):
        if found := difference(ours, theirs, tolerance=box.tolerance):
            return f"its kernel differs from its body: {found}"
    for index, ours in expected_grads.items():
        theirs = grads.get(index, torch.zeros_like(ours))
        if found := difference(ours, theirs, tolerance=box.tolerance):
            return (
                f"its backward differs from its body's for {signature.form.names[index]}: {found}"
            )
    return ""


def _outcome(
    run: Callable[[list[Any]], Any], operands: Sequence[Any], backward: bool
) -> tuple[list[Tensor], dict[int, Tensor]]:
    """The results on copies of the operands, and the gradients of an uneven weighting of them."""
    with drawing_again(), torch.inference_mode(False), torch.set_grad_enabled(backward):
        inputs = [v.detach().clone() if isinstance(v, Tensor) else v for v in operands]
        floats = {
            i: v for i, v in enumerate(inputs) if isinstance(v, Tensor) and v.is_floating_point()
        }
        for tensor in floats.values():
            tensor.requires_grad_(backward)
        results = [leaf for leaf in flatten_result(run(inputs)).leaves if isinstance(leaf, Tensor)]
        ends = [result for result in results if result.requires_grad]
        weights = [torch.randn_like(end, memory_format=torch.contiguous_format) for end in ends]
        found = (
            torch.autograd.grad(ends, [*floats.values()], weights, allow_unused=True)
            if ends
            else ()
        )
    grads = {index: grad for index, grad in zip(floats, found, strict=False) if grad is not None}
    return [result.detach() for result in results], grads
