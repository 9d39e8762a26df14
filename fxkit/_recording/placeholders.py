"""The placeholders of a graph, which is called as the model is.

``def forward(x, *, gain=1.0, **options)``, traced with ``shift=y``, has the slots ``x``, ``gain``,
``shift`` and ``**options``. A keyword that went into ``**options`` gets a slot of its own, because
``torch.export`` cannot pass a dict there.
"""

from __future__ import annotations

import inspect
import keyword
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import fx

from fxkit._errors import TraceError
from fxkit._graph.runtime import describe, guard
from fxkit._state.equality import is_same
from fxkit._state.functions import signature_of_function
from fxkit._state.structure import LITERALS
from fxkit._stored import stored

Parameter = inspect.Parameter
#: The default of a parameter whose own default cannot be written in generated code.
OMITTED = ...


class Placeholder(NamedTuple):
    """One parameter, and so one placeholder."""

    name: str
    kind: Any
    default: Any
    annotation: Any

    @property
    def target(self) -> str:
        """The target of its placeholder."""
        stars = {Parameter.VAR_POSITIONAL: "*", Parameter.VAR_KEYWORD: "**"}
        is_taken = self.name in ("self", "torch")  # Generated code needs these two.
        return stars.get(self.kind, "") + (f"{self.name}_" if is_taken else self.name)

    @property
    def is_variadic(self) -> bool:
        """Whether it is ``*args`` or ``**kwargs``."""
        return self.target.startswith("*")

    @property
    def is_optional(self) -> bool:
        """Whether passing ``None`` by its name is the same as leaving it out."""
        return self.default is None and self.kind is not Parameter.POSITIONAL_ONLY

    @property
    def default_args(self) -> tuple[Any, ...]:
        """The ``args`` of its placeholder."""
        if self.default is Parameter.empty:
            return ()
        return (self.default if _is_literal(self.default) else OMITTED,)

    def kind_guard(self, given: Mapping[str, Any]) -> tuple[str, str]:
        """The aspect and the expected value of the guard on it, for the result of ``bind``."""
        if self.is_variadic:
            extras = given.get(self.name)
            return "extras", describe(extras) if extras else "nothing"
        return "kind", describe(given[self.name] if self.name in given else self.default_args[0])


def is_spellable(name: str) -> bool:
    """Whether ``name=value`` is legal Python."""
    return name.isidentifier() and not keyword.iskeyword(name)


def _is_literal(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_literal, value))
    return isinstance(value, LITERALS)


