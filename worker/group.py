"""A data-parallel group: its per-step agreement, its exchange of rows, and its sleep."""

from __future__ import annotations

import select
import socket
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from dsv4.worker.network import address_family

NAP_SECONDS = 1.0
"""An idle group agrees this often even so. That makes up for a lost ring, and shows a dead peer."""

# torch 2.13 renamed these two.
_all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
_reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)
_all_to_all = dist.all_to_all_single


class Solo:
    """A group of one, and the interface of any group."""

    rank, size = 0, 1
    waiting = False
    """It is in a collective, so if nothing moves, another rank is the likely cause."""
    asleep = False
    """It has nothing to do, and will not step until it is woken."""

    def __init__(self) -> None:
        self._bell = threading.Event()

    def agree(self, values: Sequence[int]) -> list[list[int]]:
        """Every rank's `values`. This is the only host collective of a step."""
        return [list(values)]

    def gather(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        out.copy_(rows)

    def scatter_sum(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        out.copy_(rows)

    def connect(self, device: torch.device) -> None:
        """Wait for every rank, then make one collective of each kind, so that NCCL takes its buffers now."""

    def sleep(self, has_work: Callable[[], bool]) -> None:
        """Block until some rank may have work. All ranks call this together."""
        self._bell.clear()
        if not has_work():
            self.asleep = True
            self._bell.wait()
            self.asleep = False

    def wake(self) -> None:
        """Call from any thread, after making `has_work` true."""
        self._bell.set()


class Group(Solo):
    """Ranks in separate processes: gloo on the host, NCCL for rows on GPUs, and a datagram to wake each other."""

    def __init__(self, rank: int, size: int, store: dist.Store, host: str, device: torch.device) -> None:
        """Meet the others at `store`. They reach this rank at `host`."""
        self.rank, self.size = rank, size
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
        self._rows = dist.new_group(backend="nccl") if device.type == "cuda" else None
        self._socket = socket.socket(address_family(host), socket.SOCK_DGRAM)
        self._socket.bind((host, 0))
        self._socket.setblocking(False)
        self._addresses = [self._socket.getsockname()] * size
        dist.all_gather_object(self._addresses, self._socket.getsockname())

    def agree(self, values: Sequence[int]) -> list[list[int]]:
        with suppress(OSError):  # earlier rings are spent: a rank whose work this agreement misses will ring again
            while True:
                self._socket.recv(1)
        everyone = torch.empty(self.size * len(values), dtype=torch.int64)
        self._collective(_all_gather, everyone, torch.tensor(values, dtype=torch.int64))
        return everyone.view(self.size, -1).tolist()

    def gather(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        if len(set(counts)) == 1:
            self._collective(_all_gather, out, rows, group=self._rows)
        else:  # all-gather needs equal sizes; all-to-all moves the true ones
            copies = torch.cat([rows] * self.size)
            self._collective(_all_to_all, out, copies, list(counts), [len(rows)] * self.size, group=self._rows)

    def scatter_sum(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        if len(set(counts)) == 1:
            self._collective(_reduce_scatter, out, rows, group=self._rows)
        else:
            parts = out.new_empty(self.size, *out.shape)
            sizes = [len(out)] * self.size, list(counts)
            self._collective(_all_to_all, parts.flatten(0, 1), rows, *sizes, group=self._rows)
            torch.sum(parts, 0, out=out)

    def connect(self, device: torch.device) -> None:
        self.agree([0])
        for counts in ((1,) * self.size, tuple(range(1, self.size + 1))):
            own, everyone = (torch.zeros(rows, 8, device=device) for rows in (counts[self.rank], sum(counts)))
            self.gather(own, counts, everyone)
            self.scatter_sum(everyone, counts, own)

    def sleep(self, has_work: Callable[[], bool]) -> None:
        if has_work():
            self.wake()
        else:
            waiter = select.poll()
            waiter.register(self._socket, select.POLLIN)
            waiter.poll(1000 * NAP_SECONDS)

    def wake(self) -> None:
        for address in self._addresses:
            with suppress(OSError):
                self._socket.sendto(b"!", address)

    def _collective(self, function: Callable[..., object], *args: object, **options: object) -> None:
        self.waiting = True
        function(*args, **options)
        self.waiting = False
