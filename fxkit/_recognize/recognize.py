"""``fxkit.recognize``: find a box in a graph by what it computes.

Nothing here knows a spelling. Regions of the graph and the box's body are both run on random
tensors, and a region that gives the same values and gradients becomes a call of the box:

==============  ==================================================================================
``runs``        watched calls on made-up tensors
``steps``       what each node of a graph does
``regions``     the regions that end at a node
``patterns``    the parameters of a box, and what its body does
``bindings``    the tensors and constants with which a box looks like a region
``trials``      the comparison of a region with a box
``conditions``  the sizes, ranks and dtypes for which a match holds
``search``      all of these in turn, for each node, and the warning for a box that matches nowhere
``replacing``   the new nodes
==============  ==================================================================================
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeAlias, overload

import torch
from torch import fx
from torch.export import ExportedProgram

from fxkit._boxes.box import Box
from fxkit._boxes.sketch import SKETCH
from fxkit._boxes.targets import box_of
from fxkit._compat import shapes
from fxkit._compat.dispatch import outside_capture, sdpa_backends, tree_leaves
from fxkit._errors import FxkitError, LoweringError, without_warnings
from fxkit._graph.module import copy_graphs, graph_modules, program_like, watch_state
from fxkit._graph.shared_state import Watched
from fxkit._lowering.calls import fetch_target, has_noted_value, noted_value
from fxkit._operators.definition import Definition
from fxkit._recognize.conditions import Freedom
from fxkit._recognize.examples import autocast_of_nodes
from fxkit._recognize.patterns import Pattern
from fxkit._recognize.regions import Region
from fxkit._recognize.replacing import Replacer
from fxkit._recognize.search import Match, Search, SearchedGraph, explain_miss
from fxkit._recognize.steps import Behaviours, Steps
from fxkit._recognize.trials import Trials
from fxkit._state.dry_run import dry_run
from fxkit._state.reads import CodeThatRan, Reads
from fxkit._state.thread import thread_state

Boxes: TypeAlias = "Box[..., Any] | Iterable[Box[..., Any]]"


@overload
def recognize(module: ExportedProgram, boxes: Boxes) -> ExportedProgram: ...
@overload
def recognize(module: fx.GraphModule, boxes: Boxes) -> fx.GraphModule: ...
def recognize(
    module: fx.GraphModule | ExportedProgram, boxes: Boxes
) -> fx.GraphModule | ExportedProgram:
    """A copy in which each region that computes what a box's body computes is a call of that box.

    A region matches if it has the body's values and gradients on random tensors of several scales,
    and no clamp, branch or randomness of its own. That is evidence and no proof. What holds only
    at the example's sizes is guarded. A box that matches nowhere warns, and says what came closest.

    Args:
        module: A graph traced from an example, Dynamo's graph or an ``ExportedProgram``. It is left
            as it was, and shares its parameters with the result.
        boxes: One box of a function, or several, of which earlier ones win. Parameters annotated
            ``float``, ``int`` or ``bool`` are bound to constants, and the others to tensors.

    Example:
        >>> @fxkit.wrap(name="docs::gated")
        ... def gated(x, slope: float):
        ...     return x * torch.sigmoid(slope * x)
        >>> traced = fxkit.trace(lambda x: x / (1 + torch.exp(-(x * 1.702))), (torch.ones(3),))
        >>> nodes = fxkit.recognize(traced, gated).graph.nodes
        >>> [fxkit.attributes(node) for node in nodes if fxkit.box_of(node)]
        [{'slope': 1.702}]
    """
    patterns = [Pattern(box) for box in checked_boxes(boxes)]
    if isinstance(module, ExportedProgram):
        return program_like(module, _recognize(module.graph_module, patterns))
    if not isinstance(module, fx.GraphModule):
        raise LoweringError(
            f"recognize takes an fx.GraphModule or an ExportedProgram, not a "
            f"{type(module).__name__}. Trace first: recognize(fxkit.trace(model, args), boxes)."
        )
    return _recognize(module, patterns)


def checked_boxes(boxes: Any) -> list[Box[..., Any]]:
    is_several = isinstance(boxes, Iterable) and not isinstance(boxes, str | torch.nn.Module)
    found = list(boxes) if is_several else [boxes]
    for box in found:
        if not isinstance(box, Box) or box.is_module:
            raise FxkitError(
                f"recognize looks for boxes of functions, not for {box!r:.80}. Write the "
                "computation as a function of its tensors, weights included, under @fxkit.wrap."
            )
    return list(dict.fromkeys(found))


class Findings(NamedTuple):
    """What a search has found in a copy of a module, which is not rewritten yet."""

    module: fx.GraphModule
    graphs: list[SearchedGraph]
    #: The matches in each of those graphs.
    matches: list[list[Match]]
    searches: list[Search]

    def explained(self, explain: Callable[[Search, list[SearchedGraph]], Any]) -> list[Any]:
        """What a function has to say of each box. It may run more trials."""
        with _leaving_no_trace([search.pattern for search in self.searches]):
            return list(filter(None, [explain(search, self.graphs) for search in self.searches]))


class Finder:
    """Searches any number of modules for some boxes. What they have in common is tried once."""

    def __init__(self, patterns: list[Pattern]) -> None:
        self._behaviours, self._trials = Behaviours(), Trials()
        self._verdicts: dict[Pattern, dict[Any, Any]] = {pattern: {} for pattern in patterns}

    def find(
        self,
        module: fx.GraphModule,
        is_wanted: Callable[[Steps, Region], bool] = lambda steps, region: True,
        *,
        is_live: bool = False,
    ) -> Findings:
        """Search for each box in turn, among the regions that are wanted."""
        result = copy_graphs(module)
        owners, autocast = _graphs_to_search(result), autocast_of_nodes(result)
        found = Findings(result, [], [[] for _ in owners], [])
        with _leaving_no_trace(list(self._verdicts)):
            steps = (Steps(owner, self._behaviours, autocast, is_live) for owner in owners)
            found.graphs.extend(map(SearchedGraph, steps, map(_freedom_of, owners)))
            for pattern, verdicts in self._verdicts.items():
                search = Search(pattern, self._trials, found.graphs, verdicts, is_wanted)
                found.searches.append(search)
                for graph, matches in zip(found.graphs, found.matches, strict=True):
                    matches += search.matches_in(graph)
        return found


def _recognize(module: fx.GraphModule, patterns: list[Pattern]) -> fx.GraphModule:
    result, graphs, matches, _ = findings = Finder(patterns).find(module)
    misses = findings.explained(explain_miss)
    for graph, its_matches in zip(graphs, matches, strict=True):
        Replacer(graph.steps).replace_all(its_matches)
    nodes = (node for found in matches for match in found for node in match.region.nodes)
    if layers := [fetch_target(node) for node in nodes if node.op == "call_module"]:
        reads = Reads(layers, CodeThatRan(), tensors=False)  # Their settings are in the calls now.
        watch_state(result, Watched(layers, reads, "call fxkit.recognize"))
    for miss in misses:
        warnings.warn(miss, stacklevel=3)
    return result


@contextlib.contextmanager
def _leaving_no_trace(patterns: list[Pattern]) -> Iterator[None]:
    """Run bodies eagerly, whoever is capturing, and undo what they do to Python's state.

    They see only made-up tensors, and ``WatchedCall`` stops a write to any other, as on fakes.
    """
    functions = [function for pattern in patterns for function in pattern.box.functions()]
    with (
        outside_capture(),
        dry_run(*functions, on_fakes=True),
        thread_state(tracer=None, dissolves=_is_its_body),
        torch.enable_grad(),
        # The CPU's fused attention trusts its sizes, and writes past the end for a wrong one.
        sdpa_backends("MATH"),
        without_warnings(),
    ):
        yield


def _is_its_body(box: Definition) -> bool:
    """Whether a trial calls the box's body. A registered backward must be compared too."""
    return (box.backward is None or bool(box.kernels)) and not box.effects


