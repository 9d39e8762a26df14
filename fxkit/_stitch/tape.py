"""One flat graph of all that a call did, in which each node knows its piece."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._boxes.sketch import sketch
from fxkit._compat.dispatch import storage_id, version
from fxkit._errors import TraceError, user_line
from fxkit._graph import runtime
from fxkit._graph.module import ROOT
from fxkit._objects.snapshot import Snapshot
from fxkit._objects.structure import LITERALS
from fxkit._stitch.checkpoints import Region
from fxkit._stitch.modes import Modes
from fxkit._stitch.numbers import Number, is_number, leaves, map_leaves

_FIX = "A stitch holds one path, at the sizes of its example. Stitch again with an input like this."


def refusal(problem: str, fix: str = "Keep that code whole with fxkit.wrap.") -> TraceError:
    return TraceError("\n".join(filter(None, [f"Cannot stitch: {problem}", user_line(), fix])))


@dataclass(eq=False)
class Stretch:
    """The nodes that will be one piece: a graph of Dynamo's, or eager calls in a row."""

    modes: Modes
    regions: tuple[Region, ...]
    compiled: fx.GraphModule | None = None
    #: The nodes of the tensors that it writes to.
    writes: dict[fx.Node, None] = field(default_factory=dict)


@dataclass
class _Binding:
    node: fx.Node
    version: int


