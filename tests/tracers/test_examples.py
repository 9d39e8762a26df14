"""Tracing with an example gives an ordinary FX graph. ``test_cases`` judges that it is right."""

import copy
import gc
import io
import pickle
import random
import weakref

import library
import numpy as np
import pytest
import torch
from common import Calls, calls, gradient
from graphs import custom_ops
from torch import fx, nn
from torch.testing import assert_close

import fxkit

SMALL, LARGE = torch.full((2, 4), 0.01), torch.full((3, 4), 9.0)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm, self.relu = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()

    def forward(self, x):
        batch, width = x.shape
        if not isinstance(x, torch.Tensor):
            raise TypeError("wants a tensor")
        y = self.relu(self.norm(self.linear(x)))
        return library.rotate_half(y.view(batch, 2, width // 2)) + torch.arange(len(x)).sum()


def test_the_graph_reads_like_a_symbolic_one_but_for_its_guards():
    model = nn.Sequential(nn.Linear(4, 4), Calls(lambda x: torch.relu(x).flatten(1) + 1))
    graph = fxkit.trace(model, (SMALL,)).graph
    graph.eliminate_dead_code(is_impure_node=lambda node: node.op in ("placeholder", "output"))
    assert calls(graph) == calls(fx.symbolic_trace(model))


def test_every_policy_and_override_applies():
    class Mine(fxkit.Tracer):
        def is_leaf_module(self, m, qualname):
            return not isinstance(m, nn.ReLU) and super().is_leaf_module(m, qualname)

        def create_node(self, *args, **kwargs):
            node = super().create_node(*args, **kwargs)
            node.meta["mine"] = True
            return node

    model = Heads().eval()
    traced = fxkit.trace(model, (SMALL,), tracer=Mine, wrap=[library], tags={"bn": nn.BatchNorm1d})
    nodes = list(traced.graph.nodes)
    assert [node.target for node in nodes if node.op == "call_module"] == ["linear", "norm"]
    assert [node.target for node in nodes if "bn" in fxkit.tags(node)] == ["norm"]
    assert all(node.meta["mine"] for node in nodes)
    lowered = fxkit.lower(traced)
    assert custom_ops(lowered) == ["rotate_half"]
    assert_close(lowered(LARGE), model(LARGE))


def test_tracing_leaves_no_trace():
    model, x = Heads(), torch.randn(3, 4)
    noisy = nn.Sequential(Calls(lambda y: y.add_(torch.rand_like(y))), model)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    fxkit.trace(noisy, (x,))
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    "through",
    [
        lambda module: module,
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: fx.Interpreter(module).run,
        lambda module: fx.Transformer(module).transform(),
    ],
    ids=["itself", "deepcopy", "pickle", "Interpreter", "Transformer"],
)
def test_a_guard_names_the_line_and_the_fix(through):
    traced = fxkit.trace(Calls(library.clip), (SMALL,))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    function = through(traced)
    assert_close(function(SMALL), SMALL * 2)
    with pytest.raises(fxkit.GuardError, match=r"(?s)library\.py.*more_examples"):
        function(LARGE)


@pytest.mark.parametrize(
    "through",
    [
        lambda module: torch.export.export(module, (SMALL,)).module(),
        # Compiled as the root, a GraphModule hides every error behind one of Dynamo's own.
        lambda module: torch.compile(Calls(module), backend="aot_eager", fullgraph=True),
    ],
    ids=["export", "compile"],
)
def test_a_guard_holds_in_pytorch_2(through):
    function = through(fxkit.trace(Calls(library.clip), (SMALL,)))
    assert_close(function(SMALL), SMALL * 2)
    with pytest.raises(Exception, match=r"library\.py"):
        function(SMALL * 900)


def test_more_examples_add_their_paths_and_share_what_comes_before():
    model = nn.Sequential(nn.Linear(4, 4, bias=False), Calls(library.clip))
    traced = fxkit.trace(model, (SMALL,), more_examples=[((LARGE,), {})])
    assert calls(traced).count("0") == 1
    for x in torch.randn(5, 4) / 100, torch.randn(6, 4) * 100:
        assert_close(gradient(traced, x), gradient(model, x))


def test_nodes_know_their_source_line_and_their_shape():
    traced = fxkit.trace(Calls(library.rotate_half), (SMALL,))
    (node,) = traced.graph.find_nodes(op="call_function", target=torch.cat)
    assert "library.py" in node.stack_trace
    assert node.meta["tensor_meta"].shape == (2, 4)


def test_an_argument_that_was_a_constant_is_not_ignored():
    traced = fxkit.trace(lambda x, flip=False: -x if flip else x + 1, (SMALL,))
    assert_close(traced(SMALL), SMALL + 1)
    with pytest.raises(fxkit.GuardError):
        traced(SMALL, flip=True)


def test_a_value_that_leaves_pytorch_is_not_baked_in():
    with pytest.raises(fxkit.TraceError, match="wrap"):
        fxkit.trace(lambda x: torch.from_numpy(x.numpy() * 2), (SMALL,))


def test_a_selected_module_inside_a_stock_leaf_is_reached():
    model = nn.Sequential(nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0))
    traced = fxkit.trace(model, (SMALL,), leaves=nn.MultiheadAttention)
    assert "0.self_attn" in calls(traced)
    assert_close(traced(LARGE), model(LARGE))


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


