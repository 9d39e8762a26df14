import copy

import library
import pytest
import torch
from common import Calls, calls, gradient
from graphs import custom_ops, ops
from stages import compiled
from torch import Tensor, fx, nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxkit


@fxkit.wrap
def annotated(x: Tensor, repeats: int) -> tuple[Tensor, Tensor]:
    return x.sin().repeat(repeats), x.mul_(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.linear(x))


class KeepsBlocks(fx.Tracer):
    def is_leaf_module(self, m, qualname):
        return isinstance(m, Block) or super().is_leaf_module(m, qualname)


def test_annotations_are_enough_and_an_unplanned_write_still_lands():
    def model(x):
        y = x + 1
        return annotated(y, x.shape[0])[0].sum() + y

    lowered, x = fxkit.lower(fx.symbolic_trace(model)), torch.randn(3)
    assert custom_ops(lowered) == ["annotated"]
    for function in lowered, compiled(Calls(lowered)):
        assert_close(function(x), model(x))


def test_an_open_type_asks_for_an_example():
    with pytest.raises(fxkit.LoweringError, match=r"clip.*lower\(module, args\)"):
        fxkit.lower(fxkit.trace(Calls(library.clip), wrap=[library.clip]))


def test_leaves_and_autowrapped_functions_of_any_tracer_are_lowered():
    model = nn.Sequential(Block(), Calls(lambda x: library.rotate_half(x)), nn.Tanh())
    tracer = KeepsBlocks(autowrap_modules=(library,))
    x = torch.randn(3, 4)
    lowered = fxkit.lower(fx.GraphModule(model, tracer.trace(model)), (x,))
    assert custom_ops(lowered) == ["Block", "rotate_half"] and calls(lowered)[-1] == "2"
    assert_close(gradient(lowered, x), gradient(model, x))


def test_lowering_on_an_example_leaves_no_trace(capsys):
    log = []
    note = fxkit.wrap(lambda x: (log.append(1), print("ran"), x.add_(torch.rand_like(x)))[2])
    model, x = nn.Sequential(Calls(note), Block()), torch.randn(3, 4)
    traced = fxkit.trace(model, leaves=Block)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    fxkit.lower(traced, (x,))
    assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert not log and not capsys.readouterr().out


def test_every_tensor_call_can_be_lowered_and_tags_stay():
    def model(x):
        y = (x * 2).view(x.shape[0], 2, -1)
        y[:, 0] = 0
        values, _ = y.relu_().max(-1)
        return torch.cat([values, x.T.sum(0)[:, None]], dim=1)

    x = torch.randn(3, 4)
    lowered = fxkit.lower(fxkit.trace(model, tags={"all": "**"}), (x,), tag="all")
    assert {"mul", "view", "setitem", "relu_", "max", "cat"} <= set(custom_ops(lowered))
    assert all("all" in fxkit.tags(node) for node in lowered.graph.nodes if fxkit.box_of(node))
    for function in lowered, compiled(Calls(lowered)):
        for y in x, torch.randn(5, 4):
            assert_close(gradient(function, y), gradient(model, y))


def test_the_hooks_of_a_leaf_run_once_for_each_call():
    model, shapes = nn.Sequential(Block()), []
    model[0].register_forward_hook(lambda module, args, output: shapes.append(len(output)))
    lowered = fxkit.lower(fxkit.trace(model, leaves=Block), (torch.randn(3, 4),))
    for function in lowered, compiled(Calls(lowered)):
        function(torch.randn(5, 4))
    assert shapes == [5, 5]


def test_a_lowered_module_follows_new_weights_and_dtypes():
    model, x = nn.Sequential(Block()), torch.randn(3, 4)
    lowered = copy.deepcopy(fxkit.lower(fxkit.trace(model, leaves=Block), (x,)))
    other = nn.Sequential(Block()).double()
    lowered.double().load_state_dict(other.state_dict())
    assert_close(lowered(x.double()), other(x.double()))
    assert_close(lowered.state_dict(), other.state_dict())


def test_an_input_that_was_taken_for_a_constant_is_guarded():
    box = fxkit.wrap(lambda x, mask: x if mask is None else x * mask)
    x = torch.randn(3)
    lowered = fxkit.lower(fxkit.trace(lambda x, mask=None: box(x + 1, mask)), (x,))
    with pytest.raises(fxkit.GuardError):
        lowered(x, torch.zeros(3))


