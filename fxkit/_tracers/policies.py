"""The tracers that choose what stays a node: leaves, tags, asserts and others' functions."""

from __future__ import annotations

import ast
import contextlib
import inspect
import linecache
import operator
from collections.abc import Callable, Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import fx, nn

from fxkit._boxes.box import Box
from fxkit._boxes.registry import Registry
from fxkit._compat.bytecode import assert_test
from fxkit._errors import FxkitError
from fxkit._graph import runtime
from fxkit._graph.effects import escape
from fxkit._graph.tags import OPAQUE, check_tag, tags
from fxkit._recording.listener import brief
from fxkit._recording.text import Text
from fxkit._stored import stored
from fxkit._tracers.auto_leaves import LeafSearch
from fxkit._tracers.base import BaseTracer
from fxkit._tracers.selectors import Selection, Selectors


@stored("LeafTracer")
class LeafTracer(BaseTracer):
    """Keeps the modules in ``leaves`` as single nodes, and traces through those in ``inline``.

    ``inline`` wins over ``leaves``. What ``leaves`` selects is tagged ``"opaque"``, so that
    ``lower`` makes operators of it. A selected module inside one of PyTorch's layers opens that
    layer. Override ``is_leaf_module`` for rules that selectors cannot say.

    With ``auto_leaves=True`` it also keeps whole the smallest module or function around each line
    that would need a guard or be refused. After a trace, ``auto_leaves`` maps the name of each such
    leaf to the reason.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        >>> graph = fxkit.LeafTracer(inline=nn.ReLU).trace(model)
        >>> [node.op for node in graph.nodes]
        ['placeholder', 'call_module', 'call_function', 'output']
    """

    def __init__(
        self,
        *,
        leaves: Selectors | None = None,
        inline: Selectors | None = None,
        auto_leaves: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if not isinstance(auto_leaves, bool):
            raise FxkitError(
                f"auto_leaves= is True or False, not {auto_leaves!r}. Selectors go in leaves=."
            )
        self._finds_leaves = auto_leaves
        self.auto_leaves: dict[str, str] | None = None
        self._leaves, self._inline = Selection(leaves, "leaves="), Selection(inline, "inline=")
        #: The ``id`` of the selected modules, and of those that must be opened to reach them.
        self._kept: set[int] = set()
        self._inlined: set[int] = set()
        self._around_selected: set[int] = set()

    def _select(self, model: nn.Module) -> None:
        super()._select(model)
        self._kept, self._inlined = self._leaves.modules(model), self._inline.modules(model)
        self._around_selected = set()
        if selected := self._kept | self._inlined:
            named = dict(model.named_modules(remove_duplicate=False))
            for path in (path for path, module in named.items() if id(module) in selected):
                while path := path.rpartition(".")[0]:
                    self._around_selected.add(id(named[path]))

    def trace(self, root: nn.Module | Callable[..., Any], concrete_args: Any = None) -> fx.Graph:
        search = self.search = LeafSearch(self._finds_leaves, self._is_to_be_traced_through)
        graph = super().trace(root, concrete_args)
        self.auto_leaves = search.reasons() if search.is_on else None
        return graph

    def _is_to_be_traced_through(self, callee: Any) -> bool:
        if isinstance(callee, nn.Module):
            return self._is_inlined(callee)
        return any(callee is getattr(item, "body", item) for item in self._inline.functions)

    def _registry(self) -> Registry:
        functions = (f for f in self._leaves.functions if not _is_recorded_anyway(f))
        return Registry(*functions, self.search.registry(), super()._registry())

    def _is_inlined(self, module: nn.Module) -> bool:
        return id(module) in self._inlined or isinstance(module, self._inline.classes)

    def _is_chosen(self, module: nn.Module) -> bool:
        is_selected = id(module) in self._kept or isinstance(module, self._leaves.classes)
        return is_selected or self.search.is_chosen(module)

    def keeps_whole(self, module: nn.Module) -> bool:
        return not self._is_inlined(module) and (
            self._is_chosen(module) or super().keeps_whole(module)
        )

    def opens(self, box: Box[..., Any], arguments: Any) -> bool:
        is_inlined = any(
            function is box or function is box.body for function in self._inline.functions
        )
        if self._run is not None and self.search.only_saves_guards(box):
            with self._run.recorder.paused():  # A call on constants needs no guard.
                contents, is_traced = self._run.arguments.contents, self._run.values.is_traced
                is_inlined = not any(
                    is_traced(part) or isinstance(part, torch.Tensor | nn.Module)
                    for part in contents(arguments)
                )
        return is_inlined or super().opens(box, arguments)

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        if self.keeps_whole(m):
            return True
        if self._is_inlined(m) or id(m) in self._around_selected:
            return False
        return super().is_leaf_module(m, module_qualified_name)

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        if node.op == "call_module" and self._capture is not None:
            module = self._capture.names.module_at(str(node.target))
            if self._is_chosen(module) and not self._is_inlined(module):
                tags(node).add(OPAQUE)
        elif self._leaves.functions and self._leaves.is_called_by(node):
            tags(node).add(OPAQUE)
        return node


def _is_recorded_anyway(function: Any) -> bool:
    """PyTorch's own functions and boxes are nodes without any help."""
    if isinstance(function, Box):
        return True
    if inspect.isclass(function):
        return False
    return torch.overrides.resolve_name(function) is not None or inspect.isbuiltin(function)


# Put tags on nodes.


@stored("TaggingTracer")
class TaggingTracer(BaseTracer):
    """Tags the nodes that ``tags={"name": selectors}`` selects.

    A module selects every node that is made inside it, a function its own node or the nodes
    made inside it, and ``"**"`` all nodes. Override ``tags_for`` for rules of your own.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
        >>> graph = fxkit.TaggingTracer(tags={"dense": nn.Linear}).trace(model)
        >>> [node.target for node in graph.nodes if "dense" in fxkit.tags(node)]
        ['0']
    """

    def __init__(self, *, tags: Mapping[str, Selectors] | None = None, **options: Any) -> None:
        super().__init__(**options)
        if not isinstance(tags, Mapping | None):
            raise FxkitError(
                f"tags= maps each tag to its selectors, as in tags={{'dense': nn.Linear}}, "
                f"but it got {tags!r}."
            )
        self._selections = {
            check_tag(tag): Selection(selectors, f"tags[{tag!r}]")
            for tag, selectors in (tags or {}).items()
        }
        self._tagged_modules: dict[str, set[int]] = {}
        #: The tags of every node, and those of the modules that are running.
        self._everywhere: set[str] = set()
        self._here: set[str] = set()

    def tags_for(self, node: fx.Node) -> set[str]:
        """The tags to give a node that has just been made."""
        found = self._everywhere | self._here
        for tag, selection in self._selections.items():
            if selection.functions and (
                selection.is_called_by(node)
                or (
                    self._run is not None
                    and any(map(selection.is_run_by, self._run.recorder.stack.frames()))
                )
            ):
                found.add(tag)
        return found

    def _select(self, model: nn.Module) -> None:
        super()._select(model)
        self._tagged_modules = {
            tag: selection.modules(model) for tag, selection in self._selections.items()
        }
        self._here = self._tags_of(model)
        self._everywhere = {
            tag for tag, selection in self._selections.items() if selection.selects_all
        }

    def _tags_of(self, module: nn.Module) -> set[str]:
        return {
            tag
            for tag, selection in self._selections.items()
            if id(module) in self._tagged_modules[tag] or isinstance(module, selection.classes)
        }

    def entering(self, module: nn.Module) -> contextlib.AbstractContextManager[Any]:
        return self._entering(module) if self._selections else super().entering(module)

    @contextlib.contextmanager
    def _entering(self, module: nn.Module) -> Iterator[None]:
        before, self._here = self._here, self._here | self._tags_of(module)
        try:
            with super().entering(module):
                yield
        finally:
            self._here = before

    def create_node(self, *args: Any, **kwargs: Any) -> fx.Node:
        node = super().create_node(*args, **kwargs)
        found = self.tags_for(node)
        if isinstance(found, str):
            raise FxkitError(f"tags_for must return a set of tags, such as {{{found!r}}}.")
        if found:
            tags(node).update(found)
        return node


# Keep `assert` statements on traced values as nodes.
#
# Python only asks the value for its truth. The bytecode shows that an `assert` hangs on the answer
# (see `_compat.bytecode`), and the source gives its message.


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


# Keep other people's functions as nodes.


@stored("AutowrapTracer")
class AutowrapTracer(BaseTracer):
    """Makes boxes of ``wrap``, a ``Registry`` or its targets, for this tracer alone.

    Unlike ``torch.fx.wrap`` it reaches every alias of a function, and needs no edit to its source.

    Example:
        >>> def clip(x):
        ...     return x / x.norm() if x.norm() > 1 else x
        >>> graph = fxkit.AutowrapTracer(wrap=[clip]).trace(lambda x: clip(x) + 1)
        >>> [node.name for node in graph.nodes]
        ['x', 'clip', 'add', 'output']
    """

    def __init__(self, *, wrap: Any = None, **options: Any) -> None:
        super().__init__(**options)
        self._wrapped = Registry.of(wrap)

    def _registry(self) -> Registry:
        return self._wrapped | super()._registry()
