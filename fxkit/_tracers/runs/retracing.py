"""Trace through a ``GraphModule`` node by node, which keeps its tags and its source lines."""

from __future__ import annotations

import functools
import inspect
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.utils.checkpoint
from torch import fx

from fxkit._boxes.box import Box
from fxkit._graph import runtime
from fxkit._graph.module import ROOT, Subgraph

if TYPE_CHECKING:
    from fxkit._tracers.runs.run import Run

#: Running these tells the new trace all that it needs.
_RUN_AGAIN = (runtime.modes_are, runtime.guard_modes)
#: These would not come out as one node each if they ran again.
_RECORDED_AGAIN = (
    *(runtime.call_hook, runtime.begin_backward_hooks, runtime.end_backward_hooks),
    runtime.print_text,
)


def interpret(run: Run, module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    call.apply_defaults()
    names = [str(node.target).lstrip("*") for node in module.graph.find_nodes(op="placeholder")]
    if set(names) == call.arguments.keys():
        return interpret_on(run, module, [call.arguments[name] for name in names])
    return interpret_on(run, module, module.graph.process_inputs(*call.arguments.values()))


def interpret_on(run: Run, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
    """Run the graph with one value for each placeholder."""
    graph = module.graph
    values = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    for node in graph.nodes:
        if node.op == "placeholder":
            run.tracer.inherit_tags(values[node], node)
        elif node.op != "output":
            with run.tracer.retracing(node):
                values[node] = _step(run, module, node, *_fill((node.args, node.kwargs), values))
    return graph.process_outputs(_fill(graph.output_node().args[0], values))


def _fill(value: Any, values: dict[fx.Node, Any]) -> Any:
    if isinstance(value, fx.Node):
        return values[value]
    if isinstance(value, list):
        return [_fill(item, values) for item in value]
    if isinstance(value, dict):
        return {key: _fill(item, values) for key, item in value.items()}
    if isinstance(value, slice):
        return slice(*_fill((value.start, value.stop, value.step), values))
    return tuple(_fill(item, values) for item in value) if type(value) is tuple else value


def _step(run: Run, module: fx.GraphModule, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if node.op == "get_attr":
        return _attribute(run, module, target)
    if node.op == "call_module":
        return module.get_submodule(target)(*args, **kwargs)
    if getattr(target, "__module__", "") == runtime.guard.__module__:
        result = _step_of_runtime(run, module, node, args, kwargs)
        if result is not NotImplemented:
            return result
    if target is torch.is_grad_enabled:
        return run.state.ask_grad()
    is_option = target is getattr and args[1] in ("dtype", "device") and run.has_values
    if is_option and all(user.op == "call_method" or user.kwargs for user in node.users):
        return run.passed_attribute(args[0], args[1])
    if isinstance(target, Box) or (target is operator.getitem and type(args[0]) is tuple):
        return target(*args, **kwargs)
    if node.meta.get("is_wrapped"):
        with run.tracer.noting(target, is_wrapped=True):
            return run.call_whole(node.op, target, args, kwargs)
    if target in _RECORDED_AGAIN or not run.has_values:
        return run.call_whole(node.op, target, args, kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return run.call_builtin(target, args, kwargs)


def _attribute(run: Run, module: fx.GraphModule, target: str) -> Any:
    path, _, name = target.rpartition(".")
    owner = module.get_submodule(path)
    if not run.has_values and path and name != "training" and name not in owner._parameters:
        names = run.capture.names
        if owner in names.modules and run.capture.is_in_leaf(owner):  # The leaf may set it.
            return run.tracer.create_proxy("get_attr", names.member(owner, name), (), {})
    return getattr(owner, name)


def _step_of_runtime(run: Run, module: Any, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    if target is runtime.enter_mode:
        run.contexts.enter(args, node)
        with run.paused():
            return node, target(*args)
    if target is runtime.leave_mode:
        run.contexts.leave(args[0][0])
        with run.paused():
            return target(args[0][1])
    if target in (runtime.guard, runtime.check_assert):
        return _check(run, target, args, {key: kwargs[key] for key in kwargs.keys() - {"modes"}})
    if target is runtime.run_checkpointed:
        body = functools.partial(interpret, run, args[0])
        return torch.utils.checkpoint.checkpoint(body, *args[1:], **kwargs)
    if target is runtime.pick:
        if not isinstance(args[0], fx.Proxy):
            return interpret(run, args[1] if args[0] else args[2], *args[3:])
        paths = [_path(run, path) for path in args[1:3]]
        return run.call_whole("call_function", target, (args[0], *paths, *args[3:]), {})
    if target is runtime.store and args[0] is vars(module).get(ROOT):
        owners = (one for one in run.capture.names.modules if one._modules is args[0]._modules)
        return setattr(next(owners), *args[1:])
    if target is runtime.member and isinstance(args[0], torch.nn.Module):
        return getattr(*args)
    if target in _RUN_AGAIN or (target is runtime.choose and type(args[0]) is bool):
        return target(*args)
    return None if target is runtime.keep else NotImplemented


def _check(run: Run, check: Any, args: Any, kwargs: Any) -> None:
    with run.paused():
        is_traced = run.holds_traced(args) or isinstance(args[0], torch.Tensor)
        if run.has_values or not is_traced:
            check(*run.plain(args), **kwargs)
        if is_traced:
            with run.arguments.by_reference():
                run.add(check, *run.tracer.create_arg(args), **kwargs)


def _path(run: Run, path: Subgraph) -> fx.Proxy:
    """Trace a path symbolically, into a graph of its own."""
    tracer, graph = run.tracer, fx.Graph()
    with run.recording_into(graph):
        inputs = [
            tracer.create_proxy("placeholder", node.target, (), {})
            for node in path.graph.find_nodes(op="placeholder")
        ]
        result = interpret_on(run, path, inputs)
        with run.paused():
            tracer.create_node("output", "output", (tracer.create_arg(result),), {})
    return tracer.proxy(run.attribute(run.capture.add_subgraph("path", graph)))
