"""One kind of call to a box: everything about it but the values of its operands.

``flatten_call`` takes ``norm(x, {"eps": 0.1})`` apart into the operands ``[x]`` and::

    Form(args=(Slot(0), Dictionary(dict, ('eps',), (0.1,))), callee=Body(), kinds=("Tensor",))

A ``Signature`` is a box with such a form. It runs the body on any operands, and it is where the
inferred metadata and the operators of such calls are kept.
"""

from __future__ import annotations

import contextlib
import functools
import threading
import types
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fxkit._errors import LoweringError
from fxkit._operators import built_ins, definition
from fxkit._operators.changes import ChangeFinder, PartIsWithheld, write_back
from fxkit._operators.constants import same_constant
from fxkit._operators.definition import Definition, Function
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.replicas import Body, Entries, Rebound, Replica, without_cells
from fxkit._operators.tree import (
    Constant,
    Dictionary,
    Flattened,
    Path,
    Slot,
    Traced,
    Tree,
    UnflattenContext,
    Unsupported,
    number_kind,
    subtrees,
)
from fxkit._state.equality import ATOMS
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._stored import stored


@stored("Form")
@dataclass(unsafe_hash=True)
class Form:
    """The trees of a call. They are built in this order, as they were flattened."""

    args: tuple[Tree, ...]
    kwargs: Entries
    module: Tree | None
    callee: Tree
    #: The schema type of each operand.
    kinds: tuple[str, ...]
    #: What errors call each operand.
    names: tuple[str, ...] = field(compare=False, repr=False)
    #: Whether each operand comes from a module or a closure, and not from an argument.
    is_state: tuple[bool, ...] = field(compare=False, repr=False)
    #: Every argument is an operand of the type that its parameter suggests, or its default.
    is_natural: bool = field(compare=False, repr=False)
    #: That of ``with torch.device(...)``, which would not reach into a kernel by itself.
    default_device: torch.device | None = None
    #: The body may change an object that equal trees would otherwise forbid it to change.
    has_opened_objects: bool = False
    tensor_attributes: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def schema_names(self, taken: Sequence[str] = ()) -> list[str]:
        """The operands' names in a schema. Those of a module leave out its class."""
        names = [
            name.partition(".")[2] if is_state and self.module and "." in name else name
            for name, is_state in zip(self.names, self.is_state, strict=True)
        ]
        return definition.schema_names(names, taken)

    def shared_objects(self) -> Iterator[Any]:
        """The user's objects that the body gets as they are, and the classes of its modules."""
        for tree in subtrees(self):
            if isinstance(tree, Constant):
                yield tree.value
            elif isinstance(tree, Replica):
                yield tree.kind

    def argument_slots(self) -> list[int | None]:
        """The tensors among the arguments, with ``None`` for each argument that is ``None``."""
        found: list[int | None] = []
        for argument in (*self.args, *(tree for _, tree in self.kwargs)):
            if argument == Constant(None):
                found.append(None)
            slots = (tree.index for tree in subtrees(argument) if isinstance(tree, Slot))
            found += [i for i in slots if self.kinds[i] == "Tensor" and not self.is_state[i]]
        return found

    def parameter_slots(self) -> list[int]:
        """The module's parameters, in the order of ``parameters()``."""
        return _member_slots(self.module, "parameters")

    def buffer_slots(self) -> list[int]:
        return _member_slots(self, "buffers")


def _member_slots(root: Any, name: str) -> list[int]:
    members = (member for tree in subtrees(root) for _, member in getattr(tree, name, ()))
    return list(dict.fromkeys(member.index for member in members if isinstance(member, Slot)))


class Bound(NamedTuple):
    """A call that is ready to be made."""

    function: Function
    #: The module, if the box has one.
    module: tuple[Any, ...]
    args: list[Any]
    kwargs: dict[str, Any]
    context: UnflattenContext


class NeedsWithheldPart(LoweringError):
    """The body has used an object that its operator is not given."""

    where = ""


class ChangesState(LoweringError):
    """The body has changed something of which it has a copy, and the original will not get that."""


