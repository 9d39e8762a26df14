"""The ``torch.export`` inside an ONNX export: call symbolics, and note what gets left out.

``OnnxCapture`` takes the place of a tracer, so that every call of a box comes to it. A call with a
symbolic is converted at once and leaves one stand-in operator in the graph. Any other box becomes
its operator as usual. ``autograd.Function``s that have a ``symbolic`` are made boxes meanwhile.
"""

from __future__ import annotations

import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.fx.traceback
from torch import Tensor, fx, nn
from torch.export import ExportedProgram

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._boxes.targets import box_of
from fxkit._compat import dynamo
from fxkit._compat.dispatch import tree_leaves
from fxkit._compat.exporters import subclasses_of, tensor_tables
from fxkit._compat.patching import Patches
from fxkit._errors import user_line
from fxkit._export.export import assert_branch, checking_branches, drop_needless_assertions
from fxkit._graph.module import copy_graphs, graph_modules
from fxkit._graph.runtime import apply_function
from fxkit._graph.tags import OPAQUE, annotating, tags
from fxkit._lowering.calls import fetch_target
from fxkit._lowering.lower import lower
from fxkit._onnx.symbolics import ExampleResults, Fragment, SymbolicCall, build_fragment, stand_in
from fxkit._operators.operator import Operator, operator_of
from fxkit._state.changes import Change, PythonState, changes_in
from fxkit._state.dry_run import dry_run
from fxkit._state.places import Place
from fxkit._state.structure import is_structure, tensors_in
from fxkit._state.thread import this_thread, thread_state
from fxkit._state.walk import walk
from fxkit._tracers.judge import lost_notes, lost_state

#: The key, in ``node.meta["custom"]``, of the line that called a box.
LINE = "fxkit.line"
#: Is told what ONNX cannot hold, and the line that it comes from.
Omit = Callable[[str, str], None]
Example = tuple[Any, tuple[Any, ...], dict[str, Any]]


def prepared(model: fx.GraphModule, args: Sequence[Any], kwargs: Mapping[str, Any]) -> nn.Module:
    """A copy in which every leaf is an operator, and every call that has a symbolic is not."""
    model, has_leaves = copy_graphs(model), False
    for owner in graph_modules(model):
        for node in owner.graph.nodes:
            if node.target is getattr and node.args[1] == "data":  # Export loses track of it.
                node.target, node.args = torch.detach, node.args[:1]
            if node.target is apply_function:
                _call_as_box(node)
            box, operator = box_of(node), operator_of(node.target)
            has_symbolic = box is not None and box.onnx is not None
            if operator is not None and has_symbolic:
                node.target = _through_box(operator)
            if has_symbolic or isinstance(node.target, Box):
                tags(node).discard(OPAQUE)
            has_leaves |= OPAQUE in tags(node) and operator is None
        owner.recompile()
    return lower(model, tuple(args), dict(kwargs)) if has_leaves else model


def _call_as_box(node: fx.Node) -> None:
    """Turn a traced ``Function.apply`` that has a symbolic into a call of a box."""
    source: Any = node.args[0]
    if source.op == "get_attr" and hasattr(kind := fetch_target(source), "symbolic"):
        node.target, node.args = Registry(kind)[kind], node.args[1:]


def _through_box(operator: Operator) -> Callable[..., Any]:
    """Call the box in place of its operator, whose fake kernel would fix the result's sizes."""
    box: Any = operator.box

    def call_box(*given: Any, **_: bool) -> Any:
        args, kwargs = operator.arguments(operator.packing.unpack(given))
        results = tensors_in(box(*args, **kwargs))
        return results[0] if len(results) == 1 else tuple(results)

    return call_box


class _NeedsExample(BaseException):
    """Ends an export that has met its first symbolic. No handler on the way may catch it."""


