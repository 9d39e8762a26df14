"""Draw an FX graph: a node for each call, a cluster for each module, and shapes on the edges."""

from __future__ import annotations

import collections
import itertools
import operator
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fxkit._boxes.sketch import SKETCH, TreeSketch
from fxkit._boxes.targets import box_of
from fxkit._graph.runtime import guard, pick, run_checkpointed
from fxkit._graph.tags import OPAQUE, tags
from fxkit._inspect.canvas import (
    BOX,
    BOX_NODE,
    CALL_NODE,
    END_NODE,
    GUARD_NODE,
    MUTED,
    ON_BOX,
    STATE_NODE,
    WHITE,
    Canvas,
    rows,
    swatch,
    text,
)
from fxkit._lowering.calls import fetch_target


def draw_graph(thing: fx.Graph | fx.GraphModule | ExportedProgram) -> Canvas:
    """A new canvas with one graph on it."""
    state: dict[str, str] = {}
    if isinstance(thing, ExportedProgram):
        specs = thing.graph_signature.input_specs
        state = {spec.arg.name: spec.target for spec in specs if spec.target}
    canvas = Canvas()
    GraphDrawing(canvas, thing if isinstance(thing, fx.Graph) else thing.graph, state=state)
    return canvas


def _calls_per_module(graph: fx.Graph) -> collections.Counter[tuple[Any, ...]]:
    """How many calls lie within each stack of module calls."""
    counts: collections.Counter[tuple[Any, ...]] = collections.Counter()
    for node in graph.nodes:
        if node.op.startswith("call_") and not is_unpacking(node):
            modules = modules_of(node)
            counts.update(tuple(modules[: depth + 1]) for depth in range(len(modules)))
    return counts


