"""Prepare each Python function that the model really runs, however it is reached.

A function needs two things before its first instruction: stand-ins in its code, and a dry run that
watches its globals and its closure. Python announces the start of each function (``on_start``),
which is early enough for the second. For the first it is too late, so a starting function prepares
those that it names, and they are ready when it calls them.

That look ahead only saves time. A function that it misses, such as ``TABLE["f"]``, is noticed when
it starts, and then ``catch_up`` prepares it and the trace starts again.
"""

from __future__ import annotations

import functools
import gc
import math
import time
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

from fxkit._compat import rewriting
from fxkit._compat.bytecode import IdentityTest
from fxkit._compat.rewriting import original_of
from fxkit._compat.tracing import torch_assert
from fxkit._errors import is_installed, is_user_file
from fxkit._recording import patches
from fxkit._recording.listener import active, recording
from fxkit._state.dry_run import DryRun
from fxkit._state.functions import cell_value, mentioned_names, nested_code
from fxkit._state.reads import CodeThatRan

#: Functions that some trace has missed. Later ones prepare them at once, and need not start again.
_once_missed: weakref.WeakSet[FunctionType] = weakref.WeakSet()


class ModelFunctions:
    """The functions that one trace has prepared and seen."""

    def __init__(
        self, dry_run: DryRun, on_prepare: Callable[[FunctionType], None], tried: set[Hashable]
    ) -> None:
        """``tried`` holds the places of the code for which the trace has started again."""
        self._dry_run, self._on_prepare, self._tried = dry_run, on_prepare, tried
        #: The code that has been traced through, as it was before it was rewritten.
        self.ran = CodeThatRan()
        #: By the ``id`` of their code, both as it was and as it is now.
        self._prepared: dict[int, FunctionType] = {}
        self._done: set[FunctionType] = set()
        #: The code that has started, by its ``id``, and the code that is defined inside that.
        self._started: dict[int, CodeType] = {}
        self._nested: set[int] = set()
        self._sharing: dict[int, tuple[CodeType, list[FunctionType]]] = {}
        self._behind_partials: dict[int, list[Any]] = {}
        self._missed: list[CodeType] = []
        #: The code of the functions that the dry run watches, and how many of them are in there.
        self._watched: set[int] = set()
        self._watched_count = 0
        self._update_watched()
        for function in list(_once_missed):
            patches.rewrite(function, rewritten)

    def prepare(self, value: Any) -> None:
        """Give stand-ins to a function, or to those behind a method, a partial or a decorator."""
        for function in _functions_behind(value):
            if function in self._done:
                continue
            self._done.add(function)
            if is_user_file(function.__code__.co_filename):
                original = id(function.__code__)
                patches.rewrite(function, rewritten)
                self._on_prepare(function)
                self._prepared[original] = self._prepared[id(function.__code__)] = function
                if self._dry_run.python.has_seen(function):
                    self._watched.add(id(function.__code__))
            self.prepare(vars(function).get("__wrapped__"))
            for cell in function.__closure__ or ():
                self.prepare(cell_value(cell))

    def has_started(self, code: CodeType) -> bool:
        """Whether ``on_start`` has nothing more to do or to tell for this code."""
        return id(code) in self._started and id(code) not in self._behind_partials

    def function_of(self, code: CodeType) -> FunctionType | None:
        """A function that has this code, if one is known."""
        return self._prepared.get(id(code))

    def lasting_functions(self, code: CodeType) -> list[FunctionType]:
        """The functions that have this code, unless the model defines them anew on each call."""
        if id(code) in self._nested:
            return []
        known, has_closure = self.function_of(code), set(code.co_freevars) - {"__class__"}
        if known is not None and (not has_closure or hasattr(known, "__wrapped__")):
            return [known]
        if id(code) not in self._sharing:
            reachable = (*self._dry_run.python.functions, *_once_missed)
            found = list({function: None for function in reachable if function.__code__ is code})
            self._sharing[id(code)] = code, found or ([known] if known else functions_with([code]))
        return self._sharing[id(code)][1]

    def mentioned_names(self) -> set[str]:
        """All that the functions which have been traced through could read by its name."""
        codes = self._started.values()
        return {name for code in codes for name in (*mentioned_names(code), *code.co_freevars)}

    def on_start(self, frame: FrameType) -> list[Any]:
        """A function of the user's starts. Returns the built-ins behind the partials that it names.

        A partial calls those from C, where no monitor sees it.
        """
        code, scope = frame.f_code, frame.f_globals
        if id(code) in self._started:
            return self._behind_partials.get(id(code), [])
        self._started[id(code)] = code
        if "_tuple_new" not in scope:  # As a named tuple has.
            self.ran[original_of(code)] = scope
        self._nested.update(map(id, nested_code(code)))
        if rewritten(code, scope) is not code:
            self._missed.append(code)
        if id(code) not in self._nested:  # What the run defines, it also makes anew on each call.
            self._watch(code, scope)
        for callee in _named_callees(frame):
            self.prepare(callee)
            if type(callee) is functools.partial and id(callee.func) in CRITICAL:
                self._behind_partials.setdefault(id(code), []).append(callee.func)
        return self._behind_partials.get(id(code), [])

    def catch_up(self) -> bool:
        """Prepare the functions that ran without stand-ins, and return whether there were any."""
        missed, self._missed = self._missed, []
        # Code that the model compiles as it runs is new each time, so each place gets one try.
        places = {
            id(code): (code.co_filename, code.co_firstlineno, code.co_name) for code in missed
        }
        new = [code for code in missed if places[id(code)] not in self._tried]
        # One that was prepared after it had started has other code by now, so no search finds it.
        found = [*functions_with(new), *filter(None, map(self.function_of, new))]
        self._tried.update(places.values())
        _once_missed.update(found)
        return bool(found)

    def _watch(self, code: CodeType, scope: dict[str, Any]) -> None:
        """Have the dry run watch a function that its walk has not reached."""
        if id(code) in self._watched:
            return
        if function := self.function_of(code):
            self._dry_run.watch(function)
        elif set(code.co_freevars) - {"__class__"} and not is_installed(code.co_filename):
            for function in functions_with([code]):  # Only the function itself has the cells.
                self._dry_run.watch(function)
        else:
            closure = tuple(CellType() for _ in code.co_freevars)
            self._dry_run.watch(FunctionType(code, scope, None, None, closure))
        self._update_watched()

    def _update_watched(self) -> None:
        functions = self._dry_run.python.functions
        self._watched.update(id(function.__code__) for function in functions[self._watched_count :])
        self._watched_count = len(functions)


