"""``fxkit.export``: one step of a model, with its state as plain inputs and outputs.

``torch.export`` takes each dynamic size to be 2 or more, but models often treat a single token or
an empty cache apart. So the example is cut down to those sizes, and the program is compared with
the model there. Where they differ, the program gets a path for those sizes, or else fails on them.
"""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from fxkit._compat import bytecode, shapes
from fxkit._compat.dispatch import tree_flatten
from fxkit._compat.modules import with_state
from fxkit._compat.patching import Patches
from fxkit._errors import (
    FxkitError,
    TraceError,
    checked_args,
    checked_examples,
    checked_kwargs,
    first_line,
    is_installed,
    is_user_file,
    last_line,
    user_line,
)
from fxkit._export.step import ExportedStep, Tensors, as_tensor, set_forward
from fxkit._graph import runtime
from fxkit._graph.module import graph_modules
from fxkit._graph.runtime import NUMBERS, check_op, unaliased
from fxkit._graph.shared_state import SHARED_STATE
from fxkit._recording.call_stack import line_of
from fxkit._recording.listener import brief
from fxkit._state.dry_run import dry_run
from fxkit._state.equality import difference
from fxkit._tracers.inputs import Varying
from fxkit._tracers.tracer import trace


def export(
    model: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic: bool = False,
    more_examples: Sequence[tuple[Sequence[Any], Mapping[str, Any]]] = (),
    **options: Any,
) -> ExportedProgram:
    """``torch.export.export`` for a call that passes or returns objects, such as a cache.

    The program takes tensors alone, by keyword, each named by its path in the call. It returns a
    flat dict: the result's tensors, and ``<name>_next`` for each tensor or number in an argument
    that the call changes. The model and the arguments stay as they were.

    Args:
        model: A module or a function.
        args: The positional arguments of an example call.
        kwargs: The keyword arguments of the example call.
        dynamic: Whether each size that the model does not fix may vary, down to 0.
        more_examples: Further ``(args, kwargs)``, whose paths the program is to have too.
        options: Passed to ``torch.export.export``. ``dynamic_shapes`` is a dict by the inputs'
            names.

    Example:
        >>> import types
        >>> def remember(x, memory):
        ...     memory.rows = torch.cat([memory.rows, x])
        ...     return {"mean": memory.rows.mean(0)}
        >>> memory = types.SimpleNamespace(rows=torch.ones(3, 4))
        >>> program = fxkit.export(remember, (torch.ones(2, 4), memory), dynamic=True)
        >>> list(program.module()(x=torch.ones(1, 4), memory_rows=torch.ones(0, 4)))
        ['mean', 'memory_rows_next']
    """
    if not callable(model) or not isinstance(dynamic, bool):
        raise FxkitError("export takes a module or a function, and dynamic= is True or False.")
    examples = [(checked_args(args), checked_kwargs(kwargs)), *checked_examples(more_examples)]
    step = Paths(ExportedStep(model, examples), examples[1:])
    by_hand = options.pop("dynamic_shapes", None) or {}
    if not isinstance(by_hand, Mapping) or not by_hand.keys() <= step.inputs.keys():
        raise FxkitError(f"dynamic_shapes= is a dict whose keys are among {list(step.inputs)}.")
    options["dynamic_shapes"] = {
        name: by_hand.get(name, dict.fromkeys(range(x.ndim if dynamic else 0), Dim.AUTO))
        for name, x in step.inputs.items()
    }
    # PyTorch fixes a size that is 0 or 1 in the example, so it gets a larger example if one works.
    enlarged = _enlarged(step, options["dynamic_shapes"])
    if enlarged is not step.inputs:
        with contextlib.suppress(TraceError):
            program = _finished(step, enlarged, options)
            if _agree(step, program.module(), step.inputs):
                return program
    return _finished(step, step.inputs, options)


