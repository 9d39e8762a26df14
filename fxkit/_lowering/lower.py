"""The pass: choose the nodes, plan each from an example or from what it carries, then rewrite."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.ops.infer.surroundings import Surroundings
from fxkit._compat.modules import call_hooks, derived_attributes
from fxkit._errors import FxkitError, LoweringError, checked_args, did_you_mean, user_line
from fxkit._graph.interpreter import Interpreter
from fxkit._graph.module import Subgraph, copy_graphs, graph_modules
from fxkit._graph.runtime import pick, run_checkpointed
from fxkit._graph.tags import OPAQUE, check_tag, tags
from fxkit._lowering.planning import Lowering, Planner, attribute, is_selected
from fxkit._lowering.rewriting import Rewriter
from fxkit._objects.isolation import forked_generators, muted
from fxkit._objects.snapshot import preserved
from fxkit._objects.thread import thread_state


def lower(
    module: fx.GraphModule,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tag: str = OPAQUE,
) -> fx.GraphModule:
    """A new module in which every tensor call with the tag is one operator.

    The operators survive AOTAutograd, Inductor and export, in forward and in backward. A leaf's
    parameters and buffers become its operator's arguments. They are shared with ``module``, which
    is left as it was.

    Args:
        module: A graph from any tracer.
        args: An example, needed only where tracing and annotations leave a type open.
        kwargs: The example's keyword arguments.
        tag: The default also covers ``torch.fx.wrap`` and leaves from outside ``torch.nn``.

    Example:
        >>> traced = fxkit.trace(nn.Sequential(nn.Linear(2, 2), nn.Tanh()), leaves=nn.Tanh)
        >>> lowered = fxkit.lower(traced, (torch.ones(2),))
        >>> [fxkit.box_of(node) for node in lowered.graph.nodes if node.op == "call_function"]
        [<Box fxkit_torch_nn_modules_activation::Tanh>]
    """
    if not isinstance(module, fx.GraphModule):
        raise LoweringError(
            f"lower takes an fx.GraphModule, not a {type(module).__name__}. "
            "Trace first: lower(fxkit.trace(model, args, leaves=...))."
        )
    check_tag(tag)
    result = copy_graphs(module)
    owners = _owners(result, tag)
    selected = [node for owner in owners for node in owner.graph.nodes if is_selected(node, tag)]
    if not selected and tag != OPAQUE:
        known = {one for owner in owners for node in owner.graph.nodes for one in tags(node)}
        if tag not in known:
            raise LoweringError(f"No node has the tag {tag!r}.{did_you_mean(tag, known)}")

    planner = Planner()
    plans: dict[fx.Node, Lowering | None] = {}
    if args is not None or kwargs is not None:
        _plan_on_example(result, checked_args(args), kwargs or {}, set(selected), planner, plans)
    for node in selected:
        if node not in plans:
            plans[node] = planner.from_node(node)
    for owner in owners:
        rewriter = Rewriter(owner)
        for node in list(owner.graph.nodes):
            if lowering := plans.get(node):
                rewriter.replace(node, lowering)
        owner.recompile()
    return _without_recurrent_layers(result)


def _owners(module: fx.GraphModule, tag: str) -> list[fx.GraphModule]:
    """The module and its subgraphs, but for those that become one operator as a whole."""
    owners = list(graph_modules(module))
    whole = {
        id(inner)
        for owner in owners
        for node in owner.graph.find_nodes(op="call_module", sort=False)
        if is_selected(node, tag)
        for inner in owner.get_submodule(str(node.target)).modules()
    }
    return [owner for owner in owners if id(owner) not in whole]


def _plan_on_example(
    module: fx.GraphModule,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    selected: set[fx.Node],
    planner: Planner,
    plans: dict[fx.Node, Lowering | None],
) -> None:
    class Planning(Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node in selected and node not in plans:
                finish = planner.from_values(node, self.env.__getitem__)
                plans[node] = finish(result := super().run_node(node))
                return result
            return super().run_node(node)

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is run_checkpointed:
                args = [Planning(one).run if isinstance(one, Subgraph) else one for one in args]
            if target is not pick:
                return super().call_function(target, args, kwargs)
            taken, other = args[1:3] if args[0] else args[2:0:-1]
            if is_unplanned(other):
                # The example may not suit that path. Its nodes then ask for annotations.
                with contextlib.suppress(Exception), preserved(module, args[3:]):
                    Planning(other).run(*args[3:])
            return Planning(taken).run(*args[3:])

    def is_unplanned(path: fx.GraphModule) -> bool:
        """Whether it, or a graph that it runs, has a node that no example tracer has seen."""
        inner = (attribute(path, str(one.target)) for one in path.graph.find_nodes(op="get_attr"))
        return any(
            node in selected and node not in plans and "fxkit_sketch" not in node.meta
            for node in path.graph.nodes
        ) or any(is_unplanned(one) for one in inner if isinstance(one, Subgraph))

    code = [node.target for owner in graph_modules(module) for node in owner.graph.nodes]
    code += [part for one in module.modules() for part in (type(one).forward, *call_hooks(one))]
    with contextlib.ExitStack() as stack:
        stack.callback(Surroundings(code).restore)
        for context in preserved(module, args, kwargs), forked_generators(), muted():
            stack.enter_context(context)
        stack.enter_context(thread_state(in_dry_run=True))
        try:
            Planning(module).call(args, kwargs)
        except FxkitError:
            raise
        except Exception as error:
            raise LoweringError(
                f"The module fails on the example given to lower: {type(error).__name__}: {error}\n"
                f"{user_line(error)}"
            ) from error


def _without_recurrent_layers(module: fx.GraphModule) -> fx.GraphModule:
    """Dynamo refuses to look at a recurrent layer even to fetch a weight, so leave only those."""
    before = {id(one) for one in module.modules()}
    if not any(isinstance(one, nn.RNNBase) for one in module.modules()):
        return module
    module = copy_graphs(module)
    for one in module.modules():
        if isinstance(one, nn.RNNBase) and id(one) not in before:
            one.__class__ = torch.nn.Module  # type: ignore[assignment]
            for name in derived_attributes(vars(one), hooks=False):
                del vars(one)[name]
    return module
