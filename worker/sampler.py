"""Sampling and log-probabilities, on the device."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsv4.worker.guide import Masks
from dsv4.worker.messages import Logprob, Request
from dsv4.worker.penalties import Drafts, Penalties
from dsv4.worker.transfer import to_device, to_host

FAILED = -1
"""In place of a token, where the logits allow none."""
REJECTED = -2
"""In place of a token, after a draft that was not the one sampled."""
GREEDY_BELOW = 1e-5


class Scores(NamedTuple):
    """Log-probabilities of some rows, on their way to the host."""

    values: Tensor
    top_tokens: Tensor
    top_values: Tensor

    @classmethod
    def of(cls, logits: Tensor, tokens: Tensor, top: int) -> "Scores":
        logprobs = logits.log_softmax(1)
        best = logprobs.topk(min(top, logits.shape[1]))
        return cls(*map(to_host, (logprobs.gather(1, tokens.long()[:, None])[:, 0], best.indices, best.values)))

    def read(self) -> list[Logprob]:
        return list(map(Logprob, self.values.tolist(), self.top_tokens.tolist(), self.top_values.tolist()))


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's finaliser on int32, whose products wrap; the masks make the shifts logical."""
    x = (x ^ (x >> 16 & 0xFFFF)) * -0x7A143595
    x = (x ^ (x >> 13 & 0x7FFFF)) * -0x3D4D51CB
    return x ^ (x >> 16 & 0xFFFF)


def gumbel_noise(keys: Tensor, positions: Tensor, vocab_size: int) -> Tensor:
    """Noise [B, vocabulary] that depends only on each row's int32 key [B, 2] and position [B], on any device."""
    first = _scramble(keys[:, 0] ^ _scramble(positions))[:, None]
    second = _scramble(keys[:, 1] + positions)[:, None]
    tokens = _scramble(torch.arange(vocab_size, dtype=torch.int32, device=keys.device))
    bits = _scramble(_scramble(tokens + first) ^ second) & 0x7FFFFFFF
    # Small draws win, and float32 is finest there.
    uniform = bits.float().add_(0.5).mul_(2.0**-31).clamp_max_(1 - 2.0**-24)
    return uniform.neg_().log1p_().neg_().log_().neg_()


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """Keep the best `top_k`, and of those the fewest that hold `top_p` of their probability."""
    ordered, order = logits.sort(descending=True, stable=True)
    rank = torch.arange(logits.shape[1], device=logits.device)
    probabilities = ordered.masked_fill_(rank >= top_k, -torch.inf).softmax(1)
    beyond = (probabilities.cumsum(1).sub_(probabilities) >= top_p) & (top_p < 1) & (rank > 0)
    return torch.empty_like(logits).scatter_(1, order, ordered.masked_fill_(beyond, -torch.inf))


