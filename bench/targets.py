"""The things whose speed is compared."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import note, run
from bench.settings import Settings

ARK = "Ark"
ARK_UNPROTECTED = "Ark, protection off"
CEPH = "Ceph"
BARE = "Bare files"


class Target(ABC):
    name: str

    @abstractmethod
    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        """The fio command that runs the workload here."""

    def copies(self, workload: fio.Workload) -> int:
        """How many of fio's IOs stand for one of a guest."""
        return 1

    def settle(self, since: float) -> str:
        """Waits for the work that a run left behind. Returns why the run is flawed, if it is."""
        return ""

    def fill(self) -> None:
        fio.run_fio(self.command(fio.FILL, []), "write")


class ArkVolume(Target):
    def __init__(self, cluster: Cluster, volume: str) -> None:
        self.name = ARK if volume == PROTECTED else ARK_UNPROTECTED
        self.cluster = cluster
        self.volume = volume

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        return self.cluster.fio(self.volume, workload.arguments() + limits)

    def settle(self, since: float) -> str:
        return self.cluster.protection_flaw(since) if self.volume == PROTECTED else ""


class Peer(Target):
    """Anything that fio reaches with the given arguments."""

    def __init__(self, name: str, arguments: list[str], launcher: tuple[str, ...] = ()) -> None:
        self.name = name
        self.prefix = [*launcher, "fio", *fio.COMMON, "--name=peer", *arguments]

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        return self.prefix + workload.arguments() + limits


class BareFiles(Target):
    """The floor: three files written side by side and flushed, and one of them read."""

    name = BARE

    def __init__(self, settings: Settings) -> None:
        self.files = [settings.folder / f"bare-{number}" for number in range(3)]
        self.mib = settings.scale.volume_mib

    def copies(self, workload: fio.Workload) -> int:
        return len(self.files) if workload.direction == "write" else 1

    def command(self, workload: fio.Workload, limits: list[str]) -> list[str]:
        command = ["fio", *fio.COMMON, "--ioengine=io_uring", f"--size={self.mib}M",
                   *workload.arguments(), *limits]
        if workload == fio.FILL:
            command += ["--end_fsync=1"]
        elif workload.direction == "write":
            command += ["--sync=dsync" if workload.depth == 1 else f"--fdatasync={workload.depth}"]
        for file in self.files[:self.copies(workload)]:
            command += [f"--name={file.name}", "--filename=" + str(file).replace(":", "\\:")]
        return command


@contextmanager
def running_ceph(settings: Settings) -> Iterator[Target]:
    folder = settings.folder / "ceph"
    script = [str(Path(__file__).with_name("ceph-up.sh")), str(folder)]
    client = ("env", f"CEPH_CONF={folder}/ceph.conf")
    mib = settings.scale.volume_mib
    note("Starting Ceph")
    try:
        run(["env", "TUNED=1", f"OSD_MIB={2 * mib + 1024}", *script])
        run([*client, "rbd", "create", "bench", "--size", f"{mib}M"])
        yield Peer(CEPH, ["--ioengine=rbd", "--pool=rbd", "--rbdname=bench"], client)
    finally:
        run([*script, "stop"])
