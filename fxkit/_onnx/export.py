"""Run ``torch.onnx.export`` with a placeholder for each call of a box, then fill those in."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import re
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx
import onnx.version_converter
import onnx_ir as ir
import torch
from torch import fx, nn
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from fxkit._boxes.ops import operands_of, operator_of
from fxkit._compat import onnx as exporter
from fxkit._errors import FxkitError, is_user_file, user_line
from fxkit._graph.module import graph_modules
from fxkit._graph.runtime.guards import check_op
from fxkit._graph.runtime.printing import print_op
from fxkit._objects.files import replacing
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.snapshot import Snapshot, preserved
from fxkit._onnx.bodies import Body, operand_values
from fxkit._onnx.capture import LINE, Capture, prepared
from fxkit._onnx.functions import PENDING, Site, fill_in
from fxkit._onnx.legacy import SymbolicCall, tensors_in
from fxkit._onnx.symbolics import Fragment, fragment_of

#: PyTorch's exporter keeps its state in globals.
_one_at_a_time = threading.RLock()
#: The exporter writes no older one by itself.
_OLDEST_OPSET = 18
_SAVING = {"export_params": True, "keep_initializers_as_inputs": False, "external_data": False}


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    path: str | os.PathLike[str] | None,
    options: dict[str, Any],
) -> ONNXProgram:
    if not isinstance(args, tuple | list):
        raise FxkitError(f"args is a tuple, not a {type(args).__name__}: to_onnx(model, (x,)).")
    if not callable(model) and not isinstance(model, ExportedProgram):
        raise FxkitError(f"to_onnx takes a module or a function, not a {type(model).__name__}.")
    if not isinstance(path, str | os.PathLike | None):
        raise FxkitError("path is a file name. For bytes, use the result's model_proto.")
    if not options.pop("dynamo", True):
        raise FxkitError("Call torch.onnx.export(dynamo=False) itself. It honours register_onnx.")
    saving = {name: options.pop(name, default) for name, default in _SAVING.items()}
    verify = options.pop("verify", False)
    opset = options.pop("opset_version", None) or exporter.default_opset()
    conversion = _Conversion(opset, options.pop("custom_opsets", None) or {})

    attributes = Snapshot(values=False)
    attributes.add((model, args, kwargs))
    with contextlib.nullcontext() if path is None else replacing(path) as scratch:
        try:
            with _one_at_a_time, forked_generators():
                program = conversion.run(model, tuple(args), dict(kwargs or {}), options)
        finally:
            attributes.restore()
        if verify:
            _verify(program, model, args, kwargs or {})
        for what, where in conversion.omitted:
            warn_left_out(what, where)
        if scratch is not None:
            program.save(scratch, include_initializers=saving.pop("export_params"), **saving)
    return program


def warn_left_out(what: str, where: str) -> None:
    warnings.warn(f"ONNX cannot hold {what}, so it is left out.\n{where}".rstrip(), stacklevel=4)


class _Conversion:
    """One export, with those of the bodies inside it."""

    def __init__(self, opset: int, domains: Mapping[str, int]) -> None:
        self._opset, self._domains = opset, domains
        #: What was left out and where, in order.
        self.omitted: dict[tuple[str, str], None] = {}
        self._bodies: dict[tuple[Any, str], ir.Model] = {}

    def _omit(self, what: str, where: str) -> None:
        self.omitted[what, where] = None

    def run(
        self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
    ) -> ONNXProgram:
        if isinstance(model, fx.GraphModule):
            model = prepared(model, args, kwargs)
        elif not isinstance(model, nn.Module | ExportedProgram):
            model = _module_of(model)
        modules = list(model.modules()) if isinstance(model, nn.Module) else []
        capture, sites = Capture(modules, self._opset, self._domains, self._omit), list[Site]()
        plant = functools.partial(self._plant, capture, sites)
        if not kwargs and args and isinstance(args[-1], dict):
            args = (*args, {})  # Or the exporter would take the last argument for the keywords.
        options = {"verbose": False, **options, "opset_version": max(self._opset, _OLDEST_OPSET)}
        try:
            with exporter.exporter_hooks(capture.active, self._leave_out, plant):
                program = torch.onnx.export(model, args, kwargs=kwargs, **options)
        except torch.onnx.OnnxExporterError as error:
            raise _explained(error) from error
        assert program is not None
        if self._opset < _OLDEST_OPSET:
            program.model = _converted(program.model, self._opset)
        fill_in(program.model, sites)
        return program

    def _leave_out(self, program: ExportedProgram) -> None:
        for owner in graph_modules(program.graph_module):
            for node in reversed(owner.graph.nodes):
                operator = operator_of(node.target)
                if node.target is check_op:
                    place = re.search(r"(?m)^  \S.*(\n    .*)?", str(node.args[1]))
                    kind = "an assert" if node.args[2] else "a guard"
                    self._omit(kind, place[0] if place else _line_of(node))
                elif node.target is print_op:
                    self._omit(f"a print of {node.args[0]!r}", _line_of(node))
                elif exporter.is_assertion(node):
                    self._omit("an assert", _line_of(node))
                elif operator and operator.box.effects and not operator.plan.written:
                    self._omit(f"the effects of {operator.box.name}", _line_of(node))
                    if node.users:
                        continue
                else:
                    continue
                owner.graph.erase_node(node)
            owner.recompile()

    def _plant(self, capture: Capture, sites: list[Site], program: ExportedProgram) -> Any:
        """Put a placeholder in place of each call of a box, and return their translations."""
        signature = program.graph_signature
        for name in (
            *signature.buffers_to_mutate.values(),
            *signature.user_inputs_to_mutate.values(),
        ):
            self._omit(f"the update of {name}", "")
        translations = {}
        for owner in graph_modules(program.graph_module):
            for node in list(owner.graph.nodes):
                operator: Any = operator_of(node.target)
                if fragment := fragment_of(node):
                    site, inputs = _spliced(fragment, node.args[1])
                elif operator is None:
                    continue
                elif not (results := tensors_in(node.meta.get("val"))) and not node.users:
                    if not (operator.plan.outputs or operator.box.effects):  # Views stand outside.
                        self._omit(f"the call of {operator.box.name}", _line_of(node))
                    owner.graph.erase_node(node)
                    continue
                elif operator.box.onnx is not None:
                    values = operand_values(node)
                    call = SymbolicCall.of_box(operator.box, *operator.arguments(values))
                    nodes = dict(zip(map(id, values), operands_of(node), strict=True))
                    fragment = capture.fragment(call, list(map(exporter.made_real, results)))
                    site, inputs = _spliced(fragment, [nodes[id(one)] for one in call.tensors])
                else:
                    body = Body(operator.body, node)
                    build = functools.partial(self._body, operator, body, _line_of(node))
                    site = Site(operator.box.name, build, spliced=False)
                    inputs = [one for one in operands_of(node) if isinstance(one, fx.Node)]
                translate = _placeholder(len(sites), node.meta["val"])
                node.target, node.args, node.kwargs = translate, tuple(inputs), {}
                translations[translate] = translate
                sites.append(site)
        return translations

    def _body(self, operator: Any, body: Body, where: str) -> ir.Model:
        name, key = operator.box.name, (operator.op, body.key())
        fix = f"Give it nodes of its own with register_onnx.\n{where}".rstrip()
        if operator.box.effects:
            raise FxkitError(f"The body of {name} has effects, so no export may run it. {fix}")
        if key not in self._bodies:
            inputs, shapes = body.example()
            options = {"dynamic_shapes": (shapes,) if any(shapes) else None}
            try:
                self._bodies[key] = self.run(body, (inputs,), {}, options).model
            except FxkitError as error:
                raise FxkitError(f"ONNX cannot hold the body of {name}. {fix}\n{error}") from error
        return self._bodies[key]


def _converted(model: ir.Model, opset: int) -> ir.Model:
    """The exporter tries this too early, before the axes of a reduction are constants."""
    try:
        return ir.from_proto(onnx.version_converter.convert_version(ir.to_proto(model), opset))
    except RuntimeError as error:
        raise FxkitError(
            f"ONNX cannot convert this to opset {opset}. Ask for {_OLDEST_OPSET} or more.\n{error}"
        ) from error


def _spliced(fragment: Fragment, tensors: Any) -> tuple[Site, list[fx.Node]]:
    site = Site(fragment.name, lambda: fragment.model, spliced=True)
    return site, [tensors[position] for position in fragment.used]


def _placeholder(number: int, result: Any) -> Callable[..., Any]:
    def box(*inputs):  # type: ignore[no-untyped-def]  # The exporter would parse annotations.
        is_several = isinstance(result, tuple | list)
        count = len(result) if is_several else 1
        outputs = exporter.emit_node(PENDING, f"call_{number}", inputs, count)
        return outputs if is_several else outputs[0]

    return box


def _module_of(function: Callable[..., Any]) -> nn.Module:
    """A module with the function's signature, from which the inputs take their names."""
    module = nn.Module().eval()
    if isinstance(owner := getattr(function, "__self__", None), nn.Module):
        module.owner = owner

    def forward(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)

    with contextlib.suppress(ValueError):  # A built-in has none.
        forward.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    module.forward = forward
    return module


