"""Whatever breaks a history, it comes back by itself to an exact newest point."""

import os
import struct
import subprocess
import time
from pathlib import Path

import pytest

from harness import MIB, wait_until
from past import Guest, export
from wire import ask_agent


def expect_healed(guest, before, inside, reason):
    """Nobody asks for the healing: `ark status` only looks."""
    cluster = guest.cluster
    cluster.ark("wait")
    cluster.ark("sync", guest.name)
    guest.check_latest()
    guest.check(before)
    cluster.fails("export", inside, "-", saying=f"in a gap.*{reason}.*earlier point.*later point")
    at = float(inside.partition("@")[2])
    assert any(gap["from"] < at < gap["to"] for gap in guest.timeline()["gaps"])
    assert cluster.json("info", guest.name)["protection"] == "current"
    assert cluster.json("verify", guest.name, "--against-live")["lost"] == 0


def start(cluster, scratch, rng, size=8 * MIB):
    guest = Guest(cluster, scratch, rng, size)
    guest.scribble()
    return guest, guest.synced_moment()


def write_around_a_moment(guest):
    guest.scribble()
    inside, _ = guest.moment()
    guest.scribble()
    return inside


def test_qemu_killed_with_records_unsent(cluster, scratch, rng):
    guest, before = start(cluster, scratch, rng)
    cluster.freeze("agent")
    for byte in range(1, 6):  # More than the ring holds.
        guest.fill(byte)
    inside = write_around_a_moment(guest)
    guest.kill()
    cluster.thaw("agent")
    expect_healed(guest, before, inside, "unsent")


def test_agent_lost_under_a_running_guest(cluster, scratch, rng):
    guest, before = start(cluster, scratch, rng)
    cluster.freeze("agent")
    inside = write_around_a_moment(guest)
    cluster.kill("agent")
    guest.scribble()
    cluster.up()
    guest.scribble()
    expect_healed(guest, before, inside, "unsent")


def test_host_lost_and_the_guest_never_starts_again(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng, 32 * MIB)
    guest.write(0, rng.randbytes(32 * MIB))
    before = guest.synced_moment()
    stored = guest.timeline()["stored"]
    cluster.freeze("agent")
    guest.fill(1, 3 * MIB, 512)
    inside, _ = guest.moment()
    guest.fill(2, 20 * MIB, 512)
    cluster.kill("agent")
    guest.kill()
    cluster.up()
    store = cluster.daemon("store-1")["path"]
    wait_until(lambda: export(cluster, f"{guest.name}@latest", store) == guest.model,
               "the history to heal with nobody asking the agent")
    expect_healed(guest, before, inside, "unsent")
    assert guest.timeline()["stored"] - stored < 3 * MIB, "more than two shards were copied"


def test_ring_full(cluster, scratch, rng):
    guest, before = start(cluster, scratch, rng, 16 * MIB)
    cluster.freeze("agent")
    for byte in range(1, 10):  # More than the ring and libark's backlog hold.
        guest.fill(byte)
    inside = write_around_a_moment(guest)
    cluster.thaw("agent")
    guest.scribble()
    expect_healed(guest, before, inside, "did not keep up")


def test_stores_frozen_until_the_spool_is_full(cluster, scratch, rng):
    command = Path(f"/proc/{cluster.daemon('agent')['pid']}/cmdline").read_text().split("\0")[:-1]
    program = os.readlink(f"/proc/{cluster.daemon('agent')['pid']}/exe")
    cluster.kill("agent")
    with subprocess.Popen([program, *command[1:], "--memory=1M", "--spool=2M"],
                          stderr=subprocess.DEVNULL) as agent:
        try:
            wait_until(lambda: ask_agent(cluster, 4)[0] == 0, "the agent with the small spool")
            guest, before = start(cluster, scratch, rng)
            cluster.freeze("store")
            for _ in range(3):
                guest.write(0, rng.randbytes(8 * MIB))
            inside = write_around_a_moment(guest)
            guest.write(0, rng.randbytes(8 * MIB))
            assert cluster.json("info", guest.name)["protection"] == "stalled"
            cluster.thaw("store")
            cluster.ark("sync", guest.name)
            guest.check_latest()
            guest.check(before)
            cluster.fails("export", inside, "-", saying="in a gap.*spool filled")
        finally:
            agent.kill()


