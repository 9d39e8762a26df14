"""``fxkit.audit``: check every box of a model at every stage.

One eager run finds the boxes and gives the results to compare with (``trial.py``). Each stage then
captures and runs the model, and the report shows the verdicts.
"""

from __future__ import annotations

import functools
import importlib.util
import textwrap
import types
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, fx, nn

from fxkit._boxes.box import derived_name
from fxkit._boxes.targets import box_of
from fxkit._boxes.verify import why_not_the_body
from fxkit._compat import backends
from fxkit._compat.dispatch import tree_map_only
from fxkit._errors import (
    FxkitError,
    check_model,
    checked_args,
    checked_kwargs,
    explaining,
    user_line,
)
from fxkit._graph.module import all_nodes
from fxkit._graph.tags import OPAQUE
from fxkit._inspect.trial import (
    BoxWatcher,
    CannotCheck,
    FirstCall,
    Outcome,
    Subject,
    first_difference,
    results_of,
    wrong_gradient,
)
from fxkit._lowering.calls import fetch_target, is_selected
from fxkit._onnx.to_onnx import require_extra, to_onnx
from fxkit._stored import stored
from fxkit._tracers.tracer import trace


def audit(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None
) -> AuditReport:
    """Run every stage, and report where each box is kept and whether the result equals eager's.

    It also covers the functions of ``torch.fx.wrap``, which dissolve after the first stage, and
    checks each kernel and registered backward. A stage that fails is a row, and the others still
    run. The model is left unchanged, but a box with effects does run in each stage.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 2), fxkit.wrap(nn.Tanh(), name="docs::tanh"))
        >>> print(fxkit.audit(model, (torch.ones(3, 2),)))
        box         fx    forward  backward  inductor  export  onnx  gradient
        docs::tanh  kept  kept     kept      kept      kept    kept  skipped
    """
    check_model("audit", model)
    stages = Stages(Subject(model, checked_args(args), checked_kwargs(kwargs)))
    if not stages.called:
        return AuditReport([])
    verdicts = {stage: stages.verdicts(stage) for stage in STAGES}
    rows = ((box, stage) for box in stages.called for stage in STAGES if box in verdicts[stage])
    return AuditReport([AuditRow(box, stage, *verdicts[stage][box]) for box, stage in rows])


# The result of an audit.


#: The first is only for the boxes that have a kernel.
STAGES = ("kernel", "fx", "forward", "backward", "inductor", "export", "onnx", "gradient")
Status = Literal["kept", "dissolved", "differs", "failed", "skipped"]


@stored("AuditRow")
class AuditRow(NamedTuple):
    """One box at one stage. A bad row's ``detail`` says what to do.

    Example:
        >>> fxkit.AuditRow("mylib::bar", "export", "kept", "").is_ok
        True
    """

    box: str
    stage: str
    status: Status
    detail: str

    @property
    def is_ok(self) -> bool:
        """Whether the box is kept, or the stage does not concern it."""
        return self.status in ("kept", "skipped")


@stored("AuditReport")
@dataclass(frozen=True, repr=False)
class AuditReport:
    """What :func:`audit` found: a row for each box and stage. Printed, it is a table.

    Example:
        >>> print(fxkit.AuditReport([fxkit.AuditRow("mylib::bar", "fx", "kept", "")]))
        box         fx
        mylib::bar  kept
    """

    rows: list[AuditRow]

    @property
    def ok(self) -> bool:
        """Whether every row is kept or skipped."""
        return all(row.is_ok for row in self.rows)

    def _grid(self) -> list[list[str]]:
        """The table: a line of headings, then each box with its statuses."""
        stages = [stage for stage in STAGES if any(row.stage == stage for row in self.rows)]
        found = {(row.box, row.stage): row.status for row in self.rows}
        boxes = dict.fromkeys(row.box for row in self.rows)
        lines = [[box, *(found.get((box, stage), "") for stage in stages)] for box in boxes]
        return [["box", *stages], *lines]

    def _notes(self) -> list[tuple[str, str]]:
        """Each detail once, after the boxes and stages that it is about."""
        about: dict[str, list[AuditRow]] = {}
        for row in self.rows:
            # Most boxes have no registered backward, which needs no note.
            if row.detail and (row.status, row.stage) != ("skipped", "gradient"):
                about.setdefault(row.detail, []).append(row)

        notes = []
        for detail, rows in about.items():
            boxes = ", ".join(dict.fromkeys(row.box for row in rows))
            stages = ", ".join(dict.fromkeys(row.stage for row in rows))
            notes.append((f"{boxes} ({stages})", detail))
        return notes

    def __repr__(self) -> str:
        if not self.rows:
            return "The model called no box. Make one with fxkit.wrap or a Registry."
        grid = self._grid()
        widths = [max(map(len, column)) for column in zip(*grid, strict=True)]
        lines = ["  ".join(map(str.ljust, cells, widths)).rstrip() for cells in grid]
        for heading, detail in self._notes():
            wrapped = (textwrap.fill(line, 96) for line in detail.splitlines())
            lines += ["", f"{heading}:", textwrap.indent("\n".join(wrapped), "    ")]
        return "\n".join(lines)


