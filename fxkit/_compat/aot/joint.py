"""Have AOTAutograd trace a function's forward and backward into one graph.

Importing this imports Dynamo.
"""

from __future__ import annotations

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch._export.non_strict_utils import make_fake_inputs
from torch._functorch._aot_autograd import descriptors
from torch._functorch.aot_autograd import aot_export_joint_with_descriptors
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.runtime_assert import insert_deferred_runtime_asserts
from torch.utils._pytree import tree_leaves, tree_map_only

from fxkit._compat.aot.recurrent import training_recurrent_layers
from fxkit._compat.patching import Patches, ThreadPatches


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


def _run_checkpoints_once(patches: Patches) -> None:
    """Make ``torch.utils.checkpoint.checkpoint`` a plain call.

    A traced recomputation would compute things twice, and draw new random numbers the second time.
    Models import ``checkpoint`` by name, so the two things that it calls are patched in its place.
    This can go once AOTAutograd's export treats a checkpoint as Dynamo does.
    """

    def without_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    def call_once(function: Callable[..., Any], preserve_rng_state: bool, *args: Any) -> Any:
        return function(*args)

    module = torch.utils.checkpoint
    generator = "_checkpoint_without_reentrant_generator"
    if hasattr(module, f"{generator}_impl"):  # From torch 2.14, the other is only a wrapper of it.
        generator += "_impl"
    _without_checkpoints.replace(patches, module, generator, without_hooks)
    _without_checkpoints.replace(patches, module.CheckpointFunction, "apply", call_once)


_without_checkpoints = ThreadPatches(_run_checkpoints_once)


def joint_graph(
    function: Callable[..., Sequence[Any]],
    mode: FakeTensorMode,
    inputs: Sequence[Tensor],
    decompositions: dict[Any, Callable[..., Any]] | None,
) -> Joint:
    """Trace ``function`` on fake inputs, with a backward for each result that requires one."""
    module: Any = nn.Module()
    module.forward = types.MethodType(lambda self, *tensors: function(*tensors), module)
    with contextlib.ExitStack() as stack:
        stack.enter_context(_without_checkpoints.held())
        stack.enter_context(training_recurrent_layers())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(fx.traceback.preserve_node_meta())
        stack.enter_context(torch._guards.tracing(torch._guards.TracingContext(mode)))
        stack.enter_context(torch.compiler._compile_session_context())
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
