"""``fxkit.stitch``: a trace of a model, cut where Dynamo breaks it.

The tracer records the model, so a stitch guards, replays and refuses what a trace does. Dynamo only
says where its graphs begin and end, and why.
"""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from operator import getitem
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.sketch import SKETCH, TensorSketch
from fxkit._compat.dispatch import storage_id
from fxkit._compat.watching import OperatorWatcher, without_torch_function, written_tensors
from fxkit._errors import (
    FxkitError,
    TraceError,
    check_model,
    checked_args,
    checked_kwargs,
    explaining,
    last_line,
)
from fxkit._graph import runtime
from fxkit._graph.effects import print_text
from fxkit._graph.module import fresh_name
from fxkit._graph.outline import copy_value_meta, free_variables, used_outside
from fxkit._recording.recorder import CHECKPOINT, CONTEXTS, EFFECT, leaves_of
from fxkit._state.dry_run import dry_run
from fxkit._stitch.result import DYNAMIC_DIMS, Link, Piece, Stitched
from fxkit._tracers.assembly import read_sizes_directly
from fxkit._tracers.capture import Capture
from fxkit._tracers.editor import GraphEditor
from fxkit._tracers.joining import shared_contexts
from fxkit._tracers.policies import AssertTracer
from fxkit._tracers.tracer import ExampleTracer, traced_by

_FIX_FOR_SHAPES = "Stitch with dynamic=True, or again with an input like this one."
_FIX_FOR_PATHS = "A stitch holds one path. Stitch again with an input like this one."


def stitch(
    model: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
) -> Stitched:
    """Cut a model where Dynamo breaks it, and return the pieces, their links and one module.

    The module shares the model's parameters and can be trained. It prints what the model would
    print, and raises ``GuardError`` for an input that takes another branch. The model, its inputs,
    the random generators and Dynamo are left as they were.

    Args:
        model: A module or a function.
        args: The positional arguments of an example call.
        kwargs: The keyword arguments of the example call.
        dynamic: Whether the module and its ONNX files take other sizes than the example's.

    Example:
        >>> def model(x):
        ...     y = x.sin()
        ...     print("largest:", y.max().item())
        ...     return y + x
        >>> stitched = fxkit.stitch(model, (torch.ones(2),), dynamic=True)
        >>> len(stitched.pieces)
        3
        >>> stitched.module(torch.zeros(3))
        largest: 0.0
        tensor([0., 0., 0.])
    """
    check_model("stitch", model)
    if args is None:
        raise FxkitError("stitch needs an example. Pass its arguments as a tuple, or () for none.")
    if not isinstance(dynamic, bool):
        raise FxkitError(f"dynamic is True or False, not a {type(dynamic).__name__}.")
    from fxkit._compat.frames import uncompiled  # It imports Dynamo.

    model = uncompiled(model)
    tracer = _Stitcher(model, checked_args(args), checked_kwargs(kwargs), dynamic)
    module = traced_by(tracer, model)
    return tracer.cutter.result(module, dynamic)


class _Stitcher(AssertTracer, ExampleTracer):
    """Traces through all layers, as Dynamo does, and then cuts the graph."""

    def __init__(self, model: Any, args: Any, kwargs: dict[str, Any], dynamic: bool) -> None:
        super().__init__(args=args, kwargs=kwargs)
        self.traces_all_modes, self._example, self._dynamic = False, (model, args, kwargs), dynamic
        self._operators: dict[fx.Node, list[Hashable]] = {}
        self._writes: dict[fx.Node, list[list[fx.Node]]] = {}

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return self.keeps_whole(m)

    def create_proxy(self, *args: Any, **kwargs: Any) -> fx.Proxy:
        """Note the operators behind each call, and the values whose memory they write to."""
        run: Any = self._run
        keys, writes = list[Hashable](), list[list[fx.Node]]()

        def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            keys.append(operator_key(operator, args))
            for memory in map(storage_id, written_tensors(operator, args, kwargs)):
                alive = run.values.tensors.nodes.items()
                writes.append([node for tensor, node in alive if storage_id(tensor) == memory])
            return operator(*args, **kwargs)

        with run.recorder.paused(), OperatorWatcher(note).in_this_thread():
            proxy = super().create_proxy(*args, **kwargs)
        self._operators[proxy.node], self._writes[proxy.node] = keys, writes
        return proxy

    def edit(self, capture: Capture, graph: fx.Graph) -> None:
        """Cut the graph, while its modes and checkpoints are still notes on its nodes."""
        read_sizes_directly(graph)
        for guard in graph.find_nodes(op="call_function", target=runtime.guard):
            guard.kwargs = {"fix": _FIX_FOR_PATHS, **guard.kwargs}

        def is_operand(target: str) -> bool:
            """What a box has assigned can be read only after its call, so inside the piece."""
            owner = capture.names.module_at(target.rpartition(".")[0])
            return owner not in capture.names.modules or not capture.is_in_leaf(owner)

        cutter = self.cutter = Cutter(capture.editor, graph, self._writes, is_operand)
        for node in () if self._dynamic else cutter.inputs:
            shape, where = node.meta[SKETCH].shape, f"argument `{cutter.names[node]}`"
            with capture.editor.inserting_before(
                max(node, *graph.find_nodes(op="placeholder")).next
            ) as add:
                add(runtime.guard, node, "shape", shape, where, fix=_FIX_FOR_SHAPES)
        operators = {node: self._operators.get(node, []) for node in graph.nodes}
        for stretch, nodes in groups_of(graph, stretches_of(operators, *self._example)):
            cutter.cut(stretch, nodes)


