"""The guards on how a stitch is called, which are known only once the model has run.

Every input has guards on its kind, dtype, device and shape. These others are there only if the
model could tell the difference::

    if torch.is_grad_enabled(): ...   # A guard on that setting.
    if x.is_contiguous(): ...         # One on the strides of the input `x`.
    if hidden.requires_grad: ...      # One on each input and weight, since `hidden` is computed.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._graph import runtime
from fxkit._graph.module import ROOT
from fxkit._stitch.questions import Subjects
from fxkit._stitch.recording.inputs import Inputs
from fxkit._stitch.recording.recorder import Recorder


class _Source(NamedTuple):
    """A tensor that the call starts from: an input, or one that the graph reads as an attribute."""

    node: fx.Node
    example: Tensor
    #: What a message calls it.
    where: str

    @property
    def is_input(self) -> bool:
        return self.node.op != "get_attr"


class CallGuards:
    """Adds guards to the start of a finished graph. The model must be as it was before the call."""

    def __init__(self, recorder: Recorder, inputs: Inputs, root: nn.Module) -> None:
        self._recorder, self._flat, self._root = recorder, recorder.flat, root
        self._questions, self._start = recorder.questions, inputs.last_node
        self._inputs = [
            _Source(node, example, f"The argument {inputs.names[node]}")
            for node, example in inputs.examples.items()
        ]
        self._state = [self._attribute(tensor) for tensor in self._flat.attribute_tensors()]

    def add(self, resized: dict[str, Tensor]) -> None:
        """Add all guards. ``resized`` has the attributes whose shapes need one, by their path."""
        flat = self._flat
        with flat.graph.inserting_before(self._start.next):
            self._guard_settings()
            self._guard_autocast()
            if self._recorder.findings.may_read_training():
                mode = flat.add(runtime.mode_of, flat.add_attribute(ROOT))
                flat.guard(mode, "value", runtime.mode_of(self._root), "The model's mode")
            for path, tensor in resized.items():
                where = f"The attribute {path}"
                flat.guard(flat.add_attribute(path), "shape", tuple(tensor.shape), where)
            self._guard_dtypes()
            self._guard_gradients()
            self._guard_layouts()
            self._guard_identities()

    def _attribute(self, tensor: Tensor) -> _Source:
        node = self._flat.attribute_for(tensor)
        return _Source(node, tensor, f"The attribute {node.target}")

    def _asked(self, fact: str) -> list[_Source]:
        """The tensors from which follows each answer that the model got about this fact."""
        subjects = self._questions.facts.get(fact, Subjects())
        sources = [*self._inputs, *self._state]
        known = {id(source.example) for source in sources}
        others = [self._attribute(t) for key, t in subjects.existing.items() if key not in known]
        if not subjects.has_computed:
            sources = [source for source in sources if id(source.example) in subjects.existing]
        return sources + others

    def _guard_settings(self) -> None:
        asked = set(self._questions.settings)
        if not self._recorder.entry_modes.grad:  # The pieces were recorded without a backward.
            asked.add(torch.is_grad_enabled)
        for setting in sorted(asked, key=operator.attrgetter("__name__")):
            self._flat.guard(
                self._flat.add(setting), "value", setting(), f"torch.{setting.__name__}()"
            )

    def _guard_autocast(self) -> None:
        flat = self._flat
        devices = sorted({source.example.device.type for source in (*self._inputs, *self._state)})
        for device in filter(torch.amp.is_autocast_available, devices):
            dtype = self._recorder.entry_modes.autocast.get(device)
            is_on = flat.add(torch.is_autocast_enabled, device)
            flat.guard(is_on, "value", dtype is not None, f"torch.is_autocast_enabled({device!r})")
            if dtype is not None:
                flat.guard(flat.add(torch.get_autocast_dtype, device), "value", dtype, "Autocast")

    def _guard_dtypes(self) -> None:
        """``module.half()`` would not reach the dtype that ``x.to(weight.dtype)`` has built in."""
        by_dtype: dict[torch.dtype, list[fx.Node]] = {}
        for source in self._asked("dtype"):
            if not source.is_input:
                by_dtype.setdefault(source.example.dtype, []).append(source.node)
        for dtype, nodes in by_dtype.items():
            fix = "Cast the model first, and then stitch it."
            self._flat.guard(nodes, "dtypes", (dtype,), "The model's tensors", fix=fix)

    def _guard_gradients(self) -> None:
        flat, findings = self._flat, self._recorder.findings
        guarded = {source.node: source for source in self._asked("requires_grad")}
        if findings.dropped_backward:  # Then no tensor may start to need a gradient.
            inputs = () if self._recorder.options.inputs_require_grad else self._inputs
            weights = [s for s in self._state if isinstance(s.example, nn.Parameter)]
            guarded |= {s.node: s for s in (*inputs, *weights) if not s.example.requires_grad}
        for node, example, where in guarded.values():
            flat.guard(node, "requires_grad", example.requires_grad, where)
        for node, example, where in self._asked("is_leaf"):
            flat.guard(node, "is_leaf", example.is_leaf, where)
        for node, example, where in self._asked("grad"):
            if example.is_leaf:
                gradient = flat.add(getattr, node, "grad")
                flat.guard(
                    gradient, "presence", example.grad is not None, f"{where}, for its .grad"
                )

    def _guard_layouts(self) -> None:
        flat = self._flat
        for node, example, where in self._asked("layout"):
            flat.guard(node, "layout", example.layout, where)
        relied_on = self._inputs if self._recorder.findings.relies_on_strides else []
        for source in _strided({s.node: s for s in (*relied_on, *self._asked("stride"))}.values()):
            node, example, where = source.node, source.example, f"{source.where}, for its strides"
            if self._recorder.options.dynamic and source.is_input and example.is_contiguous():
                flat.guard(flat.add("is_contiguous", node), "bool", True, where)
            else:
                flat.guard(flat.add("stride", node), "value", example.stride(), where)
        for node, example, where in _strided(self._asked("storage_offset")):
            offset = flat.add("storage_offset", node)
            flat.guard(offset, "value", example.storage_offset(), f"{where}, for its offset")

    def _guard_identities(self) -> None:
        """The model has been told that its inputs are distinct objects, at distinct addresses."""
        flat = self._flat
        if self._questions.compares_objects:
            given = {id(source.example) for source in self._inputs}
            others = [source.node for source in self._state if id(source.example) not in given]
            where = "The tensor arguments, which the model may compare with `is`"
            flat.guard(([s.node for s in self._inputs], others), "distinctness", True, where)
        inputs = [source for source in _strided(self._asked("data_ptr")) if source.is_input]
        for first, second in itertools.combinations(inputs, 2):
            addresses = flat.add("data_ptr", first.node), flat.add("data_ptr", second.node)
            is_same = first.example.data_ptr() == second.example.data_ptr()
            where = f"{first.where}, whose address the model may compare with another's"
            flat.guard(flat.add(operator.eq, *addresses), "bool", is_same, where)


def _strided(sources: Iterable[_Source]) -> list[_Source]:
    return [source for source in sources if source.example.layout is torch.strided]
