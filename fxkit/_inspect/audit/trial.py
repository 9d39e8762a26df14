"""Run a model, or a capture of it, without a lasting effect, and compare what comes out."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fxkit._compat.dispatch import tree_leaves, tree_map_only
from fxkit._errors import without_warnings
from fxkit._graph.module import module_of
from fxkit._objects.dry_run import DryRun, dry_run
from fxkit._objects.equality import difference, largest_magnitude
from fxkit._objects.isolation import RandomState
from fxkit._objects.structure import attributes_of, tensors_in
from fxkit._objects.thread import thread_state

T = TypeVar("T")
#: Tensors by what they are, such as "result 0" or "the gradient of linear.weight".
Outcome = dict[str, Tensor | None]
Example = tuple[tuple[Any, ...], dict[str, Any]]


class Trial:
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
