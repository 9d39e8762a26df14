"""Give the placeholder nodes of an exported model their ONNX functions, or their symbolic's nodes.

This comes last because the exporter's optimizer inlines every function that it finds.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import onnx_ir as ir
import torch
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass, NameFixPass
from torch import Tensor, fx, nn

from fxkit._compat.exporters import empty_example
from fxkit._errors import FxkitError
from fxkit._graph.module import fresh_name
from fxkit._onnx.capture import BOX_KEY, PENDING, CallSite
from fxkit._onnx.checks import MESSAGE_KEY
from fxkit._operators.operator import operands_of

#: The domain of the functions that hold a symbolic's nodes, until they are inlined.
_SPLICED = "fxkit.spliced"
#: A symbolic's tensor with more elements is taken for a weight.
_LARGEST_CONSTANT = 256


def fill_in(model: ir.Model, sites: Sequence[CallSite]) -> None:
    """Replace every placeholder in ``model``."""
    library = _Library(model, [site.build() for site in sites])
    for node in [node for node in _all_nodes(model) if node.domain == PENDING]:
        site = sites[int(node.op_type.removeprefix("call_"))]
        namespace, _, name = site.name.partition("::")
        given = ir.convenience.convert_attributes(site.attributes)
        domain = _SPLICED if site.is_spliced else namespace
        function = library.add(site.build(), domain, name, given)
        node.domain, node.op_type, node.version = function.domain, function.name, None
        node.attributes.update({attribute.name: attribute for attribute in given})
        node.metadata_props[BOX_KEY] = site.name
    InlinePass(lambda function: function.domain == _SPLICED)(model)
    if any(site.is_spliced for site in sites):  # Only an initializer can move to external data.
        LiftConstantsToInitializersPass(size_limit=_LARGEST_CONSTANT)(model)
    for node in _all_nodes(model):
        node.name = node.metadata_props.get(MESSAGE_KEY, node.name)
    _import_used_opsets(model)
    NameFixPass()(model)


def _import_used_opsets(model: ir.Model) -> None:
    """Have the model and each function import the domains of its nodes, and no private one."""
    for owner in (model, *model.functions.values()):
        graph = owner.graph if owner is model else owner
        used = {node.domain for node in ir.traversal.RecursiveGraphIterator(graph)}
        owner.opset_imports.update({domain: model.opset_imports[domain] for domain in used})
        owner.opset_imports.pop(PENDING, None)
        owner.opset_imports.pop(_SPLICED, None)


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in (model.graph, *model.functions.values()):
        yield from ir.traversal.RecursiveGraphIterator(graph)


class _Library:
    """The functions of a model, among which no two are equal."""

    def __init__(self, model: ir.Model, parts: Sequence[ir.Model]) -> None:
        """``parts`` will go into the model. No function may take the name of a node of theirs."""
        self._model = model
        self._reserved = {
            node.op_identifier()
            for part in parts
            for node in _all_nodes(part)
            if node.op_identifier() not in part.functions
        }
        self._by_source: dict[tuple[ir.Model, tuple[str, ...]], ir.Function] = {}
        self._by_contents: dict[tuple[str, str, bytes], ir.Function] = {}

    def add(
        self, source: ir.Model, domain: str, name: str, attributes: Sequence[ir.Attr]
    ) -> ir.Function:
        """The function that does what ``source`` does, and accepts attributes like these.

        The attributes are for whoever replaces the call. The function has their values built in.
        """
        key = source, tuple(attribute.name for attribute in attributes)
        if key not in self._by_source:
            declared = [ir.Attr(attribute.name, attribute.type, None) for attribute in attributes]
            self._by_source[key] = self._add_graph(source.graph, domain, name, declared, source)
        return self._by_source[key]

    def _add_graph(
        self, graph: ir.Graph, domain: str, name: str, declared: list[ir.Attr], source: ir.Model
    ) -> ir.Function:
        """Add a function, after the functions of ``source`` that it calls."""
        graph = graph.clone()
        for node in ir.traversal.RecursiveGraphIterator(graph):
            if inner := source.functions.get(node.op_identifier()):
                box_name = node.metadata_props.get(BOX_KEY, inner.name).rpartition("::")[2]
                accepted = list(inner.attributes.values())
                added = self._add_graph(inner.graph, inner.domain, box_name, accepted, source)
                node.op_type = added.name
        _make_self_contained(graph)
        function = ir.Function(domain, name, graph=graph, attributes=declared)
        key = domain, name, _normalised_contents(function)
        if key not in self._by_contents:
            functions = self._model.functions
            taken = self._reserved.union(functions)
            function.name = fresh_name(name, lambda wanted: (domain, wanted, "") in taken)
            self._import_opsets({**graph.opset_imports, domain: 1}, name)
            functions[function.identifier()] = self._by_contents[key] = function
        return self._by_contents[key]

    def _import_opsets(self, opsets: dict[str, int], name: str) -> None:
        for domain, version in opsets.items():
            if self._model.opset_imports.setdefault(domain, version) != version:
                raise FxkitError(
                    f"{name} came out in opset {version} and the model around it in opset "
                    f"{self._model.opset_imports[domain]}, of the domain {domain!r}. Ask for "
                    "one version, with opset_version or custom_opsets."
                )


def _make_self_contained(graph: ir.Graph) -> None:
    """Turn initializers into nodes, and give each output a node of its own, as a function needs."""
    constants = []
    for value in list(graph.initializers.values()):
        constant = ir.node("Constant", [], {"value": value.const_value})
        del graph.initializers[value.name]
        value.replace_all_uses_with(constant.outputs[0], replace_graph_outputs=True)
        constants.append(constant)
    if constants and len(graph):
        graph.insert_before(graph[0], constants)
    else:
        graph.extend(constants)
    for position, value in enumerate(list(graph.outputs)):
        if value.producer() is None or value in graph.outputs[:position]:
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[position] = copy.outputs[0]


def _normalised_contents(function: ir.Function) -> bytes:
    """Strip the function of what ties it to one call, its names, sizes and lines, and encode it."""
    values = list(function.inputs)
    for number, node in enumerate(ir.traversal.RecursiveGraphIterator(function)):
        node.name = f"node_{number}"
        kept = {
            key: value
            for key, value in node.metadata_props.items()
            if key in (BOX_KEY, MESSAGE_KEY)
        }
        node.metadata_props.clear()
        node.metadata_props.update(kept)
        values += node.outputs
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.TENSOR:
                attribute.value.name = ""
    for number, value in enumerate(values):
        is_input = number < len(function.inputs)
        value.name = f"input_{number}" if is_input else f"value_{number}"
        value.shape = None
        value.metadata_props.clear()
    function.metadata_props.clear()
    return bytes(ir.serde.serialize_function(function).SerializeToString())


# One call of a box's operator, as a module that can be exported by itself.


#: ONNX passes a number as a tensor with no dimensions.
_DTYPES: dict[type, torch.dtype] = {
    **dict.fromkeys((int, torch.SymInt), torch.int64),
    **dict.fromkeys((float, torch.SymFloat), torch.float32),
    **dict.fromkeys((bool, torch.SymBool), torch.bool),
}


def as_tensor(value: Any) -> Tensor:
    """A tensor as it is, and a number as ONNX passes it."""
    if isinstance(value, Tensor):
        return value
    if isinstance(value, tuple | list):  # A shape.
        return torch.stack(list(map(as_tensor, value)))
    return torch.scalar_tensor(value, dtype=_DTYPES[type(value)])


def operand_values(node: fx.Node) -> list[Any]:
    """The fake value or the constant of each operand of an exported node."""
    return list(fx.map_arg(operands_of(node), lambda given: given.meta["val"]))


class BodyModule(nn.Module):
    """Takes and returns tensors only. An operand that is a constant is part of the body."""

    def __init__(self, body: Callable[..., Any], node: fx.Node) -> None:
        super().__init__()
        self.eval()
        self._body, self._operands = body, operand_values(node)
        #: The operands that are inputs.
        self._positions = [i for i, arg in enumerate(operands_of(node)) if isinstance(arg, fx.Node)]

    def forward(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        operands = list(self._operands)
        for position, tensor in zip(self._positions, inputs, strict=True):
            is_tensor = isinstance(operands[position], Tensor)
            operands[position] = tensor if is_tensor else tensor.item()
        results = self._body(*operands)
        return tuple(map(as_tensor, results if isinstance(results, tuple) else (results,)))

    def example(self) -> tuple[list[Tensor], list[dict[int, Any]]]:
        """Inputs to export with, whose values nothing reads, and which of their sizes vary."""
        inputs, shapes = [], []
        for position in self._positions:
            operand = self._operands[position]
            if not isinstance(operand, Tensor):
                operand = torch.zeros((), dtype=_DTYPES[type(operand)])
            inputs.append(empty_example(operand))
            varying = [dim for dim, size in enumerate(operand.shape) if not isinstance(size, int)]
            shapes.append(dict.fromkeys(varying, torch.export.Dim.DYNAMIC))
        return inputs, shapes

    def key(self) -> str:
        """Equal for the calls of one operator that give the same function."""
        return repr([(v.shape, v.dtype) if isinstance(v, Tensor) else v for v in self._operands])
