"""Small models with graph breaks of every kind, for the corpus judge.

Each is a function of a linear layer and an input, and says what its stitch must be on a second
input of the same size: ``ok``, ``guarded`` or ``refused``.
"""

import math
import random
import sys

import numpy as np
import torch
import torch.nn.functional as F
from case import Call, Case
from torch import nn
from torch.utils.checkpoint import checkpoint

CASES = {}
VERDICTS = {}
eagerly = torch.compiler.disable


class Model(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.linear, self.other, self.norm = nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4)
        self.wide = nn.Sequential(nn.Linear(4, 256), nn.GELU(), nn.Dropout(), nn.Linear(256, 4))
        self.lstm = nn.LSTM(4, 4)
        self.register_buffer("total", torch.zeros(4))
        self.count, self.cache, self.history = 0, None, []

    def forward(self, x):
        return self.function(self, x)


def case(verdict, shift=0.0, needs_grad=True, **options):
    def register(function):
        def build():
            first, second = torch.rand(64, 4) + 1, torch.rand(64, 4) + 1 + shift
            calls = (Call(x.requires_grad_(needs_grad)) for x in (first, second))
            return Case(Model(function), *calls, **options)

        CASES[function.__name__], VERDICTS[function.__name__] = build, verdict
        return function

    return register


# Prints.


@case("ok")
def print_tensor(m, x):
    y = m.linear(x)
    print("row", y[0], "of", y.shape, sep=" | ")
    return y.relu()


@case("ok")
def print_formatted(m, x):
    y = m.linear(x)
    print(f"{{mean}} {y.mean():.3f}, max {100 * y.max().item():8.2f}, {y[0].tolist()}")
    print("sum: " + str(y.sum().item()), y.argmax().item(), end="!\n")
    return y.relu()


@case("ok")
def write_to_streams(m, x):
    y = m.linear(x)
    sys.stdout.write(f"{y.min().item()}\n")
    print(y[0, 0], file=sys.stderr)
    return y.relu()


def reports(layer, x):
    y = layer(x).relu()
    print(f"largest: {y.max().item():.3f}, mean: {y.double().mean():.3f}")
    return y


@case("ok")
def prints_from_code_that_runs_again(m, x):
    for layer in (m.linear, m.other, m.linear):
        x = reports(layer, x)
    return x


@case("ok")
def print_with_percent(m, x):
    y = m.linear(x)
    print("{mean} %.3f" % y.mean().item())  # noqa: UP031
    best, top = y.argmax().item(), y.max().item()
    print("%s: %+08.2e%% at %5d, %s %g" % ("top", top, best, top, y.min()))  # noqa: UP031
    return y.relu()


@case("ok")
def print_with_percent_in_eager_code(m, x):
    eagerly(lambda: print("mean %.3f" % x.mean().item()))()  # noqa: UP031
    return m.linear(x)


@case("guarded")
def text_steers(m, x):
    return m.linear(x) * float(f"{x.mean().item():.4f}")


# Numbers.


@case("ok")
def item_scales(m, x):
    scale = m.linear(x).abs().max().item()
    print("between")
    return m.other(x) / (scale + 1) + math.sqrt(scale)


@case("ok")
def item_is_returned(m, x):
    y = m.linear(x)
    return {"y": y, "loss": y.mean().item(), "best": y.argmax().item() + 1}


@case("ok")
def item_in_eager_code(m, x):
    return m.other(eagerly(lambda y: y / max(y.abs().max().item() * 2, 1e-6))(m.linear(x)))


@case("ok")
def item_indexes(m, x):
    row = x.sum(1).argmax().item()
    return m.linear(x)[row] + x[: row + 1].mean(0)


@case("ok")
def item_branch_same_side(m, x):
    return m.linear(x) if x.mean().item() > 0 else m.other(x)


@case("guarded", shift=-5)
def item_branch_other_side(m, x):
    return m.linear(x) if x.mean().item() > 0 else m.other(x)


@case("guarded", shift=3)
def item_counts_a_loop(m, x):
    for _ in range(x.mean().int().item()):
        x = m.linear(x)
    return x


@case("ok")
def item_goes_to_c(m, x):
    return eagerly(lambda y: y * math.exp(y.mean().item()))(m.linear(x))


@case("refused")
def item_goes_to_numpy(m, x):
    return eagerly(lambda y: y * float(np.tanh(y.mean().item())))(m.linear(x))


