"""What Python reads from a tensor.

Sizes stay traced. A rank, a truth value or a property is guarded. What would take the values out of
PyTorch, where no graph can follow, is refused.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor

from fxkit._compat.cpython import questions
from fxkit._errors import is_user_file
from fxkit._graph import runtime
from fxkit._tracers.example.options import TensorOptions
from fxkit._tracers.example.values.lookup import ExampleValues
from fxkit._tracers.example.values.numbers import plain
from fxkit._tracers.recording.interception.listener import recording
from fxkit._tracers.recording.node_meta import leaves_of
from fxkit._tracers.recording.recorder import GraphRecorder
from fxkit._tracers.recording.text import Text
from fxkit._tracers.runs.modes import AskedFlags

_TO_NUMPY = ("numpy", "__array__")
_TO_MEMORY = (
    "__dlpack__",
    "__cuda_array_interface__",
    "untyped_storage",
    "storage",
    "__reduce_ex__",
)
_PROPERTIES = (
    *(
        "layout",
        "itemsize",
        "is_leaf",
        "is_cuda",
        "is_cpu",
        "is_mps",
        "is_xpu",
        "is_xla",
        "is_meta",
    ),
    *("is_sparse", "is_sparse_csr", "is_nested", "is_quantized", "is_mkldnn"),
)
_CONVERSIONS = ("__int__", "__index__", "__float__", "__bool__")


class Read(NamedTuple):
    """A call of a tensor's method or property."""

    name: str
    func: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    caller: FrameType

    @property
    def tensor(self) -> Tensor:
        return self.args[0]

    def value(self) -> Any:
        """What it gives on the example."""
        return self.func(*plain(self.args), **plain(self.kwargs))


class Reading:
    """The handlers of one run. They run while it is paused."""

    def __init__(
        self,
        recorder: GraphRecorder,
        text: Text,
        values: ExampleValues,
        options: TensorOptions,
        asked: AskedFlags,
    ) -> None:
        self._recorder, self._text, self._values = recorder, text, values
        self._options, self._asked = options, asked
        self.handlers: dict[str, Callable[[Read], Any]] = {
            **dict.fromkeys(("shape", "size", "numel", "nelement"), self._size),
            **dict.fromkeys(("dim", "ndim", "ndimension"), self._rank),
            **dict.fromkeys(("dtype", "device"), self._option),
            **dict.fromkeys(_PROPERTIES, self._property),
            **dict.fromkeys(("requires_grad", "grad_fn"), self._requires_grad),
            **dict.fromkeys(("__int__", "__index__", "__float__", "__len__"), self._plain_number),
            **dict.fromkeys(("__bool__", "is_nonzero"), self._truth),
            **dict.fromkeys(("__repr__", "__format__"), self._as_text),
            **dict.fromkeys((*_TO_NUMPY, *_TO_MEMORY), self._leave_pytorch),
            "__deepcopy__": self._deepcopy,
            "register_hook": self._register_hook,
        }

    def read(self, read: Read) -> Any:
        """What the model gets. It may catch an error, and so learn something that needs a guard."""
        try:
            return self.handlers[read.name](read)
        except (RuntimeError, IndexError, TypeError, ValueError) as error:
            if read.name in ("size", "__len__"):
                self._values.decisions.fix_rank(self._values.node_of(read.tensor))
            elif read.name in _CONVERSIONS:
                self._recorder.note_failure(error)
            raise

    # Metadata.

    def _size(self, read: Read) -> Any:
        values, rest = self._values, (*read.args[1:], *read.kwargs.values())
        node, value = values.node_of(read.tensor), read.value()
        if values.facts[node].has_fixed_shape and not any(map(values.is_traced, leaves_of(rest))):
            return value
        if read.name == "shape":
            return values.arithmetic.of_tensor(node, getattr, ("shape",), value)
        method = "size" if read.name == "size" else "numel"
        return values.arithmetic.of_tensor(node, method, self._recorder.convert(rest), value)

    def _rank(self, read: Read) -> Any:
        self._values.decisions.fix_rank(self._values.node_of(read.tensor))
        return read.value()

    def _property(self, read: Read) -> Any:
        value = read.value()
        if self._values.varies(read.tensor):
            self._recorder.guard(self._values.node_of(read.tensor), read.name, value)
        return value

    def _option(self, read: Read) -> Any:
        value = read.value()
        if not self._values.varies(read.tensor):
            return value
        node = self._values.node_of(read.tensor)
        if self._options.are_followed and is_user_file(read.caller.f_code.co_filename):
            return self._options.follow(node, read.name, value)
        self._options.note_read(node, read.name, value, read.caller)
        return value

    def _requires_grad(self, read: Read) -> Any:
        if self._values.varies(read.tensor):
            self._asked.ask_grad(self._recorder)
            node = self._values.node_of(read.tensor)
            self._recorder.guard(node, "requires_grad", read.tensor.requires_grad)
        use = questions.consuming(read.caller) if read.name == "grad_fn" else None
        if use is not None and use.value in ("register_hook", "register_prehook"):
            raise self._recorder.refuse(
                "A graph cannot replay a hook on grad_fn.", "Use register_hook."
            )
        return read.value()

    # Values.

    def _truth(self, read: Read) -> bool:
        node = self._values.node_of(read.tensor)
        return self._values.decisions.decide(node, read.value(), is_tensor=True)

    def _plain_number(self, read: Read) -> Any:
        """Python insists on a plain number here, so a traced one is made and then fixed."""
        read.value()  # It may raise.
        with self._recorder.observers.resumed():
            number = read.tensor.size(0) if read.name == "__len__" else read.tensor.item()
            return float(number) if read.name == "__float__" else int(number)

    def _as_text(self, read: Read) -> Any:
        tensor, is_format = read.tensor, read.name == "__format__"
        field = f"{{:{read.args[1]}}}" if is_format else "{!r}"
        if not self._values.varies(tensor):
            return read.value()
        text = self._text.of_value(
            read.value(), field, functools.partial(self._values.node_of, tensor)
        )
        if text is not None:
            return text
        if is_format and tensor.ndim == 0 and type(tensor.item()) is int:
            with (
                self._recorder.observers.resumed()
            ):  # An index that becomes a key, as an expert's does.
                return format(int(tensor.item()), read.args[1])
        raise self._recorder.refuse(
            "The model makes a string of a tensor, and does more than print it."
        )

    def _leave_pytorch(self, read: Read) -> Any:
        if read.name in _TO_MEMORY or self._values.varies(read.tensor):
            where = "NumPy" if read.name in _TO_NUMPY else read.name
            what = f"The model hands a traced tensor to {where}, where no graph can follow."
            raise self._recorder.refuse(what)
        array = read.value().copy()
        array.flags.writeable = (
            read.kwargs.get("copy") is True
        )  # A write would not reach the graph.
        return array

    def _deepcopy(self, read: Read) -> Any:
        proxy = self._recorder.tracer.create_proxy(
            "call_function", copy.deepcopy, (read.tensor,), {}
        )
        return vars(proxy)["value"]

    def _register_hook(self, read: Read) -> Any:
        if not read.tensor.requires_grad:
            return read.value()  # It raises.
        args = self._recorder.convert((*read.args, *read.kwargs.values()))
        self._recorder.effect(runtime.register_hook, *args)
        return _HookHandle()


class _HookHandle:
    """Stands for the result of ``register_hook``. The example's tensor gets no hook."""

    def remove(self) -> None:
        if listener := recording():
            raise listener.recorder.refuse("A graph cannot replay the removal of a gradient hook.")
