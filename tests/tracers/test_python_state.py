"""Python state that passes between calls, paths and leaves is replayed, guarded or refused."""

import collections
import copy
import pickle
import types

import pytest
import torch
from common import gradient
from spellings import Host
from torch import nn
from torch.testing import assert_close

import fxkit

SMALL, LARGE = torch.ones(2), torch.arange(8.0)
EXAMPLES = pytest.mark.parametrize("args", [(SMALL,), None], ids=["example", "symbolic"])


# Between paths.


def calibrated(self, x):
    if self.training:
        self.scale = x.abs().max().item()
    return x / self.scale


@EXAMPLES
@pytest.mark.parametrize("training", [True, False])
def test_a_mode_that_hands_a_value_to_the_other_is_traced_alone(args, training):
    model = Host(calibrated, {"scale": 2.0}).train(training)
    traced = fxkit.trace(model, args)
    assert_close(traced(LARGE), model(LARGE))
    with pytest.raises(fxkit.GuardError, match="the other mode"):
        traced.train(not training)(LARGE)


def test_an_example_that_hands_a_tensor_to_another_is_refused():
    def step(self, x):
        if len(x) > 2:
            self.memory = x.sum()
        return x if self.memory is None else x + self.memory

    with pytest.raises(fxkit.TraceError, match=r"Host\.memory"):
        fxkit.trace(Host(step, {"memory": None}), (SMALL,), more_examples=[((LARGE,), {})])


@EXAMPLES
@pytest.mark.parametrize("training", [True, False])
def test_a_loss_that_one_mode_stores_is_cleared_by_the_other(args, training):
    def step(self, x):
        self.loss = x.sum() if self.training else None
        return x + 1

    traced = fxkit.trace(Host(step, {"loss": None}).train(training), args)
    traced.train()(LARGE)
    assert traced.loss == LARGE.sum()
    traced.eval()(LARGE)
    assert traced.loss is None


def test_a_penalty_that_is_left_in_a_dict_is_refused():
    def step(self, x):
        self.losses["decay"] = self.linear.weight.square().sum()
        return x

    with pytest.raises(fxkit.TraceError, match=r"Host\.losses"):
        fxkit.trace(Host(step, {"losses": {}}), (SMALL,))


def test_the_size_of_a_buffer_that_grows_is_guarded():
    def step(self, x):
        mean = self.buffer.sum() / self.buffer.shape[0]
        self.buffer = torch.cat([self.buffer, x])
        return mean

    captured = fxkit.trace(Host(step, {"buffer": torch.ones(1)}))
    assert captured(SMALL) == 1
    with pytest.raises(fxkit.GuardError, match="shape"):
        captured(SMALL)


def test_an_attribute_whose_size_nobody_reads_may_change_it():
    def step(self, x):
        self.last = x.detach() / x.shape[0]
        return x + 1

    stitched = fxkit.stitch(Host(step, {"last": torch.empty(0)}), (SMALL,)).module
    for _ in range(2):
        assert_close(stitched(SMALL), SMALL + 1)


@pytest.mark.parametrize("training", [True, False])
def test_a_cache_for_evaluation_works_in_both_modes(training):
    def step(self, x):
        if self.training:
            self.cached = None
            return x * self.linear.bias.sum()
        if self.cached is None:
            self.cached = self.linear.bias.sum()
        return x * self.cached

    model = Host(step, {"cached": None}).train(training)
    traced = fxkit.trace(model, (SMALL,))
    for mode in True, False, False, True:
        assert_close(traced.train(mode)(LARGE), model.train(mode)(LARGE))


def test_a_symbolic_trace_guards_a_dtype_of_the_model_that_goes_into_a_call():
    captured = fxkit.trace(Host(lambda self, x: x.to(next(self.parameters()).dtype), {}))
    assert_close(captured(SMALL), SMALL)
    with pytest.raises(fxkit.GuardError, match="float64"):
        captured.double()(SMALL)


# From a leaf.


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.aux, self.rows = None, 0

    def forward(self, x):
        self.aux = x.square().mean() if self.training else None
        self.rows = len(x)
        return x + 1


def with_aux_loss(self, x):
    loss = self.leaf(x).sum() / self.leaf.rows
    return loss if self.leaf.aux is None else loss + self.leaf.aux


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("through", [lambda module: module, copy.deepcopy])
def test_what_a_leaf_assigns_is_read_on_each_call(training, through):
    model = Host(with_aux_loss, {"leaf": Experts()}).train(training)
    traced = through(fxkit.trace(model, (SMALL,), leaves=Experts))
    assert "__getattribute__" not in vars(Experts)
    for mode in True, False:
        assert_close(traced.train(mode)(LARGE), model.train(mode)(LARGE))
        assert_close(gradient(traced, LARGE), gradient(model, LARGE))