@case("ok")
def float_of_a_tensor(m, x):
    y = m.linear(x)
    print(f"mean {float(y.mean()):.3f}, best {int(y.argmax())}")
    return y / float(y.abs().max())


@case("ok")
def list_of_numbers(m, x):
    low, high = torch.stack([x.min(), x.max()]).tolist()
    return m.linear(x).clamp(low - 2, high - 2)


# Branches and loops.


@case("ok")
def branch_same_side(m, x):
    y = m.linear(x)
    if x.sum() > 0 and not torch.equal(x, y):
        y = y.sin()
    return y + x


@case("guarded", shift=30)
def while_loop(m, x):
    while x.max() > 1:
        x = x / 2
    return m.linear(x)


def noisy(layer, x):
    y = layer(x)
    print("inside", y.shape[0])
    return y.tanh()


@case("ok")
def loop_over_layers(m, x):
    for layer in (m.linear, m.other, m.linear):
        x = x + noisy(layer, x)
    return x


@case("ok")
def long_loop(m, x):
    for step in range(12):
        x = noisy(m.linear, x[: 64 - step])
    return x


@case("ok")
def nested_calls(m, x):
    return (lambda y: noisy(m.other, noisy(m.linear, y.cos())) * y)(x.sin()).sum(1)


@case("refused")
def catches_an_error(m, x):
    try:
        return eagerly(torch.linalg.cholesky)(-x.T @ x)
    except RuntimeError:
        return x


# Sizes that depend on values.


@case("ok")
def masked_then_counted(m, x):
    kept = m.linear(x)[x > 1.5]
    return x.sum() / len(kept)


@case("ok")
def masked_and_counted_eagerly(m, x):
    return eagerly(lambda y: y.sum() / y[x > 1.5].shape[0])(m.linear(x))


@case("ok")
def masked_eagerly(m, x):
    return eagerly(lambda y, z: y[z > 1.5].exp())(m.linear(x), x)


@case("guarded")
def iterates_over_a_mask(m, x):
    return eagerly(lambda y: sum(row for row in y[x[:, 0] > 1.5]))(m.linear(x))


# Eager work.


@case("ok")
def recurrent_layer(m, x):
    y, (hidden, _) = m.lstm(m.linear(x))
    return m.other(y) + hidden


@case("ok")
def many_spellings(m, x):
    def work(y):
        z = (2 - y.T) ** 2 / torch.tensor([3.0]) + torch.from_numpy(np.ones(64, "float32"))
        z[0, ::2] = y.data[::2, 1]
        z += torch.Tensor([1.0]) + (-2) ** (torch.arange(64) % 3)
        values, _ = z.max(dim=0)
        return F.dropout(m.norm(y), 0.5) * values[:, None] + torch.randn(4)

    return m.other(eagerly(work)(m.linear(x)))


def _scripted(y: torch.Tensor) -> torch.Tensor:
    return y.sin() * 2 if bool(y.abs().sum() > 0) else y


if hasattr(torch.jit, "script"):
    scripted = torch.jit.script(_scripted)

    @case("ok")
    def torchscript(m, x):
        return m.other(eagerly(lambda y: scripted(y.detach()))(m.linear(x)))


@case("refused")
def numpy_in_eager_code(m, x):
    return eagerly(lambda y: torch.from_numpy(np.sort(y.detach().numpy())))(m.linear(x))


@case("ok")
def tensor_made_out_of_sight(m, x):
    return eagerly(lambda y: nn.Parameter(y))(x.detach() + 1) * 2


@case("refused")
def break_in_vmap(m, x):
    return torch.vmap(lambda row: noisy(m.linear, row))(x)


# Modes.


@case("ok")
def break_in_no_grad(m, x):
    y = m.linear(x)
    with torch.no_grad():
        scale = y.abs().mean()
        print("inside")
        scale = eagerly(torch.sqrt)(scale) + y.std()
    return y / scale


