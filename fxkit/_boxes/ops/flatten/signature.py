"""One kind of call to a box: everything about it but the values of its operands."""

from __future__ import annotations

import functools
import inspect
import re
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from fxkit._boxes.ops.definition import Definition, Function
from fxkit._boxes.ops.flatten.buffers import write_back
from fxkit._boxes.ops.flatten.state import Body, CallFlattener, Entries, Replica
from fxkit._boxes.ops.flatten.tree import (
    Constant,
    Dictionary,
    Path,
    Slot,
    Traced,
    Tree,
    UnflattenContext,
    Unsupported,
    number_kind,
    same_constant,
    subtrees,
)
from fxkit._compat.shapes import hint
from fxkit._objects.functions import signature_of_function
from fxkit._objects.structure import LITERALS
from fxkit._objects.walk import visits
from fxkit._stored import stored

#: Calls a function with these arguments and keywords.
Caller = Callable[[Function, Sequence[Any], dict[str, Any]], Any]
_Parameter = inspect.Parameter
_SCALARS = {bool: "bool", int: "SymInt", float: "float", str: "str"}
_ANNOTATED = {"Tensor": "Tensor"} | {kind.__name__: name for kind, name in _SCALARS.items()}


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
    names: tuple[str, ...] = field(compare=False, repr=False)
    #: Whether each operand comes from a module or a closure, and not from an argument.
    is_state: tuple[bool, ...] = field(compare=False, repr=False)
    #: Every argument is an operand of the type that its parameter suggests, or its default.
    is_natural: bool = field(compare=False, repr=False)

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
        for tree in (*self.args, *(tree for _, tree in self.kwargs)):
            if tree == Constant(None):
                found.append(None)
            slots = (one.index for one in subtrees(tree) if isinstance(one, Slot))
            found += [i for i in slots if self.kinds[i] == "Tensor" and not self.is_state[i]]
        return found

    def parameter_slots(self) -> list[int]:
        """The module's parameters, in the order of ``parameters()``."""
        return self._members(self.module, "parameters")

    def buffer_slots(self) -> list[int]:
        return self._members(self, "buffers")

    @staticmethod
    def _members(tree: Any, name: str) -> list[int]:
        members = (member for one in subtrees(tree) for _, member in getattr(one, name, ()))
        return list(dict.fromkeys(one.index for one in members if isinstance(one, Slot)))


class Bound(NamedTuple):
    """A call that is ready to be made."""

    function: Function
    module: tuple[Any, ...]
    args: list[Any]
    kwargs: dict[str, Any]
    context: UnflattenContext


class Signature:
    """A box and a ``Form``, with all that is known about such calls."""

    def __init__(self, box: Definition, form: Form) -> None:
        self.box = box
        self.form = form
        self.tensors = [index for index, kind in enumerate(form.kinds) if kind == "Tensor"]
        slots = tuple(map(Slot, range(len(form.kinds))))
        #: The operands are the body's arguments.
        self.is_flat = form.args == slots and form.callee == Body() and not form.kwargs
        self.is_flat &= form.module is None
        #: Calls the body through Inductor, once a ``compile=True`` box has run.
        self.compiled: Caller | None = None
        self._settings: tuple[Callable[[], object], int] = (lambda: None, 0)
        #: Its operators, by plan.
        self.operators: dict[Any, Any] = {}
        #: What has been inferred, by the operands' pattern.
        self.metadata: dict[Any, list[Any]] = {}
        #: Counts the times that results changed shape, so that old graphs keep their operators.
        self.epoch = 0

    @functools.cached_property
    def dict_keys(self) -> list[list[Any]]:
        """The keys of each dict among the arguments."""
        trees = subtrees((self.form.args, self.form.kwargs))
        return [[key.value for key in one.keys] for one in trees if isinstance(one, Dictionary)]

    def __reduce__(self) -> tuple[Any, ...]:
        return shared_signature, (self.box, self.form)

    def start_over(self, box: Definition) -> None:
        """Follow a box that has just been given another function."""
        self.box = box
        self.metadata.clear()
        for operator in self.operators.values():
            if hasattr(operator, "promises"):
                operator.promises.forget()

    def bind(self, operands: Sequence[Any]) -> Bound:
        form, context = self.form, UnflattenContext(operands, self.box.body)
        args = [tree.build(context) for tree in form.args]
        kwargs = {name: tree.build(context) for name, tree in form.kwargs}
        module = (form.module.build(context),) if form.module else ()
        return Bound(form.callee.build(context), module, args, kwargs, context)

    def digest_of_settings(self, capture: object | None) -> int:
        """A digest of the numbers and strings that the body can reach, besides its operands.

        They are read once for each ``capture``, which is any object that lives as long as one.
        """
        if capture is None or self._settings[0]() is not capture:
            roots = [(None, root) for root in (self.box.body, *self.form.shared_objects())]
            places = (place for visit in visits(roots, {}, code=True) for place in visit.places)
            values = (value for place in places for _, value in place.children())
            digest = hash(tuple(repr(value) for value in values if type(value) in LITERALS))
            if capture is None:
                return digest
            self._settings = weakref.ref(capture), digest
        return self._settings[1]

    def run_body(self, operands: Sequence[Any], caller: Caller | None = None) -> Any:
        """Call the body on these operands, through ``caller`` if there is one."""
        if self.is_flat:
            return caller(self.box.body, operands, {}) if caller else self.box.body(*operands)
        function, module, args, kwargs, context = self.bind(operands)
        if caller:
            return self._settled(context, caller(function, (*module, *args), kwargs))
        return self._settled(context, function(*module, *args, **kwargs))

    def run_registered(
        self, function: Function, operands: Sequence[Any], *first: Any, **extra: Any
    ) -> Any:
        """Call a kernel, a fake or a backward with the arguments of the body."""
        call = self.bind(operands)
        args, kwargs = call.args, call.kwargs
        if not _accepts(function, len(call.module) + len(first) + len(args), (*kwargs, *extra)):
            args, kwargs = _without_defaults(self.box, args, kwargs)
        result = function(*call.module, *first, *args, **kwargs, **extra)
        return self._settled(call.context, result)

    def _settled(self, context: UnflattenContext, result: Any) -> Any:
        for check in context.checks:
            if changed := check():
                raise self.box.error(
                    f"changes {changed}, which is Python state that no operator can give back. "
                    "Return the new value, keep it in a buffer, or switch the change off, as "
                    "use_cache=False does for a cache. With effects=True a module keeps its state."
                )
        return write_back(self.box, context.buffers, result) if context.buffers else result


