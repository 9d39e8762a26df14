"""How a call of the model maps to a call of its graphs, and the guards on that call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import Constant, Container, Dictionary, Tree, Unsupported
from fxkit._boxes.ops.infer.metadata import Autocast, Order, current_autocast, layout_of, with_order
from fxkit._compat.dispatch import overlap
from fxkit._errors import FxkitError, GuardError, explaining
from fxkit._objects.functions import names_of_positions, signature_of_function


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and then the buffers, in the order in which the graphs take them."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def traits_of(tensor: Tensor) -> tuple[Any, ...]:
    """What the graphs assume of a parameter or a buffer."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class FlatInputs(NamedTuple):
    """The arguments of a call, taken apart."""

    #: Builds ``(args, kwargs)`` from the tensors.
    tree: Tree
    tensors: list[Tensor]
    names: list[str]


def flatten_inputs(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> FlatInputs:
    """Take a call of the model apart. It does not matter which arguments are given by keyword."""
    with (
        explaining(FxkitError, "The arguments do not fit the model"),
        contextlib.suppress(ValueError),
    ):
        bound = signature_of_function(getattr(model, "forward", model)).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs  # A built-in has no signature to do this by.
    names = names_of_positions(model, len(args))
    flattener = CallFlattener()
    try:
        positional = tuple(flattener.flatten(arg, (None,), names[i]) for i, arg in enumerate(args))
        named = {name: flattener.flatten(kwargs[name], (None,), name) for name in sorted(kwargs)}
    except Unsupported as error:
        raise FxkitError(
            f"No graph can take the argument {error}. Pass tensors, immutable objects and pytrees "
            "of those."
        ) from None
    keywords = Dictionary(dict, tuple(map(Constant, named)), tuple(named.values()))
    tree = Container(tuple, (Container(tuple, positional), keywords))
    return FlatInputs(tree, flattener.leaves, flattener.names)


class InputLayout(NamedTuple):
    """What the graphs assume of an input tensor, besides its sizes."""

    kind: tuple[torch.dtype, torch.device, int]
    order: Order

    @classmethod
    def of(cls, tensor: Tensor) -> InputLayout:
        return cls((tensor.dtype, tensor.device, tensor.ndim), layout_of(tensor)[0])


@dataclass
class CallingConvention:
    """What the graphs were traced for. An index counts the state first, and then the inputs."""

    model: Callable[..., Any]
    module: nn.Module
    #: The ``traits_of`` each parameter and buffer, and the ``training`` flag of each submodule.
    state: dict[str, tuple[Any, ...]]
    modes: list[bool]
    autocast: Autocast
    inputs: Tree
    layouts: list[InputLayout]
    sizes_fit: Callable[[Sequence[Tensor]], bool]
    result: Tree
    result_count: int
    #: The indices of the tensors whose new values forward returns after the results.
    written: list[int]
    #: The indices of the tensors whose gradients backward returns.
    gradients: list[int]

    def tensors_for(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The model's state and inputs: as they are, and laid out as the graphs want them.

        Raises:
            GuardError: The graphs do not hold for this call.
        """
        state = state_of(self.module)
        given = flatten_inputs(self.model, args, kwargs)
        self._check_model(state)
        if given.tree != self.inputs:
            raise _stale("the arguments had another structure, or other constants")
        kinds = [InputLayout.of(tensor).kind for tensor in given.tensors]
        if kinds != [layout.kind for layout in self.layouts]:
            raise _stale("the arguments had other dtypes, devices or ranks")
        dense = list(map(_laid_out, given.tensors, self.layouts))
        if not self.sizes_fit(dense):
            advice = ", with dynamic_shapes= for those that vary"
            raise _stale("the arguments had other sizes", advice)
        originals = [*state.values(), *given.tensors]
        self._check_written_inputs(originals)
        return originals, [*state.values(), *dense]

    def _check_model(self, state: dict[str, Tensor]) -> None:
        if {name: traits_of(tensor) for name, tensor in state.items()} != self.state:
            raise _stale("the model's parameters or buffers had other shapes, types or flags")
        if [child.training for child in self.module.modules()] != self.modes:
            raise _stale("the model was in the other of train() and eval()")
        if current_autocast() not in ((), self.autocast):
            raise _stale("autocast was off, or had another dtype")

    def _check_written_inputs(self, tensors: list[Tensor]) -> None:
        for index in self.written:
            others = (tensor for at, tensor in enumerate(tensors) if at != index)
            is_input = index >= len(self.state)
            if is_input and any(_share_elements(tensors[index], other) for other in others):
                raise GuardError(
                    "The model writes to an argument that shares its memory with another, which "
                    "its graphs would not see. Pass a clone."
                )


def _laid_out(tensor: Tensor, layout: InputLayout) -> Tensor:
    tensor = with_order(tensor, layout.order)
    return tensor.clone() if tensor.storage_offset() else tensor


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Two tensors with gaps may be interleaved and share nothing, as a matrix's columns are."""
    is_either_dense = layout_of(first)[1] or layout_of(second)[1]
    return overlap(first, second) and (is_either_dense or first.data_ptr() == second.data_ptr())


def _stale(reason: str, advice: str = "") -> GuardError:
    return GuardError(f"When these graphs were traced, {reason}. Call aot_graphs again{advice}.")
