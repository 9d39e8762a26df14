"""What Dynamo assumed about sizes when it compiled a frame, in a form that a graph can check.

Dynamo checks its guards before it enters a frame, so they are lost to whoever takes only its
graphs. With dynamic sizes, this frame::

    def forward(x):                        # x is [s0, s1]
        if x.shape[0] > 4:
            return x @ weight              # weight is [8, 8]

has the conditions ``s0 > 4`` and ``s1 == 8``, where ``s0`` is ``Size(x, 0)`` and ``s1`` is
``Size(x, 1)``.

Unlike in Dynamo a size may be 1, and ``size_one`` says which questions about that need a guard.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
import threading
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo import utils as dynamo_utils
from torch._dynamo.source import TensorProperty
from torch._guards import TracingContext
from torch.fx.experimental import _config as shape_config
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

from fxkit._compat.patching import Patches
from fxkit._compat.stitching import size_one
from fxkit._compat.stitching.size_one import Point

#: The Python function for each kind of expression. Any other fixes the sizes that it is about.
_FUNCTIONS: dict[type, Callable[..., Any]] = {
    sympy.Eq: operator.eq,
    sympy.Ne: operator.ne,
    sympy.Lt: operator.lt,
    sympy.Le: operator.le,
    sympy.Gt: operator.gt,
    sympy.Ge: operator.ge,
    sympy.And: operator.and_,
    sympy.Or: operator.or_,
    sympy.Not: torch.sym_not,
    sympy.Add: operator.add,
    sympy.Mul: operator.mul,
    sympy.Abs: operator.abs,
    **dict.fromkeys((sympy.Pow, functions.PowByNatural, functions.FloatPow), pow),
    **dict.fromkeys((functions.FloorDiv, functions.CleanDiv), operator.floordiv),
    **dict.fromkeys((functions.IntTrueDiv, functions.FloatTrueDiv), operator.truediv),
    **dict.fromkeys((sympy.Mod, functions.Mod, functions.PythonMod), operator.mod),
    **dict.fromkeys((sympy.Max, functions.Max), torch.sym_max),
    **dict.fromkeys((sympy.Min, functions.Min), torch.sym_min),
    functions.ToFloat: torch.sym_float,
    functions.TruncToInt: math.trunc,
    functions.FloorToInt: math.floor,
    functions.CeilToInt: math.ceil,
    functions.RoundToInt: round,
    functions.OpaqueUnaryFn_sqrt: math.sqrt,
}


class Origin(NamedTuple):
    """Why Dynamo came to rely on a condition."""

    #: Where the model was. It is empty for what holds from the start, such as a lower bound.
    stack: Sequence[traceback.FrameSummary] = ()
    #: Whether an operator asked, to find the shape of its result, and not the model's own code.
    is_operator: bool = False


class Size(NamedTuple):
    """One dimension of a real tensor."""

    tensor: Tensor
    dim: int

    @property
    def value(self) -> int:
        return self.tensor.shape[self.dim]


class Condition(NamedTuple):
    """A fact about sizes that a compiled frame relies on."""

    expression: Any
    #: The size that each symbol of the expression stands for.
    sizes: dict[Any, Size]
    origin: Origin

    def fixes(self) -> Size | None:
        """The size, if all that it says is that one size has the example's value."""
        expression = self.expression
        if (
            isinstance(expression, sympy.Eq)
            and expression.lhs.is_Symbol
            and expression.rhs.is_number
        ):
            return self.sizes[expression.lhs]
        return None

    def text(self, name_of: Callable[[Size], str]) -> str:
        """The expression, with a name for each size."""
        names = {symbol: sympy.Symbol(name_of(size)) for symbol, size in self.sizes.items()}
        with sympy.evaluate(False):
            return str(self.expression.xreplace(names))

    def evaluate(self, value_of: Callable[[Size], Any], call: Callable[..., Any]) -> Any:
        """Compute the expression step by step, each with ``call(function, *operands)``."""

        def compute(part: Any) -> Any:
            if part.is_Symbol:
                return value_of(self.sizes[part])
            if part.is_Integer or part.is_Float:
                return int(part) if part.is_Integer else float(part)
            function, operands = _FUNCTIONS[type(part)], [compute(arg) for arg in part.args]
            if len(operands) == 1:
                return call(function, *operands)
            return functools.reduce(functools.partial(call, function), operands)

        return compute(self.expression)


