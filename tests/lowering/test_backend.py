"""``fxkit.backend``: passes see boxes, the compiler does not, and no result changes."""

import copy
import operator

import boxes
import methods
import pytest
import torch
import torch.nn.functional as F
from common import Calls, gradient, skip_on_old_torch
from graphs import aot_backend, custom_ops, ops
from judge import judge
from torch import fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit


class Norm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(4) + 0.5)

    def forward(self, x):
        return (
            x
            * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6).to(x.dtype)
            * self.weight
        )


def opened(function, *passes, keep=(), **options):
    """The compiled function, its backend, and the list that gets AOTAutograd's graphs."""
    seen = []
    backend = fxkit.backend(*passes, keep=keep, compiler=aot_backend(seen.append))
    return torch.compile(function, backend=backend, **{"fullgraph": True} | options), backend, seen


def test_passes_see_boxes_and_the_compiler_gets_the_plain_model():
    model, x, plain = nn.Sequential(Norm(), nn.Linear(4, 4), Norm()), torch.randn(3, 4), []
    expected = gradient(torch.compile(model, backend=aot_backend(plain.append)), x)
    in_pass = []
    with fxkit.Registry(Norm):
        step, backend, seen = opened(model, lambda module: in_pass.extend(custom_ops(module)))
        assert_close(gradient(step, x), expected)
    assert in_pass == ["Norm", "Norm"] and not backend.kept
    assert [sorted(ops(graph)) for graph in seen] == [sorted(ops(graph)) for graph in plain]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", boxes.CASES)
def test_a_box_of_the_corpus_equals_eager(name):
    with methods.while_judged:
        assert judge(boxes.CASES[name], methods.wrapped_backend) == ("ok", "")


def test_sizes_stay_dynamic_and_a_branch_on_one_is_guarded():
    box = fxkit.wrap(lambda x, rows: x.view(-1) / rows if x.shape[0] > 4 else x.view(-1).sin())
    step, backend, seen = opened(lambda x: box(x + 1, x.shape[0]), dynamic=True)
    for rows in 5, 7, 3, 4:
        x = torch.randn(rows, 2)
        assert_close(step(x), box(x + 1, rows))
    assert len(seen) == 2 and not backend.kept


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.round()

    @staticmethod
    def backward(ctx, grad):
        return grad


class Swapped(torch.autograd.Function):
    """Its backward calls the operators of the true one, but on other values."""

    @staticmethod
    def forward(ctx, first, second):
        ctx.save_for_backward(first, second)
        return first * second

    @staticmethod
    def backward(ctx, grad):
        first, second = ctx.saved_tensors
        return grad * first, grad * second


def seeded(x):
    torch.manual_seed(3)
    return x * torch.rand_like(x)


def forked(x):
    with torch.random.fork_rng(devices=[]):
        noise = torch.rand_like(x)
    return x * noise * torch.rand_like(x)


def hooked(x):
    y = x * 2
    y.register_hook(lambda grad: grad * 5)
    return y.sin()


def without_grad(x):
    with torch.no_grad():
        scale = x.abs().max()
    return x / scale


def in_bfloat16(x):
    with torch.autocast("cpu"):
        return (x @ x.T).float()


inner = fxkit.wrap(lambda x: x.tanh() * 2)
BODIES = {
    "function": (lambda x: StraightThrough.apply(x * 3), "backward of its own"),
    "same_operators": (lambda x: Swapped.apply(x.sin(), x * 2), "backward of its own"),
    "seed": (seeded, "generator"),
    "fork": (forked, "generator"),
    "hook": (hooked, "backward of its own"),
    "checkpoint": (lambda x: checkpoint(torch.exp, x, use_reentrant=False), "checkpoint"),
    "branch": (lambda x: x.cos() if x.sum() > 0 else x.sin(), "real values"),
    "mask": (lambda x: x[x > 0].sum(), "real values"),
    "print": (lambda x: (print(end=" "), x * 2)[1], "effects"),
    "no_grad": (without_grad, None),
    "autocast": (in_bfloat16, None),
    "constant": (lambda x: x * torch.tensor([1.0, 2, 3, 4]), None),
    "write": (lambda x: x.mul_(2).sin(), None),
    "view": (lambda x: x[1:].t(), None),
    "several": (lambda x: {"max": x.max(0)[0], "rows": x.shape[0]}["max"], None),
    "nested": (lambda x: inner(inner(x).exp()), None),
    "dropout": (lambda x: F.dropout(x, 0.5), None),
}