class Tape:
    """The graph, and which of its nodes stands for which live tensor."""

    def __init__(self, root: nn.Module, snapshot: Snapshot) -> None:
        self.graph = fx.Graph()
        self.regions: tuple[Region, ...] = ()
        #: What the graph holds besides the state of the model, by the name of its attribute.
        self.constants: dict[str, Any] = {}
        #: The line that first reads a tensor which another piece changed through an alias.
        self.aliased_at: str | None = None
        self._root, self._snapshot = root, snapshot
        self._state = {id(value): (path, value) for path, value in reversed([*_members(root)])}
        self._attributes: dict[str, fx.Node] = {}
        self._bindings: Any = WeakIdKeyDictionary()
        self._unsure_sizes: Any = WeakIdKeyDictionary()
        #: The memory of all that was computed. A weak reference keeps its id from being reused.
        self._storages: dict[int, StorageWeakRef] = {}
        self._open: Stretch | None = None

    # Nodes.

    def add(self, target: Any, args: Any = (), kwargs: Any = None, op: str = "") -> fx.Node:
        """A node that is part of no piece, such as a guard or a print."""
        self._close()
        return self.add_to(None, target, args, kwargs, op)

    def add_to(
        self, stretch: Stretch | None, target: Any, args: Any, kwargs: Any = None, op: str = ""
    ) -> fx.Node:
        args, kwargs = map_leaves(self.argument, (tuple(args), kwargs or {}))
        node = self.graph.create_node(op or "call_function", target, args, kwargs)
        node.meta.update(stretch=stretch, regions=self.regions, stack_trace=user_line())
        return node

    def stretch(self, modes: Modes, compiled: fx.GraphModule | None = None) -> Stretch:
        """The piece for the next call. Eager calls go on in the same one while they can."""
        last = self._open
        if (
            compiled
            or not last
            or last.compiled
            or (last.modes, last.regions) != (modes, self.regions)
        ):
            self._close()
            last = self._open = Stretch(modes, self.regions, compiled)
        return last

    def _close(self) -> None:
        """A piece has its own aliases in hand, so its writes through them are no news later."""
        if self._open is not None and self._open.writes:
            for tensor, binding in self._bindings.items():
                if binding.node.meta.get("stretch") is self._open:
                    binding.version = version(tensor)
        self._open = None

    def guard(
        self, value: Any, aspect: str, expected: Any, where: str = "", within: Stretch | None = None
    ) -> None:
        if within is None:
            self._close()
        args = (value, aspect, expected, (where or user_line()).strip())
        self.add_to(within, runtime.guard, args, {"fix": _FIX})

    def print(self, template: str, values: list[fx.Node], stream: str) -> None:
        """One ``print`` writes several times, and becomes one node."""
        last = next(iter(reversed(self.graph.nodes)))
        goes_on = last.target is runtime.print_text and not str(last.args[0]).endswith("\n")
        if goes_on and (last.kwargs["stream"], last.meta["regions"]) == (stream, self.regions):
            last.args = (f"{last.args[0]}{template}", *last.args[1:], *values)
        else:
            self.add(runtime.print_text, (template, *values), {"stream": stream})

    def attribute(self, path: str, value: Any = None) -> fx.Node:
        if path not in self._attributes:
            node = self._attributes[path] = self.graph.create_node("get_attr", path)
            if isinstance(value, Tensor):
                node.meta["fxkit_sketch"] = sketch(value)
        return self._attributes[path]

    # From values to nodes.

    def argument(self, value: Any) -> Any:
        """What stands for a leaf of a call's arguments."""
        if is_number(value):
            return value.node
        if isinstance(value, Tensor) and (binding := self._bindings.get(value)):
            is_foreign = self._open is None or binding.node.meta.get("stretch") is not self._open
            if is_foreign and binding.version != version(value):
                self.aliased_at = self.aliased_at or user_line()
            return binding.node
        if isinstance(value, fx.Node | torch.Size) or type(value) in LITERALS:
            return value
        if type(value).__module__ == "numpy" and getattr(value, "ndim", 1) == 0:
            return value.item()
        node = self.attribute(self._path(value), value)
        if isinstance(value, Tensor):
            self._bindings[value] = _Binding(node, version(value))
        return node

    def _path(self, value: Any) -> str:
        if id(value) not in self._state:
            if value not in self._snapshot:
                if isinstance(value, Tensor) and storage_id(value) in self._storages:
                    raise refusal("a tensor is made from another in a way that PyTorch hides.")
                self._snapshot.add(value)
            hint = re.sub(r"\W", "_", getattr(value, "__name__", "constant"))
            name = f"{hint}_{len(self.constants)}"
            while hasattr(self._root, name):
                name += "_"
            self.constants[name], self._state[id(value)] = value, (name, value)
        return str(self._state[id(value)][0])

    def is_computed(self, value: Any) -> bool:
        """Whether the value belongs to this call alone."""
        binding = self._bindings.get(value) if isinstance(value, Tensor) else None
        return is_number(value) or (binding is not None and binding.node.op != "get_attr")

    def is_bound(self, tensor: Tensor) -> bool:
        return tensor in self._bindings

    def is_member(self, value: Any) -> bool:
        return id(value) in self._state

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        self._bindings[tensor] = _Binding(node, version(tensor))
        node.meta["fxkit_sketch"] = sketch(tensor)
        if tensor.layout is torch.strided and not tensor.is_nested and tensor.numel():
            self._storages[storage_id(tensor)] = StorageWeakRef(tensor.untyped_storage())

    def bind_number(self, number: Number) -> None:
        self._bindings[number.tensor] = _Binding(number.node, version(number.tensor))
        number.node.meta["fxkit_sketch"] = sketch(number.value)

    def item(self, node: fx.Node, key: Any) -> fx.Node:
        item = self.graph.call_function(operator.getitem, (node, key))
        item.meta.update({name: node.meta.get(name) for name in ("stretch", "stack_trace")})
        item.meta["regions"] = node.meta.get("regions", ())
        return item

    def noting_writes(self, stretch: Stretch, arguments: Any, call: Callable[[], Any]) -> Any:
        tensors = [leaf for leaf in leaves(arguments) if isinstance(leaf, Tensor)]
        versions = list(map(version, tensors))
        result = call()
        for tensor, before in zip(tensors, versions, strict=True):
            if version(tensor) != before:
                binding = self._bindings[tensor]
                binding.version, stretch.writes[binding.node] = version(tensor), None
        return result

    def was_written(self, tensor: Tensor, stretch: Stretch) -> bool:
        return self._bindings[tensor].node in stretch.writes

    # Sizes that depend on values.

    def doubt_size(self, tensor: Tensor) -> None:
        self._unsure_sizes[tensor] = user_line()

    def has_unsure_size(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value in self._unsure_sizes

    def fix_size(self, tensor: Tensor | None) -> None:
        """Guard the size of this tensor, or of every live one, if another input could change it."""
        for one in list(self._unsure_sizes) if tensor is None else [tensor]:
            if self.has_unsure_size(one):
                self.guard(one, "shape", tuple(one.shape), self._unsure_sizes.pop(one))


def _members(root: nn.Module) -> Iterator[tuple[str, Any]]:
    """Everything that a graph can read from the model by name."""
    yield from root.named_parameters()
    yield from root.named_buffers()
    for path, module in root.named_modules():
        yield path or ROOT, module
        for name, value in vars(module).items():
            if isinstance(value, Tensor):
                yield f"{path}.{name}".lstrip("."), value
