"""One way to call a module or a function, as a graph in which matches run as their boxes.

The graph has no state. It takes the module as its first argument, so equal layers share it, and it
finds the weights and the children that the module has now::

    def variant(module, x):
        gate, up = module.gate_proj(x), module.up_proj(x)
        ok = gate.dtype == up.dtype                  # The conditions of the match.
        return module.down_proj(swiglu(gate, up) if ok else module.act_fn(gate) * up)

What the tracer has guarded becomes a ``require``, after which the module's own code takes the call.
"""

from __future__ import annotations

import collections
import copy
import functools
import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import ARGUMENTS
from fxkit._compat.modules import CALL_HOOKS, is_plain_call
from fxkit._compat.tracing import codegen_of
from fxkit._graph import runtime
from fxkit._graph.effects import print_text
from fxkit._graph.module import (
    ROOT,
    GraphModule,
    Subgraph,
    copy_graphs,
    copy_modules,
    fresh_name,
    graph_modules,
    subgraph_of,
)
from fxkit._graph.outline import INPUTS, outline, reachable
from fxkit._graph.pickling import copy_node
from fxkit._graph.shared_state import SHARED_STATE
from fxkit._lowering.calls import fetch_target
from fxkit._patch.attempts import call_and_keep
from fxkit._recognize.recognize import Finder, Findings
from fxkit._recognize.regions import Region
from fxkit._recognize.replacing import Replacer
from fxkit._recognize.search import Match, Search, SearchedGraph, nearest_miss
from fxkit._recognize.steps import Steps
from fxkit._recording.observers import writes_in_place
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._state.thread import this_thread, thread_state
from fxkit._tracers.tracer import trace


class Mismatch(Exception):
    """The call takes another path than the variant's."""


def require(value: Any, aspect: str, expected: Any) -> None:
    if not runtime.holds(value, aspect, expected):
        raise Mismatch


def require_modes(patterns: list[str], *flags: bool) -> None:
    require(runtime.modes_are(patterns, *flags), "bool", True)


class Variant(NamedTuple):
    """A module's ``forward`` or a function, for one kind of call and one state of its settings."""

    #: The graph as a function of the module and the arguments, or ``None`` if the code is to run.
    function: Callable[..., Any] | None = None
    #: Gives a function like it, which shows each call of a box to the thread's ``observer``.
    observed: Any = None
    #: What the graph has built in. With no graph, it holds for all layers that look alike.
    reads: Reads | None = None
    #: It calls a child before its last ``require``, and so must run as one of ``Attempts``.
    requires_late: bool = False
    #: Finds the near misses, each as the name of the box and the difference.
    misses: Callable[[], list[tuple[str, str]]] = list
    #: No graph can stand for the code, although something in it may match.
    has_failed: bool = False


def trace_variant(
    target: Any, args: Any, kwargs: Any, finder: Finder, drop: Collection[str]
) -> Variant:
    """Trace one call of a module or a function, and search it.

    Children stay calls, unless a match lies across their edge. One that lies within a child is
    left to that child's own variant.
    """
    children = dict(target.named_modules()) if isinstance(target, nn.Module) else {"": target}
    del children[""]
    inlined = {
        name
        for name, child in children.items()
        if is_plain_call(child) and not list(child.children())
    }
    for _ in range(2):
        live = {n for n in children.keys() - inlined if not isinstance(children[n], _CONTAINERS)}
        with thread_state(ran=(ran := CodeThatRan())):
            traced = trace(
                _without_hooks(target), args, kwargs, leaves=[children[name] for name in live]
            )
        found = _search(traced, finder, drop)
        spanning = [[m for m in matches if _child_around(m) is None] for matches in found.matches]
        nodes = (node for matches in spanning for match in matches for node in match.region.nodes)
        inlined, before = inlined & set(map(_path_of, nodes)), inlined
        misses = functools.cache(functools.partial(found.explained, _near_miss))
        if not any(spanning):
            return Variant(misses=misses)
        if inlined == before:
            break
    misses()  # The graph is about to change.
    early = _before_last_guard(found.module)
    if any(_would_show_twice(node, found) for node in early) or vars(traced)[SHARED_STATE].cached:
        return Variant(has_failed=True)
    is_late = any(node.op == "call_module" for node in early)  # See `Variant.requires_late`.
    for graph, matches in zip(found.graphs, spanning, strict=True):
        _ChoosingReplacer(graph.steps).replace_all(matches)
    attributes = (n for g in graph_modules(found.module) for n in g.graph.find_nodes(op="get_attr"))
    has_constants = any(_is_a_constant(node, target) for node in attributes)
    reads = Reads([target], ran, tensors=has_constants or _has_ties(target), hooks=False, live=live)
    if reads.has_modules_as_keys:  # The code tells the module from its twin, and from its equals.
        return Variant(has_failed=True)
    build = functools.cache(functools.partial(_as_function, found.module, target, is_late))
    return Variant(build(False), functools.partial(build, True), reads, is_late, misses)


