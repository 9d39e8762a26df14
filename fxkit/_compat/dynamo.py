"""Reach into Dynamo while it traces. Importing this imports Dynamo."""

from __future__ import annotations

import collections
import contextlib
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._dynamo import exc, trace_rules, variables
from torch._dynamo.comptime import comptime
from torch._dynamo.guards import GuardBuilder, _get_closure_vars, install_guard
from torch._dynamo.source import AttrSource, DictGetItemSource, GetItemSource, GlobalSource
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._guards import Source

from fxkit._compat import dispatch, shapes
from fxkit._compat.patching import Patches
from fxkit._compat.watching import OperatorWatcher

__all__ = ["comptime"]

COMPILE_ERRORS = (exc.TorchDynamoException, exc.FailOnRecompileLimitHit)
Variable = Any


def passed_through(error: Exception) -> Exception:
    """An exception of the same kind that Dynamo does not wrap: it lets assertions through."""
    kind = type(error)
    if isinstance(error, AssertionError):
        return error
    both: Any = type(kind.__name__, (kind, AssertionError), {"__module__": kind.__module__})
    copy: Exception = both.__new__(both, *error.args)
    vars(copy).update(vars(error))
    return copy


def lacks_a_compiler(error: BaseException | None) -> bool:
    from torch._inductor.exc import InvalidCxxCompiler

    while error is not None and not isinstance(error, InvalidCxxCompiler):
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return error is not None


@contextlib.contextmanager
def allowed_in_graph(thing: Any) -> Iterator[None]:
    """``torch.compiler.allow_in_graph``, for the length of a block."""
    was_allowed = trace_rules.is_callable_allowed(thing)
    trace_rules._allowed_callable_ids.add(id(thing))
    try:
        yield
    finally:
        if not was_allowed:
            trace_rules._allowed_callable_ids.remove(id(thing))


def trace_into(patches: Patches, function: types.FunctionType) -> None:
    """Have Dynamo look inside a function of PyTorch's that it would put into its graph whole."""
    rules = trace_rules.get_torch_obj_rule_map()
    if function in rules:
        patches.set_item(rules, function, variables.UserFunctionVariable)


