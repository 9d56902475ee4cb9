"""fio, for timed runs and as a guest that keeps working while something else happens."""

import json
import math
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bench.process import BenchError, run

# Fresh seeds and refilled buffers: no compressor or deduplicator ever sees a byte twice.
COMMON = ["--thread", "--direct=1", "--randrepeat=0", "--refill_buffers", "--norandommap",
          "--lat_percentiles=1", "--percentile_list=50:99:99.9", "--group_reporting",
          "--output-format=json"]


@dataclass(frozen=True)
class Workload:
    name: str
    pattern: str
    block: str
    depth: int

    @property
    def direction(self) -> str:
        return "write" if "write" in self.pattern else "read"

    def arguments(self) -> list[str]:
        return [f"--rw={self.pattern}", f"--bs={self.block}", f"--iodepth={self.depth}"]


FILL = Workload("fill", "write", "1M", 4)


def timed(seconds: float) -> list[str]:
    return ["--time_based", f"--runtime={round(seconds * 1000)}ms"]


def run_fio(command: Sequence[str], direction: str, limit_seconds: float = 600) -> dict[str, Any]:
    """Returns fio's statistics for "read" or "write"."""
    output = run(command, limit_seconds)
    # A peer's engine may print its own messages around the report.
    if (start := output.find('{\n  "fio version"')) < 0:
        raise BenchError(f"fio gave no report:\n{output[:1000]}")
    job = json.JSONDecoder().raw_decode(output, start)[0]["jobs"][0]
    if job["error"] or not job[direction]["total_ios"]:
        raise BenchError(f"fio did no IO, or failed with error {job['error']}:\n{output[:1000]}")
    statistics: dict[str, Any] = job[direction]
    return statistics


@dataclass(frozen=True)
class Io:
    ended: float  # In Unix seconds.
    seconds: float
    direction: str
    size: int


def percentile(values: Sequence[float], fraction: float) -> float:
    if not values:
        raise BenchError("the guest finished no IO while it was being measured")
    return sorted(values)[math.ceil(fraction * len(values)) - 1]


@contextmanager
def guest(command: Sequence[str]) -> Iterator[list[Io]]:
    """Runs a fio job for as long as the block does. Afterwards the list holds its every IO."""
    ios: list[Io] = []
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as output:
        logging = [f"--write_lat_log={folder}/io", "--log_unix_epoch=1", "--log_entries=1000000"]
        process = subprocess.Popen([*command, *timed(600), *logging], stdin=subprocess.DEVNULL,
                                   stdout=output, stderr=output)
        try:
            # fio does not say when it has opened its volume; its log confirms it afterwards.
            time.sleep(1.5)
            began = time.time()
            yield ios
            lasted = process.poll() is None
            process.send_signal(signal.SIGINT)
            process.wait(timeout=60)
        except subprocess.TimeoutExpired as error:
            raise BenchError("the guest's IO has been stuck for a minute") from error
        finally:
            process.kill()
            process.wait()
        output.seek(0)
        text = output.read()
        if not lasted or json.loads(text[text.index("{"):])["jobs"][0]["error"]:
            raise BenchError(f"the guest failed:\n{text[:1000]}")
        for line in Path(folder, "io_lat.1.log").read_text().splitlines():
            ended_ms, nanoseconds, direction, size = map(int, line.split(",")[:4])
            ios.append(Io(ended_ms / 1e3, nanoseconds / 1e9, ("read", "write")[direction], size))
        if not ios or ios[0].ended > began:
            raise BenchError("the guest was slow to start. Is the machine busy?")