class Signature:
    """A box and a ``Form``, with all that is known about such calls."""

    def __init__(self, box: Definition, form: Form) -> None:
        self.form = form
        #: The positions of the tensors among the operands.
        self.tensors = [index for index, kind in enumerate(form.kinds) if kind == "Tensor"]
        slots = tuple(map(Slot, range(len(form.kinds))))
        #: The operands are the body's arguments.
        self.is_flat = form.args == slots and form.callee == Body()
        self.is_flat &= form.module is None and not form.kwargs and form.default_device is None
        #: Its operators, by plan.
        self.operators: dict[Any, Any] = {}
        #: What has been inferred, by the operands' pattern.
        self.metadata: dict[Any, list[Any]] = {}
        #: The tensor subclasses that wrap other tensors, and that have been among its operands.
        self.subclasses: set[type] = set()
        #: Counts the times that results changed shape, so that old graphs keep their operators.
        self.epoch = 0
        #: The names of what its body reads and has changed under compiled code.
        self.changing: set[str] = set()
        #: The attributes that real operands have had, which fake ones lack.
        self.tensor_attributes: set[str] = set()
        #: The positions of the buffers that its body has been seen to assign to.
        self.assigned_buffers: list[int] = []
        #: For each capture, whether it could tell a result that is an operand from a copy of it.
        self.copies_show: set[bool] = set()
        self.follow(box)

    @property
    def box(self) -> Definition:
        """The user's box while it lives, and then a copy that does the same in operators."""
        return self._users_box() or self._kept_box

    def follow(self, box: Definition) -> None:
        """Use this box from now on.

        A signature lives for good, as its operators do. So if the body holds weights, it keeps only
        a copy of the box that lacks them. Operators get those as operands.
        """
        callee, body = self.form.callee, box.body
        self._users_box, self._kept_box = weakref.ref(box), box
        if box.is_module or not any(isinstance(tree, Slot) for tree in subtrees(callee)):
            return
        if not isinstance(body, types.FunctionType):  # The form alone can build it again.
            self._kept_box = box.successor(None)
        elif isinstance(callee, Rebound) and "<locals>" in body.__qualname__:
            self._kept_box = box.successor(without_cells(body, dict(callee.values)))

    def start_over(self, box: Definition) -> None:
        """Forget what was inferred, because the box has just been given another function."""
        self.follow(box)
        self.metadata.clear()
        for operator in self.operators.values():
            operator.forget()

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_signature, (self.box, self.form)

    @functools.cached_property
    def dict_keys(self) -> list[list[Any]]:
        """The keys of each dict among the arguments."""
        trees = subtrees((self.form.args, self.form.kwargs))
        return [[key.value for key in tree.keys] for tree in trees if isinstance(tree, Dictionary)]

    @functools.cached_property
    def _shared_objects(self) -> list[Any]:
        return [value for value in self.form.shared_objects() if type(value) not in ATOMS]

    @property
    def roots(self) -> list[Any]:
        """The objects from which the body reaches Python state that is not built into the form."""
        return [self.box.body, *self._shared_objects]

    def state_now(self) -> Reads:
        """What the body can read, for a second run of it to check that it finds the same."""
        box, roots = self.box, self.roots
        if box.reads is None or box.reads.changes(roots):
            box.reads = Reads(roots, CodeThatRan.in_reach_of(*roots), tensors=False)
        return box.reads

    def bind(self, operands: Sequence[Any]) -> Bound:
        """Build the call around these operands."""
        form, context = self.form, UnflattenContext(operands, self.box.body)
        args = [tree.build(context) for tree in form.args]
        kwargs = {name: tree.build(context) for name, tree in form.kwargs}
        module = (form.module.build(context),) if form.module else ()
        return Bound(form.callee.build(context), module, args, kwargs, context)

    def run_body(self, operands: Sequence[Any]) -> Any:
        """Call the body on these operands."""
        if self.is_flat:
            with built_ins.inside(self.box):
                return self.box.body(*operands)
        function, module, args, kwargs, context = self.bind(operands)
        return self._run(context, function, (*module, *args), kwargs)

    def run_registered(
        self, function: Function, operands: Sequence[Any], *first: Any, **extra: Any
    ) -> Any:
        """Call a kernel, a fake or a backward: ``first``, the body's arguments, ``extra``."""
        _, module, args, kwargs, context = self.bind(operands)
        count = len(module) + len(first) + len(args)
        if not definition.accepts(function, count, (*kwargs, *extra)):
            args, kwargs = definition.without_defaults(self.box, args, kwargs)
        return self._run(context, function, (*module, *first, *args), kwargs | extra)

    def _run(
        self,
        context: UnflattenContext,
        function: Function,
        args: Sequence[Any],
        kwargs: dict[str, Any],
    ) -> Any:
        """Call a function on the context's copies, and deal with what it changes in them."""
        changes = ChangeFinder(context) if context.objects or context.has_subclasses else None
        try:
            with self.form.default_device or contextlib.nullcontext(), built_ins.inside(self.box):
                result = function(*args, **kwargs)
        except PartIsWithheld as needed:
            error: Any = self.box.error(
                f"uses {needed}, which it did not use when it was planned, so its operator "
                "is not given it. Capture it again with an example of this call.",
                kind=NeedsWithheldPart,
            )
            error.where = str(needed)
            raise error from None
        for check in context.checks:
            if changed := check():
                raise self.box.error(
                    f"changes {changed}, which is Python state that no operator can give back. "
                    "Return the new value, or keep it in a buffer or in an object that is an "
                    "argument. With effects=True a module keeps its state.",
                    kind=ChangesState,
                )
        if changes and result is not NotImplemented:
            result = changes.with_changes(result)
            if type(result) is Flattened and self.box.backward is not None:
                raise self.box.error(
                    "changes an object that it is given, or returns a tensor subclass, which its "
                    "register_backward function cannot account for. Return plain tensors, or let "
                    "the backward be derived."
                )
        if assigned := {id(old) for _, old, new in context.buffers if new is not old}:
            found = (i for i, value in enumerate(context.operands) if id(value) in assigned)
            self.assigned_buffers = sorted({*self.assigned_buffers, *found})
            return write_back(self.box, context.buffers, result)
        return result


