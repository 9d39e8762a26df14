"""Where the model is: its frames, its line, its running modules and their qualified names."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import os
import re
import sys
import traceback
from collections.abc import Collection, Hashable, Iterator
from dataclasses import dataclass
from operator import attrgetter
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._compat import bytecode
from fxkit._compat.modules import BUFFERS, PARAMETERS, plain_tensors
from fxkit._errors import format_line, is_user_file
from fxkit._graph.module import ROOT, copy_attributes

_LAYERS = tuple(os.path.join(torch.nn.__path__[0], part, "") for part in ("modules", "utils"))
_MODULE_BASE = torch.nn.modules.module.__file__

#: A call in progress: of a function, given by its code, or of a module.
Scope = CodeType | nn.Module


@functools.lru_cache(maxsize=4096)
def holds_model_code(filename: str) -> bool:
    """Whether the file is the user's, or that of a stock layer which may be traced through."""
    return is_user_file(filename) or (filename.startswith(_LAYERS) and filename != _MODULE_BASE)


@dataclass(slots=True)
class _Level:
    """One call of a module. The frames around it stand still until it returns."""

    module: nn.Module | None
    #: fxkit's frame that made the call.
    caller: FrameType | None
    #: The model's frames between the level outside and this one, innermost first.
    frames: list[FrameType]
    #: All of the model's frames around the call, as a traceback shows them.
    stack_trace: str


class CallStack:
    """Looks only at the frames inside the innermost module, so deep models cost no more."""

    def __init__(self, overrides: Collection[int]) -> None:
        """``overrides`` holds the ``id`` of the code of the user's overrides in the tracer."""
        self._overrides, self.has_overrides = overrides, bool(overrides)
        self._levels = [_Level(None, None, [], "")]

    @contextlib.contextmanager
    def inside(self, module: nn.Module | None, caller: FrameType) -> Iterator[None]:
        """Say that ``caller`` is calling a module, or with ``None`` another part of the model."""
        frames = self._inner_frames(caller) if len(self._levels) > 1 else []
        self._levels.append(_Level(module, caller, frames, self._extended_trace(frames)))
        try:
            yield
        finally:
            self._levels.pop()

    def is_model_frame(self, frame: FrameType) -> bool:
        """Whether the frame runs the model's code, as opposed to PyTorch's or the tracer's."""
        code = frame.f_code
        return holds_model_code(code.co_filename) and id(code) not in self._overrides

    def frames(self) -> Iterator[FrameType]:
        """The frames of the model's code, innermost first."""
        yield from self._inner_frames(sys._getframe(1))
        for level in reversed(self._levels):
            yield from level.frames

    def innermost(self) -> FrameType | None:
        """The frame of the model's line that is running."""
        return next(self.frames(), None)

    def stack_trace(self) -> str:
        """The model's frames as a traceback shows them."""
        return self._extended_trace(self._inner_frames(sys._getframe(1)))

    def modules(self) -> list[nn.Module]:
        """The modules that are being traced through, outermost first."""
        return [level.module for level in self._levels if level.module is not None]

    def scopes(self, innermost: FrameType | None = None) -> list[Scope]:
        """The calls in progress, innermost first."""
        frames = self._inner_frames(innermost or sys._getframe(1))
        found = list(map(scope_of, frames))
        for level in reversed(self._levels):
            if level.module is not None:
                found.append(level.module)
            found += map(scope_of, level.frames)
        return found

    def is_in_override(self) -> bool:
        """Whether an override in the user's tracer is running, and has not called the model."""
        end, outwards = self._levels[-1].caller, traceback.walk_stack(sys._getframe(1))
        inside = itertools.takewhile(lambda entry: entry[0] is not end, outwards)
        return bool(self._overrides and end) and any(
            id(f.f_code) in self._overrides for f, _ in inside
        )

    def _inner_frames(self, frame: FrameType | None) -> list[FrameType]:
        """The model's frames from this one out to the call of the innermost module."""
        end, found = self._levels[-1].caller, []
        while end is not None and frame is not end and frame is not None:
            code = frame.f_code
            if holds_model_code(code.co_filename) and id(code) not in self._overrides:
                found.append(frame)
            frame = frame.f_back
        return found

    def _extended_trace(self, frames: list[FrameType]) -> str:
        lines = [f"{line_of(frame)}\n" for frame in reversed(frames)]
        return self._levels[-1].stack_trace + "".join(lines)


def scope_of(frame: FrameType) -> Scope:
    """The call that a frame belongs to. A module's own ``__call__`` stands for the module."""
    code = frame.f_code
    is_call = code.co_name == "__call__" and code.co_argcount
    first = frame.f_locals.get(code.co_varnames[0]) if is_call else None
    return first if issubclass(type(first), nn.Module) else code  # type: ignore[return-value]


def line_of(frame: FrameType) -> str:
    """Where a frame stands, as a traceback shows it."""
    known, offset = _known_lines(frame.f_code), frame.f_lasti
    if offset not in known:
        known[offset] = format_line(frame, frame.f_lineno)
    return known[offset]


@bytecode.per_code
def _known_lines(code: CodeType) -> dict[int, str]:
    return {}


# The qualified names under which a graph finds modules, tensors and other constants.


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
