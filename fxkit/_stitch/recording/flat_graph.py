"""The one graph of all that a call did, and the node that stands for each live tensor."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, fx, nn
from torch.fx.node import map_aggregate
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._boxes.sketch import sketch
from fxkit._compat.dispatch import version
from fxkit._errors import TraceError, user_line
from fxkit._graph import runtime
from fxkit._graph.module import ROOT
from fxkit._graph.names import fresh_name
from fxkit._objects.dry_run import DryRun
from fxkit._objects.structure import LITERALS, is_numpy_item
from fxkit._stitch.checkpoints import Checkpoint
from fxkit._stitch.modes import Modes
from fxkit._stitch.node_meta import CHECKPOINTS, IS_DISPOSABLE, SEGMENT, SKETCH
from fxkit._stitch.recording.numbers import TracedNumber, is_traced_number, leaves

FIX_FOR_PATHS = "A stitch holds one path. Stitch again with an input like this one."


def refusal(problem: str, fix: str = "Keep that code whole with fxkit.wrap.") -> TraceError:
    """The error for something that the model is doing right now, with the user's line."""
    return TraceError("\n".join(filter(None, [f"Cannot stitch: {problem}", user_line(), fix])))


class Call(NamedTuple):
    """A call as a node spells it."""

    target: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] | None = None
    op: str = "call_function"


@dataclass(eq=False)
class Segment:
    """The nodes that will be one piece: a graph of Dynamo's, or eager calls in a row."""

    modes: Modes
    checkpoints: tuple[Checkpoint, ...]
    compiled: fx.GraphModule | None = None
    #: The nodes of the tensors that it writes to.
    writes: set[fx.Node] = field(default_factory=set)


@dataclass
class _Binding:
    node: fx.Node
    #: The tensor's version after the last write that the graph knows of.
    version: int


