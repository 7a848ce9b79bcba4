"""Carries the final streams from one position to the MTP head's row at the next."""

import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels.gpu.numbers import load, store
from dsv4.kernels.gpu.paged import locate
from dsv4.kernels.gpu.vectors import normalise
from dsv4.kernels.operands import Batch, Norm, Residual, StreamState

KEPT_CHANNELS = 2048


@triton.jit(do_not_specialize=["ids", "slots", "positions", "starts", "ring"])
def _join_inputs(
    ids: tl.tensor, embed: tl.tensor, token_weight: tl.tensor, token_eps: tl.tensor,
    stream_weight: tl.tensor, stream_eps: tl.tensor, streams: tl.tensor,
    slots: tl.tensor, positions: tl.tensor, starts: tl.tensor, recent: tl.tensor, ring: tl.tensor,
    joined: tl.tensor, y: tl.tensor, post: tl.tensor, comb: tl.tensor,
    width: tl.tensor, S: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Each row has a program for each stream, and one for its token."""
    row, stream, channel = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, WIDTH)[None, :]
    slot, inside = tl.load(slots + row).to(tl.int64), channel < width
    real = channel < tl.where(slot >= 0, width, 0)
    if stream == S:
        token = load(embed + tl.load(ids + row).to(tl.int64) * width + channel, real)
        store(y + row * width + channel, normalise(token, token_weight, width, token_eps), inside)
    else:
        position, line = tl.load(positions + row), row * S + stream
        if position > tl.load(starts + row):
            before = load(streams + (line - S) * width + channel, real)
        else:
            before = load(recent + ((slot * ring + (position + ring - 1) % ring) * S + stream) * width + channel, real)
        store(joined + line * width + channel, normalise(before, stream_weight, width, stream_eps), inside)
        tl.store(post + line, 1.0)
        tl.store(comb + line * S + tl.arange(0, S), tl.where(tl.arange(0, S) == stream, 1.0, 0.0))


def join_inputs(
    ids: Tensor,
    embed: Tensor,
    norms: tuple[Norm, Norm],
    streams: Tensor | None,
    batch: Batch,
    recent: Tensor,
    out: Residual,
) -> None:
    _, ring, count, width = recent.shape
    _join_inputs[len(ids), count + 1](
        ids, embed, norms[0].weight, float(norms[0].eps), norms[1].weight, float(norms[1].eps),
        out.streams if streams is None else streams, batch.slot, batch.position, batch.start, recent, ring,
        out.streams, out.y, out.post, out.comb, width, count, triton.next_power_of_2(width), num_warps=8,
    )  # fmt: skip


@triton.jit(do_not_specialize=["slots", "positions", "ends", "ring", "table_width"])
def _keep_streams(
    streams: tl.tensor, width: tl.tensor, slots: tl.tensor, positions: tl.tensor, ends: tl.tensor,
    recent: tl.tensor, ring: tl.tensor, resume: tl.tensor, table: tl.tensor, table_width: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64) + tl.arange(0, 1)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    slot, position, inside = tl.load(slots + row).to(tl.int64), tl.load(positions + row), channel < width
    latest = (slot >= 0) & (position >= tl.load(ends + row) - ring)
    last = (slot >= 0) & (position % STRIDE == STRIDE - 1)
    own = load(streams + row * width + channel, inside & (latest | last))
    tl.store(recent + (slot * ring + position % ring) * width + channel, own, inside & latest)
    block = locate(table, table_width, 0, STRIDE, slot, position, last) // STRIDE
    tl.store(resume + block * width + channel, own, inside & last)


def keep_streams(streams: Tensor, batch: Batch, state: StreamState) -> None:
    width, window = streams.stride(0), state.window
    _keep_streams[len(streams), triton.cdiv(width, KEPT_CHANNELS)](
        streams, width, batch.slot, batch.position, batch.end, state.recent, state.recent.shape[1], state.resume,
        window.table, window.table.stride(0), window.stride, KEPT_CHANNELS,
    )  # fmt: skip
