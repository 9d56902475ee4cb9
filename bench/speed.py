"""Latency, IOPS, bandwidth and CPU of every target, in interleaved runs."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, dataclass
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, UNPROTECTED, Cluster
from bench.process import note
from bench.report import Report, number, print_table
from bench.settings import MIB, Settings
from bench.targets import ARK, CEPH, ArkVolume, BareFiles, Peer, Target, running_ceph

LATENCY = [fio.Workload("4 KiB write, depth 1", "randwrite", "4k", 1),
           fio.Workload("4 KiB read, depth 1", "randread", "4k", 1)]
IOPS = [fio.Workload("4 KiB write, depth 32", "randwrite", "4k", 32),
        fio.Workload("4 KiB read, depth 32", "randread", "4k", 32)]
BANDWIDTH = [fio.Workload("1 MiB sequential write", "write", "1M", 4),
             fio.Workload("1 MiB sequential read", "read", "1M", 4)]
WORKLOADS = LATENCY + IOPS + BANDWIDTH


@dataclass(frozen=True)
class Run:
    target: str
    workload: str
    mean_us: float
    p999_us: float
    iops: float
    mib_per_second: float
    cpu_us_per_io: float
    flaw: str


def busy_seconds() -> float:
    """CPU time of the whole machine, so that kernel threads and any peer's daemons count too."""
    user, nice, system, _idle, _waiting, irq, softirq = map(
        int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def fixed_cpu_seconds(target: Target) -> float:
    """What starting fio and checking the target cost, whatever the number of IOs."""
    costs = []
    for _ in range(3):
        before = busy_seconds()
        fio.run_fio(target.command(LATENCY[1], ["--number_ios=1"]), "read")
        target.settle(time.time())
        costs.append(busy_seconds() - before)
    return min(costs)


def measure(target: Target, workload: fio.Workload, seconds: float, fixed_cpu: float) -> Run:
    began, before = time.time(), busy_seconds()
    result = fio.run_fio(target.command(workload, fio.timed(seconds)), workload.direction)
    flaw = target.settle(began)
    cpu = max(busy_seconds() - before - fixed_cpu, 0)
    copies = target.copies(workload)
    return Run(target.name, workload.name,
               mean_us=result["lat_ns"]["mean"] / 1e3,
               p999_us=result["lat_ns"]["percentile"]["99.900000"] / 1e3,
               iops=result["iops"] / copies,
               mib_per_second=result["bw_bytes"] / copies / MIB,
               cpu_us_per_io=cpu * 1e6 * copies / result["total_ios"],
               flaw=flaw)


def headline(workload: fio.Workload) -> tuple[str, str]:
    """The field of a Run that matters most for the workload, and its unit."""
    if workload in LATENCY:
        return "mean_us", "µs"
    return ("iops", "IOPS") if workload in IOPS else ("mib_per_second", "MiB/s")


class Results:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.targets = list(dict.fromkeys(run.target for run in runs))

    def of(self, target: str, workload: fio.Workload) -> list[Run]:
        return [run for run in self.runs if (run.target, run.workload) == (target, workload.name)]

    def median(self, target: str, workload: fio.Workload, field: str) -> float:
        return statistics.median(float(getattr(run, field)) for run in self.of(target, workload))

    def ratio(self, other: str, workload: fio.Workload) -> float:
        field = headline(workload)[0]
        return self.median(ARK, workload, field) / self.median(other, workload, field)

    def flaw(self, target: str, workload: fio.Workload) -> str:
        return next((run.flaw for run in self.of(target, workload) if run.flaw), "")

    def summary(self, target: str, workload: fio.Workload) -> str:
        field = headline(workload)[0]
        values = [getattr(run, field) for run in self.of(target, workload)]
        return (f"{number(statistics.median(values))} ({number(min(values))}–{number(max(values))})"
                + (" *" if self.flaw(target, workload) else ""))

    def print(self) -> None:
        def table(title: str, targets: list[str], cell: Callable[[str, fio.Workload], str],
                  units: bool = False) -> None:
            print_table(title, ["", *targets], [
                [workload.name + (f", {headline(workload)[1]}" if units else ""),
                 *(cell(target, workload) for target in targets)] for workload in WORKLOADS])

        table("Speed: median (lowest–highest)", self.targets, self.summary, units=True)
        for workload in WORKLOADS:
            if flaw := self.flaw(ARK, workload):
                print(f"\n\\* {workload.name}: {flaw}.")
        table("Ark with protection on, as a multiple of each", self.targets[1:],
              lambda target, workload: number(self.ratio(target, workload)), units=True)
        table("Latency at p99.9, µs", self.targets,
              lambda target, workload: number(self.median(target, workload, "p999_us")))
        table("CPU per IO, µs", self.targets,
              lambda target, workload: number(self.median(target, workload, "cpu_us_per_io")))


def interleave(targets: list[Target], settings: Settings) -> list[Run]:
    fixed_cpu = {target: fixed_cpu_seconds(target) for target in targets}
    runs = []
    for turn in range(settings.scale.rounds):
        note(f"Speed: round {turn + 1} of {settings.scale.rounds}")
        # Whoever runs next inherits some background work, so the order changes.
        order = targets[turn % len(targets):] + targets[:turn % len(targets)]
        for workload in WORKLOADS:
            for target in reversed(order) if turn % 2 else order:
                runs.append(
                    measure(target, workload, settings.scale.run_seconds, fixed_cpu[target]))
    return runs


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    with ExitStack() as stack:
        others: list[Target] = []
        if settings.ceph:
            others.append(stack.enter_context(running_ceph(settings)))
        others += [Peer(name, [*arguments, f"--size={settings.scale.volume_mib}M"])
                   for name, arguments in settings.peers.items()]
        others.append(BareFiles(settings))
        for target in others:
            note(f"Filling: {target.name}")
            target.fill()
        volumes = [ArkVolume(cluster, PROTECTED), ArkVolume(cluster, UNPROTECTED)]
        results = Results(interleave([*volumes, *others], settings))
    report.sections["speed"] = [asdict(run) for run in results.runs]
    results.print()
    for workload in LATENCY + IOPS:
        ratio = results.ratio(CEPH, workload) if settings.ceph else None
        flaw = results.flaw(ARK, workload)
        if workload in LATENCY:
            report.at_most(f"{workload.name}: latency against Ceph", ratio, 1 / 3, "×", flaw)
        else:
            report.at_least(f"{workload.name}: IOPS against Ceph", ratio, 4, "×", flaw)
