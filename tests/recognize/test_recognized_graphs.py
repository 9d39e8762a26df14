"""``recognize`` on each kind of graph, at other inputs than the example, and on bad arguments."""

import copy
import itertools
import pickle
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from common import Calls, gradient
from computations import (
    add_rms_norm,
    attention,
    attention_by_hand,
    calls_of_boxes,
    layer_norm,
    mean_square,
    names_of_boxes,
    rms_norm,
    rope,
    swiglu,
)
from graphs import aot_backend, custom_ops
from torch import Tensor, fx, nn
from torch.export import Dim, export
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit


class Norm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weight, self.eps = nn.Parameter(torch.rand(width) + 0.5), 1e-5

    def forward(self, x):
        exact = x.float()
        return self.weight * (exact * torch.rsqrt(mean_square(exact) + self.eps)).to(x.dtype)


class Block(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.norm, self.last = Norm(width), Norm(width)
        self.qkv, self.up = nn.Linear(width, 3 * width), nn.Linear(width, 2 * width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        x = x + ((q @ k.mT * 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)
        gate, up = self.up(self.last(x)).chunk(2, -1)
        return x + gate * gate.sigmoid() * up


BOXES = [add_rms_norm, rms_norm, attention_by_hand, swiglu]
IN_BLOCK = ["rms_norm", "attention_by_hand", "add_rms_norm", "swiglu"]


def compiled(function, boxes, **options):
    """The function with ``recognize`` as a pass, and the list that gets AOTAutograd's graphs."""
    seen = []
    backend = fxkit.backend(
        lambda graph: fxkit.recognize(graph, boxes), keep=boxes, compiler=aot_backend(seen.append)
    )
    return torch.compile(function, backend=backend, fullgraph=True, **options), seen


def test_a_traced_graph_takes_other_sizes_and_can_be_lowered_and_pickled():
    model, x, other = Block(), torch.randn(2, 5, 8), torch.randn(3, 7, 8)
    result = fxkit.recognize(fxkit.trace(model, (x,)), BOXES)
    assert names_of_boxes(result) == IN_BLOCK
    lowered = fxkit.lower(result)
    assert custom_ops(lowered)[:1] == ["rms_norm"] and names_of_boxes(lowered) == IN_BLOCK
    for graph in result, lowered, pickle.loads(pickle.dumps(result)), copy.deepcopy(result):
        assert_close(graph(other), model(other))
        assert_close(gradient(graph, other), gradient(model, other))


@pytest.mark.parametrize("dynamic", [False, True])
def test_as_a_pass_of_a_backend(dynamic):
    model = Block()
    step, seen = compiled(model, BOXES, dynamic=dynamic)
    for batch, length in [(3, 5), (6, 7)] if dynamic else [(3, 5)]:
        x = torch.randn(batch, length, 8)
        assert_close(gradient(step, x), gradient(model, x))
    forward, backward = seen
    assert custom_ops(forward) == IN_BLOCK
    assert custom_ops(backward) == [f"{name}_backward" for name in reversed(IN_BLOCK)]


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_constant_that_changes_is_bound_again(dynamic):
    model, x = Norm(8), torch.randn(4, 8) * 0.01
    step, seen = compiled(model, rms_norm, dynamic=dynamic)
    with torch.no_grad():
        for model.eps in 1e-5, 1e-3, 1e-2:
            assert_close(step(x), model(x))
    assert [custom_ops(graph) for graph in seen] == [["rms_norm"]] * 3


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_with_dynamic_sizes(decomposed, tmp_path):
    model, x, other = Block(), torch.randn(3, 5, 8), torch.randn(6, 7, 8)
    program = export(model, (x,), dynamic_shapes=[{0: Dim("batch"), 1: Dim("length")}])
    program = program.run_decompositions() if decomposed else program
    before = str(program)
    result = fxkit.recognize(program, BOXES)
    assert custom_ops(result.graph_module) == IN_BLOCK and str(program) == before
    assert_close(gradient(result.module(), other), gradient(model, other))
    fxkit.save(result, tmp_path / "block.pt2")
    assert_close(fxkit.load(tmp_path / "block.pt2").module()(other), model(other))


def test_a_box_that_is_not_kept_is_opened_again():
    model, x, seen = Block(), torch.randn(3, 5, 8), []
    backend = fxkit.backend(
        lambda graph: fxkit.recognize(graph, BOXES), keep=swiglu, compiler=aot_backend(seen.append)
    )
    assert_close(gradient(torch.compile(model, backend=backend), x), gradient(model, x))
    assert custom_ops(seen[0]) == ["swiglu"]


def test_the_module_of_a_program_with_writes_and_two_outputs():
    class Counting(Norm):
        def __init__(self):
            super().__init__(8)
            self.register_buffer("last", torch.zeros(4, 8))

        def forward(self, x, skip):
            x = x + skip
            self.last.copy_(result := super().forward(x).detach())
            return result, x

    model, args = Counting(), (torch.randn(4, 8), torch.randn(4, 8))
    program = export(Counting().requires_grad_(False), args)
    model.load_state_dict(program.state_dict)
    for graph in program, program.run_decompositions(), program.module():
        result = fxkit.recognize(graph, add_rms_norm)
        result = result if isinstance(result, fx.GraphModule) else result.module()
        assert names_of_boxes(result) == ["add_rms_norm"]
        result.last.zero_()
        assert_close([*result(*args), result.last], [*model(*args), model.last])


def test_a_large_model_on_the_meta_device():
    with torch.device("meta"):
        model, x = Block(4096).bfloat16(), torch.empty(2, 4096, 4096, dtype=torch.bfloat16)
    assert names_of_boxes(fxkit.recognize(fxkit.trace(model, (x,)), BOXES)) == IN_BLOCK
    assert custom_ops(fxkit.recognize(export(model, (x,)), BOXES).graph_module) == IN_BLOCK


def test_in_bfloat16_spellings_are_found_and_mutants_are_not():
    model, x = Block().bfloat16(), torch.randn(2, 5, 8).bfloat16()
    result = fxkit.recognize(fxkit.trace(model, (x,)), BOXES)
    assert names_of_boxes(result) == IN_BLOCK
    assert_close(result(x), model(x), rtol=0.05, atol=0.05)
    close = fxkit.trace(lambda x: x * (1.001 * x).sigmoid() * x.sin(), (x,))
    with pytest.warns(UserWarning, match="values differ"):
        assert not names_of_boxes(fxkit.recognize(close, swiglu))


def test_a_body_that_would_overflow_in_float16_is_no_match_there():
    model, x = Norm(8), torch.randn(4, 8)
    result = fxkit.recognize(fxkit.trace(model, (x,)), rms_norm)
    model.half()
    with pytest.raises(fxkit.GuardError, match="rms_norm matches only if"):
        result(x.half())
    with pytest.warns(UserWarning, match="torch.float16"):
        assert not names_of_boxes(fxkit.recognize(fxkit.trace(model, (x.half(),)), rms_norm))


def test_a_body_may_not_round_a_model_in_float64():
    rounded = fxkit.wrap(lambda x: F.silu(x.float()).to(x.dtype), name="sought::in_float32")
    with pytest.warns(UserWarning, match="casts to torch.float32"):
        fxkit.recognize(fxkit.trace(nn.Sequential(nn.SiLU()), (torch.ones(4).double(),)), rounded)


def under_autocast(function):
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return function(x)

    return Calls(model)


@pytest.mark.parametrize("kind", ["traced", "exported", "compiled"])
@pytest.mark.parametrize("is_product", [True, False])
def test_under_autocast_the_body_must_give_the_same_dtype(kind, is_product):
    gram = fxkit.wrap(lambda x: (x @ x.mT).softmax(-1), name=f"sought::gram_{kind}_{is_product}")
    if is_product:
        model = under_autocast(lambda x: torch.einsum("id,jd->ij", x, x).softmax(1))
    else:
        model = under_autocast(lambda x: (x[:, None] * x).sum(-1).softmax(1))
    x = torch.randn(4, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if kind == "compiled":
            result, seen = compiled(model, gram)
        elif kind == "exported":
            seen = [result := fxkit.recognize(export(model, (x,)), gram).module()]
        else:
            seen = [result := fxkit.recognize(fxkit.trace(model, (x,)), gram)]
        assert_close(result(x), model(x))
    assert len(names_of_boxes(seen[0])) == is_product


def test_a_checkpoint_and_each_path_are_searched():
    def model(x, y):
        gated = checkpoint(lambda x, y: F.silu(x) * y, x, y, use_reentrant=False)
        return gated * F.silu(y) if x.sum() > 0 else y * x.sigmoid() * x + gated

    x = torch.rand(4, 8)
    traced = fxkit.trace(model, (x, x + 1), more_examples=[((-x, x + 1), {})])
    result = fxkit.recognize(traced, swiglu)
    assert names_of_boxes(result) == ["swiglu"] * 3
    for sign in 1, -1:
        assert_close(result(sign * x, x + 2), model(sign * x, x + 2))


def norm_with(mean):
    return lambda x, w: x * torch.rsqrt(mean(x * x) + 1e-5) * w


#: Each is a norm for the example's shape, which comes first, and not for the other.
COINCIDENCES = {
    "a size": (lambda s: s.sum(-1, keepdim=True) / 8, (2, 8), (2, 12)),
    "two equal sizes": (lambda s: s.sum(-1, keepdim=True) / s.shape[0], (8, 8), (4, 8)),
    "a rank": (lambda s: s.mean(1, keepdim=True), (2, 8), (2, 8, 8)),
    "a slice": (lambda s: s[..., :100].mean(-1, keepdim=True), (2, 8), (2, 104)),
    "a distant slice": (lambda s: s[..., :1000].mean(-1, keepdim=True), (2, 8), (2, 1001)),
}


@pytest.mark.parametrize("name", COINCIDENCES)
def test_what_holds_only_at_the_examples_sizes_is_guarded(name):
    mean, *shapes = COINCIDENCES[name]
    example, other = ((torch.randn(shape), torch.randn(shape[-1])) for shape in shapes)
    result = fxkit.recognize(fxkit.trace(norm_with(mean), example), rms_norm)
    assert names_of_boxes(result) == ["rms_norm"]
    assert_close(result(*example), norm_with(mean)(*example))
    with pytest.raises(fxkit.GuardError, match="rms_norm matches only if"):
        result(*other)


@pytest.mark.parametrize("is_fixed", [False, True])
def test_a_size_that_the_trials_shrink_is_guarded_if_it_matters(is_fixed):
    centre = fxkit.wrap(lambda x: x - x.mean(0), name=f"sought::centre_{is_fixed}")

    def model(x):
        return x - (x.sum(0) * 0.01 if is_fixed else x.sum(0) / x.shape[0])

    x = torch.randn(100, 64)
    result = fxkit.recognize(fxkit.trace(model, (x,)), centre)
    assert names_of_boxes(result) == [f"centre_{is_fixed}"]
    assert_close(result(x), model(x))
    if not is_fixed:
        assert_close(result(x[:4]), model(x[:4]))
    else:
        with pytest.raises(fxkit.GuardError, match="== 100"):
            result(x[:4])


def test_compilers_check_the_sizes_of_a_match_too():
    model = Calls(lambda x: norm_with(COINCIDENCES["a size"][0])(x, x[0].sin()))
    x, wider = torch.randn(3, 8), torch.randn(3, 12)
    step, seen = compiled(model, rms_norm, dynamic=True)
    with pytest.warns(UserWarning, match="matches nothing"):
        assert_close([step(x), step(wider)], [model(x), model(wider)])
    assert [custom_ops(graph) for graph in seen] == [["rms_norm"], []]

    program = fxkit.recognize(export(model, (x,), dynamic_shapes=[{1: Dim("width")}]), rms_norm)
    assert_close(program.module()(x), model(x))
    with pytest.raises((RuntimeError, AssertionError), match="matches only if|Guard failed"):
        program.module()(wider)


WINDOW = 20


def test_a_limit_in_a_body_is_guarded():
    head = fxkit.wrap(lambda x: x[:WINDOW].softmax(0), name="sought::window")
    whole = fxkit.wrap(lambda x: x.softmax(0), name="sought::whole")
    for called, sought in (head, whole), (whole, head):
        result = fxkit.recognize(fxkit.trace(Calls(called), (torch.randn(4),)), sought)
        with pytest.raises(fxkit.GuardError, match="matches only if"):
            result(torch.randn(21))


@pytest.mark.parametrize("batch", [0, 1])
def test_a_size_of_zero_or_one_hides_nothing(batch):
    args = torch.randn(batch, 8), torch.randn(8)
    right, wrong = (norm_with(lambda s, d=dims: s.mean(d, keepdim=True)) for dims in (-1, (0, 1)))
    result = fxkit.recognize(fxkit.trace(right, args), rms_norm)
    assert names_of_boxes(result) == ["rms_norm"]
    assert_close(result(x := torch.randn(5, 8), args[1]), right(x, args[1]))
    with pytest.warns(UserWarning, match="matches nothing"):
        assert not names_of_boxes(fxkit.recognize(fxkit.trace(wrong, args), rms_norm))


@pytest.mark.parametrize("as_layer", [True, False])
def test_a_dropout_that_was_off_cannot_be_switched_on(as_layer):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.dropout = nn.Dropout(0.5)

        def forward(self, x, y):
            gate = F.silu(x)
            return (self.dropout(gate) if as_layer else F.dropout(gate, 0.5, self.training)) * y

    args = torch.randn(4, 8), torch.randn(4, 8)
    result = fxkit.recognize(fxkit.trace(Gated().eval(), args), swiglu)
    assert names_of_boxes(result) == ["swiglu"]
    assert_close(result(*args), F.silu(args[0]) * args[1])
    with pytest.raises(fxkit.GuardError, match="training"):
        result.train()(*args)


def test_equal_layers_are_checked_once():
    def runs_for(depth):
        counter = itertools.accumulate(itertools.repeat(1))  # No dry run winds it back.

        @fxkit.wrap(name=f"sought::counted_{depth}")
        def counted(x, weight, eps: float):
            next(counter)
            return F.rms_norm(x, x.shape[-1:], weight, eps)

        model = nn.Sequential(*(Block() for _ in range(depth)))
        result = fxkit.recognize(fxkit.trace(model, (torch.randn(2, 5, 8),)), counted)
        assert len(names_of_boxes(result)) == 2 * depth
        return next(counter)

    assert runs_for(2) == runs_for(12)


def test_nothing_of_the_users_changes(capsys):
    log, seen = [], torch.zeros(())

    @fxkit.wrap(name="sought::untidy")
    def untidy(x):
        log.append(random.random())
        print("called")
        return F.dropout(x.relu())

    writer = fxkit.wrap(lambda x: x + seen.add_(1), name="sought::writer")
    model = nn.Sequential(Block(), nn.BatchNorm1d(5), nn.ReLU(), nn.Dropout())
    traced = fxkit.trace(model, (torch.randn(2, 5, 8),))
    code, state = traced.code, copy.deepcopy(model.state_dict())
    generators = torch.get_rng_state(), random.getstate()
    with pytest.warns(UserWarning, match="writes to a tensor that it has not made"):
        result = fxkit.recognize(traced, [rms_norm, untidy, writer])
    assert names_of_boxes(result) == ["rms_norm", "rms_norm", "untidy"]
    assert traced.code == code and not names_of_boxes(traced)
    assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(part.training for part in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert torch.equal(torch.get_rng_state(), generators[0]) and random.getstate() == generators[1]
    assert not log and not seen and not capsys.readouterr().out


def many_tensors(a, b, c, d, e, f, g, h, i, j, k):
    raise AssertionError("It is refused before it runs.")


def many_constants(a, b, c, d, lr: float, beta1: float, beta2: float, eps: float):
    raise AssertionError("It is refused before it runs.")


@pytest.mark.parametrize(
    ("boxes", "message"),
    [
        (lambda: fxkit.wrap(many_tensors), "too many parameters"),
        (lambda: [rms_norm, fxkit.wrap(many_constants)], "too many parameters"),
        (lambda: fxkit.wrap(lambda *tensors: sum(tensors)), r"\*args"),
        (lambda: fxkit.wrap(lambda size=3: torch.ones(size)), "takes no tensor"),
        (lambda: fxkit.wrap(lambda x: {"y": x}), "returns dict"),
        (lambda: fxkit.wrap(lambda x: x + 1, effects=True), "has effects"),
        (lambda: F.silu, "@fxkit.wrap"),
        (lambda: fxkit.wrap(Norm(8)), "boxes of functions"),
    ],
)
def test_a_box_that_cannot_be_searched_for_is_refused(boxes, message):
    traced = fxkit.trace(Norm(8), (torch.randn(2, 8),))
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.recognize(traced, boxes())


@pytest.mark.parametrize("graph", [lambda model: model, fx.symbolic_trace, fxkit.trace])
def test_a_graph_must_have_an_example(graph):
    with pytest.raises(fxkit.LoweringError, match=r"fxkit.trace\(model, args\)"):
        fxkit.recognize(graph(Norm(8)), rms_norm)


def test_a_body_that_always_fails_says_so():
    def broken(x: Tensor):
        raise ValueError("no such tensor")

    with pytest.warns(UserWarning, match="ValueError: no such tensor"):
        fxkit.recognize(fxkit.trace(Norm(8), (torch.randn(2, 8),)), fxkit.wrap(broken))


@pytest.mark.parametrize(
    ("family", "implementation", "counts"),
    [
        ("Llama", "sdpa", {rms_norm: 3, rope: 2, attention: 1, swiglu: 1}),
        ("GPT2", "eager", {layer_norm: 3, attention: 1}),
    ],
)
def test_a_language_model(family, implementation, counts):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "vocab_size": 50}
    config = getattr(transformers, f"{family}Config")(num_hidden_layers=1, **sizes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=implementation
    )
    traced = fxkit.trace(model.eval(), (torch.randint(50, (2, 7)),), {"use_cache": False})
    result = fxkit.recognize(traced, list(counts))
    names = [name for name, _ in calls_of_boxes(result)]
    assert {box: names.count(box.__name__) for box in counts} == counts
    other = torch.randint(50, (3, 9))
    assert_close(result(other, use_cache=False).logits, model(other).logits)
