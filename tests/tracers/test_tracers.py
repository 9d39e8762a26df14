"""Tracers that combine, their selectors, and the module that they make."""

import concurrent.futures
import copy
import gc
import itertools
import math
import pickle
import sys
import time

import library
import pytest
import torch
from common import Calls, calls
from torch import fx, nn
from torch.testing import assert_close

import fxkit

X = torch.randn(2, 4)
BOTH_WAYS = pytest.mark.parametrize("args", [None, (X,)], ids=["symbolic", "example"])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.ReLU()
        self.gain = nn.Parameter(torch.ones(4))

    def forward(self, x):
        return self.relu(self.linear(x)) * self.gain


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks, self.spare = nn.ModuleList([Block(), Block()]), Block()
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return library.rotate_half(x + self.shift).sum() / math.sqrt(x.size(1)) + torch.ones(2)


def test_an_ordinary_model_gives_the_graph_of_symbolic_trace():
    ours, theirs = fxkit.trace(Net()), fx.symbolic_trace(Net())
    assert ours.code == theirs.code
    assert [node.meta.get("nn_module_stack") for node in ours.graph.nodes] == [
        node.meta.get("nn_module_stack") for node in theirs.graph.nodes
    ]


def test_leaves_and_inlining():
    assert calls(fxkit.LeafTracer(inline=nn.ReLU).trace(Block())) == ["linear", "relu", "mul"]
    model = Net()
    for leaves in Block, "blocks.*", "blocks", "**.[01]", list(model.blocks):
        assert calls(fxkit.trace(model, leaves=leaves))[:2] == ["blocks.0", "blocks.1"]
    traced = fxkit.trace(model, leaves=Block, inline="blocks.1")
    assert calls(traced)[:2] == ["blocks.0", "blocks.1.linear"]


@BOTH_WAYS
def test_a_function_can_be_a_leaf_and_a_box_can_be_inlined(args):
    traced = fxkit.trace(Calls(library.rotate_half), args, leaves=library.rotate_half)
    assert [n.name for n in traced.graph.nodes if "opaque" in fxkit.tags(n)] == ["rotate_half"]
    box, boxed = fxkit.wrap(library.rotate_half), fxkit.wrap(Block())
    traced = fxkit.trace(nn.Sequential(Calls(box), boxed), args, inline=[box, boxed])
    assert {"cat", "1.linear"} <= set(calls(traced))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"leaves": "blokcs.*"}, "blocks"),
        ({"leaves": "linear"}, r"\*\*\.linear"),
        ({"leaves": 3}, "no selector"),
        ({"inline": [int]}, "no selector"),
        ({"leaves": Block()}, "no part of the model"),
        ({"leafs": Block}, "Did you mean 'leaves'"),
        ({"tracer": fxkit.LeafTracer, "tags": {}}, "no option 'tags'"),
        ({"tracer": fxkit.Tracer()}, "subclass"),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.trace(Net(), **options)


def test_only_modules_and_functions_are_traced():
    with pytest.raises(fxkit.TraceError, match="the class Net"):
        fxkit.trace(Net)


class LowerRelu(fx.Tracer):
    def is_leaf_module(self, m, qualname):
        return not isinstance(m, nn.ReLU) and super().is_leaf_module(m, qualname)


class Foo(fx.Tracer):
    def trace(self, *args, **kwargs):
        graph = super().trace(*args, **kwargs)
        graph.traced_by = "foo"
        return graph

    def create_node(self, *args, **kwargs):
        node = super().create_node(*args, **kwargs)
        node.tag = "foo"
        return node


