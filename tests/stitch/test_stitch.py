"""Dynamo's graphs, how they link, and the module made of them."""

import copy
import inspect
import logging
import pickle
import sys

import breaks
import numpy as np
import pytest
import torch
import zoo
from common import Calls, gradient
from judge import judge
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import CheckpointFunction

import fxkit


def stitched_module(case):
    return fxkit.stitch(case.model, case.first.args, case.first.kwargs).module


@pytest.mark.parametrize("name", breaks.CASES)
def test_every_kind_of_break_is_right_guarded_or_refused(name):
    kind, detail = judge(breaks.CASES[name], stitched_module)
    assert kind == breaks.VERDICTS[name], detail
    assert detail.startswith({"ok": "", "guarded": "GuardError", "refused": "TraceError"}[kind])


class Talkative(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        x = self.norm(self.linear(x))
        print("a graph break")
        with torch.no_grad():
            scale = x.abs().max()
        return x.relu() / scale


def test_a_print_makes_two_linked_pieces_and_a_table(capsys):
    stitched = fxkit.stitch(Talkative(), (torch.randn(8, 4),))
    first, second = stitched.pieces
    source, start = inspect.getsourcelines(Talkative.forward)
    assert "print" in source[first.lineno - start] and first.filename == __file__
    assert "print" in first.reason and second.reason is None
    assert stitched.links == ((0, 0, 1, 0),) and first.outputs == second.inputs
    assert not capsys.readouterr().out
    _, one, two = str(stitched).splitlines()
    assert f"test_stitch.py:{first.lineno}" in one and "piece 0" in two


def test_checkpointed_branches_link_as_a_diamond():
    first, left, right = nn.Linear(4, 4), nn.Linear(4, 2), nn.Linear(4, 2)

    def model(x):
        x = first(x)
        a, b = (
            CheckpointFunction.apply(lambda y: left(y).tanh(), False, x),
            CheckpointFunction.apply(lambda y: right(y).tanh(), False, x),
        )
        return torch.cat([a, b], dim=1)

    stitched = fxkit.stitch(model, (torch.randn(3, 4),))
    pairs = {(link.producer, link.consumer) for link in stitched.links}
    assert pairs == {(0, 1), (0, 2), (1, 3), (2, 3)}
    assert len(list(stitched.module.parameters())) == 6


def test_the_module_calls_the_pieces_as_they_now_are():
    stitched = fxkit.stitch(lambda x: (x.sin(), print())[0] * 2, (torch.ones(2),))
    module = stitched.pieces[0].module
    module.graph.find_nodes(op="call_method", target="sin")[0].target = "cos"
    module.recompile()
    assert_close(stitched.module(torch.zeros(2)), torch.full((2,), 2.0))


@pytest.mark.parametrize(
    "again",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: torch.compile(module, backend="aot_eager", fullgraph=True),
        lambda module: torch.export.export(module, (torch.randn(8, 4),)).module(),
    ],
    ids=["copied", "pickled", "compiled", "exported"],
)
def test_the_module_works_with_pytorchs_tools(again, capsys):
    model, x = Talkative().eval(), torch.randn(8, 4)
    module = again(fxkit.stitch(model, (torch.randn(8, 4),)).module)
    actual = module(x)
    assert capsys.readouterr().out == "a graph break\n"
    assert_close(actual, model(x))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_the_grad_mode_is_the_callers(mode):
    model, x = Talkative().eval(), torch.randn(8, 4)
    with mode():
        module = fxkit.stitch(model, (x,)).module
        assert not module(x).requires_grad and not torch.is_grad_enabled()
    assert_close(gradient(module, x), gradient(model, x))


def test_a_function_keeps_its_backward_when_the_example_needs_no_gradient():
    model, x = Calls(lambda y: breaks.reverse(y, False).sin()), torch.randn(3)
    assert_close(gradient(fxkit.stitch(model, (x,)).module, x), gradient(model, x))


def test_arguments_of_every_kind_are_followed_or_guarded():
    def model(pair, *rest, gain=2, log, **more):
        log.append(pair["a"].sin())
        print("between")
        return (pair["a"] + pair["b"][0] + rest[0] + more["z"]) * gain

    def call(function, **changes):
        a, b, c, d = torch.rand(4, 3, generator=torch.Generator().manual_seed(1))
        return function({"a": a, "b": [b]}, c, log=(log := []), z=d, **changes), log

    a, b, c, d = torch.rand(4, 3)
    module = fxkit.stitch(model, ({"a": a, "b": [b]}, c), {"log": [], "z": d}).module
    assert_close(call(module), call(model))
    with pytest.raises(fxkit.GuardError, match="(?s)gain.*Stitch again"):
        call(module, gain=3)