@pytest.mark.parametrize("make", [Counts, lambda: Calls(lambda x: x * random.random())])
def test_python_state_and_randomness_are_replayed_or_refused(make):
    try:
        traced = fxkit.trace(make(), (SMALL,))
    except fxkit.TraceError as error:
        assert "test_examples.py" in str(error)
    else:
        assert not torch.equal(traced(SMALL), traced(SMALL))


def test_pytorchs_conv_batchnorm_fusion_runs_on_the_result():
    from torch.fx.experimental.optimization import fuse

    timm = pytest.importorskip("timm")
    model, x = timm.create_model("resnet18").eval(), torch.randn(2, 3, 32, 32)
    fused = fuse(fxkit.trace(model, (x,)), no_trace=True)
    assert not [name for name in calls(fused) if "bn" in name]
    assert_close(fused(x), model(x), rtol=1e-3, atol=1e-4)


def guards(module):
    return [node for node in module.graph.nodes if getattr(node.target, "__name__", "") == "guard"]


def test_guards_that_cannot_fail_reject_no_input():
    def model(x):
        for _ in range(3):
            rows, _ = x.sin().shape
            if x.shape[0] >= 0 and x.shape[0] == x.shape[0] and torch.ones(3).sum() > 0:
                x = x + torch.ones(rows, 1, dtype=x.dtype, device=x.device)
        return x

    traced = fxkit.trace(model, (SMALL,))
    assert_close(traced(LARGE.double()), model(LARGE.double()))
    with pytest.raises(fxkit.GuardError, match="dimensions was 2 and is now 3"):
        traced(LARGE[None])


def test_einops_stays_dynamic_even_when_its_cache_is_warm():
    einops = pytest.importorskip("einops")

    def model(x):
        heads = einops.rearrange(x, "b (h d) -> h b d", h=2)
        return einops.repeat(einops.reduce(heads, "h b d -> b", "mean"), "b -> b n", n=len(x))

    model(SMALL)
    x = torch.randn(5, 6)
    assert_close(fxkit.trace(model, (SMALL,))(x), model(x))


def test_an_assert_keeps_its_type_and_its_message():
    traced = fxkit.trace(library.checked, (SMALL,))
    with pytest.raises(AssertionError, match="wants four features"):
        traced(torch.ones(3))


def test_three_examples_make_three_paths_and_a_fourth_is_guarded():
    def model(x):
        return torch.stack([row * index for index, row in enumerate(x)]).sum(0)

    one, two, three, four = (torch.randn(rows, 4) for rows in (1, 2, 3, 4))
    traced = fxkit.trace(model, (one,), more_examples=[((two,), {}), ((three,), {})])
    for x in one, two, three:
        assert_close(traced(x), model(x))
    with pytest.raises(fxkit.GuardError):
        traced(four)


def branching_model():
    def pick(x):
        return library.rotate_half(layers[0](x)) if x.sum() > 1 else layers[1](x)

    layers = nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])
    model = Calls(pick)
    model.layers = layers
    return model


def test_paths_are_reached_by_lowering_and_pytorch_2():
    model = branching_model()
    traced = fxkit.trace(model, (SMALL,), more_examples=[((LARGE,), {})], wrap=library.rotate_half)
    lowered = fxkit.lower(traced)
    assert custom_ops(lowered) == ["rotate_half"]
    assert list(lowered.state_dict()) == list(model.state_dict())
    for function in (
        torch.export.export(lowered, (SMALL,)).module(),
        torch.compile(Calls(lowered), backend="aot_eager", fullgraph=True),
    ):
        for x in SMALL, SMALL * 900:
            assert_close(function(x), model(x))


def test_tags_reach_paths_and_their_export():
    traced = fxkit.trace(
        branching_model(), (SMALL,), more_examples=[((LARGE,), {})], tags={"dense": nn.Linear}
    )
    for module in traced, torch.export.export(traced, (SMALL,)).graph_module:
        graphs = [one.graph for one in module.modules() if isinstance(one, fx.GraphModule)]
        assert sum("dense" in fxkit.tags(node) for graph in graphs for node in graph.nodes) == 2


