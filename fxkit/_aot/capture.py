"""``fxkit.aot_graphs``: trace a model's training step into one joint graph, and split that.

The model runs only here, on fake tensors. Whatever it does then besides calling operators, such as
printing or counting, would be missing from every step, and is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._aot.calling import CallingConvention, InputLayout, flatten_inputs, state_of, traits_of
from fxkit._aot.functional import FIX, FunctionalModel, move_lines_to_stack_traces, watching_effects
from fxkit._aot.graphs import AotGraphs
from fxkit._aot.split import split
from fxkit._boxes.ops.infer.metadata import current_autocast
from fxkit._compat.dispatch import FakeTensor, FakeTensorMode, storage_id
from fxkit._errors import (
    FxkitError,
    TraceError,
    check_model,
    checked_args,
    checked_kwargs,
    explaining,
)
from fxkit._tracers.judge import lost_notes, lost_state


def aot_graphs(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: dict[str, Any] | None = None,
    *,
    loss_index: int = 0,
    decompositions: Mapping[Any, Callable[..., Any]] | None = None,
    dynamic_shapes: Any = None,
) -> AotGraphs:
    """The forward and backward graphs of a model, made of ATen operators and boxes.

    Nothing is computed twice: what backward needs, forward returns. Each node has the user's lines
    in its ``stack_trace``.

    Args:
        model: A module, one of its methods, or a function.
        args: An example of its positional arguments.
        kwargs: An example of its keyword arguments.
        loss_index: Which of its flattened results is the scalar to differentiate.
        decompositions: Functions to trace in place of operators.
        dynamic_shapes: The sizes that may vary, as ``torch.export.export`` takes them.

    Example:
        >>> swish = fxkit.wrap(lambda x: x * x.sigmoid(), name="docs::gate")
        >>> x = torch.ones(2, requires_grad=True)
        >>> graphs = fxkit.aot_graphs(lambda x: swish(x).sum(), (x,))
        >>> [node.name for node in graphs.backward.graph.nodes if fxkit.box_of(node)]
        ['gate_backward']
    """
    from fxkit._compat.aot import joint as aot  # It imports Dynamo.

    check_model("aot_graphs", model)
    if not isinstance(decompositions, Mapping | None):
        raise FxkitError(
            "decompositions is a dict from operators to functions, "
            f"not a {type(decompositions).__name__}."
        )
    args, kwargs = checked_args(args), checked_kwargs(kwargs)
    owner = _owner_of(model)
    module = nn.Module() if owner is None else owner
    state = state_of(module)
    given = flatten_inputs(model, args, kwargs)
    function = FunctionalModel(model, module, given.tree, loss_index)
    forward = model.forward if isinstance(model, nn.Module) else model
    with explaining(FxkitError, "dynamic_shapes does not fit the arguments"):
        mode, fake_args, fake_kwargs = aot.fake_inputs(forward, args, kwargs, dynamic_shapes)

    with explaining(
        TraceError, "AOTAutograd cannot trace the model", f"If that needs real values, {FIX}"
    ):
        inputs = flatten_inputs(model, fake_args, fake_kwargs).tensors
        inputs = [_dense_fake(mode, tensor) for tensor in inputs]
        fakes = [*(_fake(mode, tensor) for tensor in state.values()), *inputs]
        # This watch is for backward. Each run of forward has one of its own.
        with watching_effects(function.changes, model, args, kwargs):
            joint = aot.joint_graph(function, mode, fakes, dict(decompositions or {}) or None)

    for change in lost_notes(function.changes, model, args, kwargs):
        raise lost_state(change.name)
    _refuse_frozen_state(joint.module, state)
    if not joint.gradients and owner is None:
        raise FxkitError(
            "The loss has gradients only for tensors that the function closes over, which its "
            "graphs take for constants. Pass the module itself, or one of its methods."
        )
    move_lines_to_stack_traces(joint.module)
    convention = CallingConvention(
        model=model,
        module=module,
        state={name: traits_of(tensor) for name, tensor in state.items()},
        modes=[child.training for child in module.modules()],
        autocast=current_autocast(),
        inputs=given.tree,
        layouts=list(map(InputLayout.of, inputs)),
        sizes_fit=aot.size_check(mode, inputs),
        result=function.result,
        result_count=len(joint.outputs) - len(function.rebound),
        written=[*function.rebound, *joint.written],
        gradients=list(joint.gradients),
    )
    parameters = dict(module.named_parameters())
    labels = [("parameter" if name in parameters else "buffer", name) for name in state]
    labels += [("input", name) for name in given.names]
    return AotGraphs(*split(joint, labels, function.loss), convention)


def _owner_of(model: object) -> nn.Module | None:
    """The module whose state the graphs take. A method brings it only if it can be trained."""
    if isinstance(model, nn.Module):
        return model
    owner = getattr(model, "__self__", None)
    is_trained = isinstance(owner, nn.Module) and any(p.requires_grad for p in owner.parameters())
    return owner if is_trained else None


def _fake(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    return (
        tensor if isinstance(tensor, FakeTensor) else mode.from_tensor(tensor, static_shapes=True)
    )


def _dense_fake(mode: FakeTensorMode, tensor: Tensor) -> Tensor:
    """Each input is its own dense tensor, whatever memory the example shares or skips."""
    fake = _fake(mode, tensor)
    with mode:
        return torch.empty_like(fake).requires_grad_(fake.requires_grad)


def _refuse_frozen_state(joint: fx.GraphModule, state: dict[str, Tensor]) -> None:
    """Refuse a constant of the graph that shares its memory with a parameter or a buffer."""
    names = {storage_id(tensor): name for name, tensor in state.items()}
    for node in joint.graph.find_nodes(op="get_attr"):
        constant = getattr(joint, node.target)
        if isinstance(constant, Tensor) and storage_id(constant) in names:
            raise TraceError(
                f"The model reaches {names[storage_id(constant)]} through a view or a reference "
                "that it keeps, so the graphs would take it for a constant. Read it from its "
                "module on every call."
            )
