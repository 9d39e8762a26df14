"""Call a ``symbolic`` under the TorchScript exporter, the only source of a real graph context.

That exporter calls the ``symbolic`` of each ``autograd.Function`` that it has traced. So a box's
call is traced as a Function made on the spot, whose forward returns example results as constants.
This serves both ``to_onnx`` and a user's own ``torch.onnx.export(dynamo=False)``.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from fxkit._boxes.box import Box
from fxkit._compat.dispatch import tree_leaves, tree_map_only
from fxkit._compat.export.onnx import outside_jit_trace
from fxkit._errors import FxkitError
from fxkit._objects.functions import signature_of_function
from fxkit._objects.structure import tensors_in

#: Takes a graph context and a value for each tensor argument, and gives the result's values.
FlatSymbolic = Callable[..., Any]


def call_with_symbolic(box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a box under ``torch.jit.trace`` so that the exporter puts its symbolic in its place."""
    if not torch.onnx.is_in_onnx_export():
        return box.run(*args, **kwargs)
    with outside_jit_trace(), torch.no_grad():
        result = box.run(*args, **kwargs)
    call = SymbolicCall(box, args, kwargs)
    outputs = apply_symbolic(call.name, call.emit, call.tensors, call.result_tensors(result))
    return with_tensors(result, outputs)


def with_tensors(tree: Any, replacements: Sequence[Any]) -> Any:
    """A copy of ``tree`` whose tensors are the replacements, in order."""
    remaining = iter(replacements)
    return tree_map_only(torch.Tensor, lambda _: next(remaining), tree)


class SymbolicCall:
    """One call of a box that has a symbolic, as a function of its tensors alone."""

    def __init__(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.box: Box[..., Any] = box
        self.name: str = box.name
        self.arguments = args, kwargs
        self.tensors = tensors_in(self.arguments)

    def run(self, *tensors: torch.Tensor) -> Any:
        """Call the forward with other tensors."""
        args, kwargs = with_tensors(self.arguments, tensors)
        return self.box.run(*args, **kwargs)

    def emit(self, g: Any, *values: Any) -> Any:
        """Call the symbolic, with values of the graph in place of the tensors."""
        symbolic: Any = self.box.onnx
        args, kwargs = _spelled_out(self.box.body, symbolic, *with_tensors(self.arguments, values))
        if self.box.is_module:
            return symbolic(args[0], g, *args[1:], **kwargs)
        return symbolic(g, *args, **kwargs)

    def result_tensors(self, result: Any) -> list[torch.Tensor]:
        """The tensors of the forward's result, which may hold nothing else but ``None``."""
        for leaf in tree_leaves(result):
            if not isinstance(leaf, torch.Tensor | None):
                raise FxkitError(
                    f"{self.name} returns a {type(leaf).__name__}, but its symbolic can only stand "
                    "for tensors. Return a tensor instead."
                )
        return tensors_in(result)


def _spelled_out(
    body: Callable[..., Any],
    symbolic: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by position, as ``parse_args`` needs, with the defaults if they are wanted."""
    # A built-in has no signature, and a symbolic need not name the arguments that have defaults.
    with contextlib.suppress(TypeError, ValueError):
        bound = signature_of_function(body).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
        bound.apply_defaults()
        signature_of_function(symbolic).bind("g", *bound.args, **bound.kwargs)
        args, kwargs = bound.args, bound.kwargs
    return args, kwargs


def apply_symbolic(
    name: str,
    emit: FlatSymbolic,
    inputs: Sequence[torch.Tensor],
    examples: Sequence[torch.Tensor],
    on_results: Callable[[list[Any]], None] = lambda values: None,
) -> tuple[torch.Tensor, ...]:
    """Trace one call that gives ``examples`` now, and ``emit``'s nodes in the exported graph."""

    class Symbolic(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
            with outside_jit_trace():
                constants = [example.detach() for example in examples]
            return tuple(constant.clone() for constant in constants)

        @staticmethod
        def symbolic(g: Any, *values: Any) -> Any:
            _accept_tensors(g)
            results = [v for v in tree_leaves(emit(g, *values)) if v is not None]
            are_values = all(isinstance(value, torch.Value) for value in results)
            if len(results) != len(examples) or not are_values:
                raise FxkitError(
                    f"{name} returns {len(examples)} tensor(s), so its symbolic must return as "
                    f"many values of the graph, not {results}. g.op(..., outputs=n) gives several."
                )
            results = [_typed_like(g, *pair, name) for pair in zip(results, examples, strict=True)]
            on_results(results)
            return results[0] if len(results) == 1 else tuple(results)

    return Symbolic.apply(*inputs)


def _accept_tensors(g: Any) -> None:
    """Let ``g.op`` take a module's weight as an input. By itself it takes only single numbers."""
    op = g.op

    def op_with_constants(kind: str, *inputs: Any, **attributes: Any) -> Any:
        values = [op("Constant", value_t=x.detach()) if torch.is_tensor(x) else x for x in inputs]
        return op(kind, *values, **tree_map_only(torch.Tensor, torch.detach, attributes))

    g.op = op_with_constants


def _typed_like(g: Any, value: Any, example: torch.Tensor, name: str) -> Any:
    """The value with the dtype and the rank of the forward's result, but none of its sizes."""
    sizes = value.type().varyingSizes()
    if sizes is not None and len(sizes) != example.ndim:
        raise FxkitError(
            f"{name} returns a tensor with {example.ndim} dimension(s), but its symbolic gives one "
            f"with {len(sizes)}. Make the two agree."
        )
    if value.type().dtype() not in (None, example.dtype):
        value = g.op("CastLike", value, example.new_zeros(()))
    if sizes is None:
        value.setType(value.type().with_sizes([None] * example.ndim))
    return value.setType(value.type().with_dtype(example.dtype))
