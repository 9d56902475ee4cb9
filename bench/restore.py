"""Instant restore: the first byte, a boot, the fill, and the cost of an export."""

import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from bench import fio
from bench.cluster import Cluster
from bench.process import BenchError, note, run
from bench.report import Report, number, print_table
from bench.settings import MIB, Settings

T = TypeVar("T")
GIB = 1 << 30
GUEST = Path(__file__).resolve().parents[1] / "tools/guest"
# A fill that stays at its start.
CRAWL = ("--bwlimit", "1K")
ROLES = ("store", "agent", "chunk")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    began = time.monotonic()
    result = work()
    return time.monotonic() - began, result


def cpu_seconds(daemons: list[dict[str, str]]) -> dict[str, float]:
    """So far, by role. The commands that have ended count as "ark"."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    used = {"ark": children.ru_utime + children.ru_stime}
    for daemon in daemons:
        fields = Path(f"/proc/{daemon['pid']}/stat").read_text().rpartition(")")[2].split()
        seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        used[daemon["role"]] = used.get(daemon["role"], 0) + seconds
    return used


def cost(cluster: Cluster, size: int, *command: str) -> dict[str, float]:
    """Of a command that moves `size` bytes: its MB/s, each role's CPU-seconds per GiB, and the
    cores that they kept busy."""
    daemons = [daemon for daemon in cluster.query("status")["daemons"] if daemon["pid"]]
    before = cpu_seconds(daemons)
    seconds, _ = timed(lambda: cluster.ark(*command))
    used = {role: (after - before[role]) * GIB / size
            for role, after in cpu_seconds(daemons).items()}
    total = sum(used.values())
    return used | {"all": total, "mb_per_second": size / seconds / 1e6,
                   "cores": total * size / GIB / seconds}


def remove(cluster: Cluster, volume: str) -> None:
    cluster.ark("rm", volume, "--yes")
    cluster.ark("wait", "--timeout", "300")


def first_byte(cluster: Cluster, volume: str, offset: int) -> float:
    def restore_and_read() -> None:
        cluster.ark("restore", f"{volume}@latest", "back")
        cluster.ark("exec", "qemu-io", "-f", "raw", "-c", f"read -P 7 {offset} 512", "ark://back")

    seconds, _ = timed(restore_and_read)
    remove(cluster, "back")
    return seconds


def guest(cluster: Cluster, volume: str, command: str, *options: str) -> None:
    output = cluster.ark("exec", str(GUEST), *options, "--run", command,
                         "-drive", f"file=ark://{volume},format=raw,if=virtio")
    if "@status 0" not in output:
        raise BenchError(f"the guest failed:\n{output}")


def boot(cluster: Cluster, *options: str) -> float:
    """The guest reads every file of its root filesystem."""
    cluster.ark("restore", "system@latest", "back", *options)
    seconds, _ = timed(lambda: guest(
        cluster, "back", "find / -xdev -type f -exec cat {} + >/dev/null", "--root"))
    remove(cluster, "back")
    return seconds


def bare_rate(folder: Path, mib: int) -> float:
    """The MB/s at which three files, in place of the devices, each take the volume durably.

    Like the devices, they share one disk and are overwritten in place. Unlike them, they are
    flushed once and cost next to no CPU, so this is a ceiling.
    """
    output = run(["fio", "--name=restore-bare", f"--directory={folder}", "--numjobs=3", "--thread",
                  f"--size={mib}M", "--ioengine=io_uring", "--direct=1", "--end_fsync=1",
                  "--overwrite=1", "--group_reporting", "--output-format=json",
                  *fio.FILL.arguments()])
    return float(json.loads(output[output.index("{"):])["jobs"][0]["write"]["bw_bytes"]) / 3e6


def prepare(cluster: Cluster, mib: int) -> None:
    for volume, size in ("dense", mib * MIB), ("sparse", 1024 * GIB):
        cluster.ark("create", volume, str(size))
        if volume == "dense":
            fio.run_fio(cluster.fio(volume, fio.FILL.arguments()), "write")
        # The last of these is what a restore is asked for, and what its fill reaches last.
        writes = [f"-cwrite -P 7 {size * (n + 1) // 64 - 4096} 4096" for n in range(64)]
        cluster.ark("exec", "qemu-io", "-f", "raw", *writes, f"ark://{volume}")
    cluster.ark("create", "system", "256M")
    guest(cluster, "system", "install-system && mount -t ext4 /dev/vda /mnt && "
          "for n in $(seq 100); do cp /sbin/init /mnt/home/$n; done && "
          "cp /bin/busybox /mnt/var && umount /mnt", "--with", "openssl")
    for volume in "dense", "sparse", "system":
        cluster.ark("sync", volume, "--timeout", "300")
    # Its history is all that is needed, and its space is wanted.
    remove(cluster, "dense")


def measure(cluster: Cluster, settings: Settings, report: Report) -> None:
    mib, rounds = settings.scale.volume_mib, range(settings.scale.rounds)
    prepare(cluster, mib)
    sizes = {"dense": mib * MIB, "sparse": 1024 * GIB}
    firsts = {volume: [first_byte(cluster, volume, size - 512) for _ in rounds]
              for volume, size in sizes.items()}
    boots = [(boot(cluster, *CRAWL), boot(cluster, "--wait")) for _ in rounds]
    fills, bares, exports = [], [], []
    for n in rounds:
        bares.append(bare_rate(settings.folder, mib))
        fills.append(cost(cluster, mib * MIB, "restore", "dense@latest", "back", "--wait"))
        remove(cluster, "back")
        exports.append(cost(cluster, mib * MIB, "export", "dense@latest",
                            str(settings.folder / f"export-{n}")))
    report.sections["restore"] = {"first_byte_seconds": firsts, "boot_seconds": boots,
                                  "fills": fills, "bare_mb_per_second": bares, "exports": exports}

    def median(runs: list[dict[str, float]], key: str) -> float:
        return statistics.median(each[key] for each in runs)

    unfilled, filled = (statistics.median(column) for column in zip(*boots))
    print_table("Restore: time to use", ["", "Seconds"], [
        [f"First byte of {mib} MiB of data, worst", number(max(firsts["dense"]))],
        ["First byte of a sparse 1 TiB, worst", number(max(firsts["sparse"]))],
        ["Boot, unfilled", number(unfilled)], ["Boot, filled", number(filled)]])
    keys = ("mb_per_second", "cores", "all", *ROLES, "ark")
    print_table("Restore: rate, and CPU-seconds per GiB",
                ["", "MB/s", "Cores busy", "All processes", "Stores", "Agent", "Chunk servers",
                 "ark"],
                [["Fill", *(number(median(fills, key)) for key in keys)],
                 ["Export", *(number(median(exports, key)) for key in keys)],
                 ["Three bare files, each", number(statistics.median(bares)), *["-"] * 6]])
    report.at_most(f"Restore to first byte, {mib} MiB", max(firsts["dense"]), 1, " s")
    report.at_most("Restore to first byte, sparse 1 TiB", max(firsts["sparse"]), 1, " s")
    report.at_most("Boot, unfilled over filled", unfilled / filled, 1.5, "×")
    report.at_least("Fill over what the devices can write",
                    median(fills, "mb_per_second") / statistics.median(bares), 0.8, "×")
    report.at_most("CPU per GiB exported", median(exports, "all"), 2, " s")


def run_section(settings: Settings, report: Report) -> None:
    """On a cluster of its own, whose processes do nothing else."""
    note("Instant restore")
    cluster = Cluster(settings.ark, settings.folder / "ark-restore")
    try:
        cluster.ark("up", "--prefill",
                    "--device-size", f"{settings.scale.volume_mib * 10 // 7 + 192}M")
        measure(cluster, settings, report)
    finally:
        cluster.ark("down")
