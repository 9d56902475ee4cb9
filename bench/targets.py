"""The things whose speed is compared."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, UNPROTECTED, Cluster
from bench.process import BenchError, note, proc_figure, run
from bench.settings import MIB, Settings
from bench.workloads import AGEING, READ_1, SMALL

ARK_OFF = "Ark, protection off"
ARK_ON = "Ark, protection on"
QEMU = "Ark through QEMU"
CEPH = "Ceph"
BARE = "Bare files"
BUILT_IN = (ARK_OFF, ARK_ON, QEMU, CEPH, BARE)

# Not timed: clients connect on their first IOs, which would otherwise be the p99.9 of a short run.
RAMP_SECONDS = 0.1


@dataclass(frozen=True)
class Sample:
    mean_us: float
    p999_us: float | None
    iops: float
    mib_per_second: float
    ios: float  # All that were done, timed or not.


class Target(ABC):
    name: str

    @abstractmethod
    def sample(self, workload: fio.Workload, seconds: float) -> Sample:
        """Runs the workload for about that long."""

    @abstractmethod
    def start_and_stop(self) -> None:
        """Does what every run does, with only one IO."""

    def takes(self, workload: fio.Workload) -> bool:
        return True

    def get_ready(self) -> None:
        """Comes before each run, and is not measured."""

    def settle(self, since: float) -> str:
        """Waits for the work that a run left behind. Returns why the run is flawed, if it is."""
        return ""


class FioTarget(Target):
    @abstractmethod
    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        """The fio command that runs the workload here."""

    def copies(self, workload: fio.Workload) -> int:
        """How many of fio's IOs stand for one of a guest."""
        return 1

    def one_io(self) -> list[str]:
        return self.command(READ_1, ["--number_ios=1"])

    def start_and_stop(self) -> None:
        fio.run_fio(self.one_io(), "read")

    def sample(self, workload: fio.Workload, seconds: float) -> Sample:
        limits = [*fio.timed(seconds), f"--ramp_time={round(RAMP_SECONDS * 1000)}ms"]
        result = fio.run_fio(self.command(workload, limits), workload.direction)
        copies = self.copies(workload)
        iops = result["iops"] / copies
        return Sample(mean_us=result["lat_ns"]["mean"] / 1e3,
                      p999_us=result["lat_ns"]["percentile"]["99.900000"] / 1e3,
                      iops=iops, mib_per_second=result["bw_bytes"] / copies / MIB,
                      ios=result["total_ios"] / copies + iops * RAMP_SECONDS)

    def fill(self) -> None:
        fio.run_fio(self.command(fio.FILL, []), "write")

    def age(self, mib: int, limit_seconds: float | None = None) -> float:
        """Overwrites twice the volume's `mib` at random. Returns the multiple that it reached."""
        limits = [f"--io_size={2 * mib}M"]
        if limit_seconds:
            limits.append(f"--runtime={round(limit_seconds * 1000)}ms")
        # Even a peer that does only 300 writes a second has time to finish.
        result = fio.run_fio(self.command(AGEING, limits), "write", limit_seconds=600 + 2 * mib)
        return float(result["io_bytes"]) / (mib * MIB)


class ArkVolume(FioTarget):
    def __init__(self, cluster: Cluster, volume: str) -> None:
        self.name = ARK_ON if volume == PROTECTED else ARK_OFF
        self.cluster = cluster
        self.volume = volume

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        return self.cluster.fio(self.volume, workload.arguments() + limits)


class ProtectedVolume(ArkVolume):
    """With its stores in memory, which a long benchmark would fill."""

    def __init__(self, cluster: Cluster, stores: Path) -> None:
        super().__init__(cluster, PROTECTED)
        self.stores = stores

    def room(self) -> float:
        """The share of memory that the stores can still take."""
        folder = shutil.disk_usage(self.stores)
        available, total = (proc_figure("meminfo", key) for key in ("MemAvailable", "MemTotal"))
        return min(available / total, folder.free / folder.total)

    def get_ready(self) -> None:
        if self.room() < 0.25:
            note("Memory is short: merging the history")
            self.cluster.forget_history()
            if self.room() < 0.15:
                raise BenchError(f"{self.stores} is running out of memory; lower --volume-mib")

    def settle(self, since: float) -> str:
        return self.cluster.protection_flaw(since)


