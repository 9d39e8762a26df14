"""Find out which nodes of a graph a region may hold, and how to run each of them on trial tensors.

Such a node is a *step*. It calls PyTorch itself, a stock layer or a box, and one run on blank
tensors has shown that it only computes its result. A layer's parameters become inputs of its step,
so ``self.norm(x)`` reads as ``norm(x, weight)``.

Any other call may write to a tensor or switch a mode, so no region reaches across it. It begins a
new *segment* of the graph.
"""

from __future__ import annotations

import collections
import dataclasses
import types
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.marks import box_of
from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import OpOverload, storage_id, tree_leaves
from fxkit._compat.modules import is_plain_call, own_attributes
from fxkit._graph.module import copy_modules
from fxkit._graph.runtime import augmented, check_assert, guard, guard_modes
from fxkit._lowering.bodies import python_body, why_untraceable
from fxkit._lowering.calls import fetch_target, home_of, operator_call
from fxkit._lowering.recognize.examples import (
    UNKNOWN,
    TensorSpec,
    blanks,
    describe,
    example_of,
    is_large,
    specs_in,
)
from fxkit._lowering.recognize.operators import Run
from fxkit._objects.dry_run import dry_run
from fxkit._objects.structure import LITERALS

#: Calls that only read, and raise if they dislike what they see.
_CHECKS = (guard, guard_modes, check_assert, make_fx.assert_scalar, make_fx.assert_tensor_metadata)
#: The Python modules whose functions are PyTorch's operators or plain arithmetic.
_STOCK = frozenset(
    [
        "torch",
        "torch.functional",
        "torch.nn.functional",
        "torch._tensor",
        "torch._C._nn",
        "torch._C._special",
        "torch._C._linalg",
        "torch._C._fft",
        "_operator",
        "math",
    ]
)


@dataclasses.dataclass
class Behaviour:
    """What one run of a call has shown. Equal calls share one."""

    #: Takes the values of the step's inputs.
    function: Callable[..., Any]
    #: How often it calls each ATen operator.
    names: collections.Counter[str]
    #: The numbers that its arguments spell out.
    constants: list[Any]
    #: Those, the numbers among its inputs and settings, and those that it passes to operators.
    numbers: list[Any]
    draws: bool
    #: The position of the input that it writes to and returns.
    written: int | None
    #: Its result shares memory with an input.
    is_view: bool
    #: It is a layer that calls other operators after ``train()`` or ``eval()``.
    follows_mode: bool


@dataclasses.dataclass
class Step:
    """A node that a region may hold."""

    inputs: list[fx.Node]
    behaviour: Behaviour
    segment: int


