"""Run ``torch.onnx.export`` with a placeholder for each call of a box, then fill those in.

PyTorch's exporter has three stages, and fxkit steps in at each:

1. ``torch.export`` runs the model. ``capture.py`` watches that.
2. Before the program is decomposed, the nodes that ONNX cannot hold are removed.
3. Before it is translated, each call of a box becomes a placeholder node with a ``CallSite``.

Afterwards ``functions.fill_in`` replaces the placeholders. The body of a box is exported then, by
the same three stages.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from fxkit._compat import exporters as exporter
from fxkit._compat.shapes import needs_values
from fxkit._errors import FxkitError, last_line, user_line
from fxkit._graph.effects import print_op
from fxkit._graph.module import copy_graphs, graph_modules, module_of, program_like
from fxkit._lowering.attributes import attributes
from fxkit._lowering.bodies import python_body
from fxkit._onnx.capture import LINE, PENDING, CallSite, OnnxCapture, onnx_attributes
from fxkit._onnx.checks import keep_assertions, refuse_lost_updates, tie_checks_to_output
from fxkit._onnx.functions import BodyModule, fill_in, operand_values
from fxkit._onnx.symbolics import ExampleResults, Fragment, SymbolicCall, fragment_of
from fxkit._operators.operator import Operator, operands_of, operator_of
from fxkit._state.structure import tensors_in

#: The exporter writes no older one by itself.
_OLDEST_OPSET = 18
#: A call site, and the nodes that its placeholder takes.
Placed = tuple[CallSite, list[fx.Node]]


class Conversion:
    """One export, with those of the bodies inside it."""

    def __init__(self, opset: int, domains: Mapping[str, int], is_example_real: bool) -> None:
        self._opset, self._domains, self._is_example_real = opset, domains, is_example_real
        #: What was left out and where, in order.
        self.omitted: dict[tuple[str, str], None] = {}
        self._bodies: dict[tuple[Any, str], ir.Model] = {}
        #: The keys of the bodies that are being exported now.
        self._unfinished: set[tuple[Any, str]] = set()
        self._examples = ExampleResults(None, (), {})

    def run(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
    ) -> ONNXProgram:
        """Convert the user's model."""
        if isinstance(model, ExportedProgram):  # Its graph is about to be edited.
            model = program_like(model, copy_graphs(model.graph_module))
        else:
            model = module_of(model)
        if self._is_example_real:
            function = model.module() if isinstance(model, ExportedProgram) else model
            self._examples = ExampleResults(function, args, kwargs)
        return self._convert(model, args, kwargs, options)

    def _convert(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
    ) -> ONNXProgram:
        example = model, args, kwargs
        can_run = self._is_example_real and not isinstance(model, BodyModule)
        capture = OnnxCapture(
            example, self._opset, self._domains, self._examples, self._omit, can_run=can_run
        )
        sites: list[CallSite] = []
        place_sites = functools.partial(self._place_sites, capture, sites)
        if not kwargs and args and isinstance(args[-1], dict):
            args = (*args, {})  # Or the exporter would take the last argument for the keywords.
        options = {"verbose": False, **options, "opset_version": max(self._opset, _OLDEST_OPSET)}
        try:
            with exporter.exporter_hooks(capture.run, self._remove_effects, place_sites):
                program = torch.onnx.export(model, args, kwargs=kwargs, **options)
        except (torch.onnx.OnnxExporterError, TypeError, ValueError) as error:
            raise _explained(error) from error
        assert program is not None
        if self._opset < _OLDEST_OPSET:
            program.model = _in_older_opset(program.model, self._opset)
        fill_in(program.model, sites)
        return program

    def _omit(self, what: str, where: str) -> None:
        self.omitted[what, where] = None

    def _remove_effects(self, program: ExportedProgram) -> None:
        """Remove prints, and the boxes that are called for their effects."""
        for owner in graph_modules(program.graph_module):
            keep_assertions(owner)
            for node in reversed(owner.graph.nodes):
                if effect := _effect_of(node):
                    self._omit(*effect)
                    if not node.users:
                        owner.graph.erase_node(node)
            owner.recompile()

    def _place_sites(
        self, capture: OnnxCapture, sites: list[CallSite], program: ExportedProgram
    ) -> exporter.Translations:
        """Put a placeholder in place of each call of a box, and return their translations."""
        for name in refuse_lost_updates(program):
            self._omit(f"the update of {name}", "")
        translations: exporter.Translations = {}
        for owner in graph_modules(program.graph_module):
            for node in list(owner.graph.nodes):
                if placed := self._site_of(node, capture):
                    site, inputs = placed
                    translate = _placeholder(len(sites), node.meta["val"])
                    node.target, node.args, node.kwargs = translate, tuple(inputs), {}
                    translations[translate] = translate
                    sites.append(site)
            translations |= tie_checks_to_output(program, owner)
        return translations

    def _site_of(self, node: fx.Node, capture: OnnxCapture) -> Placed | None:
        """``None`` for a node that is no box. A box that gives no tensor is removed."""
        if fragment := fragment_of(node):
            return _spliced(fragment, node.args[1])
        operator = operator_of(node.target)
        if operator is None:
            return None
        results = tensors_in(node.meta.get("val"))
        if not results and not node.users:
            # One that returns only views has them outside, and effects have been warned of.
            if not (operator.plan.outputs or operator.box.effects):
                self._omit(f"the call of {operator.box.name}", _line_of(node))
            node.graph.erase_node(node)
            return None
        if operator.box.onnx is not None:
            values = operand_values(node)
            call = SymbolicCall(operator.box, *operator.arguments(values))
            fragment = capture.fragment(call, list(map(exporter.empty_example, results)))
            nodes = dict(zip(map(id, values), operands_of(node), strict=True))
            return _spliced(fragment, [nodes[id(tensor)] for tensor in call.tensors])
        body = BodyModule(python_body(operator), node)
        build = functools.partial(self._export_body, operator, body, _line_of(node))
        site = CallSite(operator.box.name, build, False, onnx_attributes(attributes(node)))
        return site, [operand for operand in operands_of(node) if isinstance(operand, fx.Node)]

    def _export_body(self, operator: Operator, body: BodyModule, where: str) -> ir.Model:
        name, key = operator.box.name, (operator.op, body.key())
        fix = f"Give it nodes of its own with register_onnx.\n{where}".rstrip()
        if operator.box.effects:
            raise FxkitError(f"The body of {name} has effects, so no export may run it. {fix}")
        if key in self._unfinished:
            raise FxkitError(f"The body of {name} calls that box again, without end. {fix}")
        if key not in self._bodies:
            self._unfinished.add(key)
            inputs, shapes = body.example()
            options = {"dynamic_shapes": (shapes,) if any(shapes) else None}
            try:
                self._bodies[key] = self._convert(body, (inputs,), {}, options).model
            except FxkitError as error:
                raise FxkitError(f"ONNX cannot hold the body of {name}. {fix}\n{error}") from error
            self._unfinished.remove(key)
        return self._bodies[key]


