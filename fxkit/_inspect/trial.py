"""Run a model, or a capture of it, without a lasting effect, and compare what comes out."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import gradcheck

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._boxes.targets import box_of
from fxkit._compat.dispatch import functions_wrapped_by_fx, tree_leaves, tree_map_only
from fxkit._errors import without_warnings
from fxkit._graph.module import all_nodes, module_of
from fxkit._graph.tags import OPAQUE
from fxkit._lowering.calls import fetch_target, is_selected
from fxkit._operators.eager import call_eagerly
from fxkit._operators.operator import operator_of
from fxkit._operators.real_runs import MadeUpRuns
from fxkit._operators.signature import Signature, signature_of
from fxkit._state.dry_run import DryRun, dry_run
from fxkit._state.equality import difference, largest_magnitude
from fxkit._state.isolation import RandomState
from fxkit._state.structure import attributes_of, tensors_in
from fxkit._state.thread import thread_state

T = TypeVar("T")
#: Tensors by what they are, such as "result 0" or "the gradient of linear.weight".
Outcome = dict[str, Tensor | None]
Example = tuple[tuple[Any, ...], dict[str, Any]]


class Subject:
    """A model with its example. Every run starts from the same state and random numbers."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model = module_of(model)
        #: Whether the latest run drew from PyTorch's generators.
        self.has_drawn = False
        self._example = args, kwargs

    def copy_of_example(self) -> Example:
        """The arguments with tensors of their own, which a run may write to."""
        return tree_map_only(Tensor, copy_of, self._example)

    def capture(self, capture: Callable[[nn.Module, tuple[Any, ...], dict[str, Any]], T]) -> T:
        """Call ``capture(model, args, kwargs)``. Only ``torch.export`` does not clean up itself."""
        with (
            without_warnings(),
            torch.enable_grad(),
            dry_run(self.model, self._example, on_fakes=True),
        ):
            return capture(self.model, *self.copy_of_example())

    def run(
        self, function: Callable[..., Any], *, backward: bool, is_compiled: bool = False
    ) -> Outcome:
        """Call the model or what was made of it, and with ``backward`` take a gradient too."""
        args, kwargs = self.copy_of_example()
        with (
            without_warnings(),
            torch.enable_grad(),
            self._undone_afterwards(function, is_compiled) as run,
        ):
            trained = {f"input {i}": value for i, value in enumerate(tensors_of((args, kwargs)))}
            trained |= dict(self.model.named_parameters())
            trained = {name: tensor for name, tensor in trained.items() if tensor.requires_grad}
            for tensor in trained.values():
                tensor.grad = None
            result = function(*args, **kwargs)
            self.has_drawn, outcome = run.draws.from_torch, results_of(result)
            if backward:
                losses = [_loss(tensor) for tensor in tensors_of(result) if tensor.requires_grad]
                torch.autograd.backward(losses)
                outcome |= {f"the gradient of {name}": t.grad for name, t in trained.items()}
            return outcome

    @contextlib.contextmanager
    def _undone_afterwards(self, function: object, is_compiled: bool) -> Iterator[DryRun]:
        """A dry run in which boxes with effects do run, since their results are compared."""
        generators = RandomState()
        try:
            with (
                dry_run(self.model, function, self._example) as run,
                thread_state(in_dry_run=False),
            ):
                # The dry run sees neither the writes nor the draws of compiled code.
                for tensor in run.python.tensors if is_compiled else ():
                    run.tensors.before_write(tensor)
                yield run
        finally:
            if is_compiled:
                generators.restore()


def copy_of(tensor: Tensor) -> Tensor:
    """A leaf with the same values, which requires a gradient if the tensor does."""
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def results_of(result: Any) -> Outcome:
    """A copy of each tensor in a model's result."""
    tensors = enumerate(tensors_of(result))
    return {f"result {index}": tensor.detach().clone() for index, tensor in tensors}


def _loss(tensor: Tensor) -> Tensor:
    """A sum with uneven weights, so that a normalised result still has a gradient."""
    flat = (tensor.real if tensor.is_complex() else tensor).flatten().float()
    return (flat * torch.linspace(0.5, 1.5, len(flat), device=flat.device)).sum()


def first_difference(expected: Outcome, found: Outcome, prefix: str = "") -> str:
    """The first difference from eager among the found tensors whose names have the prefix."""
    pairs = {name: (expected.get(name), found[name]) for name in found if name.startswith(prefix)}
    # A gradient that should be zero is only as exact as the largest ones beside it.
    magnitudes = (largest_magnitude(want) for want, _ in pairs.values() if want is not None)
    least_scale = 0.01 * max(magnitudes, default=0.0)
    for name, (want, got) in pairs.items():
        if want is None or got is None:
            if want is not got:
                return f"{name} is missing {'in eager' if want is None else 'here'}"
        elif text := difference(want, got, least_scale=least_scale):
            return f"{name} differs from eager: {text}"
    return ""


def tensors_of(result: Any) -> list[Tensor]:
    """The tensors of a pytree, in order, with those of any dataclasses in it."""
    parts = (
        attributes_of(v) if dataclasses.is_dataclass(type(v)) else v for v in tree_leaves(result)
    )
    return tensors_in(list(parts))


