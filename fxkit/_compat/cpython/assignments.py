"""What a function or a class may assign when it runs, as far as its code tells."""

from __future__ import annotations

import dis
import functools
import inspect
import types

from fxkit._errors import is_user_file


@functools.lru_cache(maxsize=4096)
def assigned_variables(code: types.CodeType) -> frozenset[str]:
    """The globals, and the variables of its closure, that it or code nested in it may assign."""
    stores = ("STORE_DEREF", "STORE_GLOBAL")
    own = frozenset(step.argval for step in dis.get_instructions(code) if step.opname in stores)
    nested = (constant for constant in code.co_consts if isinstance(constant, types.CodeType))
    return own.union(*map(assigned_variables, nested)).difference(code.co_cellvars)


@functools.lru_cache(maxsize=4096)
def assigned_attributes(code: types.CodeType) -> frozenset[str]:
    """The attributes that the code assigns, of whatever object."""
    steps = dis.get_instructions(code)
    return frozenset(step.argval for step in steps if step.opname == "STORE_ATTR")


def methods_behind(kind: type, *entries: str) -> list[types.FunctionType]:
    """The user's methods that the entries may lead to, without their decorators."""
    found, seen, pending = list[types.FunctionType](), {"__init__"}, set(entries)
    while pending:
        seen |= pending
        tables = map(vars, kind.__mro__)
        members = (table[name] for table in tables for name in pending & table.keys())
        methods = list(filter(None, map(_users_function, members)))
        found += methods
        pending = {name for method in methods for name in method.__code__.co_names} - seen
    return found


def _users_function(member: object) -> types.FunctionType | None:
    member = member.__func__ if type(member) is staticmethod else member
    function = inspect.unwrap(member) if isinstance(member, types.FunctionType) else None
    if isinstance(function, types.FunctionType) and is_user_file(function.__code__.co_filename):
        return function
    return None
