"""Write ONNX files, for a model or for the pieces of a stitch: check, convert, verify, save."""

from __future__ import annotations

import contextlib
import functools
import operator
import os
import re
import shutil
import tempfile
import threading
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import onnx
import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument
from torch.onnx import ONNXProgram

from fxkit._boxes.sketch import TensorSketch
from fxkit._compat.exporters import default_opset
from fxkit._errors import (
    FxkitError,
    check_model,
    checked_args,
    checked_kwargs,
    did_you_mean,
    last_line,
)
from fxkit._export.export import export as export_step
from fxkit._files.writing import replacing
from fxkit._graph.effects import print_text
from fxkit._graph.module import ROOT, fresh_name, graph_modules
from fxkit._graph.runtime import guard, store
from fxkit._onnx.capture import ReturnsObjects, holds_objects, prepared, symbolic_functions
from fxkit._onnx.conversion import Conversion
from fxkit._onnx.functions import as_tensor
from fxkit._state.dry_run import dry_run
from fxkit._state.equality import difference
from fxkit._state.functions import signature_of_function
from fxkit._state.structure import tensors_in
from fxkit._stitch.result import DYNAMIC_DIMS, Piece, Stitched
from fxkit._tracers.judge import lost_state, refuse_state_that_is_read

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
    _check_arguments(model, path, options)
    args, kwargs = checked_args(args), checked_kwargs(kwargs)
    options = {name: v for name, v in options.items() if name != "dynamic" or v is not False}
    saving = {name: options.pop(name, default) for name, default in _SAVING.items()}
    verify = options.pop("verify", False)
    conversion = Conversion(
        options.pop("opset_version", None) or default_opset(),
        options.pop("custom_opsets", None) or {},
        is_example_real,
    )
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
        for value in program.model.graph.inputs:  # A size that the model has fixed is named "4".
            value.shape = value.shape and type(value.shape)(
                [int(str(size)) if str(size).isdigit() else size for size in value.shape]
            )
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
    specs = model.graph_signature.input_specs, model.graph_signature.output_specs
    given, made = (
        [s.arg for s in side if s.kind.name in ("USER_INPUT", "USER_OUTPUT")] for side in specs
    )
    sides = {"input_names": (inputs, given), "output_names": (outputs, made)} if is_flat else {}
    return {  # A constant, such as a loss that is `None`, is no input or output of the file.
        option: [name for name, arg in zip(*side, strict=True) if type(arg) is not ConstantArgument]
        for option, side in sides.items()
    }


def warn_left_out(what: str, where: str) -> None:
    """Warn the caller of ``to_onnx`` that the file lacks something from the line ``where``."""
    warnings.warn(f"ONNX cannot hold {what}, so it is left out.\n{where}".rstrip(), stacklevel=4)


def _check_arguments(model: object, path: object, options: dict[str, Any]) -> None:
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
        compare = functools.partial(difference, least_scale=0.1)  # Some are zero but for rounding.
        found = next(filter(None, map(compare, expected, actual)), "")
    else:
        found = f"It gives {len(actual)} tensors, and eager {len(expected)}."
    if found:
        raise FxkitError(f"ONNX Runtime differs from eager on the example. {found}")


# Export the pieces of a stitch, so that their files chain by the names of their values.
#
# A piece takes parameters and Python numbers as arguments. Its file holds the parameters, and takes
# each number as a scalar tensor. A print lies between the pieces and is in no file, which a warning
# says.


_OPTIONS_OF_THE_STITCH = {"input_names", "output_names", "dynamic_shapes", "dynamic_axes"}
#: The value that a piece without results returns, since a runtime wants an output.
_DONE = "piece.done"
_PIECE = re.compile(r"piece_\d+\.onnx(\.data)?")


def export_pieces(stitched: Stitched, folder: Path, options: dict[str, Any]) -> list[Path]:
    """Write one file for each piece into the folder, or raise and write none."""
    if clashes := _OPTIONS_OF_THE_STITCH.intersection(options):
        raise FxkitError(
            f"A stitch sets the names and sizes of its files. Leave out {min(clashes)}. "
            "For other sizes than the example's, stitch with dynamic=True."
        )
    if stitched._aliased_at is not None:
        raise FxkitError(
            "A piece writes to a tensor that a later one reads through a view, which separate "
            f"files cannot share.\n{stitched._aliased_at}\nWrite out of place."
        )
    if folder.exists() and not folder.is_dir():
        raise FxkitError(f"{str(folder)!r} is a file. Give a folder.")
    refuse_state_that_is_read(stitched.module)
    _check_between_pieces(stitched)
    digits = len(str(len(stitched.pieces) - 1))
    files = {
        f"piece_{index:0{digits}}.onnx": _PieceFile(stitched, piece)
        for index, piece in enumerate(stitched.pieces)
    }
    existing = next(path for path in (folder.resolve(), *folder.resolve().parents) if path.is_dir())
    # No file is touched until all are made, since old and new ones would not chain.
    with tempfile.TemporaryDirectory(dir=existing, prefix=".fxkit-") as scratch:
        for name, file in files.items():
            try:
                chosen = file.options() | options
                file.refuse_updates(export(file, file.example(), None, Path(scratch, name), chosen))
            except FxkitError as error:
                raise FxkitError(f"Cannot export {name}. {error}") from error
        folder.mkdir(parents=True, exist_ok=True)
        earlier = {path for path in folder.iterdir() if _PIECE.fullmatch(path.name)}
        for written in Path(scratch).iterdir():
            if (target := folder / written.name) in earlier:
                shutil.copymode(target, written)
            earlier.discard(written.replace(target))
        for path in earlier:
            path.unlink()
    return [folder / name for name in files]