class GraphDrawing:
    """Puts one graph, and the graphs that its nodes call, on a canvas.

    Args:
        state: The names to show for the placeholders that are parameters or buffers.
        hidden: The names of the nodes to leave out.
        results: The outputs to show, each after its name.
        caption: What comes before the name of each of those.
    """

    def __init__(
        self,
        canvas: Canvas,
        graph: fx.Graph,
        within: Any = None,
        *,
        state: Mapping[str, str] | None = None,
        hidden: Collection[str] = (),
        results: list[tuple[str, fx.Node]] | None = None,
        caption: str = "",
    ) -> None:
        self._canvas, self._graph, self._state = canvas, graph, state or {}
        #: The cluster for each stack of module calls. The empty stack has the outermost one.
        self._clusters: dict[tuple[Any, ...], Any] = {(): within}
        self._call_counts = _calls_per_module(graph)
        self._state_groups = self._group_state(hidden)
        #: The name in the picture of each node, or of the call whose result it unpacks.
        self.drawn: dict[fx.Node, str] = {}
        self.outputs: list[str] = []
        for node in graph.nodes:
            if node.op == "output":
                self._results(node, results, caption)
            elif node.name in hidden:
                continue
            elif is_unpacking(node):
                self.drawn[node] = self.drawn[node.all_input_nodes[0]]
            elif node.target is guard:
                self._guard(node)
            elif node.op.startswith("call_"):
                self.drawn[node] = self._call(node)
                self._link(node.all_input_nodes, self.drawn[node])
            else:
                self._source(node)

    def _is_state(self, node: fx.Node) -> bool:
        return node.op == "get_attr" or node.name in self._state

    def _group_state(self, hidden: Collection[str]) -> dict[fx.Node, list[fx.Node]]:
        """For each parameter or buffer, all those that the very same calls take."""
        by_users = collections.defaultdict(list)
        for node in self._graph.nodes:
            if self._is_state(node) and node.name not in hidden and self._subgraph(node) is None:
                by_users[tuple(user for user in node.users if user.name not in hidden)].append(node)
        return {node: group for group in by_users.values() for node in group}

    def _source(self, node: fx.Node) -> None:
        """Draw a subgraph, an input, or a parameter or buffer."""
        if inner := self._subgraph(node):
            frame = self._canvas.cluster(text(node.target), self._clusters[()], style="dashed")
            for name in GraphDrawing(self._canvas, inner.graph, frame).outputs:
                self.drawn[node] = name
        elif node.op == "placeholder" and node.name not in self._state:
            label = rows(text(node.target, bold=True))
            self.drawn[node] = self._canvas.node(label, END_NODE, self._clusters[()])
        elif node.users and node not in self.drawn:
            group = self._state_groups[node] if len(self._state_groups[node]) >= MANY else [node]
            names = [self._state.get(member.name, str(member.target)) for member in group]
            name, detail = names[0], shape_of(node)
            if len(group) > 1:
                name, detail = summary_of(names), f"{len(group)} values"
            label = rows(text(name, size=9), text(detail, size=8, colour=MUTED))
            within = self._cluster(next(iter(node.users)))
            self.drawn |= dict.fromkeys(group, self._canvas.node(label, STATE_NODE, within))

    def _guard(self, node: fx.Node) -> None:
        value, aspect, expected = node.args[:3]
        if (aspect, expected) == ("kind", "Tensor") or not isinstance(value, fx.Node):
            return  # Every input has one, and it goes without saying.
        words = expected if aspect in ("bool", "value") else f"{aspect} is {expected}"
        label = rows(text(f"guard: {words}", size=9, colour=MUTED, longest=32))
        self.drawn[node] = self._canvas.node(label, GUARD_NODE, self._cluster(node))
        if value in self.drawn:
            self._canvas.edge(self.drawn[value], self.drawn[node], style="dashed", dir="none")

    def _subgraph(self, node: fx.Node) -> fx.GraphModule | None:
        if node.op != "get_attr" or self._graph.owning_module is None:
            return None
        value = fetch_target(node)
        return value if isinstance(value, fx.GraphModule) else None

    def _call(self, node: fx.Node) -> str:
        canvas, own_tags = self._canvas, sorted(tags(node) - {OPAQUE})
        is_box = box_of(node) is not None or OPAQUE in tags(node)
        detail = str(node.target) if node.op == "call_module" else constants_of(node)
        if not detail and (modules := modules_of(node)) and self._call_counts[tuple(modules)] == 1:
            detail = modules[-1][1]
        lines = [
            text(title_of(node), bold=is_box, size=14 if is_box else 12),
            detail and text(detail, size=9, colour=ON_BOX if is_box else MUTED, longest=32),
        ]
        attributes: dict[str, Any] = dict(BOX_NODE if is_box else CALL_NODE)
        if is_box:
            canvas.add_to_legend("box", BOX, WHITE)
        colours = canvas.tag_colours(own_tags)
        if len(colours) == 1 and not is_box:
            attributes["fillcolor"] = colours[0]
        elif colours:
            chips = "".join(
                swatch(colour, tag, size=8) for colour, tag in zip(colours, own_tags, strict=True)
            )
            lines.append(f'<table border="0" cellspacing="2"><tr>{chips}</tr></table>')
        return canvas.node(rows(*lines), attributes, self._cluster(node))

    def _cluster(self, node: fx.Node) -> Any:
        """The innermost module around the node that is more than one call."""
        modules, cluster = modules_of(node), self._clusters[()]
        for depth, (_, path, kind) in enumerate(modules):
            key = tuple(modules[: depth + 1])
            if self._call_counts[key] < 2:
                break
            if key not in self._clusters:
                label = f"{text(path, bold=True)}{text('  ' + kind, colour=MUTED)}"
                self._clusters[key] = self._canvas.cluster(label, cluster)
            cluster = self._clusters[key]
        return cluster

    def _results(
        self, output: fx.Node, results: list[tuple[str, fx.Node]] | None, caption: str
    ) -> None:
        """Draw the outputs. Many that come from one call, as gradients do, are drawn as one."""
        if results is None:
            self._link(output.all_input_nodes, self._end("output"))
        by_call = collections.defaultdict(list)
        for name, node in results or ():
            by_call[self.drawn.get(node)].append((name, node))
        for call, group in by_call.items():
            if call and caption and len(group) >= MANY:
                end = self._end(caption + summary_of([name for name, _ in group]))
                self._canvas.edge(call, end, f"{len(group)} tensors")
            else:
                for name, node in group:
                    self._link([node], self._end(caption + name))

    def _end(self, name: str) -> str:
        self.outputs.append(
            self._canvas.node(rows(text(name, bold=True)), END_NODE, self._clusters[()])
        )
        return self.outputs[-1]

    def _link(self, sources: list[fx.Node], head: str) -> None:
        """Draw an edge from each source. State that is drawn as one node gets one edge."""
        linked = set()
        for source in sources:
            is_state = self._is_state(source)
            if source in self.drawn and not (is_state and self.drawn[source] in linked):
                linked.add(self.drawn[source])
                self._canvas.edge(self.drawn[source], head, "" if is_state else shape_of(source))


