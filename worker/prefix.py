"""Block hashes, and the rule that turns cached blocks into a hit. The worker and the router both use these."""

from __future__ import annotations

import hashlib
import math
from array import array
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

KEY_BYTES = 16
EARLY_POINT = 512
"""A second resume point lies this far before a prompt's last, for prompts that come back with another ending."""
SPARSE_POINTS = 8192


class Hashes:
    """A token list's hash chains, one per stride, extended as the list grows. Equal keys mean equal prefixes."""

    def __init__(self, tokens: Sequence[int], salt: str = "") -> None:
        self._tokens = tokens
        self._root = hashlib.sha256(salt.encode()).digest()[:KEY_BYTES]
        self._chains: dict[int, list[bytes]] = {}

    def chain(self, stride: int) -> list[bytes]:
        """The key of each whole block."""
        keys = self._chains.setdefault(stride, [])
        if (len(keys) + 1) * stride <= len(self._tokens):
            data = array("I", self._tokens[len(keys) * stride :]).tobytes()
            key, size = keys[-1] if keys else self._root, 4 * stride
            for end in range(size, len(data) + 1, size):
                key = hashlib.sha256(key + data[end - size : end]).digest()[:KEY_BYTES]
                keys.append(key)
        return keys


class Leaf(NamedTuple):
    """One kind of block. A solid leaf needs every block from the start; another only its `tail` last ones."""

    name: str
    stride: int
    tail: int = 0

    def tail_at(self, position: int) -> range:
        """The blocks that a sequence needs to go on from a block boundary."""
        return range(max(position // self.stride - self.tail, 0), position // self.stride)


class Hit(NamedTuple):
    start: int = 0  # computing begins here
    history: int = 0  # the solid leaves reach this far
    replay: bool = False  # there is no resume point at `start`: rows before `history` only rebuild the window


class Geometry:
    """A combination of leaves. `replay` is how many tokens rebuild the tails from history alone; 0 if none do."""

    def __init__(self, leaves: Iterable[Leaf], replay: int = 0) -> None:
        self.leaves = tuple(leaves)
        self.solid = [leaf for leaf in self.leaves if not leaf.tail]
        self.gapped = [leaf for leaf in self.leaves if leaf.tail]
        self.replay = replay if self.solid else 0
        self.unit = math.lcm(*(leaf.stride for leaf in self.leaves))
        self.grain = math.gcd(*(leaf.stride for leaf in self.leaves))

    def find(self, hashes: Hashes, limit: int, held: Mapping[str, Container[bytes]]) -> Hit:
        """The best hit of at most `limit` tokens. The limit applies first: last, it could land on no resume point."""
        reach = limit
        for leaf in self.solid:
            keys, present = hashes.chain(leaf.stride), held[leaf.name]
            missing = (index for index in range(reach // leaf.stride) if keys[index] not in present)
            reach = next(missing, reach // leaf.stride) * leaf.stride
        reach -= reach % self.unit

        floor = max(reach - self.replay, 0) if self.replay else 0
        tails = [(leaf, hashes.chain(leaf.stride), held[leaf.name]) for leaf in self.gapped]
        for point in range(reach, max(floor - 1, 0), -self.unit):
            if all(keys[index] in present for leaf, keys, present in tails for index in leaf.tail_at(point)):
                return Hit(point, reach if self.solid else point)
        return Hit(floor, reach if self.solid else 0, replay=floor > 0)

    def resume_points(self, length: int, hit: Hit) -> list[int]:
        """Where a prompt leaves resume points. Each costs about 950 tokens of history, so they are few."""
        last = (length - 1) // self.unit * self.unit
        wanted = {last, last - EARLY_POINT, hit.history, *range(SPARSE_POINTS, last, SPARSE_POINTS)}
        points = {point - point % self.unit for point in wanted}
        return sorted(point for point in points if point > hit.start and not (hit.replay and point < hit.history))
