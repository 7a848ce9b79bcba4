"""Runs an engine on a thread of its own, between an inbox and a callback."""

import gc
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable

import torch

from dsv4.worker.engine import Engine
from dsv4.worker.messages import Command, Flush, Output, Report, RequestError

logger = logging.getLogger(__name__)


class EngineLoop:
    def __init__(
        self, engine: Engine, threads: int, report: Callable[[Report], object], failed: Callable[[Exception], object]
    ) -> None:
        """Both callbacks run on the engine's thread: `report` after each step, and `failed` as its last act."""
        self._engine, self._report, self._failed = engine, report, failed
        self._inbox: deque[Command] = deque()
        threading.Thread(target=self._run, args=(threads,), name="engine", daemon=True).start()

    def submit(self, commands: Iterable[Command]) -> None:
        """Any thread may call this."""
        self._inbox.extend(commands)
        self._engine.group.wake()

    def _run(self, threads: int) -> None:
        engine = self._engine
        try:
            torch.set_num_threads(threads)  # both of these are per thread
            if engine.device.type == "cuda":
                torch.cuda.set_device(engine.device)
            gc.freeze()  # a full collection of the model's objects would stall the group
            while True:
                taken, outputs = self._take_commands()
                outputs += engine.step()
                self._report(Report(taken, outputs, engine.cache.tiers.take_changes(), engine.load()))
                if engine.group_idle:
                    engine.group.sleep(lambda: bool(self._inbox))
        except Exception as error:
            logger.exception("The engine stopped")
            self._failed(error)

    def _take_commands(self) -> tuple[list[str], list[Output]]:
        taken, refusals = [], []
        for _ in range(len(self._inbox)):
            command = self._inbox.popleft()
            if isinstance(command, str):
                self._engine.abort(command)
                continue
            taken.append(command.id)
            if isinstance(command, Flush):
                self._engine.cache.flush()
                continue
            try:
                self._engine.add(command)
            except RequestError as error:
                refusals.append(Output(command.id, finish="refused", error=str(error)))
        return taken, refusals
