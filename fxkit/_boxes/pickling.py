"""Pickle a box so that another process finds its own box, or makes an equal one.

A box that is a global is pickled by name, like a function. Any other is looked for in this order:

1. the very box, if the pickle is opened in the process that made it;
2. a box of this process that is like it, going by its name and its fingerprints;
3. a new box, made from a recipe: its target, its options and its registered functions.
"""

from __future__ import annotations

import dis
import functools
import itertools
import math
import pickle
import sys
import types
import uuid
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from fxkit._errors import FxkitError
from fxkit._operators.constants import describe_constant
from fxkit._operators.plan import digest
from fxkit._state import unpickling
from fxkit._state.equality import ATOMS, is_immutable
from fxkit._state.functions import code_text, nested_code, surroundings
from fxkit._stored import stored

#: A box's fingerprint, its deep fingerprint, and the number of later boxes that have both.
Description = tuple[str | None, str | None, int]

_PROCESS = uuid.uuid4().hex
_serials = itertools.count()
#: Every box of this process, oldest first.
_boxes: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def remember(box: Any) -> None:
    """Number a new box, so that pickles can find it."""
    box.serial = next(_serials)
    _boxes[box.serial] = box


def reduce(box: Any) -> str | tuple[Any, ...]:
    """``Box.__reduce__``."""
    parts = box.__qualname__.split(".")
    module: Any = sys.modules.get(box.__module__)
    if functools.reduce(lambda owner, name: getattr(owner, name, None), parts, module) is box:
        return str(box.__qualname__)
    registered = box.backward, box.fake, box.onnx, box.kernels
    try:
        recipe = pickle.dumps((box.recipe, box.options, registered), protocol=4)
    except (pickle.PicklingError, AttributeError, TypeError):  # It has a lambda or a local class.
        recipe = None
    owner = getattr(box.target, "__module__", None) or "torch"
    descriptions = {
        sys.implementation.cache_tag: _describe(box, code_text),
        "any": _describe(box, portable_text),
    }
    return load_box, (box.name, (_PROCESS, box.serial), owner, descriptions, recipe)


def _describe(box: Any, text_of: CodeText) -> Description:
    shallow, deep = fingerprint(box, text_of), deep_fingerprint(box, text_of)
    later = [
        other
        for other in _named(box.name)
        if other.serial > box.serial
        and (fingerprint(other, text_of), deep_fingerprint(other, text_of)) == (shallow, deep)
    ]
    return shallow, deep, len(later)


@stored("load_box")
def load_box(
    name: str,
    origin: tuple[str, int],
    owner: str,
    descriptions: dict[str, Description],
    recipe: bytes | None,
) -> Any:
    """The box that ``reduce`` described. ``origin`` is its process and its number there."""
    if origin[0] == _PROCESS and (box := _boxes.get(origin[1])):
        return box
    unpickling.imported(owner)
    exact = descriptions.get(sys.implementation.cache_tag)
    description, text_of = (exact, code_text) if exact else (descriptions["any"], portable_text)
    return _find(name, description, lambda box: text_of, recipe) or _rebuild(name, recipe)


@stored("find_box")
def load_box_of_format_1(
    name: str, origin: tuple[Any, ...], owner: str, shallow: str | None, recipe: bytes | None
) -> Any:
    """Like ``load_box``. Only some of these files have the rest of a description in ``origin``."""
    unpickling.imported(owner)
    padded: tuple[Any, ...] = (*origin, None, 0)
    _, serial, deep, later = padded[:4]

    def text_for(box: Any) -> CodeText:
        code = getattr(box.body, "__code__", text_for.__code__)
        texts = list(format_1_texts(code))
        return next((text for text in texts if fingerprint(box, text) == shallow), texts[0])

    box = _find(name, (shallow, deep, later), text_for, recipe)
    if box is None and recipe is None:
        box = _from_another_python(name, serial)
    return box or _rebuild(name, recipe)


def _named(name: str) -> list[Any]:
    return [box for box in list(_boxes.values()) if box.name == name]


def _find(
    name: str, description: Description, text_for: Callable[[Any], CodeText], recipe: bytes | None
) -> Any:
    """The box of this process that is like the described one, unless a new one should be made."""
    shallow, deep, later = description
    alike = [box for box in _named(name) if fingerprint(box, text_for(box)) == shallow]
    if not alike or not (recipe is None or shallow is None or alike[-1].is_mark):
        return None
    if shallow is None or deep is None:
        return alike[-1]
    # One factory may make several boxes. They differ in their closures, or else in their turn.
    found = [deep_fingerprint(box, text_for(box)) for box in alike]
    if deep not in found and len(set(found)) > 1:
        raise FxkitError(
            f"There are several boxes {name}, and none is like the one that was saved. "
            "Create it as the program that saved it did, or give each box a name= of its own."
        )
    twins = [box for box, own in zip(alike, found, strict=True) if own == deep] or alike
    return twins[-1 - later] if later < len(twins) and not twins[-1].is_mark else twins[-1]


def _from_another_python(name: str, serial: int) -> Any:
    """Format 1 holds only a digest of bytecode, which no other version of Python can compare.

    A lambda is then found as a named function is, whatever its code: by its name if that is
    enough, and else by its turn. A box that closes over a literal is one of a factory's, and the
    wrong one would differ in just that literal, so it is not guessed at.
    """
    boxes = _named(name)
    boxes = boxes if len(boxes) == 1 else [box for box in boxes if box.serial == serial]
    if not boxes or not is_known_by_its_code(boxes[0]):
        return None
    if closed_over_literals(boxes[0]):
        raise FxkitError(
            f"Box {name} is not like the one that was saved. Create it as the program that saved "
            "it did. If that ran on another version of Python, load and save the file there once "
            "with this version of fxkit, and it will open anywhere."
        )
    code = boxes[0].body.__code__
    warnings.warn(
        f"This file of format 1 was written by another version of Python, or box {name} has "
        f"changed since. Its body is taken to be the one at {code.co_filename}:"
        f"{code.co_firstlineno}. Check that, and save the file again.",
        stacklevel=2,
    )
    return boxes[0]


def _rebuild(name: str, recipe: bytes | None) -> Any:
    if recipe is None:
        raise FxkitError(
            f"Box {name} is made of local functions or classes, so it cannot be rebuilt from a "
            "file. Create it before loading, as the program that saved it did."
        )
    (make, *arguments), options, registered = unpickling.loads(recipe)
    if getattr(make, "__module__", None) != "fxkit._stored" or not make.__name__.endswith("_box"):
        raise FxkitError(f"The recipe of box {name} is damaged. Save the file again.")
    box = make(*arguments, options)
    box.name = name  # Its class or function may have another path by now.
    box.backward, box.fake, box.onnx, box.kernels = registered
    box.is_bare = not (box.backward or box.onnx or box.kernels)
    return box


# Recognise, in another process, a box that pickle cannot name, such as one made of a lambda.
#
# Two lambdas of one module get the same operator name, and so do all boxes from one factory:
#
#     def scaled(factor):
#         return fxkit.wrap(lambda x: x * factor)
#
# A fingerprint tells them apart by their code and by what they close over. Bytecode differs between
# versions of Python, so a file holds two: one of the bytecode, for the version that wrote it, and
# one of the names, constants and operators in the code, for all others.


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
