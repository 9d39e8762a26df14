"""``recognize`` finds a computation in any spelling, and takes nothing else for it."""

import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from computations import (
    MUTANTS,
    SPELLINGS,
    add_rms_norm,
    calls_of_boxes,
    layer_norm,
    mean_square,
    names_of_boxes,
    rms_norm,
    rope,
    rotated_by_slices,
    swiglu,
)
from torch import Tensor, nn
from torch.testing import assert_close

import fxkit


def norm(x, w):
    return x / (mean_square(x) + 1e-5).sqrt() * w


def outcome(function, args):
    """The results, and the gradients of an uneven weighting of them."""
    args = [arg.clone().requires_grad_(arg.is_floating_point()) for arg in args]
    torch.manual_seed(1)
    results = function(*args)
    results = results if isinstance(results, tuple) else (results,)
    loss = sum((result.clamp(-1e3, 1e3) * torch.rand_like(result)).sum() for result in results)
    inputs = [arg for arg in args if arg.requires_grad]
    return results, torch.autograd.grad(loss, inputs, allow_unused=True)


def assert_same(actual, expected, args):
    assert_close(outcome(actual, args), outcome(expected, args), rtol=1e-3, atol=1e-4)


def recognized(function, args, boxes):
    """The result, which is equal to ``function`` on the example. No box may warn."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        result = fxkit.recognize(fxkit.trace(function, args), boxes)
    assert_same(result, function, args)
    return result


def assert_missed(function, args, box, reason=None):
    traced = fxkit.trace(function, args)
    with pytest.warns(UserWarning, match=f"(?s)Box {box.name} matches nothing.*{reason or ''}"):
        result = fxkit.recognize(traced, box)
    assert result.code == traced.code


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_found_with_its_constants(name):
    box, inputs, function, constants = SPELLINGS[name]
    result = recognized(function, inputs(2, 5), box)
    [(found, bound)] = calls_of_boxes(result)
    rounded = {key: round(v, 15) if type(v) is float else v for key, v in bound.items()}
    assert (found, rounded) == (box.__name__, constants)
    assert_same(result, function, inputs(4, 7))


@pytest.mark.parametrize("name", MUTANTS)
def test_a_mutant_is_left_alone_with_a_warning(name):
    box, inputs, function, reason = MUTANTS[name]
    assert_missed(function, inputs(8, 8), box, reason)


def test_the_warning_names_the_line_and_the_operators():
    def model(x, w):
        x = (x + 1).sin()
        x = x * torch.rsqrt(x.var(-1, keepdim=True) + 1e-5) * w
        return (x * w).cos()

    reason = r"test_matches.py.*x = x \* torch.rsqrt.*values differ.*only it has: var"
    assert_missed(model, (torch.randn(4, 8), torch.ones(8)), rms_norm, reason)


def test_stock_layers_are_looked_through_and_keep_their_parameters():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.act = nn.RMSNorm(8, eps=1e-3), nn.SiLU()
            self.gate, self.up = nn.Linear(8, 8), nn.Linear(8, 8)

        def forward(self, x):
            x = self.norm(x)
            return self.act(self.gate(x)) * self.up(x)

    model, x = Block(), torch.randn(4, 8)
    result = recognized(model, (x,), [rms_norm, swiglu])
    assert calls_of_boxes(result) == [("rms_norm", {"eps": 1e-3}), ("swiglu", {})]
    assert result.state_dict().keys() == model.state_dict().keys()
    nn.init.normal_(model.norm.weight)
    assert_same(result, model, (x,))


def test_a_stock_layer_with_layers_inside_is_searched_once_it_is_inlined():
    model, x = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, 0.0)), torch.randn(4, 2, 8)
    assert_missed(model, (x,), layer_norm, "inside TransformerEncoderLayer.*inline=")
    result = fxkit.recognize(fxkit.trace(model, (x,), inline=type(model[0])), layer_norm)
    assert names_of_boxes(result) == ["layer_norm"] * 2
    assert_same(result, model, (x,))


def test_a_layer_with_a_hook_is_kept_whole():
    model = nn.Sequential(nn.RMSNorm(8))
    traced = fxkit.trace(model, (torch.randn(4, 8),))
    model[0].register_forward_hook(lambda module, args, result: None)
    with pytest.warns(UserWarning, match="no call that can be looked through"):
        assert not names_of_boxes(fxkit.recognize(traced, rms_norm))


def two_blocks(x, y, w):
    x = x + y
    total = norm(x, w) + x
    return norm(total, w) * total, norm(y, w)


def test_earlier_boxes_win():
    args = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8)
    fused = recognized(two_blocks, args, [add_rms_norm, rms_norm])
    assert names_of_boxes(fused) == ["add_rms_norm", "add_rms_norm", "rms_norm"]
    with pytest.warns(UserWarning, match="(?s)add_rms_norm.*an earlier box"):
        apart = fxkit.recognize(fxkit.trace(two_blocks, args), [rms_norm, add_rms_norm])
    assert names_of_boxes(apart) == ["rms_norm"] * 3


def test_boxes_are_looked_through_and_a_second_search_changes_nothing():
    args = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8)
    apart = recognized(two_blocks, args, rms_norm)
    assert fxkit.recognize(apart, rms_norm).code == apart.code
    for graph in apart, fxkit.lower(apart):
        fused = fxkit.recognize(graph, add_rms_norm)
        assert names_of_boxes(fused) == ["add_rms_norm", "add_rms_norm", "rms_norm"]
        assert_same(fused, two_blocks, args)


def test_results_side_by_side_are_paired_within_each_layer():
    @fxkit.wrap(name="sought::rope_both")
    def rope_both(q, k, cos, sin):
        return rope(q, cos, sin), rope(k, cos, sin)

    def model(q, k, cos, sin):
        for _ in range(3):
            q = rotated_by_slices(q, cos, sin).tanh()  # It needs one result before the other.
            k = rotated_by_slices(k, cos, sin).sin()
            q, k = q * k.mean(), k * q.mean()
        return q, k

    args = torch.randn(2, 5, 8), torch.randn(3, 5, 8), torch.randn(5, 8), torch.randn(5, 8)
    assert names_of_boxes(recognized(model, args, rope_both)) == ["rope_both"] * 3


def test_a_result_is_found_that_needs_fewer_tensors_than_the_body_can_run_on():
    @fxkit.wrap(name="sought::add_stock_norm")
    def add_stock_norm(x, skip, weight, eps: float):
        return x + skip, F.rms_norm(x + skip, x.shape[-1:], weight, eps)

    args = torch.randn(4, 8), torch.randn(4, 8), torch.randn(8)
    assert names_of_boxes(recognized(two_blocks, args, add_stock_norm)) == ["add_stock_norm"] * 2


def test_an_optional_weight_is_taken_in_where_there_is_one():
    @fxkit.wrap(name="sought::maybe_weighted")
    def maybe_weighted(x, weight: Tensor | None = None, *, eps: float = 1e-6):
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def model(x, w):
        return norm(x, w), x * (mean_square(x) + 1e-3).rsqrt()

    result = recognized(model, (torch.randn(4, 8), torch.randn(8)), maybe_weighted)
    assert [found for _, found in calls_of_boxes(result)] == [
        {"eps": 1e-5},
        {"weight": None, "eps": 1e-3},
    ]


def test_a_body_that_takes_only_some_sizes():
    @fxkit.wrap(name="sought::groups")
    def groups(x):
        x = x.view(-1, 3, 10)
        return x.softmax(-1), x.sum(-1)

    def model(x):
        x = x.sin().reshape(x.shape[0], 3, 10)
        return x.log_softmax(2).exp(), x.mean(2) * 10

    assert names_of_boxes(recognized(model, (torch.randn(4, 30),), groups)) == ["groups"]


def test_a_registered_backward_is_compared():
    clipped = fxkit.wrap(lambda x: x * x.sigmoid(), name="sought::other_gradient")
    clipped.register_backward(lambda grad, x: grad)
    assert_missed(lambda x: F.silu(x), (torch.randn(4),), clipped, "gradients differ")

    square = fxkit.wrap(lambda x: x * x, name="sought::own_gradient")
    square.register_backward(lambda grad, x: 2 * x * grad)
    assert names_of_boxes(recognized(lambda x: x**2, (torch.randn(4),), square))


def test_a_body_whose_gradient_is_nan_on_zeros_does_not_match():
    length = fxkit.wrap(lambda x: x.square().sum(-1).sqrt(), name="sought::length")
    assert_missed(lambda x: x.norm(dim=-1), (torch.randn(4, 8),), length, "on zeros")


def test_randomness_matches_where_the_draws_stay_in_order():
    @fxkit.wrap(name="sought::dropout_add")
    def dropout_add(x, skip, p: float):
        return F.dropout(x, p) + skip

    args = torch.randn(4, 8), torch.randn(4, 8)
    result = recognized(lambda x, y: y + F.dropout(x, 0.25), args, dropout_add)
    assert calls_of_boxes(result) == [("dropout_add", {"p": 0.25})]

    def two_draws(x, y):
        return F.dropout(x, 0.25) + torch.rand_like(y).sin()

    def shared_draw(x, y):
        return (dropped := F.dropout(x, 0.25)) + y, dropped

    for model in two_draws, shared_draw:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            result = fxkit.recognize(fxkit.trace(model, args), dropout_add)
        assert ("dropout_add", {"p": 0.25}) not in calls_of_boxes(result)
        assert_same(result, model, args)


def test_a_tensor_inside_a_region_is_still_there_for_others():
    def model(x, w):
        square = mean_square(x)
        return x * (square + 1e-5).rsqrt() * w, square

    result = recognized(model, (torch.randn(4, 8), torch.randn(8)), rms_norm)
    assert names_of_boxes(result) == ["rms_norm"]


def test_a_region_is_no_match_if_it_would_be_needed_for_its_own_input():
    def twice(x):  # The second root could pass for the weight of the first norm.
        x = x * (mean_square(x) + 1e-5).rsqrt()
        return x * (mean_square(x) + 1e-5).rsqrt()

    assert_missed(twice, (torch.randn(4, 8),), rms_norm, "computed from one inside it")


def write_between(x, y):
    x = x.sin()
    gate = F.silu(x)
    x.view(-1).add_(1)
    return gate * y


def hook_inside(x, y):
    gate = F.silu(x)
    result = gate * y
    gate.register_hook(lambda grad: 2 * grad)
    return result


def mode_between(x, y):
    with torch.no_grad():
        gate = F.silu(x)
    return gate * y


def write_to_input(x, y):
    return F.silu(x, inplace=True) * y


@pytest.mark.parametrize(
    ("model", "reason"),
    [(write_between, "may write"), (hook_inside, "hook"), (mode_between, ""), (write_to_input, "")],
)
def test_what_the_rest_of_the_graph_would_notice_is_no_match(model, reason):
    x = torch.randn(4, 8, requires_grad=model is hook_inside)
    assert_missed(model, (x, torch.randn(4, 8)), swiglu, reason)


def test_a_write_that_cannot_reach_the_region_does_not_matter():
    def model(x, y):
        gate, up = F.silu(x.sin()), y + 1
        up[0].mul_(2)
        return gate * up

    assert names_of_boxes(recognized(model, (torch.randn(4, 8), torch.randn(4, 8)), swiglu))


def test_a_view_is_not_taken_for_a_copy():
    copy = fxkit.wrap(lambda x: x.t().clone(), name="sought::transposed_copy")
    assert_missed(lambda x: x.t(), (torch.randn(4, 8),), copy, "view")


def test_a_result_keeps_the_strides_that_a_view_counts_on():
    doubled = fxkit.wrap(lambda x: (x * 2).t(), name="sought::doubled")

    def model(x):
        return (x.t().contiguous() * 2).view(-1)

    assert names_of_boxes(recognized(model, (torch.randn(4, 8),), doubled)) == ["doubled"]


# Seeded random bodies. An expression is a name, or an operator with its operands and its constant.
#: For each operator: its number of operands, its constants, and its spellings. The first is plain.
OPERATORS = {
    "add": (2, [None], lambda a, b, _: a + b, lambda a, b, _: torch.sub(b, -a)),
    "mul": (2, [None], lambda a, b, _: a * b, lambda a, b, _: (b[None] * a).squeeze(0)),
    "scale": (1, [0.5, 1.5, 1.501], lambda a, c: a * c, lambda a, c: a / (1 / c)),
    "sigmoid": (1, [None], lambda a, _: a.sigmoid(), lambda a, _: (1 + (a / 2).tanh()) / 2),
    "silu": (1, [None], lambda a, _: F.silu(a), lambda a, _: a.float() * a.sigmoid()),
    "root": (1, [1.0, 1.01], lambda a, c: (a * a + c).rsqrt(), lambda a, c: (c + a**2) ** -0.5),
    "roll": (1, [0, 1], lambda a, d: a.roll(1, d), lambda a, d: a.flip(d).roll(-1, d).flip(d)),
    "sum": (
        1,
        [0, 1],
        lambda a, d: a + a.sum(d, keepdim=True),
        lambda a, d: a + (a.mean(d) * a.shape[d]).unsqueeze(d),
    ),
    "detach": (1, [None], lambda a, _: a.detach(), lambda a, _: a.data),
}
ORDINARY = [name for name in OPERATORS if name != "detach"]


def random_expression(rng, depth, names):
    """It uses each of ``names`` once, so that no part can stand for the whole."""
    if depth == 0:
        return names[0] if len(names) == 1 else ("mul", [names[0], names[1]], None)
    name = rng.choice([n for n in ORDINARY if OPERATORS[n][0] <= len(names)])
    parts = [names] if OPERATORS[name][0] == 1 else [names[:1], names[1:]]
    operands = [random_expression(rng, depth - 1, part) for part in parts]
    return name, operands, rng.choice(OPERATORS[name][1])


def evaluate(expression, tensors, spell=lambda: 0):
    if isinstance(expression, str):
        return tensors[expression]
    name, operands, constant = expression
    values = [evaluate(operand, tensors, spell) for operand in operands]
    return OPERATORS[name][2 + spell()](*values, constant)


def mutated(rng, expression, kind):
    """The expression with another constant or axis, another operator or a detach, or ``None``."""
    if isinstance(expression, str):
        return None
    name, operands, constant = expression
    count, constants = OPERATORS[name][:2]
    for index in rng.sample(range(count), count):
        if rng.random() < 0.6 and (inner := mutated(rng, operands[index], kind)):
            return name, [*operands[:index], inner, *operands[index + 1 :]], constant
    if kind == "detach":
        return "detach", [expression], None
    if kind == "constant" and len(constants) > 1:
        return name, operands, rng.choice([other for other in constants if other != constant])
    other = rng.choice([n for n in ORDINARY if OPERATORS[n][0] == count and n != name])
    return other, operands, rng.choice(OPERATORS[other][1])


def random_box(seed):
    """Between two fixed functions, so that no mutant has the body as a part."""
    rng = random.Random(seed)
    inner = random_expression(rng, 3, ["x", "y"])

    def spelled(expression, spell=lambda: 0):
        def function(x, y):
            return evaluate(expression, {"x": x.atan(), "y": y.asinh()}, spell).erf() * y

        return function

    return rng, inner, spelled, fxkit.wrap(spelled(inner), name=f"sought::random_{seed}")


@pytest.mark.parametrize("seed", range(12))
def test_a_random_body_is_found_in_another_spelling(seed):
    rng, inner, spelled, box = random_box(seed)
    choices = [rng.randrange(2) for _ in range(20)]

    def model(y, x):
        return spelled(inner, list(choices).pop)(x.sin(), y) + 1

    result = recognized(model, (torch.randn(4, 4), torch.randn(4, 4)), box)
    assert names_of_boxes(result) == [f"random_{seed}"]
    assert_same(result, model, (torch.randn(3, 5), torch.randn(3, 5)))


@pytest.mark.parametrize("kind", ["constant", "operator", "detach"])
@pytest.mark.parametrize("seed", range(8))
def test_a_mutant_of_a_random_body_is_not_found(seed, kind):
    rng, inner, spelled, box = random_box(seed)
    assert_missed(spelled(mutated(rng, inner, kind)), (torch.randn(4, 4), torch.randn(4, 4)), box)
