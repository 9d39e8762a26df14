import copy
import sys

import numpy as np
import pytest
import torch
from common import Calls
from torch import fx, nn
from torch.testing import assert_close

import fxkit


@fxkit.wrap
def swish(x):
    return x * x.sigmoid()


@fx.wrap
def wrapped_by_torch(x):
    return x * x.sin()


def model_with(function):
    return nn.Sequential(nn.Linear(4, 4), Calls(function))


def statuses(report, box):
    return {row.stage: row.status for row in report.rows if box in row.box}


def test_a_box_is_kept_everywhere_and_pytorchs_wrap_is_seen_to_dissolve():
    report = fxkit.audit(model_with(lambda x: wrapped_by_torch(swish(x))), (torch.randn(2, 4),))
    stages = ["fx", "forward", "backward", "inductor", "export", "onnx"]
    assert statuses(report, "swish") == dict.fromkeys(stages, "kept") | {"gradient": "skipped"}
    theirs = statuses(report, "wrapped_by_torch")
    assert [theirs[stage] for stage in stages] == ["kept", *["dissolved"] * 5]
    assert not report.ok and "Use fxkit.wrap" in str(report)


def test_a_lowered_model_in_training_is_left_unchanged():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()))
    x = torch.randn(5, 4)
    lowered = fxkit.lower(fxkit.trace(model, (x,), leaves="0"))
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    report = fxkit.audit(lowered, (x,))
    assert [row.stage for row in report.rows if not row.is_ok] == ["onnx"], report
    assert len(report.rows) == 7 and "updates its buffer" in str(report)
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("factor", "status"), [(2, "kept"), (2.1, "differs")])
def test_a_backward_is_checked_and_a_failed_stage_stops_no_other(factor, status):
    square = fxkit.wrap(lambda x: torch.from_numpy(np.square(x.detach().numpy())))
    square.register_backward(lambda grad, x: factor * grad * x)
    report = fxkit.audit(model_with(square), (torch.randn(2, 4),))
    found = statuses(report, square.name)
    assert (found["export"], found["onnx"], found["gradient"]) == ("kept", "failed", status)
    assert "register_onnx" in str(report)


def test_a_missing_extra_is_a_row(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    report = fxkit.audit(swish, (torch.randn(2, 4),))
    assert statuses(report, "swish")["onnx"] == "skipped" and "fxkit[onnx]" in str(report)
    assert report.ok


def test_a_model_with_no_box_and_one_that_fails():
    assert "no box" in str(fxkit.audit(nn.ReLU(), (torch.ones(1),)))
    with pytest.raises(fxkit.FxkitError, match="kwargs is a dict"):
        fxkit.audit(nn.ReLU(), (torch.ones(1),), 3)
    with pytest.raises(fxkit.FxkitError, match="fails in eager"):
        fxkit.audit(nn.Linear(2, 2), (torch.ones(3),))
