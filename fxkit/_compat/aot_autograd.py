"""The private parts of AOTAutograd and ``make_fx``: joint graphs, and tracing on fake tensors.

What would import Dynamo or SymPy is imported only when it is called.
"""

from __future__ import annotations

import contextlib
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch._decomp import decompositions
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch._aot_autograd import descriptors
from torch._higher_order_ops.auto_functionalize import auto_functionalized_v2_dense
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._pytree import tree_leaves, tree_map_only

from fxkit._compat.dispatch import aten, storage_id
from fxkit._compat.patching import Patches, thread_patches
from fxkit._compat.tracing import checkpoint_generator, is_mutating_operator


class Joint(NamedTuple):
    """A joint graph, with the meaning of each of its inputs and outputs."""

    module: fx.GraphModule
    #: The placeholder for each input, in order.
    inputs: list[fx.Node]
    #: The placeholder of each incoming gradient, and whose it is: that of ``("output", index)``,
    #: or of the new value of ``("input", index)``.
    tangents: dict[fx.Node, tuple[str, int]]
    outputs: list[Any]
    #: New values and gradients, by the index of their input.
    written: dict[int, fx.Node]
    gradients: dict[int, fx.Node]
    #: The nodes that were recorded while autograd ran.
    backward: set[fx.Node]


def fake_inputs(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[FakeTensorMode, Any, Any]:
    """A fake mode, and the arguments with symbolic sizes where ``dynamic_shapes`` asks for them."""
    from torch._export.non_strict_utils import make_fake_inputs
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    if dynamic_shapes is None:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), args, kwargs
    holder: Any = nn.Module()
    holder.forward = forward
    # PyTorch marks the dynamic sizes in attributes of the tensors that it is given.
    args, kwargs = tree_map_only(
        Tensor, lambda tensor: tensor.detach().requires_grad_(tensor.requires_grad), (args, kwargs)
    )
    made: Any = make_fake_inputs(holder, args, kwargs, dynamic_shapes)
    mode, args, kwargs, *_ = made
    return mode, args, kwargs


