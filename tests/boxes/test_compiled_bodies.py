"""``compile=True``: Inductor inside a box."""

import gc
import warnings
import weakref

import pytest
import torch
from common import Calls, gradient, python
from graphs import custom_ops
from stages import compiled
from torch import nn
from torch.testing import assert_close

import fxkit


def test_compile_fuses_the_inside_once_for_every_size():
    box = fxkit.wrap(lambda x: x.sin() * x.sigmoid(), compile=True)
    lowered = fxkit.lower(fxkit.trace(Calls(box)), (torch.ones(3),))
    function = compiled(box, dynamic=True)
    for size in 3, 8:
        x = torch.randn(size)
        assert_close(gradient(function, x), gradient(box, x))
    with torch.compiler.set_stance("fail_on_recompile"), torch.profiler.profile() as profile:
        gradient(function, torch.randn(21))
    assert not {"aten::sin", "aten::cos"} & {event.name for event in profile.events()}
    assert custom_ops(lowered) == ["anonymous"]
    assert_close(gradient(lowered, x), gradient(box, x))


def test_a_body_that_cannot_be_compiled_says_so_once():
    box = fxkit.wrap(lambda x: x * 2 if x.sum() > 0 else -x, compile=True, name="inside::branch")
    function = compiled(box)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in torch.ones(2), -torch.ones(2), torch.ones(2):
            assert_close(gradient(function, x), gradient(box, x))
    assert sum("inside::branch cannot be compiled" in str(one.message) for one in caught) == 1


def test_without_a_cpp_compiler_the_error_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", str(tmp_path / "missing"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "cache"))
    script = """
        import fxkit, pytest, torch
        box = fxkit.wrap(lambda x: x.sin() + 1, compile=True)
        with pytest.raises(fxkit.FxkitError, match="needs a C.. compiler"):
            torch.compile(box, backend="aot_eager")(torch.ones(3))
        print("reported")
    """
    assert "reported" in python(tmp_path, script)


@pytest.mark.parametrize(
    "body",
    [
        lambda x, w: [(x @ w).tanh()],
        lambda x, w: (nn.functional.dropout(x.T * len(x), 0.5), None),
        lambda x, w: (x.sin(), x @ w),
    ],
    ids=["saves its result", "random and strided", "two results"],
)
def test_a_compiled_body_trains_alike_on_every_step(body):
    box = fxkit.wrap(body, compile=True)

    def gradients(function, rows, seed):
        torch.manual_seed(seed)
        x, w = torch.randn(rows, 3, requires_grad=True), torch.randn(3, 3, requires_grad=True)
        loss = function(x, w)
        found = torch.autograd.grad(loss, (x, w), retain_graph=True, allow_unused=True)
        return loss, found, torch.autograd.grad(loss, x)

    def step(x, w):
        return sum(one.T.cumsum(0).square().sum() for one in box(x, w) if one is not None)

    function = compiled(step)
    for seed, rows in enumerate([4, 4, 4, 5, 6, 7]):
        with torch._functorch.config.patch(donated_buffer=False):
            assert_close(gradients(function, rows, seed), gradients(step, rows, seed))


@pytest.mark.parametrize("compile", [False, True])
def test_a_body_follows_a_setting_that_changes_between_steps(compile):
    settings = {"wave": torch.sin}
    box = fxkit.wrap(lambda x: settings["wave"](x), compile=compile)
    function, x = compiled(box), torch.randn(3)
    for settings["wave"] in [torch.sin] * 3 + [torch.cos] * 3:
        assert_close(gradient(function, x), gradient(box, x))


class Gate(nn.Module):
    scale = 2.0

    def __init__(self):
        super().__init__()
        self.dense = nn.Linear(3, 3)

    def forward(self, x):
        return self.dense(x).sigmoid() * self.scale


def test_later_steps_compile_nothing():
    model = nn.Sequential(*(fxkit.wrap(Gate(), compile=True) for _ in range(3)))
    function = compiled(model)
    for rows in 2, 4, 5:
        x = torch.randn(rows, 3)
        gradient(function, x)
        with torch.compiler.set_stance("fail_on_recompile"):
            assert_close(gradient(function, x), gradient(model, x))


def test_a_dry_run_compiles_no_body():
    box, x = fxkit.wrap(lambda x: x.sin() * 3, compile=True), torch.ones(2)
    lowered = fxkit.lower(fxkit.trace(Calls(box), (x,)))
    with torch.profiler.profile() as profile:
        fxkit.lower(lowered, (x,))
    assert not [event for event in profile.events() if "Torch-Compiled" in event.name]


def test_later_steps_follow_the_weights_the_class_and_a_reset(monkeypatch):
    layer, x = fxkit.wrap(Gate(), compile=True), torch.randn(2, 3)
    function = compiled(layer)

    def patch_what_dynamo_does_not_guard():
        monkeypatch.setattr(nn.Linear, "forward", lambda self, x: x @ self.weight + self.bias)
        torch.compiler.reset()

    changes = [
        lambda: layer.dense.weight.data.mul_(2),
        lambda: setattr(layer.dense, "bias", nn.Parameter(torch.ones(3))),
        lambda: monkeypatch.setattr(Gate, "scale", 3.0),
        patch_what_dynamo_does_not_guard,
    ]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(3):
            assert_close(gradient(function, x), gradient(layer, x))


