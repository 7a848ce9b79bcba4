"""The composite prefix cache: which blocks of each leaf a sequence holds, and which are kept for later ones."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from dsv4.worker.messages import CacheEvent
from dsv4.worker.pool import BlockPool
from dsv4.worker.prefix import Geometry, Hashes, Hit, Leaf

TableUpdates = dict[tuple[int, int, int], int]
"""New block-table entries: (leaf's number, slot, index) → block."""


@dataclass(slots=True)
class Lease:
    """What one running sequence holds."""

    slot: int
    hashes: Hashes
    hit: Hit
    points: list[int]  # resume points still to publish, in order
    committed: int  # rows before this are computed, and their full blocks published
    room: int  # every leaf has blocks for the rows before this
    blocks: dict[str, dict[int, int]] = field(default_factory=dict)  # leaf → index → block, in order of index


class PrefixCache:
    def __init__(self, geometry: Geometry, blocks: Mapping[str, int], enabled: bool = True) -> None:
        self.geometry, self.enabled = geometry, enabled
        self._events: list[CacheEvent] = []
        self._updates: TableUpdates = {}
        self.pools = {leaf.name: BlockPool(leaf.name, blocks[leaf.name], self._events) for leaf in geometry.leaves}
        self.held = {name: pool.by_key for name, pool in self.pools.items()}

    def find(self, hashes: Hashes, limit: int) -> Hit:
        """Look a prefix up. It takes nothing, and leaves the order of eviction alone."""
        return self.geometry.find(hashes, limit, self.held) if self.enabled else Hit()

    def open(self, slot: int, hashes: Hashes, length: int, hit: Hit) -> Lease | None:
        """Mount a hit, with history for `length` tokens and room for one row; or take nothing, and return None.

        Reserving the whole prompt's history keeps half-done prefills from evicting each other.
        """
        mounts, ends = {}, {}
        for leaf in self.geometry.leaves:
            if leaf.tail:
                indices, ends[leaf] = range(0) if hit.replay else leaf.tail_at(hit.start), hit.start + 1
            else:
                indices, ends[leaf] = range(hit.history // leaf.stride), length
            pool, keys = self.pools[leaf.name], hashes.chain(leaf.stride) if indices else []
            mounts[leaf] = {index: keys[index] for index in indices}
            fresh = 1 if leaf.tail else -(-length // leaf.stride) - len(indices)
            if fresh + sum(map(pool.is_unused, mounts[leaf].values())) > pool.available:
                return None

        points = self.geometry.resume_points(length, hit) if self.enabled else []
        lease = Lease(slot, hashes, hit, points, committed=hit.start, room=hit.start)
        for leaf, mounted in mounts.items():
            lease.blocks[leaf.name] = {}
            for index, key in mounted.items():
                self._place(lease, leaf, index, self.pools[leaf.name].acquire(key))
        self._extend(lease, ends)
        return lease

    def grow(self, lease: Lease, end: int) -> bool:
        """Make room for the rows before `end`, in every leaf or in none."""
        leaves = self.geometry.leaves
        if any(len(self._lacking(lease, leaf, end)) > self.pools[leaf.name].available for leaf in leaves):
            return False
        self._extend(lease, dict.fromkeys(leaves, end))
        return True

    def commit(self, lease: Lease, computed: int) -> None:
        """The rows before `computed` are final: publish the full blocks, and let go of windows left behind."""
        before, lease.committed = lease.committed, computed
        if self.enabled:
            for leaf in self.geometry.solid:
                self._publish(
                    lease, leaf, range(max(before, lease.hit.history) // leaf.stride, computed // leaf.stride)
                )
            while lease.points and lease.points[0] <= computed:
                self._publish_point(lease, lease.points.pop(0))
        for leaf in self.geometry.gapped:
            # The last boundary's tail stays, to become a resume point if the sequence ends before the next.
            last_point = leaf.tail_at(self._last_point(lease))
            blocks, window_from = lease.blocks[leaf.name], leaf.tail_at(computed).start
            for index in [index for index in blocks if index < window_from and index not in last_point]:
                self.pools[leaf.name].release(blocks.pop(index))

    def close(self, lease: Lease) -> None:
        """Give everything back, leaving a resume point at the last boundary."""
        self._publish_point(lease, self._last_point(lease))
        for name, blocks in lease.blocks.items():
            for block in reversed(blocks.values()):  # so that a prefix is evicted from its end
                self.pools[name].release(block)
        lease.blocks.clear()

    def take_events(self) -> list[CacheEvent]:
        events = self._events.copy()
        self._events.clear()
        return events

    def take_table_updates(self) -> TableUpdates:
        updates, self._updates = self._updates, {}
        return updates

    def _last_point(self, lease: Lease) -> int:
        """The last boundary at which the sequence's tails are exact, or 0."""
        point = lease.committed - lease.committed % self.geometry.unit
        return point if self.enabled and not (lease.hit.replay and point < lease.hit.history) else 0

    def _lacking(self, lease: Lease, leaf: Leaf, end: int) -> range:
        last = next(reversed(lease.blocks[leaf.name]), lease.hit.start // leaf.stride - 1)
        return range(last + 1, -(-end // leaf.stride))

    def _extend(self, lease: Lease, ends: Mapping[Leaf, int]) -> None:
        for leaf, end in ends.items():
            for index in self._lacking(lease, leaf, end):
                self._place(lease, leaf, index, self.pools[leaf.name].allocate())
        lease.room = min(self._lacking(lease, leaf, 0).start * leaf.stride for leaf in ends)

    def _place(self, lease: Lease, leaf: Leaf, index: int, block: int) -> None:
        lease.blocks[leaf.name][index] = block
        self._updates[self.geometry.leaves.index(leaf), lease.slot, index] = block

    def _publish_point(self, lease: Lease, point: int) -> None:
        for leaf in self.geometry.gapped:
            self._publish(lease, leaf, leaf.tail_at(point))

    def _publish(self, lease: Lease, leaf: Leaf, indices: range) -> None:
        blocks = lease.blocks[leaf.name]
        for index in indices:
            block = self.pools[leaf.name].publish(blocks[index], lease.hashes.chain(leaf.stride)[index])
            if block != blocks[index]:
                self._place(lease, leaf, index, block)
