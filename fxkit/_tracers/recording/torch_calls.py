"""Say a call that reaches ``__torch_function__`` as symbolic tracing would have recorded it."""

from __future__ import annotations

import functools
import operator
from types import FrameType
from typing import Any

import torch

from fxkit._compat import bytecode
from fxkit._graph import runtime
from fxkit._tracers.recording.node_meta import AUGMENTED, words

SEEDING = "A graph cannot replay the seeding of this generator."
_NAMES = {"div": "truediv", "remainder": "mod", "positive": "pos", "and": "and_", "or": "or_"}
_NAMES |= {"idiv": "itruediv", "iremainder": "imod", "bitwise_not": "invert"}
_OPERATORS = words(
    "add sub mul truediv floordiv mod pow matmul lshift rshift and_ or_ xor eq ne lt le gt ge "
    "neg pos invert getitem setitem"
)
#: Parts of the names of random functions that are written in Python, and so have no tags.
_RANDOM = words("dropout gumbel_softmax kaiming fractional_max_pool multi_head_attention")


@functools.cache
def _as_operator(name: str) -> tuple[Any, bool] | None:
    """The function of ``operator`` behind a method, and whether its operands are swapped."""
    is_special = name.startswith("__")
    base = name.strip("_")
    if not is_special and name.endswith("_"):
        base = f"i{base}"
    for candidate, is_swapped in (base, False), (base.removeprefix("r"), is_special):
        candidate = _NAMES.get(candidate, candidate)
        if (candidate in _OPERATORS or candidate in AUGMENTED) and (
            is_swapped or candidate == _NAMES.get(base, base)
        ):
            return getattr(operator, candidate), is_swapped
    return None


def split_call(
    func: Any, args: Any, caller: FrameType | None
) -> tuple[str, Any, str, tuple[Any, ...]]:
    """The node's opcode, its target, the plain name of the call and the node's ``args``."""
    name = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        descriptor = func.__self__
        attribute = getattr(descriptor, "fget", descriptor).__name__
        if name == "__get__":
            return "call_function", getattr, attribute, (args[0], attribute)
        return "call_function", runtime.store, name, (args[0], attribute, args[1])
    if not getattr(func, "__qualname__", "").startswith(("TensorBase.", "Tensor.")):
        return "call_function", func, name, tuple(args)
    found = _as_operator(name)
    if found and (name.startswith("__") or (caller is not None and _is_operator(caller))):
        return "call_function", found[0], name, tuple(args[::-1] if found[1] else args)
    return "call_method", name, name, tuple(args)


def _is_operator(frame: FrameType) -> bool:
    while frame.f_back and frame.f_code.co_filename.endswith(("overrides.py", "_tensor.py")):
        frame = frame.f_back  # Some operators are written in Python.
    return bytecode.is_at_operator(frame)


def is_own_generator(value: Any) -> bool:
    """Whether it is a generator that only the calls which are given it draw from."""
    if not isinstance(value, torch.Generator):
        return False
    shared = getattr(torch.get_device_module(value.device), "default_generators", ())
    return not any(value is one for one in (torch.default_generator, *shared))


@functools.cache
def is_random(name: str) -> bool:
    packet: Any = (
        getattr(torch.ops.aten, name, None) if name.isidentifier() and name[0] != "_" else None
    )
    return any(word in name for word in _RANDOM) or any(
        torch.Tag.nondeterministic_seeded in getattr(packet, overload).tags
        for overload in (packet.overloads() if hasattr(packet, "overloads") else ())
    )