_shared: dict[tuple[str, Form], list[Signature]] = {}
_lock = threading.RLock()


@stored("shared_signature")
def shared_signature(box: Definition, form: Form) -> Signature:
    """The signature of all equal calls to equivalent boxes. It follows the latest such box."""
    with _lock:
        signature = _find_shared(box, form)
        if signature is None:
            signature = Signature(box, form)
            _shared.setdefault((box.name, form), []).append(signature)
        elif signature.box is not box:
            signature.follow(box)
        box.signatures.add(signature)
        signature.tensor_attributes |= form.tensor_attributes
        return signature


def eager_signature(box: Definition, form: Form) -> Signature:
    """The signature for a call that nobody captures.

    Such calls may each have another constant, so a new signature is not kept.
    """
    return shared_signature(box, form) if _find_shared(box, form) else Signature(box, form)


def _find_shared(box: Definition, form: Form) -> Signature | None:
    known = _shared.get((box.name, form), ())
    return next((signature for signature in known if _are_equivalent(signature.box, box)), None)


def _are_equivalent(first: Definition, second: Definition) -> bool:
    """Whether two boxes can share operators, as those of two equal modules do."""
    if first is second:
        return True
    same_functions = map(same_constant, first.functions(), second.functions())
    return first.switches() == second.switches() and all(same_functions)


class FlatCall(NamedTuple):
    """A call that has been taken apart."""

    form: Form
    operands: list[Any]
    #: How each operand is reached.
    paths: list[Path]
    #: The caller's lists, dicts and objects, which get the body's changes, and the paths to them.
    objects: list[Any]
    object_paths: list[Path]


def flatten_call(
    box: Definition,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    flattener: CallFlattener | None = None,
    body_path: Path = (None,),
) -> FlatCall:
    """Take a call apart. For a module's box, the module is the first of ``args``."""
    flattener = flattener or CallFlattener(live=box.effects)
    module, module_path = _value_and_path(args[0] if box.is_module else None)
    is_whole_call = box.body is call_module
    named_after = type(module).forward if is_whole_call else box.body
    positional, named = definition.canonical_arguments(
        box, args[1:] if box.is_module else args, kwargs, named_after
    )
    try:
        arg_trees = tuple(_argument_tree(flattener, argument) for argument in positional)
        kwarg_trees = tuple((arg.name, _argument_tree(flattener, arg)) for arg in named)
        module_tree = None
        if box.is_module:
            name = type(module).__name__
            module_tree = flattener.module(module, module_path, name, called=is_whole_call)
        callee = flattener.body(box.body, body_path)
    except Unsupported as error:
        raise box.error(
            f"is given the argument {error}, which no operator can take. Arguments are tensors, "
            "numbers, modules, generators, and containers and plain objects of those. Pass its "
            "tensors instead, or leave it out."
        ) from None
    device = flattener.default_device()
    is_natural = module_tree is None and callee == Body() and device is None
    is_natural &= all(
        isinstance(tree, Slot | Constant) for tree in (*arg_trees, *dict(kwarg_trees).values())
    )
    is_natural &= all(map(_is_natural, [*positional, *named]))
    kinds = tuple(map(definition.kind_of, flattener.leaves))
    names, is_state = tuple(flattener.names), tuple(flattener.is_state)
    trees = arg_trees, kwarg_trees, module_tree, callee
    form = Form(*trees, kinds, names, is_state, is_natural, device, flattener.has_opened_objects)
    form.tensor_attributes = frozenset(flattener.tensor_attributes)
    objects = [value for value, _ in flattener.objects]
    object_paths = [path for _, path in flattener.objects]
    return FlatCall(form, flattener.leaves, flattener.paths, objects, object_paths)


def _value_and_path(given: Any) -> tuple[Any, Path]:
    return (given.value, (given.handle,)) if type(given) is Traced else (given, (None,))


def _is_operand(value: Any) -> bool:
    """Whether a value that has a parameter to itself is an operand, even if it never varies."""
    if type(value) is int:
        return abs(value) < 2**63
    if type(value).__module__ == "numpy":
        return False
    return isinstance(value, Tensor) or type(value) is str or number_kind(value) is not None


def _argument_tree(flattener: CallFlattener, argument: definition.Argument) -> Tree:
    value, path = _value_and_path(argument.value)
    if argument.parameter is not None and _is_operand(value):
        return flattener.operand(value, path, argument.name)
    return flattener.flatten(argument.value, path, argument.name)


def _is_natural(argument: definition.Argument) -> bool:
    value, parameter = _value_and_path(argument.value)[0], argument.parameter
    if parameter is None:
        return False
    if _is_operand(value):
        return definition.kind_of(value) == definition.expected_kind(parameter)
    return value is None and parameter.default is None


def signature_of(
    box: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    """The signature of a call, and its operands."""
    call = flatten_call(box, args, kwargs)
    return shared_signature(box, call.form), call.operands


@stored("call_module")
def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of a leaf whose call does more than ``forward``, such as run hooks."""
    return module(*args, **kwargs)
