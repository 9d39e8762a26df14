"""The end of a recording: the result, and the changes that the call has left behind.

Each change to Python state goes one of three ways::

    cache.append(y)        # To an argument: a `refill` node.
    self.last = y.mean()   # A computed value in an attribute of the model: a `store` node.
    STEP += 1              # Any other: left to `check`, which refuses it unless it is harmless.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._compat.dispatch import version
from fxkit._compat.stitching.graphs import example_of
from fxkit._errors import TraceError
from fxkit._graph import runtime
from fxkit._objects.state_changes import ABSENT, Change, Verdict
from fxkit._objects.structure import attributes_of, is_structure, items_of
from fxkit._objects.walk import walk
from fxkit._stitch.node_meta import SEGMENT
from fxkit._stitch.recording.flat_graph import Call, FlatGraph
from fxkit._stitch.recording.numbers import is_traced_number
from fxkit._tracers.recording.tracked import Tracked


class Assignment(NamedTuple):
    """An attribute of the model that the graph sets."""

    #: The path of its module.
    module: str
    name: str
    old: Any
    new: Any
    #: Whether the new value is computed from the inputs.
    depends_on_input: bool

    @property
    def path(self) -> str:
        return f"{self.module}.{self.name}".lstrip(".")

    def read(self, root: nn.Module) -> Any:
        """What the attribute now holds, in the model or in its stand-in."""
        return getattr(root.get_submodule(self.module), self.name)


class Unreplayed(NamedTuple):
    """A change that no node makes, unless it is a box's or a Function's own."""

    change: Change
    #: The objects in the new value.
    values: list[Any]
    depends_on_input: bool


class Outputs:
    """Adds the nodes that end the graph."""

    def __init__(self, flat: FlatGraph, root: nn.Module, tracked: dict[int, Tracked]) -> None:
        self._flat, self._tracked = flat, tracked
        self._module_paths = {id(module): path for path, module in root.named_modules()}
        #: The nodes of the tensors and traced numbers in the result, in order.
        self.results: list[fx.Node] = []
        self.assignments: list[Assignment] = []
        self.unreplayed: list[Unreplayed] = []
        #: The node that builds each object, by the object's ``id``.
        self._built: dict[int, Any] = {}

    def add(self, result: Any, changes: list[Change]) -> None:
        """Write back what the call has changed, and return its result."""
        returned = self._rebuild(result, self.results)
        for tracked in self._tracked.values():
            self._write_back(tracked)
        for change in changes:
            self._replay(change)
        self._flat.add_call(Call("output", (returned,), op="output"), None)

    def _write_back(self, tracked: Tracked) -> None:
        if changes := tracked.changes():
            contents = self._rebuild(changes.items, []), self._rebuild(changes.assigned, [])
            self._flat.add(runtime.refill, tracked.node, *contents, changes.deleted)

    def _replay(self, change: Change) -> None:
        # The graph draws from a generator as the model does. A hook stays the library's own affair.
        if change.adds_a_hook or isinstance(change.place.holder, torch.Generator):
            return
        values = list(walk(change.new, into=_is_plain_data))
        depends_on_input = _depends_on_input([self._flat.node_of(value) for value in values])
        has_number = change.is_attribute and any(map(is_traced_number, values))
        has_tensor = change.verdict is Verdict.REPLAY and any(map(torch.is_tensor, values))
        path = self._module_paths.get(id(change.place.owner))
        if path is None or not (has_number or has_tensor):
            self.unreplayed.append(Unreplayed(change, values, depends_on_input))
            return
        self._flat.add(runtime.store, change.place.owner, change.key, self._rebuild(change.new, []))
        old = None if change.old is ABSENT else change.old
        self.assignments.append(Assignment(path, change.key, old, change.new, depends_on_input))

    def _rebuild(self, value: Any, sources: list[fx.Node]) -> Any:
        """What stands for a value in the graph. Its tensors and numbers go into ``sources``."""
        if is_traced_number(value) or isinstance(value, Tensor):
            sources.append(self._flat.argument(value))
            return sources[-1]
        if not is_structure(value):
            self._refuse_hidden_results(value)
            return value
        items = items_of(value)
        if isinstance(items, dict):
            items = {key: self._rebuild(item, sources) for key, item in items.items()}
        elif items is not None:
            items = [self._rebuild(item, sources) for item in items]
        if id(value) in self._tracked:
            self._rebuild_attributes(value, sources if items is None else [])
            return self._tracked[id(value)].node
        if type(value) in (tuple, list, dict):
            return type(value)(items)
        if type(value) is torch.Size:
            return self._flat.add(torch.Size, items)
        if id(value) not in self._built:
            # A model output is both a dict and a dataclass, whose tensors count once.
            attributes = self._rebuild_attributes(value, sources if items is None else [])
            self._built[id(value)] = self._flat.add(runtime.build, type(value), items, attributes)
        return self._built[id(value)]

    def _refuse_hidden_results(self, value: object) -> None:
        """An object that cannot be rebuilt would hand every later call the values of this one."""
        if any(map(self._flat.is_computed, walk(value, opaque=True, into=_is_plain_data))):
            raise TraceError(
                f"Cannot stitch: the model hands out a {type(value).__name__} that holds a "
                "computed value, and a graph cannot make another. Return that value itself."
            )

    def _rebuild_attributes(self, value: Any, sources: list[fx.Node]) -> dict[str, Any]:
        if id(value) in self._built:
            return {}
        self._built[id(value)] = value  # An object that holds itself stays as it is.
        return {name: self._rebuild(item, sources) for name, item in attributes_of(value).items()}


def _is_plain_data(value: object) -> bool:
    return not (is_traced_number(value) or isinstance(value, nn.Module))


def _depends_on_input(nodes: list[fx.Node | None]) -> bool:
    ancestors = _ancestors([node for node in nodes if node is not None], _sources_of)
    return any(node.op == "placeholder" for node in ancestors)


def _sources_of(node: fx.Node) -> list[fx.Node]:
    """A node's inputs. For a result of one of Dynamo's graphs, only the arguments that it needs."""
    segment = node.meta.get(SEGMENT)
    if not (segment and segment.compiled and node.target is operator.getitem):
        return node.all_input_nodes
    call, position = node.args
    graph = segment.compiled.graph
    inner = _ancestors([graph.output_node().args[0][position]], lambda used: used.all_input_nodes)
    examples = [example_of(used) for used in inner]
    if any(isinstance(example, Tensor) and version(example) for example in examples):
        return node.all_input_nodes  # A write can bring in values that no edge shows.
    pairs = zip(graph.find_nodes(op="placeholder"), call.args, strict=True)  # type: ignore[union-attr]
    return [arg for placeholder, arg in pairs if placeholder in inner and isinstance(arg, fx.Node)]


def _ancestors(
    nodes: list[fx.Node], sources_of: Callable[[fx.Node], list[fx.Node]]
) -> set[fx.Node]:
    """The nodes, and all that they are computed from."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(sources_of(pending.pop())) - found
        pending += new
        found |= new
    return found
