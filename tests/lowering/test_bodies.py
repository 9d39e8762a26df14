"""``attributes`` and ``body``: what a backend reads from a box's node."""

import copy
import dataclasses

import boxes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from common import Calls
from graphs import aot_backend, custom_ops, ops
from torch import fx, nn
from torch.testing import assert_close

import fxkit


class Norm(nn.Module):
    def __init__(self, eps):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(4) + 0.5), eps
        self.drop, self._private = nn.Dropout(0.0), 1

    def forward(self, x, power=2):
        return (
            self.drop(x * torch.rsqrt(x.pow(power).mean(-1, keepdim=True) + self.eps)) * self.weight
        )


def boxes_in(module):
    return [node for node in module.graph.nodes if fxkit.box_of(node)]


def stages(model, x, *targets):
    traced, seen = fxkit.trace(model, (x,), wrap=targets), []
    with fxkit.Registry(*targets):
        program, graphs = torch.export.export(model, (x,)), fxkit.aot_graphs(model, (x,))
        torch.compile(model, backend=lambda module, inputs: seen.append(module) or module)(x)
    return traced, fxkit.lower(traced), program.graph_module, graphs.forward, graphs.backward, *seen


def test_a_modules_settings_are_the_same_at_every_stage():
    model = nn.Sequential(Norm(0.5), Calls(torch.sum))
    expected = {"eps": 0.5, "training": True, "drop.p": 0.0, "drop.inplace": False, "power": 2}
    for module in stages(model, torch.randn(3, 4), Norm):
        assert [fxkit.attributes(node) for node in boxes_in(module)] == [expected]


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float = 2.0


def pool(x, window=(2, 2), mask=None, *, dims=None, options=Options(), **more):
    return F.max_pool2d(x[None], window).sum(dims) * options.scale


def test_a_functions_constants_are_the_same_at_every_stage():
    model = nn.Sequential(nn.Linear(4, 4), Calls(lambda x: pool(x, dims=[0, 1, 2], mode="max")))
    expected = {"window": (2, 2), "mask": None, "dims": [0, 1, 2], "options": Options()}
    for module in stages(model, torch.randn(4, 4), pool):
        assert [fxkit.attributes(node) for node in boxes_in(module)] == [expected | {"mode": "max"}]


def test_the_arguments_of_an_autograd_function_and_of_a_built_in_have_names():
    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, factor):
            return x * factor

    scale, gelu = fxkit.wrap(Scale), fxkit.wrap(F.gelu)
    program = torch.export.export(Calls(lambda x: gelu(scale(x, 3))), (torch.ones(2),))
    found = [fxkit.attributes(node) for node in boxes_in(program.graph_module)]
    assert found == [{"factor": 3}, {"approximate": "none"}]


@pytest.mark.parametrize("function", [fxkit.attributes, fxkit.body])
def test_what_is_no_call_of_a_box_is_explained(function):
    traced = fxkit.trace(lambda x: x.sin())
    with pytest.raises(fxkit.FxkitError, match=r"one fx\.Node"):
        function(traced)
    with pytest.raises(fxkit.FxkitError, match="calls no box"):
        function(list(traced.graph.nodes)[-2])


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        results = torch.utils._pytree.tree_leaves(self.model(x))
        return sum(result.float().sin().sum() for result in results if result is not None)


def assert_trains_as_eager(graphs, model, reference, x):
    for seed in 1, 2:
        torch.manual_seed(seed)
        reference.zero_grad()
        (loss := reference(x)).backward()
        expected = {n: p.grad for n, p in reference.named_parameters() if p.requires_grad}
        after = torch.rand(())
        torch.manual_seed(seed)
        assert_close(graphs.step(x), (loss, expected))
        assert_close((model.state_dict(), torch.rand(())), (reference.state_dict(), after))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", boxes.CASES)
def test_each_box_of_the_corpus_trains_from_its_bodies_or_says_why_not(name):
    case = boxes.CASES[name]()
    model, x = Loss(case.model), torch.randn(4, 6)
    reference = copy.deepcopy(model)
    with fxkit.Registry(*case.wrap, *case.leaves):
        graphs = fxkit.aot_graphs(model, (x,))
    try:
        graphs = fxkit.dissolve(graphs)
    except fxkit.LoweringError as error:
        assert "has effects" in str(error) or "needs real values" in str(error)
        return
    assert not any(map(custom_ops, (graphs.joint, graphs.forward, graphs.backward)))
    assert not any(op.endswith("_") for op in ops(graphs.joint))
    assert_trains_as_eager(graphs, model, reference, x)


def test_a_box_that_draws_and_writes_trains_from_its_bodies_at_any_size():
    block = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Dropout(0.5), nn.Linear(6, 2))
    model, shapes = Loss(block), ({0: torch.export.Dim("rows")},)
    reference = copy.deepcopy(model)
    fxkit.wrap(block)
    graphs = fxkit.dissolve(fxkit.aot_graphs(model, (torch.randn(4, 6),), dynamic_shapes=shapes))
    assert not custom_ops(graphs.backward)
    assert_trains_as_eager(graphs, model, reference, torch.randn(7, 6))


