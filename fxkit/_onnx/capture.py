"""What happens while ``torch.export`` runs the model: symbolics are called, and prints noted."""

from __future__ import annotations

import contextlib
import functools
import io
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
import torch.fx.traceback
from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.marks import box_of
from fxkit._boxes.ops import operator_of
from fxkit._boxes.registry import Registry
from fxkit._compat.onnx import note_fixed_floats, subclasses_of, tensor_tables
from fxkit._compat.patching import Patches
from fxkit._compat.tracing import is_known_to_hold
from fxkit._errors import is_user_file, user_line
from fxkit._graph.module import copy_graphs, graph_modules
from fxkit._graph.runtime import apply_function
from fxkit._graph.tags import OPAQUE, annotating, tags
from fxkit._lowering.lower import lower
from fxkit._objects.isolation import muted
from fxkit._objects.thread import this_thread, thread_state
from fxkit._onnx.legacy import SymbolicCall, tensors_in
from fxkit._onnx.symbolics import Fragment, build_fragment, infer_metadata, stand_in

#: The key, in ``node.meta["custom"]``, of the line that called a box.
LINE = "fxkit.line"
_OTHER_SIDE = "the other side of a branch on a size"


def prepared(model: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> nn.Module:
    """A copy in which every leaf is an operator, and every call that has a symbolic is not."""
    model, has_leaves = copy_graphs(model), False
    for owner in graph_modules(model):
        for node in owner.graph.nodes:
            if node.target is getattr and node.args[1] == "data":  # Export loses track of it.
                node.target, node.args = torch.detach, node.args[:1]
            if node.target is apply_function:
                _call_as_box(owner, node)
            box, operator = box_of(node), operator_of(node.target)
            if operator is not None and box is not None and box.onnx is not None:
                node.target = _through_box(operator)
            if box is not None and (box.onnx is not None or isinstance(node.target, Box)):
                tags(node).discard(OPAQUE)
            has_leaves |= OPAQUE in tags(node) and operator is None
        owner.recompile()
    return lower(model, tuple(args), dict(kwargs)) if has_leaves else model


def _call_as_box(owner: fx.GraphModule, node: fx.Node) -> None:
    """Inside a path, which Dynamo traces for the export, only a box keeps its symbolic."""
    source: Any = node.args[0]
    if source.op == "get_attr" and hasattr(kind := attrgetter(source.target)(owner), "symbolic"):
        node.target, node.args = Registry(kind)[kind], node.args[1:]


def _through_box(operator: Any) -> Callable[..., Any]:
    """The operator's fake would fix the sizes of the result, which only the symbolic knows."""

    def call_box(*given: Any, **_: bool) -> Any:
        args, kwargs = operator.arguments(operator.packing.unpack(given))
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
        forwards = {kind: self._diverted(registry[kind], kind.forward) for kind in registry}
        with Patches() as patches, muted():
            for kind, forward in forwards.items():
                patches.set(kind, "forward", staticmethod(forward))
            # A value that is only printed must not fail the export by having no digits yet.
            for kind in (torch.Tensor, torch.SymInt, torch.SymFloat):
                patches.set(kind, "__format__", _formatting(kind.__format__))
            for number in (torch.SymBool, torch.SymInt):
                patches.set(number, "__bool__", self._noting_branches(number.__bool__))
            thread = threading.current_thread()

            def note() -> None:
                if threading.current_thread() is thread:
                    self._omit("how a float argument follows a size", user_line())

            note_fixed_floats(patches, note)
            with thread_state(tracer=self, printed=_Prints(self._omit)):
                yield

    def _noting_branches(self, original: Callable[[Any], bool]) -> Callable[[Any], bool]:
        """The exporter takes the example's side of a branch on a size, and drops the check."""

        def truth(condition: Any) -> bool:
            if this_thread.tracer is not self or not is_user_file(
                sys._getframe(1).f_code.co_filename
            ):
                return original(condition)
            test = condition if isinstance(condition, torch.SymBool) else condition != 0
            is_settled, result = _is_settled(test), original(condition)
            if not is_settled:
                self._omit(_OTHER_SIDE, user_line())
            return result

        return truth

    def _diverted(self, box: Box[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps ``forward``, because ``apply`` is often looked up long before it is called."""

        @functools.wraps(forward)
        def diverted(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_dynamo_compiling() and this_thread.tracer is self:
                return self.call_box(box, _without_context(args), kwargs)
            return forward(*args, **kwargs)

        return diverted

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if box.onnx is not None:
            call = SymbolicCall.of_box(box, args, kwargs)
            with self._real_state():
                example = infer_metadata(call)
            if examples := call.result_tensors(example):
                return stand_in(self.fragment(call, examples), call, example)
        for flag in (one for one in (*args, *kwargs.values()) if isinstance(one, torch.SymBool)):
            if not _is_settled(flag):
                self._omit(_OTHER_SIDE, user_line())
        # Export notes only the lines of methods named forward. A traced module brings its own.
        has_line = fx.traceback.get_current_meta().get("stack_trace")
        with (
            thread_state(tracer=None),
            annotating({} if has_line else {LINE: user_line()}),
        ):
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


def _is_settled(test: Any) -> bool:
    return is_known_to_hold(test) or is_known_to_hold(torch.sym_not(test))


def _without_context(args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[1:] if args and isinstance(args[0], torch.autograd.function.FunctionCtx) else args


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
