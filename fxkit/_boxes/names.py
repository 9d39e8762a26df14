"""The operator name of a box. It is part of every saved file, so these rules never change."""

from __future__ import annotations

import functools
import keyword
import re
from typing import Any

import torch

from fxkit._boxes.ops.operator import OPERATORS
from fxkit._compat.dispatch import is_defined
from fxkit._errors import FxkitError

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_TAKEN_NAMESPACES = ("aten", "prim", "prims", "higher_order", "inductor", "onnx", "fxkit_runtime")


def named_thing(target: Any) -> Any:
    """The function or class that gives a callable its name."""
    while isinstance(target, functools.partial):
        target = target.func
    return target if isinstance(getattr(target, "__name__", None), str) else type(target)


def derived_name(target: Any) -> str:
    """``fxkit_<module and outer names>::<own name>``."""
    named = named_thing(target)
    outer = getattr(named, "__qualname__", "").rpartition(".")[0].replace("<locals>", "")
    words = re.findall(r"[A-Za-z0-9]+", f"{getattr(named, '__module__', None) or ''} {outer}")
    short = "anonymous" if named.__name__ == "<lambda>" else named.__name__
    short = re.sub(r"^__+|__+$", "", re.sub(r"[^A-Za-z0-9_]", "_", short))
    if not _is_legal(short):
        short = f"op_{short}"
    namespace = "_".join(["fxkit", *words])
    if namespace in _TAKEN_NAMESPACES:
        namespace += "_"
    return f"{namespace}::{short}"


def checked_name(name: object) -> str:
    """A ``name=`` option, if an operator can have it and no other library's does."""
    namespace, _, short = name.partition("::") if isinstance(name, str) else ("", "", "")
    if not (_is_legal(namespace) and _is_legal(short)) or hasattr(type(torch.ops), namespace):
        raise FxkitError(
            f"{name!r} is no operator name. Write it as 'namespace::name', such as 'mylib::gelu', "
            "with two Python identifiers of ASCII letters, digits and underscores."
        )
    if namespace in _TAKEN_NAMESPACES:
        raise FxkitError(
            f"The namespace of {name!r} is taken. Use your own, as in 'mylib::{short}'."
        )
    for operator in short, f"{short}_backward":
        if not is_defined(f"{namespace}::{operator}", "default"):
            continue
        if getattr(getattr(torch.ops, namespace), operator).default not in OPERATORS:
            raise FxkitError(
                f"Another library defines the operator {namespace}::{operator}. "
                "Choose another name."
            )
    return f"{name}"


def _is_legal(word: str) -> bool:
    # An operator namespace has the attributes ``name`` and ``_dir`` of its own.
    reserved = keyword.iskeyword(word) or word in ("name", "_dir", "NoneType", "Ellipsis")
    return bool(_IDENTIFIER.fullmatch(word)) and not reserved and not word.startswith("__")
