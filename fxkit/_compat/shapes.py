"""Symbolic sizes. SymPy is slow to import, so each function imports what it needs."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    FakeTensorMode,
)

from fxkit._compat.patching import Patches

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool
#: Stands in for a size that depends on a tensor's data.
LIKELY_SIZE = 8


def expression(value: Any) -> Any:
    """A number's SymPy expression, or the plain number if it has only one value."""
    if not isinstance(value, Symbolic):
        return value
    found = value.node.expr
    if found.free_symbols:
        return found
    return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(value)](found)


def hint(value: Any) -> Any:
    """The value that a number has in the example, or ``None`` if it depends on a tensor's data."""
    return value.node.hint if isinstance(value, Symbolic) else value


def estimate(value: Any, unknown: int = LIKELY_SIZE) -> Any:
    """The value that a number has in the example, with ``unknown`` for what depends on data."""
    if (example := hint(value)) is not None:
        return example
    env = value.node.shape_env
    formula = value.node.expr.xreplace(env.backed_var_to_val | env.real_tensor_prop_unbacked_vals)
    kind = float if isinstance(value, torch.SymFloat) else int
    return kind(formula.subs(dict.fromkeys(formula.free_symbols, unknown)))


def variable(index: int) -> Any:
    """The symbol that stands for a size in patterns and formulas: ``n0``, ``n1`` and so on."""
    import sympy

    return sympy.Symbol(f"n{index}", integer=True)


def evaluate(formula: Any, values: Mapping[Any, Any]) -> Any:
    """Compute a formula with Python's operators, so that symbolic values stay traced."""
    if not is_formula(formula):
        return formula
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_python_arithmetic(), dict(values), formula)


@functools.cache
def _python_arithmetic() -> type:
    """PyTorch's table of Python's operators, with the entry that it lacks, for ``int(n * 0.5)``."""
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    class Arithmetic(PythonReferenceAnalysis):
        @staticmethod
        def trunc_to_int(x: Any, dtype: torch.dtype) -> Any:
            return math.trunc(x)

    return Arithmetic


def assume(condition: Any) -> None:
    """Guard the graph on a condition, unless that depends on a tensor's data."""
    from torch.fx.experimental.symbolic_shapes import guard_or_true

    guard_or_true(condition)


def needs_values(error: BaseException) -> bool:
    """Whether the error comes from asking a fake tensor for a value, as an ``if`` does."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return isinstance(error, GuardOnDataDependentSymNode | DataDependentOutputException)


def is_formula(value: Any) -> bool:
    return hasattr(value, "free_symbols")


def equality(left: Any, right: Any) -> Any:
    import sympy

    return sympy.Eq(left, right)


def floor_division(dividend: Any, divisor: int) -> Any:
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv(dividend, divisor)


def unknown_number(mode: FakeTensorMode, kind: str) -> Any:
    """A ``"size"``, ``"SymInt"``, ``"float"`` or ``"bool"`` that depends on a tensor's data."""
    from torch.fx.experimental.symbolic_shapes import _constrain_range_for_size

    shapes: Any = mode.shape_env
    if kind == "float":
        return shapes.create_unbacked_symfloat()
    if kind == "bool":
        return shapes.create_unbacked_symbool()
    number = shapes.create_unbacked_symint()
    if kind == "size":
        _constrain_range_for_size(number, min=0)
    return number


