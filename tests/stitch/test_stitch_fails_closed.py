"""What a stitch has built in is guarded or refused, and stitching harms nothing else."""

import copy
import gc
import itertools
import pickle
import queue
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from breaks import eagerly, noisy
from common import Calls
from torch import nn
from torch.testing import assert_close

import fxkit

X = torch.arange(1.0, 13.0).view(3, 4)
wants_gradients = torch.is_grad_enabled


def stitched(model, *args, **options):
    return fxkit.stitch(model, args, **options).module


@pytest.mark.parametrize(
    ("question", "mode"),
    [
        (lambda y: wants_gradients(), torch.no_grad),
        (lambda y: torch.is_inference_mode_enabled(), torch.inference_mode),
        (lambda y: y.requires_grad, torch.no_grad),
    ],
    ids=["alias", "inference", "computed tensor"],
)
def test_a_mode_that_the_model_depends_on_is_guarded(question, mode):
    linear = nn.Linear(4, 4)
    model = Calls(lambda x: x * 2 if question(linear(x)) else x * 3)
    module = stitched(model, X)
    assert_close(module(-X), model(-X))
    with mode(), pytest.raises(fxkit.GuardError):
        module(X)


def with_gradient():
    tensor = X.clone()
    tensor.grad = X.clone()
    return tensor


@pytest.mark.parametrize(
    ("question", "other"),
    [
        (lambda x: x.grad is None, with_gradient()),
        (lambda x: x.is_sparse, X.to_sparse()),
        (lambda x: x.is_leaf, X.clone().requires_grad_() * 1),
        (lambda x: x.storage_offset() == 0, torch.ones(5, 4)[2:]),
        (lambda x: x.sin().is_contiguous(), torch.ones(4, 3).T),
    ],
    ids=["grad", "layout", "is_leaf", "offset", "strides"],
)
def test_a_fact_about_an_input_is_guarded_only_if_it_is_asked_for(question, other):
    module = stitched(lambda x: x.to_dense() * (2 if question(x) else 3), X)
    with pytest.raises(fxkit.GuardError):
        module(other)
    assert_close(stitched(lambda x: x.to_dense() * 2, X)(other), other.to_dense() * 2)


def test_what_a_box_asks_is_its_own_affair():
    box = fxkit.wrap(lambda x: x * 2 if torch.is_grad_enabled() else x * 3)
    module = stitched(Calls(eagerly(lambda x: box(x))), X)
    with torch.no_grad():
        assert_close(module(X), X * 3)


def test_a_weights_dtype_is_followed_and_its_need_for_a_gradient_guarded():
    class Scores(nn.Embedding):
        def forward(self, tokens):
            scores = super().forward(tokens).float().to(self.weight.dtype)
            return scores * 2 if self.weight.requires_grad else scores

    tokens = torch.tensor([1, 2])
    module = stitched(Scores(5, 4), tokens)
    torch.compile(module, backend="eager", fullgraph=True)(tokens)
    assert copy.deepcopy(module).double()(tokens).dtype == torch.float64
    with pytest.raises(fxkit.GuardError):
        copy.deepcopy(module).requires_grad_(False)(tokens)


@pytest.mark.parametrize(
    "are_same", [lambda a, b: id(a) == id(b), lambda a, b: a.data_ptr() == b.data_ptr()]
)
def test_inputs_that_the_model_tells_apart_must_stay_apart(are_same):
    module = stitched(lambda a, b: a if are_same(a, b) else a + b, X, -X)
    assert_close(module(X, X + 1), 2 * X + 1)
    with pytest.raises(fxkit.GuardError):
        module(X, X)


def test_an_attribute_of_an_input_is_read_on_each_call():
    x = X.clone()
    x.scale = 2.0
    module = stitched(lambda x: x * x.scale, x)
    assert_close(module(x), X * 2)
    x.scale = 3.0
    assert_close(module(x), X * 3)


def test_a_box_that_returned_none_must_do_so_again():
    box = fxkit.wrap(lambda x: x.neg() if x.sum() < 0 else None)
    module = stitched(Calls(eagerly(lambda x: x if box(x) is None else x * 0)), X)
    with pytest.raises(fxkit.GuardError):
        module(-X)


