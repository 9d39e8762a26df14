"""``fxkit.lower``: turn tagged nodes into operators.

The pass copies the graphs and then takes three steps: ``regions`` joins tagged nodes if that is
asked for, ``planning`` decides which operator each node becomes, and ``rewriting`` puts it there.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, fx, nn

from fxkit._boxes.sketch import SKETCH, sketch
from fxkit._compat import shapes
from fxkit._compat.dispatch import tree_map_only
from fxkit._compat.modules import BUFFERS, PARAMETERS, derived_attributes
from fxkit._errors import (
    FxkitError,
    LoweringError,
    checked_args,
    checked_kwargs,
    did_you_mean,
    explaining,
)
from fxkit._graph.module import GraphModule, Subgraph, copy_graphs, graph_modules, watch_state
from fxkit._graph.runtime import pick, run_checkpointed
from fxkit._graph.shared_state import Watched
from fxkit._graph.tags import OPAQUE, check_tag, tags
from fxkit._lowering.calls import (
    Interpreter,
    fetch_target,
    has_noted_value,
    is_selected,
    noted_value,
)
from fxkit._lowering.planner import Lowering, Planner, ValueOf
from fxkit._lowering.regions import RegionMaker
from fxkit._lowering.rewriting import Rewriter
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.tree import Unsupported
from fxkit._state.dry_run import dry_run
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._state.structure import tensors_in

#: Is shown a node and its arguments before it runs, and gives a function that takes its result.
Visit = Callable[[fx.Node, ValueOf], Callable[[Any], object]]


def lower(
    module: fx.GraphModule,
    args: Sequence[Any] | None = None,
    kwargs: dict[str, Any] | None = None,
    *,
    tag: str = OPAQUE,
    regions: bool = False,
) -> fx.GraphModule:
    """A new module in which every tensor call with the tag is one operator.

    The operators survive AOTAutograd, Inductor and export, in forward and in backward. A leaf's
    parameters and buffers become its operator's arguments. They are shared with ``module``, which
    is left as it was.

    Args:
        module: A graph from any tracer, Dynamo's included.
        args: An example, needed only where tracing and annotations leave a type open.
        kwargs: The example's keyword arguments.
        tag: The default also covers ``torch.fx.wrap`` and leaves from outside ``torch.nn``.
        regions: Make one operator of each connected region of tagged nodes, named after the tag.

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
    if not isinstance(regions, bool):
        raise FxkitError(f"regions is True or False, not {regions!r}. Name the tag with tag=.")
    check_tag(tag)
    has_example = args is not None or kwargs is not None
    example = (checked_args(args), checked_kwargs(kwargs)) if has_example else None

    result, planner = copy_graphs(module), Planner()
    owners = _graphs_to_lower(result, tag)
    nodes = [node for owner in owners for node in owner.graph.nodes]
    _check_tag_is_used(tag, nodes)
    for node in filter(has_noted_value, nodes):  # The graph is from Dynamo or from export.
        if SKETCH not in node.meta:
            node.meta[SKETCH] = sketch(noted_value(node))
    if regions:
        unsketched = {n for n in nodes if n.op != "get_attr" and SKETCH not in n.meta}
        if example is not None and unsketched:
            _run_example(result, *example, unsketched, _note_sketch)
        maker = RegionMaker(tag, planner)
        selected = [call for owner in owners for call in maker.replace_regions(owner)]
    else:
        selected = [node for node in nodes if is_selected(node, tag)]

    plans = _plan(result, selected, example, planner)
    planner.python_calls.unbox()
    rewriters = list(map(Rewriter, owners))
    for owner, rewriter in zip(owners, rewriters, strict=True):
        for node in list(owner.graph.nodes):
            if lowering := plans.get(node):
                rewriter.replace(node, lowering)
        owner.recompile()
    result = _without_recurrent_layers(result)
    _watch_settings(result, rewriters)
    return result


def _watch_settings(module: fx.GraphModule, rewriters: list[Rewriter]) -> None:
    """Guard what the operators hold copies of. The objects that they share stay live."""
    leaves = [leaf for rewriter in rewriters for leaf in rewriter.leaves.values()]
    roots = [*leaves, *(body for rewriter in rewriters for body in rewriter.bodies.values())]
    live_box = max(rewriter.live_box for rewriter in rewriters)
    flattener = CallFlattener()
    for root in roots:
        with contextlib.suppress(Unsupported):  # It has no operator, as a lazy module has none.
            flattener.state(root, (None,), "")
    # The graph fetches the tensors that modules hold by name, and other ones as they are now.
    by_name = {
        (id(holder), name)
        for leaf in leaves
        for part in leaf.modules()
        for holder in (vars(part), vars(part)[PARAMETERS], vars(part)[BUFFERS])
        for name, value in holder.items()
        if isinstance(value, Tensor) or name in derived_attributes(vars(part), hooks=True)
    }
    if roots:
        ran = CodeThatRan.in_reach_of(*roots)
        reads = Reads(roots, ran, copied=flattener.test_for_copies(), ignored=by_name)
        watch_state(module, Watched(roots, reads, "call fxkit.lower"))
    if live_box:
        watch_state(module, live_box=live_box)