class Sandbox:
    """Fake tensors with sizes of their own, so that trying a body constrains nobody's graph."""

    def __init__(self) -> None:
        from torch._functorch import config as functorch_config
        from torch.fx.experimental.symbolic_shapes import ShapeEnv

        self._shapes = ShapeEnv(duck_shape=False, specialize_zero_one=True)
        with functorch_config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            # The fallback would run an operator that has no fake for real, on zeros.
            self.mode = FakeTensorMode(
                shape_env=self._shapes,
                allow_non_fake_inputs=True,
                allow_fallback_kernels=False,
                static_shapes=True,
            )
        self._variables: dict[Any, Any] = {}

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make fake tensors. Composite operators take symbolic sizes, and ``get_ctx()`` works."""
        fakes = torch._library.fake_impl
        context = fakes.set_ctx_getter(lambda: fakes.FakeImplCtx(self.mode, None))
        with self.mode, enable_python_dispatcher(), context:
            yield

    def size(self, index: int, example: int, *, is_size: bool = True) -> Any:
        """A symbolic integer that stands for ``variable(index)``. A size is at least 2."""
        from torch._dynamo.source import ConstantSource
        from torch.fx.experimental.symbolic_shapes import DimDynamic

        source = ConstantSource(f"n{index}")
        create = self._shapes.create_symbol if is_size else self._shapes.create_unspecified_symbol
        symbol = create(example, source, dynamic_dim=DimDynamic.DYNAMIC)
        self._variables[symbol] = variable(index)
        return self._shapes.create_symintnode(symbol, hint=example, source=source)

    def sizes(self, examples: Sequence[int], numbers: Container[Any]) -> list[Any]:
        """A symbolic integer for each variable. Those among ``numbers`` are no sizes."""
        return [self.size(i, n, is_size=variable(i) not in numbers) for i, n in enumerate(examples)]

    def formula(self, value: Any) -> Any:
        """A number in terms of the variables, or ``None`` if it depends on a tensor's data."""
        found = expression(value)
        if not is_formula(found):
            return found
        known = found.free_symbols <= self._variables.keys()
        return found.xreplace(self._variables) if known else None

    def conditions(self) -> tuple[Any, ...]:
        """What the code that has run so far assumed about the variables."""
        assumed = [guard.expr for guard in self._shapes.guards]
        replaced = {symbol: self._shapes.replace(symbol) for symbol in self._variables}
        assumed += [equality(old, new) for old, new in replaced.items() if old != new]
        known = [fact for fact in assumed if fact.free_symbols <= self._variables.keys()]
        return tuple(dict.fromkeys(fact.xreplace(self._variables) for fact in known))

    def fixed(self) -> list[int]:
        """The variables that the code has pinned to their example's value."""
        values = map(self._shapes.replace, self._variables)
        return [index for index, value in enumerate(values) if value.is_number]

    def tied_variables(self) -> list[list[int]]:
        """The variables that the code has not pinned, in groups that must change together.

        Those are the ones that an equation joins, as ``n0 * n1 == n2 * n3``, if their values are
        equal.
        """
        symbols = list(self._variables)
        values = [self._shapes.backed_var_to_val[symbol] for symbol in symbols]
        groups = {index: {index} for index in range(len(symbols)) if index not in self.fixed()}
        for fact in self.conditions():
            joined = [
                i for i in groups if getattr(fact, "rel_op", "") == "==" and fact.has(variable(i))
            ]
            for first, second in itertools.combinations(joined, 2):
                if values[first] == values[second]:
                    groups |= dict.fromkeys(group := groups[first] | groups[second], group)
        return [sorted(group) for index, group in groups.items() if index == min(group)]

    def derived_variables(self) -> dict[int, Any]:
        """The formula of each variable that others determine, such as ``n0 * n1``."""
        facts = (fact.args for fact in self.conditions() if getattr(fact, "rel_op", "") == "==")
        sides = (pair for left, right in facts for pair in ((left, right), (right, left)))
        found = {
            one: other
            for one, other in sides
            if one.is_Symbol and not other.is_Atom and not other.has(one)
        }
        return {i: found[variable(i)] for i in range(len(self._variables)) if variable(i) in found}

    def bounds(self) -> set[int]:
        """The integers that the code has compared a size with, as in ``if n > 128``."""
        import sympy

        facts = (guard.expr for guard in self._shapes.guards)
        ordered = (fact for fact in facts if getattr(fact, "rel_op", "") in ("<", "<=", ">", ">="))
        sides = (side for fact in ordered for side in fact.args)
        return {abs(int(side)) for side in sides if isinstance(side, sympy.Integer)}


def has_read_values(mode: FakeTensorMode) -> bool:
    """Whether code in this mode has computed a number or a size from a tensor's data."""
    shapes: Any = mode.shape_env
    return any(map(shapes.is_unbacked_symint, shapes.var_to_range)) or any(
        symbol.name.startswith("zuf") for symbol in shapes.var_to_range
    )


def pins_a_variable(condition: Any) -> bool:
    """Whether a condition is of the form ``n0 == 8``."""
    return bool(
        getattr(condition, "rel_op", "") == "=="
        and condition.lhs.is_Symbol
        and condition.rhs.is_number
    )


def with_hint(number: Any, example: Any) -> Any:
    """A number from a tensor, for which Python that must know it gets the example's.

    The export notes each such use as an assertion.
    """
    if type(number) in (torch.SymInt, torch.SymFloat) and number.node.hint is None:
        number.node.shape_env.set_real_tensor_prop_unbacked_vals(number.node.expr, example)
        if isinstance(number, torch.SymInt) and example >= 0:
            torch._check(number >= 0)
    return number


def note_fixed_floats(patches: Patches, note: Callable[[torch.SymFloat], None]) -> None:
    """Have ``note`` called with each symbolic float that is replaced with its example."""
    from torch.fx.experimental.sym_node import SymNode

    original = SymNode.guard_float

    def guard_float(node: SymNode, *place: Any) -> Any:
        note(torch.SymFloat(node))
        return original(node, *place)

    patches.set(SymNode, "guard_float", guard_float)


def is_settled_from_two(condition: Any) -> bool:
    """Whether a condition has one answer for all sizes of 2 or more, as ``n * m > m`` has."""
    import sympy

    if not isinstance(condition, sympy.Rel) or not isinstance(condition.lhs, sympy.Expr):
        return isinstance(condition, bool)
    from_two = {s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in condition.free_symbols}
    difference = (condition.lhs - condition.rhs).xreplace(from_two)
    return difference.is_polynomial() and not condition.func(difference.expand(), 0).free_symbols


@contextlib.contextmanager
def without_logging() -> Iterator[None]:
    """A block in which an export does not report each use of ``with_hint``, nor a size of 1."""
    from torch._export import non_strict_utils
    from torch.fx.experimental import symbolic_shapes

    with Patches() as patches:
        for module in symbolic_shapes, non_strict_utils:
            patches.set(module.log, "disabled", True)
        yield


def export_for_all_paths(*args: Any, **options: Any) -> Any:
    """``torch.export.export``, with no guard for a size that only decides the length of a slice.

    Such a guard would keep out the inputs of every path but the example's. In that mode export
    also guards that sizes are not 1, which it otherwise just assumes, so those guards are dropped.
    """
    from torch.fx.experimental import _config

    with _config.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        program = torch.export.export(*args, **options)
    not_one = re.compile(r".* (!= 1|> 1|>= 2)|\(?(\d+) ?\*.* != \2")
    program._guards_code = [code for code in program._guards_code if not not_one.fullmatch(code)]
    return program
