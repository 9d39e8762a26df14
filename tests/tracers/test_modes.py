"""A graph traced from an example follows the training flags and the grad mode."""

import functools

import pytest
import torch
from common import Calls, calls, gradient, skip_on_old_torch
from torch import nn
from torch.testing import assert_close

import fxkit

SMALL, LARGE = torch.full((2, 4), 0.01), torch.full((3, 4), 9.0)


def test_a_branch_on_the_mode_needs_no_second_example():
    class Doubles(nn.Linear):
        def forward(self, x):
            return super().forward(x) * 2 if self.training else super().forward(x)

    model = Doubles(4, 4)
    traced = fxkit.trace(model, (SMALL,))
    for mode in False, True:
        assert_close(traced.train(mode)(SMALL), model.train(mode)(SMALL))


def test_a_path_that_depends_on_the_mode_rejoins_the_graph():
    def drop_path(x):
        return x * torch.rand(len(x), 1) if noisy.training else x

    noisy = Calls(drop_path)
    model = nn.Sequential(nn.Linear(4, 4), noisy, nn.Linear(4, 4), noisy, nn.Linear(4, 4))
    traced = fxkit.trace(model, (SMALL,))
    assert [name for name in calls(traced) if name in ("0", "2", "4", "pick")] == [
        *("0", "pick", "2", "pick", "4")
    ]
    assert_close(traced.eval()(LARGE), model.eval()(LARGE))


def test_a_mode_that_fails_on_the_example_is_guarded():
    class Detector(nn.Module):
        def forward(self, x, targets=None):
            return (x - targets).sum() if self.training else x + 1

    traced = fxkit.trace(Detector().eval(), (SMALL,))
    assert_close(traced(SMALL), SMALL + 1)
    with pytest.raises(fxkit.GuardError, match="TypeError"):
        traced.train()(SMALL)


def test_modes_that_were_not_traced_together_are_guarded():
    class Doubles(nn.Module):
        def forward(self, x):
            return x * 2 if self.training else x

    traced = fxkit.trace(nn.Sequential(Doubles(), Doubles()), (SMALL,))
    traced.get_submodule("1").eval()
    with pytest.raises(fxkit.GuardError, match="training"):
        traced(SMALL)


def test_a_models_own_train_method_is_honoured():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    traced = fxkit.trace(Frozen(nn.Linear(4, 4), nn.BatchNorm1d(4)).eval(), (SMALL,)).train()
    assert [child.training for child in traced.children()] == [True, False]


def test_a_branch_on_the_grad_mode_needs_no_second_example():
    def model(x):
        return x * 2 if torch.is_grad_enabled() else x * 3

    traced = fxkit.trace(model, (SMALL,))
    with torch.no_grad():
        assert_close(traced(SMALL), SMALL * 3)
    assert_close(traced(SMALL), SMALL * 2)


def test_no_grad_is_kept_when_the_trace_itself_runs_without_gradients():
    def model(x):
        with torch.no_grad():
            scale = x.sum()
        return x * scale

    with torch.no_grad():
        traced = fxkit.trace(model, (SMALL,))
    assert_close(gradient(traced, LARGE), gradient(model, LARGE))


def test_an_error_inside_a_mode_gives_the_caller_their_own_back():
    def model(x):
        with torch.no_grad(), torch.autocast("cpu"):
            return x.view(2, 4)

    with pytest.raises(RuntimeError):
        fxkit.trace(model, (SMALL,))(LARGE)
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


class Rated(nn.Module):
    def __init__(self, use):
        super().__init__()
        self.use, self.drop = use, nn.Dropout(0.5)

    def forward(self, x):
        rate = 0.0 if not self.training else self.drop.p
        return self.use(x, rate)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    "use",
    [nn.functional.dropout, lambda x, p: x.sin() if p > 0 else x, lambda x, p: x[: int(4 * p)]],
    ids=["rate", "branch", "size"],
)
def test_a_number_that_follows_the_mode_does_so_in_the_graph(use, training):
    model = nn.Sequential(Rated(use), nn.Tanh()).train(training)
    traced = fxkit.trace(model, (LARGE,))
    for mode in True, False:
        results = []
        for module in traced, model, fxkit.lower(traced):
            torch.manual_seed(0)
            results.append(module.train(mode)(LARGE))
        assert_close(results[:2], results[1:])


def test_a_mix_of_modes_is_guarded_unless_it_was_traced():
    model = nn.Sequential(Rated(nn.functional.dropout), Rated(nn.functional.dropout)).eval()
    traced = fxkit.trace(model, (LARGE,))
    traced.get_submodule("1").train()
    with pytest.raises(fxkit.GuardError, match="not traced in the modes"):
        traced(LARGE)
    model[1].train()
    assert set(fxkit.trace(model, (LARGE,))(torch.ones(100)).tolist()) == {0.0, 2.0}


def test_an_autocast_with_no_dtype_takes_the_callers():
    def step(x):
        with torch.autocast("cpu"):
            return x @ x

    x = torch.ones(2, 2)
    traced = fxkit.trace(step, (x,))
    assert traced(x).dtype is torch.bfloat16
    assert torch.export.export(traced, (x,)).module()(x).dtype is torch.bfloat16
    skip_on_old_torch("cannot compile a node that enters autocast")
    assert torch.compile(traced, backend="aot_eager", fullgraph=True)(x).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.float16):
        assert traced(x).dtype is torch.float16


def test_the_dtype_of_autocast_is_guarded_once_it_is_read():
    x = torch.ones(2)
    traced = fxkit.trace(lambda x: x.to(torch.get_autocast_dtype("cpu")), (x,))
    assert traced(x).dtype is torch.bfloat16
    with torch.autocast("cpu", torch.float16), pytest.raises(fxkit.GuardError):
        traced(x)


@pytest.mark.parametrize("args", [None, (torch.ones(2),)], ids=["symbolic", "example"])
def test_a_question_about_the_grad_mode_behind_a_partial(args):
    is_on = functools.partial(torch.is_grad_enabled)
    traced = fxkit.trace(lambda x: x * (2 if is_on() else 3), args)
    with torch.no_grad():
        assert traced(torch.ones(2))[0] == 3


def test_a_question_about_autocast_through_a_local_import_is_guarded():
    def model(x):
        import torch as local

        return x * 2 if local.is_autocast_enabled("cpu") else x * 3

    traced = fxkit.trace(model, (SMALL,))
    assert_close(traced(SMALL), model(SMALL))
    with torch.autocast("cpu"), pytest.raises(fxkit.GuardError):
        traced(SMALL)
