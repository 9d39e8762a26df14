"""What generated graphs call. Pickled graphs refer to these functions by name."""

from __future__ import annotations

import collections
import contextlib
import operator
import types
from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor, fx, nn
from torch.fx.immutable_collections import immutable_dict, immutable_list

from fxkit._compat.shapes import expression
from fxkit._compat.tracing import (
    backward_hooks_of,
    constant_under_dynamo,
    is_in_dispatch_mode,
    is_known_to_hold,
    specialised,
    switch_back,
    switch_mode,
)
from fxkit._errors import GuardError
from fxkit._graph.effects import define_effect, has_effect, stays_a_node
from fxkit._state.functions import rebound
from fxkit._state.structure import LITERALS, attributes_of, builtin_base, is_structure, items_of
from fxkit._stored import stored

# `no_grad`, autocast and inference mode, as a node that enters and a node that leaves.


class Entered:
    """A mode that is switched on, inside the mode ``outer``."""

    def __init__(self, kind: str, before: Any, outer: Entered | None) -> None:
        self.kind, self.before, self.outer = kind, before, outer
        self.is_open = True


@stored("enter_mode")
@has_effect
def enter_mode(kind: str, *settings: Any, outer: Entered | None = None) -> Entered:
    """Enter ``("grad", enabled)``, ``("inference", enabled)`` or ``("autocast", *arguments)``."""
    return Entered(kind, switch_mode(kind, *settings), outer)


@stored("leave_mode")
@has_effect
def leave_mode(entered: Entered) -> None:
    if entered.is_open:
        entered.is_open = False
        switch_back(entered.kind, entered.before)


def callers_grad_mode(entered: Entered | None) -> bool:
    enabled = torch.is_grad_enabled()
    while entered is not None:
        enabled = entered.before if entered.kind == "grad" else enabled
        entered = entered.outer
    return enabled


def leave_all(entered: Entered | None) -> None:
    """Give the caller their own modes back, before an error is raised."""
    while entered is not None:
        leave_mode(entered)
        entered = entered.outer


def leave_after_error(traceback: TracebackType | None) -> None:
    """Leave the modes that the generated code at the top of ``traceback`` was in."""
    if traceback is not None:
        for value in reversed(list(traceback.tb_frame.f_locals.values())):
            if isinstance(value, Entered):
                leave_mode(value)


# Nodes that check that an input takes the traced path.


NUMBERS = (int, float, torch.SymInt, torch.SymFloat)
#: An object that contains itself is described down to here.
_DEEPEST = 8
_ASPECTS = {"bool": "the condition", "len": "the length", "ndim": "the number of dimensions"}
_FIX = (
    "Trace with an input like this one in more_examples=[(args, kwargs)], or keep the code whole "
    "with wrap= or leaves=."
)


def describe(value: Any, exact: bool = True, depth: int = 0, opens_objects: bool = True) -> str:
    """The kind of a value: its structure and its constants, with numbers only if ``exact``."""
    if isinstance(value, Tensor):
        return "Tensor"
    if value is None:
        return "None"
    if not exact and isinstance(value, NUMBERS) and not isinstance(value, bool):
        return "int" if isinstance(value, int | torch.SymInt) else "float"
    if torch.compiler.is_dynamo_compiling() and type(value) in (int, float):
        value = specialised(value)
    if isinstance(value, (*LITERALS, *NUMBERS)):
        return f"{value!r}"
    name = _name_of(type(value))
    is_closed = depth > 0 and not (opens_objects or isinstance(value, tuple | list | dict))
    if not is_structure(value) or is_closed or depth > _DEEPEST:
        return f"<{name}>"
    items, inner = items_of(value), (exact, depth + 1, opens_objects)
    if isinstance(items, dict):
        parts = [f"{key!r}: {describe(item, *inner)}" for key, item in items.items()]
    else:
        parts = [describe(item, *inner) for item in items or ()]
    parts += [f"{key}={describe(item, *inner)}" for key, item in attributes_of(value).items()]
    return f"{name}({', '.join(sorted(parts) if name == 'set' else parts)})"


def outline_of(value: Any) -> str:
    """Like ``describe``, but it leaves open what a ``TracedObject`` stands for.

    In a tuple, that is whether an item is a tensor or ``None``, and which dtype or device it is.
    Of an object that lies inside another, it gives only the class.
    """
    if type(value) is tuple:
        return f"tuple({', '.join([_outline_of_item(item) for item in value])})"
    return describe(value, exact=False, opens_objects=False)


