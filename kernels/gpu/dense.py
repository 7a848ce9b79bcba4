"""Matrix products with dense, FP8 and FP4 weights.

The weight is always the left operand. Tensor cores take that one from registers, where it is decoded, and
need it to be 64 rows tall, which a decode step's tokens are not.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels import operands
from dsv4.kernels.gpu import tiles
from dsv4.kernels.gpu.numbers import cast, dot, from_e2m1, from_e4m3, load, store
from dsv4.kernels.operands import Weight

FP8_BLOCK = tl.constexpr(operands.FP8_BLOCK)
FP4_GROUP = tl.constexpr(operands.FP4_GROUP)
BAND = 8
"""Token tiles that pass over the weight together, so that both stay in L2."""


def weight_args(weight: Weight) -> tuple[Tensor, Tensor | None, int]:
    """A kernel's `data, scale, depth`. FP8 and FP4 go as the int32 words in which they are decoded."""
    return weight.data if weight.scale is None else weight.data.view(torch.int32), weight.scale, weight.cols


def product_args(weight: Weight, tile: tiles.Tile) -> dict[str, Any]:
    kind = "dense" if weight.scale is None else "fp4" if weight.is_fp4 else "fp8"
    shape = {"ROWS": tile.rows, "COLS": tile.cols, "STEP": tile.depth, "RAGGED": weight.cols % tile.depth != 0}
    return {"KIND": kind, **shape, **tile.options}


@triton.jit
def _columns(
    starts: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, RAGGED: tl.constexpr
) -> tl.tensor:
    column = first + tl.arange(0, COUNT)[None, :]
    pointers = starts[:, None] + column
    return tl.load(pointers, column < end, other=0.0) if RAGGED else tl.load(pointers)


