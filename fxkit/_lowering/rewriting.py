"""Put an operator in a node's place."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import Any

from torch import Tensor, fx, nn

from fxkit._boxes.ops import define
from fxkit._boxes.ops.flatten.tree import (
    SINGLE,
    Assemble,
    Constant,
    Container,
    Dictionary,
    Path,
    Slot,
    Tree,
    walk,
)
from fxkit._compat.modules import MEMBERS
from fxkit._graph.runtime import guard
from fxkit._graph.runtime.guards import describe
from fxkit._lowering.planning import Lowering, attribute

#: Notes on the value of a node, which an operator that returns a flat tuple does not have.
_ABOUT_THE_VALUE = ("fxkit_sketch", "tensor_meta", "val", "type", "example_value")


class Rewriter:
    """Rewrites the nodes of one graph module."""

    def __init__(self, owner: fx.GraphModule) -> None:
        self._owner, self._graph = owner, owner.graph
        #: What stands for each node that has been replaced.
        self._replaced: dict[fx.Node, Any] = {}

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        owner = self._owner
        members = (*owner.named_modules(), *owner.named_buffers(), *owner.named_parameters())
        return {id(member): name for name, member in members if name}

    def replace(self, node: fx.Node, lowering: Lowering) -> None:
        plan, call, assumed, sketches = lowering
        defined = define(plan)
        inputs = node.all_input_nodes
        with self._graph.inserting_before(node):
            for given, value in assumed.items():
                if given not in self._replaced:
                    self._guard(given, value, node.stack_trace or f"  node {node.name}")
            pairs = zip(call.operands, call.paths, strict=True)
            operands = tuple(
                self._operand(value, path, plan.signature.box) for value, path in pairs
            )
            args = defined.packing.pack(operands)
            new = self._graph.create_node("call_function", defined.op, args, name=f"{node.name}_")
            new.meta = {k: v for k, v in node.meta.items() if k not in ("is_wrapped", "fxkit_box")}
            new.meta["fxkit_operands"] = sketches
            is_flat = len(plan.outputs) > 1 and plan.result == Container(
                tuple, tuple(map(Slot, range(len(plan.outputs))))
            )
            if (is_flat or plan.result in (SINGLE, Constant(None))) and not plan.is_padded:
                self._forward(node, new)
            else:
                for key in _ABOUT_THE_VALUE:
                    new.meta.pop(key, None)
                self._distribute(node, plan.result, _Leaves(self._graph, new, len(plan.returns())))
        new.name, node.name = node.name, new.name
        for unused in (one for one in inputs if one.op == "get_attr" and not one.users):
            self._graph.erase_node(unused)

    def _guard(self, node: fx.Node, value: Any, where: str) -> None:
        """The operator takes one form of a container, and has a constant built in."""
        self._graph.call_function(guard, (node, "structure", describe(value, exact=False), where))

    def _forward(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self._replaced[old] = new
        self._graph.erase_node(old)

    def _distribute(self, node: fx.Node, tree: Tree, leaves: _Leaves) -> None:
        """Give each user of a structured result the part of it that it wants."""
        if isinstance(tree, Slot):
            leaves[tree.index].meta.update(
                {key: node.meta[key] for key in _ABOUT_THE_VALUE if key in node.meta}
            )
            self._forward(node, leaves[tree.index])
            return
        self._replaced[node] = tree, leaves
        is_read_only = all(user.target is operator.getitem for user in node.users)
        for user in list(node.users) if is_read_only else ():
            if user.args[0] is node and (part := _child(tree, user.args[1])):
                self._distribute(user, part, leaves)
        if node.users:
            whole = leaves.assembled(tree)
            whole.meta.update({key: node.meta[key] for key in _ABOUT_THE_VALUE if key in node.meta})
            node.replace_all_uses_with(whole)
        self._graph.erase_node(node)

    def _operand(self, value: Any, path: Path, box: Any) -> Any:
        handle, *steps = path
        if handle is None and not steps:
            return value
        if isinstance(handle, fx.Node) and handle.op != "get_attr":
            return self._from_node(self._replaced.get(handle, handle), steps)
        if isinstance(handle, fx.Node) and not steps:
            return handle
        target = (
            str(getattr(handle, "target", handle)) if isinstance(handle, str | fx.Node) else None
        )
        start = attribute(self._owner, target) if target else box.body if handle is None else handle
        return self._from_state(start, target, steps)

    def _from_node(self, source: Any, steps: list[Any]) -> fx.Node:
        while isinstance(source, tuple):  # A result that was taken apart.
            tree, leaves = source
            if isinstance(tree, Slot):
                source = leaves[tree.index]
            elif part := steps and steps[0][0] is operator.getitem and _child(tree, steps[0][1]):
                source, steps = (part, leaves), steps[1:]
            else:
                source = leaves.assembled(tree)
        for get, key in steps:
            source = self._graph.call_function(get, (source, key))
        node: fx.Node = source
        return node

    def _from_state(self, value: Any, target: str | None, steps: list[Any]) -> fx.Node:
        """Read state by its qualified name, so that the graph sees what is there when it runs."""
        pending: list[Any] = []
        for get, key in [(lambda same, _: same, None), *steps]:
            parent, value = value, get(value, key)
            is_member = get is operator.getitem and len(pending) == 1 and pending[0][1] in MEMBERS
            if target and (
                is_member or (isinstance(parent, nn.Module) and key not in (*MEMBERS, None))
            ):
                target, pending = f"{target}.{key}", []
            elif key is not None:
                pending.append((get, key))
            if isinstance(value, Tensor | nn.Module) and (pending or not target):
                is_item = target and all(step is operator.getitem for step, _ in pending)
                if id(value) in self._names or not is_item or isinstance(value, nn.Module):
                    target, pending = self._names.get(id(value)) or self._attach(value), []
        # ``Graph.get_attr`` warns about attributes that are not tensors, such as ``training``.
        return self._from_node(self._graph.create_node("get_attr", str(target)), pending)

    def _attach(self, value: Any) -> str:
        """Name something that a body closes over, without adding it to the ``state_dict``."""
        names = (f"_closed_over{index}" for index in itertools.count())
        name = self._names[id(value)] = next(one for one in names if not hasattr(self._owner, one))
        vars(self._owner)[name] = value
        return name


class _Leaves:
    """The results of an operator's node, each taken out when it is first wanted."""

    def __init__(self, graph: fx.Graph, node: fx.Node, count: int) -> None:
        self._graph, self._node = graph, node
        self._taken = {0: node} if count == 1 else {}

    def __getitem__(self, index: int) -> fx.Node:
        if index not in self._taken:
            self._taken[index] = self._graph.call_function(operator.getitem, (self._node, index))
        return self._taken[index]

    def assembled(self, tree: Tree) -> fx.Node:
        used = {part.index for part in walk(tree) if isinstance(part, Slot)}
        leaves = tuple(self[i] if i in used else None for i in range(max(used, default=-1) + 1))
        return self._graph.call_function(Assemble(tree), leaves)


def _child(tree: Tree, key: Any) -> Tree | None:
    if isinstance(tree, Container) and type(key) is int and -len(tree.children) <= key:
        return tree.children[key] if key < len(tree.children) else None
    if isinstance(tree, Dictionary) and Constant(key) in tree.keys:
        return tree.children[tree.keys.index(Constant(key))]
    return None
