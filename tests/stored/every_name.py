"""Small models whose pickles use every stored name between them. The files name what is here.

In this folder, with the oldest supported torch, this writes the files of a new format version:

    python -c "import every_name; every_name.write('format_4')"
"""

import collections
import dataclasses
import functools
import gc
import json
import pickle
from pathlib import Path

import torch
from stored_models import example, filled, without_sources
from torch import fx, nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import fxkit

# What a traced graph calls.


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Notes:
    def __init__(self, value):
        self.value = value


ACTIVATIONS = []


def keep_activation(module, args, result):
    ACTIVATIONS.append(result.detach())


def halve_gradient(module, grad_input, grad_output):
    return (grad_input[0] / 2,)


class Inner(nn.Linear):
    def forward(self, x):
        return super().forward(x).tanh()


class Hooked(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner(4, 4)
        self.inner.register_forward_hook(keep_activation)
        self.inner.register_full_backward_hook(halve_gradient)

    def forward(self, x):
        hidden = Reverse.apply(self.inner(x))
        hidden.register_hook(functools.partial(torch.mul, other=3))
        return hidden + 1


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x, *, scale=2.0):
        notes = Notes(x * scale)
        read(notes)
        notes.value = notes.value + 1
        self.total = self.total + x.sum().detach()
        return read(notes) * (0.5 if self.training else 0.25) + self.total


@fxkit.wrap
def read(notes):
    return notes.value * 1