# The words for a node in a picture.


TIMES = "\N{MULTIPLICATION SIGN}"
#: From this many on, the parameters and buffers of one call are drawn as one.
MANY = 4
#: The entries of ``node.meta`` that may give a shape, the most exact first.
_VALUE_KEYS = ("val", "example_value", SKETCH, "tensor_meta")


def shape_of(node: fx.Node) -> str:
    """The shape of the node's value, if whoever made the graph noted it."""
    return shape_text(next((node.meta[key] for key in _VALUE_KEYS if key in node.meta), None))


def shape_text(value: Any) -> str:
    """The sizes of a tensor or a sketch, and its dtype unless that is ``float32``."""
    if isinstance(value, TreeSketch):
        value = value.leaves[0] if len(value.leaves) == 1 else None
    if not (hasattr(value, "shape") and hasattr(value, "dtype")):
        return ""
    sizes = TIMES.join(map(str, value.shape)) or "scalar"
    return sizes if value.dtype is torch.float32 else f"{sizes} {_short(value.dtype)}"


def summary_of(names: list[str]) -> str:
    """One name for many parameters or buffers: the module that they have in common."""
    parts = zip(*(name.split(".")[:-1] for name in names), strict=False)
    shared = [part[0] for part in itertools.takewhile(lambda part: len(set(part)) == 1, parts)]
    return ".".join([*shared, "*"])


def title_of(node: fx.Node) -> str:
    """What the node calls, without its namespace or overload."""
    if node.op == "call_module" and (owner := node.graph.owning_module) is not None:
        return type(owner.get_submodule(str(node.target))).__name__
    if isinstance(node.target, str):
        return node.target
    target: Any = getattr(node.target, "overloadpacket", node.target)
    if isinstance(owner := getattr(target, "__self__", None), type):
        return owner.__name__
    return str(getattr(target, "__name__", type(target).__name__))


def constants_of(node: fx.Node) -> str:
    """The arguments that are no edges."""
    positional = [_short(value) for value in node.args if _is_shown(value)]
    named = [f"{key}={_short(value)}" for key, value in node.kwargs.items() if _is_shown(value)]
    return ", ".join(positional + named)


def _is_shown(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_shown, value))
    return isinstance(value, int | float | str | slice | torch.dtype | type(...))


def _short(value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_short, value))}]"
    if isinstance(value, slice):
        bounds = value.start, value.stop, *filter(None, [value.step])
        return ":".join("" if bound is None else str(bound) for bound in bounds)
    return f"{value:.4g}" if isinstance(value, float) else str(value).removeprefix("torch.")


def modules_of(node: fx.Node) -> list[tuple[str, str, str]]:
    """The modules whose calls made the node, outermost first: the call, the path and the class."""
    found = []
    for call, (path, kind) in (node.meta.get("nn_module_stack") or {}).items():
        is_the_node = node.op == "call_module" and path == node.target
        if path not in ("", "L['self']") and not is_the_node:
            name = str(getattr(kind, "__name__", kind)).rpartition(".")[2]
            found.append((call, path.removeprefix("L['self']."), name))
    return found


def is_unpacking(node: fx.Node) -> bool:
    """Whether the node only takes one of the results of a call that has several."""
    if node.target is not operator.getitem or not isinstance(node.args[1], int):
        return False
    source = node.args[0]
    if not isinstance(source, fx.Node) or not source.op.startswith("call_") or not node.users:
        return False
    is_tensor = any(hasattr(source.meta.get(key), "dtype") for key in _VALUE_KEYS)
    is_known = any(key in source.meta for key in _VALUE_KEYS)
    return (is_known and not is_tensor) or source.target in (pick, run_checkpointed)
