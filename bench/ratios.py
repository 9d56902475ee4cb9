"""The targets of speed: ratios of medians, and their verdicts."""

from dataclasses import asdict, dataclass

from bench import workloads
from bench.fio import Workload
from bench.report import Goal, Report, print_table
from bench.runs import Runs
from bench.settings import DISK
from bench.targets import ARK_OFF, ARK_ON, BARE, CEPH, QEMU
from bench.workloads import LARGE_READ, LARGE_WRITE, READ_1, READ_32, WRITE_1, WRITE_32

RIVAL = "the rival"
BEST_PEER = "the best peer"
# What "unchanged" and "as fast" allow for: medians of the same thing differ by about this much.
NOISE = 0.1

FIGURES = {"mean_us": "latency", "iops": "IOPS", "mib_per_second": "MiB/s", "p999_us": "p99.9",
           "cpu_us_per_io": "CPU per IO"}
SHORT_NAMES = {ARK_OFF: "off", ARK_ON: "on", QEMU: "QEMU", BARE: "the floor"}


@dataclass(frozen=True)
class Ratio:
    workload: Workload
    ours: str
    theirs: str
    bound: float
    field: str = ""  # Of a Run; by default the workload's headline figure.

    @property
    def figure(self) -> str:
        return self.field or workloads.headline(self.workload)[0]

    def describe(self, rival: str | None) -> str:
        names = SHORT_NAMES | {RIVAL: rival or RIVAL}
        return f"{FIGURES[self.figure]}, {names[self.ours]} ÷ {names.get(self.theirs, self.theirs)}"

    def judge(self, runs: Runs, rival: str | None) -> Goal:
        if self.theirs == BEST_PEER:
            others = [each for each in runs.targets if each not in SHORT_NAMES]
        elif self.theirs == RIVAL:
            others = [rival] if rival else []
        else:
            others = [self.theirs]
        ours = runs.median(self.ours, self.workload, self.figure)
        theirs = max((runs.median(each, self.workload, self.figure) or 0 for each in others),
                     default=0)
        return Goal(f"{self.workload.name}: {self.describe(rival)}",
                    ours / theirs if ours and theirs else None, self.bound,
                    at_most=self.figure not in ("iops", "mib_per_second"), unit="×",
                    flaw=runs.flaw(self.ours, self.workload))


def of_small_io(workload: Workload, ceph: float) -> list[Ratio]:
    """The targets that every 4 KiB workload has."""
    return [Ratio(workload, ARK_OFF, RIVAL, 1, "p999_us"),
            Ratio(workload, QEMU, ARK_OFF, 1 - NOISE, "iops"),
            Ratio(workload, ARK_ON, CEPH, ceph)]


RATIOS = [
    Ratio(WRITE_1, ARK_OFF, RIVAL, 0.6),
    Ratio(WRITE_1, ARK_OFF, BARE, 1.3),
    Ratio(WRITE_1, ARK_ON, ARK_OFF, 1.15),
    *of_small_io(WRITE_1, ceph=1 / 3),
    Ratio(READ_1, ARK_OFF, RIVAL, 0.8),
    Ratio(READ_1, ARK_ON, ARK_OFF, 1 + NOISE),
    *of_small_io(READ_1, ceph=1 / 3),
    Ratio(WRITE_32, ARK_OFF, RIVAL, 2.5),
    Ratio(WRITE_32, ARK_OFF, RIVAL, 0.5, "cpu_us_per_io"),
    Ratio(WRITE_32, ARK_ON, ARK_OFF, 0.7),
    *of_small_io(WRITE_32, ceph=4),
    Ratio(READ_32, ARK_OFF, RIVAL, 1.5),
    Ratio(READ_32, ARK_ON, ARK_OFF, 1 - NOISE),
    *of_small_io(READ_32, ceph=4),
    Ratio(LARGE_READ, ARK_OFF, BEST_PEER, 1),
    Ratio(LARGE_WRITE, ARK_OFF, BEST_PEER, 1),
    Ratio(LARGE_WRITE, ARK_ON, ARK_OFF, 0.7),
]


def cell(goal: Goal) -> str:
    if goal.measured is None:
        return goal.verdict
    verdict = goal.verdict if goal.verdict == "met" else f"**{goal.verdict}**"
    return f"{goal.shown}, {verdict}" + (f": {goal.flaw}" if goal.flaw else "")


def judge(media: dict[str, Runs], rival: str | None, report: Report) -> None:
    """Prints every medium's ratios. Only the disk's count among the report's targets."""
    goals = {name: [ratio.judge(runs, rival) for ratio in RATIOS] for name, runs in media.items()}
    rows, last = [], None
    for ratio, *judged in zip(RATIOS, *goals.values()):
        rows.append(["" if ratio.workload == last else ratio.workload.name, ratio.describe(rival),
                     judged[0].target, *map(cell, judged)])
        last = ratio.workload
    print_table("Speed against the targets",
                ["Work", "Ratio of medians", "Target", *(f"On {name}" for name in media)], rows)
    for name, judged in goals.items():
        report.sections["speed"][name]["ratios"] = [
            asdict(goal) | {"verdict": goal.verdict} for goal in judged]
    report.goals += goals.get(DISK, [])
