"""Nodes that check that an input takes the traced path."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._compat.shapes import expression
from fxkit._compat.tracing import (
    constant_under_dynamo,
    is_in_dispatch_mode,
    is_known_to_hold,
    specialised,
)
from fxkit._errors import GuardError
from fxkit._graph.runtime.modes import Entered, callers_grad_mode, leave_all
from fxkit._graph.runtime.nodes import define_effect, has_effect, stays_a_node
from fxkit._graph.runtime.printing import fill
from fxkit._objects.structure import LITERALS, attributes_of, is_structure, items_of
from fxkit._stored import stored

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
#: An object that contains itself is described down to here.
_DEEPEST = 8
_ASPECTS = {"bool": "the condition", "len": "the length", "ndim": "the number of dimensions"}
_FIX = (
    "Trace with an input like this one in more_examples=[(args, kwargs)], or keep the code whole "
    "with wrap= or leaves=."
)


def describe(value: Any, exact: bool = True, depth: int = 0, opens_objects: bool = True) -> str:
    """The kind of a value: its structure and its constants, with numbers only if ``exact``."""
    if isinstance(value, Tensor):
        return "Tensor"
    if value is None:
        return "None"
    if not exact and isinstance(value, _NUMBERS) and not isinstance(value, bool):
        return "int" if isinstance(value, int | torch.SymInt) else "float"
    if torch.compiler.is_dynamo_compiling() and type(value) in (int, float):
        value = specialised(value)
    if isinstance(value, (*LITERALS, *_NUMBERS)):
        return f"{value!r}"
    name = _name_of(type(value))
    is_closed = depth > 0 and not (opens_objects or isinstance(value, tuple | list | dict))
    if not is_structure(value) or is_closed or depth > _DEEPEST:
        return f"<{name}>"
    items, inner = items_of(value), (exact, depth + 1, opens_objects)
    if isinstance(items, dict):
        parts = [f"{key!r}: {describe(item, *inner)}" for key, item in items.items()]
    else:
        parts = [describe(item, *inner) for item in items or ()]
    parts += [f"{key}={describe(item, *inner)}" for key, item in attributes_of(value).items()]
    return f"{name}({', '.join(sorted(parts) if name == 'set' else parts)})"


def outline_of(value: Any) -> str:
    """Like ``describe``, but it leaves open what a ``TracedObject`` stands for.

    In a tuple, that is whether an item is a tensor or ``None``, and which dtype or device it is.
    Of an object that lies inside another, it gives only the class.
    """
    if type(value) is tuple:
        return f"tuple({', '.join([_outline_of_item(item) for item in value])})"
    return describe(value, exact=False, opens_objects=False)


def _outline_of_item(item: Any) -> str:
    if item is None or isinstance(item, Tensor):
        return "Tensor or None"
    if isinstance(item, torch.dtype | torch.device):
        return "dtype" if isinstance(item, torch.dtype) else "device"
    return outline_of(item) if type(item) is tuple else describe(item, False, 1, False)


@constant_under_dynamo
def _name_of(kind: type) -> str:
    """The interpreter's immutable containers count as plain ones."""
    if kind is list or kind is immutable_list:
        return "list"
    if kind is dict or kind is immutable_dict:
        return "dict"
    return "tuple" if kind is tuple else kind.__name__


def look_at(value: Any, aspect: str) -> Any:
    """One aspect of a value. Any other than those named here is an attribute."""
    if aspect in ("value", "identity", "bool"):
        return value
    if aspect == "kind":
        return describe(value)
    if aspect == "structure":
        return describe(value, exact=False)
    if aspect == "outline":
        return outline_of(value)
    if aspect == "scalarness":
        return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, _NUMBERS)
    if aspect == "class":
        return _name_of(type(value))
    if aspect == "presence":
        return value is not None
    if aspect == "len":
        return len(value)
    if aspect == "dtypes":
        return tuple(dict.fromkeys([tensor.dtype for tensor in value]))
    if aspect == "distinctness":
        return _are_distinct(*value)
    if aspect == "extras":  # fx.Interpreter passes a list for both *args and **kwargs.
        return describe(value if isinstance(value, dict) else tuple(value)) if value else "nothing"
    return getattr(value, aspect)