def test_tracers_combine_in_any_order_with_other_peoples():
    ours = fxkit.LeafTracer, fxkit.TaggingTracer, fxkit.AutowrapTracer
    for bases in itertools.permutations((*ours, LowerRelu, Foo)):
        options = {"leaves": "blocks.0", "tags": {"rest": "blocks.1"}, "wrap": [library]}
        graph = type("Mixed", bases, {})(**options).trace(Net())
        assert calls(graph)[:6] == [
            "blocks.0",
            "blocks.1.linear",
            "relu",
            "mul",
            "add",
            "rotate_half",
        ]
        assert graph.traced_by == "foo" and all(node.tag == "foo" for node in graph.nodes)
        assert sum("opaque" in fxkit.tags(node) for node in graph.nodes) == 2


@BOTH_WAYS
def test_somebody_elses_tracer_can_be_given_to_trace(args, capsys):
    class Swaps(fx.Tracer):
        def call_module(self, m, forward, args, kwargs):
            print("at", self.path_of_module(m))
            if isinstance(m, nn.ReLU):
                return self.create_proxy("call_function", torch.tanh, args, kwargs) * 2
            return super().call_module(m, forward, args, kwargs)

    model = Block()
    traced = fxkit.trace(model, args, tracer=Swaps)
    assert capsys.readouterr().out == "at linear\nat relu\n"
    assert_close(traced(X), model.linear(X).tanh() * 2)
    assert not capsys.readouterr().out


@fx.wrap
def wrapped_by_torch(x):
    return x if x.sum() > 0 else -x


@BOTH_WAYS
def test_the_wrapping_of_stock_fx_is_honoured(args):
    def model(x):
        return library.clip(wrapped_by_torch(x))

    traced = fxkit.trace(model, args, autowrap_modules=(library,))
    assert calls(traced)[-2:] == ["wrapped_by_torch", "clip"]
    assert_close(traced(-X * 9), model(-X * 9))


def test_concrete_args_and_variadic_signatures_work_as_in_stock_fx():
    graph = fxkit.LeafTracer().trace(lambda x, flip: -x if flip else x, {"flip": True})
    assert_close(fx.GraphModule({}, graph)(X, True), -X)
    traced = fxkit.trace(lambda *parts, gain, **more: parts[1] * gain + more["shift"])
    assert traced(1, 2, gain=3, shift=4) == 10


def test_an_optional_argument_is_guarded_only_if_the_model_tests_it():
    def passes_on(x, bias=None):
        return nn.functional.layer_norm(x, (4,), bias=bias)

    assert_close(fxkit.trace(passes_on)(X), passes_on(X))
    with pytest.raises(fxkit.GuardError, match="bias"):
        fxkit.trace(lambda x, bias=None: x if bias is None else x + bias)(X)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: sum(x),
        lambda x: x / len(x),
        lambda x: x * 2 if x.dtype is torch.float32 else x,
        lambda x: x * 2 if x.shape[0] in {1, 2} else x,
        lambda x: x * 2 if str(x.device) == "cpu" else x,
    ],
)
def test_what_needs_values_is_refused_with_the_line_and_the_fix(model):
    with pytest.raises(fxkit.TraceError, match=r"(?s)test_tracers\.py.*lambda x.*example.*wrap="):
        fxkit.trace(model)


ASSERTS = """
def plain(x):
    assert x.dim() == 2
def negated(x):
    assert not x.dim() == 1, "flat"
def both(x):
    assert x.dim() > 0 and x.shape[-1] == 4, "wide"
def either(x):
    assert x.dim() == 2 or x.shape[0] == 7, "neither"
def chained(x):
    assert 1 < x.dim() < 3, "between"
def formatted(x):
    assert x.dim() == 2, (
        f"got {x.shape}"
    )
"""


@pytest.mark.parametrize(
    "name, message",
    [
        *[("plain", "x.dim"), ("negated", "flat"), ("both", "wide"), ("either", "neither")],
        *[("chained", "between"), ("formatted", r"got torch.Size\(\[3\]\)")],
    ],
)
def test_an_assert_is_checked_when_the_graph_runs(name, message, tmp_path):
    path, namespace = tmp_path / "asserts.py", {}  # pytest rewrites the asserts of this file.
    path.write_text(ASSERTS)
    exec(compile(ASSERTS, path, "exec"), namespace)
    traced = fx.GraphModule({}, fxkit.AssertTracer().trace(lambda x: namespace[name](x) or x))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert traced(X) is X
    with pytest.raises(AssertionError, match=message):
        traced(torch.ones(3))


