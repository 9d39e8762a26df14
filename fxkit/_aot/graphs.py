"""The result of ``aot_graphs``, and how it takes a training step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._aot.calling import CallingConvention
from fxkit._aot.split import INPUT_LABEL
from fxkit._boxes.ops.flatten.tree import UnflattenContext
from fxkit._boxes.ops.infer.metadata import layout_of
from fxkit._compat.dispatch import has_gradient_hooks, storage_id, tree_map_only
from fxkit._late_bound import late_bound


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
    _convention: CallingConvention = field(repr=False)

    @property
    def gradient_names(self) -> list[str]:
        """The parameter or input that each result of ``backward`` is the gradient of."""
        inputs = self.joint.graph.find_nodes(op="placeholder")
        return [inputs[index].meta[INPUT_LABEL][1] for index in self._convention.gradients]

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
        convention = self._convention
        with torch.no_grad():
            originals, inputs = convention.tensors_for(args, kwargs)
            values, gradients = self._run_graphs(inputs)
            results, new_values = (
                values[: convention.result_count],
                values[convention.result_count :],
            )
            for index, value in zip(convention.written, new_values, strict=True):
                originals[index].copy_(value)
        by_index = dict(zip(convention.gradients, gradients, strict=True))
        by_name = {
            name: _through_hooks(parameter, by_index.get(index))
            for index, (name, parameter) in enumerate(convention.module.named_parameters())
            if parameter.requires_grad
        }
        return convention.result.build(UnflattenContext(results)), by_name

    def _run_graphs(self, inputs: list[Tensor]) -> tuple[list[Any], list[Any]]:
        """The results followed by the new values, and the gradients."""
        convention = self._convention
        first_saved = convention.result_count + len(convention.written)
        # The graphs have their casts in them already.
        with torch.autocast(inputs[0].device.type if inputs else "cpu", enabled=False):
            returned = self.forward(*inputs)
            gradients = self.backward(*returned[first_saved:])
        values = list(returned[:first_saved])
        if convention.written:  # One of them may be a view of a tensor that is about to be written.
            values = tree_map_only(Tensor, torch.clone, values)
        taken = {storage_id(value) for value in (*inputs, *values) if isinstance(value, Tensor)}
        return values, [_with_own_memory(gradient, taken) for gradient in gradients]

    def __repr__(self) -> str:
        forward, backward = len(self.forward.graph.nodes), len(self.backward.graph.nodes)
        return f"AotGraphs(forward: {forward} nodes, backward: {backward} nodes)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return late_bound("mimebundle")(self)


def _with_own_memory(gradient: Any, taken: set[int]) -> Any:
    """Copy a gradient that shares its memory, since optimizers and clipping write to gradients."""
    if not isinstance(gradient, Tensor) or gradient.layout is not torch.strided:
        return gradient
    is_dense = layout_of(gradient)[1]
    if storage_id(gradient) in taken or not is_dense:
        return gradient.clone()
    taken.add(storage_id(gradient))
    return gradient


def _through_hooks(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Apply the parameter's hooks, by differentiating it with respect to itself."""
    if gradient is None or not has_gradient_hooks(parameter):
        return gradient
    return torch.autograd.grad(parameter, parameter, gradient)[0]