@pytest.mark.parametrize("name", BODIES)
def test_a_box_is_opened_only_if_that_changes_nothing(name):
    body, reason = BODIES[name]
    box, x = fxkit.wrap(body, name=f"opening::box_{name}"), torch.randn(4, 4)

    def model(x):
        hidden = x + 1
        return box(hidden).sum() + hidden.cos().sum()

    step, backend, seen = opened(model)
    found = []
    for function in step, model:
        torch.manual_seed(0)
        found.append(gradient(function, x))
    assert_close(*found)
    assert bool(custom_ops(seen[0])) == bool(backend.kept) == bool(reason), backend.kept
    assert not reason or reason in backend.kept[box.name]


def test_what_is_registered_or_asked_for_stays_also_inside_an_opened_box():
    names = ["asked", "backward", "kernel", "recompute"]
    asked, backward, kernel, recompute = (
        fxkit.wrap(lambda x: x.sin(), name=f"staying::{name}", recompute=name == "recompute")
        for name in names
    )
    backward.register_backward(lambda grad, x: grad * 7)
    kernel.register_kernel("cpu")(lambda x: x.sin())
    outer = fxkit.wrap(lambda x: recompute(kernel(backward(asked(x)))).exp())
    step, backend, seen = opened(lambda x: outer(x), keep="staying::asked")
    x = torch.randn(3)
    assert_close(gradient(step, x), gradient(outer, x))
    assert custom_ops(seen[0]) == names
    assert list(backend.kept) == [f"staying::{name}" for name in names]


def test_a_registry_or_a_class_selects_what_to_keep():
    model = nn.Sequential(Norm())
    with fxkit.Registry(Norm) as registry:
        for keep in Norm, registry:
            step, _, seen = opened(model, keep=keep)
            step(torch.ones(4))
            assert custom_ops(seen[0]) == ["Norm"]


def test_an_opened_body_follows_the_python_state_that_it_reads():
    settings = {"scale": 1.0}
    box, x = fxkit.wrap(lambda x: x * settings["scale"], name="opening::live"), torch.ones(2)
    step, backend, seen = opened(lambda x: box(x))
    for scale in 1.0, 2.0, 3.0, 4.0:
        settings["scale"] = scale
        assert_close(step(x), x * scale)
    assert len(seen) == 2 and "state that changes" in backend.kept["opening::live"]


SCALE = 1.0


class Scaled(nn.Module):
    def forward(self, x):
        return x * SCALE


def test_an_opened_module_follows_a_global_that_its_child_reads(monkeypatch):
    model, x = Calls(fxkit.wrap(nn.Sequential(Scaled()))), torch.ones(2)
    step, _, _ = opened(model)
    for scale in 1.0, 2.0:
        monkeypatch.setitem(globals(), "SCALE", scale)
        assert_close(step(x), x * scale)


def test_boxes_are_opened_in_their_modes_in_subgraphs_and_across_breaks():
    box = fxkit.wrap(lambda x: without_grad(x @ x).to(x.dtype) * (2 + torch.is_grad_enabled()))

    def model(x):
        with torch.no_grad():
            frozen = box(x)
        with torch.autocast("cpu"):
            x = box(x @ x).float()
        torch._dynamo.graph_break()
        return checkpoint(box, x, use_reentrant=False) * frozen

    step, backend, seen = opened(model, fullgraph=False)
    x = torch.randn(4, 4)
    assert_close(gradient(step, x), gradient(model, x), rtol=0.02, atol=0.1)  # It has bfloat16.
    assert not backend.kept and not any(map(custom_ops, seen))
    assert torch.is_grad_enabled()


def test_a_pass_may_change_dtypes_and_call_boxes():
    keeps_dtype = fxkit.wrap(lambda x: x.float().sin().to(x.dtype))
    added = fxkit.wrap(lambda x, y: x * y)

    def edit(module):
        graph = module.graph
        for node in graph.find_nodes(op="call_method", target="clone"):
            node.target = "double"
        for node in graph.find_nodes(op="call_function", target=operator.mul):
            node.target = added
        return fx.GraphModule(module, graph)

    step, backend, seen = opened(lambda x: keeps_dtype(x.clone()) * x, edit)
    x = torch.randn(3)
    assert_close(step(x), keeps_dtype(x.double()) * x)
    assert not backend.kept and not custom_ops(seen[0])


def test_the_graph_that_a_pass_has_seen_keeps_its_boxes():
    graphs = []
    step, _, seen = opened(lambda x: inner(x), graphs.append)
    step(torch.ones(2))
    assert custom_ops(graphs[0]) and not custom_ops(seen[0])


