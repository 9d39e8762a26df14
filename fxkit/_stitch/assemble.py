"""Cut the flat graph into pieces, and make the module that calls them in order.

Each segment becomes a module and one call of it. What belongs to no segment stays as it is::

    a = x.flip(0)      segment 0       piece_0 = self.piece_0(x)
    b = a * 2          segment 0       b = piece_0[0]
    print_text(...)                    print_text(...)
    c, = <graph>(b)    segment 1       piece_1 = self.piece_1(b)
    return c                           return piece_1[0]

Every value that passes between pieces gets a name, by which their ONNX files chain. A tensor that a
piece writes to counts as a new value, with a new name.
"""

from __future__ import annotations

import itertools
import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn

from fxkit._boxes.sketch import Sketch
from fxkit._compat.tracing import codegen_of
from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._graph.module import copy_modules, on_root
from fxkit._graph.names import fresh_name
from fxkit._graph.outline import outline
from fxkit._stitch import pieces
from fxkit._stitch.checkpoints import checkpoint_result, outline_checkpoints, refuse_leaks
from fxkit._stitch.modes import Modes, add_mode_switches
from fxkit._stitch.node_meta import (
    CHECKPOINTS,
    DYNAMIC_DIMS,
    FIXED_NODE,
    FIXED_VALUE,
    IS_DISPOSABLE,
    SEGMENT,
    SKETCH,
)
from fxkit._stitch.recording.flat_graph import FlatGraph, Segment
from fxkit._stitch.result import Link, Piece, Stitched
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.assembly.spelling import respell_members
from fxkit._tracers.recording.names import Names


def assemble(
    flat: FlatGraph,
    inputs: dict[fx.Node, str],
    results: list[fx.Node],
    entry_modes: Modes,
    root: nn.Module,
    class_name: str,
) -> Stitched:
    """Make the result of a recording. The model must be as it was before the recording.

    Args:
        flat: What was recorded.
        inputs: The nodes of the model's tensor inputs, with their names.
        results: The nodes of the tensors and numbers that it returns.
        entry_modes: The modes that it was called in.
        root: The module whose state it has.
        class_name: What to call the class of the new module.
    """
    _drop_unused(flat.graph)
    refuse_leaks(flat.graph)
    outer = _OuterGraph(flat.graph, inputs, results, entry_modes)
    outputs = tuple(map(outer.name_of, results))
    stand_in = _stand_in(root, flat.constants)
    for name, child in outline_checkpoints(outer.graph, outer.modules).items():
        if hasattr(stand_in, name):
            raise TraceError(f"Cannot stitch: the name {name} is needed. Rename that attribute.")
        stand_in.add_module(name, child.train(root.training))
    _respell(outer.graph, stand_in)
    module = on_root(stand_in, outer.graph, class_name)
    module.meta[DYNAMIC_DIMS] = outer.dynamic_dims
    return Stitched(
        tuple(outer.pieces),
        tuple(outer.links),
        module,
        tuple(inputs.values()),
        outputs,
        outer.examples,
        flat.aliased_at,
    )


def _drop_unused(graph: fx.Graph) -> None:
    """Drop the reads that nothing uses, and the segments that have only guards left."""
    for node in reversed(graph.nodes):
        if node.meta.get(IS_DISPOSABLE) and not node.users:
            graph.erase_node(node)
    working = {node.meta.get(SEGMENT) for node in graph.nodes if node.target is not runtime.guard}
    for node in graph.nodes:
        if node.meta.get(SEGMENT) not in working:
            node.meta[SEGMENT] = None


def _stand_in(root: nn.Module, constants: dict[str, Any]) -> nn.Module:
    """A copy of the model's tree of modules, with its very parameters and the graph's constants."""
    originals = [part for part in root.modules() if not isinstance(part, torch.jit.ScriptModule)]
    stand_in: nn.Module = copy_modules(originals)[id(root)]
    is_function = type(root) is nn.Module
    for name, value in constants.items():
        if is_function and isinstance(value, nn.Parameter | nn.Module):
            setattr(stand_in, name, value)  # A function is trained through what it closes over.
        else:
            vars(stand_in)[name] = value
    return stand_in


