"""Have Dynamo make the text of a symbolic number after its graph, as it does for a tensor.

Dynamo would format the example's number at once, and so fix it. With these patches all of::

    f"{loss:.3f}"
    format(loss, ".3f")
    "%.3f" % loss

become ``"{:.3f}".format(loss)`` in the code that runs after the graph. They can go once Dynamo does
that by itself.
"""

from __future__ import annotations

import operator
import re
import threading
from typing import Any

from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch._dynamo.variables import BuiltinVariable, StringFormatVariable, TupleVariable
from torch._dynamo.variables.tensor import SymNodeVariable, TensorVariable

from fxkit._compat.patching import Patches

#: A conversion of ``%``: its flags, its width and precision, and its type.
_CONVERSION = re.compile(r"%([-+ #0]*)(\d*(?:\.\d+)?)(.)", re.DOTALL)


def defer_formatting(patches: Patches) -> None:
    """Install the patches, which act only in this thread."""
    thread = threading.get_ident()
    format_value, call_builtin = (
        InstructionTranslatorBase._format_value,
        BuiltinVariable.call_function,
    )

    def format_later(tx: Any, spec: Any, flags: int) -> None:
        is_number = threading.get_ident() == thread and isinstance(tx.stack[-1], SymNodeVariable)
        if not (is_number and spec.is_python_constant()):
            format_value(tx, spec, flags)
            return
        conversion = "!r" if flags & 0b11 else ""  # For a number, !s and !a give the same.
        template = "{" + conversion + ":" + spec.as_python_constant() + "}"
        tx.push(StringFormatVariable(template, [tx.pop().realize()], {}))

    def call_or_format_later(builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        deferring = {operator.mod: _percent, format: _format}.get(builtin.fn)
        if deferring and len(args) == 2 and threading.get_ident() == thread:
            text = deferring(*(arg.realize() for arg in args))
            if text is not None:
                return text
        return call_builtin(builtin, tx, args, kwargs)

    patches.set(InstructionTranslatorBase, "_format_value", format_later)
    patches.set(BuiltinVariable, "call_function", call_or_format_later)


def _format(value: Any, spec: Any) -> StringFormatVariable | None:
    """``format(value, spec)`` as a call of ``str.format``, if the value is a symbolic number."""
    if isinstance(value, SymNodeVariable) and spec.is_python_constant():
        return StringFormatVariable("{:" + spec.as_python_constant() + "}", [value], {})
    return None


def _percent(left: Any, right: Any) -> StringFormatVariable | None:
    """``left % right`` as a call of ``str.format``, if it is text and there is an equal call."""
    if not (left.is_python_constant() and type(left.as_python_constant()) is str):
        return None
    values = (
        [item.realize() for item in right.items] if isinstance(right, TupleVariable) else [right]
    )
    text, *parts = _CONVERSION.split(left.as_python_constant())
    template, numbers, remaining = _escape(text), list[Any](), iter(values)
    for start in range(0, len(parts), 4):
        flags, digits, kind, text = parts[start : start + 4]
        if kind == "%":
            template += "%" + _escape(text)
            continue
        value = next(remaining, None)
        if value is not None and value.is_python_constant():
            template += _escape(f"%{flags}{digits}{kind}" % (value.as_python_constant(),) + text)
        elif field := _field(value, flags, digits, kind):
            template += field + _escape(text)
            numbers.append(value)
        else:
            return None
    is_complete = numbers and next(remaining, None) is None
    return StringFormatVariable(template, numbers, {}) if is_complete else None


def _field(value: Any, flags: str, digits: str, kind: str) -> str | None:
    """The field of ``str.format`` that gives the same text as one conversion, if there is one."""
    number_type: type | None
    if isinstance(value, SymNodeVariable):
        number_type = value.python_type()
    elif isinstance(value, TensorVariable) and value.ndim == 0 and kind != "s":
        number_type = float if value.dtype.is_floating_point else None
    else:
        return None
    if number_type in (int, float) and kind == "s" and not (flags or digits):
        return "{}"
    is_integer = number_type is int and kind == "d" and "." not in digits
    if not (is_integer or (number_type in (int, float) and kind in "eEfFgG")):
        return None
    if not set(flags) <= set("+0"):
        return None
    return "{:" + "".join(sorted(set(flags))) + digits + kind + "}"


def _escape(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")
