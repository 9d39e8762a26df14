"""The qualified names under which a graph finds modules, tensors and other constants."""

from __future__ import annotations

import collections
import itertools
import re
from collections.abc import Hashable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat.modules import BUFFERS, PARAMETERS, plain_tensors
from fxkit._graph.module import ROOT, copy_attributes


class Names:
    """The targets of ``get_attr`` and ``call_module`` nodes. All runs of a trace share them."""

    def __init__(self, model: nn.Module) -> None:
        #: The qualified name of each module of the model.
        self.modules: dict[nn.Module, str] = {
            module: path for path, module in model.named_modules()
        }
        #: The module and the attribute that hold a tensor, by the tensor's ``id``.
        self.tensors: dict[int, tuple[nn.Module, str]] = {}
        for group in (attrgetter(PARAMETERS), attrgetter(BUFFERS), plain_tensors):
            for module in self.modules:
                for name, value in group(module).items():
                    if value is not None:
                        self.tensors.setdefault(id(value), (module, name))
        #: What graphs use and the model does not hold, by the names that it was given.
        self.constants: dict[str, Any] = {}
        #: A shallow copy of the model, which takes the constants so that the model need not.
        self.root: nn.Module = object.__new__(type(model))
        copy_attributes(model, self.root, {})
        vars(self.root)[ROOT] = self.root
        self._by_path = {path: module for module, path in self.modules.items()}
        self._by_key: dict[Hashable, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def module_at(self, target: str) -> nn.Module:
        """The module that a node names."""
        return self._by_path[target] if target in self._by_path else self.root.get_submodule(target)

    def target_of(self, module: nn.Module) -> str:
        """The name of a module, be it the model, a part of it, or neither."""
        if module in self.modules:
            return self.modules[module] or ROOT
        return self.constant(module)

    def member(self, module: nn.Module, name: str) -> str:
        """The name of an attribute of one of the model's modules."""
        return f"{self.modules[module]}.{name}" if self.modules[module] else name

    def constant(self, value: Any, key: Hashable = None) -> str:
        """A name for something that is no part of the model. Equal keys share one."""
        key = id(value) if key is None else key
        if key not in self._by_key:
            if isinstance(value, Tensor):
                prefix = "_tensor_constant"
            else:
                own_name = getattr(value, "__name__", None) or type(value).__name__
                prefix = "_" + re.sub(r"\W", "", str(own_name)).strip("_")
            name = self._by_key[key] = self.fresh(prefix)
            self.constants[name] = vars(self.root)[name] = value
        return self._by_key[key]

    def made_tensor(self, tensor: Tensor) -> str:
        """A name for the present value of a tensor that the model makes anew on every call.

        Equal values share a name, so that the graphs of two runs compare equal.
        """
        value = tensor.detach().clone()
        if value.layout is not torch.strided or value.is_meta or value.is_quantized:
            return self.constant(value)
        checksum = repr(value.cpu().to(torch.complex128).sum().item())
        looks = value.shape, value.stride(), value.dtype, value.device, checksum
        key = next(
            key
            for key in ((*looks, collisions) for collisions in itertools.count())
            if key not in self._by_key or torch.equal(self.constants[self._by_key[key]], value)
        )
        return self.constant(value, key)

    def fresh(self, prefix: str) -> str:
        """An unused name. It counts on from the last one, since there may be thousands."""
        while hasattr(self.root, name := f"{prefix}{self._counts[prefix]}"):
            self._counts[prefix] += 1
        return name


def value_of(module: nn.Module, name: str) -> Any:
    """A module's parameter, buffer or attribute, read past every patch of a tracer."""
    for members in (module._parameters, module._buffers):
        if name in members:
            return members[name]
    return vars(module).get(name)
