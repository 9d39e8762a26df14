"""The package is laid out as docs/architecture.md says.

Imports inside functions and under ``TYPE_CHECKING`` count, since a reader must follow them too.
"""

import ast
import collections
import graphlib
import re
import sys
from pathlib import Path

import fxkit

ROOT = Path(__file__).parents[1]
PACKAGE = Path(fxkit.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}
#: The statements of each layer, rounded up. Raise one only by choice.
MOST_STATEMENTS = {
    "_aot": 350,
    "_backend": 250,
    "_boxes": 825,
    "_compat": 1975,
    "_errors": 75,
    "_export": 350,
    "_files": 125,
    "_graph": 725,
    "_inspect": 725,
    "_late_bound": 25,
    "_lowering": 1275,
    "_onnx": 850,
    "_operators": 4025,
    "_patch": 425,
    "_recognize": 2100,
    "_recording": 1825,
    "_state": 1350,
    "_stitch": 250,
    "_stored": 50,
    "_tracers": 4175,
}


def imported_by(module):
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            members = (f"{node.module}.{alias.name}" for alias in node.names)
            is_ours = node.module.startswith("fxkit")
            yield from (name if name in MODULES or not is_ours else node.module for name in members)


IMPORTS = {module: set(imported_by(module)) for module in MODULES}


def layer_of(module):
    return module.split(".")[1]


def test_imports_have_no_cycle():
    order = graphlib.TopologicalSorter({name: used - {name} for name, used in IMPORTS.items()})
    assert set(order.static_order()) >= MODULES.keys()


def test_each_layer_imports_only_from_those_before_it():
    table = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("\n## ")[0]
    cells = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    entries = [entry for cell in cells for entry in cell.split(",")]
    layers = {name: at for at, entry in enumerate(entries) for name in re.findall(r"`(\w+)", entry)}
    inner = MODULES.keys() - {"fxkit"}
    assert set(layers) == set(map(layer_of, inner))
    upward = [
        (module, name)
        for module in inner
        for name in IMPORTS[module] & inner
        if layers[layer_of(name)] > layers[layer_of(module)]
    ]
    assert not upward


def is_a_statement(node):
    """Imports and docstrings are free."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    is_import = isinstance(node, ast.Import | ast.ImportFrom)
    return isinstance(node, ast.stmt) and not is_text and not is_import


def test_no_layer_grows_unnoticed():
    sizes = collections.Counter()
    for module in MODULES.keys() - {"fxkit"}:
        assert len(MODULES[module].relative_to(PACKAGE).parts) <= 2, module
        nodes = ast.walk(ast.parse(MODULES[module].read_text()))
        sizes[layer_of(module)] += sum(map(is_a_statement, nodes))
    assert not sizes - collections.Counter(MOST_STATEMENTS)


def test_no_stored_path_hides_a_module():
    assert all(hasattr(sys.modules[name], "__file__") for name in MODULES.keys() & sys.modules)


def test_private_parts_of_pytorch_are_imported_in_one_place():
    private = [
        (module, name)
        for module, names in IMPORTS.items()
        for name in names
        if name.startswith("torch.") and "._" in name and not module.startswith("fxkit._compat")
    ]
    assert not private
