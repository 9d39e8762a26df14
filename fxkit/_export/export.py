"""``fxkit.export``: one step of a model, with its state as plain inputs and outputs.

``torch.export`` takes each dynamic size to be 2 or more, but models often treat a single token or an
empty cache apart. So the example is cut down to those sizes, and the program is compared with the
model there. Where they differ, the program gets a path for those sizes, or else fails on them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.export import Dim, ExportedProgram

from fxkit._compat import shapes
from fxkit._errors import (
    FxkitError,
    TraceError,
    checked_args,
    checked_examples,
    checked_kwargs,
    first_line,
    user_line,
)
from fxkit._export.branches import ASSERT, checking_branches, drop_needless_assertions, plain_text
from fxkit._export.paths import Paths, Sizes
from fxkit._export.step import Step, Tensors
from fxkit._graph.module import graph_modules
from fxkit._graph.runtime.guards import check_op
from fxkit._objects.dry_run import dry_run
from fxkit._objects.equality import difference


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
        options: Passed to ``torch.export.export``. ``dynamic_shapes`` is a dict by the inputs' names.

    Example:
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
    call = Step(model, checked_args(args), checked_kwargs(kwargs))
    step = Paths(call, checked_examples(more_examples))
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
    if wrong := _small_sizes_that_differ(step, inputs, program):
        step.own_paths = wrong
        with contextlib.suppress(TraceError):  # The program then fails on those sizes.
            wrong = _small_sizes_that_differ(
                step, inputs, program := _exported(step, inputs, options)
            )
    if wrong:
        step.own_paths, step.refused = [], wrong + step.own_paths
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
            checking_branches(small_sizes=False),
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
        sizes = {place: int(f.xreplace(example | point)) for place, f in formulas.items()}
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
