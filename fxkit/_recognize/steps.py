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
import types
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.targets import box_of
from fxkit._compat import aot_autograd
from fxkit._compat.dispatch import OpOverload, storage_id, tree_leaves
from fxkit._compat.modules import is_plain_call, own_attributes
from fxkit._compat.patching import UNKNOWN
from fxkit._compat.tracing import OPERATOR_MODULES
from fxkit._compat.watching import may_write
from fxkit._graph import runtime
from fxkit._graph.module import copy_modules
from fxkit._graph.runtime import augmented
from fxkit._lowering.bodies import python_body, why_untraceable
from fxkit._lowering.calls import fetch_target, has_noted_value, home_of, operator_call
from fxkit._operators.metadata import Autocast, autocasting
from fxkit._recognize.examples import (
    TRIAL_DEVICE,
    TensorSpec,
    blanks,
    count_elements,
    describe,
    example_of,
    is_large,
    on_trial_device,
    specs_in,
)
from fxkit._recognize.operators import Traits, traits_of
from fxkit._recognize.runs import WatchedCall
from fxkit._recording.recorder import leaves_of
from fxkit._state.dry_run import dry_run
from fxkit._state.structure import LITERALS

#: Calls that have no result and change nothing. At most they raise.
_CHECKS = (
    *(runtime.guard, runtime.guard_modes, runtime.check_assert, runtime.keep),
    *(aot_autograd.assert_scalar, aot_autograd.assert_tensor_metadata),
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
        layers_own_their_results: No layer writes to a tensor that another has returned. ``patch``
            must assume that anyway, since it calls whichever layers a module has by then.
    """

    def __init__(
        self,
        owner: fx.GraphModule,
        behaviours: Behaviours,
        autocast: Mapping[fx.Node, Autocast],
        is_live: bool,
    ) -> None:
        super().__init__()
        self.owner, self._behaviours, self.layers_own_their_results = owner, behaviours, is_live
        self.examples: dict[fx.Node, Any] = {}
        self.with_tensors: set[fx.Node] = set()
        self.writers: dict[fx.Node, fx.Node] = {}
        self.opaque: list[fx.Node] = []
        self.drawing: list[fx.Node] = []
        self.added: dict[str, fx.Node] = {}
        segment = 0
        for node in list(owner.graph.nodes):
            self._note_example(node, example_of(node))
            if node.op == "get_attr" and _holds_a_number(node):
                self[node] = Step([], [], behaviours.of_constant(fetch_target(node)), segment, ())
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
        # `x.float()` and `x.contiguous()` copy the example, and may return another input itself.
        only_copies = {"clone", "_to_copy", "_unsafe_view"}.issuperset(
            self[written].behaviour.names
        )
        is_new = not only_copies or "clone" in str(written.target)
        is_single = isinstance(self.examples[written], TensorSpec)
        return is_new and is_single and self.readers(written) == [writer]


def only_reads(node: fx.Node) -> bool:
    """Whether the call changes nothing, although it may be no step."""
    return node.target in _CHECKS or node.target in _READS


def is_functional(node: fx.Node) -> bool:
    """Whether it is an operator of ATen or of a box that writes to nothing."""
    if not isinstance(node.target, OpOverload) or may_write(node.target):
        return False
    call = operator_call(node)
    return not call.operator.box.effects if call else node.target.namespace == "aten"


def _holds_a_number(node: fx.Node) -> bool:
    """Whether an attribute is a real tensor of one float, no parameter, and cheap to read on a CPU.

    A buffer may get another value, and a compiler's graph has no way to guard that.
    """
    value, owner = fetch_target(node), node.graph.owning_module
    is_plain = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
    is_unguarded = has_noted_value(node) and owner and any(value is b for b in owner.buffers())
    return is_plain and value.ndim == 0 and value.is_floating_point() and not is_unguarded


# Run one node's call on blank tensors, to see whether it only computes its result.
#
# Only calls of PyTorch itself, of stock layers and of boxes are run. A layer's parameters become
# inputs of its call, so `self.norm(x)` reads as `norm(x, weight)`.


#: The Python modules whose functions are PyTorch's operators or plain arithmetic.
_STOCK = OPERATOR_MODULES | {"_operator", "math"}


@dataclasses.dataclass(eq=False)
class Behaviour:
    """What one run of a call has shown. Equal calls share one."""

    #: Takes the values of the node's inputs, and then those of a layer's parameters and buffers.
    function: Callable[..., Any]
    #: The ATen operators that it calls.
    names: list[str]
    traits: Traits
    #: The numbers that it computes with, such as an ``eps``.
    numbers: list[float]
    #: The integers that its arguments or a layer's settings spell out, such as a dimension.
    integers: list[int]
    draws: bool
    #: The position of the input that it writes to and returns.
    written: int | None
    #: Its result shares memory with an input.
    is_view: bool
    #: It is a layer that calls other operators after ``train()`` or ``eval()``.
    follows_mode: bool


@dataclasses.dataclass(frozen=True)
class _Input:
    """Stands for one of a node's inputs among its arguments."""

    index: int


def can_look_through(node: fx.Node) -> bool:
    """Whether the node may be run to see what it does. A user's leaf is kept whole."""
    parts = list(fetch_target(node).modules()) if node.op == "call_module" else []
    if not all(map(is_plain_call, parts)):
        return False
    if box := box_of(node):
        if box.effects or box.backward is not None:
            return False
        call = operator_call(node)
        if call is None:
            return True
        is_forward = node.target is call.operator.op and call.operator.gradient is None
        return is_forward and not why_untraceable(call.operator, None)
    if parts:
        return all(
            home_of(type(part)).startswith("torch.nn.modules.") and "forward" not in vars(part)
            for part in parts
        )
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims")
    is_stock = home_of(node.target) in _STOCK or node.target in (getattr, len, augmented)
    return is_stock or node.op == "call_method"


class Behaviours:
    """Runs each kind of call once. The graphs of one model share this."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Behaviour | None] = {}

    def of_constant(self, tensor: Tensor) -> Behaviour:
        key = tensor.item(), tensor.dtype
        return self._known.get(key) or self._known.setdefault(key, _constant_behaviour(tensor))  # type: ignore[return-value]

    def of(
        self,
        node: fx.Node,
        state: list[str],
        examples: list[Any],
        result: Any,
        autocast: Autocast,
    ) -> Behaviour | None:
        """``None`` if the call does more than compute the result that the graph has noted.

        Args:
            node: A node that can be looked through.
            state: If it calls a layer, the names of that layer's parameters and buffers.
            examples: Those of the node's inputs, followed by those of ``state``.
            result: The node's own example.
            autocast: What the node runs under.
        """
        places: dict[fx.Node, Any] = {n: _Input(i) for i, n in enumerate(node.all_input_nodes)}
        arguments = fx.map_arg((node.args, node.kwargs), places.__getitem__)
        callee = _settings_of(fetch_target(node)) if node.op == "call_module" else node.target
        # Unlike `==`, `repr` tells 1 from 1.0.
        values = [e if isinstance(e, TensorSpec) else repr(e) for e in (result, *examples)]
        key = node.op, callee, tuple(state), repr(arguments), autocast, *values
        if key not in self._known:
            with autocasting(on_trial_device(autocast)):
                call = _Call(node, arguments, state)
                self._known[key] = call.behaviour(examples, result, checks_dtypes=not autocast)
        return self._known[key]


def _settings_of(layer: nn.Module) -> Hashable:
    """Equal for layers that compute the same from the same tensors."""

    def setting(value: object) -> object:
        is_literal = all(isinstance(leaf, LITERALS) for leaf in tree_leaves(value))
        return repr(value) if is_literal else id(value)

    return tuple(
        (type(part), part.training, *((k, setting(v)) for k, v in own_attributes(part).items()))
        for part in layer.modules()
    )


class _Call:
    """A node's call as a function of its inputs, of which a layer's ``state`` comes last."""

    def __init__(self, node: fx.Node, arguments: Any, state: list[str]) -> None:
        self._op, self._arguments, self._state = node.op, arguments, state
        self._target: Any = node.target
        self._box, self._operator_call = box_of(node), operator_call(node)
        self._layer: nn.Module | None = None
        self._written: int | None = None
        if node.op == "call_module":
            # `functional_call` and `train` change a module, and the user's must stay as it is.
            layer = fetch_target(node)
            self._layer = copy_modules(layer.modules())[id(layer)]

    def __call__(self, *values: Any) -> Any:
        values = tuple(v.clone() if at == self._written else v for at, v in enumerate(values))

        def filled_in(arg: Any) -> Any:
            value = values[arg.index] if isinstance(arg, _Input) else arg
            return TRIAL_DEVICE if isinstance(value, torch.device) else value

        args, kwargs = fx.node.map_aggregate(self._arguments, filled_in)
        if self._layer is not None:
            tensors = dict(zip(self._state, values[len(values) - len(self._state) :], strict=True))
            return torch.func.functional_call(self._layer, tensors, tuple(args), dict(kwargs))
        if self._operator_call is not None:
            operator = self._operator_call.operator
            return python_body(operator)(*operator.packing.unpack(args))
        if self._op == "call_method":
            return getattr(args[0], self._target)(*args[1:], **kwargs)
        return self._target(*args, **kwargs)

    def behaviour(self, examples: list[Any], noted: Any, checks_dtypes: bool) -> Behaviour | None:
        constants = leaves_of(self._arguments)
        if not all(isinstance(constant, (_Input, *LITERALS)) for constant in constants):
            return None
        if len({spec.device for spec in specs_in([noted, *examples]) if spec.shape}) > 1:
            return None
        if self._box and not self._is_self_contained(examples):
            return None
        inputs = blanks(examples, on_meta=is_large([noted]))
        try:
            run = WatchedCall(self, inputs, may_write=True)
        except Exception:  # Blank tensors do not suit every call. It then stays as it is.
            return None
        if _outline_of(describe(run.result), checks_dtypes) != _outline_of(noted, checks_dtypes):
            return None

        returned = next((i for i, value in enumerate(inputs) if value is run.result), None)
        if run.written and (returned is None or run.written != {storage_id(run.result)}):
            return None
        # PyTorch ends the name in an underscore where it changes a tensor without any operator,
        # as in `requires_grad_`.
        name = getattr(self._target, "__name__", str(self._target))
        if returned is not None and not run.written and name.endswith("_"):
            return None

        parts = self._layer.modules() if self._layer is not None else ()
        settings = leaves_of([own_attributes(part) for part in parts])
        floats = [value for value in (*constants, *settings, *examples) if type(value) is float]
        integers = [value for value in (*constants, *settings) if type(value) is int]
        # The region's trials share their inputs, so a call that works in place gets a copy.
        follows_mode, self._written = (
            self._follows_mode(inputs, run),
            returned if run.written else None,
        )
        return Behaviour(
            self,
            run.names,
            _traits_of(run, examples, noted),
            numbers=floats + run.numbers + _held_number(run.result, examples),
            integers=integers,
            draws=run.draws,
            written=returned if run.written else None,
            is_view=not run.written and any(map(run.is_view, tree_leaves(run.result))),
            follows_mode=follows_mode,
        )

    def _is_self_contained(self, examples: list[Any]) -> bool:
        """Whether a box needs no values, changes no Python state, and reads only its own inputs."""
        layer = self._layer
        own = [] if layer is None else [*layer.parameters(), *layer.buffers()]
        owner = self._target.__self__ if isinstance(self._target, types.MethodType) else None
        with dry_run(self._box and self._box.body, layer, owner, on_fakes=True) as run:
            if set(map(id, run.python.tensors)) - set(map(id, own)):
                return False
            try:
                WatchedCall(self, blanks(examples, on_meta=True), may_write=True)
            except Exception:  # It needs values, as NumPy does.
                return False
            return not (run.changes() or run.printed or run.draws.from_python)

    def _follows_mode(self, inputs: Sequence[Any], run: WatchedCall) -> bool:
        if self._layer is None:
            return False
        modes = {part: part.training for part in self._layer.modules()}
        for part, training in modes.items():
            part.training = not training
        try:
            other = WatchedCall(self, inputs, may_write=True)
        except Exception:  # A batch norm in training needs more than one sample.
            return True
        finally:
            for part, training in modes.items():
                part.training = training
        return (other.names, other.numbers, other.written) != (run.names, run.numbers, run.written)


def _traits_of(run: WatchedCall, examples: list[Any], noted: Any) -> Traits:
    """``einsum("bd,bd->b", x, x)`` is a matrix product to ATen, but only a way to write a sum."""
    traits = traits_of(run.names)
    counts = {count_elements([spec]) for spec in specs_in(examples)}
    is_sum = len(counts) == 1 and count_elements([noted]) < min(counts)
    return traits._replace(products=0) if is_sum else traits


def _held_number(result: Any, examples: list[Any]) -> list[float]:
    """The number in a tensor that is made from none, as by ``torch.tensor(0.25)``."""
    is_number = isinstance(result, Tensor) and result.ndim == 0 and result.is_floating_point()
    return [float(result)] if is_number and not result.is_meta and not specs_in(examples) else []


def _constant_behaviour(tensor: Tensor) -> Behaviour:
    """An attribute that is a tensor of one number, which a box may take as a ``float``."""
    value, dtype = tensor.item(), tensor.dtype
    return Behaviour(
        lambda: torch.full((), value, dtype=dtype),
        [],
        Traits(),
        [value],
        [],
        False,
        None,
        False,
        False,
    )


def _outline_of(example: Any, with_dtypes: bool) -> Any:
    """What a run on another device must share with the example."""
    if specs := specs_in([example]):
        return [(spec.shape, with_dtypes and spec.dtype) for spec in specs]
    return isinstance(example, torch.device) or example
