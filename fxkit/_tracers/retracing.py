"""Trace through a ``GraphModule`` node by node, which keeps its tags and its source lines.

Most nodes are simply run, and are recorded again as they run. Those of fxkit's own runtime stand
for Python that is gone, such as a ``with`` block or an ``if``, so each needs a step of its own.
"""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Sequence
from typing import Any

import torch
import torch.utils.checkpoint
from torch import fx

from fxkit._boxes.box import Box
from fxkit._graph import runtime
from fxkit._graph.effects import print_text
from fxkit._graph.module import ROOT, Subgraph
from fxkit._graph.tags import tags
from fxkit._recording.arguments import Arguments
from fxkit._recording.listener import Listener
from fxkit._tracers.capture import Capture

#: Running these tells the new trace all that it needs.
_RUN_AGAIN = (runtime.modes_are, runtime.guard_modes, runtime.call_with_keywords)
#: These would not come out as one node each if they ran again.
_RECORDED_AGAIN = (
    *(runtime.call_hook, runtime.begin_backward_hooks, runtime.end_backward_hooks),
    print_text,
)


class Retracer:
    """An interpreter of graphs that reports to one run."""

    def __init__(self, capture: Capture, listener: Listener, arguments: Arguments) -> None:
        self._capture, self._listener, self._arguments = capture, listener, arguments
        self._recorder = listener.recorder

    def call(self, module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
        """Stands for ``module.forward``."""
        call = inspect.signature(module.forward).bind(*args, **kwargs)
        call.apply_defaults()
        names = [str(node.target).lstrip("*") for node in module.graph.find_nodes(op="placeholder")]
        if set(names) == call.arguments.keys():
            return self.run(module, [call.arguments[name] for name in names])
        return self.run(module, module.graph.process_inputs(*call.arguments.values()))

    def run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        """Run the graph with one value for each placeholder."""
        graph = module.graph
        values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
        for node in graph.nodes:
            if node.op == "placeholder":
                self._inherit_tags(values[node], node)
            elif node.op != "output":
                with self._recorder.annotating(node.meta.get("custom") or {}, node):
                    args, kwargs = _with_values((node.args, node.kwargs), values)
                    values[node] = self._step(module, node, args, kwargs)
        return graph.process_outputs(_with_values(graph.output_node().args[0], values))

    def _inherit_tags(self, value: Any, placeholder: fx.Node) -> None:
        values = self._arguments.values
        if tags(placeholder) and values.is_traced(value):
            with self._recorder.paused():
                tags(values.node_of(value)).update(tags(placeholder))

    def _step(self, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
        listener, has_values = self._listener, self._capture.has_values
        target: Any = node.target
        if node.op == "get_attr":
            return self._attribute(module, target)
        if node.op == "call_module":
            return module.get_submodule(target)(*args, **kwargs)
        if getattr(target, "__module__", "") == runtime.guard.__module__:
            result = self._step_of_runtime(module, node, args, kwargs)
            if result is not NotImplemented:
                return result
        if target is torch.is_grad_enabled:
            return listener.call_builtin(target, args, kwargs)
        is_option = target is getattr and args[1] in ("dtype", "device") and has_values
        if is_option and all(user.op == "call_method" or user.kwargs for user in node.users):
            return listener.read_option(args[0], args[1])
        if isinstance(target, Box) or (target is operator.getitem and type(args[0]) is tuple):
            return target(*args, **kwargs)
        record = functools.partial(listener.call_opaque, node.op, target, args, kwargs)
        if node.meta.get("is_wrapped"):
            return self._recorder.with_meta(target, {"is_wrapped": True}, record)
        if target in _RECORDED_AGAIN or not has_values:
            return record()
        if node.op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        return listener.call_builtin(target, args, kwargs)

    def _attribute(self, module: fx.GraphModule, target: str) -> Any:
        capture = self._capture
        path, _, name = target.rpartition(".")
        owner = module.get_submodule(path)
        is_plain = path and name != "training" and name not in owner._parameters
        is_in_leaf = owner in capture.names.modules and capture.is_in_leaf(owner)
        if is_plain and is_in_leaf and not capture.has_values:
            # The leaf may set it, and no symbolic run would show.
            member = capture.names.member(owner, name)
            return capture.tracer.create_proxy("get_attr", member, (), {})
        return getattr(owner, name)

    def _step_of_runtime(self, module: Any, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """The step for one of fxkit's own nodes, or ``NotImplemented`` if it needs none."""
        recorder = self._recorder
        target: Any = node.target
        if target is runtime.enter_mode:
            recorder.contexts.enter(args, node)
            with recorder.paused():
                return node, target(*args)
        if target is runtime.leave_mode:
            entering_node, entered = args[0]
            recorder.contexts.leave(entering_node)
            with recorder.paused():
                return target(entered)
        if target in (runtime.guard, runtime.check_assert):
            return self._check(target, args, {k: v for k, v in kwargs.items() if k != "modes"})
        if target is runtime.run_checkpointed:
            body = functools.partial(self.call, args[0])
            return torch.utils.checkpoint.checkpoint(body, *args[1:], **kwargs)
        if target is runtime.pick:
            return self._pick(*args)
        if target is runtime.store and args[0] is vars(module).get(ROOT):
            # The graph assigns to its stand-in for the model, which shares the dict of children.
            owner = next(m for m in self._capture.names.modules if m._modules is args[0]._modules)
            return setattr(owner, *args[1:])
        if target is runtime.member and isinstance(args[0], torch.nn.Module):
            return getattr(*args)
        if target in _RUN_AGAIN or (target is runtime.choose and type(args[0]) is bool):
            return target(*args)
        return None if target is runtime.keep else NotImplemented

    def _check(self, check: Any, args: Any, kwargs: Any) -> None:
        """Run a guard or an assert if there are values, and add it again unless it is constant."""
        recorder, arguments = self._recorder, self._arguments
        with recorder.paused():
            is_traced = arguments.holds_traced(args) or isinstance(args[0], torch.Tensor)
            if self._capture.has_values or not is_traced:
                check(*arguments.values.plain(args), **kwargs)
            if is_traced:
                with arguments.by_reference():
                    recorder.add(check, *recorder.convert(args), **kwargs)

    def _pick(self, condition: Any, first: Subgraph, second: Subgraph, *operands: Any) -> Any:
        if isinstance(condition, fx.Proxy):
            what = "This graph picks one of two paths by its inputs."
            raise self._recorder.refuse(what, "Trace it with an example for each path.")
        return self.call(first if condition else second, *operands)


def _with_values(value: Any, values: dict[fx.Node, Any]) -> Any:
    """Like ``fx.map_arg``, but it gives lists and dicts that can be changed, as in eager mode."""
    if isinstance(value, fx.Node):
        return values[value]
    if isinstance(value, list):
        return [_with_values(item, values) for item in value]
    if isinstance(value, dict):
        return {key: _with_values(item, values) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_with_values((value.start, value.stop, value.step), values))
    return tuple(_with_values(item, values) for item in value) if type(value) is tuple else value
