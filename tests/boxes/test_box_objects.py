"""Objects that a body is handed and changes: caches, a user's own classes, dicts and generators."""

import collections
import copy
import dataclasses
import gc
import pickle
import types
import weakref

import pytest
import torch
import transformers
from common import Calls, gradient, skip_on_old_torch
from graphs import custom_ops
from stages import compiled
from torch import nn
from torch.testing import assert_close
from zoo import LLAMA, TEXT, hf

import fxkit


def count(name, graph):
    return sum(name in operator for operator in custom_ops(graph))


# Key-value caches.

MODELS = {
    "llama": (hf("LlamaForCausalLM", LLAMA), "LlamaAttention"),
    "gpt2": (hf("GPT2LMHeadModel", TEXT), "GPT2Block"),
    "sliding window": (hf("MistralForCausalLM", LLAMA, sliding_window=4), "MistralAttention"),
}
CACHES = {
    "dynamic": lambda config: transformers.DynamicCache(config=config),
    "static": lambda config: transformers.StaticCache(config=config, max_cache_len=16),
}


def language_model(name):
    make, boxed = MODELS[name]
    model = make().eval()
    return model, next(type(m) for m in model.modules() if type(m).__name__ == boxed)


@torch.no_grad()
def decode(model, cache, steps=5):
    """The logits of each step, and what is left in the cache. The first step reads a prompt."""
    tokens, logits = torch.arange(5, 11).view(2, 3), []
    for _ in range(steps):
        logits.append(model(input_ids=tokens, past_key_values=cache, use_cache=True).logits)
        tokens = logits[-1][:, -1:].argmax(-1)
    return logits, [(layer.keys, layer.values) for layer in cache.layers]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "cache", "compilations"),
    [("llama", "static", 2), ("gpt2", "dynamic", 3), ("sliding window", "dynamic", 3)],
)
def test_attention_with_a_cache_is_one_operator_under_compile(name, cache, compilations):
    (model, boxed), seen = language_model(name), []
    want = decode(model, CACHES[cache](model.config))
    with fxkit.Registry(boxed):
        assert_close(decode(compiled(model, seen), CACHES[cache](model.config)), want)
    assert [count(boxed.__name__, graph) for graph in seen] == [2] * len(seen)
    assert len(seen) <= compilations


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cache", CACHES)
def test_attention_with_a_cache_is_lowered(cache):
    model, boxed = language_model("llama")
    empty, filled = CACHES[cache](model.config), CACHES[cache](model.config)
    decode(model, filled, steps=1)

    def example(length, cache):
        tokens = torch.ones(2, length, dtype=torch.long)
        return {"input_ids": tokens, "past_key_values": cache, "use_cache": True}

    with torch.no_grad():
        more = [((), example(1, filled))]
        traced = fxkit.trace(model, (), example(3, empty), more_examples=more, leaves=boxed)
        lowered = fxkit.lower(traced)
    want = decode(model, CACHES[cache](model.config))
    assert_close(decode(lowered, CACHES[cache](model.config)), want)
    assert count("LlamaAttention", lowered) >= 2


@pytest.mark.filterwarnings("ignore")
def test_an_attention_function_is_one_operator_under_compile():
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    (model, _), seen = language_model("llama"), []
    want = decode(model, CACHES["dynamic"](model.config), steps=1)
    with fxkit.Registry(sdpa_attention_forward):
        assert_close(decode(compiled(model, seen), CACHES["dynamic"](model.config), steps=1), want)
    assert count("sdpa_attention_forward", seen[0]) == 2


# A user's own objects.


class History:
    def __init__(self):
        self.rows, self.calls = None, 0


class Slotted:
    __slots__ = ("calls", "rows")

    def __init__(self):
        self.rows, self.calls = None, 0


@dataclasses.dataclass
class Declared:
    rows: object = None
    calls: int = 0


def attend(x, history):
    history.rows = x if history.rows is None else torch.cat([history.rows, x])
    history.calls += 1
    return (x @ history.rows.T).softmax(-1) @ history.rows


def three_calls(function, history):
    x = torch.arange(12.0).view(3, 1, 4).sin().requires_grad_()
    results = [function(row, history) for row in x]
    return results, history.rows, history.calls, torch.autograd.grad(results[-1].sum(), x)


@pytest.mark.parametrize("kind", [History, Slotted, Declared])
def test_gradients_flow_through_an_object_from_call_to_call(kind):
    box, seen = fxkit.wrap(attend), []
    function = compiled(lambda x, history: box(x, history), seen)
    assert_close(three_calls(function, kind()), three_calls(attend, kind()))
    assert count("attend", seen[0]) == 1


