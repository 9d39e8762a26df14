"""Boxes under transforms and compilers, and when their author makes a mistake.

``test_kinds.py`` holds the kinds of body.
"""

import concurrent.futures
import types

import library
import numpy as np
import pytest
import torch
from common import Calls, calls, gradient
from graphs import custom_ops
from stages import compiled
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fxkit


def plain(x):
    return x.sin() * x.sum()


box = fxkit.wrap(plain)


def lowered():
    module = fxkit.lower(fxkit.trace(Calls(box)), (torch.randn(3),))
    assert custom_ops(module) == ["plain"]
    return module


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda y: f(y).sum())(x),
    "vmap": lambda f, x: torch.func.vmap(f)(torch.stack([x, 2 * x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x.cos(),)),
    "hessian": lambda f, x: torch.func.hessian(lambda y: f(y).sum())(x),
    "double backward": lambda f, x: torch.autograd.functional.hessian(lambda y: f(y).sum(), x),
    "inference mode": lambda f, x: torch.inference_mode()(f)(x),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_an_operator_works_under(name):
    x = torch.randn(3)
    assert_close(TRANSFORMS[name](lowered(), x), TRANSFORMS[name](plain, x))


def test_an_operator_trains_under_a_dispatch_mode():
    x = torch.randn(3)
    forward = lowered().forward  # The counter's module hooks cannot run under ``autograd.grad``.
    with FlopCounterMode(display=False):
        assert_close(gradient(forward, x), gradient(plain, x))


def test_pytorchs_opcheck_passes():
    (node,) = (n for n in lowered().graph.nodes if isinstance(n.target, torch._ops.OpOverload))
    results = torch.library.opcheck(node.target, (torch.randn(3, requires_grad=True),))
    assert set(results.values()) == {"SUCCESS"}


def test_one_compilation_serves_every_size():
    seen = []
    function = compiled(box, seen, dynamic=True)
    for size in 3, 8, 21:
        x = torch.randn(size)
        assert_close(gradient(function, x), gradient(plain, x))
    assert len(seen) == 2


def test_a_parameter_that_the_body_closes_over_gets_its_gradient():
    weight, x = nn.Parameter(torch.randn(3)), torch.randn(3)
    compiled(fxkit.wrap(lambda y: y * weight))(x).sum().backward()
    assert_close(weight.grad, x)


def test_closures_with_one_name_stay_apart():
    def scale(factor):
        return fxkit.wrap(lambda x: x * factor)

    double, triple, x = scale(2), scale(3), torch.randn(3)
    assert_close(compiled(lambda y: (double(y), triple(y)))(x), (2 * x, 3 * x))


def test_running_a_notebook_cell_again_takes_the_new_body():
    x = torch.randn(3)
    for factor in 2, 3:
        cell = {"fxkit": fxkit, "__name__": "__main__"}
        exec(f"@fxkit.wrap(name='cell::f')\ndef f(x): return x * {factor}", cell)
        assert_close(gradient(compiled(cell["f"]), x), torch.full((3,), float(factor)))


def test_effects_run_once_per_call_in_order_and_never_at_capture():
    log = []

    @fxkit.wrap(effects=True)
    def note(x, label):
        log.append(label)
        return x * 2

    note.register_fake(lambda x, label: torch.empty_like(x))

    def step(x):
        note(x, "unused")
        return note(note(x, "first").sin(), "second")

    x = torch.randn(3)
    assert_close(gradient(torch.compile(step, fullgraph=True), x), 4 * (2 * x).cos())
    assert log == ["unused", "first", "second"]


def test_a_kernel_replaces_the_forward_and_the_body_gives_the_gradient():
    ran = []
    cube = fxkit.wrap(lambda x: x**3, name="kernels::cube")

    @cube.register_kernel("cpu")
    def _(x):
        ran.append(x.shape)
        return torch.from_numpy(x.detach().numpy() ** 3)

    x = torch.randn(3)
    for function in cube, compiled(cube):
        ran.clear()
        assert_close(gradient(function, x), 3 * x**2)
        assert ran == [(3,)]


def test_a_backward_can_ask_for_the_result_and_skip_an_argument():
    power = fxkit.wrap(lambda x, y, base=2.0: torch.from_numpy(base ** x.detach().numpy()) + y)
    power.register_backward(lambda g, x, y, base=2.0, *, output: (g * (output - y), None))
    x = torch.randn(3)
    assert_close(gradient(compiled(lambda x: power(x, torch.ones(3), base=3.0)), x), 3**x)


def test_a_wrapped_module_class_keeps_its_state_dict():
    @fxkit.wrap
    class Gate(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear = nn.Linear(3, 3)

        def forward(self, x):
            return x * self.linear(x).sigmoid()

    model, seen, x = nn.Sequential(Gate(), nn.Tanh()), [], torch.randn(2, 3)
    assert list(model.state_dict()) == ["0.linear.weight", "0.linear.bias"]
    assert calls(fx.symbolic_trace(model)) == ["0", "1"]
    assert_close(gradient(compiled(model, seen), x), gradient(model, x))
    assert [custom_ops(graph) for graph in seen] == [["Gate"], ["Gate_backward"]]


@pytest.mark.parametrize("recompute, runs", [(False, 1), (True, 2)])
def test_backward_runs_the_body_again_only_when_asked(recompute, runs):
    function, x = compiled(fxkit.wrap(lambda x: x.sin().exp(), recompute=recompute)), torch.randn(3)
    gradient(function, x)
    with torch.profiler.profile() as profile:
        gradient(function, x)
    assert [event.name for event in profile.events()].count("aten::sin") == runs


class Noisy(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Dropout(0.5))


def test_a_lowered_leaf_follows_eval():
    model, x = nn.Sequential(Noisy()), torch.randn(8, 3)
    module = fxkit.lower(fxkit.trace(model, leaves=Noisy), (x,)).eval()
    assert_close(module(x), model[0][0](x))


def test_a_parameter_behind_an_object_gets_its_gradient_or_is_reported():
    holder, x = types.SimpleNamespace(weight=nn.Parameter(torch.randn(3))), torch.randn(3)
    hidden = fxkit.wrap(lambda y: y * holder.weight, name="mistakes::hidden")
    try:
        compiled(hidden)(x.requires_grad_()).sum().backward()
    except Exception as error:
        assert "hidden" in str(error)
    else:
        assert_close(holder.weight.grad, x.detach())


def test_a_leaf_that_counts_its_calls_is_right_or_reported():
    @fxkit.wrap
    class Counter(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    model = compiled(nn.Sequential(Counter(), nn.ReLU()))
    try:
        results = [model(torch.ones(1)).item() for _ in range(2)]
    except Exception as error:
        assert "Counter" in str(error)
    else:
        assert results == [1, 2]


def test_two_boxes_with_one_name_do_not_run_each_others_body():
    first, second = (fxkit.wrap(f, name="mistakes::twin") for f in (torch.sin, torch.cos))
    x = torch.randn(3)
    try:
        results = compiled(lambda y: (first(y), second(y)))(x)
    except Exception as error:
        assert "twin" in str(error)
    else:
        assert_close(results, (x.sin(), x.cos()))


def test_dissolving_opens_the_chosen_boxes():
    other, x = fxkit.wrap(library.rotate_half), torch.randn(4)
    model = Calls(lambda y: other(box(y)))
    module, program = fxkit.lower(fxkit.trace(model), (x,)), torch.export.export(model, (x,))
    assert custom_ops(fxkit.dissolve(module, [box])) == ["rotate_half"]
    assert custom_ops(module) == ["plain", "rotate_half"]
    assert_close(gradient(fxkit.dissolve(module), x), gradient(model, x))
    assert custom_ops(fxkit.dissolve(program).graph_module) == []
    assert_close(fxkit.dissolve(program).module()(x), model(x))


def test_a_wrong_fake_is_reported():
    halve = fxkit.wrap(lambda x: x[::2] * 1, name="mistakes::halve")
    halve.register_fake(torch.empty_like)
    with pytest.raises(Exception, match=r"(?s)halve.*register_fake"):
        compiled(halve)(torch.randn(6))


def test_a_learned_shape_that_stops_holding_is_reported_or_right():
    unique = fxkit.wrap(lambda x: torch.from_numpy(np.unique(x.numpy())), name="mistakes::unique")
    function = compiled(lambda x: unique(x).mean())
    try:
        results = [function(x).item() for x in (torch.arange(4.0), torch.tensor([1.0, 1, 1, 3]))]
    except Exception as error:
        assert "register_fake" in str(error)
    else:
        assert results == [1.5, 2.0]


def test_a_backward_of_the_wrong_shape_is_reported():
    total = fxkit.wrap(lambda x: x.sum(0), name="mistakes::total")
    total.register_backward(lambda grad, x: grad)
    with pytest.raises(Exception, match=r"(?s)total.*shape"):
        gradient(compiled(total), torch.randn(2, 3))


def test_an_error_in_the_body_reaches_the_caller_as_it_is():
    @fxkit.wrap
    def positive(x):
        if x.min() < 0:
            raise ValueError("negative input")
        return x.sqrt()

    function = compiled(positive)
    assert_close(function(torch.ones(2)), torch.ones(2))
    with pytest.raises(ValueError, match="negative input"):
        function(-torch.ones(2))


def test_tracing_in_threads_disturbs_neither_each_other_nor_eager_code():
    model, x = nn.Sequential(nn.Linear(4, 4), Calls(library.rotate_half)), torch.randn(2, 4)
    expected = model(x)

    def work(index):
        if index % 3 == 0:
            return all(torch.equal(model(x), expected) for _ in range(50))
        wrap = [library.rotate_half] if index % 3 == 1 else []
        return ("rotate_half" in calls(fxkit.trace(model, wrap=wrap))) == bool(wrap)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(90)))
