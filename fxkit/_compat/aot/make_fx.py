"""Trace a function on fake tensors into ATen operators, and run Dynamo's graphs on fake tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._pytree import tree_leaves

from fxkit._compat.dispatch import storage_id

aten = torch.ops.aten

enter_autocast = torch.amp.autocast_mode._enter_autocast
exit_autocast = torch.amp.autocast_mode._exit_autocast
#: The targets with which a graph from Dynamo enters and leaves a mode.
MODE_SWITCHES = (
    torch._C._set_grad_enabled,
    enter_autocast,
    exit_autocast,
    torch.autograd.grad_mode._enter_inference_mode,
    torch.autograd.grad_mode._exit_inference_mode,
)
cast = aten._to_copy.default
assert_scalar = aten._assert_scalar.default
assert_tensor_metadata = aten._assert_tensor_metadata.default


def trace_on_fakes(
    function: Callable[..., Any],
    inputs: Sequence[Any],
    mode: FakeTensorMode,
    *,
    pre_dispatch: bool = False,
) -> fx.GraphModule:
    """``make_fx`` for inputs that are fake already. The graph has a placeholder for each.

    With ``pre_dispatch`` it records operators before autocast and autograd have seen them, as
    ``torch.export`` does, so the graph can take the function's place in front of AOTAutograd.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    # The "real" mode takes its inputs as they are. The others would look for a fake mode.
    trace = make_fx(lambda *args: function(*args), tracing_mode="real", pre_dispatch=pre_dispatch)
    with mode, enable_python_dispatcher():
        module: fx.GraphModule = trace(*inputs)
    for index, node in enumerate(module.graph.find_nodes(op="placeholder")):
        node.target = node.name = f"input_{index}"
    module.graph.set_codegen(fx.graph.CodeGen())
    return module


def functionalized(
    module: fx.GraphModule, inputs: Sequence[Any], mode: FakeTensorMode
) -> fx.GraphModule:
    """A trace with no operator that works in place."""
    if not any(map(is_mutating, module.graph.nodes)):
        return module
    drop_detaches(module.graph)
    module.recompile()
    return trace_on_fakes(torch.func.functionalize(module.forward), inputs, mode)


def drop_detaches(graph: fx.Graph) -> None:
    """Remove what was only for autograd, from a graph that autograd has run through."""
    for node in graph.find_nodes(op="call_function", target=aten.detach.default):
        node.replace_all_uses_with(node.all_input_nodes[0])
        graph.erase_node(node)


def accept_any_strides(graph: fx.Graph) -> None:
    """Turn each ``view`` that the example's strides allowed into a ``reshape``, unless it is written."""
    writers = [node.all_input_nodes[0] for node in graph.nodes if is_mutating(node)]
    written = {storage_id(leaf) for node in writers for leaf in tree_leaves(node.meta["val"])}
    for target in aten.view.default, aten._unsafe_view.default:
        for node in graph.find_nodes(op="call_function", target=target):
            if not written or storage_id(node.meta["val"]) not in written:
                node.target = aten.reshape.default


def is_mutating(node: fx.Node) -> bool:
    """Whether the node calls an operator whose schema has it write to an argument."""
    return isinstance(node.target, OpOverload) and node.target._schema.is_mutable


def is_functionalizing(node: fx.Node) -> bool:
    """Whether it is AOTAutograd's wrapper of an operator that writes. Its result has the copies."""
    return node.target is torch.ops.higher_order.auto_functionalized_v2


def functionalized_argument(node: fx.Node, name: str) -> Any:
    """An argument of the operator in such a wrapper. For one that is written to, its base."""
    bases: Any = node.kwargs["_all_bases"]
    index = node.kwargs.get(f"_{name}_base_index")
    return node.kwargs.get(name) if index is None else bases[index]


def call_functionalized(op: OpOverload, **kwargs: Any) -> Any:
    """Do what such a wrapper does: copy the bases, and call the operator on views of the copies."""
    bases = [None if base is None else base.clone() for base in kwargs.pop("_all_bases")]
    # Its own copies are made with `as_strided`, which would fix where in its memory a base begins.
    return auto_functionalized_v2_dense(op, (), _all_bases=bases, **kwargs)


def addresses_memory(node: fx.Node) -> bool:
    """Whether such a wrapper finds a view by its place in memory, and not in its base."""
    return any(name.endswith("_storage_offset") for name in node.kwargs)


def fake_mode_of(values: Any) -> FakeTensorMode | None:
    """The mode of the first fake tensor in a pytree."""
    fakes = (leaf for leaf in tree_leaves(values) if isinstance(leaf, FakeTensor))
    return next((fake.fake_mode for fake in fakes), None)


def is_plain_fake(tensor: Tensor) -> bool:
    """Whether it stands for an ordinary tensor, and for no subclass or ``torch.func`` wrapper."""
    return type(tensor) is FakeTensor


def data_dependent_symbols(value: Any) -> set[Any]:
    """The symbols in a fake value that stand for numbers computed from a tensor's data."""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    symbolic = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool
    return set(free_unbacked_symbols([v for v in tree_leaves(value) if isinstance(v, symbolic)]))


def ignoring_new_symbols(mode: FakeTensorMode) -> contextlib.AbstractContextManager[None]:
    """Data-dependent numbers that come up meanwhile need no node in the mode's own graph."""
    shape_env = mode.shape_env
    return shape_env.ignore_fresh_unbacked_symbols() if shape_env else contextlib.nullcontext()


@contextlib.contextmanager
def running_on_fakes(mode: FakeTensorMode) -> Iterator[None]:
    """Run operators on fake tensors with symbolic sizes, only to see what comes out."""
    with mode, enable_python_dispatcher(), ignoring_new_symbols(mode):
        yield


@contextlib.contextmanager
def modes_restored() -> Iterator[None]:
    """Put the grad mode and autocast back afterwards. A graph may end with them switched."""
    devices = torch._C._autocast_supported_devices()
    autocast = [(d, torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in devices]
    nesting = torch.autocast_increment_nesting()
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()):
            yield
    finally:
        while torch.autocast_decrement_nesting() >= nesting:
            pass
        for device, enabled, dtype in autocast:
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)


def runs_subgraphs_without_grad(node: fx.Node) -> bool:
    """Whether it is Dynamo's node for an ``autograd.Function``."""
    return node.target is getattr(torch.ops.higher_order, "autograd_function_apply", None)


def is_autocast_block(node: fx.Node) -> bool:
    """Whether it is export's node for a ``with torch.autocast(...)``, with those settings first."""
    return node.target is getattr(torch.ops.higher_order, "wrap_with_autocast", None)