def _graphs_to_lower(module: fx.GraphModule, tag: str) -> list[fx.GraphModule]:
    """The module and its subgraphs, but for those that become one operator as a whole."""
    owners = list(graph_modules(module))
    inside_leaves = {
        id(inner)
        for owner in owners
        for node in owner.graph.find_nodes(op="call_module", sort=False)
        if is_selected(node, tag)
        for inner in fetch_target(node).modules()
    }
    return [owner for owner in owners if id(owner) not in inside_leaves]


def _check_tag_is_used(tag: str, nodes: list[fx.Node]) -> None:
    if tag != OPAQUE and not any(is_selected(node, tag) for node in nodes):
        known = {name for node in nodes for name in tags(node)}
        if tag not in known:
            raise LoweringError(f"No node has the tag {tag!r}.{did_you_mean(tag, known)}")


def _note_sketch(node: fx.Node, value_of: ValueOf) -> Callable[[Any], object]:
    for given in node.all_input_nodes:
        if given.op == "placeholder":
            given.meta.setdefault(SKETCH, sketch(value_of(given)))
    return lambda result: node.meta.setdefault(SKETCH, sketch(result))


def _plan(
    module: fx.GraphModule,
    selected: list[fx.Node],
    example: tuple[tuple[Any, ...], dict[str, Any]] | None,
    planner: Planner,
) -> dict[fx.Node, Lowering | None]:
    """Plan each node on the example if that reaches it, and else from what the node carries."""
    plans: dict[fx.Node, Lowering | None] = {}

    def plan_on_example(node: fx.Node, value_of: ValueOf) -> Callable[[Any], object]:
        finish = planner.from_values(node, value_of)
        return lambda result: plans.setdefault(node, finish(result))

    if example is not None:
        _run_example(module, *example, set(selected), plan_on_example)
    for node in selected:
        if node not in plans:
            plans[node] = planner.from_node(node)
    return plans


def _run_example(
    module: fx.GraphModule,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    wanted: set[fx.Node],
    visit: Visit,
) -> None:
    """Run the module with no lasting effect, and visit each wanted node when it first runs."""
    unvisited = set(wanted)

    class Visiting(Interpreter):
        def run_node(self, node: fx.Node) -> Any:
            if node not in unvisited:
                return super().run_node(node)
            finish = visit(node, self.env.__getitem__)
            finish(result := super().run_node(node))
            unvisited.discard(node)
            return result

        def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
            if target is run_checkpointed:
                args = [Visiting(arg).run if isinstance(arg, Subgraph) else arg for arg in args]
            if target is not pick:
                return super().call_function(target, args, kwargs)
            condition, if_true, if_false, *operands = args
            taken, other = (if_true, if_false) if condition else (if_false, if_true)
            if _has_unseen_node(other, unvisited):
                _try_other_path(Visiting(other).run, module, operands)
            return Visiting(taken).run(*operands)

    with (
        dry_run(module, args, kwargs),
        explaining(LoweringError, "The module fails on the example given to lower"),
    ):
        Visiting(module).call(args, kwargs)


def _has_unseen_node(path: fx.GraphModule, unvisited: set[fx.Node]) -> bool:
    """Whether a path, or a graph that it runs, has a wanted node that no example has reached."""
    if any(node in unvisited and SKETCH not in node.meta for node in path.graph.nodes):
        return True
    attributes = map(fetch_target, path.graph.find_nodes(op="get_attr"))
    inner_paths = (value for value in attributes if isinstance(value, Subgraph))
    return any(_has_unseen_node(inner, unvisited) for inner in inner_paths)


def _try_other_path(run: Callable[..., Any], module: fx.GraphModule, operands: list[Any]) -> None:
    """Run the path that the example does not take, to visit its nodes.

    The values may not suit it. It then fails, and planning its other nodes asks for annotations. On
    an accelerator a kernel that rejects a value can end the process, so there it runs on fakes.
    """
    with contextlib.suppress(Exception):
        if all(tensor.device.type in ("cpu", "meta") for tensor in tensors_in(operands)):
            with dry_run(module, operands):
                run(*operands)
        else:
            mode = shapes.Sandbox().mode
            with dry_run(module, operands, on_fakes=True), mode:
                run(*tree_map_only(Tensor, mode.from_tensor, operands))


def _without_recurrent_layers(module: GraphModule) -> GraphModule:
    """Make each lowered recurrent layer a plain ``nn.Module`` that only holds the weights.

    Dynamo refuses to look at a recurrent layer, even to fetch a weight. ``copy_graphs`` copies just
    the modules that no node calls any more, so the user's own layers are never changed.
    """
    if not any(isinstance(child, nn.RNNBase) for child in module.modules()):
        return module
    shared = {id(child) for child in module.modules()}
    module = copy_graphs(module)
    for child in module.modules():
        if isinstance(child, nn.RNNBase) and id(child) not in shared:
            child.__class__ = nn.Module  # type: ignore[assignment]
            for name in derived_attributes(vars(child), hooks=False):
                del vars(child)[name]
    return module