def _finished(step: Paths, inputs: Tensors, options: dict[str, Any]) -> ExportedProgram:
    """The program for some inputs, which is right or fails for the smallest sizes too."""
    step.own_paths, step.refused = [], []
    program = _exported(step, inputs, options)
    # Each path lies inside the one before, and `torch.cond` traces its inside several times.
    if 0 < len(wrong := _small_sizes_that_differ(step, inputs, program)) <= 5:
        step.own_paths = wrong
        with contextlib.suppress(TraceError):  # The program then fails on those sizes.
            wrong = _small_sizes_that_differ(
                step, inputs, program := _exported(step, inputs, options)
            )
    if wrong:
        step.own_paths, step.refused = [path for path in step.own_paths if path not in wrong], wrong
        program = _exported(step, inputs, options)
    program.example_inputs = (), {name: x.detach().clone() for name, x in step.inputs.items()}
    return program


def _exported(step: Paths, inputs: Tensors, options: dict[str, Any]) -> ExportedProgram:
    inputs = {name: x.detach().clone() for name, x in inputs.items()}
    step.hints = {name: inputs[name].item() for name in step.numbers}
    try:
        with (
            dry_run(step.model, on_fakes=True),
            shapes.without_logging(),
            checking_branches(),
        ):
            run = shapes.export_for_all_paths if step.is_traced else torch.export.export
            program: ExportedProgram = run(step, (), inputs, **options)
    except FxkitError:
        raise
    except Exception as error:
        advice = "For a branch on a value, give more_examples=." * shapes.needs_values(error)
        raise TraceError(
            f"torch.export cannot trace the model ({first_line(error)}).\n{user_line(error)}\n"
            + (advice or "Keep that code whole with fxkit.wrap.")
        ) from error
    for owner in graph_modules(program.graph_module):  # A plain program needs no fxkit.
        for node in owner.graph.find_nodes(op="call_function", target=check_op):
            with owner.graph.inserting_before(node):
                plain = owner.graph.call_function(ASSERT, (node.args[0], plain_text(node.args[1])))
            plain.meta = node.meta
            owner.graph.erase_node(node)
    drop_needless_assertions(program.graph_module)
    return program


def _small_sizes_that_differ(step: Paths, inputs: Tensors, program: ExportedProgram) -> list[Sizes]:
    """The sizes of 0 and 1 for which a program does not do what the model does."""
    placeholders = program.graph.find_nodes(op="placeholder")[-len(inputs) :]
    formulas = {
        (name, dim): formula
        for name, node in zip(inputs, placeholders, strict=False)
        for dim, size in enumerate(node.meta["val"].shape)
        if shapes.is_formula(formula := shapes.expression(size))
    }
    # Sizes that are equal in the example and lie in the same dimension change together.
    groups: dict[tuple[int, int], list[Any]] = {}
    for (name, dim), formula in formulas.items():
        groups.setdefault((dim, inputs[name].shape[dim]), []).extend([formula] * formula.is_Symbol)
    example = {symbol: size for (_, size), group in groups.items() for symbol in group}
    ones = dict.fromkeys(example, 1)
    singles = [dict.fromkeys(group, size) for group in groups.values() for size in (1, 0)]
    run, found = program.module(), list[Sizes]()
    for point in {str(p): p for p in (*singles, *(ones | p for p in singles)) if p}.values():
        known = {place: f for place, f in formulas.items() if f.free_symbols <= example.keys()}
        sizes = {place: int(f.xreplace(example | point)) for place, f in known.items()}
        small = {place: size for place, size in sizes.items() if size < 2}
        is_new = min(sizes.values()) >= 0 and not any(o.items() <= small.items() for o in found)
        if is_new and _agree(step, run, _resized(step, inputs, sizes)) is False:
            found.append(small)
    return found


def _enlarged(step: Paths, dynamic_shapes: dict[str, Any]) -> Tensors:
    """The example's inputs with 2 for each dynamic size of 0 or 1, where the model takes that."""
    groups: dict[tuple[int, int], Sizes] = {}
    for name, x in step.inputs.items():
        dims = dynamic_shapes[name]
        for dim, spec in dims.items() if isinstance(dims, dict) else enumerate(dims or ()):
            if x.shape[dim] < 2 and spec not in (None, Dim.STATIC):
                groups.setdefault((dim, x.shape[dim]), {})[name, dim] = 2
    inputs = step.inputs
    for sizes in groups.values():
        if _tried(step, step.step, larger := _resized(step, inputs, sizes)) is not None:
            inputs = larger
    return inputs


