"""Proxies that record, or refuse, what FX's own get wrong without a word."""

from __future__ import annotations

import operator
import sys
from types import FrameType
from typing import Any

from torch import fx

from fxkit._compat import bytecode
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._tracers.recording.current import NEEDS_EXAMPLE, recording
from fxkit._tracers.recording.node_meta import AUGMENTED

_SETTABLE = ("data", "grad", "requires_grad")
_BRANCHED_ON = ("shape", "dtype", "device", "layout", "grad", "grad_fn")


class Proxy(fx.Proxy):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__array"):
            if run := recording():
                raise run.refusal("NumPy cannot take a traced value.")
            raise AttributeError(name)
        if name in _BRANCHED_ON and (run := recording()) and _is_tested(name, sys._getframe(1)):
            raise run.refusal(f"The model branches on a tensor's {name}.", NEEDS_EXAMPLE)
        return Attribute(self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SETTABLE:
            self.tracer.create_proxy("call_function", runtime.store, (self, name, value), {})
        else:
            vars(self)[name] = value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return fx.Proxy.__torch_function__(func, types, args, kwargs)

    def __setitem__(self, index: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, index, value), {})

    def register_hook(self, hook: Any) -> None:
        self.tracer.create_proxy("call_function", runtime.register_hook, (self, hook), {})

    def __deepcopy__(self, memo: Any) -> Any:
        if run := recording():
            raise run.refusal("A proxy cannot be copied.", NEEDS_EXAMPLE)
        return super().__deepcopy__(memo)

    def __hash__(self) -> int:
        run, caller = recording(), sys._getframe(1)
        is_model = run and is_user_file(caller.f_code.co_filename) and not run.tracer.owns(caller)
        if run and is_model and self._is_no_tensor() and not bytecode.expects_unhashable(caller):
            raise run.refusal("The model looks up a traced value by its hash.", NEEDS_EXAMPLE)
        return object.__hash__(self)

    def _is_no_tensor(self) -> bool:
        node = self.node
        while node.op == "call_function" and node.target is not getattr and node.all_input_nodes:
            if getattr(node.target, "__module__", None) != "_operator":
                return False
            node = node.all_input_nodes[0]
        return node.target in (getattr, "size", "dim", "numel")

    def _text(self, field: str) -> str:
        run = recording()
        sink = run.text.sink() if run else "message"
        if run and sink == "print":
            return run.text.mark(self.node, field)
        if run and sink == "other" and field != "!r":
            raise run.refusal("The model makes a string of a traced value.", NEEDS_EXAMPLE)
        return super().__repr__()

    def __repr__(self) -> str:
        return self._text("!r")

    def __str__(self) -> str:
        return self._text("!s")

    def __format__(self, spec: str) -> str:
        return self._text(f":{spec}")


class Attribute(Proxy, fx.proxy.Attribute):
    pass


def _is_tested(name: str, frame: FrameType) -> bool:
    """``is`` and ``match`` decide without asking the proxy."""
    if name == "shape":
        return bytecode.matches_sequences(frame.f_code)
    return any(one.opname.endswith(("IS_OP", "NONE")) for one in bytecode.consuming(frame))


def _augmented(target: Any) -> Any:
    return lambda self, other: self.tracer.create_proxy("call_function", target, (self, other), {})


for _name, _target in AUGMENTED.items():
    setattr(Proxy, f"__{_name}__", _augmented(_target))
