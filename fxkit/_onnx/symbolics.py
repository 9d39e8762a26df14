"""Turn a call that has a ``symbolic`` into ONNX nodes, and stand in for it during the export."""

from __future__ import annotations

import contextlib
import io
import itertools
import warnings
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import fx, nn

from fxkit._compat.dispatch import outside_capture, version
from fxkit._compat.onnx import known_value, made_real, unknown_size
from fxkit._errors import FxkitError
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.thread import thread_state
from fxkit._onnx.legacy import SymbolicCall, apply_symbolic, with_tensors


class _SizeOf(NamedTuple):
    input: int
    dimension: int


class _AnySize(NamedTuple):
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


def infer_metadata(call: SymbolicCall) -> Any:
    """Run the forward on made-up values, for the dtypes and ranks of its result."""
    failures = []
    # Random numbers suit most arithmetic, zeros every index, and an identity matrix linear algebra.
    for fill in (torch.rand_like, torch.ones_like, _identity_like):
        with outside_capture(), torch.no_grad(), forked_generators(), muted():
            tensors = [_made_up(tensor, fill) for tensor in call.tensors]
            versions = list(map(version, tensors))
            try:
                with thread_state(tracer=None, in_dry_run=True):
                    result = call.run(*tensors)
            except Exception as error:
                failures.append(error)
                continue
        if versions != list(map(version, tensors)):
            raise FxkitError(
                f"{call.name} writes to an argument, which its symbolic cannot do. Return the new "
                "value instead."
            )
        return result
    raise FxkitError(
        f"{call.name} fails on made-up values, on which it is run for the dtypes and ranks of its "
        f"result: {failures[0]!r}. Let it return any tensors of those kinds during an export "
        "(torch.onnx.is_in_onnx_export())."
    ) from failures[0]


def _identity_like(tensor: torch.Tensor) -> torch.Tensor:
    tensor = torch.zeros_like(tensor)
    if tensor.ndim > 1:
        tensor.diagonal(dim1=-2, dim2=-1).fill_(1)
    return tensor


def _made_up(fake: torch.Tensor, fill: Any = torch.ones_like) -> torch.Tensor:
    if (value := known_value(fake)) is not None:
        return value.detach().clone()
    zeros = made_real(fake)
    return zeros if fill is torch.rand_like and not zeros.is_floating_point() else fill(zeros)


def build_fragment(
    call: SymbolicCall, examples: Sequence[torch.Tensor], opset: int, domains: Mapping[str, int]
) -> Fragment:
    """Run the TorchScript exporter on this call alone."""
    names = [f"input_{position}" for position in range(len(call.tensors))]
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
        constants = map(known_value, call.tensors)
        pairs = zip(values, constants, strict=True)
        return call.emit(g, *(v if c is None else g.op("Constant", value_t=c) for v, c in pairs))

    def see(values: list[Any]) -> None:
        inferred[:] = [value.type().varyingSizes() for value in values]

    class OneCall(nn.Module):
        def forward(self, *inputs: torch.Tensor) -> Any:
            return apply_symbolic(call.name, emit, inputs, examples, see)

    file: Any = io.BytesIO()
    with outside_capture(), _explaining_failure(call.name), warnings.catch_warnings():
        warnings.filterwarnings("ignore", module=r"torch\.")
        warnings.filterwarnings("ignore", category=DeprecationWarning)
        torch.onnx.export(
            OneCall(),
            tuple(map(_made_up, call.tensors)),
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


@contextlib.contextmanager
def _explaining_failure(name: str) -> Iterator[None]:
    try:
        yield
    except FxkitError:
        raise
    except Exception as error:
        raise FxkitError(f"The symbolic of {name} failed: {error!r}") from error