def _resized(step: Paths, inputs: Tensors, sizes: Sizes) -> Tensors:
    """The inputs, cut down or repeated to other sizes."""
    inputs, counts = dict(inputs), dict[int, int]()
    for (name, dim), size in sizes.items():
        x, old = inputs[name], inputs[name].shape[dim]
        x = x if old else x.new_zeros(*x.shape[:dim], 1, *x.shape[dim + 1 :])
        inputs[name] = x.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])
        counts |= {old: size} if old != size and 0 in (old, size) else {}
    counters = (
        name for name in step.numbers if inputs[name].item() in counts
    )  # Of a cache's rows.
    return inputs | {name: inputs[name].new_tensor(counts[int(inputs[name])]) for name in counters}


def _agree(step: Paths, program: Callable[..., Tensors], inputs: Tensors) -> bool | None:
    """Whether a program does what the model does on some inputs. ``None`` if the model fails."""
    if (expected := _tried(step, step.step, inputs)) is None:
        return None
    actual = _tried(step, lambda given: program(**given), inputs) or {}
    return expected.keys() == actual.keys() and not any(
        difference(value, actual[name], least_scale=1e-2) for name, value in expected.items()
    )


def _tried(step: Paths, run: Callable[[Tensors], Tensors], inputs: Tensors) -> Tensors | None:
    with dry_run(step.model), torch.no_grad():
        try:
            return run(inputs)
        except Exception:  # The sizes are made up, and may not suit.
            return None


# Make an export check the branches that the model takes on a size.
#
# `torch.export` keeps such conditions beside the graph, where ONNX does not look. Here each becomes
# an assertion in the graph:
#
#     if x.shape[0] > 4: ...    # _assert_async(x.size(0) > 4, "The example took the other way ...")


ASSERT, _ASSERT_NUMBER = torch.ops.aten._assert_async.msg, torch.ops.aten._assert_scalar.default


@contextlib.contextmanager
def checking_branches() -> Iterator[None]:
    """A block around an export, in which each branch on a size adds an assertion.

    A branch that only sizes 0 and 1 take is mostly a shortcut. It gets an assertion only in the
    user's own project.

    Raises:
        TraceError: Python has been given a plain float or a text for a size that varies.
    """
    thread, fixed = threading.get_ident(), list[tuple[Any, str]]()

    def is_the_models(frame: FrameType) -> bool:
        return threading.get_ident() == thread and is_user_file(frame.f_code.co_filename)

    def checked(truth: Callable[[Any], bool]) -> Callable[[Any], bool]:
        def check(value: Any) -> bool:
            outcome = truth(value)
            if is_the_models(frame := sys._getframe(1)):
                condition = value if isinstance(value, torch.SymBool) else value != 0
                is_own = not is_installed(frame.f_code.co_filename)
                if is_own or not _is_about_small_sizes(condition):
                    assert_branch(condition, outcome, line_of(frame))
            return outcome

        return check

    def noted(as_text: Callable[..., str]) -> Callable[..., str]:
        def text(size: Any, *spec: str) -> str:
            if is_the_models(frame := sys._getframe(1)) and bytecode.text_use(frame) == "other":
                fixed.append((size, user_line()))
            return as_text(size, *spec)

        return text

    def note_float(number: torch.SymFloat) -> None:
        if threading.get_ident() == thread:
            fixed.append((number, user_line()))

    with Patches() as patches:
        for kind in torch.SymBool, torch.SymInt:
            patches.set(kind, "__bool__", checked(kind.__bool__))
        for method in "__repr__", "__format__":
            patches.set(torch.SymInt, method, noted(getattr(torch.SymInt, method)))
        shapes.note_fixed_floats(patches, note_float)
        yield
    for number, line in fixed:  # By now the model may have fixed the size itself.
        if shapes.is_formula(shapes.expression(number)):
            raise TraceError(
                "The model makes a plain float or a text of a size that varies, and the export "
                f"would keep the example's.\n{line}\nCompute with the size in a tensor, as in "
                "`x * size**-0.5`, or fix that size."
            )


