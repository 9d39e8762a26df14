"""Recognise, in another process, a box that pickle cannot name, such as one made of a lambda.

Two lambdas of one module get the same operator name, and so do all boxes from one factory::

    def scaled(factor):
        return fxkit.wrap(lambda x: x * factor)

A fingerprint tells them apart by their code and by what they close over. Bytecode differs between
versions of Python, so a file holds two: one of the bytecode, for the version that wrote it, and one
of the names, constants and operators in the code, for all others.
"""

from __future__ import annotations

import dis
import functools
import itertools
import math
import types
from collections.abc import Callable, Iterator
from typing import Any

from fxkit._boxes.ops.flatten.constants import describe_constant
from fxkit._boxes.ops.plan import digest
from fxkit._objects.equality import ATOMS, is_immutable
from fxkit._objects.functions import code_text, nested_code, surroundings

#: Gives the text that stands for some code.
CodeText = Callable[[types.CodeType], str]

#: Python 3.10 has an instruction for each operator. Later versions name the operator itself.
_OPERATORS_OF_3_10 = {
    "ADD": "+",
    "SUBTRACT": "-",
    "MULTIPLY": "*",
    "TRUE_DIVIDE": "/",
    "FLOOR_DIVIDE": "//",
    "MODULO": "%",
    "POWER": "**",
    "MATRIX_MULTIPLY": "@",
    "LSHIFT": "<<",
    "RSHIFT": ">>",
    "AND": "&",
    "OR": "|",
    "XOR": "^",
}
_MOST_ORDERS = 5040


def fingerprint(box: Any, text_of: CodeText) -> str | None:
    """A digest of a box's own code and the literals in its closure. ``None`` if it has a name."""
    if box.options.get("name") is not None:
        return None
    if not is_known_by_its_code(box):
        return type(box.body).__name__ + getattr(box.body, "__name__", "")
    return digest(text_of(box.body.__code__), closed_over_literals(box))


def is_known_by_its_code(box: Any) -> bool:
    """Whether its body is a lambda or a local function, whose name says too little."""
    return hasattr(box.body, "__code__") and "<" in box.__qualname__ and not box.is_module


def closed_over_literals(box: Any) -> list[Any]:
    return [value for value in _cells(box.body) if type(value) in ATOMS]


def deep_fingerprint(box: Any, text_of: CodeText) -> str:
    """A digest that also covers defaults, and the functions and partials in the closure."""

    def outline(value: Any, depth: int) -> Any:
        if depth and isinstance(value, types.FunctionType):
            parts = *_cells(value), value.__defaults__, *(value.__kwdefaults__ or {}).values()
            return text_of(value.__code__), outline(parts, depth - 1)
        if depth and isinstance(value, functools.partial):
            return outline((value.func, value.args, *value.keywords.items()), depth - 1)
        if type(value) is tuple:
            return [outline(part, depth) for part in value]
        # What is mutable may differ from run to run, so only its type counts.
        return describe_constant(value if is_immutable(value) else type(value))

    return digest(outline(box.body, depth=4))


def _cells(function: types.FunctionType) -> list[Any]:
    return [value for key, value in surroundings(function) if isinstance(key, int)]


def portable_text(code: types.CodeType) -> str:
    """The names, constants and operators in some code, on which all versions of Python agree."""
    return repr(sorted(set(_words(code))))


def _words(code: types.CodeType) -> Iterator[str]:
    # An inlined comprehension adds to the variables, and annotations come and go.
    yield from (name for name in code.co_names if not name.startswith("__"))
    for step in dis.get_instructions(code):
        kind, _, operator = step.opname.partition("_")
        if step.opcode in dis.hasconst:
            yield from _literals(code.co_consts[step.arg or 0])
        elif step.opname == "LOAD_SMALL_INT":
            yield repr(step.argval)
        elif step.opname == "COMPARE_OP":
            yield step.argval
        elif step.opname == "BINARY_OP" and step.argrepr != "[]":
            yield step.argrepr.removesuffix("=")
        elif kind in ("BINARY", "INPLACE") and operator in _OPERATORS_OF_3_10:
            yield _OPERATORS_OF_3_10[operator]
        elif step.opname in ("UNARY_NEGATIVE", "UNARY_INVERT"):
            yield step.opname
    for inner in nested_code(code):
        yield from _words(inner)


def _literals(constant: Any) -> Iterator[str]:
    """The numbers and strings in a constant. Compilers differ in how they fold and add others."""
    if isinstance(constant, slice):
        constant = constant.start, constant.stop, constant.step
    if isinstance(constant, tuple | frozenset):
        for part in constant:
            yield from _literals(part)
    elif type(constant) in (int, float, complex, bytes) or (
        type(constant) is str and "<locals>" not in constant
    ):
        yield repr(constant)


def format_1_texts(code: types.CodeType) -> Iterator[CodeText]:
    """Each way in which format 1 may have spelled the code, as it left sets in hash order."""

    def sets_in(code: types.CodeType) -> list[frozenset[Any]]:
        own = [constant for constant in code.co_consts if isinstance(constant, frozenset)]
        return own + [found for inner in nested_code(code) for found in sets_in(inner)]

    sets = list(dict.fromkeys(sets_in(code)))
    yield functools.partial(code_text, ordered=list)
    if 1 < math.prod(math.factorial(len(items)) for items in sets) <= _MOST_ORDERS:
        for orders in itertools.product(*map(itertools.permutations, sets)):
            yield functools.partial(code_text, ordered=dict(zip(sets, orders, strict=True)).get)
