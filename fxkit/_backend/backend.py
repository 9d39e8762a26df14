"""``fxkit.backend``: a ``torch.compile`` backend that shows boxes to passes, then opens them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._boxes.box import Box
from fxkit._boxes.targets import box_of
from fxkit._compat import aot_autograd, backends
from fxkit._compat.aot_autograd import training_recurrent_layers
from fxkit._compat.dispatch import (
    FakeTensorMode,
    aten,
    salt_compile_caches,
    tree_leaves,
    tree_map_only,
)
from fxkit._compat.patching import UNKNOWN
from fxkit._errors import FxkitError, first_line, without_warnings
from fxkit._graph.module import graph_modules
from fxkit._lowering.bodies import inline, python_body
from fxkit._lowering.calls import call_of, fetch_target, has_noted_value, noted_value, operator_call
from fxkit._lowering.dissolve import as_selectors, selects
from fxkit._operators.definition import Definition
from fxkit._operators.fakes import guard_reads
from fxkit._operators.inference import infer_metadata, needs_of
from fxkit._operators.metadata import current_autocast
from fxkit._operators.plan import why_opaque
from fxkit._state.dry_run import dry_run

#: Edits a graph module, or returns another.
Pass = Callable[[fx.GraphModule], object]


class Backend:
    """What :func:`backend` returns.

    Attributes:
        kept: For each box that has stayed an operator in some graph, by name, the reason.
    """

    __name__ = "fxkit"

    def __init__(self, passes: Sequence[Pass], keep: list[Any], compiler: backends.Backend) -> None:
        self._passes, self._keep, self._compiler = passes, keep, compiler
        self.kept: dict[str, str] = {}

    def __call__(self, module: fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
        """Compile one of Dynamo's graphs. ``options`` are those of ``torch.compile``."""
        module, changed = self._run_passes(module)
        opener = Opener(self._why_kept, changed)
        with training_recurrent_layers():
            opener.open_boxes(module)
            self.kept.update(opener.kept)
            # PyTorch's caches must not mix this up with a graph of the unmended decompositions.
            salt_compile_caches("fxkit recurrent dropout", "kept")
            return backends.with_options(self._compiler, **options)(module, inputs)

    def _run_passes(self, module: fx.GraphModule) -> tuple[fx.GraphModule, list[fx.Node]]:
        """A copy of what the passes leave, and the nodes of that copy which they have changed.

        Boxes are opened in the copy, since a pass may keep the graph that it has seen.
        """
        before, notes = calls_in(module), backends.DynamoNotes(module)
        for run_pass in self._passes:
            module = _after(run_pass, module)
        unchanged = {node for node, call in calls_in(module).items() if before.get(node) == call}
        copies: dict[fx.Node, fx.Node] = {}
        notes.give_to(module := _copied(module, copies))
        return module, [copy for node, copy in copies.items() if node not in unchanged]

    def reset(self) -> None:
        """``torch.compiler.reset()`` calls this, and Inductor then frees its CUDA graphs."""
        compiler = backends.with_options(self._compiler, mode=None)
        getattr(getattr(compiler, "func", compiler), "reset", lambda: None)()

    def _why_kept(self, box: Definition) -> str | None:
        return (
            "keep= selects it" if any(selects(selector, box) for selector in self._keep) else None
        )


def _after(run_pass: Pass, module: fx.GraphModule) -> fx.GraphModule:
    """The module that a pass has edited or made. Any other result, such as a count, is ignored."""
    count = len(module.graph.find_nodes(op="placeholder"))
    result = run_pass(module)
    result = getattr(result, "graph_module", result)  # PyTorch's passes give a PassResult.
    if isinstance(result, fx.Graph) and result is not module.graph:
        result = fx.GraphModule(module, result)
    module = result if isinstance(result, fx.GraphModule) else module
    if len(module.graph.find_nodes(op="placeholder")) != count:
        raise FxkitError(
            f"The pass {run_pass!r} adds or removes an input of the graph, which Dynamo calls with "
            "the inputs that it had. Leave the placeholders as they are, used or not."
        )
    module.recompile()  # The next pass may run it.
    return module


def _copied(module: fx.GraphModule, copies: dict[fx.Node, fx.Node]) -> fx.GraphModule:
    """A copy of a module and its subgraphs, in PyTorch's own class. It fills in ``copies``."""
    graph = fx.Graph()
    for node in module.graph.nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    result = fx.GraphModule(module, graph)
    result.meta = dict(module.meta)
    for name, child in list(result.named_children()):
        if isinstance(child, fx.GraphModule) and box_of(child) is None:
            setattr(result, name, _copied(child, copies))
    return result