def _respell(graph: fx.Graph, stand_in: nn.Module) -> None:
    """Get round the names of children that generated code cannot spell, such as ``in``."""
    tracer: Any = fx.proxy.GraphAppendingTracer(graph)
    respell_members(GraphEditor(tracer, Names(stand_in)), stand_in, graph)


class _PieceGraph(NamedTuple):
    graph: fx.Graph
    #: The module that holds the graph's attributes.
    owner: nn.Module
    #: The flat graph's nodes for its arguments and its results. ``None`` for an unused result.
    inputs: list[fx.Node]
    results: list[fx.Node | None]


class _OuterGraph:
    """The graph of ``Stitched.module``, in which each segment of the flat graph is one call."""

    def __init__(
        self,
        flat_graph: fx.Graph,
        inputs: dict[fx.Node, str],
        results: list[fx.Node],
        entry_modes: Modes,
    ) -> None:
        self.graph = fx.Graph()
        self.graph.set_codegen(codegen_of(flat_graph))
        self.pieces: list[Piece] = []
        self.links: list[Link] = []
        #: The modules of the pieces, by the targets of their calls.
        self.modules: dict[str, nn.Module] = {}
        #: These two are by the name of a value.
        self.examples: dict[str, Sketch] = {}
        self.dynamic_dims: dict[str, tuple[int, ...]] = {}

        self._inputs, self._entry_modes = inputs, entry_modes
        self._results = [_through_checkpoints(result) for result in results]
        self._positions = {node: position for position, node in enumerate(flat_graph.nodes)}
        #: For each node of the flat graph, the node here that has its latest value.
        self._copies: dict[fx.Node, fx.Node] = {}
        #: For a node here, the name of its value, and the piece and result that it comes from.
        self._names: dict[fx.Node, str] = {}
        self._producers: dict[fx.Node, tuple[int, int]] = {}
        self._taken_names = {*inputs.values(), *(f"output_{n}" for n in range(len(results)))}

        # Attributes come first, so that each is read before the call assigns to any.
        ranks = {"placeholder": 0, "get_attr": 1}
        ordered = sorted(flat_graph.nodes, key=lambda node: ranks.get(node.op, 2))
        groups = [
            (segment, list(nodes))
            for segment, nodes in itertools.groupby(ordered, lambda node: node.meta.get(SEGMENT))
        ]
        self._last_writers = {
            node: segment for segment, _ in groups if segment for node in segment.writes
        }
        for segment, nodes in groups:
            if segment is None:
                for node in nodes:
                    self._add_copy(node)
            else:
                self._add_piece(segment, nodes)

    def name_of(self, flat_node: fx.Node) -> str:
        """The name of the latest value of a node of the flat graph."""
        return self._names[self._copies[flat_node]]

    def _add_copy(self, node: fx.Node) -> None:
        if node.target is checkpoint_result:
            self._copies[node] = self._copies[node.all_input_nodes[0]]
            return
        copy = self._copies[node] = pieces.copy_into(self.graph, node, self._copies.__getitem__)
        copy.meta[CHECKPOINTS] = node.meta.get(CHECKPOINTS, ())
        if node.op == "get_attr":
            self._names[copy] = str(node.target)
        elif node in self._inputs:
            self._set_name(copy, node, self._inputs[node])
        elif node.target is torch.detach:  # What a checkpoint returns under no_grad.
            source = copy.all_input_nodes[0]
            self._names[copy] = self._names[source]
            if source in self._producers:
                self._producers[copy] = self._producers[source]
        elif FIXED_NODE in node.meta:
            copy.meta[FIXED_VALUE] = self.name_of(node.meta[FIXED_NODE])

    def _add_piece(self, segment: Segment, nodes: list[fx.Node]) -> None:
        index = len(self.pieces)
        graph, owner, inputs, results = self._piece_graph(segment, nodes)
        for given, placeholder in zip(inputs, graph.find_nodes(op="placeholder"), strict=True):
            if given in segment.writes and self._is_used_after(given, nodes[-1]):
                graph.output_node().args = ((*_returned(graph), placeholder),)
                results.append(given)
        add_mode_switches(graph, segment.modes, self._entry_modes)
        module = self.modules[f"piece_{index}"] = pieces.module_of(graph, owner, "Piece")

        args = tuple(self._copies[node] for node in inputs)
        for position, arg in enumerate(args):
            if arg in self._producers:
                self.links.append(Link(*self._producers[arg], index, position))
        call = self.graph.create_node("call_module", f"piece_{index}", args)
        call.meta[CHECKPOINTS] = segment.checkpoints

        output_names = []
        for position, (node, inner) in enumerate(zip(results, _returned(graph), strict=True)):
            output_names.append(name := self._new_name(node, segment, inner))
            if node is not None:
                item = self.graph.create_node(
                    "call_function", operator.getitem, (call, position), name=name
                )
                item.meta = pieces.kept_meta(node) | {CHECKPOINTS: segment.checkpoints}
                self._copies[node], self._producers[item] = item, (index, position)
                self._set_name(item, node, name)

        ended_by = pieces.break_of(segment.compiled) if segment.compiled else pieces.Break()
        input_names = tuple(self._names[arg] for arg in args)
        is_compiled = segment.compiled is not None
        self.pieces.append(Piece(module, is_compiled, *ended_by, input_names, tuple(output_names)))

    def _piece_graph(self, segment: Segment, nodes: list[fx.Node]) -> _PieceGraph:
        if segment.compiled is None:
            outlined = outline(nodes)
            for node in outlined.graph.nodes:
                node.meta = pieces.kept_meta(node)
            return _PieceGraph(outlined.graph, nn.Module(), outlined.inputs, outlined.results)
        call = nodes[0]  # The others take its results apart.
        args = fx.map_arg(call.args, self._copies.__getitem__)
        graph, owner = pieces.compiled_graph(segment.compiled, args)
        inputs = [arg for arg in call.args if isinstance(arg, fx.Node)]
        items = {item.args[1]: item for item in call.users}
        results = [items.get(position) for position in range(len(_returned(graph)))]
        return _PieceGraph(graph, owner, inputs, results)

    def _is_used_after(self, node: fx.Node, last: fx.Node) -> bool:
        return any(self._positions[user] > self._positions[last] for user in node.users)

    def _new_name(self, node: fx.Node | None, segment: Segment, inner: Any) -> str:
        """The name for a result of a piece: ``output_n`` if the model returns it as it is now."""
        if node in self._results and self._last_writers.get(node, segment) is segment:
            return f"output_{self._results.index(node)}"
        name = fresh_name(getattr(inner, "name", "value"), self._taken_names.__contains__)
        self._taken_names.add(name)
        return name

    def _set_name(self, node: fx.Node, flat_node: fx.Node, name: str) -> None:
        self._names[node] = name
        if SKETCH in node.meta:
            self.examples[name] = node.meta[SKETCH]
        if dims := flat_node.meta.get(DYNAMIC_DIMS):
            self.dynamic_dims[name] = tuple(sorted(dims))


def _through_checkpoints(node: fx.Node) -> fx.Node:
    """The node that computes a value which reentrant checkpoints only hand out."""
    while node.target in (checkpoint_result, torch.detach) and not node.meta[SEGMENT]:
        node = node.all_input_nodes[0]
    return node


def _returned(graph: fx.Graph) -> tuple[Any, ...]:
    return tuple(graph.output_node().args[0])  # type: ignore[arg-type]
