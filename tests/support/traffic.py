"""Steady streams against a server, each held against what it said before anything was disturbed."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from harness import prompt
from servers import events, wait_for

KINDS = ({"temperature": 0}, {"temperature": 1, "seed": 7}, {"temperature": 0.8, "seed": 3, "frequency_penalty": 0.5})


def said(reply):
    assert reply.status == 200, reply.read()
    chunks = events(reply)
    assert "error" not in chunks[-1], chunks[-1]
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


class Traffic:
    def __init__(self, server, streams=4, tokens=60):
        self._server, self._stop, self._salts, self.done = server, threading.Event(), count(), []
        self._asks = [{"prompt": prompt(140 + 50 * at), "max_tokens": tokens} | KINDS[at % 3] for at in range(streams)]
        self._texts = [said(server.stream(**ask)) for ask in self._asks]

    def __enter__(self):
        self._pool = ThreadPoolExecutor(len(self._asks))
        self._loops = [self._pool.submit(self._loop, *pair) for pair in zip(self._asks, self._texts, strict=True)]
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._pool.shutdown()
        self._check()

    def wait(self, condition, seconds=180):
        """Like `wait_for`, but a failed stream ends it at once."""
        return wait_for(lambda: self._check() or condition(), seconds, pause=0.3)

    def wait_for_more(self):
        goal = len(self.done) + len(self._asks)
        self.wait(lambda: len(self.done) >= goal)

    def _check(self):
        for loop in self._loops:
            assert not loop.done() or loop.result()

    def _loop(self, ask, text):
        while not self._stop.is_set():
            with self._server.stream(**ask, cache_salt=str(next(self._salts))) as reply:  # a new salt, so they spread
                assert said(reply) == text
                self.done.append(reply.headers["x-dsv4-worker"])
        return True
