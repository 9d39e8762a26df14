"""Put an operator in a node's place.

An operator takes and returns flat lists, so the structure around them becomes nodes::

    out = self.block(x)                 weight = self.block.weight
    y = out["y"]                ->      block = torch.ops.lib.Block(x, weight)
                                        y = block[0]

Each operand has a path, from the flattener, that says how to reach it from a node or from a module.
"""

from __future__ import annotations

import functools
import operator
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxkit._boxes.ops import Definition, define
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
from fxkit._boxes.ops.plan import Plan
from fxkit._compat.modules import MEMBERS
from fxkit._graph.names import fresh_name
from fxkit._graph.outline import VALUE_KEYS, copy_value_meta
from fxkit._graph.runtime import guard
from fxkit._graph.runtime.guards import describe
from fxkit._lowering.calls import OPERAND_SKETCHES
from fxkit._lowering.planning import Lowering

#: One step of a path: ``getattr`` or ``operator.getitem``, and its key.
Step = tuple[Any, Any]


class _Results:
    """The flat results of an operator's node, each taken out when it is first wanted."""

    def __init__(self, node: fx.Node, count: int) -> None:
        self._node = node
        self._taken = {0: node} if count == 1 else {}

    def __getitem__(self, index: int) -> fx.Node:
        if index not in self._taken:
            graph = self._node.graph
            self._taken[index] = graph.call_function(operator.getitem, (self._node, index))
        return self._taken[index]


class _Part(NamedTuple):
    """A structured result, or a piece of one, for which there is no node yet."""

    tree: Tree
    results: _Results

    def child(self, key: object) -> _Part | None:
        """What indexing with ``key`` gives, if that is known without building the container."""
        tree = self.tree
        if isinstance(tree, Container) and type(key) is int:
            is_in_range = -len(tree.children) <= key < len(tree.children)
            return _Part(tree.children[key], self.results) if is_in_range else None
        if isinstance(tree, Dictionary) and Constant(key) in tree.keys:
            return _Part(tree.children[tree.keys.index(Constant(key))], self.results)
        return None

    def as_node(self, graph: fx.Graph) -> fx.Node:
        """The result itself, or a new node that builds the container."""
        if isinstance(self.tree, Slot):
            return self.results[self.tree.index]
        used = {part.index for part in walk(self.tree) if isinstance(part, Slot)}
        leaves = [self.results[i] if i in used else None for i in range(max(used, default=-1) + 1)]
        return graph.call_function(Assemble(self.tree), tuple(leaves))


