"""Bad input and broken promises are reported by name, with the fix."""

import numpy as np
import pytest
import torch
from common import Calls, gradient
from stages import compiled
from torch import nn
from torch.testing import assert_close

import fxkit


def raises(pattern):
    return pytest.raises(fxkit.FxkitError, match=f"(?s){pattern}")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fxkit.wrap(torch.sin, recompte=True), "recompte.*Did you mean 'recompute'"),
        (lambda: fxkit.wrap(torch.sin, effects="yes"), "True or False"),
        (lambda: fxkit.wrap(torch.sin, effects=True, recompute=True), "exactly once"),
        (lambda: fxkit.wrap(torch.sin, tags=[3]), "tag is a string"),
        (lambda: fxkit.wrap(torch.sin, name="sine"), "namespace::name"),
        (lambda: fxkit.wrap(torch.sin, name="my lib::sine"), "namespace::name"),
        (lambda: fxkit.wrap(torch.sin, name="mylib::class"), "namespace::name"),
        (lambda: fxkit.wrap(torch.sin, name="aten::sine"), "taken"),
        (lambda: fxkit.wrap("mylib::sine"), "name='mylib::sine'"),
        (lambda: fxkit.wrap(lambda: (yield)), "yield"),
        (lambda: fxkit.wrap(nn.ModuleList()), "no forward"),
        (lambda: fxkit.wrap(torch.sin).register_kernel("gpu"), "no type of device"),
        (lambda: fxkit.wrap(torch.sin).register_backward(None), "takes a function"),
        (lambda: fxkit.Registry(torch.from_numpy), "cannot be intercepted"),
        (lambda: fxkit.Registry(np.sin), "cannot be intercepted"),
        (lambda: fxkit.Registry("library.clipp"), "Cannot find 'library.clipp'"),
        (lambda: fxkit.Registry(3), "not 3"),
        (lambda: fxkit.Registry().add("library", name="a::b"), "several functions"),
        (lambda: fxkit.Registry()[nn.ReLU], "not in this registry"),
        (lambda: fxkit.lower(nn.ReLU()), "Trace first"),
        (lambda: fxkit.lower(fxkit.trace(nn.ReLU()), torch.ones(1)), r"write \(x,\)"),
        (lambda: fxkit.lower(fxkit.trace(nn.ReLU(), tags={"act": "**"}), tag="akt"), "'act'"),
        (lambda: fxkit.dissolve(nn.ReLU()), "lowered GraphModule"),
        (lambda: fxkit.save(nn.ReLU(), "model.pt2"), "torch.export.export"),
    ],
)
def test_bad_input(make, message):
    with raises(message):
        make()


def test_a_name_that_another_library_has_is_refused():
    library = torch.library.Library("mistakes_foreign", "FRAGMENT")
    library.define("taken(Tensor x) -> Tensor")
    with raises("Another library"):
        fxkit.wrap(torch.sin, name="mistakes_foreign::taken")


class Cache:
    length = 0


CAPTURES = {
    "compile": lambda model, x: compiled(model.function)(x),
    "export": lambda model, x: torch.export.export(model, (x,)),
}


@pytest.fixture(params=CAPTURES)
def capture(request):
    return lambda function: CAPTURES[request.param](Calls(function), torch.randn(3))


def test_an_argument_that_no_operator_can_take_is_named_with_the_line(capture):
    attend, cache = fxkit.wrap(lambda x, past: x + 1), Cache()
    cache.table = np.zeros(2)
    with raises("argument past.table, of type ndarray.*Pass its tensors.*test_mistakes.py"):
        capture(lambda x: attend(x, cache))


def test_a_result_that_no_operator_can_return(capture):
    box = fxkit.wrap(lambda x: (x + 1, iter([x])))
    with raises(r"the result\[1\], of type list_iterator"):
        capture(lambda x: box(x)[0])


def test_a_change_to_an_argument_that_cannot_be_passed_on(capture):
    push, layer = fxkit.wrap(lambda x, layer: (layer.rows.append(x), x + 1)[1]), nn.Identity()
    layer.rows = []
    with raises("changes layer.rows"):
        capture(lambda x: push(x, layer))


def test_a_module_that_keeps_python_state_needs_effects():
    class Counter(nn.Module):
        count = 0

        def forward(self, x):
            self.count += 1
            return x * self.count

    with raises(r"Counter\.count.*effects=True"):
        compiled(nn.Sequential(fxkit.wrap(Counter())))(torch.ones(1))
    counter = fxkit.wrap(Counter(), effects=True)
    fxkit.box_of(counter).register_fake(lambda module, x: torch.empty_like(x))
    model = compiled(nn.Sequential(counter))
    assert [model(torch.ones(1)).item() for _ in range(12)] == list(range(1, 13))
    assert counter.count == 12


