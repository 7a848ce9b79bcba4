"""Decides each step's rows. There are no phases: one token budget goes to decodes first, and then to prefills."""

from bisect import insort
from dataclasses import dataclass, field
from itertools import count
from operator import attrgetter

from dsv4.worker.cache import PrefixCache, TableUpdates
from dsv4.worker.messages import Request, RequestError
from dsv4.worker.sequence import Sequence

by_arrival = attrgetter("arrival")


@dataclass
class Plan:
    """A step on one rank: `counts[i]` rows of `sequences[i]`, from position `starts[i]`."""

    sequences: list[Sequence] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    decodes: int = 0  # the first so many lacked a single row
    admitted: list[Sequence] = field(default_factory=list)
    table_updates: TableUpdates = field(default_factory=dict)

    def add(self, sequence: Sequence, rows: int) -> None:
        self.sequences.append(sequence)
        self.starts.append(sequence.computed)
        self.counts.append(rows)
        sequence.computed += rows
        if sequence.computed == sequence.length:
            sequence.length += 1  # the last row gives a token


class Scheduler:
    def __init__(self, cache: PrefixCache, slots: int, max_batch_tokens: int) -> None:
        self.cache, self.max_batch_tokens = cache, max_batch_tokens
        self.sequences: dict[str, Sequence] = {}
        self.running: list[Sequence] = []  # both by arrival
        self.waiting: list[Sequence] = []
        self.free_slots = list(reversed(range(slots)))
        self.preemptions = 0
        self._arrivals = count()

    def add(self, request: Request) -> None:
        if request.id in self.sequences:
            raise RequestError(f"request {request.id} is running already")
        sequence = self.sequences[request.id] = Sequence(request, next(self._arrivals))
        sequence.computed = self.cache.find(sequence.hashes, sequence.hit_limit).start
        self.waiting.append(sequence)

    def remove(self, request_id: str) -> None:
        """End a request, finished or aborted. Rows of it that are still in flight do no harm."""
        if sequence := self.sequences.pop(request_id, None):
            if sequence.lease:
                self._stop(sequence)
            else:
                self.waiting.remove(sequence)

    def schedule(self, prefill_tokens: int | None = None) -> Plan:
        """Plan the next step, with at most `prefill_tokens` rows of prefill. `commit` the last one first."""
        plan, preemptions = Plan(), self.preemptions
        prefilling = self._schedule_decodes(plan)
        plan.decodes = len(plan.counts)
        budget = self.max_batch_tokens - plan.decodes
        budget = budget if prefill_tokens is None else min(budget, prefill_tokens)
        # After a preemption memory is short, and a newcomer would only be the next victim.
        newcomers = self.waiting[: len(self.free_slots)] if self.preemptions == preemptions else []
        if budget and (prefilling or newcomers):
            self._schedule_prefills(plan, sorted(prefilling + newcomers, key=by_arrival), budget)
        if plan.counts:  # a plan without rows may never be launched, and the updates would be lost with it
            plan.table_updates = self.cache.take_table_updates()
        return plan

    def wants_prefill(self, plan: Plan) -> bool:
        """Whether the step after `plan` could have prefill rows."""
        if self.waiting and self.free_slots:
            return True
        return len(self.running) > plan.decodes and any(each.computed + 1 < each.length for each in self.running)

    def commit(self, plan: Plan) -> None:
        """Tell the cache of a launched step's rows, once the tokens that they were computed from are known."""
        grain = self.cache.geometry.grain
        for sequence in plan.sequences:
            lease = sequence.lease
            if lease and sequence.computed // grain > lease.committed // grain:
                self.cache.commit(lease, sequence.computed)

    def _schedule_decodes(self, plan: Plan) -> list[Sequence]:
        """Give a row to each sequence that lacks only one, and return the others."""
        prefilling = []
        for sequence in self.running:  # preemption shortens this list from its end only
            lease = sequence.lease
            assert lease
            if sequence.computed + 1 < sequence.length:
                prefilling.append(sequence)
            elif sequence.length < sequence.final_length and len(plan.counts) < self.max_batch_tokens:
                while sequence.lease and lease.room < sequence.length and not self.cache.grow(lease, sequence.length):
                    self._preempt_youngest()
                if sequence.lease:
                    plan.add(sequence, 1)
        return prefilling

    def _schedule_prefills(self, plan: Plan, queue: list[Sequence], budget: int) -> None:
        """The oldest goes first, but leaves up to half the budget to those that have less left than it."""

        def left(sequence: Sequence) -> int:
            return sequence.length - sequence.computed

        oldest, others = queue[0], sorted(queue[1:], key=left)
        spared = min(sum(left(other) for other in others if left(other) < left(oldest)), budget // 2)
        rows = self._prefill(plan, oldest, budget - spared)
        while not rows and oldest.lease and not plan.counts and self.running[-1] is not oldest:
            self._preempt_youngest()  # nothing else moves, so nothing else will free memory
            rows, others = self._prefill(plan, oldest, budget), []
        budget -= rows
        for other in others:
            if budget and (rows or other.lease):  # while the oldest waits for memory, no newcomer takes it
                budget -= self._prefill(plan, other, budget)

    def _prefill(self, plan: Plan, sequence: Sequence, most: int) -> int:
        """Schedule as many rows as fit, admitting the sequence if it waits."""
        if not sequence.lease:
            self._admit(plan, sequence)
        if not sequence.lease:
            return 0
        rows = min(most, sequence.length - sequence.computed)
        while rows and not self.cache.grow(sequence.lease, sequence.computed + rows):
            rows //= 2
        if rows:
            plan.add(sequence, rows)
        return rows

    def _admit(self, plan: Plan, sequence: Sequence) -> None:
        hit = self.cache.find(sequence.hashes, sequence.hit_limit)
        sequence.lease = self.cache.open(self.free_slots[-1], sequence.hashes, sequence.length, hit)
        if sequence.lease:
            self.free_slots.pop()
            sequence.computed = hit.start
            sequence.cached = hit.start if sequence.cached is None else sequence.cached
            self.waiting.remove(sequence)
            insort(self.running, sequence, key=by_arrival)
            plan.admitted.append(sequence)

    def _preempt_youngest(self) -> None:
        victim = self.running[-1]
        self._stop(victim)
        insort(self.waiting, victim, key=by_arrival)
        self.preemptions += 1

    def _stop(self, sequence: Sequence) -> None:
        lease = sequence.lease
        assert lease
        self.cache.commit(lease, min(sequence.computed, len(sequence.tokens)))
        self.cache.close(lease)
        self.free_slots.append(lease.slot)
        self.running.remove(sequence)
        sequence.lease = None
