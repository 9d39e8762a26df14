"""Ways in which a box could give a wrong gradient, hang, or harm a run on a GPU."""

import copy
import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import Calls, gradient
from stages import compiled
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import fxkit
from fxkit._operators.real_runs import MadeUpRuns

# Memory that a compiler reuses.


def test_a_box_that_writes_after_a_recomputed_operand():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c = (nn.Linear(16, 16, bias=False) for _ in range(3))
            self.norm = nn.BatchNorm1d(16)

        def forward(self, x):
            return self.c(self.b(self.norm(checkpoint(self.a, x, use_reentrant=False))))

    model, x, grad = Model(), torch.randn(8, 16), torch.randn(8, 16)
    reference = copy.deepcopy(model)
    fxkit.wrap(model.norm)
    reference(x).backward(grad)
    torch.compile(model, fullgraph=True)(x).backward(grad)
    for got, want in zip(model.parameters(), reference.parameters(), strict=True):
        assert_close(got.grad, want.grad, rtol=1e-3, atol=1e-4)


class OnContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.x = x[:]
        return x * x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad * ctx.x


def counting(x, count):
    count.add_(1)
    return x.sin() * count.clone()


REUSED = {
    "pure": lambda x, count: x.sin(),
    "random": lambda x, count: F.dropout(x.sin(), 0.5),
    "writes": counting,
    "prints": lambda x, count: (print(end="."), x.sin())[1],
    "saves views": lambda x, count: x[:2].T @ x[1:3].expand(2, -1),
    "keeps it on ctx": lambda x, count: F.dropout(OnContext.apply(x), 0.5),
}


@pytest.mark.parametrize("name", REUSED)
def test_a_backward_reads_its_own_arguments(name):
    """The operators are called as a compiler may call them, which bumps no version."""
    body, seen, x = REUSED[name], [], torch.randn(4, 3)
    box = fxkit.wrap(body)
    gradient(compiled(lambda x: box(x, torch.ones(())), seen), x)
    forward, backward = (next(filter(fxkit.box_of, graph.graph.nodes)) for graph in seen)
    train = forward.target if name != "prints" else forward.args[1]  # It is under `with_effects`.
    torch.manual_seed(0)
    expected = gradient(lambda x: body(x, torch.ones(())), x)

    torch.manual_seed(0)
    reused, count = x.clone(), torch.ones(())
    with torch.no_grad():
        result, *others = tree_leaves(train(reused, count))
        reused.data.fill_(7)
        grads = [torch.ones_like(result)]
        if name == "prints":  # It is opaque, so its backward takes a tape.
            found = backward.target(others[-1], *grads, x.clone(), count, backward.args[-1])
        else:
            saved = others[len(others) - len(backward.args[3:]) :]
            found = backward.target(*grads, x.clone(), count, *saved)
    assert_close(found, expected)


def test_a_copied_residual_frees_the_operand_and_repeats_the_draws():
    box = fxkit.wrap(lambda x: torch.dropout(x.sin(), 0.5, True))
    x = torch.randn(100, requires_grad=True)
    hidden = x * 2
    memory = torch.multiprocessing.reductions.StorageWeakRef(hidden.untyped_storage())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().clone(), lambda t: t):
        result = compiled(lambda x: box(x))(hidden)
    del hidden
    assert memory.expired()
    result.sum().backward()
    assert_close(x.grad, (result != 0) * 4 * (2 * x).cos())


# Made-up values.


def settle(x):
    while x.abs().max() > 1e-3:
        x = x * x
    return x


def settle_in_numpy(x):
    values = x.numpy()
    while np.abs(values).max() > 1e-3:
        values = values * values
    return torch.from_numpy(values.copy())


ROUTES_WITH_AN_EXAMPLE = {
    "compiled": lambda box, x: compiled(lambda x: box(x))(x),
    "compiled, computed": lambda box, x: compiled(lambda x: box((x * 2).div_(2)))(x),
    "dynamic": lambda box, x: compiled(lambda x: box(x), dynamic=True)(x),
    "exported": lambda box, x: torch.export.export(Calls(box), (x,)).module()(x),
    "lowered": lambda box, x: fxkit.lower(fx.symbolic_trace(lambda x: box(x)), (x,))(x),
}


