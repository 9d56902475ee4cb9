"""Measures Ark, its peers and the bare files in one run, and prints Markdown tables."""

import argparse
import json
import os
import platform
import shlex
import signal
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

from bench import freshness, history, repair, restore, speed, stalls
from bench.cluster import PROTECTED, UNPROTECTED, running_cluster
from bench.process import BenchError, run
from bench.report import Report
from bench.settings import FULL, QUICK, SMOKE, Settings
from bench.targets import ARK, ARK_UNPROTECTED, BARE, CEPH

# These share a cluster of three servers. Repair and restore make their own.
SHARED = {"speed": speed.run_section, "freshness": freshness.run_section,
          "stalls": stalls.run_section, "history": history.run_section}
SECTIONS = [*SHARED, "repair", "restore"]


def sections(text: str) -> list[str]:
    if unknown := set(text.split(",")) - set(SECTIONS):
        raise argparse.ArgumentTypeError(
            f"no section '{min(unknown)}'; choose from {', '.join(SECTIONS)}")
    return text.split(",")


def peer(text: str) -> tuple[str, list[str]]:
    name, _, arguments = text.partition("=")
    if name in ("", ARK, ARK_UNPROTECTED, BARE, CEPH) or not arguments:
        raise argparse.ArgumentTypeError("expected a new name and fio arguments: NAME=ARGUMENTS")
    return name, shlex.split(arguments)


def positive(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_argument
    add("--quick", dest="scale", action="store_const", const=QUICK, default=FULL,
        help="smaller volumes and shorter runs")
    add("--smoke", dest="scale", action="store_const", const=SMOKE,
        help="only shows that the benchmark runs; its figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--only", type=sections, default=SECTIONS, metavar="SECTION,...", help=", ".join(SECTIONS))
    add("--no-ceph", action="store_true", help="leave Ceph out")
    add("--peer", type=peer, action="append", default=[], metavar="NAME=FIO_ARGUMENTS",
        help="a further running peer; what the arguments name is OVERWRITTEN")
    add("--dir", type=Path, default=Path("/var/tmp"),
        help="a folder on the disk to measure, with 40 GB free (default: %(default)s)")
    add("--volume-mib", type=positive, metavar="N", help="the size of each volume")
    add("--rounds", type=positive, metavar="N", help="runs of each workload on each target")
    add("--run-seconds", type=positive, metavar="N", help="the length of each")
    add("--ark", type=Path, metavar="PROGRAM", help="measure this `ark` instead of the build's")
    add("--check-usage", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    for folder in (options.dir, options.json.parent if options.json else options.dir):
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            parser.error(f"{folder} is not a writable folder")
    if not options.ark and not options.check_usage:
        parser.error("--ark is needed; tools/bench supplies it")
    return options


def describe(settings: Settings, report: Report) -> None:
    models = [line.partition(": ")[2] for line in Path("/proc/cpuinfo").read_text().splitlines()
              if line.startswith("model name")]
    filesystem = run(["findmnt", "-n", "-o", "FSTYPE", "-T", str(settings.folder)]).split()[-1]
    machine = (f"{os.cpu_count()} × {models[0] if models else platform.machine()}, "
               f"Linux {platform.release()}, {filesystem}")
    scale = settings.scale
    report.sections["setup"] = {"machine": machine, "load_before": os.getloadavg()[0],
                                **asdict(scale)}
    print(f"{machine}. Volumes of {scale.volume_mib} MiB; "
          f"{scale.rounds} runs of {scale.run_seconds:g} s for each figure of speed.", flush=True)


def measure(settings: Settings, chosen: list[str], report: Report) -> None:
    if shared := [section for name, section in SHARED.items() if name in chosen]:
        volumes = [PROTECTED, UNPROTECTED] if "speed" in chosen else [PROTECTED]
        with running_cluster(settings, "ark", 3, volumes) as cluster:
            for section in shared:
                section(cluster, settings, report)
    if "repair" in chosen:
        with running_cluster(settings, "ark-repair", 4, [PROTECTED]) as cluster:
            repair.run_section(cluster, settings, report)
    if "restore" in chosen:
        restore.run_section(settings, report)


def main() -> int:
    options = parse_options()
    if options.check_usage:
        return 0
    # Unwinding stops the clusters.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    overrides = {name: getattr(options, name) for name in ("volume_mib", "rounds", "run_seconds")
                 if getattr(options, name)}
    report = Report()
    status = 0
    # Files are deleted only at the very end: a disk may stall for seconds while it discards them.
    with tempfile.TemporaryDirectory(prefix="ark-bench-", dir=options.dir.resolve()) as folder:
        settings = Settings(replace(options.scale, **overrides), options.ark.resolve(),
                            Path(folder), ceph=not options.no_ceph, peers=dict(options.peer))
        try:
            describe(settings, report)
            measure(settings, options.only, report)
        except (BenchError, KeyboardInterrupt) as error:
            print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
            status = 1
    report.print_goals()
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    return status


if __name__ == "__main__":
    sys.exit(main())
