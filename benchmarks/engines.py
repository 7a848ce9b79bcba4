"""Engine against engine on bench.json, in tokens a second: prefill, one-stream decode and 16-stream decode.

The engines take turns, each in a fresh process, and each figure is the median of the rounds.
`transformers` takes minutes, and runs in the first round only.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import torch
from common import abort_all, bench_model, prefill, print_table, prompt

from dsv4.model.cache import ModelCache
from dsv4.worker.engine import Engine
from dsv4.worker.memory import CPU_CACHE_MB, MB
from dsv4.worker.settings import EngineSettings

SHAPES = ((1, 2048), (16, 512))  # streams, context
STEPS = 64
Speeds = tuple[float, float, float]


def run_dsv4(folder: Path, threads: int, settings: EngineSettings) -> Speeds:
    torch.set_num_threads(threads)
    engine, speeds = Engine(folder, settings), []
    prefill(engine, [prompt(2048, "warm")], 1)
    for streams, context in SHAPES:
        start = time.perf_counter()
        prefill(engine, [prompt(context, (streams, index)) for index in range(streams)], 1000)
        prefilled = time.perf_counter()
        tokens = sum(len(engine.step()) for _ in range(STEPS))
        speeds += [streams * context / (prefilled - start), tokens / (time.perf_counter() - prefilled)]
        abort_all(engine)
    return speeds[0], speeds[1], speeds[3]


def memory_of_dsv4(folder: Path, threads: int) -> float:
    """The most that a worker's own memory grows by in the runs above, in MB, less its cache."""
    import_module("dsv4.kernels.cpu")  # the libraries' own
    import_module("torch._dynamo")
    torch.set_num_threads(threads)
    with mock.patch("dsv4.worker.engine.ModelCache", touched_cache):
        before, engine = private_bytes(), Engine(folder, EngineSettings(device="cpu"))
    peak, launch = 0, engine.runner.model.ops.launch

    def watched(*args: Any) -> None:
        nonlocal peak
        launch(*args)
        peak = max(peak, private_bytes())

    with engine.runner.model.ops.launching_with(watched):
        for streams, context in SHAPES:
            prefill(engine, [prompt(context, (streams, index)) for index in range(streams)], 1000)
            abort_all(engine)
    return (peak - before - CPU_CACHE_MB * MB) / 1e6


def touched_cache(*args: Any) -> ModelCache:
    with mock.patch("torch.empty", torch.zeros):  # so that all of it is resident, and can be subtracted
        return ModelCache(*args)


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


@torch.inference_mode()
def run_transformers(folder: Path, threads: int) -> Speeds:
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(threads)
    model, speeds, steps = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).float(), [], STEPS // 4
    model(torch.tensor([prompt(256, "warm")]))
    for streams, context in SHAPES:
        start = time.perf_counter()
        out = model(torch.tensor([prompt(context, (streams, index)) for index in range(streams)]), logits_to_keep=1)
        prefilled = time.perf_counter()
        for _ in range(steps):
            out = model(out.logits[:, -1].softmax(1).multinomial(1), cache=out.cache)
        speeds += [streams * context / (prefilled - start), streams * steps / (time.perf_counter() - prefilled)]
    return speeds[0], speeds[1], speeds[3]


def convert_to_gguf(source: Path, folder: Path) -> Path:
    """llama.cpp's own converter, told that the test tokenizer splits text like GPT-2's."""
    code = (
        "import runpy, sys; sys.path[:0] = [sys.argv[1], sys.argv[1] + '/gguf-py']; sys.argv = sys.argv[2:];"
        "from conversion.base import TextModel; TextModel.get_vocab_base_pre = lambda *_: 'gpt-2';"
        "runpy.run_path(sys.argv[0], run_name='__main__')"
    )
    script, gguf = source / "convert_hf_to_gguf.py", folder.parent / "bench.gguf"
    command = [sys.executable, "-c", code, source, script, folder, "--outtype", "f32", "--outfile", gguf]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return gguf


def run_llama_cpp(source: Path, gguf: Path, threads: int) -> Speeds:
    results = []
    for streams, context in SHAPES:
        options = f"-fa on -t {threads} -tb {threads} -npp {context} -ntg {STEPS} -npl {streams}"
        options += f" -c {streams * (context + 256)} --output-format jsonl"
        command = [str(source / "build/bin/llama-batched-bench"), "-m", str(gguf), *options.split()]
        lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
        results.append(json.loads(next(line for line in lines if line.startswith("{"))))
    return results[0]["speed_pp"], results[0]["speed_tg"], results[1]["speed_tg"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR", help="its source, with build/bin/llama-batched-bench")
    args = parser.parse_args()
    with bench_model() as folder:
        engines: dict[str, Callable[[], Speeds]] = {
            "dsv4, native": partial(run_dsv4, folder, args.threads, EngineSettings(device="cpu")),
            "dsv4, float32": partial(run_dsv4, folder, args.threads, EngineSettings(device="cpu", precision="float32")),
            "transformers, float32": partial(run_transformers, folder, args.threads),
        }
        if args.llama_cpp:
            gguf = convert_to_gguf(args.llama_cpp, folder)
            engines["llama.cpp"] = partial(run_llama_cpp, args.llama_cpp, gguf, args.threads)
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            rounds = [
                {name: pool.apply(run) for name, run in engines.items() if not (number and "transformers" in name)}
                for number in range(args.rounds)
            ]
            memory = pool.apply(memory_of_dsv4, (folder, args.threads))
        size = sum(shard.stat().st_size for shard in folder.glob("*.safetensors")) / 1e6

    speeds = {
        name: [statistics.median(each[name][at] for each in rounds if name in each) for at in range(3)]
        for name in engines
    }
    rows = [[name, *(f"{speed:,.0f}" for speed in own)] for name, own in speeds.items()]
    for peer in list(engines)[2:]:
        ratios = (ours / theirs for ours, theirs in zip(speeds["dsv4, native"], speeds[peer], strict=True))
        rows.append([f"native ÷ {peer.split(',')[0]}", *(f"{ratio:.2f}×" for ratio in ratios)])
    print_table(["", "Prefill, 2,048", "Decode, 1 × 2,048", "Decode, 16 × 512"], rows)
    print(f"\nMemory beyond cache and libraries: {memory:.0f} MB, {memory / size:.2f}× the checkpoint's {size:.0f} MB")


if __name__ == "__main__":
    main()
