"""What a body does besides returning fresh tensors reaches its caller, or is reported."""

import random
import types

import numpy as np
import pytest
import torch
from common import Calls, gradient
from stages import compiled
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.testing import assert_close

import fxkit

ONE = torch.ones(1)
ROUTES = pytest.mark.parametrize(
    "route",
    [compiled, lambda module: fxkit.lower(fxkit.trace(nn.Sequential(module), (ONE,)))],
    ids=["compiled", "lowered"],
)


# Views.


@pytest.mark.filterwarnings("ignore:.*only some calls")
def test_a_result_that_is_the_argument_on_one_branch_is_right_on_both():
    scrub = fxkit.wrap(lambda x: x.nan_to_num() if x.isnan().any() else x)
    function = compiled(lambda x: scrub(x) + 1)
    assert_close([function(ONE), function(ONE * torch.nan)], [ONE + 1, ONE])


def test_a_result_that_stops_being_the_argument_is_reported():
    scrub = fxkit.wrap(lambda x: x.nan_to_num() if np.isnan(x.numpy()).any() else x)
    function = compiled(lambda x: scrub(x) + 1)
    assert_close(function(ONE), ONE + 1)
    with pytest.raises(fxkit.LoweringError, match="Return a clone"):
        function(ONE * torch.nan)


def test_a_view_that_moves_is_reported():
    crop = fxkit.wrap(lambda x: x[random.randrange(99) :][:2])
    function = compiled(lambda x: crop(x) + 1)
    random.seed(0)
    with pytest.raises(fxkit.LoweringError, match="Return a clone"):
        for _ in range(3):
            function(torch.arange(100.0))


def test_an_adapter_that_starts_at_zero_is_not_taken_for_its_argument():
    class Adapter(nn.Linear):
        def forward(self, x):
            return x + super().forward(x) * 0 if self.config.is_on else x

    layer = fxkit.wrap(Adapter(1, 1))
    layer.config = types.SimpleNamespace(is_on=False)
    function = compiled(layer)
    function(ONE)
    layer.config.is_on = True
    assert_close(*(torch.autograd.grad(run(ONE), layer.weight) for run in (function, layer)))


def test_a_view_that_follows_a_config_is_planned_anew_by_a_new_capture():
    config, x = types.SimpleNamespace(token=0), torch.arange(4.0).view(2, 2)
    pool = fxkit.wrap(lambda x: x[:, config.token])
    for config.token in 0, -1:
        torch.compiler.reset()
        assert_close(compiled(lambda x: pool(x) + 1)(x), x[:, config.token] + 1)


def test_an_equal_copy_will_do_for_a_view():
    config = types.SimpleNamespace(copies=False)
    box = fxkit.wrap(lambda x: x.clone() if config.copies else x)
    function = compiled(lambda x: box(x) + 1)
    for config.copies in False, True:
        assert_close(function(ONE), ONE + 1)


def test_a_view_of_a_result_that_has_other_strides_than_its_fake():
    def body(x):
        normed = nn.functional.group_norm(x, 1)
        return normed, normed.flatten(1)

    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    assert_close(compiled(fxkit.wrap(body))(x), body(x))


# Buffers.


class Memory(nn.Module):
    def __init__(self, previous=None):
        super().__init__()
        self.register_buffer("current", torch.zeros(1))
        self.register_buffer("previous", self.current if previous is None else previous)

    def forward(self, x):
        self.previous, self.current = self.current, x * 2
        return self.previous


@ROUTES
def test_buffers_that_are_shifted_keep_their_old_values(route):
    eager, boxed = Memory(torch.zeros(1)), fxkit.wrap(Memory(torch.zeros(1)))
    function = route(boxed)
    for step in 1, 2, 3:
        assert_close(function(ONE * step), eager(ONE * step))
        assert_close(boxed.state_dict(), eager.state_dict())


@ROUTES
def test_one_tensor_as_two_buffers_is_reported(route):
    with pytest.raises(fxkit.LoweringError, match="same tensor"):
        route(fxkit.wrap(Memory()))(ONE)


# Variables.


def test_an_assignment_to_a_tensor_in_a_closure_is_reported():
    average = torch.zeros(1)

    @fxkit.wrap
    def smooth(x):
        nonlocal average
        average = (average + x) / 2
        return average + 0

    with pytest.raises(fxkit.LoweringError, match="changes average"):
        compiled(lambda x: smooth(x))(ONE)


WEIGHT, CALLS = torch.ones(1, requires_grad=True), 0


def test_a_global_is_assigned_beside_one_that_is_an_operand(monkeypatch):
    monkeypatch.setitem(globals(), "CALLS", 0)

    @fxkit.wrap
    def counted(x):
        global CALLS
        CALLS += 1
        return x * WEIGHT * CALLS

    function = compiled(lambda x: counted(x))
    assert [function(ONE).item() for _ in range(3)] == [1, 2, 3]
    assert CALLS == 3


def test_a_write_to_a_set_is_reported():
    class Sizes(nn.Module):
        def forward(self, x):
            self.seen.add(len(x))
            return x + 1

    layer = fxkit.wrap(Sizes())
    layer.seen = set()
    with pytest.raises(fxkit.LoweringError, match="a set"):
        compiled(layer)(ONE)


def test_a_hook_inside_may_close_over_a_tensor():
    shift, layer = torch.ones(1), fxkit.wrap(nn.Sequential(nn.Linear(1, 1)))
    layer[0].register_forward_hook(lambda _, __, output: output + shift)
    function = compiled(layer)
    for shift in ONE, ONE * 5:  # noqa: B007
        assert_close(function(ONE), layer(ONE))


