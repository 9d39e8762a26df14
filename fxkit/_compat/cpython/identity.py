"""Make a function report each of its ``is`` tests.

Python asks an object about ``==`` and about its truth, but never about ``is``. So a tracer cannot
learn that ``if mask is None`` has branched on a traced value. This module rewrites the test::

    left is right    ->    (left, right) in test

Here ``test`` is a constant of the new code, whose ``__contains__`` gets both operands and answers.
The new instructions are longer than the old, so the jumps and the two tables of the code, of lines
and of exception handlers, are written anew.

Why nothing simpler works: a debugger's hook sees instructions but not their operands, and reading
the bytecode finds a tested variable but not ``options.get("mask") is None``.
"""

from __future__ import annotations

import dis
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType
from typing import Any

from fxkit._compat.cpython import bytecode
from fxkit._compat.cpython.bytecode import IdentityTest

#: The first and the last line and column of an instruction's source, each of which may be unknown.
Position = tuple[int | None, ...]
#: From Python 3.11 a test for ``None`` is part of the jump that follows it.
_JUMPS_ON_NONE = {
    code: dis.opmap[name.replace("NOT_NONE", "FALSE").replace("NONE", "TRUE")]
    for name, code in dis.opmap.items()
    if name.startswith("POP_JUMP") and name.endswith("NONE")
}
_JUMPS = frozenset({*dis.hasjrel, *dis.hasjabs})


@dataclass
class _Instruction:
    opcode: int
    argument: int
    #: The bytes that follow it, in which Python keeps an inline cache.
    cache_size: int
    position: Position
    #: Where it began in the old code, if it is the first for an old instruction.
    old_start: int | None = None
    #: For a jump: the old offsets of its opcode and of its target, and its old argument.
    jump: tuple[int, int, int] | None = None
    #: How many ``EXTENDED_ARG`` come before it.
    prefixes: int = 0


def with_identity_test(code: CodeType, test: IdentityTest) -> CodeType:
    """The rewritten code, or the very same if neither it nor the code inside it has an ``is``."""
    versions = _versions(code)
    if test not in versions:
        rewritten = _rewrite(code, test) if bytecode.is_readable() else code
        versions[test] = None if rewritten is code else rewritten
    return versions[test] or code


@bytecode.per_code
def _versions(code: CodeType) -> dict[IdentityTest, CodeType | None]:
    """The code that each test has given. It must not refer to ``code``."""
    return {}


@bytecode.per_code
def has_unreported_tests(code: CodeType) -> bool:
    """Whether the code itself has an ``is`` that is not rewritten."""
    opcodes = set(code.co_code[::2])
    return dis.opmap["IS_OP"] in opcodes or not opcodes.isdisjoint(_JUMPS_ON_NONE)


def _rewrite(code: CodeType, test: IdentityTest) -> CodeType:
    constants = [
        _rewrite(constant, test) if isinstance(constant, CodeType) else constant
        for constant in code.co_consts
    ]
    if not has_unreported_tests(code):
        is_same = list(map(id, constants)) == list(map(id, code.co_consts))
        return code if is_same else code.replace(co_consts=tuple(constants))
    program = [new for old in _decode(code) for new in _replacement(old, len(constants))]
    moved = _lay_out(program, len(code.co_code))
    tables: dict[str, Any] = {"co_linetable": bytes(_line_table(program, code.co_firstlineno))}
    if sys.version_info >= (3, 11):
        tables["co_exceptiontable"] = bytes(_exception_table(code, moved))
    return code.replace(
        co_code=b"".join(map(_encode, program)),
        co_consts=(*constants, test, None),
        co_stacksize=code.co_stacksize + 2,
        **tables,
    )


# Instructions.


