"""The steps of ``to_onnx`` around the conversion: check the arguments, verify, warn and save."""

from __future__ import annotations

import contextlib
import os
import threading
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.onnx import ONNXProgram

from fxkit._compat.export.onnx import default_opset
from fxkit._errors import FxkitError, check_model, checked_kwargs, did_you_mean
from fxkit._export.export import export as export_step
from fxkit._objects.dry_run import dry_run
from fxkit._objects.equality import difference
from fxkit._objects.files import replacing
from fxkit._objects.functions import signature_of_function
from fxkit._objects.structure import tensors_in
from fxkit._onnx.capture import ReturnsObjects, holds_objects, prepared, symbolic_functions
from fxkit._onnx.conversion import Conversion
from fxkit._tracers.judge import refuse_state_that_is_read

#: PyTorch's exporter keeps its state in globals.
_one_at_a_time = threading.RLock()
#: The options of ``torch.onnx.export`` that only concern the file, with fxkit's defaults.
_SAVING = {"export_params": True, "keep_initializers_as_inputs": False, "external_data": False}
#: With one of these, the model is exported as by ``fxkit.export``.
_FOR_STEPS = {"dynamic", "more_examples"}


def export(
    model: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None,
    path: str | os.PathLike[str] | None,
    options: dict[str, Any],
    *,
    is_example_real: bool = False,
) -> ONNXProgram:
    """Do what ``to_onnx`` says. The model is never run on an example that is not real."""
    _check_arguments(model, args, path, options)
    args, kwargs, options = tuple(args), checked_kwargs(kwargs), dict(options)
    if options.get("dynamic") is False:
        del options["dynamic"]
    saving = {name: options.pop(name, default) for name, default in _SAVING.items()}
    verify = options.pop("verify", False)
    opset = options.pop("opset_version", None) or default_opset()
    conversion = Conversion(opset, options.pop("custom_opsets", None) or {}, is_example_real)
    if isinstance(model, fx.GraphModule):
        refuse_state_that_is_read(model)
        model = prepared(model, args, kwargs)

    with contextlib.nullcontext() if path is None else replacing(path) as scratch:
        with _one_at_a_time:
            program = None
            if not (options.keys() & _FOR_STEPS or holds_objects((args, kwargs))):
                with contextlib.suppress(ReturnsObjects):
                    program = conversion.run(model, args, kwargs, _names_of(model) | options)
            if program is None:
                model = _step_of(model, args, kwargs, options)
                args, kwargs = model.example_inputs
                program = conversion.run(model, args, kwargs, _names_of(model) | options)
        if verify:
            _verify(program, model, args, kwargs)
        for what, where in conversion.omitted:
            warn_left_out(what, where)
        if scratch is not None:
            program.save(scratch, include_initializers=saving.pop("export_params"), **saving)
    return program


def _step_of(model: Any, args: Any, kwargs: Any, options: dict[str, Any]) -> ExportedProgram:
    """The program of ``fxkit.export``, which takes its own out of the options."""
    own = {name: options.pop(name) for name in (*_FOR_STEPS, "dynamic_shapes") if name in options}
    if isinstance(model, ExportedProgram):
        return model
    with symbolic_functions():
        return export_step(model, args, kwargs, **own)


def _names_of(model: Any) -> dict[str, list[str]]:
    """The names of the inputs and outputs of a program that has a flat dict of each."""
    if not isinstance(model, ExportedProgram):
        return {}
    (args, inputs), outputs = (spec.unflatten([0] * spec.num_leaves) for spec in model.call_spec)
    is_flat = not args and type(outputs) is dict and not any([*inputs.values(), *outputs.values()])
    return {"input_names": list(inputs), "output_names": list(outputs)} if is_flat else {}


def warn_left_out(what: str, where: str) -> None:
    """Warn the caller of ``to_onnx`` that the file lacks something from the line ``where``."""
    warnings.warn(f"ONNX cannot hold {what}, so it is left out.\n{where}".rstrip(), stacklevel=4)


def _check_arguments(model: object, args: object, path: object, options: dict[str, Any]) -> None:
    if not isinstance(args, tuple | list):
        raise FxkitError(f"args is a tuple, not a {type(args).__name__}: to_onnx(model, (x,)).")
    if not isinstance(model, ExportedProgram):
        check_model("to_onnx", model)
    if not isinstance(path, str | os.PathLike | None):
        raise FxkitError("path is a file name. For bytes, use the result's model_proto.")
    if not options.get("dynamo", True):
        raise FxkitError("Call torch.onnx.export(dynamo=False) itself. It honours register_onnx.")
    known = signature_of_function(torch.onnx.export).parameters.keys() - {"f"} | _FOR_STEPS
    for name in options.keys() - known:
        raise FxkitError(f"to_onnx has no option {name!r}.{did_you_mean(name, [*known, 'path'])}")
    opset = options.get("opset_version")
    if opset is not None and not (
        type(opset) is int and 0 < opset <= onnx.defs.onnx_opset_version()
    ):
        raise FxkitError(f"opset_version is a number such as {default_opset()}, not {opset!r}.")
    if not isinstance(options.get("custom_opsets"), Mapping | None):
        raise FxkitError("custom_opsets is a dict of versions, such as {'com.example': 1}.")


def _verify(program: ONNXProgram, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Compare ONNX Runtime with eager on the example."""
    onnx.checker.check_model(program.model_proto)
    function = model.module() if isinstance(model, ExportedProgram) else model
    actual = program(*args, **kwargs)
    with dry_run(function, args, kwargs), torch.no_grad():
        expected = [tensor.clone() for tensor in tensors_in(function(*args, **kwargs))]
    if len(actual) == len(expected):
        found = next(filter(None, map(_difference, expected, actual)), "")
    else:
        found = f"It gives {len(actual)} tensors, and eager {len(expected)}."
    if found:
        raise FxkitError(f"ONNX Runtime differs from eager on the example. {found}")


def _difference(expected: torch.Tensor, actual: torch.Tensor) -> str:
    return difference(expected, actual, least_scale=0.1)  # A result may be zero but for rounding.
