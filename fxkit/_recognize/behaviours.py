"""Run one node's call on blank tensors, to see whether it only computes its result.

Only calls of PyTorch itself, of stock layers and of boxes are run. A layer's parameters become
inputs of its call, so ``self.norm(x)`` reads as ``norm(x, weight)``.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.infer.metadata import Autocast, autocasting
from fxkit._compat.dispatch import OpOverload, storage_id, tree_leaves
from fxkit._compat.modules import is_plain_call, own_attributes
from fxkit._graph.module import copy_modules
from fxkit._graph.runtime import augmented
from fxkit._lowering.bodies.python import python_body, why_untraceable
from fxkit._lowering.calls import fetch_target, home_of, operator_call
from fxkit._objects.dry_run import dry_run
from fxkit._objects.structure import LITERALS
from fxkit._recognize.autocast import on_trial_device
from fxkit._recognize.examples import (
    TRIAL_DEVICE,
    TensorSpec,
    blanks,
    count_elements,
    describe,
    is_large,
    specs_in,
)
from fxkit._recognize.operators import Traits, traits_of
from fxkit._recognize.runs import Run
from fxkit._tracers.recording.node_meta import leaves_of

#: The Python modules whose functions are PyTorch's operators or plain arithmetic.
_STOCK = frozenset(
    {"torch", "torch.functional", "torch.nn.functional", "torch._tensor", "torch._ops.aten"}
    | {"torch._C._nn", "torch._C._special", "torch._C._linalg", "torch._C._fft"}
    | {"_operator", "math"}
)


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
            run = Run(self, inputs, may_write=True)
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
                Run(self, blanks(examples, on_meta=True), may_write=True)
            except Exception:  # It needs values, as NumPy does.
                return False
            return not (run.changes() or run.printed or run.draws.from_python)

    def _follows_mode(self, inputs: Sequence[Any], run: Run) -> bool:
        if self._layer is None:
            return False
        modes = {part: part.training for part in self._layer.modules()}
        for part, training in modes.items():
            part.training = not training
        try:
            other = Run(self, inputs, may_write=True)
        except Exception:  # A batch norm in training needs more than one sample.
            return True
        finally:
            for part, training in modes.items():
                part.training = training
        return (other.names, other.numbers, other.written) != (run.names, run.numbers, run.written)


def _traits_of(run: Run, examples: list[Any], noted: Any) -> Traits:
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
    """For an attribute that is a tensor with one number in it, which a box may take as a ``float``."""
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
