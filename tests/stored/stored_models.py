"""The models in the stored files. The files name what is here, so it must stay as it is.

In this folder, with the oldest supported torch, this writes the files of a new format version:

    python -c "import stored_models; stored_models.write('format_4')"
"""

import io
import pickle
from pathlib import Path

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxkit


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.factor, self.linear, self.norm = factor, nn.Linear(4, 4), nn.BatchNorm1d(4)

    def forward(self, x):
        return self.norm(self.linear(x)) * self.factor


@fxkit.wrap
class Marked(Block):
    pass


def theirs(x):
    return x.sin()


double, triple = (fxkit.wrap(lambda x: x * 2), fxkit.wrap(lambda x: x * 3))
rounded = fxkit.wrap(lambda x: x.round(), name="stored::rounded")
rounded.register_backward(lambda grad, x: grad)


@fxkit.wrap(recompute=True)
def halves(parts, *, scale=2.0):
    return {"low": parts[0][:, :2] * scale, "high": parts[1][:, 2:]}


class Boxes(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(2.0), Block(3.0), Marked(0.5))

    def forward(self, x):
        parts = halves([x, rounded(triple(theirs(double(self.blocks(x)))))], scale=3.0)
        return torch.cat([parts["low"], parts["high"]], 1)


class Paths(Block):
    def forward(self, x):
        assert x.sum() < 100, "too large"
        with torch.no_grad():
            scale = x.abs().max()
        x = checkpoint(self.linear, x, use_reentrant=False)
        x += scale / len(x)
        print("rows:", len(x))
        return self.norm(x) if scale > 2 else double(x)


class Breaks(Block):
    def forward(self, x):
        hidden = self.linear(x)
        print("rows:", len(x))
        return double(hidden) / x.max().item()


class Loss(Boxes):
    def forward(self, x):
        return super().forward(x).square().sum()


def example():
    return torch.arange(12.0).view(3, 4).cos()


def filled(model):
    """Weights that do not depend on a random generator, which may change between releases."""
    with torch.no_grad():
        for index, parameter in enumerate(model.parameters()):
            parameter.copy_(torch.arange(parameter.numel()).add(index).sin().view_as(parameter))
    return model


MODELS = {
    "wrapped.pt2": lambda: filled(Boxes()),
    "lowered.pt2": lambda: filled(Boxes()),
    "lowered.pt": lambda: filled(Boxes()),
    "traced.pickle": lambda: filled(Paths(1.0)),
    "stitched.pickle": lambda: filled(Breaks(1.0)),
}


def write(folder):
    folder, x = Path(folder), example()
    folder.mkdir(exist_ok=True)

    def exported(module):
        program = torch.export.export(module, (x,))
        without_sources(program.graph_module)
        return program

    with fxkit.Registry(Block, theirs):
        fxkit.save(exported(filled(Boxes())), folder / "wrapped.pt2")
    lowered = fxkit.lower(fxkit.trace(filled(Boxes()), (x,), leaves=Block, wrap=theirs))
    fxkit.save(exported(lowered), folder / "lowered.pt2")
    torch.save(without_sources(lowered), buffer := io.BytesIO())
    (folder / "lowered.pt").write_bytes(buffer.getvalue())

    graphs = fxkit.aot_graphs(filled(Loss()), (x,))
    pickled = {
        "traced": fxkit.trace(
            filled(Paths(1.0)), (x,), more_examples=[((3 * x,), {})], tags={"dense": nn.Linear}
        ),
        "stitched": fxkit.stitch(filled(Breaks(1.0)), (x,)).module,
        "forward": graphs.forward,
        "backward": graphs.backward,
    }
    for name, module in pickled.items():
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(without_sources(module)))


def without_sources(module):
    """Stack traces would put the writer's folders into the files."""
    for part in module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    return module
