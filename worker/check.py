"""`dsv4 check`: kernels against their twins, graph replay and model parity, on this machine's device.

The checks run in a child process, which is replaced if it dies: after a bad address, CUDA refuses all further work.
Only the child imports torch.
"""

import argparse
import json
import math
import multiprocessing
import signal
import sys
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from pathlib import Path

from dsv4.model.config import SetupError
from dsv4.worker.check_table import HEADING, Device, Name, Options, Result, describe, line


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("only", nargs="*", metavar="TEXT", help="run the rows whose check and setting contain any of these")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto", help="default: a GPU if there is one")
    add("--shapes", choices=["small", "flash", "pro"], help="the kernels' sizes (default: flash; small on a CPU)")
    add("--json", type=Path, metavar="FILE", help="write the results here too")


def run(args: argparse.Namespace) -> int:
    """Print the table as its rows finish. Returns 1 if any failed, and raises SetupError if none can run."""
    _save(args.json, None, {})  # a bad path shows before the wait
    print("Checking. A first run compiles the kernels, which can take minutes.", flush=True)
    device, results = None, dict[Name, Result]()
    with tempfile.TemporaryDirectory(prefix="dsv4-check-") as folder:
        for message in _supervise(Options(args.device, args.shapes, args.only, Path(folder))):
            if isinstance(message, Device):
                device = message
                print(describe(device), "", HEADING, sep="\n", flush=True)
            else:
                name, results[name] = message
                print(line(*message), flush=True)
            _save(args.json, device, results)
    failed = [str(name) for name, result in results.items() if result.fault]
    verdict = f"{len(failed)} failed: {', '.join(failed)}" if failed else "none failed"
    print(f"\n{len(results) - len(failed)} passed, {verdict}")
    return 1 if failed else 0


def _supervise(options: Options) -> Iterator[Device | tuple[Name, Result]]:
    """The device, then each check's result, from as many children as that takes."""
    context = multiprocessing.get_context("spawn")
    device: Device | None = None
    left: list[Name] = []
    while device is None or left:
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_child, args=(theirs, options, device, left), daemon=True)
        child.start()
        theirs.close()
        try:
            if device is None:
                if isinstance(first := ours.recv(), SetupError):
                    raise first
                device, left = first
                yield first[0]
            while left and (result := ours.recv()):  # None: the child's device is lost
                yield left.pop(0), result
            child.join(10)  # with a lost device, it may never finish exiting
        except EOFError:
            child.join()
            status = child.exitcode or 0
            fault = f"the process died: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
            if device is None:
                raise SetupError(f"{fault}, before the first check") from None
            yield left.pop(0), Result(fault=fault)
        finally:
            child.kill()
            ours.close()


def _child(parent: Connection, options: Options, device: Device | None, names: list[Name]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends this process

    from dsv4.worker.check_suite import Suite

    try:
        suite = Suite(options, device)
    except SetupError as error:
        parent.send(error)
        return
    if device is None:
        parent.send((suite.measured, names := list(suite.checks)))
    for name in names:
        parent.send(suite.run(name))
        if not suite.device_works():
            parent.send(None)
            return


def _save(path: Path | None, device: Device | None, results: dict[Name, Result]) -> None:
    if path is None:
        return
    rows = [name._asdict() | result._asdict() for name, result in results.items()]
    for row in rows:  # JSON has no NaN
        row["error"] = row["error"] if math.isfinite(row["error"] or 0) else None
    try:
        path.write_text(json.dumps({"device": device and device._asdict(), "rows": rows}, indent=1) + "\n")
    except OSError as error:
        raise SetupError(f"cannot write {path}: {error.strerror}") from None


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dsv4.worker.check", description=__doc__.splitlines()[0])
    add_arguments(parser)
    try:
        return run(parser.parse_args())
    except SetupError as error:
        print(f"dsv4: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
