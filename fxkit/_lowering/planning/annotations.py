"""Example values from type annotations, for lowering a graph that was traced without an example.

``def pool(x: Tensor, size: int) -> tuple[Tensor, Tensor]`` tells all that a composite operator's
schema needs. ``list[Tensor]`` does not, since it leaves the length open.
"""

from __future__ import annotations

import typing
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._lowering.calls import fetch_target
from fxkit._objects.functions import signature_of_function

#: Stands for a value whose type nothing gives.
UNKNOWN: Any = object()


class AnnotatedExamples:
    """Finds examples node by node. A result's annotation also serves the nodes that use it."""

    def __init__(self) -> None:
        self._results: dict[fx.Node, Any] = {}

    def examples_for(self, node: fx.Node) -> tuple[dict[fx.Node, Any], Any]:
        """An example or ``UNKNOWN`` for each input that is no attribute, and for the result."""
        annotations = _annotations_of(node)
        inputs = {
            given: self._example_for_input(node, given, annotations)
            for given in node.all_input_nodes
            if given.op != "get_attr"
        }
        self._results[node] = _example_of(annotations.get("return", UNKNOWN))
        return inputs, self._results[node]

    def _example_for_input(
        self, node: fx.Node, given: fx.Node, annotations: dict[str | int, Any]
    ) -> Any:
        arguments: list[Any] = [*enumerate(node.args), *node.kwargs.items()]
        declared = [annotations.get(key) for key, value in arguments if value is given]
        candidates = [
            self._results.get(given, UNKNOWN),
            *map(_example_of, [given.type or UNKNOWN, *declared]),
        ]
        known = (value for value in candidates if value is not UNKNOWN and value is not None)
        return next(known, UNKNOWN)


def _annotations_of(node: fx.Node) -> dict[str | int, Any]:
    """Those of the node's callable, by the name and by the position of each parameter."""
    function: Any = fetch_target(node).forward if node.op == "call_module" else node.target
    try:
        try:
            signature = signature_of_function(function, eval_str=True)
        except (NameError, AttributeError):  # One names a missing type. The others may still do.
            signature = signature_of_function(function)
    except (TypeError, ValueError):  # It is a method's name, or a built-in.
        return {}
    annotations: dict[str | int, Any] = {"return": signature.return_annotation}
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        annotations[name] = annotations[position] = parameter.annotation
    return annotations


def _example_of(annotation: Any) -> Any:
    """A value of the annotated type, if the annotation leaves nothing about its form open."""
    if annotation in (Tensor, nn.Parameter, "Tensor", "torch.Tensor"):
        return torch.empty(0)
    for number in int, float, bool:
        if annotation in (number, number.__name__):
            return number()
    if annotation in (None, type(None), "None"):
        return None
    parts = [_example_of(part) for part in typing.get_args(annotation)]
    is_known = parts and all(part is not UNKNOWN for part in parts)
    return tuple(parts) if typing.get_origin(annotation) is tuple and is_known else UNKNOWN
