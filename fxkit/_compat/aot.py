"""AOTAutograd's joint graph. Importing this imports Dynamo."""

from __future__ import annotations

import contextlib
import functools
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

from fxkit._compat.patching import Patches, SharedPatches
from fxkit._compat.recurrent import training_recurrent_layers


class Joint(NamedTuple):
    module: fx.GraphModule
    #: The placeholder for each input, in order.
    inputs: list[fx.Node]
    #: The placeholder of each incoming gradient, with the index of its output, if it has one.
    tangents: dict[fx.Node, int | None]
    outputs: list[Any]
    #: New values and gradients, by the index of their input.
    written: dict[int, fx.Node]
    gradients: dict[int, fx.Node]


def fake_inputs(
    forward: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], dynamic_shapes: Any
) -> tuple[FakeTensorMode, Any, Any]:
    """A fake mode, and the arguments with symbolic sizes where ``dynamic_shapes`` asks for them."""
    if dynamic_shapes is None:
        return FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), args, kwargs
    holder: Any = nn.Module()
    holder.forward = forward
    mode, args, kwargs, *_ = make_fake_inputs(holder, args, kwargs, dynamic_shapes)
    return mode, args, kwargs


def size_check(mode: FakeTensorMode, fakes: Sequence[Tensor]) -> Callable[[Sequence[Tensor]], bool]:
    """Tells whether real tensors have sizes for which the trace holds."""
    shapes: Any = mode.shape_env
    code = shapes.produce_guards_expression(fakes, ignore_static=False)
    return lambda tensors: not code or bool(shapes.evaluate_guards_expression(code, tensors))


def _run_checkpoints_once(patches: Patches) -> None:
    """A traced recomputation would draw new random numbers, and compute things twice."""

    def no_hooks(*args: Any, **kwargs: Any) -> Iterator[None]:
        yield

    module = torch.utils.checkpoint
    patches.set(module, "_checkpoint_without_reentrant_generator", no_hooks)
    run = staticmethod(lambda function, preserve_rng_state, *args: function(*args))
    patches.set(module.CheckpointFunction, "apply", run)


_without_checkpoints = SharedPatches(_run_checkpoints_once)


def joint_graph(
    function: Callable[..., Sequence[Any]],
    mode: FakeTensorMode,
    inputs: Sequence[Tensor],
    decompositions: Any,
) -> Joint:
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

    joint = Joint(traced, [], {}, [], {}, {})
    for node in traced.graph.find_nodes(op="placeholder"):
        match node.meta["desc"]:
            case descriptors.PlainAOTInput():
                joint.inputs.append(node)
            case descriptors.TangentAOTInput(output=output):
                is_plain = isinstance(output, descriptors.PlainAOTOutput)
                joint.tangents[node] = output.idx if is_plain else None  # type: ignore[attr-defined]
            case other:
                raise NotImplementedError(f"inputs that share memory, or ordered effects: {other}")
    last = traced.graph.output_node()
    values = torch.utils._pytree.tree_leaves(last.args[0])
    for value, description in zip(values, last.meta["desc"], strict=True):
        match description:
            case descriptors.PlainAOTOutput():
                joint.outputs.append(value)
            case descriptors.InputMutationAOTOutput(mutated_input=source):
                joint.written[source.idx] = value  # type: ignore[attr-defined]
            case descriptors.GradAOTOutput(grad_of=source) if value is not None:
                joint.gradients[source.idx] = value  # type: ignore[attr-defined]
    return joint


def is_backward(node: fx.Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def watched_backend(see: Callable[[fx.GraphModule, bool], object], inductor: bool) -> Any:
    """A ``torch.compile`` backend that calls ``see(graph, is_backward)`` for each graph."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch.aot_autograd import make_boxed_func
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    def run_as_it_is(is_backward: bool, module: fx.GraphModule, inputs: Any) -> Any:
        see(module, is_backward)
        return make_boxed_func(module)

    def generate_code(module: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
        see(module, bool(kwargs.get("is_backward")))
        return compile_fx_inner(module, *args, **kwargs)

    def backend(module: fx.GraphModule, inputs: Any) -> Any:
        with torch._functorch.config.patch(enable_autograd_cache=False):  # A hit shows no graph.
            if inductor:
                return compile_fx(module, inputs, inner_compile=generate_code)
            forward, backward = (functools.partial(run_as_it_is, one) for one in (False, True))
            return aot_autograd(fw_compiler=forward, bw_compiler=backward)(module, inputs)

    return backend


def eager_randomness() -> contextlib.AbstractContextManager[Any]:
    """Have Inductor draw the numbers that eager draws."""
    from torch._inductor import config

    patch: contextlib.AbstractContextManager[Any] = config.patch(fallback_random=True)
    return patch
