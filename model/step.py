"""What a forward pass is told, and what it needs from its group."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dsv4.kernels.operands import Batch


@dataclass(frozen=True)
class Step:
    """One rank's rows. Prefill, decode and idle differ only in how many each sequence has."""

    ids: Tensor  # int32 [T]; PAD for pad rows
    batch: Batch
    counts: tuple[int, ...]  # T on each rank of the group
    longest: int  # no sequence of this rank ends past this


class Exchange(Protocol):
    """Moves rows between the ranks that share the routed experts. Every rank makes every call."""

    rank: int
    size: int

    def gather(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        """Fill `out` with every rank's rows, in the order of the ranks."""

    def scatter_sum(self, rows: Tensor, counts: tuple[int, ...], out: Tensor) -> None:
        """Fill `out` with this rank's part of the sum of all ranks' `rows`."""
