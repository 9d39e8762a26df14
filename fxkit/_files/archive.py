"""Save and load exported programs together with the definitions of their operators.

A file is PyTorch's own archive with one more entry, ``fxkit.json``::

    {"format_version": 3, "operators": {"mylib.gelu.default": "<a pickled plan>"}, "ties": {}}

Unpickling a plan defines its operator, which must exist before PyTorch's loader meets its name.
"""

from __future__ import annotations

import ast
import base64
import io
import json
import os
import pickle
import re
import shutil
import tempfile
import zipfile
from typing import IO, Any

import torch
from torch import fx
from torch.export import ExportedProgram

from fxkit._compat.exporters import loading_numbers, saving_numbers, unpickling_with
from fxkit._errors import FxkitError, first_line
from fxkit._files import earlier_formats  # noqa: F401  # Its names must exist before a file is read.
from fxkit._files.writing import replacing
from fxkit._graph.module import all_nodes
from fxkit._operators.operator import operator_of
from fxkit._state import unpickling

#: Raise it with every change that an earlier release could not read, and keep reading the old.
FORMAT_VERSION = 3
_RECORD = "fxkit.json"
File = str | os.PathLike[str] | IO[bytes]


def save(program: ExportedProgram, path: File, **options: Any) -> None:
    """``torch.export.save`` for a program with boxes. A failure leaves an earlier file whole.

    The file names each box and holds the settings of each leaf, but no Python code.

    Example:
        >>> model = nn.Sequential(fxkit.wrap(nn.Tanh()))
        >>> fxkit.save(torch.export.export(model, (torch.zeros(1),)), "model.pt2")
        >>> fxkit.load("model.pt2").module()(torch.zeros(1))
        tensor([0.])
    """
    if not isinstance(program, ExportedProgram):
        raise FxkitError(
            f"save takes an ExportedProgram, not a {type(program).__name__}. "
            "Call torch.export.export(model, args) first."
        )
    operators = {str(op): _pickled(op) for op in _operators_in(program.graph_module)}
    ties = _ties(program.state_dict)
    record = json.dumps({"format_version": FORMAT_VERSION, "operators": operators, "ties": ties})
    options["extra_files"] = {**(options.get("extra_files") or {}), _RECORD: record}
    if isinstance(path, str | os.PathLike):
        with replacing(path) as scratch, open(scratch, "wb") as file, saving_numbers():
            torch.export.save(program, file, **options)
        return
    # PyTorch's writer aborts the process if a write fails, so it gets a file that cannot.
    _check_file(path, "save", "writable", "wb")
    with tempfile.TemporaryFile() as scratch_file, saving_numbers():
        torch.export.save(program, scratch_file, **options)
        scratch_file.seek(0)
        shutil.copyfileobj(scratch_file, path)


def load(path: File, **options: Any) -> ExportedProgram:
    """Load a file from :func:`save`, and define its operators from their boxes.

    It imports nothing, so import the modules that define the boxes first. And it calls nothing
    that the file names. The program that it returns does, once you run it.

    Example:
        >>> fxkit.save(torch.export.export(nn.ReLU(), (torch.ones(1),)), "model.pt2")
        >>> fxkit.load("model.pt2").module()(-torch.ones(1))
        tensor([0.])
    """
    if not isinstance(path, str | os.PathLike):
        _check_file(path, "load", "readable", "rb")
        return _load(path, "The file", options)
    if not os.path.isfile(path):
        raise _Missing(f"There is no file {os.fspath(path)!r}.")
    with open(path, "rb") as file:
        return _load(file, repr(os.fspath(path)), options)


class _Missing(FxkitError, FileNotFoundError):
    """Callers may catch it as either."""


def _check_file(file: object, function: str, ability: str, mode: str) -> None:
    """Refuse all but an open, binary file that has this ability."""
    method = "write" if ability == "writable" else "read"
    is_binary = hasattr(file, method) and not hasattr(file, "encoding")
    is_open = not getattr(file, "closed", False) and getattr(file, ability, lambda: True)()
    if not (is_binary and is_open):
        raise FxkitError(
            f"{function} takes a path or a file that is open with mode {mode!r}, not {file!r:.100}."
        )


def _operators_in(module: fx.GraphModule) -> list[Any]:
    """The operators of boxes that are called, or are passed to a higher-order operator."""
    used = [value for node in all_nodes(module) for value in (node.target, *node.args)]
    return list(dict.fromkeys(filter(operator_of, used)))


