"""System calls, flushes and device bytes for each write.

All are counted over the whole machine, so that any peer is counted alike. Tracing system calls
slows them, so these runs are apart from the timed ones.
"""

import os
import tempfile
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from bench import fio
from bench.process import BenchError, note, run
from bench.report import number, print_table
from bench.targets import FioTarget
from bench.workloads import WRITE_1, WRITE_32

SYSTEM_CALLS = "raw_syscalls:sys_enter"
COLUMNS = {"system_calls": "System calls", "client_calls": "Of those, the client's",
           "flushes": "Flushes", "device_kib": "KiB to the disk"}


@dataclass(frozen=True)
class Count:
    target: str
    workload: str
    per_write: dict[str, float]  # By the keys of COLUMNS, less those that cannot be counted here.


def perf(scope: list[str], output: Path) -> list[str]:
    return ["perf", "stat", *scope, "-x,", "-e", SYSTEM_CALLS, "-o", str(output), "--"]


def can_trace() -> bool:
    try:
        run([*perf(["-a"], Path(os.devnull)), "true"])
    except BenchError as error:
        note(f"System calls are not counted, as perf cannot trace them (it needs root): {error}")
        return False
    return True


def traced_calls(output: Path) -> int:
    return next(int(line.split(",")[0]) for line in output.read_text().splitlines()
                if SYSTEM_CALLS in line)


def disk_counters(folder: Path) -> dict[str, float]:
    """Empty if the folder's filesystem is not on one block device."""
    device = folder.stat().st_dev
    node = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    if not node.exists():
        return {}
    # Only a whole disk counts its flushes.
    fields = ((node.parent if (node / "partition").exists() else node) / "stat").read_text().split()
    return {"flushes": int(fields[15]), "device_kib": int(fields[6]) / 2}


def count(command: list[str], direction: str, folder: Path,
          trace: bool) -> tuple[int, dict[str, float]]:
    """The IOs of a fio command, and what the counters rose by."""
    with tempfile.TemporaryDirectory() as outputs:
        machine, client = Path(outputs, "machine"), Path(outputs, "client")
        tracers = perf(["-a"], machine) + perf([], client) if trace else []
        before = disk_counters(folder)
        ios = fio.run_fio(tracers + command, direction)["total_ios"]
        risen = {key: value - before[key] for key, value in disk_counters(folder).items()}
        if trace:
            risen |= {"system_calls": traced_calls(machine), "client_calls": traced_calls(client)}
    return ios, risen


def measure(targets: list[FioTarget], folder: Path, seconds: float) -> list[dict[str, Any]]:
    """Prints the table, and returns it for the JSON."""
    note("Counting system calls, flushes and device bytes")
    trace = can_trace()
    counts = []
    for target in targets:
        _, fixed = count(target.one_io(), "read", folder, trace)
        for workload in (WRITE_1, WRITE_32):
            target.get_ready()
            ios, risen = count(target.command(workload, fio.timed(seconds)), "write", folder, trace)
            target.settle(time.time())
            writes = ios / target.copies(workload)
            per_write = {key: max(value - fixed[key], 0) / writes for key, value in risen.items()}
            if trace and per_write["system_calls"] < 0.9 * per_write["client_calls"]:
                note(f"Other work on the machine spoiled the count of {target.name}'s system calls")
                del per_write["system_calls"]
            counts.append(Count(target.name, workload.name, per_write))
    print_table("For each write, over three replicas", ["Work", "", *COLUMNS.values()], [
        [each.workload, each.target, *(number(each.per_write.get(key)) for key in COLUMNS)]
        for each in sorted(counts, key=lambda each: each.workload)])
    return [asdict(each) for each in counts]
