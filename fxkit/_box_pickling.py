"""Pickle a box so that another process finds its own box, or makes an equal one."""

from __future__ import annotations

import contextvars
import functools
import importlib
import io
import itertools
import pickle
import sys
import uuid
import weakref
from typing import Any

from fxkit._errors import FxkitError
from fxkit._ops.functions import code_text, surroundings
from fxkit._ops.plan import digest
from fxkit._ops.tree import ATOMS

_PROCESS = uuid.uuid4().hex
_may_import = contextvars.ContextVar("may_import", default=True)
_serials = itertools.count()
#: Every box of this process, oldest first.
_boxes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember(box: Any) -> None:
    box.serial = next(_serials)
    _boxes[box.serial] = box


def reduce(box: Any) -> str | tuple[Any, ...]:
    parts = box.__qualname__.split(".")
    module: Any = sys.modules.get(box.__module__)
    if functools.reduce(lambda owner, name: getattr(owner, name, None), parts, module) is box:
        return str(box.__qualname__)
    registered = box.backward, box.fake, box.onnx, box.kernels
    try:
        recipe = pickle.dumps((box.recipe, box.options, registered))
    except (pickle.PicklingError, AttributeError, TypeError):  # It has a lambda or a local class.
        recipe = None
    owner = getattr(box.target, "__module__", None) or "torch"
    return find_box, (box.name, (_PROCESS, box.serial), owner, _fingerprint(box), recipe)


def find_box(
    name: str, origin: tuple[str, int], owner: str, fingerprint: str | None, recipe: bytes | None
) -> Any:
    """The very box, else the latest of its name that this process has made, else a new one."""
    if origin[0] == _PROCESS and (box := _boxes.get(origin[1])):
        return box
    _require(owner)
    alike = [box for box in _boxes.values() if (box.name, _fingerprint(box)) == (name, fingerprint)]
    if alike and (recipe is None or fingerprint is None or alike[-1].is_mark):
        return alike[-1]
    if recipe is None:
        raise FxkitError(
            f"Box {name} is made of local functions or classes, so it cannot be rebuilt from a "
            "file. Create it before loading, as the program that saved it did."
        )
    (make, *arguments), options, registered = _Unpickler(io.BytesIO(recipe)).load()
    box = make(*arguments, options)
    box.backward, box.fake, box.onnx, box.kernels = registered
    box.is_bare = not (box.backward or box.onnx or box.kernels)
    return box


def _fingerprint(box: Any) -> str | None:
    """Tells apart boxes with one derived name, such as two lambdas of one module."""
    if box.options.get("name") is not None:
        return None
    if not hasattr(box.body, "__code__") or "<" not in box.__qualname__ or box.is_module:
        return type(box.body).__name__ + getattr(box.body, "__name__", "")
    cells = [value for key, value in surroundings(box.body) if isinstance(key, int)]
    return digest(code_text(box.body.__code__), [v for v in cells if type(v) in ATOMS])


def load_without_importing(data: bytes) -> Any:
    """Unpickle what comes from fxkit, PyTorch and modules that are already imported."""
    token = _may_import.set(False)
    try:
        return _Unpickler(io.BytesIO(data)).load()
    finally:
        _may_import.reset(token)


def _require(module: str) -> None:
    is_ours = module.partition(".")[0] in ("fxkit", "torch")
    if module not in sys.modules and not is_ours and not _may_import.get():
        raise FxkitError(
            f"The file needs a box or class from the module {module!r}, and loading imports "
            f"nothing. Run `import {module}` first."
        )
    if module not in sys.modules:
        importlib.import_module(module)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        _require(module)
        try:
            return super().find_class(module, name)
        except AttributeError:
            raise FxkitError(
                f"The file needs {name} from the module {module!r}, which has no such name. "
                "Define it as the program that saved the file did."
            ) from None
