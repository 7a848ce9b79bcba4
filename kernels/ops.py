"""The op interface: what each op computes, and the tensors that it returns.

A back end is a module with one function per op, which fills the outputs allocated here. T is the
number of rows. Activations have one dtype throughout; arithmetic and sums are in float32.
A `rotation` is float32 [T, R]: the cosines, then the sines, that turn each row's last R channels in adjacent pairs.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from dsv4.kernels.operands import Batch, CompressorState, Experts, Mixer, Norm, Paged, Weight
from dsv4.kernels.rows import RowFormat

SCORE_BYTES = 256 << 20
"""The most that the indexer's scores take at once, whatever the context's length."""

Launcher = Callable[..., None]


def _call(function: Callable[..., object], *args: Any) -> None:
    function(*args)


class Kernels:
    """The ops, on one back end."""

    def __init__(self, backend: ModuleType) -> None:
        self.backend = backend
        self.launch: Launcher = _call
        """Runs `function(*args)`, which works in place. All work of a forward pass goes through here."""

    @classmethod
    def for_device(cls, device: torch.device) -> Kernels:
        return cls(import_module("dsv4.kernels.gpu" if device.type == "cuda" else "dsv4.kernels.twin"))

    @contextmanager
    def launching_with(self, launcher: Launcher) -> Iterator[None]:
        previous, self.launch = self.launch, launcher
        try:
            yield
        finally:
            self.launch = previous

    def _run(self, op: Callable[..., None], rows: Sized, *args: Any) -> None:
        if len(rows):  # an idle rank's eager step has none
            self.launch(op, rows, *args)

    # Dense layers

    def linear(self, x: Tensor, weight: Weight, add: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        """x [T, G * K] times weight [N, K], transposed, plus `add` [T, N].

        With G > 1 groups, the g-th N / G rows of the weight see only the g-th K columns of x.
        """
        out = x.new_empty(len(x), weight.rows, dtype=dtype or x.dtype)
        self._run(self.backend.linear, x, weight, add, out)
        return out

    def rms_norm(self, x: Tensor, norm: Norm) -> Tensor:
        out = torch.empty_like(x)
        self._run(self.backend.rms_norm, x, norm, out)
        return out

    def swiglu(self, gate: Tensor, up: Tensor, limit: float) -> Tensor:
        """silu(min(gate, limit)) * clamp(up, ±limit)."""
        out = torch.empty_like(gate)
        self._run(self.backend.swiglu, gate, up, limit, out)
        return out

    # Hyper-connections

    def hc_pre(self, streams: Tensor, mixer: Mixer, norm: Norm) -> tuple[Tensor, Tensor, Tensor]:
        """From streams [T, S, D]: a sublayer's normalised input [T, D], float32 post [T, S] and comb [T, S, S]."""
        rows, count, dim = streams.shape
        out = streams.new_empty(rows, dim)
        post = streams.new_empty(rows, count, dtype=torch.float32)
        comb = streams.new_empty(rows, count, count, dtype=torch.float32)
        self._run(self.backend.hc_pre, streams, mixer, norm, out, post, comb)
        return out, post, comb

    def hc_post(self, streams: Tensor, y: Tensor, post: Tensor, comb: Tensor) -> Tensor:
        """New streams: the j-th is post_j * y + Σ_i comb_ij * streams_i."""
        out = torch.empty_like(streams)
        self._run(self.backend.hc_post, streams, y, post, comb, out)
        return out

    def hc_head(self, streams: Tensor, mixer: Mixer, norm: Norm) -> Tensor:
        """The streams merged and normalised, [T, D]."""
        out = streams.new_empty(len(streams), streams.shape[2])
        self._run(self.backend.hc_head, streams, mixer, norm, out)
        return out

    # Attention

    def norm_rotate(self, q: Tensor, eps: float, rotation: Tensor) -> None:
        """RMS-normalise each head of q [T, H, dim] without a weight and rotate it, in place."""
        self._run(self.backend.norm_rotate, q, eps, rotation)

    def norm_rotate_store(self, kv: Tensor, norm: Norm, rotation: Tensor, batch: Batch, window: Paged) -> None:
        """Normalise and rotate kv [T, dim], and store each row at its position."""
        self._run(self.backend.norm_rotate_store, kv, norm, rotation, batch, window)

    def attention(
        self,
        q: Tensor,
        sink: Tensor,
        rotation: Tensor,
        batch: Batch,
        window: Paged,
        span: int,
        history: Paged | None,
        picks: Tensor | None,
    ) -> Tensor:
        """Attend from q [T, H, dim] and rotate the result back.

        One softmax covers float32 `sink` [H], the last `span` window rows up to the row's own, and
        the history entries in `picks` [T, k], or without picks all that the row can see.
        A stored row is both key and value. Pad rows give zeros.
        """
        out = torch.empty_like(q)
        self._run(self.backend.attention, q, sink, rotation, batch, window, span, history, picks, out)
        return out

    # Compressor

    def compress_store(
        self,
        values: Tensor,
        scores: Tensor,
        ape: Tensor,
        norm: Norm,
        rotation: Tensor,
        batch: Batch,
        state: CompressorState,
        destination: Paged,
        hadamard: bool,
    ) -> None:
        """Pool, normalise, rotate, quantise and store the entry of every row that closes a group.

        `values` and `scores` are float32 [T, W] and `ape` is [ratio, W], where W is 2 * dim for C4 and dim
        for C128. Tokens before this step come from `state`, which is only read. A closing row's `rotation`
        is that of its group's first position. With `hadamard`, that transform follows the rotation.
        """
        op = self.backend.compress_store
        self._run(op, values, scores, ape, norm, rotation, batch, state, destination, hadamard)

    def advance_state(self, values: Tensor, scores: Tensor, ape: Tensor, batch: Batch, state: CompressorState) -> None:
        """Take this step's rows into the compressor's state. It follows `compress_store`."""
        self._run(self.backend.advance_state, values, scores, ape, batch, state)

    # Indexer

    def index_query(self, q: Tensor, rotation: Tensor, keys: RowFormat, hadamard: bool) -> None:
        """Rotate q [T, H, dim] in place, then transform it like the keys. With FP4 keys it is rounded to FP4."""
        self._run(self.backend.index_query, q, rotation, keys, hadamard)

    def select(self, q: Tensor, weights: Tensor, batch: Batch, keys: Paged, count: int, longest: int) -> Tensor:
        """Each row's best `count` visible entries, as int32 [T, count]: ascending, then PAD.

        An entry's score is Σ_h weights_h * ReLU(q_h · key), for float32 `weights` [T, H]. The lower entry
        wins a tie. No sequence is longer than `longest`. Rows go in slices, which bounds the scores' memory.
        """
        picks = q.new_empty(len(q), count, dtype=torch.int32)
        width = -(-max(longest // keys.ratio, 1) // 64) * 64
        height = max(SCORE_BYTES // (4 * width), 1)
        scores = q.new_empty(min(height, len(q)), width, dtype=torch.float32)
        for first in range(0, len(q), height):
            rows = slice(first, first + height)
            part = batch[rows]
            # Both stop at a row's (position + 1) // ratio entries. Scores past them are arbitrary.
            self._run(self.backend.index_scores, q[rows], weights[rows], part, keys, scores[: len(part)])
            self._run(self.backend.top_k, scores[: len(part)], part, keys.ratio, picks[rows])
        return picks

    # Mixture of experts

    def lookup_experts(self, ids: Tensor, table: Tensor) -> Tensor:
        """Hash routing: rows `ids` [T] of `table` [vocabulary, k], all int32. A PAD ID gives PADs."""
        out = ids.new_empty(len(ids), table.shape[1])
        self._run(self.backend.lookup_experts, ids, table, out)
        return out

    def choose_experts(self, logits: Tensor, bias: Tensor, batch: Batch, count: int) -> Tensor:
        """The best `count` of sqrt(softplus(logits)) + bias, as int32, best and then lowest first; PAD for pad rows."""
        out = logits.new_empty(len(logits), count, dtype=torch.int32)
        self._run(self.backend.choose_experts, logits, bias, batch, out)
        return out

    def weigh_experts(self, logits: Tensor, experts: Tensor, scale: float) -> Tensor:
        """The chosen experts' unbiased scores, normalised to sum to `scale`, as float32; 0 for PAD."""
        out = torch.empty_like(experts, dtype=torch.float32)
        self._run(self.backend.weigh_experts, logits, experts, scale, out)
        return out

    def run_experts(self, x: Tensor, experts: Tensor, weights: Tensor, own: Experts) -> Tensor:
        """The weighted sum, for each row of x [T, D], of those of its `experts` [T, k] that are `own`."""
        out = torch.empty_like(x)
        self._run(self.backend.run_experts, x, experts, weights, own, out)
        return out
