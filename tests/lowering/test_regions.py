"""``lower(regions=True)``: a connected region of tagged nodes is one operator."""

import copy
import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from common import Calls, gradient, python
from graphs import custom_ops
from stages import compiled
from torch import fx, nn
from torch.fx.passes.utils.fuser_utils import fuse_by_partitions
from torch.testing import assert_close

import fxkit


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.up = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        return F.silu(self.gate(x)) * self.up(x)


def boxes_in(module):
    return [node for node in module.graph.nodes if fxkit.box_of(node)]


def regions_of(model, x, **options):
    return fxkit.lower(fxkit.trace(model, (x,), **options), tag="part", regions=True)


def test_equal_regions_share_an_operator_that_takes_a_kernel():
    model, x = nn.Sequential(Mlp(), Mlp(), Calls(torch.sum)), torch.randn(3, 4)
    lowered = regions_of(model, x, tags={"part": [F.silu, operator.mul]})
    first, second = boxes_in(lowered)
    assert first.target is second.target and first.target.name().startswith("fxkit_regions::part")
    assert [given.target for given in first.args] == ["0.gate", "0.up"]
    assert custom_ops(fxkit.aot_graphs(lowered, (x,)).backward) == ["part_backward"] * 2
    for module in lowered, copy.deepcopy(lowered), fxkit.dissolve(lowered):
        assert_close(gradient(module, y := torch.randn(5, 4)), gradient(model, y))
    fxkit.box_of(first).register_kernel("cpu")(lambda gate, up: torch.ones_like(gate))
    assert lowered(x) == 12


def test_the_layers_in_a_region_keep_their_parameters_modes_and_statistics():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)))
    reference, x = copy.deepcopy(model), torch.randn(5, 4)
    lowered = regions_of(model, x, tags={"part": "**"})
    assert custom_ops(lowered) == ["part"]
    for training in True, False:
        step = compiled(lowered.train(training))
        assert_close(gradient(step, x), gradient(reference.train(training), x))
        assert_close(lowered.state_dict(), reference.state_dict())


def leaves_and_comes_back(x):
    with fxkit.tag_scope("part"):
        first = x.sin() * 2
    outside = first.cumsum(0)
    with fxkit.tag_scope("part"):
        return first * outside + 1


def only_leaves(x):
    with fxkit.tag_scope("part"):
        first = x.sin()
    outside = first.cumsum(0)
    with fxkit.tag_scope("part"):
        second = first * 3
    return second + outside


def write_in_between(x):
    y = x * 1
    with fxkit.tag_scope("part"):
        first = y + 1
    y.mul_(2)
    with fxkit.tag_scope("part"):
        return first * y


def write_inside(x):
    y = x * 1
    with fxkit.tag_scope("part"):
        z = y.add_(1)
    outside = y * 2
    with fxkit.tag_scope("part"):
        z = z.exp()
    return z + outside


def draw_in_between(x):
    with fxkit.tag_scope("part"):
        first = x + torch.rand_like(x)
    noise = torch.rand_like(x)
    with fxkit.tag_scope("part"):
        first = first * x
    return first + 2 * noise


def mode_in_between(x):
    with fxkit.tag_scope("part"):
        first = x.sin()
        with torch.no_grad():
            scale = first.abs().max()
        return first / scale


def with_sizes(x):
    with fxkit.tag_scope("part"):
        y = x.view(x.shape[0] * 2, -1) * 1
        y += 1
        values, _ = y.max(-1)
    return values


@pytest.mark.parametrize("with_example", ["traced", "lowered"])
@pytest.mark.parametrize(
    ("model", "count"),
    [
        (leaves_and_comes_back, 2),
        (only_leaves, 1),
        (write_in_between, 2),
        (write_inside, 2),
        (draw_in_between, 2),
        (mode_in_between, 3),
        (with_sizes, 1),
    ],
)
def test_a_region_is_cut_only_where_one_call_would_differ(model, count, with_example):
    x = torch.randn(3, 4)
    if with_example == "traced":
        lowered = regions_of(model, x)
    else:
        lowered = fxkit.lower(fxkit.trace(model), (x,), tag="part", regions=True)
    assert custom_ops(lowered) == ["part"] * count
    found = []
    for function in lowered, model:
        torch.manual_seed(0)
        y = torch.randn(5, 4)
        found.append((function(y), gradient(function, y)))
    assert_close(*found)


def test_different_regions_of_one_tag_are_saved_and_loaded(tmp_path):
    x = torch.randn(3, 4)
    lowered = regions_of(leaves_and_comes_back, x)
    assert_close(pickle.loads(pickle.dumps(lowered))(x), lowered(x))
    fxkit.save(torch.export.export(lowered, (x,)), tmp_path / "model.pt2")
    torch.save((x, lowered(x)), tmp_path / "example.pt")
    python(
        tmp_path,
        """
        import fxkit, torch

        x, expected = torch.load("example.pt")
        torch.testing.assert_close(fxkit.load("model.pt2").module()(x), expected)
        """,
    )


def test_tagged_calls_have_plain_names():
    traced = fxkit.trace(lambda x: torch.rsqrt(F.gelu(x).pow(2) + 1), tags={"part": "**"})
    lowered = fxkit.lower(traced, (torch.ones(2),), tag="part")
    names = ["fxkit_torch::gelu", "fxkit_tensor::pow", "fxkit_operator::add", "fxkit_torch::rsqrt"]
    assert [fxkit.box_of(node).name for node in boxes_in(lowered)] == names


def test_a_region_from_pytorchs_own_fuser_can_be_a_box():
    model, x = nn.Sequential(Mlp(), Calls(torch.sum)), torch.randn(3, 4)
    traced = fx.symbolic_trace(model)
    nodes = [node for node in traced.graph.nodes if node.op.startswith("call_")]
    fused = fuse_by_partitions(traced, [dict.fromkeys(nodes[:-1])])
    fused.recompile()
    fxkit.wrap(fused.fused_0, name="regions::mlp")
    for module in fused, fxkit.lower(fused, (x,)):
        graphs = fxkit.aot_graphs(module, (x,))
        assert custom_ops(graphs.backward) == ["mlp_backward"]
        assert_close(graphs.step(x)[0], model(x))
    assert custom_ops(torch.export.export(fused, (x,)).graph_module) == ["mlp"]
