"""A one-machine Ark cluster, driven through `ark` as a user would."""

import json
import os
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from bench import fio
from bench.process import note, run, wait_until
from bench.settings import Settings

PROTECTED = "protected"
UNPROTECTED = "unprotected"


class Cluster:
    def __init__(self, ark: Path, folder: Path) -> None:
        self.command = ["env", f"ARK_DIR={folder}", str(ark)]

    def ark(self, *arguments: str) -> str:
        return run([*self.command, *arguments])

    def query(self, *arguments: str) -> Any:
        return json.loads(self.ark(*arguments, "--json"))

    def fio(self, volume: str, arguments: list[str]) -> list[str]:
        return [*self.command, "exec", "fio", *fio.COMMON, "--name=ark", "--ioengine=ark",
                f"--volume={volume}", *arguments]

    def add_filled_volume(self, volume: str, mib: int) -> None:
        self.ark("create", volume, f"{mib}M")
        if volume == UNPROTECTED:
            self.ark("policy", "set", volume, "--keep", "none", "--yes")
        fio.run_fio(self.fio(volume, fio.FILL.arguments()), "write")
        if volume == PROTECTED:
            self.sync()

    def sync(self) -> None:
        self.ark("sync", PROTECTED, "--timeout", "300")

    def forget_history(self) -> None:
        """Has the stores merge the protected volume's past, and waits until they have."""
        sizes: list[int] = []

        def merged() -> bool:
            info = self.query("info", PROTECTED)
            sizes.append(info["history_bytes"])
            # Small, and at rest: a merge that went on would slow the next measurement.
            return sizes[-1] < 3 * info["size"] and sizes[-5:] == [sizes[-1]] * 5

        self.ark("policy", "set", PROTECTED, "--keep", "continuous=1s", "--yes")
        wait_until(merged, "the history to be merged", 600, pace=0.5)
        self.ark("policy", "set", PROTECTED, "--keep", "continuous=12h", "--yes")

    def heal(self) -> None:
        """Starts the dead daemons, and waits until nothing is left to repair."""
        self.ark("up")
        self.ark("wait", "--timeout", "300")

    def chunk_servers(self) -> list[dict[str, Any]]:
        return [daemon for daemon in self.query("status")["daemons"] if daemon["role"] == "chunk"]

    def kill(self, server: dict[str, Any]) -> None:
        """Returns once the cluster has noticed."""
        os.kill(server["pid"], signal.SIGKILL)
        wait_until(lambda: str(self.query("status")["health"]) != "ok", "the death to be noticed")

    def protection_flaw(self, since: float) -> str:
        """Says what was wrong with protection from then until now, if anything."""
        until = time.time()
        state = self.query("info", PROTECTED)["protection"]
        self.sync()
        for gap in self.query("timeline", PROTECTED)["gaps"]:
            if gap["from"] < until and (gap["to"] is None or gap["to"] > since):
                return f"history has a gap ({gap['reason']})"
        return "" if state == "current" else f"protection was {state}"


def device_mib(stored_mib: int) -> int:
    """The size of a device that is 70% full with that much: about 96% of it holds data."""
    return round(stored_mib / 0.7 / 0.96)


@contextmanager
def running_cluster(settings: Settings, name: str, servers: int, volumes: list[str],
                    spare_mib: int = 128, options: Sequence[str] = ()) -> Iterator[Cluster]:
    """Any one device can hold all the filled volumes, and without the spare is then 70% full."""
    mib = settings.scale.volume_mib
    cluster = Cluster(settings.ark, settings.folder / name)
    size = device_mib(len(volumes) * mib) + spare_mib
    note(f"Starting Ark with {servers} chunk servers")
    try:
        cluster.ark("up", "--chunk-servers", str(servers), "--prefill", "--device-size", f"{size}M",
                    *options)
        for volume in volumes:
            cluster.add_filled_volume(volume, mib)
        yield cluster
    finally:
        cluster.ark("down")
