import io
import json
import pickle
import zipfile

import pytest
import torch
from common import Calls, python
from torch import nn
from torch.testing import assert_close

import fxkit

LAYERS = """
import fxkit, torch
from torch import nn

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

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.Sequential(Block(2.0), Block(3.0), Marked(0.5))

    def forward(self, x):
        return rounded(triple(theirs(double(self.blocks(x)))))

def step(model):
    x = torch.arange(12.0).view(3, 4).cos().requires_grad_()
    y = model(x)
    return y, torch.autograd.grad(y, x, x), model.state_dict()

def make():
    torch.manual_seed(0)
    return Model()
"""


def test_programs_and_lowered_modules_open_in_a_new_process(tmp_path):
    (tmp_path / "layers.py").write_text(LAYERS)
    python(
        tmp_path,
        """
        import fxkit, torch, layers
        x = torch.ones(3, 4)
        with fxkit.Registry(layers.Block, layers.theirs):
            fxkit.save(torch.export.export(layers.make(), (x,)), "wrapped.pt2")
        traced = fxkit.trace(layers.make(), (x,), leaves=layers.Block, wrap=layers.theirs)
        torch.save(fxkit.lower(traced), "lowered.pt")
        fxkit.save(torch.export.export(fxkit.lower(traced), (x,)), "lowered.pt2")
        """,
    )
    python(
        tmp_path,
        """
        import fxkit, torch, layers
        # Another box takes the overload name that the files use for ``double``.
        torch.compile(layers.triple, backend="eager")(torch.ones(1))
        modules = [fxkit.load(name).module() for name in ("wrapped.pt2", "lowered.pt2")]
        for module in (*modules, torch.load("lowered.pt", weights_only=False)):
            assert sum(fxkit.box_of(node) is not None for node in module.graph.nodes) == 7
            torch.testing.assert_close(layers.step(module), layers.step(layers.make()))
        """,
    )


@pytest.fixture
def saved(tmp_path):
    program = torch.export.export(nn.Sequential(fxkit.wrap(nn.Tanh())), (torch.ones(2),))
    fxkit.save(program, tmp_path / "model.pt2")
    return tmp_path / "model.pt2"


def test_a_buffer_and_extra_files_work_as_in_pytorch(saved):
    buffer, extra = io.BytesIO(), {"note": ""}
    fxkit.save(fxkit.load(saved), buffer, extra_files={"note": "hello"})
    buffer.seek(0)
    assert_close(fxkit.load(buffer, extra_files=extra).module()(torch.zeros(2)), torch.zeros(2))
    assert extra["note"] == "hello"


def test_a_bad_file_is_explained(saved, tmp_path):
    bad = tmp_path / "bad.pt2"

    def newer():
        with zipfile.ZipFile(saved) as source, zipfile.ZipFile(bad, "w") as target:
            for name in source.namelist():
                is_record = name.endswith("fxkit.json")
                target.writestr(
                    name, json.dumps({"format_version": 99}) if is_record else source.read(name)
                )

    for write, message in (
        (lambda: None, "no file"),
        (lambda: bad.write_bytes(saved.read_bytes()[:-100]), "truncated"),
        (lambda: bad.write_bytes(pickle.dumps([1])), "not from fxkit.save"),
        (lambda: torch.save([1], bad), "not from fxkit.save"),
        (newer, "version 99.*Upgrade"),
    ):
        write()
        with pytest.raises(fxkit.FxkitError, match=message):
            fxkit.load(bad)


def test_a_failed_save_leaves_the_old_file_whole(saved, monkeypatch):
    before, program = saved.read_bytes(), fxkit.load(saved)
    box = fxkit.wrap(lambda f, x: f(x))
    unpicklable = torch.export.export(Calls(lambda x: box(lambda y: y + 1, x)), (torch.ones(2),))
    with pytest.raises(fxkit.FxkitError, match="cannot be pickled"):
        fxkit.save(unpicklable, saved)

    def disk_full(program, file, **options):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(torch.export, "save", disk_full)
    with pytest.raises(OSError, match="No space"):
        fxkit.save(program, saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]