def test_stock_passes_keep_what_only_a_path_uses():
    model = branching_model()
    traced = fxkit.trace(model, (SMALL,), more_examples=[((LARGE,), {})])
    traced.graph.eliminate_dead_code()
    traced.delete_all_unused_submodules()
    for module in traced, fx.Transformer(traced).transform():
        assert set(module.parameters()) == set(model.parameters())
        assert_close(module(LARGE), model(LARGE))
    assert_close(fx.symbolic_trace(traced)(LARGE), model(LARGE))


def test_dead_code_elimination_keeps_an_update_through_a_view():
    def model(x):
        y = x.clone()
        y[:, :2].mul_(2)
        return y

    traced = fxkit.trace(model, (SMALL,))
    traced.graph.eliminate_dead_code()
    traced.recompile()
    assert_close(traced(LARGE), model(LARGE))


def test_keyword_arguments_work_as_in_the_model():
    def model(x, bias=None, other=None, *rest, gain=1.0, **options):
        return (x - other) * gain + options["shift"]

    kwargs = {"shift": SMALL + 1, "gain": 2.0, "other": SMALL * 3}
    traced = fxkit.trace(model, (SMALL,), kwargs)
    exported = torch.export.export(traced, (SMALL,), kwargs).module()
    for function in traced, exported, pickle.loads(pickle.dumps(traced)):
        assert_close(function(SMALL, **kwargs), model(SMALL, **kwargs))
    with pytest.raises(fxkit.GuardError, match="options"):
        traced(SMALL, **kwargs, unheard_of=1)


def test_one_tensor_given_twice_is_two_inputs():
    traced = fxkit.trace(lambda a, b: a - 2 * b, (SMALL, SMALL))
    assert_close(traced(SMALL, SMALL + 1), SMALL - 2 * (SMALL + 1))


def test_a_hook_that_collects_activations_goes_on_doing_so():
    model, seen = nn.Sequential(Heads().eval(), nn.Tanh()), {}
    model[0].register_forward_hook(
        lambda module, _, out: seen.update({module: out.detach().numpy()})
    )
    traced = fxkit.trace(model, (SMALL,))
    assert not seen
    traced(LARGE)
    assert seen[model[0]].shape == (3, 2, 2)


def test_what_forward_assigns_can_be_read_from_the_result():
    class Remembers(nn.Module):
        def forward(self, x):
            self.penalty = x.square().mean()
            return x

    model = nn.Sequential(Remembers())
    traced = fxkit.trace(model, (SMALL,))
    traced(LARGE)
    assert traced.get_submodule("0").penalty == 81 and not hasattr(model[0], "penalty")


def test_a_failed_trace_leaves_the_model_as_it_was():
    def fail(x):
        model.extra = x
        model[0].linear.weight.data.zero_()
        with torch.no_grad():
            return x.numpy()

    model = nn.Sequential(Heads(), Calls(fail))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(fxkit.TraceError, match="x.numpy"):
        fxkit.trace(model, (LARGE,))
    assert_close(model.state_dict(), before)
    assert not hasattr(model, "extra") and torch.is_grad_enabled()
    assert not torch.compiler.is_compiling()


def test_the_limit_on_nodes_names_a_line_of_the_loop():
    def model(x):
        while x.sum() > 0:
            x = library.rotate_half(x).abs()
        return x

    with pytest.raises(fxkit.TraceError, match=r"(?s)500 nodes.*loop.*File.*max_nodes"):
        fxkit.trace(model, (SMALL,), max_nodes=500)