class Steps(dict[fx.Node, Step]):
    """The steps of one graph, in order."""

    def __init__(self, owner: fx.GraphModule, known: dict[Hashable, Behaviour | None]) -> None:
        """``known`` holds the calls that have been run, and is shared by a model's graphs."""
        super().__init__()
        self._known = known
        self.examples: dict[fx.Node, Any] = {}
        #: The nodes that have been added to read the parameters of layers, by qualified name.
        self.added: dict[str, fx.Node] = {}
        segment = 0
        for node in list(owner.graph.nodes):
            self.examples[node] = example_of(node)
            if not node.op.startswith("call_") or node.target in _CHECKS:
                continue
            if step := self._step(node, segment):
                self[node] = step
            elif not self._only_reads_a_number(node):
                segment += 1
        self.position = {node: index for index, node in enumerate(owner.graph.nodes)}
        self.drawing = [node for node, step in self.items() if step.behaviour.draws]

    def holds_tensors(self, node: fx.Node) -> bool:
        example = self.examples[node]
        return isinstance(example, TensorSpec) or bool(specs_in([example]))

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """The users that need the node's values, and not just its sizes or its dtype."""
        return [
            user
            for user in node.users
            if user.target not in _CHECKS and (user not in self or self.holds_tensors(user))
        ]

    def _only_reads_a_number(self, node: fx.Node) -> bool:
        """As ``x.item()`` does, which is how Dynamo passes a ``float`` that may change."""
        return node.target == "item" and node.op == "call_method"

    def _step(self, node: fx.Node, segment: int) -> Step | None:
        inputs, result = node.all_input_nodes, self.examples[node]
        if result is None or any(self.examples[n] is UNKNOWN for n in (node, *inputs)):
            return None
        callee: Hashable = node.target
        state: dict[str, fx.Node] = {}
        if node.op == "call_module":
            layer = fetch_target(node)
            if not _can_look_through(node, layer):
                return None
            state = self._state_of(node, layer)
            callee = _settings_of(layer), tuple(state)
        elif not _can_look_through(node, None):
            return None

        places = {given: _Input(index) for index, given in enumerate(inputs)}
        arguments = fx.map_arg((node.args, node.kwargs), places.__getitem__)
        inputs = [*inputs, *state.values()]
        examples = [self.examples[given] for given in inputs]
        if any(example is UNKNOWN for example in examples):
            return None
        key = node.op, callee, repr(arguments), *map(_hashable, (result, *examples))
        if key not in self._known:
            self._known[key] = _behaviour_of(node, arguments, list(state), examples, result)
        behaviour = self._known[key]
        if behaviour is None:
            return None
        if behaviour.written is not None and not self._is_private(inputs[behaviour.written], node):
            return None
        return Step(inputs, behaviour, segment)

    def _state_of(self, node: fx.Node, layer: nn.Module) -> dict[str, fx.Node]:
        """A node for each parameter and buffer of a layer, by its name there."""
        state = {}
        for name, tensor in (*layer.named_parameters(), *layer.named_buffers()):
            path = f"{node.target}.{name}"
            if path not in self.added:
                with node.graph.inserting_before(node):
                    self.added[path] = node.graph.create_node("get_attr", path)
                self.examples[self.added[path]] = describe(tensor)
            state[name] = self.added[path]
        return state

    def _is_private(self, written: fx.Node, writer: fx.Node) -> bool:
        """Whether nothing else sees the tensor, so that ``y.mul_(2)`` is as good as ``y * 2``."""
        if written not in self or self[written].behaviour.is_view:
            return False
        is_single = isinstance(self.examples[written], TensorSpec)
        return is_single and self.readers(written) == [writer]


@dataclasses.dataclass(frozen=True)
class _Input:
    """Stands for one of a step's inputs among its arguments."""

    index: int


def _hashable(example: object) -> Hashable:
    """``repr`` tells 1 from 1.0."""
    return example if isinstance(example, TensorSpec) else repr(example)


def _can_look_through(node: fx.Node, layer: nn.Module | None) -> bool:
    """Whether the node may be run to see what it does. A user's leaf is kept whole."""
    if layer is not None and not all(map(is_plain_call, layer.modules())):
        return False
    if box := box_of(node):
        if box.effects or box.backward is not None:
            return False
        call = operator_call(node)
        if call is None:
            return True
        is_forward = node.target is call.operator.op and call.operator.gradient is None
        return is_forward and not why_untraceable(call.operator, None)
    if layer is not None:
        return all(
            home_of(type(part)).startswith("torch.nn.modules.") and "forward" not in vars(part)
            for part in layer.modules()
        )
    if isinstance(node.target, OpOverload):
        return node.target.namespace in ("aten", "prims")
    is_stock = home_of(node.target) in _STOCK or home_of(node.target) == "torch._ops.aten"
    return node.op == "call_method" or is_stock or node.target in (getattr, len, augmented)


def _settings_of(layer: nn.Module) -> Hashable:
    """Equal for layers that compute the same from the same tensors."""

    def setting(value: object) -> object:
        is_literal = all(isinstance(leaf, LITERALS) for leaf in tree_leaves(value))
        return repr(value) if is_literal else id(value)

    return tuple(
        (type(part), part.training, *((k, setting(v)) for k, v in own_attributes(part).items()))
        for part in layer.modules()
    )


