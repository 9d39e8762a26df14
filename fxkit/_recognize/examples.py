"""What a node's value was on the example, in one form for every kind of graph.

A tensor is a ``TensorSpec``, several results are a tuple, and a number, a ``torch.Size`` or a dtype
is itself. A symbolic size counts as the value that it had.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.sketch import SKETCH, TensorSketch, TreeSketch
from fxkit._compat import aot_autograd, shapes
from fxkit._compat.aot_autograd import is_plain_fake
from fxkit._compat.patching import UNKNOWN
from fxkit._graph.runtime import enter_mode, leave_mode
from fxkit._lowering.calls import fetch_target, has_noted_value, noted_value
from fxkit._operators.metadata import Autocast, current_autocast, order_of
from fxkit._state.structure import LITERALS

#: Where trials run, whatever the model's device. Every build of PyTorch has ``float64`` there.
TRIAL_DEVICE = torch.device("cpu")


@dataclasses.dataclass(frozen=True)
class TensorSpec:
    """A dense tensor without its values."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    #: The dimensions from the outermost in memory to the innermost.
    order: tuple[int, ...]

    @property
    def is_differentiable(self) -> bool:
        return self.dtype.is_floating_point or self.dtype.is_complex

    def empty(self, device: torch.device | str, dtype: torch.dtype | None = None) -> Tensor:
        return torch.empty_permuted(
            self.shape, self.order, dtype=dtype or self.dtype, device=device
        )

    def with_shape(self, shape: Sequence[int]) -> TensorSpec:
        order = self.order if len(shape) == len(self.shape) else tuple(range(len(shape)))
        return TensorSpec(tuple(shape), self.dtype, self.device, order)


def example_of(node: fx.Node) -> Any:
    """The node's value on the example, or ``UNKNOWN``."""
    if has_noted_value(node):
        return describe(noted_value(node))
    if node.op == "get_attr":
        return describe(fetch_target(node))
    if node.target is getattr and node.args[1] in ("dtype", "device"):  # No sketch holds these.
        tensor = example_of(node.all_input_nodes[0])
        return getattr(tensor, node.args[1]) if isinstance(tensor, TensorSpec) else UNKNOWN
    return _from_sketch(node.meta.get(SKETCH))


def describe(value: object) -> Any:
    """A real or a fake value in the form of an example."""
    if isinstance(value, Tensor):
        is_plain = type(value) in (Tensor, nn.Parameter) or is_plain_fake(value)
        if not is_plain or value.layout is not torch.strided or value.is_nested:
            return UNKNOWN
        return _spec(value)
    if isinstance(value, tuple | list):
        items = [describe(item) for item in value]
        if any(item is UNKNOWN for item in items):
            return UNKNOWN
        return torch.Size(items) if isinstance(value, torch.Size) else tuple(items)
    if isinstance(value, shapes.Symbolic):
        return UNKNOWN if (hint := shapes.hint(value)) is None else hint
    return value if isinstance(value, LITERALS) else UNKNOWN


def _from_sketch(sketch: object) -> Any:
    if isinstance(sketch, TensorSketch) and sketch.stride is not None:
        return _spec(sketch)
    if not isinstance(sketch, TreeSketch):
        return UNKNOWN
    if not any(isinstance(leaf, TensorSketch) for leaf in sketch.leaves):
        return describe(sketch.make())
    items = tuple(map(_from_sketch, sketch.leaves))
    return UNKNOWN if any(item is UNKNOWN for item in items) else items


def _spec(tensor: Tensor | TensorSketch) -> Any:
    sizes = tuple(map(shapes.hint, tensor.shape))
    if None in sizes:
        return UNKNOWN
    strides = tensor.stride() if isinstance(tensor, Tensor) else tensor.stride or ()
    return TensorSpec(sizes, tensor.dtype, tensor.device, order_of(sizes, strides))


def specs_in(examples: Iterable[Any]) -> list[TensorSpec]:
    """The tensors among some examples, those in tuples too."""
    found = []
    for example in examples:
        if isinstance(example, TensorSpec):
            found.append(example)
        elif type(example) is tuple:
            found += specs_in(example)
    return found


