"""Export the pieces of a stitch, so that their files chain by the names of their values.

A piece takes parameters and Python numbers as arguments. Its file holds the parameters, and takes
each number as a scalar tensor. A print lies between the pieces and is in no file, which a warning
says.
"""

from __future__ import annotations

import operator
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.onnx import ONNXProgram

from fxkit._boxes.sketch import TensorSketch
from fxkit._errors import FxkitError, last_line
from fxkit._graph.module import ROOT, graph_modules
from fxkit._graph.names import fresh_name
from fxkit._graph.runtime import guard, print_text, store
from fxkit._onnx.bodies import as_tensor
from fxkit._onnx.capture import prepared
from fxkit._onnx.export import export, warn_left_out
from fxkit._stitch.result import DYNAMIC_DIMS, Piece, Stitched
from fxkit._tracers.judge import lost_state, refuse_state_that_is_read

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
        self.piece = prepared(piece.module, (), {})
        for update in self.piece.graph.find_nodes(op="call_function", target=store):
            warn_left_out(f"the update of {update.args[1]}", "")
            self.piece.graph.erase_node(update)
        self.piece.recompile()
        self._others = {
            name for other in stitched.pieces if other is not piece for name in other.inputs
        }

    def refuse_updates(self, program: ONNXProgram) -> None:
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
