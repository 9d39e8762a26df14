"""The body of a pure box as graphs of ATen operators, which its operators run in place of Python.

Without gradients that is one graph. For training, the body and its backward are traced together,
and cut where the backward begins. What crosses the cut becomes a result of the forward operator::

    def body(x, weight):
        return (x @ weight).tanh() * 2

    forward(x, weight):             y = tanh(mm(x, weight));  return mul(y, 2), y
    backward(grad, x, weight, y):   g = tanh_backward(mul(grad, 2), y);  return mm(g, ...), ...

Only whole tensors cross: the backward takes views again itself. With ``compile=True`` it also
repeats the pointwise operators, which Inductor fuses, and with ``recompute=True`` all but the
draws.

The graphs are traced on dense tensors of the pattern's sizes, and take any strides.
"""

from __future__ import annotations

import functools
import hashlib
import operator
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from fxkit._compat import aot_autograd, dispatch, shapes
from fxkit._compat.aot_autograd import training_recurrent_layers
from fxkit._compat.dispatch import aten
from fxkit._errors import FxkitError, first_line
from fxkit._graph.module import GraphModule
from fxkit._graph.outline import INPUTS, free_variables, outline, reachable
from fxkit._graph.pickling import copy_graph
from fxkit._operators import real_runs
from fxkit._operators.definition import Definition
from fxkit._operators.metadata import Operands, TensorPattern, variables_at, with_order
from fxkit._operators.observe import PLANS, dry_run_of, leaf_of
from fxkit._operators.signature import Signature
from fxkit._stored import stored

#: Takes the operands, and returns a list of what the forward operator returns.
Body = Callable[..., list[Any]]

#: The functions with which eager code calls the commonest operators. They take the same arguments,
#: and parse them in half the time of ``torch.ops``.
_BINDINGS: dict[Any, Any] = {
    aten.add.Tensor: torch.add,
    aten.cat.default: torch.cat,
    aten.index_copy_.default: Tensor.index_copy_,
    aten.linear.default: nn.functional.linear,
    aten.matmul.default: torch.matmul,
    aten.mean.dim: torch.mean,
    aten.mul.Tensor: torch.mul,
    aten.neg.default: torch.neg,
    aten.pow.Tensor_Scalar: torch.pow,
    aten.reshape.default: torch.reshape,
    aten.rsqrt.default: torch.rsqrt,
    aten.scaled_dot_product_attention.default: nn.functional.scaled_dot_product_attention,
    aten.sigmoid.default: torch.sigmoid,
    aten.sub.Tensor: torch.sub,
    aten.to.dtype: Tensor.to,
    aten.transpose.int: torch.transpose,
    aten.unsqueeze.default: torch.unsqueeze,
}


@stored("Trace")
class Trace:
    """A graph that is ready to run. With ``compile=True`` it runs through Inductor."""

    def __init__(self, graph: fx.Graph, root: nn.Module, box: Definition) -> None:
        self.module = GraphModule(root, graph, "Body")
        self._box_name = box.name if box.compile else None

    def __getstate__(self) -> dict[str, Any]:
        return {"module": self.module, "_box_name": self._box_name}

    def __call__(self, *args: Any) -> list[Any]:
        if self._box_name is None or dispatch.mode_count():
            return list(self.module.forward(*args))
        from fxkit._compat import dynamo

        try:
            # Dynamo would tell calls apart by autograd's state, and keep a parameter alive.
            with dispatch.autograd_restored(), torch.no_grad():
                return list(self._compiled(*dispatch.tree_map_only(Tensor, torch.detach, args)))
        except dynamo.COMPILE_ERRORS as error:
            if dynamo.lacks_a_compiler(error):
                raise FxkitError(
                    f"Box {self._box_name} has compile=True, which needs a C++ compiler, and none "
                    "works. Install one, point the CXX variable to it, or drop compile=True."
                ) from error
            warn_not_compiled(self._box_name, first_line(error))
        self._box_name = None  # Nothing has run yet.
        return self(*args)

    @functools.cached_property
    def _compiled(self) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            return self.module.forward(*args)

        # Dynamo counts recompilations by code object. Inductor's own draws would not be eager's.
        call.__code__ = call.__code__.replace(co_name=f"box_{id(self)}")
        return torch.compile(call, fullgraph=True, options={"fallback_random": True})


