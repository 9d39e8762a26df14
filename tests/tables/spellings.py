"""More ways of writing what the corpus of cases covers, each with the verdict that it must get.

``second`` is always larger than ``first``, and shifted, so that it exposes a frozen size or value.
"""

# ruff: noqa: RUF005, RUF015, UP003, UP031

import collections
import concurrent.futures
import copy
import functools
import math
import operator
import random
import sys
import time
import types
from dataclasses import dataclass
from math import sqrt

import numpy as np
import torch
import torch.nn.functional as F
from case import Call, Case
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

CASES = {}
VERDICTS = {}


class Host(nn.Module):
    def __init__(self, step, state):
        super().__init__()
        self.linear, self.step = nn.Linear(4, 4), step
        for name, value in state.items():
            if name.startswith("buffer"):
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def case(verdict="ok", state=dict, setup=None, inputs=None, **options):
    def register(step):
        def build():
            model = Host(step, state())
            if setup:
                setup(model)
            first, second = torch.randn(3, 4), torch.randn(5, 4) + 3
            pair = [x.requires_grad_() for x in (first, second)]
            return Case(model, *(Call(inputs(x) if inputs else x) for x in pair), **options)

        CASES[step.__name__], VERDICTS[step.__name__] = build, verdict
        return step

    return register


ok, guarded, refused = case(), case("guarded"), case("refused")


def evaluate(model):
    model.eval()


# Containers that cannot be taken apart.


def total(parts):
    return sum(parts)


@case(wrap=(total,))
def deque_passed_to_a_box(self, x):
    return total(collections.deque([x, x.sin()]))


@case("refused", wrap=(total,))
def view_of_a_dict_passed_to_a_box(self, x):
    return total({"a": x, "b": x.sin()}.values())


@case("refused", wrap=(total,))
def iterator_passed_to_a_box(self, x):
    return x * total(iter([1, 2]))


def apply(function, *args):
    return function(*args)


@case(wrap=(apply,))
def method_of_a_tensor_passed_to_a_box(self, x):
    return apply(x.sin)


@case("refused", wrap=(apply,))
def callable_that_hides_a_size(self, x):
    return apply(operator.itemgetter(len(x) - 1), x)


@case("refused", wrap=(apply,))
def closure_over_something_that_hides_a_tensor(self, x):
    add = operator.methodcaller("add", x.sin())
    return apply(lambda: add(x))


@case("refused", wrap=(apply,))
def new_module_that_holds_a_tensor(self, x):
    holder = nn.Identity()
    holder.value = x * 2
    return apply(lambda module: module.value, holder)


@case("refused", leaves=(nn.Bilinear,))
def leaf_with_weights_made_in_forward(self, x):
    return nn.Bilinear(4, 4, 2)(x, x)


@case("refused")
def frozenset_returned(self, x):
    return frozenset([x.sin()])


# Sizes.


@ok
def math_on_sizes(self, x):
    n = x.shape[0]
    return x / math.sqrt(n) + sqrt(n) + math.ceil(n / 2) + math.log2(n) + n**-0.5 + (-1) ** n


@ok
def builtins_on_sizes(self, x):
    n = len(x)
    rows, rest = divmod(n, 2)
    return x[: min(n, 4)] * max(rows, 1) + float(n) + round(n * 0.7) + abs(-rest) + sum(x.shape)


def pair(size):
    return (size, size) if type(size) is int else size


@ok
def type_of_a_size(self, x):
    assert type(3) is int
    return x.new_ones(pair(x.size(0))) @ x if isinstance(x.shape[0], int) else x


@ok
def shape_arithmetic(self, x):
    flat = x.reshape(x.shape[:-1] + (2, 2)).reshape((1,) + x.shape).view(x.shape.numel())
    return flat, x.shape, torch.zeros(x.size()), math.prod(x.shape), x.numel() // x.shape[-1]


@ok
def size_into_a_tensor(self, x):
    n = x.shape[0]
    return torch.tensor([n, 2 * n]) + torch.full((2,), n) + torch.linspace(0, n, 2), torch.eye(n)


@ok
def size_updated_in_place(self, x):
    n = x.shape[0]
    m = n
    m += 1
    return x * n + m


@ok
def size_as_any_argument(self, x):
    n = x.shape[0]
    padded = F.pad(x, (0, n), value=n / 2).roll(n - 2, 1).repeat(n, 1)
    return F.interpolate(padded[None], size=2 * n).topk(n).values.clamp(max=n), n * x, n - x