_shared: dict[tuple[str, Form], list[Signature]] = {}
_lock = threading.RLock()


@stored("shared_signature")
def shared_signature(box: Definition, form: Form) -> Signature:
    """The signature of all equal calls to equivalent boxes. It follows the latest such box."""
    with _lock:
        known = _shared.setdefault((box.name, form), [])
        signature = next((one for one in known if _are_equivalent(one.box, box)), None)
        if signature is None:
            known.append(signature := Signature(box, form))
        signature.box = box
        box.signatures.add(signature)
        return signature


def _are_equivalent(first: Definition, second: Definition) -> bool:
    """Whether two boxes can share operators, as those of two equal modules do."""
    if first is second:
        return True
    same_functions = map(same_constant, first.functions(), second.functions())
    return first.switches() == second.switches() and all(same_functions)


class FlatCall(NamedTuple):
    form: Form
    operands: list[Any]
    paths: list[Path]


def flatten_call(
    box: Definition,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    flattener: CallFlattener | None = None,
    body_path: Path = (None,),
) -> FlatCall:
    """Take a call apart. Spelling does not matter: keyword or not, default or not."""
    flattener = flattener or CallFlattener(live=box.effects)
    module, args = (args[0], args[1:]) if box.is_module else (None, args)
    positional, named = _canonical(
        box, args, kwargs, module.value if type(module) is Traced else module
    )
    natural = module is None

    def argument(name: str, parameter: _Parameter | None, given: Any) -> Tree:
        nonlocal natural
        value, path = (given.value, (given.handle,)) if type(given) is Traced else (given, (None,))
        is_scalar = type(value) in _SCALARS and (type(value) is not int or abs(value) < 2**63)
        if parameter is None or not (is_scalar or number_kind(value) or isinstance(value, Tensor)):
            natural &= parameter is not None and value is None and parameter.default is None
            return flattener.flatten(given, path, name)
        if type(value).__module__ == "numpy":
            natural = False
            return flattener.flatten(given, path, name)
        natural &= _kind(value) == _expected_kind(parameter)
        return flattener.operand(value, path, name)

    try:
        arg_trees = tuple(argument(*entry) for entry in positional)
        kwarg_trees = tuple((entry[0], argument(*entry)) for entry in named)
        module_tree = None
        if module is not None:
            is_traced = type(module) is Traced
            value, path = (module.value, (module.handle,)) if is_traced else (module, (None,))
            name = type(value).__name__
            module_tree = flattener.module(value, path, name, called=box.body is call_module)
        callee = flattener.body(box.body, body_path)
    except Unsupported as error:
        raise box.error(
            f"is given the argument {error}, which no operator can take. Arguments are tensors, "
            "numbers, modules, immutable objects and pytrees of those. Pass its tensors instead, "
            "make it a frozen dataclass, or leave it out, as use_cache=False does for a cache."
        ) from None
    kinds, is_state = tuple(map(_kind, flattener.leaves)), tuple(flattener.is_state)
    natural &= callee == Body()
    names = tuple(flattener.names)
    form = Form(arg_trees, kwarg_trees, module_tree, callee, kinds, names, is_state, natural)
    return FlatCall(form, flattener.leaves, flattener.paths)


def signature_of(
    box: Definition, args: Sequence[Any], kwargs: dict[str, Any]
) -> tuple[Signature, list[Any]]:
    """The signature of a call, and its operands."""
    flat = flatten_call(box, args, kwargs)
    return shared_signature(box, flat.form), flat.operands