def _outline_of_item(item: Any) -> str:
    if item is None or isinstance(item, Tensor):
        return "Tensor or None"
    if isinstance(item, torch.dtype | torch.device):
        return "dtype" if isinstance(item, torch.dtype) else "device"
    return outline_of(item) if type(item) is tuple else describe(item, False, 1, False)


@constant_under_dynamo
def _name_of(kind: type) -> str:
    """The interpreter's immutable containers count as plain ones."""
    if kind is list or kind is immutable_list:
        return "list"
    if kind is dict or kind is immutable_dict:
        return "dict"
    return "tuple" if kind is tuple else kind.__name__


def look_at(value: Any, aspect: str) -> Any:
    """One aspect of a value. Any other than those named here is an attribute."""
    if aspect in ("value", "identity", "bool"):
        return value
    if aspect == "kind":
        return describe(value)
    if aspect == "structure":
        return describe(value, exact=False)
    if aspect == "outline":
        return outline_of(value)
    if aspect == "scalarness":
        return value.ndim == 0 if isinstance(value, Tensor) else isinstance(value, NUMBERS)
    if aspect == "class":
        return _name_of(type(value))
    if aspect == "presence":
        return value is not None
    if aspect == "len":
        return len(value)
    if aspect == "dtypes":
        return tuple(dict.fromkeys([tensor.dtype for tensor in value]))
    if aspect == "distinctness":
        return _are_distinct(*value)
    if aspect == "extras":  # fx.Interpreter passes a list for both *args and **kwargs.
        return describe(value if isinstance(value, dict) else tuple(value)) if value else "nothing"
    return getattr(value, aspect)


def _are_distinct(some: Sequence[Any], others: Sequence[Any]) -> bool:
    """Whether each of ``some`` comes only once among them all."""
    if torch.compiler.is_dynamo_compiling():
        return not any(a is b for at, a in enumerate(some) for b in (*some[:at], *others))
    return len(set(map(id, some)) - set(map(id, others))) == len(some)


@stored("holds")
@stays_a_node
def holds(value: Any, aspect: str, expected: Any) -> Any:
    """Whether that aspect of the value is as expected: a bool, a symbolic one or a tensor."""
    found = look_at(value, aspect)
    if aspect == "identity":
        return found is expected
    if aspect != "bool":
        return found == expected if expected == expected else found != found
    if isinstance(found, Tensor):
        found = found.reshape(()).bool()
        return found if expected else ~found
    if isinstance(found, int | float | torch.SymInt | torch.SymFloat) and type(found) is not bool:
        return found != 0 if expected else found == 0
    if not isinstance(found, bool | torch.SymBool):
        found = bool(found)
    if found is True or found is False:  # Dynamo refuses `sym_not` of a plain bool.
        return found is expected
    return found if expected else torch.sym_not(found)


@stored("guard")
@has_effect
def guard(
    value: Any,
    aspect: str,
    expected: Any,
    where: str,
    modes: Entered | None = None,
    fix: str = _FIX,
    leaf: str = "",
) -> None:
    """Raise ``GuardError`` unless that aspect of the value is what the example had.

    ``leaf`` names the call that ``auto_leaves`` would keep whole in order to avoid this guard.
    """
    if isinstance(value, fx.Proxy):
        options = ({} if fix == _FIX else {"fix": fix}) | ({"leaf": leaf} if leaf else {})
        value.tracer.create_proxy("call_function", guard, (value, aspect, expected, where), options)
    elif _is_captured(ok := holds(value, aspect, expected)):
        message = f"{_summary(aspect, expected)}.\n  {where}\n{with_auto_leaves(fix, leaf)}"
        _check_later(ok, message, False, modes)
    elif not ok:
        leave_all(modes)
        found = not expected if aspect == "bool" else look_at(value, aspect)
        found = "this one" if aspect == "identity" else found
        what = f"{_summary(aspect, expected)} and is now {found}."
        raise GuardError(f"{what}\n  {where}\n{with_auto_leaves(fix, leaf)}")


def with_auto_leaves(fix: str, leaf: str) -> str:
    """Some advice, extended by ``auto_leaves`` if there is a call that it would keep whole."""
    return f"{fix} Or trace with auto_leaves=True, which can keep `{leaf}` whole." if leaf else fix