@ok
def methods_through_the_class(self, x):
    return torch.Tensor.view(torch.Tensor.add(x, 1), torch.Tensor.size(x, 0), 2, 2) ** 2 % 3


@ok
def reflected_operators(self, x):
    return 1 - x, 2 / x, 2**x, 7 // x.detach(), 7 % x.detach(), ~(x > 0) & (x < 1) | (x == 2), -x


@ok
def layers_made_in_forward(self, x):
    return nn.Softmax(-1)(nn.AdaptiveAvgPool1d(x.size(0))(x))


@ok
def items_stay_dynamic(self, x):
    first, *_ = x[0].tolist()
    return x * x.max().item() + int(x.sum()) + float(x.min()) + first, x[x > 0].shape[0]


@ok
def dtype_passed_along(self, x):
    return torch.ones(4, dtype=x.dtype, device=x.device) + x.half().to(x.dtype)


@guarded
def size_in_a_set(self, x):
    return x * {5: 2.0}.get(x.shape[0], 1.0)


@guarded
def size_in_a_string(self, x):
    return x * len(f"{10 ** x.shape[0]}")


@guarded
def size_in_numpy(self, x):
    return x * np.sqrt(x.shape[0]) * np.prod(x.shape)


@guarded
def loop_over_rows(self, x):
    return torch.stack([row * index for index, row in enumerate(x)])


@guarded
def loop_over_pieces(self, x):
    return torch.cat([piece.flip(0) for piece in x.split(2)])


@guarded
def list_times_size(self, x):
    return torch.cat([x] * x.shape[0])


@guarded
def legacy_constructor(self, x):
    return torch.FloatTensor(x.size(0), 4).fill_(2.0) * x + torch.Tensor([x.size(0)])


@guarded
def squeezed_rank(self, x):
    return x * x[2:].squeeze().dim()


@guarded
def any_and_all(self, x):
    return x + 1 if bool((x > 0).all()) or torch.equal(x, x.abs()) else x


# Results and arguments.

Pair = collections.namedtuple("Pair", "first second")


@dataclass
class Scaled:
    value: torch.Tensor

    def __post_init__(self):
        self.value = self.value * 2


class Box:
    def __init__(self, value):
        self.values, self.count = [value], 1

    def add(self, value):
        self.values.append(value)
        self.count += 1


@ok
def structured_results(self, x):
    ordered = collections.OrderedDict(b=x + 1, a=None)
    return Pair(x, [x.exp()]), Scaled(x), Box(x * 2), ordered, types.SimpleNamespace(n=len(x))


@ok
def named_results_of_torch(self, x):
    return x.max(0), x.sort().values


@case(inputs=lambda x: {"pair": Pair(x, 2), "more": [x.detach() + 1, None]})
def structured_argument(self, batch):
    return batch["pair"].first * batch["pair"].second + batch["more"][0]


@case(inputs=lambda x: Box(x.detach()))
def argument_is_updated(self, box):
    box.add(self.linear(box.values[0]))
    return box


@case(inputs=lambda x: {"x": x})
def dict_argument_gains_a_key(self, batch):
    batch["hidden"] = self.linear(batch.pop("x"))
    return batch["hidden"].sum()


class Appends(nn.Module):
    def forward(self, x, box):
        box.append(x.sin()) if isinstance(box, list) else box.add(x.sin())
        return x + 1


@case(state=lambda: {"leaf": Appends()}, leaves=(Appends,))
def leaf_updates_an_object(self, x):
    box = Box(x)
    y = self.leaf(self.leaf(x, box), box)
    return y + box.values[2] * box.count, box


@case(state=lambda: {"leaf": Appends()}, leaves=(Appends,))
def leaf_updates_a_list(self, x):
    found = [x]
    return self.leaf(self.leaf(x, found), found) + sum(found)


# Modes.


@torch.no_grad()
def statistics(x):
    with torch.enable_grad():
        live = x * 2
    return x.mean() + live.detach(), live


@ok
def nested_grad_modes(self, x):
    fixed, live = statistics(self.linear(x))
    with torch.set_grad_enabled(False):
        scale = x.std()
    with torch.inference_mode():
        shift = x.sum()
    return fixed * live * scale + shift.clone()


@ok
def grad_mode_switched_by_hand(self, x):
    before = torch.is_grad_enabled()
    torch.set_grad_enabled(False)
    scale = self.linear(x)
    torch.set_grad_enabled(before)
    return scale * x