def _decode(code: CodeType) -> Iterator[_Instruction]:
    listing, positions = list(dis.get_instructions(code)), _positions(code)
    ends = [*(old.offset for old in listing[1:]), len(code.co_code)]
    start = 0
    for old, end in zip(listing, ends, strict=True):
        if old.opcode != dis.EXTENDED_ARG:
            argument, position = old.arg or 0, positions[old.offset // 2]
            jump = (old.offset, old.argval, argument) if old.opcode in _JUMPS else None
            yield _Instruction(old.opcode, argument, end - old.offset - 2, position, start, jump)
            start = end


def _positions(code: CodeType) -> list[Position]:
    """One for every two bytes of the code."""
    if sys.version_info >= (3, 11):
        return list(code.co_positions())
    return [(line,) for start, end, line in code.co_lines() for _ in range(start, end, 2)]


def _replacement(old: _Instruction, test_index: int) -> list[_Instruction]:
    """The instructions for an old one. The constant ``None`` follows the test."""

    def new(name: str, argument: int) -> _Instruction:
        cache_size = _CONTAINS_CACHE_SIZE if name == "CONTAINS_OP" else 0
        return _Instruction(dis.opmap[name], argument, cache_size, old.position)

    def ask(is_negated: int) -> list[_Instruction]:
        pair, test = new("BUILD_TUPLE", 2), new("LOAD_CONST", test_index)
        return [pair, test, new("CONTAINS_OP", is_negated)]

    if old.opcode == dis.opmap["IS_OP"]:
        found = ask(old.argument)
    elif old.opcode in _JUMPS_ON_NONE:
        old.opcode = _JUMPS_ON_NONE[old.opcode]
        found = [new("LOAD_CONST", test_index + 1), *ask(0), old]
    else:
        return [old]
    found[0].old_start, old.old_start = old.old_start, None
    return found


def _lay_out(program: list[_Instruction], old_size: int) -> dict[int, int]:
    """Aim the jumps, and return the new offset for each old one.

    A jump that has grown may need a longer argument, which moves what follows, so this repeats.
    """
    while True:
        starts = [0, *itertools.accumulate(map(_size, program))]
        placed = list(zip(program, starts, strict=False))
        moved = {step.old_start: start for step, start in placed if step.old_start is not None}
        moved[old_size] = starts[-1]
        for step, start in placed:
            if step.jump is not None:
                source, target, argument = step.jump
                growth = moved[target] - target
                if step.opcode not in dis.hasjabs:
                    distance = moved[target] - (start + 2 * step.prefixes)
                    growth = abs(distance) - abs(target - source)
                step.argument = argument + growth // 2
        too_short = [step for step in program if step.argument >> 8 * (step.prefixes + 1) > 0]
        if not too_short:
            return moved
        for step in too_short:
            step.prefixes += 1


def _size(step: _Instruction) -> int:
    return 2 * step.prefixes + 2 + step.cache_size


def _encode(step: _Instruction) -> bytes:
    opcodes = [*[dis.EXTENDED_ARG] * step.prefixes, step.opcode]
    pairs = zip(opcodes, step.argument.to_bytes(len(opcodes), "big"), strict=True)
    return bytes(itertools.chain(*pairs)) + bytes(step.cache_size)


_CONTAINS_CACHE_SIZE = next(
    step.cache_size
    for step in _decode(compile("item in items", "<template>", "eval"))
    if step.opcode == dis.opmap["CONTAINS_OP"]
)


# Tables. CPython's `Objects/lnotab_notes.txt` and `InternalDocs/` describe the formats.


def _line_table(program: list[_Instruction], line: int) -> Iterator[int]:
    for step in program:
        own_line = step.position[0]
        delta = None if own_line is None else own_line - line
        line = line if own_line is None else own_line
        if sys.version_info >= (3, 11):
            yield from _locations(_size(step) // 2, delta, step.position)
        else:
            yield from _lines_of_3_10(_size(step), delta)


def _lines_of_3_10(size: int, delta: int | None) -> Iterator[int]:
    while delta is not None and abs(delta) > 127:
        part = 127 if delta > 0 else -127
        yield from (0, part % 256)
        delta -= part
    yield from (size, 128 if delta is None else delta % 256)


def _locations(units: int, delta: int | None, position: Position) -> Iterator[int]:
    """Entries of the long form, each of which covers up to eight units of two bytes."""
    line, end_line, *columns = position
    for first in range(0, units, 8):
        length = min(units - first, 8) - 1
        if delta is None or line is None:
            yield 0xF8 | length
            continue
        yield 0xF0 | length
        numbers = [-delta << 1 | 1 if delta < 0 else delta << 1, (end_line or line) - line]
        for number in (*numbers, *(0 if column is None else column + 1 for column in columns)):
            *low, high = _six_bit_digits(number)
            yield from (*(digit | 64 for digit in low), high)
        delta = 0


def _exception_table(code: CodeType, moved: dict[int, int]) -> Iterator[int]:
    for entry in vars(dis.Bytecode(code))["exception_entries"]:
        start, end, target = (moved[at] // 2 for at in (entry.start, entry.end, entry.target))
        encoded = []
        for number in (start, end - start, target, entry.depth << 1 | entry.lasti):
            *high, low = reversed(_six_bit_digits(number))
            encoded += [*(digit | 64 for digit in high), low]
        yield from (encoded[0] | 128, *encoded[1:])


def _six_bit_digits(number: int) -> list[int]:
    """Lowest first."""
    return [number >> shift & 63 for shift in range(0, max(number.bit_length(), 1), 6)]
