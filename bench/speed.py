"""Latency, IOPS, bandwidth and CPU of every target, in interleaved runs on aged devices."""

import os
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from bench import counters, fio, ratios, workloads
from bench.cluster import PROTECTED, UNPROTECTED, running_cluster
from bench.process import BenchError, note, proc_figure
from bench.report import Report, number
from bench.runs import Run, Runs
from bench.settings import DISK, MIB, Medium, Scale, Settings
from bench.targets import (CEPH, ArkVolume, BareFiles, FioTarget, Peer, ProtectedVolume, QemuImg,
                           Target, running_ceph)

# Large writes undo the ageing, so they wait until everything else has had all its rounds.
PHASES = [[*workloads.SMALL, workloads.LARGE_READ], [workloads.LARGE_WRITE]]


def busy_seconds() -> float:
    """CPU time of the whole machine, so that kernel threads and any peer's daemons count too."""
    user, nice, system, _idle, _waiting, irq, softirq = map(
        int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")


def fixed_cost(target: Target) -> tuple[float, float]:
    """Seconds of CPU and of waiting to start the client and check the target, whatever the IOs."""
    cpu, wall = [], []
    for _ in range(3):
        began, before = time.time(), busy_seconds()
        target.start_and_stop()
        target.settle(began)
        cpu.append(busy_seconds() - before)
        wall.append(time.time() - began)
    return min(cpu), min(wall)


def measure(target: Target, workload: fio.Workload, seconds: float,
            fixed: tuple[float, float]) -> Run:
    target.get_ready()
    began, before = time.time(), busy_seconds()
    sample = target.sample(workload, seconds)
    flaw = target.settle(began)
    cpu = max(busy_seconds() - before - fixed[0], 0)
    overrun = max(time.time() - began - fixed[1] - sample.ios / sample.iops, 0)
    return Run(target.name, workload.name, sample.mean_us, sample.p999_us, sample.iops,
               sample.mib_per_second, cpu * 1e6 / sample.ios, overrun, flaw)


def interleave(targets: list[Target], scale: Scale, phases: list[list[fio.Workload]]) -> Runs:
    fixed = {target: fixed_cost(target) for target in targets}
    runs = []
    for phase in phases:
        for turn in range(scale.rounds):
            note(f"Round {turn + 1} of {scale.rounds}, from '{phase[0].name}'")
            # Whoever runs next inherits some background work, so the order changes.
            order = targets[turn % len(targets):] + targets[:turn % len(targets)]
            runs += [measure(target, workload, scale.run_seconds, fixed[target])
                     for workload in phase for target in (order[::-1] if turn % 2 else order)
                     if target.takes(workload)]
    return Runs(runs)


def age(targets: list[FioTarget], scale: Scale) -> dict[str, float]:
    reached = {}
    for target in targets:
        note(f"Ageing: {target.name}")
        # Ceph would take ten times as long as the others.
        limit = scale.watch_seconds if target.name == CEPH else None
        reached[target.name] = target.age(scale.volume_mib, limit)
        target.settle(time.time())
    return reached


def measure_medium(medium: Medium, memory: Path, settings: Settings,
                   results: dict[str, Any]) -> Runs:
    scale = settings.scale
    folder = settings.folder if medium.name == DISK else memory
    stores = memory / "stores"
    note(f"Speed on {medium.name}")
    with ExitStack() as stack:
        cluster = stack.enter_context(running_cluster(
            replace(settings, folder=folder), "ark-speed", 3, [PROTECTED, UNPROTECTED], spare_mib=0,
            options=["--store-path", str(stores)]))
        peers: list[FioTarget] = [Peer(name, [*arguments, f"--size={scale.volume_mib}M"])
                                  for name, arguments in medium.peers.items()]
        if medium.ceph:
            peers.append(stack.enter_context(running_ceph(settings, "ceph")))
        floor = BareFiles(folder, scale.volume_mib)
        for target in (*peers, floor):
            note(f"Filling: {target.name}")
            target.fill()
        ours = [ArkVolume(cluster, UNPROTECTED), ProtectedVolume(cluster, stores)]
        results["aged"] = age([*ours, *peers], scale)
        status = cluster.query("status")
        results["fullness"] = status["used"] / status["capacity"]
        print(f"\nOn {medium.name}, Ark's devices are {results['fullness']:.0%} full. Random "
              "overwrites beforehand, as a multiple of the data: "
              + "; ".join(f"{name} {number(times)}" for name, times in results["aged"].items())
              + ".", flush=True)
        if medium.name == DISK:
            results["counts"] = counters.measure([*ours, *peers, floor], folder, scale.run_seconds)
        runs = interleave([*ours, QemuImg(cluster, scale.volume_mib), *peers, floor], scale,
                          PHASES)
    results["runs"] = [asdict(run) for run in runs.runs]
    runs.print(medium.name)
    return runs


def check_memory(settings: Settings) -> None:
    # In volumes: two stores with the fill, the ageing and a run; then the devices and bare files.
    volumes = 8 + (12 if any(medium.name != DISK for medium in settings.media) else 0)
    needed = volumes * settings.scale.volume_mib
    free = min(shutil.disk_usage(settings.memory).free // MIB,
               proc_figure("meminfo", "MemAvailable") // 1024)
    if free < needed:
        raise BenchError(f"the speed section needs {needed:,} MiB of memory in {settings.memory}, "
                         f"which has {free:,}; lower --volume-mib, or use --media {DISK}")


def run_section(settings: Settings, report: Report) -> None:
    check_memory(settings)
    section = report.sections.setdefault("speed", {})
    media = {}
    try:
        for medium in settings.media:
            results: dict[str, Any] = {}
            # Unlike the disk's files, these go at once: what comes next needs the memory.
            with tempfile.TemporaryDirectory(prefix="ark-bench-", dir=settings.memory) as memory:
                media[medium.name] = measure_medium(medium, Path(memory), settings, results)
            section[medium.name] = results
    finally:
        # A failure on one medium does not cost the verdicts of the other.
        if media:
            ratios.judge(media, settings.rival, report)
