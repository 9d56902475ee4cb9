"""What history costs a guest, and how it scales."""

import os
import signal
import socket
import statistics
import subprocess
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import BenchError, note, run, wait_until
from bench.report import Report, number, print_table
from bench.settings import MIB, SMOKE, Settings

GUEST = ["--rw=randwrite", "--bs=4k", "--iodepth=4", "--rate_iops=1000"]


def pids(cluster: Cluster, role: str) -> list[int]:
    return [each["pid"] for each in cluster.query("status")["daemons"] if each["role"] == role]


def proc_figure(pid: int, file: str, key: str) -> int:
    lines = Path(f"/proc/{pid}/{file}").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return max(int(user) + int(system), 1) / os.sysconf("SC_CLK_TCK")


def watch(seconds: float) -> tuple[float, float]:
    began = time.time()
    time.sleep(seconds)
    return began, time.time()


def p99_ms(ios: list[fio.Io], spans: list[tuple[float, float]]) -> float:
    chosen = [io.seconds for io in ios if any(start <= io.ended < end for start, end in spans)]
    return fio.percentile(chosen, 0.99) * 1e3


def frozen_stores(cluster: Cluster, settings: Settings, report: Report) -> list[list[str]]:
    note("History: frozen stores")
    stores = pids(cluster, "store")
    normal, frozen = [], []
    with fio.guest(cluster.fio(PROTECTED, GUEST)) as ios:
        for _ in range(2):
            normal.append(watch(settings.scale.watch_seconds / 3))
            try:
                for pid in stores:
                    os.kill(pid, signal.SIGSTOP)
                frozen.append(watch(settings.scale.watch_seconds / 2))
            finally:
                for pid in stores:
                    os.kill(pid, signal.SIGCONT)
            cluster.sync()
    before, during = p99_ms(ios, normal), p99_ms(ios, frozen)
    report.sections["frozen_stores"] = {"normal_p99_ms": before, "frozen_p99_ms": during}
    report.at_most("Guest p99 with the stores frozen", during / before, 1.2, "×")
    return [["Guest p99, ms: stores running, frozen", number(before), number(during)]]


def snapshots(cluster: Cluster, settings: Settings, report: Report) -> list[list[str]]:
    """The two ends are taken in turns, on two volumes, so that the machine's mood cancels out."""
    count, sample = (20, 5) if settings.scale == SMOKE else (1000, 30)
    note(f"History: {count} snapshots")
    volumes = ("few", "many")
    for volume in volumes:
        cluster.ark("create", volume, "8M")
        fio.run_fio(cluster.fio(volume, fio.FILL.arguments()), "write")

    def take(volume: str, index: int) -> float:
        began = time.monotonic()
        cluster.ark("snapshot", "create", f"{volume}@s{index}")
        return (time.monotonic() - began) * 1e3

    def latency_us(volume: str) -> float:
        job = ["--rw=randwrite", "--bs=4k", *fio.timed(settings.scale.run_seconds / 2)]
        return float(fio.run_fio(cluster.fio(volume, job), "write")["lat_ns"]["mean"]) / 1e3

    for index in range(count - sample):
        if index % 20 == 0:
            cluster.ark("exec", "qemu-io", "-f", "raw", "-c", f"write {index}k 4k", "ark://many")
        take("many", index)
    took = [[take(volume, count + index) for volume in volumes] for index in range(sample)]
    latencies = [[latency_us(volume) for volume in volumes] for _ in range(5)]
    first, last = (statistics.median(pair[side] for pair in took) for side in (0, 1))
    light, heavy = (statistics.median(pair[side] for pair in latencies) for side in (0, 1))
    report.sections["snapshots"] = {"count": count, "took_ms": took, "write_us": latencies}
    report.at_most(f"Snapshot {count:,} against the first", last / first, 1.2, "×")
    report.at_most(f"Write latency with {count:,} snapshots", heavy / light, 1.2, "×")
    return [[f"A snapshot, ms: the first, the {count:,}th", number(first), number(last)],
            [f"4 KiB write, µs: with {sample} snapshots, with {count:,}",
             number(light), number(heavy)]]


