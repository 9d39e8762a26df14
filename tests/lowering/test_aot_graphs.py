import copy
from concurrent.futures import ThreadPoolExecutor

import boxes
import pytest
import torch
from common import Calls
from graphs import custom_ops, ops
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit
from fxkit._compat.aot_autograd import training_recurrent_layers


class Loss(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        results = torch.utils._pytree.tree_leaves(self.model(x))
        return sum(one.float().sin().sum() for one in results if one is not None)


def eager_step(model, *args, **kwargs):
    model.zero_grad()
    output = model(*args, **kwargs)
    torch.utils._pytree.tree_leaves(output)[0].backward()
    return output, {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", boxes.CASES)
def test_a_step_equals_eager_for_each_box_of_the_corpus(name, capsys):
    case = boxes.CASES[name]()
    model, x = Loss(case.model), torch.randn(4, 6)
    reference = copy.deepcopy(model)
    with fxkit.Registry(*case.wrap, *case.leaves):
        graphs = fxkit.aot_graphs(model, (x,))
    assert custom_ops(graphs.forward) and not capsys.readouterr().out
    for seed in 1, 2:
        torch.manual_seed(seed)
        expected, printed = eager_step(reference, x), capsys.readouterr().out
        torch.manual_seed(seed)
        assert_close(graphs.step(x), expected)
        assert_close(model.state_dict(), reference.state_dict())
        assert capsys.readouterr().out == printed


class Many(nn.Module):
    """Tied, frozen and unused weights, a rebound buffer, a checkpoint with dropout, a closure."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = (nn.Linear(4, 4) for _ in range(3))
        self.second.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, *, scale=1.0):
        self.steps = self.steps + 1
        y = checkpoint(lambda h: nn.functional.dropout(self.first(h)), x, use_reentrant=False)
        y = self.second(y) * scale * self.steps + torch.tensor([1.0, 2, 3, 4])
        return {"loss": y.sum(), "logits": y, "none": None}


def test_state_of_every_kind_and_keyword_arguments():
    model, x = Many(), torch.randn(3, 4)
    reference, graphs = copy.deepcopy(model), fxkit.aot_graphs(model, (x,), {"scale": 2.0})
    assert model.steps == 0
    for seed in 1, 2:
        torch.manual_seed(seed)
        expected = eager_step(reference, x, scale=2.0)
        torch.manual_seed(seed)
        assert_close(graphs.step(x, scale=2.0), expected)
    assert model.steps == 2 and all(p.grad is None for p in model.parameters())
    assert sorted(ops(graphs.joint)) == sorted(ops(graphs.forward) + ops(graphs.backward))


def test_a_parameter_that_a_closure_holds_gets_its_gradient():
    model = nn.Sequential(nn.Linear(4, 4))
    bias, x = model[0].bias, torch.randn(4)
    box = fxkit.wrap(lambda y: y * bias)
    model.append(Calls(lambda y: (box(y) * bias).sum()))
    assert_close(fxkit.aot_graphs(model, (x,)).step(x), eager_step(model, x))


def test_dynamic_shapes_and_decompositions():
    model = nn.Sequential(fxkit.wrap(nn.Linear(4, 4)), nn.SiLU(), Calls(torch.mean))
    graphs = fxkit.aot_graphs(
        model,
        (torch.randn(3, 4),),
        dynamic_shapes=({0: torch.export.Dim("rows")},),
        decompositions={torch.ops.aten.silu.default: lambda x: x * x.sigmoid()},
    )
    assert "aten::silu" not in ops(graphs.forward)
    for x in torch.randn(9, 4), torch.randn(4, 5).t():
        assert_close(graphs.step(x), eager_step(model, x))


def test_a_step_refuses_what_was_not_traced():
    model, x = Many(), torch.randn(3, 4)
    graphs = fxkit.aot_graphs(model, (x,), {"scale": 2.0})
    for args, scale, reason in (
        (torch.randn(5, 4), 2.0, "dynamic_shapes"),
        (x.double(), 2.0, "dtypes"),
        (x, 3.0, "constants"),
    ):
        with pytest.raises(fxkit.GuardError, match=reason):
            graphs.step(args, scale=scale)
    model.eval()
    with pytest.raises(fxkit.GuardError, match="eval"):
        graphs.step(x, scale=2.0)


class Counts(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x).sum() * self.calls


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.sum() if x.sum() > 0 else -x.sum(), r"(?s)test_aot_graphs\.py.*fxkit\.wrap"),
        (lambda x: (print("step"), x.sum())[1], "prints 'step'"),
        (lambda x: x.detach().sum(), "no gradient"),
        (Counts(4, 4), r"Counts\.calls"),
    ],
)
def test_what_the_graphs_cannot_hold_is_refused(function, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.aot_graphs(nn.Sequential(nn.Linear(4, 4), Calls(function)), (torch.randn(4),))
    assert getattr(function, "calls", 0) == 0


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "batch_first": True}])
def test_a_recurrent_layer_keeps_the_dropout_between_its_layers(kind, options):
    model, x = Loss(kind(6, 4, 3, dropout=0.5, **options)), torch.randn(3, 2, 6)
    graphs = fxkit.aot_graphs(model, (x,))
    torch.manual_seed(1)
    expected = eager_step(model, x)
    torch.manual_seed(1)
    assert_close(graphs.step(x), expected)


class Drifting(nn.Module):
    """Its parameters get one and the same gradient, and its buffers move up by one on each step."""

    def __init__(self):
        super().__init__()
        self.weight, self.delta = nn.Parameter(torch.ones(2)), nn.Parameter(torch.zeros(2))
        self.register_buffer("current", torch.zeros(2))
        self.register_buffer("previous", torch.zeros(2))

    def loss(self, x):
        self.previous, self.current = self.current, x * 2
        return ((self.weight + self.delta) * (x + self.previous)).sum()


def test_steps_of_a_method_train_as_eager_does():
    ours, theirs, x = Drifting(), Drifting(), torch.tensor([1.0, 2.0])
    for model in ours, theirs:
        model.delta.register_hook(lambda grad: grad * torch.tensor([1.0, 0.0]))
    graphs = fxkit.aot_graphs(ours.loss, (x,))
    for step in 1, 2, 3:
        theirs.zero_grad()
        theirs.loss(x * step).backward()
        gradients = graphs.step(x * step)[1]
        assert_close(gradients, {name: one.grad for name, one in theirs.named_parameters()})
        assert_close(ours.state_dict(), theirs.state_dict())


def test_each_gradient_has_memory_of_its_own():
    model, x = Drifting(), torch.ones(2)
    gradients = fxkit.aot_graphs(model.loss, (x,)).step(x)[1]
    gradients["weight"].zero_()
    assert_close(gradients["delta"], torch.ones(2))
    assert_close(x, torch.ones(2))


def test_what_a_step_would_lose_is_refused():
    model, x = Drifting(), torch.ones(2)
    with pytest.raises(fxkit.FxkitError, match="closes over"):
        fxkit.aot_graphs(lambda x: (model.weight * x).sum(), (x,))

    class Averaging(Drifting):
        def forward(self, x):
            self.current.data = self.current.data + x
            return self.weight.sum()

    with pytest.raises(fxkit.TraceError, match="copy_"):
        fxkit.aot_graphs(Averaging(), (x,))


def test_a_step_writes_through_data():
    class Averaging(Drifting):
        def forward(self, x):
            self.current.data += x
            return self.weight.sum()

    model, x = Averaging(), torch.ones(2)
    fxkit.aot_graphs(model, (x,)).step(x)
    assert_close(model.current, x)


def test_a_step_guards_autocast_and_shared_arguments():
    class Writes(nn.Linear):
        def forward(self, x, state):
            return (super().forward(x) * state.add_(1)).sum()

    x, state = torch.ones(2), torch.ones(2)
    graphs = fxkit.aot_graphs(Writes(2, 2), (x, state))
    with pytest.raises(fxkit.GuardError, match="shares its memory"):
        graphs.step(x, x)
    with torch.autocast("cpu"), pytest.raises(fxkit.GuardError, match="autocast"):
        graphs.step(x, state)


STEP = 0


def counted(x):
    global STEP
    STEP += 1
    return x.sum() * STEP


def test_a_global_counter_is_refused_and_put_back():
    with pytest.raises(fxkit.TraceError, match="STEP"):
        fxkit.aot_graphs(nn.Sequential(nn.Linear(2, 2), Calls(counted)), (torch.ones(2),))
    assert STEP == 0


def test_a_module_with_two_names_is_left_as_it_was():
    layer = nn.Linear(2, 2)
    model, x, weight = Loss(nn.Sequential(layer, layer)), torch.ones(3, 2), layer.weight
    graphs = fxkit.aot_graphs(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    assert layer.weight is weight and not vars(x)
    assert_close(graphs.step(x), eager_step(model, x))


@pytest.mark.parametrize("traced", [False, True])
def test_each_node_has_the_users_line(traced):
    class Model(nn.Linear):
        def forward(self, x):
            hidden = swish(super().forward(x))
            return hidden.cos().sum()

    swish, x = fxkit.wrap(lambda x: x * x.sigmoid()), torch.ones(2)
    graphs = fxkit.aot_graphs(fxkit.trace(Model(2, 2), (x,)) if traced else Model(2, 2), (x,))
    for module in graphs.forward, graphs.backward:
        for node in module.graph.nodes:
            assert node.op != "call_function" or "test_aot_graphs.py" in node.stack_trace
            assert not fxkit.box_of(node) or "hidden = swish(" in node.stack_trace
            assert not {"sin", "cos"} & {node.name} or "hidden.cos()" in node.stack_trace
            assert "fxkit.lines" not in node.meta.get("custom", {})


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_runs_once_in_the_capture_and_twice_in_another_thread(reentrant):
    def runs_of_a_checkpoint():
        runs, x = [], torch.ones(2, requires_grad=True)
        checkpoint(
            lambda x: (runs.append(1), x.sin().sin())[1], x, use_reentrant=reentrant
        ).sum().backward()
        return len(runs)

    class Model(nn.Linear):
        def forward(self, x):
            with ThreadPoolExecutor(1) as other:
                scale = float(other.submit(runs_of_a_checkpoint).result())
            hidden = super().forward(x)
            return (
                checkpoint(lambda h: h.exp().sin(), hidden, use_reentrant=reentrant).sum() / scale
            )

    joint = fxkit.aot_graphs(Model(2, 2), (torch.ones(2),)).joint
    assert ops(joint).count("aten::exp") == 1
    assert (
        joint.graph.find_nodes(op="call_function", target=torch.ops.aten.div.Tensor)[0].args[1] == 2
    )


def test_the_patches_of_recurrent_layers_are_reached_in_the_capturing_thread_alone():
    def traced():
        layer = nn.LSTM(2, 2, 2, dropout=0.5)
        with torch._dispatch.python.enable_python_dispatcher():
            found = ops(make_fx(layer)(torch.ones(3, 1, 2)))
        has_dropout = any("dropout" in op or "bernoulli" in op for op in found)
        return has_dropout, "aten::mkldnn_rnn_layer" in found

    unpatched = traced()
    with training_recurrent_layers(), ThreadPoolExecutor(1) as other:
        assert traced() == (True, False) != unpatched
        assert other.submit(traced).result() == unpatched


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kwargs": 3}, "kwargs is a dict"),
        ({"decompositions": [torch.ops.aten.silu]}, "decompositions is a dict"),
        ({"dynamic_shapes": 3}, "dynamic_shapes does not fit"),
        ({"loss_index": "loss"}, "loss_index='loss'"),
    ],
)
def test_bad_arguments_of_aot_graphs_are_explained(options, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        fxkit.aot_graphs(nn.Linear(2, 1), (torch.ones(2),), **options)


def test_a_box_inside_a_branch_trains_and_dissolves():
    double_sine = fxkit.wrap(lambda x: x.sin() * 2)

    class Model(nn.Linear):
        def forward(self, x):
            hidden = super().forward(x)
            return torch.cond(x.sum() > 0, lambda h: double_sine(h), torch.cos, (hidden,)).sum()

    model, x = Model(2, 2), torch.ones(2)
    graphs = fxkit.aot_graphs(model, (x,))
    for given, function in (x, double_sine), (-x, torch.cos):
        loss = function(nn.Linear.forward(model, given)).sum()
        expected = torch.autograd.grad(loss, model.weight)[0]
        for step in graphs.step, fxkit.dissolve(graphs).step:
            assert_close(step(given)[1]["weight"], expected)
