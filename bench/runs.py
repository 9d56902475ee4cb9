"""The timed runs on one medium, and the tables of their medians."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from bench import workloads
from bench.fio import Workload
from bench.report import number, print_table
from bench.targets import ARK_ON, QEMU


@dataclass(frozen=True)
class Run:
    target: str
    workload: str
    mean_us: float
    p999_us: float | None
    iops: float
    mib_per_second: float
    cpu_us_per_io: float
    overrun_seconds: float  # For how long deferred work went on after the last IO.
    flaw: str


class Runs:
    def __init__(self, runs: list[Run]) -> None:
        self.runs = runs
        self.targets = list(dict.fromkeys(run.target for run in runs))

    def of(self, target: str | None, workload: Workload) -> list[Run]:
        return [run for run in self.runs if (run.target, run.workload) == (target, workload.name)]

    def values(self, target: str | None, workload: Workload, field: str = "") -> list[float]:
        """Of the workload's headline figure, unless a field of Run is named."""
        field = field or workloads.headline(workload)[0]
        found = (getattr(run, field) for run in self.of(target, workload))
        return [value for value in found if value is not None]

    def median(self, target: str | None, workload: Workload, field: str = "") -> float | None:
        values = self.values(target, workload, field)
        return statistics.median(values) if values else None

    def flaw(self, target: str, workload: Workload) -> str:
        return next((run.flaw for run in self.of(target, workload) if run.flaw), "")

    def summary(self, target: str, workload: Workload) -> str:
        if not (values := self.values(target, workload)):
            return "-"
        return (f"{number(statistics.median(values))} ({number(min(values))}–{number(max(values))})"
                + (" *" if self.flaw(target, workload) else ""))

    def print(self, medium: str) -> None:
        def table(title: str, targets: list[str], rows: dict[str, Workload],
                  cell: Callable[[str, Workload], str]) -> None:
            print_table(f"On {medium}: {title}", ["", *targets], [
                [name, *(cell(target, workload) for target in targets)]
                for name, workload in rows.items()])

        def median_of(field: str) -> Callable[[str, Workload], str]:
            return lambda target, workload: number(self.median(target, workload, field))

        table("median (lowest–highest)", self.targets,
              {f"{each.name}, {workloads.headline(each)[1]}": each for each in workloads.ALL},
              self.summary)
        for workload in workloads.ALL:
            if flaw := self.flaw(ARK_ON, workload):
                print(f"\n\\* {workload.name}: {flaw}.")
        print("\nSeconds from a protected run's last write until the stores held it: "
              + "; ".join(f"{each.name} {number(self.median(ARK_ON, each, 'overrun_seconds'))}"
                          for each in workloads.ALL if each.direction == "write") + ".")
        table("latency at p99.9, µs", [each for each in self.targets if each != QEMU],
              {each.name: each for each in workloads.SMALL}, median_of("p999_us"))
        table("CPU per IO, µs", self.targets, {each.name: each for each in workloads.ALL},
              median_of("cpu_us_per_io"))
