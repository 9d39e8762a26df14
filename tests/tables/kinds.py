"""Kinds of box beyond those of the corpus. Each case's model calls its boxes itself."""

import collections
import dataclasses
import enum
import functools
import types

import numpy as np
import scipy.special
import torch
import torch.nn.functional as F
from boxes import Host
from case import Call, Case
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

from fxkit import box_of, wrap

CASES = {}


def kind(state=dict, **extra):
    def register(step):
        CASES[step.__name__] = lambda: Case(
            Host(step, **state()),
            Call(torch.randn(4, 6, requires_grad=True)),
            Call(torch.randn(7, 6, requires_grad=True)),
            **extra,
        )
        return step

    return register


def leaf(name, make, call=lambda module, h: module(h), **extra):
    def step(self, h):
        return call(self.leaf, h)

    step.__name__ = name
    kind(lambda: {"leaf": make()}, **extra)(step)


# Calls.


@kind()
def a_result_that_requires_a_gradient_and_passes_none(self, h):
    sign, size = signed_size(h.T @ h + torch.eye(6))
    return h * sign * size


signed_size = wrap(lambda x: tuple(torch.linalg.slogdet(x)))

Pair = collections.namedtuple("Pair", "low high")


class Mode(enum.Enum):
    SUM = 1
    MEAN = 2


@dataclasses.dataclass(frozen=True)
class Settings:
    scale: float
    mode: Mode = Mode.SUM


@dataclasses.dataclass
class Result:
    value: torch.Tensor
    extra: torch.Tensor | None = None


reduce = wrap(lambda x, s: (x.sum(1) if s.mode is Mode.SUM else x.mean(1)) * s.scale)
TWICE = Settings(2.0)
spread = wrap(lambda pair: Pair(pair.low - pair.high, pair.low * pair.high))
packed = wrap(lambda result: Result(result.value.sin()))
total = wrap(lambda *xs, **named: sum(xs) * named["gain"] + named["shift"])
through = wrap(lambda module, x: module(x).tanh() * module.bias)
apply = wrap(lambda function, x: function(x) + 1)
reshaped = wrap(lambda x, shape: x.sin().reshape(*shape, 1))
rank = wrap(lambda x: (x.sin(), x.ndim, x.shape[0]))
spread_of = wrap(lambda x: (x * 2, x.std().item()))
any_positive = wrap(lambda x: (x > 0).any())
ramp = wrap(lambda n: torch.arange(n).float())
nameless = wrap(functools.partial(F.leaky_relu, negative_slope=0.3))
builtin = wrap(torch.tanh)
MISSING = object()
with_sentinel = wrap(lambda x, y=MISSING: x.sin() if y is MISSING else x * y)


@kind()
def frozen_settings(self, h):
    return reduce(h, TWICE) + reduce(h, Settings(3.0, Mode.MEAN))


@kind()
def named_tuples(self, h):
    return spread(Pair(h, h.exp())).high


@kind()
def dataclasses_in_and_out(self, h):
    return packed(Result(h)).value


@kind()
def variadic(self, h):
    return total(h, h.cos(), 2, gain=0.5, shift=self.linear.bias)


@kind(lambda: {"other": nn.Linear(6, 6)})
def module_as_argument(self, h):
    return through(self.other, h)


@kind()
def function_as_argument(self, h):
    return apply(torch.sin, h) * apply(F.gelu, h)


@kind()
def shape_as_argument(self, h):
    return reshaped(h, h.shape)


@kind()
def sizes_as_results(self, h):
    y, ndim, rows = rank(h)
    return y * ndim + rows


@kind()
def float_as_result(self, h):
    y, deviation = spread_of(h)
    return y * deviation


@kind()
def result_without_gradient(self, h):
    return h * any_positive(h)


@kind()
def no_tensor_argument(self, h):
    return h * ramp(h.shape[0])[:, None]


@kind()
def partial_builtin_and_sentinel(self, h):
    return with_sentinel(builtin(nameless(h)))


class Scaler:
    def __init__(self, weight):
        self.weight = weight

    def __call__(self, x):
        return x * self.weight


def closures():
    weight, inner = nn.Parameter(torch.randn(6)), nn.Linear(6, 6)
    holder = types.SimpleNamespace(weights=[weight])
    return {
        "weight": weight,
        "inner": inner,
        "boxes": [
            wrap(lambda x: inner(x) * weight),
            wrap(lambda x: x * holder.weights[0]),
            wrap(functools.partial(torch.mul, other=weight)),
            wrap(Scaler(weight)),
            wrap(inner.forward),
        ],
    }


@kind(closures)
def closed_over_parameters(self, h):
    for box in self.boxes:
        h = box(h)
    return h


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, unused):
        ctx.x = x.detach().numpy()
        return torch.from_numpy(ctx.x**3)

    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(3 * ctx.x**2), None


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -grad


