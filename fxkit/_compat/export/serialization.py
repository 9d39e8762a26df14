"""Mend the serializer of ``torch.export`` for the operators of boxes, and rein in its reader."""

from __future__ import annotations

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx

from fxkit._compat.patching import Patches, SharedPatches, ThreadPatches

_NUMBERS = torch.SymInt, torch.SymFloat, torch.SymBool


def _serialize_numbers(patches: Patches) -> None:
    """Before torch 2.16 it rejects a symbolic number among an operator's several results.

    It tests for its own schema's ``SymInt`` there, and not PyTorch's. All else can handle such a
    result, so this only steps around that test, in any thread.
    """
    from torch._export.serde.serialize import GraphModuleSerializer

    original = GraphModuleSerializer.serialize_outputs

    def serialize_outputs(self: Any, node: fx.Node) -> Any:
        values = node.meta.get("val")
        if not (isinstance(values, tuple | list) and any(isinstance(v, _NUMBERS) for v in values)):
            return original(self, node)
        return [
            self.serialize_output(self._output_node_name_at_index(node, index), value)
            for index, value in enumerate(values)
        ]

    patches.set(GraphModuleSerializer, "serialize_outputs", serialize_outputs)


def _deserialize_bools(patches: Patches) -> None:
    """The reader takes only the name from such a result, but fails on a bool's."""
    from torch._export.serde.schema import SymIntArgument
    from torch._export.serde.serialize import GraphModuleDeserializer

    original = GraphModuleDeserializer.generate_getitems

    def generate_getitems(self: Any, values: Any, node: fx.Node, args: Any, meta: Any) -> None:
        args = [
            SymIntArgument.create(as_name=arg.value.as_name)
            if getattr(arg, "type", None) == "as_sym_bool" and arg.value.type == "as_name"
            else arg
            for arg in args
        ]
        original(self, values, node, args, meta)

    patches.set(GraphModuleDeserializer, "generate_getitems", generate_getitems)


saving_numbers = SharedPatches(_serialize_numbers).held
loading_numbers = SharedPatches(_deserialize_bools).held


@contextlib.contextmanager
def unpickling_with(module: Any) -> Iterator[None]:
    """Have ``torch.export.load`` use this in place of ``pickle``. It has no such option."""
    from torch.export.pt2_archive import _package

    original = torch.load

    def load(file: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"weights_only": False, "pickle_module": module}
        return original(file, *args, **kwargs)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError("it holds compiled code or TorchScript")

    def install(patches: Patches) -> None:
        replacements.replace(patches, torch, "load", load)
        replacements.replace(patches, pickle, "loads", module.loads)
        replacements.replace(patches, torch.jit, "load", refuse)
        replacements.replace(patches, _package, "_load_aoti", refuse)

    replacements = ThreadPatches(install)
    with replacements.held():
        yield
