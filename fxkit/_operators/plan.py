"""What an operator does, as a plain value, and the name and schema that follow from it.

A plan holds no sizes, so one operator serves operands of any size. Its name depends on nothing but
the plan, so it is the same in every process::

    mylib::square(Tensor x) -> Tensor                                   # the default overload
    mylib::square.v1a2b3c4d(Tensor x, *, bool v1a2b3c4d=True) -> Tensor  # any other
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch

from fxkit._compat.dispatch import has_wrapper_subclass, in_torch_compile
from fxkit._compat.shapes import is_formula
from fxkit._operators.constants import describe_constant, stable_repr
from fxkit._operators.metadata import Autocast, Leaf, Needs, Order, OutputMetadata, Purity, Unknown
from fxkit._operators.signature import Signature
from fxkit._operators.traces import Halves
from fxkit._operators.tree import SINGLE, Constant, Container, Slot, Tree
from fxkit._stored import first_path, stored

_RETURN_TYPES = {"Tensor": "Tensor", "SymInt": "SymInt", "float": "Scalar", "bool": "Scalar"}


@stored("Output")
class Output(NamedTuple):
    """A leaf of the result, or the new value of an operand."""

    kind: str
    order: Order = None
    #: False for a view or a known number, which the caller makes itself.
    is_returned: bool = True
    #: It is known to share an operand's memory and is copied all the same.
    is_disguised: bool = False
    #: The value of a flag that the graph has built in. Every call is checked against it.
    flag: bool | None = None


@stored("Plan")
@dataclass(frozen=True)
class Plan:
    """A forward operator.

    A functional one returns only fresh tensors: the leaves of the result, then the new values of
    the operands in ``written``. A composite one does exactly what the body does, views and writes
    included, and picks a functional one when it is captured, as ``aten::batch_norm`` does.

    Where no gradient is needed, a functional plan may have ``mutated`` in place of ``written``.
    """

    signature: Signature
    result: Tree
    outputs: tuple[Output, ...]
    written: tuple[int, ...] = ()
    purity: Purity = Purity.PURE
    draws: bool = False
    autocast: Autocast = ()
    #: AOTAutograd chains it to the other effects.
    is_ordered: bool = False
    is_composite: bool = False
    #: The signature's epoch, which keeps apart operators whose results have other sizes.
    epoch: int = 0
    #: The operands that the operator itself writes to, as its schema says.
    mutated: tuple[int, ...] = ()
    #: The body must run as Python on each call, although ``purity`` alone would not say so.
    is_opaque: bool = False
    # What surrounds the call in the model, and would not reach into a compiled graph by itself.
    #: The kernels that ``sdpa_kernel`` allows, if not all.
    attention: tuple[int, ...] = ()
    #: Gradients are on although no operand needs one, and the body asks.
    enables_grad: bool = False
    #: Each operand that is the same tensor as an earlier one, with that one, if the body asks.
    twins: tuple[tuple[int, int], ...] = ()

    @property
    def is_pure(self) -> bool:
        """Whether a compiler may merge, drop and replay its calls, like any other operator's."""
        return self.purity in (Purity.PURE, Purity.RANDOM) and not self.is_opaque

    @property
    def has_surroundings(self) -> bool:
        return bool(self.autocast or self.attention or self.enables_grad or self.twins)

    @functools.cached_property
    def returned(self) -> tuple[int, ...]:
        """The positions, among ``outputs``, of what the operator returns."""
        return tuple(index for index, output in enumerate(self.outputs) if output.is_returned)

    @functools.cached_property
    def views(self) -> tuple[int, ...]:
        """The tensors among the results that the caller makes itself."""
        made_outside = (index for index in range(len(self.outputs)) if index not in self.returned)
        return tuple(index for index in made_outside if self.outputs[index].kind == "Tensor")

    @functools.cached_property
    def read_only(self) -> tuple[int, ...]:
        """The tensors among the operands that the operator must leave as they are."""
        return tuple(index for index in self.signature.tensors if index not in self.mutated)

    @functools.cached_property
    def writes_and_reads(self) -> list[tuple[int, int]]:
        """Each operand that the operator writes to, with the arguments that may be its clone."""
        is_state = self.signature.form.is_state
        return [
            (written, read)
            for written in self.mutated
            for read in self.read_only
            if not is_state[read]
        ]

    @functools.cached_property
    def flags(self) -> dict[int, bool]:
        """The flags that the graph has built in, by their positions among ``outputs``."""
        return {i: output.flag for i, output in enumerate(self.outputs) if output.flag is not None}

    @functools.cached_property
    def kinds_of_results(self) -> list[str]:
        return [output.kind for output in self.outputs[: self.result_count]]

    @property
    def result_count(self) -> int:
        return len(self.outputs) - len(self.written)

    @property
    def must_be_kept(self) -> bool:
        """Whether a call must stay in a graph although nothing uses its results."""
        has_no_output = not self.returned and not self.mutated
        return self.purity is Purity.EFFECTS or has_no_output or self.is_composite

    @property
    def may_be_reimplemented(self) -> bool:
        """Whether a backend may have kernels of its own, as it may for plain schemas."""
        box = self.signature.box
        return box.backward is not None or box.recompute

    def can_write_in_place(self, operands: Sequence[Any], needs: Needs) -> bool:
        """Whether a mutable operator will do, whose writes do not copy whole tensors.

        PyTorch takes one only if it has no backward and no effects, and returns only tensors.
        """
        outputs = self.outputs[: self.result_count]
        return (
            bool(self.written)
            and not needs
            and self.purity is not Purity.EFFECTS
            and all(output.kind == "Tensor" for output in outputs if output.is_returned)
            and not any(operands[index].requires_grad for index in self.written)
            and not has_wrapper_subclass(operands)
        )

    def in_place(self) -> Plan:
        """The plan of that mutable operator."""
        outputs = self.outputs[: self.result_count]
        return replace(self, outputs=outputs, written=(), mutated=self.written)

    @property
    def is_plain(self) -> bool:
        """Whether calling the operator is all there is to calling the box."""
        returns_all = not (self.written or self.mutated) and len(self.returned) == len(self.outputs)
        is_contiguous = all(output.order is None for output in self.outputs)
        return returns_all and is_contiguous and not (self.must_be_kept or self.has_surroundings)

    @property
    def is_default(self) -> bool:
        """Whether this is the overload that one would write by hand.

        No two calls that differ in more than their sizes may claim it, or the name would depend
        on which came first.
        """
        form = self.signature.form
        all_tensors = all(output.kind == "Tensor" for output in self.outputs)
        is_tuple = self.result == Container(tuple, tuple(map(Slot, range(len(self.outputs)))))
        has_no_switch = set(form.kinds) <= {"Tensor", "float"}
        is_fixed = self.result == SINGLE or (is_tuple and has_no_switch)
        may_not_draw = self.purity is Purity.RANDOM and self.signature.box.backward is None
        return self.is_plain and form.is_natural and all_tensors and is_fixed and not may_not_draw

    def overload(self) -> str:
        """The name of the overload."""
        if self.is_default:
            return "default"
        box, facts = self.signature.box, named_fields(self) | {"signature": self.signature.form}
        return overload_name(facts, box.effects, box.compile)

    def arguments(self, taken: tuple[str, ...] = ()) -> list[str]:
        """The schema's arguments, with names other than those that are ``taken``."""
        kinds = list(self.signature.form.kinds)
        for index in self.mutated:
            kinds[index] = f"Tensor(a{index}!)"
        names = self.signature.form.schema_names(taken)
        return [f"{kind} {name}" for kind, name in zip(kinds, names, strict=True)]

    def returns(self) -> list[str]:
        kinds = [_RETURN_TYPES[self.outputs[index].kind] for index in self.returned]
        return [*kinds, "Tensor"] if self.is_padded else kinds

    @functools.cached_property
    def is_padded(self) -> bool:
        """Whether it returns an empty tensor too. Compilers drop and repeat a lone number."""
        return [self.outputs[index].kind != "Tensor" for index in self.returned] == [True]

    def packed(self, values: Sequence[Any]) -> Any:
        """The values as the operator returns them."""
        return (*values, torch.empty(0, device="cpu")) if self.is_padded else as_returned(values)