class WithBodies(fx.Interpreter):
    """A backend that knows ATen alone."""

    def run_node(self, node):
        if not fxkit.box_of(node):
            return super().run_node(node)
        body = fxkit.body(node)
        assert all(op.startswith("aten::") for op in ops(body))
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        return body(*args, **kwargs)


def test_the_body_of_a_backward_follows_a_registered_one_inside_it():
    rounded = fxkit.wrap(lambda x: x.round())
    rounded.register_backward(lambda grad, x: grad * 3)
    outer = fxkit.wrap(lambda x: rounded(x * 2).sin())
    x = torch.randn(5, requires_grad=True)
    graphs = fxkit.aot_graphs(lambda x: outer(x).sum() + rounded(x).sum(), (x,))
    (expected,) = torch.autograd.grad(outer(x).sum() + rounded(x).sum(), x)
    assert_close(WithBodies(graphs.joint).run(x.detach())[-1], expected)


def test_a_body_takes_the_lists_of_a_long_schema():
    model = nn.Sequential(fxkit.wrap(nn.Sequential(*(nn.Linear(2, 2) for _ in range(33)))))
    x = torch.randn(3, 2)
    program = torch.export.export(model, (x,))
    assert_close(WithBodies(program.graph_module).run(*model.parameters(), x)[0], model(x))


def test_the_body_of_a_lowered_node_takes_other_sizes_and_checks_what_it_assumed():
    box = fxkit.wrap(lambda x: x.reshape(-1) / x.shape[0] if x.shape[0] > 2 else x.flatten())
    (node,) = boxes_in(fxkit.lower(fxkit.trace(lambda x: box(x * 1), (torch.randn(3, 4),))))
    body = fxkit.body(node)
    for x in torch.randn(5, 2), torch.randn(4, 6).t():
        assert_close(body(x), box(x))
    for x in torch.randn(2, 4), torch.randn(3, 4).double(), torch.randn(3, 4, 2):
        with pytest.raises(RuntimeError):
            body(x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.from_numpy(np.sort(x.numpy())), "needs real values"),
        (lambda x: x.cos() if x.sum() > 0 else x.sin(), "needs real values"),
        (lambda x: (print("called"), x + 1)[1], "has effects"),
    ],
)
def test_a_body_that_cannot_be_traced_says_why(function, reason):
    box = fxkit.wrap(function)
    traced = fxkit.trace(lambda x: box(x), (torch.randn(3),))
    with pytest.raises(fxkit.LoweringError, match="lower first"):
        fxkit.body(*boxes_in(traced))
    with pytest.raises(fxkit.LoweringError, match=reason):
        fxkit.body(*boxes_in(fxkit.lower(traced)))


def test_a_backward_does_not_read_an_argument_that_has_changed():
    box = fxkit.wrap(lambda x: x.exp())

    def model(x):
        hidden = x * 2
        result = box(hidden)
        return (result * hidden.add_(1)).sum()

    x = torch.randn(3, requires_grad=True)
    graphs = fxkit.aot_graphs(model, (x,))
    expected = model(x), *torch.autograd.grad(model(x), x)
    assert_close(tuple(fxkit.dissolve(graphs).joint(x.detach())), expected)


@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[1:], lambda x: x.t()])
@pytest.mark.parametrize("dynamic", [False, True])
def test_an_operator_that_writes_in_place_has_a_body_and_dissolves(view, dynamic):
    @fxkit.wrap
    def store(cache, row, scale=2):
        cache[0] = row[: cache.shape[1]]
        return row * scale

    def model(cache, row):
        return store(view(cache), row) + 1

    seen = []
    step = torch.compile(model, backend=aot_backend(seen.append), dynamic=dynamic)
    step(torch.zeros(3, 4), torch.ones(5))
    (node,) = filter(fxkit.box_of, seen[0].graph.nodes)
    assert fxkit.attributes(node) == {"scale": 2}

    class WithBodies(fx.Interpreter):
        def run_node(self, node):
            if not fxkit.box_of(node):
                return super().run_node(node)
            args, kwargs = self.fetch_args_kwargs_from_env(node)
            return fxkit.body(node)(*args, **kwargs)

    def results(function):
        values = {2: torch.arange(12.0).view(3, 4), 1: -torch.arange(5.0)}
        inputs = [node.meta["val"] for node in seen[0].graph.find_nodes(op="placeholder")]
        return function(*(values[v.ndim] if torch.is_tensor(v) else int(v) for v in inputs)), values

    plain = fxkit.dissolve(seen[0])
    assert not custom_ops(plain) and not any(map(fxkit.box_of, plain.graph.nodes))
    assert_close(results(plain), results(seen[0]))
    assert_close(results(WithBodies(seen[0]).run), results(seen[0]))
