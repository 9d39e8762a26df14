"""What a function or a class may assign when it runs, as far as its code tells."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import types

from fxkit._errors import is_user_file


@functools.lru_cache(maxsize=4096)
def assigns_variables(code: types.CodeType) -> bool:
    """Whether it, or code nested in it, may assign a cell or a global."""
    if any(one.opname in ("STORE_DEREF", "STORE_GLOBAL") for one in dis.get_instructions(code)):
        return True
    nested = (one for one in code.co_consts if isinstance(one, types.CodeType))
    return any(map(assigns_variables, nested))


@functools.lru_cache(maxsize=4096)
def assigned_attributes(code: types.CodeType, *, augmented: bool = True) -> frozenset[str]:
    """The attributes that the code assigns, of whatever object, with or without ``a.b += c``."""
    return frozenset(
        step.argval
        for last, step in itertools.pairwise(dis.get_instructions(code))
        if step.opname == "STORE_ATTR" and (augmented or last.opname not in ("SWAP", "ROT_TWO"))
    )


def methods_behind(kind: type, *entries: str) -> list[types.FunctionType]:
    """The user's methods that the entries may lead to, without their decorators."""
    found, seen, pending = list[types.FunctionType](), {"__init__"}, set(entries)
    while pending:
        seen |= pending
        members = [vars(one)[name] for one in kind.__mro__ for name in vars(one).keys() & pending]
        methods = [one.__func__ if type(one) is staticmethod else one for one in members]
        methods = [inspect.unwrap(one) for one in methods if isinstance(one, types.FunctionType)]
        functions = [one for one in methods if isinstance(one, types.FunctionType)]
        new = [one for one in functions if is_user_file(one.__code__.co_filename)]
        found += new
        pending = {name for one in new for name in one.__code__.co_names} - seen
    return found
