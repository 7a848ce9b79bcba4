"""An ingress's connections to the workers: it finds them, places requests, and hands out their outputs."""

import asyncio
import logging
import time
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from dsv4.cluster import wire
from dsv4.cluster.errors import ApiError
from dsv4.cluster.job import Job
from dsv4.cluster.router import Choice, Policy, Router
from dsv4.cluster.view import WorkerView
from dsv4.cluster.wire import Address, Frame, Hello
from dsv4.worker.messages import Output, Request
from dsv4.worker.prefix import Hashes

logger = logging.getLogger(__name__)
SILENT_SECONDS = 10 * wire.HEARTBEAT_SECONDS
FLUSH_SECONDS = 60


class Link:
    """The connection to one worker."""

    def __init__(self, view: WorkerView, writer: asyncio.StreamWriter) -> None:
        self.view, self.writer = view, writer
        self.flushes: set[str] = set()  # asked for, and not yet done
        self.jobs: dict[str, tuple[Job, int]] = {}  # request → its job, and its number there
        self.heard = time.monotonic()
        self.draining = False

    def take(self, frame: Frame) -> None:
        self.heard, self.draining = time.monotonic(), frame.draining
        if not self.view.apply(frame):  # before the outputs, so that a client's next request finds its blocks
            wire.send(self.writer, (wire.RESYNC,))
        self.flushes.difference_update(frame.taken)
        for values in frame.outputs:
            if placed := self.jobs.get(values[0]):
                output = Output(*values)
                if output.reuse or output.finish:
                    self.view.settle(output.id)
                if output.finish:
                    del self.jobs[output.id]
                placed[0].deliver(placed[1], output)

    def start(self, job: Job, choice: Choice) -> None:
        name = choice.request.id
        self.jobs[name] = job, job.add(partial(self._abort, name), self.view.hello.id, choice.expected_tokens)
        wire.send(self.writer, (wire.START, choice.request, choice.placement))

    def _abort(self, request_id: str) -> None:
        if self.jobs.pop(request_id, None):
            self.view.settle(request_id)
            wire.send(self.writer, (wire.ABORT, request_id))


class Fleet:
    def __init__(
        self, discover: Callable[[], Awaitable[Sequence[Address]]], max_waiting: int, policy: Policy = "prefix"
    ) -> None:
        self._discover, self._router = discover, Router(max_waiting, policy)
        self._links: dict[str, Link] = {}
        self._readers: dict[str, asyncio.Task[None]] = {}
        self.strides: frozenset[int] = frozenset()
        """Those of the hash chains that routing will ask for. Any thread may read this."""
        self._watcher = asyncio.create_task(self._watch())

    @property
    def jobs(self) -> set[Job]:
        return {job for link in self._links.values() for job, _ in link.jobs.values()}

    def serving(self) -> list[WorkerView]:
        """The workers of groups whose every rank is connected, heard from and not draining."""
        since = time.monotonic() - SILENT_SECONDS
        alive = [link.view for link in self._links.values() if link.heard > since and not link.draining]
        ranks = Counter(view.hello.group for view in alive)
        return [view for view in alive if ranks[view.hello.group] == view.hello.group_size]

    def max_model_len(self) -> int:
        """The length that every serving worker can take."""
        return min(view.hello.max_model_len for view in self._serving_or_fail())

    def capacity(self) -> int:
        return sum(view.hello.slots + self._router.max_waiting for view in self._serving_or_fail())

    def check_room(self) -> None:
        if not any(map(self._router.has_room, self._serving_or_fail())):
            raise _full()

    def submit(self, job: Job, request: Request, hashes: Hashes) -> None:
        if not (choice := self._router.route(self._serving_or_fail(), request, hashes)):
            raise _full()
        self._links[choice.worker.hello.id].start(job, choice)

    async def flush(self) -> list[str]:
        """Empty every worker's cache, and return their IDs once all have. One that is lost meanwhile has no cache."""
        self._serving_or_fail()
        order, links = uuid.uuid4().hex, dict(self._links)
        for link in links.values():
            link.flushes.add(order)
            wire.send(link.writer, (wire.FLUSH, order))
        deadline = time.monotonic() + FLUSH_SECONDS
        while late := [name for name, link in links.items() if order in link.flushes and name in self._links]:
            if time.monotonic() > deadline:
                raise ApiError(503, f"no answer from {', '.join(late)} in {FLUSH_SECONDS} s; the others are flushed")
            await asyncio.sleep(0.01)
        return list(links)

    def close(self) -> None:
        for task in (self._watcher, *self._readers.values()):
            task.cancel()

    def status(self) -> list[dict[str, Any]]:
        serving, views = self.serving(), [link.view for link in self._links.values()]
        return [
            {key: getattr(view.hello, key) for key in ("id", "group", "rank", "pid", "max_model_len")}
            | {"healthy": view in serving}
            | {key: value for key, value in view.load._asdict().items() if key != "reuse"}
            | {"prompt_tokens": view.load.reuse.prompt_tokens, **view.load.reuse.details()}
            for view in sorted(views, key=lambda view: (view.hello.group, view.hello.rank))
        ]

    def _serving_or_fail(self) -> list[WorkerView]:
        if views := self.serving():
            return views
        raise ApiError(503, "no group of workers can serve just now; try again shortly")

    async def _watch(self) -> None:
        while True:
            try:
                for address in await self._discover():
                    if address.id not in self._readers:
                        self._readers[address.id] = asyncio.create_task(self._read(address))
            except Exception as error:  # Serve has no running worker yet, or one is dying
                logger.debug("No workers were found: %r", error)
            await asyncio.sleep(3 if self._links else 0.2)

    async def _read(self, address: Address) -> None:
        writer = None
        try:
            with suppress(OSError):
                reader, writer = await asyncio.wait_for(asyncio.open_connection(address.host, address.port), 5)
                writer.write(address.secret)
                async for messages in wire.receive(reader):
                    if address.id not in self._links:
                        view = WorkerView(Hello(*messages.pop(0)), self._router.sightings)
                        self._links[address.id] = Link(view, writer)
                        self.strides |= {view.geometry.unit, *(leaf.stride for leaf in view.geometry.leaves)}
                    for message in messages:
                        self._links[address.id].take(Frame(*message))
        finally:
            del self._readers[address.id]
            if writer:
                writer.close()
            if link := self._links.pop(address.id, None):
                for job, _ in list(link.jobs.values()):
                    job.close(ApiError(503, f"worker {address.id} was lost; send the request again"))


def _full() -> ApiError:
    return ApiError(429, "every worker's queue is full; try again shortly", code="overloaded")
