"""What all of fxkit's tracers stand on: an ``fx.Tracer`` whose methods lead to the current run.

The public tracers differ only in how they fill in the few methods under "Policy". FX's own methods
keep their meaning, so other people's overrides of ``is_leaf_module`` or ``create_node`` still work.
"""

from __future__ import annotations

import abc
import collections
import contextlib
import importlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

from torch import Tensor, fx, nn
from torch.fx.traceback import has_preserved_node_meta

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._boxes.targets import box_of
from fxkit._compat import bytecode
from fxkit._compat.tracing import append_node, fx_tracing_flag, is_script_module
from fxkit._errors import FxkitError, TraceError, did_you_mean, is_user_file
from fxkit._graph.shared_state import SharedState
from fxkit._graph.tags import as_annotation
from fxkit._recording import patches
from fxkit._recording.call_stack import Names
from fxkit._recording.listener import KEEP_WHOLE, NEEDS_EXAMPLE, StartAgain
from fxkit._recording.recorder import BOX
from fxkit._state.dry_run import dry_run
from fxkit._stored import stored
from fxkit._tracers import proxies
from fxkit._tracers.assembly import assemble
from fxkit._tracers.attributes import watch_leaf_classes
from fxkit._tracers.auto_leaves import LeafSearch
from fxkit._tracers.capture import Capture, Root, checked_root
from fxkit._tracers.run import MakeRun, Run
from fxkit._tracers.schedule import Schedule, shared_state_of
from fxkit._tracers.symbolic_run import symbolic_run_maker

_OPTIONS_OF_FX = inspect.signature(fx.Tracer).parameters.keys()
#: The models in the corpora need fewer than twenty.
_MOST_ATTEMPTS = 100


class _TracerType(abc.ABCMeta):
    """Orders the bases of a tracer class."""

    def mro(cls) -> list[type]:
        """Put ``BaseTracer`` just before ``fx.Tracer``, whose methods it replaces.

        In ``class Mine(LeafTracer, TheirTracer)`` it would otherwise hide ``TheirTracer``'s
        overrides. It is the only class of this type that has no other among its bases.
        """
        order = super().mro()
        base = [kind for kind in order if isinstance(kind, _TracerType)][-1]
        order.remove(base)
        order.insert(order.index(fx.Tracer), base)
        return order