def why_opaque(signature: Signature, metadata: OutputMetadata) -> str:
    """The one test of purity: why the body must run as Python on each call, or ``""``."""
    is_changing = signature.changing and in_torch_compile()
    return metadata.why_opaque or ("it reads Python state that changes" if is_changing else "")


def functional_plan(
    signature: Signature,
    metadata: OutputMetadata,
    autocast: Autocast,
    numbers: Collection[int] = (),
) -> Plan:
    """The operator that compilers see.

    ``numbers`` are the leaves that it returns even if their values are known.
    """

    def output(index: int, leaf: Leaf) -> Output:
        if leaf.kind != "Tensor":
            is_asked_for = index in numbers and not is_formula(leaf.sizes[0])
            return Output(leaf.kind, is_returned=is_asked_for or type(leaf.sizes[0]) is Unknown)
        if leaf.view and signature.box.backward is None:
            return Output("Tensor", is_returned=False)
        return Output("Tensor", leaf.order, is_disguised=leaf.is_disguised)

    outputs = tuple(output(index, leaf) for index, leaf in enumerate(metadata.leaves))
    is_kept = metadata.purity is Purity.EFFECTS or not any(output.is_returned for output in outputs)
    return Plan(
        signature,
        metadata.result,
        outputs,
        metadata.written,
        metadata.purity,
        metadata.draws,
        autocast,
        is_ordered=is_kept and in_torch_compile(),
        epoch=signature.epoch,
        is_opaque=metadata.purity in (Purity.PURE, Purity.RANDOM)
        and bool(why_opaque(signature, metadata)),
    )


