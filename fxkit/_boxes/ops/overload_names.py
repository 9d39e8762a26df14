"""The text whose hash names an overload, as in ``mylib::gelu.v1a2b3c4d``.

Backends and stored files know operators by these names, so the text is part of the file format. It
reads like a ``repr`` but is written out here, so that renaming a class changes no name::

    >>> spell(Container(tuple, (Slot(0), Constant("max"))))
    "Container(kind=<class 'tuple'>, children=(Slot(index=0), 'max'))"

Nothing in it depends on an address, on the hash seed or on the version of Python.
"""

from __future__ import annotations

import dataclasses
import hashlib
from typing import Any

from fxkit._boxes.ops.flatten.constants import describe_constant, stable_repr
from fxkit._boxes.ops.flatten.tree import Constant
from fxkit._boxes.ops.infer.metadata import Purity
from fxkit._stored import first_path

#: For each stored class that a plan is made of, the fields that the text has held from the start.
_FIELDS = {
    "Body": "",
    "Container": "kind children",
    "Dictionary": "kind keys children",
    "Form": "args kwargs module callee kinds",
    "LiveModule": "original parameters children",
    "Made": "make args kwargs",
    "Output": "kind order is_returned is_disguised",
    "Plan": "signature result outputs written purity draws autocast is_ordered is_composite epoch",
    "Rebound": "function values",
    "Record": "kind names children",
    "Registered": "kind context children",
    "Replica": "kind parameters buffers children settings derived",
    "SameModule": "index",
    "Slot": "index",
}
_PURITIES = "PURE", "OPAQUE", "RANDOM", "EFFECTS"


def overload_name(*facts: object) -> str:
    """The name of the overload that these facts describe."""
    return "v" + hashlib.sha256(spell(facts).encode()).hexdigest()[:8]


def named_fields(part: Any) -> dict[str, Any]:
    """The fields of a part of a plan that go into the text.

    One that was added later counts only where it differs from its default, so that the operators
    which do not use it keep their names.
    """
    fields = {
        name: getattr(part, name) for name in _FIELDS.get(type(part).__qualname__, "").split()
    }
    for name, default in getattr(part, "_field_defaults", {}).items():  # A named tuple.
        if getattr(part, name) != default:
            fields.setdefault(name, getattr(part, name))
    for field in dataclasses.fields(part) if dataclasses.is_dataclass(part) else ():
        if (
            field.compare
            and field.name not in fields
            and getattr(part, field.name) != field.default
        ):
            fields[field.name] = getattr(part, field.name)
    return fields


def spell(value: Any) -> str:
    """The text for a plan's part, or for a tuple, list or dict of those."""
    kind = type(value)
    if kind is Constant:
        return describe_constant(value.value)
    if kind is Purity:
        return f"<Purity.{_PURITIES[value]}: {value.value}>"
    if kind.__module__ == "fxkit._stored":
        fields = (f"{name}={spell(field)}" for name, field in named_fields(value).items())
        return f"{kind.__qualname__}({', '.join(fields)})"
    if kind is type:
        return repr(value).replace(f"{value.__module__}.{value.__qualname__}", first_path(value))
    if kind is tuple:
        return f"({spell(value[0])},)" if len(value) == 1 else f"({', '.join(map(spell, value))})"
    if kind is list:
        return f"[{', '.join(map(spell, value))}]"
    if kind is dict:
        return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
    return stable_repr(value) or describe_constant(value)
