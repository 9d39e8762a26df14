"""Copy a graph, or turn it into a flat list that can be pickled.

Nodes link to their neighbours, so pickling them as they are would overflow the stack. In the list
each node is ``((op, target, name, type), (args, kwargs), meta)``, and refers to others by name.
"""

from __future__ import annotations

import copy
import functools
import pickle
import sys
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch.fx.passes.shape_prop import TensorMetadata

from fxkit._compat.dispatch import OpOverload
from fxkit._compat.tracing import HigherOrderOperator, OpOverloadPacket, codegen_of
from fxkit._state.unpickling import imported
from fxkit._stored import stored

_UNPICKLABLE = (pickle.PicklingError, AttributeError, TypeError, RuntimeError)


def copy_node(node: fx.Node, graph: fx.Graph, args: Any, kwargs: Any) -> fx.Node:
    """Add a copy of ``node`` with other arguments. It keeps attributes that users have set."""
    copied = graph.create_node(node.op, node.target, args, kwargs, node.name, node.type)
    vars(copied).update(vars(node))
    copied.meta = dict(node.meta)
    return copied


def copy_graph(graph: fx.Graph) -> fx.Graph:
    """A graph with the same nodes, names and calling convention. Each ``meta`` is its own.

    As in PyTorch's own copies, attributes that users have set on nodes are gone. The private ones
    stay, since Dynamo's graphs need them.
    """
    result = fx.Graph()
    result.set_codegen(copy.deepcopy(codegen_of(graph)))
    copies: dict[fx.Node, fx.Node] = {}
    for node in graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
        copies[node] = copied = copy_node(node, result, args, kwargs)
        copied.name = node.name  # An export calls an input `input`, which FX would not.
        for name in [name for name in vars(copied) if not name.startswith("_")]:
            delattr(copied, name)
    return result


@stored("_NodeName")
@dataclass(frozen=True)
class _NodeName:
    """Stands for an earlier node among the arguments of a later one."""

    name: str


@dataclass(frozen=True)
class _Imported:
    """Pickles as the thing at ``module.path``, which pickle would not find by itself."""

    module: str
    path: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _look_up, (self.module, self.path)


@stored("_look_up")
def _look_up(module: str, path: str) -> Any:
    return functools.reduce(getattr, path.split("."), imported(module))


def _by_name(value: Any) -> Any:
    """The value, or a stand-in for it if pickle would not find it by its name."""
    if isinstance(value, OpOverload | OpOverloadPacket):
        pickles_itself = "__reduce_ex__" in vars(value)  # As the operator of a box does.
        return value if pickles_itself else _Imported("torch", f"ops.{value}")
    if isinstance(value, torch.memory_format):  # The protocol of `torch.save` fails on it.
        return _Imported("torch", str(value).removeprefix("torch."))
    if isinstance(value, HigherOrderOperator):
        return _Imported("torch", f"ops.{value.namespace}.{value.name()}")
    module, name = getattr(value, "__module__", None), getattr(value, "__name__", None)
    if callable(value) and name and getattr(sys.modules.get(module or ""), name, None) is value:
        return _Imported(str(module), name)
    return value


def _can_pickle(value: Any) -> bool:
    try:
        pickle.dumps(value, torch.serialization.DEFAULT_PROTOCOL)
    except _UNPICKLABLE:
        return False
    return True


def graph_state(graph: fx.Graph) -> Any:
    """The graph as a flat list. What cannot be pickled of a node's ``meta`` is left out."""
    can_pickle_type = functools.cache(_can_pickle)

    def picklable_meta(node: fx.Node) -> dict[str, Any]:
        meta = dict(node.meta)
        if isinstance(found := meta.get("tensor_meta"), TensorMetadata):
            meta["tensor_meta"] = found._replace(memory_format=_by_name(found.memory_format))
        if stack := meta.get("nn_module_stack"):
            meta["nn_module_stack"] = {
                key: (path, kind if can_pickle_type(kind) else kind.__qualname__)
                for key, (path, kind) in stack.items()
            }
        return {
            key: value
            for key, value in meta.items()
            if not isinstance(value, torch.Tensor) and _can_pickle(value)
        }

    def flat(value: Any) -> Any:
        return _NodeName(value.name) if isinstance(value, fx.Node) else _by_name(value)

    nodes = [
        (
            (
                node.op,
                _by_name(node.target),
                node.name,
                node.type if _can_pickle(node.type) else None,
            ),
            fx.node.map_aggregate((node.args, node.kwargs), flat),
            picklable_meta(node),
        )
        for node in graph.nodes
    ]
    return nodes, codegen_of(graph)


def graph_from_state(state: Any) -> fx.Graph:
    """The way back from ``graph_state``."""
    nodes, codegen = state
    graph = fx.Graph()
    graph.set_codegen(codegen)
    made: dict[str, fx.Node] = {}
    for (op, target, name, annotation), arguments, meta in nodes:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda arg: made[arg.name] if isinstance(arg, _NodeName) else arg
        )
        made[name] = graph.create_node(op, target, args, kwargs, name, annotation)
        made[name].meta = meta
    return graph
