"""For tools/bench: `python3 -m fabric.measure FOLDER RULES` prints the reconciler's reports."""

import contextlib
import json
import sys

from fabric.client import GRAY, STABLE, Reconciler, Tables
from fabric.network import any_server


def program(folder, rules, **options):
    """Adds the rules to a switch that has none, changes one, and reads them all back."""
    server = any_server(folder)
    try:
        with contextlib.closing(Reconciler(server, **options)) as reconciler:
            tables = Tables("10.99.0.1")
            reconciler.apply(tables)
            tables.tenants = dict.fromkeys(range(rules), GRAY)
            filled = reconciler.apply(tables)
            tables.tenants[rules // 2] = STABLE
            changed = reconciler.apply(tables)
            audited = reconciler.apply(tables, audit=True)
            assert audited["updates"] == 0, "the switch does not hold what was written"
            return filled, changed, audited
    finally:
        server.stop()


def main(folder, rules):
    reports = dict(zip(("batched", "one_rule", "audit"), program(folder, int(rules))))
    reports["one_by_one"] = program(folder, int(rules), batch_updates=1)[0]
    json.dump(reports, sys.stdout)


if __name__ == "__main__":
    main(*sys.argv[1:])
