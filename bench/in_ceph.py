"""Ark's volumes in a Ceph pool, with protection on, against plain librbd in the same pool."""

import tempfile
from dataclasses import asdict
from pathlib import Path

from bench import speed, workloads
from bench.cluster import PROTECTED, Cluster
from bench.fio import Workload
from bench.process import note
from bench.report import Report, number, print_table
from bench.runs import Runs
from bench.settings import Settings
from bench.targets import ARK_ON, CEPH, FioTarget, ProtectedVolume, running_ceph

WORKLOADS = workloads.SMALL
FOLDER = "ceph-under-ark"


def measure(rbd: FioTarget, stores: Path, settings: Settings) -> Runs:
    scale = settings.scale
    cluster = Cluster(settings.ark, settings.folder / "ark-in-ceph")
    try:
        cluster.ark("up", "--chunk-servers", "0", "--store-path", str(stores))
        cluster.ark("pool", "create", "ceph", "--ceph", "rbd", "--ceph-user", "admin",
                    "--ceph-config", str(settings.folder / FOLDER / "ceph.conf"))
        note("Filling")
        cluster.add_filled_volume(PROTECTED, scale.volume_mib)
        rbd.fill()
        targets = [ProtectedVolume(cluster, stores), rbd]
        for target in targets:
            target.age(scale.volume_mib, scale.watch_seconds / 2)
        cluster.sync()
        return speed.interleave([*targets], scale, [WORKLOADS])
    finally:
        cluster.ark("down")


def run_section(settings: Settings, report: Report) -> None:
    with tempfile.TemporaryDirectory(prefix="ark-bench-", dir=settings.memory) as memory:
        with running_ceph(settings, FOLDER) as rbd:
            runs = measure(rbd, Path(memory) / "stores", settings)
    report.sections["ceph"] = {"runs": [asdict(run) for run in runs.runs]}

    def ratio(workload: Workload) -> float | None:
        ours, theirs = runs.median(ARK_ON, workload), runs.median(CEPH, workload)
        return ours / theirs if ours and theirs else None

    print_table("In one Ceph pool: median (lowest–highest)", ["", ARK_ON, "librbd", "Ratio"], [
        [f"{each.name}, {workloads.headline(each)[1]}", runs.summary(ARK_ON, each),
         runs.summary(CEPH, each), number(ratio(each))] for each in WORKLOADS])
    report.at_most(f"In Ceph, {workloads.WRITE_1.name}: latency, on ÷ librbd",
                   ratio(workloads.WRITE_1), 1.2, "×", runs.flaw(ARK_ON, workloads.WRITE_1))
