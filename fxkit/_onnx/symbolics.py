"""Turn a call that has a ``symbolic`` into ONNX nodes, and stand in for it during the export.

The nodes come from running the TorchScript exporter on that one call, and are kept as a small
model, a ``Fragment``. ``torch.export`` meanwhile records one operator for the call::

    fxkit_onnx.symbolic(fragment=3, inputs=[x, weight])

Its fake kernel gives each result the sizes that ONNX has inferred, and leaves the others open.
"""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import warnings
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import Box
from fxkit._compat import shapes
from fxkit._compat.dispatch import has_values, outside_capture, tree_leaves, tree_map_only, version
from fxkit._compat.exporters import empty_example, known_value, outside_jit_trace
from fxkit._compat.shapes import with_hint
from fxkit._errors import FxkitError, explaining
from fxkit._operators.real_runs import FILLS, Fill, MadeUpRuns
from fxkit._state.dry_run import dry_run
from fxkit._state.functions import signature_of_function
from fxkit._state.structure import tensors_in
from fxkit._state.thread import thread_state


class _SizeOf(NamedTuple):
    """A size that is the same as one of an input."""

    input: int
    dimension: int


class _AnySize(NamedTuple):
    """A size that only the runtime knows."""

    example: int


class _SymbolicResult(NamedTuple):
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
    outputs: list[_SymbolicResult]
    number: int = field(default_factory=itertools.count().__next__)


_fragments: weakref.WeakValueDictionary[int, Fragment] = weakref.WeakValueDictionary()
torch.library.define("fxkit_onnx::symbolic", "(int fragment, Tensor[] inputs) -> Tensor[]")


