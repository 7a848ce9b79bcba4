"""What the benchmarks share: the model, prompts, and tables."""

import json
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from dsv4.model.synthetic import write_checkpoint
from dsv4.worker.engine import Engine
from dsv4.worker.messages import Request

HERE = Path(__file__).parent
CONFIG = json.loads((HERE / "bench.json").read_text())
STEP_SECONDS = 0.01
"""The pace of servers that compute nothing."""


@contextmanager
def bench_model() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name, "bench")
        write_checkpoint(CONFIG, folder, seed=0)
        for file in (HERE.parent / "tests/data/flash-mini").glob("tokenizer*.json"):
            shutil.copyfile(file, folder / file.name)
        yield folder


def prompt(length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(3, CONFIG["vocab_size"]), k=length)


def prefill(engine: Engine, prompts: Sequence[Sequence[int]], max_tokens: int) -> None:
    """Step until every prompt has its first token. Sampling keeps the streams, and so their experts, varied."""
    waiting = {str(index) for index in range(len(prompts))}
    for index, tokens in enumerate(prompts):
        engine.add(Request(str(index), tokens, max_tokens, temperature=1, seed=index, ignore_eos=True))
    while waiting:
        waiting -= {output.id for output in engine.step()}


def abort_all(engine: Engine) -> None:
    for name in list(engine.scheduler.sequences):
        engine.abort(name)


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
