"""The node behind each real tensor."""

from __future__ import annotations

import collections
import weakref
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch
from torch import Tensor, fx, nn

from fxkit._compat.dispatch import storage_id
from fxkit._compat.tracing import is_functorch_wrapper
from fxkit._tracers.example.facts import CARRIED, DATA, SIZES, STALE, STATE, Facts, Memory, notes_on
from fxkit._tracers.recording.names import value_of

if TYPE_CHECKING:
    from fxkit._tracers.example.run import ExampleRun

T = TypeVar("T")


class ByTensor(Generic[T]):
    """A map by identity that keeps no tensor alive."""

    def __init__(self) -> None:
        self._entries: dict[int, tuple[weakref.ref[Tensor], T]] = {}

    def __setitem__(self, tensor: Tensor, value: T) -> None:
        self._entries[id(tensor)] = weakref.ref(tensor), value

    def get(self, tensor: Any) -> T | None:
        entry = self._entries.get(id(tensor))
        return entry[1] if entry is not None and entry[0]() is tensor else None

    def tensors(self) -> list[Tensor]:
        return [one for ref, _ in self._entries.values() if (one := ref()) is not None]


def alias(tensor: Tensor) -> Tensor:
    """Another object for the same tensor, since two nodes cannot share one."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.clone()
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        return tensor.view_as(tensor)


def stale_value() -> None:
    """Stands for what an earlier run computed, in a graph that is only compared and never run."""


class Tensors:
    def __init__(self, run: ExampleRun) -> None:
        self._run = run
        self.nodes = ByTensor[fx.Node]()
        #: Made where no function is recorded, as by ``torch.from_numpy``, from constants alone.
        self.constants = ByTensor[bool]()
        #: Made inside a leaf or a box.
        self.hidden = ByTensor[bool]()
        #: Kept alive a little longer, so that `nn.Parameter(x + 1)` can be traced back.
        self.latest = collections.deque[Tensor](maxlen=8)
        #: Whether the latest tensor that C++ wrapped anew is an alias, and not detached.
        self.stays_attached = False
        self._outside = ByTensor[Memory]()
        #: Calls that returned their argument, as a cast does that has nothing to do.
        self.unchanged: dict[fx.Node, fx.Node | None] = {}
        self._stale: dict[fx.Node, tuple[Any, fx.Node]] = {}
        #: Whether the model has compared something that it kept with the present input.
        self.has_checked_cache = False

    def is_known(self, tensor: Tensor) -> bool:
        return self.nodes.get(tensor) is not None or tensor in self._run.capture.snapshot

    def is_unused_constant(self, tensor: Tensor) -> bool:
        return bool(self.constants.get(tensor)) and self.nodes.get(tensor) is None

    def node_of(self, tensor: Tensor) -> fx.Node:
        node = self.nodes.get(tensor)
        return self._find(tensor) if node is None else node

    def _find(self, tensor: Tensor) -> fx.Node:
        run, names = self._run, self._run.capture.names
        if id(tensor) in names.tensors and tensor in run.capture.snapshot:
            if value_of(*names.tensors[id(tensor)]) is not tensor:
                return self._moved(tensor)
            return self._state(tensor, names.member(*names.tensors[id(tensor)]))
        if tensor in run.capture.snapshot or self._outside.get(tensor):
            return self._state(tensor, names.constant(tensor))
        previous: Any = run.previous
        if self.hidden.get(tensor) and not (previous and previous.tensors.nodes.get(tensor)):
            return self._moved(tensor)
        if (
            previous
            and previous.tensors.nodes.get(tensor)
            and not previous.tensors.is_outside(tensor)
        ):
            return self._left_behind(tensor, previous.tensors.nodes.get(tensor))
        if previous and previous.tensors.hidden.get(tensor):
            return self._moved(tensor)
        if self.constants.get(tensor) or (previous and previous.tensors.constants.get(tensor)):
            return self._made(tensor)
        return self._stranger(tensor)

    def is_outside(self, tensor: Tensor) -> bool:
        return self._outside.get(tensor) is not None

    def _state(self, tensor: Tensor, target: str) -> fx.Node:
        run = self._run
        node = run.attribute(target)
        if node not in run.facts:
            with run.paused():
                run.capture.snapshot.copy_parameters([tensor])
            self._outside[tensor] = memory = self._outside.get(tensor) or Memory(is_outside=True)
            facts = run.facts[node] = Facts(STATE, memory=memory)
            facts.has_fixed_shape = isinstance(tensor, nn.Parameter)
            node.meta.update(notes_on(tensor))
        return node

    def _moved(self, tensor: Tensor) -> fx.Node:
        """A leaf has put it somewhere. The graph can read it if that is an attribute."""
        run = self._run
        for module in run.capture.names.modules:
            for name, value in (*module._buffers.items(), *vars(module).items()):
                if value is tensor and run.capture.is_in_leaf(module):
                    node = run.attribute(run.capture.names.member(module, name), is_shared=False)
                    run.facts[node] = Facts(DATA | STATE, None, Memory(is_outside=True))
                    node.meta.update(notes_on(tensor))
                    self.nodes[tensor] = node
                    return node
        raise run.refusal(
            "The model uses a tensor that a leaf or a box made or replaced, but did not return.",
            "Return the tensor, trace through that module with inline=, or keep the code around "
            "it as one node with wrap= or leaves=.",
        )

    def _left_behind(self, tensor: Tensor, source: fx.Node) -> fx.Node:
        run, previous = self._run, self._run.previous
        assert previous is not None
        key = next((key for key in previous.state.stores if value_of(*key) is tensor), None)
        node = run.attribute(run.capture.names.member(*key)) if key else run.helper(stale_value)
        self.nodes[tensor] = self.mark_stale(node, source, key)
        return node

    def mark_stale(self, node: fx.Node, source: fx.Node, key: Any = None) -> fx.Node:
        run: Any = self._run
        depends_on = run.previous.facts[source].depends_on
        is_attribute = key is not None and key in run.capture.names.tensors.values()
        own = STALE | (STATE if is_attribute else depends_on | CARRIED * bool(depends_on & DATA))
        run.facts[node] = Facts(own, memory=Memory(is_outside=True))
        self._stale[node] = key, source
        return node

    def equivalents(self, settled: set[Any]) -> dict[fx.Node, fx.Node | None]:
        """A cache may stand in for its computation, unless it holds what only one input gives."""
        run: Any = self._run
        ruled_out = DATA if self.has_checked_cache else DATA | SIZES
        return self.unchanged | {
            node: None if run.previous.facts[source].depends_on & ruled_out else source
            for node, (key, source) in self._stale.items()
            if key is None or key in settled
        }

    def _made(self, tensor: Tensor) -> fx.Node:
        run = self._run
        node = run.helper(torch.clone, run.attribute(run.capture.names.made_tensor(tensor)))
        if tensor.requires_grad:
            node = run.helper("requires_grad_", node)
        for one in (*node.all_input_nodes, node):
            one.meta.update(notes_on(tensor))
        run.facts[node] = Facts(0)
        self.nodes[tensor] = node
        return node

    def _stranger(self, tensor: Tensor) -> fx.Node:
        """It comes from where the tracer has not looked: a library's globals, or C++."""
        run = self._run
        if is_functorch_wrapper(tensor):
            raise run.refusal("A graph cannot replay torch.vmap or a transform of torch.func.")
        storage = storage_id(tensor)
        for other in self.nodes.tensors() + self.constants.tensors():
            if storage_id(other) == storage:
                if not other.is_set_to(tensor):
                    raise run.refusal(
                        "The model makes a view of a tensor where no tracer can follow."
                    )
                return self._wrapped(tensor, self.node_of(other))
        run.needs_second_look = run.needs_second_look or run.where()
        run.capture.snapshot.add_tensor(tensor)
        return self._state(tensor, run.capture.names.constant(tensor))

    def _wrapped(self, tensor: Tensor, source: fx.Node) -> fx.Node:
        """``nn.Parameter(x)``, ``x.as_subclass(kind)`` and their like."""
        run, kind = self._run, Tensor if isinstance(tensor, nn.Parameter) else type(tensor)
        is_attached = tensor.grad_fn is not None or (
            self.stays_attached and not tensor.requires_grad
        )
        node = source if is_attached else run.helper("detach", source)
        node = run.helper("as_subclass", node, run.constant(kind).node)
        if tensor.requires_grad and not is_attached:
            node = run.helper("requires_grad_", node)
        node.meta.update(notes_on(tensor))
        run.facts[node] = run.facts[source]
        self.nodes[tensor] = node
        return node
