"""Presence, frequency and repetition penalties, from counts that stay on the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dsv4.worker.messages import Request
from dsv4.worker.transfer import to_device

NEUTRAL = (0, 0, 1)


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

    def apply(self, logits: Tensor, slots: np.ndarray) -> Tensor:
        if not len(rows := self._rows(slots)):
            return logits
        at, own = to_device(np.stack([rows, slots[rows]]), self._device)
        presence, frequency, repetition = to_device(self._settings[slots[rows]], self._device)[:, :, None].unbind(1)
        scores, marks = logits[at], self._marks[own]
        scores = torch.where(marks > 0, torch.where(scores > 0, scores / repetition, scores * repetition), scores)
        return logits.index_copy(0, at, scores - frequency * (marks >> 1) - presence * (marks > 1))

    def count(self, tokens: Tensor, slots: np.ndarray) -> None:
        if len(rows := self._rows(slots)):
            at, own = to_device(np.stack([rows, slots[rows]]), self._device)
            self._marks[own, tokens[at]] += 2

    def _rows(self, slots: np.ndarray) -> np.ndarray:
        return np.flatnonzero((self._settings[slots] != NEUTRAL).any(1))
