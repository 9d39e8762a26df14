"""Features that each pass alone, combined at random and judged against eager at every stage."""

import contextlib
import random

import pytest
import stages
import torch
from case import Call, Case
from judge import judge
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxkit

pytestmark = pytest.mark.filterwarnings("ignore")


@fxkit.wrap(tags="smooth")
def wave(x):
    return x.sin() * x


@fxkit.wrap(recompute=True)
def gate(x):
    return x * x.sigmoid()


@fxkit.wrap
def noisy(x):
    return torch.dropout(x, 0.25, True)


@fxkit.wrap
def flipped(x):
    return x.t().t()


@fxkit.wrap
def accumulate(total, x):
    total.add_(x.detach().mean(0))
    return x + total.clone()


@fxkit.wrap
def rounded(x):
    return x.round()


rounded.register_backward(lambda grad, x: grad)


class Leaf(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


def in_place(model, x):
    x = x * 1
    x[:, 0] += 1
    return x


#: Those that write to state come last. Eager's checkpoint would repeat their writes.
STEPS = {
    "box": lambda model, x: wave(x),
    "recomputed box": lambda model, x: gate(x),
    "box that returns a view": lambda model, x: flipped(x) * 2,
    "box with a backward": lambda model, x: rounded(x * 3) + x,
    "leaf": lambda model, x: model.leaf(x),
    "layer": lambda model, x: model.linear(x),
    "write": in_place,
    "random box": lambda model, x: noisy(x),
    "box that writes": lambda model, x: accumulate(model.total, x),
    "boxed batch norm": lambda model, x: model.norm(x),
}
REPEATABLE = list(STEPS)[:7]
AROUND = "plain", "plain", "tagged", "checkpoint", "no_grad", "eval"


class Model(nn.Module):
    def __init__(self, program):
        super().__init__()
        self.program, self.leaf, self.linear = program, Leaf(4, 4), nn.Linear(4, 4)
        self.norm = fxkit.wrap(nn.BatchNorm1d(4))
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        x = wave(x)
        for around, name in self.program:
            step = STEPS[name]
            if around == "checkpoint":
                x = checkpoint(step, self, x, use_reentrant=False)
            elif around == "no_grad":
                with torch.no_grad():
                    constant = step(self, x)
                x = x + constant
            elif around == "eval":
                x = step(self, x) if self.training else x.cos()
            else:
                with fxkit.tag_scope("scope") if around == "tagged" else contextlib.nullcontext():
                    x = step(self, x)
            x = x.atan()
        return x


def random_program(seed):
    choose = random.Random(seed).choice
    around = [choose(AROUND) for _ in range(4)]
    return [(how, choose(REPEATABLE if how == "checkpoint" else list(STEPS))) for how in around]


def traced(case):
    return fxkit.trace(case.model, case.first.args, leaves=Leaf)


def stitched(case):
    return fxkit.stitch(case.model, case.first.args).module


CAPTURES = {
    **stages.STAGES,
    "traced": traced,
    "lowered leaves": lambda case: fxkit.lower(traced(case)),
    "stitched": stitched,
}
SEEDS = [
    (stage, 100 * number + seed)
    for number, stage in enumerate(sorted(CAPTURES))
    for seed in range(2 if stage == "inductor" else 5)
]


@pytest.mark.parametrize(("stage", "seed"), SEEDS)
def test_a_random_combination_equals_eager(stage, seed):
    program = random_program(seed)
    has_one_mode, has_one_size = stage in ("exported", "stitched"), stage == "stitched"

    def build():
        sizes = 5, 5 if has_one_size else 7
        first, second = (Call(torch.randn(rows, 4, requires_grad=True)) for rows in sizes)
        return Case(Model(program), first, second, between=None if has_one_mode else nn.Module.eval)

    assert judge(build, CAPTURES[stage]) == ("ok", ""), program


def graph_under_compile(model, x):
    seen = []
    torch.compile(model, backend=lambda module, _: seen.append(module) or module, fullgraph=True)(x)
    return seen[0]


GRAPHS = {
    "traced": lambda model, x: fxkit.trace(model, (x,)),
    "lowered": lambda model, x: fxkit.lower(fxkit.trace(model, (x,))),
    "exported": lambda model, x: torch.export.export(model, (x,)).graph_module,
    "lowered and exported": lambda model, x: GRAPHS["exported"](GRAPHS["lowered"](model, x), x),
    "compiled": graph_under_compile,
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("stage", GRAPHS)
def test_each_tag_stays_on_its_own_nodes(stage, seed):
    choose = random.Random(seed).choice
    program = [(choose(["plain", "tagged"]), choose(["box", "recomputed box"])) for _ in range(5)]
    nodes = GRAPHS[stage](Model(program), torch.randn(5, 4)).graph.nodes
    expected = [{"opaque", "smooth"}]
    for around, name in program:
        own = {"opaque", "smooth"} if name == "box" else {"opaque"}
        expected += [own | ({"scope"} if around == "tagged" else set()), set()]
    steps = [node for node in nodes if fxkit.box_of(node) or "atan" in str(node.target)]
    assert [set(fxkit.tags(node)) for node in steps] == expected
