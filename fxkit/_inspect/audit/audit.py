"""The stages of an audit."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.marks import box_of
from fxkit._boxes.names import derived_name
from fxkit._compat.dispatch import tree_map_only
from fxkit._errors import FxkitError, checked_args, user_line
from fxkit._graph.tags import OPAQUE
from fxkit._inspect.audit.calls import Called, Watcher
from fxkit._inspect.audit.gradient import wrong_gradient
from fxkit._inspect.audit.report import STAGES, AuditReport, AuditRow, Status
from fxkit._inspect.audit.trial import Outcome, Trial, difference, tensors_in
from fxkit._lowering.calls import is_selected
from fxkit._objects.isolation import RandomState
from fxkit._onnx import BOX_KEY, require_extra, to_onnx
from fxkit._tracers import trace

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


def audit(
    model: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any] | None = None
) -> AuditReport:
    """Run every stage, and report where each box is kept and whether the result equals eager's.

    It also covers the functions of ``torch.fx.wrap``, which dissolve after the first stage, and
    checks each registered backward numerically. A stage that fails is a row, and the others still
    run. The model is left unchanged, but a box with effects does run in each stage.

    Example:
        >>> model = nn.Sequential(nn.Linear(2, 2), fxkit.wrap(nn.Tanh(), name="docs::tanh"))
        >>> print(fxkit.audit(model, (torch.ones(3, 2),)))
        box         fx    forward  backward  inductor  export  onnx  gradient
        docs::tanh  kept  kept     kept      kept      kept    kept  skipped
    """
    if not callable(model):
        raise FxkitError(f"audit takes a module or a function, not a {type(model).__name__}.")
    stages = _Stages(Trial(model, checked_args(args), kwargs or {}))
    rows: dict[tuple[str, str], AuditRow] = {}
    with _progress() as show:
        for stage in STAGES if stages.called else ():
            show(stage)
            for name, (status, detail) in stages.verdicts(stage).items():
                rows[name, stage] = AuditRow(name, stage, status, detail)
    return AuditReport([rows[name, stage] for name in stages.called for stage in STAGES])


@contextlib.contextmanager
def _progress() -> Iterator[Callable[[str], None]]:
    def show(text: str) -> None:
        if sys.stderr.isatty():
            print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)

    try:
        yield lambda stage: show(f"audit: {stage} ({STAGES.index(stage) + 1} of {len(STAGES)})")
    finally:
        show("")


@dataclass
class _Found:
    """The boxes that one stage kept, how its result differs, and the boxes it does not concern."""

    kept: set[str]
    difference: str = ""
    skipped: dict[str, str] = field(default_factory=dict)
    remark: str = ""


class _Stages:
    def __init__(self, trial: Trial) -> None:
        self._trial, self._model = trial, trial.model
        self._watcher = watcher = Watcher(trial.model)
        self._compiled: tuple[Outcome, set[str], set[str]] | Exception | None = None

        def watched(*args: Any, **kwargs: Any) -> Any:
            generators = RandomState()
            with watcher.watching():
                result = trial.model(*args, **kwargs)
            self._is_random = generators.torch_moved()
            return result

        try:
            self._eager = trial.run(watched, backward=True)
        except Exception as error:
            raise FxkitError(
                f"The model fails in eager mode, so there is nothing to compare with: "
                f"{type(error).__name__}: {error}\n{user_line(error)}"
            ) from error
        self.called = watcher.called

    def verdicts(self, stage: str) -> dict[str, tuple[Status, str]]:
        if stage == "gradient":
            return {name: self._gradient(called) for name, called in self.called.items()}
        try:
            found: _Found = getattr(self, f"_{stage}")()
        except Exception as error:  # It becomes the row's reason.
            return dict.fromkeys(self.called, ("failed", _reason(error)))

        def verdict(name: str, called: Called) -> tuple[Status, str]:
            if name in found.kept and found.difference:
                return "differs", f"{found.difference[0].upper()}{found.difference[1:]}. {_DIFFERS}"
            if name in found.kept:
                return "kept", found.remark
            if name in found.skipped:
                return "skipped", found.skipped[name]
            return "dissolved", _FOR_FX_ONLY if called.is_for_fx_only else _MISSING

        return {name: verdict(name, called) for name, called in self.called.items()}

    def _fx(self) -> _Found:
        with self._trial.isolated() as (args, kwargs):
            leaves = [one for one in self._watcher.for_fx_only if isinstance(one, nn.Module)]
            traced = trace(self._model, args, kwargs, leaves=leaves)
        kept = _boxes_in([traced])
        for node in _nodes([traced]):
            if box_of(node) is None and is_selected(node, OPAQUE):
                is_leaf = node.op == "call_module"
                owner: Any = node.graph.owning_module
                kept.add(derived_name(owner.get_submodule(node.target) if is_leaf else node.target))
        return _Found(kept, difference(self._eager, self._trial.run(traced, backward=True)))

    def _forward(self) -> _Found:
        outcome, forward, _ = self._through_aot()
        return _Found(forward, difference(self._eager, outcome, "result"))

    def _backward(self) -> _Found:
        outcome, forward, backward = self._through_aot()
        why = "No gradient flows through its operator in this example."
        skipped = dict.fromkeys(forward, why)
        return _Found(backward, difference(self._eager, outcome, "gradient"), skipped)

    def _through_aot(self) -> tuple[Outcome, set[str], set[str]]:
        if self._compiled is None:
            try:
                self._compiled = self._compile(inductor=False)
            except Exception as error:  # Two stages report it.
                self._compiled = error
        if isinstance(self._compiled, Exception):
            raise self._compiled
        return self._compiled

    def _inductor(self) -> _Found:
        outcome, forward, _ = self._compile(inductor=True)
        return _Found(forward, difference(self._eager, outcome))

    def _compile(self, *, inductor: bool) -> tuple[Outcome, set[str], set[str]]:
        from fxkit._compat.aot import backends as aot

        graphs: dict[bool, list[fx.GraphModule]] = {False: [], True: []}
        backend = aot.watched_backend(
            lambda m, backward: graphs[backward].append(m), inductor=inductor
        )

        def call(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return model(*args, **kwargs)

        # Code of its own keeps this compilation apart from every other.
        own = types.FunctionType(call.__code__.replace(), globals())
        compiled = torch.compile(own, backend=backend, dynamic=False)
        with aot.eager_randomness():
            outcome = self._trial.run(lambda *a, **k: compiled(self._model, a, k), backward=True)
        return outcome, _boxes_in(graphs[False]), _boxes_in(graphs[True])

    def _export(self) -> _Found:
        with self._trial.isolated() as (args, kwargs):
            program = torch.export.export(self._model, args, kwargs)
        outcome = self._trial.run(program.module(), backward=False)
        return _Found(_boxes_in([program.graph_module]), difference(self._eager, outcome))

    def _onnx(self) -> _Found:
        try:
            require_extra()
        except FxkitError as error:
            return _Found(set(), skipped=dict.fromkeys(self.called, str(error)))
        import onnx_ir

        with self._trial.isolated() as (args, kwargs):
            program = to_onnx(self._model, args, kwargs=kwargs)
        graphs = (program.model.graph, *program.model.functions.values())
        nodes = [n for graph in graphs for n in onnx_ir.traversal.RecursiveGraphIterator(graph)]
        found = _Found({node.metadata_props.get(BOX_KEY, "") for node in nodes})
        effects = [name for name, called in self.called.items() if called.returns_no_tensor]
        found.skipped = dict.fromkeys(effects, "ONNX cannot hold a call with no result.")
        known = {"", "ai.onnx", *(function.domain for function in program.model.functions.values())}
        if self._is_random:
            found.remark = "It was not compared with eager, because the model is random."
        elif any(node.domain not in known for node in nodes):
            found.remark = "It was not compared with eager, because the file has custom nodes."
        elif importlib.util.find_spec("onnxruntime") is None:
            found.remark = "It was not compared with eager. Install onnxruntime for that."
        else:
            with self._trial.isolated() as (args, kwargs):
                detached = tree_map_only(torch.Tensor, torch.detach, (args, kwargs))
                results = tensors_in(program(*detached[0], **detached[1]))
            outcome: Outcome = {f"result {i}": one for i, one in enumerate(results)}
            found.difference = difference(self._eager, outcome)
        return found

    def _gradient(self, called: Called) -> tuple[Status, str]:
        if called.box.backward is None:
            return "skipped", "Its backward is derived from its body, so there is none to check."
        if called.box.effects:
            return "skipped", "Finite differences would repeat its effects."
        try:
            with self._trial.isolated():
                wrong = wrong_gradient(called)
        except Exception as error:  # It becomes the row's reason.
            return "failed", _reason(error)
        return ("differs", wrong) if wrong else ("kept", "")


def _nodes(modules: Iterable[nn.Module]) -> Iterator[fx.Node]:
    parts = (part for module in modules for part in module.modules())
    return (node for part in parts if isinstance(part, fx.GraphModule) for node in part.graph.nodes)


def _boxes_in(modules: Iterable[nn.Module]) -> set[str]:
    return {box.name for node in _nodes(modules) if (box := box_of(node))}


def _reason(error: Exception) -> str:
    """fxkit's own errors name their fix. For the others, say where to look."""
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
