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
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor, fx, nn

from fxkit._compat.bytecode import MUTATING_METHODS
from fxkit._compat.modules import MEMBERS
from fxkit._errors import last_line
from fxkit._graph.module import fresh_name
from fxkit._graph.outline import VALUE_KEYS, copy_value_meta, reachable
from fxkit._graph.runtime import guard, refill, store
from fxkit._lowering.calls import OPERAND_SKETCHES
from fxkit._lowering.planner import Lowering
from fxkit._operators.changes import Changing, SameObject, Update
from fxkit._operators.define import define
from fxkit._operators.definition import Definition
from fxkit._operators.plan import Plan
from fxkit._operators.replicas import Body
from fxkit._operators.tree import (
    SINGLE,
    Assemble,
    Constant,
    Container,
    Dictionary,
    Path,
    Slot,
    Tree,
    subtrees,
)
from fxkit._recording.listener import brief

#: One step of a path: ``getattr`` or ``operator.getitem``, and its key.
Step = tuple[Any, Any]

#: The targets of the nodes that change a container or an object.
_CHANGES = (refill, store, operator.setitem, operator.delitem, *MUTATING_METHODS)


class _OperatorResults:
    """The flat results of an operator's node, each taken out when it is first wanted."""

    def __init__(self, node: fx.Node, plan: Plan, object_at: Callable[[int], fx.Node]) -> None:
        self._node, self._returned = node, plan.returned
        #: Gives the node for one of the lists, dicts and objects among the call's arguments.
        self.object_at = object_at
        self._taken: dict[int, Any] = dict(plan.flags)
        if len(plan.returns()) == 1:
            self._taken[plan.returned[0]] = node

    def __getitem__(self, index: int) -> Any:
        """The node for a leaf of the result, or the value of a flag that is built in."""
        if index not in self._taken:
            args = self._node, self._returned.index(index)
            self._taken[index] = self._node.graph.call_function(operator.getitem, args)
        return self._taken[index]


class _PendingResult(NamedTuple):
    """A structured result, or a piece of one, for which there is no node yet."""

    tree: Tree
    results: _OperatorResults

    def child(self, key: object) -> _PendingResult | None:
        """What indexing with ``key`` gives, if that is known without building the container."""
        tree = self.tree
        if isinstance(tree, Container) and type(key) is int:
            is_in_range = -len(tree.children) <= key < len(tree.children)
            return _PendingResult(tree.children[key], self.results) if is_in_range else None
        if isinstance(tree, Dictionary) and Constant(key) in tree.keys:
            return _PendingResult(tree.children[tree.keys.index(Constant(key))], self.results)
        return None

    def as_node(self, graph: fx.Graph) -> fx.Node:
        """The result itself, or a new node that builds the container."""
        leaf = self.results[self.tree.index] if isinstance(self.tree, Slot) else None
        if isinstance(leaf, fx.Node):
            return leaf
        if isinstance(self.tree, SameObject):
            return self.results.object_at(self.tree.index)
        used = {part.index for part in subtrees(self.tree) if isinstance(part, Slot)}
        leaves = [self.results[i] if i in used else None for i in range(max(used, default=-1) + 1)]
        given = (part.index for part in subtrees(self.tree) if isinstance(part, SameObject))
        objects = {index: self.results.object_at(index) for index in given}
        kwargs = {"objects": objects} if objects else {}
        return graph.call_function(Assemble(self.tree), tuple(leaves), kwargs)  # type: ignore[arg-type]