class Rewriter:
    """Rewrites the nodes of one graph module, in order."""

    def __init__(self, owner: fx.GraphModule) -> None:
        self._owner, self._graph = owner, owner.graph
        #: What stands for each node that has been replaced. Later plans still name the old nodes.
        self._replaced: dict[fx.Node, fx.Node | _Part] = {}

    def replace(self, node: fx.Node, lowering: Lowering) -> None:
        """Replace the node with its operator, which takes over its name and its notes."""
        plan, call, assumed, sketches = lowering
        defined, inputs = define(plan), node.all_input_nodes
        with self._graph.inserting_before(node):
            for given, value in assumed.items():
                if given not in self._replaced:
                    self._guard_structure(given, value, node.stack_trace or f"  node {node.name}")
            operands = [
                self._operand(value, path, plan.signature.box)
                for value, path in zip(call.operands, call.paths, strict=True)
            ]
            args = defined.packing.pack(operands)
            new = self._graph.create_node("call_function", defined.op, args, name=f"{node.name}_")
            new.meta = {k: v for k, v in node.meta.items() if k not in ("is_wrapped", "fxkit_box")}
            new.meta[OPERAND_SKETCHES] = sketches
            if _returns_the_result_itself(plan):
                self._substitute(node, new)
            else:
                for key in VALUE_KEYS:
                    new.meta.pop(key, None)
                self._distribute(node, _Part(plan.result, _Results(new, len(plan.returns()))))
        new.name, node.name = node.name, new.name
        for given in inputs:
            if given.op == "get_attr" and not given.users:
                self._graph.erase_node(given)

    def _guard_structure(self, node: fx.Node, value: object, where: str) -> None:
        """The operator takes one form of a container, and has a constant built in."""
        self._graph.call_function(guard, (node, "structure", describe(value, exact=False), where))

    def _substitute(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self._replaced[old] = new
        self._graph.erase_node(old)

    def _distribute(self, node: fx.Node, part: _Part) -> None:
        """Give each user of a structured result the piece of it that it wants."""
        if isinstance(part.tree, Slot):
            self._substitute(node, copy_value_meta(node, part.as_node(self._graph)))
            return
        self._replaced[node] = part
        # Any other user may change the container, and then indexing must come after that.
        if all(user.target is operator.getitem for user in node.users):
            for user in list(node.users):
                if user.args[0] is node and (child := part.child(user.args[1])):
                    self._distribute(user, child)
        if node.users:
            node.replace_all_uses_with(copy_value_meta(node, part.as_node(self._graph)))
        self._graph.erase_node(node)

    def _operand(self, value: Any, path: Path, box: Definition) -> Any:
        """The node that supplies an operand, or the constant.

        A path starts at a node, at the qualified name of a leaf, at some other object, or with
        ``None`` at the box's body.
        """
        start, *steps = path
        if start is None:
            return self._from_state(box.body, None, steps) if steps else value
        if isinstance(start, fx.Node) and (start.op != "get_attr" or not steps):
            return self._from_node(self._replaced.get(start, start), steps)
        if isinstance(start, fx.Node | str):
            name = str(start.target) if isinstance(start, fx.Node) else start
            return self._from_state(operator.attrgetter(name)(self._owner), name, steps)
        return self._from_state(start, None, steps)

    def _from_node(self, source: fx.Node | _Part, steps: list[Step]) -> fx.Node:
        while isinstance(source, _Part):
            is_indexed = bool(steps) and steps[0][0] is operator.getitem
            if is_indexed and (child := source.child(steps[0][1])):
                source, steps = child, steps[1:]
            else:
                source = source.as_node(self._graph)
        for get, key in steps:
            source = self._graph.call_function(get, (source, key))
        return source

    def _from_state(self, value: Any, name: str | None, steps: list[Step]) -> fx.Node:
        """Read state by its qualified name, so that the graph sees what is there when it runs.

        From the leaf ``block``, the steps ``._modules["up"]._parameters["weight"]`` give the name
        ``block.up.weight``. Steps that no name can express, as into a list, become nodes.
        """
        pending: list[Step] = []
        name = self._name_for(value, name, pending)
        for get, key in steps:
            parent, value = value, get(value, key)
            is_member = get is operator.getitem and len(pending) == 1 and pending[0][1] in MEMBERS
            is_attribute = isinstance(parent, nn.Module) and key not in MEMBERS
            if name and (is_member or is_attribute):
                name, pending = f"{name}.{key}", []
            else:
                pending.append((get, key))
            name = self._name_for(value, name, pending)
        # ``Graph.get_attr`` warns about attributes that are not tensors, such as ``training``.
        return self._from_node(self._graph.create_node("get_attr", str(name)), pending)

    def _name_for(self, value: object, name: str | None, pending: list[Step]) -> str | None:
        """Start again from a tensor's or a module's own name, if the path has none that is as good.

        It then clears ``pending``. A tensor that only a list or a dict holds keeps its path, since
        the item may be replaced.
        """
        if not isinstance(value, Tensor | nn.Module) or (name and not pending):
            return name
        is_item = name is not None and all(get is operator.getitem for get, _ in pending)
        if is_item and isinstance(value, Tensor) and id(value) not in self._names:
            return name
        pending.clear()
        return self._names.get(id(value)) or self._attach(value)

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        owner = self._owner
        members = (*owner.named_modules(), *owner.named_buffers(), *owner.named_parameters())
        return {id(member): name for name, member in members if name}

    def _attach(self, value: object) -> str:
        """Name something that a body closes over, without adding it to the ``state_dict``."""
        name = fresh_name("_closed_over", lambda name: hasattr(self._owner, name), numbered=True)
        self._names[id(value)] = name
        vars(self._owner)[name] = value
        return name


def _returns_the_result_itself(plan: Plan) -> bool:
    """Whether the call's result is one value, ``None`` or a flat tuple, as an operator's is."""
    flat_tuple = Container(tuple, tuple(map(Slot, range(len(plan.outputs)))))
    is_flat_tuple = len(plan.outputs) > 1 and plan.result == flat_tuple
    return (is_flat_tuple or plan.result in (SINGLE, Constant(None))) and not plan.is_padded
