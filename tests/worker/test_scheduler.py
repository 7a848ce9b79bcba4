"""The scheduler and the prefix cache over a model of memory, in which every cell says whose prefix it holds."""

import random

import pytest

from dsv4.worker.cache import PrefixCache
from dsv4.worker.messages import Request
from dsv4.worker.prefix import Geometry, Hashes, Hit, Leaf
from dsv4.worker.scheduler import Scheduler

GEOMETRIES = {
    "v4": Geometry([Leaf("swa", 4, 1), Leaf("c4", 4), Leaf("c128", 4)], replay=12),
    "unequal": Geometry([Leaf("swa", 2, 2), Leaf("c4", 4), Leaf("c128", 12)], replay=8),
    "plain": Geometry([Leaf("kv", 4)]),
    "recurrent": Geometry([Leaf("state", 8, 1), Leaf("kv", 4)]),
    "window only": Geometry([Leaf("swa", 4, 2)], replay=12),
}
LONGEST = 72


class Device:
    """Runs plans. A row writes its prefix into its cell of each leaf, and checks each cell that it would read."""

    def __init__(self, geometry):
        self.geometry, self.tables, self.cells = geometry, {}, {}

    def cell(self, leaf, slot, position):
        return (
            leaf.name,
            self.tables[self.geometry.leaves.index(leaf), slot, position // leaf.stride],
            position % leaf.stride,
        )

    def run(self, plan, truth):
        if plan.counts:  # an engine launches no other plan
            self.tables |= plan.table_updates
        rows = list(zip(plan.sequences, plan.starts, plan.counts, strict=True))
        for sequence, start, count in rows:
            hit, slot, tokens = sequence.lease.hit, sequence.lease.slot, truth(sequence)
            for leaf in self.geometry.leaves:
                for position in range(start if leaf.tail else max(start, hit.history), start + count):
                    exact = not hit.replay or position >= hit.history - leaf.tail * leaf.stride
                    self.cells[self.cell(leaf, slot, position)] = tokens[: position + 1] if exact else "inexact"
        for sequence, start, count in rows:
            hit, slot, tokens = sequence.lease.hit, sequence.lease.slot, truth(sequence)
            first = max(start, hit.history) if hit.replay else start
            for leaf in self.geometry.leaves:
                oldest = max(first - leaf.tail * leaf.stride, 0) if leaf.tail else 0
                for position in range(oldest, start + count):
                    assert self.cells[self.cell(leaf, slot, position)] == tokens[: position + 1]


def continuation(tokens, length):
    tokens = list(tokens)
    while len(tokens) < length:
        tokens.append(sum(tokens) % 3)
    return tuple(tokens)


def audit(scheduler, mirror):
    cache = scheduler.cache
    for leaf, key, gained in cache.take_events():
        assert (key in mirror[leaf]) != gained
        mirror[leaf] ^= {key}
    for name, pool in cache.pools.items():
        held = {block for sequence in scheduler.running for block in sequence.lease.blocks[name].values()}
        assert mirror[name] == set(pool.by_key)
        assert sorted([*pool.free, *held | set(pool.by_key.values())]) == list(range(pool.size))
        assert pool.available == pool.size - len(held)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("name", GEOMETRIES)
def test_random_traffic_reads_only_its_own_prefixes_and_leaks_nothing(name, seed):
    rng, geometry = random.Random(seed), GEOMETRIES[name]
    overlap, budget = seed % 2, rng.choice([1, 3, 16, 64])
    blocks = {
        leaf.name: rng.choice([1, 2, 6]) * (2 * leaf.tail + 1 if leaf.tail else LONGEST // leaf.stride)
        for leaf in geometry.leaves
    }
    scheduler = Scheduler(PrefixCache(geometry, blocks, enabled=seed != 5), rng.choice([1, 3, 8]), budget)
    device, mirror, in_flight = Device(geometry), {leaf: set() for leaf in blocks}, []
    texts, finished = [[rng.randrange(3) for _ in range(50)]], 0

    for step in range(20_000):
        if step < 300 and rng.random() < 0.15:
            tokens = (rng.choice(texts)[: rng.randrange(60)] + rng.choices(range(3), k=rng.randrange(1, 9)))[:60]
            scheduler.add(Request(str(step), tokens, rng.randrange(1, 13)))
        if step < 300 and scheduler.sequences and rng.random() < 0.02:
            scheduler.remove(rng.choice(list(scheduler.sequences)))
        plan = scheduler.schedule()
        assert sum(plan.counts) <= budget and all(plan.counts)
        assert plan.counts or in_flight or not scheduler.sequences, "stuck"
        device.run(plan, lambda sequence: continuation(sequence.request.prompt, sequence.final_length))
        sampled = [sequence for sequence in plan.sequences if sequence.length > len(sequence.tokens)]
        if overlap:
            sampled, in_flight = in_flight, sampled
        for sequence in sampled:
            if sequence.request.id in scheduler.sequences and sequence.append(sum(sequence.tokens) % 3, ()):
                assert tuple(sequence.tokens) == continuation(sequence.request.prompt, sequence.final_length)
                scheduler.remove(sequence.request.id)
                texts.append(list(sequence.tokens))
                finished += 1
        scheduler.commit(plan)
        audit(scheduler, mirror)
        if step >= 300 and not scheduler.sequences:
            break
    assert finished > 20 and not scheduler.sequences


def test_a_swap_for_an_equal_block_reaches_the_device_after_a_step_without_rows():
    scheduler = Scheduler(PrefixCache(GEOMETRIES["plain"], {"kv": 9}), 2, 64)
    for name in "ab":
        scheduler.add(Request(name, [1] * 5, 2))
    scheduler.commit(plan := scheduler.schedule())  # both compute the first block, and b gives its own up
    a, b = plan.sequences
    b.length += 5  # as if b were a longer prompt, which the pace holds back
    scheduler.remove("a")
    assert not scheduler.schedule(prefill_tokens=0).counts
    assert scheduler.schedule().table_updates[0, b.lease.slot, 0] == plan.table_updates[0, 0, 0]
    assert a.lease is None


def held(tokens, geometry, **indices):
    return {leaf.name: {Hashes(tokens).chain(leaf.stride)[i] for i in indices[leaf.name]} for leaf in geometry.leaves}


@pytest.mark.parametrize(
    ("limit", "blocks", "hit"),
    [
        (47, {"swa": [10, 11], "c4": range(12), "c128": range(12)}, Hit(44, 44)),
        (47, {"swa": [9, 11], "c4": range(12), "c128": range(12)}, Hit(40, 44)),  # capped first, then stepped back
        (47, {"swa": range(12), "c4": [0, 1, 2, 4, 5], "c128": range(12)}, Hit(12, 12)),
        (47, {"swa": range(12), "c4": range(12), "c128": []}, Hit(0, 0)),
        (47, {"swa": [1], "c4": range(12), "c128": range(12)}, Hit(32, 44, replay=True)),
        (47, {"swa": [7], "c4": range(12), "c128": range(12)}, Hit(32, 44)),
        (47, {"swa": [], "c4": range(3), "c128": range(12)}, Hit(0, 12)),
    ],
)
def test_a_hit_is_trimmed_in_order(limit, blocks, hit):
    tokens, geometry = list(range(48)), GEOMETRIES["v4"]
    assert geometry.find(Hashes(tokens), limit, held(tokens, geometry, **blocks)) == hit


def test_hashes_are_fixed_chained_and_incremental():
    tokens = list(range(4))
    growing = Hashes(tokens)
    assert [key.hex() for key in growing.chain(4)] == ["1792fdcea0b68ae4e3b70e16d7f6d841"]
    tokens += range(4, 13)
    assert growing.chain(4) == Hashes(list(range(12))).chain(4)
    assert not set(growing.chain(4)) & set(Hashes([9, *tokens[1:]]).chain(4) + Hashes(tokens, "salt").chain(4))


def test_a_lookup_leaves_the_order_of_eviction_alone():
    cache = PrefixCache(GEOMETRIES["plain"], {"kv": 4})
    old, new, third = (Hashes([token] * 5) for token in range(3))
    for hashes in (old, new):
        lease = cache.open(0, hashes, 5, Hit())
        cache.commit(lease, 5)
        cache.close(lease)
    assert cache.find(old, 4).start == 4
    assert cache.open(0, third, 9, Hit())
    assert (cache.find(old, 4).start, cache.find(new, 4).start) == (0, 4)


def test_growth_is_all_or_nothing():
    cache = PrefixCache(GEOMETRIES["v4"], {"swa": 9, "c4": 9, "c128": 2})
    lease = cache.open(0, Hashes([1]), 1, Hit())
    assert not cache.grow(lease, 9)
    assert [pool.available for pool in cache.pools.values()] == [8, 8, 1]
