"""Every name that a pickle or a saved file can hold, under a path that never moves.

Pickle stores a class or a function as its module and its name, which would make fxkit's private
layout part of the file format. The decorator ``stored`` cuts that tie::

    @stored("Slot")
    class Slot: ...

Whichever file defines this class, and whatever it is called there, pickles name it
``fxkit._stored.Slot``. It is also found as ``fxkit._ops.tree.Slot``, its path in format 1, so plain
``pickle.load`` opens old files too. Modules that exist only in such paths are made up on the spot.

The table only grows. The attributes of a stored class and the parameters of a stored function are
part of the format as well: they keep their names, and a new one needs a default.
"""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")

#: By the module that new files name, and then by the module that format 1 named, if it had one.
_TABLE: dict[str, dict[str | None, str]] = {
    "fxkit": {
        "fxkit._audit.report": "AuditReport AuditRow",
        "fxkit._box": "Box",
        "fxkit._registry": "Registry",
        "fxkit._stitch.result": "Link Piece Stitched",
        "fxkit._tracers.asserts": "AssertTracer",
        "fxkit._tracers.autowrap": "AutowrapTracer",
        "fxkit._tracers.example.tracer": "ExampleTracer",
        "fxkit._tracers.leaf": "LeafTracer",
        "fxkit._tracers.tagging": "TaggingTracer",
        "fxkit._tracers.tracer": "Tracer",
    },
    "fxkit._errors": {
        "fxkit._errors": "FxkitError GuardError LoweringError TraceError",
    },
    # What generated graphs call. Their code shows this path.
    "fxkit._runtime": {
        "fxkit._runtime": """
            apply_function augmented begin_backward_hooks build call_hook check_assert choose
            end_backward_hooks enter_mode guard guard_modes holds keep leave_mode member modes_are
            pick print_text rebind refill register_hook run_checkpointed store
        """,
        "fxkit._stitch.boundary": "mode_of",
        None: "call_with_keywords",
    },
    "fxkit._stored": {
        None: """
            AsSubclass Changing Collection Halves Item Leaf Region SameObject StalenessCheck
            Trace Update Withheld load_box missing_body
        """,
        "fxkit._box_pickling": "find_box",
        "fxkit._graph_module": "GraphModule Subgraph _blank",
        "fxkit._graph_state": "_NodeName _look_up",
        "fxkit._lower.planning": "Method",
        "fxkit._marks": "_call_marked",
        "fxkit._ops.local_classes": "class_of_global",
        "fxkit._ops.plan": "GradientPlan Output Plan",
        "fxkit._ops.register": "restore",
        "fxkit._ops.rule": "Purity",
        "fxkit._ops.signature": "Form call_module shared_signature",
        "fxkit._ops.state": "Body LiveModule Made Rebound Replica SameModule bound_method",
        "fxkit._ops.tree": """
            Assemble Constant Container Dictionary Record Registered Slot named_constant
            registered_child
        """,
        "fxkit._sites": "_call_class_forward _itself",
        "fxkit._sketch": "ObjectSketch TensorSketch TreeSketch",
        "fxkit._targets": "Apply call_own_forward function_box module_box",
        "fxkit._tracers.base": "BaseTracer",
        "fxkit._tracers.signature": "KeywordCodeGen",
    },
}

#: For each stored name, the module that new files give for it, and the one that format 1 gave.
STORED_NAMES: dict[str, tuple[str, str | None]] = {
    name: (module, first_module)
    for module, groups in _TABLE.items()
    for first_module, names in groups.items()
    for name in names.split()
}

_defined: dict[str, Any] = {}


def stored(name: str) -> Callable[[T], T]:
    """Give a class or a function the path that the table has for ``name``.

    ``import fxkit`` must import the module that uses this, since unpickling imports nothing else.
    """

    def publish(thing: Any) -> Any:
        thing.__module__, thing.__qualname__ = STORED_NAMES[name][0], name
        _defined[name] = thing
        return thing

    return publish


def install_stored_paths() -> None:
    """Make every path of the table resolve. Call it once all of fxkit's own modules are there."""
    for name, modules in STORED_NAMES.items():
        for module in filter(None, modules):
            setattr(_module_at(module), name, _defined[name])


def _module_at(path: str) -> types.ModuleType:
    if path not in sys.modules:
        parent, _, child = path.rpartition(".")
        sys.modules[path] = types.ModuleType(path, "A path that stored files name.")
        setattr(_module_at(parent), child, sys.modules[path])
    return sys.modules[path]


def first_path(thing: Any) -> str:
    """The qualified name of a class or function. For a stored one, as its first format had it."""
    module, name = getattr(thing, "__module__", None), thing.__qualname__
    if _defined.get(name) is thing:
        module = STORED_NAMES[name][1] or module
    return f"{module}.{name}"
