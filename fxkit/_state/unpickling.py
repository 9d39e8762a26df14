"""Unpickle a file without calling what it names.

A pickle is a program: ``os.mkdir, ("x",)`` in it makes a folder. Inside ``restricted()``, a file
may still *refer* to any class or function of a module that is already imported, as it does to the
body of a box. But it may *call* only fxkit's constructors, PyTorch's for tensors, and some of
Python's for plain values. Any other object is made empty and given its attributes, which runs none
of its class's code.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import importlib
import inspect
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from fxkit._errors import FxkitError
from fxkit._state.structure import builtin_base

#: What a file may call, by module. Each only builds a value.
_CONSTRUCTORS = {
    "_codecs": "encode",
    "builtins": "bytearray complex dict frozenset list range set slice tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime timedelta",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "logging": "getLogger",
    "numpy": "dtype ndarray",
    "numpy._core.multiarray": "_reconstruct scalar",
    "numpy._core.numeric": "_frombuffer",
    "pathlib": "Path PosixPath WindowsPath",
    "re": "_compile",
    "torch": "Size device",
    "torch._utils": "_rebuild_meta_tensor_no_storage _rebuild_parameter _rebuild_qtensor "
    "_rebuild_parameter_with_state _rebuild_sparse_tensor _rebuild_tensor _rebuild_tensor_v2 "
    "_rebuild_tensor_v3 _rebuild_wrapper_subclass",
    "torch.fx.immutable_collections": "immutable_dict immutable_list",
    "torch.serialization": "_get_layout",
    "types": "SimpleNamespace",
}
#: The stored functions that call their arguments. A file only refers to them.
_CALLERS = "_call_class_forward", "_call_marked", "call_module", "call_own_forward"
_is_restricted = contextvars.ContextVar("is_restricted", default=False)


@contextlib.contextmanager
def restricted() -> Iterator[None]:
    """Have ``loads`` call nothing that a pickle names, and ``imported`` import nothing."""
    token = _is_restricted.set(True)
    try:
        yield
    finally:
        _is_restricted.reset(token)


def imported(module: str) -> Any:
    """A Python module that a pickle names."""
    is_ours = module.partition(".")[0] in ("fxkit", "torch") and "__main__" not in module
    if module not in sys.modules and not is_ours and _is_restricted.get():
        raise FxkitError(
            f"The file needs a box or class from the module {module!r}, and loading imports "
            f"nothing. Run `import {module}` first."
        )
    return importlib.import_module(module)


def loads(data: bytes) -> Any:
    return load(io.BytesIO(data))


def load(file: Any, **options: Any) -> Any:
    """With ``Unpickler``, this is what ``torch.load`` wants of a ``pickle_module``."""
    return (Unpickler if _is_restricted.get() else pickle.Unpickler)(file, **options).load()


class Unpickler(pickle._Unpickler):
    """Python's unpickler, with a check before each instruction that calls or changes something."""

    stack: list[Any]
    metastack: list[list[Any]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        #: What the file has made itself, by ``id``. It may fill nothing else.
        self._made: dict[int, Any] = {}
        self.dispatch = dict(self.dispatch)  # type: ignore[misc]
        for code in (
            pickle.EMPTY_DICT,
            pickle.EMPTY_LIST,
            pickle.EMPTY_SET,
            pickle.DICT,
            pickle.LIST,
        ):
            self._around(code, lambda: True)
        self._around(pickle.REDUCE, lambda: self._may_call(*self.stack[-2:]))
        self._around(pickle.NEWOBJ, lambda: _may_make(self.stack[-2]))
        self._around(pickle.NEWOBJ_EX, lambda: _may_make(self.stack[-3]))
        self._around(pickle.BUILD, lambda: self._may_fill(self.stack[-2], "__setstate__"))
        self._around(pickle.APPEND, lambda: self._may_fill(self.stack[-2]))
        self._around(pickle.SETITEM, lambda: self._may_fill(self.stack[-3]))
        for code in pickle.APPENDS, pickle.SETITEMS, pickle.ADDITEMS:
            self._around(code, lambda: self._may_fill(self.metastack[-1][-1]))
        for code in pickle.INST, pickle.OBJ:
            self._around(code, lambda: _refuse("a class in the way of Python 2"))

    def _around(self, code: bytes, check: Any) -> None:
        """``check`` raises, or says whether the instruction leaves a new object on the stack."""
        run = self.dispatch[code[0]]

        def checked(unpickler: Any) -> None:
            is_new = check()
            run(unpickler)
            if is_new:
                self._made[id(self.stack[-1])] = self.stack[-1]

        self.dispatch[code[0]] = checked

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (
            "torch.storage",
            "_load_from_bytes",
        ):  # PyTorch's own trusts the bytes.
            return _storage_from_bytes
        imported({"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module))
        try:
            return super().find_class(module, name)
        except AttributeError:
            raise FxkitError(
                f"The file needs {name} from the module {module!r}, which has no such name. "
                "Define it as the program that saved the file did."
            ) from None

    def _may_call(self, function: Any, args: tuple[Any, ...]) -> bool:
        home, name = str(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
        if (home, name) == (
            "torch._tensor",
            "_rebuild_from_type_v2",
        ):  # It calls its first argument.
            return self._may_call(args[0], args[2])
        if function is getattr and not isinstance(
            inspect.getattr_static(args[0], args[1], None), property
        ):
            return False
        if isinstance(function, enum.EnumMeta) or function is _storage_from_bytes:
            return False
        is_stored = home in ("fxkit", "fxkit._stored") and name not in _CALLERS
        is_listed = name in _CONSTRUCTORS.get(home.removesuffix("._local"), "").split()
        if not (is_stored or is_listed or _is_trusted(function)):
            _refuse(f"{home}.{name}")
        return isinstance(function, type) or name == "_blank" or home.startswith(("numpy", "torch"))

    def _may_fill(self, target: Any, method: str = "") -> bool:
        kind = type(target)
        if id(target) not in self._made:
            _refuse(f"a method that changes an existing {kind.__name__}")
        owner = next((base for base in kind.__mro__ if method in vars(base)), nn.Module)
        if not (_is_trusted(kind) or owner.__module__.partition(".")[0] in _PACKAGES):
            _refuse(f"{kind.__module__}.{kind.__qualname__}.{method}")
        return False


#: Their ``__setstate__`` methods only fill the object.
_PACKAGES = frozenset({"fxkit", "torch", "numpy", "functools", "builtins", "dataclasses"})


def _may_make(kind: Any) -> bool:
    """Making and freeing an instance must run none of its class's code."""
    is_plain = isinstance(kind, type) and not hasattr(kind, "__del__")
    is_plain = is_plain and (builtin_base(kind) is not None or issubclass(kind, torch.Tensor))
    own_new = inspect.isfunction(getattr(kind, "__new__", None)) and not hasattr(kind, "_fields")
    if not (is_plain and not own_new) and not _is_trusted(kind):
        _refuse(f"{kind.__module__}.{kind.__qualname__}")
    return True


def _is_trusted(thing: Any) -> bool:
    return any(thing is allowed for allowed in torch.serialization.get_safe_globals())


def _storage_from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


def _refuse(what: str) -> None:
    raise FxkitError(
        f"To load this file, fxkit would have to call {what}, and it calls nothing that a file "
        "names. If you trust it, allow that class or function with "
        "torch.serialization.add_safe_globals."
    )
