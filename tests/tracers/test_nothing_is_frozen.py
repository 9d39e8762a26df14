"""What one example happens to show is guarded, or else stays general."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit

ONES = torch.ones(2)


@pytest.mark.parametrize("data", [[np.sqrt(2.0)], np.float64(1e9 + 1), [np.int32(3)]])
def test_a_tensor_of_numpy_scalars_has_their_dtype(data):
    def model(x):
        return x + 1, torch.tensor(data)

    assert_close(fxkit.trace(model, (ONES,))(ONES), model(ONES), rtol=0, atol=0)


@pytest.mark.parametrize(
    "model",
    [lambda x: x.new_ones(torch.Size([2]) + x.shape), lambda x: x * x.shape.count(2)],
)
def test_a_shape_that_c_code_reads_whole_has_its_length_guarded(model):
    traced = fxkit.trace(model, (ONES,))
    assert_close(traced(ONES), model(ONES))
    with pytest.raises(fxkit.GuardError):
        traced(torch.ones(2, 2))


def test_a_table_that_begins_otherwise_when_it_grows_is_no_cache():
    class Scaled(nn.Module):
        longest, table = 0, None

        def forward(self, x):
            if (n := x.shape[0]) > self.longest:
                self.longest, self.table = n, torch.arange(n) / n
            return x + self.table[:n]

    with pytest.raises(fxkit.TraceError):
        fxkit.trace(Scaled(), (ONES,))


def test_a_mix_of_modes_that_the_model_asks_for_is_guarded():
    class Frozen(nn.Module):
        def __init__(self):
            super().__init__()
            self.backbone = nn.Tanh()

        def forward(self, x):
            return self.backbone(x) * (2 if self.training and not self.backbone.training else 1)

    traced = fxkit.trace(Frozen(), (ONES,))
    traced.backbone.eval()
    with pytest.raises(fxkit.GuardError):
        traced(ONES)


def test_each_call_writes_to_a_new_array():
    def model(x):
        mask = torch.as_tensor(np.zeros(2))
        mask[x.argmax()] = 1
        return mask.clone()

    traced = fxkit.trace(model, (ONES,))
    for x in torch.eye(2):
        assert_close(traced(x), model(x))


def test_the_shape_of_a_leafs_weight_stays_live():
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(2, 4, bias=False)

        def forward(self, x):
            return self.linear(x).sum() / self.linear.weight.shape[0]

    model = Mean()
    traced = fxkit.trace(model, (ONES,))
    model.linear.weight = nn.Parameter(torch.ones(2, 2))
    assert_close(traced(ONES), model(ONES))


def writes_through_two_views(x):
    cube = torch.zeros(2, 2, 2)
    cube[x.argmax()][0][0] = x.sum()
    return x * 2 if cube.sum() > 0 else x


def catches_a_value_error(x):
    try:
        return nn.functional.batch_norm(x, None, None, training=True)
    except ValueError:
        return x


def with_a_gradient():
    x = torch.ones(2, requires_grad=True)
    x.grad = torch.ones(2)
    return x


@pytest.mark.parametrize(
    "model, example, other",
    [
        (writes_through_two_views, ONES, -ONES),
        (catches_a_value_error, torch.ones(1, 2), torch.ones(3, 2)),
        (lambda x: x * (2 if x.grad_fn is None else 3), with_a_gradient(), with_a_gradient() * 1),
        (lambda x: x * isinstance(x.squeeze().tolist(), list), torch.ones(1), ONES),
    ],
)
def test_another_path_is_not_taken_for_the_examples(model, example, other):
    with pytest.raises((fxkit.TraceError, fxkit.GuardError)):
        fxkit.trace(model, (example,))(other)


def test_a_gradient_that_was_there_is_guarded():
    weight = with_a_gradient()
    traced = fxkit.trace(lambda x: x * (2 if weight.grad is not None else 3), (ONES,))
    weight.grad = None
    with pytest.raises(fxkit.GuardError):
        traced(ONES)


def with_attributes(tensor, **attributes):
    vars(tensor).update(attributes)
    return tensor


def test_a_flag_on_an_input_is_guarded():
    traced = fxkit.trace(lambda x: x * 2 if x.on else x, (with_attributes(torch.ones(2), on=True),))
    assert_close(traced(with_attributes(torch.ones(3), on=True)), torch.full((3,), 2.0))
    with pytest.raises(fxkit.GuardError, match="was True and is now False"):
        traced(with_attributes(torch.ones(2), on=False))


def test_attributes_of_tensors_pass_into_and_out_of_a_box():
    tag = fxkit.wrap(lambda x: with_attributes(x * getattr(x, "gain", 1), rows=len(x)))

    def model(x):
        x.total = x.sum()
        hidden = x + 1
        hidden.gain, hidden.count = x.max(), x.shape[0]
        hidden = hidden.float()
        x = x * hidden.count * hidden.gain
        result = tag(hidden)
        result = x + result * result.rows
        result.kind = "scaled"
        return result

    traced, ours, theirs = (
        fxkit.trace(model, (torch.ones(2),)),
        torch.arange(4.0),
        torch.arange(4.0),
    )
    assert_close(result := traced(ours), model(theirs))
    assert result.kind == "scaled" and ours.total == theirs.total


def test_a_weight_may_be_resized_and_its_attributes_are_guarded():
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = with_attributes(nn.Parameter(torch.ones(2)), gain=2.0)

        def forward(self, x):
            return x * self.weight.gain * self.weight.sum() / self.weight.shape[0]

    model, x = Mean(), torch.ones(3)
    traced = fxkit.trace(model, (x,))
    model.weight.data = torch.arange(5.0)
    assert_close(traced(x), model(x))
    model.weight.gain = 3.0
    with pytest.raises(fxkit.GuardError, match=r"weight\.gain"):
        traced(x)
