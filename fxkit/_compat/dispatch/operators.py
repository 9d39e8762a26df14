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


def is_own_generator(value: object) -> bool:
    """Whether it is a generator other than the global one of its device."""
    if not isinstance(value, torch.Generator):
        return False
    on_devices = getattr(torch.get_device_module(value.device), "default_generators", ())
    shared: Any = torch.default_generator, *on_devices
    return all(value._cdata != other._cdata for other in shared)  # type: ignore[attr-defined]


def flop_counting_mode() -> type:
    """The class of the dispatch mode that ``FlopCounterMode`` enters."""
    from torch.utils.flop_counter import _FlopCounterMode

    return _FlopCounterMode


def has_flop_formula(mode: Any, op: OpOverload) -> bool:
    return op.overloadpacket in mode.counter.flop_registry
