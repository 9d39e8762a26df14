"""Proxies that record, guard or refuse what FX's own get wrong without a word.

FX's proxy hashes by identity, formats as ``Proxy(x)``, and turns ``a += b`` into
``a = a + b``. Each of those can give a graph that differs from eager.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from fxkit._compat import bytecode
from fxkit._compat.dispatch import storage_id
from fxkit._graph import runtime
from fxkit._recording.call_stack import value_of
from fxkit._recording.listener import NEEDS_EXAMPLE, recording
from fxkit._recording.observers import AUGMENTED, BINARY_OPERATORS, COMPARISONS, Call
from fxkit._recording.recorder import CONTEXTS, GraphRecorder, leaves_of
from fxkit._recording.text import TracedText
from fxkit._tracers.editor import GraphEditor


def _settable(name: str) -> property:
    """An attribute whose assignment is recorded."""

    def assign(proxy: fx.Proxy, value: Any) -> None:
        proxy.tracer.create_proxy("call_function", runtime.store, (proxy, name, value), {})

    return property(lambda proxy: Attribute(proxy, name), assign)


class Proxy(TracedText, fx.Proxy):
    """What fxkit's tracers make for a node."""

    def __getattr__(self, name: str) -> Any:
        listener = recording()
        if name.startswith("__array"):
            if listener:
                raise listener.recorder.refuse("NumPy cannot take a traced value.")
            raise AttributeError(name)
        caller = sys._getframe(1)
        if name == "shape" and listener and bytecode.matches_sequences(caller.f_code):
            what = "The model branches on a tensor's shape."  # `match` does not ask the proxy.
            raise listener.recorder.refuse(what, NEEDS_EXAMPLE)
        attribute = Attribute(self, name)
        if listener and isinstance(listener.values, SymbolicValues):
            listener.values.note_attribute(attribute)
        return attribute

    data, grad, requires_grad = map(_settable, ("data", "grad", "requires_grad"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fx.Proxy.__torch_function__(func, types, args, kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def register_hook(self, hook: Any) -> None:
        self.tracer.create_proxy("call_function", runtime.register_hook, (self, hook), {})

    def __deepcopy__(self, memo: Any) -> Any:
        if listener := recording():
            raise listener.recorder.refuse("A proxy cannot be copied.", NEEDS_EXAMPLE)
        return super().__deepcopy__(memo)

    def __hash__(self) -> int:
        """A tensor hashes by identity too, but a size that is a key must be known."""
        listener, caller = recording(), sys._getframe(1)
        if not (listener and listener.recorder.stack.is_model_frame(caller)):
            return object.__hash__(self)
        if self._is_no_tensor() and not bytecode.expects_unhashable(caller):
            what = "The model looks up a traced value by its hash."
            raise listener.recorder.refuse(what, NEEDS_EXAMPLE)
        return object.__hash__(self)

    def _is_no_tensor(self) -> bool:
        """Whether it is computed from a size or an attribute by Python's operators alone."""
        node = self.node
        while node.op == "call_function" and node.target is not getattr and node.all_input_nodes:
            if getattr(node.target, "__module__", None) != "_operator":
                return False
            node = node.all_input_nodes[0]
        return node.target in (getattr, "size", "dim", "numel")

    def _text(self, field: str) -> str:
        plain, listener = fx.Proxy.__repr__(self), recording()
        text = listener.text.of_value(plain, field, lambda: self.node) if listener else plain
        if listener and text is None and field != "{!r}":
            what = "The model makes a string of a traced value."
            raise listener.recorder.refuse(what, NEEDS_EXAMPLE)
        return text or plain


class Attribute(Proxy, fx.proxy.Attribute):
    """``x.name``. It gets a node only if it is used, since it is mostly a method to be called."""


def _augmented(target: Callable[..., Any]) -> Callable[[Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", target, (self, other), {})


for _name, _target in AUGMENTED.items():
    setattr(Proxy, f"__{_name}__", _augmented(_target))


# The real tensors of a symbolic run: buffers, and what the model makes from constants.
#
# As in FX, `torch.zeros(2, 2)` is computed while tracing, and enters the graph as a constant when
# it meets a proxy. But eager mode makes it anew on each call, and the model may write to it:
#
#     scratch = torch.zeros(2, 2)      # real
#     diagonal = scratch.diagonal()    # real, and seen to share its memory
#     diagonal.add_(x)                 # constant -> clone -> diagonal -> add_
#     return scratch                   # the same clone
#
# So a view enters as the call that made it, and from then on every use of that memory is recorded.
# A constant is cloned unless it is only ever an operand of Python's arithmetic, which makes no
# views.


_RESHAPE_IN_PLACE = frozenset(
    "as_strided_ resize_ resize_as_ set_ squeeze_ swapaxes_ swapdims_ t_ transpose_ "  # noqa: SIM905
    "unsqueeze_".split()
)
_ONLY_READ = frozenset(
    {runtime.guard, *(getattr(operator, name) for name in (*BINARY_OPERATORS, *COMPARISONS))}
)


class _ViewRecipe(NamedTuple):
    """How a tensor was made that shares the memory of one of the call's arguments."""

    call: Call
    kwargs: Mapping[str, Any]
    #: Its position, if the call returned several.
    position: int | None
    base: Tensor
    base_layout: tuple[Any, ...]


class SymbolicValues:
    """The node behind each proxy and each real tensor."""

    are_real = False

    def __init__(self, recorder: GraphRecorder, previous: SymbolicValues | None) -> None:
        self._recorder = recorder
        #: The tensors that were made from constants, by their ``id``. Some may be kept in caches.
        self._made: dict[int, Tensor] = dict(previous._made) if previous else {}
        self._views: dict[int, _ViewRecipe] = dict(previous._views) if previous else {}
        self._kept_storages = set(map(storage_id, self._made.values()))
        #: The nodes of those that the graph uses, and of buffers that have been assigned over.
        self._nodes: dict[int, fx.Node] = {}
        self._constants: list[fx.Node] = []
        self._entered_storages: set[int] = set()
        self._shapes_read: list[Attribute] = []

    def note_attribute(self, attribute: Attribute) -> None:
        """Give each ``x.shape`` so far its node before a call such as ``x.t_()`` changes it."""
        if attribute.attr in ("shape", "ndim", "T", "mT"):
            self._shapes_read.append(attribute)
        while attribute.attr in _RESHAPE_IN_PLACE and self._shapes_read:
            self.node_of(self._shapes_read.pop(0))

    # What `Values` asks for.

    def is_traced(self, value: Any) -> bool:
        return isinstance(value, fx.Proxy)

    is_data = is_traced

    def node_of(self, value: Any) -> fx.Node:
        recorder, names, key = self._recorder, self._recorder.names, id(value)
        if isinstance(value, fx.Proxy):
            if value.node.graph is not recorder.graph:
                what = "The model uses a value that it kept from an earlier call."
                raise recorder.refuse(what, NEEDS_EXAMPLE)
            return value.node
        if key in self._nodes:
            return self._nodes[key]
        if key in names.tensors and value_of(*names.tensors[key]) is value:
            return recorder.attribute(names.member(*names.tensors[key]), is_shared=False)
        if key not in self._made:
            return recorder.attribute(names.constant(value), is_shared=False)
        view = self._views.get(key)
        node = self._nodes[key] = self._enter_view(view) if view else self._enter(value)
        return node

    def pin(self, tensor: Tensor) -> None:
        self._nodes[id(tensor)] = self.node_of(tensor)

    def plain(self, value: Any) -> Any:
        return value

    def fixed_key(self, key: Any) -> Any:
        return key

    def note_value(self, node: fx.Node, value: Any, contents: Iterable[Any] = ()) -> None:
        """There is no example to note."""

    # Tensors made from constants.

    def is_made(self, tensor: Tensor) -> bool:
        """Whether the model has made it from constants."""
        return id(tensor) in self._made

    def is_live(self, tensor: Tensor) -> bool:
        """Whether its value when the graph runs may differ from the one that it has now."""
        return not self.is_made(tensor) or storage_id(tensor) in self._entered_storages

    def is_from_earlier_call(self, tensor: Tensor) -> bool:
        """Whether the previous run made it, and the model has kept it."""
        return self.is_made(tensor) and storage_id(tensor) in self._kept_storages

    def pinned_node(self, tensor: Tensor) -> fx.Node | None:
        """The node that read a buffer before it was assigned over."""
        return self._nodes.get(id(tensor))

    def note_made(self, result: Any, call: Call, kwargs: Mapping[str, Any]) -> None:
        """A call on constants has been computed for real."""
        given = (value for value in leaves_of((call.args, kwargs)) if isinstance(value, Tensor))
        bases = {storage_id(tensor): tensor for tensor in given if self.is_made(tensor)}
        is_several = isinstance(result, tuple | list)
        for index, tensor in enumerate(result if is_several else [result]):
            if isinstance(tensor, Tensor) and not self.is_made(tensor):
                self._made[id(tensor)] = tensor
                if (base := bases.get(storage_id(tensor))) is not None:
                    position = index if is_several else None
                    self._views[id(tensor)] = _ViewRecipe(
                        call, kwargs, position, base, _layout(base)
                    )

    def _enter(self, tensor: Tensor) -> fx.Node:
        recorder = self._recorder
        if storage_id(tensor) in self._entered_storages:
            raise self._unknown_view()
        self._entered_storages.add(storage_id(tensor))
        node = recorder.attribute(recorder.names.made_tensor(tensor), is_shared=False)
        if tensor.requires_grad:
            return recorder.helper("requires_grad_", recorder.helper("clone", node))
        self._constants.append(node)
        return node

    def _enter_view(self, view: _ViewRecipe) -> fx.Node:
        if _layout(view.base) != view.base_layout:
            raise self._unknown_view()
        args, kwargs = self._recorder.convert((view.call.args, dict(view.kwargs)))
        node = self._recorder.helper(view.call.target, *args, **kwargs)
        if view.position is None:
            return node
        return self._recorder.helper(operator.getitem, node, view.position)

    def _unknown_view(self) -> Exception:
        what = "The model has a view of a constant tensor that a graph cannot take again."
        return self._recorder.refuse(what, NEEDS_EXAMPLE)

    def clone_constants(self, editor: GraphEditor) -> None:
        """At the end of the run, give each call its own copy of those that need one."""
        for node in self._constants:
            users = set(node.users)
            if not all(user.target in _ONLY_READ for user in users):
                with editor.inserting_before(node.next, node.meta.get(CONTEXTS, ())) as add:
                    clone = add(torch.clone, node)
                node.replace_all_uses_with(clone, users.__contains__)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.shape, strides, tensor.requires_grad