def backend(
    *passes: Pass, keep: Any = (), compiler: str | Callable[..., Any] = "inductor"
) -> Backend:
    """A ``torch.compile`` backend in which a box that nobody claims costs nothing.

    The passes see each box as one node. Then boxes are replaced by their bodies, so that the
    compiler can fuse across them. A box stays an operator if opening it would change what runs: a
    registered backward or kernel, effects, ``recompute``, a body that needs real values or has a
    backward of its own. The result's ``kept`` maps the name of each such box to the reason.

    Args:
        passes: Each gets Dynamo's ``GraphModule``, and edits it or returns another.
        keep: What must stay an operator: one or several boxes, operator names, functions or module
            classes of a ``Registry``, or the registry itself.
        compiler: The backend that gets the graph afterwards, or its name.

    Example:
        >>> swish = fxkit.wrap(lambda x: x * x.sigmoid(), name="docs::kept")
        >>> backend = fxkit.backend(keep=swish, compiler="aot_eager")
        >>> torch.compile(lambda x: swish(x) + 1, backend=backend)(torch.zeros(1))
        tensor([1.])
        >>> backend.kept
        {'docs::kept': 'keep= selects it'}
    """
    for run_pass in passes:
        if not callable(run_pass):
            raise FxkitError(
                f"A pass is a function of a GraphModule, not {run_pass!r}. Give each as an "
                "argument of its own, and the compiler as compiler=."
            )
    selectors = as_selectors(() if keep is None else keep)
    for selector in selectors:
        if not (callable(selector) or (isinstance(selector, str) and "::" in selector)):
            raise FxkitError(
                "keep= takes boxes, names such as 'mylib::gelu', functions, module classes and "
                f"registries, not {selector!r}."
            )
    found = backends.lookup_backend(compiler) if isinstance(compiler, str) else compiler
    if not callable(found):
        raise FxkitError(
            f"compiler={compiler!r} is no backend of torch.compile. Give a function, or a name "
            "such as 'inductor' or 'aot_eager'."
        )
    return Backend(passes, selectors, found)


# Walk through a graph from Dynamo, and replace each box that may be opened with its body.
#
# A body is traced with the fake values, the grad mode and the autocast that its node has. Dynamo
# has noted the values. Where a pass has changed or added a node, they are computed again. The modes
# come from running the nodes that switch them as the walk goes by.


#: The target and the arguments of each node.
Calls = dict[fx.Node, tuple[Any, ...]]


def calls_in(module: fx.GraphModule) -> Calls:
    """What each node calls now, to tell later which ones a pass has changed."""
    return {
        node: (node.target, node.args, node.kwargs)
        for owner in graph_modules(module)
        for node in owner.graph.nodes
    }