@functools.cache
def warn_not_compiled(box_name: str, reason: str) -> None:
    """Say it once for each box and reason."""
    warnings.warn(f"Box {box_name} cannot be compiled and runs as it is: {reason}", stacklevel=2)


class _Tracing:
    """Fake operands of a pattern, and what tracing on them assumes of their sizes."""

    def __init__(self, signature: Signature, seen: Operands) -> None:
        self._signature, self.sandbox = signature, shapes.Sandbox()
        sizes = self.sandbox.sizes(seen.hints, seen.numbers)
        dense = [p._replace(strides=None) if type(p) is TensorPattern else p for p in seen.pattern]
        with self.sandbox.entered():
            self.operands = real_runs.made_up(dense, variables_at(sizes))

    def trace(
        self, function: Callable[..., Any], *, functional: bool = False, pre_dispatch: bool = False
    ) -> fx.GraphModule | None:
        """The graph of a function of the operands, or ``None`` if there is none to replay."""
        mode = self.sandbox.mode
        try:
            with dry_run_of(self._signature) as run, training_recurrent_layers(), torch.no_grad():
                module = aot_autograd.trace_on_fakes(
                    function, self.operands, mode, pre_dispatch=pre_dispatch
                )
                if functional:
                    module = aot_autograd.functionalized(module, self.operands, mode)
                has_effects = run.changes() or run.printed or run.draws.from_python
        except Exception:  # A backward or a kernel needs real tensors. The body then runs itself.
            return None
        if (
            has_effects
            or shapes.has_read_values(mode)
            or not all(map(_replays, module.graph.nodes))
        ):
            return None
        aot_autograd.drop_detaches(module.graph)
        aot_autograd.accept_any_strides(module.graph)
        return module


def _replays(node: fx.Node) -> bool:
    """Whether a node does the same for tensors of any strides, and in a CUDA graph."""
    if node.op == "get_attr":
        return all(user.target is aten.lift_fresh_copy.default for user in node.users)
    is_unsafe = node.target in PLANS and torch.Tag.cudagraph_unsafe in node.target.tags
    return not is_unsafe and "as_strided" not in str(node.target)


def forward_trace(
    signature: Signature, seen: Operands, body: Body, is_final: bool
) -> tuple[Trace, tuple[Any, ...]] | None:
    """The body without gradients, and the conditions on the pattern's variables for that.

    Its calls are whole, as ``linear`` is, unless the choice of their kernels ``is_final``.
    """
    with dispatch.outside_capture():
        tracing = _Tracing(signature, seen)
        module = tracing.trace(body, pre_dispatch=not (is_final or signature.box.compile))
    if module is None:
        return None
    module.graph.eliminate_dead_code()
    for node in module.graph.nodes:
        node.target = _BINDINGS.get(node.target, node.target)
    return Trace(module.graph, module, signature.box), tracing.sandbox.conditions()


