"""The table of rotations."""

import math
from collections.abc import Iterator

from torch import Tensor

from dsv4.kernels.cpu.runtime import Op, Stage, kernel
from dsv4.kernels.cpu.simd import F32, I32, f32


@kernel
def _turn(
    task: int, scratch: F32, positions: I32, rows: int, back: I32, frequencies: F32, pairs: int, out: F32
) -> None:
    kind, out = task // rows, out + task * 2 * pairs
    for pair in range(pairs):
        angle = f32(positions[task % rows] - back[kind]) * frequencies[kind * pairs + pair]
        out[pair], out[pairs + pair] = math.cos(angle), math.sin(angle)


@Op
def rotations(positions: Tensor, back: Tensor, frequencies: Tensor, out: Tensor) -> Iterator[Stage]:
    yield _turn(len(back) * len(positions), positions, len(positions), back, frequencies, frequencies.shape[1], out)