def _has_ties(target: Any) -> bool:
    """Whether a parameter has two names. A graph uses only one, which holds while they are tied."""
    named = target.named_parameters(remove_duplicate=False) if isinstance(target, nn.Module) else ()
    return max(collections.Counter(id(parameter) for _, parameter in named).values(), default=1) > 1


_CONTAINERS = nn.ModuleList, nn.ModuleDict


def _without_hooks(target: Any) -> Any:
    """A module's hooks run around its ``forward``, and so around the variant."""
    if not isinstance(target, nn.Module):
        return target
    twin = copy_modules([target])[id(target)]
    vars(twin).update({name: collections.OrderedDict() for name in CALL_HOOKS})
    return twin


def _search(traced: fx.GraphModule, finder: Finder, drop: Collection[str]) -> Findings:
    """The matches that are worth making, without the fields in ``drop`` if that gives more."""
    found = finder.find(traced, _saves_its_products, is_live=True)
    if not drop:
        return found
    lighter = copy_graphs(traced)
    output = lighter.graph.output_node()

    def without_dropped(value: Any) -> Any:
        return (
            {**value, **dict.fromkeys(value.keys() & set(drop))}
            if isinstance(value, dict)
            else value
        )

    for node in output, *output.all_input_nodes:  # One of them builds the result.
        node.args, node.kwargs = (
            tuple(map(without_dropped, node.args)),
            without_dropped(node.kwargs),
        )
    is_lighter = lighter.graph.python_code("self").src != traced.graph.python_code("self").src
    more = finder.find(lighter, _saves_its_products, is_live=True) if is_lighter else found
    return more if sum(map(len, more.matches)) > sum(map(len, found.matches)) else found


def _saves_its_products(steps: Steps, region: Region) -> bool:
    """False if other nodes need one of the region's matrix products, which would then run twice."""
    members, after = region.cut.members, set[fx.Node]()
    for node in region.nodes:
        if steps[node].behaviour.traits.products or after.intersection(steps[node].tensor_inputs):
            after.add(node)
    return all(members.issuperset(steps.readers(node)) for node in after.difference(region.results))


def _near_miss(search: Search, graphs: list[SearchedGraph]) -> tuple[str, str] | None:
    found = (
        None
        if search.calls or not search.pattern.needs
        else nearest_miss(search, graphs, least=2.0)
    )
    is_own = found and len({_path_of(node) for node in found[0].cut.members} - {""}) != 1
    return (search.pattern.box.name, found[1]) if found and is_own else None


def _path_of(node: fx.Node) -> str:
    """The name of the innermost child whose call has made the node, or ``""``."""
    stack = list(node.meta.get("nn_module_stack", {}).values())
    return str(node.target) if node.op == "call_module" else stack[-1][0] if stack else ""


def _child_around(match: Match) -> str | None:
    paths = set(map(_path_of, match.region.cut.members))
    return None if len(paths) > 1 or "" in paths else paths.pop()


def _before_last_guard(module: fx.GraphModule) -> list[fx.Node]:
    """The nodes that may have run when a guard fails."""
    nodes = list[fx.Node]()
    for node in module.graph.nodes:
        inner = [fetch_target(n) for n in node.all_input_nodes if n.op == "get_attr"]
        nodes += [n for path in inner if isinstance(path, Subgraph) for n in path.graph.nodes]
        nodes.append(node)
    guards = (at for at, n in enumerate(nodes) if n.target in (runtime.guard, runtime.guard_modes))
    return nodes[: max(guards, default=0)]


def _would_show_twice(node: fx.Node, found: Findings) -> bool:
    """Whether a second attempt at the call, which repeats all but its children, could differ."""
    if node.op == "call_module":
        return node.meta.get(ARGUMENTS) is not None
    draws = any(node in g.steps and g.steps[node].behaviour.draws for g in found.graphs)
    changing = (
        runtime.augmented,
        runtime.store,
        runtime.refill,
        print_text,
        runtime.call_hook,
    )
    has_effects = isinstance(node.target, Box) and node.target.effects
    return (
        draws or has_effects or node.target in changing or writes_in_place(node.target, node.kwargs)
    )


