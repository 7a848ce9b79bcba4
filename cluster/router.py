"""Where a request goes: to the worker with the least expected delay, given what each has cached and queued."""

from collections.abc import Iterable, Sequence
from itertools import count

from dsv4.cluster.wire import Frame, Hello
from dsv4.worker.messages import Load
from dsv4.worker.prefix import Geometry, Hashes, Hit, Leaf

# Costs are in tokens of prefill.
MISS_COST = 4
"""A recomputed token delays its own request, then those beside it, and its blocks evict others."""
SEQUENCE_COST = 64
GROUP_SHARE = 0.5
"""A group steps at its busiest rank's pace, so part of that rank's work counts for every rank."""


class WorkerView:
    """What the router knows of one worker: its frames, and the requests placed on it since."""

    def __init__(self, hello: Hello) -> None:
        self.hello = hello
        self.geometry = Geometry((Leaf(*leaf) for leaf in hello.leaves), hello.replay)
        self.load = Load()
        self.last_picked = -1
        self._frames = 0
        self._held: dict[str, set[bytes]] = {leaf.name: set() for leaf in self.geometry.leaves}
        self._expected: dict[str, dict[bytes, int]] = {name: {} for name in self._held}  # key → held + promises
        self._prefilling: dict[str, list[tuple[str, Sequence[bytes]]]] = {}  # request → keys that it promises
        self._on_the_way: dict[str, int] = {}  # placed, and not yet counted in `load`

    @property
    def requests(self) -> int:
        return self.load.running + self.load.waiting + len(self._on_the_way)

    @property
    def work(self) -> int:
        return self.load.prefill_tokens + sum(self._on_the_way.values()) + SEQUENCE_COST * self.requests

    def predict(self, hashes: Hashes, limit: int) -> Hit:
        return self.geometry.find(hashes, limit, self._expected)

    def apply(self, frame: Frame) -> bool:
        """Take a frame in. False means that one was lost before it, and that a snapshot is needed."""
        in_order, self._frames = frame.number == self._frames + 1, frame.number
        self.load = Load(*frame.load)
        for leaf, keys in (frame.snapshot or {}).items():
            self._count(leaf, self._held[leaf], -1)
            self._held[leaf] = set(keys)
            self._count(leaf, keys, 1)
        for leaf, key, gained in frame.events:
            if gained != (key in self._held[leaf]):
                self._held[leaf] ^= {key}
                self._count(leaf, [key], 1 if gained else -1)
        for request in frame.taken:
            self._on_the_way.pop(request, None)
        return in_order or frame.snapshot is not None

    def place(self, request: str, hashes: Hashes, length: int, hit: Hit) -> None:
        """Count a prompt's work and its coming blocks, until the worker's own reports do."""
        keys: list[tuple[str, Sequence[bytes]]] = []
        points = self.geometry.resume_points(length, hit)
        for leaf in self.geometry.leaves:
            chain = hashes.chain(leaf.stride)
            tails = [chain[index] for point in points for index in leaf.tail_at(point)]
            keys.append((leaf.name, tails if leaf.tail else chain[hit.history // leaf.stride :]))
            self._count(*keys[-1], 1)
        self._prefilling[request] = keys
        self._on_the_way[request] = length - hit.start

    def settle(self, request: str) -> None:
        """The request has its first token, or has ended."""
        self._on_the_way.pop(request, None)
        for leaf, keys in self._prefilling.pop(request, ()):
            self._count(leaf, keys, -1)

    def _count(self, leaf: str, keys: Iterable[bytes], change: int) -> None:
        counts = self._expected[leaf]
        for key in keys:
            if total := counts.pop(key, 0) + change:
                counts[key] = total


class Router:
    def __init__(self, max_waiting: int) -> None:
        self.max_waiting = max_waiting
        self._picks = count()

    def pick(
        self, workers: Sequence[WorkerView], hashes: Hashes, length: int, limit: int
    ) -> tuple[WorkerView, Hit] | None:
        """The best worker for a prompt that may reuse `limit` tokens, and its predicted hit. None if all are full."""
        work = [worker.work for worker in workers]
        busiest: dict[str, int] = {}
        for worker, own in zip(workers, work, strict=True):
            busiest[worker.hello.group] = max(busiest.get(worker.hello.group, 0), own)
        options = []
        for worker, own in zip(workers, work, strict=True):
            if worker.requests < worker.hello.slots + self.max_waiting:
                hit = worker.predict(hashes, limit)
                queue = own + GROUP_SHARE * (busiest[worker.hello.group] - own)
                options.append(((MISS_COST * (length - hit.start) + queue, worker.last_picked), worker, hit))
        if not options:
            return None
        _, worker, hit = min(options, key=lambda option: option[0])
        worker.last_picked = next(self._picks)
        return worker, hit
