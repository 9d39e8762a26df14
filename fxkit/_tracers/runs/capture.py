"""What all the runs of one ``trace`` call share."""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import traceback
from collections.abc import Callable, Hashable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from torch import fx, nn

from fxkit._compat import bytecode
from fxkit._compat.tracing import (
    autowrapped_ids,
    autowrapped_modules,
    force_recompile,
    fx_wrapped_names,
    is_compiled,
)
from fxkit._errors import TraceError
from fxkit._objects.places import Cell
from fxkit._objects.snapshot import Snapshot
from fxkit._tracers.assembly.pairing import exact_keys
from fxkit._tracers.leaf_states import LeafStates
from fxkit._tracers.recording.interception import call_sites
from fxkit._tracers.recording.interception import patches as interception
from fxkit._tracers.recording.interception.functions import Reach, names_in
from fxkit._tracers.recording.names import Names
from fxkit._tracers.recording.node_meta import CONTEXTS, HELPER
from fxkit._tracers.runs import leaf_attributes
from fxkit._tracers.runs.attributes import Flags

if TYPE_CHECKING:
    from fxkit._tracers.base import BaseTracer


class Capture:
    def __init__(self, tracer: BaseTracer, root: Any, *, has_values: bool) -> None:
        self.tracer, self.has_values = tracer, has_values
        self.model, self.function = _model_and_function(root, tracer.traced_func_name)
        #: Whether the model is called as a module, with its hooks.
        self.calls_model = root is self.model and tracer.traced_func_name == "forward"
        self.names = Names(self.model)
        _check_initialised(self.names)
        self.flags = Flags(self)
        self.snapshot = Snapshot(values=has_values, defers_parameters=True)
        self.snapshot.add(self.model)
        self.snapshot.add(self.function, "the function")
        self.reach = Reach(self.snapshot, self._prepare)
        self.subgraphs: dict[str, fx.Graph] = {}
        #: The modules that were traced through.
        self.opened: set[nn.Module] = set()
        #: The leaves whose plain attributes the graph reads, even if it does not call them.
        self.read_leaves: set[nn.Module] = set()
        #: Hooks that must stay calls, by their code, each with whether it returns something.
        self.whole_hooks: dict[Hashable, bool] = {}
        #: The boxed modules that the tracer is tracing through right now.
        self.opening: list[nn.Module] = []
        self.runs: list[Any] = []
        self._by_path = {path: module for module, path in self.names.modules.items()}
        #: The leaves and boxes that change the lists or dicts which they are given.
        self.changers: set[Any] = set()
        #: Attributes that are assigned on one path, and were taken as fixed on some path.
        self.varying: set[tuple[nn.Module, str]] = set()
        #: Whether the model asks if two of its inputs are the same object.
        self.compares_inputs = False
        #: Whether it changes an object that the example has in several places.
        self.shares_inputs = False
        self.leaf_states = LeafStates(self.names.modules)
        self._subgraph_names: dict[Any, str] = {}
        self._in_leaf: dict[nn.Module, bool] = {self.model: False}

    def prepare(self) -> None:
        """Install the patches that depend on the model."""
        for namespace, name in fx_wrapped_names():
            function = namespace.get(name, getattr(builtins, name, None))
            if function is not None and (name in namespace or not self.has_values):
                interception.hear_global(namespace, name, function, is_for_all=True)
        for module in autowrapped_modules(self.tracer):
            for name, value in list(vars(module).items()):
                if callable(value) and name[0] != "_" and not call_sites.is_rerouted(value):
                    interception.hear_global(vars(module), name, value, is_for_all=False)
        for kind in {base for own in set(map(type, self.names.modules)) for base in own.__mro__}:
            if "__call__" in vars(kind) and not kind.__module__.startswith(("torch.", "fxkit.")):
                interception.hear_own_call(kind)
        leaf_attributes.listen(self)
        if isinstance(self.function, MethodType) and self.function.__self__ is self.model:
            self.reach.module(self.model, frozenset({self.function.__name__}))
        self.reach.callable(self.function)

    def _prepare(self, function: FunctionType) -> None:
        interception.swap_code(function, call_sites.rerouted)
        namespace, wanted = function.__globals__, autowrapped_ids(self.tracer)
        for name in namespace.keys() & names_in(function.__code__):
            if id(value := namespace[name]) in wanted and not call_sites.is_rerouted(value):
                interception.hear_global(namespace, name, value, is_for_all=False)

    def has_compiled_parts(self) -> bool:
        parts = [self.function, *self.reach.functions, *self.names.modules]
        return any(map(is_compiled, parts))

    def module_at(self, target: str) -> nn.Module:
        module: nn.Module = (
            self._by_path[target]
            if target in self._by_path
            else self.names.root.get_submodule(target)
        )
        return module

    def release(self) -> None:
        """Traced values that the model's caches keep must not keep the model alive in turn."""
        for part in (*self.runs, self):
            vars(part).clear()

    def first_line(self) -> str:
        """Where the traced function is defined."""
        code = getattr(inspect.unwrap(self.function), "__code__", None)
        if code is None:
            return f"  In {self.function!r}"
        summary = traceback.FrameSummary(code.co_filename, code.co_firstlineno, code.co_name)
        return traceback.format_list([summary])[0].rstrip()

    def is_in_leaf(self, module: nn.Module) -> bool:
        """Whether the module is a leaf or lies in one, and so runs when the graph does."""
        if module not in self._in_leaf:
            path = self.names.modules[module]
            parent = self._by_path.get(path.rpartition(".")[0], self.model)
            is_callable = type(module).forward is not nn.Module.forward
            self._in_leaf[module] = self.is_in_leaf(parent) or (
                is_callable and self.tracer.is_leaf_module(module, path)
            )
        return self._in_leaf[module]

    def is_altered_leaf(self, module: nn.Module) -> bool:
        if module._modules and not (module in self.names.modules and self.is_in_leaf(module)):
            return False
        return self.leaf_states.is_altered(module) and self.is_in_leaf(module)

    def add_subgraph(self, kind: str, graph: fx.Graph) -> str:
        key = tuple(exact_keys(list(graph.nodes)))
        if key not in self._subgraph_names:
            name = self._subgraph_names[key] = self.names.fresh(f"{kind}_")
            self.subgraphs[name] = vars(self.names.root)[name] = graph
        return self._subgraph_names[key]

    @contextlib.contextmanager
    def inserting_before(
        self, node: fx.Node, contexts: tuple[Any, ...] = ()
    ) -> Iterator[Callable[..., fx.Node]]:
        """Gives a function that adds a call, or for a string a ``get_attr``, through the tracer."""

        def add(target: Any, *args: Any, **kwargs: Any) -> fx.Node:
            op = "get_attr" if isinstance(target, str) else "call_function"
            added = self.tracer.create_node(op, target, args, kwargs)
            added.meta[CONTEXTS] = contexts
            if op == "get_attr":
                added.meta[HELPER] = True
            return added

        before, self.tracer.graph = self.tracer.graph, node.graph
        try:
            with node.graph.inserting_before(node):
                yield add
        finally:
            self.tracer.graph = before