def test_a_symbolic_trace_guards_what_a_leaf_assigns():
    def step(self, x):
        y = self.leaf(x)
        return y if self.leaf.aux is None else y + self.leaf.aux

    traced = fxkit.trace(Host(step, {"leaf": Experts()}), leaves=Experts)
    assert_close(traced.eval()(LARGE), LARGE + 1)
    with pytest.raises(fxkit.GuardError, match="A leaf assigns"):
        traced.train()(LARGE)


@EXAMPLES
def test_a_warm_up_of_a_leaf_is_repeated(args):
    def step(self, x):
        if self.leaf.aux is None:
            self.leaf(x)
        return self.leaf(x)

    traced = fxkit.trace(Host(step, {"leaf": Experts()}), args, leaves=Experts)
    for _ in range(2):
        assert_close(traced(LARGE), LARGE + 1)


def test_a_leaf_that_is_read_and_not_called_stays_in_the_module():
    model = Host(lambda self, x: x + self.leaf.rows, {"leaf": Experts()})
    traced = fxkit.trace(model, (SMALL,), leaves=Experts)
    assert_close(pickle.loads(pickle.dumps(traced))(LARGE), LARGE)


# To a leaf.


class Adapter(nn.Module):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(is_on=True, unread=0)
        self.context, self.log, self.act = {}, [], nn.Identity()

    def forward(self, x):
        self.log[:] = ["called"]
        extra = self.context.get("shift", 0) + getattr(self, "extra", 0)
        return self.act(x) + self.config.is_on + extra


def switched_off(leaf, x):
    leaf.config.is_on = False
    y = leaf(x)
    leaf.config.is_on = True
    return y


def given_a_context(leaf, x):
    leaf.context["shift"] = 5
    y = leaf(x)
    leaf.context.clear()
    return y


def given_another_child(leaf, x):
    old, leaf.act = leaf.act, nn.Tanh()
    y = leaf(x)
    leaf.act = old
    return y


def given_an_attribute_once(leaf, x):
    leaf.extra = x * 5
    y = leaf(x)
    del leaf.extra
    return leaf(y)


@EXAMPLES
@pytest.mark.parametrize(
    "use", [switched_off, given_a_context, given_another_child, given_an_attribute_once]
)
def test_state_that_is_lent_to_a_leaf_is_refused(use, args):
    model = Host(lambda self, x: use(self.leaf, x), {"leaf": Adapter()})
    with pytest.raises(fxkit.TraceError, match=rf"(?s)in {use.__name__}.*leaf\("):
        fxkit.trace(model, args, leaves=Adapter)
    assert_close(model.leaf(SMALL), SMALL + 1)


class Opens(nn.Module):
    def __init__(self, board):
        super().__init__()
        self.board = board

    def forward(self, x):
        self.board["notes"] = {"layers": []}
        return x + 1


class Counts(Opens):
    def forward(self, x):
        return x + len(self.board["notes"]["layers"])


@pytest.mark.parametrize(
    ("is_tensor", "reader"), [(True, Counts), (False, Counts), (True, nn.Identity)]
)
def test_filling_a_list_that_a_leaf_has_made_is_refused(is_tensor, reader):
    board = {}

    def step(self, x):
        y = self.first(x)
        board["notes"]["layers"].append(y if is_tensor else 1)
        return self.second(y)

    model = Host(step, {"first": Opens(board), "second": reader(board)})
    with pytest.raises(fxkit.TraceError, match=r"(?s)The model changes.*in step|`notes`"):
        fxkit.trace(model, (SMALL,), leaves=Opens)
    assert board == {}


def test_a_list_that_one_leaf_makes_for_another_is_no_loan():
    board = {}
    traced = fxkit.trace(nn.Sequential(Opens(board), Counts(board)), (SMALL,), leaves=Opens)
    assert_close(traced(LARGE), LARGE + 1)


@EXAMPLES
def test_state_that_a_leaf_does_not_read_or_changes_itself_is_no_loan(args):
    def step(self, x):
        self.leaf.config.unread = 1
        y = self.leaf(self.leaf(x))
        self.leaf.config.unread = 0
        return y

    model = Host(step, {"leaf": Adapter()})
    assert_close(fxkit.trace(model, args, leaves=Adapter)(LARGE), LARGE + 2)