def functions_with(codes: list[CodeType]) -> list[FunctionType]:
    """All functions that have one of these code objects.

    A frame does not tell its function, so this searches the heap, which takes some 50 ms.
    """
    holders = gc.get_referrers(*codes) if codes else []
    return [holder for holder in holders if type(holder) is FunctionType]


def _functions_behind(value: Any) -> Iterator[FunctionType]:
    kind = type(value)
    if kind is FunctionType:
        yield value
    elif kind in (MethodType, staticmethod, classmethod):
        yield from _functions_behind(value.__func__)
    elif kind is functools.partial:
        yield from _functions_behind(value.func)
    elif kind is property:
        yield from _functions_behind(value.fget)


def _named_callees(frame: FrameType) -> Iterator[Any]:
    """What a function names in its globals, and in the modules, classes and arguments at hand."""
    code, scope = frame.f_code, frame.f_globals
    names = mentioned_names(code)
    used = [scope[name] for name in names if name in scope]
    arguments = list(frame.f_locals.values())
    yield from (*used, *arguments)
    methods = names | {"__init__", "__post_init__", "__call__"}
    for value in (*used, *arguments):
        kind = type(value)
        if kind is ModuleType:
            namespaces = (
                [vars(value)] if is_user_file(vars(value).get("__file__") or "<frozen") else []
            )
        elif issubclass(kind, type):
            namespaces = [vars(base) for base in value.__mro__[:-1]]
        elif kind.__module__ != "builtins":
            namespaces = [vars(base) for base in kind.__mro__[:-1]]
            namespaces += [_own_attributes(value)] if kind.__dictoffset__ else []
        else:
            continue
        for namespace in namespaces:
            yield from (namespace[name] for name in methods if name in namespace)


