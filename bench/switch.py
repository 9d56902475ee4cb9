"""How fast the sidecar's reconciler programs a switch.

The switch is the tests' P4Runtime server, or the one that tests/system/fabric/network.py is told
to use.
"""

import json
from pathlib import Path

from bench.history import program
from bench.process import note, run
from bench.report import Report, number, print_table
from bench.settings import SMOKE, Settings

FIXTURES = Path(__file__).resolve().parents[1] / "tests" / "system"


def run_section(settings: Settings, report: Report) -> None:
    rules = 2000 if settings.scale == SMOKE else 100_000
    note(f"Switch: {rules:,} rules")
    program(settings, "tests/system/programs/reconcile")
    results = report.sections["switch"] = json.loads(run(
        ["env", f"PYTHONPATH={FIXTURES}", f"ARK_BUILD_DIR={settings.ark.parents[1]}",
         "/usr/bin/python3", "-B", "-m", "fabric.measure", str(settings.folder), str(rules)]))
    names = {"one_by_one": "Added one by one", "batched": "Added in batches",
             "one_rule": "One of them changed", "audit": "All read back and compared"}
    print_table(f"A switch with {rules:,} rules", ["", "Updates", "Writes", "Time, ms"],
                [[name, number(results[key]["updates"]), number(results[key]["writes"]),
                  number(results[key]["seconds"] * 1e3)] for key, name in names.items()])
    report.at_least(f"{rules:,} rules in batches, against one by one",
                    results["one_by_one"]["seconds"] / results["batched"]["seconds"], 8, "×")
    report.at_most("Updates for a change of one rule", results["one_rule"]["updates"], 1, "")
