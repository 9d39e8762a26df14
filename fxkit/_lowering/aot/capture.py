"""Trace a model's training step into one joint graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.ops.flatten.tree import (
    SINGLE,
    Tree,
    UnflattenContext,
    Unsupported,
    flatten_result,
)
from fxkit._boxes.ops.infer.metadata import current_autocast, layout_of
from fxkit._compat.dispatch import FakeTensor, storage_id, tree_leaves, tree_map_only
from fxkit._compat.modules import is_plain_call
from fxkit._errors import FxkitError, TraceError, checked_args, user_line
from fxkit._graph.interpreter import Interpreter
from fxkit._lowering.aot.graphs import AotGraphs, Calling, flatten_inputs, state_of
from fxkit._lowering.aot.split import split
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.snapshot import Snapshot

_FIX = "Make that code a box, with fxkit.wrap or a Registry, or pass fxkit.trace(model, args)."
_DATA = vars(Tensor.__base__)["data"]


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

    Nothing is computed twice: what backward needs, forward returns.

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
    from fxkit._compat import aot

    if not callable(model):
        raise FxkitError(f"aot_graphs takes a module or a function, not a {type(model).__name__}.")
    args, kwargs = checked_args(args), kwargs or {}
    owner = _owner_of(model)
    module = nn.Module() if owner is None else owner
    state = state_of(module)
    tree, _, names = flatten_inputs(model, args, kwargs)
    step = _Step(model, module, state, tree, loss_index)
    with _explained(), _leaving_no_trace(module, args, kwargs):
        forward = model.forward if isinstance(model, nn.Module) else model
        mode, args, kwargs = aot.fake_inputs(forward, args, kwargs, dynamic_shapes)
        tensors = [*state.values(), *flatten_inputs(model, args, kwargs)[1]]
        fakes = [_fake(mode, tensor, is_input=i >= len(state)) for i, tensor in enumerate(tensors)]
        joint = aot.joint_graph(step, mode, fakes, decompositions and dict(decompositions))

    _refuse_frozen_state(joint.module, state)
    if not joint.gradients and owner is None:
        raise FxkitError(
            "The loss has gradients only for tensors that the function closes over, which its "
            "graphs take for constants. Pass the module itself, or one of its methods."
        )
    inputs = fakes[len(state) :]
    calling = Calling(
        model=model,
        module=module,
        state={name: _traits(tensor) for name, tensor in state.items()},
        modes=[one.training for one in module.modules()],
        autocast=current_autocast(),
        inputs=tree,
        layouts=[(one.dtype, one.device, one.ndim, layout_of(one)[0]) for one in inputs],
        sizes_fit=aot.size_check(mode, inputs),
        result=step.result,
        result_count=len(joint.outputs) - len(step.rebound),
        written=[*step.rebound, *joint.written],
        gradients=list(joint.gradients),
    )
    parameters = dict(module.named_parameters())
    roles = ["parameter" if name in parameters else "buffer" for name in state]
    labels = list(zip([*state, *names], [*roles, *["input"] * len(names)], strict=True))
    return AotGraphs(*split(joint, labels, step.loss, aot.is_backward), calling)


def _owner_of(model: Any) -> nn.Module | None:
    """The module whose state the graphs take. A method brings it only if it can be trained."""
    if isinstance(model, nn.Module):
        return model
    owner = getattr(model, "__self__", None)
    is_trained = isinstance(owner, nn.Module) and any(p.requires_grad for p in owner.parameters())
    return owner if is_trained else None


def _traits(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


def _fake(mode: Any, tensor: Tensor, *, is_input: bool) -> Tensor:
    """Each input is its own dense tensor, whatever the example shares or skips."""
    if not isinstance(tensor, FakeTensor):
        tensor = mode.from_tensor(tensor, static_shapes=True)
    if not is_input:
        return tensor
    with mode:
        return torch.empty_like(tensor).requires_grad_(tensor.requires_grad)


class _Step:
    """The model as a function from tensors to tensors, of which only the loss has a gradient."""

    def __init__(
        self, model: Any, module: nn.Module, state: dict[str, Tensor], inputs: Tree, loss_index: int
    ) -> None:
        self._holder = _Holder(model, module)
        self._state, self._names = state, list(state)
        self._inputs, self._loss_index = inputs, loss_index
        self.result: Tree = SINGLE
        self.loss = 0
        #: The buffers that the model replaced. Their new values follow its results.
        self.rebound: list[int] = []

    def __call__(self, *tensors: Tensor) -> tuple[Any, ...]:
        state = {f"module.{name}": one for name, one in zip(self._names, tensors, strict=False)}
        call = self._inputs.build(UnflattenContext(tensors[len(state) :]))
        # It leaves in ``state`` whatever the model has assigned to its buffers.
        with _Swapping(dict(zip(map(id, self._state.values()), tensors, strict=False))):
            result = torch.func.functional_call(self._holder, state, call)
        try:
            self.result, leaves = flatten_result(result)
        except Unsupported as error:
            raise TraceError(
                f"The model returns {error}. Return tensors, or pytrees of them."
            ) from None
        self.loss = self._find_loss(leaves)
        self.rebound = [
            index for index, new in enumerate(state.values()) if new is not tensors[index]
        ]
        new_values = list(state.values())
        for index in self.rebound:
            if getattr(new_values[index], "shape", None) != tensors[index].shape:
                raise TraceError(f"The model gives its buffer {self._names[index]} another shape.")
            if not torch.can_cast(new_values[index].dtype, tensors[index].dtype):
                raise TraceError(f"The model gives its buffer {self._names[index]} another dtype.")
        outputs = [*leaves, *(new_values[index] for index in self.rebound)]
        return tuple(
            value.detach()
            if isinstance(value, Tensor) and value.requires_grad and at != self.loss
            else value
            for at, value in enumerate(outputs)
        )

    def _find_loss(self, leaves: list[Any]) -> int:
        index = self._loss_index
        found = ", ".join(str(tuple(getattr(leaf, "shape", ()))) for leaf in leaves)
        if type(index) is not int or not -len(leaves) <= index < len(leaves):
            problem = f"loss_index={index!r} is none of the model's {len(leaves)} results"
        elif not isinstance(leaves[index], Tensor) or leaves[index].numel() != 1:
            problem = f"The result at loss_index={index} is no scalar"
        elif not leaves[index].requires_grad:
            raise FxkitError(
                f"The result at loss_index={index} has no gradient: no parameter or input that "
                "requires one leads to it. If a box cuts autograd, give it register_backward."
            )
        else:
            return index % len(leaves)
        raise FxkitError(
            f"{problem}. The results have the shapes {found}. Return a loss, such as y.sum(), "
            "and point loss_index to it."
        )


class _Swapping(torch.overrides.TorchFunctionMode):
    """Gives the traced parameter to code that reaches the real one, as a closure does."""

    def __init__(self, traced: dict[int, Tensor]) -> None:
        super().__init__()
        self._traced = traced
        self._aliases: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(id(leaf) in self._traced for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(
                Tensor, lambda t: self._traced.get(id(t), t), (args, kwargs)
            )
        is_state = func == _DATA.__set__ and any(args[0] is one for one in self._traced.values())
        # `weight.data *= mask` assigns the alias that it has just read and written to.
        if is_state and not any(args[0] is a and args[1] is b for a, b in self._aliases):
            raise TraceError(
                f"The model assigns to the `data` of its state, which its graphs would not.\n"
                f"{user_line()}\nCall copy_ under torch.no_grad() instead."
            )
        result = func(*args, **(kwargs or {}))
        if func == _DATA.__get__:
            self._aliases.append((args[0], result))
        return result


def _refuse_frozen_state(joint: fx.GraphModule, state: dict[str, Tensor]) -> None:
    names = {storage_id(tensor): name for name, tensor in state.items()}
    for node in joint.graph.find_nodes(op="get_attr"):
        constant = getattr(joint, node.target)
        if isinstance(constant, Tensor) and storage_id(constant) in names:
            raise TraceError(
                f"The model reaches {names[storage_id(constant)]} through a view or a reference "
                "that it keeps, so the graphs would take it for a constant. Read it from its "
                "module on every call."
            )


class _Holder(nn.Module):
    def __init__(self, model: Any, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        vars(self)["model"] = model

    def forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        model: Any = self.model
        if isinstance(model, fx.GraphModule) and is_plain_call(model):
            return Interpreter(model).call(args, kwargs)  # It hands the tags on.
        return model(*args, **kwargs)


@contextlib.contextmanager
def _explained() -> Any:
    try:
        yield
    except FxkitError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise TraceError(
            f"AOTAutograd cannot trace the model: {type(error).__name__}: {reason}\n"
            f"{user_line(error)}\nIf that code needs real values: {_FIX[0].lower()}{_FIX[1:]}"
        ) from error


@contextlib.contextmanager
def _leaving_no_trace(module: nn.Module, *inputs: Any) -> Any:
    """Refuse what happens only while tracing, and would be missing from every step."""
    snapshot = Snapshot(values=False)
    for thing in module, *inputs:
        snapshot.add(thing)
    try:
        with forked_generators() as generators, muted() as printed:
            yield
            changed = [place.label for place in snapshot.changes() if _matters(place)]
            if printed.tell():
                line = printed.getvalue().strip().partition("\n")[0]
                raise TraceError(f"The model prints {line!r}, which its graphs would not. {_FIX}")
            if generators.python_moved():
                raise TraceError(f"The model draws from Python's or NumPy's generator. {_FIX}")
            if changed:
                raise TraceError(
                    f"The model changes {changed[0]}, which its graphs would not. Keep such state "
                    "in a buffer, or in a box with effects=True."
                )
    finally:
        snapshot.restore()


def _matters(place: Any) -> bool:
    """Layers of PyTorch's own cache what they compute from their weights, on every call."""
    owner = place.owner
    if owner is not None and type(owner).__module__.startswith("torch.nn"):
        return False
    keys = place.changed_keys() if hasattr(place, "changed_keys") else None
    if keys is None:
        return True
    place.label += f".{keys[0]}" if keys else ""
    now = place.read()
    return any(
        type(now.get(key)) not in (int, float, str, bool) or now[key] != place.saved.get(key)
        for key in keys
    )
