"""Everything about a box that its operators need. ``Box`` adds the ways to call it."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any, NamedTuple

import torch
from torch import Tensor
from typing_extensions import Self

from fxkit._compat.shapes import hint
from fxkit._errors import LoweringError, user_line
from fxkit._operators.tree import Traced, number_kind
from fxkit._state.functions import signature_of_function
from fxkit._state.reads import Reads
from fxkit._stored import stored

Function = Callable[..., Any]


class Definition:
    """A body with its name, its options and the functions registered for it."""

    def __init__(
        self,
        body: Function,
        name: str,
        *,
        is_module: bool,
        effects: bool,
        compile: bool,
        recompute: bool,
        strict: bool,
    ) -> None:
        self.body = body
        self.name = name
        #: The body is a module's ``forward``, so the module is its first argument.
        self.is_module = is_module
        self.effects = effects
        self.compile = compile
        self.recompute = recompute
        self.strict = strict
        self.backward: Function | None = None
        self.fake: Function | None = None
        self.onnx: Function | None = None
        self.kernels: dict[str, Function] = {}
        #: It has no backward, kernel or symbolic, so a call that nobody captures is the body's.
        self.is_bare = True
        #: What its nodes get in ``meta["custom"]``.
        self.annotation: dict[str, Any] = {}
        #: The kinds of call that it has been captured with.
        self.signatures: set[Any] = set()
        #: What the body could read at its latest call, if it may have to run again for that call.
        self.reads: Reads | None = None
        #: The floats that Dynamo has passed it as symbols.
        self.floats: set[float] = set()

    @functools.cached_property
    def parameters(self) -> inspect.Signature | None:
        """The parameters of the body, without the module."""
        found = parameters_of(self.body)
        listed = list(found.parameters.values()) if found and self.is_module else []
        if found and listed and listed[0].kind is not inspect.Parameter.VAR_POSITIONAL:
            return found.replace(parameters=listed[1:])
        return found

    def switches(self) -> tuple[Any, ...]:
        """All that its operators depend on, besides its functions."""
        return self.name, self.effects, self.compile, self.recompute, self.strict, *self.kernels

    def functions(self) -> tuple[Function | None, ...]:
        """The body and all that has been registered."""
        return self.body, self.backward, self.fake, self.onnx, *self.kernels.values()

    def successor(self, body: Function | None) -> Self:
        """A copy that holds ``body``, or no body, in place of one that holds weights."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), parameters=self.parameters, body=body or _missing_body)
        return copy

    def error(
        self,
        problem: str,
        cause: BaseException | None = None,
        kind: type[LoweringError] = LoweringError,
    ) -> LoweringError:
        """An error that names this box and the user's line."""
        return kind(f"Box {self.name} {problem}\n{user_line(cause)}".rstrip())


@stored("missing_body")
def _missing_body(*args: Any, **kwargs: Any) -> Any:
    raise LoweringError("This box has been deleted, and only its operators can still be called.")


def parameters_of(function: Function) -> inspect.Signature | None:
    """A callable's own signature, or ``None`` for a built-in that has none.

    A decorator that declares parameters beyond its function's, such as the old name of one, has
    its own rules for them. It counts as taking anything, so that calls reach it as spelled.
    """
    try:
        own = signature_of_function(function, follow_wrapped=False)
        if hasattr(function, "__signature__") and hasattr(function, "__wrapped__"):
            wrapped = signature_of_function(inspect.unwrap(function))
            if own.parameters.keys() - wrapped.parameters.keys():
                return inspect.signature(lambda *args, **kwargs: None)
    except ValueError:
        return None
    return own


# Match a call's arguments to the body's parameters, and name them in a schema.


#: The schema types of the plain values that become operands when they are arguments themselves.
SCALAR_KINDS = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_ANNOTATED = {"Tensor": "Tensor"} | {kind.__name__: name for kind, name in SCALAR_KINDS.items()}
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
#: Words of the schema language, and the name that ``OpOverload.__call__`` keeps for itself.
_RESERVED = frozenset(
    "and as assert break class continue def del elif else False for from global if import in is "  # noqa: SIM905
    "None NoneType not or pass raise return self True while with Ellipsis".split()
)


class Argument(NamedTuple):
    name: str
    #: ``None`` if it goes into ``*args`` or ``**kwargs``, or the body has no signature.
    parameter: Parameter | None
    value: Any


