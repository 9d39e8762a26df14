"""``trace``, ``aot_graphs`` and ``to_onnx`` give one answer about a model's Python state."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit


class Model(nn.Linear):
    def __init__(self, function):
        super().__init__(2, 2)
        self.function, self.kept, self.calls, self.table = function, None, 0, {}
        self.eval()

    def forward(self, x, extra):
        return self.function(self, super().forward(x), extra).sum()


def lazy_tensor(self, hidden, extra):
    if self.kept is None:
        self.kept = torch.arange(2.0)
    return hidden * self.kept


def table_by_shape(self, hidden, extra):
    if hidden.shape not in self.table:
        self.table[hidden.shape] = torch.arange(2.0)
    return hidden * self.table[hidden.shape]


@functools.lru_cache
def ramp(length):
    return torch.arange(float(length))


def cached_function(self, hidden, extra):
    return hidden * ramp(2)


def first_input(self, hidden, extra):
    if self.kept is None:
        self.kept = hidden.detach()
    return hidden * self.kept


def counter(self, hidden, extra):
    self.calls += 1
    return hidden * self.calls


def seeds(self, hidden, extra):
    torch.manual_seed(1234)
    return hidden


def fills_its_argument(self, hidden, extra):
    extra.append(hidden.detach())
    return hidden


def keeps_its_last_result(self, hidden, extra):
    self.kept = hidden.detach()
    return hidden


def through_aot(model, args):
    graphs = fxkit.aot_graphs(model, args)
    return lambda *args: graphs.step(*args)[0]


def through_onnx(model, args):
    pytest.importorskip("onnxruntime")
    program = fxkit.to_onnx(model, args)
    return lambda x, extra: program(x)[0]


CAPTURES = [fxkit.trace, through_aot, through_onnx]


def is_untouched(model):
    return (model.kept, model.calls, model.table) == (None, 0, {})


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("function", [lazy_tensor, table_by_shape, cached_function])
def test_a_cache_is_accepted(function, capture):
    model, x = Model(function), torch.randn(2)
    ramp.cache_clear()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ONNX cannot hold")
        captured = capture(model, (torch.ones(2), []))
    assert is_untouched(model)
    assert_close(captured(x, []), model(x, []))


@pytest.mark.parametrize("capture", CAPTURES)
@pytest.mark.parametrize("function", [first_input, counter])
def test_state_that_the_next_call_reads_is_refused(function, capture):
    model = Model(function)
    with pytest.raises(fxkit.TraceError, match=r"Model\.(kept|calls)"):
        capture(model, (torch.ones(2), []))
    assert is_untouched(model)


@pytest.mark.parametrize("function", [seeds, fills_its_argument, keeps_its_last_result])
def test_what_no_graph_repeats_is_refused_for_training_and_left_out_of_onnx(function):
    model, args = Model(function), (torch.ones(2), [])
    with pytest.raises(fxkit.TraceError, match="which its (graphs|capture) would not"):
        through_aot(model, args)
    with pytest.warns(UserWarning, match="ONNX cannot hold the (update|seeding)"):
        through_onnx(model, args)
    assert is_untouched(model) and not args[1]


def test_an_argument_that_is_changed_and_returned_is_an_output_in_onnx():
    def append(x, cache):
        cache["rows"] = torch.cat([cache["rows"], x])
        return cache

    pytest.importorskip("onnxruntime")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ONNX cannot hold")
        program = fxkit.to_onnx(append, (torch.ones(1), {"rows": torch.zeros(2)}))
    assert program(torch.ones(1), {"rows": torch.zeros(2)})[0].tolist() == [0, 0, 1]