def test_a_modules_backward_hook_runs():
    model, x = Talkative(), torch.randn(8, 4)
    model.norm.register_full_backward_hook(lambda module, grads, _: (grads[0] * 2,))
    assert_close(gradient(fxkit.stitch(model, (x,)).module, x), gradient(model, x))


STEP, HAS_STARTED, TABLES, FEATURES, CALLS = 0, False, {}, {}, []


def counts_in_a_global(x):
    global STEP
    STEP += 1
    return x * (STEP > 5)


def keeps_a_feature(x):
    FEATURES["x"] = x.sin()
    return x + 1


def starts_differently(x):
    global HAS_STARTED
    if HAS_STARTED:
        return x * 1
    HAS_STARTED = True
    return x.abs()


@pytest.mark.parametrize("model", [counts_in_a_global, keeps_a_feature, starts_differently])
def test_a_change_outside_the_model_is_refused_and_undone(model):
    with pytest.raises(fxkit.TraceError, match="changes `(STEP|FEATURES|HAS_STARTED)"):
        fxkit.stitch(model, (torch.ones(2),))
    assert (STEP, HAS_STARTED, FEATURES) == (0, False, {})


def test_a_list_that_a_closure_grows_is_refused():
    calls = []
    with pytest.raises(fxkit.TraceError, match="changes `calls"):
        fxkit.stitch(lambda x: (calls.append(1), x * len(calls))[1], (torch.ones(2),))
    assert not calls


def fills_a_cache(x):
    if "ramp" not in TABLES:
        TABLES["ramp"] = torch.arange(2.0)
    return x + TABLES["ramp"]


def sets_a_flag(x):
    global HAS_STARTED
    HAS_STARTED = True
    return x + torch.arange(2.0)


@pytest.mark.parametrize("model", [fills_a_cache, sets_a_flag])
def test_a_change_that_is_made_once_and_alters_no_result_is_accepted(model):
    module = fxkit.stitch(model, (torch.ones(2),)).module
    assert_close(module(torch.zeros(2)), torch.arange(2.0))
    assert (HAS_STARTED, TABLES) == (False, {})


def test_a_function_goes_on_making_its_own_changes():
    class Counted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            CALLS.append(1)
            return x + 1

    module = fxkit.stitch(
        Calls(breaks.eagerly(lambda x: Counted.apply(x))), (torch.ones(2),)
    ).module
    assert not CALLS
    module(torch.ones(2))
    assert CALLS.pop() and not CALLS


def test_a_default_is_told_from_none():
    module = fxkit.stitch(lambda x, dims=(0,): x.sum(dims), (torch.ones(2, 3),)).module
    assert_close(module(torch.ones(2, 3)), torch.full((3,), 2.0))
    with pytest.raises(fxkit.GuardError):
        module(torch.ones(2, 3), None)


def test_arguments_that_the_model_compares_by_identity_must_stay_two():
    def model(query, key):
        return query * 2 if query is key else query + key * 3

    x, y = torch.rand(2, 3)
    module = fxkit.stitch(model, (x, y)).module
    assert_close(module(y, x), model(y, x))
    with pytest.raises(fxkit.GuardError):
        module(x, x)


def test_what_a_logger_writes_is_no_print(capsys):
    logger = logging.Logger("stitch")

    def model(x):
        logging.StreamHandler().emit(logger.makeRecord("", 0, "", 0, "logged", (), None))
        sys.stderr.write("written\n")
        return x + 1

    module = fxkit.stitch(Calls(breaks.eagerly(model)), (torch.ones(2),)).module
    capsys.readouterr()
    module(torch.ones(2))
    assert capsys.readouterr().err == "written\n"


def test_a_logged_value_needs_no_guard(caplog):
    logger = logging.getLogger("stitch")

    def model(x):
        logger.warning(f"sum {x.sum().item():.1f}")
        logger.warning("largest %.1f", x.max().item())
        print(format(x.min().item(), ".1f"))
        return x + 1

    module = fxkit.stitch(model, (torch.ones(2),)).module
    logged = {(r.getMessage(), r.pathname) for r in caplog.records if r.name == "stitch"}
    assert logged == {("sum 2.0", __file__), ("largest 1.0", __file__)}
    assert_close(module(torch.zeros(2)), torch.ones(2))


def test_an_error_of_the_model_is_not_tried_again(tmp_path):
    @breaks.eagerly
    def model(x):
        with open(tmp_path / "runs", "a") as file:
            file.write(".")
        raise KeyError(x.sum().item() > 0)

    with pytest.raises(fxkit.TraceError, match="KeyError"):
        fxkit.stitch(Calls(model), (torch.ones(2),))
    assert (tmp_path / "runs").read_text() == "."


