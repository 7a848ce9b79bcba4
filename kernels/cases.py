"""Seeded operands for every op, to hold any back end to the twin or to time it.

    setting = Setting(FLASH, NATIVE, decoding(16, 4096))
    found = CASES["attention_picked"](Operands(setting, "cuda")).run(gpu)
    wanted = CASES["attention_picked"](Operands(setting, "cpu")).run(twin)
    assert not differences(found, wanted)

Memory that an op must not use holds NaN, and table entries that it must not follow point far outside the store.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsv4.kernels.operands import (
    FP4_GROUP,
    FP8_BLOCK,
    PAD,
    Batch,
    Experts,
    Mixer,
    Norm,
    OnlineState,
    OverlapState,
    Paged,
    Residual,
    Routed,
    Weight,
)
from dsv4.kernels.rows import PAGE_ROWS, RowFormat, RowStore
from dsv4.kernels.twin.quant import read_rows, write_rows

DIM, INDEX_DIM, ROTATED, SPAN, STREAMS, CHOSEN, RING = 512, 128, 64, 128, 4, 6, 8
WINDOW_STRIDE, HISTORY_STRIDE, BASE, NOT_HELD = 128, 256, 37, 1 << 30
FLOAT32_ERROR, BFLOAT16_STEP = 1e-5, 2.0**-7
ROW_STEPS = {"float32": 0.0, "bf16": BFLOAT16_STEP, "kv_fp8": 1 / 8, "index_fp8": 1 / 8, "index_fp4": 1 / 2}


@dataclass(frozen=True)
class Shapes:
    hidden: int
    heads: int
    groups: int
    q_rank: int
    o_rank: int
    experts: int
    inner: int
    index_heads: int
    picks: int
    vocabulary: int


FLASH = Shapes(4096, 64, 8, 1024, 1024, 256, 2048, 64, 512, 129280)
PRO = Shapes(7168, 128, 16, 1536, 1024, 384, 3072, 64, 1024, 129280)


@dataclass(frozen=True)
class Precision:
    """Weights are "float32", "bf16", "fp8" or "fp4"; rows have a `RowFormat`'s name."""

    activations: torch.dtype
    dense: str
    matrices: str
    experts: str
    kv: str
    index: str


NATIVE = Precision(torch.bfloat16, "bf16", "fp8", "fp4", "kv_fp8", "index_fp4")
EXACT = Precision(torch.float32, "float32", "float32", "float32", "float32", "float32")


@dataclass(frozen=True)
class Chunk:
    """A sequence's positions in the step."""

    start: int
    end: int
    window_from: int = 0
    store_from: int = 0


def decoding(sequences: int, length: int) -> tuple[Chunk, ...]:
    return tuple(Chunk(length - 1 - index, length - index) for index in range(sequences))


@dataclass(frozen=True)
class Setting:
    shapes: Shapes
    precision: Precision
    chunks: tuple[Chunk | None, ...]  # None is a pad row
    ranks: int = 8  # the experts are one rank's share, and see every rank's rows


@dataclass(frozen=True)
class Output:
    """Values, with the error that they may have: `noise` times their row's largest, plus their dtype's rounding.

    A float32 error can tip a quantised value, so one in a thousand may be off by `step` times that largest.
    """

    values: Tensor
    noise: float = FLOAT32_ERROR
    step: float = 0.0


