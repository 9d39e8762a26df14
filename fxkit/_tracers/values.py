"""One object that knows every value of a run on an example: tensors, numbers and proxies."""

from __future__ import annotations

import collections
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils.weak import WeakIdKeyDictionary

from fxkit._compat.bytecode import assigned_attributes
from fxkit._compat.dispatch import base_of, storage_id
from fxkit._compat.tracing import is_functorch_wrapper, is_view
from fxkit._graph import runtime
from fxkit._recording.arithmetic import Arithmetic, Decisions
from fxkit._recording.call_stack import Scope, value_of
from fxkit._recording.facts import DATA, STATE, Facts, FactsByNode, Memory, meta_for
from fxkit._recording.leftovers import Leftovers, leftover
from fxkit._recording.numbers import TRACED, plain
from fxkit._recording.objects import Source, TracedObject, read, source_of, values_inside
from fxkit._recording.recorder import GraphRecorder
from fxkit._recording.text import Text
from fxkit._tracers.attributes import Attribute
from fxkit._tracers.capture import Capture


class ExampleValues:
    """The ``Values`` of such a run. That protocol documents the methods."""

    are_real = True

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        text: Text,
        previous: ExampleValues | None,
        stored_before: Collection[Attribute],
    ) -> None:
        facts = self.facts = FactsByNode()
        self.decisions = Decisions(recorder, facts, capture.tracer.take_assert)
        self.leftovers = Leftovers(facts, previous.facts if previous else facts)
        self.tensors: Tensors = Tensors(
            capture,
            recorder,
            facts,
            self.leftovers,
            previous.tensors if previous else None,
            stored_before,
        )
        self.arithmetic: Arithmetic = Arithmetic(
            recorder,
            text,
            facts,
            self.decisions,
            self.leftovers,
            previous.arithmetic if previous else None,
        )
        capture.cleanup.callback(self.arithmetic.release)
        self._recorder = recorder
        #: Those of the ``TracedObject``s that the model has been given.
        self.sources: list[Source] = []
        #: Whether one of them stands for a value that the run could have passed as it is.
        self.has_stand_ins = False

    def traced_object(self, value: Any, node: fx.Node, on_read: Callable[[], object]) -> Any:
        """A stand-in for a node's value, which calls ``on_read`` when Python looks at it."""
        return self.stand_in_for(Source(self._recorder, value, node, on_read))

    def stand_in_for(self, source: Source) -> TracedObject:
        self.sources.append(source)
        self.has_stand_ins |= not callable(source.value)
        return TracedObject(source)

    def release_objects(self) -> None:
        """The run is over, and its stand-ins act as their values from now on."""
        while self.sources:
            self.sources.pop().release()

    def without_stand_ins(self, contents: Iterable[Any]) -> AbstractContextManager[None]:
        """A block in which these objects hold the values of their stand-ins."""
        return values_inside(contents) if self.sources else nullcontext()

    def is_traced(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, Tensor):
            return self.tensors.is_traced(value)
        return kind in TRACED or kind is TracedObject or issubclass(kind, fx.Proxy)

    def is_data(self, value: Any) -> bool:
        if not isinstance(value, Tensor):
            return type(value) in TRACED and self.arithmetic.is_data(value)
        if node := self.tensors.nodes.get(value):
            return bool(self.facts[node].depends_on & DATA)
        return value in self.tensors.made_in_leaves

    def node_of(self, value: Any) -> Any:
        if type(value) is TracedObject:
            source = source_of(value)
            return source.node if source.is_live else self._recorder.convert(source.value)
        if isinstance(value, Tensor):
            return self.tensors.node_of(value)
        return value.node if isinstance(value, fx.Proxy) else self.arithmetic.node_of(value)

    def pin(self, tensor: Tensor) -> None:
        self.tensors.nodes[tensor] = self.node_of(tensor)

    def plain(self, value: Any) -> Any:
        return plain(value)

    def fixed_key(self, key: Any) -> Any:
        if type(key) is tuple:
            return tuple(map(self.fixed_key, key))
        return self.arithmetic.fix(key) if type(key) in TRACED else read(key)

    def note_value(self, node: fx.Node, value: Any, contents: Iterable[Any] = ()) -> None:
        with self.without_stand_ins(contents):
            node.meta.update(meta_for(plain(value)))

    def varies(self, tensor: Tensor) -> bool:
        """Whether a tensor may be another on another call."""
        return bool(self.facts[self.node_of(tensor)].depends_on)


# The node behind each real tensor.
#
# Most tensors are results of recorded calls. `_find` goes through the other places that one can
# come from: the model's state, a leaf, the previous run, a constructor in C++, or somewhere
# unknown.


