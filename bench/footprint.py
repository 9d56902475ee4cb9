"""What Ark takes from a small host: idle CPU, memory, restart time and descriptors."""

import json
import os
import signal
import statistics
import subprocess
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, Cluster, running_cluster
from bench.process import BenchError, note, proc_figure, wait_until
from bench.report import Report, number, print_table
from bench.settings import SMOKE, Settings

DEFAULT_DESCRIPTOR_LIMIT = 1024
SIZES = {"1 GiB": 1 << 30, "64 TiB": 64 << 40}


def cpu_seconds(pid: int) -> float:
    """By the process's CPU clock, as /proc counts only hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2)  # What clock_getcpuclockid() returns on Linux.


def idle_cpu(cluster: Cluster, settings: Settings, report: Report) -> None:
    note("Footprint: an idle cluster")
    daemons = cluster.query("status")["daemons"]
    # Lets the work that the fill left behind end.
    time.sleep(settings.scale.watch_seconds / 3)
    began, before = time.monotonic(), [cpu_seconds(daemon["pid"]) for daemon in daemons]
    time.sleep(settings.scale.watch_seconds)
    percent: dict[str, float] = defaultdict(float)
    for daemon, used in zip(daemons, before):
        percent[daemon["role"]] += (100 * (cpu_seconds(daemon["pid"]) - used)
                                    / (time.monotonic() - began))
    ours = sum(share for role, share in percent.items() if role != "etcd")
    report.sections["footprint"]["idle_percent"] = percent
    print_table("An idle cluster, % of a core", [*percent, "All but etcd"],
                [[*map(number, percent.values()), number(ours)]])
    report.at_most("Idle CPU of Ark's daemons together", ours, 1, "% of a core")


def create_and_attach(cluster: Cluster, settings: Settings, report: Report) -> None:
    note("Footprint: creating and attaching")
    took: dict[str, list[float]] = {name: [] for name in SIZES}
    for turn in range(3 * settings.scale.rounds):
        for name, size in list(SIZES.items())[::-1 if turn % 2 else 1]:
            volume = f"new-{size}-{turn}"
            began = time.monotonic()
            cluster.ark("create", volume, str(size))
            cluster.ark("exec", "qemu-io", "-f", "raw", "-c", f"write {size - 4096} 4k",
                        f"ark://{volume}")
            took[name].append((time.monotonic() - began) * 1e3)
    small, large = (statistics.median(times) for times in took.values())
    report.sections["footprint"]["create_and_attach_ms"] = took
    print_table("Creating a volume, attaching it and writing its last block, ms", list(SIZES),
                [[number(small), number(large)]])
    report.at_most("Creating and attaching 64 TiB against 1 GiB", large / small, 1.2, "×")


@contextmanager
def attached(cluster: Cluster, volumes: list[str]) -> Iterator[int]:
    """One QEMU, which has written to every volume and so to every server. Gives its pid."""
    command = [*cluster.command, "exec", "qemu-system-x86_64", "-machine", "none", "-nodefaults",
               "-display", "none", "-qmp", "stdio"]
    for volume in volumes:
        command += ["-drive", f"file=ark://{volume},format=raw,if=none,id={volume}"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                          text=True) as qemu:
        def ask(name: str, arguments: dict[str, str]) -> None:
            assert qemu.stdin and qemu.stdout
            print(json.dumps({"execute": name, "arguments": arguments}), file=qemu.stdin,
                  flush=True)
            # qemu-io's own words come on the same stream.
            for line in qemu.stdout:
                if line.startswith('{"return"'):
                    return
                if line.startswith('{"error"') or "failed" in line:
                    raise BenchError(f"QEMU answered: {line}")
            raise BenchError(f"QEMU ended with {len(volumes)} volumes attached")

        try:
            ask("qmp_capabilities", {})
            for shard in range(max(len(volumes), 64)):
                volume = volumes[shard % len(volumes)]
                ask("human-monitor-command",
                    {"command-line": f'qemu-io {volume} "write -q {shard}M 4k"'})
            yield qemu.pid
            ask("quit", {})
            wait_until(lambda: qemu.poll() is not None, "QEMU to end")
        finally:
            qemu.kill()


def descriptors(pid: int) -> list[str]:
    found = []
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            found.append(os.readlink(link))
    return found


def tcp_connections(pid: int) -> int:
    lines = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
    return len({f"socket:[{line.split()[9]}]" for line in lines} & set(descriptors(pid)))


def many_volumes(cluster: Cluster, settings: Settings, report: Report) -> None:
    most = 20 if settings.scale == SMOKE else 200
    note(f"Footprint: {most} attached volumes")
    volumes = [f"disk{index}" for index in range(most)]
    for volume in volumes:
        cluster.ark("create", volume, "1G")
    daemons = [each for each in cluster.query("status")["daemons"] if each["role"] != "etcd"]
    connections, open_files = {}, {}
    for count in (1, most):
        with attached(cluster, volumes[:count]) as pid:
            # The stores open a volume's files only when its first writes reach them.
            for volume in volumes[:count]:
                cluster.ark("sync", volume)
            connections[count] = tcp_connections(pid)
            held = open_files[count] = {"QEMU": len(descriptors(pid))}
            for daemon in daemons:
                role = daemon["role"]
                held[role] = max(held.get(role, 0), len(descriptors(daemon["pid"])))
    report.sections["footprint"] |= {"connections": connections, "descriptors": open_files}
    print_table("Volumes attached to one QEMU: its connections, and each process's descriptors",
                ["Volumes", "TCP connections", *open_files[most]],
                [[str(count), str(connections[count]), *map(str, held.values())]
                 for count, held in open_files.items()])
    report.at_most(f"Connections for {most} volumes against one",
                   connections[most] / connections[1], 1, "×")
    report.at_most(f"Most descriptors in a process with {most} volumes",
                   max(open_files[most].values()), DEFAULT_DESCRIPTOR_LIMIT, "")


@dataclass(frozen=True)
class Holding:
    stored_mib: int
    peak_mib: float
    restart_seconds: list[float]

    @property
    def allowed_mib(self) -> float:
        return 64 + 2.5 * self.stored_mib / 1024  # 2.5 GiB for each TiB.


def hold(cluster: Cluster, had_mib: int, mib: int, restarts: int) -> Holding:
    """Fills the lone server up to `mib`, and then kills and restarts it."""
    def pid() -> int:
        return int(cluster.chunk_servers()[0]["pid"])

    note(f"Footprint: storing {mib:,} MiB")
    fio.run_fio(cluster.fio("data", [*fio.FILL.arguments(), f"--offset={had_mib}M",
                                     f"--size={mib - had_mib}M"]), "write", limit_seconds=3600)
    peaks, took = [proc_figure(f"{pid()}/status", "VmHWM")], []
    for _ in range(restarts):
        os.kill(pid(), signal.SIGKILL)
        wait_until(lambda: not cluster.chunk_servers()[0]["pid"], "the server to die")
        began = time.monotonic()
        cluster.ark("up")
        cluster.ark("exec", "qemu-io", "-r", "-f", "raw", "-c", f"read {mib - 1}M 4k", "ark://data")
        took.append(time.monotonic() - began)
        cluster.heal()
        peaks.append(proc_figure(f"{pid()}/status", "VmHWM"))
    return Holding(mib, max(peaks) / 1024, took)


def one_server(settings: Settings, report: Report) -> None:
    most, restarts = settings.scale.stored_mib, settings.scale.fault_rounds
    cluster = Cluster(settings.ark, settings.folder / "ark-lone")
    try:
        cluster.ark("up", "--chunk-servers", "1", "--stores", "0",
                    "--device-size", f"{most * 5 // 4 + 64}M")
        cluster.ark("create", "data", f"{most}M")
        small = hold(cluster, 0, most // 10, restarts)
        large = hold(cluster, most // 10, most, restarts)
    finally:
        cluster.ark("down")
    report.sections["footprint"]["one_server"] = [asdict(small), asdict(large)]
    print_table("One chunk server", ["Stored, GiB", "Peak memory, MiB", "Each restart, s"],
                [[f"{each.stored_mib / 1024:.3g}", number(each.peak_mib),
                  ", ".join(map(number, each.restart_seconds))] for each in (small, large)])
    for each in (small, large):
        report.at_most(f"A server's memory with {each.stored_mib / 1024:.3g} GiB", each.peak_mib,
                       each.allowed_mib, " MiB")
    report.at_most(f"Its slowest restart with {most / 1024:.3g} GiB", max(large.restart_seconds),
                   5, " s")
    slower = statistics.median(large.restart_seconds) / statistics.median(small.restart_seconds)
    report.at_most("Growth of its memory or restart time for 10× the data",
                   max(large.peak_mib / small.peak_mib, slower), 10, "×")


def run_section(settings: Settings, report: Report) -> None:
    report.sections["footprint"] = {}
    with running_cluster(settings, "ark-footprint", 3, [PROTECTED]) as cluster:
        for part in (idle_cpu, create_and_attach, many_volumes):
            part(cluster, settings, report)
    one_server(settings, report)
