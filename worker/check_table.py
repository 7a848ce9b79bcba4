"""The plain data of `dsv4 check`, and its table."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Options(NamedTuple):
    device: str
    shapes: str | None
    only: Sequence[str]
    folder: Path  # for the model's checkpoint


class Device(NamedTuple):
    name: str
    software: str
    workload: str
    activations: str
    flops: float  # a second, as measured
    bandwidth: float  # bytes a second, as measured


class Name(NamedTuple):
    check: str
    setting: str

    def __str__(self) -> str:
        return f"{self.check} {self.setting}"


class Result(NamedTuple):
    error: float | None = None
    seconds: float | None = None
    roofline: float | None = None  # the least possible time, over `seconds`
    bound: str | None = None  # "compute" or "memory"
    fault: str | None = None


_LINE = "{:<18} {:<8} {:>8} {:>12} {:>9} {:<8} {}"
HEADING = _LINE.format("check", "setting", "error", "time, us", "roofline", "bound", "result")


def describe(device: Device) -> str:
    return (
        f"Device:   {device.name}; {device.software}\n"
        f"Ceilings: {device.flops / 1e9:,.0f} GFLOP/s in {device.activations}, {device.bandwidth / 1e9:,.0f} GB/s\n"
        f"Kernels:  {device.workload}"
    )


def line(name: Name, result: Result) -> str:
    error = "-" if result.error is None else f"{result.error:.1e}"
    time = "-" if result.seconds is None else f"{result.seconds * 1e6:,.1f}"
    share = "-" if result.roofline is None else f"{result.roofline:.1%}"
    return _LINE.format(
        *name, error, time, share, result.bound or "-", f"FAIL {result.fault}" if result.fault else "ok"
    )
