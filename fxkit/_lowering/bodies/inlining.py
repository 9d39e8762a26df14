"""Put a traced body in the place of the node that called it."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from torch import Tensor, fx, nn

from fxkit._graph.names import fresh_name
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import fetch_target

#: The entries of ``node.meta`` that say where a call came from, and how a compiler must treat it.
_INHERITED = ("stack_trace", "nn_module_stack", "partitioner_tag", "recompute", "ac_graph_id")


def inline(node: fx.Node, body: fx.GraphModule, args: Sequence[Any]) -> list[fx.Node]:
    """Replace ``node`` with the nodes of ``body``, whose placeholders stand for ``args``.

    The new nodes get the node's tags and its place in the source, and are returned in order. The
    caller recompiles the module.
    """
    graph, owner = node.graph, node.graph.owning_module
    assert owner is not None
    copies: dict[fx.Node, Any] = dict(
        zip(body.graph.find_nodes(op="placeholder"), args, strict=True)
    )
    added = []
    with graph.inserting_before(node):
        for inner in body.graph.nodes:
            if inner.op in ("placeholder", "output"):
                continue
            copy = copies[inner] = graph.node_copy(inner, copies.__getitem__)
            if inner.op in ("get_attr", "call_module"):
                copy.target = _attach(owner, fetch_target(inner))
            _inherit(node, copy)
            added.append(copy)
    _replace_uses(node, fx.map_arg(body.graph.output_node().args[0], copies.__getitem__))
    graph.erase_node(node)
    return added


def _inherit(call: fx.Node, copy: fx.Node) -> None:
    for key in _INHERITED:
        if key in call.meta and not copy.meta.get(key):
            copy.meta[key] = call.meta[key]
    is_box = OPAQUE in tags(copy)
    if custom := call.meta.get("custom"):
        copy.meta["custom"] = {**custom, **copy.meta.get("custom", {})}
    if not is_box:
        tags(copy).discard(OPAQUE)


def _replace_uses(node: fx.Node, result: Any) -> None:
    """Give ``result`` to the users of a node. It may be a constant, or a tuple to pick from."""
    for user in list(node.users):
        if isinstance(result, tuple | list) and user.target is operator.getitem:
            index: Any = user.args[1]
            _replace_uses(user, result[index])
            node.graph.erase_node(user)
        else:
            user.args, user.kwargs = fx.map_arg(
                (user.args, user.kwargs), lambda given: result if given is node else given
            )


def _attach(owner: fx.GraphModule, value: object) -> str:
    """Make a constant or a subgraph of a body an attribute, outside the ``state_dict``."""
    name = fresh_name("_dissolved", lambda name: hasattr(owner, name), numbered=True)
    if isinstance(value, Tensor):
        owner.register_buffer(name, value, persistent=False)
    elif isinstance(value, nn.Module):
        owner.add_module(name, value)
    else:
        setattr(owner, name, value)
    return name
