"""Turns a plan into tensors, runs the model, and samples, all without waiting for the device."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from dsv4.model.cache import ModelCache
from dsv4.model.v4 import Model
from dsv4.worker.graphs import Graphs, as_step, pad_rows
from dsv4.worker.guide import Guides
from dsv4.worker.memory import SCORING_ROWS
from dsv4.worker.messages import Request
from dsv4.worker.sampler import Sampler, Scores
from dsv4.worker.scheduler import Plan
from dsv4.worker.sequence import Sequence
from dsv4.worker.transfer import to_device, to_host

ON_DEVICE = -2
"""In place of a token ID that the step in flight is still sampling."""


@dataclass
class Launched:
    """A step's results. Call `wait` before reading the tensors."""

    sampled: list[Sequence] = field(default_factory=list)
    tokens: Tensor | None = None
    scores: Scores | None = None
    prompt_scores: list[tuple[Sequence, Scores]] = field(default_factory=list)
    done: torch.cuda.Event | None = None

    def wait(self) -> None:
        if self.done:
            self.done.synchronize()


class Runner:
    def __init__(self, model: Model, cache: ModelCache, graphs: Graphs | None, guides: Guides) -> None:
        self.model, self.cache, self.graphs, self.device = model, cache, graphs, cache.device
        self.sampler = Sampler(cache.slots, model.config.vocab_size, self.device, model.config.eos_token_ids)
        self._guides = guides
        self.replayed_steps = self.eager_steps = 0
        self._bounds = np.zeros((2, cache.slots), np.int32)  # each slot's window_from and store_from
        self._last_tokens = torch.zeros(cache.slots, dtype=torch.int32, device=self.device)

    def warm_up(self, rows: int, longest: int) -> None:
        """Run pad rows eagerly, so that the kernels for this many are compiled before a request needs them."""
        step = as_step(pad_rows(rows, self.device), (rows,) * self.model.exchange.size, longest, decode=False)
        logits = self.model.logits(self.model(step, self.cache)[: max(self.cache.slots, SCORING_ROWS)])
        self.sampler.assign(0, Request("", [0], temperature=1, top_p=0.5, logprobs=1, min_p=0.1, presence_penalty=1))
        zeros = np.zeros(min(rows, self.cache.slots), np.int64)
        self.sampler.sample(logits[: len(zeros)], zeros, zeros)

    def prepare(self, plan: Plan) -> tuple[np.ndarray, Tensor]:
        """Bring the device's tables up to date. Returns the sequences' slots, and the rows on the device."""
        for sequence in plan.begun:
            assert sequence.lease
            slot, hit = sequence.lease.slot, sequence.lease.hit
            self._bounds[:, slot] = hit.start if hit.replay else 0, hit.history
            self.sampler.assign(slot, sequence.request, sequence.tokens[len(sequence.request.prompt) :])
            self.cache.begin(slot)
        if plan.table_updates:
            updates = to_device(np.array([(*at, block) for at, block in plan.table_updates.items()]).T, self.device)
            self.cache.tables[updates[0], updates[1], updates[2]] = updates[3].int()

        ids: list[int] = []
        for sequence, start, count in zip(plan.sequences, plan.starts, plan.counts, strict=True):
            ids += sequence.tokens[start : start + count] or (ON_DEVICE,)
        slots = np.array([sequence.lease.slot for sequence in plan.sequences if sequence.lease], np.int64)
        starts, counts = np.array(plan.starts, np.int64), np.array(plan.counts, np.int64)
        rows = np.empty((7, len(ids)), np.int32)
        rows[0], rows[1] = ids, slots.repeat(counts)
        rows[2] = np.arange(len(ids)) + (starts + counts - counts.cumsum()).repeat(counts)
        rows[3:] = np.vstack([starts, starts + counts, self._bounds[:, slots]]).repeat(counts, 1)
        on_device = to_device(rows, self.device)
        if (rows[0] == ON_DEVICE).any():
            on_device[0] = torch.where(on_device[0] == ON_DEVICE, self._last_tokens[on_device[1]], on_device[0])
        return slots, on_device

    def launch(
        self, plan: Plan, group_rows: tuple[int, ...], decode: bool, meanwhile: Callable[[], object]
    ) -> Launched:
        """Run this rank's part of a step. With `decode`, no sequence in the group has more than one row.

        `meanwhile` is called between the forward pass and sampling, which needs to know the last step's tokens.
        """
        slots, rows = self.prepare(plan)
        counts = np.array(plan.counts, np.int64)
        ends, stops = np.array(plan.starts, np.int64) + counts, counts.cumsum()
        # A sequence whose known tokens ran out in this step is one longer than it has computed.
        sampled = [index for index, each in enumerate(plan.sequences) if each.length > len(each.tokens)]
        last_rows = to_device(stops[sampled] - 1, self.device)
        if decode and self.graphs:
            self.replayed_steps += 1
            hidden, logits = self.graphs.replay(rows, max(group_rows))
            logits = logits if len(sampled) == len(logits) else logits[last_rows]
        else:
            self.eager_steps += 1
            hidden = self.model(as_step(rows, group_rows, int(ends.max(initial=0)), decode), self.cache)
            logits = self.model.logits(hidden[last_rows])

        result = Launched([plan.sequences[index] for index in sampled])
        meanwhile()
        if sampled:
            masks = self._guides.masks([sequence.guide for sequence in result.sampled])
            tokens, result.scores = self.sampler.sample(logits, slots[sampled], ends[sampled], masks)
            self._last_tokens[to_device(slots[sampled], self.device)] = tokens.clamp_min(0)
            result.tokens = to_host(tokens)
        for index, sequence in enumerate(plan.sequences):
            if sequence.request.score_prompt:
                own = hidden[stops[index] - counts[index] : stops[index]]
                result.prompt_scores += self._score_prompt(sequence, plan.starts[index], own)
        if self.device.type == "cuda":
            result.done = torch.cuda.Event()
            result.done.record()
        return result

    def _score_prompt(self, sequence: Sequence, start: int, hidden: Tensor) -> list[tuple[Sequence, Scores]]:
        scores, end = [], min(start + len(hidden), len(sequence.request.prompt) - 1)
        while (first := sequence.scored) < end:
            sequence.scored = min(first + SCORING_ROWS, end)
            logits = self.model.logits(hidden[first - start : sequence.scored - start])
            targets = to_device(np.array(sequence.tokens[first + 1 : sequence.scored + 1]), self.device)
            scores.append((sequence, Scores.of(logits, targets, sequence.request.logprobs or 0)))
        return scores