class Rewriter:
    """Rewrites the nodes of one graph module, in order."""

    def __init__(self, owner: fx.GraphModule) -> None:
        self._owner, self._graph = owner, owner.graph
        #: The leaves whose settings are built into operators, by ``id``.
        self.leaves: dict[int, nn.Module] = {}
        #: The bodies whose variables hold tensors or modules that the graph now passes, by ``id``.
        self.bodies: dict[int, object] = {}
        self.live_box = ""
        #: For each structured result that some user takes whole, the node that builds it.
        self._wholes: dict[fx.Node, fx.Node] = {}
        #: The attributes that are read afresh on each call, as inputs are.
        self._varying: set[fx.Node] = set()
        #: What stands for each node that has been replaced. Later plans still name the old nodes.
        self._replaced: dict[fx.Node, fx.Node | _PendingResult] = {}

    def replace(self, node: fx.Node, lowering: Lowering) -> None:
        """Replace the node with its operator, which takes over its name and its notes."""
        plan, call, assumed, sketches, assigned = lowering
        defined, inputs = define(plan), node.all_input_nodes
        self._varying.update(assumed)
        self._watch_settings(node, lowering)
        objects = self._objects_of(lowering)
        with self._graph.inserting_before(node):
            for given, structure in assumed.items():
                # The operator takes one form of a container, and has its constants built in.
                if given not in self._replaced:
                    where = brief(last_line(node) or f"node {node.name}")
                    self._graph.call_function(guard, (given, "structure", structure, where))
            operands = [
                self._operand(value, path, plan.signature.box)
                for value, path in zip(call.operands, call.paths, strict=True)
            ]
            # The call may move them, so they are fetched before it.
            fetched = {index: self._object(path, plan) for index, path in objects.items()}
            for index in assigned:
                operands[index] = self._renewed(operands[index])
            args = defined.packing.pack(operands)
            new = self._graph.create_node("call_function", defined.op, args, name=f"{node.name}_")
            new.meta = {k: v for k, v in node.meta.items() if k not in ("is_wrapped", "fxkit_box")}
            new.meta[OPERAND_SKETCHES] = sketches
            if _returns_the_result_itself(plan):
                self._substitute(node, new)
            else:
                for key in VALUE_KEYS:
                    new.meta.pop(key, None)
                results = _OperatorResults(new, plan, fetched.__getitem__)
                self._distribute(node, self._after_updates(_PendingResult(plan.result, results)))
        new.name, node.name = node.name, new.name
        for given in inputs:
            if given.op == "get_attr" and not given.users:
                self._graph.erase_node(given)

    def _watch_settings(self, node: fx.Node, lowering: Lowering) -> None:
        """Note whose settings go into the operator. With effects, none do."""
        signature = lowering.plan.signature
        if signature.box.effects:
            self.live_box = signature.box.name if signature.box.is_module else self.live_box
            return
        if signature.form.callee != Body():
            self.bodies[id(signature.box.body)] = signature.box.body
        for source in (node, *node.all_input_nodes):
            if source.op == ("call_module" if source is node else "get_attr"):
                value = operator.attrgetter(str(source.target))(self._owner)
                if isinstance(value, nn.Module) and not isinstance(value, fx.GraphModule):
                    self.leaves[id(value)] = value

    def _renewed(self, buffer: fx.Node) -> fx.Node:
        """Give a buffer a new tensor for the operator to write to, as an assignment does."""
        path, _, name = str(buffer.target).rpartition(".")
        clone = self._graph.call_method("clone", (buffer,))
        self._graph.call_function(store, (self._graph.create_node("get_attr", path), name, clone))
        return clone

    def _objects_of(self, lowering: Lowering) -> dict[int, Path]:
        """The paths to the arguments that the call changes or refers to in its result, by index."""
        result, paths = lowering.plan.result, lowering.call.object_paths
        if not isinstance(result, Changing):
            return {}
        used = [part.index for part in subtrees(result) if isinstance(part, SameObject | Update)]
        for start, *_ in (paths[index] for index in used):
            if start in self._wholes:  # From now on, its items are no longer the results.
                self._replaced[start] = self._wholes[start]
        return {index: paths[index] for index in used}

    def _object(self, path: Path, plan: Plan) -> fx.Node:
        start, *steps = path
        if not isinstance(start, fx.Node) or not self._is_read_afresh(start):
            raise plan.signature.box.error(
                "changes a list, dict or dataclass that its graph holds as a constant. Pass it "
                "to the model as an argument, or have the model make it."
            )
        return self._from_node(self._replaced.get(start, start), steps)

    def _is_read_afresh(self, node: fx.Node) -> bool:
        return node.op != "get_attr" or node in self._varying

    def _after_updates(self, part: _PendingResult) -> _PendingResult:
        """Add the nodes that pass the body's changes on to its arguments, and give its result."""
        tree, results = part
        if not isinstance(tree, Changing):
            return part
        for update in tree.updates:
            items, assigned = (
                None if new == Constant(None) else _PendingResult(new, results).as_node(self._graph)
                for new in (update.items, update.assigned)
            )
            target = results.object_at(update.index)
            self._graph.call_function(refill, (target, items, assigned, list(update.deleted)))
        return _PendingResult(tree.result, results)

    def _substitute(self, old: fx.Node, new: fx.Node) -> None:
        old.replace_all_uses_with(new)
        self._replaced[old] = new
        self._graph.erase_node(old)

    def _distribute(self, node: fx.Node, part: _PendingResult) -> None:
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
            self._wholes[node] = copy_value_meta(node, part.as_node(self._graph))
            if any(
                n.target in _CHANGES
                for n in reachable(
                    [node],
                    lambda n: (
                        n.users if n is node or n.target in (operator.getitem, getattr) else ()
                    ),
                )
            ):
                self._replaced[node] = self._wholes[node]  # Its items are no longer the results.
            node.replace_all_uses_with(self._wholes[node])
        self._graph.erase_node(node)

    def _operand(self, value: Any, path: Path, box: Definition) -> Any:
        """The node that supplies an operand, or the constant.

        A path starts at a node, at the qualified name of a leaf, at some other object, or with
        ``None`` at the box's body.
        """
        start, *steps = path
        if start is None:
            return self._from_state(box.body, None, steps) if steps else value
        if isinstance(start, fx.Node) and (self._is_read_afresh(start) or not steps):
            return self._from_node(self._replaced.get(start, start), steps)
        if isinstance(start, fx.Node | str):
            name = str(start.target) if isinstance(start, fx.Node) else start
            return self._from_state(operator.attrgetter(name)(self._owner), name, steps)
        return self._from_state(start, None, steps)

    def _from_node(self, source: fx.Node | _PendingResult, steps: list[Step]) -> fx.Node:
        while isinstance(source, _PendingResult):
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
        name = fresh_name("_closed_over", lambda name: hasattr(self._owner, name))
        self._names[id(value)] = name
        vars(self._owner)[name] = value
        return name


def _returns_the_result_itself(plan: Plan) -> bool:
    """Whether the call's result is one value, ``None`` or a flat tuple, as an operator's is."""
    flat_tuple = Container(tuple, tuple(map(Slot, range(len(plan.outputs)))))
    is_flat_tuple = len(plan.outputs) > 1 and plan.result == flat_tuple
    return (is_flat_tuple or plan.result in (SINGLE, Constant(None))) and not plan.is_padded
