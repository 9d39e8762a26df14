"""Draw the README's picture: python docs/training_graphs.py [file]"""

import sys
from pathlib import Path

import torch
from torch import nn

import fxkit


@fxkit.wrap(recompute=True)
def rms_norm(x, weight):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(16))
        self.weight = nn.Parameter(torch.randn(16, 4))

    def forward(self, x):
        return (rms_norm(x, self.scale) @ self.weight).tanh().sum()


if __name__ == "__main__":
    path = sys.argv[1] if len(sys.argv) > 1 else Path(__file__).with_suffix(".svg")
    fxkit.draw(fxkit.aot_graphs(Model(), (torch.randn(8, 16),)), path)