def entry_plan(signature: Signature, metadata: OutputMetadata, autocast: Autocast) -> Plan:
    """The operator that stands for a whole call in Dynamo's graph.

    That is the functional one if it needs nothing around it, and else a composite one.
    """
    plan = functional_plan(signature, metadata, autocast)
    if plan.is_plain and not any(output.is_disguised for output in plan.outputs):
        return plan

    def output(leaf: Leaf) -> Output:
        if leaf.kind == "Tensor":
            return Output("Tensor")
        varies = isinstance(leaf.sizes[0], Unknown) or is_formula(leaf.sizes[0])
        return Output(leaf.kind, is_returned=varies)

    outputs = tuple(map(output, metadata.result_leaves))
    return Plan(signature, metadata.result, outputs, is_composite=True)


def composite_plan(signature: Signature, result: Tree, kinds: list[str]) -> Plan:
    """A composite operator that returns every leaf of the result. ``kinds`` are their types."""
    return Plan(signature, result, tuple(map(Output, kinds)), is_composite=True)


def with_flags_built_in(plan: Plan, metadata: OutputMetadata) -> Plan:
    """A composite plan that does not return the flags whose values inference has found.

    A flag in an object, such as a cache's ``is_initialized``, is part of that object's form. The
    graph tests it before the next call, which a compiler can do only if it is a constant.
    """

    def output(planned: Output, leaf: Leaf) -> Output:
        is_known = leaf.kind == "bool" and type(leaf.sizes[0]) is bool
        return Output("bool", is_returned=False, flag=leaf.sizes[0]) if is_known else planned

    return replace(plan, outputs=tuple(map(output, plan.outputs, metadata.leaves)))


class BackwardArguments(NamedTuple):
    residual: torch.Tensor | None
    grads: Sequence[Any]
    operands: Sequence[Any]
    #: The saved tensors and sizes, the flag ``intact``, or the results for a registered backward.
    extra: Sequence[Any]


