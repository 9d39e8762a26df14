"""The calls that ``lower`` leaves as Python, because no operator fits their results.

Libraries take a shortcut when they can read values::

    def make_mask(padding):
        return None if not is_fake(padding) and padding.all() else expand(padding)

An operator's results have one structure, but this call gives ``None`` on the example and a tensor
on fakes. So it stays as it is, and so does each call that takes its result. A compiler then traces
through them, as it does through the model itself.
"""

from __future__ import annotations

import operator
import sys
import warnings
from typing import Any

from torch import Tensor, fx

from fxkit._boxes.box import Box
from fxkit._boxes.ops.flatten.changes import SameObject, result_proper
from fxkit._boxes.ops.flatten.tree import Record, Slot, Unsupported, flatten_result, subtrees
from fxkit._boxes.ops.infer.metadata import OutputMetadata


def differs_on_fakes(result: Any, metadata: OutputMetadata) -> bool:
    """Whether a real result has more or fewer tensors than the body has returned on fakes."""
    parts = list(subtrees(result_proper(metadata.result)))
    if metadata.origin != "derived" or any(isinstance(p, SameObject | Record) for p in parts):
        return False  # The operator compares these on each call, and raises.
    on_fakes = [metadata.leaves[part.index].kind for part in parts if isinstance(part, Slot)]
    try:
        real = flatten_result(result).leaves
    except Unsupported:  # So it has no structure that an operator could return.
        return True
    return sum(isinstance(leaf, Tensor) for leaf in real) != on_fakes.count("Tensor")


class PythonCalls:
    """Collects those calls while a module is planned."""

    def __init__(self) -> None:
        self._sources: set[fx.Node] = set()
        self._users: set[fx.Node] = set()

    def add(self, node: fx.Node, name: str, line: str) -> None:
        """Add a call whose result differs on fakes, and warn."""
        self._sources.add(node)
        warnings.warn(
            f"{name} returns another structure on fake tensors than on real ones, so it is not "
            "lowered, and neither are the calls that take its result. Make every path return the "
            f"same structure.\n{line}".rstrip(),
            stacklevel=1,
        )

    def add_if_it_takes_a_result(self, node: fx.Node) -> bool:
        """Add a call if it is given such a result, or a part of one. Says whether it is."""
        is_user = any(map(self._is_result, node.all_input_nodes))
        if is_user:
            self._users.add(node)
        return is_user

    def unbox(self) -> None:
        """Call the functions themselves, where a compiler would make operators of their boxes."""
        for node in self._sources | self._users:
            if isinstance(node.target, Box) and _only_marks_a_global(node.target):
                node.target = node.target.target
                node.meta.pop("fxkit_box", None)

    def _is_result(self, node: fx.Node) -> bool:
        if node.target in (operator.getitem, getattr) and isinstance(node.args[0], fx.Node):
            return self._is_result(node.args[0])
        return node in self._sources


def _only_marks_a_global(box: Box[..., Any]) -> bool:
    """Whether the box adds nothing to a function that can be pickled by its own name."""
    home = sys.modules.get(getattr(box.target, "__module__", ""))
    return box.is_bare and not box.effects and getattr(home, box.__name__, None) is box.target
