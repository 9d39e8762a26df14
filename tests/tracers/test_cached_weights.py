"""A model that caches what it computes from a weight goes on with the old values."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit

X = torch.randn(2, 3)


class Cached(nn.Module):
    def __init__(self, fill):
        super().__init__()
        self.weight, self.linear = nn.Parameter(torch.randn(3, 3)), nn.Linear(3, 3)
        self.fill, self.cache = fill, None

    def forward(self, x):
        if self.cache is None:
            self.cache = self.fill(self, x)
        return (x @ self.weight @ self.cache).relu().sum()


class ByLength(Cached):
    def __init__(self):
        super().__init__(None)
        self.cache = {}

    def forward(self, x):
        return x @ self.cache.setdefault(len(x), self.weight * 2)


class ForInference(Cached):
    def train(self, mode=True):
        self.cache = None
        return super().train(mode)

    def forward(self, x):
        return x @ self.weight if self.training else super().forward(x)


def step(*models):
    with torch.no_grad():
        for parameter in (p for model in models for p in model.parameters()):
            parameter.add_(1)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Cached(lambda m, x: m.weight * 2),
        lambda: Cached(lambda m, x: m.weight.T.contiguous()),
        lambda: Cached(lambda m, x: torch.eye(3) * m.weight.sum().item()),
        lambda: Cached(lambda m, x: m.linear(torch.eye(3))),
        ByLength,
    ],
)
@pytest.mark.parametrize("example", [(X,), None])
def test_a_changed_weight_is_refused(make, example):
    model = make()
    eager = copy.deepcopy(model)
    with pytest.raises(fxkit.FxkitError, match="cache|one node"):
        traced = fxkit.trace(model, example) if example else fxkit.trace(model)
        for _ in range(2):
            assert_close(traced(X), eager(X))
            step(model, eager)


def test_a_graph_that_is_made_of_another_keeps_the_check():
    model = Cached(lambda m, x: m.weight * 2)
    lowered = fxkit.lower(fxkit.trace(model, (X,)))
    model(X)
    step(model)
    with pytest.raises(fxkit.GuardError, match="cache from weight"):
        lowered(X)


@pytest.mark.parametrize(
    "fill",
    [
        lambda m, x: torch.eye(3, device=m.weight.device, dtype=m.weight.dtype),
        lambda m, x: torch.eye(m.weight.shape[0]).to(m.weight),
        lambda m, x: m.weight.new_ones(3, 3) + torch.ones_like(m.weight),
    ],
)
def test_a_weight_that_gives_only_its_kind_may_change(fill):
    model = Cached(fill)
    traced = fxkit.trace(model, (X,))
    for _ in range(2):
        assert_close(traced(X), model(X))
        step(model)


def test_a_cache_that_train_empties_allows_training_between_evaluations():
    model = ForInference(lambda m, x: m.weight * 2).eval()
    eager, traced = copy.deepcopy(model), fxkit.trace(model, (X,))
    for mode in False, True, False, True:
        traced.train(mode), eager.train(mode)
        for _ in range(2):
            assert_close(traced(X), eager(X))
            step(*[model, eager] * mode)
    traced.eval()(X)
    step(model)
    with pytest.raises(fxkit.GuardError, match="cache from weight"):
        traced(X)


def test_training_graphs_refuse_it():
    model = Cached(lambda m, x: m.weight * 2)
    with pytest.raises(fxkit.TraceError, match="cache of weight"):
        fxkit.aot_graphs(model, (X,))


def test_a_patch_leaves_such_a_module_to_its_own_code():
    model = nn.Sequential(Cached(lambda m, x: m.weight * 2), nn.ReLU())
    eager = copy.deepcopy(model)
    with fxkit.patch(model, fxkit.wrap(lambda x: x.relu()), (X,)), torch.no_grad():
        for _ in range(2):
            assert_close(model(X), eager(X))
            step(model, eager)