@stored("GradientPlan")
@dataclass(frozen=True)
class GradientPlan:
    """A backward operator.

    ``"registered"`` and ``"recomputed"`` take gradients and operands, as one written by hand does.
    The other two go with a training overload of the forward operator. For ``"split"``, that returns
    the tensors that the backward operator takes last. For ``"taped"``, it returns a private
    residual, which the backward operator takes first.
    """

    forward: Plan
    style: Literal["registered", "recomputed", "split", "taped"]
    #: The positions, among what the forward operator returns, of the differentiable tensors.
    outputs: tuple[int, ...]
    #: The operands that the body is differentiated for.
    inputs: tuple[int, ...]
    #: The operands whose gradients the operator returns.
    given: tuple[int, ...]
    #: The registered function asks for the result.
    wants_output: bool = False
    #: The tensors among the operands that the backward operator gets ``None`` for.
    omitted: tuple[int, ...] = ()
    halves: Halves | None = None

    @property
    def has_training_overload(self) -> bool:
        return self.style in ("split", "taped")

    def overload(self) -> str:
        form = self.forward.signature.form
        by_hand = (
            not self.has_training_overload and self.forward.is_default and not any(form.is_state)
        )
        if by_hand:
            return "default"
        facts = self.style, self.outputs, self.inputs, self.given, self.wants_output
        return overload_name(self.forward.overload(), form, (*facts, *self.omitted))

    def for_each_result(self, grads: Sequence[Any]) -> list[Any]:
        """The gradients that the backward is given, with ``None`` for the other results."""
        by_position = dict(zip(self.outputs, grads, strict=True))
        return [by_position.get(position) for position in range(len(self.forward.returned))]

    def split(self, args: Sequence[Any]) -> BackwardArguments:
        """Sort the arguments of the backward operator."""
        first_grad = 1 if self.style == "taped" else 0
        first_operand = first_grad + len(self.outputs)
        end = first_operand + len(self.forward.signature.form.kinds)
        residual = args[0] if first_grad else None
        return BackwardArguments(
            residual, args[first_grad:first_operand], args[first_operand:end], args[end:]
        )

    def arguments(self) -> list[str]:
        count = len(self.outputs)
        # The gradient of an unused result is left out, not zero: zero times infinity is not zero.
        optional = "?" if count > 1 and self.style != "registered" else ""
        before = [f"Tensor{optional} {name}" for name in _numbered("grad", count)]
        after = []
        if self.style == "taped":
            before, after = ["Tensor residual", *before], ["bool intact"]
        elif self.halves is not None:
            after = [f"Tensor {name}" for name in _numbered("saved", len(self.halves.saved))]
            after += [f"SymInt {name}" for name in _numbered("size", len(self.halves.variables))]
        elif self.wants_output:
            results = self.forward.outputs[: self.forward.result_count]
            names = _numbered("output", sum(output.kind == "Tensor" for output in results))
            after = [f"Tensor {name}" for name in names]
        taken = tuple(argument.split()[1] for argument in (*before, *after))
        operands = self.forward.arguments(taken)
        for index in self.omitted:
            operands[index] = operands[index].replace("Tensor", "Tensor?", 1)
        return [*before, *operands, *after]


def _numbered(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}_{index}" for index in range(count)]


def digest(*facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:8]


def schema(overload: str, arguments: list[str], returns: list[str]) -> str:
    if overload != "default":
        # Two overloads with the same arguments can abort Python at exit, so each gets its own.
        arguments = [*arguments, "*", f"bool {overload}=True"]
    returned = returns[0] if len(returns) == 1 else f"({', '.join(returns)})"
    return f"({', '.join(arguments)}) -> {returned}"


def as_returned(values: Sequence[Any]) -> Any:
    """Values as the dispatcher wants them: ``None``, one alone, or a tuple."""
    return tuple(values) if len(values) > 1 else values[0] if values else None


def as_list(returned: Any) -> list[Any]:
    """The reverse of ``as_returned``."""
    return list(returned) if isinstance(returned, tuple) else [] if returned is None else [returned]


# The text whose hash names an overload, as in `mylib::gelu.v1a2b3c4d`.
#
# Backends and stored files know operators by these names, so the text is part of the file format.
# It reads like a `repr` but is written out here, so that renaming a class changes no name:
#
#     >>> spell(Container(tuple, (Slot(0), Constant("max"))))
#     "Container(kind=<class 'tuple'>, children=(Slot(index=0), 'max'))"
#
# Nothing in it depends on an address, on the hash seed or on the version of Python.