def _effect_of(node: fx.Node) -> tuple[str, str] | None:
    """What a node does besides computing, and the user's line for it."""
    operator = operator_of(node.target)
    if node.target is print_op:
        return f"a print of {node.args[0]!r}", _line_of(node)
    if operator and operator.box.effects and not operator.plan.written:
        return f"the effects of {operator.box.name}", _line_of(node)
    return None


def _spliced(fragment: Fragment, tensors: Any) -> Placed:
    site = CallSite(fragment.name, lambda: fragment.model, is_spliced=True)
    return site, [tensors[position] for position in fragment.used]


def _placeholder(number: int, result: object) -> Callable[..., Any]:
    """A translation that gives the placeholder node of one call site."""

    def box(*inputs):  # type: ignore[no-untyped-def]  # The exporter would parse annotations.
        count = len(result) if isinstance(result, Sequence) else 1
        outputs = exporter.emit_node(PENDING, f"call_{number}", inputs, count)
        return outputs if isinstance(result, Sequence) else outputs[0]

    return box


def _in_older_opset(model: ir.Model, opset: int) -> ir.Model:
    """Convert the model. The exporter would try before the axes of a reduction are constants."""
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except RuntimeError as error:
        raise FxkitError(
            f"ONNX cannot convert this to opset {opset}. Ask for {_OLDEST_OPSET} or more.\n{error}"
        ) from error


def _line_of(node: fx.Node) -> str:
    return node.meta.get("custom", {}).get(LINE) or last_line(node)


def _explained(error: BaseException) -> FxkitError:
    """Bring the first cause to the top. The exporter's own advice is to report a bug."""
    cause = error
    while cause.__cause__ is not None and not isinstance(cause, FxkitError):
        cause = cause.__cause__
    if isinstance(cause, FxkitError):
        return type(cause)(*cause.args)
    summary = str(cause).strip().partition("\n")[0]
    advice = ""
    if needs_values(cause):
        advice = "\nFor a branch on a value, export fxkit.trace(model, args, more_examples=...)."
    return FxkitError(
        f"The export failed. {type(cause).__name__}: {summary}\n{user_line(cause)}{advice}"
    )