@stored("call_module")
def call_module(module: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The body of a leaf whose call does more than ``forward``, such as run hooks."""
    return module(*args, **kwargs)


def _kind(value: Any) -> str:
    if isinstance(value, Tensor):
        return "Tensor"
    kind = number_kind(value) or "str"
    return "Scalar" if kind in ("float", "bool") and hint(value) is None else kind


def _expected_kind(parameter: _Parameter) -> str | None:
    annotation = parameter.annotation
    annotation = getattr(annotation, "__forward_arg__", annotation)
    text = annotation if isinstance(annotation, str) else getattr(annotation, "__name__", "")
    if kind := _ANNOTATED.get(text.rpartition(".")[2]):
        return None if parameter.default is None else kind
    return (
        "Tensor" if parameter.default is parameter.empty else _SCALARS.get(type(parameter.default))
    )


def parameters_of(box: Definition) -> inspect.Signature | None:
    """The parameters of the body, without the module."""
    try:
        return _parameters(box.body, box.is_module)
    except TypeError:  # The body cannot be hashed.
        return _parameters.__wrapped__(box.body, box.is_module)


@functools.lru_cache(maxsize=256)
def _parameters(function: Function, skip_first: bool = False) -> inspect.Signature | None:
    try:
        found = signature_of_function(function, follow_wrapped=False)
    except ValueError:  # Built-ins have none.
        return None
    parameters = list(found.parameters.values())
    if skip_first and parameters and parameters[0].kind is not _Parameter.VAR_POSITIONAL:
        return found.replace(parameters=parameters[1:])
    return found


Argument = tuple[str, _Parameter | None, Any]


def _canonical(
    box: Definition, args: Sequence[Any], kwargs: dict[str, Any], module: Any
) -> tuple[list[Argument], list[Argument]]:
    """Positional and keyword arguments, with the names and parameters that they belong to."""
    signature = parameters_of(box)
    parameters = dict(signature.parameters) if signature else {}
    if signature:
        bound = signature.bind(*args, **kwargs)
        for name, parameter in parameters.items():
            if parameter.default is None or type(parameter.default) in _SCALARS:
                bound.arguments.setdefault(name, parameter.default)
            elif name in bound.arguments and _is_own_default(bound.arguments[name], parameter):
                del bound.arguments[name]
        args, kwargs = bound.args, bound.kwargs
    named = {name: one for name, one in parameters.items() if "VAR" not in one.kind.name}
    leading = [one for one in named.values() if one.kind is not one.KEYWORD_ONLY]
    names = [one.name for one in leading]
    if not leading and len(args) > 0:  # A decorator hides them, but errors should still name them.
        function = type(module).forward if box.body is call_module else box.body
        names = _names_behind_decorators(function)[box.is_module :]
    positional: list[Argument] = [
        (
            names[i] if i < len(names) else f"args[{i}]",
            leading[i] if i < len(leading) else None,
            value,
        )
        for i, value in enumerate(args)
    ]
    return positional, [(name, named.get(name), value) for name, value in kwargs.items()]


def _names_behind_decorators(function: Any) -> list[str]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return list(code.co_varnames[: code.co_argcount]) if code else []


def _is_own_default(given: Any, parameter: _Parameter) -> bool:
    """A default such as a sentinel object is best left to the body."""
    value = given.value if type(given) is Traced else given
    is_optional = parameter.kind is not parameter.POSITIONAL_ONLY
    return value is parameter.default and is_optional and not isinstance(value, Tensor)


@functools.lru_cache(maxsize=256)
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    signature = _parameters(function)
    if signature is None:
        return False
    try:
        signature.bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _without_defaults(
    box: Definition, args: list[Any], kwargs: dict[str, Any]
) -> tuple[list[Any], dict[str, Any]]:
    """The call as short as it can be, for a function that does not know every option."""
    signature = parameters_of(box)
    if signature is None:
        return args, kwargs
    bound = signature.bind(*args, **kwargs)
    for name, value in list(bound.arguments.items()):
        default = signature.parameters[name].default
        if type(value) is type(default) and not isinstance(value, Tensor) and value == default:
            del bound.arguments[name]
    return list(bound.args), bound.kwargs


def schema_names(form: Form, taken: Sequence[str] = ()) -> list[str]:
    """A legal and distinct name for each operand: ``Block.up.weight`` gives ``up_weight``."""
    names = list(taken)
    for where, is_state in zip(form.names, form.is_state, strict=True):
        where = where.partition(".")[2] if is_state and form.module and "." in where else where
        name = "_".join(re.findall(r"[A-Za-z0-9]+", where)) or "value"
        name = f"arg_{name}" if name[0].isdigit() or name in _RESERVED else name
        while name in names:
            name += "_"
        names.append(name)
    return names[len(taken) :]


#: Words of the schema language, and the name that ``OpOverload.__call__`` keeps for itself.
_RESERVED = frozenset(
    "and as assert break class continue def del elif else False for from global if import in is "  # noqa: SIM905
    "None NoneType not or pass raise return self True while with Ellipsis".split()
)