def _own_attributes(value: object) -> dict[str, Any]:
    """Its ``__dict__``, read without running its code. Some built-in types hide theirs."""
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return {}


# The functions whose calls a run must see although they reach no PyTorch mode.
#
# `len(x)` and `math.sqrt(n)` would give plain numbers, which fixes a size. `isinstance` would
# answer for a proxy, and `torch.is_grad_enabled()` for the mode of the trace. So the model's code
# is rewritten to call a stand-in (see `_compat.rewriting`), which asks the run. In other
# threads and after the trace, a stand-in just calls the original. The operator `is` gets a
# stand-in in the same way.


CLOCKS = (time.time, time.perf_counter, time.monotonic, time.time_ns, time.perf_counter_ns)
#: They ask about a mode of the caller's. The graph is traced in one, and guards it.
MODE_QUESTIONS = (
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
    torch.is_inference_mode_enabled,
)
TYPE_QUESTIONS = (type, isinstance, hasattr, torch.is_tensor)
_MATH = [value for name, value in vars(math).items() if callable(value) and name[0] != "_"]
#: If one of these is called without its stand-in, as through a table, the graph could be wrong.
#: Any other would at worst cost a guard.
CRITICAL = frozenset(
    map(id, (*CLOCKS, *MODE_QUESTIONS, *TYPE_QUESTIONS, torch.is_grad_enabled, next))
)


def _stand_in(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        listener = recording()
        if listener is None:
            return function(*args, **kwargs)
        return listener.call_builtin(function, args, kwargs)

    call.__name__ = function.__name__
    return call


@functools.wraps(torch_assert)
def _assert(condition: Any, message: Any) -> Any:
    """The message only matters on failure, so the values in it need no guards."""
    if listener := recording():
        listener.excuse_condition()
        message = listener.text.marks.unmark(message) if isinstance(message, str) else message
    return torch_assert(condition, message)


def _warn(
    message: Any, category: Any = None, stacklevel: int = 1, *args: Any, **kwargs: Any
) -> None:
    """Warnings are given while tracing, and not when the graph runs."""
    if isinstance(message, str) and (listener := recording()):
        message = listener.text.marks.unmark(message)
    warnings.warn(message, category, max(stacklevel, 1) + 1, *args, **kwargs)


_STAND_INS: dict[int, Callable[..., Any]] = {
    id(function): _stand_in(function)
    for function in (
        *(len, int, float, min, max, print, next, torch.is_grad_enabled, torch.cond),
        *(torch.finfo, torch.iinfo),
        *(*_MATH, *CLOCKS, *MODE_QUESTIONS, *TYPE_QUESTIONS),
    )
} | {id(torch_assert): _assert, id(warnings.warn): _warn}


def _is_same(left: Any, right: Any) -> bool:
    listener = active.listener
    return left is right if listener is None else listener.is_same(left, right)


_IDENTITY_TEST = IdentityTest(_is_same)


def has_stand_in(value: object) -> bool:
    """Whether calls of this function are rewritten."""
    return id(value) in _STAND_INS


def rewritten(code: CodeType, scope: dict[str, Any]) -> CodeType:
    """The code with stand-ins, or the very same if it needs none."""
    return rewriting.rewritten(code, scope, _STAND_INS, _IDENTITY_TEST)