class FrameShapes:
    """The tensors that one frame has read, and what it assumed about their sizes."""

    def __init__(self) -> None:
        self.tensors: list[Tensor] = []
        #: The dimensions that Dynamo took for constants from the start.
        self.static: list[Size] = []
        self._env: ShapeEnv | None = None
        self._symbols: dict[Any, Size] = {}
        #: By the position of a guard among Dynamo's.
        self.origins: dict[int, Origin] = {}

    def add_input(self, tensor: Tensor, fake: Tensor, env: ShapeEnv) -> None:
        if env is not self._env:  # Dynamo has started on the frame, or started over.
            self.tensors, self.static, self._symbols, self.origins = [], [], {}, {}
            self._env = env
        self.tensors.append(tensor)
        for dim, size in enumerate(() if tensor.is_nested else fake.shape):
            symbol = size.node._expr if isinstance(size, torch.SymInt) else None
            if isinstance(symbol, sympy.Symbol) and symbol not in self._symbols:
                self._symbols[symbol] = Size(tensor, dim)
            else:
                self.static.append(Size(tensor, dim))

    def conditions(self) -> Iterator[Condition]:
        """All that the frame relies on. What it assumed about strides is left out."""
        for expression, origin in self._expressions():
            symbols = expression.free_symbols
            if symbols <= self._symbols.keys():
                if _can_be_computed(expression):
                    yield Condition(expression, {s: self._symbols[s] for s in symbols}, origin)
                else:
                    yield from self._fixing(symbols, origin)
            elif not any(map(self._is_about_layout, symbols)):
                # It is about a size that no input shows, such as that of a view's base.
                yield from self._fixing(self._symbols, origin)

    def _fixing(self, symbols: Container[Any], origin: Origin) -> Iterator[Condition]:
        """The conditions that hold these symbols to the example's sizes."""
        for symbol, size in self._symbols.items():
            if symbol in symbols:
                yield Condition(sympy.Eq(symbol, size.value), {symbol: size}, origin)

    def _expressions(self) -> Iterator[tuple[Any, Origin]]:
        env = self._env
        if env is None:
            return
        for position, guard in enumerate(env.guards):
            yield guard.expr, self.origins.get(position, Origin())
        # Dynamo also relies on these two, without always having a guard for them.
        for symbol in self._symbols:
            replacement, bounds = env.replace(symbol), env.var_to_range[symbol]
            if replacement != symbol:
                yield sympy.Eq(symbol, replacement), Origin()
                continue
            yield sympy.Ge(symbol, bounds.lower, evaluate=False), Origin()
            if bounds.upper != int_oo:
                yield sympy.Le(symbol, bounds.upper), Origin()

    def _is_about_layout(self, symbol: Any) -> bool:
        assert self._env is not None
        layout = TensorProperty.STRIDE, TensorProperty.STORAGE_OFFSET
        sources = self._env.var_to_sources.get(symbol, [])
        return any(getattr(source, "prop", None) in layout for source in sources[:1])


def _can_be_computed(expression: Any) -> bool:
    return all(
        part.is_Symbol or part.is_Integer or part.is_Float or type(part) in _FUNCTIONS
        for part in sympy.preorder_traversal(expression)
    )