@stored("check_assert")
@has_effect
@stays_a_node
def check_assert(condition: Any, message: str, *values: Any, modes: Entered | None = None) -> None:
    """An ``assert`` statement. ``values`` fill the braces of its message."""
    ok = holds(condition, "bool", True)
    if _is_captured(ok):
        _check_later(ok, message, True, modes)
    elif not ok:
        leave_all(modes)
        raise AssertionError(message.format(*values))


def subject_of(aspect: str) -> str:
    """An aspect in the words of a message."""
    return _ASPECTS.get(aspect, f"the {aspect}")


def _summary(aspect: str, expected: Any) -> str:
    was = "another object" if aspect == "identity" else expected
    return f"This input takes a path that was not traced: {subject_of(aspect)} was {was}"


def _is_captured(ok: Any) -> bool:
    """Whether a compiler is looking, to which the check must be handed as an operator."""
    if torch.compiler.is_dynamo_compiling():
        return True
    if type(ok) is bool or type(ok).__module__ == "numpy":
        return False
    return type(ok) is not Tensor or torch.compiler.is_exporting() or is_in_dispatch_mode()


def _check_later(ok: Any, message: str, is_assert: bool, modes: Entered | None) -> None:
    if not isinstance(ok, Tensor):
        # Export takes a size to be 2 or more, and then lets its program run on smaller ones.
        is_exported = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        if expression(ok) is True if is_exported else is_known_to_hold(ok):
            return
        ok = torch.scalar_tensor(ok, dtype=torch.bool)
    # An exported program that raises inside `no_grad` would leave it switched on.
    with torch.set_grad_enabled(callers_grad_mode(modes)) if modes else contextlib.nullcontext():
        check_op(ok, message, is_assert)


def _check(ok: Tensor, message: str, is_assert: bool) -> None:
    if not ok:
        raise (AssertionError if is_assert else GuardError)(message)


check_op = define_effect("check(Tensor ok, str message, bool is_assert) -> ()", _check)


# Nodes that pick one of two traced paths.


@stored("pick")
@has_effect
@stays_a_node
def pick(condition: Any, first: Any, second: Any, *operands: Any) -> Any:
    """Run ``first`` if the condition holds, and else ``second``. Both return a tuple."""
    if torch.compiler.is_dynamo_compiling():
        is_unknown = isinstance(condition, Tensor) or torch.compiler.is_exporting()
        is_unknown = is_unknown and condition is not True and condition is not False
    else:
        is_unknown = type(condition) is not bool and is_in_dispatch_mode()
    if not is_unknown:
        return (first if condition else second)(*operands)
    if not torch.compiler.is_dynamo_compiling():
        first, second = first.for_dynamo(), second.for_dynamo()
    return torch.cond(
        condition,
        lambda: tuple([unaliased(result) for result in first(*operands)]),
        lambda: tuple([unaliased(result) for result in second(*operands)]),
    )


def unaliased(result: Any) -> Any:
    """A path's result for ``torch.cond``, which refuses a view of an operand, or other strides."""
    is_tensor = isinstance(result, Tensor)
    return result.clone(memory_format=torch.contiguous_format) if is_tensor else result


@stored("choose")
@stays_a_node
def choose(condition: bool, first: Any, second: Any) -> Any:
    """One of two values that are both at hand."""
    return first if condition else second


@stored("modes_are")
@stays_a_node
def modes_are(patterns: list[str], *flags: bool) -> bool:
    """Whether the training flags match a pattern, which has a ``t`` or an ``f`` for each."""
    return "".join(["t" if flag else "f" for flag in flags]) in patterns


@stored("guard_modes")
@has_effect
@stays_a_node
def guard_modes(patterns: list[str], where: str, *flags: bool) -> None:
    """Raise ``GuardError`` unless the model was traced in the modes that it is in now."""
    if not modes_are(patterns, *flags):
        raise GuardError(
            f"The model branches on `training` or on the grad mode, and was not traced in the "
            f"modes that it has now.\n  {where}\nPut the model in these modes, and trace it again "
            "with an example that works in them."
        )


@stored("mode_of")
def mode_of(root: nn.Module) -> str:
    """The ``train()`` or ``eval()`` of a model and its parts, in words."""
    others = [name for name, part in root.named_modules() if part.training != root.training]
    mode = "train()" if root.training else "eval()"
    is_function = type(root) is nn.Module  # What it closes over has modes of its own.
    return f"{mode} but for {', '.join(others)}" if others and not is_function else mode


# Nodes that matter for backward: `autograd.Function`s, checkpoints and hooks.


