"""ark bisect, ark restore --local and ark flatten."""

import json
import signal
import time
from types import SimpleNamespace

import pytest

from guest import Machine
from harness import ARK, MIB, PATIENCE, assert_same_bytes, run, wait_until

HOLDS_ONES = ("sh", "-c", '"$0" exec qemu-io -r -f raw -c "read -P 1 0 1M" "ark://$ARK_POINT"', ARK)


@pytest.fixture
def spoiled(shared):
    """A volume that was empty, then held a MiB of ones until after `good`, and twos by `bad`."""
    name = shared.create("8M")
    with shared.open(name) as disk:
        disk("write -P 1 0 1M")
        time.sleep(0.3)
        good = time.time()
        disk("write -P 2 0 1M")
        bad = time.time()
        time.sleep(0.1)
    shared.ark("sync", name)
    return SimpleNamespace(name=name, good=good, bad=bad, point=f"{name}@{good:.6f}")


def holds(cluster, name):
    return cluster.json("timeline", name)["holds"]


def snapshots(cluster, name):
    return [each for each in cluster.json("timeline", name)["points"] if each["tier"] == "snapshot"]


def read_without_ark(image):
    run("qemu-img", "check", image)
    run("qemu-img", "convert", image, image.with_suffix(".raw"))
    return image.with_suffix(".raw").read_bytes()


def test_bisect_finds_the_last_good_moment_although_the_disk_began_empty(shared, spoiled):
    found = shared.json("bisect", spoiled.name, "--resolution", "20ms", "--", *HOLDS_ONES)
    assert found["last_good"] < spoiled.bad and spoiled.good < found["first_bad"]
    assert 0 < found["first_bad"] - found["last_good"] <= 0.0201
    shared.qemu_io(f"{spoiled.name}@{found['last_good']}", "read -P 1 0 1M")
    assert holds(shared, spoiled.name) == []


def test_a_hypervisor_bisects_without_a_hold(shared, spoiled, scratch):
    shared.ark("credential", "issue", "host", "--role", "hypervisor", "--output", scratch / "pem")
    done = shared.ark("--json", "bisect", spoiled.name, "--resolution", "20ms", "--", *HOLDS_ONES,
                      env=shared.env | {"ARK_CREDENTIAL": str(scratch / "pem")})
    found = json.loads(done.stdout)
    assert found["last_good"] < spoiled.bad and spoiled.good < found["first_bad"]
    assert "without a hold" in done.stderr


def test_bisect_holds_every_disk_of_a_group(shared, spoiled):
    other, group = shared.create("1M"), shared.new_name()
    shared.ark("group", "create", group, spoiled.name, other)
    shared.qemu_io(other, "write -P 1 0 1M")
    good = time.time()
    shared.qemu_io(other, "write -P 2 0 1M")
    check = (f'"$0" hold ls {other} | grep -q bisect || exit 200; "$0" exec qemu-io -r -f raw '
             f'-c "read -P 1 0 1M" "ark://{other}@${{ARK_POINT#{group}@}}"')
    found = shared.json("bisect", group, f"--good={good:.6f}", "--", "sh", "-c", check, ARK)
    assert found["point"].startswith(f"{group}@") and found["last_good"] >= good - 1e-6
    assert holds(shared, other) == holds(shared, spoiled.name) == []


def test_bisect_holds_the_history_until_it_is_interrupted(shared, spoiled, scratch):
    search = shared.spawn("bisect", spoiled.name, "--", "sh", "-c",
                          f"touch {scratch}/started; exec sleep {PATIENCE}")
    wait_until((scratch / "started").exists, "the check")
    assert len(holds(shared, spoiled.name)) == 1
    search.terminate()
    assert search.wait(PATIENCE) == -signal.SIGTERM
    assert holds(shared, spoiled.name) == []


def test_bisect_gives_no_answer_from_a_check_that_cannot_tell(shared, spoiled):
    name, good = spoiled.name, f"--good={spoiled.good:.6f}"
    for options, command, saying in [
        ([], ["true"], "passes at"),
        ([], ["false"], "none of"),
        ([good], ["false"], "fails even at --good"),
        (["--good=latest", f"--bad={spoiled.good:.6f}"], ["false"], "earlier than"),
        (["--good=1000000000"], ["false"], "2001"),
        ([good, "--resolution=10ms"], ["sh", "-c", "exit 125"], "skipped every"),
        ([], ["sh", "-c", "exit 200"], "status 200"),
        ([], ["/nonexistent"], "cannot run"),
    ]:
        shared.fails("bisect", name, *options, "--", *command, saying=saying)
    shared.fails("bisect", "absent", "--", "false", saying="absent")
    shared.fails("bisect", name, "--good=12:99", "--", "false", saying="12:99", status=2)
    assert holds(shared, name) == []