def _ties(state: dict[str, Any]) -> dict[str, str]:
    """For each later name of a tied weight, its first. PyTorch's loader makes them two."""
    first: dict[int, str] = {}
    pairs = [(name, first.setdefault(id(tensor), name)) for name, tensor in state.items()]
    return {name: original for name, original in pairs if name != original}


def _pickled(op: Any) -> str:
    try:
        data = pickle.dumps(op, protocol=5)
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise FxkitError(
            f"The operator {op} cannot be saved, because its box holds something that cannot be "
            f"pickled: {error}. Define that at the top level of a module, or dissolve the box."
        ) from error
    return base64.b64encode(data).decode()


def _load(file: IO[bytes], label: str, options: dict[str, Any]) -> ExportedProgram:
    start = file.tell()
    try:
        with unpickling.restricted():
            with zipfile.ZipFile(file) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"{damaged} is damaged")
                record = _record(archive, label)
                for name in filter(_is_a_program, archive.namelist()):
                    json.loads(archive.read(name), object_hook=_refuse_code)
                pickles = record["operators"].items()
                ops = {old: unpickling.loads(base64.b64decode(data)) for old, data in pickles}
                renamed = {old: str(op) for old, op in ops.items() if old != str(op)}
                source = _with_names(archive, renamed) if renamed else file
            file.seek(start)
            with loading_numbers(), unpickling_with(unpickling):
                program = torch.export.load(source, **options)
        ties = record["ties"].items()
        program.state_dict.update({name: program.state_dict[first] for name, first in ties})
    except FxkitError:
        raise
    except Exception as error:  # A damaged file can make PyTorch's reader raise anything.
        raise FxkitError(
            f"{label} is truncated, damaged or not from fxkit.save ({first_line(error)}). "
            "Save it again."
        ) from error
    return program


def _is_a_program(entry: str) -> bool:
    return "/models/" in entry or entry.endswith("serialized_exported_program.json")


def _refuse_code(fields: dict[str, Any]) -> dict[str, Any]:
    """Check those strings of a program that PyTorch evaluates, imports or writes into code."""
    for key, text in fields.items():
        if key in ("name", "as_name", "target") and isinstance(text, str):
            if not re.fullmatch(r"[\w.:#]*", text):
                raise ValueError(f"{text!r} is no name")
        elif key == "expr_str" and not all(map(_is_a_formula, ast.walk(ast.parse(text)))):
            raise ValueError(f"{text!r} is no formula")
        elif key in ("in_spec", "out_spec"):
            for module in re.findall(r'(?:fqn|default_factory_module)\\*": *\\*"([\w.]+)', text):
                unpickling.imported(module)
    return fields


def _is_a_formula(part: ast.AST) -> bool:
    """Whether a part of an expression only names SymPy's classes, symbols and numbers."""
    if isinstance(part, ast.Call):
        name = getattr(part.func, "id", "")
        return name[:1].isupper() or name in ("floor", "ceiling")
    if isinstance(part, ast.Constant):
        return bool(re.fullmatch(r"\w+|[\d.e+-]+", str(part.value)))
    kinds = ast.Module, ast.Expr, ast.Name, ast.keyword, ast.Load, ast.UnaryOp, ast.BinOp
    return isinstance(part, (*kinds, ast.unaryop, ast.operator))


def _record(archive: zipfile.ZipFile, label: str) -> dict[str, Any]:
    names = [name for name in archive.namelist() if name.endswith(f"/{_RECORD}")]
    if not names:
        raise FxkitError(
            f"{label} is truncated, or not from fxkit.save. "
            "If torch.export.save wrote it, use torch.export.load."
        )
    record: dict[str, Any] = json.loads(archive.read(names[0]))
    if record["format_version"] > FORMAT_VERSION:
        raise FxkitError(
            f"{label} has format version {record['format_version']}, which is newer than this "
            f"fxkit's {FORMAT_VERSION}. Upgrade fxkit."
        )
    return record


def _with_names(archive: zipfile.ZipFile, renamed: dict[str, str]) -> IO[bytes]:
    """A copy for a process in which other boxes have taken some of the overload names."""
    pattern = re.compile(rf'"torch\.ops\.({"|".join(map(re.escape, renamed))})"')
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as output:
        for name in archive.namelist():
            data = archive.read(name)
            if _is_a_program(name):
                data = pattern.sub(lambda m: f'"torch.ops.{renamed[m[1]]}"', data.decode()).encode()
            output.writestr(name, data)
    copy.seek(0)
    return copy
