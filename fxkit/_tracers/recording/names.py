"""The qualified names under which a graph finds modules, tensors and other constants."""

from __future__ import annotations

import collections
import re
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat.modules import BUFFERS, PARAMETERS, plain_tensors
from fxkit._graph.module import ROOT, copy_attributes


class Names:
    def __init__(self, model: nn.Module) -> None:
        self.modules: dict[nn.Module, str] = {
            module: name for name, module in model.named_modules()
        }
        #: The module and the attribute that hold a tensor, by its id.
        self.tensors: dict[int, tuple[nn.Module, str]] = {}
        for group in (attrgetter(PARAMETERS), attrgetter(BUFFERS), plain_tensors):
            for module in self.modules:
                for name, value in group(module).items():
                    if value is not None:
                        self.tensors.setdefault(id(value), (module, name))
        self.constants: dict[str, Any] = {}
        self._by_key: dict[Hashable, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()
        #: A shallow copy of the model, which takes the constants so that the model need not.
        self.root: nn.Module = object.__new__(type(model))
        copy_attributes(model, self.root, {})
        vars(self.root)[ROOT] = self.root

    def target_of(self, module: nn.Module) -> str:
        if module in self.modules:
            return self.modules[module] or ROOT
        return self.constant(module)

    def member(self, module: nn.Module, name: str) -> str:
        return f"{self.modules[module]}.{name}" if self.modules[module] else name

    def constant(self, value: Any, key: Hashable = None, hint: str = "") -> str:
        """A name for something that is no part of the model. Equal keys share one."""
        key = id(value) if key is None else key
        if key not in self._by_key:
            if isinstance(value, Tensor):
                hint = "_tensor_constant"
            own_name = getattr(value, "__name__", None) or type(value).__name__
            name = self._by_key[key] = self.fresh(
                hint or "_" + re.sub(r"\W", "", str(own_name)).strip("_")
            )
            self.constants[name] = vars(self.root)[name] = value
        return self._by_key[key]

    def made_tensor(self, tensor: Tensor) -> str:
        """A name for the present value of a tensor that the model makes anew on every call."""
        value = tensor.detach().clone()
        key: Hashable = None
        if value.layout is torch.strided and not (value.is_meta or value.is_quantized):
            total = repr(value.cpu().to(torch.complex128).sum().item())
            for number in range(len(self.constants) + 1):
                key = value.shape, value.stride(), value.dtype, value.device, total, number
                if key not in self._by_key or torch.equal(self.constants[self._by_key[key]], value):
                    break
        return self.constant(value, key)

    def fresh(self, prefix: str) -> str:
        while hasattr(self.root, name := f"{prefix}{self._counts[prefix]}"):
            self._counts[prefix] += 1
        return name


def value_of(module: nn.Module, name: str) -> Any:
    """An attribute, read without a tracer's hearing of it."""
    for members in (module._parameters, module._buffers):
        if name in members:
            return members[name]
    return vars(module).get(name)
