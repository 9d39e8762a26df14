"""What users have stored keeps opening, and operators keep their names."""

import dataclasses
import gc
import pickle
import pickletools
import re
import shutil
import sys
from pathlib import Path

import pytest
from common import python
from expecttest import assert_expected_inline

import fxkit
from fxkit._boxes import pickling
from fxkit._boxes.pickling import portable_text
from fxkit._files.archive import FORMAT_VERSION
from fxkit._state.functions import global_names
from fxkit._stored import STORED_NAMES

STORED = Path(__file__).parent / "stored"
SCALE = 2
VERSIONS = range(1, FORMAT_VERSION + 1)
OPEN_EVERY_NAME = """
import json, pathlib, pickle, sys

folder = pathlib.Path(FOLDER, "every_name")
pickle.loads((folder / "modes.pickle").read_bytes())  # Plain pickle imports fxkit by itself.

import every_name, fxkit, torch
from stored_models import example, filled
from torch.testing import assert_close

def two_steps(model):
    results = []
    for x in example(), example().repeat(2, 1):
        y = model(x.requires_grad_())
        results += [y, torch.autograd.grad(y, x, x)]
    return results, model.state_dict()

schemas = json.loads((folder / "schemas.json").read_text())
for name, case in every_name.CASES.items():
    if case.since > VERSION:
        continue
    stored, model = pickle.loads((folder / f"{name}.pickle").read_bytes()), filled(case.make())
    if name == "stitch":
        assert_close(stored.module(example()), model(example()))
        continue
    assert_close(two_steps(stored), two_steps(model), msg=lambda text: f"{name}: {text}")
    if name in schemas and (name != "unstable" or VERSION > 1):
        operators = [node.target for node in stored.graph.nodes if fxkit.box_of(node)]
        assert [str(operator._schema) for operator in operators] == schemas[name]

rebind, operator, report, *rest = pickle.loads((folder / "others.pickle").read_bytes())
assert_close(operator(example()), example().sin().sin())
assert report == every_name.others()[2] and rebind is every_name.others()[0]
assert list(map(type, rest)) == list(map(type, every_name.others()[3:]))

if VERSION > 1:
    scaled, turned = pickle.loads((folder / "operators.pickle").read_bytes())
    assert_close(scaled(example(), every_name.WEIGHT), example() * every_name.WEIGHT)
    assert_close(turned(example()), example().cos())

if VERSION > 2:
    heat, joint = pickle.loads((folder / "since_3.pickle").read_bytes())
    assert_close(heat(example(), torch.tensor(4.0, dtype=torch.float64)), example() / 4)
    assert_close(joint(example()), (example().sin().sum(), example().cos()))
"""


def run_beside_the_models(folder, code):
    for source in STORED.glob("*.py"):
        shutil.copy(source, folder)
    return python(folder, code)


@pytest.mark.parametrize("version", VERSIONS)
def test_pickles_with_every_stored_name_open(version, tmp_path):
    folder = STORED / f"format_{version}"
    run_beside_the_models(
        tmp_path, f"FOLDER, VERSION = {str(folder)!r}, {version}{OPEN_EVERY_NAME}"
    )


def test_new_pickles_open_under_another_hash_seed_and_name_lasting_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "3")
    run_beside_the_models(tmp_path, "import every_name; every_name.write('new')")
    monkeypatch.setenv("PYTHONHASHSEED", "4")
    run_beside_the_models(tmp_path, f"FOLDER, VERSION = 'new', {FORMAT_VERSION}{OPEN_EVERY_NAME}")
    modules = {word for word in words_in(tmp_path / "new") if word.startswith("fxkit._")}
    assert modules <= {module for module, _ in STORED_NAMES.values()}
    written, latest = (
        (folder / "every_name/schemas.json").read_text()
        for folder in (tmp_path / "new", STORED / f"format_{FORMAT_VERSION}")
    )
    assert written == latest


