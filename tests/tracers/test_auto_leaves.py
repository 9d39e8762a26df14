"""With ``auto_leaves``, one example or none gives a graph for every input, with small leaves."""

import copy
import dataclasses
import functools
import pickle
import random

import pytest
import torch
from common import Calls, calls
from torch import nn
from torch.testing import assert_close

import fxkit

X = torch.ones(3, 4)
OTHERS = X, -torch.ones(6, 4), torch.full((1, 4), 0.01)
BOTH_WAYS = pytest.mark.parametrize("args", [None, (X,)], ids=["symbolic", "example"])
trace = functools.partial(fxkit.trace, auto_leaves=True)


def leaves(traced):
    return list(traced.meta["auto_leaves"])


def agrees(traced, model, inputs=OTHERS):
    for x in inputs:
        assert_close(traced(x), model(x))


class Switch(nn.Module):
    def forward(self, x):
        return x.sin() if x.mean() > 0 else x.cos()


class Running(nn.Module):
    def forward(self, x):
        return torch.stack([x[: row + 1].sum(0) for row in range(len(x))])


def rounded(x):
    return torch.from_numpy(x.detach().numpy().round(1))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.switch, self.running = nn.Linear(4, 4), Switch(), Running()

    def forward(self, x):
        return self.linear(self.running(self.switch(x))) + rounded(x)


@BOTH_WAYS
def test_the_smallest_calls_become_opaque_leaves_with_their_reasons(args):
    model = nn.Sequential(Block())
    traced = trace(model, args)
    assert leaves(traced) == ["0.switch", "0.running", "rounded"]
    assert calls(traced)[-5:] == ["0.switch", "0.running", "0.linear", "rounded", "add"]
    assert sum("opaque" in fxkit.tags(node) for node in traced.graph.nodes) == 3
    assert "x.mean() > 0" in traced.meta["auto_leaves"]["0.switch"]
    agrees(traced, model)


def test_they_are_pickled_lowered_saved_and_compiled(tmp_path):
    model = nn.Sequential(Block()).requires_grad_(False)
    traced = trace(model, (X,))
    again = pickle.loads(pickle.dumps(traced))
    assert again.meta["auto_leaves"] == traced.meta["auto_leaves"]
    lowered = fxkit.lower(traced)
    rows = {0: torch.export.Dim.AUTO}
    fxkit.save(torch.export.export(lowered, (X,), dynamic_shapes=[rows]), tmp_path / "model")
    compiled = torch.compile(lowered, backend="aot_eager", fullgraph=True)
    for module in again, fxkit.load(tmp_path / "model").module(), compiled:
        agrees(module, model, OTHERS[:2])


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class Rounds(nn.Module):
    def forward(self, x):
        return x + torch.from_numpy(x.detach().numpy().round())


@BOTH_WAYS
@pytest.mark.parametrize("layer", [Switch, Rounds, Counts])
def test_the_number_of_runs_does_not_grow_with_the_number_of_leaves(args, layer):
    def runs_for(depth):
        runs = []

        class Counting(fxkit.Tracer):
            def create_node(self, kind, *args, **kwargs):
                runs.extend([kind] if kind == "placeholder" else [])
                return super().create_node(kind, *args, **kwargs)

        model = nn.Sequential(*(layer() for _ in range(depth)))
        reference, traced = copy.deepcopy(model), trace(model, args, tracer=Counting)
        assert len(leaves(traced)) == depth
        agrees(traced, reference)
        return len(runs)

    assert runs_for(2) == runs_for(12) < 10


def test_layers_that_ask_the_same_of_one_value_all_become_leaves_at_once():
    class Asks(nn.Module):
        def forward(self, x, n):
            return x + 1 if n == 3 else x - 1

    class Model(nn.ModuleList):
        def forward(self, x):
            n = len(x)
            return functools.reduce(lambda h, layer: layer(h, n), self, x)

    model = Model([Asks() for _ in range(5)])
    agrees(traced := trace(model, (X,)), model)
    assert len(leaves(traced)) == 5


def is_positive(x):
    return bool(x.sum() > 0)


def pieces(x):
    return x.split(2)


class Decides(nn.Linear):
    def forward(self, x):
        return super().forward(x) if is_positive(x) else x


class Joins(nn.Module):
    def forward(self, x):
        return torch.cat([piece.flip(0) for piece in pieces(x)])


@BOTH_WAYS
def test_a_caller_that_branches_on_the_result_becomes_the_leaf(args):
    model = nn.Sequential(Decides(4, 4), Joins(), nn.ReLU())
    agrees(traced := trace(model, args), model)
    assert leaves(traced) == ["0", "1"]


