"""Put a box's operator into the graph that Dynamo is tracing.

Dynamo cannot trace the definition of an operator, and would be slow to trace the flattening of a
module. So both happen at compile time, beside the trace, through ``comptime``: fxkit reads the
call's arguments from Dynamo's variables, adds one node, and guards on the settings that it read.
"""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch

from fxkit._compat import dynamo, shapes
from fxkit._compat.bytecode import MUTATING_METHODS, assigned_attributes, assigned_variables
from fxkit._compat.dispatch import PYTREE_NODES, overrides_torch_function
from fxkit._compat.dynamo import comptime
from fxkit._errors import FxkitError, LoweringError, is_user_file, user_line
from fxkit._operators.calls import flatten_used
from fxkit._operators.changes import AsSubclass, Changing, Item
from fxkit._operators.define import define
from fxkit._operators.definition import Definition
from fxkit._operators.flatten import CallFlattener
from fxkit._operators.inference import infer_metadata, needs_of
from fxkit._operators.metadata import OutputMetadata, Purity, current_autocast
from fxkit._operators.plan import entry_plan
from fxkit._operators.replicas import Body
from fxkit._operators.signature import FlatCall, Signature, shared_signature
from fxkit._operators.tree import SINGLE, Assemble, Constant, Path, Traced, Tree, Unsupported
from fxkit._state.dry_run import dry_run
from fxkit._state.functions import global_names, mentioned_names
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._state.structure import attributes_of
from fxkit._state.walk import walk

#: One piece of compiled code may serve every layer of a model.
_MOST_VALUES = 1024


