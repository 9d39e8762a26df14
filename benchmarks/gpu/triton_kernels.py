"""An RMSNorm in Triton, as a kernel author would bring it. It knows nothing of fxkit."""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

ROWS_PER_PROGRAM = 16


@triton.jit
def _forward(x_ptr, w_ptr, y_ptr, width, eps, BLOCK: tl.constexpr):
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * width + columns, columns < width
    x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
    w = tl.load(w_ptr + columns, inside, 0.0).to(tl.float32)
    tl.store(y_ptr + at, x * tl.rsqrt(tl.sum(x * x) / width + eps) * w, inside)


@triton.jit
def _backward(
    g_ptr, x_ptr, w_ptr, dx_ptr, dw_ptr, rows, width, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr
):
    columns = tl.arange(0, BLOCK)
    w = tl.load(w_ptr + columns, columns < width, 0.0).to(tl.float32)
    dw = tl.zeros([BLOCK], tl.float32)
    for step in range(ROWS):
        row = tl.program_id(0) * ROWS + step
        at, inside = row * width + columns, (columns < width) & (row < rows)
        x = tl.load(x_ptr + at, inside, 0.0).to(tl.float32)
        g = tl.load(g_ptr + at, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x) / width + eps)
        normed = x * scale
        tl.store(dx_ptr + at, scale * (g * w - normed * tl.sum(g * w * normed) / width), inside)
        dw += g * normed
    tl.store(dw_ptr + tl.program_id(0) * width + columns, dw, columns < width)


def rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x, width = x.contiguous(), x.shape[-1]
    y = torch.empty_like(x)
    _forward[(x.numel() // width,)](x, weight, y, width, eps, triton.next_power_of_2(width))
    return y


def rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    x, width = x.contiguous(), x.shape[-1]
    rows, block = x.numel() // width, triton.next_power_of_2(width)
    programs = triton.cdiv(rows, ROWS_PER_PROGRAM)
    dx, dw = torch.empty_like(x), x.new_empty(programs, width, dtype=torch.float32)
    _backward[(programs,)](
        grad.contiguous(), x, weight, dx, dw, rows, width, eps, ROWS_PER_PROGRAM, block
    )
    return dx, dw.sum(0).to(weight.dtype)