def test_later_steps_follow_a_function_that_is_replaced_and_freed():
    settings = {}
    box = fxkit.wrap(lambda x: settings["scale"](x), compile=True)
    function, x = compiled(box), torch.randn(3)
    for factor in range(2, 5):
        settings.clear()
        gc.collect()
        settings["scale"] = eval(f"lambda x: x.sin() * {factor}")
        for _ in range(3):
            assert_close(gradient(function, x), gradient(box, x))


@pytest.mark.parametrize(
    "body",
    [lambda x, w: x + 1, lambda x, w: x + w, lambda x, w: (x + w).sin(), lambda x, w: x * w.T],
    ids=["the incoming gradient", "it twice", "one gradient twice", "strided"],
)
def test_gradients_of_later_steps_share_no_memory(body):
    box = fxkit.wrap(body, compile=True)
    function = compiled(box)
    for seed in [torch.ones(()).expand(3, 3)] * 3 + [torch.randn(3, 3)] * 2:
        x, w = (torch.randn(3, 3, requires_grad=True) for _ in "xw")
        found, expected = (
            torch.autograd.grad(one(x, w), (x, w), seed, allow_unused=True)
            for one in (function, box)
        )
        assert_close(found, expected)
        addresses = [one.data_ptr() for one in (seed, *found) if one is not None]
        assert len(set(addresses)) == len(addresses)


def test_later_steps_tell_layouts_and_numbers_apart():
    box = fxkit.wrap(lambda x, shift: (x + shift).reciprocal(), compile=True)
    function, x = compiled(box), torch.rand(3, 6) + 1
    calls = [
        (x[:, :3], 1.0),
        (x[:, 3:], 1.0),
        (x[:, ::2].T, 1.0),
        (x[:, :3], 0.0),
    ]
    for given, shift in [call for call in calls for _ in range(3)]:
        given = given.detach().requires_grad_()
        found, expected = function(given, shift), box(given, shift)
        assert_close(found, expected)
        grads = [torch.autograd.grad(one.sum(), given) for one in (found, expected)]
        assert_close(*grads, equal_nan=True)


@pytest.mark.filterwarnings("ignore:.*cannot be compiled")
def test_a_compiled_body_has_its_effect_on_every_step():
    class Log:
        last = None

    log = Log()

    @fxkit.wrap(compile=True)
    def logged(x):
        log.last = "called"
        return x.sin()

    function = compiled(logged)
    for _ in range(4):
        log.last = None
        gradient(function, torch.ones(2))
        assert log.last == "called"


def test_later_steps_keep_no_weights_alive():
    layer = fxkit.wrap(Gate(), compile=True)
    function, weight = compiled(layer), weakref.ref(layer.dense.weight.untyped_storage())
    for _ in range(3):
        function(torch.ones(2, 3)).sum().backward()
    layer.dense.weight = nn.Parameter(torch.ones(3, 3))
    gc.collect()
    assert weight() is None


def test_a_compiled_body_may_have_a_result_that_passes_no_gradient_on():
    box = fxkit.wrap(lambda x: tuple(torch.linalg.slogdet(x)), compile=True)

    def determinant(x):
        sign, logarithm = box(x)
        return sign * logarithm.exp()

    x = torch.randn(3, 3)
    assert_close(gradient(compiled(determinant), x), gradient(determinant, x))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("route", ["compiled", "lowered"])
def test_an_unused_result_with_no_slope_leaves_the_gradient_alone(route, recompute):
    def body(x):
        return (-x).sqrt(), nn.functional.dropout(x.sin(), 0.5)

    box, x = fxkit.wrap(body, compile=True, recompute=recompute), torch.rand(9) + 1

    def step(x):
        return box(x)[1]

    def seeded_gradient(function):
        torch.manual_seed(0)
        return gradient(function, x), torch.rand(())

    traced = fxkit.trace(step, (x,))
    function = compiled(step) if route == "compiled" else fxkit.lower(traced)
    assert_close(seeded_gradient(function), seeded_gradient(lambda x: body(x)[1]))


def test_a_compiled_gradient_does_not_pass_for_a_constant():
    box = fxkit.wrap(lambda x: ((-x).sqrt(), x.sin()), compile=True)
    x = (torch.rand(3) + 1).requires_grad_()
    lowered = fxkit.lower(fxkit.trace(lambda x: box(x)[1], (x,)))
    assert_close(gradient(lambda x: lowered(x).square(), x), 2 * x.sin() * x.cos())
    with pytest.raises(fxkit.LoweringError, match="differentiated twice"):
        torch.autograd.grad(lowered(x).square().sum(), x, create_graph=True)


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_a_compiled_recurrent_layer_keeps_its_dropout(kind):
    layer, x = fxkit.wrap(kind(3, 3, 2, dropout=0.5), compile=True), torch.randn(2, 2, 3)
    results = []
    for function in compiled(layer), layer:
        torch.manual_seed(0)
        output = function(x)[0]
        results.append((output, torch.autograd.grad(output.sum(), layer.weight_ih_l0)))
    assert_close(*results)


def test_an_unused_result_with_no_slope_gives_no_nan_in_a_body_that_writes():
    @fxkit.wrap(compile=True)
    def counted(x, calls):
        calls.add_(1)
        return (-x).sqrt(), x.sin()

    step = torch.compile(lambda *args: counted(*args)[1].sum(), backend="aot_eager")
    assert_close(gradient(lambda x: step(x, torch.zeros(1)), torch.ones(2)), torch.ones(2).cos())
