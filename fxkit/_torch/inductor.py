"""Compile the inside of a box with Inductor, and find the two functions that it made."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._torch.dispatch import grad_mode

#: If any of these is set, or is no longer there, AOTAutograd has more to do than to make two calls.
_EXTRAS = (
    *(
        "num_outputs_aliased",
        "num_mutated_inp_runtime_indices",
        "num_mutated_graph_handled_indices",
    ),
    *("tokens", "num_backward_tokens", "is_rng_op_functionalized", "num_graphsafe_rng_states"),
    *("num_opaque_objects_saved_for_bw", "grad_enabled_mutation"),
)


def compile_body(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Inductor for the inside of a box.

    Donated buffers would forbid ``retain_graph=True``, and Inductor's own random numbers would not
    come again when the body is recomputed.
    """
    from torch._inductor.compile_fx import compile_fx

    with torch._functorch.config.patch(donated_buffer=False):
        compiled: Any = compile_fx(module, inputs, config_patches={"fallback_random": True})
    return compiled  # type: ignore[no-any-return]


class Halves:
    """The forward and the backward function of a graph with one result, without autograd."""

    def __init__(self, function: Any) -> None:
        self._function, facts = function, function.metadata
        self._tensors = facts.tensors_saved_for_backwards_slice
        self._sizes = facts.symints_saved_for_backwards_slice

    @classmethod
    def behind(cls, result: Tensor, argument_count: int) -> Halves | None:
        """Those that made ``result``, if calling them is all that its autograd node does."""
        function: Any = getattr(result.grad_fn, "_forward_cls", None)
        facts: Any = getattr(function, "metadata", None)
        if any(getattr(facts, name, True) for name in _EXTRAS) or function.maybe_subclass_metadata:
            return None
        if result.is_complex() or facts.num_forward != 1 or len(facts.input_info) != argument_count:
            return None
        wanted = facts.subclass_tangent_meta[0].memory_format
        dense = torch.empty(result.shape, device="meta").stride()
        is_dense = (
            wanted.memory_format is torch.contiguous_format or tuple(wanted.stride or ()) == dense
        )
        return cls(function) if is_dense else None

    def are_ready(self) -> bool:
        """The backward function is compiled when it is first needed."""
        return self._function.compiled_bw is not None

    def forward(self, args: Sequence[Any]) -> tuple[Tensor, Sequence[Any], Sequence[Tensor]]:
        """The result, and the sizes and tensors that ``backward`` takes before the gradient."""
        with grad_mode(False):
            results = self._function.compiled_fw(list(args))
        return results[0], results[self._sizes], results[self._tensors]

    def backward(self, args: list[Any]) -> Sequence[Tensor | None]:
        """A gradient for each argument of ``forward``. It empties ``args``, to free them early."""
        return self._function.compiled_bw(args)  # type: ignore[no-any-return]