class Opener:
    """Opens the boxes of one graph and its subgraphs."""

    def __init__(
        self, why_kept: Callable[[Definition], str | None], changed: Iterable[fx.Node]
    ) -> None:
        """``why_kept`` gives the backend's reasons to keep a box. Passes have ``changed`` nodes."""
        self._why_kept = why_kept
        #: The reason for each box that stays, by name.
        self.kept: dict[str, str] = {}
        self._values: dict[fx.Node, Any] = {}
        #: The nodes whose noted values cannot be trusted.
        self._stale = {node for node in changed if node.op.startswith("call_")}
        self._bodies: dict[Hashable, fx.GraphModule | MustStay] = {}
        self._walked: set[fx.Graph] = set()
        self._mode: FakeTensorMode | None = None

    def open_boxes(self, module: fx.GraphModule) -> None:
        """Edit the module in place, and recompile it."""
        calls = calls_in(module)
        self._mode = aot_autograd.fake_mode_of(
            [noted_value(n) for n in calls if has_noted_value(n)]
        )
        if any(map(box_of, calls)):
            with aot_autograd.modes_restored():
                self._walk(module)
        for owner in graph_modules(module):
            owner.recompile()

    def _walk(self, module: fx.GraphModule) -> None:
        self._walked.add(module.graph)
        pending = list(reversed(module.graph.nodes))
        while pending:
            node = pending.pop()
            if node.next.prev is not node:  # It picked a result of a box that has been opened.
                continue
            if not self._stale.isdisjoint(node.all_input_nodes):
                self._stale.add(node)
            self._walk_subgraphs(node)
            added = self._open(node)
            if added is None:
                self._values[node] = self._value_of(node)
            else:
                pending += reversed(added)  # The body may call other boxes.

    def _walk_subgraphs(self, node: fx.Node) -> None:
        """Those of ``torch.cond``, of a checkpoint, or of a submodule that a pass has made."""
        named = [given for given in node.all_input_nodes if given.op == "get_attr"]
        for inner in map(fetch_target, [node] if node.op == "call_module" else named):
            if not isinstance(inner, fx.GraphModule) or inner.graph in self._walked:
                continue
            placeholders = inner.graph.find_nodes(op="placeholder")
            if node.op == "call_module":
                args: Any = fx.map_arg(node.args, self._values.__getitem__)
                self._values.update(zip(placeholders, args, strict=False))
            if node in self._stale:
                self._stale.update(placeholders)
            without_grad = aot_autograd.runs_subgraphs_without_grad(node)
            with torch.no_grad() if without_grad else contextlib.nullcontext():
                self._walk(inner)

    def _value_of(self, node: fx.Node) -> Any:
        if node in self._values or node.op == "output":
            return self._values.get(node)
        if node.op == "get_attr":
            return fetch_target(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target in aot_autograd.MODE_SWITCHES:
            return node.target(*args, **kwargs)
        if node in self._stale and node.op != "placeholder":
            return self._computed(node, args, kwargs)
        return noted_value(node) if has_noted_value(node) else UNKNOWN

    def _computed(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if self._mode is None or any(leaf is UNKNOWN for leaf in tree_leaves((args, kwargs))):
            return UNKNOWN
        owner: Any = node.graph.owning_module
        try:
            with dry_run(on_fakes=True), aot_autograd.running_on_fakes(self._mode):
                # The call may write to its arguments, and the noted values are Dynamo's.
                args, kwargs = tree_map_only(Tensor, fresh_like, (args, kwargs))
                return getattr(fx.Interpreter(owner), node.op)(node.target, args, kwargs)
        except Exception:  # A pass may add any call. The boxes after it then stay, and say why.
            return UNKNOWN

    def _open(self, node: fx.Node) -> list[fx.Node] | None:
        """The nodes that have taken the place of a box's node, or ``None`` if there are none."""
        box = box_of(node)
        if box is None or not (operator_call(node) or isinstance(node.target, Box)):
            return None
        try:
            body = self._body(node, box)
        except MustStay as reason:
            self.kept.setdefault(box.name, str(reason))
            return None
        if node in self._stale:
            self._stale.update(found for user in node.users for found in (user, *user.users))
        return inline(node, body, node.all_input_nodes)

    def _body(self, node: fx.Node, box: Definition) -> fx.GraphModule:
        """The traced body, with a placeholder for each input node. Equal calls share one."""
        if reason := self._why_kept(box) or _why_never_opened(box):
            raise MustStay(reason)
        values = [self._values[given] for given in node.all_input_nodes]
        if self._mode is None or any(value is UNKNOWN for value in values):
            raise MustStay("its operands come from a node that does not run on fake tensors")
        places = {given: f"input {at}" for at, given in enumerate(node.all_input_nodes)}
        constants = repr(fx.map_arg((node.args, node.kwargs), places.__getitem__))
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), current_autocast()
        key = node.target, constants, tuple(map(_description, values)), modes
        if key not in self._bodies:
            try:
                self._bodies[key] = self._trace(node, box, values, self._mode)
            except MustStay as refusal:
                self._bodies[key] = refusal
        body = self._bodies[key]
        if isinstance(body, MustStay):
            raise body
        return body

    def _trace(
        self, node: fx.Node, box: Definition, values: list[Any], mode: FakeTensorMode
    ) -> fx.GraphModule:
        def filled_in(arguments: Any, inputs: Any) -> Any:
            return fx.map_arg(arguments, dict(zip(node.all_input_nodes, inputs, strict=True)).get)

        call = operator_call(node)
        if call is None:  # A pass has put in the box itself. Its trace is a call of its operator.
            return trace_above_autograd(call_of(node), values, mode, [box])

        operands = list(filled_in(call.operands, values))
        signature = call.operator.plan.signature
        needs = needs_of(signature, operands)
        metadata = infer_metadata(signature, operands, needs, current_autocast()).metadata
        if reason := why_opaque(signature, metadata):
            raise MustStay(reason)
        if metadata.has_own_backward:
            raise MustStay(
                "its body has a backward of its own, as an autograd.Function or a hook is"
            )
        guard_reads(signature, metadata)
        body = python_body(call.operator)
        return trace_above_autograd(
            lambda *inputs: body(*filled_in(call.args, inputs)), values, mode, signature.roots
        )


def _why_never_opened(box: Definition) -> str | None:
    if box.effects:
        return "it has effects"
    if box.backward is not None:
        return "it has a registered backward"
    if box.kernels:
        return "it has a registered kernel"
    if box.recompute:
        return "it has recompute=True"
    return None


def _description(value: Any) -> Hashable:
    """All of a fake value that a trace can depend on."""
    if not isinstance(value, Tensor):
        return repr(value)
    geometry = repr((value.shape, value.stride(), value.storage_offset()))
    return type(value), geometry, value.dtype, value.device, value.requires_grad


# Trace the body of a pure box so that its nodes can stand in a graph which autograd has yet to see.


#: A constant with more elements than this is not written out in a graph.
_LARGEST_CONSTANT = 4096


class MustStay(Exception):
    """A box cannot be opened. The message is the reason."""


def fresh_like(tensor: Tensor) -> Tensor:
    """A fake tensor that can be written to and differentiated without touching this one."""
    fresh = tensor.detach()
    if not tensor.requires_grad:
        return fresh
    with torch.enable_grad():
        fresh = fresh.requires_grad_()
        return fresh if tensor.is_leaf else _NoLeaf.apply(fresh)


class _NoLeaf(torch.autograd.Function):
    """Makes a tensor that is no leaf, and so may be written to, with the very same strides."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


def trace_above_autograd(
    function: Callable[..., Any], inputs: Sequence[Any], mode: FakeTensorMode, roots: Sequence[Any]
) -> fx.GraphModule:
    """The graph of ``function``, with each node's value noted as Dynamo notes it.

    ``roots`` lead to the Python state that the function can reach.

    Raises:
        MustStay: The graph would not do what the function does.
    """
    if not all(aot_autograd.is_plain_fake(v) for v in tree_leaves(inputs) if isinstance(v, Tensor)):
        raise MustStay("it is given a tensor subclass, or is called under torch.func")

    def fresh_inputs() -> list[Any]:
        with aot_autograd.running_on_fakes(mode):
            return list(tree_map_only(Tensor, fresh_like, inputs))

    try:
        with dry_run(*roots, on_fakes=True), without_warnings():
            with aot_autograd.ignoring_new_symbols(mode):
                module = aot_autograd.trace_on_fakes(
                    function, fresh_inputs(), mode, pre_dispatch=True
                )
            _write_out_constants(module)
            with aot_autograd.running_on_fakes(mode):
                _NotingValues(module).run(*fresh_inputs())
    except MustStay:
        raise
    except Exception as error:  # Any body may fail on fake tensors. It still runs as an operator.
        raise MustStay(f"tracing its body fails ({first_line(error)})") from error
    return module


class _NotingValues(fx.Interpreter):
    """Gives each node the notes of Dynamo's nodes. Those of ``make_fx`` require no gradient."""

    def run_node(self, node: fx.Node) -> Any:
        value = super().run_node(node)
        node.meta = {key: node.meta[key] for key in ("custom",) if key in node.meta}
        if node.target not in aot_autograd.MODE_SWITCHES:
            node.meta["example_value"] = value
        return value


def _write_out_constants(module: fx.GraphModule) -> None:
    """Turn the constant of ``torch.tensor([...])`` into that call again, as Dynamo has it.

    Any other constant is a tensor that the body found somewhere, and that may change.
    """
    graph = module.graph
    for node in graph.find_nodes(op="get_attr"):
        value = fetch_target(node)
        if not isinstance(value, Tensor):
            continue
        is_literal = all(user.target is aten.lift_fresh_copy.default for user in node.users)
        if not is_literal or value.numel() > _LARGEST_CONSTANT:
            raise MustStay("its body reads a tensor that is none of its operands")
        for user in list(node.users):
            user.target, user.args = torch.tensor, (value.tolist(),)
            user.kwargs = {"dtype": value.dtype, "device": value.device}
        graph.erase_node(node)