def test_one_tensor_given_twice_is_two_inputs():
    x = torch.ones(2)
    module = fxkit.stitch(lambda a, b: a - b, (x, x)).module
    assert_close(module(x, x + 1), -x)


def test_boxes_stay_whole_and_their_effects_wait_for_a_real_call():
    log = []
    note = fxkit.wrap(lambda x: log.append(1), name="stitch_tests::note", effects=True)
    square = fxkit.wrap(lambda x: torch.from_numpy(np.square(x.detach().numpy())))
    square.register_backward(lambda grad, x: 2 * grad * x)
    block = fxkit.wrap(nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.0)))

    def work(x):
        note(x)
        return block(square(x))

    model, x = Calls(lambda y: breaks.eagerly(work)(work(y))), torch.randn(2, 4)
    model.block = block
    stitched = fxkit.stitch(model, (torch.randn(2, 4),))
    for piece in stitched.pieces:
        assert sum(fxkit.box_of(node) is not None for node in piece.module.graph.nodes) == 3
    assert not log
    actual = gradient(stitched.module, x)
    assert len(log) == 2
    assert_close(actual, gradient(model, x))


def test_the_model_the_generator_and_the_users_compiled_functions_are_left_alone():
    graphs = []

    def backend(module, inputs):
        graphs.append(module)
        return module

    talkative, x = Talkative(), torch.randn(8, 4)
    compiled = torch.compile(talkative, backend=backend)
    compiled(x)
    state, generator = copy.deepcopy(talkative.state_dict()), torch.get_rng_state()
    settings, count = torch._dynamo.config.get_config_copy(), len(graphs)
    for model in (compiled, lambda y: breaks.noisy(compiled, y + torch.rand(4))):
        assert len(fxkit.stitch(model, (x[:5],)).pieces) > 1
    assert_close(talkative.state_dict(), state)
    assert torch.equal(torch.get_rng_state(), generator)
    assert torch._dynamo.config.get_config_copy() == settings
    compiled(x)
    assert len(graphs) == count


def test_dynamos_own_settings_are_honoured():
    def model(x):
        return x[x > 0].sum() * x.max().item()

    with torch._dynamo.config.patch(
        capture_scalar_outputs=True, capture_dynamic_output_shape_ops=True
    ):
        stitched = fxkit.stitch(model, (torch.ones(5),))
    x = torch.randn(5)
    assert len(stitched.pieces) == 1
    assert_close(stitched.module(x), model(x))


def test_errors_of_the_model_and_of_the_call_reach_the_caller():
    with pytest.raises(fxkit.TraceError, match="shapes|reduction dim"):
        fxkit.stitch(nn.Linear(4, 4), (torch.ones(3),))
    with pytest.raises(fxkit.FxkitError, match="tuple"):
        fxkit.stitch(nn.ReLU(), torch.ones(3))
    with pytest.raises(fxkit.FxkitError, match="does not fit"):
        fxkit.stitch(nn.ReLU(), ())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ((3, (torch.ones(2),)), "module or a function"),
        ((nn.ReLU, (torch.ones(2),)), "module or a function"),
        ((nn.ReLU(), None), "tuple"),
        ((nn.ReLU(), (torch.ones(2),), 3), "kwargs"),
        ((nn.ReLU(), (torch.ones(2),), 0), "kwargs"),
        ((nn.ReLU(), (torch.ones(2),), {1: 2}), "does not fit|kwargs"),
        ((nn.ReLU(), (torch.ones(2),), {"other": 2}), "does not fit"),
    ],
)
def test_a_bad_argument_is_explained(call, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.stitch(*call)


def test_a_bad_option_or_folder_is_explained():
    with pytest.raises(fxkit.FxkitError, match="dynamic"):
        fxkit.stitch(torch.sin, (torch.ones(2),), dynamic={0: "batch"})
    with pytest.raises(fxkit.FxkitError, match="folder"):
        fxkit.stitch(torch.sin, (torch.ones(2),)).to_onnx(None)


def test_faster_rcnn_stitches_into_one_module():
    pytest.importorskip("torchvision")
    case = zoo.CASES["tv/faster_rcnn"]()
    stitched = fxkit.stitch(case.model, case.first.args)
    assert sum(piece.reason is not None for piece in stitched.pieces) > 5
    expected = case.model(*case.first.args)
    assert len(expected[0]["boxes"])
    assert_close(stitched.module(*case.first.args), expected)