@stored("Halves")
class Halves:
    """A body and its backward as two graphs. Equal code makes equal halves.

    Attributes:
        forward: Takes the operands. Returns the operator's results, and then the residuals.
        residuals: What each of those is like.
        saved: For each tensor that ``backward`` takes after the operands, its position among all
            that ``forward`` returns. It may be one of the results.
        variables: For each symbolic size, the operand and the dimension at which it is found.
        used: The operands that the backward reads.
        gradients: What each result of the backward is like.
        conditions: What must hold of the variables.
    """

    def __init__(
        self,
        joint: fx.GraphModule,
        tracing: _Tracing,
        seen: Operands,
        box: Definition,
        changed_later: Sequence[int],
    ) -> None:
        """``joint`` returns the results, the tensors that stand for their gradients, and those of
        the operands. The backward is not given the operands in ``changed_later``.
        """
        graph, formula = joint.graph, tracing.sandbox.formula
        operands = graph.find_nodes(op="placeholder")
        results, seeds, gradients = _unpacked(graph.output_node())
        late = [node for node in graph.nodes if seeds[0] < node and node.op != "output"]
        late = _with_repeated([node for node in late if node not in seeds], gradients, seeds, box)
        crossing = [node for node in free_variables(late, gradients) if node not in seeds]
        sizes = [node for node in crossing if not isinstance(node.meta["val"], Tensor)]
        self.used = tuple(
            i for i, node in enumerate(operands) if node in crossing and i not in changed_later
        )
        passed = [operands[index] for index in self.used]
        tensors = [node for node in crossing if node not in sizes and node not in passed]
        returned = [
            *results,
            *(node for node in tensors if node not in results or node in operands),
        ]
        self.saved = tuple(len(returned) - 1 - returned[::-1].index(node) for node in tensors)
        self.residuals = [leaf_of(node.meta["val"], formula) for node in returned[len(results) :]]
        self.gradients = [leaf_of(node.meta["val"], formula) for node in gradients]
        self.variables = seen.sources()
        self.conditions = tracing.sandbox.conditions()

        early = [node for node in graph.nodes if node < seeds[0] and node not in operands]
        forward = outline(early, operands, returned).graph
        forward.eliminate_dead_code()
        self.forward = Trace(forward, joint, box)

        backward = fx.Graph()
        given = [*seeds, *operands, *tensors]
        copies = {node: backward.placeholder(f"input_{at}") for at, node in enumerate(given)}
        tracer = fx.proxy.GraphAppendingTracer(backward)
        names = (f"size_{index}" for index in range(len(self.variables)))
        values = variables_at([fx.Proxy(backward.placeholder(name), tracer) for name in names])
        for node in sizes:
            size = shapes.evaluate(formula(node.meta["val"]), values)
            copies[node] = getattr(size, "node", size)
        for node in late:
            copies[node] = backward.node_copy(node, copies.__getitem__)
        backward.output([copies[node] for node in gradients])
        self._backward: dict[tuple[int, ...], Trace] = {(): Trace(backward, joint, box)}
        self._seeds = [leaf_of(node.meta["val"], formula) for node in seeds]
        self.digest = hashlib.sha256(repr(self._code()).encode()).hexdigest()

    def _code(self) -> tuple[Any, ...]:
        modules = self.forward.module, self._backward[()].module
        constants = [tensor.tolist() for module in modules for tensor in module.buffers()]
        return [module.code for module in modules], constants, self.residuals, self.gradients

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Halves) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def sizes_in(self, operands: Sequence[Any]) -> list[Any]:
        """The value of each variable."""
        return [operands[i] if dim is None else operands[i].shape[dim] for i, dim in self.variables]

    def backward(self, box: Definition, args: Sequence[Any]) -> list[Tensor]:
        """The gradients, from the backward operator's arguments."""
        unused = tuple(at for at in range(len(self._seeds)) if args[at] is None)
        if unused not in self._backward:
            whole = self._backward[()].module
            self._backward[unused] = Trace(self._without(whole.graph, unused), whole, box)
        return self._backward[unused](*args)

    def _without(self, whole: fx.Graph, unused: Sequence[int]) -> fx.Graph:
        """The backward graph for a call of which some results have no gradient.

        Zeros would not do, since zero times an infinite slope is NaN. So, as in autograd, what
        only those gradients lead to is not computed. A sum or a ``cat`` gets zeros for it.
        """
        graph = copy_graph(whole)
        inputs = graph.find_nodes(op="placeholder")
        absent, flowing = {inputs[at] for at in unused}, set(inputs[: len(self._seeds)])
        leaves = dict(zip(inputs, self._seeds, strict=False))
        tracer = fx.proxy.GraphAppendingTracer(graph)
        values = variables_at(
            [fx.Proxy(n, tracer) for n in inputs[len(inputs) - len(self.variables) :]]
        )
        for node in list(graph.nodes):
            sources = flowing.intersection(node.all_input_nodes)
            flowing.update([node] if sources else ())
            if sources and sources <= absent and node.op != "output":
                absent.add(node)
                continue
            for source in sources & absent:
                leaf = leaves.get(source) or source.meta[_LEAF]
                with graph.inserting_before(node):
                    sizes = [
                        getattr(n := shapes.evaluate(s, values), "node", n) for s in leaf.sizes
                    ]
                    options = {"dtype": leaf.dtype, "device": leaf.device}
                    node.replace_input_with(
                        source, graph.call_function(aten.zeros.default, (sizes,), options)
                    )
        graph.eliminate_dead_code()
        return graph