def size_check(mode: FakeTensorMode, fakes: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Tells whether real tensors have sizes for which the trace holds."""
    shapes: Any = mode.shape_env
    code = shapes.produce_guards_expression(fakes, ignore_static=False)
    return lambda tensors: not code or bool(shapes.evaluate_guards_expression(code, tensors))


@thread_patches
def _without_checkpoints() -> Iterator[tuple[object, str, Any]]:
    """Make ``torch.utils.checkpoint.checkpoint`` a plain call.

    A traced recomputation would compute things twice, and draw new random numbers the second time.
    Models import ``checkpoint`` by name, so the two things that it calls are patched in its place.
    This can go once AOTAutograd's export treats a checkpoint as Dynamo does.
    """

    def without_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def call_once(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    yield torch.utils.checkpoint, checkpoint_generator()[0], without_hooks
    yield torch.utils.checkpoint.CheckpointFunction, "apply", call_once


def joint_graph(
    function: Callable[..., Sequence[Any]],
    mode: FakeTensorMode,
    inputs: Sequence[Tensor],
    decompositions: dict[Any, Callable[..., Any]] | None,
) -> Joint:
    """Trace ``function`` on fake inputs, with a backward for each result that requires one."""
    from torch._functorch.aot_autograd import aot_export_joint_with_descriptors

    module: Any = nn.Module()
    module.forward = types.MethodType(lambda self, *tensors: function(*tensors), module)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_checkpoints())
        stack.enter_context(training_recurrent_layers())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(fx.traceback.preserve_node_meta())
        stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(mode)))
        if hasattr(torch.compiler, "_compile_session_context"):
            stack.enter_context(torch.compiler._compile_session_context())
        else:
            stack.enter_context(Patches()).set(torch.compiler, "_is_compiling_flag", True)
        traced = aot_export_joint_with_descriptors(
            stack, module, tuple(inputs), decompositions=decompositions
        ).graph_module
    shapes: Any = mode.shape_env
    if shapes.deferred_runtime_asserts:
        insert_deferred_runtime_asserts(traced, shapes, "joint", export=True)
    return _described(traced)


def _described(traced: fx.GraphModule) -> Joint:
    """Sort the graph's inputs and outputs by the descriptors that AOTAutograd has left on them."""
    late = "is_backward", "must_be_in_backward"
    backward = {node for node in traced.graph.nodes if node.meta.get("partitioner_tag") in late}
    joint = Joint(traced, [], {}, [], {}, {}, backward)
    for node in traced.graph.find_nodes(op="placeholder"):
        match node.meta["desc"]:
            case descriptors.PlainAOTInput():
                joint.inputs.append(node)
            case descriptors.TangentAOTInput(output=descriptors.PlainAOTOutput(idx=index)):
                joint.tangents[node] = "output", index
            case descriptors.TangentAOTInput(
                output=descriptors.InputMutationAOTOutput(mutated_input=source)
            ):
                joint.tangents[node] = "input", source.idx  # type: ignore[attr-defined]
            case other:
                raise NotImplementedError(f"inputs that share memory, or ordered effects: {other}")
    last = traced.graph.output_node()
    values = tree_leaves(last.args[0])
    for value, description in zip(values, last.meta["desc"], strict=True):
        match description:
            case descriptors.PlainAOTOutput():
                joint.outputs.append(value)
            case descriptors.InputMutationAOTOutput(mutated_input=source):
                joint.written[source.idx] = value  # type: ignore[attr-defined]
            case descriptors.GradAOTOutput(grad_of=source) if value is not None:
                joint.gradients[source.idx] = value  # type: ignore[attr-defined]
    return joint


# Trace a function on fake tensors into ATen operators, and run Dynamo's graphs on fake tensors.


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
    if not any(is_mutating_operator(node.target) for node in module.graph.nodes):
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
    """Turn each ``view`` that is not written to into a ``reshape``, which takes any strides."""
    writers = [node.all_input_nodes[0] for node in graph.nodes if is_mutating_operator(node.target)]
    written = {storage_id(leaf) for node in writers for leaf in tree_leaves(node.meta["val"])}
    for target in aten.view.default, aten._unsafe_view.default:
        for node in graph.find_nodes(op="call_function", target=target):
            if not written or storage_id(node.meta["val"]) not in written:
                node.target = aten.reshape.default


def is_functionalizing(node: fx.Node) -> bool:
    """Whether it is AOTAutograd's wrapper of an operator that writes. Its result has the copies."""
    return node.target is torch.ops.higher_order.auto_functionalized_v2


def functionalized_argument(node: fx.Node, name: str) -> Any:
    """An argument of the operator in such a wrapper. For one that is written to, its base."""
    bases: Any = node.kwargs["_all_bases"]
    index = node.kwargs.get(f"_{name}_base_index")
    return node.kwargs.get(name) if index is None else bases[index]


def call_functionalized(op: Any, /, **kwargs: Any) -> Any:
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


# Mend PyTorch's decomposition of RNN, GRU and LSTM while this thread captures a training step.
#
# AOTAutograd traces these layers through Python decompositions, which have two faults: they leave
# out the dropout between layers, and for an LSTM on a CPU they pick a kernel whose backward fails
# in a graph. Neither has a hook, so they are patched. Each patch can go when its fault is gone
# upstream.


@thread_patches
def training_recurrent_layers() -> Iterator[tuple[object, str, Any]]:
    """A block in which the decompositions of recurrent layers are fit for training."""
    run_layers: Any = decompositions._rnn_helper
    select: Any = decompositions.select_one_layer_lstm_function

    def run_with_dropout(x: Tensor, hidden: Any, weights: Any, has_biases: bool, *rest: Any) -> Any:
        """Give the decomposition one layer at a time, and apply the dropout in between."""
        layers, dropout, train, bidirectional, batch_first, step = rest
        if not (train and dropout):
            return run_layers(x, hidden, weights, has_biases, *rest)
        directions = 2 if bidirectional else 1
        one_layer = 1, 0.0, train, bidirectional, False, step
        x = x.transpose(0, 1) if batch_first else x
        final_states = []
        for layer in range(layers):
            if layer > 0:
                x = torch.dropout(x, dropout, train=True)
            own = slice(layer * directions, (layer + 1) * directions)
            x, states = run_layers(x, hidden[own], weights[own], has_biases, *one_layer)
            final_states += states
        return x.transpose(0, 1) if batch_first else x, final_states

    def select_for_training(*args: Any) -> Any:
        """Take the plain LSTM. In a graph, oneDNN's gives its backward no workspace."""
        return decompositions.one_layer_lstm if torch.is_grad_enabled() else select(*args)

    yield decompositions, "_rnn_helper", run_with_dropout
    yield decompositions, "select_one_layer_lstm_function", select_for_training


@thread_patches
def triton_launches_skipped() -> Iterator[tuple[object, str, Any]]:
    """A block in which ``kernel[grid](...)`` does nothing, so that it takes fake tensors."""
    if jit := sys.modules.get("triton.runtime.jit"):
        yield jit.KernelInterface, "__getitem__", lambda *grid: lambda *args, **kwargs: None
