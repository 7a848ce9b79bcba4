"""Matrix products. One row of input meets the weights in registers, straight from their codes.

More rows share the decoding, of four weight rows at a time, into the L1 cache.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsv4.kernels.cpu.runtime import Op, Stage, kernel
from dsv4.kernels.cpu.simd import (
    F32,
    FP4_SHRINK,
    FP8_SHRINK,
    I64,
    LANES,
    U8,
    as_floats,
    as_longs,
    exp,
    f32,
    fma,
    from_bits,
    inline,
    jit,
    larger,
    load,
    load_bf16,
    load_fp4,
    load_fp8,
    prefetch,
    smaller,
    splat,
    store,
    store_scaled,
    total,
)
from dsv4.kernels.cpu.vectors import Four, add_dots, fill
from dsv4.kernels.operands import Weight

FLOAT32, BF16, FP8, FP4 = range(4)
KINDS = {torch.float32: FLOAT32, torch.bfloat16: BF16, torch.float8_e4m3fn: FP8, torch.uint8: FP4}
ROWS, COLUMNS, DEPTH = 192, 64, 1024
"""A task makes at most ROWS x COLUMNS outputs, from DEPTH inputs at a time."""
AHEAD = 2048  # bytes of weights to prefetch
PANEL_STRIDE = DEPTH + 16
# A task's scratch: its rows' offsets, the decoded panel, and two tiles of sums.
PANEL = 2 * ROWS
SUMS = PANEL + 4 * PANEL_STRIDE
MORE_SUMS = SUMS + ROWS * COLUMNS


class Matrix(NamedTuple):
    """A `Weight`, single or stacked."""

    data: U8
    scale: U8
    kind: int
    rows: int
    cols: int
    row_bytes: int


def matrix(weight: Weight) -> Matrix:
    row_bytes = weight.data.shape[-1] * weight.data.element_size()
    return Matrix(weight.data, weight.scale, KINDS[weight.data.dtype], weight.rows, weight.cols, row_bytes)


def block_rows(cols: int) -> int:
    """As many input rows as stay in the L2 cache while the weights pass."""
    return max(min(ROWS, (64 << 10) // cols), 24)


@inline
def _line(w: Matrix, member: int, row: int) -> tuple[U8, U8]:
    """A weight row's codes, and its scales."""
    line = member * w.rows + row
    blocks = (member * (w.rows + 127 >> 7) + (row >> 7)) * (w.cols + 127 >> 7)
    return w.data + line * w.row_bytes, w.scale + (line * (w.cols >> 5) if w.kind == FP4 else 4 * blocks)


@inline
def _group(kind: int, codes: U8, scales: U8, at: int) -> tuple[Four, float]:
    """The 32 weights from `at` on, and the factor that they lack."""
    if kind == FP4:
        first = codes + (at >> 1)
        prefetch(first + AHEAD)
        return load_fp4(first) + load_fp4(first + 8), from_bits(scales[at >> 5] << 23) * f32(FP4_SHRINK)
    if kind == FP8:
        prefetch(codes + at + AHEAD)
        return load_fp8(codes + at) + load_fp8(codes + at + 16), as_floats(scales)[at >> 7] * f32(FP8_SHRINK)
    if kind == BF16:
        prefetch(codes + 2 * at + AHEAD)
        return load_bf16(codes + 2 * at) + load_bf16(codes + 2 * at + 32), f32(1)
    values = as_floats(codes) + at
    prefetch(codes + 4 * at + AHEAD)
    return (load(values), load(values + LANES), load(values + 2 * LANES), load(values + 3 * LANES)), f32(1)


