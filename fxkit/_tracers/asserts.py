"""Keep ``assert`` statements on traced values as nodes.

Python only asks the value for its truth. The bytecode shows that an ``assert`` hangs on the answer
(see ``_compat.cpython.asserts``), and the source gives its message.
"""

from __future__ import annotations

import ast
import linecache
import operator
from types import FrameType
from typing import Any

from torch import fx

from fxkit._compat.cpython.asserts import assert_test
from fxkit._graph import runtime
from fxkit._graph.runtime.printing import escape
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.recording.errors import brief
from fxkit._tracers.recording.text import Text


@stored("AssertTracer")
class AssertTracer(BaseTracer):
    """Turns an ``assert`` on traced values into a node, with its message, at any call depth.

    Example:
        >>> def model(x):
        ...     assert x.shape[-1] == 4, "wants four features"
        ...     return x + 1
        >>> traced = fx.GraphModule({}, fxkit.AssertTracer().trace(model))
        >>> traced(torch.ones(3))
        Traceback (most recent call last):
        AssertionError: wants four features
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        #: For ``assert a or b``: the statement, and a node that says whether it has passed.
        self._passed: tuple[Any, fx.Node] | None = None

    def to_bool(self, obj: fx.Proxy) -> bool:
        frame = self._run.recorder.stack.innermost() if self._run else None
        outcome = self.take_assert(obj.node, frame, None) if frame else None
        return super().to_bool(obj) if outcome is None else outcome

    def take_assert(
        self, condition: fx.Node, frame: FrameType, outcome: bool | None
    ) -> bool | None:
        test = assert_test(frame)
        if self._run is None or test is None:
            return None
        # On an example, any test but one that the statement needs and passes is an ordinary branch.
        if outcome is not None and not (test.is_needed and test.outcome == outcome):
            return None
        recorder = self._run.recorder
        statement = id(frame), test.failure, recorder.graph
        # Make `condition` true where it passes the statement.
        if test.outcome != test.is_needed:
            condition = recorder.helper(runtime.holds, condition, "bool", False)
        if self._passed and self._passed[0] == statement:
            parts = self._passed[1], condition
            truths = [recorder.helper(runtime.holds, part, "bool", True) for part in parts]
            condition = recorder.helper(operator.or_, *truths)
        if not test.is_needed:
            self._passed = statement, condition
            return test.outcome
        self._passed = None
        if test.message is None:
            message, values = _message(self._run.text, frame)
        else:
            message, values = escape(test.message), []
        message = message or escape(brief(recorder.where()))
        recorder.add(runtime.check_assert, condition, message, *values)
        return test.outcome


def _message(text: Text, frame: FrameType) -> tuple[str, list[fx.Node]]:
    """Compute a message now, with a field for each traced value, or else quote its source."""
    expression = _message_expression(frame)
    if expression is None:
        return "", []
    source = escape(ast.unparse(expression))
    # Eager mode computes it only on failure, so it must be free of effects.
    is_simple = all(
        not isinstance(node, ast.Call)
        or getattr(node.func, "attr", "") in ("format", "size", "dim")
        for node in ast.walk(expression)
    )
    if not is_simple:
        return source, []
    code = compile(ast.Expression(expression), "<frozen message>", "eval")
    try:
        with text.printing():
            return text.marks.template(str(eval(code, frame.f_globals, dict(frame.f_locals))))
    except (NameError, AttributeError, TypeError, LookupError):  # It is only ever run on failure.
        return source, []


def _message_expression(frame: FrameType) -> ast.expr | None:
    """The part after the comma of the ``assert`` that a frame is in, if its source can be found."""
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    starts = range(min(frame.f_lineno, len(lines)) - 1, frame.f_code.co_firstlineno - 2, -1)
    start = next((index for index in starts if lines[index].lstrip().startswith("assert")), None)
    for end in range(start + 1, start + 30) if start is not None else ():
        try:
            statement = ast.parse("".join(lines[start:end]).lstrip()).body[0]
        except SyntaxError:  # The statement goes on.
            continue
        return statement.msg if isinstance(statement, ast.Assert) else None
    return None
