"""Undo what one thread does to some tensors, and copy only what it writes to.

A dry run tells ``TensorState`` about each operator before it runs. For ``mean.add_(x)``, where
``mean`` shares its memory with a watched tensor, the old values of ``mean`` go into a log, which is
played backwards at the end. Weights that are only read cost nothing, and a write by another thread,
such as an optimizer's step, is never seen and so never undone.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import watching
from fxkit._compat.dispatch import storage_id, without_modes
from fxkit._objects.equality import same_values

#: Methods that change a tensor without an operator.
_CHANGE_METADATA = frozenset(
    "__set__ __delete__ requires_grad_ detach_ register_hook "  # noqa: SIM905
    "register_post_accumulate_grad_hook".split()
)
#: Methods after which a tensor's memory can be written to without an operator.
_EXPOSE_MEMORY = frozenset(
    {"numpy", "__array__", "__dlpack__", "data_ptr", "apply_", "map_", "map2_"}
)


class _Metadata:
    """All of a tensor but its values: its memory, its gradient and its hooks."""

    def __init__(self, tensor: Tensor) -> None:
        self._tensor, self._data = tensor, tensor.data
        self._requires_grad = tensor.requires_grad
        self._grad = tensor.grad if tensor.is_leaf else None
        self._hooks = [list(hooks) for hooks in watching.hook_tables(tensor)]

    def restore(self) -> None:
        tensor, data = self._tensor, self._data
        if _is_plain(data) and (tensor.dtype != data.dtype or not tensor.is_set_to(data)):
            tensor.data = data
        if tensor.grad_fn is not None and not self._requires_grad:
            tensor.detach_()
        if tensor.is_leaf:
            tensor.requires_grad, tensor.grad = self._requires_grad, self._grad
        for hooks, before in zip(watching.hook_tables(tensor), self._hooks, strict=True):
            for key in [key for key in hooks if key not in before]:
                del hooks[key]


class TensorState:
    """The log of one thread's changes to the watched tensors."""

    def __init__(self) -> None:
        self._watched: dict[int, Tensor] = {}
        #: They are sorted by memory only at the first write, which many runs never make.
        self._unsorted: list[Tensor] = []
        self._by_storage: dict[int, list[Tensor]] = {}
        self._metadata: dict[int, _Metadata] = {}
        #: Each region of memory with its old values. Those are on the host: a device may be full.
        self._old_values: dict[Any, tuple[Tensor, Tensor]] = {}
        self._has_run_backward = False

    def watch(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._watched and not nn.parameter.is_lazy(tensor):
                self._watched[id(tensor)] = tensor
                self._unsorted.append(tensor)

    def __contains__(self, tensor: object) -> bool:
        return id(tensor) in self._watched

    def before_function(self, function: Any, args: tuple[Any, ...]) -> None:
        """A function of ``torch`` or a method of a tensor is about to be called."""
        name = getattr(function, "__name__", "")
        if name in _CHANGE_METADATA and args[0] in self:
            with _unseen():
                self._sort()
                self._keep_metadata([args[0]])
        elif name in _EXPOSE_MEMORY and args and isinstance(args[0], Tensor):
            self.before_write(args[0])

    def before_operator(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """An operator is about to run."""
        if not self._has_run_backward and watching.in_backward():
            self._has_run_backward = True  # Autograd is about to assign gradients.
            with _unseen():
                self._keep_metadata(t for t in self._watched.values() if t.requires_grad)
        for tensor in watching.written_tensors(operator, args, kwargs, metadata=True):
            self.before_write(tensor)

    def before_write(self, tensor: Tensor) -> None:
        """Log a tensor's values, if it shares its memory with a watched one."""
        with _unseen():
            self._sort()
            for part in watching.dense_parts(tensor):
                if sharing := self._by_storage.get(storage_id(part)):
                    self._keep_metadata(sharing)
                    self._keep_values(part)

    def _sort(self) -> None:
        while self._unsorted:
            tensor = self._unsorted.pop()
            grad = tensor.grad if tensor.is_leaf else None
            for holder in (tensor,) if grad is None else (tensor, grad):
                for part in watching.dense_parts(holder):
                    self._by_storage.setdefault(storage_id(part), []).append(tensor)

    def _keep_metadata(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if id(tensor) not in self._metadata:
                self._metadata[id(tensor)] = _Metadata(tensor)

    def _keep_values(self, tensor: Tensor) -> None:
        key: Any = storage_id(tensor)
        if _is_plain(view := tensor.data):
            key = key, view.dtype, view.storage_offset(), view.shape, view.stride()
        if key not in self._old_values and not view.is_meta:
            self._old_values[key] = view, view.to("cpu", copy=True)

    def restore(self) -> None:
        """Undo all that has been logged, and start a new log."""
        with _unseen(), torch.no_grad():
            for view, old in reversed(self._old_values.values()):
                if not (_is_plain(view) and same_values(view.cpu(), old)):
                    with torch.inference_mode(view.is_inference()):
                        view.copy_(old)
            for metadata in self._metadata.values():
                metadata.restore()
        self._old_values, self._metadata, self._has_run_backward = {}, {}, False


def _is_plain(data: Tensor) -> bool:
    is_dense = data.layout is torch.strided and not (data.is_quantized or data.is_nested)
    return type(data) is Tensor and is_dense


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """No tracer or other mode is to see the bookkeeping."""
    with watching.without_torch_function(), without_modes():
        yield