@ok
def nested_autocast(self, x):
    with torch.autocast("cpu", dtype=torch.bfloat16):
        low = self.linear(x)
        with torch.autocast("cpu", enabled=False), torch.no_grad():
            high = self.linear(x)
        return low @ high.T


@case(between=evaluate)
def mode_by_identity(self, x):
    return x * 2 if self.training is True else x


@case(between=evaluate)
def mode_in_the_middle(self, x):
    hidden = self.linear(x)
    if self.training:
        hidden = hidden * torch.rand(len(x), 1)
    hidden = F.dropout(self.linear(hidden), 0.3 if self.training else 0.0)
    return (hidden, x.sum()) if self.training else hidden


@case(state=lambda: {"norm": nn.BatchNorm1d(4)})
def layer_switched_for_one_call(self, x):
    was = self.norm.training
    self.norm.eval()
    frozen = self.norm(x)
    self.norm.train(was)
    return frozen + self.norm(x)


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(x, factor):
        return x * factor if x.sum() > 0 else x, x.argmax()

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.factor = inputs[1]
        ctx.mark_non_differentiable(output[1])

    @staticmethod
    def backward(ctx, grad, _):
        return -grad * ctx.factor, None


class Clip(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x)
        return x.clamp_(-1, 1)

    @staticmethod
    def backward(ctx, grad):
        return 3 * grad


@ok
def autograd_functions(self, x):
    scaled, index = Scale.apply(self.linear(x), x.shape[0])
    return Clip.apply(scaled + 1) * index


@ok
def gradient_inside_forward(self, x):
    (slope,) = torch.autograd.grad(self.linear(x).tanh().sum(), x, create_graph=True)
    return slope.square()


def wide():
    return {"block": nn.Sequential(nn.Linear(4, 256), nn.Dropout(), nn.Linear(256, 4))}


@case(state=wide, between=evaluate)
def checkpointed_closure(self, x):
    shift = x.sin()

    def part(y, gain):
        return F.dropout(self.block(y + shift), 0.5, self.training) * gain, len(y)

    y, rows = checkpoint(part, x, gain=2.0, use_reentrant=False)
    return y / rows


@case(state=wide, recomputes=True)
def checkpointed_sequence(self, x):
    return checkpoint_sequential([*self.block, self.linear], 2, x, use_reentrant=True)


# Hooks.


@ok
def gradient_hook_with_a_closure(self, x):
    hidden, mask = self.linear(x), x > 0
    hidden.register_hook(lambda grad: grad * mask / len(mask))
    return hidden.tanh()


def inner():
    return {"inner": Host(lambda self, x: self.linear(x).sin(), {})}


def add_hooks(model):
    for module in (model, model.inner):
        module.register_forward_pre_hook(lambda _, args: args[0] * 2)
        module.register_forward_hook(lambda *call: call[3] + 1, with_kwargs=True)
        module.register_full_backward_hook(lambda _, grads, __: (grads[0] * 3,))
        module.register_full_backward_pre_hook(lambda _, grads: (grads[0] - 1,))


@case(state=inner, setup=add_hooks)
def module_hooks(self, x):
    return self.inner(x)


def keep_features(model):
    model.features = {}
    model.linear.register_forward_hook(lambda _, __, out: model.features.update(last=out))


@case(setup=keep_features)
def features_from_a_hook(self, x):
    self.linear(x)
    return self.features["last"] * 2


class Doubled(nn.Linear):
    def __call__(self, x):
        return super().__call__(x) * 2


@case(state=lambda: {"a": Doubled(4, 4)}, leaves=(Doubled,))
def leaf_with_its_own_call(self, x):
    return self.a(x)


@case(state=lambda: {"a": nn.utils.spectral_norm(Doubled(4, 4))})
def spectral_norm_traced_through(self, x):
    return self.a(x)


# Mutation and state.


@case(inputs=lambda x: x.detach())
def input_updated_in_place(self, x):
    x[:, 0] *= 2
    x.data.add_(1)
    torch.add(x, 1, out=x)
    return self.linear(x)


@ok
def update_through_a_cast_that_does_nothing(self, x):
    hidden = self.linear(x)
    hidden.float().contiguous().mul_(2)
    return hidden


@ok
def scratch_tensors(self, x):
    rows, table = torch.zeros(2, 4), torch.from_numpy(np.ones(4, dtype=np.float32))
    rows[0] += x.detach().mean(0)
    table *= x.detach()[0]
    return rows.sum(0) + table + x


@ok
def scratch_behind_a_cast(self, x):
    total = torch.ones(4).to(x)
    total += x.detach().sum(0)
    return total


