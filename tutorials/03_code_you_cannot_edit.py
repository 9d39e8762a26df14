"""Autowrap and lower code that you cannot edit.

A decorator needs the source. For somebody else's function or module, name it when you trace, and
lower the graph so that it stays whole after torch.fx too. It needs torchvision for its last part.
"""

import importlib.util

import torch
import torch.nn.functional as F
from torch import nn

import fxkit


def show(title, module):
    print(f"\n{title}\n")
    module.graph.print_tabular()


def boxes(module):
    found = (fxkit.box_of(node) for node in module.graph.nodes)
    return [box.name.partition("::")[2] for box in found if box]


# Imagine that this function and this class are in a library. The branch stops a symbolic tracer.


def clip(x):
    return x / x.norm() if x.norm() > 1 else x * 2


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, x):
        return x * self.linear(x).sigmoid()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = Gate(4)
        self.finish = clip  # torch.fx.wrap would miss this alias.

    def forward(self, x):
        return self.finish(F.relu(self.gate(x))).sum()


torch.manual_seed(0)
model, x = Model(), torch.randn(3, 4)

# 1. wrap= keeps functions whole, however they are reached, and leaves= keeps modules whole. Both
# affect this one trace, and both tag their nodes "opaque".
traced = fxkit.trace(model, wrap=[clip], leaves=Gate)
show("Traced", traced)

# 2. lower replaces each opaque node with an operator. The leaf's parameters become arguments.
lowered = fxkit.lower(traced, (x,))
show("Lowered", lowered)

graphs = fxkit.aot_graphs(lowered, (x,))
show("Backward", graphs.backward)
assert boxes(graphs.forward) == ["Gate", "clip"] and boxes(graphs.backward) == ["clip", "Gate"]

# The branch is inside the box, so it is still taken anew on each call.
for sample in x, x / 100:
    expected = torch.autograd.grad(model(sample), model.gate.linear.weight)[0]
    torch.testing.assert_close(graphs.step(sample)[1]["gate.linear.weight"], expected)

# 3. With no torch.fx at all, a registry makes the same things boxes for every compiler.
with fxkit.Registry(clip, Gate):
    program = torch.export.export(model, (x,))
assert boxes(program.graph_module) == ["Gate", "clip"]
torch.testing.assert_close(program.module()(x), model(x))

# 4. The same on a real network: ResNet-18, with each of its eight blocks as one node.
if importlib.util.find_spec("torchvision"):
    from torchvision.models import resnet

    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.net = resnet.resnet18(num_classes=10)

        def forward(self, images, labels):
            return F.cross_entropy(self.net(images), labels)

    model, batch = Classifier(), (torch.randn(4, 3, 64, 64), torch.randint(10, (4,)))
    graphs = fxkit.aot_graphs(
        fxkit.lower(fxkit.trace(model, leaves=resnet.BasicBlock), batch), batch
    )
    assert boxes(graphs.forward) == boxes(graphs.backward) == ["BasicBlock"] * 8

    _, gradients = graphs.step(*batch)
    model(*batch).backward()
    expected = {name: parameter.grad for name, parameter in model.named_parameters()}
    torch.testing.assert_close(gradients, expected, rtol=1e-3, atol=1e-4)
    print("\nResNet-18: 8 blocks forward, 8 backward, and every gradient equals eager's.")
