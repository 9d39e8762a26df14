"""Boxes to look for, with other spellings of each and with computations that only resemble it."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fxkit


@fxkit.wrap(name="sought::rms_norm")
def rms_norm(x, weight, eps: float):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@fxkit.wrap(name="sought::add_rms_norm")
def add_rms_norm(x, skip, weight, eps: float):
    total = x + skip
    return rms_norm(total, weight, eps), total


@fxkit.wrap(name="sought::layer_norm")
def layer_norm(x, weight, bias: Tensor | None, eps: float):
    return F.layer_norm(x, x.shape[-1:], weight, bias, eps)


@fxkit.wrap(name="sought::softmax")
def softmax(x, dim: int):
    powers = (x - x.amax(dim, keepdim=True)).exp()
    return powers / powers.sum(dim, keepdim=True)


@fxkit.wrap(name="sought::attention")
def attention(q, k, v, mask: Tensor | None, scale: float, causal: bool):
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale)


@fxkit.wrap(name="sought::attention_by_hand")
def attention_by_hand(q, k, v, scale: float):
    return (q @ k.mT * scale).softmax(-1) @ v


@fxkit.wrap(name="sought::swiglu")
def swiglu(gate, up):
    return F.silu(gate) * up


@fxkit.wrap(name="sought::geglu")
def geglu(gate, up):
    return F.gelu(gate) * up


@fxkit.wrap(name="sought::rope")
def rope(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat((-second, first), -1) * sin


@fxkit.wrap(name="sought::rope_pairs")
def rope_pairs(x, cos, sin):
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


@fxkit.wrap(name="sought::masked_tanh")
def masked_tanh(scores, mask):
    return scores.tanh().masked_fill(mask, torch.finfo(scores.dtype).min)


@fxkit.wrap(name="sought::squared_relu")
def squared_relu(x):
    return x.relu().square()


@fxkit.wrap(name="sought::rope_complex")
def rope_complex(x, turns):
    pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


@fxkit.wrap(name="sought::shrink")
def shrink(x, bound: float):
    return torch.where(x.abs() > bound, x, 0.0)


@fxkit.wrap(name="sought::lookup")
def lookup(ids, table):
    return table[ids]


@fxkit.wrap(name="sought::mlp")
def mlp(x, up, up_bias, down, down_bias):
    return F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


def calls_of_boxes(module):
    """The name and the constants of each call of a box, those in subgraphs too."""
    graphs = [part.graph for part in module.modules() if isinstance(part, torch.fx.GraphModule)]
    nodes = [node for graph in graphs for node in graph.nodes if fxkit.box_of(node)]
    return [(fxkit.box_of(node).name.split("::")[1], fxkit.attributes(node)) for node in nodes]


def names_of_boxes(module):
    return [name for name, _ in calls_of_boxes(module)]


# Each of these makes a function's arguments, for a batch size and a length.
def single(batch, length):
    return (torch.randn(batch, length, 8),)


def pair(batch, length):
    return torch.randn(batch, length, 8), torch.randn(batch, length, 8)


def weighted(batch, length):
    return torch.randn(batch, length, 8), torch.randn(8)


def affine(batch, length):
    return torch.randn(batch, length, 8), torch.randn(8), torch.randn(8)


def heads(batch, length):
    return tuple(torch.randn(batch, 3, length, 8) for _ in range(3))


def heads_and_bias(batch, length):
    return *heads(batch, length), torch.randn(batch, 1, length, length)


def heads_and_mask(batch, length):
    mask = torch.rand(batch, 1, length, length) > 0.5
    return *heads(batch, length), mask | torch.eye(length, dtype=torch.bool)


def angles(batch, length):
    return torch.randn(batch, 3, length, 8), torch.randn(length, 8), torch.randn(length, 8)


def complex_angles(batch, length):
    return torch.randn(batch, length, 8), torch.randn(length, 4, dtype=torch.complex64)


def tokens(batch, length):
    return torch.randint(6, (batch, length)), torch.randn(6, 8)


def scores_and_mask(batch, length):
    return torch.randn(batch, length, 8), torch.rand(batch, length, 8) > 0.5


def layers(batch, length):
    sizes = (batch, length, 8), (12, 8), (12,), (8, 12), (8,)
    return tuple(torch.randn(size) for size in sizes)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


def centred(x):
    return x - x.mean(-1, keepdim=True)


def above_diagonal(q, offset=1):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(offset)


def in_place(x, w):
    return x.square().mean(-1, keepdim=True).add_(1e-5).rsqrt_().mul(x).mul_(w)


def flat_heads(q, k, v):
    scores = torch.bmm(q.flatten(0, 1), k.flatten(0, 1).transpose(1, 2)) * 0.3
    return torch.bmm(scores.softmax(2), v.flatten(0, 1)).unflatten(0, q.shape[:2])


def rotated_by_slices(x, cos, sin):
    half = x.shape[-1] // 2
    return (x * cos) + (torch.cat((-x[..., half:], x[..., :half]), dim=-1) * sin)


def rotated_pairs(x, cos, sin):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return sin * torch.stack([odd * -1, even], dim=-1).reshape(x.shape) + cos * x


def turned_by_hand(x, turns):
    even, odd, cos, sin = x[..., ::2], x[..., 1::2], turns.real, turns.imag
    return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)


class Spelling(NamedTuple):
    box: fxkit.Box
    inputs: object
    function: object
    #: The constants that it must be given, or for a mutant a part of the warning.
    expected: object = None


EPS = {"eps": 1e-5}
PLAIN = {"mask": None, "scale": 0.25, "causal": False}
MASKED = {"scale": 0.25, "causal": False}
CAUSAL = PLAIN | {"causal": True}

SPELLINGS = {
    "norm with a stock function": Spelling(
        rms_norm, weighted, lambda x, w: F.rms_norm(x, [8], w, 1e-5), EPS
    ),
    "norm from a length": Spelling(
        rms_norm,
        weighted,
        lambda x, w: w * x / (x.norm(dim=-1, keepdim=True) ** 2 / x.shape[-1] + 1e-5).sqrt(),
        EPS,
    ),
    "norm from a dot product": Spelling(
        rms_norm,
        weighted,
        lambda x, w: x * w * (torch.einsum("...d,...d", x, x)[..., None] / 8 + 1e-5) ** -0.5,
        EPS,
    ),
    "norm from logarithms": Spelling(
        rms_norm, weighted, lambda x, w: x * (-0.5 * (mean_square(x) + 1e-5).log()).exp() * w, EPS
    ),
    "norm with eps in the sum": Spelling(
        rms_norm,
        weighted,
        lambda x, w: x * 8**0.5 * (x.square().sum(-1, keepdim=True) + 8e-5).rsqrt() * w,
        EPS,
    ),
    "norm with casts": Spelling(
        rms_norm,
        weighted,
        lambda x, w: w * (x.double() * (mean_square(x.double()) + 1e-5).rsqrt()).to(x.dtype),
        EPS,
    ),
    "norm without eps": Spelling(
        rms_norm, weighted, lambda x, w: x / mean_square(x).sqrt() * w, {"eps": 0.0}
    ),
    "norm in place": Spelling(rms_norm, weighted, in_place, EPS),
    "layer norm by hand": Spelling(
        layer_norm,
        affine,
        lambda x, b, w: b + w * centred(x) / (mean_square(centred(x)) + 1e-12).sqrt(),
        {"eps": 1e-12},
    ),
    "layer norm from a variance": Spelling(
        layer_norm,
        affine,
        lambda x, w, b: centred(x) * (x.var(-1, False, True) + 1e-5).rsqrt() * w + b,
        EPS,
    ),
    "layer norm without a bias": Spelling(
        layer_norm, weighted, lambda x, w: F.layer_norm(x, [8]) * w, {"bias": None, "eps": 1e-5}
    ),
    "softmax": Spelling(softmax, single, lambda x: x.softmax(1), {"dim": 1}),
    "softmax from a logarithm": Spelling(
        softmax, single, lambda x: (x - x.logsumexp(-1, keepdim=True)).exp(), {"dim": -1}
    ),
    "attention by hand": Spelling(
        attention, heads, lambda v, k, q: (q @ k.transpose(2, 3) / 4).softmax(-1) @ v, PLAIN
    ),
    "attention with a scaled query": Spelling(
        attention, heads, lambda q, k, v: ((q * 0.25) @ k.mT).softmax(-1) @ v, PLAIN
    ),
    "attention with a bias": Spelling(
        attention,
        heads_and_bias,
        lambda q, k, v, bias: F.dropout((q @ k.mT * 0.25 + bias).softmax(-1), 0.1, False) @ v,
        MASKED,
    ),
    "attention with a mask": Spelling(
        attention,
        heads_and_mask,
        lambda q, k, v, mask: (q @ k.mT * 0.25).masked_fill(~mask, -math.inf).softmax(-1) @ v,
        MASKED,
    ),
    "causal attention": Spelling(
        attention,
        heads,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25),
        CAUSAL,
    ),
    "causal attention by hand": Spelling(
        attention,
        heads,
        lambda q, k, v: (q @ k.mT / 4).masked_fill(above_diagonal(q), -1e9).softmax(-1) @ v,
        CAUSAL,
    ),
    "stock attention": Spelling(
        attention_by_hand, heads, F.scaled_dot_product_attention, {"scale": round(8**-0.5, 15)}
    ),
    "attention with einsum": Spelling(
        attention_by_hand,
        heads,
        lambda q, k, v: torch.einsum(
            "bhij,bhjd->bhid", F.softmax(torch.einsum("bhid,bhjd->bhij", q, k) * 0.3, dim=-1), v
        ),
        {"scale": 0.3},
    ),
    "attention on flat heads": Spelling(attention_by_hand, heads, flat_heads, {"scale": 0.3}),
    "attention to itself": Spelling(
        attention_by_hand, single, lambda x: (x @ x.mT / 2).softmax(-1) @ x, {"scale": 0.5}
    ),
    "swiglu": Spelling(swiglu, pair, lambda up, gate: up * gate / (1 + (-gate).exp()), {}),
    "geglu": Spelling(geglu, pair, lambda a, b: b * a * 0.5 * (1 + torch.erf(a / 1.41421356)), {}),
    "rope": Spelling(rope, angles, rotated_by_slices, {}),
    "rope on pairs": Spelling(rope_pairs, angles, rotated_pairs, {}),
    "a mask": Spelling(
        masked_tanh,
        scores_and_mask,
        lambda s, mask: torch.where(mask, torch.finfo(torch.float32).min, s.tanh()),
        {},
    ),
    "rope on complex numbers": Spelling(rope_complex, complex_angles, turned_by_hand, {}),
    "a branch": Spelling(
        shrink, single, lambda x: x.masked_fill(x.abs() <= 0.3, 0), {"bound": 0.3}
    ),
    "an embedding": Spelling(lookup, tokens, lambda ids, table: F.embedding(ids, table), {}),
    "a clamp": Spelling(squared_relu, single, lambda x: x.clamp(min=0) ** 2, {}),
    "five tensors": Spelling(mlp, layers, lambda x, a, b, c, d: F.gelu(x @ a.T + b) @ c.T + d, {}),
}


def norm_with(change):
    """An RMSNorm whose mean square goes through ``change``."""
    return lambda x, w: x * torch.rsqrt(change(mean_square(x)) + 1e-5) * w


def attention_with(change):
    """Attention whose scores go through ``change``, on the way to a softmax and a product."""
    return lambda q, k, v: change(q @ k.mT * 0.25) @ v


def least_of(x, bound):
    return torch.stack([x, torch.full_like(x, bound)]).amin(0)


VALUES, GRADIENTS = "Its values differ", "Its gradients differ"
MUTANTS = {
    "another axis": Spelling(
        rms_norm, weighted, lambda x, w: x * (mean_square(x, 1) + 1e-5).rsqrt() * w, VALUES
    ),
    "a tiny factor": Spelling(rms_norm, weighted, norm_with(lambda s: s * 1.0001), VALUES),
    "a tiny second eps": Spelling(
        rms_norm, weighted, lambda x, w: x / (mean_square(x).sqrt() + 1e-20) * w, VALUES
    ),
    "a detached mean": Spelling(rms_norm, weighted, norm_with(Tensor.detach), GRADIENTS),
    "a scaled gradient": Spelling(
        rms_norm, weighted, norm_with(lambda s: 0.999 * s + 0.001 * s.data), GRADIENTS
    ),
    "a distant clamp": Spelling(
        rms_norm, weighted, norm_with(lambda s: s.clamp(max=1e30)), "clamp"
    ),
    "a distant soft clamp": Spelling(
        rms_norm, weighted, norm_with(lambda s: 1e20 * (s / 1e20).tanh()), VALUES
    ),
    "a distant least element": Spelling(
        rms_norm, weighted, norm_with(lambda s: least_of(s, 1e20)), VALUES
    ),
    "a branch never taken": Spelling(
        rms_norm, weighted, norm_with(lambda s: torch.where(s == 3.0, 0.0, s)), "comparison"
    ),
    "a repair of NaN": Spelling(rms_norm, weighted, norm_with(Tensor.nan_to_num), "nan_to_num"),
    "a lossy cast": Spelling(rms_norm, weighted, norm_with(lambda s: s.half().float()), "a cast"),
    "rare noise": Spelling(
        rms_norm, weighted, norm_with(lambda s: s + 1e-30 * torch.rand_like(s)), "randomness"
    ),
    "an unbiased variance": Spelling(
        layer_norm,
        affine,
        lambda x, w, b: centred(x) / (x.var(-1, keepdim=True) + 1e-5).sqrt() * w + b,
        VALUES,
    ),
    "eps on the deviation": Spelling(
        layer_norm,
        affine,
        lambda x, w, b: centred(x) / (x.std(-1, False, True) + 1e-12) * w + b,
        VALUES,
    ),
    "a softmax with a sink": Spelling(
        softmax, single, lambda x: x.exp() / (1e-9 + x.exp().sum(-1, keepdim=True)), VALUES
    ),
    "a softmax over queries": Spelling(
        attention_by_hand, heads, attention_with(lambda s: s.softmax(-2)), VALUES
    ),
    "capped scores": Spelling(
        attention_by_hand, heads, attention_with(lambda s: (1e4 * (s / 1e4).tanh()).softmax(-1))
    ),
    "attention with dropout": Spelling(
        attention_by_hand,
        heads,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, dropout_p=1e-9),
        "randomness",
    ),
    "causal attention": Spelling(
        attention_by_hand,
        heads,
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        VALUES,
    ),
    "rows that attend to nothing": Spelling(
        attention,
        heads_and_mask,
        lambda q, k, v, mask: (q @ k.mT).masked_fill(~mask, -1e30).softmax(-1) @ v,
        "a mask of all",
    ),
    "the other GELU": Spelling(geglu, pair, lambda a, b: F.gelu(a, approximate="tanh") * b, VALUES),
    "the other rope": Spelling(rope, angles, rotated_pairs, VALUES),
    "a shift beside a huge number": Spelling(
        masked_tanh,
        scores_and_mask,
        lambda s, mask: torch.where(mask, torch.finfo(torch.float32).min, s.tanh() + 0.001),
        VALUES,
    ),
    "another side of a tie": Spelling(
        shrink, single, lambda x: x.masked_fill(x.abs() < 0.3, 0), "at the bound"
    ),
    "a row without a gradient": Spelling(
        lookup, tokens, lambda ids, table: F.embedding(ids, table, padding_idx=5), "embedding"
    ),
    "a second clamp": Spelling(squared_relu, single, lambda x: x.clamp(0, 1e9) ** 2, "clamp"),
}