def _line_of(node: fx.Node) -> str:
    """The user's innermost line in the node's stack trace."""
    if line := node.meta.get("custom", {}).get(LINE):
        return str(line)
    frames = re.finditer(
        r'File "(.*)", line \d+.*(\n    \S.*)?', node.meta.get("stack_trace") or ""
    )
    return next((f"  {frame[0]}" for frame in [*frames][::-1] if is_user_file(frame[1])), "")


def _explained(error: BaseException) -> FxkitError:
    """The exporter's own advice is to report a bug, so the first cause is brought to the top."""
    cause = error
    while cause.__cause__ is not None and not isinstance(cause, FxkitError):
        cause = cause.__cause__
    if isinstance(cause, FxkitError):
        return type(cause)(*cause.args)
    summary = str(cause).strip().partition("\n")[0]
    advice = ""
    if "DataDependent" in type(cause).__name__:
        advice = "\nFor a branch on a value, export fxkit.trace(model, args, more_examples=...)."
    return FxkitError(
        f"The export failed. {type(cause).__name__}: {summary}\n{user_line(cause)}{advice}"
    )


def _verify(program: ONNXProgram, model: Any, args: Any, kwargs: Mapping[str, Any]) -> None:
    onnx.checker.check_model(program.model_proto)
    run = model.module() if isinstance(model, ExportedProgram) else model
    actual = program(*args, **kwargs)
    with preserved(model, args, kwargs), forked_generators(), muted(), torch.no_grad():
        expected = [tensor.cpu().clone() for tensor in tensors_in(run(*args, **kwargs))]
    try:
        torch.testing.assert_close(list(actual), expected, rtol=1e-3, atol=1e-4, equal_nan=True)
    except AssertionError as error:
        raise FxkitError(f"ONNX Runtime differs from eager on the example. {error}") from None
