"""The result of ``aot_graphs``, and how it takes a training step."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.ops.flatten.state import CallFlattener
from fxkit._boxes.ops.flatten.tree import (
    Constant,
    Container,
    Dictionary,
    Tree,
    UnflattenContext,
    Unsupported,
)
from fxkit._boxes.ops.infer.metadata import Autocast, current_autocast, layout_of
from fxkit._boxes.ops.run.forward import with_order
from fxkit._compat.dispatch import has_gradient_hooks, overlap, storage_id
from fxkit._errors import FxkitError, GuardError
from fxkit._late_bound import late_bound


def state_of(module: nn.Module) -> dict[str, Tensor]:
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def flatten_inputs(
    model: Any, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Tree, list[Tensor], list[str]]:
    """The tree of ``(args, kwargs)``, its tensors and their names."""
    names = [f"args[{index}]" for index in range(len(args))]
    try:
        signature = inspect.signature(model.forward if isinstance(model, nn.Module) else model)
    except ValueError:  # A built-in has none.
        pass
    else:
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            raise FxkitError(f"The arguments do not fit the model: {error}.") from None
        args, kwargs = bound.args, bound.kwargs
        kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        known = [name for name, one in signature.parameters.items() if one.kind in kinds]
        names = [known[i] if i < len(known) else f"args[{i}]" for i in range(len(args))]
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
    return (
        Container(tuple, (Container(tuple, positional), keywords)),
        flattener.leaves,
        flattener.names,
    )


@dataclass
class Calling:
    """How a call of the model maps to a call of its graphs, and what they were traced for."""

    model: Any
    module: nn.Module
    state: dict[str, tuple[Any, ...]]
    modes: list[bool]
    autocast: Autocast
    inputs: Tree
    layouts: list[tuple[Any, ...]]
    sizes_fit: Callable[[Sequence[Tensor]], bool]
    result: Tree
    result_count: int
    #: The inputs whose new values forward returns after the results.
    written: list[int]
    #: The inputs whose gradients backward returns.
    gradients: list[int]

    def tensors(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The model's state and input, as they are and as the graphs want them."""
        state = state_of(self.module)
        tree, given, _ = flatten_inputs(self.model, args, kwargs)
        now = {name: (t.shape, t.dtype, t.device, t.requires_grad) for name, t in state.items()}
        if now != self.state:
            raise _stale("the model's parameters or buffers had other shapes, types or flags")
        if [one.training for one in self.module.modules()] != self.modes:
            raise _stale("the model was in the other of train() and eval()")
        if current_autocast() not in ((), self.autocast):
            raise _stale("autocast was off, or had another dtype")
        if tree != self.inputs:
            raise _stale("the arguments had another structure, or other constants")
        if [(one.dtype, one.device, one.ndim) for one in given] != [
            one[:3] for one in self.layouts
        ]:
            raise _stale("the arguments had other dtypes, devices or ranks")
        dense = [
            with_order(one, layout[3]) for one, layout in zip(given, self.layouts, strict=True)
        ]
        dense = [one.clone() if one.storage_offset() else one for one in dense]
        if not self.sizes_fit(dense):
            raise _stale(
                "the arguments had other sizes", ", with dynamic_shapes= for those that vary"
            )
        tensors = [*state.values(), *given]
        for written in (index for index in self.written if index >= len(state)):
            if sum(_share_elements(tensors[written], other) for other in tensors) > 1:
                raise GuardError(
                    "The model writes to an argument that shares its memory with another, which "
                    "its graphs would not see. Pass a clone."
                )
        return tensors, [*state.values(), *dense]


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Tensors with gaps may be interleaved, as the columns of one matrix are."""
    return overlap(first, second) and (
        first.data_ptr() == second.data_ptr() or layout_of(first)[1] or layout_of(second)[1]
    )


def _stale(reason: str, advice: str = "") -> GuardError:
    return GuardError(f"When these graphs were traced, {reason}. Call aot_graphs again{advice}.")


def _with_own_memory(gradient: Any, taken: set[int]) -> Any:
    """Optimizers and clipping write to gradients, and backward may give two of them one tensor."""
    if not isinstance(gradient, Tensor) or gradient.layout is not torch.strided:
        return gradient
    if storage_id(gradient) in taken or not layout_of(gradient)[1]:
        return gradient.clone()
    taken.add(storage_id(gradient))
    return gradient


def _through_hooks(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    if gradient is None or not has_gradient_hooks(parameter):
        return gradient
    return torch.autograd.grad(parameter, parameter, gradient)[0]


@dataclass(eq=False, repr=False)
class AotGraphs:
    """The graphs of one training step. Edit them freely: :meth:`step` runs them as they are.

    Attributes:
        joint: Takes parameters, buffers and input tensors, in that order. Returns the results, the
            new values of what was written to, and the gradients.
        forward: Takes the same. Returns the results, the new values, and what backward needs.
        backward: Takes those last values and returns the gradients.
        saved: The names that those values have in both graphs.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 1))
        >>> graphs = fxkit.aot_graphs(model, (torch.ones(2),))
        >>> isinstance(graphs, fxkit.AotGraphs), graphs.gradient_names
        (True, ['0.weight', '0.bias'])
    """

    joint: fx.GraphModule
    forward: fx.GraphModule
    backward: fx.GraphModule
    saved: list[str]
    _calling: Calling = field(repr=False)

    @property
    def gradient_names(self) -> list[str]:
        """The parameter or input that each result of ``backward`` is the gradient of."""
        inputs = self.joint.graph.find_nodes(op="placeholder")
        return [inputs[index].meta["fxkit_input"][1] for index in self._calling.gradients]

    def step(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
        """Run forward and backward, and update buffers as eager would. No ``.grad`` is touched.

        Returns:
            The model's output, and the gradient of each trainable parameter by name. That is
            ``None`` for one that the loss does not depend on.

        Example:
            >>> model = nn.Sequential(nn.Linear(2, 1, bias=False))
            >>> _, gradients = fxkit.aot_graphs(model, (torch.ones(2),)).step(torch.full((2,), 3.0))
            >>> gradients
            {'0.weight': tensor([[3., 3.]])}
        """
        calling = self._calling
        first_saved = calling.result_count + len(calling.written)
        with torch.no_grad():
            originals, tensors = calling.tensors(args, kwargs)
            # The graphs have their casts in them already.
            with torch.autocast(tensors[0].device.type if tensors else "cpu", enabled=False):
                values = self.forward(*tensors)
                gradients = self.backward(*values[first_saved:])
            # Backward may read the old values, and a result or a new value may be a view of one.
            values = [
                value.clone() if calling.written and isinstance(value, Tensor) else value
                for value in values[:first_saved]
            ]
            taken = {storage_id(one) for one in (*tensors, *values) if isinstance(one, Tensor)}
            gradients = [_with_own_memory(one, taken) for one in gradients]
            for index, value in zip(calling.written, values[calling.result_count :], strict=True):
                originals[index].copy_(value)
        found = dict(zip(calling.gradients, gradients, strict=True))
        by_name = {
            name: _through_hooks(one, found.get(index))
            for index, (name, one) in enumerate(calling.module.named_parameters())
            if one.requires_grad
        }
        return calling.result.build(UnflattenContext(values[: calling.result_count])), by_name

    def __repr__(self) -> str:
        sizes = (len(part.graph.nodes) for part in (self.forward, self.backward))
        return "AotGraphs(forward: {} nodes, backward: {} nodes)".format(*sizes)

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        bundle: dict[str, str] = late_bound("mimebundle")(self)
        return bundle