# The stages of an audit. Each captures the model in one way, runs that, and says what it kept.


#: A row's status and its detail.
Verdict = tuple[Status, str]
_FOR_FX_ONLY = (
    "Only torch.fx keeps it whole. Use fxkit.wrap in place of torch.fx.wrap, or pass the traced "
    "module through fxkit.lower."
)
_MISSING = (
    "It is in no graph of this stage: its result is unused, or it ran eagerly at a graph break. "
    "fxkit.stitch shows the breaks and their reasons."
)
_DIFFERS = (
    "If a body has outside state, declare its box with effects=True. "
    "To find the box at fault, audit a smaller part of the model."
)


@dataclass
class _StageReport:
    """What one stage has found."""

    #: The names of the boxes that are nodes.
    kept: set[str]
    #: How the model's results differ from eager's, if they do.
    difference: str = ""
    #: The boxes that the stage does not concern, with the reason.
    skipped: dict[str, str] = field(default_factory=dict)
    #: The detail for the boxes that are kept.
    remark: str = ""

    def verdict(self, name: str, call: FirstCall) -> Verdict:
        if name in self.kept and self.difference:
            return "differs", f"{self.difference[0].upper()}{self.difference[1:]}. {_DIFFERS}"
        if name in self.kept:
            return "kept", self.remark
        if name in self.skipped:
            return "skipped", self.skipped[name]
        return "dissolved", _FOR_FX_ONLY if call.is_for_fx_only else _MISSING


class _Compiled(NamedTuple):
    """A step through ``torch.compile``, and the boxes in its two kinds of graph."""

    outcome: Outcome
    forward: set[str]
    backward: set[str]