cube, reverse = wrap(Cube), wrap(Reverse)


@kind(lambda: {"spare": nn.Parameter(torch.ones(6))})
def autograd_function_on_numpy(self, h):
    return cube(h + 1, self.spare).sin()


@kind()
def autograd_function_returning_a_view(self, h):
    return reverse(h).sin()


class Methods(nn.Linear):
    @wrap
    def gate(self, x):
        return x * F.linear(x, self.weight).sigmoid()

    @wrap
    @staticmethod
    def halve(x):
        return x / 2

    def forward(self, x):
        return self.halve(self.gate(x))


leaf("methods", lambda: Methods(6, 6))

# Bodies.

first_columns = wrap(lambda x: x[:, :2])
thirds = wrap(lambda x: (x[:, :2], x[:, 2:4], x[:, 4:]))
twice = wrap(lambda x: (lambda y: (y, y, y.t()))(x.sin()))
detached = wrap(lambda x: x.detach())
relu_in_place = wrap(lambda x: x.relu_())
sigmoid = wrap(lambda x: x.sigmoid())
doubled = wrap(lambda x: x * 2)
expanded = wrap(lambda x: x.sum(1, keepdim=True).expand(-1, 6))
noise = wrap(lambda x: x * torch.rand_like(x))
numpy_noise = wrap(lambda x: x + torch.from_numpy(np.random.default_rng(0).random(6)).float())
unique = wrap(lambda x: torch.from_numpy(np.unique((x.detach().numpy() * 2).round())))
negate = wrap(lambda x: np.negative(x.numpy(), out=x.numpy()).size)
halving = wrap(lambda x: x[::2] * 2 if x.sum() > 1e9 else x[::2].sin())
slope = wrap(lambda x: torch.func.grad(lambda y: y.sin().sum())(x))
say = wrap(lambda x: (print("rows", len(x)), x.sin())[1])
TABLE = torch.arange(6.0)
table = wrap(lambda x: TABLE)
cached = functools.cache(lambda n: torch.ones(n))
from_cache = wrap(lambda x: cached(6))


@wrap
def clip_gradient(x):
    y = x * 1
    if y.requires_grad:
        y.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return y


@wrap
def track(average, x):
    with torch.no_grad():
        average.lerp_(x.mean(0), 0.1)
    return x * 2


@kind()
def write_through_a_returned_view(self, h):
    first_columns(h).mul_(3)
    return h.sin()


@kind()
def write_to_the_base_of_a_returned_view(self, h):
    a, _, c = thirds(h)
    h.add_(1)
    return a * c


@kind()
def results_that_share_memory(self, h):
    a, b, c = twice(h)
    a.mul_(2)
    return b + c.t()


@kind()
def detached_view(self, h):
    return detached(h) * h


@kind()
def writes_and_returns_its_argument(self, h):
    return relu_in_place(h) + h


@kind()
def argument_is_written_to_afterwards(self, h):
    y = doubled(h)
    h += y
    return h


@kind()
def saved_result_feeds_a_fused_kernel(self, h):
    return (sigmoid(h) + 1).exp() * 2


@kind()
def twin_calls(self, h):
    return sigmoid(h) * sigmoid(h).sin()


@kind()
def expanded_result(self, h):
    return expanded(h) * h


@kind(lambda: {"average": nn.Parameter(torch.ones(6))})
def writes_to_a_parameter_without_gradient(self, h):
    return track(self.average, h) + self.average


@kind(recomputes=True)
def random_in_a_checkpoint(self, h):
    return checkpoint(lambda y: noise(y).sin(), h, use_reentrant=False)


@kind()
def numpy_constant(self, h):
    return numpy_noise(h)


@kind()
def numpy_size_depends_on_values(self, h):
    return h * unique(h).sum()


@kind()
def writes_through_numpy(self, h):
    y = h.detach().clone()
    negate(y)
    return h * y


@kind()
def branch_with_a_halved_size(self, h):
    return halving(h)


@kind()
def transform_inside(self, h):
    return slope(h)


@kind()
def prints_in_order(self, h):
    a, b = say(h), say(h[:2])
    return b.sum() * a


@kind()
def returns_a_constant_that_must_not_be_overwritten(self, h):
    return (table(h) + 1) * (from_cache(h) + 1) * h


@kind()
def tensor_hook_inside(self, h):
    return clip_gradient(h) * 50


# Registered functions and options.