def double_of(dtype: torch.dtype) -> torch.dtype:
    """The dtype that stands for this one in a trial."""
    if dtype.is_complex:
        return torch.complex128
    return torch.float64 if dtype.is_floating_point else dtype


def count_elements(examples: Iterable[Any]) -> int:
    return sum(math.prod(spec.shape) for spec in specs_in(examples))


def coarsest_dtype(examples: Iterable[Any]) -> torch.dtype:
    """The floating-point type with the fewest digits among some examples."""
    dtypes = [spec.dtype for spec in specs_in(examples) if spec.dtype.is_floating_point]
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps, default=torch.float32)


def is_large(examples: Iterable[Any]) -> bool:
    """Whether the tensors are too large to allocate only to see what shape comes of them.

    Code that is given tensors which were not meant for it may broadcast one against another.
    """
    specs = specs_in(examples)
    most_elements = max((math.prod(spec.shape) for spec in specs), default=0)
    longest = max((size for spec in specs for size in spec.shape), default=0)
    return most_elements > 2**18 or most_elements * longest > 2**25


def blanks(examples: Sequence[Any], *, on_meta: bool = False, in_double: bool = False) -> list[Any]:
    """Values to learn shapes from: zeros, or tensors without memory if some are large."""
    device = "meta" if on_meta or is_large(examples) else TRIAL_DEVICE

    def blank(example: Any) -> Any:
        if isinstance(example, TensorSpec):
            dtype = double_of(example.dtype) if in_double else example.dtype
            return example.empty(device, dtype).zero_()
        return tuple(map(blank, example)) if type(example) is tuple else example

    return [blank(example) for example in examples]


# Find out which nodes of a graph run under autocast, where a body may give other dtypes.


def autocast_of_nodes(module: fx.GraphModule) -> dict[fx.Node, Autocast]:
    """For each node, those of subgraphs too. The graph begins in this thread's autocast."""
    found: dict[fx.Node, Autocast] = {}

    def walk(graph: fx.Graph, autocast: Autocast) -> None:
        before: dict[Any, Autocast] = {}
        for node in graph.nodes:
            found[node] = autocast
            if node.target is enter_mode and node.args[0] == "autocast":
                before[node], autocast = autocast, _entered(autocast, node.args[1:])
            elif node.target is aot_autograd.enter_autocast:
                before[node], autocast = autocast, _entered(autocast, node.args)
            elif node.target in (leave_mode, aot_autograd.exit_autocast):
                autocast = before.get(node.args[0], autocast)
            is_block = aot_autograd.is_autocast_block(node)
            for subgraph in _subgraphs_of(node):
                walk(subgraph.graph, _entered(autocast, node.args) if is_block else autocast)

    walk(module.graph, current_autocast())
    return found


def _entered(outer: Autocast, settings: Sequence[Any]) -> Autocast:
    """The state inside ``torch.autocast(*settings)``. A setting that a node gives counts as on."""
    defaults: list[Any] = [None, None, True]
    device, dtype, enabled = [*settings, *defaults[len(settings) :]][:3]
    if not isinstance(device, str):
        return outer
    dtypes = dict(outer)
    if not enabled:
        dtypes.pop(device, None)
    elif isinstance(dtype, torch.dtype):
        dtypes[device] = dtype
    else:
        dtypes.setdefault(device, torch.get_autocast_dtype(device))
    return tuple(dtypes.items())


def _subgraphs_of(node: fx.Node) -> list[fx.GraphModule]:
    named = [given for given in node.all_input_nodes if given.op == "get_attr"]
    targets = map(fetch_target, [node] if node.op == "call_module" else named)
    return [target for target in targets if isinstance(target, fx.GraphModule)]


def on_trial_device(autocast: Autocast) -> Autocast:
    """The nearest thing to this autocast that a trial can have."""
    return tuple((TRIAL_DEVICE.type, dtype) for _, dtype in autocast[:1])
