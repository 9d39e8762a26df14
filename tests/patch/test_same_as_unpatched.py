"""A patched module does what its own code does, also where a variant stops fitting."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit

X, LONGER = torch.randn(3, 4), torch.randn(6, 4)
GAIN, OFFSETS = 2.0, {}
swiglu = fxkit.wrap(lambda gate, up: nn.functional.silu(gate) * up, name="unpatched::swiglu")


def glu(a, b):
    return a * a.sigmoid() * b


class Counts(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class BranchesLate(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.child = child

    def forward(self, x):
        h = self.child(self.child(x))
        if h.shape[0] > 4:
            h = h - 1
        return h * h.sigmoid() * x


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    "make", [Counts, nn.Dropout, lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))]
)
def test_a_child_runs_once_when_a_later_branch_goes_the_other_way(make, is_compiled):
    model, calls = BranchesLate(make()), []
    eager = copy.deepcopy(model)
    assert fxkit.patch(model, swiglu, (X,)).counts == {"unpatched::swiglu": 1}
    run = torch.compile(model, backend="eager") if is_compiled else model
    for x in X, LONGER, X, LONGER:
        torch.manual_seed(0)
        result = run(x)
        torch.manual_seed(0)
        assert_close(result, eager(x))
    model.child.register_forward_hook(lambda *call: calls.append(1))
    model(X), model(LONGER)
    assert len(calls) == 4


def test_a_graph_break_in_a_child_is_no_error():
    class Breaks(Counts):
        def forward(self, x):
            torch._dynamo.graph_break()
            return super().forward(x)

    model = BranchesLate(Breaks())
    eager = copy.deepcopy(model)
    assert fxkit.patch(model, swiglu, (X,)).counts == {"unpatched::swiglu": 1}
    run = torch.compile(model, backend="eager")
    for x in X, LONGER, X, LONGER:
        assert_close(run(x), eager(x))


def test_a_module_that_draws_before_a_branch_is_left_alone():
    class Noisy(nn.Module):
        def forward(self, x):
            h = x + torch.randn_like(x)
            h = h - 1 if h.shape[0] > 4 else h
            return h * h.sigmoid() * x

    with pytest.raises(fxkit.FxkitError, match="Nothing in this call"):
        fxkit.patch(Noisy(), swiglu, (X,))


def test_a_changed_global_reaches_a_compiled_forward(monkeypatch):
    class Scaled(nn.Module):
        def forward(self, x):
            return glu(x, x + 1) * GAIN

    model = Scaled()
    fxkit.patch(model, swiglu, (X,))
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    assert_close(compiled(X), Scaled()(X))
    monkeypatch.setitem(globals(), "GAIN", 5.0)
    assert_close(compiled(X), Scaled()(X))


def test_a_function_stays_itself():
    class Asks(nn.Module):
        def __init__(self):
            super().__init__()
            self.act = glu

        def forward(self, x):
            return glu(x, x + 1) * (2 if self.act is glu else 1)

    model = Asks()
    fxkit.patch(model, swiglu, (X,))
    assert_close(model(X), Asks()(X))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.a = self.b = nn.Parameter(torch.randn(4))

    def forward(self, x):
        h = x * self.a
        return h * h.sigmoid() * (x + self.b)


def test_parameters_may_be_untied():
    model = Gated()
    fxkit.patch(model, swiglu, (X,))
    model.b = nn.Parameter(torch.randn(4))
    assert_close(model(X), Gated.forward(model, X))


def test_the_class_may_get_another_forward(monkeypatch):
    model = Gated()
    fxkit.patch(model, swiglu, (X,))
    monkeypatch.setattr(Gated, "forward", lambda self, x: x + 1)
    assert_close(model(X), X + 1)


def test_a_module_that_is_a_key_is_left_alone(monkeypatch):
    class LooksItselfUp(nn.Module):
        def forward(self, x):
            return x * x.sigmoid() * (x + 1) + OFFSETS.get(self, 0.0)

    monkeypatch.setitem(OFFSETS, model := LooksItselfUp(), 3.0)
    with pytest.raises(fxkit.FxkitError, match="Nothing in this call"):
        fxkit.patch(model, swiglu, (X,))
