"""Every file is checked, and run in ONNX Runtime against eager."""

import io
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from common import Calls
from torch import nn
from torch.onnx import symbolic_helper
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import fxkit

pytestmark = pytest.mark.filterwarnings("ignore:Exporting a model while it is in training")
BATCH = ({0: "batch"},)


def run(path, **inputs):
    onnx.checker.check_model(path, full_check=True)
    session = onnxruntime.InferenceSession(str(path), providers=["CPUExecutionProvider"])
    results = session.run(None, {i.name: inputs[i.name].numpy() for i in session.get_inputs()})
    return {o.name: torch.as_tensor(results[i]) for i, o in enumerate(session.get_outputs())}


def assert_matches(path, model, **inputs):
    expected = [torch.as_tensor(one).detach() for one in tree_leaves(model(*inputs.values()))]
    assert_close(list(run(path, **inputs).values()), expected, rtol=1e-4, atol=1e-4)


def kinds(path):
    return [node.op_type for node in onnx.load(path).graph.node if node.op_type != "Constant"]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


@fxkit.wrap
def rms_norm(x, eps=1e-6):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps)


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).tanh()


def test_equal_calls_share_a_function_whose_sizes_vary(path):
    model = Calls(lambda x: rms_norm(rms_norm(rms_norm(x).relu()), eps=0.5))
    program = fxkit.to_onnx(model, (torch.randn(2, 4),), path, dynamic_shapes=BATCH)
    assert kinds(path) == ["rms_norm", "Relu", "rms_norm", "rms_norm_1"]
    assert len(onnx.load(path).functions) == 2
    assert program.model.graph[0].metadata_props["fxkit.box"] == rms_norm.name
    assert_matches(path, model, x=torch.randn(5, 4))
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("route", ["traced", "lowered", "exported"])
def test_leaves_are_nodes_that_share_a_function(path, route):
    model, x = nn.Sequential(Dense(), Dense()).eval(), torch.randn(3, 4)
    captured = fxkit.trace(model, (x,), leaves=Dense)
    captured = captured if route == "traced" else fxkit.lower(captured)
    captured = torch.export.export(captured, (x,)) if route == "exported" else captured
    fxkit.to_onnx(captured, (x,), path)
    assert kinds(path) == ["Dense", "Dense"]
    assert_matches(path, model, input=torch.randn(3, 4))


def test_boxes_nest_write_take_numbers_and_return_several_things(path):
    @fxkit.wrap
    def split(x, rows):
        x.mul_(2)
        return {"norm": rms_norm(x) / rows, "sum": x.sum(0) + torch.tensor([1.0, 2, 3, 4])}

    def model(x):
        y = x + 1
        return split(y, x.shape[0]), y

    fxkit.to_onnx(model, (torch.randn(2, 4),), path, dynamic_shapes=BATCH)
    assert "split" in kinds(path)
    assert {one.name for one in onnx.load(path).functions} == {"split", "rms_norm"}
    assert_matches(path, model, x=torch.randn(5, 4))


def test_traced_paths_become_if_with_boxes_inside(path):
    model, x = Calls(lambda y: rms_norm(y) if y.sum() > 0 else y.cos()), torch.ones(2, 4)
    fxkit.to_onnx(fxkit.trace(model, (x,), more_examples=[((-x,), {})]), (x,), path)
    assert "If" in kinds(path) and len(onnx.load(path).functions) == 1
    for sign in (1, -1):
        assert_matches(path, model, x=sign * torch.rand(2, 4))


def test_what_is_left_out_is_named_with_its_line(path, capsys):
    log = []
    note = fxkit.wrap(lambda x: log.append(x), name="onnx_tests::note", effects=True)

    def talks(x):
        print(f"mean {x.mean():.2f} {x.max().item():.2f}")
        note(x)
        return x.sin()

    def branches(x):
        print("branching")
        return x.sin() if x.sum() > 0 else x

    x = torch.ones(3)
    with pytest.warns(UserWarning) as caught:
        fxkit.to_onnx(talks, (x,), path)
        fxkit.to_onnx(fxkit.trace(branches, (x,)), (x,), path)
    said = "\n".join(str(one.message) for one in caught)
    for line in ("x.mean():.2f", "note(x)", 'print("branch'):
        assert line in said
    assert not log and not capsys.readouterr().out
    assert_matches(path, torch.sin, x=torch.rand(3))
    with pytest.raises(Exception, match=r"(?s)x.sum\(\) > 0.*out of data bounds"):
        run(path, x=-x)


