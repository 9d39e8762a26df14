"""Trace through a ``GraphModule`` node by node, which keeps its tags and its source lines."""

from __future__ import annotations

import functools
import inspect
import operator
from typing import TYPE_CHECKING, Any

import torch
from torch import fx

from fxkit import _runtime
from fxkit._box import Box
from fxkit._graph_module import ROOT, Subgraph
from fxkit._tracers.signature import Parameter

if TYPE_CHECKING:
    from fxkit._tracers.run import Run

#: Running these tells the new trace all that it needs.
_RUN_AGAIN = (_runtime.modes_are, _runtime.guard_modes)


def interpret(run: Run, module: fx.GraphModule, /, *args: Any, **kwargs: Any) -> Any:
    graph, values = module.graph, dict[fx.Node, Any]()
    call = inspect.signature(module.forward).bind(*args, **kwargs)
    call.apply_defaults()
    inputs = graph.find_nodes(op="placeholder")
    given = [call.arguments.get(str(node.target).lstrip("*"), Parameter.empty) for node in inputs]
    if len(given) != len(call.arguments) or any(one is Parameter.empty for one in given):
        given = list(graph.process_inputs(*call.arguments.values()))
    values.update(zip(inputs, given, strict=True))
    for node in graph.nodes:
        if node.op == "placeholder":
            run.tracer.inherit_tags(values[node], node)
            continue
        node_args, node_kwargs = _fill(node.args, values), _fill(node.kwargs, values)
        if node.op == "output":
            return graph.process_outputs(node_args[0])
        with run.tracer.retracing(node):
            values[node] = _step(run, module, node, node_args, node_kwargs)
    return None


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
    if node.op in ("get_attr", "call_module"):
        found = functools.reduce(getattr, target.split("."), module)
        if isinstance(found, Subgraph):
            return functools.partial(interpret, run, found) if run.has_values else found
        return found(*args, **kwargs) if node.op == "call_module" else found
    if target is _runtime.enter_mode:
        run.contexts.enter(args, node)
        with run.paused():
            return node, _runtime.enter_mode(*args)
    if target is _runtime.leave_mode:
        run.contexts.leave(args[0][0])
        with run.paused():
            return _runtime.leave_mode(args[0][1])
    if target in (_runtime.guard, _runtime.check_assert):
        kwargs.pop("modes", None)
        with run.paused():
            if run.has_values:
                target(*run.plain(args), **kwargs)
            if run.holds_traced(args) or isinstance(args[0], torch.Tensor):
                run.add(target, *run.tracer.create_arg(args), **kwargs)
            return None
    if target is _runtime.run_checkpointed and isinstance(args[0], Subgraph):
        return target(functools.partial(interpret, run, args[0]), *args[1:], **kwargs)
    if target is _runtime.pick and type(args[0]) is bool and isinstance(args[1], Subgraph):
        return interpret(run, args[1] if args[0] else args[2], *args[3:])
    if target is _runtime.keep:
        return None
    if target is _runtime.store:
        return setattr(
            run.capture.model if args[0] is vars(module).get(ROOT) else args[0], *args[1:]
        )
    is_foreign = node.meta.get("is_wrapped") or target in (_runtime.call_hook, _runtime.print_text)
    if target is torch.is_grad_enabled:
        return run.state.ask_grad()
    is_decided = target is _runtime.choose and type(args[0]) is bool
    if isinstance(target, Box) or is_decided or target in _RUN_AGAIN:
        return target(*args, **kwargs)
    if target is operator.getitem and type(args[0]) is tuple and type(args[1]) is int:
        return args[0][args[1]]
    if is_foreign or not run.has_values:
        with run.tracer.noting(
            target, **{"is_wrapped": True} if node.meta.get("is_wrapped") else {}
        ):
            return run.call_whole(node.op, target, args, kwargs)
    if node.op == "call_method":
        return getattr(args[0], target)(*args[1:], **kwargs)
    return run.call_builtin(target, args, kwargs)