def test_a_result_of_fixed_length_leaves_its_caller_open():
    def halves(x):
        rows = [row.relu() for row in x[:2]]
        return rows[0], rows[1]

    class Gated(nn.Linear):
        def forward(self, x):
            value, gate = super().forward(x).split(2, -1)
            return sum(halves(value * gate)) + sum(x.chunk(2, 1))

    model = nn.Sequential(Gated(4, 4))
    agrees(traced := trace(model, (X,)), model, OTHERS[:2])
    assert leaves(traced) == ["halves"]


def test_guards_stay_on_the_roots_own_code_on_ranks_and_on_checks_that_raise():
    class Checks(nn.Linear):
        def forward(self, x):
            rows, width = x.shape
            if width != 4:
                raise ValueError("wants four features")
            torch._assert(rows < 100, "too many rows")
            return super().forward(x)

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) if x.sum() > 0 else x

    traced = trace(model := Model(Checks(4, 4)), (X,))
    assert leaves(traced) == []
    agrees(traced, model, [torch.ones(7, 4)])
    for other in -X, torch.ones(2, 3, 4), torch.ones(3, 5):
        with pytest.raises(fxkit.GuardError) as caught:
            traced(other)
        assert "auto_leaves=" not in str(caught.value)


def test_errors_suggest_it_where_it_would_help():
    with pytest.raises(fxkit.GuardError, match="auto_leaves=True.*`Switch`"):
        fxkit.trace(nn.Sequential(Switch()), (X,))(-X)
    for model, args in (Calls(rounded), (X,)), (nn.Sequential(Switch()), None):
        with pytest.raises(fxkit.TraceError, match="auto_leaves=True"):
            fxkit.trace(model, args)
    for option in False, True:
        with pytest.raises(fxkit.TraceError) as caught:
            fxkit.trace(rounded, (X,), auto_leaves=option)
        assert "auto_leaves=" not in str(caught.value)
    with pytest.raises(fxkit.FxkitError, match="True or False"):
        fxkit.trace(Block(), auto_leaves=Switch)


@pytest.mark.parametrize("inline", ["0.switch", Switch])
def test_inline_wins_and_nothing_around_it_becomes_a_leaf(inline):
    traced = trace(nn.Sequential(Block()), (X,), inline=inline)
    assert leaves(traced) == ["0.running", "rounded"]
    with pytest.raises(fxkit.GuardError):
        traced(-X)


@BOTH_WAYS
def test_a_model_that_is_broken_fails_with_its_own_line(args):
    def broken(x):
        return x + undefined  # noqa: F821

    with pytest.raises((fxkit.TraceError, NameError), match="undefined"):
        trace(nn.Sequential(Calls(broken)), args)(X)


@BOTH_WAYS
def test_pythons_random_numbers_are_drawn_on_each_call(args):
    def jitter():
        return random.random()

    traced = trace(model := Calls(lambda x: x + jitter()), args)
    results = []
    for module in traced, model:
        random.seed(0)
        results.append([module(X), module(X)])
    assert_close(*results)


@BOTH_WAYS
def test_a_leaf_never_tells_traced_code_something_behind_the_graphs_back(args):
    class Measures(nn.Module):
        is_large = True

        def measure(self, x):
            self.is_large = True if x.sum() > 0 else False  # noqa: SIM210

        def forward(self, x):
            self.measure(x)
            return x * 2 if self.is_large else x

    model = nn.Sequential(Measures())
    agrees(traced := trace(model, args), copy.deepcopy(model))
    assert leaves(traced) == ["0"]


@BOTH_WAYS
def test_the_state_of_a_function_that_becomes_a_leaf_is_put_back(args):
    def tick():
        tick.count += 1
        return tick.count

    tick.count = 0
    traced = trace(lambda x: x * tick(), args)
    assert_close([traced(X), traced(X)], [X, X * 2])


def test_nor_through_a_dict_that_they_share():
    shared = {"is_large": None}

    def measure(x):
        shared["is_large"] = bool(x.sum() > 0)

    def scale(x):
        measure(x)
        return x * 2 if shared["is_large"] else x

    model = nn.Sequential(Calls(scale))
    agrees(trace(model, (X,)), model)


def test_traced_code_never_tells_a_method_that_is_a_leaf_something_either():
    class Tells(nn.Module):
        gain = 1

        def clip(self, x):
            return x * self.gain if x.sum() > 0 else x

        def forward(self, x):
            self.gain = 2
            return self.clip(x)

    model = nn.Sequential(Tells())
    agrees(trace(model, (X,)), copy.deepcopy(model))


