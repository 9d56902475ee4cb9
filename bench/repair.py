"""What rebuilding and rebalancing cost a guest, and how fast they go.

Of four servers, one is killed and given up, so that the others rebuild its share. Then it returns
empty, and its share is rebalanced onto it.
"""

import os
import statistics
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import note, run, wait_until
from bench.report import Report, number, print_table
from bench.settings import MIB, Settings

# Light enough that the guest alone does not saturate a small machine.
GUEST = ["--rw=randrw", "--bs=4k", "--iodepth=4", "--rate_iops=500,500", "--rate_process=poisson"]
POLL_SECONDS = 0.1
PAUSE_SECONDS_MAX = 1
DIRECTIONS = ("read", "write")


@dataclass(frozen=True)
class Move:
    began: float
    ended: float
    bytes_moved: int

    @property
    def mib_per_second(self) -> float:
        return self.bytes_moved / MIB / (self.ended - self.began)


@dataclass(frozen=True)
class Trial:
    unloaded_mib_per_second: float
    loaded_mib_per_second: float
    quiet_p99_us: dict[str, float]
    busy_p99_us: dict[str, float]


class Operator:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.victim = cluster.chunk_servers()[-1]["name"]

    def bytes_left(self) -> int:
        return int(self.cluster.query("rebalance", "status")["bytes_left"])

    def steady_bytes_left(self) -> int:
        """Servers report every so often: waits until the figure has stopped changing."""
        last, since = self.bytes_left(), time.monotonic()
        while time.monotonic() < since + 1:
            time.sleep(POLL_SECONDS)
            if (left := self.bytes_left()) != last:
                last, since = left, time.monotonic()
        return last

    def plan_rebuild(self) -> None:
        """Like plan_rebalance(), leaves the work paused, so that its size and start are known."""
        self.cluster.ark("rebalance", "pause")
        self.cluster.kill(self.cluster.chunk_servers()[-1])
        self.cluster.ark("device", "drain", self.victim, "--yes")

    def plan_rebalance(self) -> None:
        self.cluster.heal()
        self.cluster.ark("rebalance", "pause")
        self.cluster.ark("device", "undrain", self.victim)

    def move(self, limit_seconds: float) -> Move:
        """Resumes the work, and watches until it ends or the time is up."""
        wait_until(lambda: self.bytes_left() > 0, "the repair to be planned")
        total = left = self.steady_bytes_left()
        began = time.time()
        self.cluster.ark("rebalance", "resume")
        while left and time.time() < began + limit_seconds:
            time.sleep(POLL_SECONDS)
            left = self.bytes_left()
        return Move(began, time.time(), total - left)

    def finish(self) -> None:
        wait_until(lambda: self.bytes_left() == 0, "the repair to end", 600)


def p99_us(ios: list[fio.Io], began: float, ended: float) -> dict[str, float]:
    return {direction: 1e6 * fio.percentile(
        [io.seconds for io in ios if io.direction == direction and began <= io.ended < ended], 0.99)
        for direction in DIRECTIONS}


def unloaded_speed(operator: Operator, plan: Callable[[], None]) -> float:
    plan()
    return operator.move(600).mib_per_second


def loaded_trial(operator: Operator, plan: Callable[[], None], unloaded: float,
                 seconds: float) -> Trial:
    with fio.guest(operator.cluster.fio(PROTECTED, GUEST)) as ios:
        quiet = time.time()
        while time.time() < quiet + seconds:
            # Polled as during the repair, so that the polling's own cost cancels out.
            time.sleep(POLL_SECONDS)
            operator.bytes_left()
        quiet_end = time.time()
        plan()
        move = operator.move(seconds)
    operator.finish()
    return Trial(unloaded, move.mib_per_second, p99_us(ios, quiet, quiet_end),
                 p99_us(ios, move.began, move.ended))


def written_bytes(pid: int) -> int:
    """What the process has sent to its disk."""
    with open(f"/proc/{pid}/io") as counters:
        return next(int(line.split()[1]) for line in counters if line.startswith("write_bytes"))


