"""The routed experts: w13, then w2, then a sum in a fixed order.

A *pair* is one of a row's k experts, numbered row * k + place. A *job* is one expert with the list of its pairs.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from dsv4.kernels.gpu import tiles
from dsv4.kernels.gpu.dense import gated_product, product, product_args, weight_args
from dsv4.kernels.gpu.numbers import load, store
from dsv4.kernels.operands import Experts, Weight

SLICE_ROWS = 16384
"""Rows taken at once. Any pair may be this rank's, so the scratch has room for all of a slice's."""
SCAN_PAIRS = tl.constexpr(1024)
PREFILL_SHARES = 4
"""Programs that share a job's rows in prefill, where one expert may get far more than the others."""
SUM_ROWS = 4
SUM_CHANNELS = 512


@triton.jit
def _list_pairs(
    experts: tl.tensor, stride: tl.tensor, pairs: tl.tensor, first: tl.tensor, own: tl.tensor,
    job: tl.tensor, lists: tl.tensor, jobs: tl.tensor, K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Write a job's list, and return its expert and length, which also go to `jobs`.

    With fewer pairs than experts there is a job for each pair, and an expert's first pair does its work.
    All programs of a job write the same numbers, so each can read them back without waiting for the others.
    """
    by_pair = pairs < own
    expert = tl.where(by_pair, tl.load(experts + (job // K).to(tl.int64) * stride + job % K, by_pair) - first, job)
    length, earliest = tl.full((), 0, tl.int32), pairs
    for left in range(0, tl.where((expert >= 0) & (expert < own), pairs, 0), SCAN_PAIRS):
        pair = left + tl.arange(0, SCAN_PAIRS)
        hit = tl.load(experts + (pair // K).to(tl.int64) * stride + pair % K, pair < pairs, other=-1) == first + expert
        tl.store(lists + job.to(tl.int64) * pairs + length + tl.cumsum(hit.to(tl.int32), 0) - 1, pair, hit)
        length += tl.sum(hit.to(tl.int32))
        earliest = tl.minimum(earliest, tl.min(tl.where(hit, pair, pairs)))
    length = tl.where(by_pair & (earliest != job), 0, length)
    tl.store(jobs + 2 * job, expert)
    tl.store(jobs + 2 * job + 1, length)
    return expert, length


@triton.jit(do_not_specialize=["experts", "stride", "pairs", "first", "own"])
def _list_jobs(
    experts: tl.tensor, stride: tl.tensor, pairs: tl.tensor, first: tl.tensor, own: tl.tensor,
    lists: tl.tensor, jobs: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    _list_pairs(experts, stride, pairs, first, own, tl.program_id(0), lists, jobs, K)


@triton.jit(do_not_specialize=["experts", "stride", "pairs", "first", "own"])
def _experts_up(
    x: tl.tensor, X_STRIDE: tl.constexpr,
    experts: tl.tensor, stride: tl.tensor, pairs: tl.tensor, first: tl.tensor, own: tl.tensor,
    lists: tl.tensor, jobs: tl.tensor, K: tl.constexpr, LISTED: tl.constexpr,
    data: tl.tensor, scale: tl.tensor, depth: tl.tensor, data_stride: tl.tensor, scale_stride: tl.tensor,
    limit: tl.tensor, hidden: tl.tensor, width: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    job, left = tl.program_id(2), tl.program_id(0) * (COLS // 2)
    if LISTED:
        expert, length = tl.load(jobs + 2 * job), tl.load(jobs + 2 * job + 1)
    else:
        expert, length = _list_pairs(experts, stride, pairs, first, own, job, lists, jobs, K)
        tl.debug_barrier()
    data += expert.to(tl.int64) * data_stride
    if scale is not None:
        scale += expert.to(tl.int64) * scale_stride
    channel = left + tl.arange(0, COLS // 2)[None, :]
    for top in range(tl.program_id(1) * ROWS, length, tl.num_programs(1) * ROWS):
        place = top + tl.arange(0, ROWS)
        real = place < length
        pair = tl.load(lists + job.to(tl.int64) * pairs + place, real, other=0)
        tokens = x + (pair // K).to(tl.int64) * X_STRIDE
        y = gated_product(tokens, real, data, scale, depth, left, width, limit, KIND, COLS, STEP, RAGGED)
        store(hidden + pair.to(tl.int64)[:, None] * width + channel, y, real[:, None] & (channel < width))


@triton.jit(do_not_specialize=["pairs"])
def _experts_down(
    hidden: tl.tensor, pairs: tl.tensor, lists: tl.tensor, jobs: tl.tensor,
    data: tl.tensor, scale: tl.tensor, depth: tl.tensor, data_stride: tl.tensor, scale_stride: tl.tensor,
    results: tl.tensor, width: tl.tensor,
    KIND: tl.constexpr, ROWS: tl.constexpr, COLS: tl.constexpr, STEP: tl.constexpr, RAGGED: tl.constexpr,
) -> None:  # fmt: skip
    job, line = tl.program_id(2), tl.program_id(0) * COLS + tl.arange(0, COLS)
    expert, length = tl.load(jobs + 2 * job), tl.load(jobs + 2 * job + 1)
    data += expert.to(tl.int64) * data_stride
    if scale is not None:
        scale += expert.to(tl.int64) * scale_stride
    for top in range(tl.program_id(1) * ROWS, length, tl.num_programs(1) * ROWS):
        place = top + tl.arange(0, ROWS)
        real = place < length
        pair = tl.load(lists + job.to(tl.int64) * pairs + place, real, other=0).to(tl.int64)
        y = product(hidden + pair * depth, real, data, scale, depth, tl.minimum(line, width - 1), KIND, STEP, RAGGED)
        store(results + pair[:, None] * width + line[None, :], y, real[:, None] & (line < width)[None, :])


@triton.jit(do_not_specialize=["count", "experts", "stride", "weights", "weights_stride", "first", "own"])
def _experts_sum(
    results: tl.tensor, count: tl.tensor, experts: tl.tensor, stride: tl.tensor, weights: tl.tensor,
    weights_stride: tl.tensor, first: tl.tensor, own: tl.tensor, out: tl.tensor, width: tl.tensor,
    K: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    total = tl.full((ROWS, CHANNELS), 0, tl.float32)
    for place in tl.static_range(K):
        expert = tl.load(experts + token * stride + place, token < count, other=-1) - first
        ours = (expert >= 0) & (expert < own)
        result = load(results + (token * K + place) * width + channel, ours & (channel < width))
        total += load(weights + token * weights_stride + place, ours) * result
    store(out + token * width + channel, total, (token < count) & (channel < width))


def _stack_args(weight: Weight) -> tuple[Tensor | int | None, ...]:
    data, scale, depth = weight_args(weight)
    return data, scale, depth, data.stride(0), 0 if scale is None else scale.stride(0)


def _run_slice(x: Tensor, experts: Tensor, weights: Tensor, own: Experts, out: Tensor) -> None:
    (count, width), k, held, inner = x.shape, experts.shape[1], len(own.w2.data), own.w2.cols
    pairs = count * k
    job_count = min(pairs, held)
    lists, jobs = (x.new_empty(job_count, size, dtype=torch.int32) for size in (pairs, 2))
    hidden, results = x.new_empty(pairs, inner), x.new_empty(pairs, width)

    # In decode a launch costs more than each program's own search through the pairs.
    prefill = count > tiles.GATHERED_DECODE_ROWS
    listing = (experts, experts.stride(0), pairs, own.first, held, lists, jobs, k)
    if prefill:
        _list_jobs[(job_count,)](*listing)
    shares, tile = PREFILL_SHARES if prefill else 1, tiles.experts(x, own.w13)
    # x's stride is a constant because a packet's is a multiple of 16 bytes but not of 16 numbers, which Triton needs.
    _experts_up[triton.cdiv(2 * inner, tile.cols), shares, job_count](
        x, x.stride(0), *listing, prefill, *_stack_args(own.w13), float(own.limit), hidden, inner,
        **product_args(own.w13, tile),
    )  # fmt: skip
    tile = tiles.experts(x, own.w2)
    _experts_down[triton.cdiv(width, tile.cols), shares, job_count](
        hidden, pairs, lists, jobs, *_stack_args(own.w2), results, width, **product_args(own.w2, tile)
    )
    _experts_sum[triton.cdiv(count, SUM_ROWS), triton.cdiv(width, SUM_CHANNELS)](
        results, count, experts, experts.stride(0), weights, weights.stride(0), own.first, held, out, width,
        k, SUM_ROWS, SUM_CHANNELS,
    )  # fmt: skip


def run_experts(x: Tensor, experts: Tensor, weights: Tensor, own: Experts, out: Tensor) -> None:
    for first in range(0, len(x), SLICE_ROWS):
        rows = slice(first, first + SLICE_ROWS)
        _run_slice(x[rows], experts[rows], weights[rows], own, out[rows])
