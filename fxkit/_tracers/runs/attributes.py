"""The attributes of modules while a model runs: training flags, and what forward assigns."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._graph import runtime
from fxkit._graph.runtime.objects import LITERALS, is_structure
from fxkit._objects.snapshot import Snapshot, preserved
from fxkit._tracers.recording.current import active
from fxkit._tracers.recording.node_meta import leaves_of, name_of

if TYPE_CHECKING:
    from fxkit._tracers.runs.capture import Capture
    from fxkit._tracers.runs.run import Run

#: Among the flags that a model asks about, this stands for ``torch.is_grad_enabled()``.
GRAD = "grad"
_ABSENT: Any = object()
_DROPPING = ("dropout", "scaled_dot_product_attention")


class Mode(NamedTuple):
    #: What ``train()`` is called with first. With ``None`` the model is taken as it is.
    train: bool | None
    grad: bool


class _CopyingBeforeUse(torch.overrides.TorchFunctionMode):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot, self.has_seen_tensors = snapshot, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.has_seen_tensors = True
        self._snapshot.copy_parameters(leaves_of((args, kwargs)))
        return func(*args, **kwargs or {})


class Flags:
    """The training flags in each mode. The model's own stay as they are, for other threads."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        modules = capture.names.modules
        #: The modules whose ``train`` may do more than to set flags.
        self.with_own_train = [
            one
            for one in modules
            if type(one).train is not nn.Module.train and not isinstance(one, fx.GraphModule)
        ]
        self._after_train: dict[bool, dict[nn.Module, bool]] = {}
        self._changes_more = False

    def train_does_more(self) -> bool:
        """Whether ``train`` changes other Python state too, on which a graph may then depend."""
        for train in (True, False) if self.with_own_train else ():
            self.of(Mode(train, True))
        return self._changes_more

    def of(self, mode: Mode) -> dict[nn.Module, bool]:
        if mode.train is None:
            return {}
        if mode.train not in self._after_train:
            self._after_train[mode.train] = self._find(mode.train)
        return self._after_train[mode.train]

    def _find(self, train: bool) -> dict[nn.Module, bool]:
        capture = self._capture
        if not self.with_own_train:
            return dict.fromkeys(capture.names.modules, train)
        with contextlib.nullcontext() if capture.has_values else preserved(capture.model):
            outer, active.flags = active.flags, dict.fromkeys(capture.names.modules)
            watcher = _CopyingBeforeUse(capture.snapshot)
            try:
                with watcher:
                    capture.model.train(train)
                return {module: flag for module, flag in active.flags.items() if flag is not None}
            finally:
                active.flags = outer
                changes = capture.snapshot.changes()
                self._changes_more |= bool(changes)
                capture.snapshot.restore(changes, tensors=watcher.has_seen_tensors)

    def value(self, mode: Mode, key: Any) -> bool:
        return mode.grad if key is GRAD else self.of(mode).get(key, vars(key)["training"])

    def target(self, module: nn.Module) -> str:
        return f"{self._capture.names.modules[module]}.training".lstrip(".")


class State:
    """What one run reads from and writes to the attributes of the model's modules."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._modules = run.capture.names.modules
        self._written_flags: set[nn.Module] = set()
        #: The flags that the model's Python has looked at, each with the first line that did.
        self.asked: dict[Any, str] = {}
        #: The numbers that follow a module's flag in the graph, each with its line.
        self.choices: list[tuple[nn.Module, fx.Node, str]] = []
        #: The nodes that replay assignments, by module and name.
        self.stores: dict[tuple[nn.Module, str], list[fx.Node]] = {}
        #: The modules that those assign to.
        self.owners: set[nn.Module] = set()
        #: The attributes that it has treated as if no path assigned to them.
        self.assumed: set[tuple[nn.Module, str]] = set()
        self._replaced: dict[tuple[nn.Module, str], Tensor] = {}
        self._deferred: dict[tuple[nn.Module, str], Any] = {}

    def begin(self) -> dict[nn.Module, bool | None]:
        """The flags that this thread is to see."""
        capture, mode = self._run.capture, self._run.mode
        if (previous := self._repeated()) is not None:
            self.flags: dict[nn.Module, bool | None] = previous.state.flags
        else:
            self.flags = dict.fromkeys(self._modules) | capture.flags.of(mode)
        return self.flags

    def _repeated(self) -> Run | None:
        previous = self._run.previous
        return previous if previous is not None and previous.mode == self._run.mode else None

    def switch_mode(self) -> None:
        """Let a model's own ``train`` do whatever else it does. The graph depends on that too."""
        run = self._run
        if run.capture.flags.with_own_train and run.mode.train is not None and not self._repeated():
            run.capture.model.train(run.mode.train)

    def ask(self, key: Any) -> None:
        if key not in self.asked:
            self.asked[key] = self._run.where()

    def ask_grad(self) -> bool:
        if not self._run.contexts.fixes("grad", "inference"):
            self.ask(GRAD)
        return torch.is_grad_enabled()

    def has_live_flag(self, module: nn.Module) -> bool:
        return module in self._modules and module not in self._written_flags

    def ask_training(self, module: nn.Module) -> None:
        if self.has_live_flag(module):
            self.ask(module)

    def assign(self, module: nn.Module, name: str, value: Any) -> None:
        """The model's code is about to set an attribute."""
        if module not in self._modules or isinstance(value, nn.Module | nn.Parameter):
            return
        old = module._buffers.get(name, vars(module).get(name, _ABSENT))
        self._deferred.pop((module, name), None)
        if name == "training":
            self._written_flags.add(module)
        elif isinstance(old, Tensor):
            if old is value:
                return
            self._run.pin(old)
            if self._run.is_traced(value):
                self._replaced.setdefault((module, name), old)
        is_seen_by_graph = name == "training" or self._run.capture.is_in_leaf(module)
        if is_seen_by_graph or self._run.is_traced(value) or isinstance(old, Tensor):
            self._store(module, name, value)
        elif isinstance(value, LITERALS):
            if self.varies(module, name):  # As in `self.loss = loss if self.training else None`.
                self._store(module, name, value)
        elif is_structure(value):
            self._deferred[module, name] = value  # The model may go on to fill it.

    def varies(self, module: nn.Module, name: str) -> bool:
        """Whether some path is known to assign to it. If that turns out later, all start again."""
        self.assumed.add((module, name))
        return (module, name) in self._run.capture.varying

    def put_tensors_back(self) -> None:
        """The graph replays the assignments to these, so they call for no second run."""
        for (module, name), tensor in self._replaced.items():
            (module._buffers if name in module._buffers else vars(module))[name] = tensor

    def _store(self, module: nn.Module, name: str, value: Any) -> None:
        run = self._run
        owner = run.attribute(run.capture.names.target_of(module))
        node = run.effect(runtime.store, owner, name, run.tracer.create_arg(value))
        self.stores.setdefault((module, name), []).append(node)
        self.owners.add(module)
        run.capture.leaf_states.forget_buffer(module, name)

    def end(self) -> None:
        for module, node, where in self.choices:
            # A rate of dropout changes no path. Any other number may.
            if not all(name_of(user.target).endswith(_DROPPING) for user in node.users):
                self.asked.setdefault(module, where)
        for (module, name), value in self._deferred.items():
            if self._run.holds_traced(value):
                self._store(module, name, value)
