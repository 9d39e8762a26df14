"""What happens while ``torch.export`` runs the model: symbolics are called, and prints noted."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import fx, nn

from fxkit._box import Box
from fxkit._errors import user_line
from fxkit._graph_module import copy_graphs, graph_modules
from fxkit._isolation import muted
from fxkit._lower import lower
from fxkit._marks import box_of
from fxkit._onnx.legacy import SymbolicCall, tensors_in
from fxkit._onnx.symbolics import Fragment, build_fragment, rehearse, stand_in
from fxkit._ops import operator_of
from fxkit._patching import Patches
from fxkit._registry import Registry
from fxkit._tags import OPAQUE, tags
from fxkit._thread import this_thread, thread_state
from fxkit._torch.onnx import subclasses_of, tensor_tables


def prepared(model: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> nn.Module:
    """A copy in which every leaf is an operator, and every call that has a symbolic is not."""
    model, has_leaves = copy_graphs(model), False
    for owner in graph_modules(model):
        for node in owner.graph.nodes:
            box, operator = box_of(node), operator_of(node.target)
            if operator is not None and box is not None and box.onnx is not None:
                node.target = _through_box(operator)
            if box is not None and (box.onnx is not None or isinstance(node.target, Box)):
                tags(node).discard(OPAQUE)
            has_leaves |= OPAQUE in tags(node) and operator is None
        owner.recompile()
    return lower(model, tuple(args), dict(kwargs)) if has_leaves else model


def _through_box(operator: Any) -> Callable[..., Any]:
    """The operator's fake would fix the sizes of the result, which only the symbolic knows."""

    def call_box(*operands: Any, **_: bool) -> Any:
        args, kwargs = operator.arguments(operands)
        results = tensors_in(operator.box(*args, **kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    return call_box


class Capture:
    """Stands in for a tracer, so that it hears of every call of a box."""

    def __init__(
        self, modules: Sequence[nn.Module], opset: int, domains: Mapping[str, int], omit: Any
    ) -> None:
        self._opset, self._domains, self._omit = opset, domains, omit
        self._fragments: list[Fragment] = []
        self._real_tensors = [
            (module, index, name, value)
            for module in modules
            for index, table in enumerate(tensor_tables(module))
            for name, value in table.items()
            if isinstance(value, torch.Tensor)
        ]

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        functions = subclasses_of(torch.autograd.Function)
        registry = Registry(*(kind for kind in functions if hasattr(kind, "symbolic")))
        with Patches() as patches, registry.for_this_thread(), muted():
            # A value that is only printed must not fail the export by having no digits yet.
            for kind in (torch.Tensor, torch.SymInt, torch.SymFloat):
                patches.set(kind, "__format__", _formatting(kind.__format__))
            with thread_state(tracer=self, printed=_Prints(self._omit)):
                yield

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if box.onnx is not None:
            call = SymbolicCall.of_box(box, args, kwargs)
            with self._real_state():
                example = rehearse(call)
            if examples := call.result_tensors(example):
                return stand_in(self.fragment(call, examples), call, example)
        with thread_state(tracer=None):
            return box(*args, **kwargs)

    def fragment(self, call: SymbolicCall, examples: Sequence[torch.Tensor]) -> Fragment:
        with self._real_state(), thread_state(tracer=None):
            self._fragments.append(build_fragment(call, examples, self._opset, self._domains))
        return self._fragments[-1]

    @contextlib.contextmanager
    def _real_state(self) -> Iterator[None]:
        """Give the modules back the tensors that export has swapped for fake ones."""
        with Patches() as patches:
            for module, index, name, value in self._real_tensors:
                patches.set_item(tensor_tables(module)[index], name, value)
            yield


def _formatting(original: Callable[..., str]) -> Callable[..., str]:
    def format_or_skip(value: Any, spec: str) -> str:
        is_exported = isinstance(this_thread.tracer, Capture)
        return "?" if spec and is_exported else original(value, spec)

    return format_or_skip


class _Prints(io.StringIO):
    def __init__(self, omit: Callable[[str, str], None]) -> None:
        super().__init__()
        self._omit = omit

    def write(self, text: str) -> int:
        self._omit("a print", user_line())
        return len(text)
