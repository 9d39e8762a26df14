"""Write tracers with one job each, and combine them by inheritance.

With torch.fx alone, every wish takes a Tracer subclass that is written for it. fxkit's tracers take
options for the common wishes, and are still subclasses that you can extend.
"""

import copy

import torch
from torch import fx, nn

import fxkit


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x):
        return self.relu(self.linear(x)) + x


class CheckedModel(Model):
    def forward(self, x):
        assert x.shape[-1] == 4, "wants four features"
        return super().forward(x)


def show(title, graph):
    print(f"\n{title}\n")
    graph.print_tabular()


model, x = Model(), torch.randn(2, 4)

# 1. Trace through nn.ReLU.
#
# FX keeps every layer of torch.nn as a call_module node. `inline=` opens those that it selects:
# by class, as here, by instance, or by a glob such as "blocks.*.relu". `leaves=` does the opposite.
graph = fxkit.LeafTracer(inline=nn.ReLU).trace(model)
show("nn.ReLU traced through", graph)
assert [node.target for node in graph.find_nodes(op="call_module")] == ["linear"]
assert graph.find_nodes(op="call_function", target=nn.functional.relu)

# 2. Give every node a tag.
#
# "**" selects all nodes. A module selects the nodes that are made inside it.
traced = fxkit.trace(model, tracer=fxkit.TaggingTracer, tags={"seen": "**", "dense": nn.Linear})
print("\nTags\n")
for node in traced.graph.nodes:
    print(f"{node.name:8} {fxkit.tags(node)}")
assert all("seen" in fxkit.tags(node) for node in traced.graph.nodes)

# You could also set an attribute, `node.tag = "seen"`. But that belongs to one Python object, and
# is gone as soon as anything copies the graph. `fxkit.tags(node)` is a set that lives in the node's
# meta, where deepcopy, pickle, fx.Transformer and torch.export all carry it along.
for node in traced.graph.nodes:
    node.tag = "seen"
    fxkit.tags(node).add("visited")
copied = copy.deepcopy(traced)
assert not any(hasattr(node, "tag") for node in copied.graph.nodes)
assert all(fxkit.tags(node) >= {"seen", "visited"} for node in copied.graph.nodes)

# 3. Keep an assert.
#
# To FX an assert is a branch on a traced value, which it refuses. AssertTracer makes it a node.
checked = CheckedModel()
traced = fxkit.trace(checked, tracer=fxkit.AssertTracer)
show("An assert as a node", traced.graph)
torch.testing.assert_close(traced(x), checked(x))
try:
    traced(torch.randn(2, 5))
except AssertionError as error:
    print(f"\nA wrong input raises: {error}")
else:
    raise SystemExit("the assert was lost")


# 4. All three at once.
#
# The order of the bases does not matter, and other people's fx.Tracer subclasses can be among
# them. For a rule that selectors cannot say, override `tags_for` or `is_leaf_module`.
class MyTracer(fxkit.LeafTracer, fxkit.TaggingTracer, fxkit.AssertTracer):
    def tags_for(self, node):
        is_activation = node.target is nn.functional.relu
        return super().tags_for(node) | ({"activation"} if is_activation else set())


tracer = MyTracer(inline=nn.ReLU, tags={"seen": "**"})
graph = tracer.trace(checked)
show("All three", graph)
(relu,) = (node for node in graph.nodes if "activation" in fxkit.tags(node))
assert fxkit.tags(relu) == {"activation", "seen"}

# A tracer returns a graph, as FX's does. `fxkit.trace(checked, tracer=MyTracer, ...)` would have
# made the module as well.
torch.testing.assert_close(fx.GraphModule(tracer.root, graph)(x), checked(x))
