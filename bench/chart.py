"""The speed section as an SVG chart."""

import statistics
from pathlib import Path
from typing import Any

from matplotlib import rc_context  # type: ignore[import]
from matplotlib.figure import Figure  # type: ignore[import]

from bench import workloads
from bench.fio import Workload
from bench.report import number
from bench.runs import Run, Runs
from bench.targets import ARK_OFF, ARK_ON, BARE, QEMU

COLOURS = {ARK_OFF: "#1f5fa8", ARK_ON: "#6ba3dc", BARE: "#b8b8b8"}
PEER_COLOUR = "#e08a3c"
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "ark", "font.size": 9,
         "font.family": "sans-serif", "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
         "text.parse_math": False}


def draw_bars(axes: Any, runs: Runs, workload: Workload, targets: list[str]) -> None:
    widest = max(max(runs.values(target, workload), default=0) for target in targets)
    for row, target in enumerate(targets):
        if not (values := runs.values(target, workload)):
            axes.text(0, row, " not measured", va="center", color="grey")
            continue
        median = statistics.median(values)
        axes.barh(row, median, height=0.7, color=COLOURS.get(target, PEER_COLOUR))
        axes.hlines(row, min(values), max(values), color="black", linewidth=0.8)
        axes.text(max(values) + widest / 50, row,
                  number(median) + (" *" if runs.flaw(target, workload) else ""), va="center")
    axes.set(xlim=(0, widest * 1.2), ylim=(len(targets) - 0.5, -0.5), xticks=[])
    axes.set_yticks(range(len(targets)), targets)
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def draw(speed: dict[str, Any], file: Path) -> None:
    """From the "speed" part of the JSON: a row for each workload, a column for each medium."""
    media = {name: Runs([Run(**run) for run in each["runs"]]) for name, each in speed.items()}
    targets = sorted({target for runs in media.values() for target in runs.targets} - {QEMU},
                     key=lambda name: (name == BARE, name not in COLOURS, name))
    flawed = any(run.flaw for runs in media.values() for run in runs.runs)
    with rc_context(STYLE):
        inches = (1.4 + 3.9 * len(media), len(workloads.ALL) * (len(targets) + 2) / 5)
        figure = Figure(figsize=inches, layout="constrained")
        grid = figure.subplots(len(workloads.ALL), len(media), squeeze=False, sharey=True)
        for workload, row in zip(workloads.ALL, grid):
            unit = workloads.headline(workload)[1]
            for (medium, runs), axes in zip(media.items(), row):
                draw_bars(axes, runs, workload, targets)
                axes.set_title(f"{workload.name} on {medium}, {unit}", loc="left", size=9,
                               weight="bold")
        figure.supxlabel("Medians, with a line from the lowest run to the highest. "
                         "Fewer µs are better."
                         + ("\n* Protection fell behind in a run." if flawed else ""), size=9)
        figure.savefig(file, format="svg", metadata={"Date": None})
