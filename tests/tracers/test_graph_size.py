"""A graph has each size, each guard and each shared layer once."""

import random

import pytest
import torch
from common import calls
from torch import fx, nn
from torch.testing import assert_close

import fxkit

X = torch.ones(3, 4)


def conditions(traced):
    guards = (
        node for node in traced.graph.nodes if getattr(node.target, "__name__", "") == "guard"
    )
    return [guard.args[0].target.__name__ for guard in guards if guard.args[1] == "bool"]


class Layer(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        rows, _ = x.shape
        return x + self.inner(x).relu() / rows if rows > 1 else x


def test_each_layer_reads_and_guards_a_size_once():
    traced = fxkit.trace(model := nn.Sequential(Layer(), Layer(), Layer()), (X,))
    assert calls(traced).count("size") == 3 and "getitem" not in calls(traced)
    assert conditions(traced) == ["gt"] * 3
    assert_close(traced(X.repeat(2, 1)), model(X.repeat(2, 1)))
    with pytest.raises(fxkit.GuardError):
        traced(X[:1])


def test_a_guard_that_repeats_is_left_out():
    def model(x):
        return sum(x if len(x) > 2 else -x for _ in range(3))

    assert conditions(fxkit.trace(model, (X,))) == ["gt"]


STEPS = [
    lambda h, y: h.transpose(0, -1),
    lambda h, y: h.permute(1, 2, 0),
    lambda h, y: h.reshape(h.shape[1], -1, h.shape[0]),
    lambda h, y: h[:, :1].expand(-1, 2, h.size(2)),
    lambda h, y: h.sum(0, keepdim=True) * y,
    lambda h, y: torch.ones(1, 1, 1) + h.softmax(-1),
    lambda h, y: torch.cat([h, h], 1).float(),
    lambda h, y: h.clone().transpose_(0, 1),
    lambda h, y: torch.max(h, h.sum()) + torch.where(h > 0, h, 0.5),
]


@pytest.mark.parametrize("seed", range(30))
def test_sizes_are_those_of_eager_after_random_steps(seed):
    steps = random.Random(seed).choices(STEPS, k=5)

    def model(h, y):
        sizes = [*h.shape, *y.shape]
        for step in steps:
            h = step(h, y)
            sizes += [*h.shape, h.size(-1)]
        return sizes

    traced = fxkit.trace(model, (torch.ones(2, 2, 2), torch.ones(2, 1, 1)))
    for shape, rows in ((3, 4, 5), 6), ((1, 1, 7), 1):
        args = torch.ones(shape), torch.ones(rows, 1, 1)
        assert list(traced(*args)) == model(*args)


def layers_called(traced):
    graphs = [part.graph for part in traced.modules() if isinstance(part, fx.GraphModule)]
    return sorted(node.target for graph in graphs for node in graph.find_nodes(op="call_module"))


class Masked(nn.ModuleList):
    def forward(self, x, mask=None):
        for layer in self:
            x = layer(x) if mask is None else layer(x) * mask
        return x


def test_paths_that_part_at_an_argument_share_every_layer():
    model, mask = Masked(nn.Linear(4, 4) for _ in range(3)), torch.rand(4)
    traced = fxkit.trace(model, (X,), more_examples=[((X, mask), {})])
    assert layers_called(traced) == ["0", "1", "2"]
    compiled = torch.compile(traced, backend="aot_eager", fullgraph=True)
    for args in (-X,), (-X, mask):
        for module in traced, compiled, torch.export.export(traced, args).module():
            assert_close(module(*args), model(*args))


class Twice(nn.Sequential):
    def forward(self, x, flag):
        is_set = bool(flag)
        if self.clears:
            flag.fill_(False)
        h = super().forward(x.sin() if is_set else x.cos())
        return h.exp() if is_set else h * 2


@pytest.mark.parametrize("clears", [False, True])
def test_paths_that_part_at_a_value_share_the_layers_between_their_forks(clears):
    model = Twice(nn.Linear(4, 4), nn.Linear(4, 4))
    model.clears, flag = clears, torch.tensor
    traced = fxkit.trace(model, (X, flag(True)), more_examples=[((X, flag(False)), {})])
    assert layers_called(traced) == ["0", "1"]
    exported = [] if clears else [torch.export.export(traced, (X, flag(True))).module()]
    for value in True, False:
        for module in (traced, *exported):
            assert_close(module(-X, flag(value)), model(-X, flag(value)))
