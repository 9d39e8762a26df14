"""Run a box by its kernel, or else by its body."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fxkit._boxes.ops.flatten.signature import Signature


def run_fastest(signature: Signature, operands: Sequence[Any]) -> Any:
    """Run the kernel for the operands' device if there is one that accepts them, else the body."""
    if kernels := signature.box.kernels:
        devices = (operands[index].device.type for index in signature.tensors)
        device = next((device for device in devices if device != "cpu"), "cpu")
        if device in kernels:
            result = signature.run_registered(kernels[device], operands)
            if result is not NotImplemented:
                return result
    return signature.run_body(operands)