def call(box: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Dynamo traces this function, and ``_record`` sets its locals."""
    leaves: Any = None
    assemble: Any = None
    objects: Any = ()
    buffers: Any = ()
    comptime(_record)
    if leaves is None:  # Dynamo has given up on this frame, and it runs as plain Python.
        return box.run(*args, **kwargs)
    for module, name, tensor in buffers:
        setattr(module, name, tensor)
    return leaves[0] if assemble is None else assemble(*leaves, objects=dict(enumerate(objects)))


def _record(context: Any) -> None:
    frame = dynamo.Frame(context, Traced)
    try:
        _add_node(frame)
    except dynamo.COMPILE_ERRORS:
        raise
    except Exception as error:
        if not isinstance(error, FxkitError) and frame.may_break_graph():
            # The body rejects this call. Run eagerly, it raises where the caller can catch it.
            frame.break_graph(f"A box raises {error!r}.", "Correct the call.")
        raise dynamo.passed_through(error) from error


def _add_node(frame: dynamo.Frame) -> None:
    box, box_source = frame.pinned(frame.local("box"))
    args, kwargs = frame.python(frame.local("args")), frame.python(frame.local("kwargs"))
    copied: set[int] = set()

    def infer(signature: Signature, flat: FlatCall) -> OutputMetadata:
        variables = list(map(frame.variable_at, flat.operands, flat.paths))
        operands = list(map(frame.fake, variables))
        needs = needs_of(signature, operands)
        examples = functools.partial(_real_operands, frame, variables)
        try:
            metadata = infer_metadata(
                signature, operands, needs, current_autocast(), examples
            ).metadata
        except Exception:  # It may have failed for want of such a change.
            refuse_earlier_changes(frame, signature, copied, None)
            raise
        refuse_earlier_changes(frame, signature, copied, metadata)
        return metadata

    new_flattener = functools.partial(_DynamoFlattener, frame, box, copied)
    flat = flatten_used(box, args, kwargs, new_flattener, infer, (box_source, (getattr, "body")))
    signature = shared_signature(box, flat.form)
    metadata = infer(signature, flat)
    if metadata.purity is Purity.EFFECTS:
        refuse_later_uses(frame, signature, metadata)

    module = args[0].value if box.is_module and isinstance(args[0], Traced) else None
    read_by_dynamo = set(map(id, flat.objects))
    for value, source in frame.objects.values():
        if id(value) not in read_by_dynamo:
            _guard_settings(frame, box, value, source, is_callee=value is module)
    if flat.form.callee != Body():
        _guard_settings(frame, box, box, box_source, is_callee=True)

    plan = entry_plan(signature, metadata, current_autocast())
    operator = define(plan)
    variables = list(map(frame.variable_at, flat.operands, flat.paths))
    frame.set_local("buffers", _renew_buffers(frame, signature, flat, variables))
    results = frame.call(operator.op, operator.packing.pack(variables), box.annotation)
    if metadata.origin != "derived":
        frame.tell_if_copies_show(variables, results, signature.copies_show.add)
    leaves = dict(zip(plan.returned, results, strict=False))
    for index in set(range(plan.result_count)) - leaves.keys():  # A number that is known.
        leaves[index] = frame.variable_for(metadata.leaves[index].sizes[0])
    if plan.result == Constant(None):  # Each step would check the guards on `Assemble`.
        leaves[0] = frame.variable_for(None)
    frame.set_local("leaves", frame.tuple_of([leaves[index] for index in sorted(leaves)]))
    if plan.result not in (SINGLE, Constant(None)):
        frame.set_local("assemble", frame.variable_for(Assemble(plan.result)))
    if isinstance(plan.result, Changing):
        objects = map(frame.variable_at, flat.objects, flat.object_paths)
        frame.set_local("objects", frame.tuple_of(list(objects)))


def _renew_buffers(
    frame: dynamo.Frame, signature: Signature, flat: FlatCall, variables: list[dynamo.Variable]
) -> dynamo.Variable:
    """Have the operator write to a clone of each buffer that the body assigns to.

    Returns:
        The module, the name and the clone of each, for ``call`` to make the assignment.
    """
    found = []
    for index in signature.assigned_buffers:
        (start, *steps), clone = flat.paths[index], frame.clone_of(variables[index].as_proxy())
        module = frame.module_at(start, steps[:-2])
        found.append(frame.tuple_of([module, frame.variable_for(steps[-1][1]), clone]))
        variables[index] = clone
    return frame.tuple_of(found)


class _DynamoFlattener(CallFlattener):
    """Sees objects as the traced code has left them. The real ones get those changes only later."""

    def __init__(self, frame: dynamo.Frame, box: Definition, copied: set[int]) -> None:
        """``copied`` collects the ids of the objects of which the body gets an up-to-date copy."""
        super().__init__(live=box.effects)
        self._frame, self._copied, self._floats = frame, copied, box.floats

    def is_pending(self, value: Any) -> bool:
        return not self.live and self._frame.is_modified(value)

    def default_device(self) -> torch.device | None:
        return self._frame.default_device()

    def operand(self, value: Any, path: Path, where: str) -> Tree:
        if isinstance(value, torch.SymFloat) and shapes.hint(value) is not None:
            return self._float(self._frame.variable_at(value, path), where)
        slot = super().operand(value, path, where)
        if not isinstance(value, torch.Tensor):
            return slot
        kind = self._frame.variable_at(value, path).python_type()
        return AsSubclass(kind, slot) if overrides_torch_function(kind) else slot

    def _float(self, variable: dynamo.Variable, where: str) -> Tree:
        """A float is a constant, until a new one makes Dynamo compile for the third time."""
        value = shapes.hint(variable.sym_num)
        if value in self._floats or self._frame.earlier_compilations() < 2:
            self._floats.add(value)
            return super().operand(self._frame.specialised(variable), (None,), where)
        tensor = self._frame.as_tensor(variable)
        return Item(super().operand(self._frame.fake(tensor), (tensor,), where))

    def attributes(self, value: Any) -> dict[str, Any]:
        self._copied.add(id(value))
        if self.objects and self.objects[-1][0] is value:
            return self._attributes_of_argument(*self.objects[-1])
        found = super().attributes(value) | self._frame.new_attributes(value)
        return {name: self._current(attribute) for name, attribute in found.items()}

    def _attributes_of_argument(self, value: Any, path: Path) -> dict[str, Any]:
        """Have Dynamo read them, so that a counter becomes dynamic as it would unboxed."""
        variable, names = self._frame.variable_at(value, path), list(super().attributes(value))
        if variable.source is not None:
            self._frame.guard_attribute_names(variable.source, value, attributes_of)
        return self._frame.read_attributes(variable, names)

    def items(self, value: Any, path: Path) -> Any:
        return self._frame.read_items(self._frame.variable_at(value, path))

    def container(self, value: Any, path: Path, where: str) -> Tree | None:
        return super().container(self._current(value), path, where)

    def _current(self, value: Any) -> Any:
        is_built_in = isinstance(value, list | dict) and type(value) in PYTREE_NODES
        if not (is_built_in and self._frame.is_modified(value)):
            return value
        self._copied.add(id(value))
        return self._frame.new_contents(value)


def _real_operands(frame: dynamo.Frame, variables: Sequence[dynamo.Variable]) -> list[Any]:
    """Compute the operands from the real inputs of the call that is being compiled."""
    inputs = frame.real_inputs()
    with dry_run(inputs), torch.no_grad():
        return frame.compute(variables, inputs)


def _guard_settings(
    frame: dynamo.Frame, box: Definition, value: Any, source: Any, is_callee: bool
) -> None:
    """Compile again when a setting of an object changes. Dynamo guards the tensors itself."""
    passed: dict[int, Reads] = {}

    def tree_of(value: Any) -> tuple[Tree | None, Reads | None]:
        flattener, root = (
            CallFlattener(live=box.effects),
            value.body if isinstance(value, Definition) and is_callee else value,
        )
        try:
            if root is not value:
                tree = flattener.body(root, (None,))
            elif is_callee:
                tree = flattener.module(root, (None,), type(value).__name__, called=False)
            else:
                tree = flattener.state(value, (None,), "")
        except (Unsupported, AttributeError):  # Another kind of object has taken its place.
            return None, None
        return tree, Reads(
            [root], None, copied=flattener.test_for_copies(), tensors=False, hooks=not is_callee
        )

    expected = tree_of(value)[0]

    def holds(value: Any) -> bool:
        """Equal modules share compiled code. Flattening is slow, so each is flattened only once."""
        root = value.body if is_callee and isinstance(value, Definition) else value
        if (reads := passed.get(id(value))) and not reads.changes([root]):
            return True
        tree, reads = tree_of(value)
        if len(passed) > _MOST_VALUES:
            passed.clear()
        if reads and tree == expected:
            passed[id(value)] = reads
        return tree == expected

    frame.guard(source, holds, f"the settings of the {type(value).__name__} in box {box.name}")


# Refuse Python state that passes between a box and the code that Dynamo compiles around it.
#
# Dynamo reads Python objects before its graph runs, and changes them after. A body runs in between,
# so it can go wrong both ways:
#
#     config.scale = 2    # Dynamo assigns this after the graph,
#     y = box(x)          # so the body would read the old scale.
#     return y + box.sum  # Dynamo has read this before the body assigns it.


def _reachable(signature: Signature, ran: CodeThatRan | None = None) -> Iterator[Any]:
    """All that the body can reach, or with ``ran``, all that it can reach from that code."""

    def is_entered(value: Any) -> bool:
        if ran is None or type(value) is not types.FunctionType:
            return True
        return value.__code__ in ran or not is_user_file(value.__code__.co_filename)

    found = walk(*signature.roots, code=True, into=is_entered)
    return filter(is_entered, found)


def refuse_earlier_changes(
    frame: dynamo.Frame,
    signature: Signature,
    copied: Collection[int],
    metadata: OutputMetadata | None,
) -> None:
    """Break the graph if the compiled code has changed Python state that the box can read.

    ``copied`` has the ids of the objects of which the body gets an up-to-date copy.
    """

    def stale_names(ran: CodeThatRan | None) -> Iterator[str]:
        for value in _reachable(signature, ran):
            if isinstance(value, types.FunctionType):
                code, scope = value.__code__, value.__globals__
                yield from (n for n in global_names(code) if frame.assigns_global(scope, n))
                cells = zip(code.co_freevars, value.__closure__ or (), strict=True)
                yield from (name for name, cell in cells if frame.is_modified(cell))
            elif id(value) not in copied and frame.is_modified(value):
                yield f"a {type(value).__name__}"

    # Much that is in reach is never called, such as the `forward` of a module that is only read.
    box = signature.box
    takes_one_path = metadata is not None and metadata.origin == "derived" and not box.kernels
    ran = metadata.reads.ran if metadata and metadata.reads and takes_one_path else None
    if frame.has_pending_changes():
        for name in stale_names(ran):
            frame.break_graph(
                f"Box {box.name} reads Python state, {name}, that the compiled code has just "
                "changed.",
                "Pass the value to the box as an argument.",
            )


def refuse_later_uses(frame: dynamo.Frame, signature: Signature, metadata: OutputMetadata) -> None:
    """Raise if the compiled code reads or changes Python state that a box with effects changes.

    With ``effects=True`` the body has not run, so it is taken to change each attribute and global
    that its code assigns, and each list and set if it names a method that changes one.
    """
    box, line = signature.box, user_line()
    reachable = {id(value): value for value in _reachable(signature)} if box.effects else {}
    called = (
        f for f in reachable.values() if type(f) is types.FunctionType and f.__name__ != "__init__"
    )
    functions = [function for function in called if is_user_file(function.__code__.co_filename)]
    codes = [function.__code__ for function in functions]
    assigned = set[str]().union(*map(assigned_attributes, codes), *map(assigned_variables, codes))
    holders = {*reachable, *(id(function.__globals__) for function in functions)}
    holders.update(id(getattr(value, "__dict__", value)) for value in reachable.values())
    changes_containers = any(
        mentioned_names(f.__code__) & {"add", *MUTATING_METHODS} for f in functions
    )

    def is_changed(holder: Any, key: Any) -> bool:
        if key is None and changes_containers and type(holder) in (list, set):
            return id(holder) in holders
        if isinstance(holder, type | types.MappingProxyType):  # An instance may get its own.
            return key is not None and key in {*assigned, *(name for _, name in metadata.changes)}
        places = id(holder), id(getattr(holder, "__dict__", holder))
        is_seen = any((place, key) in metadata.changes for place in places)
        return is_seen or (key in assigned and id(holder) in holders)

    def check(read: Iterator[tuple[Any, Any]]) -> None:
        for holder, key in read:
            if is_changed(holder, key):
                name = f"a {type(holder).__name__}" if key is None else f"`{key}`"
                raise dynamo.passed_through(
                    LoweringError(
                        f"Box {box.name} changes {name}, which the compiled code around it uses "
                        "too, and would not see the change. Return the value from the box, or use "
                        f"it in boxes only.\n{line}".rstrip()
                    )
                )

    frame.at_the_end(check)
