"""A compiled or lowered box follows what changes around it, or refuses."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import fxkit

ONES = torch.ones(2)


def compiled(function, **options):
    return torch.compile(function, backend="aot_eager", fullgraph=True, **options)


def gradient(function):
    x = torch.tensor([0.3, 1.6], requires_grad=True)
    function(x).sum().backward()
    return x.grad


def test_what_only_a_backward_reads_is_guarded():
    class Reverse(torch.autograd.Function):
        strength = 1.0

        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            return -Reverse.strength * grad

    box = fxkit.wrap(lambda x: Reverse.apply(x) * 2)
    run = compiled(lambda x: box(x))
    for Reverse.strength in 1.0, 2.0, 3.0:
        assert_close(gradient(run), gradient(box))


def test_a_gradient_that_starts_after_some_steps_is_not_lost():
    now = SimpleNamespace(step=0)
    box = fxkit.wrap(lambda x: (x * 2).detach() if now.step < 3 else x * 2)
    run = compiled(lambda x: box(x) + x)
    with pytest.raises(fxkit.LoweringError, match="gradient"):
        for now.step in range(5):
            assert_close(gradient(run), gradient(lambda x: box(x) + x))


@torch.no_grad()
def test_another_compilation_gets_the_present_settings():
    class Scale(nn.Module):
        def forward(self, x):
            return x * config.scale

    config, module = SimpleNamespace(scale=2.0), fxkit.wrap(Scale())
    first, second = compiled(lambda x: module(x) + 1), compiled(lambda x: module(x) - 1)
    for config.scale, run, offset in (2.0, first, 1), (3.0, second, -1), (2.0, first, 1):
        assert_close(run(ONES), ONES * config.scale + offset)


@torch.no_grad()
def test_a_weight_requires_a_gradient_also_without_grad_mode():
    class Asks(nn.Linear):
        def forward(self, x):
            return x * (2 if self.weight.requires_grad else 3)

    module = fxkit.wrap(Asks(2, 2))
    assert_close(compiled(lambda x: module(x))(ONES), ONES * 2)


def test_the_type_of_an_unused_part_is_its_own():
    class Part:
        pass

    box, holder = fxkit.wrap(lambda x, o: x * (2 if type(o.part) is Part else 3)), Part()
    holder.part = Part()
    assert_close(compiled(lambda x: box(x, holder))(ONES), ONES * 2)


def test_a_write_to_a_view_of_a_tensor_with_gaps():
    tail = fxkit.wrap(lambda x: x[1:])

    def model(x):
        tail((h := x * 1)[:, :2]).mul_(3)
        return h

    assert_close(compiled(model, dynamic=True)(torch.ones(3, 5)), model(torch.ones(3, 5)))


@pytest.mark.parametrize("example", [(ONES,), None])
def test_a_change_between_two_lowered_boxes(example):
    make, read = fxkit.wrap(lambda x: {"h": x + 1}), fxkit.wrap(lambda found: found["h"] * 2)

    def model(x):
        found = make(x)
        found["h"] = found["h"] * 10
        return read(found)

    traced = fxkit.trace(model, example) if example else fxkit.trace(model)
    assert_close(fxkit.lower(traced, (ONES,))(ONES), model(ONES))


def test_dissolve_keeps_the_backward_of_an_inner_box():
    rounded = fxkit.wrap(lambda x: x.round())
    rounded.register_backward(lambda grad, x: grad)
    outer = fxkit.wrap(lambda x: rounded(x) * 2)
    lowered = fxkit.lower(fxkit.trace(lambda x: outer(x), (ONES,)))
    assert_close(gradient(fxkit.dissolve(lowered)), gradient(outer))