def _is_about_small_sizes(condition: Any) -> bool:
    formula = shapes.expression(condition)
    return shapes.hint(condition) is not None and shapes.is_settled_from_two(formula)


def settled(condition: Any) -> Any:
    """A condition as a plain ``bool``, if it has one answer for all sizes of 2 or more."""
    is_small = type(condition) is torch.SymBool and _is_about_small_sizes(condition)
    return bool(shapes.hint(condition)) if is_small else condition


def assert_branch(condition: torch.SymBool, outcome: bool, line: str) -> None:
    """Assert that a condition has this outcome. ``line`` is where the model has asked."""
    message = plain_text(f"The example took the other way at a branch on a size. {brief(line)}")
    holds = condition if outcome else torch.sym_not(condition)
    ASSERT(torch.scalar_tensor(holds, dtype=torch.bool), message)


def plain_text(message: str) -> str:
    """A message that Inductor can write into C++, and ONNX into the name of a node."""
    return " ".join(message.replace('"', "'").replace("\\", "/").split())


def drop_needless_assertions(module: fx.GraphModule) -> None:
    """Erase the assertions on sizes that the export has fixed in the end."""
    for owner in graph_modules(module):
        for node in owner.graph.find_nodes(op="call_function", target=ASSERT):
            made = node.args[0]
            is_of_a_size = made.target is torch.ops.aten.scalar_tensor.default
            holds = fx.map_arg(made.args[0], lambda n: n.meta["val"]) if is_of_a_size else None
            if shapes.expression(holds) is True:
                _erase(node)
        # A counter that equals a size inherits the bound of 2, from which only sizes are exempt.
        for node in owner.graph.find_nodes(op="call_function", target=_ASSERT_NUMBER):
            if re.search(r"expression u\d+ >= 2 ", str(node.args[1])):
                _erase(node)
        owner.recompile()


def _erase(node: fx.Node) -> None:
    """Erase a node, and the calls that were made for it alone."""
    sources = node.all_input_nodes
    node.graph.erase_node(node)
    for source in sources:
        if not source.users and source.op == "call_function" and not source.is_impure():
            _erase(source)


# The module that `fxkit.export` exports: a step, with a `cond` for each further path.
#
# A path comes from one of `more_examples`, by way of the tracer, or serves a size of 0 or 1:
#
#     cond(input_ids.size(1) == 1, <the step, with a plain 1 for that size>, <the step>, inputs)


#: A size for each of some dimensions of some inputs.
Sizes = dict[tuple[str, int], int]
_SYMBOLIC: dict[Any, Any] = {max: torch.sym_max, min: torch.sym_min}