class Stages:
    """Runs a model eagerly when it is made, and through one stage for each call of ``verdicts``."""

    def __init__(self, trial: Subject) -> None:
        self._trial, self._model = trial, trial.model
        self._watcher = BoxWatcher(trial.model)
        with explaining(
            FxkitError, "The model fails in eager mode, so there is nothing to compare with"
        ):
            self._eager = trial.run(self._watcher.call_model, backward=True)
        self._is_random = trial.has_drawn
        #: The boxes that the model calls, by name.
        self.called = self._watcher.called

    def verdicts(self, stage: str) -> dict[str, Verdict]:
        """The verdict of one stage on each box."""
        if stage == "kernel":
            return {name: _kernel(call) for name, call in self.called.items() if call.box.kernels}
        if stage == "gradient":
            return {name: self._gradient(call) for name, call in self.called.items()}
        try:
            findings: _StageReport = getattr(self, f"_{stage}")()
        except Exception as error:  # It becomes the rows' reason.
            return dict.fromkeys(self.called, ("failed", _reason(error)))
        return {name: findings.verdict(name, call) for name, call in self.called.items()}

    def _fx(self) -> _StageReport:
        leaves = [target for target in self._watcher.for_fx_only if isinstance(target, nn.Module)]
        traced = self._trial.capture(lambda *call: trace(*call, leaves=leaves))
        kept = _boxes_in([traced])
        for node in all_nodes(traced):
            if box_of(node) is None and is_selected(node, OPAQUE):
                target = fetch_target(node) if node.op == "call_module" else node.target
                kept.add(derived_name(target))
        return _StageReport(
            kept, first_difference(self._eager, self._trial.run(traced, backward=True))
        )

    def _forward(self) -> _StageReport:
        step = self._step_through_aot
        return _StageReport(step.forward, first_difference(self._eager, step.outcome, "result"))

    def _backward(self) -> _StageReport:
        step = self._step_through_aot
        why = "No gradient flows through its operator in this example."
        difference = first_difference(self._eager, step.outcome, "the gradient")
        return _StageReport(step.backward, difference, dict.fromkeys(step.forward, why))

    @functools.cached_property
    def _step_through_aot(self) -> _Compiled:
        """One compilation serves two stages."""
        return self._compile(inductor=False)

    def _inductor(self) -> _StageReport:
        step = self._compile(inductor=True)
        return _StageReport(step.forward, first_difference(self._eager, step.outcome))

    def _compile(self, *, inductor: bool) -> _Compiled:
        forward: list[fx.GraphModule] = []
        backward: list[fx.GraphModule] = []

        def note(graph: fx.GraphModule, is_backward: bool) -> None:
            (backward if is_backward else forward).append(graph)

        def call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return model(*args, **kwargs)

        # Dynamo caches by code object, so one of its own keeps this compilation apart from others.
        function = types.FunctionType(call.__code__.replace(), globals())
        backend = backends.watched_backend(note, inductor=inductor)
        compiled = torch.compile(function, backend=backend, dynamic=False)
        with backends.eager_randomness():
            outcome = self._trial.run(
                lambda *args, **kwargs: compiled(self._model, args, kwargs),
                backward=True,
                is_compiled=True,
            )
        return _Compiled(outcome, _boxes_in(forward), _boxes_in(backward))

    def _export(self) -> _StageReport:
        program = self._trial.capture(torch.export.export)
        outcome = self._trial.run(program.module(), backward=False)
        return _StageReport(
            _boxes_in([program.graph_module]), first_difference(self._eager, outcome)
        )

    def _onnx(self) -> _StageReport:
        try:
            require_extra()
        except FxkitError as error:
            return _StageReport(set(), skipped=dict.fromkeys(self.called, str(error)))
        import onnx_ir

        from fxkit._onnx.capture import BOX_KEY

        program = self._trial.capture(
            lambda model, args, kwargs: to_onnx(model, args, kwargs=kwargs)
        )
        functions = list(program.model.functions.values())
        nodes = [
            node
            for graph in (program.model.graph, *functions)
            for node in onnx_ir.traversal.RecursiveGraphIterator(graph)
        ]
        findings = _StageReport({node.metadata_props.get(BOX_KEY, "") for node in nodes})
        resultless = [name for name, call in self.called.items() if call.returns_no_tensor]
        findings.skipped = dict.fromkeys(resultless, "ONNX cannot hold a call with no result.")
        known_domains = {"", "ai.onnx", *(function.domain for function in functions)}
        if self._is_random:
            findings.remark = "It was not compared with eager, because the model is random."
        elif any(node.domain not in known_domains for node in nodes):
            findings.remark = "It was not compared with eager, because the file has custom nodes."
        elif importlib.util.find_spec("onnxruntime") is None:
            findings.remark = "It was not compared with eager. Install onnxruntime for that."
        else:
            args, kwargs = tree_map_only(Tensor, torch.detach, self._trial.copy_of_example())
            findings.difference = first_difference(
                self._eager, results_of(program(*args, **kwargs))
            )
        return findings

    def _gradient(self, call: FirstCall) -> Verdict:
        if call.box.backward is None:
            return "skipped", "Its backward is derived from its body, so there is none to check."
        if call.box.effects:
            return "skipped", "Finite differences would repeat its effects."
        try:
            wrong = wrong_gradient(call)
        except CannotCheck as reason:
            return "skipped", str(reason)
        except Exception as error:  # It becomes the row's reason.
            return "failed", _reason(error)
        return ("differs", wrong) if wrong else ("kept", "")


def _boxes_in(modules: Iterable[nn.Module]) -> set[str]:
    return {box.name for node in all_nodes(*modules) if (box := box_of(node))}


def _reason(error: Exception) -> str:
    """The text for a failed stage. fxkit's own errors name their fix, and the others get a line."""
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, FxkitError):
        cause = cause.__cause__ or cause.__context__
    if cause is not None:
        return str(cause).partition("\n\nfrom user code")[0]
    message = " ".join(str(error).strip().splitlines()[:3])
    return (
        f"{type(error).__name__}: {message}\n{user_line(error)}\nIf this stage cannot trace that "
        "line, put it in a box with fxkit.wrap."
    )


def _kernel(call: FirstCall) -> Verdict:
    why = why_not_the_body(call.box, call.args, call.kwargs, backward=False)
    return ("differs", f"{why[0].upper()}{why[1:]}") if why else ("kept", "")
