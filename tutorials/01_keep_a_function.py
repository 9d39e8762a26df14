"""Keep a function as one node in the forward and in the backward graph.

A backend that has its own kernel for a function wants to find that function in the graphs that it
is given, not the operators that it is made of. It needs NumPy.
"""

import numpy as np
import torch
from torch import fx, nn

import fxkit


class Model(nn.Module):
    def __init__(self, square, width=1024):
        super().__init__()
        self.square = square
        self.w = nn.Parameter(torch.randn(width, width) / width)

    def forward(self, x):
        return self.square(torch.mm(self.square(x), self.w)).sum()


def show(title, module):
    print(f"\n{title}\n\n{'opcode':14} {'name':13} {'target':27} args\n{'-' * 80}")
    for node in module.graph.nodes:
        is_operator = hasattr(node.target, "namespace")
        target = node.target if is_operator else getattr(node.target, "__name__", node.target)
        print(f"{node.op:14} {node.name:13} {target!s:27} {node.args}")


def calls(module):
    return [node.target.__name__ for node in module.graph.nodes if node.op == "call_function"]


torch.manual_seed(0)
x = torch.randn(2, 1024)

# 1. torch.fx.wrap keeps a function whole, but only for torch.fx.


@fx.wrap
def foo(x):
    return x * x


traced = fx.symbolic_trace(Model(lambda x: foo(x)))
show("torch.fx.wrap under torch.fx: foo is one node", traced)
assert calls(traced).count("foo") == 2

# AOTAutograd runs the graph to see its ATen operators, and foo is just Python to it.
graphs = fxkit.aot_graphs(traced, (x,))
show("torch.fx.wrap under AOTAutograd: foo has dissolved into aten.mul", graphs.forward)
assert calls(graphs.forward) == ["mul.Tensor", "mm.default", "mul.Tensor", "sum.default"]

# 2. fxkit.wrap makes the function a box. This body is NumPy, which PyTorch cannot see into, so
# fxkit learns the shape of its result by calling it. NumPy also cuts autograd, so the gradient
# has to be given. A body written in PyTorch would need nothing but the decorator.


@fxkit.wrap(name="mylib::bar")
def bar(x):
    return torch.from_numpy(np.square(x.detach().numpy()))


@bar.register_backward
def _(grad, x):
    return 2 * grad * x


model = Model(bar)
graphs = fxkit.aot_graphs(model, (x,))
show("fxkit.wrap, forward", graphs.forward)
show("fxkit.wrap, backward", graphs.backward)
assert calls(graphs.forward) == ["bar.default", "mm.default", "bar.default", "sum.default"]
# The first bar needs no backward, because x needs no gradient.
assert calls(graphs.backward).count("bar_backward.default") == 1

# 3. step() runs those two graphs. Compare it with plain PyTorch.

loss, gradients = graphs.step(x)
expected = (x.square() @ model.w).square().sum()
torch.testing.assert_close(loss, expected)
torch.testing.assert_close(gradients["w"], torch.autograd.grad(expected, model.w)[0])
print("\nThe loss and the gradient equal plain PyTorch's.")
