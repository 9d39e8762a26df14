"""Export the pieces of a stitch, so that their files chain by the names of their values."""

from __future__ import annotations

import operator
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxkit._boxes.sketch import TensorSketch
from fxkit._errors import FxkitError
from fxkit._graph.runtime import guard, print_text, store
from fxkit._onnx.bodies import as_tensor
from fxkit._onnx.capture import prepared
from fxkit._onnx.export import export, warn_left_out
from fxkit._stitch.result import Piece, Stitched

#: A runtime wants an output even from a piece that has none.
_DONE = "piece.done"


def export_pieces(stitched: Stitched, folder: Path, options: dict[str, Any]) -> list[Path]:
    if fixed := {"input_names", "output_names", "dynamic_shapes", "dynamic_axes"} & set(options):
        raise FxkitError(f"A stitch sets the names and sizes of its files. Leave out {min(fixed)}.")
    if stitched._aliased_at is not None:
        raise FxkitError(
            "A piece writes to a tensor that a later one reads through a view, which separate "
            f"files cannot share.\n{stitched._aliased_at}\nWrite out of place."
        )
    if folder.exists() and not folder.is_dir():
        raise FxkitError(f"{str(folder)!r} is a file. Give a folder.")
    digits = len(str(len(stitched.pieces) - 1))
    names = [f"piece_{index:0{digits}}.onnx" for index in range(len(stitched.pieces))]
    nearest = next(one for one in (folder.resolve(), *folder.resolve().parents) if one.is_dir())
    # No file is touched until all are made, since old and new ones would not chain.
    with tempfile.TemporaryDirectory(dir=nearest, prefix=".fxkit-") as scratch:
        for piece, name in zip(stitched.pieces, names, strict=True):
            file = _File(stitched, piece)
            named = {"input_names": file.inputs, "output_names": list(file.outputs), **options}
            try:
                export(file, file.example(), None, Path(scratch, name), named)
            except FxkitError as error:
                raise FxkitError(f"Cannot export {name}. {error}") from error
        _warn_of_the_whole(stitched)
        folder.mkdir(parents=True, exist_ok=True)
        for written in Path(scratch).iterdir():
            written.replace(folder / written.name)
    return [folder / name for name in names]


def _warn_of_the_whole(stitched: Stitched) -> None:
    """The prints and the guards between the pieces. A file checks its own inputs."""
    for owner in stitched.module.modules():
        for node in owner.graph.nodes if isinstance(owner, torch.fx.GraphModule) else ():
            if node.target is print_text:
                warn_left_out("a print", node.meta["stack_trace"])
            elif node.target is guard and str(node.args[3]).startswith("File"):
                warn_left_out("a guard", f"  {node.args[3]}")
            elif node.target is store:
                warn_left_out(f"the update of {node.args[1]}", "")


class _File(nn.Module):
    """A piece with its own state, whose inputs and outputs are all tensors."""

    def __init__(self, stitched: Stitched, piece: Piece) -> None:
        super().__init__()
        self.training = False
        self._piece, self._examples = piece, stitched._examples
        #: The value for each name in the file. A result may be an input, or come twice.
        self.outputs = {name: name for name in piece.outputs}
        if piece is stitched.pieces[-1]:
            results = {f"output_{position}": name for position, name in enumerate(stitched.outputs)}
            self.outputs |= {key: name for key, name in results.items() if key != name}
        needed = [*piece.inputs, *(n for n in self.outputs.values() if n not in piece.outputs)]
        self.outputs = self.outputs or {f"{_DONE}_{stitched.pieces.index(piece)}": _DONE}
        self.inputs = [name for name in dict.fromkeys(needed) if name in self._examples]
        self._state = {}
        for name in (name for name in needed if name not in self._examples):
            value = operator.attrgetter(name)(stitched.module)
            self._state[name] = attribute = f"model_{name.replace('.', '_')}"
            if type(value) is Tensor:
                self.register_buffer(attribute, value)
            else:
                setattr(self, attribute, value)
        self.piece = prepared(piece.module, (), {})

    def example(self) -> tuple[Tensor, ...]:
        made = (self._examples[name].make() for name in self.inputs)
        return tuple(as_tensor(value).detach().contiguous().clone().zero_() for value in made)

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        values = {name: getattr(self, attribute) for name, attribute in self._state.items()}
        for name, tensor in zip(self.inputs, tensors, strict=True):
            is_tensor = isinstance(self._examples[name], TensorSketch)
            # A write to an input is a new value, which has a name of its own.
            values[name] = tensor.clone() if is_tensor else tensor.item()
        piece = self._piece
        results = self.piece(*(values[name] for name in piece.inputs))
        values |= zip(piece.outputs, results, strict=True)
        values[_DONE] = True
        return tuple(as_tensor(values[name]).clone() for name in self.outputs.values())