def _graphs_to_search(module: fx.GraphModule) -> list[fx.GraphModule]:
    """The module and its subgraphs, but for those that are boxes as a whole."""
    boxed = [part for part in graph_modules(module) if part is not module and box_of(part)]
    inside = {id(inner) for part in boxed for inner in part.modules()}
    owners = [owner for owner in graph_modules(module) if id(owner) not in inside]
    calls = [node for owner in owners for node in owner.graph.nodes if node.op.startswith("call_")]
    if calls and not any(
        SKETCH in n.meta or has_noted_value(n) for n in (*calls, *module.graph.nodes)
    ):
        raise LoweringError(
            "recognize needs the shapes of a graph's tensors, and this graph has none. "
            "Trace with an example: fxkit.trace(model, args)."
        )
    return owners


def _freedom_of(owner: fx.GraphModule) -> Freedom:
    """A compiler's graph has fake values, with symbols in them if it takes other sizes."""
    values = tree_leaves([noted_value(n) for n in owner.graph.nodes if has_noted_value(n)])
    if not values:
        return Freedom.ANY
    numbers = (n for v in values for n in (v.shape if isinstance(v, torch.Tensor) else [v]))
    is_symbolic = any(isinstance(number, shapes.Symbolic) for number in numbers)
    return Freedom.NUMBERS if is_symbolic else Freedom.NONE
