"""Make an export check the branches that the model takes on a size.

``torch.export`` keeps such conditions beside the graph, where ONNX does not look. Here each becomes an assertion in the graph::

    if x.shape[0] > 4: ...    # _assert_async(x.size(0) > 4, "The example took the other way ...")
"""

from __future__ import annotations

import contextlib
import re
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
from torch import fx

from fxkit._compat import shapes
from fxkit._compat.cpython import questions
from fxkit._compat.patching import Patches
from fxkit._errors import TraceError, is_installed, is_user_file, user_line
from fxkit._graph.module import graph_modules
from fxkit._tracers.recording.call_stack import line_of
from fxkit._tracers.recording.errors import brief

ASSERT, _ASSERT_NUMBER = torch.ops.aten._assert_async.msg, torch.ops.aten._assert_scalar.default


@contextlib.contextmanager
def checking_branches(*, small_sizes: bool) -> Iterator[None]:
    """A block around an export, in which each branch on a size adds an assertion.

    A branch that only sizes 0 and 1 take is mostly a shortcut. It gets an assertion only with
    ``small_sizes``, and only in the user's own project.

    Raises:
        TraceError: Python has been given a plain float or a text for a size that varies.
    """
    thread, fixed = threading.get_ident(), list[tuple[Any, str]]()

    def is_the_models(frame: FrameType) -> bool:
        return threading.get_ident() == thread and is_user_file(frame.f_code.co_filename)

    def checked(truth: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def check(value: Any) -> bool:
            outcome = truth(value)
            if is_the_models(frame := sys._getframe(1)):
                condition = value if isinstance(value, torch.SymBool) else value != 0
                is_own = small_sizes and not is_installed(frame.f_code.co_filename)
                if is_own or not _is_about_small_sizes(condition):
                    assert_branch(condition, outcome, line_of(frame))
            return outcome

        return check

    def noted(as_text: Callable[..., str]) -> Callable[..., str]:
        def text(size: Any, *spec: str) -> str:
            if is_the_models(frame := sys._getframe(1)) and questions.text_use(frame) == "other":
                fixed.append((size, user_line()))
            return as_text(size, *spec)

        return text

    def note_float(number: torch.SymFloat) -> None:
        if threading.get_ident() == thread:
            fixed.append((number, user_line()))

    with Patches() as patches:
        for kind in torch.SymBool, torch.SymInt:
            patches.set(kind, "__bool__", checked(kind.__bool__))
        for method in "__repr__", "__format__":
            patches.set(torch.SymInt, method, noted(getattr(torch.SymInt, method)))
        shapes.note_fixed_floats(patches, note_float)
        yield
    for number, line in fixed:  # By now the model may have fixed the size itself.
        if shapes.is_formula(shapes.expression(number)):
            raise TraceError(
                "The model makes a plain float or a text of a size that varies, and the export "
                f"would keep the example's.\n{line}\nCompute with the size in a tensor, as in "
                "`x * size**-0.5`, or fix that size."
            )


def _is_about_small_sizes(condition: Any) -> bool:
    formula = shapes.expression(condition)
    return shapes.hint(condition) is not None and shapes.is_settled_from_two(formula)


def settled(condition: Any) -> Any:
    """A condition as a plain ``bool``, if it has one answer for all sizes of 2 or more."""
    is_small = type(condition) is torch.SymBool and _is_about_small_sizes(condition)
    return bool(shapes.hint(condition)) if is_small else condition


def assert_branch(condition: torch.SymBool, outcome: bool, line: str) -> None:
    """Assert that a condition has this outcome. ``line`` is where the model has asked."""
    message = plain_text(f"The example took the other way at a branch on a size. {brief(line)}")
    holds = condition if outcome else torch.sym_not(condition)
    ASSERT(torch.scalar_tensor(holds, dtype=torch.bool), message)


def plain_text(message: str) -> str:
    """A message that Inductor can write into C++, and ONNX into the name of a node."""
    return " ".join(message.replace('"', "'").replace("\\", "/").split())


def drop_needless_assertions(module: fx.GraphModule) -> None:
    """Erase the assertions on sizes that the export has fixed in the end."""
    for owner in graph_modules(module):
        for node in owner.graph.find_nodes(op="call_function", target=ASSERT):
            made = node.args[0]
            is_of_a_size = made.target is torch.ops.aten.scalar_tensor.default
            holds = fx.map_arg(made.args[0], lambda n: n.meta["val"]) if is_of_a_size else None
            if shapes.expression(holds) is True:
                _erase(node)
        # A counter that equals a size inherits the bound of 2, from which only sizes are exempt.
        for node in owner.graph.find_nodes(op="call_function", target=_ASSERT_NUMBER):
            if re.search(r"expression u\d+ >= 2 ", str(node.args[1])):
                _erase(node)
        owner.recompile()


def _erase(node: fx.Node) -> None:
    """Erase a node, and the calls that were made for it alone."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and source.op == "call_function" and not source.is_impure():
            _erase(source)
