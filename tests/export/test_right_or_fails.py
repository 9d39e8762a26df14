"""What one example does not show is in the program all the same, or the program fails on it."""

import contextlib
from types import SimpleNamespace

import onnxruntime
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import fxkit

pytestmark = pytest.mark.filterwarnings("ignore")
ONES = torch.ones(2)


def test_a_branch_on_one_of_two_equal_sizes_is_checked():
    def model(x, past):
        return x * (2 if x.shape[0] == 1 else 3) + past.sum()

    run = fxkit.export(model, (torch.randn(4), torch.randn(4)), dynamic=True).module()
    with pytest.raises(RuntimeError, match="other way at a branch"):
        run(x=torch.ones(1), past=torch.ones(5))


def test_a_branch_on_two_of_three_sizes_is_checked():
    def model(x):
        return x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x * 3

    run = fxkit.export(model, (torch.randn(2, 3, 4),), dynamic=True).module()
    with contextlib.suppress(RuntimeError):
        assert_close(run(x=torch.ones(1, 1, 4))["result"], model(torch.ones(1, 1, 4)))


def test_a_path_for_a_size_of_one_that_the_examples_values_hide():
    def model(x):
        return x if x.shape[0] == 1 else x - x.mean(0)

    run = fxkit.export(model, (torch.zeros(4),), dynamic=True).module()
    assert_close(run(x=torch.ones(1))["result"], model(torch.ones(1)))


def test_a_traced_branch_on_a_size_of_one_is_checked():
    def model(x):
        y = x * 2 if x.shape[0] == 1 else x * 3
        return y + 1 if x.sum() > 0 else y

    more = [((torch.ones(4),), {})]
    run = fxkit.export(model, (torch.zeros(4),), dynamic=True, more_examples=more).module()
    with pytest.raises(RuntimeError, match="path"):
        run(x=torch.ones(1))


def test_a_write_in_inference_mode_is_state():
    def model(x, state):
        return state.h.add_(x) * 2

    with torch.inference_mode():
        program = fxkit.export(model, (ONES, SimpleNamespace(h=torch.ones(2))))
    assert list(program.module()(x=ONES, state_h=torch.ones(2))) == ["result", "state_h_next"]


def test_a_number_that_only_a_further_example_changes_is_state():
    def model(x, state):
        if x.sum() < 0:
            state.skipped += 1
        return x * 2

    more = [((-ONES, SimpleNamespace(skipped=0)), {})]
    run = fxkit.export(model, (ONES, SimpleNamespace(skipped=0)), more_examples=more).module()
    assert run(x=-ONES, state_skipped=torch.tensor(4))["state_skipped_next"] == 5


def test_a_number_that_is_assigned_its_old_value_is_refused():
    def model(x, state):
        y, state.last = x + state.last, x.shape[0]
        return y

    with pytest.raises(fxkit.FxkitError, match=r"state\.last"):
        fxkit.export(model, (torch.ones(3), SimpleNamespace(last=3)), dynamic=True)


def test_no_result_is_lost_to_a_name_or_a_repetition():
    def model(x, h):
        pair = [h.add_(x) * 10]
        return {"h_next": x * 3, "a": pair, "b": pair}

    found = fxkit.export(model, (ONES, torch.ones(2))).module()(x=ONES, h=torch.ones(2))
    values = {name: value[0].item() for name, value in found.items()}
    assert values == {"h_next_": 3, "a_0": 20, "b_0": 20, "h_next": 2}


def test_a_derived_size():
    sizes = {"x": {0: 2 * Dim("n")}, "y": {0: Dim.AUTO}}
    args = torch.ones(6), torch.ones(5)
    program = fxkit.export(lambda x, y: x.sum() + y.sum(), args, dynamic_shapes=sizes)
    assert program.module()(x=torch.ones(8), y=torch.ones(1))["result"] == 9


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = nn.Parameter(torch.zeros(2), requires_grad=False)

    def forward(self, x):
        self.total.add_(x.sum(0))
        return x + self.total


@pytest.mark.parametrize("model", [Average(), nn.BatchNorm1d(2)])
def test_onnx_refuses_an_update_of_what_it_computes_with(model):
    with pytest.raises(fxkit.TraceError, match=r"eval\(\)"):
        fxkit.to_onnx(model, (torch.randn(3, 2),))


def test_onnx_gives_a_constant_no_name():
    class Model(nn.Module):
        def forward(self, scale, a, b):
            return {"loss": None, "logits": a * scale - b, "hidden": b + 1}

    kwargs = {"scale": 2.0, "a": ONES, "b": ONES * 5}
    graph = fxkit.to_onnx(torch.export.export(Model(), (), kwargs), (), kwargs=kwargs).model.graph
    assert [v.name for v in (*graph.inputs, *graph.outputs)] == ["a", "b", "logits", "hidden"]


def test_symbolics_tell_calls_apart_by_their_keywords():
    @fxkit.wrap
    def convert(x, as_int=False, negate=False):
        return x.long() if as_int else -x

    @convert.register_onnx
    def _(g, x, as_int, negate):
        return g.op("Cast", x, to_i=7) if as_int else g.op("Neg", x)

    x = ONES * 1.5
    program = fxkit.to_onnx(lambda x: (convert(x, as_int=True), convert(x, negate=True)), (x,))
    session = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    assert session.run(None, {"x": x.numpy()})[1].tolist() == [-1.5, -1.5]
