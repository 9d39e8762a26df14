"""The package is laid out as docs/architecture.md says."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = [path for path in (ROOT / "fxkit").rglob("*.py") if path != ROOT / "fxkit/__init__.py"]


def part_of(path):
    return path.relative_to(ROOT).parts[1].removesuffix(".py")


def imported_by(statements):
    for node in statements:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_down():
    table = (ROOT / "docs/architecture.md").read_text().split("## ")[1]
    rows = [line.split("|")[1] for line in table.splitlines() if line.startswith("| `")]
    depth = {name: at for at, row in enumerate(rows) for name in re.findall(r"`(\w+)`", row)}
    assert depth.keys() == set(map(part_of, SOURCES))
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imported_by(ast.parse(path.read_text()).body)
        if name.startswith("fxkit.") and depth[name.split(".")[1]] < depth[part_of(path)]
    ]
    assert not upward


def test_private_parts_of_pytorch_are_imported_in_one_place():
    private = [
        (path.name, name)
        for path in SOURCES
        for name in imported_by(ast.walk(ast.parse(path.read_text())))
        if name.startswith("torch.") and "._" in name and part_of(path) != "_torch"
    ]
    assert not private
