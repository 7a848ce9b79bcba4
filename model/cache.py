"""The device memory of a rank's caches, and each layer's view of it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from dsv4.kernels.operands import CompressorState, OnlineState, OverlapState, Paged
from dsv4.kernels.rows import RowFormat, RowStore
from dsv4.model.config import ModelConfig

SWA, C4, C128 = "swa", "c4", "c128"
LEAF_OF_RATIO = {4: C4, 128: C128}
RING = 8
"""Tokens that a C4 compressor keeps: an entry pools eight."""


@dataclass(frozen=True)
class CacheSpec:
    """How rows are stored. `strides` has the tokens per block of each leaf that the model has."""

    unified: bool
    kv: RowFormat
    index: RowFormat
    strides: Mapping[str, int]

    def block_bytes(self, config: ModelConfig) -> dict[str, int]:
        """The size of one block of each leaf, over all layers."""
        kv, index = (form.value_bytes + form.scale_bytes for form in (self.kv, self.index))
        layers, c4, c128 = len(config.compress_ratios), *map(config.compress_ratios.count, (4, 128))
        resume = c4 * 4 * 2 * (self.kv.dim + self.index.dim) * 4
        per_128 = {SWA: layers * 128 * kv, C4: c4 * 32 * (kv + index), C128: c128 * kv}
        return {leaf: per_128[leaf] * stride // 128 + resume * (leaf == SWA) for leaf, stride in self.strides.items()}

    def slot_bytes(self, config: ModelConfig) -> int:
        """The size of one sequence's running compressor states."""
        c4, c128 = map(config.compress_ratios.count, (4, 128))
        return 4 * (c4 * RING * 4 * (self.kv.dim + self.index.dim) + c128 * 3 * self.kv.dim)


@dataclass(frozen=True)
class Destination:
    """Where one compressor's entries go, and the state that it carries between steps."""

    rows: Paged
    state: CompressorState
    hadamard: bool = False


@dataclass(frozen=True)
class LayerCache:
    window: Paged
    history: Destination | None = None
    index: Destination | None = None


class ModelCache:
    """Uninitialised memory: nothing is read that the same sequence, or one with the same prefix, did not write."""

    def __init__(
        self,
        config: ModelConfig,
        spec: CacheSpec,
        blocks: Mapping[str, int],
        slots: int,
        max_len: int,
        device: torch.device,
    ) -> None:
        self.spec, self.blocks, self.slots, self.device = spec, blocks, slots, device
        width = -(-max_len // min(spec.strides.values()))
        self.tables = torch.zeros(len(spec.strides), slots, width, dtype=torch.int32, device=device)
        """Block tables [leaf, slot, index], the leaves in the order of `spec.strides`."""
        self.layers = [self._layer(ratio) for ratio in config.compress_ratios]

    def _layer(self, ratio: int) -> LayerCache:
        """Choose the layer's destinations. This is the only place that knows of layouts."""
        spec, window_rows = self.spec, self._rows(SWA, 1)
        if not ratio:
            return LayerCache(self._paged(self._store(window_rows, spec.kv), SWA, 1))
        leaf = LEAF_OF_RATIO[ratio]
        rows = self._rows(leaf, ratio)
        if spec.unified:
            store = self._store(window_rows + rows, spec.kv)
            window, history = self._paged(store, SWA, 1), self._paged(store, leaf, ratio, base=window_rows)
        else:
            window = self._paged(self._store(window_rows, spec.kv), SWA, 1)
            history = self._paged(self._store(rows, spec.kv), leaf, ratio)
        if ratio == 128:
            return LayerCache(window, Destination(history, OnlineState(self._floats(self.slots, 3, spec.kv.dim))))
        keys = self._paged(self._store(rows, spec.index), leaf, ratio)
        # The Hadamard transform only spreads outliers before rounding; it leaves exact scores as they are.
        index = Destination(keys, self._overlap(spec.index.dim, window), hadamard=spec.index.name != "float32")
        return LayerCache(window, Destination(history, self._overlap(spec.kv.dim, window)), index)

    def _rows(self, leaf: str, ratio: int) -> int:
        return self.blocks[leaf] * self.spec.strides[leaf] // ratio

    def _store(self, rows: int, row_format: RowFormat) -> RowStore:
        return RowStore.allocate(rows, row_format, self.device)

    def _paged(self, store: RowStore, leaf: str, ratio: int, base: int = 0) -> Paged:
        return Paged(store, self.tables[list(self.spec.strides).index(leaf)], self.spec.strides[leaf], ratio, base)

    def _floats(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.float32, device=self.device)

    def _overlap(self, dim: int, window: Paged) -> OverlapState:
        return OverlapState(
            self._floats(self.slots, RING, 2, 2 * dim), self._floats(self.blocks[SWA], 4, 2, dim), window
        )
