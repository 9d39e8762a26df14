"""Pickle a box so that another process finds its own box, or makes an equal one."""

from __future__ import annotations

import contextvars
import functools
import importlib
import io
import itertools
import pickle
import sys
import types
import uuid
import weakref
from typing import Any

from fxkit._boxes.ops.flatten.tree import ATOMS, Constant, is_immutable
from fxkit._boxes.ops.plan import digest
from fxkit._errors import FxkitError
from fxkit._objects.functions import code_text, surroundings
from fxkit._stored import stored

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
    fingerprint, outline = _fingerprint(box), digest(_outline(box.body))
    twins = _with_outline(_alike(box.name, fingerprint), outline)
    origin = _PROCESS, box.serial, outline, sum(one.serial > box.serial for one in twins)
    return find_box, (box.name, origin, owner, fingerprint, recipe)


@stored("find_box")
def find_box(
    name: str, origin: tuple[Any, ...], owner: str, fingerprint: str | None, recipe: bytes | None
) -> Any:
    """The very box, else the latest like it that this process has made, else a new one.

    ``origin`` is the process and the box's serial number there. Except in older files, its outline
    and the number of later boxes with that outline follow.
    """
    if origin[0] == _PROCESS and (box := _boxes.get(origin[1])):
        return box
    _require(owner)
    alike = _alike(name, fingerprint)
    if alike and (recipe is None or fingerprint is None or alike[-1].is_mark):
        return alike[-1] if fingerprint is None or not origin[2:] else _closest(alike, *origin[2:])
    if recipe is None:
        raise FxkitError(
            f"Box {name} is made of local functions or classes, so it cannot be rebuilt from a "
            "file. Create it before loading, as the program that saved it did."
        )
    (make, *arguments), options, registered = _Unpickler(io.BytesIO(recipe)).load()
    box = make(*arguments, options)
    box.name = name  # Its class or function may have another path by now.
    box.backward, box.fake, box.onnx, box.kernels = registered
    box.is_bare = not (box.backward or box.onnx or box.kernels)
    return box


def _alike(name: str, fingerprint: str | None) -> list[Any]:
    return [box for box in _boxes.values() if box.name == name and _fingerprint(box) == fingerprint]


def _with_outline(boxes: list[Any], outline: str) -> list[Any]:
    return [box for box in boxes if digest(_outline(box.body)) == outline]


def _closest(boxes: list[Any], outline: str, later: int) -> Any:
    """One function may make several boxes. They differ in their closures, or in their turn."""
    twins = _with_outline(boxes, outline)
    if not twins and len({digest(_outline(box.body)) for box in boxes}) > 1:
        raise FxkitError(
            f"There are several boxes {boxes[0].name}, and none is like the one that was saved. "
            "Create it as the program that saved it did, or give each box a name= of its own."
        )
    twins = twins or boxes
    return twins[-1 - later] if later < len(twins) and not twins[-1].is_mark else twins[-1]


def _outline(value: Any, depth: int = 4) -> Any:
    """What a callable is made of, without the state that changes from run to run."""
    if depth and isinstance(value, types.FunctionType):
        cells = [held for key, held in surroundings(value) if isinstance(key, int)]
        parts = *cells, value.__defaults__, *(value.__kwdefaults__ or {}).values()
        return code_text(value.__code__), _outline(parts, depth - 1)
    if depth and isinstance(value, functools.partial):
        return _outline((value.func, value.args, *value.keywords.items()), depth - 1)
    if type(value) is tuple:
        return [_outline(part, depth) for part in value]
    return repr(Constant(value if is_immutable(value) else type(value)))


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