@jit
def product(x: F32, rows: int, w: Matrix, member: int, column: int, columns: int, scratch: F32, sums: F32) -> None:
    """Fill `sums` [rows, COLUMNS] from the rows of x at the offsets in the scratch."""
    if rows == 1:
        x = x + as_longs(scratch)[0]
        for index in range(columns):
            codes, scales = _line(w, member, column + index)
            dot = splat(f32(0))
            for at in range(0, w.cols, 32):
                weights, scale = _group(w.kind, codes, scales, at)
                part = fma(weights[1], load(x + at + LANES), weights[0] * load(x + at))
                part = fma(weights[3], load(x + at + 3 * LANES), fma(weights[2], load(x + at + 2 * LANES), part))
                dot = fma(part, splat(scale), dot)
            sums[index] = total(dot)
        return
    fill(sums, rows * COLUMNS, 0)
    panel = scratch + PANEL
    for index in range(0, columns, 4):
        for first in range(0, w.cols, DEPTH):
            depth = min(DEPTH, w.cols - first)
            for lane in range(min(4, columns - index)):
                codes, scales = _line(w, member, column + index + lane)
                for at in range(0, depth, 32):
                    weights, scale = _group(w.kind, codes, scales, first + at)
                    store_scaled(panel + lane * PANEL_STRIDE + at, weights[:2], scale)
                    store_scaled(panel + lane * PANEL_STRIDE + at + 16, weights[2:], scale)
            add_dots(x + first, as_longs(scratch), rows, panel, PANEL_STRIDE, depth, sums + index, COLUMNS)


@jit
def gated_product(
    x: F32, rows: int, w13: Matrix, member: int, column: int, limit: float, scratch: F32, out: F32
) -> None:
    """Write SwiGLU's outputs from `column` on, to `out` [rows, w13.rows / 2]."""
    inner, high, low = w13.rows >> 1, splat(f32(limit)), splat(f32(-limit))
    columns, gates, ups = min(COLUMNS, inner - column), scratch + SUMS, scratch + MORE_SUMS
    for half in range(2):
        product(x, rows, w13, member, half * inner + column, columns, scratch, ups if half else gates)
    for row in range(rows):
        for at in range(0, columns, LANES):
            gate = smaller(load(gates + row * COLUMNS + at), high)
            up = larger(smaller(load(ups + row * COLUMNS + at), high), low)
            store(out + row * inner + column + at, gate / (splat(f32(1)) + exp(splat(f32(0)) - gate)) * up)


@inline
def evenly(offsets: I64, first: int, count: int, stride: int) -> None:
    for row in range(count):
        offsets[row] = (first + row) * stride


@kernel
def _linear(
    task: int, scratch: F32, x: F32, length: int, block: int, groups: int, w: Matrix, add: F32, adds: int, out: F32
) -> None:
    width = w.rows // groups
    tiles = (width + COLUMNS - 1) // COLUMNS
    first, group, within = task // (groups * tiles) * block, task // tiles % groups, task % tiles * COLUMNS
    rows, column, columns = min(block, length - first), group * width + within, min(COLUMNS, width - within)
    evenly(as_longs(scratch), first, rows, groups * w.cols)
    product(x + group * w.cols, rows, w, 0, column, columns, scratch, scratch + SUMS)
    for row in range(rows):
        place, sums = (first + row) * w.rows + column, scratch + SUMS + row * COLUMNS
        for at in range(columns):
            out[place + at] = sums[at] + add[place + at] if adds else sums[at]


@kernel
def _gated_linear(
    task: int, scratch: F32, x: F32, length: int, block: int, w13: Matrix, limit: float, out: F32
) -> None:
    inner = w13.rows >> 1
    tiles = (inner + COLUMNS - 1) // COLUMNS
    first = task // tiles * block
    rows = min(block, length - first)
    evenly(as_longs(scratch), first, rows, w13.cols)
    gated_product(x, rows, w13, 0, task % tiles * COLUMNS, limit, scratch, out + first * inner)


@Op
def linear(x: Tensor, weight: Weight, add: Tensor | None, out: Tensor) -> Iterator[Stage]:
    block, groups = block_rows(weight.cols), x.shape[1] // weight.cols
    tasks = -(-len(x) // block) * groups * -(-(weight.rows // groups) // COLUMNS)
    yield _linear(tasks, x, len(x), block, groups, matrix(weight), add, add is not None, out)


@Op
def gated_linear(x: Tensor, w13: Weight, limit: float, out: Tensor) -> Iterator[Stage]:
    block = block_rows(w13.cols)
    yield _gated_linear(-(-len(x) // block) * -(-out.shape[1] // COLUMNS), x, len(x), block, matrix(w13), limit, out)
