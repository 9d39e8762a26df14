"""Tags are set by selectors, scopes and people, and survive what is done to a graph."""

import copy
import io
import pickle

import library
import pytest
import torch
from common import Calls
from torch import fx, nn

import fxkit

X = torch.randn(2, 4)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(4, 4), nn.ReLU()) for _ in range(2))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        with fxkit.tag_scope("head"):
            return library.rotate_half(x).sum()


def tagged(module, tag):
    return [node.name for node in module.graph.nodes if tag in fxkit.tags(node)]


@pytest.mark.parametrize("args", [None, (X,)], ids=["symbolic", "example"])
def test_tags_select_by_module_function_and_block(args):
    selectors = {
        "first": "blocks.0",
        "dense": nn.Linear,
        "join": torch.cat,
        "total": torch.Tensor.sum,
        "rotary": library.rotate_half,
        "any": "**",
    }
    traced = fxkit.trace(Net(), args, tags=selectors)
    assert tagged(traced, "first") == ["blocks_0_0", "blocks_0_1"]
    assert tagged(traced, "dense") == ["blocks_0_0", "blocks_1_0"]
    assert tagged(traced, "join") == ["cat"] and tagged(traced, "total") == ["sum_1"]
    assert tagged(traced, "head") == [*tagged(traced, "rotary"), "sum_1"]
    assert len(tagged(traced, "any")) == len(traced.graph.nodes)


def test_the_set_is_live_and_belongs_to_one_node():
    traced = fxkit.trace(Net(), tags={"join": torch.cat})
    twin = copy.deepcopy(traced)
    (node,) = traced.graph.find_nodes(op="call_function", target=torch.cat)
    found = fxkit.tags(node)
    fxkit.tags(node).add("mine")
    found -= {"join"}
    assert found == {"head", "mine"} == fxkit.tags(node)
    assert tagged(twin, "join") == ["cat"] and not tagged(twin, "mine")


def export(module):
    return torch.export.export(module, (X,))


def saved(module):
    file = io.BytesIO()
    torch.export.save(export(module), file)
    file.seek(0)
    return torch.export.load(file)


THROUGH = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "Transformer": lambda module: fx.Transformer(module).transform(),
    "trace": fxkit.trace,
    "trace with an example": lambda module: fxkit.trace(module, (X,)),
    "trace as a submodule": lambda module: fxkit.trace(nn.Sequential(module)),
    "export": export,
    "decompositions": lambda module: export(module).run_decompositions(),
    "a second export": lambda module: export(export(module).module()),
    "export and save": saved,
}


@pytest.mark.parametrize("through", THROUGH)
def test_tags_survive(through):
    result = THROUGH[through](fxkit.trace(Net(), tags={"join": torch.cat}))
    assert tagged(result, "join") == ["cat"]


def test_a_scope_works_under_export_and_compile_and_is_idle_in_eager():
    model, seen = Net(), []
    assert "cat" in tagged(export(model), "head")
    compiled = torch.compile(
        model, backend=lambda module, _: seen.append(module) or module, fullgraph=True
    )
    torch.testing.assert_close(compiled(X), model(X))
    assert "cat" in tagged(seen[0], "head")


def test_tags_for_sees_the_shape_of_the_example():
    class ByRank(fxkit.Tracer):
        def tags_for(self, node):
            meta = node.meta.get("tensor_meta")
            return super().tags_for(node) | ({"scalar"} if meta and not meta.shape else set())

    assert tagged(fxkit.trace(Net(), (X,), tracer=ByRank), "scalar") == ["sum_1"]


@pytest.mark.parametrize(
    "mistake, message",
    [
        (lambda: fxkit.trace(Net(), tags=["head"]), "maps each tag"),
        (lambda: fxkit.trace(Net(), tags={3: nn.Linear}), "string"),
        (lambda: fxkit.tags(fxkit.trace(Calls(torch.sin))), "graph.nodes"),
        (lambda: fxkit.tag_scope(""), "not empty"),
    ],
)
def test_a_mistake_is_explained(mistake, message):
    with pytest.raises(fxkit.FxkitError, match=message):
        mistake()


@pytest.mark.parametrize("strict", [False, True])
def test_a_box_and_a_scope_keep_their_tags_apart_in_an_export(strict):
    box = fxkit.wrap(lambda x: x.sin())

    def layer(x):
        x = box(x).exp()
        with fxkit.tag_scope("gate"):
            return x.relu()

    program = torch.export.export(Calls(lambda x: layer(layer(x))), (X,), strict=strict)
    nodes = [node for node in program.graph.nodes if node.op == "call_function"]
    assert [set(fxkit.tags(node)) for node in nodes] == [{"opaque"}, set(), {"gate"}] * 2