class Modes(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Switch(), Switch()

    def forward(self, x):
        return self.second(self.first(x))


class Switch(nn.Module):
    def forward(self, x):
        return x.sin() if self.training else x.cos()


class OnlyTrains(nn.Module):
    def forward(self, x):
        if not self.training:
            raise ValueError("only for training")
        return x + 1


class Symbolic(nn.Linear):
    def forward(self, x):
        rows = before = x.shape[0]
        rows += 1
        return checkpoint(super().forward, x, use_reentrant=False) * rows + before


@fxkit.wrap
def apply(function, x):
    return function(x)


# What a plan is made of.

WEIGHT = torch.arange(4.0).requires_grad_()


@dataclasses.dataclass(frozen=True)
class Options:
    bias: torch.Tensor
    power: int


class Pair:
    def __init__(self, first, second):
        self.first, self.second = first, second


pytree.register_pytree_node(
    Pair,
    lambda pair: ([pair.first, pair.second], None),
    lambda parts, _: Pair(*parts),
    serialized_type_name="every_name.Pair",
)


@fxkit.wrap
def split(x):
    return Pair(x.sin(), x.cos())


@fxkit.wrap
def combine(pair, options, layout):
    total = pair.first * pair.second * WEIGHT + options.bias**options.power
    return total.contiguous(memory_format=layout)


def as_a_module(function):
    class Function(nn.Module):
        def forward(self, x):
            return function(x)

    return Function()


wave = as_a_module(torch.sin)


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = self.second = nn.Linear(4, 4)
        self.modes, self.scale = {"a", "b"}, functools.partial(torch.mul, other=WEIGHT)
        self.register_forward_hook(add_one)

    def forward(self, x):
        return self.scale(self.second(self.first(x))) * len(self.modes)


def add_one(module, args, result):
    return result + 1


class Counts(nn.Linear):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return super().forward(x) * self.calls


def fake_count(module, x):
    return torch.empty_like(x)


@fxkit.wrap
def waves(x):
    return wave(wave(x))


reverse = fxkit.wrap(Reverse)


class Plans(nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.counts = Shared(), fxkit.wrap(Counts(4, 4), effects=True)
        fxkit.box_of(self.counts).register_fake(fake_count)

    def forward(self, x):
        x = combine(split(x), Options(x[0], 2), torch.contiguous_format)
        return reverse(self.counts(self.shared(x))).cumsum(0)


class Turned(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        func = torch.cos if func is torch.sin else func
        return super().__torch_function__(func, types, args, kwargs or {})


class Rows(list):
    pass


@fxkit.wrap
def remember(x, first, again, rows):
    first.value[0].value = first.value[0].value + x
    rows.append(x * 2)
    return again.value[0].value * x


@fxkit.wrap
def turn(x):
    return x.as_subclass(Turned)


class Objects(nn.Module):
    def forward(self, x):
        cache, rows = Notes([Notes(x.cos()), Notes(x.tan())]), Rows([x])
        y = remember(x, cache, cache, rows)
        return torch.sin(turn(y + cache.value[0].value + rows[1])).as_subclass(torch.Tensor)


class Regions(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        with fxkit.tag_scope("gate"):
            return hidden.sigmoid() * x


@fxkit.wrap
def total(**values):
    return sum(values.values())


class Keywords(nn.Module):
    def forward(self, x):
        return total(**{"a.b": x, "class": x.sin()})


class Method(nn.Linear):
    """Its operator's name held an address in format 1."""

    def __init__(self):
        super().__init__(4, 4)
        self.activation = self.helper

    def helper(self, x):
        return x.relu()

    def forward(self, x):
        return self.activation(super().forward(x))


#: Its fingerprint depended on the hash seed in format 1.
pick = fxkit.wrap(lambda x, mode: x * 2 if mode in {"a", "b", "c", "d", "e"} else x)


class Unstable(nn.Module):
    def __init__(self):
        super().__init__()
        self.method = Method()

    def forward(self, x):
        return pick(self.method(x), "a")


def negate(x):
    return -x


def marked():
    own = nn.Identity()
    own.forward = negate
    return nn.Sequential(fxkit.wrap(nn.Tanh()), fxkit.wrap(own))


class Breaks(nn.Linear):
    def forward(self, x):
        hidden = super().forward(x)
        torch._dynamo.graph_break()
        return hidden.sin() if self.training else hidden


def by_example(model, **options):
    return fxkit.trace(model, (example(),), **options)


def lowered_plans(model):
    traced = by_example(model, leaves=Shared, tags={"opaque": torch.Tensor.cumsum})
    return fxkit.lower(without_sources(traced))


def lowered_regions(model):
    return fxkit.lower(without_sources(by_example(model)), tag="gate", regions=True)


def by_stock_module(tracer, **options):
    def capture(model):
        instance = tracer(**options)
        graph = instance.trace(model)
        return fx.GraphModule(instance.root, graph)

    return capture


def stitched(model):
    result = fxkit.stitch(model, (example(),))
    pieces = [dataclasses.replace(piece, filename=None) for piece in result.pieces]
    return dataclasses.replace(result, pieces=tuple(pieces))


def while_registered(model):
    with fxkit.Registry(model[0]):
        return pickle.dumps(model)


def small():
    return nn.Sequential(nn.Linear(4, 4), nn.Tanh())


Case = collections.namedtuple("Case", "make capture since", defaults=[1])
TRACERS = "LeafTracer TaggingTracer AutowrapTracer AssertTracer ExampleTracer Tracer"
#: What is pickled is ``capture(make())``, and it computes what ``make()`` does. The files
#: of a format have the cases that were there ``since`` it or before.
CASES = {
    "hooks": Case(Hooked, by_example),
    "state": Case(Stateful, by_example),
    "modes": Case(Modes, by_example),
    "one_mode": Case(OnlyTrains, by_example),
    "symbolic": Case(lambda: Symbolic(4, 4), fxkit.trace),
    "plans": Case(Plans, lowered_plans),
    "unstable": Case(Unstable, lambda model: fxkit.lower(by_example(model, leaves=Method))),
    "marked": Case(marked, lambda model: model),
    "registered": Case(small, while_registered),
    "stitch": Case(lambda: Breaks(4, 4), stitched),
    "objects": Case(Objects, lambda model: fxkit.lower(by_example(model), (example(),)), since=2),
    "regions": Case(lambda: Regions(4, 4), lowered_regions, since=2),
    "keywords": Case(Keywords, by_example, since=2),
    **{name: Case(small, by_stock_module(getattr(fxkit, name))) for name in TRACERS.split()},
}


def others():
    """What is no model. A closure cannot be pickled, so no graph that calls ``rebind`` can be."""
    closes = fxkit.trace(lambda x: apply(lambda y: y + x, x), (example(),))
    rebind = next(node.target for node in closes.graph.nodes if node.name == "rebind")
    report = fxkit.AuditReport((fxkit.AuditRow("a::b", "eager", "ok", ""),))
    graph = make_fx(lambda x: waves(x))(example()).graph
    operator = next(node.target for node in graph.nodes if fxkit.box_of(node))
    classes = fxkit.Box, fxkit.LeafTracer.__base__, fxkit.FxkitError, fxkit.TraceError
    errors = fxkit.GuardError("a message"), fxkit.LoweringError("a message")
    return rebind, operator, report, fxkit.Registry(), *classes, *errors


@fxkit.wrap
def sine(x):
    return torch.sin(x)


@torch.no_grad()
def operators_since_2():
    """One whose box is deleted, and one that Dynamo has made for a tensor subclass."""
    box, graphs = fxkit.wrap(functools.partial(torch.mul, other=WEIGHT), name="stored::gone"), []

    def note(module, inputs):
        graphs.append(module.graph)
        return module

    note(make_fx(lambda x: box(x))(example()), ())
    torch.compile(lambda x: sine(x), backend=note, fullgraph=True)(example().as_subclass(Turned))
    return [node.target for graph in graphs for node in graph.nodes if fxkit.box_of(node)]


@fxkit.wrap
def heat(x, temperature):
    return x / temperature


@torch.no_grad()
def operator_since_3():
    """One that takes a changing float inside a tensor."""
    graphs = []

    def note(module, inputs):
        graphs.append(module.graph)
        return module

    step = torch.compile(lambda x, t: heat(x, t), backend=note, fullgraph=True)
    for temperature in 2.0, 3.0, 5.0:
        step(example(), temperature)
    return next(node.target for node in graphs[-1].nodes if fxkit.box_of(node))


def training_graphs():
    """Their operators hold the two halves of a pure body."""
    graphs = fxkit.aot_graphs(lambda x: sine(x).sum(), (example().requires_grad_(),))
    return without_sources(graphs.joint)


def write(folder):
    folder = Path(folder, "every_name")
    folder.mkdir(parents=True, exist_ok=True)
    names = {}
    for name, (make, capture, _) in CASES.items():
        stored = capture(filled(make()))
        module = getattr(stored, "module", stored)
        if isinstance(module, fx.GraphModule):
            nodes = without_sources(module).graph.nodes
            operators = [node.target for node in nodes if hasattr(node.target, "_schema")]
            names[name] = [str(operator._schema) for operator in operators]
        data = stored if isinstance(stored, bytes) else pickle.dumps(stored, protocol=4)
        (folder / f"{name}.pickle").write_bytes(data)
    (folder / "others.pickle").write_bytes(pickle.dumps(others(), protocol=4))
    operators = operators_since_2()
    gc.collect()
    (folder / "operators.pickle").write_bytes(pickle.dumps(operators, protocol=4))
    since_3 = operator_since_3(), training_graphs()
    (folder / "since_3.pickle").write_bytes(pickle.dumps(since_3, protocol=4))
    schemas = {name: found for name, found in names.items() if found}
    (folder / "schemas.json").write_text(json.dumps(schemas, indent=1) + "\n")