def test_a_branch_on_a_value_is_explained():
    with pytest.raises(fxkit.FxkitError, match=r"(?s)x.sum\(\) > 0.*more_examples"):
        fxkit.to_onnx(lambda x: x if x.sum() > 0 else -x, (torch.ones(2),))


class Top(torch.autograd.Function):
    opsets = []

    @staticmethod
    def forward(ctx, x, k):
        values, indices = x.topk(k)
        return values.unsqueeze(0), indices

    @staticmethod
    @symbolic_helper.parse_args("v", "i")
    def symbolic(g, x, k):
        Top.opsets.append(g.opset)
        count = g.op("Constant", value_t=torch.tensor([k]))
        values, indices = g.op("TopK", x, count, axis_i=-1, outputs=2)
        return symbolic_helper._unsqueeze_helper(g, values, [0]), indices


@pytest.mark.parametrize(("opset", "top"), [(17, Top.apply), (23, fxkit.wrap(Top))])
def test_a_symbolic_gets_a_full_graph_context(path, opset, top):
    model = Calls(lambda x: top(x.relu() + x, 2))
    Top.opsets.clear()
    fxkit.to_onnx(model, (torch.randn(2, 5),), path, opset_version=opset, dynamic_shapes=BATCH)
    assert Top.opsets == [opset] and kinds(path) == ["Relu", "Add", "TopK", "Unsqueeze"]
    assert_matches(path, model, x=torch.randn(3, 5))


class Suppress(torch.autograd.Function):
    """A stub, as detectors have: what it returns has the right dtype and rank, and no more."""

    @staticmethod
    def forward(ctx, boxes, scores, most):
        return torch.zeros(random.randint(0, 9), 3, dtype=torch.int64)

    @staticmethod
    def symbolic(g, boxes, scores, most):
        return g.op("NonMaxSuppression", boxes, scores, most, torch.tensor([0.5]))


@pytest.mark.parametrize("traced", [False, True])
def test_a_stub_may_return_any_size(path, traced):
    def model(boxes, scores):
        chosen = Suppress.apply(boxes, scores, torch.tensor([10]))
        kept = boxes[chosen[:, 0], chosen[:, 2]]
        return torch.cat([kept, kept.new_ones(kept.shape[0], 1)], dim=1)

    boxes = torch.tensor([[[0.0, 0, 2, 2], [0, 0, 2, 2.1], [5, 5, 6, 6]]])
    scores = torch.tensor([[[0.9, 0.8, 0.7]]])
    fxkit.to_onnx(fxkit.trace(model, (boxes, scores)) if traced else model, (boxes, scores), path)
    (found,) = run(path, boxes=boxes, scores=scores).values()
    assert_close(found, torch.tensor([[0.0, 0, 2, 2, 1], [5, 5, 6, 6, 1]]))


@pytest.mark.parametrize("exporter", ["fxkit", "lowered", "legacy"])
def test_one_symbolic_gives_a_node_of_another_domain_in_both_exporters(path, exporter):
    gelu = fxkit.wrap(lambda x, scale=1.0: nn.functional.gelu(x) * scale, name="onnx_tests::gelu")

    @gelu.register_onnx
    def _(g, x, scale):
        y = g.op("com.microsoft::Gelu", x).setType(x.type())
        return g.op("Mul", y, torch.tensor(scale))

    model = nn.Sequential(nn.Linear(4, 4), Calls(lambda x: gelu(gelu(x), scale=2.0))).eval()
    x = torch.randn(2, 4)
    if exporter == "legacy":
        axes = {"input_names": ["input"], "dynamic_axes": {"input": BATCH[0]}}
        torch.onnx.export(model, (x,), str(path), dynamo=False, **axes)
    else:
        captured = model if exporter == "fxkit" else fxkit.lower(fxkit.trace(model, (x,)))
        fxkit.to_onnx(captured, (x,), path, dynamic_shapes=BATCH)
    assert kinds(path).count("Gelu") == 2
    assert_matches(path, model, input=torch.randn(5, 4))


@pytest.mark.parametrize("exporter", ["fxkit", "legacy"])
def test_the_symbolic_of_a_module_reads_its_weights(path, exporter):
    @fxkit.wrap
    class Norm(nn.LayerNorm):
        pass

    @fxkit.box_of(Norm).register_onnx
    def _(module, g, x):
        return g.op("LayerNormalization", x, module.weight, module.bias, epsilon_f=module.eps)

    model, x = nn.Sequential(Norm(4, eps=0.1)).eval(), torch.randn(2, 4)
    nn.init.normal_(model[0].weight)
    if exporter == "legacy":
        torch.onnx.export(model, (x,), str(path), dynamo=False, input_names=["input"])
    else:
        fxkit.to_onnx(model, (x,), path, verify=True)
    assert_matches(path, model, input=x)