def test_state_in_a_closure_is_live_and_untouched_by_capture():
    calls = 0

    @fxkit.wrap
    def count(x):
        nonlocal calls
        calls += 1
        return x * calls

    function = compiled(lambda x: count(x) + count(x))
    assert [function(torch.ones(1)).item() for _ in range(2)] == [3, 7]


def test_state_that_the_compiled_code_has_just_changed_is_not_read_stale():
    settings = {"scale": 1}
    scaled = fxkit.wrap(lambda x: x * settings["scale"])

    def step(x):
        settings["scale"] = 5
        return scaled(x + 1)

    assert torch.compile(step, backend="aot_eager")(torch.ones(1)).item() == 10


def test_effects_with_a_result_need_a_fake(capture):
    @fxkit.wrap(effects=True)
    def noted(x):
        return x

    with raises("noted.*register_fake"):
        capture(noted)


def test_a_body_that_accepts_no_made_up_input_asks_for_a_fake(capture):
    @fxkit.wrap
    def picky(x):
        assert x.numpy()[0] == 42
        return x + 1

    with raises("picky.*register_fake"):
        capture(picky)


def test_a_fake_with_the_wrong_dtype():
    box = fxkit.wrap(lambda x: x > 0, name="mistakes::positive")
    box.register_fake(torch.empty_like)
    with raises("positive returned a torch.bool.*register_fake"):
        compiled(box)(torch.randn(3))


def test_a_write_that_the_fake_does_not_show():
    box = fxkit.wrap(lambda x: torch.from_numpy(np.negative(x.numpy(), out=x.numpy()) + 1))
    box.register_fake(torch.empty_like)
    with raises("wrote to x"):
        compiled(box)(torch.randn(3))


def test_a_write_to_a_hidden_tensor_is_refused_before_it_happens():
    class Totals:
        seen = torch.zeros(3)

    box = fxkit.wrap(lambda x: Totals.seen.add_(x) * 1)
    with raises("effects=True"):
        compiled(box)(torch.ones(3))
    assert not Totals.seen.any()


def test_a_hidden_parameter_is_refused():
    class Weights:
        scale = nn.Parameter(torch.ones(3))

    with raises("gradient would be lost"):
        compiled(fxkit.wrap(lambda x: x * Weights.scale))(torch.ones(3))


def test_a_write_to_one_of_two_arguments_in_the_same_memory():
    box = fxkit.wrap(lambda a, b: a.add_(1) * b)
    with pytest.raises(Exception, match="shares its memory with b"):
        compiled(lambda x: box(x, x[:]))(torch.ones(3))
    x = torch.ones(4)
    assert_close(compiled(lambda x: box(x[:2], x[2:]))(x), torch.full((2,), 2.0))
    assert x.tolist() == [2, 2, 1, 1]


@pytest.mark.parametrize("run", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_a_backward_with_the_wrong_count(run):
    product = fxkit.wrap(lambda a, b: a * b, name="mistakes::product")
    product.register_backward(lambda grad, a, b: grad * b)
    with pytest.raises(Exception, match=r"(?s)product.*returns 1 gradients.*a, b"):
        gradient(run(lambda x: product(x, x + 1)), torch.randn(3))


def test_a_gradient_on_a_path_that_planning_never_saw_is_not_lost():
    box = fxkit.wrap(lambda x: x * 2 if x.sum() == 42 else torch.zeros_like(x))
    function = compiled(lambda x: box(x) + x)
    assert_close(gradient(function, torch.ones(2)), torch.ones(2))
    with raises("passes a gradient.*register_backward"):
        gradient(function, torch.full((2,), 21.0))


def test_an_argument_that_is_returned_only_sometimes_is_copied_only_where_that_cannot_show():
    def clip(x):
        return x if x.abs().max() < 5 else x / 10

    box, loose, x = fxkit.wrap(clip), fxkit.wrap(clip, strict=False), torch.ones(3)
    assert_close(compiled(lambda x: box(x) + 1)(x), x + 1)
    assert_close(compiled(lambda x: loose(x))(x), x)
    for shows in lambda x: box(x), lambda x: box(y := x * 1).add_(1) + y:
        with raises("only some calls.*strict=False"):
            compiled(shows)(x)


def test_a_write_that_eager_forbids_is_forbidden_too():
    square = fxkit.wrap(lambda x: x * x)

    def step(x):
        h = x + 1
        y = square(h)
        h.mul_(2)
        return y

    for function in step, compiled(step):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradient(function, torch.ones(3))
