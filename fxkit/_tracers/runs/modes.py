"""``train()``, ``eval()`` and the grad mode: which a model asks about, and its flags in each.

A model that reads ``self.training`` is traced again as it would be after ``model.train()`` or
``model.eval()``. Its own flags stay as they are, since other threads may be using it. The tracing
thread sees other ones, through the patched ``nn.Module.training``.
"""

from __future__ import annotations

import contextlib
from typing import Literal, NamedTuple

import torch
from torch import fx, nn

from fxkit._objects.dry_run import DryRun
from fxkit._tracers.recording.interception.listener import active
from fxkit._tracers.recording.names import Names
from fxkit._tracers.recording.recorder import GraphRecorder

#: Among the flags that a model asks about, this stands for ``torch.is_grad_enabled()``.
GRAD: Literal["grad"] = "grad"
#: A module stands for its ``training``.
Flag = nn.Module | Literal["grad"]


class Mode(NamedTuple):
    """The state that a run starts in."""

    #: What ``train()`` is called with first. With ``None`` the model is taken as it is.
    train: bool | None
    grad: bool


class AskedFlags:
    """The flags that the model's Python has looked at, in any run."""

    def __init__(self) -> None:
        #: For each, the first line that did.
        self.lines: dict[Flag, str] = {}

    def ask_grad(self, recorder: GraphRecorder) -> bool:
        """``torch.is_grad_enabled()``, asked by the model."""
        if GRAD not in self.lines and not recorder.contexts.fixes("grad", "inference"):
            self.lines[GRAD] = recorder.where()
        return torch.is_grad_enabled()

    def ask_training(self, recorder: GraphRecorder, module: nn.Module) -> None:
        """The model reads the flag of one of its modules."""
        if module not in self.lines:
            self.lines[module] = recorder.where()


class TrainingFlags:
    """The flag of each module in each mode."""

    def __init__(self, model: nn.Module, names: Names, dry_run: DryRun) -> None:
        self._model, self._names, self._dry_run = model, names, dry_run
        #: The modules whose ``train`` may do more than to set flags, such as keep a part frozen.
        self.with_own_train = [
            module
            for module in names.modules
            if type(module).train is not nn.Module.train and not isinstance(module, fx.GraphModule)
        ]
        #: Whether ``train`` changes other Python state too, on which a graph may then depend.
        self.train_does_more = False
        self._after_train = {train: self._flags_after(train) for train in (True, False)}

    def _flags_after(self, train: bool) -> dict[nn.Module, bool]:
        if not self.with_own_train:
            return dict.fromkeys(self._names.modules, train)
        outer, active.flags = active.flags, dict.fromkeys(self._names.modules)
        try:
            self.call_train(train)
            self.train_does_more |= bool(self._dry_run.changes())
            return {module: flag for module, flag in active.flags.items() if flag is not None}
        finally:
            active.flags = outer
            self._dry_run.undo()

    def call_train(self, train: bool) -> None:
        """Call the model's ``train``. It may write to real tensors, even in a symbolic trace."""
        with contextlib.ExitStack() as stack:
            for mode in self._dry_run.modes:
                stack.enter_context(mode.in_this_thread())
            self._model.train(train)

    def seen_in(self, mode: Mode) -> dict[nn.Module, bool | None]:
        """A fresh value for ``active.flags``."""
        changed = {} if mode.train is None else self._after_train[mode.train]
        return dict.fromkeys(self._names.modules) | changed

    def value(self, mode: Mode, flag: Flag) -> bool:
        """What a flag is when a run in that mode starts."""
        if not isinstance(flag, nn.Module):
            return mode.grad
        changed = {} if mode.train is None else self._after_train[mode.train]
        return changed.get(flag, vars(flag)["training"])
