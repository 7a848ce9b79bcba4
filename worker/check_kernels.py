"""Holds a kernel to its twin, and times it against the roofline."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial
from statistics import median

import torch

from dsv4.kernels import twin
from dsv4.kernels.cases import CASES, Output, differences
from dsv4.kernels.ops import Kernels
from dsv4.kernels.seeded import FLASH, NATIVE, PRO, Chunk, Operands, Setting, Shapes, decoding
from dsv4.model.weights import activation_dtype
from dsv4.worker.check_table import Device, Result
from dsv4.worker.check_timing import Timer
from dsv4.worker.memory import SCORING_ROWS

SHAPES = {"small": Shapes(512, 8, 2, 256, 256, 32, 256, 16, 128, 1024), "flash": FLASH, "pro": PRO}
SEQUENCES = 16


@dataclass(frozen=True)
class Workload:
    shapes: str
    activations: torch.dtype
    chunk: int
    context: int
    ranks: int

    @classmethod
    def of(cls, shapes: str | None, device: torch.device) -> Workload:
        on_gpu = device.type == "cuda"
        shapes = shapes or ("flash" if on_gpu else "small")
        chunk, context = (2048, 16384) if on_gpu else (256, 2048)
        return cls(shapes, activation_dtype(device, "native"), chunk, context, 1 if shapes == "small" else 8)

    def setting(self, case: str, step: str) -> Setting:
        rows = min(self.chunk, SCORING_ROWS) if case == "linear_head" else self.chunk  # the head never gets more
        chunks = decoding(SEQUENCES, self.context) if step == "decode" else (Chunk(self.context - rows, self.context),)
        return Setting(SHAPES[self.shapes], replace(NATIVE, activations=self.activations), chunks, self.ranks)

    def __str__(self) -> str:
        return (
            f"{self.shapes} shapes, dp_size {self.ranks}, context {self.context:,}; "
            f"decode has {SEQUENCES} rows, prefill {self.chunk:,}"
        )


def check_kernel(name: str, setting: Setting, timer: Timer, ceilings: Device) -> Result:
    backend = Kernels.for_device(timer.device).backend
    wanted = CASES[name](Operands(setting, timer.device, portable=False)).run(twin)
    case = CASES[name](Operands(setting, timer.device, portable=False))
    found = case.run(backend)
    fault = "; ".join(differences(found, wanted)) or None
    error = max(_error(found[key], wanted[key]) for key in wanted)

    # As a recording would hold it, without the Python that prepares the launch.
    (call,) = getattr(backend, "join", list)([partial(getattr(backend, case.op), *case.args)])
    seconds = median(timer.times(call))
    least, bound = max((case.flops / ceilings.flops, "compute"), (case.bytes / ceilings.bandwidth, "memory"))
    return Result(error, seconds, least / seconds, bound, fault)


def _error(found: Output, wanted: Output) -> float:
    """The largest difference, as a share of its row's largest value. NaN, which marks unused memory, counts as 0."""
    ours, theirs = (output.values.float().nan_to_num() for output in (found, wanted))
    peak = theirs.abs().amax(-1)
    return float(((ours - theirs).abs().amax(-1) / peak.where(peak > 0, 1)).max())