def test_python_may_ask_for_a_size_that_a_plugin_does_not_declare(path):
    plugin = fxkit.wrap(lambda x: torch.from_numpy(np.tanh(x.numpy())), name="onnx_tests::plugin")
    plugin.register_onnx(lambda g, x: g.op("com.example::Plugin", x, mode_s="fast", sizes_i=[1, 2]))
    model = nn.Sequential(Calls(plugin), nn.Conv2d(3, 2, 3), nn.Flatten(), nn.Linear(8, 2)).eval()
    fxkit.to_onnx(model, (torch.randn(2, 3, 4, 4),), path, custom_opsets={"com.example": 2})
    onnx.checker.check_model(path, full_check=True)
    assert {"Plugin", "Conv", "Gemm"} <= set(kinds(path))
    assert {one.domain: one.version for one in onnx.load(path).opset_import}["com.example"] == 2


@pytest.mark.parametrize(
    ("symbolic", "message"),
    [
        (None, r"(?s)ordered.*register_onnx"),
        (lambda g, x: (x, x), r"ordered returns 1 tensor"),
        (lambda g, x: g.op("Relu", x, alpha=1), r"symbolic of onnx_tests::ordered failed"),
        (lambda g, x: g.op("Neg", x), r"differs from eager"),
    ],
)
def test_a_failed_export_is_explained_and_keeps_the_earlier_file(path, symbolic, message):
    ordered = fxkit.wrap(lambda x: torch.from_numpy(np.sort(x.numpy())), name="onnx_tests::ordered")
    if symbolic:
        ordered.register_onnx(symbolic)
    path.write_text("earlier")
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.to_onnx(Calls(ordered), (torch.randn(5),), path, verify=True)
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "earlier"


def test_bad_arguments_are_explained(tmp_path):
    x = torch.ones(2)
    with pytest.raises(fxkit.FxkitError, match="tuple"):
        fxkit.to_onnx(torch.sin, x)
    for place in (tmp_path / "missing" / "model.onnx", io.BytesIO()):
        with pytest.raises(fxkit.FxkitError, match="file name"):
            fxkit.to_onnx(nn.ReLU(), (x,), place)


def test_pieces_chain_by_name_with_numbers_boxes_and_writes(tmp_path):
    linear = nn.Linear(4, 4)

    def model(x, shift):
        y = rms_norm(linear(x))
        print("largest", scale := y.max().item())
        y.add_(shift)
        print("shifted")
        z = Top.apply(y / scale, 2)[0]
        return z, y, z, shift

    stitched = fxkit.stitch(model, (torch.randn(2, 4), torch.randn(4)))
    with pytest.warns(UserWarning, match="print"):
        paths = stitched.to_onnx(tmp_path / "new" / "pieces")
    values = {"x": torch.randn(2, 4), "shift": torch.randn(4)}
    expected = model(**values)
    for one in paths:
        values |= run(one, **values)
    assert_close([values[f"output_{n}"] for n in range(4)], list(expected))
    assert "rms_norm" in kinds(paths[0])


def test_pieces_that_share_memory_are_refused(tmp_path):
    def model(x):
        y = x.sin()
        head = y[:1]
        print("between")
        y += 1
        print("between")
        return head

    with pytest.raises(fxkit.FxkitError, match="view"):
        fxkit.stitch(model, (torch.ones(2),)).to_onnx(tmp_path)
    assert not list(tmp_path.iterdir())


def test_llama_keeps_each_rms_norm_as_one_node(path):
    from transformers import LlamaConfig, LlamaForCausalLM
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "vocab_size": 99}
    config = LlamaConfig(num_hidden_layers=2, use_cache=False, initializer_range=0.2, **sizes)
    model, ids = LlamaForCausalLM(config).eval(), torch.randint(99, (2, 5))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            nn.init.normal_(parameter, mean=1, std=0.3)
    with fxkit.Registry(LlamaRMSNorm):
        fxkit.to_onnx(model, (ids,), path, dynamic_shapes=({0: "batch", 1: "length"},))
    assert kinds(path).count("LlamaRMSNorm") == 5 and len(onnx.load(path).functions) == 1
    assert_matches(path, model, input_ids=torch.randint(99, (3, 9)))


