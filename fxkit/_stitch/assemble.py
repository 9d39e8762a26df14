"""Cut a tape into pieces, and put them together again as one module."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.sketch import Sketch
from fxkit._errors import TraceError
from fxkit._graph.module import copy_attributes, on_root
from fxkit._stitch import pieces
from fxkit._stitch.checkpoints import checkpoint_result, outline_checkpoints, refuse_leaks
from fxkit._stitch.inputs_outputs import Boundary
from fxkit._stitch.modes import Modes, run_in
from fxkit._stitch.result import Link, Piece, Stitched
from fxkit._stitch.tape import Stretch, Tape


def assemble(tape: Tape, boundary: Boundary, usual: Modes, model: nn.Module, name: str) -> Stitched:
    """Call this when the model is as it was before the recording."""
    _drop_unused(tape.graph)
    refuse_leaks(tape.graph)
    whole = _Whole(tape, boundary, usual)
    root = _stand_in(model)
    for path, value in tape.constants.items():
        if isinstance(value, nn.Parameter | nn.Module) and type(model) is nn.Module:
            setattr(root, path, value)  # A function is trained through what it closes over.
        else:
            vars(root)[path] = value
    for child_name, child in outline_checkpoints(whole.graph, whole.modules).items():
        if hasattr(root, child_name):
            raise TraceError(
                f"Cannot stitch: the name {child_name} is needed. Rename that attribute."
            )
        root.add_module(child_name, child.train(model.training))
    return Stitched(
        tuple(whole.pieces),
        tuple(whole.links),
        on_root(root, whole.graph, name),
        tuple(boundary.inputs.values()),
        tuple(whole.results),
        whole.examples,
        tape.aliased_at,
    )


def _drop_unused(graph: fx.Graph) -> None:
    for node in reversed(graph.nodes):
        is_idle = node.op == "get_attr" or node.target in (operator.getitem, torch.is_grad_enabled)
        if is_idle and not node.users:
            graph.erase_node(node)


class _Whole:
    """The graph in which each stretch of the tape is one call."""

    def __init__(self, tape: Tape, boundary: Boundary, usual: Modes) -> None:
        self.graph = fx.Graph()
        self.pieces: list[Piece] = []
        self.links: list[Link] = []
        self.modules: dict[str, nn.Module] = {}
        self.examples: dict[str, Sketch] = {}
        self._usual = usual
        self._twins: dict[fx.Node, fx.Node] = {}
        self._producers: dict[fx.Node, tuple[int, int]] = {}
        self._names: dict[fx.Node, str] = {}
        self._taken = {*boundary.inputs.values()}
        self._taken |= {f"output_{position}" for position in range(len(boundary.results))}
        self._boundary = boundary
        self._order = {node: position for position, node in enumerate(tape.graph.nodes)}

        # State is read before any of it is stored anew.
        ranks = {"placeholder": 0, "get_attr": 1}
        ordered = sorted(tape.graph.nodes, key=lambda node: ranks.get(node.op, 2))
        for stretch, nodes in itertools.groupby(ordered, lambda node: node.meta.get("stretch")):
            if stretch is None:
                for node in nodes:
                    self._copy(node)
            else:
                self._add_piece(stretch, list(nodes))
        self.results = [self._names[self._twins[node]] for node in boundary.results]

    def _copy(self, node: fx.Node) -> None:
        if node.target is checkpoint_result:
            self._twins[node] = self._twins[node.all_input_nodes[0]]
            return
        twin = self._twins[node] = pieces.copy_into(self.graph, node, self._twins.__getitem__)
        twin.meta["regions"] = node.meta.get("regions", ())
        if node.op == "get_attr":
            self._names[twin] = str(node.target)
        elif node in self._boundary.inputs:
            self._name(twin, self._boundary.inputs[node])
        elif node.target is torch.detach:  # What a checkpoint returns under no_grad.
            source = twin.all_input_nodes[0]
            self._names[twin] = self._names[source]
            if source in self._producers:
                self._producers[twin] = self._producers[source]

    def _add_piece(self, stretch: Stretch, nodes: list[fx.Node]) -> None:
        index, owner = len(self.pieces), nn.Module()
        returns: list[fx.Node | None]
        if stretch.compiled is None:
            graph, takes, returns = pieces.outline(nodes)  # type: ignore[assignment]
        else:
            given = fx.map_arg(nodes[0].args, self._twins.__getitem__)
            graph, owner = pieces.compiled_graph(stretch.compiled, given)
            takes = [arg for arg in nodes[0].args if isinstance(arg, fx.Node)]
            items = {item.args[1]: item for item in nodes[0].users}
            returns = [items.get(position) for position in range(len(_returned(graph)))]
        # A tensor that was written to is a new value, for whoever reads it later.
        for node, placeholder in zip(takes, graph.find_nodes(op="placeholder"), strict=True):
            if node in stretch.writes and self._is_used_after(node, nodes[-1]):
                graph.output_node().args = ((*_returned(graph), placeholder),)
                returns.append(node)
        run_in(graph, stretch.modes, self._usual)

        args = tuple(self._twins[node] for node in takes)
        self.links += [
            Link(*self._producers[arg], index, position)
            for position, arg in enumerate(args)
            if arg in self._producers
        ]
        call = self.graph.create_node("call_module", f"piece_{index}", args)
        call.meta["regions"] = stretch.regions
        outputs = tuple(
            self._unpack(call, (index, position), node, inner)
            for position, (node, inner) in enumerate(zip(returns, _returned(graph), strict=True))
        )
        module = self.modules[str(call.target)] = pieces.module_of(graph, owner, "Piece")
        inputs = tuple(self._names[arg] for arg in args)
        ended = pieces.break_of(stretch.compiled)
        self.pieces.append(Piece(module, stretch.compiled is not None, *ended, inputs, outputs))

    def _is_used_after(self, node: fx.Node, last: fx.Node) -> bool:
        return any(self._order[user] > self._order[last] for user in node.users)

    def _unpack(
        self, call: fx.Node, place: tuple[int, int], node: fx.Node | None, inner: Any
    ) -> str:
        """Give a result of a piece its name, and a node if anything uses it."""
        hint = getattr(inner, "name", "value")
        name = self._result_name(node) or next(n for n in _variants(hint) if n not in self._taken)
        self._taken.add(name)
        if node is not None:
            item = self.graph.create_node(
                "call_function", operator.getitem, (call, place[1]), name=name
            )
            item.meta = {**pieces.notes_of(node), "regions": call.meta["regions"]}
            self._twins[node], self._producers[item] = item, place
            self._name(item, name)
        return name

    def _result_name(self, node: fx.Node | None) -> str | None:
        """``output_n``, if this is the last value of a node that the model returns."""
        for position, result in enumerate(self._boundary.results):
            while result.target in (checkpoint_result, torch.detach) and not result.meta["stretch"]:
                result = result.all_input_nodes[0]
            if result is node and not self._will_be_written(result):
                return f"output_{position}"
        return None

    def _will_be_written(self, node: fx.Node) -> bool:
        done = len(self.pieces)
        return any(node in stretch.writes for stretch in self._stretches[done + 1 :])

    @functools.cached_property
    def _stretches(self) -> list[Stretch]:
        return list(filter(None, dict.fromkeys(node.meta.get("stretch") for node in self._order)))

    def _name(self, node: fx.Node, name: str) -> None:
        self._names[node] = name
        if "fxkit_sketch" in node.meta:
            self.examples[name] = node.meta["fxkit_sketch"]


def _returned(graph: fx.Graph) -> tuple[Any, ...]:
    return tuple(graph.output_node().args[0])  # type: ignore[arg-type]


def _variants(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}_{number}" for number in itertools.count(1))


def _stand_in(model: nn.Module) -> nn.Module:
    """A copy of the tree of modules that shares the parameters and buffers."""
    copied = [one for one in model.modules() if not isinstance(one, torch.jit.ScriptModule)]
    copies: dict[int, Any] = {id(one): object.__new__(type(one)) for one in copied}
    for one in copied:
        copy_attributes(one, copies[id(one)], copies)
    return copies[id(model)]  # type: ignore[no-any-return]