class FlatGraph:
    """The graph that is being recorded. Its methods take live values where FX takes nodes.

    Args:
        root: The module whose state the model has.
        run: The dry run that the recording is made in.
        used_before: The tensors that an earlier call of the model has used.
    """

    def __init__(self, root: nn.Module, run: DryRun, used_before: Container[Tensor]) -> None:
        self.graph = fx.Graph()
        #: The checkpoints that the model is in, outermost first.
        self.checkpoints: tuple[Checkpoint, ...] = ()
        #: What the graph holds besides the state of the model, by the name of its attribute.
        self.constants: dict[str, Any] = {}
        #: The line that first reads a tensor which another piece changed through an alias.
        self.aliased_at: str | None = None
        self._root, self._run, self._used_before = root, run, used_before
        #: By ``id``, each object that has a path from the root, and that path. The first one wins.
        self._paths: dict[int, tuple[object, str]] = {
            id(value): (value, path) for path, value in reversed([*_members(root)])
        }
        self._attributes: dict[str, fx.Node] = {}
        self._bindings: Any = WeakIdKeyDictionary()
        self._open: Segment | None = None

    # Adding nodes.

    def add(self, target: Any, *args: Any, **kwargs: Any) -> fx.Node:
        """Add a call that is part of no piece, such as a print. A string names a method."""
        op = "call_method" if isinstance(target, str) else "call_function"
        return self.add_call(Call(target, args, kwargs, op), None)

    def add_call(self, call: Call, segment: Segment | None) -> fx.Node:
        """Add a call to a segment that ``segment_for`` has just given, or to none."""
        if segment is None:
            self._close_segment()
        args, kwargs = map_aggregate((call.args, call.kwargs or {}), self.argument)
        node = self.graph.create_node(call.op, call.target, args, kwargs)
        node.meta = {SEGMENT: segment, CHECKPOINTS: self.checkpoints, "stack_trace": user_line()}
        return node

    def add_item(self, container: fx.Node, key: Any, name: str | None = None) -> fx.Node:
        """Add ``container[key]`` to the container's segment."""
        item = self.graph.create_node(
            "call_function", operator.getitem, (container, key), name=name
        )
        inherited = container.meta.keys() & {SEGMENT, CHECKPOINTS, "stack_trace"}
        item.meta = {entry: container.meta[entry] for entry in inherited} | {IS_DISPOSABLE: True}
        return item

    def add_attribute(self, path: str) -> fx.Node:
        """The ``get_attr`` node for a path from the root."""
        if path not in self._attributes:
            node = self._attributes[path] = self.graph.create_node("get_attr", path)
            node.meta[IS_DISPOSABLE] = True
        return self._attributes[path]

    def attribute_for(self, value: object) -> fx.Node:
        """The ``get_attr`` node for an object that outlives the call."""
        return self.add_attribute(self._path_of(value))

    def constant_like(self, tensor: Tensor) -> Tensor:
        """A copy of a tensor, which the graph may hold as a constant."""
        constant = tensor.clone()
        self._run.watch(constant)
        return constant

    def attribute_tensors(self) -> list[Tensor]:
        """The tensors that the graph reads as attributes: parameters, buffers and constants."""
        return [
            value
            for value, path in self._paths.values()
            if isinstance(value, Tensor) and path in self._attributes
        ]

    def guard(
        self,
        value: Any,
        aspect: str,
        expected: Any,
        where: str = "",
        *,
        fix: str = FIX_FOR_PATHS,
        within: Segment | None = None,
    ) -> fx.Node:
        """Add a ``runtime.guard``. Unless it lies ``within`` a segment, it ends the open one."""
        args = value, aspect, expected, (where or user_line()).strip()
        return self.add_call(Call(runtime.guard, args, {"fix": fix}), within)

    # Segments.

    @property
    def open_eager_segment(self) -> Segment | None:
        """The segment that the next eager call would join, if it ran in the same modes."""
        segment = self._open
        if segment is None or segment.compiled or segment.checkpoints != self.checkpoints:
            return None
        return segment

    def segment_for(self, modes: Modes, compiled: fx.GraphModule | None = None) -> Segment:
        """The segment for the next call. Eager calls share one for as long as they can."""
        segment = self.open_eager_segment
        if compiled or segment is None or segment.modes != modes:
            self._close_segment()
            segment = self._open = Segment(modes, self.checkpoints, compiled)
        return segment

    def _close_segment(self) -> None:
        # A piece returns its own views after all its writes, so those views are up to date.
        if self._open is not None and self._open.writes:
            for tensor, binding in self._bindings.items():
                if binding.node.meta.get(SEGMENT) is self._open:
                    binding.version = version(tensor)
        self._open = None

    def run_noting_writes(self, segment: Segment, arguments: Any, run: Callable[[], Any]) -> Any:
        """Run a call of the segment, and note which tensors among its arguments it writes to."""
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        versions = [version(tensor) for tensor in tensors]
        result = run()
        for tensor, before in zip(tensors, versions, strict=True):
            if version(tensor) != before:
                binding = self._bindings[tensor]
                binding.version = version(tensor)
                segment.writes.add(binding.node)
        return result

    # From values to nodes.

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        """From now on, ``node`` stands for this tensor."""
        self._bindings[tensor] = _Binding(node, version(tensor))
        node.meta[SKETCH] = sketch(tensor)

    def bind_number(self, number: TracedNumber) -> None:
        """From now on, the number's node also stands for its carrier."""
        self._bindings[number.carrier] = _Binding(number.fx_node, version(number.carrier))
        number.fx_node.meta[SKETCH] = sketch(number.value)

    def node_of(self, value: object) -> fx.Node | None:
        """The node of a tensor or a traced number, if it has one."""
        if isinstance(value, Tensor):
            binding = self._bindings.get(value)
            return binding.node if binding else None
        return value.fx_node if is_traced_number(value) else None  # type: ignore[attr-defined]

    def is_computed(self, value: object) -> bool:
        """Whether the value belongs to this call alone, unlike a parameter or a constant."""
        node = self.node_of(value)
        return node is not None and node.op != "get_attr"

    def argument(self, value: Any) -> Any:
        """What stands for one leaf of a call's arguments: a node or a literal."""
        if is_traced_number(value):
            return value.fx_node
        if isinstance(value, Tensor) and (binding := self._bindings.get(value)):
            is_from_here = self._open is not None and binding.node.meta.get(SEGMENT) is self._open
            if not is_from_here and binding.version != version(value):
                self.aliased_at = self.aliased_at or user_line()
            return binding.node
        if isinstance(value, fx.Node) or type(value) in LITERALS:
            return value
        if is_numpy_item(value):
            return value.item()
        node = self.attribute_for(value)
        if isinstance(value, Tensor):
            self._bindings[value] = _Binding(node, version(value))
            node.meta[SKETCH] = sketch(value)
        return node

    def _path_of(self, value: object) -> str:
        """The path of an object from the root. One that has none becomes a constant."""
        if id(value) not in self._paths:
            if isinstance(value, Tensor | nn.Module) and value not in self._run:
                if isinstance(value, Tensor) and not self._is_constant(value):
                    raise refusal(
                        "a tensor was made where no graph can follow, as in another thread."
                    )
                self._run.watch(value)
            hint = re.sub(r"\W", "_", getattr(value, "__name__", "constant"))
            name = fresh_name(
                f"{hint}_{len(self.constants)}",
                lambda name: name in self.constants or hasattr(self._root, name),
            )
            self.constants[name], self._paths[id(value)] = value, (value, name)
        return self._paths[id(value)][1]

    def _is_constant(self, tensor: Tensor) -> bool:
        """Whether a tensor that no node has made serves every call, as one in a cache does."""
        return tensor in self._used_before or not tensor.numel()


def _members(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Everything that a graph can read from the model by name."""
    yield from root.named_parameters()
    yield from root.named_buffers()
    for path, module in root.named_modules():
        yield path or ROOT, module
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".lstrip("."), value
