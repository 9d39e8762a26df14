"""Sort the calls of a graph by what they mean for a region.

===========  ===========================================  ========================================
a call that  such as                                      means
===========  ===========================================  ========================================
is a *step*  ``x * y``, a stock layer, a box              a region may hold it
only reads   a guard, ``x.item()``                        nothing
is *opaque*  a user's leaf, ``cache.index_copy_(...)``    it may write to any tensor that it can
                                                          reach, and draw random numbers
is other     entering ``no_grad``                         it begins a new *segment*, and no region
                                                          lies in two
===========  ===========================================  ========================================
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch import fx

from fxkit._boxes.ops.infer.metadata import Autocast
from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import OpOverload
from fxkit._compat.watching import may_write
from fxkit._graph import runtime
from fxkit._lowering.calls import fetch_target, operator_call
from fxkit._recognize.behaviours import Behaviour, Behaviours, can_look_through
from fxkit._recognize.examples import (
    UNKNOWN,
    TensorSpec,
    count_elements,
    describe,
    example_of,
    specs_in,
)

#: Calls that have no result and change nothing. At most they raise.
_CHECKS = (
    *(runtime.guard, runtime.guard_modes, runtime.check_assert, runtime.keep),
    *(make_fx.assert_scalar, make_fx.assert_tensor_metadata),
)
#: Calls that change nothing, whatever they are given. Guards are made of them.
_READS = (
    *(getattr, len, runtime.member, runtime.holds, runtime.modes_are, runtime.choose, "item"),
    *(operator.getitem, operator.eq, operator.ne, operator.lt, operator.le, operator.gt),
    operator.ge,
)


@dataclasses.dataclass
class Step:
    """A node that a region may hold."""

    #: The node's inputs, and then nodes that read the parameters and buffers of a layer.
    inputs: list[fx.Node]
    #: Those of them that hold tensors.
    tensor_inputs: list[fx.Node]
    behaviour: Behaviour
    segment: int
    autocast: Autocast


class Steps(dict[fx.Node, Step]):
    """The steps of one graph, in order.

    Attributes:
        examples: The example of each node, be it a step or not.
        position: The place of each node in the graph.
        with_tensors: The nodes whose value is a tensor, or a tuple with some.
        writers: For each node whose tensor a call writes to in place, that call.
        opaque: The opaque calls, in order.
        drawing: The calls that may draw random numbers, in order.
        added: The nodes that have been added to read the parameters of layers, by qualified name.
    """

    #: No layer writes to a tensor that another has returned. ``patch`` must assume that anyway,
    #: since it calls whichever layers a module has by then.
    layers_own_their_results = False

    def __init__(
        self, owner: fx.GraphModule, behaviours: Behaviours, autocast: Mapping[fx.Node, Autocast]
    ) -> None:
        super().__init__()
        self.owner, self._behaviours = owner, behaviours
        self.examples: dict[fx.Node, Any] = {}
        self.with_tensors: set[fx.Node] = set()
        self.writers: dict[fx.Node, fx.Node] = {}
        self.opaque: list[fx.Node] = []
        self.drawing: list[fx.Node] = []
        self.added: dict[str, fx.Node] = {}
        segment = 0
        for node in list(owner.graph.nodes):
            self._note_example(node, example_of(node))
            if node.op == "get_attr" and _holds_a_number(tensor := fetch_target(node)):
                self[node] = Step([], [], behaviours.of_constant(tensor), segment, ())
            if node.target in (operator.setitem, torch.ops.aten.copy_.default):
                self.writers[node.all_input_nodes[0]] = node
            if not node.op.startswith("call_") or node.target in _CHECKS:
                continue
            if step := self._step(node, segment, autocast.get(node, ())):
                self[node] = step
                self.drawing += [node] if step.behaviour.draws else []
            elif not only_reads(node):
                self.drawing.append(node)
                if is_functional(node):
                    continue
                if node in self.with_tensors:
                    self.opaque.append(node)
                else:
                    segment += 1
        self.position = {node: index for index, node in enumerate(owner.graph.nodes)}

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The users that need the node's values, and not just its sizes or its dtype."""
        return [
            user
            for user in node.users
            if user.target not in _CHECKS and (user not in self or user in self.with_tensors)
        ]

    def is_written_after(self, tensor: fx.Node, time: fx.Node) -> bool:
        """Whether a later call than ``time`` writes to the tensor, or to a view of it."""
        views = (user for user in tensor.users if user in self and self[user].behaviour.is_view)
        is_written = (
            tensor in self.writers and self.position[self.writers[tensor]] > self.position[time]
        )
        return is_written or any(self.is_written_after(view, time) for view in views)

    def is_repeated(self, tensor: fx.Node) -> bool:
        """Whether a tensor only holds the elements of a smaller one several times."""
        while tensor in self and len(self[tensor].tensor_inputs) == 1:
            (source,), names = self[tensor].tensor_inputs, self[tensor].behaviour.names
            if not {"clone", "_unsafe_view", "repeat"}.issuperset(names):
                break
            if count_elements([self.examples[source]]) < count_elements([self.examples[tensor]]):
                return True
            tensor = source
        return False

    def is_permuted(self, node: fx.Node) -> bool:
        """Whether it is a ``permute`` that has moved the last dimension to the last but one."""
        name = getattr(node.target, "__name__", node.target)
        spec = self.examples[node]
        is_permute = (
            node in self and str(name).startswith("permute") and isinstance(spec, TensorSpec)
        )
        return is_permute and len(spec.order) > 2 and spec.order[-1] == len(spec.order) - 2

    def _note_example(self, node: fx.Node, example: Any) -> None:
        self.examples[node] = example
        if specs_in([example]):
            self.with_tensors.add(node)

    def _step(self, node: fx.Node, segment: int, autocast: Autocast) -> Step | None:
        result = self.examples[node]
        if result is None or result is UNKNOWN or not can_look_through(node):
            return None
        state = self._state_of(node) if node.op == "call_module" else {}
        inputs = [*node.all_input_nodes, *state.values()]
        examples = [self.examples[given] for given in inputs]
        if any(example is UNKNOWN for example in examples):
            return None
        behaviour = self._behaviours.of(node, list(state), examples, result, autocast)
        if behaviour is None:
            return None
        if behaviour.written is not None:
            self.writers[inputs[behaviour.written]] = node
            if not self._is_private(inputs[behaviour.written], node):
                return None
        tensor_inputs = [given for given in inputs if given in self.with_tensors]
        return Step(inputs, tensor_inputs, behaviour, segment, autocast)

    def _state_of(self, node: fx.Node) -> dict[str, fx.Node]:
        """A node for each parameter and buffer of the layer that a node calls, by name."""
        layer, state = fetch_target(node), {}
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            path = f"{node.target}.{name}"
            if path not in self.added:
                with node.graph.inserting_before(node):
                    self.added[path] = node.graph.create_node("get_attr", path)
                self._note_example(self.added[path], describe(tensor))
            state[name] = self.added[path]
        return state

    def _is_private(self, written: fx.Node, writer: fx.Node) -> bool:
        """Whether nothing else sees the tensor, so that ``y.mul_(2)`` is as good as ``y * 2``."""
        if written not in self or self[written].behaviour.is_view:
            return False
        is_single = isinstance(self.examples[written], TensorSpec)
        return is_single and self.readers(written) == [writer]


def only_reads(node: fx.Node) -> bool:
    """Whether the call changes nothing, although it may be no step."""
    return node.target in _CHECKS or node.target in _READS


def is_functional(node: fx.Node) -> bool:
    """Whether it is an operator of ATen or of a box that writes to nothing."""
    if not isinstance(node.target, OpOverload) or may_write(node.target):
        return False
    call = operator_call(node)
    return not call.operator.box.effects if call else node.target.namespace == "aten"


def _holds_a_number(value: object) -> bool:
    """Whether it is a real tensor with one float that is no parameter. Reading it is cheap on a CPU."""
    is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    return is_plain and value.ndim == 0 and value.is_floating_point()  # type: ignore[attr-defined]