def _check_between_pieces(stitched: Stitched) -> None:
    """Warn of each print and assignment that is in no file, and refuse such a branch."""
    pieces = {piece.module for piece in stitched.pieces}
    owners = [owner for owner in graph_modules(stitched.module) if owner not in pieces]
    for node in (node for owner in owners for node in owner.graph.nodes):
        if node.target is print_text:
            warn_left_out("a print", last_line(node))
        elif node.target is store:
            warn_left_out(f"the update of {node.args[1]}", "")
        elif node.target is guard and str(node.args[3]).startswith("File"):
            raise FxkitError(  # The guards of earlier releases lie between the pieces.
                f"No file would check this guard.\n  {node.args[3]}\nStitch the model again."
            )


class _PieceFile(nn.Module):
    """A piece with its own state, whose inputs and outputs are all tensors."""

    def __init__(self, stitched: Stitched, piece: Piece) -> None:
        super().__init__()
        self.training = False
        self._piece, self._examples = piece, stitched._examples
        self._dynamic_dims = stitched.module.meta.get(DYNAMIC_DIMS, {})
        #: For each output of the file, the name of its value.
        self.outputs = _outputs_of(stitched, piece)
        passed_on = [name for name in self.outputs.values() if name not in (*piece.outputs, _DONE)]
        needed = dict.fromkeys([*piece.inputs, *passed_on])
        self.inputs = [name for name in needed if name in self._examples]
        #: The other values are the model's. For each, the attribute that holds it here.
        self._state: dict[str, str] = {}
        for name in needed:
            if name not in self._examples:
                self._add_state(name, _attribute_of(stitched, name))
        self.piece = module = cast(fx.GraphModule, prepared(piece.module, (), {}))
        for update in module.graph.find_nodes(op="call_function", target=store):
            warn_left_out(f"the update of {update.args[1]}", "")
            module.graph.erase_node(update)
        module.recompile()
        self._others = {
            name for other in stitched.pieces if other is not piece for name in other.inputs
        }

    def refuse_updates(self, program: Any) -> None:
        """Refuse the update of a buffer that another piece takes."""
        updated = program.exported_program.graph_signature.buffers_to_mutate.values()
        for name, attribute in self._state.items():
            if attribute in updated and name in self._others:
                raise lost_state(name)

    def _add_state(self, name: str, value: object) -> None:
        wanted = f"model_{name.replace('.', '_')}"
        attribute = self._state[name] = fresh_name(wanted, lambda taken: hasattr(self, taken))
        if type(value) is Tensor:
            self.register_buffer(attribute, value)
        else:
            setattr(self, attribute, value)

    def example(self) -> tuple[Tensor, ...]:
        """Inputs for the exporter, which reads only their shapes and types."""
        made = (self._examples[name].make() for name in self.inputs)
        return tuple(as_tensor(value).detach().contiguous().clone().zero_() for value in made)

    def options(self) -> dict[str, Any]:
        """The exporter's options that give the file its names and its dynamic sizes."""
        options: dict[str, Any] = {"input_names": self.inputs, "output_names": list(self.outputs)}
        dims = [self._dynamic_dims.get(name, ()) for name in self.inputs]
        if any(dims):
            shapes = tuple(dict.fromkeys(dynamic, torch.export.Dim.AUTO) for dynamic in dims)
            options["dynamic_shapes"] = (shapes,)
        return options

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = {name: getattr(self, attribute) for name, attribute in self._state.items()}
        for name, tensor in zip(self.inputs, tensors, strict=True):
            is_tensor = isinstance(self._examples[name], TensorSketch)
            # A write to an input is a new value, which has a name of its own.
            values[name] = tensor.clone() if is_tensor else tensor.tolist()
        results = self.piece(*(values[name] for name in self._piece.inputs))
        values |= zip(self._piece.outputs, results, strict=True)
        values[_DONE] = True
        return tuple(as_tensor(values[name]).clone() for name in self.outputs.values())


def _attribute_of(stitched: Stitched, path: str) -> object:
    """Look in the model's stand-in, since a name such as ``graph`` means more to the module."""
    root = vars(stitched.module)[ROOT]
    return root if path == ROOT else operator.attrgetter(path)(root)


def _outputs_of(stitched: Stitched, piece: Piece) -> dict[str, str]:
    """The outputs of a piece's file, each with the name of its value."""
    outputs = {name: name for name in piece.outputs}
    if piece is stitched.pieces[-1]:
        # A result of the model that is also an input, or comes twice, has another name so far.
        for position, name in enumerate(stitched.outputs):
            if name != f"output_{position}":
                outputs[f"output_{position}"] = name
    return outputs or {f"{_DONE}_{stitched.pieces.index(piece)}": _DONE}