def catch_up(cluster: Cluster, settings: Settings, report: Report) -> list[list[str]]:
    note("History: a catch-up")
    shards = settings.scale.volume_mib
    changed = range(50, shards, 100)
    cluster.sync()
    agent, = pids(cluster, "agent")
    writes = [word for shard in changed for word in ("-c", f"write -P 1 {shard}M 4k")]
    guest = [*cluster.command, "exec", "stdbuf", "-oL", "qemu-io", "-f", "raw", "-c", "read 0 512",
             "-c", "sleep 1000", *writes, "-c", "sleep 600000", f"ark://{PROTECTED}"]
    with subprocess.Popen(guest, stdout=subprocess.PIPE, text=True) as qemu:
        assert qemu.stdout
        try:
            qemu.stdout.readline()
            os.kill(agent, signal.SIGKILL)
            wrote = (line for line in qemu.stdout if line.startswith("wrote"))
            if not all(next(wrote, None) for _ in changed):
                raise BenchError("the guest could not write")
        finally:
            qemu.kill()

    def read_bytes() -> int:
        return sum(proc_figure(pid, "io", "read_bytes") for pid in pids(cluster, "chunk"))

    before = read_bytes()
    cluster.heal()
    cluster.sync()
    read = (read_bytes() - before) / MIB
    report.sections["catch_up"] = {"shards": shards, "changed": len(changed), "read_mib": read}
    report.at_most("Catch-up reads, against the changed shards", read / len(changed), 1.2, "×",
                   "" if read else "the kernel counted no reads")
    return [["Catch-up, % of the volume: shards changed, read from the devices",
             number(100 * len(changed) / shards), number(100 * read / shards)]]


@dataclass(frozen=True)
class Scaling:
    writes: int
    load_seconds: float
    cpu_seconds: float
    slowest_open_seconds: float
    rss_mib: float


def program(settings: Settings, name: str) -> str:
    path = settings.ark.parents[1] / name
    if not path.exists():
        raise BenchError(f"{path} is not built; use tools/bench")
    return str(path)


def load_store(settings: Settings, folder: Path,
               writes: int) -> tuple[list[str], float, float, int]:
    """What history-load printed, how long it took, and the store's CPU time and peak KiB."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]

    def listening() -> bool:
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    command = [program(settings, "ark-store/ark-store"), f"--data={folder}",
               f"--listen=127.0.0.1:{port}"]
    loader = program(settings, "bench/history-load")
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as store:
        try:
            wait_until(listening, "the store")
            began = time.monotonic()
            printed = run([loader, f"127.0.0.1:{port}", str(writes)])
            took = time.monotonic() - began
            return (printed.splitlines(), took, cpu_seconds(store.pid),
                    proc_figure(store.pid, "status", "VmHWM"))
        finally:
            store.terminate()


def long_history(settings: Settings, writes: int) -> Scaling:
    note(f"History: {writes:,} small writes")
    folder = settings.folder / f"history-{writes}"
    (created, *samples), seconds, cpu, load_kib = load_store(settings, folder / "store", writes)
    cluster = Cluster(settings.ark, folder / "cluster")
    try:
        cluster.ark("up", "--chunk-servers", "1", "--device-size", "128M", "--stores", "0")
        cluster.ark("store", "add", str(folder / "store"))
        opens = []
        for write, offset in (map(int, line.split()) for line in reversed(samples)):
            point = f"ark://loaded@{int(created) + write // 1000}.{write % 1000:03}"
            began = time.monotonic()
            dump = cluster.ark("exec", "qemu-io", "-r", "-f", "raw", "-c", f"read -v {offset} 512",
                               point)
            opens.append(time.monotonic() - began)
            if write.to_bytes(8, "little").hex(" ") not in dump.partition("\n")[0]:
                raise BenchError(f"{point} does not hold write {write}")
        serve_kib = proc_figure(pids(cluster, "store")[0], "status", "VmHWM")
    finally:
        cluster.ark("down")
    return Scaling(writes, seconds, cpu, max(opens), max(load_kib, serve_kib) / 1024)


def scaling(settings: Settings, report: Report) -> None:
    most = 100_000 if settings.scale == SMOKE else 10_000_000
    small, large = runs = [long_history(settings, writes) for writes in (most // 10, most)]
    report.sections["long_history"] = [asdict(each) for each in runs]
    print_table("A history of 512-byte writes",
                ["Writes", "Storing them, s", "Store's CPU, s", "Slowest open of 20, s",
                 "Store's peak RSS, MiB"],
                [[f"{each.writes:,}", number(each.load_seconds), number(each.cpu_seconds),
                  number(each.slowest_open_seconds), number(each.rss_mib)] for each in runs])
    report.at_most(f"Opening a point among {most:,} writes", large.slowest_open_seconds, 1, " s")
    report.at_most("Store's memory for that history", large.rss_mib, 512, " MiB")
    # The elapsed time is mostly the sender's and the device's flushes, and varies by half. Linear
    # work comes out at exactly 1, so this has the same allowance for noise as the other pairs.
    growth = max(large.cpu_seconds / small.cpu_seconds, large.rss_mib / small.rss_mib,
                 large.slowest_open_seconds / small.slowest_open_seconds)
    report.at_most("Time or memory for each write, with 10× the writes", growth / 10, 1.2, "×")


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    rows = [row for part in (frozen_stores, catch_up, snapshots)
            for row in part(cluster, settings, report)]
    print_table("History", ["", "First", "Second"], rows)
    scaling(settings, report)