def canonical_arguments(
    box: Definition, args: Sequence[Any], kwargs: dict[str, Any], named_after: Callable[..., Any]
) -> tuple[list[Argument], list[Argument]]:
    """The positional and the keyword arguments, the same however the call is spelled.

    For ``def f(x, eps=1e-6)``, the calls ``f(a)``, ``f(a, 1e-6)`` and ``f(x=a)`` all give two
    positional ones. If a decorator hides the parameters, ``named_after`` lends the names.
    """
    parameters = dict(box.parameters.parameters) if box.parameters else {}
    if box.parameters:
        bound = box.parameters.bind(*args, **kwargs)
        for name, parameter in parameters.items():
            if parameter.default is None or type(parameter.default) in SCALAR_KINDS:
                bound.arguments.setdefault(name, parameter.default)
            elif name in bound.arguments and _is_own_default(bound.arguments[name], parameter):
                del bound.arguments[name]
        args, kwargs = _without_gaps(bound)
    named = {name: p for name, p in parameters.items() if p.kind not in _VARIADIC}
    leading = [p for p in named.values() if p.kind is not Parameter.KEYWORD_ONLY]
    names = [parameter.name for parameter in leading]
    if args and not leading:
        names = _names_behind_decorators(named_after)[1 if box.is_module else 0 :]
    positional = [
        Argument(
            names[position] if position < len(names) else f"args[{position}]",
            leading[position] if position < len(leading) else None,
            value,
        )
        for position, value in enumerate(args)
    ]
    return positional, [Argument(name, named.get(name), value) for name, value in kwargs.items()]


def _names_behind_decorators(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if code else []


def _is_own_default(given: Any, parameter: Parameter) -> bool:
    """Whether an argument is a default, such as a sentinel, that is best left to the body."""
    value = given.value if type(given) is Traced else given
    is_optional = parameter.kind is not Parameter.POSITIONAL_ONLY
    return value is parameter.default and is_optional and not isinstance(value, Tensor)


def kind_of(operand: Any) -> str:
    """The schema type of an operand."""
    if isinstance(operand, Tensor | torch.Generator):
        return "Tensor" if isinstance(operand, Tensor) else "Generator"
    kind = number_kind(operand) or "str"
    # Only `Scalar` can take a float or a bool that depends on a tensor's values.
    return "Scalar" if kind in ("float", "bool") and hint(operand) is None else kind


def expected_kind(parameter: Parameter) -> str | None:
    """The schema type that one would write by hand for a parameter, if that is plain."""
    annotation = getattr(parameter.annotation, "__forward_arg__", parameter.annotation)
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    if kind := _ANNOTATED.get(text.rpartition(".")[2]):
        return None if parameter.default is None else kind
    if parameter.default is Parameter.empty:
        return "Tensor"
    return SCALAR_KINDS.get(type(parameter.default))


@functools.lru_cache(maxsize=256)
def accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    """Whether a function takes this many positional arguments and these keywords."""
    signature = parameters_of(function)
    if signature is None:
        return False
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def without_defaults(
    box: Definition, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call as short as it can be, for a function that does not know every option."""
    if box.parameters is None:
        return args, kwargs
    bound = box.parameters.bind(*args, **kwargs)
    for name, value in list(bound.arguments.items()):
        default = box.parameters.parameters[name].default
        if type(value) is type(default) and not isinstance(value, Tensor) and value == default:
            del bound.arguments[name]
    return _without_gaps(bound)


def _without_gaps(bound: inspect.BoundArguments) -> tuple[list[Any], dict[str, Any]]:
    """The arguments, with the defaults before any that can only be passed by position."""
    parameters = list(bound.signature.parameters.values())
    by_position = Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL
    given = [
        i for i, p in enumerate(parameters) if p.kind in by_position and p.name in bound.arguments
    ]
    for parameter in parameters[: max(given, default=0)]:
        bound.arguments.setdefault(parameter.name, parameter.default)
    return list(bound.args), bound.kwargs


def schema_names(descriptions: Sequence[str], taken: Sequence[str] = ()) -> list[str]:
    """A legal and distinct name for each operand: ``up.weight`` gives ``up_weight``."""
    names = list(taken)
    for description in descriptions:
        name = "_".join(re.findall(r"[A-Za-z0-9]+", description)) or "value"
        if name[0].isdigit() or name in _RESERVED:
            name = f"arg_{name}"
        while name in names:  # Stored schemas have these names, so this is no job for `fresh_name`.
            name += "_"
        names.append(name)
    return names[len(taken) :]