#: For each stored class that a plan is made of, the fields that the text has held from the start.
_FIELDS = {
    "Body": "",
    "Container": "kind children",
    "Dictionary": "kind keys children",
    "Form": "args kwargs module callee kinds",
    "LiveModule": "original parameters children",
    "Made": "make args kwargs",
    "Output": "kind order is_returned is_disguised",
    "Plan": "signature result outputs written purity draws autocast is_ordered is_composite epoch",
    "Rebound": "function values",
    "Record": "kind names children",
    "Registered": "kind context children",
    "Replica": "kind parameters buffers children settings derived",
    "SameModule": "index",
    "Slot": "index",
}
_PURITIES = "PURE", "OPAQUE", "RANDOM", "EFFECTS"


def overload_name(*facts: object) -> str:
    """The name of the overload that these facts describe."""
    return "v" + hashlib.sha256(spell(facts).encode()).hexdigest()[:8]


def named_fields(part: Any) -> dict[str, Any]:
    """The fields of a part of a plan that go into the text.

    One that was added later counts only where it differs from its default, so that the operators
    which do not use it keep their names.
    """
    fields = {
        name: getattr(part, name) for name in _FIELDS.get(type(part).__qualname__, "").split()
    }
    for name, default in getattr(part, "_field_defaults", {}).items():  # A named tuple.
        if getattr(part, name) != default:
            fields.setdefault(name, getattr(part, name))
    for field in dataclasses.fields(part) if dataclasses.is_dataclass(part) else ():
        if (
            field.compare
            and field.name not in fields
            and getattr(part, field.name) != field.default
        ):
            fields[field.name] = getattr(part, field.name)
    return fields


def spell(value: Any) -> str:
    """The text for a plan's part, or for a tuple, list or dict of those."""
    kind = type(value)
    if kind is Constant:
        return describe_constant(value.value)
    if kind is Purity:
        return f"<Purity.{_PURITIES[value]}: {value.value}>"
    if kind.__module__ == "fxkit._stored":
        fields = (f"{name}={spell(field)}" for name, field in named_fields(value).items())
        return f"{kind.__qualname__}({', '.join(fields)})"
    if kind is type:
        return repr(value).replace(f"{value.__module__}.{value.__qualname__}", first_path(value))
    if kind is tuple:
        return f"({spell(value[0])},)" if len(value) == 1 else f"({', '.join(map(spell, value))})"
    if kind is list:
        return f"[{', '.join(map(spell, value))}]"
    if kind is dict:
        return "{" + ", ".join(f"{spell(key)}: {spell(item)}" for key, item in value.items()) + "}"
    return stable_repr(value) or describe_constant(value)


# Fit any number of operands into a schema. The dispatcher takes at most 64 arguments.


#: One place is kept for the keyword that tells overloads apart.
_MOST = 63
_UNPACKED = 32


class Packing:
    """In a schema that would be too long, the later arguments go into one list for each type."""

    def __init__(self, arguments: Sequence[str]) -> None:
        #: The positions that each list holds, by its type.
        self.lists: dict[str, list[int]] = {}
        self._count = len(arguments)
        self._kept = self._count if self._count <= _MOST else _UNPACKED
        for position in range(self._kept, self._count):
            kind = re.sub(r"\(a\d+!\)", "(more!)", arguments[position].split()[0])
            self.lists.setdefault(kind, []).append(position)
        lists = [f"{kind}[] _more_{index}" for index, kind in enumerate(self.lists)]
        self.arguments = [*arguments[: self._kept], *lists]

    def pack(self, operands: Sequence[Any]) -> tuple[Any, ...]:
        """The operator's arguments for these operands."""
        lists = ([operands[position] for position in group] for group in self.lists.values())
        return (*operands[: self._kept], *lists)

    def unpack(self, args: Sequence[Any]) -> list[Any]:
        """The operands among the operator's arguments."""
        operands = [*args[: self._kept], *[None] * (self._count - self._kept)]
        for group, values in zip(self.lists.values(), args[self._kept :], strict=False):
            for position, value in zip(group, values, strict=True):
                operands[position] = value
        return operands
