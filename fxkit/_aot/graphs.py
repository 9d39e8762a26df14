"""The result of ``aot_graphs``, and how it takes a training step."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._compat.dispatch import aten, has_gradient_hooks, overlap, storage_id, tree_map_only
from fxkit._errors import FxkitError, GuardError, explaining
from fxkit._graph.module import GraphModule
from fxkit._graph.outline import USERS, free_variables, outline, reachable
from fxkit._graph.shared_state import SharedState
from fxkit._late_bound import late_bound
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.metadata import Autocast, Order, current_autocast, layout_of, with_order
from fxkit._operators.tree import (
    Constant,
    Container,
    Dictionary,
    Tree,
    UnflattenContext,
    Unsupported,
)
from fxkit._state.functions import names_of_positions, signature_of_function


@dataclass(eq=False, repr=False)
class AotGraphs:
    """The graphs of one training step. Edit them freely: :meth:`step` runs them as they are.

    Attributes:
        joint: Takes parameters, buffers and input tensors, in that order. Returns the results, the
            new values of what was written to, and the gradients.
        forward: Takes the same. Returns the results, the new values, and what backward needs.
        backward: Takes those last values and returns the gradients.
        saved: The names that those values have in both graphs.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 1))
        >>> graphs = fxkit.aot_graphs(model, (torch.ones(2),))
        >>> isinstance(graphs, fxkit.AotGraphs), graphs.gradient_names
        (True, ['0.weight', '0.bias'])
    """

    joint: fx.GraphModule
    forward: fx.GraphModule
    backward: fx.GraphModule
    saved: list[str]
    _convention: CallingConvention = field(repr=False)

    @property
    def gradient_names(self) -> list[str]:
        """The parameter or input that each result of ``backward`` is the gradient of."""
        inputs = self.joint.graph.find_nodes(op="placeholder")
        return [inputs[index].meta[INPUT_LABEL][1] for index in self._convention.gradients]

    def step(self, *args: Any, **kwargs: Any) -> tuple[Any, dict[str, Tensor | None]]:
        """Run forward and backward, and update buffers as eager would. No ``.grad`` is touched.

        Returns:
            The model's output, and the gradient of each trainable parameter by name. That is
            ``None`` for one that the loss does not depend on.

        Example:
            >>> model = nn.Sequential(nn.Linear(2, 1, bias=False))
            >>> _, gradients = fxkit.aot_graphs(model, (torch.ones(2),)).step(torch.full((2,), 3.0))
            >>> gradients
            {'0.weight': tensor([[3., 3.]])}
        """
        convention = self._convention
        with torch.no_grad():
            originals, inputs = convention.tensors_for(args, kwargs)
            values, gradients = self._run_graphs(inputs)
            convention.shared.check()  # A box may have changed what the model reads after it.
            results, new_values = (
                values[: convention.result_count],
                values[convention.result_count :],
            )
            for index, value in zip(convention.written, new_values, strict=True):
                originals[index].copy_(value)
        by_index = dict(zip(convention.gradients, gradients, strict=True))
        by_name = {
            name: _through_hooks(parameter, by_index.get(index))
            for index, (name, parameter) in enumerate(convention.module.named_parameters())
            if parameter.requires_grad
        }
        return convention.result.build(UnflattenContext(results)), by_name

    def _run_graphs(self, inputs: list[Tensor]) -> tuple[list[Any], list[Any]]:
        """The results followed by the new values, and the gradients."""
        convention = self._convention
        first_saved = convention.result_count + len(convention.written)
        # The graphs have their casts in them already.
        with torch.autocast(inputs[0].device.type if inputs else "cpu", enabled=False):
            returned = self.forward(*inputs)
            gradients = self.backward(*returned[first_saved:])
        values = list(returned[:first_saved])
        if convention.written:  # One of them may be a view of a tensor that is about to be written.
            values = tree_map_only(Tensor, torch.clone, values)
        taken = {storage_id(value) for value in (*inputs, *values) if isinstance(value, Tensor)}
        return values, [_with_own_memory(gradient, taken) for gradient in gradients]

    def __repr__(self) -> str:
        forward, backward = len(self.forward.graph.nodes), len(self.backward.graph.nodes)
        return f"AotGraphs(forward: {forward} nodes, backward: {backward} nodes)"

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        return late_bound("mimebundle")(self)


def _with_own_memory(gradient: Any, taken: set[int]) -> Any:
    """Copy a gradient that shares its memory, since optimizers and clipping write to gradients."""
    if not isinstance(gradient, Tensor) or gradient.layout is not torch.strided:
        return gradient
    is_dense = layout_of(gradient)[1]
    if storage_id(gradient) in taken or not is_dense:
        return gradient.clone()
    taken.add(storage_id(gradient))
    return gradient


def _through_hooks(parameter: Tensor, gradient: Tensor | None) -> Tensor | None:
    """Apply the parameter's hooks, by differentiating it with respect to itself."""
    if gradient is None or not has_gradient_hooks(parameter):
        return gradient
    return torch.autograd.grad(parameter, parameter, gradient)[0]