class Paths(nn.Module):
    """Takes and returns flat dicts of tensors.

    Attributes:
        own_paths: The sizes that get a path of their own.
        refused: The sizes on which the program is to fail.
        hints: The value of each number in the example, for Python that must know it.
    """

    def __init__(self, step: ExportedStep, more_examples: Sequence[Any]) -> None:
        super().__init__()
        self.inputs = {name: as_tensor(value) for name, value in step.values.items()}
        self.numbers = [name for name, x in step.values.items() if not isinstance(x, Tensor)]
        self.own_paths, self.refused, self.hints = list[Sizes](), list[Sizes](), dict[str, Any]()
        run = self._traced(step, more_examples) if more_examples else step
        # The model is the only child, so that the weights keep their names.
        self.model, self.training = run if more_examples else step.model, step.training
        self._run, self.is_traced = run.forward, bool(more_examples)
        set_forward(self, self._checked, self.inputs)

    def _traced(self, step: ExportedStep, more_examples: Sequence[Any]) -> fx.GraphModule:
        first, *others = (
            [Varying(x) if name in self.numbers else x for name, x in values.items()]
            for values in (step.values, *(step.values_of(*call) for call in more_examples))
        )
        traced = trace(step, first, more_examples=[(args, {}) for args in others])
        del vars(traced)[SHARED_STATE]  # Export swaps the weights, which is no change.

        def pick(*args: Any) -> Any:
            return self._pick(*args)

        for owner in graph_modules(traced):
            for node in owner.graph.nodes:
                if node.target is runtime.pick or (
                    node.target in _SYMBOLIC and len(node.args) == 2
                ):
                    node.target = _SYMBOLIC.get(node.target, pick)
                elif _may_be_a_shortcut(node):
                    with owner.graph.inserting_before(node):
                        node.update_arg(0, owner.graph.call_function(settled, node.args[:1]))
            owner.recompile()
        return traced

    def step(self, inputs: Tensors) -> Tensors:
        """Take the step itself, whatever the sizes."""
        numbers = {
            name: shapes.with_hint(inputs[name].item(), self.hints.get(name))
            for name in self.numbers
        }
        return dict(self._run(*((inputs | numbers)[name] for name in self.inputs)))

    def _checked(self, inputs: Tensors) -> Tensors:
        for sizes in self.refused:
            text = ", ".join(f"{name}.size({dim}) == {size}" for (name, dim), size in sizes.items())
            ASSERT(~_have(inputs, sizes), f"The model has a path of its own for {text}.")
        return self._by_size(self.own_paths, inputs)

    def _by_size(self, paths: list[Sizes], inputs: Tensors) -> Tensors:
        """Take the first of the paths whose sizes the inputs have, or else the usual one."""
        if not paths:
            return self.step(inputs)
        keys: list[str] = []

        def path(sizes: Sizes, *tensors: Tensor) -> list[Tensor]:
            given = dict(zip(inputs, tensors, strict=True))
            for (name, dim), size in sizes.items():  # The size is then a plain number.
                rows = torch.arange(size, device=given[name].device)
                given[name] = given[name].index_select(dim, rows)
            results = self._by_size(paths[1:], given)
            keys[:] = keys or results
            return [results[key] for key in keys]

        both = functools.partial(path, paths[0]), functools.partial(path, {})
        results = self._pick(_have(inputs, paths[0]), *both, *inputs.values())
        return dict(zip(keys, results, strict=True))

    def _pick(self, condition: Any, first: Any, second: Any, *operands: Any) -> Any:
        """``torch.cond`` without Dynamo, which takes no number that comes from a tensor."""
        if type(condition) is bool or not torch.compiler.is_exporting():
            return (first if condition else second)(*operands)
        state = dict(self.named_parameters()) | dict(self.named_buffers())
        leaves, spec = tree_flatten((operands, state))
        traced = {at: x for at, x in enumerate(leaves) if isinstance(x, Tensor | torch.SymInt)}
        numbers: dict[int, Any] = {}

        def run(path: Callable[..., Any], *values: Any) -> tuple[Any, ...]:
            given = dict(enumerate(leaves)) | dict(zip(traced, values, strict=True))
            args, tensors = spec.unflatten(given.values())
            with with_state(self, tensors):
                results = path(*args)
            if path is first:  # The example takes this one.
                numbers.update({at: r for at, r in enumerate(results) if isinstance(r, NUMBERS)})
            return tuple(unaliased(as_tensor(result)) for result in results)

        both = functools.partial(run, first), functools.partial(run, second)
        results = torch.ops.higher_order.cond(condition, *both, tuple(traced.values()))
        return [
            shapes.with_hint(x.item(), shapes.estimate(numbers[at])) if at in numbers else x
            for at, x in enumerate(results)
        ]


def _may_be_a_shortcut(node: fx.Node) -> bool:
    """Whether a traced branch may go unchecked for sizes 0 and 1, as in ``checking_branches``."""
    is_in_library = node.target is runtime.guard and is_installed(last_line(node).partition('"')[2])
    return bool((is_in_library or node.target is runtime.holds) and node.args[1] == "bool")


def _have(inputs: Tensors, sizes: Sizes) -> Tensor:
    """Whether the inputs have these sizes. Export itself would take ``size == 0`` for false."""
    given = torch.stack([as_tensor(inputs[name].shape[dim]) for name, dim in sizes])
    return (given == torch.tensor(list(sizes.values()))).all()
