"""A wrapped function stays one node from torch.fx through AOTAutograd."""

import functools
import inspect
import pickle

import library
import numpy as np
import pytest
import torch
from common import Calls, calls, gradient, python, skip_on_old_torch
from graphs import aot_backend, custom_ops, ops
from library import clip as clip_by_another_name
from torch import fx, nn
from torch._functorch.aot_autograd import aot_export_module
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import fxkit


@fxkit.wrap(name="mylib::bar")
def bar(x):
    return torch.from_numpy(np.square(x.detach().numpy()))


@bar.register_backward
def _(grad, x):
    return 2 * grad * x


@fxkit.wrap
def swish(x, beta=1.0):
    """A smooth gate."""
    return x * torch.sigmoid(beta * x)


@fx.wrap
def wrapped_by_torch(x):
    return x.sin() * x


class Squares(nn.Module):
    def __init__(self, square, size=1024):
        super().__init__()
        self.square = square
        self.w1 = nn.Parameter(torch.randn(size, size) / size)

    def forward(self, x):
        return (self.square(torch.mm(self.square(x), self.w1)).sum(),)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        return self.relu(self.linear(x)) + x


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        with fxkit.tag_scope("head"):
            return library.rotate_half(x).sum()


# Forward and backward graphs.


@pytest.mark.parametrize("route", ["direct", "traced and lowered"])
def test_numpy_function_is_one_node_forward_and_one_backward(route):
    model, x = Squares(bar), torch.randn(2, 1024)
    source = model if route == "direct" else fxkit.lower(fxkit.trace(model), (x,))
    graphs = fxkit.aot_graphs(source, (x,))

    assert ops(graphs.forward) == ["mylib::bar", "aten::mm", "mylib::bar", "aten::sum"]
    assert ops(graphs.backward) == [
        *("aten::ones_like", "aten::expand", "mylib::bar_backward", "aten::t", "aten::mm")
    ]
    assert calls(graphs.forward)[0] == "bar.default"

    expected = ((x.square() @ model.w1).square()).sum()
    output, gradients = graphs.step(x)
    assert_close(output, (expected,))
    assert_close(gradients, {"w1": torch.autograd.grad(expected, model.w1)[0]})


def test_step_runs_the_graphs_as_edited():
    model, x = Squares(swish, 8), torch.randn(2, 8)
    graphs = fxkit.aot_graphs(model, (x,))
    before = graphs.step(x)[1]["w1"]
    *_, last = (n for n in graphs.backward.graph.nodes if n.target is torch.ops.aten.mm.default)
    with graphs.backward.graph.inserting_before(last):
        negated = graphs.backward.graph.call_function(torch.ops.aten.neg.default, last.args[:1])
    last.update_arg(0, negated)
    graphs.backward.recompile()
    assert_close(graphs.step(x)[1]["w1"], -before)


def test_a_loss_that_is_no_scalar_is_explained():
    with pytest.raises(fxkit.FxkitError, match="loss_index"):
        fxkit.aot_graphs(Block(), (torch.randn(2, 4),))


FRONT_ENDS = {
    "export": lambda m, x: torch.export.export(m, (x,)).run_decompositions().graph_module,
    "strict export": lambda m, x: torch.export.export(m, (x,), strict=True).graph_module,
    "make_fx": lambda m, x: make_fx(m)(x),
    "make_fx before dispatch": lambda m, x: make_fx(m, pre_dispatch=True)(x),
    "aot_export_module": lambda m, x: aot_export_module(m, [x], trace_joint=False)[0],
}


def fresh_box(name):
    def body(x):
        return x * x.sin()

    return fxkit.wrap(body, name=f"fresh::{name.replace(' ', '_')}")


@pytest.mark.parametrize("name", FRONT_ENDS)
def test_a_box_that_was_never_called_survives(name):
    if name == "strict export":
        skip_on_old_torch("takes a box in an instance attribute for a descriptor")
    graph = FRONT_ENDS[name](Squares(fresh_box(name), 8), torch.randn(2, 8))
    assert custom_ops(graph) == [name.replace(" ", "_")] * 2
    assert "aten::sin" not in ops(graph)


def test_derived_backward_is_one_node_in_pytorchs_joint_graph():
    model, x = Squares(fresh_box("joint"), 8), torch.randn(2, 8)
    joint, _ = aot_export_module(model, [x], trace_joint=True, output_loss_index=0)
    assert custom_ops(joint) == ["joint", "joint", "joint_backward"]
    assert not {"aten::sin", "aten::cos"} & set(ops(joint))


def test_first_call_under_fullgraph_compile():
    seen, x = [], torch.randn(5)
    compiled = torch.compile(fresh_box("first"), backend=aot_backend(seen.append), fullgraph=True)
    assert_close(gradient(compiled, x), x.sin() + x * x.cos())
    assert [custom_ops(graph) for graph in seen] == [["first"], ["first_backward"]]


def test_numpy_box_trains_under_inductor_at_any_size():
    compiled = torch.compile(lambda x: bar(x + 1) * 3, fullgraph=True, dynamic=True)
    for x in torch.randn(3, 5), torch.randn(8, 2):
        assert_close(gradient(compiled, x), 6 * (x + 1))


# wrap and Registry.


def test_in_eager_a_box_is_the_function():
    x = torch.randn(3, requires_grad=True)
    assert swish.__name__ == "swish" and swish.__doc__ == "A smooth gate."
    assert list(inspect.signature(swish).parameters) == ["x", "beta"]
    assert swish(x, beta=2.0).grad_fn.name() == "MulBackward0"
    assert_close(gradient(bar, x), 2 * x.detach())


