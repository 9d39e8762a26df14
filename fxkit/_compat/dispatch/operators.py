"""Look operators up, and tell what kind they and their arguments are."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload

_C: Any = torch._C


def is_defined(name: str, overload: str) -> bool:
    return _C._get_operation_overload(name, "" if overload == "default" else overload) is not None


def schema_of(op: OpOverload) -> Any:
    return op._schema


def is_collective(op: object) -> bool:
    """Whether an operator talks to other processes."""
    return isinstance(op, OpOverload) and "c10d" in op.namespace


def is_process_group(value: object) -> bool:
    return torch.distributed.is_available() and isinstance(value, torch.distributed.ProcessGroup)


def is_default_generator(generator: torch.Generator) -> bool:
    """Whether it is the global generator of its device."""
    device = generator.device
    if device.type == "cpu":
        return bool(generator._cdata == torch.default_generator._cdata)  # type: ignore[attr-defined]
    defaults = getattr(torch.get_device_module(device), "default_generators", ())
    return any(generator._cdata == default._cdata for default in defaults)  # type: ignore[attr-defined]


def flop_counting_mode() -> type:
    """The class of the dispatch mode that ``FlopCounterMode`` enters."""
    from torch.utils.flop_counter import _FlopCounterMode

    return _FlopCounterMode


def has_flop_formula(mode: Any, op: OpOverload) -> bool:
    return op.overloadpacket in mode.counter.flop_registry