# Find out which of Dynamo's graphs makes each call of a traced model.
#
# The model runs under Dynamo as well, and both runs list the ATen operators that they execute:
#
#     the trace    linear: t, addmm   |  relu: relu   max: max  |  item: _local_scalar_dense
#     Dynamo       graph 0: t, addmm  |  graph 1: relu, max     |  eager: _local_scalar_dense
#
# The two lists are then aligned, as `diff` aligns two files. They differ a little, for instance
# inside a box. That can only move a boundary between two pieces, and never changes a result.


if TYPE_CHECKING:
    from fxkit._compat.frames import Break


@dataclasses.dataclass(eq=False)
class Stretch:
    """One run of one of Dynamo's graphs, or the eager work between two such runs."""

    #: ``None`` for eager work.
    ended_by: Break | None = None
    holds_a_checkpoint: bool = False


def operator_key(operator: Any, args: tuple[Any, ...]) -> Hashable:
    """What a call of an operator is aligned by."""
    is_dense = args and type(args[0]) is Tensor and not args[0].is_nested
    with without_torch_function():
        return str(operator), tuple(args[0].shape) if is_dense else ()


def stretches_of(
    operators: dict[fx.Node, list[Hashable]], model: Callable[..., Any], args: Any, kwargs: Any
) -> dict[fx.Node, Stretch]:
    """The stretch of each node that has run an operator. ``operators`` has their keys, in order."""
    keys, stretches = _run_under_dynamo(model, args, kwargs)
    nodes = [node for node, own in operators.items() for _ in own]
    traced = [key for own in operators.values() for key in own]
    opcodes = difflib.SequenceMatcher(None, traced, keys, autojunk=False).get_opcodes()
    found: dict[fx.Node, Stretch] = {}
    for kind in "replace", "equal":  # An operator that both runs have is the better evidence.
        for tag, start, end, first, last in opcodes:
            for at in range(start, end) if tag == kind else ():
                found[nodes[at]] = stretches[first + (at - start) * (last - first) // (end - start)]
    return found


def _run_under_dynamo(
    model: Callable[..., Any], args: Any, kwargs: Any
) -> tuple[list[Hashable], list[Stretch]]:
    """The key of each operator that the call executes, and the stretch that it lies in."""
    from fxkit._compat import frames

    keys, stretches, current = list[Hashable](), list[Stretch](), [Stretch()]

    def note(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not torch.compiler.is_compiling():
            keys.append(operator_key(operator, args))
            stretches.append(current[0])
        return operator(*args, **kwargs)

    def backend(module: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            current[0] = Stretch(frames.break_of(module), frames.holds_a_checkpoint(module))
            result = module.forward(*operands)
            current[0] = Stretch()
            return result

        return run

    with (
        explaining(
            TraceError, "The model fails under Dynamo", "Keep that code whole with fxkit.wrap."
        ),
        dry_run(model, args, kwargs),
        OperatorWatcher(note).in_this_thread(),
    ):
        frames.run_under_dynamo(model, args, kwargs, backend)
    return keys, stretches


# Cut a traced graph into pieces where Dynamo breaks, and name the values that pass between them.
#
#     a = x.flip(0)      graph 0      piece_0 = self.piece_0(x)
#     b = a * 2          graph 0      b = piece_0[0]
#     print_text(...)                 print_text(...)
#     c = b.sin()        graph 1      piece_1 = self.piece_1(b)
#     return c                        return piece_1[0]
#
# Every node that computes is in some piece, guards included, so that the pieces' ONNX files do all
# that the module does. Between the pieces lie prints, and what takes arguments apart or builds the
# result. A tensor that a piece writes to counts as a new value, with a new name.


_ON_OBJECTS = print_text, runtime.store, runtime.refill, runtime.build, runtime.keep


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
            if node in stretches or node.target is print_text:
                neighbour = node if node in stretches else None

    groups: list[tuple[Stretch, list[fx.Node]]] = []
    key, passed, eager = None, list[fx.Node](), Stretch()
    for node in nodes:
        if node not in work:
            passed.append(node)
            key = None if node.target is print_text else key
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
            why, file, line = (stretch.ended_by if is_last else None) or (None, None, None)
            taken, given = (tuple(names.get(n, n.name) for n in part) for part in (inputs, items))
            piece: Any = module.get_submodule(target)
            pieces.append(Piece(piece, stretch.ended_by is not None, why, file, line, taken, given))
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
