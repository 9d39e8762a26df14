"""``fxkit.aot_graphs``: trace a model's training step into one joint graph, and split that.

The model runs only here, on fake tensors. Whatever it does then besides calling operators, such as
printing or counting, would be missing from every step, and is refused.
"""

from __future__ import annotations

import contextlib
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
import torch.fx.traceback
from torch import Tensor, fx, nn

from fxkit._aot.graphs import (
    AotGraphs,
    CallingConvention,
    InputLayout,
    flatten_inputs,
    split,
    state_of,
    traits_of,
)
from fxkit._compat import aot_autograd as aot
from fxkit._compat.dispatch import (
    FakeTensor,
    FakeTensorMode,
    storage_id,
    tree_leaves,
    tree_map_only,
)
from fxkit._compat.modules import BUFFERS, PARAMETERS
from fxkit._compat.patching import Patches
from fxkit._compat.watching import hidden_from_dynamo
from fxkit._errors import (
    FxkitError,
    TraceError,
    check_model,
    checked_args,
    checked_kwargs,
    explaining,
    format_line,
    is_installed,
    is_user_file,
    user_line,
)
from fxkit._graph.shared_state import SHARED_STATE, SharedState, Watched
from fxkit._lowering.calls import call_node_by_node
from fxkit._operators.metadata import current_autocast
from fxkit._operators.tree import (
    Flattened,
    Tree,
    UnflattenContext,
    Unsupported,
    flatten_result,
)
from fxkit._state.changes import Change
from fxkit._state.dry_run import dry_run
from fxkit._state.reads import CodeThatRan, Reads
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
        with watching_effects(function, model, args, kwargs):
            table, ran = dict(decompositions or {}) or None, CodeThatRan()
            joint = ran.call(lambda: aot.joint_graph(function, mode, fakes, table))
    # Outside the forward, the user's backward has run, and the libraries that AOTAutograd uses.
    function.ran |= {code: ran[code] for code in ran if not is_installed(code.co_filename)}

    for change in lost_notes(function.changes, model, args, kwargs, trains=True):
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
        shared=_shared_state(model, module, function.ran, function.ignored),
    )
    parameters = dict(module.named_parameters())
    labels = [("parameter" if name in parameters else "buffer", name) for name in state]
    labels += [("input", name) for name in given.names]
    return AotGraphs(*split(joint, labels, function.loss), convention)


def _shared_state(
    model: object, module: nn.Module, ran: CodeThatRan, ignored: set[tuple[int, Any]]
) -> SharedState:
    """The check of what the model has read, with those of the captured graphs among its parts."""
    inner = [state for part in module.modules() if (state := vars(part).get(SHARED_STATE))]
    watched = Watched([model], Reads([model], ran, ignored=ignored), "call aot_graphs")
    return SharedState(
        (watched, *(w for state in inner for w in state.watched)),
        cached=tuple(w for state in inner for w in state.cached if w.training is not False),
    )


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


# A model as the function from tensors to tensors that AOTAutograd wants to trace:
#
#     (*parameters, *buffers, *input tensors) -> (*flattened results, *reassigned buffers)
#
# Only the loss keeps its gradient, so that the joint graph has one backward.


#: The descriptor of ``tensor.data``, whose ``__get__`` and ``__set__`` reach function modes.
_DATA = vars(Tensor.__base__)["data"]
#: The key of the user's lines in ``meta["custom"]``, which alone AOTAutograd copies to backward.
_LINES = "fxkit.lines"


class FunctionalModel:
    """Calls the model with traced tensors in place of its own. A call fills in the attributes."""

    def __init__(
        self,
        model: Callable[..., Any],
        module: nn.Module,
        inputs: Tree,
        loss_index: int,
    ) -> None:
        self._model, self._state = model, state_of(module)
        #: Each entry of a module's dicts of parameters and buffers. Tied weights have several.
        self._slots = [
            (table, name, tensor)
            for child in module.modules()
            for table in (vars(child)[PARAMETERS], vars(child)[BUFFERS])
            for name, tensor in table.items()
            if tensor is not None
        ]
        self._inputs, self._loss_index = inputs, loss_index
        #: What the calls have done to Python state.
        self.changes: list[Change] = []
        self.ran = CodeThatRan()
        #: The addresses of that state, and of the tensors that each step fetches anew.
        self.ignored = {(id(table), name) for table, name, _ in self._slots}

    def __call__(self, *tensors: Tensor) -> tuple[Any, ...]:
        old_state, inputs = tensors[: len(self._state)], tensors[len(self._state) :]
        traced = dict(zip(map(id, self._state.values()), old_state, strict=True))
        args, kwargs = self._inputs.build(UnflattenContext(inputs))
        # `torch.func.functional_call` fails to put back a module that has two names.
        with watching_effects(self, self._model, args, kwargs), Patches() as patches:
            for table, name, tensor in self._slots:
                patches.set_item(table, name, traced[id(tensor)])
            with _TracingMode(traced, sys._getframe()):
                result = self.ran.call(lambda: call_node_by_node(self._model, args, kwargs))
            new_values = self._reassigned(traced)
            #: The structure of the model's result, and the position of the loss among its leaves.
            self.result, leaves = _flattened(result)
        self.loss = self._find_loss(leaves)
        outputs = [*leaves, *new_values]
        return tuple(
            value.detach()
            if position != self.loss and getattr(value, "requires_grad", False)
            else value
            for position, value in enumerate(outputs)
        )

    def _reassigned(self, traced: dict[int, Tensor]) -> list[Tensor]:
        """The new values of buffers. A step copies each into the old tensor, so it must fit."""
        held: dict[int, list[Any]] = {}
        for table, name, tensor in self._slots:
            held.setdefault(id(tensor), []).append(table.get(name))
        #: The positions of the buffers that the model has assigned to.
        self.rebound, new_values = list[int](), []
        for index, (name, tensor) in enumerate(self._state.items()):
            old, (new, *under_other_names) = traced[id(tensor)], held[id(tensor)]
            if any(other is not new for other in under_other_names):
                raise TraceError(f"The model assigns to {name}, which has other names too.")
            if new is old:
                continue
            if getattr(new, "shape", None) != old.shape:
                raise TraceError(f"The model gives its buffer {name} another shape.")
            if not torch.can_cast(new.dtype, old.dtype):
                raise TraceError(f"The model gives its buffer {name} another dtype.")
            self.rebound.append(index)
            new_values.append(new)
        return new_values

    def _find_loss(self, leaves: list[Any]) -> int:
        index = self._loss_index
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
        shapes = ", ".join(str(tuple(getattr(leaf, "shape", ()))) for leaf in leaves)
        raise FxkitError(
            f"{problem}. The results have the shapes {shapes}. Return a loss, such as y.sum(), "
            "and point loss_index to it."
        )