def test_parameters_stay_static_inputs_after_a_pass_has_made_a_new_module():
    skip_on_old_torch("marks no input as static outside Inductor")
    static = []

    def note(graph):
        static.append(torch._guards.TracingContext.get().fw_metadata.static_input_indices)

    def rebuild(module):
        return fx.GraphModule(module, copy.deepcopy(module.graph))

    model = nn.Sequential(nn.Linear(2, 2), Calls(inner))
    for backend in aot_backend(note), fxkit.backend(rebuild, compiler=aot_backend(note)):
        torch.compile(model, backend=backend)(torch.ones(2))
    assert static[0] and static[0] == static[1]


def test_a_pass_may_lower_a_region_and_sizes_stay_dynamic():
    def model(x):
        with fxkit.tag_scope("scaled"):
            hidden = x.sin() / x.shape[0]
        return hidden.cumsum(0)

    def fuse(module):
        return fxkit.lower(module, tag="scaled", regions=True)

    step, _, seen = opened(model, fuse, keep="fxkit_regions::scaled", dynamic=True)
    for x in torch.randn(4, 3), torch.randn(5, 3):
        assert_close(gradient(step, x), gradient(model, x))
    assert list(map(custom_ops, seen)) == [["scaled"], ["scaled_backward"]]


def test_a_boxed_graph_module_is_opened():
    graph = fxkit.wrap(fx.symbolic_trace(nn.Sequential(nn.Linear(3, 3), nn.Tanh())))
    in_pass, x = [], torch.randn(2, 3)
    step, backend, _ = opened(Calls(graph), in_pass.append)
    assert_close(gradient(step, x), gradient(graph, x))
    assert len(custom_ops(in_pass[0])) == 1 and not backend.kept


def test_a_pass_must_keep_the_inputs():
    def add_input(module):
        with module.graph.inserting_before():
            module.graph.placeholder("extra")

    with pytest.raises(Exception, match="adds or removes an input"):
        opened(lambda x: x + 1, add_input)[0](torch.ones(2))


def test_a_pass_may_return_a_graph():
    def negated(module):
        graph = copy.deepcopy(module.graph)
        graph.find_nodes(op="call_method", target="sin")[0].target = "neg"
        return graph

    step, _, _ = opened(lambda x: x.sin(), negated)
    assert_close(step(torch.ones(2)), -torch.ones(2))


class Layer:
    rows = None


class Cache:
    def __init__(self):
        self.layers = [Layer(), Layer()]


@fxkit.wrap
def attend(x, cache, index, scale=0.5):
    layer = cache.layers[index]
    layer.rows = x if layer.rows is None else torch.cat([layer.rows, x])
    return (x @ layer.rows.T * scale).softmax(-1) @ layer.rows


def test_a_box_with_a_cache_has_attributes_and_is_opened():
    def model(x, cache):
        return attend(attend(x, cache, 0), cache, 1)

    def decode(function):
        cache, x = Cache(), torch.arange(12.0).view(3, 1, 4).sin().requires_grad_()
        results = [function(row, cache) for row in x]
        return results, cache.layers[1].rows, torch.autograd.grad(results[-1].sum(), x)

    found = []

    def read(module):
        found.extend(map(fxkit.attributes, filter(fxkit.box_of, module.graph.nodes)))

    step, backend, seen = opened(model, read)
    assert_close(decode(step), decode(model))
    assert found[:2] == [{"index": 0, "scale": 0.5}, {"index": 1, "scale": 0.5}]
    assert not backend.kept and not any(map(custom_ops, seen))


def test_a_compiler_without_aotautograd_gets_the_bodys_operators():
    seen, box = [], fxkit.wrap(lambda x: x.sin())
    backend = fxkit.backend(compiler=lambda module, inputs: seen.append(module) or module)
    assert_close(torch.compile(Calls(box), backend=backend)(torch.ones(2)), torch.ones(2).sin())
    assert ops(seen[0]) == ["aten::sin"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fxkit.backend("inductor"), "compiler="),
        (lambda: fxkit.backend(keep=3), "not 3"),
        (lambda: fxkit.backend(keep="gelu"), "mylib::gelu"),
        (lambda: fxkit.backend(compiler="inducter"), "no backend"),
        (lambda: fxkit.backend(compiler=None), "no backend"),
    ],
)
def test_bad_arguments_of_a_backend_are_explained(make, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        make()
