"""The private parts of PyTorch's ONNX exporter, of ``torch.export`` and of its files."""

from __future__ import annotations

import contextlib
import functools
import pickle
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch.export import ExportedProgram

from fxkit._compat.patching import Patches, SharedPatches, thread_patches
from fxkit._compat.shapes import Symbolic, estimate

Translations = dict[Callable[..., Any], Callable[..., Any]]


@contextlib.contextmanager
def exporter_hooks(
    around_capture: Callable[[Callable[[], ExportedProgram]], ExportedProgram],
    before_decomposing: Callable[[ExportedProgram], None],
    before_translating: Callable[[ExportedProgram], Translations],
) -> Iterator[None]:
    """Step in between the stages of ``torch.onnx.export``, so that all of its options still work.

    It has no hooks of its own, and calling its private stages one by one would mean copying it. The
    hooks apply to this thread alone. The exporter's second try, through Dynamo, is switched off: it
    would ignore every ``symbolic``.
    """
    from torch.onnx._internal.exporter import _capture_strategies, _core

    prepare, thread = _core._prepare_exported_program_for_export, threading.get_ident()

    class Strategy(_capture_strategies.TorchExportNonStrictStrategy):
        def _capture(self, *args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return super()._capture(*args, **kwargs)
            return around_capture(functools.partial(super()._capture, *args, **kwargs))

    def prepare_with_hooks(program: ExportedProgram, *, registry: Any) -> ExportedProgram:
        if threading.get_ident() != thread:
            return prepare(program, registry=registry)
        before_decomposing(program)
        program = prepare(program, registry=registry)
        for target, translate in before_translating(program).items():
            for is_complex in (False, True):
                registry.register_op(target, translate, is_complex=is_complex)
        return program

    with Patches() as patches:
        patches.set(_capture_strategies, "CAPTURE_STRATEGIES", (Strategy,))
        patches.set(_core, "_prepare_exported_program_for_export", prepare_with_hooks)
        yield


def emit_node(domain: str, kind: str, inputs: Sequence[Any], outputs: int) -> Any:
    """Add an ONNX node from inside a translation, and return its outputs."""
    from torch.onnx._internal.exporter._torchlib.ops.hop import call_op

    return call_op(kind, *inputs, _num_outputs=outputs, _domain=domain)


@contextlib.contextmanager
def outside_jit_trace() -> Iterator[None]:
    """Keep ``torch.jit.trace`` from recording a block."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """The dicts in which export swaps a module's own tensors for fake ones."""
    return module._parameters, module._buffers, vars(module)


def known_value(tensor: torch.Tensor) -> torch.Tensor | None:
    """The real tensor, if this one is a constant of the export."""
    return tensor.constant if isinstance(tensor, FakeTensor) else tensor


def subclasses_of(kind: Any) -> list[Any]:
    """All classes that derive from this one, however indirectly."""
    found = [below for child in kind.__subclasses__() for below in (child, *subclasses_of(child))]
    return list(dict.fromkeys(found))


def empty_example(fake: torch.Tensor) -> torch.Tensor:
    """An uninitialised tensor with the sizes that a fake one has in the example."""
    sizes = [estimate(size, 2) for size in fake.shape]
    return torch.empty(sizes, dtype=fake.dtype, device=fake.device)


def default_opset() -> int:
    """The opset that ``torch.onnx.export`` writes unless it is told another."""
    from torch.onnx import _constants

    return _constants.ONNX_DEFAULT_OPSET


# Mend the serializer of `torch.export` for the operators of boxes, and rein in its reader.


def _serialize_numbers(patches: Patches) -> None:
    """Before torch 2.16 it rejects a symbolic number among an operator's several results.

    It tests for its own schema's ``SymInt`` there, and not PyTorch's. All else can handle such a
    result, so this only steps around that test, in any thread.
    """
    from torch._export.serde.serialize import GraphModuleSerializer

    original = GraphModuleSerializer.serialize_outputs

    def serialize_outputs(self: Any, node: fx.Node) -> Any:
        values = node.meta.get("val")
        if not (isinstance(values, tuple | list) and any(isinstance(v, Symbolic) for v in values)):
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


def unpickling_with(module: Any) -> contextlib.AbstractContextManager[None]:
    """Have ``torch.export.load`` use this in place of ``pickle``. It has no such option."""
    from torch.export.pt2_archive import _package

    original = torch.load

    def load(file: Any, *args: Any, **kwargs: Any) -> Any:
        kwargs |= {"weights_only": False, "pickle_module": module}
        return original(file, *args, **kwargs)

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise ValueError("it holds compiled code or TorchScript")

    readers = [(torch, "load", load), (pickle, "loads", module.loads)]
    loaders = (torch.jit, "load"), (_package, "_load_aoti")
    refused = [(owner, name, refuse) for owner, name in loaders if hasattr(owner, name)]
    return thread_patches(lambda: [*readers, *refused])()