def pause_seconds(operator: Operator) -> float | None:
    """From the start of `ark rebalance pause` to the last write of the server being filled."""
    operator.plan_rebalance()
    wait_until(lambda: operator.bytes_left() > 0, "the repair to be planned")
    pid = operator.cluster.chunk_servers()[-1]["pid"]
    written = written_bytes(pid)
    operator.cluster.ark("rebalance", "resume")
    wait_until(lambda: written_bytes(pid) > written + MIB, "the rebalance to start", pace=0.002)
    began = last_write = time.monotonic()
    operator.cluster.ark("rebalance", "pause")
    while time.monotonic() < last_write + 2:
        # Less than this is bookkeeping, not copying.
        if (now_written := written_bytes(pid)) > written + MIB // 4:
            written, last_write = now_written, time.monotonic()
        time.sleep(0.005)
    if not operator.bytes_left() and last_write - began <= PAUSE_SECONDS_MAX:
        note("The rebalance ended before a pause could show; raise --volume-mib")
        return None
    return last_write - began


def copy_speed(settings: Settings) -> float:
    """MiB/s from one written file to another on the same disk, flushed."""
    mib = settings.scale.volume_mib
    source, copy = settings.folder / "copy-source", settings.folder / "copy-target"
    for file in (source, copy):
        fio.run_fio(["fio", *fio.COMMON, "--name=fill", "--rw=write", "--bs=4M", f"--size={mib}M",
                     "--end_fsync=1", "--filename=" + str(file).replace(":", "\\:")], "write")
    speeds = []
    for _ in range(3):
        began = time.monotonic()
        run(["dd", f"if={source}", f"of={copy}", "bs=16M", "iflag=direct", "oflag=direct",
             "conv=notrunc,fdatasync"])
        speeds.append(os.path.getsize(source) / MIB / (time.monotonic() - began))
    return statistics.median(speeds)


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    operator = Operator(cluster)
    plans = {"Rebuild": operator.plan_rebuild, "Rebalance": operator.plan_rebalance}
    note("Repair: with no guest")
    copy = copy_speed(settings)
    unloaded = {name: unloaded_speed(operator, plan) for name, plan in plans.items()}
    note("Repair: under a guest")
    trials = {name: loaded_trial(operator, plan, unloaded[name], settings.scale.watch_seconds)
              for name, plan in plans.items()}
    note("Repair: pausing")
    unloaded_speed(operator, operator.plan_rebuild)
    pause = pause_seconds(operator)

    report.sections["repair"] = {name.lower(): asdict(trial) for name, trial in trials.items()} | {
        "copy_mib_per_second": copy, "pause_seconds": pause}
    print_table(
        f"Repair (the disk copies at {number(copy)} MiB/s)",
        ["", "No guest, MiB/s", "Under a guest, MiB/s",
         *(f"Guest {direction} p99, quiet → busy, µs" for direction in DIRECTIONS)],
        [[name, number(trial.unloaded_mib_per_second), number(trial.loaded_mib_per_second),
          *(f"{number(trial.quiet_p99_us[direction])} → {number(trial.busy_p99_us[direction])}"
            for direction in DIRECTIONS)] for name, trial in trials.items()])
    for name, trial in trials.items():
        worst = max(trial.busy_p99_us[each] / trial.quiet_p99_us[each] for each in DIRECTIONS)
        report.at_most(f"{name}: guest p99 against quiet", worst, 1.5, "×")
        report.at_least(f"{name}: speed under a guest against unloaded",
                        100 * trial.loaded_mib_per_second / trial.unloaded_mib_per_second, 10, "%")
    report.at_least("Unloaded rebuild against the disk's copy speed",
                    100 * unloaded["Rebuild"] / copy, 70, "%")
    report.at_most("Time for a pause to take effect", pause, PAUSE_SECONDS_MAX, " s")