def test_a_fingerprint_is_the_same_on_every_python():
    def local(x, sizes):
        while x.sum() > 1.5 and x.ndim in {1, 2}:
            x /= -2
        return [x[:, :size].sum(dim=0) @ ~SCALE for size in sizes], lambda y: f"{y} of 'b'"

    words = {"sum", "ndim", "SCALE", "'dim'", repr(" of 'b'"), "/", ">", "@"}
    words |= {repr(number) for number in (-2, 0, 1, 1.5, 2)}
    assert portable_text(local.__code__) == repr(sorted({*words, "UNARY_INVERT"}))
    texts = [portable_text(f.__code__) for f in (lambda x: x * 2, lambda x: x + 2, lambda x: x * 3)]
    assert len(set(texts)) == 3


def test_globals_come_in_the_same_order_on_every_python():
    def body(x):
        return [SCALE * row for row in STORED], VERSIONS

    assert global_names(body.__code__) == ("STORED", "VERSIONS", "SCALE")


def test_the_wrong_box_of_a_factory_is_not_taken_for_a_saved_one(monkeypatch):
    def scaled(factor):
        return fxkit.wrap(lambda x: x * factor)

    for python_that_saved in sys.implementation.cache_tag, "another":
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(pickling, "_PROCESS", "another")
            elsewhere.setattr(sys.implementation, "cache_tag", python_that_saved)
            data = pickle.dumps(scaled(len(python_that_saved)))
        gc.collect()
        wrong = scaled(-1)
        with pytest.raises(fxkit.FxkitError, match="Create it"):
            pickle.loads(data)
        right = scaled(len(python_that_saved))
        assert pickle.loads(data) is right is not wrong


def words_in(folder):
    """The dotted names in the strings of all pickles, and of the pickles inside those."""
    pending = [path.read_bytes() for path in folder.rglob("*.pickle")]
    for data in pending:
        for _, value, _ in pickletools.genops(data):
            if isinstance(value, bytes) and value.startswith(pickle.PROTO) and b"fxkit" in value:
                pending.append(value)
            elif isinstance(value, str):
                yield from re.findall(r"(?:^|from |import |c)?\b([\w.]+)(?=$| import|\n| )", value)


def test_the_stored_files_use_every_stored_name():
    words = {word for version in VERSIONS for word in words_in(STORED / f"format_{version}")}
    assert STORED_NAMES.keys() - words == set()


def test_the_fields_of_stored_classes_are_as_recorded():
    """Files hold attributes by name. A field may be added at the end, with a default."""
    lines = []
    for name, (module, _) in sorted(STORED_NAMES.items()):
        kind = pickle.loads(f"c{module}\n{name}\n.".encode())
        assert (kind.__module__, kind.__qualname__) == (module, name)
        if dataclasses.is_dataclass(kind):
            lines.append(f"{name}: {' '.join(field.name for field in dataclasses.fields(kind))}")
        elif hasattr(kind, "_fields"):
            lines.append(f"{name}: {' '.join(kind._fields)}")
    assert_expected_inline(
        "\n".join(map(str.rstrip, lines)),
        """\
Apply: kind
AsSubclass: kind tensor
AuditReport: rows
AuditRow: box stage status detail
Body:
Changing: result updates
Collection: kind items attributes index
Container: kind children where index
Dictionary: kind keys children where index
Form: args kwargs module callee kinds names is_state is_natural default_device has_opened_objects tensor_attributes
GradientPlan: forward style outputs inputs given wants_output omitted halves
Item: tensor
Leaf: kind sizes dtype device order view is_disguised reach wrapper
Link: producer output consumer input
LiveModule: original parameters children
Made: make args kwargs
Method: name
ObjectSketch: kind
Output: kind order is_returned is_disguised flag
Piece: module compiled reason filename lineno inputs outputs
Plan: signature result outputs written purity draws autocast is_ordered is_composite epoch mutated is_opaque attention enables_grad twins
Rebound: function values
Record: kind names children where index
Registered: kind context children where index
Replica: kind parameters buffers children settings derived where
SameModule: index
SameObject: index
Slot: index
Stitched: pieces links module inputs outputs _examples _aliased_at
TensorSketch: shape stride dtype device requires_grad
TreeSketch: tree leaves
Update: index items assigned deleted
Withheld: index where
_NodeName: name""",  # noqa: E501
    )