def test_pytorchs_own_tracer_keeps_a_box_and_the_result_pickles():
    traced = pickle.loads(pickle.dumps(fx.symbolic_trace(Squares(swish, 8))))
    assert calls(traced) == ["swish", "mm", "swish", "sum"]


@pytest.mark.parametrize(
    "target", [library.clip, library, "library.clip"], ids=["function", "module", "name"]
)
def test_autowrap_reaches_every_alias(target):
    partial = functools.partial(library.clip)
    model = Calls(lambda x: partial(clip_by_another_name(library.clip(x))))
    traced = fxkit.trace(model, wrap=[target])
    assert calls(traced) == ["clip"] * 3
    for x in torch.full((2,), 0.01), torch.full((2,), 9.0):
        assert_close(traced(x), model(x))


def test_a_registry_boxes_only_while_it_is_entered():
    registry = fxkit.Registry() | fxkit.Registry(library.rotate_half)
    assert registry.add(library.clip) is library.clip
    assert library.clip in registry and len(registry) == 2
    model, x = Calls(library.rotate_half), torch.randn(2, 4)
    with registry:
        assert calls(fx.symbolic_trace(model)) == ["rotate_half"]
        assert custom_ops(torch.export.export(model, (x,)).graph_module) == ["rotate_half"]
    assert custom_ops(torch.export.export(model, (x,)).graph_module) == []


def test_other_peoples_code_takes_options_and_a_pass_can_find_its_box():
    registry, x = fxkit.Registry(), torch.randn(2, 4)
    registry.add(library.rotate_half, name="theirs::rotate")
    box = registry[library.rotate_half]
    lowered = fxkit.lower(fxkit.trace(Calls(library.rotate_half), wrap=registry), (x,))
    assert box.name == "theirs::rotate" and ops(lowered) == ["theirs::rotate"]
    assert [fxkit.box_of(node) for node in lowered.graph.nodes] == [None, box, None]


def test_importing_is_light_and_patches_nothing(tmp_path):
    python(
        tmp_path,
        """
        import sys, torch, torch.fx
        watched = torch, torch.Tensor, torch.nn.Module, torch.fx.Tracer, torch.fx.Node
        before, loaded = [dict(vars(w)) for w in watched], set(sys.modules)
        import fxkit
        fxkit.wrap(lambda x: x + 1)(torch.ones(1))
        assert all(vars(w)[k] is v for w, old in zip(watched, before) for k, v in old.items())
        assert not {"torch._dynamo", "onnx", "onnxscript"} & (set(sys.modules) - loaded)
        """,
    )


# Lowering.


def test_lowering_takes_any_tag_and_leaves_the_original():
    model, x = Net(), torch.randn(2, 4)
    traced = fxkit.trace(model, tags={"join": torch.cat})
    code = traced.code
    lowered = fxkit.lower(traced, (x,), tag="join")
    assert traced.code == code and custom_ops(lowered) == ["cat"]
    assert lowered.get_parameter("blocks.0.linear.weight") is model.blocks[0].linear.weight
    assert_close(gradient(lowered, x), gradient(model, x))


def test_a_graph_from_pytorchs_own_tracer_and_wrap_is_lowered():
    traced = fx.symbolic_trace(Squares(lambda x: wrapped_by_torch(x), 8))
    x = torch.randn(2, 8)
    graphs = fxkit.aot_graphs(fxkit.lower(traced, (x,)), (x,))
    assert custom_ops(graphs.forward) == ["wrapped_by_torch"] * 2
    assert custom_ops(graphs.backward) == ["wrapped_by_torch_backward"]


def test_a_real_resnet_trains_with_its_blocks_as_operators():
    resnet = pytest.importorskip("torchvision.models.resnet")
    model = nn.Sequential(resnet.resnet18().eval(), Calls(lambda y: y.square().mean()))
    x = torch.randn(2, 3, 32, 32)
    lowered = fxkit.lower(fxkit.trace(model, leaves=resnet.BasicBlock), (x,))
    graphs = fxkit.aot_graphs(lowered, (x,))
    assert custom_ops(graphs.forward) == ["BasicBlock"] * 8
    assert custom_ops(graphs.backward) == ["BasicBlock_backward"] * 8
    assert ops(graphs.forward).count("aten::convolution") == 1
    model(x).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    assert_close(graphs.step(x)[1], expected, rtol=1e-3, atol=1e-5)


def test_a_real_llama_trains_with_boxes_and_no_edit_to_its_source():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "vocab_size": 50}
    model = llama.LlamaForCausalLM(llama.LlamaConfig(num_hidden_layers=2, use_cache=False, **sizes))
    ids, seen = torch.randint(50, (2, 8)), []
    parameters = list(model.parameters())
    expected = torch.autograd.grad(model(ids, labels=ids).loss, parameters)
    with fxkit.Registry(llama.rotate_half, llama.LlamaRMSNorm):
        compiled = torch.compile(model, backend=aot_backend(seen.append), fullgraph=True)
        assert_close(torch.autograd.grad(compiled(ids, labels=ids).loss, parameters), expected)
    forward, backward = map(custom_ops, seen)
    assert sorted(forward) == ["LlamaRMSNorm"] * 5 + ["rotate_half"] * 4
    assert sorted(backward) == [f"{name}_backward" for name in sorted(forward)]
