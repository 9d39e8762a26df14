"""``fxkit.audit``: check every box of a model at every stage.

One eager run finds the boxes (``calls.py``) and gives the results to compare with (``trial.py``).
Each stage then captures and runs the model (``stages.py``), and ``report.py`` shows the verdicts.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from typing import Any

from fxkit._errors import check_model, checked_args, checked_kwargs
from fxkit._inspect.audit.report import STAGES, AuditReport, AuditRow
from fxkit._inspect.audit.stages import Stages
from fxkit._inspect.audit.trial import Trial

__all__ = ["AuditReport", "AuditRow", "audit"]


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
    stages = Stages(Trial(model, checked_args(args), checked_kwargs(kwargs)))
    if not stages.called:
        return AuditReport([])
    verdicts = {}
    try:
        for number, stage in enumerate(STAGES, start=1):
            _show_progress(f"audit: {stage} ({number} of {len(STAGES)})")
            verdicts[stage] = stages.verdicts(stage)
    finally:
        _show_progress("")
    rows = ((box, stage) for box in stages.called for stage in STAGES if box in verdicts[stage])
    return AuditReport([AuditRow(box, stage, *verdicts[stage][box]) for box, stage in rows])


def _show_progress(text: str) -> None:
    """Replace the current line of a terminal."""
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)