def differences(found: dict[str, Output], wanted: dict[str, Output]) -> list[str]:
    """What is wrong with `found`, in words. NaN marks unused memory, and must be in the same places."""
    faults = []
    for name, output in wanted.items():
        ours, theirs = found[name].values.to(output.values.device).double(), output.values.double()
        if not torch.equal(ours.isnan(), theirs.isnan()):
            faults.append(f"{name}: NaN differs in {int((ours.isnan() != theirs.isnan()).sum())} places")
            continue
        error, size = (ours - theirs).nan_to_num().abs(), theirs.nan_to_num().abs()
        peak, rounding = size.amax(-1, keepdim=True), BFLOAT16_STEP * (output.values.dtype == torch.bfloat16)
        allowed = output.noise * peak + rounding * size
        wrong = int((error > allowed).sum())
        if wrong > -(-int((size > 0).sum()) // 1000) or (error > allowed + output.step * peak).any():
            faults.append(f"{name}: {wrong} values are off, by up to {float((error / peak).nan_to_num().max()):.2g}")
    return faults


@dataclass(frozen=True)
class Case:
    """One call of an op. `flops` and `bytes` are the least that it must compute and move."""

    op: str
    args: tuple[Any, ...]
    outputs: Callable[[], dict[str, Output]]
    flops: int
    bytes: int

    def launch(self, backend: ModuleType) -> None:
        getattr(backend, self.op)(*self.args)

    def run(self, backend: ModuleType) -> dict[str, Output]:
        """Some ops change their operands, so compare only a case's first run."""
        self.launch(backend)
        return self.outputs()


class Operands:
    """Makes one case's operands: the same numbers on every device, and on "meta" only the shapes."""

    def __init__(self, setting: Setting, device: torch.device | str, portable: bool = True) -> None:
        """Unless `portable`, the device draws the large tensors itself: faster, but with numbers of its own."""
        self.setting, self.shapes, self.precision = setting, setting.shapes, setting.precision
        self.device, self.dtype = torch.device(device), setting.precision.activations
        self.host = torch.device("meta" if self.device.type == "meta" else "cpu")
        self.generator = torch.Generator().manual_seed(0)
        self.source = self.host if portable else self.device
        self.draws = self.generator if self.source == self.host else torch.Generator(self.source).manual_seed(0)
        # Slots run against the rows' order, and slot 0 is nobody's.
        self.slots = len(setting.chunks) + 1
        self.sequences = {self.slots - 1 - index: chunk for index, chunk in enumerate(setting.chunks) if chunk}
        lines = []
        for index, chunk in enumerate(setting.chunks):
            if chunk is None:
                lines.append((PAD, 0, 0, 0, 0, 0))
            else:
                rest = (chunk.start, chunk.end, chunk.window_from, chunk.store_from)
                lines += [(self.slots - 1 - index, position, *rest) for position in range(chunk.start, chunk.end)]
        columns = torch.tensor(lines, dtype=torch.int32).T.contiguous()
        self.rows, self.real, self.position = len(lines), columns[0] != PAD, columns[1].long()
        self.last = columns[1] + 1 == columns[3]
        slot, position, start, end, window_from, store_from = columns.to(self.device)
        decode = all(chunk.end - chunk.start == 1 for chunk in self.sequences.values())
        self.batch = Batch(slot, position, start, end, window_from, store_from, decode)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self.draws, device=self.source) * scale).to(self.device, dtype)

    def integers(self, low: int, high: int, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.randint(low, high, shape, generator=self.draws, dtype=dtype, device=self.source).to(self.device)

    def unused(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        dtype = dtype or self.dtype
        return torch.full(shape, torch.nan if dtype.is_floating_point else NOT_HELD, dtype=dtype, device=self.device)

    def strided(self, *shape: int, dtype: torch.dtype) -> Tensor:
        width = torch.Size(shape).numel()
        return self.normal(self.rows, 16 + width, dtype=dtype)[:, 16:].unflatten(1, shape)

    def norm(self, width: int) -> Norm:
        return Norm(1 + self.normal(width, scale=0.2), 1e-6)

    def rotation(self) -> Tensor:
        angles = torch.randn(self.rows, ROTATED // 2, generator=self.generator) * 3
        return torch.cat([angles.cos(), angles.sin()], 1).to(self.device)

    def weight(self, kind: str, *shape: int) -> Weight:
        """Its products with normal inputs have a deviation of 1 to 3."""
        *stack, rows, cols = shape
        if kind == "fp4":
            usual = 127 - cols.bit_length() // 2 - 1
            exponents = self.integers(usual - 1, usual + 2, *stack, rows, cols // FP4_GROUP, dtype=torch.uint8)
            return Weight(self.integers(0, 256, *stack, rows, cols // 2, dtype=torch.uint8), exponents)
        if kind == "fp8":
            codes = self.integers(0, 254, *shape, dtype=torch.uint8)
            scale = self.integers(500, 2000, *stack, -(-rows // FP8_BLOCK), -(-cols // FP8_BLOCK)) * (1e-5 / cols**0.5)
            return Weight((codes + (codes >= 0x7F)).view(torch.float8_e4m3fn), scale)  # all but the two NaNs
        return Weight(self.normal(*shape, dtype=torch.bfloat16 if kind == "bf16" else torch.float32, scale=cols**-0.5))

    def paged(self, form: RowFormat, ratio: int, held: Callable[[Chunk], range], fill: bool) -> Paged:
        """A store with shuffled blocks for each sequence's `held` rows, and with `fill` random numbers in these."""
        stride = WINDOW_STRIDE if ratio == 1 else HISTORY_STRIDE
        rows = {slot: torch.arange(len(held(chunk))) + held(chunk).start for slot, chunk in self.sequences.items()}
        blocks = {slot: (own // (stride // ratio)).unique_consecutive() for slot, own in rows.items()}
        total = sum(map(len, blocks.values())) + 2
        table = torch.full((self.slots, int(self.position.max()) // stride + 2), NOT_HELD, dtype=torch.int32)
        store = RowStore.allocate(BASE + total * stride // ratio, form, self.host)
        store.data.fill_(0xFF)
        paged, free = Paged(store, table, stride, ratio, BASE), torch.randperm(total, generator=self.generator).int()
        for slot, own in blocks.items():
            table[slot, own], free = free[: len(own)], free[len(own) :]
            if fill and len(own) and self.host.type == "cpu":
                values = torch.randn(len(rows[slot]), form.dim, generator=self.generator)
                values *= torch.rand(len(values), form.dim // 32, generator=self.generator).repeat_interleave(32, 1) * 2
                write_rows(store, paged.locate(slot, rows[slot]), values)
        return replace(paged, store=RowStore(store.data.to(self.device), form), table=table.to(self.device))

    def visible(self, ratio: int) -> Tensor:
        return (self.position + 1) // ratio * self.real

    def scores_width(self) -> int:
        return int(self.visible(4).max()) // 64 * 64 + 64


def _size(*parts: Tensor | Weight | None) -> int:
    tensors = (each for part in parts for each in ((part.data, part.scale) if isinstance(part, Weight) else (part,)))
    return sum(each.numel() * each.element_size() for each in tensors if each is not None)


def _row_bytes(form: RowFormat) -> int:
    return form.value_bytes + form.scale_bytes


def _stored(paged: Paged) -> Output:
    """Every row of the store, so that a stray write shows."""
    store = RowStore(paged.store.data.cpu(), paged.store.format)
    return Output(read_rows(store, torch.arange(len(store.data) * PAGE_ROWS)), step=ROW_STEPS[store.format.name])


def _rounded_inside(out: Tensor) -> Output:
    """For an op whose intermediate values have the activations' dtype."""
    return Output(out, BFLOAT16_STEP if out.dtype == torch.bfloat16 else FLOAT32_ERROR)


def _linear(name: str, make: Operands) -> Case:
    s, quantised, dense = make.shapes, make.precision.matrices, make.precision.dense
    kind, rows, cols = {
        "wq_a_kv": (quantised, s.q_rank + DIM, s.hidden),
        "history": (dense, 4 * DIM + 4 * INDEX_DIM + s.index_heads, s.hidden),
        "wq_b": (quantised, s.heads * DIM + s.index_heads * INDEX_DIM, s.q_rank),
        "wo_a": (quantised, s.groups * s.o_rank, s.heads * DIM // s.groups),
        "wo_b": (quantised, s.hidden, s.groups * s.o_rank),
        "gate": (dense, s.experts, s.hidden),
        "shared_w2": (quantised, s.hidden, s.inner),
        "head": (dense, s.vocabulary, s.hidden),
    }[name]
    x = make.normal(make.rows, cols * (s.groups if name == "wo_a" else 1), dtype=make.dtype)
    weight = make.weight(kind, rows, cols)
    add = make.normal(make.rows, rows, dtype=make.dtype) if name == "shared_w2" else None
    out = make.unused(make.rows, rows, dtype=torch.float32 if name in ("history", "gate", "head") else None)
    args = (x, weight, add, out)
    return Case("linear", args, lambda: {"out": Output(out)}, 2 * make.rows * rows * cols, _size(*args))


def _gated_linear(make: Operands) -> Case:
    s = make.shapes
    x, out = make.normal(make.rows, s.hidden, dtype=make.dtype), make.unused(make.rows, s.inner)
    w13 = make.weight(make.precision.matrices, 2 * s.inner, s.hidden)
    flops = 4 * x.numel() * s.inner
    return Case("gated_linear", (x, w13, 2.0, out), lambda: {"out": Output(out)}, flops, _size(x, w13, out))


def _hc_mix(head: bool, make: Operands) -> Case:
    rows, width, mixes = make.rows, make.shapes.hidden, STREAMS if head else (2 + STREAMS) * STREAMS
    # These sums are exact in any order, so all back ends round the streams alike and project the same numbers.
    streams, y = ((make.integers(-99, 100, rows, *n, width) / 32).to(make.dtype) for n in ((STREAMS,), ()))
    post, comb = (make.integers(0, 64, rows, *n, STREAMS) / 64 for n in ((), (STREAMS,)))
    fn = make.normal(mixes, STREAMS * width, scale=(STREAMS * width) ** -0.5)
    mixer = Mixer(fn, make.normal(mixes), 1 + make.normal(1 if head else 3, scale=0.3), 1e-6, 20)
    out = Residual(*(make.unused(*part.shape, dtype=part.dtype) for part in (streams, y, post, comb)))
    parts = {"streams": Output(out.streams, 0), "y": Output(out.y)}
    parts |= {} if head else {"post": Output(out.post), "comb": Output(out.comb)}
    args = (Residual(streams, y, post, comb), mixer, make.norm(width), out)
    flops = 2 * streams.numel() * (mixes + STREAMS + 3)
    return Case("hc_mix", args, lambda: parts, flops, 2 * _size(streams, y) + _size(fn))


def _norm_rotate_store(make: Operands) -> Case:
    rank, form = make.shapes.q_rank, RowFormat.named(make.precision.kv, DIM)
    x, out = make.normal(make.rows, rank + DIM, dtype=make.dtype), make.unused(make.rows, rank)
    window = make.paged(form, 1, lambda chunk: range(chunk.start, chunk.end), False)
    args = (x, make.norm(rank), make.norm(DIM), make.rotation(), make.batch, window, out)
    moved = _size(x, out) + make.rows * _row_bytes(form)
    return Case("norm_rotate_store", args, lambda: {"out": Output(out), "rows": _stored(window)}, 4 * x.numel(), moved)


def _picks(make: Operands, visible: Iterable[int]) -> Tensor:
    picks = torch.full((make.rows, make.shapes.picks), PAD, dtype=torch.int32, device=make.host)
    for row, count in enumerate(visible if make.host.type == "cpu" else ()):
        chosen = torch.randperm(count, generator=make.generator)[: picks.shape[1]]
        picks[row, : len(chosen)] = chosen.sort().values
    return picks.to(make.device)


def _attention(ratio: int, make: Operands) -> Case:
    heads, form = make.shapes.heads, RowFormat.named(make.precision.kv, DIM)
    q, out = make.strided(heads, DIM, dtype=make.dtype), make.unused(make.rows, heads, DIM)
    window = make.paged(form, 1, lambda chunk: range(max(chunk.start - SPAN + 1, chunk.window_from), chunk.end), True)
    history = make.paged(form, ratio, lambda chunk: range(chunk.end // ratio), True) if ratio else None
    picks = _picks(make, make.visible(4).tolist()) if ratio == 4 else None
    seen = make.visible(1).clamp_max(SPAN)
    if ratio:
        seen += make.visible(4).clamp_max(make.shapes.picks) if ratio == 4 else make.visible(ratio)
    args = (q, 1e-6, make.normal(heads), make.rotation(), make.batch, window, SPAN, history, picks, out)
    flops, moved = 4 * heads * DIM * int(seen.sum()), _size(q, out) + int(seen[make.last].sum()) * _row_bytes(form)
    return Case("attention", args, lambda: {"out": _rounded_inside(out)}, flops, moved)


def _overlap_state(make: Operands, form: RowFormat) -> OverlapState:
    """Only what a cache hit at the last block boundary would have left."""
    window = make.paged(form, 1, lambda chunk: range(max(chunk.start - 7, 0), chunk.end), False)
    recent = make.unused(make.slots, RING, 2, 2 * form.dim, dtype=torch.float32)
    resume = make.unused(len(window.store.data) * PAGE_ROWS // WINDOW_STRIDE, 4, 2, form.dim, dtype=torch.float32)
    for slot, chunk in make.sequences.items() if make.host.type == "cpu" else ():
        for token in range(max(chunk.start - 7, 0), chunk.start):
            raw = make.normal(2, 2 * form.dim)
            if token // WINDOW_STRIDE == chunk.start // WINDOW_STRIDE:
                recent[slot, token % RING] = raw
            if token % WINDOW_STRIDE >= WINDOW_STRIDE - 4:
                resume[int(window.table[slot, token // WINDOW_STRIDE]), token % 4] = raw[:, : form.dim]
    return OverlapState(recent, resume, window)


def _compress(ratio: int, index: bool, make: Operands) -> Case:
    form = RowFormat.named(make.precision.index, INDEX_DIM) if index else RowFormat.named(make.precision.kv, DIM)
    width = form.dim * (2 if ratio == 4 else 1)
    raw = make.strided(2, width, dtype=torch.float32)
    rows = make.paged(form, ratio, lambda c: range(max(c.start, c.store_from) // ratio, c.end // ratio), False)
    state: OverlapState | OnlineState
    if ratio == 4:
        state = _overlap_state(make, form)
        kept = {"recent": Output(state.recent, 0), "resume": Output(state.resume, 0)}
    else:
        state = OnlineState(make.normal(make.slots, 3, form.dim))
        state.running[:, 1].abs_().add_(1)
        for slot in range(make.slots):
            if slot not in make.sequences or make.sequences[slot].start % ratio == 0:
                state.running[slot] = torch.nan
        kept = {"running": Output(state.running)}
    args = (raw, make.normal(ratio, width), make.norm(form.dim), make.rotation(), make.batch, state, rows, index)
    moved = _size(raw) + make.rows // ratio * _row_bytes(form)
    return Case("compress_store", args, lambda: {"rows": _stored(rows), **kept}, 3 * raw.numel(), moved)


def _index_query(make: Operands) -> Case:
    form = RowFormat.named(make.precision.index, INDEX_DIM)
    q = make.strided(make.shapes.index_heads, INDEX_DIM, dtype=make.dtype)
    step = ROW_STEPS[form.name] if form.name == "index_fp4" else 0
    args = (q, make.rotation(), form, True)
    return Case("index_query", args, lambda: {"q": Output(q, step=step)}, 8 * q.numel(), 2 * _size(q))


def _index_scores(make: Operands) -> Case:
    heads, form = make.shapes.index_heads, RowFormat.named(make.precision.index, INDEX_DIM)
    q, weights = make.strided(heads, INDEX_DIM, dtype=make.dtype), make.strided(heads, dtype=torch.float32).abs_()
    weights[:, ::8] *= -0.25  # both signs, without a sum that cancels
    keys = make.paged(form, 4, lambda chunk: range(chunk.end // 4), True)
    out, total = make.unused(make.rows, make.scores_width(), dtype=torch.float32), int(make.visible(4).sum())

    def outputs() -> dict[str, Output]:
        return {"scores": Output(out.cpu().masked_fill(torch.arange(out.shape[1]) >= make.visible(4)[:, None], 0))}

    moved = _size(q) + 4 * total + sum(chunk.end // 4 for chunk in make.sequences.values()) * _row_bytes(form)
    return Case("index_scores", (q, weights, make.batch, keys, out), outputs, 2 * heads * INDEX_DIM * total, moved)


def _top_k(make: Operands) -> Case:
    scores, visible = make.normal(make.rows, make.scores_width()), make.visible(4)
    scores.masked_fill_(
        torch.arange(scores.shape[1], device=make.device) >= visible.to(make.device)[:, None], torch.nan
    )
    out, total = make.unused(make.rows, make.shapes.picks, dtype=torch.int32), int(visible.sum())
    return Case("top_k", (scores, make.batch, 4, out), lambda: {"picks": Output(out, 0)}, total, 4 * total + _size(out))


def _lookup_experts(make: Operands) -> Case:
    ids = make.integers(0, make.shapes.vocabulary, make.rows).masked_fill_(make.batch.slot == PAD, PAD)
    table = make.integers(0, make.shapes.experts, make.shapes.vocabulary, 3 * CHOSEN)
    out = make.unused(make.rows, 3 * CHOSEN, dtype=torch.int32)
    return Case("lookup_experts", (ids, table, out), lambda: {"experts": Output(out, 0)}, 0, 2 * _size(out))


def _route(hashed: bool, make: Operands) -> Case:
    s = make.shapes
    x, logits = make.normal(make.rows, s.hidden, dtype=make.dtype), make.normal(make.rows, s.experts, scale=8)
    choice = make.integers(0, s.experts, make.rows, 3 * CHOSEN)[:, CHOSEN:-CHOSEN] if hashed else make.normal(s.experts)
    out = Routed.empty(make.rows, x, CHOSEN)
    out.packet.fill_(0xFE)
    parts = {"x": Output(out.x, 0), "weights": Output(out.weights), "experts": Output(out.experts, 0)}
    args = (x, logits, choice, make.batch, 1.5, out)
    return Case("route", args, lambda: parts, 8 * logits.numel(), _size(x, logits, out.packet))


def _run_experts(make: Operands) -> Case:
    s, ranks, kind = make.shapes, make.setting.ranks, make.precision.experts
    rows, held = make.rows * ranks, s.experts // ranks
    x, out = make.normal(rows, s.hidden, dtype=make.dtype), make.unused(rows, s.hidden)
    # A row may name an expert twice, as a hash table may.
    chosen = torch.randint(s.experts, (rows, CHOSEN), generator=make.generator)
    chosen[~make.real.repeat(ranks)] = PAD
    routed = Routed.empty(rows, x, CHOSEN)
    routed.x.copy_(x)
    routed.experts.copy_(chosen)
    routed.weights.copy_(make.normal(rows, CHOSEN).abs())
    w13, w2 = make.weight(kind, held, 2 * s.inner, s.hidden), make.weight(kind, held, s.hidden, s.inner)
    own = Experts(w13, w2, ranks // 2 * held, 2.0)
    ours = chosen[(chosen >= own.first) & (chosen < own.first + held)]
    flops, moved = 6 * len(ours) * s.hidden * s.inner, _size(x, out) + len(ours.unique()) * _size(w13[0], w2[0])
    args = (routed.x, routed.experts, routed.weights, own, out)
    return Case("run_experts", args, lambda: {"out": _rounded_inside(out)}, flops, moved)


_MATRICES = ("wq_a_kv", "history", "wq_b", "wo_a", "wo_b", "gate", "shared_w2", "head")
CASES: dict[str, Callable[[Operands], Case]] = {
    **{f"linear_{name}": partial(_linear, name) for name in _MATRICES},
    "gated_linear": _gated_linear,
    "hc_mix": partial(_hc_mix, False),
    "hc_mix_head": partial(_hc_mix, True),
    "norm_rotate_store": _norm_rotate_store,
    "attention_window": partial(_attention, 0),
    "attention_picked": partial(_attention, 4),
    "attention_whole": partial(_attention, 128),
    "compress_c4": partial(_compress, 4, False),
    "compress_c128": partial(_compress, 128, False),
    "compress_index": partial(_compress, 4, True),
    "index_query": _index_query,
    "index_scores": _index_scores,
    "top_k": _top_k,
    "lookup_experts": _lookup_experts,
    "route_scored": partial(_route, False),
    "route_hashed": partial(_route, True),
    "run_experts": _run_experts,
}