# How a call of the model maps to a call of its graphs, and the guards on that call.


def state_of(module: nn.Module) -> dict[str, Tensor]:
    """The parameters and then the buffers, in the order in which the graphs take them."""
    return {**dict(module.named_parameters()), **dict(module.named_buffers())}


def traits_of(tensor: Tensor) -> tuple[Any, ...]:
    """What the graphs assume of a parameter or a buffer."""
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class FlatInputs(NamedTuple):
    """The arguments of a call, taken apart."""

    #: Builds ``(args, kwargs)`` from the tensors.
    tree: Tree
    tensors: list[Tensor]
    names: list[str]


def flatten_inputs(model: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> FlatInputs:
    """Take a call of the model apart. It does not matter which arguments are given by keyword."""
    with (
        explaining(FxkitError, "The arguments do not fit the model"),
        contextlib.suppress(ValueError),
    ):
        bound = signature_of_function(getattr(model, "forward", model)).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs  # A built-in has no signature to do this by.
    names = names_of_positions(model, len(args))
    flattener = CallFlattener()
    try:
        positional = tuple(flattener.flatten(arg, (None,), names[i]) for i, arg in enumerate(args))
        named = {name: flattener.flatten(kwargs[name], (None,), name) for name in sorted(kwargs)}
    except Unsupported as error:
        raise FxkitError(
            f"No graph can take the argument {error}. Pass tensors, immutable objects and pytrees "
            "of those."
        ) from None
    keywords = Dictionary(dict, tuple(map(Constant, named)), tuple(named.values()))
    tree = Container(tuple, (Container(tuple, positional), keywords))
    return FlatInputs(tree, flattener.leaves, flattener.names)


class InputLayout(NamedTuple):
    """What the graphs assume of an input tensor, besides its sizes."""

    kind: tuple[torch.dtype, torch.device, int]
    order: Order

    @classmethod
    def of(cls, tensor: Tensor) -> InputLayout:
        return cls((tensor.dtype, tensor.device, tensor.ndim), layout_of(tensor)[0])


@dataclass
class CallingConvention:
    """What the graphs were traced for. An index counts the state first, and then the inputs."""

    model: Callable[..., Any]
    module: nn.Module
    #: The ``traits_of`` each parameter and buffer, and the ``training`` flag of each submodule.
    state: dict[str, tuple[Any, ...]]
    modes: list[bool]
    autocast: Autocast
    inputs: Tree
    layouts: list[InputLayout]
    sizes_fit: Callable[[Sequence[Tensor]], bool]
    result: Tree
    result_count: int
    #: The indices of the tensors whose new values forward returns after the results.
    written: list[int]
    #: The indices of the tensors whose gradients backward returns.
    gradients: list[int]
    shared: SharedState

    def tensors_for(
        self, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The model's state and inputs: as they are, and laid out as the graphs want them.

        Raises:
            GuardError: The graphs do not hold for this call.
        """
        state = state_of(self.module)
        given = flatten_inputs(self.model, args, kwargs)
        self._check_model(state)
        self.shared.check()
        if given.tree != self.inputs:
            raise _stale("the arguments had another structure, or other constants")
        kinds = [InputLayout.of(tensor).kind for tensor in given.tensors]
        if kinds != [layout.kind for layout in self.layouts]:
            raise _stale("the arguments had other dtypes, devices or ranks")
        dense = list(map(_laid_out, given.tensors, self.layouts))
        if not self.sizes_fit(dense):
            advice = ", with dynamic_shapes= for those that vary"
            raise _stale("the arguments had other sizes", advice)
        originals = [*state.values(), *given.tensors]
        self._check_written_inputs(originals)
        return originals, [*state.values(), *dense]

    def _check_model(self, state: dict[str, Tensor]) -> None:
        if {name: traits_of(tensor) for name, tensor in state.items()} != self.state:
            raise _stale("the model's parameters or buffers had other shapes, types or flags")
        if [child.training for child in self.module.modules()] != self.modes:
            raise _stale("the model was in the other of train() and eval()")
        if current_autocast() not in ((), self.autocast):
            raise _stale("autocast was off, or had another dtype")

    def _check_written_inputs(self, tensors: list[Tensor]) -> None:
        for index in self.written:
            others = (tensor for at, tensor in enumerate(tensors) if at != index)
            is_input = index >= len(self.state)
            if is_input and any(_share_elements(tensors[index], other) for other in others):
                raise GuardError(
                    "The model writes to an argument that shares its memory with another, which "
                    "its graphs would not see. Pass a clone."
                )


def _laid_out(tensor: Tensor, layout: InputLayout) -> Tensor:
    tensor = with_order(tensor, layout.order)
    return tensor.clone() if tensor.storage_offset() else tensor


def _share_elements(first: Tensor, second: Tensor) -> bool:
    """Two tensors with gaps may be interleaved and share nothing, as a matrix's columns are."""
    is_either_dense = layout_of(first)[1] or layout_of(second)[1]
    return overlap(first, second) and (is_either_dense or first.data_ptr() == second.data_ptr())


def _stale(reason: str, advice: str = "") -> GuardError:
    return GuardError(f"When these graphs were traced, {reason}. Call aot_graphs again{advice}.")


# Cut a joint graph in two where backward begins, so that nothing is computed twice.
#
# PyTorch's partitioners need tags that only `torch.compile` sets, and may recompute. Here a node
# belongs to backward if autograd recorded it or it needs a gradient, and every value that crosses
# the cut is saved. The gradient of the loss is no input: backward begins with `ones_like(loss)`.


if TYPE_CHECKING:
    from fxkit._compat.aot_autograd import Joint

#: The key, in a placeholder's ``meta``, of its role and name, such as ``("parameter", "0.bias")``.
INPUT_LABEL = "fxkit_input"


def split(
    joint: Joint, labels: Sequence[tuple[str, str]], loss: int
) -> tuple[GraphModule, GraphModule, GraphModule, list[str]]:
    """The joint, forward and backward graphs, and the names of the values between the last two.

    Args:
        joint: What AOTAutograd has traced.
        labels: The role and the name of each input.
        loss: The position of the loss among the outputs.
    """
    graph, early, results, gradients = _forward_first(joint, labels, loss)
    inputs = graph.find_nodes(op="placeholder")
    forward = [node for node in graph.nodes if node in early and node.op != "placeholder"]
    backward = [node for node in graph.nodes if node not in early and node.op != "output"]
    crossing = free_variables(backward, gradients)
    # Constants and subgraphs are attributes, which each graph fetches for itself.
    attributes = [node for node in crossing if node.op == "get_attr"]
    saved = [node for node in crossing if node.op != "get_attr"]

    def part(name: str, nodes: list[fx.Node], given: list[fx.Node], returned: Any) -> GraphModule:
        outlined = outline(nodes, given, returned)
        for node in given:
            outlined.copies[node].meta = dict(node.meta)
        return GraphModule(joint.module, outlined.graph, name)

    return (
        GraphModule(joint.module, graph, "Joint"),
        part("Forward", forward, inputs, [*results, *saved]),
        part("Backward", [*attributes, *backward], saved, gradients),
        [node.name for node in saved],
    )


def _forward_first(
    joint: Joint, labels: Sequence[tuple[str, str]], loss: int
) -> tuple[fx.Graph, set[fx.Node], list[Any], list[Any]]:
    """A copy with all of forward before backward, its forward nodes, its results and gradients."""
    graph = fx.Graph()
    copies = {
        node: _placeholder(graph, node, label)
        for node, label in zip(joint.inputs, labels, strict=True)
    }

    def copy(nodes: list[fx.Node]) -> None:
        for node in nodes:
            if node.target is aten.detach.default:  # It was for autograd, which has run.
                copies[node] = copies[node.all_input_nodes[0]]
            else:
                copies[node] = graph.node_copy(node, copies.__getitem__)

    calls = [node for node in joint.module.graph.nodes if node.op not in ("placeholder", "output")]
    late = reachable([*joint.tangents, *filter(joint.backward.__contains__, calls)], USERS)

    copy([node for node in calls if node not in late])
    early = set(graph.nodes)
    results = list(fx.map_arg([*joint.outputs, *joint.written.values()], copies.__getitem__))
    for tangent, value in joint.tangents.items():
        # Only the loss has a gradient. The new value of an input is like any other result.
        is_loss = value == ("output", loss)
        like = results[loss] if is_loss else copies[joint.written[value[1]]]
        make = aten.ones_like.default if is_loss else aten.zeros_like.default
        copies[tangent] = graph.create_node("call_function", make, (like,), name="seed")
        copies[tangent].meta["val"] = tangent.meta["val"]
        copies[tangent].stack_trace = like.stack_trace
    copy([node for node in calls if node in late])
    gradients = [copies[node] for node in joint.gradients.values()]
    graph.output((*results, *gradients))
    graph.eliminate_dead_code()
    return graph, early, results, gradients


def _placeholder(graph: fx.Graph, like: fx.Node, label: tuple[str, str]) -> fx.Node:
    node = graph.placeholder("_".join(re.findall(r"[A-Za-z0-9]+", label[1])) or "input")
    node.target = node.name  # The graph has made it unique and legal.
    node.meta = {key: value for key, value in like.meta.items() if key != "desc"}
    node.meta[INPUT_LABEL] = label
    return node
