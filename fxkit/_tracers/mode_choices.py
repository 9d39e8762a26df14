"""Read ``self.p if self.training else 0.0`` as one number that follows the mode.

Most transformers ask about their mode only in this way. Taken as a branch, it would cost a second
run of the whole model.
"""

from __future__ import annotations

import dis
import functools
from dataclasses import dataclass
from types import CodeType
from typing import Any, NamedTuple

from torch import nn

from fxkit._compat import bytecode
from fxkit._tracers.recording.current import recording

_LOADS = ("LOAD_FAST", "LOAD_FAST_BORROW", "LOAD_DEREF")


class _Arm(NamedTuple):
    """A constant, or attributes of the object whose flag is tested."""

    path: tuple[str, ...]
    constant: Any = None

    def read(self, owner: Any) -> Any:
        return functools.reduce(getattr, self.path, owner) if self.path else self.constant

    def peek(self, owner: Any) -> Any:
        """The value if no code has to run for it, and else ``None``."""
        for name in self.path:
            stored = getattr(owner, "__dict__", {})
            if name not in stored and name not in stored.get("_modules", ()):
                return None
            owner = getattr(owner, name)
        return owner if self.path else self.constant


@dataclass(frozen=True, eq=False)
class Choice:
    """``choice[owner]`` stands for the whole expression."""

    training: _Arm
    evaluating: _Arm

    def __getitem__(self, owner: Any) -> Any:
        run = recording()
        if run is not None and isinstance(owner, nn.Module):
            values = self.training.peek(owner), self.evaluating.peek(owner)
            if all(type(value) is float for value in values):
                return run.number_by_mode(owner, *values)
        return (self.training if owner.training else self.evaluating).read(owner)


def replace_choices(code: CodeType, program: bytearray, constants: list[Any]) -> None:
    """Overwrite each such expression in ``program`` with a lookup in a ``Choice``."""
    for start, end, choice in _choices(code) if "training" in code.co_names else ():
        if len(constants) < 256:
            load = bytes([dis.opmap["LOAD_CONST"], len(constants)])
            steps = load + code.co_code[start : start + 2] + _subscript()
            program[start:end] = steps + bytes([dis.opmap["NOP"], 0]) * (
                (end - start - len(steps)) // 2
            )
            constants.append(choice)


@functools.cache
def _subscript() -> bytes:
    """How this Python spells ``a[b]`` once both are loaded."""
    code = (lambda a, b: a[b]).__code__
    *_, subscript, last = bytecode.instructions(code)
    return code.co_code[subscript.offset : last.offset]


@bytecode.per_code
def _choices(code: CodeType) -> list[tuple[int, int, Choice]]:
    listing, found = bytecode.instructions(code), []
    positions = {one.offset: index for index, one in enumerate(listing)}
    targets = [one.argval for one in listing if one.opcode in (*dis.hasjrel, *dis.hasjabs)]
    for index, (load, flag, test) in enumerate(zip(listing, listing[1:], listing[2:])):  # noqa: B905
        is_flag = (flag.opname, flag.argval) == ("LOAD_ATTR", "training")
        is_test = test.opname.startswith("POP_JUMP") and test.opname.endswith(("TRUE", "FALSE"))
        if not (is_flag and is_test and load.opname in _LOADS and (load.arg or 0) < 256):
            continue
        second = positions.get(test.argval, 0)
        skip = listing[second - 1]
        if second <= index or skip.opname != "JUMP_FORWARD" or skip.argval not in positions:
            continue
        first_arm = _arm(load, listing[index + 3 : second - 1])
        second_arm = _arm(load, listing[second : positions[skip.argval]])
        is_closed = sum(load.offset < target < skip.argval for target in targets) == 1
        if first_arm and second_arm and is_closed:
            arms = (first_arm, second_arm)[:: 1 if test.opname.endswith("FALSE") else -1]
            found.append((load.offset, skip.argval, Choice(*arms)))
    return found


def _arm(owner: dis.Instruction, steps: bytecode.Instructions) -> _Arm | None:
    if [one.opname for one in steps] == ["LOAD_CONST"]:
        return _Arm((), steps[0].argval)
    if len(steps) < 2 or (steps[0].opname, steps[0].argval) != (owner.opname, owner.argval):
        return None
    is_path = all(
        one.opname == "LOAD_ATTR" and not dis.stack_effect(one.opcode, one.arg) for one in steps[1:]
    )
    return _Arm(tuple(one.argval for one in steps[1:])) if is_path else None
