"""Let a dynamic size be 1, where the operators that ask about it do not care.

Dynamo takes a dynamic size to be 2 or more, and compiles again for 1. A stitch cannot do that, and
a batch of one is too common to refuse. So here a size may be 1, and the model's own ``n == 1`` is
guarded like any other question. But PyTorch's operators ask it too, at every step, to broadcast and
to choose strides. A piece calls them again, so their answers matter only for the shapes that Dynamo
has worked out for their results. For ``x`` of shape ``[s0]``::

    x.relu()      # [s0]. With s0 = 1 it is [1], as the formula says: no guard.
    x.squeeze()   # [s0]. With s0 = 1 it is []: a guard.
    x[:2]         # [2].  With s0 = 1 it is [1]: a guard.

To tell which, each such call is run again on fake tensors of the sizes at which an answer changes.
PyTorch's ``backed_size_oblivious`` assumes the first case, and can take this module's place once it
guards the others.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch._dynamo.exc import TorchDynamoException
from torch._subclasses import fake_tensor
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.node import map_aggregate
from torch.utils._pytree import tree_leaves
from torch.utils._sympy.functions import Mod, PythonMod

from fxkit._compat.patching import Patches

#: A value for each of some symbols.
Point = frozenset[tuple[Any, int]]
#: Up to this size a point is sought at which a computed size, such as ``s0 // 32``, is 1.
_LARGEST_TRIED = 64


@dataclass(frozen=True)
class _TensorType:
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device


def without_data(value: Any) -> Any:
    """What ``keeps_its_shapes`` needs of an argument: of a tensor, its type as it is now."""
    is_dense = isinstance(value, Tensor) and value.layout is torch.strided and not value.is_nested
    return _TensorType(value.shape, value.dtype, value.device) if is_dense else value


def is_pytorchs(node: fx.Node) -> bool:
    """Whether the node calls one of PyTorch's own functions, which is harmless to run again."""
    module = str(getattr(node.target, "__module__", ""))
    if module.startswith(("torch._ops", "torch.ops")):  # The user's operators are there too.
        return False
    return node.op == "call_method" or module.partition(".")[0] in (
        "torch",
        "_operator",
        "builtins",
    )


def point_with_other_answer(question: Any, env: ShapeEnv) -> Point | None:
    """For a question that only asks whether some size is 1, sizes at which its answer changes."""
    if not isinstance(question, sympy.Rel) or not isinstance(question.lhs, sympy.Expr):
        return None
    question, example = env.replace(question), env.backed_var_to_val
    if not question.free_symbols or not question.free_symbols <= example.keys():
        return None
    return _find_point(question, frozenset((s, example[s]) for s in question.free_symbols))


@functools.lru_cache(maxsize=4096)
def _find_point(question: Any, example: Point) -> Point | None:
    if not (_is_settled_from_two(question) or _compares_with_one(question)):
        return None
    values = dict(example)
    answer, symbols = question.xreplace(values), sorted(values, key=str)
    for size in range(1, min(_LARGEST_TRIED, max(values.values()))):
        for changed in (*([symbol] for symbol in symbols), symbols):
            point = dict.fromkeys(changed, sympy.Integer(size))
            try:
                if question.xreplace(values | point) != answer:
                    return frozenset(point.items())
            except ZeroDivisionError:  # No call with such sizes gets as far as the question.
                continue
    return None


def _is_settled_from_two(question: Any) -> bool:
    """Whether it has one answer for all sizes of 2 or more, as ``s0 * s1 > s1`` has."""
    from_two = {s: sympy.Dummy(integer=True, nonnegative=True) + 2 for s in question.free_symbols}
    difference = question.lhs - question.rhs
    if not difference.is_polynomial():
        return False
    return question.func(difference.xreplace(from_two).expand(), 0) in (sympy.true, sympy.false)


def _compares_with_one(question: Any) -> bool:
    """Whether it is ``size == 1``, or says that of strides, as ``8 * size == 8`` does."""
    if not isinstance(question, sympy.Eq | sympy.Ne):
        return False
    left, right = question.args
    if right == 0 and isinstance(left, Mod | PythonMod):
        left, right = left.args
    return 0 not in (left, right) and 1 in (left / right).as_numer_denom()


def keeps_its_shapes(
    run: Callable[[Any, Any], Any], arguments: Any, result: Any, point: Point, env: ShapeEnv
) -> bool:
    """Whether a call on fake tensors has, at other sizes, the shapes that its result predicts.

    Args:
        run: Makes the call, with the ``args`` and ``kwargs`` that it is given.
        arguments: Those two as the call had them, ``without_data``.
        result: What it returned, with symbolic sizes.
        point: The sizes that are to differ from the example's.
        env: Dynamo's record of the symbols.
    """
    example, changed = dict(env.backed_var_to_val), dict(point)
    # Sizes may have to agree, as for `y.view(rows, 4)`. Then those that do on the example go along.
    by_example = {example[symbol]: size for symbol, size in changed.items()}
    together = {symbol: by_example.get(size, size) for symbol, size in example.items()}
    with env.suppress_guards(), env.ignore_fresh_unbacked_symbols(), Patches() as patches:
        patches.set(fake_tensor.log, "disabled", True)
        for values in (example | changed, together):
            try:
                there = run(*map_aggregate(arguments, functools.partial(_at, values)))
                return _shapes_in(there, values) == _shapes_in(result, values)
            except (RuntimeError, ZeroDivisionError, TorchDynamoException):
                continue  # No call has such sizes.
    return False


def _at(values: dict[Any, Any], argument: Any) -> Any:
    """An argument as it would be if the symbols had these values."""
    if isinstance(argument, _TensorType):
        shape = [_at(values, size) for size in argument.shape]
        return torch.empty(shape, dtype=argument.dtype, device=argument.device)
    if isinstance(argument, torch.SymInt):
        size = sympy.sympify(argument.node.expr.xreplace(values))
        return int(size) if size.is_Integer else argument
    return argument


def _shapes_in(result: Any, values: dict[Any, Any]) -> list[list[str]]:
    """They are text, since to compare sizes that are still symbolic would be one more question."""
    tensors = filter(torch.is_tensor, tree_leaves(result))
    return [[str(_at(values, size)) for size in tensor.shape] for tensor in tensors]
