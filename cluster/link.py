"""A worker's end of its connections: requests in, and each step's report out, to the ingress that it concerns."""

import asyncio
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from dsv4.cluster import wire
from dsv4.cluster.wire import Address, Frame, Hello
from dsv4.worker.messages import Load, Report, Request


@dataclass(eq=False)
class _Peer:
    writer: asyncio.StreamWriter
    requests: set[str] = field(default_factory=set)
    frames: int = 0


class LinkServer:
    def __init__(self, hello: Hello, submit: Callable[[list[Request | str]], None]) -> None:
        self._hello, self._submit = hello, submit
        self._secret = secrets.token_bytes(32)
        self._peers: set[_Peer] = set()
        self._load = Load()
        self._draining = False
        self._last_step = 0.0
        # A copy of the cache's keys, so that a snapshot need not wait for a step to end.
        self._held: dict[str, set[bytes]] = {leaf.name: set() for leaf in hello.leaves}

    async def listen(self, host: str) -> Address:
        self._server = await asyncio.start_server(self._serve, host, 0)
        self._heartbeat = asyncio.create_task(self._beat())
        return Address(self._hello.id, host, self._server.sockets[0].getsockname()[1], self._secret)

    def publish(self, report: Report) -> None:
        for leaf, key, gained in report.events:
            (self._held[leaf].add if gained else self._held[leaf].remove)(key)
        changed = report.events or report.load[:3] != self._load[:3]
        if report.load != self._load:
            self._load, self._last_step = report.load, time.monotonic()
        for peer in self._peers:
            taken = [request for request in report.taken if request in peer.requests]
            outputs = [output for output in report.outputs if output.id in peer.requests]
            peer.requests.difference_update(output.id for output in outputs if output.finish)
            if changed or taken or outputs:
                self._send(peer, taken=taken, outputs=outputs, events=report.events)

    async def drain(self, seconds: float) -> None:
        """Ask for no more requests, and wait until this rank has none and its group has stopped stepping."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._peers and (any(p.requests for p in self._peers) or time.monotonic() < self._last_step + 1):
                    self._send_all()
                    await asyncio.sleep(0.1)

    def close(self) -> None:
        self._heartbeat.cancel()
        self._server.close()
        for peer in self._peers:
            peer.writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = _Peer(writer)
        try:
            offered = await asyncio.wait_for(reader.readexactly(len(self._secret)), 10)
            if secrets.compare_digest(offered, self._secret):
                self._peers.add(peer)
                wire.send(writer, self._hello)
                self._send_snapshot(peer)
                async for messages in wire.receive(reader):
                    self._take(peer, messages)
        except (OSError, asyncio.IncompleteReadError):
            pass
        finally:
            self._peers.discard(peer)
            writer.close()
            if peer.requests:
                self._submit(list(peer.requests))  # nobody is left to read them

    def _take(self, peer: _Peer, messages: list[Any]) -> None:
        commands: list[Request | str] = []
        for message in messages:
            if message is wire.RESYNC:
                self._send_snapshot(peer)
            elif isinstance(message, str):
                peer.requests.discard(message)
                commands.append(message)
            else:
                peer.requests.add((request := Request(*message)).id)
                commands.append(request)
        self._submit(commands)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(wire.HEARTBEAT_SECONDS)
            self._send_all()

    def _send_all(self) -> None:
        for peer in self._peers:
            self._send(peer)

    def _send_snapshot(self, peer: _Peer) -> None:
        self._send(peer, snapshot={leaf: list(keys) for leaf, keys in self._held.items()})

    def _send(self, peer: _Peer, **news: Any) -> None:
        peer.frames += 1
        wire.send(peer.writer, Frame(peer.frames, self._load, draining=self._draining, **news))