class Frame:
    """The frame that Dynamo is tracing, as a ``comptime`` function sees it.

    ``follow`` pairs a value with its handle, which is a variable or the source of a real object.
    """

    def __init__(self, context: Any, follow: Callable[[Any, Any], Any]) -> None:
        self._tx = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
        self._changes = self._tx.output.side_effects
        self._follow = follow
        #: The real objects that have been handed out, with their sources, by ``id``.
        self.objects: dict[int, tuple[Any, Source]] = {}
        #: For each list, dict and object that has been handed out, by ``id``: it and its variable.
        self._variables: dict[int, tuple[Any, Variable]] = {}
        #: What has been handed out for each variable of those, by the variable's ``id``.
        self._values: dict[int, Any] = {}

    def local(self, name: str) -> Variable:
        return self._tx.symbolic_locals[name].realize()

    def set_local(self, name: str, variable: Variable) -> None:
        self._tx.symbolic_locals[name] = variable

    def pinned(self, variable: Variable) -> tuple[Any, Source]:
        """The object behind a variable, guarded by identity, and its source."""
        source = variable.source or self.source_for(variable.value)
        install_guard(source.make_guard(GuardBuilder.ID_MATCH))
        return variable.value, source

    def source_for(self, value: Any) -> Source:
        return GlobalSource(self._tx.output.install_global_by_id("__fxkit", value))

    def python(self, variable: Variable) -> Any:
        """The value of a variable, with fake tensors and symbolic sizes followed."""
        variable = variable.realize()
        if isinstance(variable, variables.NumpyNdarrayVariable):
            return _stand_in("ndarray")
        if isinstance(variable, variables.TensorVariable):
            return self._follow(variable.as_proxy().node.meta["example_value"], variable)
        if isinstance(variable, variables.SymNodeVariable):
            number = variable.sym_num
            if not isinstance(number, torch.SymBool) or number.node.hint is None:
                return self._follow(number, variable)
            return self.specialised(variable)
        if isinstance(variable, variables.ConstantVariable):
            return variable.value
        if isinstance(variable, variables.NestedUserFunctionVariable):
            return self._nested_function(variable)
        if isinstance(variable, variables.UserMethodVariable):
            return types.MethodType(variable.get_function(), self.python(_bound_to(variable)))
        if isinstance(variable, variables.FunctoolsPartialVariable):
            args = [self.python(value) for value in variable.args]
            keywords = {name: self.python(value) for name, value in variable.keywords.items()}
            return functools.partial(self.python(variable.func), *args, **keywords)
        if id(variable) not in self._values:
            self._values[id(variable)] = None  # A list that contains itself ends here.
            value = self._values[id(variable)] = self._object(variable, variable.python_type())
            self._variables[id(value)] = value, variable
        return self._values[id(variable)]

    def _object(self, variable: Variable, kind: Any) -> Any:
        if kind is slice:
            return slice(*map(self.python, variable.items))
        is_users_object = isinstance(variable, variables.UserDefinedObjectVariable)
        if issubclass(kind, tuple) or (issubclass(kind, list) and not is_users_object):
            items = [
                self.python(item) for item in _contents(variable).unpack_var_sequence(self._tx)
            ]
            if kind is torch.Size and not all(type(item) is int for item in items):
                return tuple(items)
            return kind(*items) if hasattr(kind, "_fields") else kind(items)
        if kind is collections.defaultdict:
            return kind(self.python(variable.default_factory), self._items(variable))
        if kind is collections.deque:
            return kind(map(self.python, variable.items), self.python(variable.maxlen))
        if kind in (dict, collections.OrderedDict) or (
            issubclass(kind, dict)
            and type(variable).__name__.endswith("DictVariable")
            and not hasattr(variable, "value")
        ):
            return (dict if kind is not collections.OrderedDict else kind)(self._items(variable))
        if isinstance(variable, variables.NNModuleVariable):
            return self._real(self._tx.output.get_submodule(variable.module_key), variable.source)
        if isinstance(variable, variables.UserFunctionVariable):
            return self._real(variable.fn, variable.source)
        if is_users_object and dispatch.real_object(variable.value) is not variable.value:
            return self._real(dispatch.real_object(variable.value), variable.source)  # A group.
        if is_users_object:
            self._variables[id(variable.value)] = variable.value, variable
            if type(variable.mutation_type).__name__ == "AttributeMutationNew":
                return self._new_object(variable, kind)
            return self._real(variable.value, variable.source)
        if variable.is_python_constant():
            return variable.as_python_constant()
        return _stand_in(kind.__name__)

    def _real(self, value: Any, source: Source | None) -> Any:
        source = source or self.source_for(value)
        self.objects[id(value)] = value, source
        return self._follow(value, source)

    def _items(self, variable: Variable) -> list[tuple[Any, Any]]:
        contents = _contents(variable)
        contents.install_dict_keys_match_guard()
        if variable.source is not None:
            self._tx.output.guard_on_key_order.add(variable.source)
        return [(k.vt.as_python_constant(), self.python(v)) for k, v in contents.items.items()]

    def _new_object(self, variable: Variable, kind: Any) -> Any:
        """An object that the traced code made, and that so far exists only as its attributes."""
        if not hasattr(kind, "__dataclass_fields__"):
            return self._follow(variable.value, variable)
        value = kind.__new__(kind)
        for name, attribute in self._assigned(variable).items():
            object.__setattr__(value, name, attribute)
        base: Any = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        for key, item in self._items(variable) if isinstance(value, dict) else ():
            base.__setitem__(value, key, item)
        return value

    def _nested_function(self, variable: Variable) -> types.FunctionType:
        cells = variable.closure.items if variable.closure else ()
        closure = [types.CellType(self.python(self._changes.load_cell(cell))) for cell in cells]
        defaults = variable.defaults.as_python_constant() if variable.defaults else None
        function = types.FunctionType(
            variable.get_code(), variable.f_globals, None, defaults, tuple(closure)
        )
        if variable.kwdefaults:
            function.__kwdefaults__ = variable.kwdefaults.as_python_constant()
        return function

    def _assigned(self, variable: Variable) -> dict[str, Any]:
        assigned = self._changes.store_attr_mutations.get(variable, {})
        return {name: self.python(value) for name, value in assigned.items()}

    def read_attributes(self, variable: Variable, names: Sequence[str]) -> dict[str, Any]:
        """Read attributes as traced code would, with those that it has added and not deleted."""
        assigned = self._changes.store_attr_mutations.get(variable, {})
        get = variables.VariableTracker.build(self._tx, getattr)
        found = {}
        for name in dict.fromkeys([*names, *assigned]):
            if name not in assigned:
                key = variables.ConstantVariable.create(name)
                found[name] = self.python(get.call_function(self._tx, [variable, key], {}))
            elif not isinstance(assigned[name], variables.DeletedVariable):
                found[name] = self.python(assigned[name])
        return found

    def read_items(self, variable: Variable) -> Any:
        """A plain list or dict of a container's items, as traced code would find them."""
        if issubclass(variable.python_type(), dict):
            return dict(self._items(variable))
        if issubclass(variable.python_type(), set):
            return sorted(_contents(variable).as_python_constant(), key=repr)
        return list(map(self.python, _contents(variable).unpack_var_sequence(self._tx)))

    def is_modified(self, value: Any) -> bool:
        """Whether the traced code has changed an object. The change is made after the graph ran."""
        return value in self._changes and self._changes.is_modified(self._changes[value])

    def has_pending_changes(self) -> bool:
        """Whether the traced code has changed any object or global that was there before."""
        tracked = self._changes.id_to_variable.values()
        old = (variable for variable in tracked if variable.source is not None)
        assigns_globals = bool(self._tx.output.root_tx.symbolic_globals)
        return assigns_globals or any(map(self._changes.is_modified, old))

    def assigns_global(self, scope: dict[str, Any], name: str) -> bool:
        root = self._tx.output.root_tx
        if scope is root.f_globals and name in root.symbolic_globals:
            return True
        module = sys.modules.get(scope.get("__name__", ""))
        tracked = module is not None and module in self._changes and self._changes[module]
        return bool(tracked) and name in self._changes.store_attr_mutations.get(tracked, {})

    def new_attributes(self, value: Any) -> dict[str, Any]:
        return self._assigned(self._changes[value]) if self.is_modified(value) else {}

    def new_contents(self, container: Any) -> Any:
        return self.python(self._changes[container])

    def variable_at(self, value: Any, path: Sequence[Any]) -> Variable:
        """The variable for a value that ``path`` leads to from a handle."""
        handle, *steps = path
        if handle is not None and not isinstance(handle, Source) and not steps:
            return handle
        if id(value) in self._variables:
            return self._variables[id(value)][1]
        if variables.ConstantVariable.is_literal(value) and not isinstance(value, list):
            return variables.ConstantVariable.create(value)
        has_source = all(get in (getattr, operator.getitem) for get, _ in steps)
        if not (has_source and isinstance(handle, Source)):
            return variables.VariableTracker.build(
                self._tx, value, self.source_for(value)
            ).realize()
        for get, key in steps:
            if get is getattr:
                handle = AttrSource(handle, key)
            elif isinstance(key, str) or isinstance(self._resolve(handle), dict):
                handle = DictGetItemSource(handle, key)
            else:
                handle = GetItemSource(handle, key)
        return variables.VariableTracker.build(self._tx, value, handle).realize()

    def real_inputs(self) -> dict[str, Any]:
        """The real value of each input of the graph so far, by the name of its node."""
        nodes = self._tx.output.root_tracer.graph.find_nodes(op="placeholder")
        return {node.name: _real_input(node) for node in nodes if "grapharg" in node.meta}

    def compute(self, wanted: Sequence[Variable], inputs: dict[str, Any]) -> list[Any]:
        """Real tensors for these variables, from running the graph so far on ``real_inputs``.

        The answer has ``None`` for a number, and for a tensor that cannot be computed here.
        """
        root = self._tx.output.root_tracer
        targets = [_root_node(variable, root) for variable in wanted]
        values = _run_up_to(root.graph, set(filter(None, targets)), inputs)
        found = (values.get(target) if target else None for target in targets)
        # They are copied because the caller will undo the graph's writes.
        return [value.clone() if dispatch.is_real_tensor(value) else None for value in found]

    def fake(self, variable: Variable) -> Any:
        if isinstance(variable, variables.ConstantVariable):
            return variable.value
        return variable.as_proxy().node.meta["example_value"]

    def specialised(self, number: Variable) -> Any:
        """The example's value of a symbolic number, which the graph is guarded on from now on."""
        return number.evaluate_expr(self._tx.output)

    def as_tensor(self, number: Variable) -> Variable:
        """A symbolic float as a tensor. One that is an input of the graph has come in one."""
        node = number.as_proxy().node
        if node.target == "item" and node.args[0].op == "placeholder":
            return self.clone_of(torch.fx.Proxy(node.args[0], number.as_proxy().tracer))
        return self._node(torch.scalar_tensor, number.as_proxy(), dtype=torch.float64, device="cpu")

    def clone_of(self, tensor: torch.fx.Proxy) -> Variable:
        return self._node(torch.clone, tensor)

    def _node(self, function: Any, *args: Any, **kwargs: Any) -> Variable:
        return wrap_fx_proxy(
            self._tx, self._tx.output.create_proxy("call_function", function, args, kwargs)
        )

    def module_at(self, start: Source, steps: Sequence[Any]) -> Variable:
        """The variable of the module that some steps lead to from a source."""
        module = self._resolve(start)
        for get, key in steps:
            module = get(module, key)
        return self.variable_at(module, (start, *steps))

    def _resolve(self, source: Source) -> Any:
        output = self._tx.output
        return eval(
            source.name, {"G": output.global_scope, "L": output.local_scope, **_get_closure_vars()}
        )

    def earlier_compilations(self) -> int:
        """How often Dynamo has compiled this frame before."""
        return int(self._tx.output.dynamo_compile_id.frame_compile_id or 0)

    def tell_if_copies_show(
        self,
        operands: Sequence[Variable],
        results: Sequence[Variable],
        tell: Callable[[bool], None],
    ) -> None:
        """Say, once the graph is complete, whether it matters if a result is an operand or a copy.

        It does if the graph writes to either later, or if its caller can see both.
        """
        given, made = (
            [v for v in map(self.fake, part) if isinstance(v, torch.Tensor)]
            for part in (operands, results)
        )
        versions = dispatch.versions([*given, *made])

        def check(module: torch.fx.GraphModule) -> None:
            graph = module.graph
            nodes = [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]
            values = dispatch.tree_leaves([node.meta.get("example_value") for node in nodes])
            seen = {
                dispatch.storage_id(value) for value in values if isinstance(value, torch.Tensor)
            }
            are_seen = all(
                seen.intersection(map(dispatch.storage_id, part)) for part in (given, made)
            )
            tell(are_seen or versions != dispatch.versions([*given, *made]))

        self._tx.output.add_graph_finalizer(check)

    def call(
        self, op: Any, arguments: Sequence[Variable], custom: dict[str, Any]
    ) -> list[Variable]:
        """Add a node to the graph, and return a variable for each of its results."""
        proxies = torch.fx.node.map_aggregate(tuple(arguments), operator.methodcaller("as_proxy"))
        proxy = self._tx.output.create_proxy("call_function", op, proxies, {})
        proxy.node.meta["custom"] = {**proxy.node.meta.get("custom", {}), **custom}
        result: Variable = wrap_fx_proxy(self._tx, proxy)
        count = len(op._schema.returns)
        return list(result.items) if count > 1 else [result][:count]

    def tuple_of(self, items: Sequence[Variable]) -> Variable:
        return variables.TupleVariable(list(items))

    def variable_for(self, value: Any) -> Variable:
        if variables.ConstantVariable.is_literal(value):
            return variables.ConstantVariable.create(value)
        return variables.VariableTracker.build(self._tx, value, self.source_for(value))

    def guard(self, source: Source, holds: Callable[[Any], bool], description: str) -> None:
        def create(builder: Any, guard: Any) -> None:
            builder.get_guard_manager(guard).add_lambda_guard(
                holds, [description], guard.user_stack
            )

        install_guard(source.make_guard(create))

    def guard_attribute_names(
        self, source: Source, value: Any, attributes_of: Callable[[Any], dict[str, Any]]
    ) -> None:
        """Compile again for an object of another class, or with other attributes than this one."""
        description = f"the names of the attributes of a {type(value).__name__}"
        install_guard(source.make_guard(GuardBuilder.TYPE_MATCH))
        names = list(attributes_of(value))
        if not isinstance(value, dict):
            self.guard(source, lambda other: list(attributes_of(other)) == names, description)
        elif hasattr(value, "__dict__"):  # Dynamo takes no function as a guard on a dict itself.
            own = list(vars(value))
            self.guard(AttrSource(source, "__dict__"), lambda now: list(now) == own, description)

    def at_the_end(self, check: Callable[[Iterator[tuple[Any, Any]]], None]) -> None:
        """When the graph is complete, call ``check`` with all that the traced code has read.

        That is pairs of an object, a dict or a scope and a key, and of any object and ``None``. A
        name counts only if code that is traced from now on spells it out.
        """
        traced_code, later, tx = self._tx.output.tracing_context.traced_code, set[Any](), self._tx
        count = len(traced_code)
        while (tx := getattr(tx, "parent", None)) is not None:
            loops = any(step.opname in ("FOR_ITER", "JUMP_BACKWARD") for step in tx.instructions)
            later.update(
                step.argval
                for step in tx.instructions[0 if loops else tx.instruction_pointer :]
                if type(step.argval) is str
            )

        def is_later(pair: tuple[Any, Any]) -> bool:
            return (
                type(pair[1]) is not str
                or pair[1] in later
                or any(pair[1] in code.co_names for code in traced_code[count:])
            )

        def read() -> Iterator[tuple[Any, Any]]:
            sources = [guard.originating_source for guard in self._tx.output.guards]
            for guard in self._tx.output.guards:  # An attribute that was found on the class.
                if name := getattr(guard.create_fn, "keywords", {}).get("attr"):
                    sources.append(AttrSource(guard.originating_source, name))
            for source in sources:  # It grows by those that they are chained to.
                sources += [source.base] if hasattr(source, "base") else []
                if isinstance(source, GlobalSource):
                    yield self._tx.output.global_scope, source.global_name
                key = getattr(source, "member", getattr(source, "index", None))
                with contextlib.suppress(Exception):  # It names no object, or one that is absent.
                    if isinstance(key, str | int):
                        yield self._resolve(source.base), key
                    yield self._resolve(source), None
            cells = (
                v
                for v in self._changes.id_to_variable.items()
                if isinstance(v[1], variables.CellVariable)
            )
            used = {
                key
                for key, cell in cells
                if cell.pre_existing_contents is not None
                and cell.pre_existing_contents.is_realized()
            }
            yield from ((value, None) for value in self._changes.keepalive if id(value) in used)

        self._tx.output.add_graph_finalizer(lambda _: check(filter(is_later, read())))

    def default_device(self) -> torch.device | None:
        """As ``dispatch.default_device``, for the modes that the traced code is in."""
        stack = self._tx.symbolic_torch_function_state.mode_stack
        modes = [mode.realize() for mode in stack]
        devices = [
            self.read_attributes(mode, ["device"])["device"]
            for mode in modes
            if mode.python_type() is dispatch.DeviceContext
        ]
        return devices[-1] if devices and devices[-1].type != "cpu" else None

    def may_break_graph(self) -> bool:
        root = self._tx.output.root_tx
        return not (root.one_graph or getattr(root, "error_on_graph_break", False))

    def break_graph(self, reason: str, hint: str) -> None:
        exc.unimplemented(gb_type="fxkit box", context="", explanation=reason, hints=[hint])