def test_a_box_with_a_kernel_changes_the_callers_object_eagerly():
    box = fxkit.wrap(attend)
    box.register_kernel("cpu")(lambda x, history: NotImplemented)
    assert_close(three_calls(box, History()), three_calls(attend, History()))


class Store:
    def __init__(self):
        self.layers = []

    def add(self, index, x):
        while len(self.layers) <= index:
            self.layers.append(History())
        return attend(x, self.layers[index])


def layer(x, store, index):
    return store.add(index, x), store


def fill(x, notes, log):
    notes["peak"] = x.max()
    del notes["old"]
    log.append(x.sin())
    notes["dtype"] = x.dtype
    return x + len(log)


def using_own_objects(layer, fill):
    def model(x):
        store, notes, log = Store(), {"old": 1, "kept": x}, [x]
        for index in 0, 1, 0:
            x, same = layer(x, store, index)
            assert same is store
        x = fill(x, notes, log) * notes["peak"] * store.layers[0].calls
        return x + notes["kept"] + log[1] + store.layers[0].rows.sum() + len(notes)

    return Calls(model)


def lowered(model, x):
    return fxkit.lower(fxkit.trace(model, (x,)))


CAPTURES = {
    "compiled": lambda model, x: compiled(model),
    "exported": lambda model, x: torch.export.export(model, (x,)).module(),
    "lowered": lowered,
    "lowered on an example": lambda model, x: fxkit.lower(fxkit.trace(model, (x,)), (x,)),
    "lowered and compiled": lambda model, x: compiled(lowered(model, x)),
}


@pytest.mark.parametrize("capture", CAPTURES)
def test_objects_that_the_model_makes_get_the_bodys_changes(capture):
    if capture == "lowered and compiled":
        skip_on_old_torch("cannot compile a guard on an object's attributes")
    eager, x = using_own_objects(layer, fill), torch.randn(1, 4)
    captured = CAPTURES[capture](using_own_objects(fxkit.wrap(layer), fxkit.wrap(fill)), x)
    for x in torch.randn(2, 1, 4):
        assert_close((captured(x), gradient(captured, x)), (eager(x), gradient(eager, x)))


class Rows(list):
    pass


class Notes(dict):
    pass


class Appender(History):
    def __call__(self, x):
        return attend(x, self)


class Keyed(History):
    def __eq__(self, other):
        return isinstance(other, Keyed)

    def __hash__(self):
        return 0


class Exact(History):
    """A pytree whose children are its attributes."""


class Summarised(History):
    """A pytree that leaves something out, as a cache does that is registered for export."""


def register(kind, children_of):
    def unflatten(children, context):
        history = kind()
        history.rows, history.calls = (*children, 0)[:2]
        return history

    torch.utils._pytree.register_pytree_node(kind, lambda h: (children_of(h), None), unflatten)


register(Exact, lambda history: [history.rows, history.calls])
register(Summarised, lambda history: [None if history.rows is None else history.rows[:]])


def append(x, rows):
    rows.append(x.sin())
    return x + sum(rows)


def note(x, notes):
    notes[len(notes)], notes.last = x.sin(), x
    return x + sum(notes.values())


def group(x, groups):
    return append(x, groups["rows"])


def tick(x, seen):
    seen.add(f"call {len(seen)}")
    return x * len(seen)


OTHER_KINDS = {
    "list subclass": (Rows, append),
    "dict subclass": (Notes, note),
    "defaultdict": (lambda: collections.defaultdict(list), group),
    "deque": (lambda: collections.deque(maxlen=2), append),
    "set": (set, tick),
    "callable": (Appender, lambda x, appender: appender(x)),
    "bound method": (lambda: Appender().__call__, lambda x, method: method(x)),
    "hashed by value": (Keyed, attend),
    "pytree": (Exact, attend),
    "lossy pytree": (Summarised, attend),
}


@pytest.mark.parametrize("route", ["compiled", "exported", "lowered", "handed in"])
@pytest.mark.parametrize("kind", OTHER_KINDS)
def test_other_kinds_of_object_get_the_bodys_changes(kind, route):
    (make, body), x = OTHER_KINDS[kind], torch.randn(1, 4)
    if (kind, route) == ("deque", "lowered"):
        pytest.skip("the tracers cannot make a deque")

    def steps(step):
        def model(x):
            state = make()
            return body(step(step(x, state), state), state)

        return Calls(model)

    box = fxkit.wrap(body)
    if route == "handed in":
        boxed = steps(compiled(lambda x, state: box(x, state)))
    else:
        boxed = CAPTURES[route](steps(box), x)
    assert_close((boxed(x), gradient(boxed, x)), (steps(body)(x), gradient(steps(body), x)))