def _model_and_function(root: Any, method: str) -> tuple[nn.Module, Callable[..., Any]]:
    if isinstance(root, type) or not callable(root):
        what = f"the class {root.__name__}" if isinstance(root, type) else repr(root)
        raise TraceError(f"Only a module or a function can be traced, and this is {what}.")
    if isinstance(root, nn.Module):
        if isinstance(root, fx.GraphModule):
            force_recompile(root)
        return root, getattr(root, method)
    if isinstance(owner := getattr(root, "__self__", None), nn.Module):
        return owner, root
    model = nn.Module()
    for name, module in _modules_named_by(root):
        if not hasattr(model, name) and module not in model.children():
            model.add_module(name, module)
    return model, root


def _modules_named_by(function: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a function closes over, so that they can be the graph's submodules."""
    found: list[tuple[str, Any]] = []
    if isinstance(function, functools.partial):
        found += [(f"argument_{index}", one) for index, one in enumerate(function.args)]
        found += function.keywords.items()
        function = function.func
    if isinstance(function := inspect.unwrap(function), FunctionType):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        found += [(name, Cell(cell).saved.get("")) for name, cell in cells]
        found += [(name, function.__globals__.get(name)) for name in _globals(function.__code__)]
    return ((name, value) for name, value in found if isinstance(value, nn.Module))


def _globals(code: CodeType) -> Iterator[str]:
    yield from (one.argval for one in bytecode.instructions(code) if one.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals(inner)


def _check_initialised(names: Names) -> None:
    for module, name in names.modules.items():
        state = (*module._parameters.values(), *module._buffers.values())
        if any(one is not None and nn.parameter.is_lazy(one) for one in state):
            raise TraceError(
                f"{name or 'The model'} is a lazy module that has no weights yet. "
                "Call the model once before you trace it."
            )