@ok
def constants_are_read_freely(self, x):
    return x * sum(torch.linspace(0, 1, 3).tolist()) * float(torch.ones(2).numpy().sum())


@case(state=lambda: {"buffer": torch.zeros(4)})
def buffer_rebound(self, x):
    old = self.buffer
    self.buffer = 0.5 * old + x.detach().mean(0)
    return x + old - self.buffer * 2


@case(state=lambda: {"buffer": torch.zeros(0, 4)})
def buffer_grows(self, x):
    self.buffer = torch.cat([self.buffer, x.detach()])
    return x * self.buffer.shape[0]


@case(state=lambda: {"memory": torch.zeros(4)})
def tensor_attribute_carried(self, x):
    self.memory = self.memory + x.detach().sum(0)
    return x * self.memory


@ok
def parameter_updated_in_place(self, x):
    with torch.no_grad():
        self.linear.weight.mul_(0.9)
    self.linear.bias.data = self.linear.bias.data + 1
    return self.linear(x)


@case(state=lambda: {"mask": None})
def cache_by_size(self, x):
    if self.mask is None or self.mask.shape[0] != x.shape[0]:
        self.mask = torch.ones(x.shape[0], x.shape[0]).tril_()
    return self.mask @ x


@case(state=lambda: {"table": None})
def cache_of_constants(self, x):
    if self.table is None:
        self.table = torch.arange(4.0).exp()
    return x * self.table


class Remembers(nn.Module):
    def forward(self, x):
        self.extra = x.square().mean()
        return x * self.gain


@case(state=lambda: {"leaf": Remembers()}, leaves=(Remembers,))
def attributes_of_a_leaf(self, x):
    self.leaf.gain = x.shape[0]
    return self.leaf(x) + self.leaf.extra


@ok
def copies(self, x):
    return copy.deepcopy(x.detach()) + torch.autograd.Variable(x * 2) + nn.Parameter(x + 1).data


@case("refused", state=lambda: {"first": None})
def first_input_remembered(self, x):
    if self.first is None:
        self.first = x.detach().mean()
    return x - self.first


@case("refused", state=lambda: {"rows": None})
def first_size_remembered(self, x):
    self.rows = self.rows or x.shape[0]
    return x / self.rows


@case("refused", state=lambda: {"ready": False})
def initialised_by_the_first_call(self, x):
    if not self.ready:
        self.linear.bias.data.copy_(x.detach().mean(0))
        self.ready = True
    return self.linear(x)


@case("refused", state=lambda: {"history": []})
def list_grows(self, x):
    self.history.append(x.detach().mean())
    return x * sum(self.history)


CALLS = {"count": 0}


@case("refused", setup=lambda _: CALLS.update(count=0))
def global_counter(self, x):
    CALLS["count"] += 1
    return x * CALLS["count"]


@case("refused", state=lambda: {"rng": random.Random(0)})
def own_python_generator(self, x):
    return x * self.rng.random()


@case("refused", setup=lambda _: np.random.seed(0))
def numpy_noise(self, x):
    return x + torch.from_numpy(np.random.rand(4)).float()


@case(state=lambda: {"rng": torch.Generator().manual_seed(0)})
def own_torch_generator(self, x):
    return x + torch.randn(4, generator=self.rng) + torch.empty(4).normal_()


@refused
def reseeded(self, x):
    torch.manual_seed(0)
    return x + torch.randn(4)


@refused
def generator_made_in_forward(self, x):
    return x + torch.randn(4, generator=torch.Generator().manual_seed(0))


@refused
def numpy_through_a_protocol(self, x):
    return x * float(np.asarray(x.detach()).sum())


@refused
def failure_is_caught(self, x):
    try:
        return x.view(5, 4) * 2
    except RuntimeError:
        return x


@refused
def transformed_by_vmap(self, x):
    return torch.vmap(torch.sin)(x)


# Prints, and code of other kinds.


@ok
def prints(self, x):
    start = time.perf_counter()
    print("shape", x.shape, f"{{mean}} {x.mean().item():.3f} {x.sum():.1f}", sep="|", end="!\n")
    line = f"{len(x):>4} rows of {x.detach()[0]}"
    print(line)
    sys.stdout.write("done\n")
    _ = time.perf_counter() - start
    return x + 1


if hasattr(torch.jit, "script"):

    @torch.jit.script
    def scripted(x):
        return x * 2 if bool(x.mean() > 2) else x

    @ok
    def torchscript_function(self, x):
        return scripted(x) + 1


