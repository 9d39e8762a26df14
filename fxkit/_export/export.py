"""``fxkit.export``: one step of a model, with its state as plain inputs and outputs."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fxkit._errors import checked_args, checked_kwargs
from fxkit._export.step import Step
from fxkit._objects.dry_run import dry_run


def export(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
    **options: Any,
) -> ExportedProgram:
    """TODO"""
    step = Step(model, checked_args(args), checked_kwargs(kwargs))
    if dynamic:
        options["dynamic_shapes"] = {
            name: dict.fromkeys(range(x.ndim), Dim.AUTO) for name, x in step.inputs.items()
        }
    inputs = {name: x.detach().clone() for name, x in step.inputs.items()}
    with dry_run(model, on_fakes=True):
        return torch.export.export(step, (), inputs, **options)
