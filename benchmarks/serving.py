"""Throughput of 16 streams on bench.json through `dsv4 serve`, beside the bare engine's. The client shares the cores."""

import statistics
import subprocess
import sys
import time
from pathlib import Path

from common import CONFIG, bench_model, print_table, prompt

from dsv4.cluster.bench.runner import measure
from dsv4.cluster.bench.workloads import Random
from dsv4.worker.engine import Engine
from dsv4.worker.messages import Request
from dsv4.worker.settings import EngineSettings

STREAMS, INPUT, OUTPUT = 16, 32, 256  # mostly decode, where serving costs most
TURNS, ROUNDS = 2, 3


def bare(engine: Engine, seed: int) -> float:
    start = time.perf_counter()
    for index in range(STREAMS):
        engine.add(Request(str(index), prompt(INPUT, (seed, index)), OUTPUT, 1, seed=index, ignore_eos=True))
    tokens = 0
    while engine.scheduler.sequences:
        tokens += len(engine.step())
    return tokens / (time.perf_counter() - start)


def served(url: str) -> float:
    options = {"requests": STREAMS, "concurrency": STREAMS, "temperature": 1, "vocab_size": CONFIG["vocab_size"]}
    report = measure(url, Random(input_tokens=INPUT, output_tokens=OUTPUT), **options)
    assert not report["requests"]["failed"]
    return report["throughput"]["output_tokens_per_s"]


def with_server(folder: Path) -> list[float]:
    (folder / "serve.yaml").write_text("device: cpu")
    command = [Path(sys.executable).with_name("dsv4"), "serve", folder, "--port", 0, "--config", folder / "serve.yaml"]
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as server:
        try:
            url = next(line.split()[3] for line in server.stdout or () if line.startswith("Serving "))
            return [served(url) for _ in range(ROUNDS)]
        finally:
            server.terminate()
            server.communicate()


def main() -> None:
    with bench_model() as folder:
        engine = Engine(folder, EngineSettings(device="cpu", prefix_cache=False))
        alone: list[float] = []
        through: list[float] = []
        for _ in range(TURNS):  # the bare engine runs with no Ray, which takes a share of two cores even when idle
            alone += [bare(engine, seed) for seed in range(ROUNDS)]
            through += with_server(folder)
    speeds = statistics.median(alone), statistics.median(through)
    print_table(["Bare engine", "Through Serve", "Ratio"], [[*map(round, speeds), f"{speeds[1] / speeds[0]:.0%}"]])


if __name__ == "__main__":
    main()
