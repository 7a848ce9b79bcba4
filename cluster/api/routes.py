"""The routes, and a request's way from its body to the workers."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from fastapi import FastAPI
from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic.json_schema import models_json_schema
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from dsv4.cluster.api import tokens
from dsv4.cluster.api.body import Body, Json, encode
from dsv4.cluster.api.chat import ChatBody
from dsv4.cluster.api.completions import CompletionBody
from dsv4.cluster.api.guards import Bodies, Guard, error_response
from dsv4.cluster.api.messages import CountBody, MessagesBody
from dsv4.cluster.api.reply import EventStream, Prepared, whole_response
from dsv4.cluster.api.responses import ResponsesBody
from dsv4.cluster.api.served import Served
from dsv4.cluster.config import Config
from dsv4.cluster.errors import ApiError
from dsv4.cluster.fleet import Fleet
from dsv4.cluster.job import Job
from dsv4.worker.messages import RequestError
from dsv4.worker.prefix import Hashes

Generating = type[CompletionBody | ChatBody | ResponsesBody | MessagesBody]
Handler = Callable[[HttpRequest], Awaitable[Response]]

GENERATING: dict[str, Generating] = {
    "/v1/completions": CompletionBody,
    "/v1/chat/completions": ChatBody,
    "/v1/responses": ResponsesBody,
    "/v1/messages": MessagesBody,
}
COUNTING: dict[str, tuple[Callable[[Served, bytes, int], Json], list[type[Body]]]] = {
    "/tokenize": (tokens.tokenize, [tokens.TokenizeBody, tokens.TokenizeChatBody]),
    "/detokenize": (tokens.detokenize, [tokens.DetokenizeBody]),
    "/v1/messages/count_tokens": (tokens.count_tokens, [CountBody]),
}
SCHEMAS = "#/components/schemas/"


class Api:
    def __init__(self, fleet: Fleet, served: Served, config: Config) -> None:
        self.fleet, self._served, self._config = fleet, served, config
        self._created, self._draining, self._bodies = int(time.time()), False, Bodies()
        self.app = app = FastAPI(title="dsv4-serve", docs_url=None, redoc_url=None, redirect_slashes=False)
        app.get("/health")(self.health)
        app.head("/health", include_in_schema=False)(self.health)
        app.get("/status")(self.status)
        app.get("/v1/models")(self.models)
        app.get("/v1/models/{name:path}")(self.model)
        app.post("/flush_cache")(self.flush_cache)
        # These parse their bodies themselves, off the event loop, so the spec has to be told of them.
        routes = {path: (self._generating(kind), list[type[Body]]([kind])) for path, kind in GENERATING.items()}
        routes |= {path: (self._counting(function), kinds) for path, (function, kinds) in COUNTING.items()}
        for path, (handler, kinds) in routes.items():
            schema = {"anyOf": [{"$ref": SCHEMAS + kind.__name__} for kind in kinds]}
            body = {"required": True, "content": {"application/json": {"schema": schema}}}
            app.post(path, name=path.rpartition("/")[2], openapi_extra={"requestBody": body})(handler)
        models: list[Any] = [(kind, "validation") for _, kinds in routes.values() for kind in kinds]
        app.openapi()["components"]["schemas"] |= models_json_schema(models, ref_template=SCHEMAS + "{model}")[1][
            "$defs"
        ]
        for error in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
            app.add_exception_handler(error, error_response)
        app.add_middleware(Guard, keys=config.api_keys)

    async def health(self) -> dict[str, str]:
        self._check_open()
        return {"status": "ok"}

    async def status(self) -> dict[str, Any]:
        return {"model": self._served.names[0], "draining": self._draining, "workers": self.fleet.status()}

    async def flush_cache(self) -> dict[str, list[str]]:
        return {"flushed": await self.fleet.flush()}

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(name) for name in self._served.names]}

    async def model(self, name: str) -> dict[str, Any]:
        card = {"id": self._served.name(name), "object": "model", "created": self._created, "owned_by": "dsv4-serve"}
        return card | {"max_model_len": self.fleet.max_model_len() if self.fleet.serving() else None}

    async def drain(self, seconds: float) -> None:
        """Refuse new requests, give the running ones `seconds`, and then end them with an error."""
        self._draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.fleet.jobs:
                    await asyncio.sleep(0.05)
        for job in self.fleet.jobs:
            job.close(ApiError(503, "the server is shutting down"))
        await asyncio.sleep(0.5)  # the last bytes are still on their way

    def _generating(self, kind: Generating) -> Handler:
        async def generate(http: HttpRequest) -> Response:
            async with self._bodies.read(http) as data:
                limit = self._check_open()
                self.fleet.check_room()
                prepared, hashes = await asyncio.to_thread(self._prepare, kind, data, http.state.id, limit)
            job = await self._submit(prepared, hashes)
            http.state.reply, http.state.worker = prepared.reply, job.worker
            if prepared.stream:
                return EventStream(prepared.reply, job, self._config.keep_alive_seconds)
            return await whole_response(prepared.reply, job, http.receive)

        return generate

    def _counting(self, function: Callable[[Served, bytes, int], Json]) -> Handler:
        async def count(http: HttpRequest) -> Response:
            async with self._bodies.read(http) as data:
                limit = self._check_open()
                text = await asyncio.to_thread(lambda: encode(function(self._served, data, limit)))
            return Response(text, media_type="application/json")

        return count

    def _check_open(self) -> int:
        """Raise 503 unless a request could be served. Returns the longest that may be."""
        if self._draining:
            raise ApiError(503, "the server is shutting down")
        return self.fleet.max_model_len()

    def _prepare(self, kind: Generating, data: bytes, request_id: str, limit: int) -> tuple[Prepared, list[Hashes]]:
        prepared, hashes = kind.parse(data).prepare(self._served, request_id, limit), []
        for draws in prepared.draws:
            self._served.check(draws, limit)
            hashes.append(Hashes(draws[0].prompt, draws[0].cache_salt))
            for stride in self.fleet.strides:
                hashes[-1].chain(stride)
        return prepared, hashes

    async def _submit(self, prepared: Prepared, hashes: list[Hashes]) -> Job:
        """Place every choice, or none."""
        if sum(map(len, prepared.draws)) > (capacity := self.fleet.capacity()):
            raise ApiError(400, f"there are more choices than this cluster can run and queue, {capacity}", "n")
        job = Job()
        try:
            for draws, own in zip(prepared.draws, hashes, strict=True):
                for request in draws:
                    if job.size:
                        await asyncio.sleep(0)
                    self._check_open()
                    self.fleet.submit(job, request, own)
        except BaseException:
            job.close()
            raise
        return job