def _fake_results(fragment: int, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    def resolve(size: int | _SizeOf | _AnySize) -> Any:
        if isinstance(size, _SizeOf):
            return inputs[size.input].shape[size.dimension]
        new_size = torch.library.get_ctx().new_dynamic_size
        return with_hint(new_size(), size.example) if isinstance(size, _AnySize) else size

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
        outputs.append(_SymbolicResult(known, example.dtype, example.device))
    used = [names.index(value.name) for value in model.graph.inputs]
    return Fragment(call.name, model, used, outputs)


# Call a `symbolic` under the TorchScript exporter, the only source of a real graph context.
#
# That exporter calls the `symbolic` of each `autograd.Function` that it has traced. So a box's
# call is traced as a Function made on the spot, whose forward returns example results as constants.
# This serves both `to_onnx` and a user's own `torch.onnx.export(dynamo=False)`.


def call_with_symbolic(box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run a box under ``torch.jit.trace`` so that the exporter puts its symbolic in its place."""
    if not torch.onnx.is_in_onnx_export():
        return box.run(*args, **kwargs)
    with outside_jit_trace(), torch.no_grad():
        result = box.run(*args, **kwargs)
    call = SymbolicCall(box, args, kwargs)
    outputs = apply_symbolic(call.name, call.emit, call.tensors, call.result_tensors(result))
    return with_tensors(result, outputs)


def with_tensors(tree: Any, replacements: Sequence[Any]) -> Any:
    """A copy of ``tree`` whose tensors are the replacements, in order."""
    remaining = iter(replacements)
    return tree_map_only(torch.Tensor, lambda _: next(remaining), tree)


class SymbolicCall:
    """One call of a box that has a symbolic, as a function of its tensors alone."""

    def __init__(self, box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.box: Box[..., Any] = box
        self.name: str = box.name
        self.arguments = args, kwargs
        self.tensors = tensors_in(self.arguments)

    def run(self, *tensors: torch.Tensor) -> Any:
        """Call the forward with other tensors."""
        args, kwargs = with_tensors(self.arguments, tensors)
        return self.box.run(*args, **kwargs)

    def emit(self, g: Any, *values: Any) -> Any:
        """Call the symbolic, with values of the graph in place of the tensors."""
        symbolic: Any = self.box.onnx
        args, kwargs = _spelled_out(self.box.body, symbolic, *with_tensors(self.arguments, values))
        if self.box.is_module:
            return symbolic(args[0], g, *args[1:], **kwargs)
        return symbolic(g, *args, **kwargs)

    def result_tensors(self, result: Any) -> list[torch.Tensor]:
        """The tensors of the forward's result, which may hold nothing else but ``None``."""
        for leaf in tree_leaves(result):
            if not isinstance(leaf, torch.Tensor | None):
                raise FxkitError(
                    f"{self.name} returns a {type(leaf).__name__}, but its symbolic can only stand "
                    "for tensors. Return a tensor instead."
                )
        return tensors_in(result)


def _spelled_out(
    body: Callable[..., Any],
    symbolic: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments by position, as ``parse_args`` needs, with the defaults if they are wanted."""
    # A built-in has no signature, and a symbolic need not name the arguments that have defaults.
    with contextlib.suppress(TypeError, ValueError):
        bound = signature_of_function(body).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
        bound.apply_defaults()
        signature_of_function(symbolic).bind("g", *bound.args, **bound.kwargs)
        args, kwargs = bound.args, bound.kwargs
    return args, kwargs


def apply_symbolic(
    name: str,
    emit: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
    examples: Sequence[torch.Tensor],
    on_results: Callable[[list[Any]], None] = lambda values: None,
) -> tuple[torch.Tensor, ...]:
    """Trace one call that gives ``examples`` now, and ``emit``'s nodes in the exported graph.

    ``emit`` takes a graph context and a value for each input, and gives the result's values.
    """

    class Symbolic(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, *inputs: torch.Tensor) -> Any:
            with outside_jit_trace():
                constants = [example.detach() for example in examples]
            return tuple(constant.clone() for constant in constants)

        @staticmethod
        def symbolic(g: Any, *values: Any) -> Any:
            _accept_tensors(g)
            results = [v for v in tree_leaves(emit(g, *values)) if v is not None]
            are_values = all(isinstance(value, torch.Value) for value in results)
            if len(results) != len(examples) or not are_values:
                raise FxkitError(
                    f"{name} returns {len(examples)} tensor(s), so its symbolic must return as "
                    f"many values of the graph, not {results}. g.op(..., outputs=n) gives several."
                )
            results = [_typed_like(g, *pair, name) for pair in zip(results, examples, strict=True)]
            on_results(results)
            return results[0] if len(results) == 1 else tuple(results)

    return Symbolic.apply(*inputs)


def _accept_tensors(g: Any) -> None:
    """Let ``g.op`` take a module's weight as an input. By itself it takes only single numbers."""
    op = g.op

    def op_with_constants(kind: str, *inputs: Any, **attributes: Any) -> Any:
        values = [op("Constant", value_t=x.detach()) if torch.is_tensor(x) else x for x in inputs]
        return op(kind, *values, **tree_map_only(torch.Tensor, torch.detach, attributes))

    g.op = op_with_constants


def _typed_like(g: Any, value: Any, example: torch.Tensor, name: str) -> Any:
    """The value with the dtype and the rank of the forward's result, but none of its sizes."""
    sizes = value.type().varyingSizes()
    if sizes is not None and len(sizes) != example.ndim:
        raise FxkitError(
            f"{name} returns a tensor with {example.ndim} dimension(s), but its symbolic gives one "
            f"with {len(sizes)}. Make the two agree."
        )
    if value.type().dtype() not in (None, example.dtype):
        value = g.op("CastLike", value, example.new_zeros(()))
    if sizes is None:
        value.setType(value.type().with_sizes([None] * example.ndim))
    return value.setType(value.type().with_dtype(example.dtype))


# Find out what a call that has a `symbolic` returns: its structure, its dtypes and its ranks.
#
# Its forward is often a stub or NumPy, so it runs on real tensors. In order of preference:
#
# 1. The model runs once on the user's example, and each such call's result is noted.
# 2. A call that the example does not reach runs on made-up values, on the CPU, with a time limit.
# 3. On an accelerator, where a kernel that rejects its input can end the process, it runs on fakes.


class ExampleResults:
    """The results that the calls with a symbolic give on the user's example."""

    def __init__(self, model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """``model`` is ``None`` if there is no real example."""
        self._model, self._args, self._kwargs = model, args, kwargs
        #: Whether ``record`` has yet to be called. Most exports never need it.
        self.is_pending = model is not None
        #: For each kind of call a result, and whether the call has written to an argument.
        self._results: dict[Hashable, tuple[Any, bool]] = {}

    def record(self) -> None:
        """Run the model on the example, as the thread's tracer, and undo that."""
        self.is_pending = False
        # A model that is written for export alone may fail. The calls after that are not reached.
        with (
            dry_run(self._model, self._args, self._kwargs),
            thread_state(tracer=self),
            torch.no_grad(),
            contextlib.suppress(Exception),
        ):
            self._model(*self._args, **self._kwargs)

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if box.onnx is None:
            return box.run(*args, **kwargs)
        call = SymbolicCall(box, args, kwargs)
        result, wrote = _run(call, call.tensors)
        if all(map(has_values, call.tensors)) and (wrote or _kind_of(call) not in self._results):
            self._results[_kind_of(call)] = tree_map_only(Tensor, torch.clone, result), wrote
        return result

    def result_of(self, call: SymbolicCall) -> Any:
        """A result, with real tensors, like that of a call which the export makes on fake ones."""
        kind = _kind_of(call)
        with outside_capture(), torch.no_grad():
            if kind in self._results:
                result, wrote = self._results[kind]
            elif all(tensor.device.type == "cpu" for tensor in call.tensors):
                result, wrote = _on_made_up_values(call)
            else:
                result, wrote = _on_fakes(call)
        if wrote:
            raise FxkitError(
                f"{call.name} writes to an argument, which its symbolic cannot do. Return the new "
                "value instead."
            )
        return result


def _kind_of(call: SymbolicCall) -> Hashable:
    """Equal for calls whose results have the same form. Modules count by identity."""

    def describe(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor):
            return leaf.dtype, leaf.device, tuple(map(shapes.hint, leaf.shape))
        leaf = shapes.hint(leaf)
        return repr(leaf) if isinstance(leaf, int | float | str | None) else id(leaf)

    return call.name, *call.arguments[1], *map(describe, tree_leaves(call.arguments))


def _run(call: SymbolicCall, tensors: Sequence[Tensor]) -> tuple[Any, bool]:
    """The forward's result, and whether it wrote to an argument."""
    before = list(map(version, tensors))
    with thread_state(tracer=None):
        result = call.run(*tensors)
    return result, before != list(map(version, tensors))


def _on_made_up_values(call: SymbolicCall) -> tuple[Any, bool]:
    runs, failures = MadeUpRuns(()), []
    for fill in FILLS:
        with dry_run(call.box, call.arguments):
            tensors = [_made_up(tensor, fill) for tensor in call.tensors]
            try:
                return runs.call(functools.partial(_run, call, tensors))
            except Exception as error:  # The next values may suit it.
                failures.append(error)
    raise _unknown_result(call, "made-up values", failures[0]) from failures[0]


def _made_up(fake: Tensor, fill: Fill) -> Tensor:
    tensor, constant = empty_example(fake), known_value(fake)
    return tensor.copy_(fill(tensor, torch.Generator()) if constant is None else constant)


def _on_fakes(call: SymbolicCall) -> tuple[Any, bool]:
    try:
        with dry_run(call.box, call.arguments, on_fakes=True), shapes.Sandbox().mode:
            result, wrote = _run(call, list(map(empty_example, call.tensors)))
    except Exception as error:
        raise _unknown_result(call, "fake tensors", error) from error
    return tree_map_only(Tensor, empty_example, result), wrote


def _unknown_result(call: SymbolicCall, inputs: str, error: Exception) -> FxkitError:
    return FxkitError(
        f"{call.name} fails on {inputs}, on which it is run for the dtypes and ranks of its "
        f"result: {error!r}. Export with an example that reaches it, or let it return any tensors "
        "of those kinds during an export (torch.onnx.is_in_onnx_export())."
    )
