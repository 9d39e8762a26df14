"""Proxies that record, guard or refuse what FX's own get wrong without a word.

FX's proxy hashes by identity, formats as ``Proxy(x)``, and turns ``a += b`` into
``a = a + b``. Each of those can give a graph that differs from eager.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from torch import fx

from fxkit._compat.cpython import questions
from fxkit._graph import runtime
from fxkit._tracers.recording.errors import NEEDS_EXAMPLE
from fxkit._tracers.recording.interception.listener import recording
from fxkit._tracers.recording.torch_calls import AUGMENTED


def _settable(name: str) -> property:
    """An attribute whose assignment is recorded."""

    def assign(proxy: fx.Proxy, value: Any) -> None:
        proxy.tracer.create_proxy("call_function", runtime.store, (proxy, name, value), {})

    return property(lambda proxy: Attribute(proxy, name), assign)


class Proxy(fx.Proxy):
    """What fxkit's tracers make for a node."""

    def __getattr__(self, name: str) -> Any:
        listener = recording()
        if name.startswith("__array"):
            if listener:
                raise listener.recorder.refuse("NumPy cannot take a traced value.")
            raise AttributeError(name)
        caller = sys._getframe(1)
        if name == "shape" and listener and questions.matches_sequences(caller.f_code):
            what = "The model branches on a tensor's shape."  # `match` does not ask the proxy.
            raise listener.recorder.refuse(what, NEEDS_EXAMPLE)
        return Attribute(self, name)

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
        if self._is_no_tensor() and not questions.expects_unhashable(caller):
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
        plain, listener = super().__repr__(), recording()
        text = listener.text.of_value(plain, field, lambda: self.node) if listener else plain
        if listener and text is None and field != "{!r}":
            what = "The model makes a string of a traced value."
            raise listener.recorder.refuse(what, NEEDS_EXAMPLE)
        return text or plain

    def __repr__(self) -> str:
        return self._text("{!r}")

    def __str__(self) -> str:
        return self._text("{!s}")

    def __format__(self, spec: str) -> str:
        return self._text(f"{{:{spec}}}")


class Attribute(Proxy, fx.proxy.Attribute):
    """``x.name``. It gets a node only if it is used, since it is mostly a method to be called."""


def _augmented(target: Callable[..., Any]) -> Callable[[Proxy, Any], fx.Proxy]:
    return lambda self, other: self.tracer.create_proxy("call_function", target, (self, other), {})


for _name, _target in AUGMENTED.items():
    setattr(Proxy, f"__{_name}__", _augmented(_target))
