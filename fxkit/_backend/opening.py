"""Walk through a graph from Dynamo, and replace each box that may be opened with its body.

A body is traced with the fake values, the grad mode and the autocast that its node has. Dynamo has
noted the values. Where a pass has changed or added a node, they are computed again. The modes come
from running the nodes that switch them as the walk goes by.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor, fx

from fxkit._backend.tracing import MustStay, fresh_like, trace_above_autograd
from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops.definition import Definition
from fxkit._boxes.ops.infer.inference import infer_metadata, needs_of
from fxkit._boxes.ops.infer.metadata import current_autocast
from fxkit._boxes.ops.plan import why_opaque
from fxkit._boxes.ops.register.fakes import guard_reads
from fxkit._compat.aot import make_fx
from fxkit._compat.dispatch import FakeTensorMode, tree_leaves, tree_map_only
from fxkit._graph.module import graph_modules
from fxkit._lowering.bodies.inlining import inline
from fxkit._lowering.bodies.python import python_body
from fxkit._lowering.calls import call_of, fetch_target, has_noted_value, noted_value, operator_call
from fxkit._objects.dry_run import dry_run

#: The target and the arguments of each node.
Calls = dict[fx.Node, tuple[Any, ...]]
#: Stands for the value of a node that could not be computed.
_UNKNOWN: Any = object()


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
        self._mode = make_fx.fake_mode_of([noted_value(n) for n in calls if has_noted_value(n)])
        if any(map(box_of, calls)):
            with make_fx.modes_restored():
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
            without_grad = make_fx.runs_subgraphs_without_grad(node)
            with torch.no_grad() if without_grad else contextlib.nullcontext():
                self._walk(inner)

    def _value_of(self, node: fx.Node) -> Any:
        if node in self._values or node.op == "output":
            return self._values.get(node)
        if node.op == "get_attr":
            return fetch_target(node)
        args, kwargs = fx.map_arg((node.args, node.kwargs), self._values.__getitem__)
        if node.target in make_fx.MODE_SWITCHES:
            return node.target(*args, **kwargs)
        if node in self._stale and node.op != "placeholder":
            return self._computed(node, args, kwargs)
        return noted_value(node) if has_noted_value(node) else _UNKNOWN

    def _computed(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if self._mode is None or any(leaf is _UNKNOWN for leaf in tree_leaves((args, kwargs))):
            return _UNKNOWN
        owner: Any = node.graph.owning_module
        try:
            with dry_run(on_fakes=True), make_fx.running_on_fakes(self._mode):
                # The call may write to its arguments, and the noted values are Dynamo's.
                args, kwargs = tree_map_only(Tensor, fresh_like, (args, kwargs))
                return getattr(fx.Interpreter(owner), node.op)(node.target, args, kwargs)
        except Exception:  # A pass may add any call. The boxes after it then stay, and say why.
            return _UNKNOWN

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
        if self._mode is None or any(value is _UNKNOWN for value in values):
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
