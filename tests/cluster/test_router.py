"""The router over real schedulers and caches, and the link between them."""

import asyncio
import random

import msgpack
import pytest

from dsv4.cluster import wire
from dsv4.cluster.errors import ApiError
from dsv4.cluster.fleet import Fleet
from dsv4.cluster.link import LinkServer
from dsv4.cluster.router import Router, WorkerView
from dsv4.cluster.wire import Frame, Hello
from dsv4.worker.cache import PrefixCache
from dsv4.worker.messages import CacheEvent, Load, Report, Request
from dsv4.worker.prefix import Geometry, Hashes, Leaf
from dsv4.worker.scheduler import Scheduler

LEAVES = (Leaf("swa", 128, 1), Leaf("c4", 128), Leaf("c128", 256))


def hello(name, group=None, rank=0, size=1):
    return Hello(name, group or name, rank, size, 0, 4, 10_000, LEAVES, 512)


class Worker:
    def __init__(self, name, group=None):
        self.view, self.frames = WorkerView(hello(name, group)), 0
        self.cache = PrefixCache(Geometry(LEAVES, 512), {"swa": 12, "c4": 50, "c128": 30})
        self.scheduler = Scheduler(self.cache, 4, 512)

    def serve(self, tokens):
        """Returns the tokens that were cached."""
        self.scheduler.add(Request("r", tokens, 1))
        sequence = self.scheduler.sequences["r"]
        while sequence.length == len(tokens):
            self.scheduler.commit(self.scheduler.schedule())
        self.scheduler.remove("r")
        return sequence.cached

    def report(self, load=(), lose=False, **news):
        self.frames += 1
        frame = msgpack.packb(Frame(self.frames, Load(*load), events=self.cache.take_events(), **news))
        return lose or self.view.apply(Frame(*msgpack.unpackb(frame, use_list=False)))


def pick(router, workers, tokens, place=None):
    hashes = Hashes(tokens)
    view, hit = router.pick([worker.view for worker in workers], hashes, len(tokens), len(tokens) - 1)
    if place:
        view.place(place, hashes, len(tokens), hit)
    return next(worker for worker in workers if worker.view is view), hit.start


@pytest.mark.parametrize("seed", range(10))
def test_predictions_are_the_true_hits_under_eviction_and_lost_frames(seed):
    rng, router, workers = random.Random(seed), Router(0), [Worker(name) for name in "abc"]
    texts, hits = [[]], 0
    for _ in range(150):
        tokens = (rng.choice(texts[-25:])[: rng.randrange(4000)] + [rng.randrange(999)] * rng.randrange(1, 900))[:3000]
        best = max(worker.cache.find(Hashes(tokens), len(tokens) - 1).start for worker in workers)
        worker, predicted = pick(router, workers, tokens, "r")
        assert worker.serve(tokens) == predicted == best
        worker.report(lose=(lost := rng.random() < 0.1))
        worker.view.settle("r")
        assert worker.report() != lost
        if lost:
            assert worker.report(snapshot={leaf: list(keys) for leaf, keys in worker.cache.held.items()})
        texts.append(tokens)
        hits += predicted > 0
    assert hits > 50


def test_a_prompt_just_placed_draws_its_twin_until_it_is_aborted():
    router, workers = Router(0), [Worker("a"), Worker("b")]
    first, _ = pick(router, workers, [1] * 1025, "first")
    assert pick(router, workers, [1] * 1100) == (first, 1024)
    assert pick(router, workers, [2] * 1100)[0] is not first
    first.view.settle("first")
    assert pick(router, workers, [1] * 1100)[1] == 0


def test_load_outweighs_a_short_hit_and_a_busy_rank_slows_its_group():
    router, (a, b, c) = Router(0), (workers := [Worker("a", "x"), Worker("b", "x"), Worker("c", "y")])
    a.serve([1] * 300)
    a.report(load=(1, 0, 100))
    assert pick(router, workers, [1] * 300)[0] is a
    a.report(load=(1, 0, 9000))
    c.report(load=(1, 0, 100))
    assert pick(router, workers, [1] * 300)[0] is c
    c.report(load=(4, 0, 0))  # full
    assert pick(router, workers, [1] * 300)[0] is b


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():
            await asyncio.sleep(0.01)


def test_links_need_the_secret_resync_and_free_what_a_lost_peer_asked_for(monkeypatch):
    async def scenario():
        commands, tokens = [], [1] * 257
        servers = [LinkServer(hello(f"w{rank}", "g", rank, 2), commands.extend) for rank in (0, 1)]
        first, second = [await server.listen("127.0.0.1") for server in servers]
        known = [first, second._replace(secret=bytes(32))]

        async def discover():
            return known

        fleet = Fleet(discover, 0)
        await until(fleet.status)
        with pytest.raises(ApiError, match="no group"):  # half a group cannot serve
            fleet.submit(Request("r", tokens), Hashes(tokens))
        known[1] = second
        await until(fleet.serving)

        with monkeypatch.context() as patch:
            patch.setattr(wire, "send", lambda *_: None)
            keys = [CacheEvent(leaf.name, key, True) for leaf in LEAVES for key in Hashes(tokens).chain(leaf.stride)]
            servers[1].publish(Report(events=keys))
        await until(lambda: any(view.predict(Hashes(tokens), 256).start for view in fleet.serving()))
        job = fleet.submit(Request("r", tokens), Hashes(tokens))
        assert job.worker == "w1"
        await until(lambda: commands)
        servers[1].close()
        with pytest.raises(ApiError, match="w1 was lost"):
            await job.next()
        await until(lambda: commands[-1] == "r")
        assert not fleet.serving()

    asyncio.run(scenario())
