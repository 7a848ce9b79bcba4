"""The checks that one process of `dsv4 check` can run."""

import gc
import platform
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from dsv4.kernels.cases import CASES
from dsv4.model.config import SetupError
from dsv4.model.weights import activation_dtype
from dsv4.worker.check_kernels import Workload, check_kernel
from dsv4.worker.check_model import MODEL_CHECKS, check_model
from dsv4.worker.check_table import Device, Name, Options, Result
from dsv4.worker.check_timing import Timer
from dsv4.worker.engine import pick_device
from dsv4.worker.settings import EngineSettings


class Suite:
    def __init__(self, options: Options, measured: Device | None) -> None:
        """Measures the device's ceilings, unless an earlier process has."""
        torch.set_float32_matmul_precision("highest")  # TF32 would put the twins off by 1e-3
        wanted: Any = options.device
        self.device = pick_device(EngineSettings(device=wanted))
        self._workload, self._timer = Workload.of(options.shapes, self.device), Timer(self.device)

        checks: dict[Name, Callable[[], Result]] = {
            Name(case, step): partial(self._kernel, case, step) for step in ("decode", "prefill") for case in CASES
        }
        checks |= {name: partial(check_model, name, options.folder, self.device) for name in MODEL_CHECKS}
        self.checks = {name: run for name, run in checks.items() if any(t in str(name) for t in options.only or [""])}
        if not self.checks:
            known = ", ".join(dict.fromkeys(name.check for name in checks))
            raise SetupError(f"no check matches {' or '.join(options.only)}; there are {known}")
        self.measured = measured or self._measure()

    def run(self, name: Name) -> Result:
        try:
            return self.checks[name]()
        except Exception as error:
            traceback.print_exc()
            return Result(fault=f"{type(error).__name__}: {error}".splitlines()[0])

    def device_works(self) -> bool:
        if self.device.type == "cuda":
            try:
                torch.cuda.synchronize()
                gc.collect()  # the last check's graphs must not be freed during the next one's capture
            except RuntimeError:
                return False
            # A failed capture can leave its stream current.
            return torch.cuda.current_stream() == torch.cuda.default_stream()
        return True

    def _kernel(self, case: str, step: str) -> Result:
        return check_kernel(case, self._workload.setting(case, step), self._timer, self.measured)

    def _measure(self) -> Device:
        on_gpu, dtype = self.device.type == "cuda", activation_dtype(self.device, "native")
        name = torch.cuda.get_device_name(self.device) if on_gpu else _processor()
        compiler = import_module("triton" if on_gpu else "numba")
        software = f"torch {torch.__version__}, {compiler.__name__} {compiler.__version__}"
        ceilings = self._timer.peak_flops(dtype), self._timer.peak_bandwidth()
        return Device(name, software, str(self._workload), str(dtype).removeprefix("torch."), *ceilings)


def _processor() -> str:
    name = platform.machine()
    with suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), name)
    return f"{name}, threads: {torch.get_num_threads()}"