@stored("apply_function")
@stays_a_node
def apply_function(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Call an ``autograd.Function``."""
    return function.apply(*args, **kwargs)


@stored("run_checkpointed")
@has_effect
@stays_a_node
def run_checkpointed(body: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    """Run a subgraph, which returns a tuple, under ``torch.utils.checkpoint``."""
    if not torch.compiler.is_dynamo_compiling() and torch.compiler.is_exporting():
        return body(*operands)
    return torch.utils.checkpoint.checkpoint(body, *operands, **options)


@stored("register_hook")
@has_effect
@stays_a_node
def register_hook(tensor: Tensor, hook: Callable[..., Any]) -> None:
    """Hook the gradient, if there will be one."""
    if tensor.requires_grad:
        tensor.register_hook(hook)


@stored("call_hook")
@has_effect
@stays_a_node
def call_hook(hook: Callable[..., Any], *args: Any) -> Any:
    """Call a forward hook that changes something outside the model."""
    return hook(*args)


@stored("begin_backward_hooks")
@stays_a_node
def begin_backward_hooks(module: nn.Module, *args: Any) -> tuple[Any, tuple[Any, ...]]:
    """Attach a traced-through module's backward hooks to its arguments."""
    hooks = backward_hooks_of(module)
    return hooks, hooks.setup_input_hook(args)


@stored("end_backward_hooks")
@stays_a_node
def end_backward_hooks(hooks: Any, result: Any) -> Any:
    """Attach those hooks to the module's result."""
    return hooks.setup_output_hook(result)


# Nodes that make or update Python objects when a graph runs.


@stored("build")
@stays_a_node
def build(kind: Any, items: Any, attributes: dict[str, Any]) -> Any:
    """An object with these contents. Its ``__init__`` ran while tracing, and does not again."""
    if issubclass(kind, tuple):
        value = kind._make(items) if hasattr(kind, "_make") else kind(items)
    elif items is None:
        value = types.SimpleNamespace() if kind is types.SimpleNamespace else object.__new__(kind)
    else:
        value = builtin_base(kind).__new__(kind)
        _set_items(value, items)
    for name, attribute in attributes.items():
        object.__setattr__(value, name, attribute)
    return value


@stored("refill")
@has_effect
@stays_a_node
def refill(value: Any, items: Any, changed: dict[str, Any], deleted: list[str]) -> None:
    """Change an object of the caller's as the model did."""
    if items is not None:
        value.clear()
        _set_items(value, items)
    for name in deleted:
        object.__delattr__(value, name)
    for name, attribute in changed.items():
        object.__setattr__(value, name, attribute)


def _set_items(value: Any, items: Any) -> None:
    if isinstance(value, dict):
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, item in items.items():
            base.__setitem__(value, key, item)
    elif isinstance(value, set):
        set.update(value, items)
    elif isinstance(value, collections.deque) or not _overrides_extend(type(value)):
        value.extend(items)  # Dynamo of torch 2.13 cannot trace `list.extend`.
    else:
        list.extend(value, items)


@constant_under_dynamo
def _overrides_extend(kind: Any) -> bool:
    return kind.extend is not list.extend


@stored("rebind")
@stays_a_node
def rebind(function: Any, cells: dict[str, Any], defaults: Any, keywords: Any) -> Any:
    """A copy of a closure, such as a gradient hook, that sees this call's values."""
    names = function.__code__.co_freevars
    copy = rebound(function, {names.index(name): value for name, value in cells.items()})
    copy.__defaults__, copy.__kwdefaults__ = defaults, keywords and dict(keywords)
    return copy


@stored("store")
@has_effect
@stays_a_node
def store(owner: Any, name: str, value: Any) -> None:
    """``owner.name = value``."""
    setattr(owner, name, value)


@stored("member")
@stays_a_node
def member(owner: Any, name: str) -> Any:
    """``owner.name``, for names that generated code cannot spell."""
    return getattr(owner, name)


@stored("call_with_keywords")
@has_effect
@stays_a_node
def call_with_keywords(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """``function(*args, **kwargs)``, for keywords that generated code cannot spell."""
    return function(*args, **kwargs)


@stored("augmented")
@stays_a_node
def augmented(name: str, left: Any, right: Any) -> Any:
    """``left += right`` and its kin. FX's own code for them also rebinds the name ``left``."""
    return getattr(operator, name)(left, right)


@stored("keep")
@has_effect
@stays_a_node
def keep(*values: Any) -> None:
    """Uses what FX would take for unused: the result of an in-place call, a subgraph's modules."""
