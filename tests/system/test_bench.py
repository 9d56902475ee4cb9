"""The benchmark still runs. Its figures at this scale mean nothing, so none is judged."""

import json

import pytest

from harness import ARK, ROOT, run


def bench(*arguments, **options):
    return run("/usr/bin/python3", "-B", "-m", "bench", "--ark", ARK, *arguments, cwd=ROOT,
               **options)


@pytest.mark.long
def test_benchmark_measures_every_target_and_cleans_up(scratch):
    peer = f"File=--ioengine=io_uring --filename={scratch}/peer"
    printed = bench("--smoke", "--dir", scratch, "--json", scratch / "results.json", "--peer", peer,
                    timeout=900).stdout
    results = json.loads((scratch / "results.json").read_text())

    assert {each["target"] for each in results["speed"]} == {
        "Ark", "Ark, protection off", "Ceph", "File", "Bare files"}
    assert all(each["iops"] > 0 for each in results["speed"])
    assert len(results["targets"]) == 25
    for target in results["targets"]:
        assert target["verdict"] in ("met", "missed") and target["name"] in printed
    assert {path.name for path in scratch.iterdir()} == {"peer", "results.json"}


def test_benchmark_refuses_an_unknown_section():
    refused = bench("--only", "sped", check=False)
    assert refused.returncode == 2 and "no section 'sped'" in refused.stderr
