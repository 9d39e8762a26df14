"""PyTorch's own functions in a ``Registry``, built-ins included, on every route."""

import functools
import io
import threading

import pytest
import torch
import torch.nn.functional as F
from common import Calls, gradient
from graphs import aot_backend, custom_ops, ops
from torch import fx, nn
from torch.nn.attention.bias import causal_lower_right
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit

FUNCTIONS = F.gelu, F.normalize, F.scaled_dot_product_attention
NAMES = ["gelu", "gelu", "normalize", "scaled_dot_product_attention"]


class Model(nn.Module):
    """Reaches each function through an alias that is older than any registry."""

    def __init__(self):
        super().__init__()
        self.linear, self.first = nn.Linear(4, 4), F.gelu
        self.second = functools.partial(F.gelu, approximate="tanh")

    def forward(self, x, attend=F.scaled_dot_product_attention):
        hidden = F.normalize(self.second(self.first(self.linear(x))), dim=-1)[None, None]
        return attend(hidden, hidden, hidden, is_causal=True).square().sum()


def boxes_in(module):
    boxes = filter(None, map(fxkit.box_of, module.graph.nodes))
    return [box.name.partition("::")[2] for box in boxes]


def through_dynamo(model, x):
    seen = []
    compiled = torch.compile(model, backend=lambda g, _: seen.append(g) or g, fullgraph=True)
    compiled(x)
    return compiled, seen[0]


def saved_and_loaded(model, x):
    file = io.BytesIO()
    fxkit.save(torch.export.export(model, (x,)), file)
    return fxkit.load(io.BytesIO(file.getvalue())).module()


def both(module):
    return module, module


ROUTES = {
    "torch.fx": lambda model, x: both(fx.symbolic_trace(Calls(model))),
    "symbolic": lambda model, x: both(fxkit.trace(Calls(model))),
    "example": lambda model, x: both(fxkit.trace(model, (x,))),
    "lowered": lambda model, x: both(fxkit.lower(fxkit.trace(model, (x,)))),
    "dynamo": through_dynamo,
    "saved": lambda model, x: both(saved_and_loaded(model, x)),
}


@pytest.mark.parametrize("route", ROUTES)
def test_each_call_is_one_node(route):
    model, x = Model(), torch.randn(3, 4)
    with fxkit.Registry(*FUNCTIONS):
        function, module = ROUTES[route](model, x)
        assert_close(gradient(function, x), gradient(model, x))
    assert boxes_in(module) == NAMES
    assert_close(function(x), model(x))
    found = [fxkit.attributes(node) for node in module.graph.nodes if fxkit.box_of(node)]
    assert [found[0]["approximate"], found[1]["approximate"]] == ["none", "tanh"]
    assert found[2]["dim"] == -1 and found[3]["is_causal"]


def test_a_tracer_takes_them_as_wrap():
    traced = fxkit.trace(Model(), (torch.randn(3, 4),), wrap=list(FUNCTIONS))
    assert boxes_in(traced) == NAMES
    assert fxkit.box_of(next(filter(fxkit.box_of, traced.graph.nodes))).name == "fxkit_torch::gelu"


def test_they_train_as_operators_and_dissolve():
    model, x = Model(), torch.randn(3, 4)
    expected = torch.autograd.grad(model(x), model.linear.weight)[0]
    with fxkit.Registry(*FUNCTIONS):
        graphs = fxkit.aot_graphs(model, (x,))
        plain = fxkit.dissolve(graphs)
    assert custom_ops(graphs.backward) == [f"{name}_backward" for name in reversed(NAMES)]
    assert not custom_ops(plain.joint)
    for step in graphs.step, plain.step:
        assert_close(step(x)[1]["linear.weight"], expected)


def test_a_backend_finds_them_inside_the_boxes_that_it_opens():
    model, x, seen = Calls(Model()), torch.randn(3, 4), []
    backend = fxkit.backend(keep=FUNCTIONS[2], compiler=aot_backend(seen.append))
    expected = gradient(model, x)
    with fxkit.Registry(Model, *FUNCTIONS):
        assert_close(gradient(torch.compile(model, backend=backend, fullgraph=True), x), expected)
    assert custom_ops(seen[0]) == NAMES[3:] and "aten::gelu" in ops(seen[0])
    assert list(backend.kept) == ["fxkit_torch::scaled_dot_product_attention"]


