"""Choosing each row's experts."""

import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels.gpu.numbers import LOWEST, load, ordered
from dsv4.kernels.operands import Batch, Routed

LOOKUP_ROWS = 64
ROUTE_ROWS = 4
COPY_CHANNELS = 1024


@triton.jit(do_not_specialize=["ids", "count", "out"])
def _lookup_experts(
    ids: tl.tensor, count: tl.tensor, table: tl.tensor, vocabulary: tl.tensor, out: tl.tensor, width: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    word = tl.load(ids + token, token < count, other=-1).to(tl.int64)
    experts = tl.load(table + word * width + column, (word >= 0) & (word < vocabulary) & (column < width), other=-1)
    tl.store(out + token * width + column, experts, (token < count) & (column < width))


def lookup_experts(ids: Tensor, table: Tensor, out: Tensor) -> None:
    vocabulary, width = table.shape
    _lookup_experts[(triton.cdiv(len(ids), LOOKUP_ROWS),)](
        ids, len(ids), table, vocabulary, out, width, LOOKUP_ROWS, triton.next_power_of_2(width)
    )


@triton.jit
def _score(logits: tl.tensor) -> tl.tensor:
    """sqrt(softplus). Dividing by what the sum really added keeps log(1 + small) accurate without log1p."""
    small = tl.exp(-tl.abs(logits))
    added = (1 + small) - 1
    log1p = tl.where(added == 0, small, tl.log(1 + small) * (small / tl.where(added == 0, 1.0, added)))
    return tl.sqrt(tl.maximum(logits, 0.0) + log1p)


@triton.jit
def _best(scores: tl.tensor, experts: tl.tensor, COUNT: tl.constexpr, PLACES: tl.constexpr) -> tl.tensor:
    """Compared as integers, so that even a row of NaNs gives COUNT different experts that exist."""
    expert, place = tl.arange(0, scores.shape[1])[None, :], tl.arange(0, PLACES)[None, :]
    keys = tl.where(expert < experts, ordered(scores), LOWEST)
    chosen = tl.full((scores.shape[0], PLACES), 0, tl.int32)
    for rank in tl.static_range(COUNT):
        winner = tl.min(tl.where(keys == tl.max(keys, 1)[:, None], expert, experts - 1), 1)[:, None]
        chosen = tl.where(place == rank, winner, chosen)
        keys = tl.where(expert == winner, LOWEST, keys)
    return chosen


@triton.jit(do_not_specialize=["count", "choice", "choice_stride", "slots"])
def _route(
    x: tl.tensor, x_stride: tl.tensor, width: tl.tensor, count: tl.tensor, logits: tl.tensor, experts: tl.tensor,
    choice: tl.tensor, choice_stride: tl.tensor, slots: tl.tensor, scale: tl.tensor,
    out_x: tl.tensor, out_weights: tl.tensor, out_experts: tl.tensor, X_STRIDE: tl.constexpr, WORDS: tl.constexpr,
    COUNT: tl.constexpr, PLACES: tl.constexpr, EXPERTS: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """The first program of a tile of rows chooses; the others copy x. A packet's row has WORDS 4-byte words."""
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    if tl.program_id(1) > 0:
        channel = (tl.program_id(1) - 1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        copied = (token < count) & (channel < width)
        tl.store(out_x + token * X_STRIDE + channel, tl.load(x + token * x_stride + channel, copied), copied)
    else:
        place = tl.arange(0, PLACES)[None, :]
        mask = (token < count) & (place < COUNT)
        if choice.dtype.element_ty == tl.float32:
            expert = tl.arange(0, EXPERTS)[None, :]
            scores = _score(load(logits + token * experts + expert, (token < count) & (expert < experts)))
            chosen = _best(scores + load(choice + expert, expert < experts), experts, COUNT, PLACES)
        else:
            chosen = tl.load(choice + token * choice_stride + place, mask, other=0)
        real = mask & (tl.load(slots + token, token < count, other=-1) >= 0)
        own = load(logits + token * experts + tl.minimum(tl.maximum(chosen, 0), experts - 1), real)
        weights = tl.where(real, _score(own), 0.0)
        tl.store(out_weights + token * WORDS + place, weights / (tl.sum(weights, 1)[:, None] + 1e-20) * scale, mask)
        tl.store(out_experts + token * WORDS + place, tl.where(real, chosen, -1), mask)


def route(x: Tensor, logits: Tensor, choice: Tensor, batch: Batch, scale: float, out: Routed) -> None:
    (count, width), experts, chosen = x.shape, logits.shape[1], out.experts.shape[1]
    _route[triton.cdiv(count, ROUTE_ROWS), 1 + triton.cdiv(width, COPY_CHANNELS)](
        x, x.stride(0), width, count, logits, experts, choice, choice.stride(0), batch.slot, float(scale),
        out.x, out.weights, out.experts, out.x.stride(0), out.weights.stride(0),
        chosen, triton.next_power_of_2(chosen), triton.next_power_of_2(experts), ROUTE_ROWS, COPY_CHANNELS,
    )  # fmt: skip