def _is_a_constant(node: fx.Node, target: Any) -> bool:
    """Whether an attribute is the graph's own, such as a tensor that the code found in a global."""
    is_path = isinstance(fetch_target(node), Subgraph)
    return not is_path and not (
        isinstance(target, nn.Module) and hasattr(target, str(node.target).partition(".")[0])
    )


class _ChoosingReplacer(Replacer):
    """Keeps each region beside its box, for the calls in which the match does not hold."""

    def __init__(self, steps: Steps) -> None:
        super().__init__(steps)
        self._conditions: list[fx.Node] = []

    def _guard(self, node: fx.Node, aspect: str, expected: Any, where: str, at: fx.Node) -> None:
        if aspect not in ("bool", "value"):
            node = self._graph.call_function(getattr, (node, aspect))
        is_plain = aspect == "bool" and expected is True
        self._conditions.append(
            node if is_plain else self._graph.call_function(operator.eq, (node, expected))
        )

    def _guard_leaves_instead(self, check: fx.Node, match: Match) -> None:
        """The region itself still takes any dtype, and the box has its conditions."""

    def _chosen(self, match: Match, inputs: list[fx.Node], values: list[fx.Node]) -> list[fx.Node]:
        region, graph, paths = match.region, self._graph, []
        boxed = sorted(reachable(values, INPUTS, lambda node: node not in inputs))
        for path in (
            outline(boxed, inputs, values),
            outline(region.nodes, inputs, region.results),
        ):
            name = fresh_name("_site", lambda name: hasattr(self._owner, name))
            vars(self._owner)[name] = subgraph_of(vars(self._owner)[ROOT], path.graph, name)
            paths.append(graph.create_node("get_attr", name))
        holds, self._conditions = graph.call_function(all, (self._conditions,)), []
        site = graph.call_function(runtime.pick, (holds, *paths, *inputs))
        for node in reversed(boxed):
            graph.erase_node(node)
        return [graph.call_function(operator.getitem, (site, at)) for at in range(len(values))]


def _as_function(
    source: fx.GraphModule, target: Any, is_late: bool, is_observed: bool
) -> Callable[..., Any]:
    """A graph as a function that first takes the module on which it finds its attributes."""
    graph, copies = fx.Graph(), dict[fx.Node, Any]()
    graph.set_codegen(copy.deepcopy(codegen_of(source.graph)))
    module = graph.placeholder("patched_module")

    def fetch(node: fx.Node) -> Any:
        value, found = fetch_target(node), module
        if isinstance(value, Subgraph):
            path = _as_function(value, target, is_late, is_observed)
            return graph.call_function(
                _named(lambda module: functools.partial(path, module)), (module,)
            )
        if _is_a_constant(node, target):
            return graph.call_function(_named(lambda: value))
        for name in str(node.target).split("."):
            found = graph.call_function(getattr, (found, name))
        return found

    def observed(node: fx.Node, box: Any) -> Callable[..., Any]:
        return _named(
            lambda *args, **kwargs: (
                this_thread.observer(node, box, args, kwargs) or box(*args, **kwargs)
            )
        )

    for node in source.graph.nodes:
        args, kwargs = fx.map_arg((node.args, node.kwargs), copies.get)
        if node.op == "get_attr":
            is_picked = all(
                user.target is runtime.pick and node in user.args[1:3] for user in node.users
            )
            copies[node] = None if is_picked else fetch(node)
        elif node.op == "call_module":
            op, callee = (
                ("call_function", call_and_keep) if is_late else ("call_method", "__call__")
            )
            copies[node] = graph.create_node(op, callee, (fetch(node), *args), kwargs)
        elif node.target is runtime.pick:
            paths = [
                _as_function(fetch_target(path), target, is_late, is_observed)
                for path in node.args[1:3]
            ]
            copies[node] = graph.call_function(_picker(*paths), (args[0], module, *args[3:]))
        elif node.target is runtime.guard:
            graph.call_function(require, args[:3])
        elif node.target is runtime.guard_modes:
            graph.call_function(require_modes, (args[0], *args[2:]))
        elif node.target is not runtime.keep:
            copies[node] = copy_node(node, graph, args, kwargs)
            if is_observed and isinstance(node.target, Box):
                copies[node].target = observed(node, node.target)
    return GraphModule(nn.Module(), graph, "Variant").forward


def _picker(first: Callable[..., Any], second: Callable[..., Any]) -> Callable[..., Any]:
    def pick(condition: bool, *operands: Any) -> Any:
        return first(*operands) if condition else second(*operands)

    return pick


def _named(function: Callable[..., Any]) -> Callable[..., Any]:
    """FX names a node and a global after their function, and cannot after a lambda."""
    function.__name__ = "helper"
    return function