erf = wrap(lambda x: torch.from_numpy(scipy.special.erf(x.detach().numpy())))
erf.register_backward(lambda grad, x: grad * 2 / np.pi**0.5 * torch.exp(-x * x))
softmax = wrap(lambda x, scale=1.0: ((x * scale).softmax(1), (x * scale).logsumexp(1)))
masked = wrap(lambda x, mask, bias=None: x * mask if bias is None else x * mask + bias)
again = wrap(lambda x, w, eps=0.1: (x * w).tanh() / (x.var() + eps), recompute=True)
again_two = wrap(lambda x, w: (x.sin(), (x * w).sqrt()), recompute=True)
again_random = wrap(lambda x: F.dropout(x.sin(), 0.5).exp(), recompute=True)
fast = wrap(lambda x: x**3)
fast.register_kernel("cpu")(lambda x: torch.from_numpy(x.detach().numpy() ** 3))
head = wrap(lambda x, k: torch.from_numpy(np.sort(x.detach().numpy(), axis=0)[:k].copy()))
head.register_fake(lambda x, k: x.new_empty(k, x.shape[1]))


@masked.register_backward
def _(grad, x, mask, bias=None):
    return grad * mask, None, None if bias is None else grad.sum(0)


@softmax.register_backward
def _(grad, x, scale=1.0, *, output):
    (d_probabilities, d_total), (probabilities, _) = grad, output
    inner = d_probabilities - (d_probabilities * probabilities).sum(1, keepdim=True)
    return probabilities * (inner + d_total[:, None]) * scale


@kind()
def scipy_with_a_backward(self, h):
    return erf(h)


@kind()
def backward_with_results(self, h):
    return softmax(h, scale=2.0)[0], softmax(h)[1]


@kind()
def backward_with_optional_arguments(self, h):
    return masked(h, h > 0) + masked(h, h < 0, self.linear.bias)


@kind(lambda: {"w": nn.Parameter(torch.randn(6))})
def recomputed(self, h):
    return again(h, self.w) + again(h.detach(), self.w)


@kind(lambda: {"w": nn.Parameter(torch.randn(6))})
def recomputed_with_an_unused_result(self, h):
    return again_two(h, self.w)[0]


@kind()
def recomputed_and_random(self, h):
    return again_random(h)


@kind()
def kernel(self, h):
    return fast(h)


@kind()
def registered_fake(self, h):
    return head(h, h.shape[0] - 1) * h[1:]


# Leaves.


def normed(**options):
    return wrap(nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.3)), **options)


def tied():
    module = nn.Sequential(nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6))
    module[2].weight = module[0].weight
    module[0].bias.requires_grad_(False)
    return wrap(module)


def hooked():
    module = nn.Sequential(nn.Linear(6, 6), nn.Tanh())
    module[0].register_forward_hook(lambda m, args, output: output * 2)
    module[1].register_full_backward_hook(lambda m, grads, _: (grads[0] * 3,))
    module.register_forward_pre_hook(lambda m, args: (args[0] + 1,))
    return wrap(module)


def with_backward():
    module = wrap(nn.Linear(6, 6))
    box_of(module).register_backward(lambda module, grad, x: grad @ module.weight)
    return module


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(6))
        self.scales = [torch.full((6,), 2.0)]
        self.options = {"dims": [0]}

    def forward(self, x):
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(self.options["dims"])
        return (x - self.mean) * self.scales[0]


@wrap
class Parent(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Child(Parent):
    def forward(self, x):
        return super().forward(x) + x


def wide():
    return wrap(nn.Sequential(*(nn.Linear(6, 6) for _ in range(32)), nn.BatchNorm1d(6)))


EVAL = {"between": nn.Module.eval}
leaf("eval_after_training", normed, **EVAL)
leaf("recomputed_leaf_with_statistics", lambda: normed(recompute=True), **EVAL)
leaf("more_operands_than_a_schema_has_arguments", wide, **EVAL)
leaf("tied_and_frozen", tied)
leaf("hooks", hooked)
leaf("leaf_with_a_backward", with_backward)
leaf("rebinds_a_buffer", lambda: wrap(Average()), **EVAL)
leaf("subclass_of_a_box", lambda: Child(6, 6))
leaf("dropout_returns_its_argument_in_eval", lambda: wrap(nn.Dropout()), **EVAL)
leaf("parametrized", lambda: wrap(parametrizations.spectral_norm(nn.Linear(6, 6))), **EVAL)
leaf("weight_norm_hook", lambda: wrap(nn.utils.weight_norm(nn.Linear(6, 6))))
leaf(
    "pruned_child", lambda: wrap(nn.Sequential(prune.l1_unstructured(nn.Linear(6, 6), "weight", 9)))
)
leaf("recurrent", lambda: wrap(nn.GRU(6, 4, 2, dropout=0.2, bidirectional=True)), **EVAL)
leaf("transformer_layer", lambda: wrap(nn.TransformerEncoderLayer(6, 2, 8)), **EVAL)
leaf(
    "renormalised_embedding",
    lambda: wrap(nn.Embedding(2, 3, max_norm=0.5)),
    lambda module, h: module((h > 0).long()) * h[..., None],
)