def test_a_pytree_that_is_only_read_may_be_exchanged():
    box, x = fxkit.wrap(lambda x, history: x * history.rows), torch.ones(2)
    function = compiled(lambda x, history: box(x, history))
    for rows in torch.randn(2, 2):
        history = Exact()
        history.rows = rows
        assert_close(function(x, history), rows)


def start(x):
    cache = transformers.DynamicCache()
    cache.update(x[None, None], x[None, None].sin(), 0)
    return x * 2, cache


@pytest.mark.parametrize("capture", CAPTURES)
def test_a_box_returns_an_object_that_it_has_made(capture):
    def using(start):
        return Calls(lambda x: sum(start(x)[1].layers[0].values))

    if capture == "lowered and compiled":
        skip_on_old_torch("cannot compile a guard on an object's attributes")
    x = torch.randn(2, 4)
    boxed = CAPTURES[capture](using(fxkit.wrap(start)), x)
    assert_close((boxed(x), gradient(boxed, x)), (using(start)(x), gradient(using(start), x)))


def test_a_box_cannot_return_an_object_that_was_there_before():
    shared = History()
    box = fxkit.wrap(lambda x: (x + 1, shared))
    with pytest.raises(fxkit.LoweringError, match="did not make, of type History"):
        compiled(lambda x: box(x))(torch.ones(1))


def test_a_flag_that_a_lowered_graph_has_built_in_is_checked():
    def measure(x, history):
        history.rows, history.calls = x, len(x) > 2
        return x + 1

    skip_on_old_torch("cannot compile a guard on an object's attributes")
    box = fxkit.wrap(measure)
    module = fxkit.lower(fxkit.trace(lambda x, h: box(x, h), (torch.ones(3), History())))
    compiled(module)(torch.ones(4), history := History())
    assert history.calls is True
    with pytest.raises(fxkit.LoweringError, match="another structure"):
        module(torch.ones(2), History())


def test_a_counter_compiles_as_often_as_without_a_box():
    def window(x, history):
        history.calls += 1
        return x[: history.calls] * 1 if history.calls > 1 else x + history.calls

    def run(function):
        history, seen = History(), []
        history.calls = -3
        step = compiled(lambda x, history: function(x, history), seen)
        return [step(torch.arange(9.0), history) for _ in range(8)], len(seen)

    boxed = run(fxkit.wrap(window))
    torch.compiler.reset()
    assert_close(boxed, run(window))


def test_an_operator_gets_only_the_part_of_a_cache_that_it_uses():
    box, store, x, seen = fxkit.wrap(layer), Store(), torch.ones(1, 4), []
    for index in range(4):
        store.add(index, x + index)
    compiled(lambda x, store: box(x, store, 2)[0], seen)(x, store)
    (node,) = filter(fxkit.box_of, seen[0].graph.nodes)
    assert len(node.all_input_nodes) == 2
    assert [len(history.rows) for history in store.layers] == [1, 1, 2, 1]


def test_a_part_that_is_chosen_by_value_is_not_withheld():
    box, store = fxkit.wrap(lambda x, store: x * store.layers[int(x.sum() > 0)].rows), Store()
    store.add(0, torch.ones(1, 2)), store.add(1, torch.full((1, 2), 5.0))
    function = compiled(lambda x, store: box(x, store))
    for x in torch.ones(1, 2), -torch.ones(1, 2):
        assert_close(function(x, store), box(x, store))


def test_a_lowered_graph_that_changes_an_object_is_guarded_and_pickled():
    box, x = fxkit.wrap(attend), torch.ones(1, 4)
    module = fxkit.lower(fxkit.trace(lambda x, history: box(x, history), (x, History())))
    module, history = pickle.loads(pickle.dumps(module)), History()
    assert_close(module(x, history), x)
    assert history.calls == 1
    with pytest.raises(fxkit.GuardError):
        module(x, history)


def test_an_object_that_the_body_also_reaches_otherwise_is_refused():
    default = History()
    box = fxkit.wrap(lambda x, history: x + (history is default))
    with pytest.raises(fxkit.LoweringError, match="also reach"):
        compiled(lambda x, history: box(x, history))(torch.ones(1), default)


def jitter(x, generator):
    return x + torch.randn(x.shape, generator=generator)