def scale_by_keyword(module, args, kwargs, output):
    return output * (2 + len(kwargs))


def test_modules_with_the_same_hooks_share_an_operator():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1, 1)) for _ in range(2)))
    for block in model:
        block[0].register_forward_hook(scale_by_keyword, with_kwargs=True)
        block[0].register_forward_hook(scale_by_keyword, with_kwargs=True, prepend=True)
    lowered = fxkit.lower(fxkit.trace(model, (ONE,), leaves=list(model)))
    assert len({node.target for node in lowered.graph.nodes if fxkit.box_of(node)}) == 1
    assert_close(lowered(ONE), model(ONE))


# The compiled code around a box.


class Totals(nn.Module):
    def __init__(self):
        super().__init__()
        self.total = torch.zeros(())

    def forward(self, x):
        self.total = x.sum()


@pytest.mark.parametrize("is_buffer", [False, True])
def test_what_a_box_assigns_is_read_before_it_or_reported(is_buffer):
    layer = fxkit.wrap(Totals(), effects=True)
    if is_buffer:
        layer.register_buffer("total", vars(layer).pop("total"))

    def before(x):
        y = x + layer.total
        layer(x)
        return y

    def after(x):
        layer(x)
        return x + layer.total

    function = compiled(before)
    assert [function(ONE * step).item() for step in (1, 2, 3)] == [1, 3, 5]
    with pytest.raises(fxkit.LoweringError, match="`total`"):
        compiled(after)(ONE)


def test_a_list_that_a_box_and_the_code_after_it_append_to_is_reported():
    log = []

    @fxkit.wrap
    def logged(x):
        log.append("box")
        return x * 2

    def step(x):
        y = logged(x)
        log.append("caller")
        return y

    with pytest.raises(fxkit.LoweringError, match="a list"):
        compiled(step)(ONE)


# Gradients.


def test_a_stored_tensor_that_a_loss_depends_on_is_reported():
    losses = []

    @fxkit.wrap
    def experts(x):
        losses.append(x.square().sum())
        return x.sin()

    function, x = compiled(lambda x: experts(x)), ONE.clone().requires_grad_()
    assert_close(gradient(function, x), x.cos())
    with pytest.raises(fxkit.LoweringError, match="Return that tensor"):
        (function(x).sum() + losses[-1]).backward()


def test_cached_parametrizations_get_their_gradients():
    layer = fxkit.wrap(parametrizations.weight_norm(nn.Linear(2, 2)))
    found = []
    for function in layer, compiled(layer):
        with parametrize.cached():
            y = function(function(torch.ones(2, requires_grad=True)).tanh()) @ layer.weight
        found.append(torch.autograd.grad(y.sum(), list(layer.parameters())))
    assert_close(*found)


def test_an_attribute_of_a_parameter_is_seen_in_training():
    class Scaled(nn.Linear):
        def forward(self, x):
            return super().forward(x) * getattr(self.weight, "scale", 1.0)

    layer = fxkit.wrap(Scaled(1, 1))
    layer.weight.scale = 0.25
    assert_close(gradient(compiled(layer), ONE), gradient(layer, ONE))


def test_a_recomputed_body_that_starts_to_draw_repeats_its_draws():
    config = types.SimpleNamespace(rate=0.0)
    drop = fxkit.wrap(lambda x: nn.functional.dropout(x.sin(), config.rate), recompute=True)
    function = compiled(lambda x: drop(x))
    assert_close(gradient(function, ONE), ONE.cos())
    config.rate = 0.5
    x, found = torch.ones(64), []
    for run in function, drop:
        torch.manual_seed(0)
        found.append(gradient(run, x))
    assert_close(*found)


def test_the_gradients_of_a_dict_are_matched_by_key():
    product = fxkit.wrap(lambda parts: parts["x"] * parts["w"])
    product.register_backward(lambda grad, parts: {"w": grad * parts["x"], "x": grad * parts["w"]})
    assert_close(gradient(lambda x: product({"x": x, "w": 5 * ONE}), 2 * ONE), 5 * ONE)


def test_the_gradients_of_two_dicts_with_the_same_keys_stay_apart():
    product = fxkit.wrap(lambda p, q: p["a"] * q["a"] + p["b"] * q["b"])
    product.register_backward(lambda g, p, q: ({k: g * q[k] for k in p}, {k: g * p[k] for k in q}))
    weights = {"a": 2 * ONE, "b": 5 * ONE}
    assert_close(gradient(lambda x: product(weights, {"b": x, "a": ONE}), ONE), 5 * ONE)


def test_a_leaf_that_assigns_to_a_buffer_dissolves():
    model = nn.Sequential(Memory(torch.zeros(1)))
    dissolved = fxkit.dissolve(fxkit.lower(fxkit.trace(model, (ONE,), leaves=Memory)))
    assert [dissolved(ONE * step).item() for step in (1, 2, 3)] == [0, 2, 4]


def test_dissolving_a_function_in_a_program_is_refused_for_its_backward():
    class Straight(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.round())
        backward = staticmethod(lambda ctx, grad: grad)

    program = torch.export.export(Calls(fxkit.wrap(Straight.apply)), (ONE,))
    with pytest.raises(fxkit.LoweringError, match="backward"):
        fxkit.dissolve(program)