def _are_distinct(some: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether each of ``some`` comes only once among them all."""
    if torch.compiler.is_dynamo_compiling():
        return not any(a is b for at, a in enumerate(some) for b in (*some[:at], *others))
    return len(set(map(id, some)) - set(map(id, others))) == len(some)


@stored("holds")
@stays_a_node
def holds(value: Any, aspect: str, expected: Any) -> Any:
    """Whether that aspect of the value is as expected: a bool, a symbolic one or a tensor."""
    found = look_at(value, aspect)
    if aspect == "identity":
        return found is expected
    if aspect != "bool":
        return found == expected if expected == expected else found != found
    if isinstance(found, Tensor):
        found = found.reshape(()).bool()
        return found if expected else ~found
    if isinstance(found, int | float | torch.SymInt | torch.SymFloat) and type(found) is not bool:
        return found != 0 if expected else found == 0
    if not isinstance(found, bool | torch.SymBool):
        found = bool(found)
    if found is True or found is False:  # Dynamo refuses `sym_not` of a plain bool.
        return found is expected
    return found if expected else torch.sym_not(found)


@stored("guard")
@has_effect
def guard(
    value: Any,
    aspect: str,
    expected: Any,
    where: str,
    modes: Entered | None = None,
    fix: str = _FIX,
    leaf: str = "",
) -> None:
    """Raise ``GuardError`` unless that aspect of the value is what the example had.

    ``leaf`` names the call that ``auto_leaves`` would keep whole in order to avoid this guard.
    """
    if isinstance(value, fx.Proxy):
        options = ({} if fix == _FIX else {"fix": fix}) | ({"leaf": leaf} if leaf else {})
        value.tracer.create_proxy("call_function", guard, (value, aspect, expected, where), options)
    elif _is_captured(ok := holds(value, aspect, expected)):
        message = f"{_summary(aspect, expected)}.\n  {where}\n{with_auto_leaves(fix, leaf)}"
        _check_later(ok, message, False, modes)
    elif not ok:
        leave_all(modes)
        found = not expected if aspect == "bool" else look_at(value, aspect)
        found = "this one" if aspect == "identity" else found
        what = f"{_summary(aspect, expected)} and is now {found}."
        raise GuardError(f"{what}\n  {where}\n{with_auto_leaves(fix, leaf)}")


def with_auto_leaves(fix: str, leaf: str) -> str:
    """Some advice, extended by ``auto_leaves`` if there is a call that it would keep whole."""
    return f"{fix} Or trace with auto_leaves=True, which can keep `{leaf}` whole." if leaf else fix


@stored("check_assert")
@has_effect
@stays_a_node
def check_assert(condition: Any, message: str, *values: Any, modes: Entered | None = None) -> None:
    """An ``assert`` statement. ``values`` fill the braces of its message."""
    ok = holds(condition, "bool", True)
    if _is_captured(ok):
        _check_later(ok, message, True, modes)
    elif not ok:
        leave_all(modes)
        raise AssertionError(fill(message, values))


def subject_of(aspect: str) -> str:
    """An aspect in the words of a message."""
    return _ASPECTS.get(aspect, f"the {aspect}")


def _summary(aspect: str, expected: Any) -> str:
    was = "another object" if aspect == "identity" else expected
    return f"This input takes a path that was not traced: {subject_of(aspect)} was {was}"


def _is_captured(ok: Any) -> bool:
    """Whether a compiler is looking, to which the check must be handed as an operator."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(ok) is bool or type(ok).__module__ == "numpy":
        return False
    return type(ok) is not Tensor or torch.compiler.is_exporting() or is_in_dispatch_mode()


def _check_later(ok: Any, message: str, is_assert: bool, modes: Entered | None) -> None:
    if not isinstance(ok, Tensor):
        # Export takes a size to be 2 or more, and then lets its program run on smaller ones.
        is_exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if expression(ok) is True if is_exported else is_known_to_hold(ok):
            return
        ok = torch.scalar_tensor(ok, dtype=torch.bool)
    # An exported program that raises inside `no_grad` would leave it switched on.
    with torch.set_grad_enabled(callers_grad_mode(modes)) if modes else contextlib.nullcontext():
        check_op(ok, message, is_assert)


def _check(ok: Tensor, message: str, is_assert: bool) -> None:
    if not ok:
        raise (AssertionError if is_assert else GuardError)(message)


check_op = define_effect("check(Tensor ok, str message, bool is_assert) -> ()", _check)