# Find what a model's author wants kept whole, by watching one eager call.


@dataclass
class FirstCall:
    """A box, with the arguments of its first call if it has a backward or a kernel to check."""

    box: Box[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    #: It is no box of fxkit's: only ``torch.fx`` has been asked to keep it.
    is_for_fx_only: bool
    returns_no_tensor: bool = False


class BoxWatcher(torch.overrides.TorchFunctionMode):
    """Hears of boxes as the thread's tracer, and of lowered operators as a function mode."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model
        self.called: dict[str, FirstCall] = {}
        #: What ``torch.fx`` keeps whole. It is made a box for the call, so that it is seen too.
        self.for_fx_only = Registry(*functions_wrapped_by_fx(), *_unlowered_leaves(model))

    def call_model(self, *args: Any, **kwargs: Any) -> Any:
        """Call the model eagerly, and fill in ``called``."""
        with self.for_fx_only.for_this_thread(), thread_state(tracer=self), self:
            return self._model(*args, **kwargs)

    def call_box(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._note_and_run(box, args, kwargs, lambda: box.run(*args, **kwargs))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (operator := operator_of(func)):
            return func(*args, **(kwargs or {}))
        call = operator.arguments(operator.packing.unpack(args))
        return self._note_and_run(operator.box, *call, lambda: func(*args))

    def _note_and_run(
        self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if box.name not in self.called:
            is_checked = box.backward is not None or box.kernels
            args, kwargs = (
                tree_map_only(Tensor, copy_of, (args, kwargs)) if is_checked else ((), {})
            )
            is_for_fx_only = any(box is self.for_fx_only[target] for target in self.for_fx_only)
            self.called[box.name] = FirstCall(box, args, kwargs, is_for_fx_only)
        with thread_state(tracer=None):  # A box inside a box is part of it.
            result = run()
        self.called[box.name].returns_no_tensor = not tensors_of(result)
        return result


def _unlowered_leaves(model: nn.Module) -> Iterator[nn.Module]:
    """The leaves of a traced model that are no boxes."""
    calls = (node for node in all_nodes(model) if node.op == "call_module")
    leaves = (fetch_target(node) for node in calls if is_selected(node, OPAQUE))
    return (leaf for leaf in leaves if box_of(leaf) is None)


# Check a registered backward against finite differences, with PyTorch's `gradcheck`.


class CannotCheck(Exception):
    """There is no safe way to take finite differences. The message is the reason."""


def wrong_gradient(call: FirstCall) -> str:
    """What is wrong with the box's gradient at its first call, or ``""``."""
    with (
        without_warnings(),
        torch.enable_grad(),
        dry_run(call.box, call.box.backward, call.args, call.kwargs),
    ):
        signature, operands = signature_of(call.box, call.args, call.kwargs)
        if all(operands[index].is_cpu for index in signature.tensors):
            return _in_best_precision(signature, operands)
        # A step may leave the body's domain, and a kernel that rejects it can end the process.
        for index in signature.tensors:
            operands[index] = operands[index].cpu()
        try:
            return MadeUpRuns(()).call(lambda: _in_best_precision(signature, operands))
        except Exception as error:
            reason = f"Finite differences are taken on the CPU, where it fails: {error}"
            raise CannotCheck(reason) from error


def _in_best_precision(signature: Signature, operands: Sequence[Any]) -> str:
    try:
        return _first_fault(signature, operands, torch.float64)
    except (RuntimeError, TypeError, ValueError):  # The body may be written for float32 alone.
        return _first_fault(signature, operands, torch.float32)


def _first_fault(signature: Signature, operands: Sequence[Any], dtype: torch.dtype) -> str:
    floating = [index for index in signature.tensors if operands[index].is_floating_point()]
    values = [v.detach().to(dtype) if i in floating else v for i, v in enumerate(operands)]
    generators = RandomState(())

    def results(index: int, operand: Tensor) -> list[Tensor]:
        """Of a run on copies, always with the same random numbers."""
        generators.restore()
        copies = tree_map_only(
            Tensor, torch.clone, [*values[:index], operand, *values[index + 1 :]]
        )
        return [r for r in tensors_of(call_eagerly(signature, copies)) if r.is_floating_point()]

    for index in sorted(set(floating).difference(signature.form.buffer_slots())):
        function, point = functools.partial(results, index), values[index].clone().requires_grad_()
        outputs = function(point)
        grads = outputs and torch.autograd.grad(
            [y.sum() for y in outputs], point, allow_unused=True
        )
        if not outputs or (grads[0] is None and not operands[index].requires_grad):
            continue
        is_double = all(tensor.dtype is torch.float64 for tensor in (point, *outputs))
        step, share = (1e-6, 1e-4) if is_double else (1e-2, 3e-2)
        options: dict[str, Any] = {"eps": step, "atol": step, "rtol": share, "nondet_tol": step}
        if not gradcheck(
            function,
            point,
            fast_mode=True,
            raise_exception=False,
            check_undefined_grad=False,
            **options,
        ):
            return (
                f"For {signature.form.names[index]}, register_backward gives another slope than "
                "finite differences do. Correct it, unless it differs on purpose, as a "
                "straight-through estimator does."
            )
    return ""