@pytest.mark.parametrize(
    "call, message",
    [
        ({"args": SMALL}, r"\(x,\)"),
        ({"args": (SMALL, SMALL)}, "signature"),
        ({"args": (SMALL,), "kwargs": [1]}, "dict"),
        ({"args": (SMALL,), "more_examples": [(LARGE,)]}, "pairs"),
        ({"args": (SMALL,), "max_nodes": 0}, "positive"),
        ({"args": (torch.ones(2, 5),)}, "runs on this example"),
    ],
)
def test_a_bad_example_is_explained(call, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.trace(nn.Linear(4, 4), **call)


def test_a_lazy_module_is_refused_and_stays_lazy():
    model = nn.Sequential(nn.LazyLinear(2))
    with pytest.raises(fxkit.TraceError, match="once"):
        fxkit.trace(model, (SMALL,))
    assert model[0].has_uninitialized_params()


def test_a_traced_and_deleted_model_is_freed():
    model = Heads()
    references = [weakref.ref(model), weakref.ref(model.linear.weight)]
    fxkit.trace(model, (SMALL,))(LARGE)
    del model
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_the_result_can_be_saved_with_torch_save():
    model, file = nn.Sequential(Heads().eval(), Calls(lambda x: x * 2)), io.BytesIO()
    torch.save(fxkit.trace(model, (SMALL,)), file)
    file.seek(0)
    assert_close(torch.load(file, weights_only=False)(LARGE), model(LARGE))


def test_a_transformer_decodes_with_the_cache_that_it_is_given():
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "vocab_size": 20}
    model = llama.LlamaForCausalLM(llama.LlamaConfig(num_hidden_layers=2, **sizes)).eval()
    token = torch.randint(20, (2, 1))

    def cache(length):
        torch.manual_seed(length)
        with torch.no_grad():
            return model(torch.randint(20, (2, length))).past_key_values

    example = cache(3)
    step = fxkit.trace(model, (token,), {"past_key_values": example})
    assert example.get_seq_length() == 3
    ours, theirs = cache(5), cache(5)
    for _ in range(2):
        output = step(token, past_key_values=ours)
        assert_close(output.logits, model(token, past_key_values=theirs).logits)
    assert output.past_key_values is ours and ours.get_seq_length() == 7


class Remembers(nn.Module):
    def __init__(self, when):
        super().__init__()
        self.when, self.scale = when, 2

    def forward(self, x):
        if self.when(self, x):
            self.scale = 1
        return x * self.scale


def test_a_setting_that_another_mode_leaves_behind_guards_that_mode():
    traced = fxkit.trace(Remembers(lambda self, x: not self.training), (SMALL,))
    assert_close(traced(SMALL), SMALL * 2)
    with pytest.raises(fxkit.GuardError, match="Remembers.scale"):
        traced.eval()(SMALL)


def test_a_setting_that_one_path_leaves_behind_for_another_is_refused():
    model = Remembers(lambda self, x: len(x) < 3)
    with pytest.raises(fxkit.TraceError, match=r"(?s)Remembers.scale.*self.scale = 1"):
        fxkit.trace(model, (SMALL,), more_examples=[((LARGE,), {})])
    assert model.scale == 2


def test_an_index_that_becomes_a_key_is_guarded():
    scales = {"expert_0": 2, "expert_1": 3}
    first, second = torch.tensor([1.0, 0.0]), torch.tensor([0.0, 1.0])
    traced = fxkit.trace(lambda x: x * scales[f"expert_{x.argmax()}"], (first,))
    assert_close(traced(5 * first), 10 * first)
    with pytest.raises(fxkit.GuardError):
        traced(second)


class Halves(nn.Linear):
    def forward(self, x):
        self.weight.data.mul_(0.5)
        return super().forward(x)


class HalvesInTrain(nn.Linear):
    def train(self, mode=True):
        self.weight.data.mul_(0.5)
        return super().train(mode)


@pytest.mark.parametrize(
    "make",
    [
        lambda: Halves(4, 4),
        lambda: fxkit.wrap(Halves(4, 4)),
        lambda: HalvesInTrain(4, 4),
        lambda: nn.Sequential(Calls(torch.Tensor.long), nn.Embedding(10, 4, max_norm=0.1)),
        lambda: nn.Sequential(Calls(lambda x: x.detach().mul_(2)), nn.Linear(4, 4)),
    ],
    ids=["traced code", "box", "train", "stock layer", "input"],
)
def test_tracing_puts_back_a_parameter_that_is_written_to(make):
    model, x = nn.Sequential(make()), nn.Parameter(torch.ones(2, 4))
    before = copy.deepcopy((model.state_dict(), x))
    fxkit.trace(model, (x,))
    assert_close((model.state_dict(), x), before, rtol=0, atol=0)


@pytest.mark.parametrize("capture", [fxkit.trace, lambda *call: fxkit.stitch(*call).module])
def test_a_numpy_scalar_is_a_constant(capture):
    captured = capture(lambda x, scale: x * scale, (SMALL, np.float32(2)))
    assert_close(captured(SMALL, np.float32(2)), 2 * SMALL)
    with pytest.raises(fxkit.GuardError):
        captured(SMALL, np.float32(3))


@pytest.mark.parametrize("size", [lambda x: x.shape[2], lambda x: x.size(2)])
def test_a_missing_dimension_that_the_model_catches_is_guarded(size):
    def step(x):
        try:
            return x / size(x)
        except IndexError:
            return x + 1

    traced = fxkit.trace(step, (torch.ones(2, 2),))
    assert_close(traced(torch.ones(3, 3)), torch.full((3, 3), 2.0))
    with pytest.raises(fxkit.GuardError, match="dimensions"):
        traced(torch.ones(2, 2, 4))
