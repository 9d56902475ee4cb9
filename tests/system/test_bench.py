"""The benchmark still runs, and judges by its figures. Those of these runs mean nothing."""

import json
import shutil
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from harness import ARK, ROOT, run

sys.path.append(str(ROOT))
from bench import ratios, report, runs, workloads  # noqa: E402

OURS = {"Ark, protection off", "Ark, protection on", "Ark through QEMU", "Bare files"}


def bench(*arguments, **options):
    return run("/usr/bin/python3", "-B", "-m", "bench", "--ark", ARK, *arguments, cwd=ROOT,
               **options)


def smoke(scratch, *arguments):
    """Returns the results, having checked that every target was judged and nothing was left."""
    (scratch / "work").mkdir()
    printed = bench("--smoke", "--dir", scratch / "work", "--json", scratch / "results.json",
                    *arguments, timeout=900).stdout
    results = json.loads((scratch / "results.json").read_text())
    for target in results["targets"]:
        # So small a volume may be moved before it can be paused.
        assert target["verdict"] in ("met", "missed") or "a pause" in target["name"]
        assert target["name"] in printed
    assert not list((scratch / "work").iterdir())
    return results


@pytest.mark.long
def test_benchmark_compares_speed_on_both_media(scratch):
    peer = f"File=--ioengine=io_uring --filename={scratch}/peer"
    speed = smoke(scratch, "--only", "speed", "--peer", peer, "--rival", "File",
                  "--chart", scratch / "chart.svg")["speed"]

    assert {each["target"] for each in speed["disk"]["runs"]} == OURS | {"Ceph", "File"}
    assert {each["target"] for each in speed["memory"]["runs"]} == OURS
    for medium in speed.values():
        assert all(each["iops"] > 0 for each in medium["runs"])
        assert 0.68 < medium["fullness"] < 0.75
        assert all(times >= 2 for name, times in medium["aged"].items() if name != "Ceph")
    # No peer was given for memory.
    for ratio in speed["memory"]["ratios"]:
        assert (ratio["verdict"] == "not measured") == ratio["name"].endswith(
            ("File", "Ceph", "peer"))
    assert len(speed["disk"]["counts"]) == 10
    assert {"File", "Ceph"} < set(ElementTree.parse(scratch / "chart.svg").getroot().itertext())


@pytest.mark.long
def test_benchmark_compares_a_pool_in_ceph_with_librbd(scratch):
    results = smoke(scratch, "--only", "ceph")
    assert {each["target"] for each in results["ceph"]["runs"]} == {"Ark, protection on", "Ceph"}
    assert len(results["targets"]) == 1


@pytest.mark.long
def test_benchmark_measures_every_other_section(scratch):
    results = smoke(scratch, "--only",
                    "encryption,freshness,stalls,restarts,history,repair,restore,footprint")
    assert {"encryption", "freshness", "stalls", "restarts", "snapshots", "repair", "restore",
            "footprint"} < set(results)


def test_benchmark_programs_a_switch(scratch):
    switch = smoke(scratch, "--only", "switch")["switch"]
    assert switch["one_by_one"]["writes"] == switch["batched"]["updates"] == 2000
    assert switch["batched"]["writes"] == 2 and switch["one_rule"]["updates"] == 1


def test_benchmark_fetches_its_guests_kernel(tmp_path):
    """The other tests cannot show this, since tools/test has fetched it for them."""
    tools = shutil.copytree(ROOT / "tools", tmp_path / "tools")
    (tmp_path / "bench").symlink_to(ROOT / "bench")
    (tools / "install-packages").write_text("#!/bin/sh\n")
    (tools / "fetch-deps").write_text('#!/bin/sh\necho "$@"\nexit 7\n')
    stopped = subprocess.run([tools / "bench", "--only", "switch"], capture_output=True, text=True,
                             timeout=60, check=False)
    assert stopped.returncode == 7 and "kernel" in stopped.stdout.split(), stopped


def test_ratios_are_of_medians_and_a_lapse_of_protection_misses(capsys):
    def rounds(target, workload, values, flaw=""):
        return [runs.Run(target, workload.name, value, value, value, value, value, 0, flaw)
                for value in values]

    disk = runs.Runs([
        *rounds("Ark, protection off", workloads.WRITE_1, [50, 9000, 40]),
        *rounds("Ark, protection on", workloads.WRITE_1, [50, 50, 50], "history has a gap"),
        *rounds("Rival", workloads.WRITE_1, [100, 1, 110]),
        *rounds("Ark, protection off", workloads.LARGE_READ, [300]),
        *rounds("Rival", workloads.LARGE_READ, [200]),
        *rounds("Ceph", workloads.LARGE_READ, [400]),
        *rounds("Bare files", workloads.LARGE_READ, [900])])
    judged = report.Report({"speed": {"disk": {}}})
    ratios.judge({"disk": disk}, "Rival", judged)

    assert {goal.name: (goal.measured, goal.verdict) for goal in judged.goals if goal.measured} == {
        "4 KiB write, depth 1: latency, off ÷ Rival": (0.5, "met"),
        "4 KiB write, depth 1: p99.9, off ÷ Rival": (0.5, "met"),
        "4 KiB write, depth 1: latency, on ÷ off": (1, "missed"),
        "1 MiB sequential read: MiB/s, off ÷ the best peer": (0.75, "missed")}
    assert "1.00, **missed**: history has a gap" in capsys.readouterr().out


@pytest.mark.parametrize("arguments, saying", [
    (["--only", "sped"], "no section 'sped'"),
    (["--media", "tape"], "no medium 'tape'"),
    (["--peer=A=--x", "--rival", "B"], "the peers are: A, Ceph"),
    (["--peer=A=--x", "--peer=A=--y"], "the same name"),
    (["--peer=--ioengine=null"], "NAME=ARGUMENTS"),
    (["--only", "repair", "--chart", "/tmp/chart.svg"], "--chart draws the speed section"),
    (["--json", "/tmp"], "is a folder"),
    (["--run-seconds", "nan"], "0.1 to 300"),
])
def test_benchmark_refuses_wrong_usage(arguments, saying):
    refused = bench("--check-usage", *arguments, check=False)
    assert refused.returncode == 2 and saying in refused.stderr


def test_benchmark_does_not_begin_without_the_memory_for_it(scratch):
    refused = bench("--only", "speed", "--volume-mib", 1 << 30, "--dir", scratch, check=False)
    assert refused.returncode == 1 and "lower --volume-mib" in refused.stderr
    assert not list(scratch.iterdir())
