"""Trace a body so that its nodes can stand in a graph which autograd has yet to see.

Such a trace holds operators only, so it misses whatever else the body tells autograd: the backward
of an ``autograd.Function``, a hook, a checkpoint. Instead of looking for each of those, both the
body and its trace are run on fake tensors, forward and backward. The trace is used only if the two
runs call the same operators on the same values::

    body:   round, mul | mul              # a straight-through estimator
    trace:  round, mul | mul, zeros_like  # differs, so the box stays
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import (
    FakeTensorMode,
    outside_capture,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from fxkit._compat.watching import OperatorWatcher
from fxkit._lowering.calls import fetch_target
from fxkit._objects.draws import Draws
from fxkit._objects.dry_run import dry_run
from fxkit._objects.isolation import TorchGenerators

aten = torch.ops.aten
#: Operators that compute nothing, and that autograd and tracers add as they see fit.
_BOOKKEEPING = (aten.detach.default, aten.alias.default, aten.lift_fresh.default)
#: A constant with more elements than this is not written out in a graph.
_LARGEST_CONSTANT = 4096


class MustStay(Exception):
    """A box cannot be opened. The message is the reason."""


def fresh_like(tensor: Tensor) -> Tensor:
    """A fake tensor that can be written to and differentiated without touching this one."""
    fresh = tensor.detach()
    if not tensor.requires_grad:
        return fresh
    with torch.enable_grad():
        fresh = fresh.requires_grad_()
        return fresh if tensor.is_leaf else _NoLeaf.apply(fresh)


class _NoLeaf(torch.autograd.Function):
    """Makes a tensor that is no leaf, and so may be written to, with the very same strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def trace_above_autograd(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, roots: Sequence[Any]
) -> fx.GraphModule:
    """The graph of ``function``, with each node's value noted as Dynamo notes it.

    ``roots`` lead to the Python state that the function can reach.

    Raises:
        MustStay: The graph would not do what the function does.
    """
    if not all(make_fx.is_plain_fake(v) for v in tree_leaves(inputs) if isinstance(v, Tensor)):
        raise MustStay("it is given a tensor subclass, or is called under torch.func")

    def fresh_inputs() -> list[Any]:
        with make_fx.running_on_fakes(mode):
            return list(tree_map_only(Tensor, fresh_like, inputs))

    try:
        with dry_run(*roots, on_fakes=True) as run, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Dynamo has run the same code, and has warned.
            with make_fx.ignoring_new_symbols(mode):
                module = make_fx.trace_on_fakes(function, fresh_inputs(), mode, pre_dispatch=True)
            _refuse_data_dependence(module, inputs)
            _write_out_constants(module)
            with make_fx.running_on_fakes(mode):
                expected = _Computation(function, fresh_inputs(), run.draws).steps
                found = _Computation(_NotingValues(module).run, fresh_inputs(), run.draws).steps
            has_effects = run.changes() or run.printed or run.draws.from_python
    except MustStay:
        raise
    except Exception as error:  # Any body may fail on fake tensors. It still runs as an operator.
        summary = str(error).strip().partition("\n")[0]
        raise MustStay(f"tracing its body fails ({type(error).__name__}: {summary})") from error
    if has_effects:
        raise MustStay("it has effects, which a trace of its body would not repeat")
    if found != expected:
        raise MustStay(
            "a trace of its body would run other operators, as happens with an "
            "autograd.Function, a hook or a checkpoint"
        )
    return module


class _NotingValues(fx.Interpreter):
    """Gives each node the notes of Dynamo's nodes. Those of ``make_fx`` require no gradient."""

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        node.meta = {key: node.meta[key] for key in ("custom",) if key in node.meta}
        if node.target not in make_fx.MODE_SWITCHES:
            node.meta["example_value"] = value
        return value


def _refuse_data_dependence(module: fx.GraphModule, inputs: Sequence[Any]) -> None:
    """Dynamo's graph already has its own symbols and assertions for such numbers."""
    values = [node.meta.get("val") for node in module.graph.nodes]
    if make_fx.data_dependent_symbols(values) - make_fx.data_dependent_symbols(inputs):
        raise MustStay("its body computes a size or a number from real values")


def _write_out_constants(module: fx.GraphModule) -> None:
    """Turn the constant of ``torch.tensor([...])`` into that call again, as Dynamo has it.

    Any other constant is a tensor that the body found somewhere, and that may change.
    """
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = fetch_target(node)
        if not isinstance(value, Tensor):
            continue
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not is_literal or value.numel() > _LARGEST_CONSTANT:
            raise MustStay("its body reads a tensor that is none of its operands")
        for user in list(node.users):
            user.target, user.args = torch.tensor, (value.tolist(),)
            user.kwargs = {"dtype": value.dtype, "device": value.device}
        graph.erase_node(node)


class _Computation:
    """The operators of one forward and backward run, with the way of each tensor between them."""

    def __init__(self, function: Callable[..., Any], inputs: Sequence[Any], draws: Draws) -> None:
        self.steps: list[Any] = []
        #: A tensor is known by its memory, since autograd makes aliases of those that it saves.
        #: Each storage has its number and a tensor that keeps it from being reused.
        self._storages: dict[int, tuple[int, Tensor]] = {}
        self._draws = draws
        self._move_generator()
        self._note("inputs", inputs)
        sources = list(map(torch.autograd.graph.get_gradient_edge, _differentiable(inputs)))
        with OperatorWatcher(self._call).in_this_thread():
            self._note("results", returned := function(*inputs))
            # An input may have been written to, which makes it a result too.
            results = _differentiable([returned, inputs])
            if results and sources:
                grads = [torch.empty_like(result) for result in results]
                found = torch.autograd.grad(results, sources, grads, allow_unused=True)
                self._note("gradients", found)
        self._check_generator()

    def _call(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = operator(*args, **kwargs)
        if operator not in _BOOKKEEPING and getattr(operator, "namespace", "") != "prim":
            self._note(operator, (args, kwargs, result))
        if torch.Tag.nondeterministic_seeded in getattr(operator, "tags", ()):
            self._check_generator()
            self._move_generator()
        return result

    def _note(self, what: object, values: Any) -> None:
        self.steps.append((what, [self._describe(leaf) for leaf in tree_leaves(values)]))

    def _describe(self, value: Any) -> object:
        if not isinstance(value, Tensor):
            return repr(value) if type(value) in (int, float, bool, type(None)) else type(value)
        number, _ = self._storages.setdefault(storage_id(value), (len(self._storages), value))
        is_strided = value.layout is torch.strided
        return number, repr(value.shape), is_strided and repr(value.storage_offset())

    def _move_generator(self) -> None:
        """Draw for a fake operator, so that code which seeds or rewinds the generator shows."""
        with outside_capture():
            self._draws.run_operator(lambda: torch.rand((), device="cpu"))
            self._generator = TorchGenerators(())

    def _check_generator(self) -> None:
        if self._generator.moved():
            raise MustStay("its body sets the state of a generator, as a seed or a checkpoint does")


def _differentiable(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor) and leaf.requires_grad]
