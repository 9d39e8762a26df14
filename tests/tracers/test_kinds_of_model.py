"""Models that are not simply a module with a ``forward`` on tensors."""

import copy

import pytest
import torch
from common import gradient
from torch import nn
from torch.testing import assert_close

import fxkit

X = torch.randn(3, 4)
BOTH_WAYS = pytest.mark.parametrize("args", [None, (X,)], ids=["symbolic", "example"])


class Doubles(nn.Module):
    def __call__(self, x):
        return x * 2


@BOTH_WAYS
def test_a_module_with_call_and_no_forward(args):
    for model in Doubles(), nn.Sequential(Doubles(), nn.Tanh()):
        assert_close(fxkit.trace(model, args)(-X), model(-X))
    assert_close(fxkit.trace(model, args, leaves=Doubles)(-X), model(-X))


@pytest.mark.parametrize(
    "model",
    [
        lambda x, net: x + net(x),
        lambda x, net: net[0](x) @ net[0].weight / net[0].in_features,
        lambda x, net: sum(layer(x) for layer in net),
    ],
)
def test_a_module_that_is_an_argument_may_be_another_one_next_time(model):
    first, second = (nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2))
    traced = fxkit.trace(model, (X, first))
    gradients = [torch.autograd.grad(f(X, second).sum(), second[0].weight) for f in (traced, model)]
    assert_close(*gradients)
    assert_close(traced(X, second), model(X, second))


def test_what_the_model_reads_from_it_is_guarded_and_it_cannot_be_assigned_to():
    traced = fxkit.trace(lambda x, layer: layer(x) * layer.p, (X, nn.Dropout(0.5).eval()))
    with pytest.raises(fxkit.GuardError):
        traced(X, nn.Dropout(0.1).eval())
    with pytest.raises(fxkit.TraceError, match="assigns `p`"):
        fxkit.trace(lambda x, layer: setattr(layer, "p", 0.1), (X, nn.Dropout()))


@BOTH_WAYS
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="This torch has no TorchScript.")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_child_or_root(args):
    inner = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    for scripted in torch.jit.script(inner), torch.jit.trace(inner, X):
        traced = fxkit.trace(model := nn.Sequential(nn.ReLU(), scripted), args)
        assert_close(traced(X.repeat(2, 1)), model(X.repeat(2, 1)))
        assert list(traced.state_dict()) == list(model.state_dict())
        traced.eval()(X)
        assert not any(part.training for part in scripted.modules())
        with pytest.raises(fxkit.TraceError, match="is TorchScript"):
            fxkit.trace(scripted, args)


class Scheduler:
    """As diffusion libraries write one: it is reset before a loop, and counts the loop's steps."""

    def __init__(self):
        self.timesteps = self.sigmas = self.index = self.previous = None

    def set_timesteps(self, count, device):
        self.timesteps = torch.arange(count, 0, -1, device=device)
        self.sigmas = torch.linspace(1, 0, count + 1, device=device)
        self.index, self.previous = 0, None

    def step(self, noise, x):
        slope = noise if self.previous is None else 1.5 * noise - 0.5 * self.previous
        self.index, self.previous = self.index + 1, noise
        return x + slope * (self.sigmas[self.index] - self.sigmas[self.index - 1])


class Sampler(nn.Linear):
    def __init__(self, resets):
        super().__init__(4, 4)
        self.scheduler, self.resets = Scheduler(), resets
        self.scheduler.set_timesteps(99, "cpu")

    def forward(self, x):
        if self.resets:
            self.scheduler.set_timesteps(3, x.device)
        for time in self.scheduler.timesteps[:3]:
            x = self.scheduler.step(super().forward(x) / time, x)
        return x


def test_a_sampling_loop_that_resets_its_scheduler_first():
    model = Sampler(resets=True)
    reference, traced = copy.deepcopy(model), fxkit.trace(model, (X,))
    assert model.scheduler.previous is None
    for x in X, X.repeat(2, 1) + 1:
        assert_close(traced(x), reference(x))
        assert_close(vars(model.scheduler), vars(reference.scheduler))
    with pytest.raises(fxkit.TraceError, match="scheduler"):
        fxkit.trace(Sampler(resets=False), (X,))


@BOTH_WAYS
def test_an_error_of_the_models_own_is_named(args):
    with pytest.raises(fxkit.TraceError, match="The model raised"):
        fxkit.trace(lambda x: x.sum() + {}["missing"], args)


@pytest.mark.parametrize(
    "wrap",
    [lambda x: x.as_subclass(torch.Tensor), torch.Tensor, torch.autograd.Variable, nn.Parameter],
)
def test_a_tensor_that_is_wrapped_anew_keeps_the_gradient_that_the_example_lacked(wrap):
    def model(x):
        return wrap(x * 2) + x

    assert_close(gradient(fxkit.trace(model, (X,)), X), gradient(model, X))


class Marked(torch.Tensor):
    pass


@pytest.mark.parametrize("is_leaf", [False, True])
def test_the_constructor_of_a_tensor_subclass_is_refused_with_the_way_round(is_leaf):
    def mark(x):
        return Marked(x)

    with pytest.raises(fxkit.TraceError, match="as_subclass"):
        fxkit.trace(lambda x: mark(x), (torch.ones(2),), wrap=[mark] if is_leaf else [])