def test_a_failed_write(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--device-size", "128M")
    guest, before = start(cluster, scratch, rng)
    ballast = cluster.create("256M")
    cluster.ark("policy", "set", ballast, "--keep", "none", "--yes")
    assert cluster.qemu_io(ballast, "write -P 1 0 256M", check=False).returncode != 0
    inside, _ = guest.moment()
    assert "No space" in guest.disk(f"write -P 9 0 {8 * MIB}", check=False)
    cluster.ark("rm", ballast, "--yes")
    cluster.ark("wait")
    # Any part of a failed write may have been made.
    guest.model = bytearray(cluster.read(guest.name))
    guest.scribble()
    cluster.ark("sync", guest.name)
    gap, = guest.timeline()["gaps"]
    assert gap["to"] > float(inside.partition("@")[2])
    expect_healed(guest, before, f"{guest.name}@{(gap['from'] + gap['to']) / 2:.6f}", "failed")


def test_protection_switched_on_for_a_disk_in_use(shared, scratch, rng):
    guest, before = start(shared, scratch, rng)
    shared.ark("policy", "set", guest.name, "--keep", "none", "--yes")
    shared.fails("sync", guest.name, saying="keeps no history")
    inside = write_around_a_moment(guest)
    shared.ark("policy", "set", guest.name, "--keep", "continuous=12h")
    guest.scribble()
    expect_healed(guest, before, inside, "protection was off")


def test_a_full_store_stops_new_history_and_keeps_the_old(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--store-size", "8M")
    guest, before = start(cluster, scratch, rng)
    for _ in range(2):
        guest.write(0, rng.randbytes(8 * MIB))
    cluster.fails("sync", guest.name, "--timeout", "1", saying="stalled.*full")
    wait_until(lambda: "is full" in str(cluster.status()["problems"]), "the alert")
    guest.check(before)
    cluster.ark("restore", before[0], "copy")
    assert cluster.read("copy") == before[1]

    cluster.kill("store")
    cluster.up("--store-size", "1G")
    cluster.ark("sync", guest.name)
    guest.check_latest()
    guest.check(before)


@pytest.mark.long
def test_a_catch_up_keeps_its_progress_across_a_second_break(cluster, scratch, rng):
    size = 192 * MIB
    guest = Guest(cluster, scratch, rng, size, keep="none")
    for offset in range(0, size, 32 * MIB):
        guest.write(offset, rng.randbytes(32 * MIB))
    guest.disk.close()
    folder = Path(cluster.daemon("store-1")["path"])
    agent = cluster.daemon("agent")["pid"]
    cluster.ark("policy", "set", guest.name, "--keep", "continuous=12h")

    def stored():
        return sum(path.stat().st_size for path in folder.glob("*.table"))

    deadline = time.monotonic() + 120
    while stored() < size // 4:
        assert time.monotonic() < deadline
        time.sleep(0.001)
    os.kill(agent, 9)
    assert stored() < size, "the catch-up was over before the second break"
    wait_until(lambda: cluster.daemon("agent")["state"] == "dead", "the agent's death")
    cluster.up()
    cluster.ark("sync", guest.name)
    guest.check_latest()
    assert stored() < size * 1.1


def test_trap12_a_connection_gets_no_ring_for_a_volume_that_another_holds(shared, scratch, rng):
    busy, fenced, activate, ring = 4, 5, 6, 7
    guest, _ = start(shared, scratch, rng)
    volume = int(shared.json("info", guest.name)["id"], 16)
    assert ask_agent(shared, ring, b"")[0] == fenced
    assert ask_agent(shared, activate, struct.pack("<6Q", volume, 0, 0, 0, 0, 0))[0] == busy
    assert ask_agent(shared, activate, struct.pack("<6Q", volume, 1, 12345, 0, 0, 0))[0] == fenced
    guest.scribble()
    shared.ark("sync", guest.name)
    guest.check_latest()
    assert guest.timeline()["gaps"] == []
