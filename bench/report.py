"""Results: Markdown on standard output as they come, and everything as JSON at the end."""

from dataclasses import asdict, dataclass, field
from typing import Any


@dataclass(frozen=True)
class Goal:
    name: str
    measured: float | None  # None if it could not be measured.
    bound: float
    at_most: bool
    unit: str
    flaw: str  # If not empty, why the measurement does not count.

    @property
    def target(self) -> str:
        bound = f"{self.bound:,.0f}" if self.bound >= 100 else f"{self.bound:.3g}"
        return f"{'at most' if self.at_most else 'at least'} {bound}{self.unit}"

    @property
    def shown(self) -> str:
        """With more digits where rounding would make a miss look like the bound."""
        if self.verdict == "missed" and number(self.measured) == number(float(self.bound)):
            return f"{self.measured:.4g}"
        return number(self.measured)

    @property
    def verdict(self) -> str:
        if self.measured is None:
            return "not measured"
        within = self.measured <= self.bound if self.at_most else self.measured >= self.bound
        return "met" if within and not self.flaw else "missed"


def number(value: float | None) -> str:
    """A count in full, anything else to three significant digits, and never an exponent."""
    if value is None:
        return "-"
    if isinstance(value, int):
        return f"{value:,}"
    if abs(value) >= 100:
        return f"{float(f'{value:.3g}'):,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.2f}"


def print_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(header, *rows)]
    print(f"\n### {title}\n")
    for row in (header, ["-" * width for width in widths], *rows):
        print("| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |",
              flush=True)


@dataclass
class Report:
    sections: dict[str, Any] = field(default_factory=dict)  # Each section's raw measurements.
    goals: list[Goal] = field(default_factory=list)

    def at_most(self, name: str, measured: float | None, bound: float, unit: str,
                flaw: str = "") -> None:
        self.goals.append(Goal(name, measured, bound, True, unit, flaw))

    def at_least(self, name: str, measured: float | None, bound: float, unit: str,
                 flaw: str = "") -> None:
        self.goals.append(Goal(name, measured, bound, False, unit, flaw))

    def print_goals(self) -> None:
        print_table("Targets", ["", "Target", "Measured", "Verdict"], [
            [goal.name, goal.target,
             "-" if goal.measured is None else goal.shown + goal.unit,
             goal.verdict + (f": {goal.flaw}" if goal.flaw else "")]
            for goal in self.goals])

    def as_json(self) -> dict[str, Any]:
        targets = [asdict(goal) | {"verdict": goal.verdict} for goal in self.goals]
        return self.sections | {"targets": targets}