def alias(tensor: Tensor) -> Tensor:
    """Another object for the same tensor, since two nodes cannot share one."""
    if tensor.layout is not torch.strided or tensor.is_nested:
        return tensor.clone()
    with torch.inference_mode(tensor.is_inference()), torch.enable_grad():
        return tensor.view_as(tensor)


def copy_of_input(tensor: Tensor) -> Tensor:
    """Another object for a tensor of the example, with its memory but a gradient of its own."""
    copy = tensor.data if type(tensor) in (Tensor, nn.Parameter) else tensor.detach()
    if tensor.requires_grad:
        copy.requires_grad_()
        with torch.enable_grad():
            copy = copy if tensor.is_leaf else copy.clone()
    if type(tensor) is nn.Parameter:
        copy = nn.Parameter(copy, tensor.requires_grad)
    vars(copy).update(vars(tensor))
    return copy


class Tensors:
    """The tensors of one run. None of its tables keeps a tensor alive."""

    def __init__(
        self,
        capture: Capture,
        recorder: GraphRecorder,
        facts: FactsByNode,
        leftovers: Leftovers,
        previous: Tensors | None,
        stored_before: Collection[Attribute],
    ) -> None:
        """``stored_before`` holds the attributes that the previous run's graph assigns."""
        self._capture, self._recorder, self._facts = capture, recorder, facts
        self._leftovers, self._previous, self._stored_before = leftovers, previous, stored_before
        self.nodes = WeakIdKeyDictionary()
        #: The Python attributes that a node's tensor has at this point of the graph.
        self.attributes = WeakIdKeyDictionary()
        #: Those made from constants alone where no function is recorded, as by ``from_numpy``.
        self.constants = WeakIdKeyDictionary()
        #: Those made inside a leaf or a box.
        self.made_in_leaves = WeakIdKeyDictionary()
        #: For each ``alias``, a token that it shares with the tensor which it is in eager mode.
        self._identities = WeakIdKeyDictionary()
        #: Calls that returned their argument, as a cast does that has nothing to do.
        self.unchanged: dict[fx.Node, fx.Node | None] = {}
        #: The line and the calls that use a tensor of unknown origin. A second run must find it.
        self.unexplained_line: tuple[str, list[Scope]] | None = None
        #: The ``Memory`` of those that outlive the call.
        self._state = WeakIdKeyDictionary()
        #: These are kept alive a little longer, so that ``nn.Parameter(x + 1)`` can be traced back.
        self._latest = collections.deque[Tensor](maxlen=8)

    def bind(self, tensor: Tensor, node: fx.Node) -> None:
        """Say that a node has this value."""
        self.nodes[tensor] = node
        self._latest.append(tensor)

    def alias(self, tensor: Tensor) -> Tensor:
        """Another object for a tensor, of which ``are_the_same`` knows that it is none."""
        other = alias(tensor)
        self._identities[other] = self._identities.setdefault(tensor, object())
        return other

    def are_the_same(self, first: Tensor, second: Tensor) -> bool:
        """Whether they are one object in eager mode."""
        return self._identities.get(first, first) is self._identities.get(second, second)

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether a node of this run or of the previous one computes it."""
        return tensor in self.nodes or (
            self._previous is not None and tensor in self._previous.nodes
        )

    def is_known(self, tensor: Tensor) -> bool:
        """Whether the model could have got this very object by another way."""
        return tensor in self.nodes or tensor in self._capture.dry_run

    def node_of(self, tensor: Tensor) -> fx.Node:
        """A tensor's node, made now if there is none, after storing its new Python attributes."""
        node: fx.Node | None = self.nodes.get(tensor)
        if node is not None and type(tensor) is Tensor and vars(tensor):
            self._store_attributes(tensor)
        return self._find(tensor) if node is None else node

    def _store_attributes(self, tensor: Tensor) -> None:
        """Replay what traced code has assigned to a tensor of this run, as in ``y.scale = s``."""
        known, recorder = self.attributes.setdefault(tensor, {}), self._recorder
        for name, value in list(vars(tensor).items()) if tensor not in self._state else ():
            is_new = name[0] != "_" and (name not in known or known[name] is not value)
            if is_new and any(name in assigned_attributes(c) for c in self._capture.functions.ran):
                known[name] = value
                recorder.effect(runtime.store, self.nodes[tensor], name, recorder.convert(value))

    def _find(self, tensor: Tensor) -> fx.Node:
        names, previous = self._capture.names, self._previous
        was_there = tensor in self._capture.dry_run
        if was_there and (member := names.tensors.get(id(tensor))):
            if value_of(*member) is not tensor:
                return self._from_leaf(tensor)
            return self._from_state(tensor, names.member(*member))
        if was_there:
            return self._from_state(tensor, names.constant(tensor))
        if previous is not None and tensor in previous.nodes and tensor not in previous._state:
            return self._from_previous_run(tensor, previous.nodes[tensor])
        runs = [self] if previous is None else [self, previous]
        if any(tensor in run.made_in_leaves for run in runs):
            return self._from_leaf(tensor)
        if any(tensor in run.constants for run in runs):
            return self._from_constants(tensor)
        return self._from_elsewhere(tensor)

    def _from_state(self, tensor: Tensor, target: str) -> fx.Node:
        node = self._recorder.attribute(target)
        if node not in self._facts:
            memory = self._state.setdefault(tensor, Memory(outlives_call=True))
            self._facts[node] = Facts(STATE, memory=memory)
            node.meta.update(meta_for(tensor))
        return node

    def _from_leaf(self, tensor: Tensor) -> fx.Node:
        """A leaf has put it somewhere. The graph can read it if that is an attribute."""
        capture = self._capture
        for module in capture.names.modules:
            for name, value in (*module._buffers.items(), *vars(module).items()):
                if value is tensor and capture.is_in_leaf(module):
                    node = self._recorder.attribute(
                        capture.names.member(module, name), is_shared=False
                    )
                    facts = Facts(DATA | STATE, None, Memory(outlives_call=True))
                    return self._remember(tensor, node, facts)
        raise self._recorder.refuse(
            "The model uses a tensor that a leaf or a box made or replaced, but did not return.",
            "Return the tensor, trace through that module with inline=, or keep the code around "
            "it as one node with wrap= or leaves=.",
        )

    def _from_previous_run(self, tensor: Tensor, source: fx.Node) -> fx.Node:
        names = self._capture.names
        attribute = next((key for key in self._stored_before if value_of(*key) is tensor), None)
        if attribute is None:
            node = self._recorder.helper(leftover)
        else:
            node = self._recorder.attribute(names.member(*attribute))
        is_buffer = attribute is not None and attribute in names.tensors.values()
        self._leftovers.add(node, source, tensor, attribute, is_buffer)
        self.nodes[tensor] = node
        return node

    def _from_constants(self, tensor: Tensor) -> fx.Node:
        """Eager mode makes it anew on each call, and may write to it, so the graph clones it."""
        recorder = self._recorder
        node = recorder.helper(torch.clone, recorder.attribute(recorder.names.made_tensor(tensor)))
        if tensor.requires_grad:
            node = recorder.helper("requires_grad_", node)
        node.all_input_nodes[0].meta.update(meta_for(tensor))
        return self._remember(tensor, node, Facts(0))

    def _from_elsewhere(self, tensor: Tensor) -> fx.Node:
        """It comes from where the dry run has not looked, or from C++."""
        recorder = self._recorder
        if is_functorch_wrapper(tensor):
            raise recorder.refuse("A graph cannot replay torch.vmap or a transform of torch.func.")
        storage = storage_id(tensor)
        sharing = [
            other for other in (*self.nodes, *self.constants) if storage_id(other) == storage
        ]
        for other in sharing:
            # A view passes gradients on, so its source is not just any tensor with its memory.
            is_source = not is_view(tensor) or base_of(other) is base_of(tensor)
            if is_source and other.is_set_to(tensor):
                return self._rewrapped(tensor, self.node_of(other))
        if sharing:
            raise recorder.refuse("The model makes a view of a tensor where no tracer can follow.")
        self.unexplained_line = self.unexplained_line or (recorder.where(), recorder.stack.scopes())
        self._capture.dry_run.watch(tensor)
        return self._from_state(tensor, recorder.names.constant(tensor))

    def _rewrapped(self, tensor: Tensor, source: fx.Node) -> fx.Node:
        """``nn.Parameter(x)``, ``x.as_subclass(kind)`` and their like."""
        recorder, kind = (
            self._recorder,
            Tensor if isinstance(tensor, nn.Parameter) else type(tensor),
        )
        if tensor.is_inference() and not isinstance(tensor, nn.Parameter):
            what = (
                "Under inference_mode, no tracer can tell whether this tensor passes gradients on."
            )
            raise recorder.refuse(what, "Trace under torch.no_grad() instead.")
        is_attached = tensor.grad_fn is not None or is_view(tensor)
        node = source if is_attached else recorder.helper("detach", source)
        node = recorder.helper("as_subclass", node, recorder.constant(kind).node)
        if tensor.requires_grad and not is_attached:
            node = recorder.helper("requires_grad_", node)
        return self._remember(tensor, node, self._facts[source])

    def _remember(self, tensor: Tensor, node: fx.Node, facts: Facts) -> fx.Node:
        node.meta.update(meta_for(tensor))
        self._facts[node], self.nodes[tensor] = facts, node
        return node
