"""Tell plain tensors from fake ones and from subclasses, and find what those stand for."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import (
    is_traceable_wrapper_subclass,
)

from fxkit._compat.dispatch.captures import fake_mode, mode_count
from fxkit._compat.watching import dense_parts

_C: Any = torch._C
_MODE_KEYS = _C._TorchDispatchModeKey
_PLAIN_TENSORS = (Tensor, nn.Parameter)


def is_ordinary(args: Sequence[Any]) -> bool:
    """Whether below autograd the dispatcher would go straight to the kernel for real tensors."""
    for arg in args:
        if arg.is_meta if type(arg) in _PLAIN_TENSORS else isinstance(arg, Tensor):
            return False
    return not mode_count()


def plain_tensors(values: Sequence[Any]) -> list[Tensor]:
    """The tensors among the values, with a wrapper subclass replaced by the tensors inside it."""
    return [part for value in values if isinstance(value, Tensor) for part in dense_parts(value)]


def has_values(tensor: Tensor) -> bool:
    fake = isinstance(tensor, FakeTensor | FunctionalTensor) or torch._is_functional_tensor(tensor)
    return not fake and not tensor.is_meta


def is_plain_with_values(tensor: Tensor) -> bool:
    return type(tensor) in _PLAIN_TENSORS and not tensor.is_meta


def is_real_tensor(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and all(map(has_values, dense_parts(value)))


def real_behind(value: Any) -> Tensor | None:
    """The real tensor that a tensor of a capture was made from, if it is an input or is real."""
    if isinstance(value, FunctionalTensor):
        value = torch._from_functional_tensor(value.elem)
    if not isinstance(value, FakeTensor):
        return value if is_real_tensor(value) else None
    converter = value.fake_mode.fake_tensor_converter.meta_converter
    for real, key in list(converter.describer.lookup_tensor.items()):
        if converter.tensor_memo.get(key) is value and has_values(real):
            return real
    return None


def as_traced(tensor: Tensor) -> Tensor:
    """What export traces in place of a real parameter, which a closure may still hold."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, has_proxy_slot

    mode, tracing = fake_mode(), get_proxy_mode()
    is_functional = _C._get_dispatch_mode(_MODE_KEYS.FUNCTIONAL) is not None
    if mode is None or tracing is None or is_functional or not has_values(tensor):
        return tensor
    fake = mode.fake_tensor_converter._get_memo(tensor)
    return fake if fake is not None and has_proxy_slot(fake, tracing.tracer) else tensor


def overrides_torch_function(kind: type) -> bool:
    """Whether it is a tensor subclass that has a ``__torch_function__`` and wraps nothing."""
    if kind in _PLAIN_TENSORS or not issubclass(kind, Tensor):
        return False
    has_dispatch = kind.__torch_dispatch__ is not Tensor.__torch_dispatch__
    return not has_dispatch and kind.__torch_function__ is not _C._disabled_torch_function_impl


def has_wrapper_subclass(values: Sequence[Any]) -> bool:
    """Whether a tensor that wraps others, such as a ``DTensor``, is among the values."""
    others = (value for value in values if type(value) not in _PLAIN_TENSORS)
    return any(map(is_traceable_wrapper_subclass, others))


def waited(value: Any) -> Any:
    """The value once the collectives that compute it are done. Eagerly, they run meanwhile."""
    if not has_wrapper_subclass([value]):
        return value
    collectives = sys.modules.get("torch.distributed._functional_collectives")
    if collectives and isinstance(value, collectives.AsyncCollectiveTensor):
        return value.wait()
    names, context = value.__tensor_flatten__()
    inner = {name: getattr(value, name) for name in names}
    done = {name: waited(part) for name, part in inner.items()}
    if all(done[name] is part for name, part in inner.items()):
        return value
    return type(value).__tensor_unflatten__(done, context, value.shape, value.stride())


def real_object(value: Any) -> Any:
    """The object behind the stand-in that a capture has for it, as for a device mesh."""
    return (
        getattr(value, "real_obj", value) if type(value).__name__ == "FakeScriptObject" else value
    )