def test_they_are_found_inside_pytorchs_own_layers():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, activation="gelu").eval(), torch.randn(3, 4)
    with fxkit.Registry(*FUNCTIONS):
        program = torch.export.export(layer, (x,))
        compiled, module = through_dynamo(layer, x)
        found = compiled(x), program.module()(x)
    assert boxes_in(program.graph_module) == boxes_in(module) == [NAMES[3], "gelu"]
    assert_close(found, (layer(x),) * 2)


def test_what_is_registered_applies_eagerly_in_a_box_and_in_a_checkpoint():
    registry, x = fxkit.Registry(torch.round), torch.randn(4)
    registry[torch.round].register_backward(lambda grad, x: grad * 3)
    registry[torch.round].register_kernel("cpu")(lambda x: torch.round(x) + 1)

    def plain(x):
        return torch.round(x).square()

    boxed = fxkit.wrap(plain)
    functions = [plain, boxed, lambda x: checkpoint(plain, x, use_reentrant=False)]
    functions += [torch.compile(f, backend="aot_eager", fullgraph=True) for f in (plain, boxed)]
    with registry:
        for function in functions:
            assert_close(function(x), (x.round() + 1).square())
            assert_close(gradient(function, x), 6 * (x.round() + 1))
    assert_close(plain(x), x.round().square())


def test_a_kernel_may_call_the_function_that_it_replaces():
    registry, x = fxkit.Registry(F.gelu, F.normalize), torch.randn(2, 4)
    expected = 2 * F.normalize(2 * F.gelu(x))
    registry[F.gelu].register_kernel("cpu")(lambda x: 2 * F.gelu(x))
    registry[F.normalize].register_kernel("cpu")(lambda x: 2 * F.normalize(x))
    with registry, torch.device("cpu"):
        traced = fxkit.trace(lambda x: F.normalize(F.gelu(x)), (x,))
        for function in traced, fxkit.lower(traced), lambda x: F.normalize(F.gelu(x)):
            assert_close(function(x), expected)


def test_a_subclass_still_knows_the_function_by_its_identity():
    query, key = torch.randn(1, 1, 2, 4), torch.randn(1, 1, 3, 4)
    expected = F.scaled_dot_product_attention(query, key, key, causal_lower_right(2, 3))
    with fxkit.Registry(F.scaled_dot_product_attention):
        found = F.scaled_dot_product_attention(query, key, key, causal_lower_right(2, 3))
    assert_close(found, expected)


def test_registries_end_in_any_order_and_leave_other_modes_and_threads_alone():
    first, second, x = fxkit.Registry(F.gelu), fxkit.Registry(torch.sin), torch.ones(1)
    second[torch.sin].register_kernel("cpu")(lambda x: x * 0)
    with torch.device("meta"):
        first.enable()
        assert torch.empty(1).is_meta
    second.enable()
    first.disable()
    assert torch.sin(x) == 0 and not torch.empty(1).is_meta
    elsewhere = []
    thread = threading.Thread(target=lambda: elsewhere.append(torch.sin(x)))
    thread.start()
    thread.join()
    second.disable()
    assert elsewhere == [x.sin()] == [torch.sin(x)]
    assert not torch.overrides.has_torch_function((x,))


def test_they_are_nodes_in_onnx():
    pytest.importorskip("onnxruntime")
    with fxkit.Registry(*FUNCTIONS) as registry:

        @registry[F.gelu].register_onnx
        def _(g, x, approximate="none"):
            return g.op("Gelu", x, approximate_s=approximate)

        program = fxkit.to_onnx(Model().eval(), (torch.randn(3, 4),), verify=True)
    kinds = [node.op_type for node in program.model.graph if "fxkit.box" in node.metadata_props]
    assert kinds == ["Gelu", "Gelu", *NAMES[2:]]
