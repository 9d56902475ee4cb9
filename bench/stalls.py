"""The longest that a guest waits when a chunk server dies or hangs."""

import os
import signal
import time

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import note
from bench.report import Report, number, print_table
from bench.settings import Settings

# Random IO reaches every placement group, and so the victim as both primary and replica.
GUEST = ["--rw=randrw", "--bs=4k", "--iodepth=8"]
FAULTS = {"killed": (signal.SIGKILL, 1), "hung": (signal.SIGSTOP, 3)}


def longest_stall(cluster: Cluster, victim: int, fault: signal.Signals, seconds: float) -> float:
    pid = cluster.chunk_servers()[victim]["pid"]
    try:
        # The guest ends only when its last IO has, so a longer stall is still measured in full.
        with fio.guest(cluster.fio(PROTECTED, GUEST)) as ios:
            os.kill(pid, fault)
            time.sleep(seconds)
    finally:
        if fault == signal.SIGSTOP:
            os.kill(pid, signal.SIGCONT)
    cluster.heal()
    return max(io.seconds for io in ios)


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    stalls = {}
    for name, (fault, goal_seconds) in FAULTS.items():
        note(f"Stalls: a {name} server")
        stalls[name] = [longest_stall(cluster, turn % 3, fault, goal_seconds + 1)
                        for turn in range(settings.scale.fault_rounds)]
        report.at_most(f"Longest stall, {name} server", max(stalls[name]), goal_seconds, " s")
    report.sections["stalls"] = stalls
    print_table("Longest guest stall", ["Server", "Each trial, s"],
                [[name, ", ".join(map(number, trials))] for name, trials in stalls.items()])