def test_local_disk_is_pinned_until_it_is_flattened(shared, spoiled, scratch):
    image = scratch / "a:b.qcow2"
    shared.ark("restore", spoiled.point, "--local", image.name, cwd=scratch)
    assert image.stat().st_size < MIB and len(snapshots(shared, spoiled.name)) == 1
    shared.fails("restore", spoiled.point, "--local", image, saying="--yes")
    shared.ark("rm", "--yes", spoiled.name)
    shared.ark("exec", "qemu-io", image, "-c", "read -P 1 0 1M", "-c", "write -P 3 512 512")

    for _ in range(2):
        shared.ark("flatten", image.name, cwd=scratch)
    assert snapshots(shared, spoiled.name) == []
    expected = b"\1" * 512 + b"\3" * 512 + b"\1" * (MIB - 1024) + bytes(7 * MIB)
    assert_same_bytes(read_without_ark(image), expected)


def test_running_qemu_flattens_its_disk_which_then_survives_a_crash(shared, spoiled, scratch):
    image, monitor = scratch / "disk.qcow2", scratch / "qmp"
    shared.ark("restore", f"{spoiled.name}@latest", "--local", image)
    machine = Machine(shared,
                      "-drive", f"file={image},format=qcow2,copy-on-read=on,if=none,id=disk",
                      "-qmp", f"unix:{monitor},server=on,wait=off")
    machine.io("disk", "write -P 3 4M 1M")
    shared.fails("flatten", image, saying="--qmp")

    for ending in signal.SIGTERM, signal.SIGKILL:
        slow = shared.spawn("flatten", image, "--qmp", monitor, "--bwlimit", "1k")
        wait_until(lambda: machine.qmp("query-jobs"), "the copy")
        slow.send_signal(ending)
        assert slow.wait(PATIENCE) == -ending
    assert len(snapshots(shared, spoiled.name)) == 1

    shared.ark("flatten", image, "--qmp", monitor)
    machine.process.kill()
    machine.process.wait()
    assert snapshots(shared, spoiled.name) == []
    expected = b"\2" * MIB + bytes(3 * MIB) + b"\3" * MIB + bytes(3 * MIB)
    assert_same_bytes(read_without_ark(image), expected)


def test_local_restore_that_waits_needs_no_pin(shared, spoiled, scratch):
    image = scratch / "disk.qcow2"
    shared.ark("restore", spoiled.point, "--local", image, "--wait")
    assert json.loads(run("qemu-img", "info", "--output=json", image).stdout)["format"] == "qcow2"
    assert_same_bytes(read_without_ark(image), b"\1" * MIB + bytes(7 * MIB))
    assert snapshots(shared, spoiled.name) == []


def test_a_dry_run_of_a_local_restore_touches_nothing(shared, spoiled, scratch):
    (scratch / "old").write_text("precious")
    plan = shared.json("restore", spoiled.point, "--local", scratch / "old", "--dry-run",
                       "--bwlimit", "512K")
    assert (plan["size"], plan["needed"], plan["eta_seconds"]) == (8 * MIB, MIB, 2)
    shared.fails("restore", spoiled.point, "--local", scratch / "no/a", "--dry-run", saying="no/a")
    assert (scratch / "old").read_text() == "precious" and snapshots(shared, spoiled.name) == []


def test_a_group_is_not_put_into_one_file(shared, spoiled, scratch):
    group = shared.new_name()
    shared.ark("group", "create", group, spoiled.name)
    for command in ("restore", f"{group}@latest", "--local"), ("export", f"{group}@latest"):
        shared.fails(*command, scratch / "a", saying=f"is a group.*{spoiled.name}")


def test_failed_local_restore_leaves_no_file_and_no_pin(shared, spoiled, scratch):
    shared.fails("restore", spoiled.point, "--local", scratch / "no/folder", saying="no/folder")
    shared.fails("restore", spoiled.point, "--local", "/dev/null", saying="not a regular file")
    shared.fails("restore", f"{spoiled.name}@1000000000", "--local", scratch / "a", saying="2001")
    shared.fails("restore", spoiled.point, "new", "--local", scratch / "a", saying="NEWNAME",
                 status=2)
    assert not list(scratch.iterdir()) and snapshots(shared, spoiled.name) == []