class Jumps(nn.Module):
    """On the example, what it reads back makes no difference."""

    last = None

    def __init__(self, summary):
        super().__init__()
        self.summary = summary

    def forward(self, x):
        now = self.summary(x)
        has_jumped = self.last is not None and abs(now - self.last) > 1000
        self.last = now
        return x * 0 if has_jumped else x * 1


def test_state_that_the_next_call_reads_back_is_refused_or_guarded():
    with pytest.raises(fxkit.TraceError, match="last"):
        stitched(Jumps(torch.sum), X)
    with pytest.raises(fxkit.FxkitError):
        stitched(Jumps(lambda x: x.sum().item()), X)(X * 1000)


def test_a_table_that_grows_is_computed_anew_only_if_its_beginning_stays():
    class Ramp(nn.Module):
        table, is_relative = None, False

        def forward(self, x):
            if self.table is None or len(self.table) < len(x):
                self.table = torch.arange(len(x))[:, None] / (len(x) if self.is_relative else 8)
            return x + self.table[: len(x)]

    module, eager = stitched(Ramp(), X, dynamic=True), Ramp()
    for x in -X, X[:2]:
        assert_close(module(x), eager(x))
    Ramp.is_relative = True
    with pytest.raises(fxkit.TraceError, match=r"Ramp\.table"):
        stitched(Ramp(), X, dynamic=True)


def in_a_pool(x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(lambda: x.sum().item()).result() + x


def in_a_thread(x):
    found = []
    thread = threading.Thread(target=lambda: found.append(x.sum().item()))
    thread.start()
    thread.join()
    return x + found[0]


@pytest.mark.skipif(sys.version_info < (3, 12), reason="Python does not report the iterator.")
def test_an_iterator_that_outlives_the_call_is_refused():
    scales = itertools.cycle([1] * 8 + [2])
    with pytest.raises(fxkit.TraceError, match="iterator"):
        stitched(lambda x: x * next(scales), X)
    assert_close(stitched(lambda x: x * next(iter([2])), X)(X), X * 2)


@pytest.mark.parametrize(
    ("model", "args", "message"),
    [
        (in_a_pool, (X,), "another thread"),
        (in_a_thread, (X,), "another thread"),
        (lambda x, table: x * table[0], (X, np.ones(2)), "NumPy"),
    ],
)
def test_a_value_that_no_graph_can_follow_is_refused(model, args, message):
    with pytest.raises(fxkit.TraceError, match=message):
        stitched(model, *args)


def test_names_that_generated_code_cannot_spell():
    model = nn.Sequential()
    for name in ("self", "in", "graph", "meta", "a b"):
        model.add_module(name, nn.Linear(4, 4))
    box = fxkit.wrap(lambda **values: sum(values.values()))
    module = pickle.loads(pickle.dumps(stitched(model, X)))
    assert_close(module(-X), model(-X))
    assert list(module.state_dict()) == list(model.state_dict())
    assert_close(stitched(Calls(eagerly(lambda x: box(**{"a.b": x}))), X)(-X), -X)


def test_a_stitch_keeps_nothing_alive():
    def use():
        linear = nn.Linear(4, 4)
        stitched(lambda x: noisy(linear, x), X)(X)
        return weakref.ref(linear.weight)

    weight = use()
    gc.collect()
    assert weight() is None


def test_another_thread_prints_draws_and_compiles_meanwhile(capsys):
    class Doubles(torch.autograd.Function):
        symbolic = staticmethod(lambda g, x: g.op("Add", x, x))
        forward = staticmethod(lambda ctx, x: x * 2)

    results, streams = queue.SimpleQueue(), (sys.stdout, sys.stderr)

    def work():
        print("elsewhere")
        compiled = torch.compile(lambda x: Doubles.apply(x), backend="eager", fullgraph=True)
        results.put((compiled(X), torch.rand(()).item()))

    @fxkit.wrap
    def meanwhile(x):
        pool.submit(work).result()
        return x + 1

    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()  # It starts the thread.
        stitched(Calls(eagerly(lambda x: meanwhile(x))), X)
    doubled, drawn = zip(*(results.get() for _ in range(results.qsize())), strict=True)
    assert (sys.stdout, sys.stderr) == streams
    assert capsys.readouterr().out == "elsewhere\n" * len(drawn)
    assert all(torch.equal(tensor, X * 2) for tensor in doubled)
    assert len({*drawn, torch.rand(()).item()}) == len(drawn) + 1
