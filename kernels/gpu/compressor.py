"""The compressors, one program a row.

A row that closes a group reads the state that its sequence's last rows overwrite. So a kernel is launched once to
store and once to advance, unless each sequence has one row, and then one program does both.
"""

import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels.gpu.numbers import load
from dsv4.kernels.gpu.paged import format_args, locate, paged_args, write_rows
from dsv4.kernels.gpu.vectors import hadamard_transform, normalise, rotate
from dsv4.kernels.operands import Batch, CompressorState, Norm, OverlapState, Paged

FOLD_TOKENS = tl.constexpr(8)


@triton.jit
def _pool_overlap(
    own: tl.tensor, raw_stride: tl.tensor, ape: tl.tensor, position: tl.tensor, start: tl.tensor,
    recent: tl.tensor, ring: tl.tensor, resume: tl.tensor, blocks: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The C4 entry that the row at `own` closes. `recent` and `blocks` point at its sequence's lines."""
    index, channel = tl.arange(0, 8)[:, None], tl.arange(0, DIM)[None, :]
    token, column = position - 7 + index, index // 4 * DIM + channel
    opening = position - 3
    crosses = (opening % STRIDE == 0) & (opening > 0) & (opening - 4 < start)
    fresh = token >= start
    saved = ~fresh & (index < tl.where(crosses, 4, 0))
    kept = ~fresh & ~saved & (token >= 0)

    in_step = own + (index - 7) * raw_stride + column
    in_ring = recent + token % ring * (4 * DIM) + column
    block = tl.load(blocks + opening // STRIDE - 1, crosses, other=0).to(tl.int64)
    in_resume = resume + (block * 4 + index) * (2 * DIM) + channel
    values = load(in_step, fresh) + load(in_ring, kept) + load(in_resume, saved)
    scores = load(in_step + 2 * DIM, fresh) + load(in_ring + 2 * DIM, kept) + load(in_resume + DIM, saved)
    scores = tl.where(token >= 0, scores + tl.load(ape + index % 4 * (2 * DIM) + column), float("-inf"))
    shares = tl.exp(scores - tl.max(scores, 0)[None, :])
    return tl.sum(values * shares, 0) / tl.sum(shares, 0)


@triton.jit
def _advance_overlap(
    own: tl.tensor, position: tl.tensor, end: tl.tensor,
    recent: tl.tensor, ring: tl.tensor, resume: tl.tensor, blocks: tl.tensor, STRIDE: tl.constexpr, DIM: tl.constexpr,
) -> None:  # fmt: skip
    if position >= end - ring:
        column = tl.arange(0, 4 * DIM)
        tl.store(recent + position % ring * (4 * DIM) + column, tl.load(own + column))
    if position % STRIDE >= STRIDE - 4:
        block = tl.load(blocks + position // STRIDE).to(tl.int64)
        kind, channel = tl.arange(0, 2)[:, None], tl.arange(0, DIM)[None, :]
        saved = resume + ((block * 4 + position % 4) * 2 + kind) * DIM + channel
        tl.store(saved, tl.load(own + kind * (2 * DIM) + channel))


@triton.jit
def _fold(
    own: tl.tensor, raw_stride: tl.tensor, ape: tl.tensor, position: tl.tensor, start: tl.tensor, running: tl.tensor,
    RATIO: tl.constexpr, DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """The maximum, normaliser and mean of the C128 group of the row at `own`, up to and with that row."""
    channel = tl.arange(0, DIM)
    opening = position - position % RATIO
    begun = opening + tl.arange(0, 1) < start  # the interpreter cannot broadcast a scalar mask
    peak = tl.load(running + channel, begun, other=float("-inf"))
    mass = load(running + DIM + channel, begun)
    total = load(running + 2 * DIM + channel, begun) * mass
    for first in range(tl.maximum(opening, start), position + 1, FOLD_TOKENS):
        token = first + tl.arange(0, FOLD_TOKENS)[:, None]
        present, source = token <= position, own + (token - position) * raw_stride + channel[None, :]
        scores = load(source + DIM, present) + tl.load(ape + token % RATIO * DIM + channel[None, :])
        scores = tl.where(present, scores, float("-inf"))
        top = tl.maximum(peak, tl.max(scores, 0))
        kept, shares = tl.exp(peak - top), tl.exp(scores - top[None, :])
        peak, mass = top, mass * kept + tl.sum(shares, 0)
        total = total * kept + tl.sum(load(source, present) * shares, 0)
    return peak, mass, total / mass


@triton.jit(
    do_not_specialize=[
        "stores", "advances", "slots", "positions", "starts", "ends", "store_froms", "window_width", "table_width",
        "base",
    ]
)  # fmt: skip
def _compress(
    stores: tl.tensor, advances: tl.tensor, raw: tl.tensor, raw_stride: tl.tensor, ape: tl.tensor,
    weight: tl.tensor, eps: tl.tensor, rotation: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, starts: tl.tensor, ends: tl.tensor, store_froms: tl.tensor,
    states: tl.tensor, state_stride: tl.tensor, ring: tl.tensor, resume: tl.tensor,
    window_table: tl.tensor, window_width: tl.tensor, STRIDE: tl.constexpr,
    data: tl.tensor, table: tl.tensor, table_width: tl.tensor, base: tl.tensor, BLOCK_ROWS: tl.constexpr,
    RATIO: tl.constexpr, ROTATED: tl.constexpr, HADAMARD: tl.constexpr,
    FORMAT: tl.constexpr, DIM: tl.constexpr, RECORD: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """`states` is the overlapping compressor's rings if there is a `resume`, or else the running softmaxes."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    position, start, end = tl.load(positions + token), tl.load(starts + token), tl.load(ends + token)
    own, state = raw + token * raw_stride, states + slot * state_stride
    if resume is not None:
        blocks = window_table + slot * window_width

    if (stores != 0) & (position % RATIO == RATIO - 1) & (position >= tl.load(store_froms + token)):
        if resume is not None:
            pooled = _pool_overlap(own, raw_stride, ape, position, start, state, ring, resume, blocks, STRIDE, DIM)
        else:
            pooled = _fold(own, raw_stride, ape, position, start, state, RATIO, DIM)[2]
        entry = rotate(normalise(pooled[None, :], weight, DIM, eps), rotation + token * ROTATED, ROTATED, False)
        if HADAMARD:
            entry = hadamard_transform(entry)
        row = position // RATIO + tl.arange(0, 1)
        locations = locate(table, table_width, base, BLOCK_ROWS, slot, row, row >= 0)
        write_rows(data, locations, row >= 0, entry, FORMAT, DIM, RECORD, PAGE)

    if advances != 0:
        if resume is not None:
            # No barrier: a ring of 8 or more, and `resume`, are written elsewhere than this row read them.
            _advance_overlap(own, position, end, state, ring, resume, blocks, STRIDE, DIM)
        elif (position + 1 == end) & (end % RATIO != 0):
            peak, mass, mean = _fold(own, raw_stride, ape, position, start, state, RATIO, DIM)
            tl.debug_barrier()  # several threads may read each number of the state
            channel = tl.arange(0, DIM)
            tl.store(state + channel, peak)
            tl.store(state + DIM + channel, mass)
            tl.store(state + 2 * DIM + channel, mean)


def compress_store(
    raw: Tensor,
    ape: Tensor,
    norm: Norm,
    rotation: Tensor,
    batch: Batch,
    state: CompressorState,
    destination: Paged,
    hadamard: bool,
) -> None:
    kept: tuple[Tensor | int | None, ...]
    if isinstance(state, OverlapState):
        recent, table = state.recent, state.window.table
        kept = (recent, recent.stride(0), recent.shape[1], state.resume, table, table.stride(0), state.window.stride)
    else:
        kept = (state.running, state.running.stride(0), 0, None, None, 0, 0)
    for stores, advances in [(1, 1)] if batch.decode else [(1, 0), (0, 1)]:
        _compress[(len(raw),)](
            stores, advances, raw, raw.stride(0), ape, norm.weight, float(norm.eps), rotation,
            batch.slot, batch.position, batch.start, batch.end, batch.store_from, *kept, *paged_args(destination),
            destination.ratio, rotation.shape[1], hadamard, **format_args(destination),
            num_warps=8 if len(norm.weight) > 256 else 4,
        )  # fmt: skip