@pytest.mark.parametrize("route", ["compiled", "lowered"])
def test_a_box_draws_from_a_generator_that_it_is_handed(route):
    def draws(function):
        generator = torch.Generator().manual_seed(1)
        return [function(torch.zeros(3), generator) for _ in range(2)]

    box = fxkit.wrap(jitter)

    def model(x, generator):
        box(x, generator)
        return box(x, generator)

    example = torch.ones(3), torch.Generator()
    function = compiled(model) if route == "compiled" else fxkit.lower(fxkit.trace(model, example))
    assert_close(draws(function), draws(model))


# State that changes after lowering.

CONTEXT = types.SimpleNamespace(cache=None, scale=1)


@pytest.mark.parametrize("run", [lambda module: module, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", ["cache", "scale"])
def test_a_context_that_changes_after_lowering_is_reported(name, run, monkeypatch):
    monkeypatch.setattr(CONTEXT, "cache", torch.full((2,), 3.0))
    box, x = fxkit.wrap(lambda x: x * CONTEXT.cache * CONTEXT.scale), torch.ones(2)
    function = run(lowered(Calls(box), x))
    assert_close(function(x), 3 * x)
    monkeypatch.setattr(CONTEXT, name, getattr(CONTEXT, name) * 2)
    with pytest.raises(fxkit.GuardError, match=f"CONTEXT.{name}"):
        function(x)


class Switched(nn.Linear):
    enabled = True

    def forward(self, x):
        return x + super().forward(x) if self.enabled else x * 1


@pytest.mark.parametrize("run", [lambda module: module, compiled], ids=["eager", "compiled"])
def test_a_switch_that_is_flipped_after_lowering_is_reported(run):
    model, x = nn.Sequential(nn.Sequential(Switched(4, 4))), torch.randn(2, 4)
    module = fxkit.lower(fxkit.trace(model, (x,), leaves="0"))
    function, twin = run(module), copy.deepcopy(module)
    assert_close(function(x), model.eval()(x))
    model[0][0].enabled = False
    with pytest.raises(fxkit.GuardError, match="enabled"):
        function(x)
    twin(x)
    del model[0][0].enabled
    assert_close(function(x), model(x))


class Muted(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.volume()

    def volume(self):
        return getattr(self, "gain", 1)


def test_a_new_attribute_is_reported_only_if_the_leaf_may_read_it():
    model, x = nn.Sequential(Muted(4, 4)), torch.randn(2, 4)
    module = fxkit.lower(fxkit.trace(model, (x,), leaves=Muted))
    model[0].is_managed_by_a_tool = True
    assert_close(module(x), model(x))
    model[0].gain = 2
    with pytest.raises(fxkit.GuardError, match="gain"):
        module(x)


@dataclasses.dataclass
class Options:
    scales: dict


class Configured(nn.Module):
    def __init__(self):
        super().__init__()
        self.options = Options({"scale": [2]})

    def forward(self, x):
        return x * self.options.scales["scale"][0]


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.options.scales["scale"].insert(0, 3),
        lambda module: module.options.scales.update(scale=(4,)),
        lambda module: setattr(module.options, "scales", {"scale": [5]}),
    ],
)
def test_compiled_code_follows_a_setting_however_deep_it_lies(change):
    model, x = nn.Sequential(fxkit.wrap(Configured())), torch.ones(1)
    function = compiled(model)
    assert function(x) == function(x) == 2
    change(model[0])
    assert function(x) == model(x) != 2


# What stays alive.


@pytest.mark.parametrize(
    "body",
    [lambda m: lambda x: m(x), lambda m: m.forward, lambda m: lambda x: (lambda: m(x))()],
)
def test_a_lowered_closure_frees_its_weights(body):
    def use():
        model = nn.Linear(2, 2)
        box = fxkit.wrap(body(model))
        lowered(lambda x: box(x), torch.ones(2))(torch.ones(2))
        return weakref.ref(model.weight)

    weight = use()
    gc.collect()
    assert weight() is None


def test_an_operator_outlives_its_box():
    model, x = nn.Linear(2, 2), torch.ones(2)
    holder = nn.Sequential(Calls(fxkit.wrap(lambda x: model(x))))
    holder[0].model = model
    program = torch.export.export(holder, (x,))
    del holder
    gc.collect()
    assert_close(program.module()(x), model(x))


def test_eager_calls_with_distinct_constants_keep_nothing():
    box = fxkit.wrap(lambda x, options: x * options["scale"])
    box.register_backward(lambda grad, x, options: grad * options["scale"])
    for scale in range(5):
        assert gradient(lambda x, scale=scale: box(x, {"scale": scale}), torch.ones(1)) == scale
    assert not box.signatures
