"""Measures Ark, its peers and the bare files in one run, and prints Markdown tables."""

import argparse
import json
import os
import platform
import shlex
import signal
import sys
import tempfile
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from bench import (encryption, footprint, freshness, history, in_ceph, repair, restarts, restore,
                   speed, stalls, switch)
from bench.cluster import PROTECTED, running_cluster
from bench.process import BenchError, run
from bench.report import Report
from bench.settings import DISK, FULL, MEMORY, QUICK, SMOKE, Medium, Settings
from bench.targets import BUILT_IN, CEPH

# These share a cluster of three servers. The others make their own.
SHARED = {"freshness": freshness.run_section, "stalls": stalls.run_section,
          "restarts": restarts.run_section, "history": history.run_section}
SECTIONS = ["speed", "encryption", "ceph", *SHARED, "repair", "restore", "footprint", "switch"]
MEDIA = [DISK, MEMORY]


def some_of(choices: list[str], kind: str) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        if unknown := set(text.split(",")) - set(choices):
            raise argparse.ArgumentTypeError(
                f"no {kind} '{min(unknown)}'; choose from {', '.join(choices)}")
        return [choice for choice in choices if choice in text.split(",")]
    return parse


def peer(text: str) -> tuple[str, list[str]]:
    name, _, arguments = text.partition("=")
    if not name or name.startswith("-") or name in BUILT_IN or not arguments.strip():
        raise argparse.ArgumentTypeError("expected a new name and fio arguments: NAME=ARGUMENTS")
    return name, shlex.split(arguments)


def positive(text: str) -> int:
    if int(text) <= 0:
        raise ValueError(text)
    return int(text)


def seconds(text: str) -> float:
    if not 0.1 <= float(text) <= 300:
        raise argparse.ArgumentTypeError("expected 0.1 to 300 seconds")
    return float(text)