@stored("BaseTracer")
class BaseTracer(fx.Tracer, metaclass=_TracerType):
    """An ``fx.Tracer`` that is safe beside other threads, and leaves the model as it was.

    After ``trace``, ``root`` is a module that has all that the graph names.
    """

    def __init__(self, **options: Any) -> None:
        inits = (vars(kind)["__init__"] for kind in type(self).__mro__ if "__init__" in vars(kind))
        parameters = (p for init in inits for p in inspect.signature(init).parameters.values())
        for name in options.keys() - _OPTIONS_OF_FX:
            known = {p.name: None for p in parameters if p.default is not p.empty}
            raise FxkitError(
                f"{type(self).__name__} has no option {name!r}.{did_you_mean(name, known)} "
                f"Its options are {', '.join(known)}."
            )
        super().__init__(**options)
        self._capture: Capture | None = None
        self._run: Run | None = None
        self.search = _no_search()
        #: Whether the graph is also to serve the modes that the model is not in.
        self.traces_all_modes = True
        #: What the latest trace has read of the model.
        self.shared_state: SharedState | None = None

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: Any = None) -> fx.Graph:
        if sys.version_info[:2] > bytecode.NEWEST_KNOWN:
            raise TraceError(
                "fxkit cannot read the bytecode of this Python, and a trace would miss its tests "
                "with `is`. Trace with Python {}.{} or older.".format(*bytecode.NEWEST_KNOWN)
            )
        checked = checked_root(root, self.traced_func_name)
        self._select(checked.model)
        importlib.import_module("torch._dynamo")  # It must not meet a patch while it is imported.
        try:
            for _ in range(_MOST_ATTEMPTS):
                try:
                    return self._trace(checked, concrete_args)
                except StartAgain:
                    pass
                except TraceError:
                    if not self.search.retreat():
                        raise
                self.search.begin_round()
        finally:
            self._capture, self.submodule_paths, self.search = None, None, _no_search()
        raise TraceError(
            f"The trace has started again {_MOST_ATTEMPTS} times, and still finds something new in "
            f"the model. Name its leaves yourself.\n{KEEP_WHOLE}"
        )

    def _trace(self, root: Root, concrete_args: Any) -> fx.Graph:
        """Make one attempt to record the graph and build its module."""
        names, has_values = Names(root.model), self._has_examples()
        self.root, self.submodule_paths = names.root, dict(names.modules)
        self.root_module_name, self.tensor_attrs = type(root.model).__name__, {}
        self.graph, registry = fx.Graph(), self._registry()
        with registry.for_this_thread() if registry else contextlib.nullcontext():
            with contextlib.ExitStack() as stack:
                stack.enter_context(patches.intercepting())
                run = stack.enter_context(dry_run(on_fakes=not has_values))
                capture = self._capture = Capture(self, root, names, run, has_values)
                stack.enter_context(capture.cleanup)
                capture.watch_boxes(registry)
                watch_leaf_classes(capture)
                if capture.has_compiled_parts():
                    stack.enter_context(patches.eager_compilers())
                if not has_values:
                    stack.enter_context(fx_tracing_flag())
                graph = Schedule(capture, self._run_makers(capture, concrete_args)).record()
            self.edit(capture, graph)
            self.root, copies = assemble(
                capture.editor,
                root.model,
                graph,
                opened=capture.opened,
                read_leaves=capture.read_leaves,
                has_values=has_values,
            )
        self.graph, self.shared_state = graph, shared_state_of(capture, copies)
        return graph

    # Policy: what the public tracers fill in.

    def _select(self, model: nn.Module) -> None:
        """Find the modules that the options select."""

    def _registry(self) -> Registry:
        """The targets that are boxes for this trace alone."""
        return Registry()

    def _has_examples(self) -> bool:
        return False

    def _run_makers(self, capture: Capture, concrete_args: Any) -> list[MakeRun]:
        """For each call of the model that is to be traced, what makes its runs."""
        return [symbolic_run_maker(capture, concrete_args)]

    def edit(self, capture: Capture, graph: fx.Graph) -> None:
        """Change the merged graph of all runs, before it becomes a module."""

    def keeps_whole(self, module: nn.Module) -> bool:
        """Whether the module must stay one node: a box, TorchScript, or a selected leaf."""
        return is_script_module(module) or box_of(module) is not None

    def entering(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """A block that is open while the module is called."""
        return contextlib.nullcontext()

    def opens(self, box: Box[..., Any], arguments: Any) -> bool:
        """Whether this call of a box is to be traced through."""
        return False

    def take_assert(
        self, condition: fx.Node, frame: FrameType, outcome: bool | None
    ) -> bool | None:
        """Record a condition if an ``assert`` tests it, and return the outcome to go on with.

        ``outcome`` is what the condition is on the example, if there is one.
        """
        return None

    # What runs, boxes and `tag_scope` call.

    @property
    def overrides(self) -> set[int]:
        """The ``id`` of the code of each of the user's methods here, which are no model code."""
        methods = (value for kind in type(self).__mro__ for value in vars(kind).values())
        codes = (method.__code__ for method in methods if inspect.isfunction(method))
        return {id(code) for code in codes if is_user_file(code.co_filename)}

    @contextlib.contextmanager
    def recording(self, run: Run) -> Iterator[None]:
        """A block in which FX's methods belong to that run."""
        self._run, self.graph = run, run.graph
        self.module_stack, self.num_calls = collections.OrderedDict(), {}
        self.scope = fx.proxy.Scope("", None)
        try:
            yield
        finally:
            self._run = None

    def tagging(self, names: Iterable[str]) -> contextlib.AbstractContextManager[None]:
        """A block whose nodes get these tags."""
        return (
            self._run.recorder.annotating(as_annotation(names))
            if self._run
            else contextlib.nullcontext()
        )

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Record one call of a box, or trace through it. A module's box gets the module first."""
        run = self._run
        if run is None or not run.recorder.observers.is_recording():
            return box.run(*args, **kwargs)
        is_open = (
            box.is_module and args[0] in run.recorder.stack.modules() and box_of(args[0]) is box
        )
        if (is_open and args[0] is not run.capture.model) or self.opens(box, (args, kwargs)):
            with run.recorder.paused():
                run.capture.functions.prepare(box.body)
            return box.body(*args, **kwargs)
        meta = {"custom": as_annotation(box.tags)}
        return run.recorder.with_meta(
            box, meta, lambda: run.call_opaque("call_function", box, args, kwargs)
        )

    # FX's own methods.

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return super().is_leaf_module(m, module_qualified_name) or self.keeps_whole(m)

    def call_module(
        self,
        m: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Like FX's, but an error that the model catches leaves the stack of modules right."""
        path, scope = self.path_of_module(m), self.scope
        outer = scope.module_path, scope.module_type
        earlier_calls = self.num_calls.get(path, 0)
        key = f"{path}@{earlier_calls}" if earlier_calls else path
        self.num_calls[path] = earlier_calls + 1
        self.module_stack[key] = scope.module_path, scope.module_type = path, type(m)
        try:
            if self.is_leaf_module(m, path):
                return self.create_proxy("call_module", path, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            scope.module_path, scope.module_type = outer
            del self.module_stack[key]

    def path_of_module(self, mod: nn.Module) -> str:
        """A module that is no part of the model becomes a constant."""
        if self._capture is None or mod in self._capture.names.modules:
            return super().path_of_module(mod)
        return self._capture.names.constant(mod)

    def proxy(self, node: fx.Node) -> fx.Proxy:
        return proxies.Proxy(node, self)

    def create_arg(self, a: Any) -> Any:
        if self._run is None:
            return super().create_arg(a)
        return self._run.arguments.convert(a)

    def create_proxy(
        self,
        kind: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
        proxy_factory_fn: Any = None,
    ) -> fx.Proxy:
        if self._run is None or proxy_factory_fn is not None:
            return super().create_proxy(
                kind, target, args, kwargs, name, type_expr, proxy_factory_fn
            )
        if self._run.recorder.observers.monitor.is_debugger_running():
            return self.proxy(fx.Graph().placeholder("typed_into_a_debugger"))
        if not (self.search.is_on and (kind == "call_module" or isinstance(target, Box))):
            return self._run.create_proxy(kind, target, args, kwargs, name, type_expr)
        capture = self._run.capture
        with self._run.recorder.paused():
            callee = capture.names.module_at(target) if kind == "call_module" else target
            given = self._run.arguments.contents((args, kwargs))
            self.search.note_call(callee, given, capture.has_values)
        try:
            return self._run.create_proxy(kind, target, args, kwargs, name, type_expr)
        except Exception as error:
            self.search.note_failure(callee, error)
            raise

    def create_node(
        self,
        kind: str,
        target: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        name: str | None = None,
        type_expr: Any = None,
    ) -> fx.Node:
        if target is operator.pow and isinstance(args[0], int | float) and args[0] < 0:
            target = pow  # FX would write `-2 ** x`.
        if self.record_stack_traces or self.check_mutable_operations or has_preserved_node_meta():
            node = super().create_node(kind, target, args, kwargs, name, type_expr)
        else:  # The same without those options, in half the time.
            node = append_node(self.graph, kind, target, args, kwargs, name, type_expr)
            self.node_name_to_scope[node.name] = self.scope.module_path, self.scope.module_type
            if self.module_stack:
                node.meta["nn_module_stack"] = self.module_stack.copy()
        if self._run is not None:
            self._run.recorder.annotate(node)
            if kind == "call_module" and (box := box_of(self._run.capture.names.module_at(target))):
                node.meta[BOX] = box
                node.meta["custom"] = node.meta.get("custom", {}) | as_annotation(box.tags)
        return node

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, fx.Proxy]) -> Any:
        """Like FX's, which however searches all parameters each time."""
        if self._run is None or self.param_shapes_constant:
            return super().getattr(attr, attr_val, parameter_proxy_cache)
        names = self._run.capture.names
        is_wanted = isinstance(attr_val, Tensor if self.proxy_buffer_attributes else nn.Parameter)
        if not is_wanted or id(attr_val) not in names.tensors:
            return attr_val
        target = names.member(*names.tensors[id(attr_val)])
        if target not in parameter_proxy_cache:
            parameter_proxy_cache[target] = self.create_proxy("get_attr", target, (), {})
        return parameter_proxy_cache[target]

    def to_bool(self, obj: fx.Proxy) -> bool:
        raise self._refusal("The model branches on a traced value.")

    def iter(self, obj: fx.Proxy) -> Iterator[Any]:
        raise self._refusal("The model loops over a traced value, or unpacks it with a star.")

    def _refusal(self, what: str) -> TraceError:
        return self._run.recorder.refuse(what, NEEDS_EXAMPLE) if self._run else TraceError(what)


def _no_search() -> LeafSearch:
    """The search of a tracer that has no ``auto_leaves``, for which no call can be a leaf."""
    return LeafSearch(False, bool)