def test_boxes_inside_traced_paths_are_lowered():
    box, x = fxkit.wrap(library.rotate_half), torch.ones(4)
    model = Calls(lambda x: box(x) if x.sum() > 0 else x.sin())
    lowered = fxkit.lower(fxkit.trace(model, (x,), more_examples=[((-x,), {})]))
    assert custom_ops(lowered) == ["rotate_half"]
    assert_close([lowered(x), lowered(-x)], [model(x), model(-x)])


# The way back.


def test_a_dissolved_leaf_keeps_its_sizes_modes_and_statistics():
    model, x = nn.Sequential(Block(), nn.Tanh()), torch.randn(3, 4)
    reference = copy.deepcopy(model)
    dissolved = fxkit.dissolve(fxkit.lower(fxkit.trace(model, leaves=Block), (x,)))
    assert custom_ops(dissolved) == []
    for mode, rows in (True, 5), (False, 2):
        y = torch.randn(rows, 4)
        assert_close(gradient(dissolved.train(mode), y), gradient(reference.train(mode), y))
        assert_close(dissolved.state_dict(), reference.state_dict())


def test_a_dissolved_program_stays_dynamic_and_shows_the_boxes_inside():
    inner = fxkit.wrap(library.rotate_half)
    outer = fxkit.wrap(lambda x: inner(x).relu_() / x.shape[0], name="layers::outer")
    shapes = ({0: torch.export.Dim("rows")},)
    program = torch.export.export(Calls(outer), (torch.randn(3, 4),), dynamic_shapes=shapes)
    assert custom_ops(fxkit.dissolve(program, "layers::outer").graph_module) == ["rotate_half"]
    dissolved, x = fxkit.dissolve(program), torch.randn(9, 4)
    assert "aten::relu" in ops(dissolved.graph_module) and not custom_ops(dissolved.graph_module)
    assert_close(dissolved.module()(x), outer(x))
    assert custom_ops(program.graph_module) == ["outer"]


@pytest.mark.parametrize("body", [library.clip, lambda x: torch.from_numpy(x.numpy() * 2)])
def test_a_body_that_needs_values_is_not_dissolved(body):
    model, x = Calls(fxkit.wrap(body, name="layers::needs_values")), torch.randn(4)
    for graphs in fxkit.lower(fxkit.trace(model), (x,)), torch.export.export(model, (x,)):
        with pytest.raises(fxkit.LoweringError, match="needs_values cannot be dissolved"):
            fxkit.dissolve(graphs)
        with pytest.raises(fxkit.LoweringError, match="no box of this graph"):
            fxkit.dissolve(graphs, library.rotate_half)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("reentrant", [True, False])
def test_an_example_lowers_the_leaves_in_every_path_of_a_symbolic_trace(training, reentrant):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.block = nn.Linear(4, 4), Block()

        def forward(self, x):
            x = self.first(x)
            if self.training:
                return checkpoint(self.block, x, use_reentrant=reentrant)
            return self.block(x).relu()

    model, x = Model().train(training), torch.randn(3, 4)
    reference = copy.deepcopy(model)
    lowered = fxkit.lower(fxkit.trace(model, leaves=Block), (x,))
    graphs = [one.graph for one in lowered.modules() if isinstance(one, fx.GraphModule)]
    assert sum(fxkit.box_of(node) is not None for graph in graphs for node in graph.nodes) == 2
    for mode in True, False:
        for module in lowered, reference:
            module.train(mode)(x).cumsum(0).square().sum().backward()
        assert_close(model.first.weight.grad, reference.first.weight.grad)


def test_a_dissolved_box_keeps_the_numbers_that_it_is_given_dynamic():
    fold = fxkit.wrap(lambda x, rows, scale: x.view(rows, -1) * scale)

    def model(x):
        return fold(x, len(x) // 2, x.max().item())

    dissolved, x = (
        fxkit.dissolve(fxkit.lower(fxkit.trace(model, (torch.randn(4),)))),
        torch.randn(6),
    )
    assert not custom_ops(dissolved)
    assert_close(dissolved(x), model(x))
