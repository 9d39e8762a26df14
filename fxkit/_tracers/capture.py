"""What all the runs of one ``trace`` call share."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, Literal, NamedTuple

import torch
from torch import fx, nn

from fxkit._boxes.registry import Registry
from fxkit._compat import tracing
from fxkit._errors import TraceError
from fxkit._graph.shared_state import CachedWeight
from fxkit._recording import functions, patches
from fxkit._recording.call_stack import Names
from fxkit._recording.functions import ModelFunctions
from fxkit._recording.listener import active
from fxkit._recording.recorder import GraphRecorder
from fxkit._state.dry_run import DryRun
from fxkit._state.functions import cell_value, global_names
from fxkit._tracers.auto_leaves import Candidates
from fxkit._tracers.editor import GraphEditor


class Root(NamedTuple):
    """What is traced."""

    #: For a function, an empty module whose children are the modules that it names.
    model: nn.Module
    function: Callable[..., Any]
    #: Whether the model is called as a module, with its hooks.
    is_module_call: bool


class Capture:
    """The model, the dry run around it, and what is known of them so far."""

    def __init__(
        self, tracer: Any, root: Root, names: Names, dry_run: DryRun, has_values: bool
    ) -> None:
        #: The ``BaseTracer``, which stands on this class.
        self.tracer = tracer
        self.model, self.function, self.is_module_call = root
        self.names, self.dry_run = names, dry_run
        #: Whether there is an example, so that real values flow.
        self.has_values = has_values
        self.search = self.tracer.search
        #: The mode that the model is in.
        self.given_mode = Mode(None, torch.is_grad_enabled())
        self.first_line = _first_line(self.function)
        self.editor = GraphEditor(tracer, names)
        self.lessons, self.asked = self.search.lessons, AskedFlags()
        #: The modules that were traced through.
        self.opened: set[nn.Module] = set()
        #: The leaves whose plain attributes the graph reads, even if it does not call them.
        self.read_leaves: set[nn.Module] = set()
        #: Whether a node runs the user's own Python, which may change what traced code has read.
        self.calls_python = False
        self.cached_weights: list[CachedWeight] = []
        #: For each class, the attributes that its leaves assign.
        self.leaf_attributes: dict[type, set[str]] = {}
        #: Is called at the end, so that what the model's caches keep does not keep all this alive.
        self.cleanup = contextlib.ExitStack()
        self._in_leaf: dict[nn.Module, bool] = {self.model: False}

        self._patch_for_this_model()
        dry_run.watch(self.model)
        dry_run.watch(self.function, "the function")
        self.functions = ModelFunctions(
            dry_run, self._patch_autowrapped, self.lessons.missed_places
        )
        self.functions.prepare(self.function)
        self.candidates = Candidates(
            self.model, self.function, names, dry_run, self.functions, self.search.is_inlined
        )
        self.flags = TrainingFlags(self.model, names, dry_run)

    def is_in_leaf(self, module: nn.Module) -> bool:
        """Whether a module of the model is a leaf or lies in one, and so runs with the graph."""
        if module not in self._in_leaf:
            path = self.names.modules[module]
            parent = self.names.module_at(path.rpartition(".")[0])
            self._in_leaf[module] = self.is_in_leaf(parent) or (
                (_has_forward(module) or bool(_bases_with_own_call(type(module))))
                and self.tracer.is_leaf_module(module, path)
            )
        return self._in_leaf[module]

    def watch_boxes(self, registry: Registry) -> None:
        """Have the dry run watch the functions whose code is swapped, which hides what they use."""
        for target in (target for target in registry if isinstance(target, FunctionType)):
            self.dry_run.watch(registry[target].body)
            self.dry_run.watch(vars(target), target.__name__)

    def has_compiled_parts(self) -> bool:
        """Whether the model can reach something that ``torch.compile`` made."""
        parts = [self.function, *self.dry_run.python.functions, *self.names.modules]
        return any(map(tracing.is_compiled, parts))

    def _patch_for_this_model(self) -> None:
        """Honour ``torch.fx.wrap``, ``autowrap_modules``, and the ``__call__`` of leaves."""
        for scope, name in tracing.fx_wrapped_names():
            function = scope.get(name, getattr(builtins, name, None))
            if function is not None and (name in scope or not self.has_values):
                patches.patch_global(scope, name, function, is_for_all=True)
        for module in tracing.autowrapped_modules(self.tracer):
            for name, value in list(vars(module).items()):
                if callable(value) and name[0] != "_" and not functions.has_stand_in(value):
                    patches.patch_global(vars(module), name, value, is_for_all=False)
        for kind in set(map(type, self.names.modules)):
            for base in _bases_with_own_call(kind):
                patches.patch_own_call(base)

    def _patch_autowrapped(self, function: FunctionType) -> None:
        """Honour ``autowrap_functions`` in the globals of a function that is about to run."""
        scope, wanted = function.__globals__, tracing.autowrapped_ids(self.tracer)
        for name in global_names(function.__code__):
            value = scope.get(name)
            if id(value) in wanted and not functions.has_stand_in(value):
                patches.patch_global(scope, name, value, is_for_all=False)


def checked_root(root: Any, method: str) -> Root:
    """What to trace for the ``root`` that a user has given."""
    if isinstance(root, type) or not callable(root):
        what = f"the class {root.__name__}" if isinstance(root, type) else repr(root)
        raise TraceError(f"Only a module or a function can be traced, and this is {what}.")
    if tracing.is_script_module(root):
        raise TraceError(
            "The model is TorchScript, which no tracer can look into. Trace the module that it was "
            "made from, or a module that calls it, in which it is one node."
        )
    if isinstance(root, nn.Module):
        if isinstance(root, fx.GraphModule):
            tracing.force_recompile(root)
        _check_initialised(root)
        has_only_call = not _has_forward(root) and _bases_with_own_call(type(root))
        function = root.__call__ if method == "forward" and has_only_call else getattr(root, method)
        return Root(root, function, method == "forward")
    model = getattr(root, "__self__", None)
    if not isinstance(model, nn.Module):
        model = nn.Module()
        for name, module in _modules_named_by(root):
            if not hasattr(model, name) and module not in model.children():
                model.add_module(name, module)
    _check_initialised(model)
    return Root(model, root, False)


def _has_forward(module: nn.Module) -> bool:
    if tracing.is_script_module(module) or "forward" in vars(module):
        return True
    return type(module).forward is not nn.Module.forward


def _bases_with_own_call(kind: type[nn.Module]) -> list[Any]:
    bases = (base for base in kind.__mro__ if "__call__" in vars(base))
    return [base for base in bases if not base.__module__.startswith(("torch.", "fxkit."))]


def _modules_named_by(function: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a function closes over, so that they can be the graph's submodules."""
    found: list[tuple[str, Any]] = []
    if isinstance(function, functools.partial):
        found += [(f"argument_{index}", value) for index, value in enumerate(function.args)]
        found += function.keywords.items()
        function = function.func
    if isinstance(function := inspect.unwrap(function), FunctionType):
        code = function.__code__
        found += zip(code.co_freevars, map(cell_value, function.__closure__ or ()), strict=True)
        found += [(name, function.__globals__.get(name)) for name in global_names(code)]
    return ((name, value) for name, value in found if isinstance(value, nn.Module))


