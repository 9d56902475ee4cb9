"""The longest that a guest waits while every daemon is stopped and started in turn."""

import os
import signal
import time
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import BenchError, note, wait_until
from bench.report import Report, number, print_table
from bench.settings import Settings

# Never idle for long, so that no stall falls between two requests, and over every group.
GUEST = ["--rw=randrw", "--bs=4k", "--iodepth=8", "--rate_iops=500", "--size=32M"]
# Its leases make a new primary wait, and so the writer too.
READER = ["--rw=randread", "--bs=4k", "--rate_iops=500", "--size=32M"]
STALL_MS_MAX = 200


def has_ended(pid: int) -> bool:
    try:
        return "\nState:\tZ" in Path(f"/proc/{pid}/status").read_text()
    except (FileNotFoundError, ProcessLookupError):
        return True


def restart(cluster: Cluster, name: str, pid: int) -> tuple[float, float]:
    """Returns when that began, and when the cluster was whole again."""
    note(f"Restarts: {name}")
    began = time.time()
    os.kill(pid, signal.SIGTERM)
    wait_until(lambda: has_ended(pid), f"{name} to end")
    cluster.heal()
    return began, time.time()


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    stalls: dict[str, list[float]] = {}
    flaw = ""
    for _ in range(settings.scale.fault_rounds):
        daemons = cluster.query("status")["daemons"]
        with fio.guest(cluster.fio(PROTECTED, GUEST)) as ios, \
                fio.guest(cluster.fio(PROTECTED, READER)) as reads:
            began = time.time()
            # For comparison: what the machine does to a guest by itself.
            time.sleep(2)
            spans = {"(none)": (began, time.time())}
            for daemon in daemons:
                spans[daemon["name"]] = restart(cluster, daemon["name"], daemon["pid"])
        flaw = flaw or cluster.protection_flaw(began)
        for name, (start, end) in spans.items():
            during = [io.seconds for io in ios + reads
                      if io.ended >= start and io.ended - io.seconds <= end]
            if not during:
                raise BenchError(f"the guest did no IO while {name} restarted")
            stalls.setdefault(name, []).append(1e3 * max(during))
    report.sections["restarts"] = stalls
    report.at_most("Longest stall, every daemon restarted in turn",
                   max(max(trials) for name, trials in stalls.items() if name != "(none)"),
                   STALL_MS_MAX, " ms", flaw)
    print_table("Longest guest stall in a restart", ["Daemon", "Each trial, ms"],
                [[name, ", ".join(map(number, trials))] for name, trials in stalls.items()])
