"""What all of fxkit's tracers stand on."""

from __future__ import annotations

import abc
import collections
import contextlib
import inspect
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.traceback import has_preserved_node_meta

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.registry import Registry
from fxkit._compat.tracing import append_node, fx_tracing_flag
from fxkit._errors import FxkitError, TraceError, did_you_mean, is_user_file
from fxkit._graph.tags import as_annotation, tags
from fxkit._stored import stored
from fxkit._tracers.assembly.module import assemble
from fxkit._tracers.recording.current import NEEDS_EXAMPLE
from fxkit._tracers.recording.interception import patches as interception
from fxkit._tracers.recording.node_meta import BOX
from fxkit._tracers.runs.capture import Capture
from fxkit._tracers.runs.run import Run
from fxkit._tracers.runs.schedule import MakeRun, trace_variants
from fxkit._tracers.symbolic import proxies
from fxkit._tracers.symbolic.optional_arguments import symbolic_call

_NOTHING = contextlib.nullcontext()


class _TracerType(abc.ABCMeta):
    def mro(cls) -> list[type]:
        """``BaseTracer`` stands in for ``fx.Tracer``, so other people's overrides come first."""
        order = super().mro()
        base = [
            kind
            for kind in order
            if kind.__qualname__ == "BaseTracer" and kind.__module__ == "fxkit._stored"
        ]
        rest = [kind for kind in order if kind not in base]
        at = rest.index(fx.Tracer)
        return [*rest[:at], *base, *rest[at:]]

    def __call__(cls, *args: Any, **options: Any) -> Any:
        known: list[str] = []
        for kind in cls.__mro__[: cls.__mro__.index(fx.Tracer) + 1]:
            code = getattr(vars(kind).get("__init__"), "__code__", None)
            if code is not None:
                known += code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount]
                if code.co_flags & inspect.CO_VARKEYWORDS and is_user_file(code.co_filename):
                    known += [name for name in options if name in code.co_consts]
        for name in options:
            if name not in known:
                raise FxkitError(
                    f"{cls.__name__} has no option {name!r}.{did_you_mean(name, known)} "
                    f"Its options are {', '.join(dict.fromkeys(known))}."
                )
        return super().__call__(*args, **options)