@pytest.mark.parametrize("body", [settle, settle_in_numpy])
@pytest.mark.parametrize("route", ROUTES_WITH_AN_EXAMPLE)
def test_a_body_sees_no_values_but_the_examples(route, body):
    spy, x = queue.SimpleQueue(), torch.tensor([0.5, 0.25, 0.75])

    @fxkit.wrap
    def box(x):
        spy.put(bool((x == torch.tensor([0.5, 0.25, 0.75])).all()))
        return body(x)

    assert_close(ROUTES_WITH_AN_EXAMPLE[route](box, x), body(x))
    assert all(spy.get() for _ in range(spy.qsize()))


@pytest.mark.parametrize("body", [settle, settle_in_numpy])
def test_without_an_example_a_loop_that_never_ends_is_stopped(body, monkeypatch):
    monkeypatch.setattr(MadeUpRuns, "LEAST_SECONDS", 0.2)
    box, x = fxkit.wrap(body), torch.full((4,), 0.5)
    program = torch.export.export(Calls(lambda x: box(x * 1)), (x,))
    assert_close(program.module()(x), body(x))


def test_made_up_values_never_reach_an_accelerator():
    box = fxkit.wrap(settle)
    with FakeTensorMode(), pytest.raises(fxkit.LoweringError, match=r"cuda.*register_fake"):
        box(torch.empty(4, device="cuda"))


def test_a_size_that_no_operand_has_may_depend_on_values():
    unique = fxkit.wrap(lambda x: torch.from_numpy(np.unique(x.numpy())))
    function = compiled(lambda x: unique(x).mean())
    for x in torch.tensor([1.0, 1, 2, 3]), torch.tensor([1.0, 1, 1, 3]):
        assert_close(function(x), unique(x).mean())


def test_a_path_that_the_example_does_not_take_gets_its_gradient():
    box = fxkit.wrap(lambda x, y: x * 2 if x.sum() > 0 else x * y, strict=False)
    function = compiled(lambda x, y: box(x, y))
    function(torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True))
    x = torch.full((2,), -3.0, requires_grad=True)
    assert_close(gradient(lambda y: function(x, y), torch.ones(2)), x.detach())


# What a GPU would need.


def test_an_operator_with_effects_stays_out_of_cuda_graphs():
    say, seen = fxkit.wrap(lambda x: print(end="")), []
    torch.compile(lambda x: (say(x), x.sin())[1], fullgraph=True)(torch.ones(2))
    compiled(lambda x: (say(x), x.cos())[1], seen)(torch.ones(2))
    (node,) = filter(fxkit.box_of, seen[0].graph.nodes)
    assert node.args[1].name() in torch._inductor.config.custom_should_partition_ops


def test_a_backward_in_a_dry_run_stays_on_its_thread():
    spy = queue.SimpleQueue()
    box = fxkit.wrap(lambda x: (spy.put(torch.autograd.is_multithreading_enabled()), x.sin())[1])
    fxkit.trace(Calls(box), (torch.ones(2),))
    assert spy.get_nowait() is False


def test_a_recurrent_box_compiles_in_another_thread():
    layer, x = nn.GRU(2, 2), torch.ones(1, 1, 2)
    with fxkit.Registry(layer), ThreadPoolExecutor(1) as pool:
        assert_close(pool.submit(compiled(lambda x: layer(x)), x).result(), layer(x))


def test_a_slice_by_a_size_is_not_frozen_at_the_example():
    box = fxkit.wrap(lambda x: x[: x.shape[0] // 2])
    box.register_fake(lambda x: x.new_empty(x.shape[0] // 2))
    compiled = torch.compile(lambda x: box(x) * 2, backend="aot_eager", dynamic=True)
    assert compiled(torch.ones(6)).shape == (3,)
    with pytest.raises(fxkit.LoweringError, match="Return a clone"):
        compiled(torch.ones(10))


def test_a_default_before_further_positional_arguments_stays():
    box = fxkit.wrap(lambda x, dims=(), scale=2, /, *rest: (x + rest[0]) * scale)
    box.register_kernel("cpu")(lambda x, dims=(), scale=2, /, *rest: (x + rest[0]) * scale)
    compiled = torch.compile(lambda x: box(x, (), 2, x), backend="aot_eager", fullgraph=True)
    assert compiled(torch.ones(2)).tolist() == [4, 4]
