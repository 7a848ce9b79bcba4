"""The HTTP routes. They know of a fleet, and nothing of Ray."""

import asyncio
import re
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from dsv4.cluster.completions import Completion
from dsv4.cluster.errors import ApiError
from dsv4.cluster.fleet import Fleet, Job
from dsv4.cluster.schema import CompletionBody
from dsv4.cluster.text import Vocabulary
from dsv4.worker.messages import Request, RequestError
from dsv4.worker.prefix import Hashes

MAX_BODY_BYTES = 32 << 20
INLINE_BYTES = 8 << 10
"""A larger body is prepared on a thread. Tokenizing, the slow part, lets streams go on meanwhile."""
HUGE_BYTES = 1 << 20
"""Larger bodies take turns, which bounds the memory that preparing them takes."""
ID_LIST = re.compile(rb'"prompt"\s*:\s*\[[\s[]*\d')


class Api:
    def __init__(self, fleet: Fleet, vocabulary: Vocabulary, vocab_size: int, names: Sequence[str]) -> None:
        self.fleet, self._vocabulary, self._vocab_size, self._names = fleet, vocabulary, vocab_size, names
        self._created = int(time.time())
        self._draining = False
        self._huge = asyncio.Lock()
        self.app = app = FastAPI(title="dsv4-serve", openapi_url=None)
        app.api_route("/health", methods=["GET", "HEAD"])(self.health)
        app.get("/status")(self.status)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/v1/completions")(self.completions)
        app.post("/flush_cache")(self.flush_cache)
        for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)

    async def health(self) -> dict[str, str]:
        self._check_open()
        return {"status": "ok"}

    async def status(self) -> dict[str, Any]:
        return {"model": self._names[0], "draining": self._draining, "workers": self.fleet.status()}

    async def flush_cache(self) -> dict[str, list[str]]:
        return {"flushed": await self.fleet.flush()}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._names]}

    async def model(self, name: str) -> dict[str, Any]:
        card = {"id": self._served(name), "object": "model", "created": self._created, "owned_by": "dsv4-serve"}
        return card | {"max_model_len": self.fleet.max_model_len() if self.fleet.serving() else None}

    async def completions(self, http: HttpRequest) -> Response:
        data = await _read_body(http)
        limit = self._check_open()
        if len(data) <= INLINE_BYTES:
            body, request, hashes = self._prepare(data, limit)
        else:
            async with self._huge if len(data) > HUGE_BYTES else nullcontext():
                body, request, hashes = await asyncio.to_thread(self._prepare, data, limit)
        self._check_open()
        job = self.fleet.submit(request, hashes)
        completion = Completion(body, request.prompt, self._served(body.model), self._vocabulary, job)
        if body.stream:
            return _EventStream(completion, job)
        with _while_connected(http.receive, job):
            return Response(await completion.whole(), media_type="application/json", headers=_headers(job))

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give the running ones `seconds`, and then end them with an error."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.fleet.jobs:
                    await asyncio.sleep(0.05)
        for job in self.fleet.jobs:
            job.close("the server is shutting down")
        await asyncio.sleep(0.5)  # the last bytes are still on their way

    def _check_open(self) -> int:
        """Raise 503 unless a request could be served. Returns the longest that may be."""
        if self._draining:
            raise ApiError(503, "the server is shutting down")
        return self.fleet.max_model_len()

    def _served(self, name: str | None) -> str:
        if name is not None and name not in self._names:
            message = f"the model {name[:200]!r} is not served here; use {' or '.join(map(repr, self._names))}"
            raise ApiError(404, message, "model", "model_not_found")
        return name or self._names[0]

    def _prepare(self, data: bytes, max_model_len: int) -> tuple[CompletionBody, Request, Hashes]:
        too_long = RequestError(f"the prompt exceeds this server's maximum context length of {max_model_len}", "prompt")
        if data.count(b",") > 2 * max_model_len + self._vocab_size and ID_LIST.search(data):
            raise too_long  # before the parser, which holds the GIL
        body = CompletionBody.parse(data)
        self._served(body.model)
        if isinstance(body.prompt, str) and self._vocabulary.surely_over(body.prompt, max_model_len):
            raise too_long
        prompt = self._vocabulary.encode(body.prompt) if isinstance(body.prompt, str) else body.prompt
        request = body.request(f"cmpl-{uuid.uuid4().hex}", prompt)
        request.check(self._vocab_size, max_model_len)
        hashes = Hashes(prompt, request.cache_salt)
        for stride in self.fleet.strides:
            hashes.chain(stride)
        return body, request, hashes


class _EventStream(Response):
    """Frees the request however the response ends, even before its first chunk."""

    def __init__(self, completion: Completion, job: Job) -> None:
        self._completion, self._job = completion, job
        self.status_code, self.media_type, self.background = 200, "text/event-stream", None
        self.init_headers(_headers(job) | {"cache-control": "no-cache"})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with _while_connected(receive, self._job):
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await self._completion.stream(
                lambda event: send({"type": "http.response.body", "body": event.encode(), "more_body": True})
            )
            await send({"type": "http.response.body", "body": b""})


def _headers(job: Job) -> dict[str, str]:
    return {"x-dsv4-worker": job.worker, "x-dsv4-expected-cached-tokens": str(job.expected_tokens)}


@contextmanager
def _while_connected(receive: Receive, job: Job) -> Iterator[None]:
    """Close the job when the client goes, and at the latest on leaving this block."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.close()

    watcher = asyncio.create_task(watch())
    try:
        yield
    finally:
        watcher.cancel()
        job.close()


async def _read_body(http: HttpRequest) -> bytes:
    data = bytearray()
    async for part in http.stream():
        data += part
        if len(data) > MAX_BODY_BYTES:
            raise ApiError(413, f"the body is over {MAX_BODY_BYTES >> 20} MB")
    return bytes(data)


async def _error_response(http: HttpRequest, error: Exception) -> Response:
    if isinstance(error, RequestError):
        error = ApiError(400, str(error), error.param)
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{http.method} {http.url.path}: {error.detail}")
    elif not isinstance(error, ApiError):
        error = ApiError(500, f"internal error: {type(error).__name__}")
    return JSONResponse(error.body, error.status, {"retry-after": "1"} if error.status in (429, 503) else None)
