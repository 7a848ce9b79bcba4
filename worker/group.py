"""A data-parallel group: its per-step agreement, its exchange of rows, and its sleep."""

from __future__ import annotations

import socket
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

FOREVER = timedelta(days=3650)

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


class Solo:
    """A group of one, and the interface of any group."""

    rank, size = 0, 1

    def __init__(self) -> None:
        self._bell = threading.Event()

    def agree(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's `values`. This is the only host collective of a step."""
        return [list(values)]

    def gather(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        out.copy_(rows)

    def scatter_sum(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        out.copy_(rows)

    def sleep(self, has_work: Callable[[], bool]) -> None:
        """Block until some rank has work. All ranks call this together."""
        self._bell.clear()
        if not has_work():
            self._bell.wait()

    def wake(self) -> None:
        """Call from any thread, after making `has_work` true."""
        self._bell.set()


def listen(host: str) -> socket.socket:
    """Rank 0's meeting place. Left to itself, torch would listen on every interface."""
    return socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET)


class Group(Solo):
    """Ranks in separate processes: gloo on the host, and NCCL for rows on GPUs."""

    def __init__(
        self, rank: int, size: int, host: str, port: int, device: torch.device, listener: socket.socket | None = None
    ) -> None:
        """Join the others at rank 0's `host` and `port`. Rank 0 passes the socket that it got from `listen`."""
        self.rank, self.size = rank, size
        descriptor = listener.detach() if listener else None
        self._store = dist.TCPStore(host, port, size, rank == 0, master_listen_fd=descriptor)
        dist.init_process_group("gloo", store=self._store, rank=rank, world_size=size)
        self._rows = dist.new_group(backend="nccl") if device.type == "cuda" else None
        # A client is held while it waits, so ringing needs another.
        self._ringer = dist.TCPStore(host, port, is_master=False, wait_for_workers=False)
        self._lock = threading.Lock()
        self._asleep = False
        self._naps = 0

    def agree(self, values: Sequence[int]) -> list[list[int]]:
        everyone = torch.empty(self.size * len(values), dtype=torch.int64)
        _all_gather(everyone, torch.tensor(values, dtype=torch.int64))
        return everyone.view(self.size, -1).tolist()

    def gather(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        if len(set(counts)) == 1:
            _all_gather(out, rows, group=self._rows)
        else:  # all-gather needs equal sizes; all-to-all moves the true ones
            copies = torch.cat([rows] * self.size)
            dist.all_to_all_single(out, copies, list(counts), [len(rows)] * self.size, group=self._rows)

    def scatter_sum(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        if len(set(counts)) == 1:
            _reduce_scatter(out, rows, group=self._rows)
        else:
            parts = out.new_empty(self.size, *out.shape)
            dist.all_to_all_single(parts.flatten(0, 1), rows, [len(out)] * self.size, list(counts), group=self._rows)
            torch.sum(parts, 0, out=out)

    def sleep(self, has_work: Callable[[], bool]) -> None:
        if self.rank == 0:  # an agreement lies between two naps, so nobody waits for the last one's key
            self._store.delete_key(f"wake/{self._naps}")
        with self._lock:
            self._naps += 1
            self._asleep = True
        if has_work():
            self.wake()
        self._store.wait([f"wake/{self._naps}"], FOREVER)
        with self._lock:
            self._asleep = False

    def wake(self) -> None:
        with self._lock:
            if self._asleep:
                self._asleep = False
                self._ringer.set(f"wake/{self._naps}", "1")
