"""Steps on float32 tiles [R, C] of R vectors, which several kernels share."""

import triton
import triton.language as tl


@triton.jit
def inverse_rms(x: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Of each vector's first `width` channels; the others are zero."""
    return tl.rsqrt(tl.sum(x * x, 1) / width + eps)


@triton.jit
def normalise(x: tl.tensor, weight: tl.tensor, width: tl.tensor, eps: tl.tensor) -> tl.tensor:
    channel = tl.arange(0, x.shape[1])[None, :]
    return x * inverse_rms(x, width, eps)[:, None] * tl.load(weight + channel, channel < width, other=0.0)


@triton.jit
def rotate(x: tl.tensor, rotation: tl.tensor, ROTATED: tl.constexpr, BACK: tl.constexpr) -> tl.tensor:
    """Turn the last ROTATED channels. `rotation` points at one row of angles, or at one for each vector [R, 1]."""
    pair = tl.arange(0, x.shape[1] // 2)[None, :] - (x.shape[1] - ROTATED) // 2
    cos = tl.load(rotation + pair, pair >= 0, other=1.0)
    sin = tl.load(rotation + ROTATED // 2 + pair, pair >= 0, other=0.0)
    if BACK:
        sin = -sin
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), (x.shape[0], x.shape[1]))


@triton.jit
def hadamard_transform(x: tl.tensor) -> tl.tensor:
    """Each round combines neighbours and moves that index bit to the top, so log2 C rounds restore the order."""
    for bit in tl.static_range(12):
        if (1 << bit) < x.shape[1]:
            even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
            x = tl.reshape(tl.permute(tl.join(even + odd, even - odd), (0, 2, 1)), (x.shape[0], x.shape[1]))
    return x * x.shape[1] ** -0.5