@BOTH_WAYS
def test_the_result_shares_state_and_can_be_edited_alone(args):
    model = Net()
    attributes = set(vars(model))
    traced = fxkit.trace(model, args)
    assert set(vars(model)) == attributes
    assert list(traced.state_dict()) == list(model.state_dict())
    assert list(map(id, traced.parameters())) == list(map(id, model.parameters()))
    assert traced.blocks[0].linear is model.blocks[0].linear
    traced.blocks[0].linear = nn.Identity()
    assert isinstance(model.blocks[0].linear, nn.Linear)
    traced.load_state_dict({"shift": torch.zeros(4)}, strict=False)
    model.blocks[0].linear = nn.Identity()
    assert_close(traced(X), model(X))


@BOTH_WAYS
def test_state_that_a_module_saves_its_own_way_is_kept(args):
    class Versioned(Block):
        def get_extra_state(self):
            return 3

        def set_extra_state(self, state):
            assert state == 3

    for model in Versioned(), nn.Sequential(Versioned()):
        traced = fxkit.trace(model, args)
        assert list(traced.state_dict()) == list(model.state_dict())
        traced.load_state_dict(model.state_dict())


@BOTH_WAYS
def test_a_function_brings_along_the_modules_that_it_names(args):
    block = Block()
    traced = fxkit.trace(lambda x: block(x).sum(), args)
    assert "block.linear" in calls(traced) and set(traced.parameters()) == set(block.parameters())


@BOTH_WAYS
@pytest.mark.parametrize("through", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))])
def test_a_copy_is_not_traced_again(args, through):
    def model(x):
        y = nn.functional.max_pool1d(torch.ops.aten.sin.default(x), 1)
        view = y[0]
        y += 1
        return view

    traced = fxkit.trace(model, args)
    assert through(traced).code == traced.code
    assert_close(through(traced)(X), model(X))


def watched():
    things = nn.Module, torch.no_grad, torch.autocast, math, library, torch.utils.checkpoint
    functions = torch.compiler.is_compiling, library.clip, library.rotate_half, Net.forward
    return (
        [dict(vars(one)) for one in things],
        [one.__code__ for one in functions],
        sys.stdout,
        gc.isenabled(),
    )


@BOTH_WAYS
def test_nothing_stays_patched_after_an_error(args):
    fxkit.trace(Net(), args)
    before = watched()
    with pytest.raises(fxkit.TraceError):
        fxkit.trace(nn.Sequential(Net(), Calls(lambda x: 1 / 0)), args, wrap=library.rotate_half)
    assert watched() == before


def test_tracing_in_threads_disturbs_neither_each_other_nor_eager_code():
    class Plain(Net):
        def forward(self, x):
            return super().forward(x) * (2 if self.training else 3) + torch.compiler.is_compiling()

    model = Plain()
    expected = model(X)

    def work(index):
        if index % 3 == 0:
            return all(torch.equal(model(X), expected) for _ in range(50))
        wrap, args = [library.rotate_half] * (index % 3 == 1), (X,) if index % 2 else None
        return ("rotate_half" in calls(fxkit.trace(model, args, wrap=wrap))) == bool(wrap)

    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(60)))


@BOTH_WAYS
def test_a_callback_of_the_garbage_collector_is_no_part_of_the_model(args):
    moments = []

    def note(phase, info):
        moments.append(time.perf_counter())

    def model(x):
        gc.collect(0)
        return -x

    gc.callbacks.append(note)
    try:
        traced = fxkit.trace(model, args)
    finally:
        gc.callbacks.remove(note)
    assert_close(traced(X), -X)
    assert set(map(type, moments)) == {float}
