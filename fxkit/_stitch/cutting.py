"""Cut a traced graph into pieces where Dynamo breaks, and name the values that pass between them.

::

    a = x.flip(0)      graph 0      piece_0 = self.piece_0(x)
    b = a * 2          graph 0      b = piece_0[0]
    print_text(...)                 print_text(...)
    c = b.sin()        graph 1      piece_1 = self.piece_1(b)
    return c                        return piece_1[0]

Every node that computes is in some piece, guards included, so that the pieces' ONNX files do all
that the module does. Between the pieces lie prints, and what takes arguments apart or builds the
result. A tensor that a piece writes to counts as a new value, with a new name.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from operator import getitem
from typing import Any, NamedTuple

from torch import fx

from fxkit._boxes.sketch import SKETCH, TensorSketch
from fxkit._errors import last_line
from fxkit._graph import runtime
from fxkit._graph.names import fresh_name
from fxkit._graph.outline import copy_value_meta, free_variables, used_outside
from fxkit._stitch.breaks import Stretch
from fxkit._stitch.result import DYNAMIC_DIMS, Link, Piece, Stitched
from fxkit._tracers.assembly.editor import GraphEditor
from fxkit._tracers.assembly.joining import shared_contexts
from fxkit._tracers.recording.node_meta import CHECKPOINT, CONTEXTS, EFFECT, leaves_of

_ON_OBJECTS = runtime.print_text, runtime.store, runtime.refill, runtime.build, runtime.keep


def groups_of(
    graph: fx.Graph, stretches: dict[fx.Node, Stretch]
) -> list[tuple[Stretch, list[fx.Node]]]:
    """The nodes of each piece, with the stretch that they belong to."""
    nodes, work, stretches = list(graph.nodes), set[fx.Node](), dict(stretches)
    work.update(node for node in nodes if node in stretches or _computes(node, work))
    # A node that has run no operator goes with the work before it, or else with that after it.
    for order in nodes, nodes[::-1]:
        neighbour = None
        for node in order:
            if node in work and neighbour and _checkpoints(node) == _checkpoints(neighbour):
                stretches.setdefault(node, stretches[neighbour])
            if node in stretches or node.target is runtime.print_text:
                neighbour = node if node in stretches else None

    groups: list[tuple[Stretch, list[fx.Node]]] = []
    key, passed, eager = None, list[fx.Node](), Stretch()
    for node in nodes:
        if node not in work:
            passed.append(node)
            key = None if node.target is runtime.print_text else key
            continue
        stretch = stretches.get(node, eager)
        before, key = key, (stretch, () if stretch.holds_a_checkpoint else _checkpoints(node))
        if key == before:
            groups[-1][1].extend([*passed, node])
        else:
            groups.append((stretch, [node]))
        passed = []
    return groups


def _computes(node: fx.Node, work: set[fx.Node]) -> bool:
    """Whether a node works on tensors and numbers, and does not only pass objects around."""
    if not node.op.startswith("call_") or node.target in _ON_OBJECTS or type(node.target) is type:
        return False
    is_of_a_kind = node.target is runtime.guard and node.args[1] != "bool"
    sources = node.all_input_nodes
    return any(s in work or ("tensor_meta" in s.meta and not is_of_a_kind) for s in sources)


def _checkpoints(node: fx.Node) -> list[Any]:
    return [context for context in node.meta.get(CONTEXTS, ()) if context[0] == CHECKPOINT]


class _Cut(NamedTuple):
    """One piece, with the nodes of its arguments and its results."""

    target: str
    stretch: Stretch
    inputs: list[fx.Node]
    results: list[fx.Node]


class Cutter:
    """Replaces groups of nodes, in order, by calls of pieces."""

    def __init__(
        self,
        editor: GraphEditor,
        graph: fx.Graph,
        writes: Mapping[fx.Node, list[list[fx.Node]]],
        is_operand: Callable[[str], bool],
    ) -> None:
        """Name the model's inputs and attributes.

        Args:
            editor: Takes the graphs of the pieces.
            graph: The graph to cut.
            writes: For each write of a node's call, the nodes whose values share that memory.
            is_operand: Tells the attributes that pieces take as arguments, by their targets.
        """
        self._editor, self._graph, self._writes = editor, graph, writes
        self._is_operand, self._cuts = is_operand, list[_Cut]()
        #: The name of each value outside the pieces.
        self.names = {node: str(node.target) for node in graph.find_nodes(op="get_attr")}
        for node in graph.nodes:
            if "tensor_meta" in node.meta and (path := _path_of(node)):
                self._name(node, re.sub(r"\W+", "_", path).strip("_"))
        self.inputs = [node for node in self.names if node.op != "get_attr"]
        self._results = [*_values(graph.output_node())]
        for update in graph.find_nodes(op="call_function", target=runtime.refill):
            self._results += _values(update)
        #: For a node that a piece has taken in or written to, the node that has its value since.
        self._successors: dict[fx.Node, fx.Node] = {}
        self._aliased_at: str | None = None

    def cut(self, stretch: Stretch, group: list[fx.Node]) -> None:
        """Make the next piece."""
        nodes = [n for n in group if n.op != "get_attr" or not self._is_operand(str(n.target))]
        inputs, contexts = free_variables(nodes), shared_contexts(nodes)
        for attribute in set(group).difference(nodes):
            attribute.meta[CONTEXTS] = contexts
        results = used_outside(nodes) + self._written(nodes, inputs)
        target = self._editor.add_outlined("piece", nodes, inputs, results, len(contexts))
        with self._graph.inserting_before(group[-1].next):
            call = self._graph.call_module(target, tuple(inputs))
            items = [self._graph.call_function(getitem, (call, at)) for at in range(len(results))]
        call.meta |= {CONTEXTS: contexts, EFFECT: True}
        for result, item in zip(results, items, strict=True):
            copy_value_meta(result, item).meta[CONTEXTS] = contexts
            result.replace_all_uses_with(item, lambda user: user > call)
            self._successors[result] = item
            self._name(item, result.name)
        for node in reversed(nodes):
            self._graph.erase_node(node)
        self._cuts.append(_Cut(target, stretch, inputs, items))

    def _latest(self, node: fx.Node) -> fx.Node:
        return self._latest(self._successors[node]) if node in self._successors else node

    def _written(self, nodes: list[fx.Node], inputs: list[fx.Node]) -> list[fx.Node]:
        """The arguments of a piece that it writes to, and that are used after it."""
        found = []
        for node, sharing in ((n, write) for n in nodes for write in self._writes.get(n, ())):
            outside = set(map(self._latest, sharing)).difference(nodes)
            needed = {other for other in outside if other.users and max(other.users) >= nodes[0]}
            if len(needed) > 1 or not needed.issubset(inputs):
                self._aliased_at = self._aliased_at or last_line(node)
            found += [n for n in inputs if n in needed and max(n.users) > nodes[-1]]
        return list(dict.fromkeys(found))

    def _name(self, node: fx.Node, wanted: str) -> None:
        is_taken = set(self.names.values()).__contains__
        self.names[node] = fresh_name(re.sub("^output", "result", wanted), is_taken)

    def result(self, module: fx.GraphModule, dynamic: bool) -> Stitched:
        """The stitch, once the graph has become a module."""
        names, results = self.names, list(map(self._latest, self._results))
        producers = {
            item: (index, position)
            for index, cut in enumerate(self._cuts)
            for position, item in enumerate(cut.results)
        }
        names |= {node: f"output_{results.index(node)}" for node in results if node in producers}
        pieces, links = [], []
        for index, (target, stretch, inputs, items) in enumerate(self._cuts):
            is_last = all(later.stretch is not stretch for later in self._cuts[index + 1 :])
            ending = (stretch.ended_by if is_last else None) or (None, None, None)
            taken, given = (tuple(names.get(n, n.name) for n in part) for part in (inputs, items))
            piece = module.get_submodule(target)
            pieces.append(Piece(piece, stretch.ended_by is not None, *ending, taken, given))
            links += [
                Link(*producers[n], index, at) for at, n in enumerate(inputs) if n in producers
            ]
        examples = {
            names[node]: node.meta[SKETCH]
            for node in (*self.inputs, *producers)
            if SKETCH in node.meta
        }
        module.meta[DYNAMIC_DIMS] = {
            name: tuple(dim for dim, size in enumerate(example.shape) if size > 1)
            for name, example in examples.items()
            if dynamic and isinstance(example, TensorSketch)
        }
        taken, given = (
            tuple(names.get(n, n.name) for n in part) for part in (self.inputs, results)
        )
        return Stitched(
            tuple(pieces), tuple(links), module, taken, given, examples, self._aliased_at
        )


def _path_of(node: Any) -> str:
    """How the caller writes a part of an argument, or ``""`` if the node reads none."""
    if node.op == "placeholder":
        return str(node.target)
    is_part = node.target in (getitem, getattr) and isinstance(node.args[0], fx.Node)
    around = _path_of(node.args[0]) if is_part and "tensor_meta" not in node.args[0].meta else ""
    return around and f"{around}.{node.args[1]}"


def _values(node: fx.Node) -> Iterator[fx.Node]:
    """The tensors and numbers that a node puts into objects."""
    # A model's output is both a dict and a dataclass, whose tensors count once.
    has_items = node.target is runtime.build and node.args[1] is not None
    for part in leaves_of(node.args[1] if has_items else (node.args, node.kwargs)):
        if not isinstance(part, fx.Node):
            continue
        if part.target is runtime.build or isinstance(part.target, type):
            yield from _values(part)
        elif SKETCH in part.meta and ("tensor_meta" in part.meta or not _path_of(part)):
            yield part
