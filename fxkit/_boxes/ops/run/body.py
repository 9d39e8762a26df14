"""Run a body in the fastest way that its box allows: by a kernel, compiled, or as it is."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxkit._boxes.ops.flatten.signature import Signature
from fxkit._boxes.ops.run.compiled import CompiledBody


def run_differentiable(signature: Signature, operands: Sequence[Any]) -> Any:
    """Run the body, compiled if the box asks for that."""
    if not signature.box.compile:
        return signature.run_body(operands)
    if signature.compiled is None:
        signature.compiled = CompiledBody(signature.box.name)
    return signature.run_body(operands, signature.compiled)


def run_fastest(signature: Signature, operands: Sequence[Any]) -> Any:
    """Run the kernel for the operands' device if there is one that accepts them, else the body."""
    box = signature.box
    if not (box.kernels or box.compile):
        return signature.run_body(operands)
    if kernels := box.kernels:
        devices = (operands[index].device.type for index in signature.tensors)
        device = next((device for device in devices if device != "cpu"), "cpu")
        if device in kernels:
            result = signature.run_registered(kernels[device], operands)
            if result is not NotImplemented:
                return result
    return run_differentiable(signature, operands)
