"""The operator's commands, on a one-machine cluster that holds data."""

import os
import random
import select

import pytest

from harness import MIB, PATIENCE, assert_same_bytes, wait_until

VOLUME_MIB = 48


@pytest.fixture
def loaded(make_cluster, scratch):
    """A cluster whose volume `disk` must still hold its data when the test ends."""
    cluster = make_cluster()
    cluster.up("--device-size", "256M", "--stores", 0)
    contents = random.Random(1).randbytes(VOLUME_MIB * MIB)
    (scratch / "image").write_bytes(contents)
    cluster.ark("import", scratch / "image", "disk")
    yield cluster
    assert_same_bytes(cluster.read("disk"), contents)


def used_mib(cluster):
    """By device, once nothing moves any more."""
    cluster.ark("wait", "--timeout", PATIENCE // 2)
    return {each["name"]: each["used"] // MIB for each in cluster.json("device", "ls")}


def bytes_left(cluster):
    return cluster.json("rebalance", "status")["bytes_left"]


def problems(cluster):
    return {problem["kind"] for problem in cluster.status()["problems"]}


def test_a_new_device_takes_its_share_and_a_drained_one_can_be_removed(loaded, scratch):
    groups = loaded.json("pool", "ls")[0]["groups"]
    loaded.fails("device", "drain", "chunk-1", saying="add a device first")
    loaded.ark("rebalance", "pause")
    loaded.ark("device", "add", scratch / "new", "--size", "256M")
    planned = wait_until(lambda: bytes_left(loaded), "the move to be planned")
    assert planned < VOLUME_MIB * MIB * 1.2
    assert "repair-paused" in problems(loaded)
    loaded.fails("wait", "--timeout", 0.5, saying="timed out")
    assert loaded.daemon("device-1")["used"] < MIB

    loaded.ark("rebalance", "resume")
    used = used_mib(loaded)
    assert all(VOLUME_MIB / 2 <= each < VOLUME_MIB for each in used.values()), used
    assert sum(used.values()) < 3 * VOLUME_MIB + 4
    assert loaded.json("pool", "ls")[0]["groups"] > groups

    plan = loaded.json("rebalance", "plan", "--drain", "chunk-1")
    assert plan["bytes_left"] == pytest.approx(used["chunk-1"] * MIB, abs=MIB)
    assert bytes_left(loaded) == 0
    loaded.fails("device", "rm", "chunk-1", "--yes", saying="still holds data")
    loaded.ark("device", "drain", "chunk-1")
    assert used_mib(loaded)["chunk-1"] == 0
    loaded.fails("device", "rm", "chunk-1", saying="--yes")
    loaded.ark("device", "rm", "chunk-1", "--yes")
    loaded.up()
    assert used_mib(loaded) == dict.fromkeys(["chunk-2", "chunk-3", "device-1"], VOLUME_MIB)


def test_devices_are_replaced_beside_the_old_one_or_in_its_slot(loaded, scratch):
    slot = loaded.daemon("chunk-2")["path"]
    loaded.fails("device", "replace", "chunk-2", slot, saying="still holds device")
    loaded.fails("device", "replace", "chunk-9", scratch / "new", "--size", "256M",
                 saying="does not exist")
    loaded.ark("device", "replace", "chunk-1", scratch / "new", "--size", "256M")
    assert used_mib(loaded) == {"chunk-1": 0, **dict.fromkeys(
        ["chunk-2", "chunk-3", "device-1"], VOLUME_MIB)}
    loaded.ark("device", "rm", "chunk-1", "--yes")

    loaded.kill("chunk-2")
    os.truncate(slot, 0)
    os.truncate(slot, 256 * MIB)
    loaded.ark("device", "replace", "chunk-2", slot)
    assert used_mib(loaded) == dict.fromkeys(["chunk-2", "chunk-3", "device-1"], VOLUME_MIB)
    # Leaves only the two new disks to read from.
    loaded.kill("chunk-3")


def test_a_device_that_stays_down_is_rebuilt_on_the_others_unasked(loaded):
    loaded.up("--chunk-servers", 5)
    used_mib(loaded)
    assert loaded.json("cluster", "set", "--out-after", "1s")["out_after"] == 1
    loaded.kill("chunk-1")
    wait_until(lambda: "out" in (each["state"] for each in loaded.json("device", "ls")),
               "it to be given up")
    wait_until(lambda: "groups-degraded" not in problems(loaded), "the rebuild")
    loaded.kill("chunk-2")


def test_pools_have_their_own_replica_count_and_shard_size(loaded, scratch):
    loaded.fails("pool", "create", "wide", saying="3 replicas need as many failure domains")
    loaded.fails("pool", "create", "far", "--host", "elsewhere", saying="no working device")
    loaded.fails("pool", "create", "odd", "--shard-size", "3M", saying="power of two", status=2)
    pools = {"pair": ["--replicas", 2, "--domain", "device", "--shard-size", "32M"],
             "local": ["--host", "localhost", "--shard-size", "256K"]}
    for (name, options), replicas in zip(pools.items(), (2, 1)):
        before = sum(used_mib(loaded).values())
        loaded.ark("pool", "create", name, *options)
        loaded.ark("import", scratch / "image", name, "--pool", name)
        assert_same_bytes(loaded.read(name), (scratch / "image").read_bytes())
        assert sum(used_mib(loaded).values()) - before == pytest.approx(
            replicas * VOLUME_MIB, abs=3)
        loaded.fails("pool", "rm", name, saying="still holds volume")
        loaded.ark("rm", name, "--yes")
        loaded.ark("pool", "rm", name)
        assert sum(used_mib(loaded).values()) == before


def test_scrubs_run_on_schedule(loaded):
    path = loaded.daemon("chunk-1")["path"]
    block = loaded.read("disk")[:4096]
    with open(path, "r+b") as device:
        offset = device.read().index(block)
        os.pwrite(device.fileno(), b"rot", offset)
        os.fsync(device.fileno())
    loaded.ark("cluster", "set", "--scrub-every", "1s")
    wait_until(lambda: "rot-mended" in problems(loaded), "the scrub to find the rot")
    assert loaded.status()["health"] == "ok"


def test_a_scrub_fails_if_it_cannot_check_every_replica(loaded):
    loaded.kill("chunk-3")
    wait_until(lambda: "groups-degraded" in problems(loaded), "the death to be noticed")
    loaded.fails("scrub", "--wait", saying="some replicas were not checked")
    loaded.kill("chunk-2")
    wait_until(lambda: "groups-unavailable" in problems(loaded), "the second death")
    loaded.fails("scrub", "--wait", saying="cannot finish")

    # One of them comes back with nothing but its label.
    path = loaded.daemon("chunk-3")["path"]
    with open(path, "r+b") as device:
        os.pwrite(device.fileno(), b"?" * (255 * MIB), MIB)
    loaded.fails("up", saying="device replace")
    loaded.ark("device", "replace", "chunk-3", path, "--force", "--yes")
    assert set(used_mib(loaded).values()) == {VOLUME_MIB}


def test_a_returning_server_makes_room_by_dropping_what_was_trimmed(make_cluster):
    cluster = make_cluster()
    cluster.up("--device-size", "256M", "--stores", 0)
    volume = cluster.create("1G")
    cluster.qemu_io(volume, "write 500M 194M")
    cluster.kill("chunk-3")
    cluster.qemu_io(volume, "discard 500M 194M", "write -P 7 0 190M")
    cluster.up()
    assert set(used_mib(cluster).values()) == {190}
    cluster.kill("chunk-1")
    cluster.qemu_io(volume, "read -P 7 0 190M", "read -P 0 500M 194M")


def test_a_volume_cannot_take_a_groups_name(shared):
    group = shared.new_name()
    shared.ark("group", "create", group, shared.create())
    shared.fails("create", group, "1M", saying="name of a group")


def test_limits_apply_to_a_running_guest_and_can_be_lifted(shared):
    volume = shared.create()
    with shared.open(volume) as guest:
        guest("write 0 4k")
        # At these rates the requests would outlast the test, unless the limit is lifted.
        for option, rate, requests in (("--bandwidth", "1", 1), ("--iops", "1", 300)):
            assert shared.json("limit", volume, option, rate)[option[2:]] == 1
            wait_until(lambda: held_back(guest, requests), "the limit to reach the guest")
            shared.ark("limit", volume, option, 0)
            guest.answer()


def held_back(guest, requests):
    """Leaves the guest waiting for its writes, if it returns true."""
    for _ in range(requests):
        guest("aio_write -q 0 4k")
    guest.send("aio_flush")
    if not select.select([guest.process.stdout], [], [], 1.5)[0]:
        return True
    guest.answer()
    return False
