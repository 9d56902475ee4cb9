"""Which disks a group's name stands for, and that they are given at one moment."""

import shutil
import struct
from pathlib import Path

from harness import run, wait_until


def write(cluster, pattern, *disks):
    for disk in disks:
        cluster.qemu_io(disk, f"write -P {pattern} 0 4k")


def check(cluster, pattern, *disks):
    for disk in disks:
        cluster.qemu_io(disk, f"read -P {pattern} 0 4k", read_only=True)


def make_group(cluster, pattern, group=None, disks=None):
    group, disks = group or cluster.new_name(), disks or [cluster.new_name() + end for end in "ab"]
    for disk in disks:
        cluster.ark("create", disk, "1M")
    cluster.ark("group", "create", group, *disks)
    write(cluster, pattern, *disks)
    cluster.ark("sync", group)
    return group, disks


def remove(cluster, *disks):
    for disk in disks:
        cluster.ark("rm", disk, "--yes")


def test_latest_is_refused_if_the_clock_showed_it_twice(make_cluster, scratch):
    shim, step = scratch / "clock.so", scratch / "step"
    run("cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("stepped_clock.c"))
    step.write_bytes(bytes(8))

    def set_clock(seconds):
        with step.open("r+b") as file:
            file.write(struct.pack("q", seconds))

    cluster = make_cluster()
    cluster.env.update(LD_PRELOAD=str(shim), ARK_TEST_CLOCK=str(step))
    cluster.up()
    group, (db, log) = make_group(cluster, 1)
    # Detached disks are taken to have been unchanged through the hour that this skips.
    set_clock(3600)
    write(cluster, 2, db, log)
    end = cluster.json("sync", group)["at"]
    cluster.ark("policy", "set", db, "--keep", "none", "--yes")
    set_clock(1800)

    def stepped_back():
        write(cluster, 3, log)
        return cluster.json("sync", log)["at"] < end

    wait_until(stepped_back, "the agent to see the step")
    cluster.fails("restore", f"{group}@latest", "copy", saying="twice")


def test_a_removed_groups_name_does_not_reach_volumes_that_reuse_its_disks_names(shared):
    old, disks = make_group(shared, 1)
    remove(shared, *disks)
    new, _ = make_group(shared, 2, disks=disks)
    for command in (("restore", f"{old}@latest", shared.new_name()), ("revert", f"{old}@latest"),
                    ("policy", "set", old, "--keep", "continuous=1s", "--yes"),
                    ("snapshot", "create", f"{old}@s"), ("hold", "create", old, "audit")):
        shared.fails(*command, saying="no longer exists")
    remove(shared, *disks)
    shared.fails("restore", f"{old}@latest", old, saying="no longer exists")
    shared.ark("restore", f"{new}@latest", new)
    check(shared, 2, *disks)


def test_a_group_that_was_reverted_is_gone_once_dissolved(shared):
    group, _ = make_group(shared, 1)
    shared.ark("revert", f"{group}@latest", "--wait")
    shared.ark("group", "rm", group)
    shared.fails("revert", f"{group}@latest", saying="no store has a history")
    shared.fails("snapshot", "create", f"{group}@s", saying=group)
    wait_until(lambda: group not in [each["name"] for each in shared.json("group", "ls", "--all")],
               "the stores to forget the group")


def test_a_past_point_has_the_disks_that_were_removed_since(shared):
    group, (kept, gone) = make_group(shared, 1)
    moment = shared.json("snapshot", "create", f"{group}@s")["at"]
    shared.ark("revert", f"{group}@s", "--wait")
    write(shared, 2, kept, gone)
    shared.ark("sync", group)
    remove(shared, gone)
    shared.ark("create", gone, "1M")
    for when in "s", f"{moment:.6f}":
        copy = shared.new_name()
        shared.ark("restore", f"{group}@{when}", copy)
        check(shared, 1, f"{copy}-{kept}", f"{copy}-{gone}")
    now, copy = shared.json("sync", group)["point"], shared.new_name()
    assert shared.json("restore", now, copy)["volumes"] == [f"{copy}-{kept}"]

    assert f"ark restore {gone}@s {gone}" in shared.ark("revert", f"{group}@s").stderr
    check(shared, 1, kept)
    check(shared, 0, gone)
    shared.ark("snapshot", "rm", f"{gone}@s", "--yes")
    assert f"'{gone}' is left out" in shared.ark("restore", f"{group}@s", shared.new_name()).stderr


def test_after_total_loss_a_name_means_the_group_that_had_it_last(make_cluster, scratch):
    lost = make_cluster()
    lost.up()
    lost.ark("create", "web", "1M")
    write(lost, 9, "web")
    lost.ark("sync", "web")
    remove(lost, "web")
    _, reused = make_group(lost, 1, "old")
    remove(lost, *reused)
    _, disks = make_group(lost, 2, "web", [*reused, "extra"])
    lost.ark("snapshot", "create", "web@s")
    remove(lost, disks.pop())
    lost.ark("timeline", "extra")
    lost.ark("down")
    survivor = scratch / "survivor"
    shutil.move(lost.dir / "store-1", survivor)
    lost.fails("--store-dir", survivor, "export", "web@latest", "-", saying="is a group")
    lost.fails("--store-dir", survivor, "timeline", "old", saying="no longer exists")

    fresh = make_cluster()
    fresh.up("--stores", "0")
    fresh.ark("store", "add", survivor)
    assert fresh.json("restore", "web@s", "web")["volumes"] == ["extra", *disks]
    check(fresh, 2, "extra", *disks)
