"""Symbolic sizes. Importing this imports SymPy."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import (
    DimDynamic,
    ShapeEnv,
    _constrain_range_for_size,
    guard_or_true,
)
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

__all__ = ["guard_or_true"]

Symbolic = torch.SymInt | torch.SymFloat | torch.SymBool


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


def variable(index: int) -> Any:
    return sympy.Symbol(f"n{index}", integer=True, positive=True)


def evaluate(formula: Any, values: Mapping[Any, Any]) -> Any:
    """Compute a formula with Python's operators, so that symbolic values stay traced."""
    if not isinstance(formula, sympy.Basic):
        return formula
    return sympy_interp(PythonReferenceAnalysis, dict(values), formula)


def equality(left: Any, right: Any) -> Any:
    return sympy.Eq(left, right)


def unknown_number(mode: FakeTensorMode, kind: str) -> Any:
    """A ``"size"``, ``"SymInt"``, ``"float"`` or ``"bool"`` that depends on a tensor's data."""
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
        self._shapes = ShapeEnv(duck_shape=False, specialize_zero_one=True)
        with torch._functorch.config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
            # The fallback would run an operator that has no fake for real, on zeros.
            self.mode = FakeTensorMode(
                shape_env=self._shapes,
                allow_non_fake_inputs=True,
                allow_fallback_kernels=False,
                static_shapes=True,
            )
        self._variables: dict[Any, Any] = {}

    def size(self, index: int, example: int) -> Any:
        """A symbolic size that stands for ``variable(index)``."""
        source = ConstantSource(f"n{index}")
        symbol = self._shapes.create_symbol(example, source, dynamic_dim=DimDynamic.DYNAMIC)
        self._variables[symbol] = variable(index)
        return self._shapes.create_symintnode(symbol, hint=example, source=source)

    def formula(self, value: Any) -> Any:
        """A number in terms of the variables, or ``None`` if it depends on a tensor's data."""
        found = expression(value)
        if not isinstance(found, sympy.Basic):
            return found
        known = found.free_symbols <= self._variables.keys()
        return found.xreplace(self._variables) if known else None

    def conditions(self) -> tuple[Any, ...]:
        """What the code that has run so far assumed about the variables."""
        assumed = [guard.expr for guard in self._shapes.guards]
        replaced = {symbol: self._shapes.replace(symbol) for symbol in self._variables}
        assumed += [sympy.Eq(old, new) for old, new in replaced.items() if old != new]
        known = [one for one in assumed if one.free_symbols <= self._variables.keys()]
        return tuple(dict.fromkeys(one.xreplace(self._variables) for one in known))

    def fixed(self) -> list[int]:
        """The variables that the code has pinned to their example's value."""
        return [i for i, one in enumerate(self._variables) if self._shapes.replace(one).is_number]

    def estimate(self, value: Any) -> int:
        """A likely value, which is enough to tell the order of strides."""
        found = expression(value)
        if not isinstance(found, sympy.Basic) or (example := hint(value)) is not None:
            return int(example if isinstance(found, sympy.Basic) else found)
        return int(found.xreplace(dict.fromkeys(found.free_symbols, sympy.Integer(8))))


def python_dispatcher() -> Any:
    """The context in which PyTorch's composite operators can take symbolic sizes."""
    return torch._dispatch.python.enable_python_dispatcher()


def fake_context(mode: FakeTensorMode) -> Any:
    """The context in which ``torch.library.get_ctx()`` works."""
    fakes = torch._library.fake_impl
    return fakes.set_ctx_getter(lambda: fakes.FakeImplCtx(mode, None))