class Placeholders:
    """The model's parameters, and one more for each keyword that went into its ``**kwargs``."""

    def __init__(self, function: Callable[..., Any], keywords: Iterable[str] = ()) -> None:
        try:
            self._signature = signature_of_function(function)
        except ValueError:  # A built-in function.
            self._signature = inspect.signature(lambda *args, **kwargs: None)
        slots = [
            Placeholder(parameter.name, parameter.kind, parameter.default, parameter.annotation)
            for parameter in self._signature.parameters.values()
        ]
        self.is_decorated = hasattr(function, "__wrapped__")
        self.return_annotation = self._signature.return_annotation
        self._extra = [
            name
            for name in dict.fromkeys(keywords)
            if name not in self._signature.parameters and is_spellable(name)
        ]
        slots += [
            Placeholder(name, Parameter.KEYWORD_ONLY, OMITTED, Parameter.empty)
            for name in self._extra
        ]
        self.slots = sorted(slots, key=lambda slot: slot.target.count("*"))
        #: The slots that get a placeholder, and the values of those of the others that are given.
        self.inputs, self.fixed = self.slots, dict[str, Any]()

    def specialize(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        """Keep placeholders only for the arguments of this call that are no constants."""
        given = self.bind(args, kwargs)
        self.fixed = {name: v for name, v in given.items() if _is_literal(v) or is_same(v, {})}
        kept = (slot for slot in self.slots if slot.name in given.keys() - self.fixed.keys())
        self.inputs = [slot._replace(default=Parameter.empty) for slot in kept]

    def bind(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The values that a call gives, by the names of their slots."""
        try:
            given = dict(self._signature.bind(*args, **kwargs).arguments)
        except TypeError as error:
            raise TraceError(
                f"The example does not fit the model's signature {self._signature}: {error}. "
                "args is a tuple of the positional arguments, and kwargs a dict of the others."
            ) from None
        for slot in self.slots:
            if slot.kind is Parameter.VAR_KEYWORD:
                rest = given.get(slot.name, {})
                given |= {name: rest.pop(name) for name in self._extra if name in rest}
        return given

    def call(self, values: dict[str, Any], positional: int) -> tuple[list[Any], dict[str, Any]]:
        """The way back from ``bind``, with the first ``positional`` values passed by position."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for slot in (slot for slot in self.slots if slot.name in values):
            value = values[slot.name]
            if slot.kind is Parameter.VAR_POSITIONAL:
                args += value
            elif slot.kind is Parameter.VAR_KEYWORD:
                kwargs |= value
            elif slot.kind is not Parameter.KEYWORD_ONLY and len(args) < positional:
                args.append(value)
            else:
                kwargs[slot.name] = value
        return args, kwargs

    def codegen(self, example_keywords: Iterable[str], positional: int) -> fx.graph.CodeGen:
        """What writes the graph's ``def``, for an example with these keywords."""
        keyword_only = sum(slot.kind is Parameter.KEYWORD_ONLY for slot in self.inputs)
        keywords = [name for name in example_keywords if name not in self.fixed]
        fixed = {name: self.fixed[name] for name in example_keywords if name in self.fixed}
        positional -= sum(slot.name in self.fixed for slot in self.slots[:positional])
        in_order = [slot.name for slot in self.inputs][positional : positional + len(keywords)]
        if not keyword_only and not fixed and keywords == in_order:
            return fx.graph.CodeGen()
        slots = [(slot.target, slot.default_args) for slot in self.inputs]
        codegen = KeywordCodeGen(slots, keyword_only, keywords, positional)
        codegen.fixed = {name: describe(value) for name, value in fixed.items()}
        return codegen


@stored("KeywordCodeGen")
class KeywordCodeGen(fx.graph.CodeGen):
    """Gives a graph keyword-only parameters, and lets export pass keyword arguments.

    FX's own code knows no keyword-only parameters, and its interpreter no keywords at all.
    """

    #: The keywords that have no placeholder, with their kinds. A call may repeat or omit them.
    fixed: Mapping[str, str] = {}
    #: Checks those. The code reaches it through this class, as FX has its own name for a target.
    guard = staticmethod(guard)

    def __init__(
        self,
        slots: list[tuple[str, tuple[Any, ...]]],
        keyword_only: int,
        keywords: list[str],
        positional: int,
    ) -> None:
        super().__init__()
        named = [slot for slot in slots if not slot[0].startswith("*")]
        self.named, self.first_keyword_only = named, len(named) - keyword_only
        self.keywords, self.positional = keywords, positional
        self.has_star = any(target.count("*") == 1 for target, _ in slots)

    def gen_fn_def(
        self, free_vars: list[str], maybe_return_annotation: str, *, expanded_def: bool = False
    ) -> str:
        names = {target for target, _ in self.named[self.first_keyword_only :]}
        positional, star, keyword_only, double_star = [], ["*"], [], []
        for text in free_vars:  # Such as `gain : float = 1.0`.
            if text.startswith("**"):
                double_star = [text]
            elif text.startswith("*"):
                star = [text]
            elif text.partition(" ")[0] in names:
                keyword_only.append(text)
            else:
                positional.append(text)
        if keyword_only := keyword_only + [f"{name} = ..." for name in self.fixed]:
            free_vars = positional + star + keyword_only + double_star
        checks = (
            f"\n    {name} is ... or _fixed.guard({name}, 'kind', {kind!r}, 'argument `{name}`')"
            for name, kind in self.fixed.items()
        )
        head = super().gen_fn_def(free_vars, maybe_return_annotation, expanded_def=expanded_def)
        return head + "".join(checks)

    def additional_globals(self) -> list[tuple[str, Any]]:
        return [("_fixed", KeywordCodeGen)] if self.fixed else []

    def process_inputs(self, *args: Any) -> Any:  # type: ignore[override]
        """Export hands the interpreter the keyword arguments by position, in the caller's order."""
        given: dict[str, Any] = {}
        if torch.compiler.is_exporting() and len(args) == self.positional + len(self.keywords):
            given = dict(zip(self.keywords, args[self.positional :], strict=True))
            args = args[: self.positional]
        elif not self.has_star:
            return args
        leading = args[: self.first_keyword_only]
        rest = [
            given[name] if name in given else default[0]
            for name, default in self.named[len(leading) :]
        ]
        return (*leading, *rest, *args[len(leading) :])
