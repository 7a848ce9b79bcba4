"""One leaf's blocks: each is free, in use, or cached and waiting to be reused or evicted."""

from collections import OrderedDict

from dsv4.worker.messages import CacheEvent


class BlockPool:
    def __init__(self, leaf: str, size: int, events: list[CacheEvent]) -> None:
        self.leaf, self.size = leaf, size
        self.free = list(reversed(range(size)))
        self.by_key: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}
        self._users = [0] * size
        self._unused: OrderedDict[int, None] = OrderedDict()  # cached blocks with no user, oldest first
        self._events = events

    @property
    def available(self) -> int:
        return len(self.free) + len(self._unused)

    def is_unused(self, key: bytes) -> bool:
        return self.by_key[key] in self._unused

    def allocate(self) -> int:
        if not self.free:
            self._evict()
        block = self.free.pop()
        self._users[block] = 1
        return block

    def acquire(self, key: bytes) -> int:
        block = self.by_key[key]
        self._users[block] += 1
        self._unused.pop(block, None)
        return block

    def release(self, block: int) -> None:
        assert self._users[block] > 0, f"{self.leaf} block {block} was released twice"
        self._users[block] -= 1
        if not self._users[block]:
            if block in self._key_of:
                self._unused[block] = None
            else:
                self.free.append(block)

    def publish(self, block: int, key: bytes) -> int:
        """Offer a full block for reuse. Returns the block to go on with: an equal one, if that was cached first."""
        if key not in self.by_key:
            self.by_key[key], self._key_of[block] = block, key
            self._events.append(CacheEvent(self.leaf, key, True))
            return block
        first = self.acquire(key)
        self.release(block)
        return first

    def _evict(self) -> None:
        block, _ = self._unused.popitem(last=False)
        key = self._key_of.pop(block)
        del self.by_key[key]
        self.free.append(block)
        self._events.append(CacheEvent(self.leaf, key, False))