def _check_initialised(model: nn.Module) -> None:
    for path, module in model.named_modules():
        state = (*module._parameters.values(), *module._buffers.values())
        if any(tensor is not None and nn.parameter.is_lazy(tensor) for tensor in state):
            raise TraceError(
                f"{path or 'The model'} is a lazy module that has no weights yet. "
                "Call the model once before you trace it."
            )


def _first_line(function: Callable[..., Any]) -> str:
    """Where a function is defined, as a traceback shows it."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None:
        return f"  In {function!r}"
    summary = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
    return traceback.format_list([summary])[0].rstrip()


# `train()`, `eval()` and the grad mode: which a model asks about, and its flags in each.
#
# A model that reads `self.training` is traced again as it would be after `model.train()` or
# `model.eval()`. Its own flags stay as they are, since other threads may be using it. The tracing
# thread sees other ones, through the patched `nn.Module.training`.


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
        #: Whether one module has read another's flag, so that a mix of modes may be a third path.
        self.are_combined = False

    def ask_grad(self, recorder: GraphRecorder) -> bool:
        """``torch.is_grad_enabled()``, asked by the model."""
        if GRAD not in self.lines and not recorder.contexts.fixes("grad", "inference"):
            self.lines[GRAD] = recorder.where()
        return torch.is_grad_enabled()

    def ask_training(self, recorder: GraphRecorder, module: nn.Module) -> None:
        """The model reads the flag of one of its modules."""
        self.are_combined |= recorder.stack.modules()[-1:] != [module]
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
        self._after_train = {train: self._flags_after(train) for train in (None, True, False)}

    def _flags_after(self, train: bool | None) -> dict[nn.Module, bool]:
        if train is None or not self.with_own_train:
            return {} if train is None else dict.fromkeys(self._names.modules, train)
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
        return dict.fromkeys(self._names.modules) | self._after_train[mode.train]

    def value(self, mode: Mode, flag: Flag) -> bool:
        """What a flag is when a run in that mode starts."""
        if not isinstance(flag, nn.Module):
            return mode.grad
        return self._after_train[mode.train].get(flag, vars(flag)["training"])