def _flattened(result: Any) -> Flattened:
    try:
        return flatten_result(result)
    except Unsupported as error:
        raise TraceError(
            f"The model returns {error}. Return tensors, or containers and plain objects of them."
        ) from None


class _TracingMode(torch.overrides.TorchFunctionMode):
    """Sees each call that the model makes, to do three things.

    It gives the traced parameter to code that reaches the real one, as a closure does. It refuses
    an assignment to ``.data``, which no graph records. And it notes the user's lines.
    """

    def __init__(self, traced: dict[int, Tensor], outermost: FrameType) -> None:
        super().__init__()
        self._traced, self._outermost = traced, outermost
        #: Each tensor whose ``.data`` was read, with the alias that this gave.
        self._aliases: list[tuple[Tensor, Tensor]] = []

    @hidden_from_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # As it is for the branches of `torch.cond`.
            return func(*args, **(kwargs or {}))
        if any(id(leaf) in self._traced for leaf in tree_leaves((args, kwargs))):
            args, kwargs = tree_map_only(
                Tensor, lambda tensor: self._traced.get(id(tensor), tensor), (args, kwargs)
            )
        if func == _DATA.__set__:
            self._refuse_new_data(*args)
        with fx.traceback.annotate({_LINES: self._users_lines()}):
            result = func(*args, **(kwargs or {}))
        if func == _DATA.__get__:
            self._aliases.append((args[0], result))
        return result

    def _refuse_new_data(self, tensor: Tensor, data: Tensor) -> None:
        is_state = any(tensor is traced for traced in self._traced.values())
        # `weight.data *= mask` assigns the alias that it has just read and written to.
        is_own_alias = any(tensor is base and data is alias for base, alias in self._aliases)
        if is_state and not is_own_alias:
            raise TraceError(
                f"The model assigns to the `data` of its state, which its graphs would not.\n"
                f"{user_line()}\nCall copy_ under torch.no_grad() instead."
            )

    def _users_lines(self) -> str:
        """The model's frames as a traceback shows them, or the lines of the node that is run."""
        lines = []
        for frame, lineno in traceback.walk_stack(sys._getframe()):
            if frame is self._outermost:
                break
            if is_user_file(frame.f_code.co_filename):
                lines.append(f"{format_line(frame, lineno)}\n")
        of_node = fx.traceback.get_current_meta().get("stack_trace") or ""
        return f"{of_node}{''.join(reversed(lines))}"


def move_lines_to_stack_traces(joint: fx.GraphModule) -> None:
    """Give each node the user's lines as its ``stack_trace``, in place of the annotation."""
    for node in joint.graph.nodes:
        custom = dict(node.meta.pop("custom", None) or {})
        if lines := custom.pop(_LINES, None):
            node.stack_trace = lines
        elif node.op == "call_function":
            # Such a node sums two gradients, or is one of AOTAutograd's own.
            sources = (given.stack_trace for given in reversed(node.all_input_nodes))
            node.stack_trace = next(filter(None, sources), None)
        if custom:
            node.meta["custom"] = custom


FIX = "make that code a box, with fxkit.wrap or a Registry, or pass fxkit.trace(model, args)."


@contextlib.contextmanager
def watching_effects(function: FunctionalModel, *roots: object) -> Iterator[None]:
    """A dry run that refuses prints and draws, and notes its changes of Python state."""
    with dry_run(*roots, on_fakes=True) as run:
        yield
        if line := run.printed.strip().partition("\n")[0]:
            raise TraceError(
                f"The model prints {line!r}, which its graphs would not. To keep that, {FIX}"
            )
        if run.draws.from_python:
            raise TraceError(
                f"The model draws from Python's or NumPy's generator. To keep that, {FIX}"
            )
        if run.draws.from_torch:  # An operator on fake tensors draws nothing.
            raise TraceError(
                "The model seeds PyTorch's generator, which its graphs would not. Seed it "
                "before each step instead."
            )
        function.changes += run.changes()
    function.ignored |= run.undone
