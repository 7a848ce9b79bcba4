"""The ingress as a Serve replica: the HTTP routes, over the workers that Serve says are running."""

import asyncio
import logging
import socket

import uvicorn
from fastapi import FastAPI
from ray.serve.handle import DeploymentHandle

from dsv4.cluster.api.guards import access_log
from dsv4.cluster.api.routes import Api
from dsv4.cluster.api.served import Served
from dsv4.cluster.config import Config
from dsv4.cluster.fleet import Fleet
from dsv4.cluster.wire import Address
from dsv4.model.source import locate
from dsv4.worker.network import address_family


class Ingress:
    async def __init__(  # type: ignore[misc]
        self, config: Config, source: str | None, workers: DeploymentHandle, listen: bool
    ) -> None:
        """With `listen`, this replica takes the config's port itself, as well as what Serve's proxy sends it."""

        async def discover() -> list[Address]:
            replies = await workers.broadcast("address").results_async(timeout_s=5, return_exceptions=True)
            return [reply for reply in replies if isinstance(reply, Address)]

        folder = await asyncio.to_thread(locate, source, weights=False)
        self._config, served = config, await asyncio.to_thread(Served, folder, config)
        self._api = Api(Fleet(discover, config.max_waiting, config.routing), served, config)
        if config.access_log:
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
            access_log.handlers, access_log.propagate = [handler], False
            access_log.setLevel(logging.INFO)
        if listen:
            listener = socket.create_server(
                (config.host, config.port), family=address_family(config.host), reuse_port=config.ingresses > 1
            )
            options = uvicorn.Config(self._api.app, log_level="warning", lifespan="off", timeout_keep_alive=90)
            self._server = asyncio.create_task(uvicorn.Server(options).serve([listener]))

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._api.app

    async def ready(self) -> int:
        """Wait until every worker serves. Returns the longest request that they take."""
        while len(self._api.fleet.serving()) < self._config.workers:
            await asyncio.sleep(0.05)
        return self._api.fleet.max_model_len()

    async def drain(self) -> None:
        await self._api.drain(self._config.drain_seconds)