@stored("BaseTracer")
class BaseTracer(fx.Tracer, metaclass=_TracerType):
    """An ``fx.Tracer`` that is safe beside other threads, and leaves the model as it was.

    After ``trace``, ``root`` is a module that has all that the graph names.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._run: Run | None = None
        self._capture: Capture | None = None
        self._annotation: dict[str, Any] = {}
        self._notes: tuple[Any, dict[str, Any]] = (None, {})
        self._source: fx.Node | None = None
        #: The target of the node that is about to be made, and the `meta` on its value.
        self.coming_value: tuple[Any, dict[str, Any]] | None = None
        #: The ids of the code of the user's overrides.
        self._own_code = {
            id(value.__code__)
            for kind in type(self).__mro__
            for value in vars(kind).values()
            if inspect.isfunction(value) and is_user_file(value.__code__.co_filename)
        }

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: Any = None) -> fx.Graph:
        capture = Capture(self, root, has_values=self._has_examples())
        self.root, self.submodule_paths = capture.names.root, dict(capture.names.modules)
        self.root_module_name, self.tensor_attrs = type(capture.model).__name__, {}
        self.graph, self._capture = fx.Graph(), capture
        try:
            with contextlib.ExitStack() as stack:
                self._select(capture.model)
                if registry := self._registry():
                    stack.enter_context(registry.for_this_thread())
                stack.enter_context(interception.intercepting())
                capture.prepare()
                if "torch._dynamo" in sys.modules and capture.has_compiled_parts():
                    stack.enter_context(interception.eager_compilers())
                if not capture.has_values:
                    stack.enter_context(fx_tracing_flag())
                graph = trace_variants(capture, self._calls(capture, concrete_args))
                self.root, self.graph = assemble(capture, graph), graph
        finally:
            self._capture = self.submodule_paths = None
            capture.release()
        return graph

    # What fxkit's tracers fill in.

    def _select(self, model: nn.Module) -> None:
        """Find the modules that the options select."""

    def _registry(self) -> Registry | None:
        return None

    def _has_examples(self) -> bool:
        return False

    def _calls(self, capture: Capture, concrete_args: Any) -> list[MakeRun]:
        return [symbolic_call(capture, concrete_args)]

    def keeps_whole(self, module: nn.Module) -> bool:
        """Whether the module is a box, or selected as a leaf."""
        return isinstance(module, torch.jit.ScriptModule) or box_of(module) is not None

    def entering(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        """Is open while the module is called."""
        return _NOTHING

    def opens(self, box: Box[..., Any]) -> bool:
        return False

    def take_assert(
        self, condition: fx.Node, frame: FrameType, outcome: bool | None
    ) -> bool | None:
        """Record a condition if an ``assert`` tests it, and return the outcome to go on with."""
        return None

    # What runs call.

    def begin_run(self, run: Run) -> None:
        self._run, self.graph = run, run.graph
        self.module_stack, self.num_calls = collections.OrderedDict(), {}
        self.scope = fx.proxy.Scope("", None)

    def end_run(self) -> None:
        self._run = None

    def owns(self, frame: FrameType) -> bool:
        """Whether the frame is that of a user's override, which is no part of the model."""
        return id(frame.f_code) in self._own_code

    @contextlib.contextmanager
    def tagging(self, names: Iterable[str]) -> Iterator[None]:
        before, self._annotation = self._annotation, self._annotation | as_annotation(names)
        try:
            yield
        finally:
            self._annotation = before

    @contextlib.contextmanager
    def noting(self, target: Any, **meta: Any) -> Iterator[None]:
        """Give the node that is about to be made for ``target`` this ``meta``."""
        before = self._notes
        self._notes = target, (before[1] if before[0] is target else {}) | meta
        try:
            yield
        finally:
            self._notes = before

    @contextlib.contextmanager
    def retracing(self, node: fx.Node) -> Iterator[None]:
        """Let new nodes inherit from the node of an earlier graph that they stand for."""
        before = self._source, self._annotation
        self._source, self._annotation = node, self._annotation | (node.meta.get("custom") or {})
        try:
            yield
        finally:
            self._source, self._annotation = before

    def retraced_line(self) -> str:
        trace = self._source.stack_trace if self._source else None
        return "\n".join((trace or "").splitlines()[-2:])

    def inherit_tags(self, value: Any, source: fx.Node) -> None:
        if self._run and tags(source) and self._run.is_traced(value):
            with self._run.paused():
                tags(self._run.node_of(value)).update(tags(source))

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = self._run
        assert run is not None
        if self.opens(box) or (
            box.is_module and args[0] in run.capture.opening and box_of(args[0]) is box
        ):
            with run.paused():
                run.capture.reach.callable(box.body)
            return box.body(*args, **kwargs)
        with self.noting(box, custom=as_annotation(box.tags)):
            return run.call_whole("call_function", box, args, kwargs)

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
        calls = self.num_calls[path] = self.num_calls.get(path, 0) + 1
        key, outer = (
            f"{path}@{calls - 1}" if calls > 1 else path,
            (scope.module_path, scope.module_type),
        )
        self.module_stack[key] = scope.module_path, scope.module_type = path, type(m)
        try:
            if self.is_leaf_module(m, path):
                return self.create_proxy("call_module", path, args, kwargs)
            return forward(*args, **kwargs)
        finally:
            scope.module_path, scope.module_type = outer
            del self.module_stack[key]

    def path_of_module(self, mod: nn.Module) -> str:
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
        return self._run.create_proxy(kind, target, args, kwargs, name, type_expr)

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
        else:
            node = append_node(self.graph, kind, target, args, kwargs, name, type_expr)
            self.node_name_to_scope[node.name] = self.scope.module_path, self.scope.module_type
            if self.module_stack:
                node.meta["nn_module_stack"] = self.module_stack.copy()
        meta, custom = node.meta, self._annotation
        if self.coming_value is not None and self.coming_value[0] is target:
            meta.update(self.coming_value[1])
        if self._notes[0] is target:
            meta.update(self._notes[1])
        if (
            kind == "call_module"
            and self._capture
            and (box := box_of(self._capture.module_at(target)))
        ):
            meta[BOX], custom = box, custom | as_annotation(box.tags)
        if custom:
            meta["custom"] = meta.get("custom", {}) | custom
        if self._source is not None and self._source.stack_trace:
            meta["stack_trace"] = self._source.stack_trace
        if self._run is not None:
            self._run.see_node(node)
        return node

    def getattr(self, attr: str, attr_val: Any, parameter_proxy_cache: dict[str, fx.Proxy]) -> Any:
        """Like FX's, which searches all parameters each time."""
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
        return self._run.refusal(what, NEEDS_EXAMPLE) if self._run else TraceError(what)