@triton.jit
def product(
    tokens: tl.tensor, real: tl.tensor, data: tl.tensor, scale: tl.tensor, depth: tl.tensor, lines: tl.tensor,
    KIND: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Float32 [tokens, lines]: the rows that `tokens` point at, times the weight's rows `lines`, which all exist."""
    dtype: tl.constexpr = tl.float32 if data.dtype.element_ty == tl.float32 else tokens.dtype.element_ty
    starts = lines.to(tl.int64) * depth
    total = tl.full((lines.shape[0], tokens.shape[0]), 0, tl.float32)
    steps = (depth + STEP - 1) // STEP
    if KIND == "fp4":
        GROUPS: tl.constexpr = STEP // FP4_GROUP
        WHOLE: tl.constexpr = 1 if RAGGED else GROUPS  # a row is a multiple of this many groups
        word_starts = data + tl.multiple_of(starts // 8, 4 * WHOLE)
        scale_starts = scale + tl.multiple_of(starts // FP4_GROUP, WHOLE)
        # Loaded a step ahead, because Triton does not prefetch so few bytes.
        exponents = _columns(scale_starts, 0, depth // FP4_GROUP, GROUPS, RAGGED)
    elif KIND == "fp8":
        word_starts = data + tl.multiple_of(starts // 4, 1 if RAGGED else STEP // 4)
    for step in range(steps):
        column = step * STEP + tl.arange(0, STEP)[None, :]
        mask = real[:, None] & (column < depth) if RAGGED else real[:, None]
        x = tl.trans(cast(tl.load(tokens[:, None] + column, mask, other=0.0), dtype))
        if KIND == "fp4":
            words = _columns(word_starts, step * (STEP // 8), depth // 8, STEP // 8, RAGGED)
            w = cast(from_e2m1(words, exponents), dtype)
            following = tl.minimum(step + 1, steps - 1) * GROUPS
            exponents = _columns(scale_starts, following, depth // FP4_GROUP, GROUPS, RAGGED)
            total = dot(w, x, total)
        elif KIND == "fp8":
            # The scale multiplies the sum: it need not be a power of two, and would round a bfloat16 weight.
            blocks = (depth + FP8_BLOCK - 1) // FP8_BLOCK
            factor = tl.load(scale + lines // FP8_BLOCK * blocks + step * STEP // FP8_BLOCK)
            w = cast(from_e4m3(_columns(word_starts, step * (STEP // 4), depth // 4, STEP // 4, RAGGED)), dtype)
            total += dot(w, x, tl.full(total.shape, 0, tl.float32)) * factor[:, None]
        else:
            total = dot(cast(_columns(data + starts, step * STEP, depth, STEP, RAGGED), dtype), x, total)
    return tl.trans(total)


@triton.jit
def gated_product(
    tokens: tl.tensor, real: tl.tensor, data: tl.tensor, scale: tl.tensor, depth: tl.tensor,
    first: tl.tensor, width: tl.tensor, limit: tl.tensor,
    KIND: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """COLS / 2 of the `width` hidden channels, from `first`. Rows of w1 and w3 alternate in one tile."""
    line = tl.arange(0, COLS)
    lines = tl.minimum(first + line // 2, width - 1) + line % 2 * width
    both = product(tokens, real, data, scale, depth, lines, KIND, STEP, RAGGED)
    gate, up = tl.split(tl.reshape(both, (tokens.shape[0], COLS // 2, 2)))
    gate = tl.minimum(gate, limit, propagate_nan=tl.PropagateNan.ALL)
    return gate / (1 + tl.exp(-gate)) * tl.minimum(tl.maximum(up, -limit), limit)


@triton.jit
def _first_token(ROWS: tl.constexpr) -> tl.tensor:
    return (tl.program_id(2) * tl.num_programs(0) + tl.program_id(0)).to(tl.int64) * ROWS


def _grid(rows: int, tile: tiles.Tile, weight_tiles: int) -> tuple[int, int, int]:
    token_tiles = triton.cdiv(rows, tile.rows)
    return min(token_tiles, BAND), weight_tiles, triton.cdiv(token_tiles, BAND)


@triton.jit(do_not_specialize=["count"])
def _linear(
    x: tl.tensor, x_stride: tl.tensor, count: tl.tensor, data: tl.tensor, scale: tl.tensor, depth: tl.tensor,
    add: tl.tensor, out: tl.tensor, width: tl.tensor, group_width: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    first = _first_token(ROWS)
    if first < count:
        token = first + tl.arange(0, ROWS)
        group_tiles = (group_width + COLS - 1) // COLS
        group = tl.program_id(1) // group_tiles
        line = tl.program_id(1) % group_tiles * COLS + tl.arange(0, COLS)
        lines = group * group_width + tl.minimum(line, group_width - 1)
        y = product(x + token * x_stride + group * depth, token < count, data, scale, depth, lines, KIND, STEP, RAGGED)
        offsets = token[:, None] * width + (group * group_width + line)[None, :]
        mask = (token < count)[:, None] & (line < group_width)[None, :]
        if add is not None:
            y += load(add + offsets, mask)
        store(out + offsets, y, mask)


def linear(x: Tensor, weight: Weight, add: Tensor | None, out: Tensor) -> None:
    tile, groups = tiles.dense(x, weight), x.shape[1] // weight.cols
    group_width = weight.rows // groups
    _linear[_grid(len(x), tile, groups * triton.cdiv(group_width, tile.cols))](
        x, x.stride(0), len(x), *weight_args(weight), add, out, weight.rows, group_width, **product_args(weight, tile)
    )


@triton.jit(do_not_specialize=["count"])
def _gated_linear(
    x: tl.tensor, x_stride: tl.tensor, count: tl.tensor, data: tl.tensor, scale: tl.tensor, depth: tl.tensor,
    limit: tl.tensor, out: tl.tensor, width: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    first = _first_token(ROWS)
    if first < count:
        token, left = first + tl.arange(0, ROWS), tl.program_id(1) * (COLS // 2)
        real, channel = token < count, left + tl.arange(0, COLS // 2)[None, :]
        y = gated_product(x + token * x_stride, real, data, scale, depth, left, width, limit, KIND, COLS, STEP, RAGGED)
        store(out + token[:, None] * width + channel, y, real[:, None] & (channel < width))


def gated_linear(x: Tensor, w13: Weight, limit: float, out: Tensor) -> None:
    tile = tiles.dense(x, w13)
    _gated_linear[_grid(len(x), tile, triton.cdiv(w13.rows, tile.cols))](
        x, x.stride(0), len(x), *weight_args(w13), float(limit), out, out.shape[1], **product_args(w13, tile)
    )
