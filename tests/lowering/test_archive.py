import io
import json
import pickle
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from common import Calls, python
from torch import nn
from torch.testing import assert_close

import fxkit
from fxkit._files.archive import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"
CHECK = """
import pickle, pathlib, sys, fxkit, pytest, torch, stored_models
from torch.testing import assert_close

def opened(name):
    path = pathlib.Path(FOLDER, name)
    if name.endswith(".pt2"):
        return fxkit.load(path).module()
    if name.endswith(".pt"):
        return torch.load(path, weights_only=False)
    return pickle.loads(path.read_bytes())

def step(model, x):
    y = model(x := x.clone().requires_grad_())
    return y, torch.autograd.grad(y, x, x), model.state_dict()

# Another box takes the overload name that the files use for ``double``.
x = stored_models.example()
torch.compile(stored_models.triple, backend="eager")(x)
for name, make in stored_models.MODELS.items():
    module, model = opened(name), make()
    for given in x, 3 * x:
        assert_close(step(module, given), step(model, given))
    if isinstance(model, stored_models.Boxes):
        assert sum(fxkit.box_of(node) is not None for node in module.graph.nodes) == 8

traced = opened("traced.pickle")
with pytest.raises(AssertionError, match="too large"):
    traced(x + 100)
with pytest.raises(fxkit.GuardError):
    traced(None)

model = stored_models.filled(stored_models.Loss())
graphs = fxkit.aot_graphs(model, (x,))
expected = graphs.step(x)
graphs.forward, graphs.backward = opened("forward.pickle"), opened("backward.pickle")
assert_close(graphs.step(x), expected)
"""


def check(folder, scratch):
    shutil.copy(STORED / "stored_models.py", scratch)
    python(scratch, f"FOLDER = {str(folder)!r}{CHECK}")


def test_programs_and_graphs_open_in_a_new_process(tmp_path):
    shutil.copy(STORED / "stored_models.py", tmp_path)
    python(tmp_path, "import stored_models; stored_models.write('new')")
    check("new", tmp_path)


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_files_of_every_format_version_open(version, tmp_path):
    check(STORED / f"format_{version}", tmp_path)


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


def test_what_is_no_open_binary_file_is_explained(saved):
    program, closed = fxkit.load(saved), io.BytesIO()
    closed.close()
    with open(saved) as text, open(saved, "rb") as reading, open(saved, "ab") as writing:
        for file in text, reading, closed, io.StringIO(), None, 3:
            with pytest.raises(fxkit.FxkitError, match="mode 'wb'"):
                fxkit.save(program, file)
        for file in text, writing, closed, io.StringIO(), None, b"model.pt2":
            with pytest.raises(fxkit.FxkitError, match="mode 'rb'"):
                fxkit.load(file)


def test_a_write_that_fails_raises(saved):
    class Full(io.BytesIO):
        def write(self, data):
            raise OSError("No space left on device")

    with pytest.raises(OSError, match="No space"):
        fxkit.save(fxkit.load(saved), Full())


@pytest.mark.parametrize("kind", [int, float, bool])
def test_a_box_that_returns_a_number_is_saved(kind):
    alone = fxkit.wrap(lambda x: kind(x.sum()))
    beside = fxkit.wrap(lambda x: (x + 1, kind(x.sum())))

    def model(x):
        y, number = beside(x)
        return y * torch.scalar_tensor(number) + torch.scalar_tensor(alone(y))

    fxkit.save(torch.export.export(Calls(model), (torch.randn(3),)), file := io.BytesIO())
    file.seek(0)
    assert_close(fxkit.load(file).module()(torch.ones(3)), model(torch.ones(3)))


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


def test_a_llama_with_tied_weights_and_boxed_layers_trains_after_loading(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=9, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False, **sizes
    )
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(9, (2, 5))
    with fxkit.Registry(type(model.model.layers[0])):
        fxkit.save(torch.export.export(model, (ids,)), tmp_path / "llama.pt2")
    gradients = []
    for module in fxkit.load(tmp_path / "llama.pt2").module(), model:
        module(ids).logits.square().sum().backward()
        gradients.append({k: v.grad for k, v in module.named_parameters(remove_duplicate=False)})
    assert_close(*gradients)


def as_a_module(function):
    class Function(nn.Module):
        def forward(self, x):
            return function(x)

    return Function()


wave = as_a_module(torch.sin)


@fxkit.wrap
def waves(x):
    return wave(wave(x))


def test_a_box_that_calls_a_global_of_a_local_class_is_saved(tmp_path):
    x = torch.randn(3)
    fxkit.save(torch.export.export(Calls(waves), (x,)), tmp_path / "waves.pt2")
    assert_close(fxkit.load(tmp_path / "waves.pt2").module()(x), waves(x))
