"""Presence, frequency and repetition penalties, from counts that stay on the device."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsv4.worker.messages import Request
from dsv4.worker.transfer import to_device

NEUTRAL = (0, 0, 1)


class Drafts(NamedTuple):
    """For each row of logits: the token that it was computed from, and which of its sequence's drafts that is."""

    ids: Tensor
    depths: np.ndarray  # 0 for a token that is sure; a sequence's rows are adjacent and in order


class Penalties:
    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self._device, self._settings = device, np.full((slots, 3), NEUTRAL, np.float32)
        # Twice a token's count in the output, plus one if the prompt has it. A slot is cleared when it is assigned.
        self._marks = torch.empty(slots, vocab_size, dtype=torch.int32, device=device)

    def assign(self, slot: int, request: Request, generated: Sequence[int]) -> None:
        self._settings[slot] = request.presence_penalty, request.frequency_penalty, request.repetition_penalty
        if (self._settings[slot] != NEUTRAL).any():
            marks = 2 * np.bincount(np.asarray(generated, np.int64), minlength=self._marks.shape[1]).astype(np.int32)
            marks[np.asarray(request.prompt)] |= 1
            self._marks[slot] = to_device(marks, self._device)

    def apply(self, logits: Tensor, slots: np.ndarray, drafts: Drafts | None = None) -> Tensor:
        if not len(rows := self._rows(slots)):
            return logits
        at, own = to_device(np.stack([rows, slots[rows]]), self._device)
        presence, frequency, repetition = to_device(self._settings[slots[rows]], self._device)[:, :, None].unbind(1)
        scores, marks = logits[at], self._marks[own]
        if drafts:  # a row also counts the drafts that lead up to it
            back = np.arange(drafts.depths[rows].max())
            leading = to_device(back < drafts.depths[rows, None], self._device)
            marks.scatter_add_(1, drafts.ids[to_device(rows[:, None] - back, self._device)].long(), 2 * leading.int())
        scores = torch.where(marks > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        return logits.index_copy(0, at, scores - frequency * (marks >> 1) - presence * (marks > 1))

    def count(self, tokens: Tensor | np.ndarray, slots: np.ndarray) -> None:
        """A negative token stands for none."""
        if len(rows := self._rows(slots)):
            at, own = to_device(np.stack([rows, slots[rows]]), self._device)
            taken = (tokens if isinstance(tokens, Tensor) else to_device(tokens, self._device))[at]
            places = own * self._marks.shape[1] + taken.clamp_min(0)
            self._marks.view(-1).index_add_(0, places, 2 * (taken >= 0).int())

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        return np.flatnonzero((self._settings[slots] != NEUTRAL).any(1))