@case(state=lambda: {"inner": torch.compile(nn.Linear(4, 4), backend="eager")})
def compiled_submodule(self, x):
    return self.inner(x)


@functools.lru_cache
def ramp(size):
    return torch.arange(size)


@guarded
def cached_function(self, x):
    return x * ramp(x.shape[0])[:, None]


def odd_names():
    layers = nn.ModuleDict({name: nn.Linear(4, 4) for name in ("in", 'a "b"', "x-1", "0")})
    return {"graph": layers, "code": nn.Parameter(torch.ones(4)), "meta": nn.Tanh()}


@case(state=odd_names)
def modules_with_odd_names(self, x):
    for layer in self.graph.values():
        x = layer(x)
    return self.meta(x) * self.code


@case(state=lambda: {"unlisted": [nn.Linear(4, 4)]})
def module_in_a_plain_list(self, x):
    return self.unlisted[0](x)


# What Python can learn of a traced value without asking it.


@case("guarded", inputs=lambda x: [x, x] if len(x) == 3 else [x, x.detach()])
def branch_on_identity(self, pair):
    return Attends()(*pair)


class Attends(nn.Module):
    def forward(self, query, key):
        return query * 2 if query is key else query + key


@ok
def identity_of_a_result(self, x):
    same = x.contiguous()
    return x * 2 if same is x else x * 3


@ok
def attribute_on_a_tensor(self, x):
    hidden = self.linear(x)
    hidden.gain = 2
    return hidden * hidden.gain


@guarded
def size_as_an_index_of_a_list(self, x):
    return x * [1, 2, 3, 4, 5, 6][x.shape[0]] + len("a" * len(x))


@guarded
def size_in_an_array(self, x):
    return x * torch.from_numpy(np.arange(x.shape[0]))[:, None] + np.zeros(x.shape).sum()


@guarded
def size_times_numpy(self, x):
    return x * float(np.float32(2) * len(x)) * int(np.ceil(x.shape[0] / 2))


@ok
def sorted_and_mapped_sizes(self, x):
    rows, columns = (int(size) for size in x.shape)
    return x * functools.reduce(lambda a, b: a * b, x.shape) + torch.Size([rows, columns])[0]


@guarded
def size_of_a_made_shape(self, x):
    return x * torch.Size([len(x), 2]).numel() * list(map(int, x.shape))[0]


@guarded
def shape_in_old_formatting(self, x):
    return x * len("%s %d" % (x.shape, 10 ** x.shape[0]))


@ok
def value_in_old_formatting(self, x):
    print("mean %.3f of %d rows" % (x.mean().item(), len(x)))
    return x + 1


@guarded
def pattern_on_a_shape(self, x):
    match x.shape:
        case (3, _):
            return x * 2
    return x


@ok
def distribution(self, x):
    normal = torch.distributions.Normal(self.linear(x), x.exp().detach())
    return normal.log_prob(normal.rsample()), torch.distributions.Categorical(logits=x).sample()


@ok
def sparse_and_complex(self, x):
    spectrum = torch.fft.fft(x) * 1j
    return torch.sparse.mm(x.detach().to_sparse(), self.linear.weight) + spectrum.real + x.T.mT


@ok
def packed_sequence(self, x):
    lengths = torch.full((len(x),), 4)
    packed = nn.utils.rnn.pack_padded_sequence(x[..., None], lengths, batch_first=True)
    return nn.utils.rnn.pad_packed_sequence(packed)[0], nn.utils.rnn.pad_sequence([x, x[1:]])


@ok
def indexing_of_many_kinds(self, x):
    y = x.clone()
    y[x > 1] = float("-inf")
    y[[0, 1], np.array([1, 2])] += 1
    y[..., -1:] = len(x)
    return y[None, -len(x) + 1 :: 2].exp(), y[range(2)], y[len(x) - 1], y[True]


@ok
def operators_by_name(self, x):
    top, _ = torch.ops.aten.max.dim(x, 0)
    return torch.ops.aten.add(top, len(x)), torch.einsum("ij,kj->ik", [x, x]), x.type(torch.double)


@case(state=lambda: {"buffer": torch.tensor(False)})
def initialised_once_by_a_flag_in_a_buffer(self, x):
    if not self.buffer:
        self.linear.bias.data.copy_(x.detach().mean(0))
        self.buffer.fill_(True)
    return self.linear(x)


@case(state=lambda: {"gain": 1.0})
def attribute_changed_and_put_back(self, x):
    self.gain *= 2
    result = x * self.gain
    self.gain /= 2
    return result