_LEAF = "fxkit_leaf"


def _unpacked(output: fx.Node) -> list[list[Any]]:
    values: Any = output.args[0]
    count, seeds = values[-2:]
    return [
        list(values[:count]),
        list(values[count : count + seeds]),
        list(values[count + seeds : -2]),
    ]


def _with_repeated(
    late: list[fx.Node], gradients: list[fx.Node], seeds: list[fx.Node], box: Definition
) -> list[fx.Node]:
    """The backward's nodes that the gradients need, with the forward's that it repeats."""

    sizes = aten.sym_size.int, aten.sym_numel.default

    def is_repeated(node: fx.Node) -> bool:
        if node.op == "placeholder" or node in seeds or node.target in sizes:
            return False
        if node.target is operator.getitem:
            return is_repeated(node.all_input_nodes[0])
        if not isinstance(node.target, dispatch.OpOverload):  # A constant, or arithmetic on sizes.
            return True
        if torch.Tag.nondeterministic_seeded in node.target.tags:
            return False
        is_fused = torch.Tag.pointwise in node.target.tags or node.target is aot_autograd.cast
        return node.target.is_view or box.recompute or (box.compile and is_fused)

    in_backward = {node for node in late if node.target not in sizes}
    return sorted(reachable(gradients, INPUTS, lambda n: n in in_backward or is_repeated(n)))


def split_body(
    signature: Signature,
    seen: Operands,
    body: Body,
    outputs: Sequence[int],
    given: Sequence[int],
    changed_later: Sequence[int],
) -> Halves | None:
    """The halves that take the gradients of ``outputs`` to the operands ``given``, or ``None``."""

    def joint(*operands: Any) -> list[Any]:
        with torch.enable_grad():
            inputs = [
                v.detach().requires_grad_() if i in given else v for i, v in enumerate(operands)
            ]
            results = body(*inputs)
        seeds = [torch.empty_like(results[position]) for position in outputs]
        sources = [inputs[index] for index in given]
        found = torch.autograd.grad([results[position] for position in outputs], sources, seeds)
        pairs = zip(found, given, strict=True)
        gradients = [with_order(grad, seen.pattern[index].order) for grad, index in pairs]
        return [*results, *seeds, *gradients, len(results), len(seeds)]

    with dispatch.outside_capture():
        tracing = _Tracing(signature, seen)
        module = tracing.trace(joint, functional=True)
        for node in module.graph.nodes if module else ():
            node.meta.pop("custom", None)  # The lines and tags of the first caller.
            if isinstance(value := node.meta.get("val"), Tensor):
                if value.layout is not torch.strided:
                    return None
                node.meta[_LEAF] = leaf_of(value, tracing.sandbox.formula)
        return Halves(module, tracing, seen, signature.box, changed_later) if module else None
