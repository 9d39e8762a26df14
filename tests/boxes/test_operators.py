"""The operators themselves: schemas, shapes, order and transforms."""

import collections
import copy
import gc
import queue
import sys
import textwrap
import weakref

import numba
import numpy as np
import pytest
import torch
from common import Calls, gradient
from graphs import custom_ops
from stages import compiled
from torch import nn
from torch.autograd import forward_ad
from torch.testing import assert_close

import fxkit


def schemas(graphs):
    nodes = [node for graph in graphs for node in graph.graph.nodes if fxkit.box_of(node)]
    return [str(node.target._schema) for node in nodes]


def test_recompute_gives_the_schemas_that_one_would_write():
    @fxkit.wrap(name="plain::norm", recompute=True)
    def norm(x, weight, eps=1e-6):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight

    seen, weight = [], nn.Parameter(torch.ones(3))
    compiled(norm, seen)(torch.randn(2, 3), weight).sum().backward()
    assert schemas(seen) == [
        "plain::norm(Tensor x, Tensor weight, float eps) -> Tensor",
        "plain::norm_backward(Tensor grad, Tensor x, Tensor weight, float eps) -> (Tensor, Tensor)",
    ]


def test_a_backend_can_supply_both_operators():
    square = fxkit.wrap(lambda x: x * x, name="plain::square", recompute=True)
    function, x = compiled(square), torch.randn(3)
    gradient(function, x)
    library = torch.library.Library("plain", "FRAGMENT")
    library.impl("square", lambda x: torch.full_like(x, 5), "CPU")
    library.impl("square_backward", lambda grad, x: torch.full_like(x, 7), "CPU")
    assert function(x).tolist() == [5] * 3 and gradient(function, x).tolist() == [7] * 3


def test_a_body_that_pytorch_can_see_into_never_runs_on_values_at_capture():
    spy = queue.SimpleQueue()  # A dry run cannot undo what is put into this.
    box = fxkit.wrap(lambda x: (spy.put(type(x) is torch.Tensor), x.sin())[1])
    torch.export.export(Calls(box), (torch.ones(3),))
    ran_for_real = [spy.get() for _ in range(spy.qsize())]
    assert ran_for_real and not any(ran_for_real)


@numba.njit
def running_maximum(values):
    out = values.copy()
    for index in range(1, len(out)):
        out[index] = max(out[index], out[index - 1])
    return out


@pytest.mark.parametrize(
    "body",
    [
        lambda a: running_maximum(a.ravel()),
        lambda a: np.fft.rfft(a, axis=0).real,
        lambda a: np.pad(a, 2),
        lambda a: a @ a.T,
    ],
    ids=["product", "half", "offset", "square"],
)
def test_a_learned_shape_stays_dynamic(body):
    box = fxkit.wrap(lambda x: torch.from_numpy(np.ascontiguousarray(body(x.numpy()))))
    seen = []
    function = compiled(lambda x: box(x) + 1, seen, dynamic=True)
    for shape in (4, 5), (9, 3), (30, 7):
        x = torch.randn(shape)
        assert_close(function(x), box(x) + 1)
    assert len(seen) == 1


def test_a_branch_on_a_size_compiles_again():
    box = fxkit.wrap(lambda x: x[:4] * 2 if x.shape[0] > 10 else x * 3)
    function = compiled(lambda x: box(x).mean(), dynamic=True)
    for x in torch.randn(3), torch.randn(20), torch.randn(5):
        assert_close(function(x), box(x).mean())


def test_a_setting_that_changes_compiles_again():
    layer = fxkit.wrap(nn.AvgPool1d(2))
    model, x = compiled(nn.Sequential(layer, nn.Flatten(0))), torch.randn(2, 12)
    for size in 2, 3:
        layer.kernel_size = layer.stride = (size,)
        assert_close(model(x), layer(x).flatten())


def test_equal_modules_share_one_operator_and_one_compilation():
    layers, seen = [fxkit.wrap(nn.Linear(3, 3)) for _ in range(3)], []
    x = torch.randn(2, 3, requires_grad=True)
    assert_close(compiled(nn.Sequential(*layers), seen)(x), nn.Sequential(*layers)(x))
    assert len({node.target for node in seen[0].graph.nodes if fxkit.box_of(node)}) == 1


def test_twin_calls_of_a_hidden_generator_are_neither_merged_nor_repeated():
    generator = np.random.default_rng(0)
    noise = fxkit.wrap(lambda x: torch.from_numpy(generator.random(x.numpy().shape, np.float32)))

    def step(x):
        first, second = noise(x.detach()), noise(x.detach())
        return x * first, first, second

    x = torch.ones(64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=0.1):
        y, first, second = compiled(step)(x)
    assert not torch.equal(first, second)
    assert_close(torch.autograd.grad(y.sum(), x)[0], first)


def test_a_print_is_not_repeated_in_backward(capsys):
    say = fxkit.wrap(lambda x: print("forward"))
    gradient(torch.compile(lambda x: (say(x), x.sin())[1], fullgraph=True), torch.ones(3))
    assert capsys.readouterr().out == "forward\n"


