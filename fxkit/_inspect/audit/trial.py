"""Run a model, or a capture of it, without a lasting effect, and compare what comes out."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._boxes.ops.flatten.tree import attributes_of
from fxkit._compat.dispatch import tree_leaves, tree_map_only
from fxkit._objects.isolation import RandomState, forked_generators, muted
from fxkit._objects.snapshot import preserved

#: Tensors by what they are, such as "result 0" or "the gradient of linear.weight".
Outcome = dict[str, Tensor | None]


class Trial:
    """A model with its example."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model: nn.Module = model if isinstance(model, nn.Module) else _Function(model)
        self._example = args, kwargs
        self._generators = RandomState()

    @contextlib.contextmanager
    def isolated(self) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
        """Gives a copy of the example, and afterwards puts the model back as it was."""
        with (
            preserved(self.model, self._example),
            forked_generators(),
            muted(),
            warnings.catch_warnings(),
            torch.enable_grad(),
        ):
            warnings.simplefilter("ignore")
            yield tree_map_only(Tensor, copy_of, self._example)

    def run(self, function: Callable[..., Any], *, backward: bool) -> Outcome:
        with self.isolated() as (args, kwargs):
            self._generators.restore()
            inputs = {f"input {i}": one for i, one in enumerate(tensors_in((args, kwargs)))}
            trained = inputs | dict(self.model.named_parameters())
            trained = {name: one for name, one in trained.items() if one.requires_grad}
            for tensor in trained.values():
                tensor.grad = None
            results = tensors_in(function(*args, **kwargs))
            outcome: Outcome = {
                f"result {i}": copy_of(one).detach() for i, one in enumerate(results)
            }
            losses = [_loss(one) for one in results if one.requires_grad]
            if backward and losses:
                torch.autograd.backward(losses)
            for name, tensor in trained.items() if backward else ():
                outcome[f"the gradient of {name}"] = tensor.grad
            return outcome


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def copy_of(tensor: Tensor) -> Tensor:
    return tensor.detach().clone().requires_grad_(tensor.requires_grad)


def tensors_in(value: Any) -> list[Tensor]:
    found = []
    for leaf in tree_leaves(value):
        if isinstance(leaf, Tensor):
            found.append(leaf)
        elif hasattr(leaf, "__dataclass_fields__"):
            found += tensors_in(attributes_of(leaf))
    return found


def _loss(tensor: Tensor) -> Tensor:
    """Uneven weights, so that a normalised result still has a gradient."""
    flat = (tensor.real if tensor.is_complex() else tensor).flatten().float()
    return (flat * torch.linspace(0.5, 1.5, len(flat), device=flat.device)).sum()


def difference(expected: Outcome, found: Outcome, about: str = "") -> str:
    """The first of the found tensors whose name has ``about`` and that is not eager's."""
    names = [name for name in found if about in name]
    # A gradient that should be zero is only as exact as the largest ones beside it.
    floor = 0.01 * max((_largest(expected.get(name)) for name in names), default=0.0)
    for name in names:
        want, got = expected.get(name), found[name]
        if want is None or got is None:
            if want is not got:
                return f"{name} is missing {'in eager' if want is None else 'here'}"
            continue
        scale = max(_largest(want), floor)
        precision = max(1e-3, 4 * torch.finfo(want.dtype).eps) if want.is_floating_point() else 0.0
        try:
            torch.testing.assert_close(
                got.to(want.device), want, rtol=precision, atol=precision * scale, equal_nan=True
            )
        except AssertionError as error:
            return f"{name} differs from eager: {' '.join(str(error).split())}"
    return ""


def _largest(tensor: Tensor | None) -> float:
    if tensor is None or not tensor.is_floating_point() or not tensor.numel():
        return 0.0
    return float(tensor.abs().nan_to_num(0, 0, 0).max())
