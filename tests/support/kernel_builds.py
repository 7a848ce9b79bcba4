"""Compile the kernels as the real models launch them, and print a line of JSON for each variant.

    python tests/support/kernel_builds.py TARGET PRECISION [CASE ...]

Run it without TRITON_INTERPRET. The target "warm" compiles nothing, and lists the variants that a warm-up misses.
VARIANTS=first compiles each kernel once.
"""

import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from unittest import mock

from triton_tools import TARGETS, Compiler, Launch, intercepted_launches, registers_and_stack

from dsv4.kernels import gpu
from dsv4.kernels.cases import CASES
from dsv4.kernels.gpu import tiles
from dsv4.kernels.seeded import EXACT, FLASH, NATIVE, PRO, Chunk, Operands, Setting, decoding

PRECISIONS = {"native": NATIVE, "float32": EXACT, "base": replace(NATIVE, experts="fp8", kv="bf16", index="index_fp8")}
EVERY_VARIANT = os.environ.get("VARIANTS") != "first"
LONGEST = 1 << 20
SERVING = (decoding(2, LONGEST), decoding(256, 8192), (Chunk(LONGEST - 8192, LONGEST),))


def launches(names: Iterable[str], settings: Iterable[Setting]) -> Iterator[tuple[str, Launch]]:
    for setting in settings:
        make = Operands(setting, "meta")
        for name in names:
            case = CASES[name](make)
            with intercepted_launches() as listed:
                case.launch(gpu)
            yield from ((name, launch) for launch in listed)


def build(target: str, precision: str, names: Iterable[str]) -> Iterator[dict]:
    compiler, built = Compiler(TARGETS[target][0]), set()
    settings = [Setting(shapes, PRECISIONS[precision], chunks) for shapes in (FLASH, PRO) for chunks in SERVING]
    with mock.patch.object(tiles, "shared_bytes", lambda device: TARGETS[target][1]):
        for name, launch in launches(names, settings):
            assert max(launch.grid[1:], default=0) < 1 << 16, launch
            if (variant := compiler.variant(launch) if EVERY_VARIANT else launch.name) in built:
                continue
            built.add(variant)
            compiled = compiler.compile(launch)
            code = compiled.asm.get("ptx") or compiled.asm["amdgcn"]
            registers, stack = registers_and_stack(compiled) if "cubin" in compiled.asm else (None, None)
            yield {
                "case": name,
                "kernel": launch.name,
                "grid": launch.grid,
                "shared": compiled.metadata.shared,
                "tensor_memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
                "registers": registers,
                "stack": stack,
                "matrix": sorted(set(re.findall(r"\b(wgmma|tcgen05\.mma|mma\.sync|v_mfma)", code))),
            }


def missed_by_warm_up(precision: str, names: Iterable[str]) -> Iterator[dict]:
    compiler, form = Compiler(TARGETS["sm_90"][0]), PRECISIONS[precision]
    warm_up = [Setting(FLASH, form, (Chunk(0, rows),)) for rows in gpu.WARM_ROWS]
    warm = {compiler.variant(launch) for _, launch in launches(names, warm_up)}
    steps = [*SERVING, decoding(1, 5), decoding(17, 999), (Chunk(3, 260), None, Chunk(70001, 70034))]
    for name, launch in launches(names, [Setting(FLASH, form, chunks) for chunks in steps]):
        if compiler.variant(launch) not in warm:
            yield {"case": name, "variant": compiler.variant(launch)}


if __name__ == "__main__":
    target, precision, names = sys.argv[1], sys.argv[2], sys.argv[3:] or list(CASES)
    for line in missed_by_warm_up(precision, names) if target == "warm" else build(target, precision, names):
        print(json.dumps(line), flush=True)
