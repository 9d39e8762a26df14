import copy
import functools
import gc
import pickle
import types

import library
import pytest
import torch
import torch.nn.functional as F
from common import Calls, calls, gradient
from graphs import custom_ops
from stages import compiled
from torch import fx, nn
from torch.testing import assert_close

import fxkit


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return -grad


reverse = Reverse.apply


def every_parameter(a, /, b, c=2.0, *rest, d, e=(1, 2), **more):
    return a * b * c + sum(rest) * d + sum(e) + more["f"]


def decorated(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x) + 1

    return wrapper


with_closure = decorated(torch.sin)


class Tools:
    @classmethod
    def halve(cls, x):
        return x / 2


TARGETS = {
    "Reverse": (Reverse, lambda x: Reverse.apply(x).sin()),
    "Reverse alias": (reverse, lambda x: reverse(x).sin()),
    "every_parameter": (every_parameter, lambda x: every_parameter(x, x, 3.0, x, d=2, f=x)),
    "sin": (with_closure, lambda x: with_closure(x)),
    "halve": (Tools.halve, lambda x: Tools.halve(x)),
    "normalize": ("torch.nn.functional.normalize", lambda x: F.normalize(x) * x),
}


@pytest.mark.parametrize("name", TARGETS)
def test_each_kind_of_target_is_one_node_at_every_stage(name):
    target, function = TARGETS[name]
    model, x, seen, short = Calls(function), torch.randn(2, 4), [], name.split()[0]
    expected = gradient(model, x)
    with fxkit.Registry(target):
        assert_close(gradient(model, x), expected)
        assert short in calls(fx.symbolic_trace(model))
        assert_close(gradient(compiled(model, seen), x), expected)
        program = torch.export.export(model, (x,))
    assert [custom_ops(graph) for graph in seen] == [[short], [f"{short}_backward"]]
    assert_close(gradient(program.module(), x), expected)


def test_nothing_is_left_changed_even_after_an_error():
    layer = nn.Linear(2, 2)
    watched = Reverse, nn.LSTM, nn.Softsign, layer, library.clip, torch._dynamo.config

    def state():
        dicts = [dict(vars(one)) for one in watched[:-1]]
        return dicts, library.clip.__code__, reverse, watched[-1].allow_rnn

    before = state()
    with pytest.raises(ZeroDivisionError), fxkit.Registry(*watched[:-1]):
        assert state() != before
        _ = 1 / 0
    assert state() == before


def test_registries_nest_and_the_inner_one_wins():
    outer, inner = fxkit.Registry(nn.Softsign), fxkit.Registry()
    inner.add(nn.Softsign, name="nested::softsign")
    with outer:
        with inner, outer:
            pass
        with inner:
            assert fxkit.box_of(nn.Softsign()) is inner[nn.Softsign]
        assert fxkit.box_of(nn.Softsign()) is outer[nn.Softsign]
    assert fxkit.box_of(nn.Softsign()) is None


def test_an_instance_is_boxed_alone_and_its_copy_is_free():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(2)
    with fxkit.Registry(model[1]):
        assert custom_ops(torch.export.export(model, (x,)).graph_module) == ["Linear"]
        twin = copy.deepcopy(model)
    nn.init.zeros_(twin[1].weight)
    assert_close(twin(x), twin[1].bias)


@pytest.mark.parametrize("through", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
def test_a_copy_of_a_wrapped_instance_is_a_box_with_its_own_weights(through):
    layer, x = fxkit.wrap(nn.Linear(2, 2, bias=False), name="copies::dense"), torch.randn(2)
    twin = through(layer)
    nn.init.zeros_(twin.weight)
    assert not twin(x).any() and layer(x).any()
    assert custom_ops(torch.export.export(twin, (x,)).graph_module) == ["dense"]


def test_a_forward_that_was_put_on_an_instance_is_the_body():
    layer, x = nn.Linear(2, 2), torch.randn(2)
    layer.forward = types.MethodType(lambda self, x: x * self.bias, layer)
    assert_close(compiled(nn.Sequential(fxkit.wrap(layer)))(x), x * layer.bias)


def test_a_target_added_while_enabled_is_a_box_at_once():
    with fxkit.Registry() as registry:
        registry.add(library.rotate_half)
        assert calls(fx.symbolic_trace(Calls(library.rotate_half))) == ["rotate_half"]
    assert list(registry) == [library.rotate_half]
    assert "cat" in calls(fx.symbolic_trace(Calls(library.rotate_half)))


def test_a_stock_tracer_runs_the_hooks_of_a_wrapped_module_once():
    layer = fxkit.wrap(nn.Sequential(nn.Tanh()))
    layer.register_forward_hook(lambda module, args, output: output * 2)
    model, x = nn.Sequential(layer), torch.randn(2)
    traced = fx.symbolic_trace(model)
    assert_close(traced(x), model(x))
    assert_close(fxkit.lower(traced, (x,))(x), model(x))


def test_a_stock_tracer_keeps_a_box_that_has_no_traced_argument():
    noise = fxkit.wrap(lambda: torch.rand(2))
    traced = fx.symbolic_trace(lambda x: x + noise())
    assert not torch.equal(traced(torch.ones(2)), traced(torch.ones(2)))


def test_an_enabled_registry_stays_in_force_when_nobody_keeps_it():
    class Mine(nn.ReLU):
        pass

    fxkit.Registry(Mine).enable()
    gc.collect()
    assert fxkit.box_of(Mine()) is not None


def test_a_registry_reaches_a_model_that_was_compiled_before():
    class Block(nn.Sequential):
        def __init__(self):
            super().__init__(nn.Linear(3, 3), nn.Dropout(0.5))

    seen, x = [], torch.randn(2, 3)
    model = compiled(nn.Sequential(Block(), nn.Tanh()), seen)
    model(x)
    with fxkit.Registry(Block):
        model(x)
    assert custom_ops(seen[-1]) == ["Block"]


def test_a_registry_reaches_a_function_that_was_compiled_before():
    seen, x = [], torch.randn(2, 4)
    function = compiled(lambda x: library.rotate_half(x) + 1, seen)
    function(x)
    with fxkit.Registry(library.rotate_half):
        function(x)
    assert [custom_ops(graph) for graph in seen] == [[], ["rotate_half"]]


def test_a_module_class_that_is_not_ours_takes_a_kernel():
    class Norm(nn.LayerNorm):
        pass

    registry, ran = fxkit.Registry(Norm), []

    @registry[Norm].register_kernel("cpu")
    def _(module, x):
        ran.append(x.ndim)
        if x.ndim != 2:
            return NotImplemented
        return torch.layer_norm(x, (3,), module.weight, module.bias)

    model = nn.Sequential(Norm(3), nn.Tanh())
    for x in torch.randn(2, 3), torch.randn(2, 2, 3):
        expected = gradient(model, x)
        with registry:
            assert_close(gradient(compiled(model), x), expected)
    assert ran == [2, 3]
