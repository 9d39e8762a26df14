"""How Dynamo's graphs link: a chain, then a diamond."""

import torch
from tabulate import tabulate
from torch import nn
from torch.utils.checkpoint import CheckpointFunction

import fxkit


# Dynamo cannot put a print into a graph, so it ends one graph there and begins another.
class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(32, 64)

    def forward(self, x):
        x = self.linear(x)
        print(f"largest activation: {x.max():.2f}")
        return nn.functional.gelu(x)


# A backend of torch.compile is handed such graphs one by one, with no word on how they connect.
# stitch runs the model once and follows every value from graph to graph.
mlp = MLP()
stitched = fxkit.stitch(mlp, (torch.randn(8, 32),))
print(stitched, end="\n\n")

# Each piece is a GraphModule. As in Dynamo's own graphs, parameters are among its arguments.
for piece in stitched.pieces:
    piece.module.graph.print_tabular()
    print()

# A link says which result of one piece is which argument of another.
print(tabulate(stitched.links, headers="keys"), end="\n\n")

# stitched.module calls the pieces in order. The print is part of it, and shows this call's value.
x = torch.randn(8, 32)
torch.testing.assert_close(stitched.module(x), mlp(x))

# Dynamo fixed the sizes of the example, so other sizes raise rather than give a wrong answer.
try:
    stitched.module(torch.randn(3, 32))
except fxkit.GuardError as error:
    print(f"\n{error}\n")
else:
    raise AssertionError("the size was not guarded")


# Graphs need not form a chain. Dynamo breaks at each of these two checkpoints, and both of them
# read from the first graph and feed the last.
class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(10, 12)

    def forward(self, x):
        return nn.functional.gelu(self.linear(x))


class TwoBranches(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(10, 10), nn.Linear(24, 20)
        self.left, self.right = Block(), Block()

    def forward(self, x):
        x = self.embed(x)
        a = CheckpointFunction.apply(self.left, False, x)
        b = CheckpointFunction.apply(self.right, False, x)
        return self.head(torch.cat([a, b], dim=-1))


model = TwoBranches()
stitched = fxkit.stitch(model, (torch.randn(16, 10),))
print(stitched, end="\n\n")
print(tabulate(stitched.links, headers="keys"))
pairs = {(link.producer, link.consumer) for link in stitched.links}
assert pairs == {(0, 1), (0, 2), (1, 3), (2, 3)}


# The module shares the model's parameters, and its checkpoints are still checkpoints. It trains.
def gradients(function, x):
    model.zero_grad()
    function(x).square().mean().backward()
    return [parameter.grad for parameter in model.parameters()]


x = torch.randn(16, 10)
torch.testing.assert_close(gradients(stitched.module, x), gradients(model, x))
print("\nThe stitched module has the model's gradients.")