class ShapeWatcher:
    """Fills in a ``FrameShapes`` for each frame that this thread compiles."""

    def __init__(self) -> None:
        self._frame = FrameShapes()
        self._thread = threading.get_ident()
        #: The node that Dynamo is running on fake tensors, if any.
        self._call: _FakeCall | None = None

    def begin_frame(self) -> FrameShapes:
        self._frame = FrameShapes()
        return self._frame

    def note_input(self, tensor: Tensor, fake: Tensor, env: ShapeEnv) -> None:
        self._frame.add_input(tensor, fake, env)

    def install(self, patches: Patches) -> None:
        """Set Dynamo up for dynamic sizes, and note where each of its guards comes from."""
        # Two sizes that are equal in the example need not be equal in the next call.
        patches.enter_context(shape_config.patch(use_duck_shape=False))  # type: ignore[attr-defined]
        self._patch(patches, ShapeEnv, "evaluate_expr", self._evaluate)
        self._patch(patches, ShapeEnv, "_default_value_range", self._range_of_a_size)
        self._patch(patches, dynamo_utils, "run_node", self._run_on_fakes)
        self._patch(patches, torch._C, "_select_conv_backend", self._choose_kernel)

    def _patch(self, patches: Patches, owner: Any, name: str, method: Callable[..., Any]) -> None:
        """In this thread, have ``method`` called with the original function and its arguments."""
        original = getattr(owner, name)

        def patched(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != self._thread:
                return original(*args, **kwargs)
            return method(original, *args, **kwargs)

        patches.set(owner, name, patched)

    def _range_of_a_size(self, default_range: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        bounds = default_range(*args, **kwargs)
        return ValueRanges(min(bounds.lower, 1), bounds.upper)

    def _choose_kernel(self, select: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A convolution picks its kernel by size, and does so again in each call of a piece."""
        context = TracingContext.try_get()
        env = context and context.fake_mode and context.fake_mode.shape_env
        with env.suppress_guards() if env else contextlib.nullcontext():
            return select(*args, **kwargs)

    def _run_on_fakes(
        self, run_node: Callable[..., Any], tracer: Any, node: fx.Node, *arguments: Any
    ) -> Any:
        """Run a node as Dynamo does, and then decide what its questions about sizes were for."""
        args, kwargs, module = arguments
        # A call such as `squeeze_()` changes the shape of its argument.
        before = map_aggregate((args, kwargs), size_one.without_data)
        call = _FakeCall()
        outer, self._call = self._call, call
        try:
            result = run_node(tracer, node, args, kwargs, module)
        finally:
            self._call = outer
        # Any other result, as of `x.shape == (1, 4)`, is an answer that the model can branch on.
        is_operator = result is None or any(map(torch.is_tensor, tree_leaves(result)))
        for position in call.guards if is_operator else ():
            self._frame.origins[position] = self._frame.origins[position]._replace(is_operator=True)

        @functools.cache
        def keeps_its_shapes(point: Point, env: ShapeEnv) -> bool:
            return size_one.keeps_its_shapes(
                lambda args, kwargs: run_node(tracer, node, args, kwargs, module),
                before,
                result,
                point,
                env,
            )

        may_go_unguarded = is_operator and size_one.is_pytorchs(node)
        for question, env, ask_again in call.unguarded:
            # The call may have found meanwhile that two symbols are one.
            point = size_one.point_with_other_answer(question, env)
            if not (may_go_unguarded and point and keeps_its_shapes(point, env)):
                ask_again()
        return result

    def _evaluate(
        self, evaluate: Callable[..., Any], env: ShapeEnv, question: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Answer a question about sizes as Dynamo does, and note where it came from."""
        call = self._call
        if call is not None and size_one.point_with_other_answer(question, env):
            ask_again = functools.partial(env.evaluate_expr, question, *args, **kwargs)
            call.unguarded.append((question, env, ask_again))
            with env.suppress_guards():
                return evaluate(env, question, *args, **kwargs)
        position = len(env.guards)
        answer = evaluate(env, question, *args, **kwargs)
        if len(env.guards) > position:
            self._frame.origins[position] = Origin(TracingContext.extract_stack())
            if call is not None:
                call.guards.append(position)
        return answer


@dataclass
class _FakeCall:
    """The questions about sizes that one node has asked while it ran on fake tensors."""

    #: The positions of the guards that they led to.
    guards: list[int] = field(default_factory=list)
    #: Those that got none, each with whom it was put to, and with a function that asks it again.
    unguarded: list[tuple[Any, ShapeEnv, Callable[[], Any]]] = field(default_factory=list)
