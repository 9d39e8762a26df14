"""Keep ``assert`` statements."""

from __future__ import annotations

import ast
import linecache
import operator
from types import FrameType
from typing import Any

from torch import fx

from fxkit._compat import bytecode
from fxkit._graph import runtime
from fxkit._graph.runtime.printing import escape
from fxkit._stored import stored
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.recording.current import brief
from fxkit._tracers.runs.run import Run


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
        frame = next(self._run.frames(), None) if self._run else None
        outcome = frame and self.take_assert(obj.node, frame, None)
        return super().to_bool(obj) if outcome is None else bool(outcome)

    def take_assert(
        self, condition: fx.Node, frame: FrameType, outcome: bool | None
    ) -> bool | None:
        run, test = self._run, bytecode.assert_test(frame)
        if run is None or test is None:
            return None
        if outcome is not None and not (test.is_needed and test.outcome == outcome):
            return None
        statement = id(frame), test.failure, run.graph
        if test.outcome != test.is_needed:
            condition = run.helper(runtime.holds, condition, "bool", False)
        if self._passed and self._passed[0] == statement:
            either = [
                run.helper(runtime.holds, one, "bool", True) for one in (self._passed[1], condition)
            ]
            condition = run.helper(operator.or_, *either)
        if test.is_needed:
            self._passed = None
            message, values = (
                _message(run, frame) if test.message is None else (escape(test.message), [])
            )
            run.add(runtime.check_assert, condition, message or escape(brief(run.where())), *values)
        else:
            self._passed = statement, condition
        return test.outcome


def _message(run: Run, frame: FrameType) -> tuple[str, list[fx.Node]]:
    """Compute a message now, with a field for each traced value, or else quote its source."""
    expression = _message_expression(frame)
    if expression is None:
        return "", []
    source = escape(ast.unparse(expression))
    is_simple = all(
        not isinstance(node, ast.Call)
        or getattr(node.func, "attr", "") in ("format", "size", "dim")
        for node in ast.walk(expression)
    )
    if not is_simple:
        return source, []
    code = compile(ast.Expression(expression), "<frozen message>", "eval")
    try:
        with run.text.printing():
            return run.text.template(str(eval(code, frame.f_globals, dict(frame.f_locals))))
    except (NameError, AttributeError, TypeError, LookupError):  # It is only ever run on failure.
        return source, []


def _message_expression(frame: FrameType) -> ast.expr | None:
    lines = linecache.getlines(frame.f_code.co_filename, frame.f_globals)
    starts = range(min(frame.f_lineno, len(lines)) - 1, frame.f_code.co_firstlineno - 2, -1)
    start = next((at for at in starts if lines[at].lstrip().startswith("assert")), None)
    for end in range(start + 1, start + 30) if start is not None else ():
        try:
            statement = ast.parse("".join(lines[start:end]).lstrip()).body[0]
        except SyntaxError:  # The statement goes on.
            continue
        return statement.msg if isinstance(statement, ast.Assert) else None
    return None