def test_backward_twice_and_with_offloaded_tensors():
    box, x = fxkit.wrap(lambda x: x.sin().exp()), torch.randn(3, requires_grad=True)
    expected = gradient(box, x)
    y = torch.compile(box, backend="aot_eager")(x).sum()
    for _ in range(2):
        assert_close(torch.autograd.grad(y, x, retain_graph=True)[0], expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda tensor: tensor):
        assert_close(gradient(compiled(box), x), expected)


def cube():
    box = fxkit.wrap(lambda x: x**3)
    box.register_backward(lambda grad, x: 5 * grad * x**2)  # Not the body's, so that it shows.
    return box


def dual(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize("route", ["wrapped", "lowered"])
def test_a_registered_backward_holds_under_every_transform(route):
    box, x = cube(), torch.randn(3)
    function = box if route == "wrapped" else fxkit.lower(fxkit.trace(Calls(box)), (x,))

    def total(y):
        return function(y).sum()

    assert_close(torch.func.grad(total)(x), 5 * x**2)
    assert_close(torch.func.vmap(torch.func.grad(total))(x[:, None]), 5 * x[:, None] ** 2)
    assert_close(torch.func.jvp(function, (x,), (x.cos(),))[1], 5 * x**2 * x.cos())
    assert_close(torch.func.hessian(total)(x), torch.diag(10 * x))
    assert_close(torch.autograd.functional.hessian(total, x), torch.diag(10 * x))


def test_forward_mode_without_torch_func():
    x, box = torch.randn(3), fxkit.wrap(lambda x: x.sin() * x)
    lowered = fxkit.lower(fxkit.trace(Calls(box)), (x,))
    assert_close(dual(lowered, x), dual(box, x))
    with torch.no_grad():
        assert_close(dual(lowered, x), dual(box, x))


@pytest.mark.parametrize("route", ["wrapped", "lowered"])
def test_compiled_in_inference_mode(route):
    layer = fxkit.wrap(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Flatten(0)))
    model, x = nn.Sequential(layer), torch.randn(4, 3)
    reference = copy.deepcopy(model)
    source = model if route == "wrapped" else fxkit.lower(fxkit.trace(model), (x,))
    with torch.inference_mode():
        assert_close(compiled(Calls(source))(x), reference(x))
    assert_close(model.state_dict(), reference.state_dict())


def test_threads_share_an_operator():
    from concurrent.futures import ThreadPoolExecutor

    models = [nn.Sequential(nn.Linear(3, 3)) for _ in range(4)]
    x = torch.randn(2, 3)
    lowered = [fxkit.lower(fxkit.trace(model, leaves=nn.Linear), (x,)) for model in models]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda index: gradient(lowered[index % 4], x), range(200)))
    assert_close(found, [gradient(models[index % 4], x) for index in range(200)])


def test_an_earlier_graph_keeps_its_body_when_the_name_is_used_again():
    x, modules = torch.ones(2), []
    for factor in 2, 3:
        box = fxkit.wrap(lambda x, factor=factor: x * factor, name="again::scale")
        modules.append(fxkit.lower(fxkit.trace(Calls(box)), (x,)))
    assert [module(x)[0].item() for module in modules] == [2, 3]


def test_a_kernel_registered_after_lowering_is_used():
    x = torch.randn(3)
    lowered = fxkit.lower(fxkit.trace(nn.Sequential(nn.Softsign()), leaves=nn.Softsign), (x,))
    (box,) = filter(None, map(fxkit.box_of, lowered.graph.nodes))
    box.register_kernel("cpu")(lambda module, x: torch.zeros_like(x))
    assert not lowered(x).any()
    assert_close(gradient(lowered, x), gradient(nn.Softsign(), x))


def test_a_model_that_is_traced_lowered_and_deleted_is_freed():
    model = nn.Sequential(nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)))
    x = torch.randn(2, 3)
    lowered = fxkit.lower(fxkit.trace(model, (x,), leaves="0"))
    lowered(x).sum().backward()
    watched = [weakref.ref(one) for one in (model[0], *model.parameters(), *model.buffers())]
    del model, lowered
    gc.collect()
    assert not [one for one in watched if one() is not None]


def test_the_tape_is_freed_when_backward_is_never_called():
    inner = []

    class Spy:
        see = staticmethod(lambda y: inner.append(weakref.ref(y.untyped_storage())) or y)

    function = compiled(fxkit.wrap(lambda x: Spy.see(x + 1).sin()))
    y = function(torch.ones(3, requires_grad=True))
    assert inner[-1]() is not None
    del y
    assert inner[-1]() is None


def test_a_private_generator_draws_what_it_would_in_eager():
    def make():
        generator = np.random.default_rng(0)
        return fxkit.wrap(lambda x: x * torch.from_numpy(generator.random(3, np.float32)))

    eager, box, x = make(), make(), torch.ones(3)
    function = compiled(lambda x: (box(x), box(x)))
    for _ in range(2):
        assert_close(function(x), (eager(x), eager(x)))