def _real_input(node: torch.fx.Node) -> Any:
    fake = node.meta["example_value"]
    return node.meta["grapharg"].example if isinstance(fake, torch.Tensor) else shapes.hint(fake)


def _root_node(variable: Variable, root: Any) -> torch.fx.Node | None:
    """A tensor's node in the outermost graph. Inside a checkpoint, say, it may have none."""
    is_tensor = isinstance(variable, variables.TensorVariable)
    return variable.as_proxy().node if is_tensor and variable.as_proxy().tracer is root else None


def _run_up_to(
    graph: torch.fx.Graph, targets: set[torch.fx.Node], inputs: dict[str, Any]
) -> dict[torch.fx.Node, Any]:
    """Run an unfinished graph, and return the values of those targets that could be computed.

    Any node may write to a target, so all are run, but for those that only switch a mode or check
    something. A node that communicates or fails has no value, and neither have its users.
    """
    values: dict[torch.fx.Node, Any] = {}
    has_work = any(target.op != "placeholder" for target in targets)
    nodes = [node for node in graph.nodes if has_work or node in targets]
    last_user = {used: node for node in nodes for used in node.all_input_nodes}

    def call_alone(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if dispatch.is_collective(op):
            raise RuntimeError("Other processes may not be compiling now.")
        return op(*args, **kwargs)

    for node in nodes:
        if node.op == "placeholder" and node.name in inputs:
            values[node] = inputs[node.name]
        elif _computes(node) and all(used in values for used in node.all_input_nodes):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), values.__getitem__)
            with contextlib.suppress(Exception), OperatorWatcher(call_alone).in_this_thread():
                if node.op == "call_method":
                    values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
                else:
                    values[node] = node.target(*args, **kwargs)
        for used in node.all_input_nodes:
            if last_user[used] is node and used not in targets:
                values.pop(used, None)
    return values


def _computes(node: torch.fx.Node) -> bool:
    leaves = dispatch.tree_leaves(node.meta.get("example_value"))
    has_value = any(isinstance(leaf, torch.Tensor | shapes.Symbolic) for leaf in leaves)
    is_call = node.op in ("call_function", "call_method")
    return is_call and (has_value or node.target is operator.setitem)


def _contents(variable: Variable) -> Variable:
    """The variable of the built-in container that a subclass of one wraps."""
    return getattr(variable, "_base_vt", None) or variable


def _bound_to(method: Variable) -> Variable:
    """The variable of a method's ``__self__``. Torch 2.16 has renamed it."""
    return method.im_self if hasattr(method, "im_self") else method.obj


def _stand_in(name: str) -> Any:
    """An object that is refused as an argument under the name of the real one's class."""
    return type(name, (), {})()