def check_options(options: argparse.Namespace) -> str:
    """Says what is wrong, if anything, before the long work begins."""
    outputs = [file for file in (options.json, options.chart) if file]
    memory = [options.memory_dir] if {"speed", "ceph"} & set(options.only) else []
    for folder in (options.dir, *memory, *(file.parent for file in outputs)):
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            return f"{folder} is not a writable folder"
    if folders := [file for file in outputs if file.is_dir()]:
        return f"{folders[0]} is a folder; name a file"
    if options.chart and "speed" not in options.only:
        return "--chart draws the speed section; add it to --only"
    for peers in (options.peer, options.memory_peer):
        if len(dict(peers)) < len(peers):
            return "two peers on one medium have the same name"
    names = [*dict(options.peer + options.memory_peer), *([] if options.no_ceph else [CEPH])]
    if options.rival is not None and options.rival not in names:
        return f"--rival names no peer; the peers are: {', '.join(names) or 'none'}"
    if not options.ark and not options.check_usage:
        return "--ark is needed; tools/bench supplies it"
    return ""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/bench", description=__doc__)
    add = parser.add_argument
    add("--quick", dest="scale", action="store_const", const=QUICK, default=FULL,
        help="smaller volumes and shorter runs")
    add("--smoke", dest="scale", action="store_const", const=SMOKE,
        help="only shows that the benchmark runs; its figures mean nothing")
    add("--json", type=Path, metavar="FILE", help="also write every measurement here")
    add("--chart", type=Path, metavar="FILE", help="also draw the speed section here, as SVG")
    add("--only", type=some_of(SECTIONS, "section"), default=SECTIONS, metavar="SECTION,...",
        help=", ".join(SECTIONS))
    add("--media", type=some_of(MEDIA, "medium"), default=MEDIA, metavar="MEDIUM,...",
        help=f"what the speed section keeps its devices on (default: {','.join(MEDIA)})")
    add("--no-ceph", action="store_true", help="leave Ceph out")
    add("--peer", type=peer, action="append", default=[], metavar="NAME=FIO_ARGUMENTS",
        help="a further peer, running on the disk; what the arguments name is OVERWRITTEN")
    add("--memory-peer", type=peer, action="append", default=[], metavar="NAME=FIO_ARGUMENTS",
        help="the same, running on memory")
    add("--rival", metavar="NAME", help="the peer that the targets of speed are set against")
    add("--dir", type=Path, default=Path("/var/tmp"),
        help="a folder on the disk to measure, with 70 GB free (default: %(default)s)")
    add("--memory-dir", type=Path, default=Path("/dev/shm"), metavar="DIR",
        help="a folder in memory (default: %(default)s)")
    add("--volume-mib", type=positive, metavar="N", help="the size of each volume")
    add("--rounds", type=positive, metavar="N", help="runs of each workload on each target")
    add("--run-seconds", type=seconds, metavar="SECONDS", help="the length of each")
    add("--ark", type=Path, metavar="PROGRAM", help="measure this `ark` instead of the build's")
    add("--check-usage", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.no_ceph:
        options.only = [section for section in options.only if section != "ceph"]
    if problem := check_options(options):
        parser.error(problem)
    return options


def make_settings(options: argparse.Namespace, folder: Path) -> Settings:
    overrides = {name: getattr(options, name) for name in ("volume_mib", "rounds", "run_seconds")
                 if getattr(options, name)}
    media = [Medium(DISK, not options.no_ceph, dict(options.peer)),
             Medium(MEMORY, False, dict(options.memory_peer))]
    return Settings(replace(options.scale, **overrides), options.ark.resolve(), folder,
                    options.memory_dir.resolve(),
                    [medium for medium in media if medium.name in options.media], options.rival)


def describe(settings: Settings, report: Report) -> None:
    lines = (line.partition(":") for line in Path("/proc/cpuinfo").read_text().splitlines())
    cpu = {key.strip(): value.strip() for key, _, value in lines}
    model = platform.machine()
    if {"model name", "model", "cpu MHz"} <= set(cpu):
        model = f"{cpu['model name']} (model {cpu['model']}, {float(cpu['cpu MHz']) / 1e3:.1f} GHz)"
    filesystem = run(["findmnt", "-n", "-o", "FSTYPE", "-T", str(settings.folder)]).split()[-1]
    machine = f"{os.cpu_count()} × {model}, Linux {platform.release()}, {filesystem}"
    scale = settings.scale
    report.sections["setup"] = {"machine": machine, "load_before": os.getloadavg()[0],
                                **asdict(scale)}
    print(f"{machine}. Volumes of {scale.volume_mib} MiB; "
          f"{scale.rounds} runs of {scale.run_seconds:g} s for each figure of speed.", flush=True)


def measure(settings: Settings, chosen: list[str], report: Report) -> None:
    if "speed" in chosen:
        speed.run_section(settings, report)
    if "encryption" in chosen:
        encryption.run_section(settings, report)
    if "ceph" in chosen:
        in_ceph.run_section(settings, report)
    if shared := [section for name, section in SHARED.items() if name in chosen]:
        with running_cluster(settings, "ark", 3, [PROTECTED]) as cluster:
            for section in shared:
                section(cluster, settings, report)
    if "repair" in chosen:
        with running_cluster(settings, "ark-repair", 4, [PROTECTED]) as cluster:
            repair.run_section(cluster, settings, report)
    if "restore" in chosen:
        restore.run_section(settings, report)
    if "footprint" in chosen:
        footprint.run_section(settings, report)
    if "switch" in chosen:
        switch.run_section(settings, report)


def main() -> int:
    options = parse_options()
    if options.check_usage:
        return 0
    # Unwinding stops the clusters.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    report = Report()
    status = 0
    # Files are deleted only at the very end: a disk may stall for seconds while it discards them.
    with tempfile.TemporaryDirectory(prefix="ark-bench-", dir=options.dir.resolve()) as folder:
        settings = make_settings(options, Path(folder))
        try:
            describe(settings, report)
            measure(settings, options.only, report)
        except (BenchError, KeyboardInterrupt) as error:
            print(f"error: {str(error) or 'interrupted'}", file=sys.stderr)
            status = 1
    report.print_goals()
    if options.json:
        options.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    if options.chart and report.sections.get("speed"):
        # Loading matplotlib takes a second, and --check-usage runs before it is installed.
        from bench import chart
        chart.draw(report.sections["speed"], options.chart)
    return status


if __name__ == "__main__":
    sys.exit(main())