@case("ok")
def break_in_autocast(m, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        y = eagerly(m.other.forward)(noisy(m.linear, x))
    return y, m.linear(x)


@case("ok")
def break_on_a_device(m, x):
    with torch.device("cpu"):
        return noisy(m.linear, x + torch.ones(4)) + torch.ones(4)


@case("guarded", between=lambda model: model.eval())
def mode_changes(m, x):
    return noisy(m.wide, x)


@case("ok", between=lambda model: model.eval())
def mode_does_not_matter(m, x):
    return noisy(m.linear, x)


# Gradients.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, talks):
        if talks:
            print("reversing", x.sum().item())
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad, None


reverse = Reverse.apply


@case("ok")
def break_in_a_function(m, x):
    y = m.linear(x)
    return m.other(reverse(y, True)) * y


@case("ok")
def function_in_eager_code(m, x):
    return m.other(eagerly(lambda y: reverse(y, False) * y)(m.linear(x)))


@case("ok")
def function_without_gradients(m, x):
    with torch.no_grad():
        y = reverse(m.linear(x), True)
    return m.other(y)


@case("ok")
def gradient_hook(m, x):
    y = m.linear(x)
    print("hooking")
    y.register_hook(lambda grad: grad * 0.1)
    return y.tanh()


@case("ok")
def gradient_hook_with_a_closure(m, x):
    y = m.linear(x)
    eagerly(lambda: y.register_hook(lambda grad: grad * x))()
    return y.tanh()


@case("ok")
def gradient_penalty(m, x):
    y = m.linear(x).tanh()
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y + slope.square()


def _checkpointed(reentrant, talks):
    def function(m, x):
        skip = m.other(x).detach().mean(0)

        def block(y):
            with torch.no_grad():
                scale = y.std()
            return (noisy(m.wide, y) if talks else m.wide(reverse(y, False))) * scale + skip

        return x + checkpoint(block, m.linear(x), use_reentrant=reentrant)

    function.__name__ = f"checkpoint_reentrant_{reentrant}_talks_{talks}"
    return function


for _reentrant in (False, True):
    for _talks in (False, True):
        case("ok", recomputes=True)(_checkpointed(_reentrant, _talks))


@case("ok", recomputes=True)
def checkpoints_in_checkpoints(m, x):
    apply = torch.utils.checkpoint.CheckpointFunction.apply
    return apply(lambda y: m.wide(apply(m.wide, True, y.sin())), True, x) + x


@case("ok", needs_grad=False)
def checkpoint_that_gives_no_gradient(m, x):
    return m.other(torch.utils.checkpoint.CheckpointFunction.apply(m.linear, True, x))


# State.


@case("ok")
def writes_through_a_view(m, x):
    y = m.linear(x)
    head = y[:, :2]
    print("between")
    y += x
    print("between")
    return head * 2


@case("ok", needs_grad=False)
def writes_to_its_input(m, x):
    x.mul_(2)
    return noisy(m.linear, x)


@case("ok")
def updates_buffers(m, x):
    y = noisy(m.norm, x)
    m.total = m.total * 0.5 + y.detach().mean(0)
    return noisy(m.norm, y) + m.total


@case("ok")
def keeps_its_last_result(m, x):
    m.cache = noisy(m.linear, x).mean().item()
    return x * m.cache


@case("refused")
def caches_its_first_input(m, x):
    if m.cache is None:
        m.cache = x.detach().mean(0)
    return noisy(m.linear, x) - m.cache


@case("refused")
def initializes_itself_from_its_first_input(m, x):
    if m.cache is None:
        m.cache = True
        m.total.copy_(x.detach().mean(0))
    return noisy(m.linear, x) - m.total


@case("refused")
def makes_a_layer_in_its_first_call(m, x):
    if m.cache is None:
        m.cache = nn.PReLU()
    return m.cache(x)


@case("refused")
def draws_a_table_in_its_first_call(m, x):
    if m.cache is None:
        m.cache = torch.rand(4)
    return noisy(m.linear, x) * m.cache


@case("ok")
def builds_a_table_in_its_first_call(m, x):
    if m.cache is None:
        m.cache = torch.arange(4.0).exp()
    return noisy(m.linear, x) * m.cache


@case("refused")
def counts_in_python(m, x):
    m.count += 1
    return noisy(m.linear, x) * (m.count > 2)


@case("refused")
def sums_in_python(m, x):
    m.count += x.mean().item()
    return m.linear(x)


@case("refused")
def appends_to_a_list(m, x):
    m.history.append(x.mean().item())
    return m.linear(x) * len(m.history)


@case("refused")
def draws_in_python(m, x):
    return m.linear(x) * (random.random() < 2)


@case("refused")
def seeds_the_generator(m, x):
    torch.manual_seed(1234)
    return m.linear(x) + torch.rand(4)