class OnnxCapture:
    """One run of ``torch.export`` on a model or on the body of a box."""

    def __init__(
        self,
        example: Example,
        opset: int,
        domains: Mapping[str, int],
        examples: ExampleResults,
        omit: Omit,
        *,
        can_run: bool,
    ) -> None:
        """``example`` is the model with its arguments. ``can_run`` says that those are real."""
        self._example, self._opset, self._domains = example, opset, domains
        self._can_run = can_run
        self._examples, self._omit = examples, omit
        #: The graph knows a fragment by its number, which lasts as long as the fragment does.
        self._fragments: list[Fragment] = []
        #: What symbolics have done to Python state. They are meant to run now, so it stays done.
        self._left_by_symbolics: list[Place] = []
        modules = example[0].modules() if isinstance(example[0], nn.Module) else ()
        self._real_tensors = [
            (module, index, name, value)
            for module in modules
            for index, table in enumerate(tensor_tables(module))
            for name, value in table.items()
            if isinstance(value, Tensor)
        ]

    def run(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        """Call ``export``, with the model left as it was afterwards.

        The example is run only if there is a symbolic, and then before the export starts again:
        in its midst, the model's tensors are swapped for fake ones.
        """
        model = self._example[0]
        with _symbolic_functions_as_boxes(), _changes_in_calls_of(model) as changes:
            try:
                program = self._export_in_dry_run(export)
            except _NeedsExample:
                self._examples.record()
                program = self._export_in_dry_run(export)
        by_symbolics = {place.key for place in self._left_by_symbolics}
        changes = [change for change in changes if change.place.key not in by_symbolics]
        for change in lost_notes(changes, *self._example) if self._can_run else changes:
            self._omit(f"the update of {change.name}", "")
        drop_needless_assertions(program.graph_module)
        return program

    def _export_in_dry_run(self, export: Callable[[], ExportedProgram]) -> ExportedProgram:
        with (
            dry_run(*self._example, on_fakes=True) as run,
            checking_branches(),
            thread_state(tracer=self, printed=_NotingPrints(self._omit)),
            Patches() as patches,
        ):
            for kind in Tensor, torch.SymFloat:
                patches.set(kind, "__format__", _formatting_without_digits(kind.__format__))
            program = export()
            if run.draws.from_python:
                raise lost_state("Python's or NumPy's generator")
            if run.draws.from_torch:  # An operator on fake tensors draws nothing.
                self._omit("the seeding of PyTorch's generator", "")
        for place in self._left_by_symbolics:
            place.restore()
        return program

    def call_box(self, box: Box[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Put a call of a box into the graph that is being exported."""
        if box.onnx is not None:
            if self._examples.is_pending:
                raise _NeedsExample
            call = SymbolicCall(box, args, kwargs)
            with self._real_state():
                example = self._examples.result_of(call)
            if tensors := call.result_tensors(example):
                return stand_in(self.fragment(call, tensors), call, example)
        for value in (*args, *kwargs.values()):
            if isinstance(value, torch.SymBool):  # The operator takes a plain one.
                assert_branch(value, bool(value), user_line())
        # Export notes only the lines of methods named forward. A traced module brings its own.
        has_line = fx.traceback.get_current_meta().get("stack_trace")
        with thread_state(tracer=None), annotating({} if has_line else {LINE: user_line()}):
            return box(*args, **kwargs)

    def fragment(self, call: SymbolicCall, results: Sequence[Tensor]) -> Fragment:
        """Have the call's symbolic give its nodes. ``results`` are like those of its forward."""
        with self._real_state(), thread_state(tracer=None):
            state = PythonState(call.box.onnx)
            self._fragments.append(build_fragment(call, results, self._opset, self._domains))
            self._left_by_symbolics += [place.as_it_is_now() for place in state.changed_places()]
        return self._fragments[-1]

    @contextlib.contextmanager
    def _real_state(self) -> Iterator[None]:
        """Give the modules back the tensors that export has swapped for fake ones."""
        with Patches() as patches:
            for module, index, name, value in self._real_tensors:
                patches.set_item(tensor_tables(module)[index], name, value)
            yield


class ReturnsObjects(BaseException):
    """Ends the export of a model whose result holds an object that ``torch.export`` refuses."""


def holds_objects(values: Any) -> bool:
    """Whether an object that is no pytree, such as a cache, lies in some values."""
    return any(map(is_structure, tree_leaves(values)))


@contextlib.contextmanager
def _changes_in_calls_of(model: nn.Module) -> Iterator[list[Change]]:
    """Gives what this thread's latest call of a model has done to state that it does not return.

    ``torch.export`` puts a module's attributes back, so the changes are read as the call ends.
    """
    thread, states, changes = threading.get_ident(), list[PythonState](), list[Change]()

    def before(model: nn.Module, args: Any) -> None:
        if threading.get_ident() == thread:  # Export keeps notes in the attributes of tensors.
            states.append(
                PythonState(model, args, into=lambda value: not isinstance(value, Tensor))
            )

    def after(model: nn.Module, args: Any, result: Any) -> None:
        if threading.get_ident() == thread:
            if holds_objects(result):
                raise ReturnsObjects
            places = (
                p
                for p in states.pop().changed_places()
                if not any(p.holder is part for part in walk(result))
            )
            changes[:] = [c for place in places for c in changes_in(place) if _is_the_models(c)]

    with model.register_forward_pre_hook(before, prepend=True), model.register_forward_hook(after):
        yield changes


def _is_the_models(change: Change) -> bool:
    """False for a library's own doing, and for a buffer, whose update the program has."""
    is_buffer = change.is_attribute and change.place.holder is not vars(change.place.owner)
    return not (change.is_harmless or change.adds_a_hook or is_buffer)


def symbolic_functions() -> Registry:
    """The boxes of all ``autograd.Function``s that have a ``symbolic``."""
    return Registry(*(k for k in subclasses_of(torch.autograd.Function) if hasattr(k, "symbolic")))


@contextlib.contextmanager
def _symbolic_functions_as_boxes() -> Iterator[None]:
    """Send each call of an ``autograd.Function`` that has a ``symbolic`` to this thread's export.

    The patch is on ``forward``, because ``apply`` is often looked up long before it is called.
    """
    registry = symbolic_functions()
    # A subclass must get the forward that it inherits, and not the patch of its base.
    forwards = {kind: _diverted(registry[kind], kind.forward) for kind in registry}
    with Patches() as patches:
        for kind, forward in forwards.items():
            patches.set(kind, "forward", staticmethod(forward))
            # Dynamo traces the branches of `torch.cond`, and would go inside `forward`.
            patches.enter_context(dynamo.allowed_in_graph(kind))
        yield


def _diverted(box: Box[..., Any], forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return forward(*args, **kwargs)
        tracer = this_thread.tracer
        if not isinstance(tracer, OnnxCapture | ExampleResults):
            return forward(*args, **kwargs)
        has_context = args and isinstance(args[0], torch.autograd.function.FunctionCtx)
        return tracer.call_box(box, args[1:] if has_context else args, kwargs)

    return diverted


def _formatting_without_digits(original: Callable[..., str]) -> Callable[..., str]:
    """A value that is only printed must not fail the export by having no digits yet."""

    def format_or_skip(value: Any, spec: str) -> str:
        is_exported = isinstance(this_thread.tracer, OnnxCapture)
        return "?" if spec and is_exported else original(value, spec)

    return format_or_skip


class _NotingPrints(io.StringIO):
    def __init__(self, omit: Omit) -> None:
        super().__init__()
        self._omit = omit

    def write(self, text: str) -> int:
        self._omit("a print", user_line())
        return len(text)


# What the export notes about each call of a box, to give it its ONNX nodes at the end.


if TYPE_CHECKING:
    import onnx_ir as ir

#: The key, in a node's ``metadata_props``, of the name of the box that the node came from.
BOX_KEY = "fxkit.box"
#: The domain of a placeholder node. Its type is ``call_<number>``, so that no two are ever merged.
PENDING = "fxkit.pending"


class CallSite(NamedTuple):
    """One call of a box."""

    name: str
    #: Makes a model that does what the call does. Equal calls may give the same object.
    build: Callable[[], ir.Model]
    #: Whether the model's nodes take the place of the call. If not, it becomes a function.
    is_spliced: bool
    #: The ONNX attributes of the node that calls that function.
    attributes: Mapping[str, Any] = {}


def onnx_attributes(attributes: Mapping[str, Any]) -> dict[str, Any]:
    """Those that ONNX can hold: numbers and strings, and lists of either. ``True`` becomes 1."""
    converted = {name: _as_attribute(value) for name, value in attributes.items()}
    return {name: value for name, value in converted.items() if value is not None}


def _as_attribute(value: Any) -> Any:
    if isinstance(value, int):
        return int(value) if -(2**63) <= value < 2**63 else None
    if isinstance(value, float | str):
        return float(value) if isinstance(value, float) else str(value)
    if not isinstance(value, list | tuple):
        return None
    items = [_as_attribute(item) for item in value]
    kinds = set(map(type, items))
    if kinds == {int, float}:
        return [float(item) for item in items]
    return items if kinds in ({int}, {float}, {str}) else None
