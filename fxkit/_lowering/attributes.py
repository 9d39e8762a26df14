"""The constants of a box's call, by name: what a backend needs to choose and set up a kernel.

Whatever the stage, the node is first turned back into the user's call, with ``fx.Node``s where the
graph supplies a value. Every argument or setting that holds no node and no tensor is an attribute.
"""

from __future__ import annotations

import inspect
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list
from torch.fx.operator_schemas import get_signature_for_torch_op

from fxkit._boxes.stand_ins import unmarked
from fxkit._boxes.targets import Apply, box_of, call_own_forward
from fxkit._compat.modules import own_attributes
from fxkit._errors import FxkitError, check_node
from fxkit._graph.tags import OPAQUE, tags
from fxkit._lowering.calls import fetch_target, operator_call
from fxkit._operators.changes import Placeholder
from fxkit._operators.definition import Definition
from fxkit._operators.signature import call_module
from fxkit._state.functions import signature_of_function
from fxkit._state.walk import walk

Named = Iterator[tuple[str, Any]]


def attributes(node: fx.Node) -> dict[str, Any]:
    """The constants of a box's or a leaf's call, at any stage and for a backward node too.

    They are the arguments that are no tensors, by parameter name and with their defaults, and for
    a module its public settings, with dots for those of its children. A number that the graph
    computes, such as a dynamic size, is an operand and so no attribute.

    Example:
        >>> model = nn.Sequential(fxkit.wrap(nn.LayerNorm(2, eps=0.5)))
        >>> program = torch.export.export(model, (torch.ones(2),))
        >>> [fxkit.attributes(node)["eps"] for node in program.graph.nodes if fxkit.box_of(node)]
        [0.5]
    """
    check_node("attributes", node)
    module, function, args, kwargs = _users_call(node)
    found = {} if module is None else dict(_settings(module))
    for name, value in _named_arguments(function, args, kwargs):
        if isinstance(value, nn.Module):
            found.update(_settings(value, f"{name}."))
        elif _is_constant(value):
            found[name] = value
    return {name: _with_plain_containers(value) for name, value in found.items()}


def _users_call(
    node: fx.Node,
) -> tuple[nn.Module | None, Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """The module if there is one, the function that takes the arguments, and the arguments."""
    box: Definition | None = box_of(node)
    if call := operator_call(node):
        operands = fx.map_arg(call.operands, _fetched_if_constant)
        # A backward operator gets `None` for the tensors that it does not need.
        args, kwargs = call.operator.arguments([node if v is None else v for v in operands])
    elif node.op.startswith("call_") and (box is not None or OPAQUE in tags(node)):
        args, kwargs = fx.map_arg((node.args, dict(node.kwargs)), _fetched_if_constant)
        if node.op == "call_module":
            leaf = fetch_target(node)
            return leaf, _bound_forward(leaf), args, kwargs
        if isinstance(node.target, types.MethodType) and box is not None:
            args = (node.target.__self__, *args)
    else:
        raise FxkitError(
            f"The node {node.name} calls no box, so it has no attributes. "
            "Test with fxkit.box_of(node) first."
        )

    function: Any = node.target if box is None else box.body
    if box is not None and box.is_module:
        module, args = args[0], args[1:]
        if function in (call_module, call_own_forward):
            return module, _bound_forward(module), args, kwargs
        return module, types.MethodType(function, module), args, kwargs
    if isinstance(function, Apply):
        function = _forward_without_context(function.kind)
    return None, function, args, kwargs


def _fetched_if_constant(node: fx.Node) -> Any:
    """A module or a ``training`` flag that the graph reads by name is known, unlike a tensor."""
    if node.op != "get_attr" or node.graph.owning_module is None:
        return node
    value = fetch_target(node)
    return node if isinstance(value, Tensor) else value


def _bound_forward(module: nn.Module) -> Callable[..., Any]:
    return types.MethodType(unmarked(type(module).forward), module)


def _forward_without_context(kind: Any) -> Callable[..., Any]:
    """The ``forward`` of an ``autograd.Function``, with the parameters of its ``apply``."""
    takes_context = kind.setup_context is torch.autograd.Function.setup_context
    return types.MethodType(kind.forward, kind) if takes_context else kind.forward


def _named_arguments(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Named:
    """Each argument and each default, after the name of its parameter."""
    for signature in _signatures(function):
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError:  # It is another overload of a built-in.
            continue
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                yield from value.items()
            elif kind is inspect.Parameter.VAR_POSITIONAL:
                yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
            else:
                yield name, value
        return
    yield from ((f"args[{index}]", value) for index, value in enumerate(args))
    yield from kwargs.items()


def _signatures(function: Any) -> list[inspect.Signature]:
    """A built-in has no signature of its own, but one for each overload of its ATen operator."""
    try:
        return [signature_of_function(function)]
    except (TypeError, ValueError):
        return list(get_signature_for_torch_op(function) or ())


def _settings(root: nn.Module, prefix: str = "") -> Named:
    """The public attributes of a module and its children. A child's mode only if it differs."""
    for path, module in root.named_modules(remove_duplicate=False):
        start = f"{prefix}{path}." if path else prefix
        for name, value in own_attributes(module).items():
            if not name.startswith("_") and name != "forward" and _is_constant(value):
                yield start + name, value
        if _is_constant(module.training) and (module is root or module.training != root.training):
            yield f"{start}training", module.training


def _is_constant(value: Any) -> bool:
    """Whether the value holds nothing that the graph supplies, and is complete.

    An operator is given only its own layer of a cache, and has placeholders for the others.
    """

    def is_supplied(part: object) -> bool:
        return issubclass(type(part), fx.Node | Tensor | nn.Module | Placeholder)

    return not any(map(is_supplied, walk(value, into=lambda part: not is_supplied(part))))


def _with_plain_containers(value: Any) -> Any:
    """FX keeps lists and dicts in immutable subclasses."""
    if type(value) in (list, immutable_list):
        return [_with_plain_containers(item) for item in value]
    if type(value) in (dict, immutable_dict):
        return {key: _with_plain_containers(item) for key, item in value.items()}
    return value