def test_a_counter_on_a_class_counts_calls_and_not_rehearsals():
    class Counted(nn.Module):
        calls = 0

        def forward(self, x):
            type(self).calls += 1
            return x + 1

    model = nn.Sequential(fxkit.wrap(Counted()))
    compiled(lambda x: model(x) + model(x))(torch.ones(1))
    assert Counted.calls == 2


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_body_that_rejects_a_call_at_capture_raises_its_own_error(fullgraph):
    @fxkit.wrap
    def matrix(x):
        if x.ndim != 2:
            raise ValueError("wants a matrix")
        return x @ x

    with pytest.raises(ValueError, match="wants a matrix"):
        torch.compile(matrix, backend="aot_eager", fullgraph=fullgraph)(torch.ones(2))


def test_effects_do_not_happen_in_a_capture_on_real_tensors():
    from torch._functorch.aot_autograd import aot_export_module

    log = []
    note = fxkit.wrap(lambda x: (log.append(1), x * 2)[1], effects=True)
    note.register_fake(torch.empty_like)
    model = nn.Sequential(nn.Linear(2, 2), Calls(lambda x: (note(x).sum(),)))
    joint, _ = aot_export_module(model, [torch.ones(2)], trace_joint=True, output_loss_index=0)
    assert custom_ops(joint) == ["anonymous", "anonymous_backward"] and not log


def test_the_tags_of_a_box_reach_every_graph():
    box, x, seen = fxkit.wrap(torch.sin, tags="wave"), torch.ones(1, requires_grad=True), []
    compiled(box, seen)(x).backward()
    graphs = fxkit.aot_graphs(box, (x,))
    for module in *seen, graphs.forward, graphs.backward, torch.export.export(Calls(box), (x,)):
        (node,) = filter(fxkit.box_of, module.graph.nodes)
        assert fxkit.tags(node) == {"opaque", "wave"}


def test_functions_and_objects_that_the_compiled_code_makes_are_arguments():
    apply = fxkit.wrap(lambda function, parts: function(parts["x"]) * parts["scale"])
    layer = nn.Linear(3, 3)

    def step(x):
        shift = x.cos()
        parts = {"x": x, "scale": 2}
        return apply(lambda y: y * shift, parts) + apply(layer.forward, parts) + apply(layer, parts)

    x = torch.randn(3)
    assert_close(gradient(compiled(step), x), gradient(step, x))


def test_a_boxed_module_is_compiled_as_the_root():
    layer, seen, x = fxkit.wrap(nn.Linear(3, 3)), [], torch.randn(2, 3)
    assert_close(compiled(layer, seen)(x), layer(x))
    assert custom_ops(seen[0]) == ["Linear"]


def test_a_box_takes_and_returns_more_values_than_a_schema_has_arguments():
    box = fxkit.wrap(lambda *parts: [x * n for x, n in zip(parts[::2], parts[1::2], strict=True)])

    def step(x):
        return sum(box(*(part for n in range(70) for part in (x + n, n if n % 2 else n / 2))))

    x, seen = torch.randn(3), []
    assert_close(gradient(compiled(step, seen), x), gradient(step, x))
    assert [custom_ops(graph) for graph in seen] == [["anonymous"], ["anonymous_backward"]]
    lowered = fxkit.lower(fxkit.trace(step, (x,)))
    assert_close(fxkit.dissolve(lowered)(x), step(x))


def test_a_rehearsal_leaves_a_dict_that_makes_its_values_on_demand_as_it_was():
    class Factories(collections.OrderedDict):
        def __getitem__(self, name):
            return super().__getitem__(name)()

    layers = Factories(tanh=nn.Tanh)
    box, x = fxkit.wrap(lambda x, name="tanh": x * (name in holder.layers)), torch.ones(2)
    holder = type("Holder", (), {"layers": layers})
    assert_close(compiled(box)(x), x)
    assert type(layers["tanh"]) is nn.Tanh


def test_a_box_takes_the_containers_of_collections():
    box = fxkit.wrap(lambda named, queue: named["first"] * queue[-1] * queue.maxlen)

    def step(x):
        return box(collections.defaultdict(list, first=x), collections.deque([x.sin()], 2))

    x = torch.randn(3)
    for function in compiled(step), fxkit.lower(fxkit.trace(step, (torch.ones(2),))):
        assert_close(gradient(function, x), gradient(step, x))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="Annotations are deferred from Python 3.14.")
def test_an_annotation_may_name_what_is_not_defined():
    scope, seen = {"fxkit": fxkit}, []
    source = """
        @fxkit.wrap(name="deferred::scale", recompute=True)
        def scale(x: Tensor, factor: float) -> Missing:
            return x * factor

        @scale.register_backward
        def _(grad: Missing, x: Missing, factor):
            return grad * factor
    """
    exec(textwrap.dedent(source), scope)
    scale = scope["scale"]
    assert gradient(compiled(lambda x: scale(x, 3.0), seen), torch.ones(1)) == 3
    assert schemas(seen)[0] == "deferred::scale(Tensor x, float factor) -> Tensor"
