"""A SciPy function inside a compiled training loop.

PyTorch has no Bessel function of a real order, and Dynamo would break its graph at SciPy's. As a
box, it is one node of one graph, at any batch size. It needs SciPy and a C++ compiler.
"""

import scipy.special
import torch
from torch import nn

import fxkit


@fxkit.wrap(name="special::bessel_j")
def bessel_j(x, order: float):
    return torch.from_numpy(scipy.special.jv(order, x.detach().numpy())).to(x.dtype)


# The backward may use SciPy too, or as here the box itself. It gets the arguments of the body,
# and returns a gradient for each tensor among them.
@bessel_j.register_backward
def _(grad, x, order: float):
    return grad * (bessel_j(x, order - 1) - bessel_j(x, order + 1)) / 2


class Wave(nn.Module):
    def __init__(self, amplitude, frequency):
        super().__init__()
        self.amplitude = nn.Parameter(torch.tensor(amplitude))
        self.frequency = nn.Parameter(torch.tensor(frequency))

    def forward(self, radius):
        return self.amplitude * bessel_j(self.frequency * radius, 1.5)


def loss_of(model, radius, measured):
    return (model(radius) - measured).square().mean()


# A hand-written backward is worth a numerical check.
point = torch.linspace(0.5, 5, 4, dtype=torch.float64, requires_grad=True)
assert torch.autograd.gradcheck(bessel_j, (point, 1.5))

torch.manual_seed(0)
truth, model = Wave(2.0, 1.3).requires_grad_(False), Wave(1.0, 1.0)

radius = torch.rand(8) + 0.1
graphs = fxkit.aot_graphs(nn.Sequential(model, nn.Unflatten(0, (1, 8)), nn.AvgPool1d(8)), (radius,))
graphs.forward.graph.print_tabular()

# The shape of the result is learned from a few calls at capture, as a formula of the batch size,
# and checked on every call. So one compilation serves all these batches.
compiled = torch.compile(loss_of, fullgraph=True, dynamic=True)
optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
for step in range(300):
    radius = torch.rand(32 + step % 5) * 5 + 0.1
    with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
        loss = compiled(model, radius, truth(radius))
    torch.testing.assert_close(loss, loss_of(model, radius, truth(radius)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

amplitude, frequency = model.amplitude.item(), model.frequency.item()
print(f"\namplitude {amplitude:.3f} (true: 2), frequency {frequency:.3f} (true: 1.3)")
torch.testing.assert_close(model.state_dict(), truth.state_dict(), rtol=0.01, atol=0)
