"""Turn a call that has a ``symbolic`` into ONNX nodes, and stand in for it during the export.

The nodes come from running the TorchScript exporter on that one call, and are kept as a small
model, a ``Fragment``. ``torch.export`` meanwhile records one operator for the call::

    fxkit_onnx.symbolic(fragment=3, inputs=[x, weight])

Its fake kernel gives each result the sizes that ONNX has inferred, and leaves the others open.
"""

from __future__ import annotations

import io
import itertools
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import fx, nn

from fxkit._compat.dispatch import outside_capture
from fxkit._compat.export.onnx import empty_example, known_value, unknown_size
from fxkit._errors import FxkitError, explaining
from fxkit._onnx.legacy import SymbolicCall, apply_symbolic, with_tensors


class _SizeOf(NamedTuple):
    """A size that is the same as one of an input."""

    input: int
    dimension: int


class _AnySize(NamedTuple):
    """A size that only the runtime knows."""

    example: int


class _Output(NamedTuple):
    sizes: list[int | _SizeOf | _AnySize]
    dtype: torch.dtype
    device: torch.device


@dataclass
class Fragment:
    """What a symbolic made of one call."""

    name: str
    model: ir.Model
    #: Which of the call's tensors the model takes.
    used: list[int]
    outputs: list[_Output]
    number: int = field(default_factory=itertools.count().__next__)


_fragments: weakref.WeakValueDictionary[int, Fragment] = weakref.WeakValueDictionary()
torch.library.define("fxkit_onnx::symbolic", "(int fragment, Tensor[] inputs) -> Tensor[]")


def _fake_results(fragment: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    def resolve(size: int | _SizeOf | _AnySize) -> Any:
        if isinstance(size, _SizeOf):
            return inputs[size.input].shape[size.dimension]
        return unknown_size(size.example) if isinstance(size, _AnySize) else size

    return [
        torch.empty([resolve(size) for size in sizes], dtype=dtype, device=device)
        for sizes, dtype, device in _fragments[fragment].outputs
    ]


torch.library.register_fake("fxkit_onnx::symbolic", _fake_results)


def fragment_of(node: fx.Node) -> Fragment | None:
    """The fragment that a node of the exported program stands for."""
    is_stand_in = node.target is torch.ops.fxkit_onnx.symbolic.default
    return _fragments[node.args[0]] if is_stand_in else None  # type: ignore[index]


def stand_in(fragment: Fragment, call: SymbolicCall, example: Any) -> Any:
    """Put one operator for the call into the graph that is being exported."""
    _fragments[fragment.number] = fragment
    outputs = torch.ops.fxkit_onnx.symbolic.default(fragment.number, call.tensors)
    return with_tensors(example, outputs)


def build_fragment(
    call: SymbolicCall, examples: Sequence[torch.Tensor], opset: int, domains: Mapping[str, int]
) -> Fragment:
    """Run the TorchScript exporter on this call alone. ``examples`` are like its results."""
    names = [f"input_{position}" for position in range(len(call.tensors))]
    # Each dynamic size gets a label, by which it can be found again in the shapes of the results.
    dynamic = {
        f"{name}_size_{dimension}": _SizeOf(position, dimension)
        for position, (name, tensor) in enumerate(zip(names, call.tensors, strict=True))
        for dimension, size in enumerate(tensor.shape)
        if not isinstance(size, int)
    }
    axes: dict[str, dict[int, str]] = {name: {} for name in names}
    for label, size in dynamic.items():
        axes[names[size.input]][size.dimension] = label
    inferred: list[list[int | None]] = []

    def emit(g: Any, *values: Any) -> Any:
        # Constants are given as such, so that parse_args can read them.
        inputs = [
            value if constant is None else g.op("Constant", value_t=constant)
            for value, constant in zip(values, map(known_value, call.tensors), strict=True)
        ]
        return call.emit(g, *inputs)

    def note_sizes(values: list[Any]) -> None:
        inferred[:] = [value.type().varyingSizes() for value in values]

    class OneCall(nn.Module):
        def forward(self, *inputs: torch.Tensor) -> Any:
            return apply_symbolic(call.name, emit, inputs, examples, note_sizes)

    file: Any = io.BytesIO()
    with (
        outside_capture(),
        explaining(FxkitError, f"The symbolic of {call.name} failed"),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"torch\.")
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        torch.onnx.export(
            OneCall(),
            tuple(map(empty_example, call.tensors)),  # No kernel reads them.
            file,
            dynamo=False,
            opset_version=opset,
            input_names=names,
            dynamic_axes=axes,
            custom_opsets=dict(domains),
            do_constant_folding=False,
        )
    model = ir.from_proto(onnx.load_from_string(file.getvalue()))

    outputs = []
    for value, sizes, example in zip(model.graph.outputs, inferred, examples, strict=True):
        labels = [str(label) for label in value.shape]
        known = [
            dynamic.get(label, _AnySize(seen)) if size is None else size
            for size, label, seen in zip(sizes, labels, example.shape, strict=True)
        ]
        outputs.append(_Output(known, example.dtype, example.device))
    used = [names.index(value.name) for value in model.graph.inputs]
    return Fragment(call.name, model, used, outputs)