@case("refused", state=lambda: {"warm": 0})
def counter_that_stops(self, x):
    self.warm = min(self.warm + 1, 2)
    return x * (self.warm == 2)


@case("refused", state=lambda: {"steps": iter(range(1, 100))})
def iterator_as_state(self, x):
    return x * next(self.steps)


@case("refused", state=lambda: {"window": collections.deque([torch.zeros(4)], maxlen=1)})
def previous_input_in_a_deque(self, x):
    previous = self.window[0]
    self.window.append(x.detach()[0])
    return x + previous


@case("refused", state=lambda: {"total": np.zeros(1)})
def counter_in_numpy(self, x):
    self.total += 1
    return x * float(self.total[0])


@refused
def work_in_another_thread(self, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, x).result()


@refused
def value_from_another_thread(self, x):
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        return x * pool.submit(lambda: x.mean().item()).result()


@refused
def randomness_of_the_system(self, x):
    return x + np.random.default_rng().random()


@ok
def layer_with_weights_made_in_forward(self, x):
    return nn.Linear(4, 2)(x)


@case(state=lambda: {"norm": nn.LayerNorm(4)})
def functional_call(self, x):
    state = {"weight": x.mean(0), "bias": self.linear.bias}
    return torch.func.functional_call(self.norm, state, (x,))


@ok
def hook_for_one_call(self, x):
    handle = self.linear.register_forward_hook(lambda _, __, output: output * 2)
    try:
        return self.linear(x)
    finally:
        handle.remove()


@ok
def frozen_for_one_call(self, x):
    self.linear.requires_grad_(False)
    frozen = self.linear(x)
    self.linear.requires_grad_(True)
    return frozen + self.linear(x) * 2


@refused
def default_dtype_and_device(self, x):
    with torch.device("cpu"):
        ones = torch.ones(4)
    torch.set_default_dtype(torch.float64)
    try:
        return x + ones, torch.ones(2) / 3
    finally:
        torch.set_default_dtype(torch.float32)


class Celsius(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return torch.add(result, 1) if func is torch.sin else result


@ok
def tensor_subclass(self, x):
    return torch.sin(x.as_subclass(Celsius)).as_subclass(torch.Tensor)


# The kinds of numbers, and what errors tell.


@ok
def int_of_what_was_an_int(self, x):
    return x / int(max(2, x.shape[0] * 0.5))


@guarded
def asks_for_the_kind_of_a_number(self, x):
    return x * (2 if isinstance(max(2, x.shape[0] * 0.5), int) else 3)


def more_dimensions(x):
    return x if len(x) == 3 else x.detach()[..., None].repeat(1, 1, 2)


@refused
def catches_a_division_by_zero(self, x):
    try:
        return x * (1 / (x.shape[0] - 3))
    except ZeroDivisionError:
        return x * 0


@case("guarded", inputs=more_dimensions)
def one_index_for_each_dimension(self, x):
    return torch.stack(torch.unravel_index(x.argmax(), x.shape))


@case("guarded", inputs=lambda x: x if len(x) == 3 else x.detach().double())
def asks_for_a_class_of_tensor(self, x):
    return x * (2 if isinstance(x, torch.FloatTensor) else 3)


# Draws and writes that a call's name does not show.


@case("refused", state=lambda: {"generator": torch.Generator()})
def seeds_its_own_generator(self, x):
    return x + torch.rand(4, generator=self.generator.manual_seed(3))


@ok
def initialises_at_random(self, x):
    return x * nn.init.kaiming_uniform_(torch.empty(4, 4)).max().item()


@ok
def reads_fresh_statistics(self, x):
    mean, variance = torch.zeros(4), torch.ones(4)
    return F.batch_norm(x, mean, variance, training=True) * mean.sum().item()


@case(state=lambda: {"norm": nn.BatchNorm1d(4).eval()})
def lends_a_layer_other_buffers(self, x):
    return torch.func.functional_call(self.norm, {"running_mean": torch.ones(4)}, (x,))


@case(state=lambda: {"up": nn.Upsample()})
def gives_a_layer_a_size(self, x):
    self.up.size = x.T[None].shape[2:]
    return self.up(x.T[None, :, ::2])


@case(state=lambda: {"dummy": torch.ones(1, requires_grad=True)})
def checkpoint_with_an_unused_argument(self, x):
    return checkpoint(lambda y, _: self.linear(y), x.detach(), self.dummy, use_reentrant=True)
