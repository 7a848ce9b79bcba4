"""Compiled helpers on float32 vectors and small matrices. Lengths are multiples of 16."""

import math

from dsv4.kernels.cpu.simd import (
    F32,
    I64,
    LANES,
    Vector,
    add_totals,
    f32,
    fma,
    inline,
    jit,
    load,
    splat,
    store,
    total,
)

Three = tuple[Vector, Vector, Vector]
Four = tuple[Vector, Vector, Vector, Vector]


@inline
def fill(out: F32, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(out + at, splat(f32(value)))


@inline
def scaled(x: F32, count: int, scale: float, out: F32) -> None:
    for at in range(0, count, LANES):
        store(out + at, load(x + at) * splat(f32(scale)))


@inline
def add_scaled(x: F32, count: int, scale: float, out: F32) -> None:
    for at in range(0, count, LANES):
        store(out + at, fma(load(x + at), splat(f32(scale)), load(out + at)))


@jit
def inverse_rms(x: F32, count: int, eps: float) -> float:
    low = high = splat(f32(0))
    for at in range(0, count, 2 * LANES):
        low = fma(load(x + at), load(x + at), low)
        high = fma(load(x + at + LANES), load(x + at + LANES), high)
    return 1 / math.sqrt(total(low + high) / count + eps)


@jit
def normalise(x: F32, count: int, weight: F32, eps: float, out: F32) -> None:
    scale = splat(f32(inverse_rms(x, count, eps)))
    for at in range(0, count, LANES):
        store(out + at, load(x + at) * scale * load(weight + at))


@jit
def rotate(end: F32, rotation: F32, count: int, direction: float) -> None:
    """Turn the `count` channels before `end`; direction -1 turns them back."""
    x, pairs = end + -count, count >> 1
    for pair in range(pairs):
        cos, sin, even, odd = rotation[pair], rotation[pairs + pair] * f32(direction), x[2 * pair], x[2 * pair + 1]
        x[2 * pair], x[2 * pair + 1] = even * cos - odd * sin, even * sin + odd * cos


@jit
def hadamard(x: F32, count: int) -> None:
    for at in range(0, count, LANES):  # the three steps that stay inside a vector
        p = x + at
        a, b, c, d = p[0] + p[1], p[0] - p[1], p[2] + p[3], p[2] - p[3]
        e, f, g, h = p[4] + p[5], p[4] - p[5], p[6] + p[7], p[6] - p[7]
        a, b, c, d, e, f, g, h = a + c, b + d, a - c, b - d, e + g, f + h, e - g, f - h
        p[0], p[1], p[2], p[3], p[4], p[5], p[6], p[7] = a + e, b + f, c + g, d + h, a - e, b - f, c - g, d - h
    span = LANES
    while span < count:
        for at in range(0, count, LANES):
            if not at & span:
                low, high = load(x + at), load(x + at + span)
                store(x + at, low + high)
                store(x + at + span, low - high)
        span *= 2
    scaled(x, count, 1 / math.sqrt(count), x)


@inline
def _step(sums: Four, x: Vector, w: Four) -> Four:
    return fma(x, w[0], sums[0]), fma(x, w[1], sums[1]), fma(x, w[2], sums[2]), fma(x, w[3], sums[3])


@inline
def _three_steps(sums: Three, x: Three, w: Vector) -> Three:
    return fma(x[0], w, sums[0]), fma(x[1], w, sums[1]), fma(x[2], w, sums[2])


@inline
def _dot_tile(rows: int, x: F32, offsets: I64, w: F32, w_stride: int, depth: int, out: F32, out_stride: int) -> None:
    """Up to 3 x 4 dot products at once: twelve sums, three inputs and a weight just fill AVX2's registers."""
    zero = splat(f32(0))
    a = b = c = d = (zero, zero, zero)
    x0, x1, x2 = x + offsets[0], x + offsets[min(1, rows - 1)], x + offsets[rows - 1]
    for at in range(0, depth, LANES):
        inputs = load(x0 + at), load(x1 + at), load(x2 + at)
        a = _three_steps(a, inputs, load(w + at))
        b = _three_steps(b, inputs, load(w + w_stride + at))
        c = _three_steps(c, inputs, load(w + 2 * w_stride + at))
        d = _three_steps(d, inputs, load(w + 3 * w_stride + at))
    add_totals(out, (a[0], b[0], c[0], d[0]))
    if rows > 1:
        add_totals(out + out_stride, (a[1], b[1], c[1], d[1]))
    if rows > 2:
        add_totals(out + 2 * out_stride, (a[2], b[2], c[2], d[2]))


@jit
def add_dots(x: F32, offsets: I64, rows: int, w: F32, w_stride: int, depth: int, out: F32, out_stride: int) -> None:
    """out[r, c] += (the row of x at offsets[r]) · w[c], for four rows of w."""
    row = 0
    while rows - row >= 3 and rows - row != 4:
        _dot_tile(3, x, offsets + row, w, w_stride, depth, out + row * out_stride, out_stride)
        row += 3
    while rows - row >= 2:
        _dot_tile(2, x, offsets + row, w, w_stride, depth, out + row * out_stride, out_stride)
        row += 2
    if row < rows:
        _dot_tile(1, x, offsets + row, w, w_stride, depth, out + row * out_stride, out_stride)


@inline
def combine(weights: F32, weight_stride: int, rows: F32, row_stride: int, count: int) -> tuple[Four, Four]:
    """Four weighted sums of `count` rows of 16 floats: the sums' low halves, and their high halves."""
    zero = splat(f32(0))
    low = high = (zero, zero, zero, zero)
    for at in range(count):
        w = weights + at
        four = splat(w[0]), splat(w[weight_stride]), splat(w[2 * weight_stride]), splat(w[3 * weight_stride])
        low = _step(low, load(rows + at * row_stride), four)
        high = _step(high, load(rows + at * row_stride + LANES), four)
    return low, high