def test_a_module_that_exchanges_its_own_children_becomes_a_leaf():
    class Adapts(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Tanh()

        def forward(self, x):
            if len(x) < 5 and isinstance(self.inner, nn.Tanh):
                self.inner = nn.Sigmoid()
            return self.inner(x)

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = Adapts()

        def forward(self, x):
            return self.inner(x)

    agrees(trace(Model(), (X,)), Model(), OTHERS[1:])


def test_a_module_with_its_own_call_and_a_decorated_function_become_leaves():
    class Flips(nn.Module):
        def __call__(self, x):
            return x if x.sum() > 0 else -x

    @torch.no_grad()
    def largest(x):
        return x.max() if len(x) > 2 else x.min()

    model = nn.Sequential(Flips(), Calls(lambda x: x * largest(x)))
    agrees(traced := trace(model, (X,)), model)
    assert leaves(traced) == ["0", "largest"]


def test_the_other_mode_gets_small_leaves_but_does_not_hide_the_model():
    class Skips(nn.Sequential):
        def forward(self, x):
            return x if self.training and x.sum() > 0 else super().forward(x)

    model = nn.Sequential(Skips(nn.Linear(4, 4)), Skips(Calls(torch.sin))).eval()
    assert leaves(trace(model, (X,))) == ["0"]
    assert leaves(trace(model.train(), (X,))) == ["0", "1"]


# Values that only pass into leaves.


def padding_of(x):
    return None if bool((x != 0).all()) else x == 0


def masked_mean(x, mask):
    if x.isnan().any():
        return x
    return x.mean(0) if mask is None else x.masked_fill(mask, 9).mean(0)


PADDED = torch.tensor([[1.0, 0, 2, 0], [3, 4, 0, 5]])


class Pools(nn.Linear):
    def forward(self, x, mask=None):
        return masked_mean(super().forward(x), mask)


@pytest.mark.parametrize("example", [X, PADDED], ids=["none", "tensor"])
def test_a_mask_from_a_leaf_may_be_none_or_a_tensor(example):
    pools = Pools(4, 4)
    traced = trace(model := Calls(lambda x: pools(x, padding_of(x))), (example,))
    assert leaves(traced) == ["padding_of", "masked_mean"]
    agrees(traced, model, [X, PADDED])


@pytest.mark.parametrize("example", [(X,), (X, None), (PADDED, PADDED == 0)])
def test_so_may_an_argument(example):
    traced = trace(model := Pools(4, 4), example)
    for args in (X,), (PADDED, PADDED == 0):
        assert_close(traced(*args), model(*args))


def by_match(mask):
    match mask:
        case torch.Tensor():
            return True
    return False


LOOKS = {
    "is": lambda mask: mask is not None,
    "in_a_dict": lambda mask: {"mask": mask}.get("mask") is not None,
    "comprehension": lambda mask: any(item is not None for item in [mask]),
    "isinstance": lambda mask: isinstance(mask, torch.Tensor),
    "is_tensor": lambda mask: torch.is_tensor(mask),
    "type": lambda mask: type(mask) is torch.Tensor,
    "hasattr": lambda mask: hasattr(mask, "shape"),
}


@pytest.mark.parametrize("example", [X, PADDED], ids=["none", "tensor"])
@pytest.mark.parametrize("look", [*LOOKS.values(), by_match], ids=[*LOOKS, "match"])
def test_code_that_looks_at_it_is_guarded(look, example):
    def model(x, given):
        return x * look(given) + 2 * look(padding_of(x))

    traced = trace(model, (example, padding_of(example)))
    other = PADDED if example is X else X
    assert_close(traced(example, padding_of(example)), model(example, padding_of(example)))
    for x, mask in (other, padding_of(example)), (example, padding_of(other)):
        with pytest.raises(fxkit.GuardError):
            traced(x, mask)


class Cache:
    def __init__(self):
        self.rows, self.length = None, 0

    def extend(self, x):
        self.rows = x if self.rows is None else torch.cat([self.rows, x])
        return self.rows


def extend_dict(cache, x):
    cache["rows"] = torch.cat([cache["rows"], x]) if "rows" in cache else x
    return cache["rows"]


def extend_list(cache, x):
    cache.append(x)
    return torch.cat(cache)


@pytest.mark.parametrize("is_filled", [False, True])
@pytest.mark.parametrize(
    ("kind", "extend"), [(Cache, Cache.extend), (dict, extend_dict), (list, extend_list)]
)
def test_one_example_serves_a_cache_at_every_step(kind, extend, is_filled):
    class Decoder(nn.Linear):
        def forward(self, x, cache):
            if kind is Cache:
                x = x + torch.arange(cache.length, cache.length + len(x))[:, None]
                cache.length += len(x)
            return extend(cache, super().forward(x)).sum(0), cache

    model, example = Decoder(4, 4).requires_grad_(False), kind()
    if is_filled:
        model(X, example)
    before = pickle.dumps(vars(example) if kind is Cache else example)
    traced = trace(model, (X, example))
    assert pickle.dumps(vars(example) if kind is Cache else example) == before
    assert leaves(traced) == [extend.__qualname__]
    ours, theirs = kind(), kind()
    for x in OTHERS:
        result, returned = traced(x, ours)
        assert returned is ours
        assert_close(result, model(x, theirs)[0])


def test_a_cache_that_the_root_reads_is_guarded():
    def model(x, cache):
        return x if cache.extend(x) is cache.rows and cache.rows.ndim == 2 else -x

    def first_step(x, cache):
        is_first = cache.rows is None
        return cache.extend(x) * is_first

    assert_close(trace(model, (X, Cache()))(X, Cache()), X)
    traced = trace(first_step, (X, cache := Cache()))
    assert_close(traced(X, cache), X)
    with pytest.raises(fxkit.GuardError):
        traced(X, cache)


def test_an_argument_that_is_only_read_keeps_the_guard_on_its_kind():
    @dataclasses.dataclass(frozen=True)
    class Options:
        repeats: int

        def apply(self, x):
            return x.repeat(1, self.repeats) if self.repeats > 1 else x

    def model(x, options):
        return dataclasses.replace(options).apply(x) + dataclasses.asdict(options)["repeats"]

    traced = trace(model, (X, Options(2)))
    assert leaves(traced) == []
    assert_close(traced(-X, Options(2)), model(-X, Options(2)))
    with pytest.raises(fxkit.GuardError):
        traced(X, Options(1))


def test_a_dtype_that_is_only_passed_on_needs_no_leaf():
    class Norm(nn.Module):
        def forward(self, x):
            dtype, device = x.dtype, x.device
            floor = torch.full((), torch.finfo(dtype).eps, device=device)
            return (x.float() / (x.float().norm() + floor)).to(dtype)

    class Clamps(nn.Module):
        def forward(self, x):
            return x.clamp(max=0.1) if x.dtype is torch.bfloat16 else x

    model = nn.Sequential(Norm(), Clamps())
    agrees(traced := trace(model, (X,)), model, [X, X.bfloat16() / 100, X.double()])
    assert leaves(traced) == ["1"]


def test_a_dtype_that_goes_where_no_stand_in_can_is_guarded():
    def model(x):
        with torch.autocast("cpu", dtype=x.dtype):
            return x.float() @ x.float().T

    agrees(traced := trace(model, (X.bfloat16(),)), model, [-X.bfloat16()])
    with pytest.raises(fxkit.GuardError):
        traced(X.half())


def test_examples_that_look_at_different_arguments_merge():
    def model(x, mask, is_masked):
        return x * 2 if is_masked and mask is None else masked_mean(x, mask)

    traced = trace(model, (X, None, False), more_examples=[((X, None, True), {})])
    for is_masked in False, True:
        assert_close(traced(-X, None, is_masked), model(-X, None, is_masked))


@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@torch.no_grad()
def test_a_llama_keeps_its_layers_and_takes_any_batch_step_mask_and_dtype(cache):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=20, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).eval()

    def new_cache():
        options = {"max_cache_len": 8} if cache == "StaticCache" else {}
        return getattr(transformers, cache)(config=config, **options)

    def call(module, tokens, cache, mask):
        return module(input_ids=tokens, attention_mask=mask, cache=cache, use_cache=True)

    ones = torch.ones(1, 3, dtype=torch.long)
    traced = trace(model, (), call(dict, ones, new_cache(), ones))
    linear = {name for name, module in model.named_modules() if type(module) is nn.Linear}
    assert linear <= set(calls(traced))
    traced.bfloat16(), model.bfloat16()
    ours, theirs, mask = new_cache(), new_cache(), torch.tensor([[0, *[1] * 7], [1] * 8])
    for length, given in (4, mask[:, :4]), (1, mask[:, :5]), (1, mask[:, :6]):
        tokens = torch.randint(20, (2, length))
        expected = call(model, tokens, theirs, given).logits
        assert_close(call(traced, tokens, ours, given).logits, expected)