@EXAMPLES
def test_a_table_that_a_box_can_fill_itself_is_no_loan(args):
    table = {}

    def scale(size):
        return table.setdefault(size, size**0.5)

    box = fxkit.wrap(lambda x: x * scale(4))
    assert_close(fxkit.trace(lambda x: box(x * scale(9)), args)(SMALL), 6 * SMALL)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@EXAMPLES
def test_a_leaf_may_hold_torchscript(args):
    leaf = Adapter()
    leaf.act = torch.jit.script(nn.ReLU())
    assert_close(fxkit.trace(nn.Sequential(leaf), args, leaves=Adapter)(LARGE), LARGE + 1)


class Reverse(torch.autograd.Function):
    scale = 1.0

    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return -Reverse.scale * grad


@EXAMPLES
def test_a_class_attribute_that_is_set_for_backward_is_refused_until_it_is_set(args, monkeypatch):
    def step(x):
        Reverse.scale = 0.25
        return Reverse.apply(x)

    monkeypatch.setattr(Reverse, "scale", 1.0)
    with pytest.raises(fxkit.TraceError, match="`scale`"):
        fxkit.trace(step, args)
    Reverse.scale = 0.25
    assert_close(gradient(fxkit.trace(step, args), SMALL), -SMALL / 4)


# In the arguments.


def test_one_tuple_given_twice_is_two_inputs():
    traced = fxkit.trace(lambda states: sum(h - c for h, c in states), ([(SMALL, SMALL)] * 2,))
    assert_close(traced([(SMALL, 2 * SMALL), (9 * SMALL, SMALL)]), 7 * SMALL)


def test_one_dict_given_twice_is_two_inputs():
    first, second = {"x": SMALL}, {"x": 3 * SMALL}
    traced = fxkit.trace(lambda a, b: a["x"] - b["x"], (first, first))
    assert_close(traced(second, first), 2 * SMALL)


@pytest.mark.parametrize("kind", [dict, collections.OrderedDict])
def test_one_dict_that_is_given_twice_and_changed_must_be_one_on_each_call(kind):
    def step(first, second):
        first["x"] = first["x"] * 2
        return second["x"] + 1

    traced = fxkit.trace(step, (kind(x=SMALL),) * 2)
    assert_close(traced(*[kind(x=LARGE)] * 2), 2 * LARGE + 1)
    with pytest.raises(fxkit.GuardError, match="one object in two places"):
        traced(kind(x=SMALL), kind(x=SMALL))


@pytest.mark.parametrize("backend", [None, "eager"])
def test_two_lists_of_which_one_is_changed_must_be_two_on_each_call(backend):
    def step(first, second):
        first[0] = first[0] * 2
        return second[0] + 1

    traced = fxkit.trace(step, ([SMALL], [SMALL]))
    traced = torch.compile(traced, backend=backend) if backend else traced
    assert_close(traced([SMALL], [LARGE]), LARGE + 1)
    with pytest.raises(fxkit.GuardError, match="distinct"):
        traced(*[[SMALL]] * 2)


def test_an_attribute_of_an_input_is_read_on_each_call():
    def scaled(scale, shift):
        x = torch.ones(2)
        x.scale, x.shift = torch.tensor(scale), shift
        return x

    traced = fxkit.trace(lambda x: x * x.scale + x.shift, (scaled(2.0, 1),))
    assert_close(traced(scaled(3.0, 2)), 5 * SMALL)


def test_a_closure_keeps_the_values_of_its_turn_in_a_loop():
    apply, layers = fxkit.wrap(lambda f, x: f(x)), [nn.Linear(2, 2), nn.Linear(2, 2)]

    def model(x):
        for k in 2, 3:
            x = apply(lambda t: t * k, x)  # noqa: B023
            x = apply(lambda t: t + k * x, x)  # noqa: B023
        for layer in layers:
            x = apply(lambda t, layer=layer: layer(t), x)
        return x

    x = torch.randn(2)
    torch.testing.assert_close(fxkit.trace(model, (x,))(x), model(x))


def test_two_shapes_in_one_object_stay_apart():
    sizes = fxkit.wrap(lambda x, y: types.SimpleNamespace(a=x.shape, b=y.shape))

    def model(x, y):
        found = sizes(x, y)
        return x * found.a[0] + found.b[0]

    args = torch.ones(2), torch.ones(5)
    torch.testing.assert_close(fxkit.trace(model, args)(*args), model(*args))


def test_a_key_that_held_none_is_missed():
    options = {"bias": None}
    traced = fxkit.trace(lambda x: x * options.get("scale", 1), (torch.ones(2),))
    options["scale"] = options.pop("bias") or 2
    with pytest.raises(fxkit.GuardError):
        traced(torch.ones(2))