class Sampler:
    """Holds each slot's settings, so that a step only has to index them."""

    def __init__(self, slots: int, vocab_size: int, device: torch.device, eos: Sequence[int] = ()) -> None:
        self._vocab_size, self._device, self._eos = vocab_size, device, eos
        self._settings = np.zeros((slots, 4), np.float32)  # temperature, top-k, top-p, min-p
        self._penalties = Penalties(slots, vocab_size, device)
        self._stops: dict[int, tuple[np.ndarray, np.ndarray]] = {}  # biases that hold before a position
        self._may_stop = np.zeros(slots, np.int64)
        self._keys = np.zeros((slots, 2), np.int32)
        self._top = np.full(slots, -1)
        self._biases: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def assign(self, slot: int, request: Request, generated: Sequence[int] = ()) -> None:
        temperature = 0 if request.temperature < GREEDY_BELOW else min(request.temperature, 1e30)
        top_k = min(request.top_k or self._vocab_size, self._vocab_size)
        self._settings[slot] = temperature, top_k, request.top_p, request.min_p
        self._penalties.assign(slot, request, generated)
        self._may_stop[slot] = request.min_tokens and len(request.prompt) + request.min_tokens
        stops = np.array([*request.stop_token_ids, *(() if request.ignore_eos else self._eos)], np.int64)
        self._stops[slot] = stops, np.full(len(stops), -np.inf, np.float32)
        self._keys[slot] = np.frombuffer(hashlib.sha256(str(request.seed).encode()).digest()[:8], "<i4")
        self._top[slot] = -1 if request.logprobs is None else request.logprobs
        self._biases.pop(slot, None)
        if request.logit_bias:
            tokens, biases = zip(*request.logit_bias, strict=True)
            self._biases[slot] = np.array(tokens, np.int64), np.array(biases, np.float32)

    def sample(
        self,
        logits: Tensor,
        slots: np.ndarray,
        positions: np.ndarray,
        masks: Masks | None = None,
        drafts: Drafts | None = None,
    ) -> tuple[Tensor, Scores | None]:
        """An int32 token or FAILED for each row, and their log-probabilities if any row wants them.

        With `drafts`, the tokens count only once they have been through `accept`.
        """
        scores = self._penalties.apply(self._biased(logits, slots, positions), slots, drafts)
        settings = self._settings[slots]
        if masks:
            rows, words = (to_device(part, self._device) for part in masks)
            bits = (words[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self._device) & 1).flatten(1)
            scores = scores.index_copy(0, rows, scores[rows].masked_fill_(bits[:, : self._vocab_size] == 0, -torch.inf))
        best, tokens = scores.max(1)
        if (random := settings[:, 0] > 0).any():
            temperature, top_k, top_p, min_p = to_device(settings, self._device)[:, :, None].unbind(1)
            scores = (scores - best[:, None]).div_(temperature.clamp_min(GREEDY_BELOW))
            if settings[:, 3].any():
                scores.masked_fill_(scores < min_p.log(), -torch.inf)
            if (random & ((settings[:, 1] < self._vocab_size) | (settings[:, 2] < 1))).any():
                scores = _truncate(scores, top_k, top_p)
            drawn = scores.add_(self._noise(slots, positions)).argmax(1)
            tokens = torch.where(temperature[:, 0] > 0, drawn, tokens)
        top, taken = int(self._top[slots].max()), torch.where(best.isfinite(), tokens, FAILED).int()
        if not drafts:
            self._penalties.count(taken, slots)
        return taken, Scores.of(logits, tokens, top) if top >= 0 else None

    def accept(self, tokens: np.ndarray, ids: np.ndarray, depths: np.ndarray, slots: np.ndarray) -> np.ndarray:
        """The sampled `tokens`, with REJECTED from each sequence's first wrong draft on. `ids` are the rows' inputs.

        A draft is accepted if it is the very token that was sampled in its place, so drafts change no output.
        """
        before = np.arange(len(tokens)) - 1
        misses = (ids != tokens[before]).cumsum()
        taken = np.where(misses > misses[before + 1 - depths], REJECTED, tokens)
        self._penalties.count(taken, slots)
        return taken

    def guess(self, logits: Tensor, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        """A draft for each row. It takes the noise that `sample` will, so where the two models agree, so do they."""
        if (temperature := self._settings[slots, :1]).any():
            logits = self._noise(slots, positions).mul_(to_device(temperature, self._device)).add_(logits)
        return logits.argmax(1)

    def _noise(self, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        keys, at = to_device(self._keys[slots], self._device), to_device(positions.astype(np.int32), self._device)
        return gumbel_noise(keys, at, self._vocab_size)

    def _biased(self, logits: Tensor, slots: np.ndarray, positions: np.ndarray) -> Tensor:
        rows = [(row, *self._stops[slots[row]]) for row in np.flatnonzero(positions < self._may_stop[slots]).tolist()]
        if self._biases:
            rows += [(row, *self._biases[slot]) for row, slot in enumerate(slots.tolist()) if slot in self._biases]
        if not rows:
            return logits
        places = to_device(np.concatenate([row * self._vocab_size + tokens for row, tokens, _ in rows]), self._device)
        biases = to_device(np.concatenate([values for _, _, values in rows]), self._device)
        return logits.flatten().index_add(0, places, biases).view_as(logits)