@pytest.mark.parametrize("traced", [False, True])
@pytest.mark.parametrize("bound", [1, 4])
def test_a_branch_on_a_size_that_varies_is_checked_in_the_runtime(path, bound, traced):
    def model(x):
        return x.sin() if x.shape[0] > bound and x.shape[1] == 2 else x

    x = torch.ones(6, 2)
    fxkit.to_onnx(fxkit.trace(model, (x,)) if traced else model, (x,), path, dynamic_shapes=BATCH)
    assert_matches(path, model, x=torch.randn(9, 2))
    with pytest.raises(Exception, match=r"x.shape\[0\] > bound"):
        run(path, x=x[:bound])


def test_a_box_with_more_operands_than_a_schema_has_arguments_is_one_node(path, tmp_path):
    model = nn.Sequential(fxkit.wrap(nn.Sequential(*(nn.Linear(3, 3) for _ in range(33))))).eval()
    x = torch.randn(2, 3)
    fxkit.to_onnx(model, (x,), path)
    assert len(kinds(path)) == 1
    assert_matches(path, model, input=x)
    fxkit.save(torch.export.export(model, (x,)), tmp_path / "wide.pt2")
    assert_close(fxkit.load(tmp_path / "wide.pt2").module()(x), model(x))


def test_a_number_that_a_box_takes_from_a_size_is_not_frozen(path):
    scale, x = fxkit.wrap(lambda x, factor: x * factor), torch.ones(5, 4)
    with pytest.raises(fxkit.TraceError, match="plain float"):
        fxkit.to_onnx(lambda x: scale(x, x.shape[0] ** -0.5), (x,), dynamic_shapes=BATCH)
    fxkit.to_onnx(lambda x: scale(x, x.shape[0] > 3), (x,), path, dynamic_shapes=BATCH)
    assert_matches(path, torch.clone, x=torch.randn(9, 4))
    with pytest.raises(Exception, match="branch on a size"):
        run(path, x=x[:2])


def test_a_boxs_attributes_are_those_of_its_node_also_inside_a_function(path):
    @fxkit.wrap
    def pooled(x, dims=(0, 1), mode="sum", keep=True, like=None):
        return rms_norm(x, 0.5).sum(dims, keepdim=keep)

    fxkit.to_onnx(lambda x: pooled(x), (torch.randn(2, 4),), path)
    model = onnx.load(path)
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    found = {
        node.op_type: {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
        for node in nodes
    }
    assert found["pooled"] == {"dims": [0, 1], "mode": b"sum", "keep": 1}
    assert found["rms_norm"] == {"eps": 0.5}
    assert_matches(path, pooled, x=torch.randn(2, 4))


class Softsign(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x / (1 + x.abs())

    @staticmethod
    def symbolic(g, x):
        return g.op("Softsign", x)


def test_a_symbolic_inside_a_branch_is_honoured(path):
    model = Calls(lambda x: torch.cond(x.sum() > 0, lambda x: Softsign.apply(x), torch.cos, (x,)))
    assert "Softsign" in str(fxkit.to_onnx(model.eval(), (torch.randn(2, 4),), path).model)
    for sign in (1, -1):
        assert_matches(path, model, x=sign * torch.rand(2, 4))


def test_a_forward_with_a_symbolic_sees_only_the_real_example(path):
    def checked(x):
        assert x.numpy().tolist() == [4, 8]
        return -x

    negate = fxkit.wrap(checked)
    negate.register_onnx(lambda g, x: g.op("Neg", x))
    fxkit.to_onnx(lambda x: negate(x * 4), (torch.tensor([1.0, 2.0]),), path)
    assert_matches(path, lambda x: -4 * x, x=torch.randn(2))


def test_text_that_is_made_of_a_dynamic_size_is_refused():
    with pytest.raises(fxkit.TraceError, match="text of a size"):
        fxkit.to_onnx(
            lambda x: x * len(str(x.shape[0])), (torch.ones(3),), dynamic_shapes=({0: "n"},)
        )


@pytest.mark.parametrize("is_used", [True, False])
def test_a_counter_is_not_frozen_into_the_file(path, is_used):
    class Counting(nn.Module):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return x * (self.calls if is_used else 3)

    model = Counting().eval()
    with pytest.raises(fxkit.TraceError, match=r"Counting\.calls"):
        fxkit.to_onnx(model, (torch.ones(2),), path)
    assert model.calls == 0 and not path.exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kwargs": 3}, "kwargs is a dict"),
        ({"opset": 18}, "Did you mean 'opset_version'"),
        ({"opset_version": "18"}, "is a number"),
        ({"custom_opsets": 1}, "dict of versions"),
        ({"dynamic_shapes": 3}, "export failed"),
    ],
)
def test_bad_options_are_explained(options, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.to_onnx(nn.ReLU().eval(), (torch.ones(2),), **options)