class QemuImg(Target):
    """`qemu-img bench` on the unprotected volume."""

    name = QEMU

    def __init__(self, cluster: Cluster, mib: int) -> None:
        self.cluster = cluster
        # It has no random mode, but strides of up to 2 GiB scatter as well. They differ so that
        # reads do not follow the order in which the blocks were written.
        self.strides = {direction: (int(min(mib, 2048) * MIB // 4096 * share) | 1) * 4096
                        for direction, share in (("write", 0.618), ("read", 0.414))}
        self.iops: dict[fio.Workload, float] = {}

    def takes(self, workload: fio.Workload) -> bool:
        return workload in SMALL

    def seconds_for(self, workload: fio.Workload, count: int) -> float:
        writing = ["-w", "--pattern=0xa5"] if workload.direction == "write" else []
        output = self.cluster.ark(
            "exec", "qemu-img", "bench", "-f", "raw", "-t", "none", "-s", workload.block,
            "-S", str(self.strides[workload.direction]), "-d", str(workload.depth),
            "-c", str(count), *writing, f"ark://{UNPROTECTED}")
        if not (found := re.search(r"completed in ([\d.]+) seconds", output)):
            raise BenchError(f"qemu-img bench gave no time:\n{output}")
        return max(float(found[1]), 0.001)

    def start_and_stop(self) -> None:
        self.seconds_for(READ_1, 1)

    def get_ready(self) -> None:
        # It runs for a count of IOs and not for a time, so the first run needs an estimate.
        for workload in SMALL:
            if workload not in self.iops:
                count = 200 if workload.depth == 1 else 2000
                self.iops[workload] = count / self.seconds_for(workload, count)

    def sample(self, workload: fio.Workload, seconds: float) -> Sample:
        count = max(round(self.iops[workload] * seconds), workload.depth)
        iops = self.iops[workload] = count / self.seconds_for(workload, count)
        return Sample(mean_us=workload.depth * 1e6 / iops, p999_us=None, iops=iops,
                      mib_per_second=iops * 4096 / MIB, ios=count)


class Peer(FioTarget):
    """Anything that fio reaches with the given arguments."""

    def __init__(self, name: str, arguments: list[str], launcher: tuple[str, ...] = ()) -> None:
        self.name = name
        self.prefix = [*launcher, "fio", *fio.COMMON, "--name=peer", *arguments]

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        return self.prefix + workload.arguments() + limits


def allows_direct_io(file: Path) -> bool:
    """tmpfs does not before Linux 6.6."""
    try:
        os.close(os.open(file, os.O_CREAT | os.O_WRONLY | os.O_DIRECT, 0o600))
    except OSError:
        return False
    return True


class BareFiles(FioTarget):
    """The floor: three files written side by side and flushed, and one of them read."""

    name = BARE

    def __init__(self, folder: Path, mib: int) -> None:
        self.files = [folder / f"bare-{number}" for number in range(3)]
        self.mib = mib
        self.direct = allows_direct_io(self.files[0])

    def copies(self, workload: fio.Workload) -> int:
        return len(self.files) if workload.direction == "write" else 1

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        command = ["fio", *fio.COMMON, f"--direct={int(self.direct)}", "--ioengine=io_uring",
                   f"--size={self.mib}M", *workload.arguments(), *limits]
        if workload == fio.FILL:
            command += ["--end_fsync=1"]
        elif workload.direction == "write":
            command += ["--sync=dsync" if workload.depth == 1 else f"--fdatasync={workload.depth}"]
        for file in self.files[:self.copies(workload)]:
            command += [f"--name={file.name}", "--filename=" + str(file).replace(":", "\\:")]
        return command


@contextmanager
def running_ceph(settings: Settings, name: str) -> Iterator[FioTarget]:
    folder = settings.folder / name
    script = [str(Path(__file__).with_name("ceph-up.sh")), str(folder)]
    client = ("env", f"CEPH_CONF={folder}/ceph.conf")
    mib = settings.scale.volume_mib
    note("Starting Ceph")
    try:
        run(["env", "TUNED=1", f"OSD_MIB={3 * mib + 1024}", *script])
        run([*client, "rbd", "create", "bench", "--size", f"{mib}M"])
        yield Peer(CEPH, ["--ioengine=rbd", "--pool=rbd", "--rbdname=bench"], client)
    finally:
        run([*script, "stop"])