def _function_of(
    node: fx.Node, arguments: Any, state: list[str], layer: nn.Module | None
) -> Callable[..., Any]:
    """The node's call as a function of its inputs, of which a layer's ``state`` comes last."""
    target: Any = node.target
    op, call = node.op, operator_call(node)

    def function(*values: Any) -> Any:
        args, kwargs = fx.node.map_aggregate(
            arguments, lambda arg: values[arg.index] if isinstance(arg, _Input) else arg
        )
        if layer is not None:
            tensors = dict(zip(state, values[len(values) - len(state) :], strict=True))
            return torch.func.functional_call(layer, tensors, tuple(args), dict(kwargs))
        if call is not None:
            return python_body(call.operator)(*call.operator.packing.unpack(args))
        if op == "call_method":
            return getattr(args[0], target)(*args[1:], **kwargs)
        return target(*args, **kwargs)

    return function


def _copy_of(layer: nn.Module) -> nn.Module:
    """``functional_call`` and ``train`` change a module, and the user's must stay as it is."""
    copy: nn.Module = copy_modules(layer.modules())[id(layer)]
    return copy


def _behaviour_of(
    node: fx.Node, arguments: Any, state: list[str], examples: list[Any], noted: Any
) -> Behaviour | None:
    """Run a call once. ``None`` if it does more than compute what the graph has noted."""
    layer = _copy_of(fetch_target(node)) if node.op == "call_module" else None
    function = _function_of(node, arguments, state, layer)
    if len({spec.device for spec in specs_in([noted, *examples]) if spec.shape}) > 1:
        return None
    if box_of(node) and not _is_self_contained(node, layer, function, examples):
        return None
    inputs = blanks(examples, on_meta=is_large([noted]))
    try:
        run = Run(function, inputs, notes=True, may_write=True)
    except Exception:  # Blank tensors do not suit every call. It then stays as it is.
        return None
    if _outline_of(describe(run.result)) != _outline_of(noted):  # As under autocast.
        return None

    written = next((i for i, value in enumerate(inputs) if value is run.result), None)
    if not run.written:
        # `requires_grad_` and its kin change a tensor without any operator.
        name = getattr(node.target, "__name__", str(node.target))
        if written is not None and name.endswith("_"):
            return None
        written = None
    elif written is None or run.written != {storage_id(run.result)}:
        return None
    settings = [own_attributes(part) for part in layer.modules()] if layer else []
    plain = [example for example in examples if not isinstance(example, tuple)]
    numbers = _numbers_in((arguments, plain, settings, run.numbers))
    is_view = written is None and any(map(run.is_view, tree_leaves(run.result)))
    follows_mode = layer is not None and _follows_mode(layer, function, inputs, run)
    return Behaviour(
        function,
        run.names,
        _numbers_in(arguments),
        numbers,
        run.draws,
        written,
        is_view,
        follows_mode,
    )


def _numbers_in(values: Any) -> list[Any]:
    found: list[Any] = []
    fx.node.map_aggregate(values, found.append)
    return [value for value in found if type(value) in (int, float)]


def _outline_of(example: Any) -> Any:
    """What a run on another device must share with the example."""
    if specs := specs_in([example]):
        return [(spec.shape, spec.dtype) for spec in specs]
    return isinstance(example, torch.device) or example


def _is_self_contained(
    node: fx.Node, layer: nn.Module | None, function: Callable[..., Any], examples: list[Any]
) -> bool:
    """Whether a box needs no values, changes no Python state, and reads only its own inputs."""
    box = box_of(node)
    own = [] if layer is None else [*layer.parameters(), *layer.buffers()]
    owner = node.target.__self__ if isinstance(node.target, types.MethodType) else None
    with dry_run(box and box.body, layer, owner, on_fakes=True) as run:
        if set(map(id, run.python.tensors)) - set(map(id, own)):
            return False
        try:
            Run(function, blanks(examples, on_meta=True), may_write=True)
        except Exception:  # It needs values, as NumPy does.
            return False
        return not (run.changes() or run.printed or run.draws.from_python)


def _follows_mode(
    layer: nn.Module, function: Callable[..., Any], inputs: list[Any], run: Run
) -> bool:
    modes = {part: part.training for part in layer.modules()}
    for part, training in modes.items():
        part.training = not training
    try:
        other = Run(function, inputs, notes=True, may_write=True)
    except Exception:  # A batch norm in training needs more than one sample.
        return True
    finally:
        for part, training in modes.items():
            part.training = training
    return (other.names, other.numbers, other.written) != (run.names, run.numbers, run.written)
