"""Give the placeholder nodes of an exported model their ONNX functions, or their symbolic's nodes.

This comes last because the exporter's optimizer inlines every function that it finds.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from fxkit._errors import FxkitError
from fxkit._onnx import BOX_KEY

#: The domain of a placeholder. Its type is its own number, so that no two are ever merged.
PENDING = "fxkit.pending"
_SPLICED = "fxkit.spliced"


class Site(NamedTuple):
    """One call of a box."""

    name: str
    #: Makes a model that does what the call does. Equal calls may give the same object.
    build: Callable[[], ir.Model]
    #: Whether the model's nodes take the place of the call.
    spliced: bool


def fill_in(model: ir.Model, sites: Sequence[Site]) -> None:
    """Replace every placeholder in ``model``."""
    library = _Library(model)
    for node in [node for node in _all_nodes(model) if node.domain == PENDING]:
        site = sites[int(node.op_type.removeprefix("call_"))]
        domain, _, name = site.name.partition("::")
        function = library.add(site.build(), _SPLICED if site.spliced else domain, name)
        node.domain, node.op_type, node.version = function.domain, function.name, None
        node.metadata_props[BOX_KEY] = site.name
    InlinePass(lambda function: function.domain == _SPLICED)(model)

    for owner in (model, *model.functions.values()):
        graph = owner.graph if owner is model else owner
        used = {node.domain for node in ir.traversal.RecursiveGraphIterator(graph)}
        owner.opset_imports.update({domain: model.opset_imports[domain] for domain in used})
        owner.opset_imports.pop(PENDING, None)
        owner.opset_imports.pop(_SPLICED, None)
    NameFixPass()(model)


def _all_nodes(model: ir.Model) -> Iterator[ir.Node]:
    for graph in (model.graph, *model.functions.values()):
        yield from ir.traversal.RecursiveGraphIterator(graph)


class _Library:
    """The functions of a model, among which no two are equal."""

    def __init__(self, model: ir.Model) -> None:
        self._model = model
        self._by_source: dict[ir.Model, ir.Function] = {}
        self._by_contents: dict[tuple[str, str, bytes], ir.Function] = {}

    def add(self, source: ir.Model, domain: str, name: str) -> ir.Function:
        if source not in self._by_source:
            self._by_source[source] = self._add_graph(source.graph, domain, name, source)
        return self._by_source[source]

    def _add_graph(self, graph: ir.Graph, domain: str, name: str, source: ir.Model) -> ir.Function:
        graph = graph.clone()
        for node in ir.traversal.RecursiveGraphIterator(graph):
            if inner := source.functions.get(node.op_identifier()):
                box_name = node.metadata_props.get(BOX_KEY, inner.name).rpartition("::")[2]
                node.op_type = self._add_graph(inner.graph, inner.domain, box_name, source).name
        _make_self_contained(graph)
        function = ir.Function(domain, name, graph=graph, attributes=())
        key = (domain, name, _contents(function))
        if key not in self._by_contents:
            names = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(1)))
            function.name = next(n for n in names if (domain, n, "") not in self._model.functions)
            self._import_opsets({**graph.opset_imports, domain: 1}, name)
            self._model.functions[function.identifier()] = self._by_contents[key] = function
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
    """A function has no initializers, and returns only what its own nodes give."""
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


def _contents(function: ir.Function) -> bytes:
    """The function without what ties it to one call: names, sizes and lines of source."""
    values = list(function.inputs)
    for number, node in enumerate(ir.traversal.RecursiveGraphIterator(function)):
        node.name = f"node_{number}"
        kept = {key: value for key, value in node.metadata_props.items() if key == BOX_KEY}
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
