"""Snapshots, groups, retention, locks, clocks, and what the commands show of a history."""

import os
import signal
import struct
import threading
import time
from pathlib import Path

import pytest

from harness import KIB, MIB, run, wait_until
from past import Guest, bytes_in, export, store_paths

DAY = 86400


class Counter(threading.Thread):
    """Writes 1, 2, 3... to each of its disks in turn, one sector after another."""

    SECTORS = 64

    def __init__(self, disks):
        super().__init__(daemon=True)
        self.disks, self.done, self.stopping = disks, 0, False

    def run(self):
        while not self.stopping:
            number = self.done + 1
            for disk in self.disks:
                disk(f"write -q -P {number % 251} {number % self.SECTORS * 512} 512")
            self.done = number

    def count_in(self, contents, least, most):
        """Which of those counts the disk shows, or None if it never held that."""
        for count in range(least, most + 1):
            model = bytearray(len(contents))
            for number in range(max(1, count - self.SECTORS + 1), count + 1):
                offset = number % self.SECTORS * 512
                model[offset:offset + 512] = bytes([number % 251]) * 512
            if model == contents:
                return count
        return None


def test_snapshots_of_a_group_racing_its_writer_are_real_states(shared):
    log, data, group = shared.create("32K"), shared.create("32K"), shared.new_name()
    shared.ark("group", "create", group, log, data)
    with shared.open(log) as log_disk, shared.open(data) as data_disk:
        counter = Counter([log_disk, data_disk])
        counter.start()
        bounds = {}
        for name in (f"s{number}" for number in range(8)):
            least = counter.done
            wait_until(lambda: counter.done > least, "the writer to go on")
            shared.ark("snapshot", "create", f"{group}@{name}")
            bounds[name] = least, counter.done + 1
        synced = shared.json("sync", group)["at"]
        bounds[f"{synced:.6f}"] = least, counter.done + 1
        counter.stopping = True
        counter.join()
    for when, (least, most) in bounds.items():
        logged, written = (counter.count_in(export(shared, f"{disk}@{when}"), least, most)
                           for disk in (log, data))
        assert logged is not None and written is not None and logged - written in (0, 1), when

    timeline = shared.json("timeline", group)
    assert len(timeline["ranges"]) == 1 and len(timeline["points"]) == 8
    shared.fails("snapshot", "create", f"{group}@s0", saying="already")
    shared.ark("snapshot", "rm", f"{group}@s0", "--yes")
    assert [each["name"] for each in shared.json("snapshot", "ls", group)] == [*bounds][1:8]
    shared.fails("export", f"{log}@s0", "-", saying="no snapshot 's0'")


def test_trap11_a_snapshot_is_reported_only_once_the_stores_hold_it(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    cluster.ark("snapshot", "create", f"{guest.name}@safe")
    safe = (f"{guest.name}@safe", bytes(guest.model))
    cluster.freeze("store")
    guest.scribble()
    cluster.fails("snapshot", "create", f"{guest.name}@doomed", "--timeout", "1", saying="cannot")
    cluster.kill("agent", "store")
    guest.kill()
    cluster.up()
    cluster.ark("sync", guest.name)
    assert [each["name"] for each in cluster.json("snapshot", "ls", guest.name)] == ["safe"]
    guest.check(safe)
    guest.check_latest()


def test_merging_frees_space_unless_held_or_locked(cluster, scratch, rng):
    free, held, locked = guests = [Guest(cluster, scratch, rng, 2 * MIB) for _ in range(3)]
    cluster.ark("hold", "create", held.name, "audit")
    cluster.ark("policy", "set", locked.name, "--lock", "1h", "--yes")
    early = {}
    for guest in guests:
        guest.write(0, rng.randbytes(2 * MIB))
        early[guest] = guest.synced_moment()
        for _ in range(4):
            guest.write(0, rng.randbytes(2 * MIB))
        guest.disk(f"truncate {MIB}")
        guest.disk(f"truncate {2 * MIB}")
        guest.model[MIB:] = bytes(MIB)
        cluster.ark("policy", "set", guest.name, "--keep", "continuous=1s")
    locked.disk.close()
    cluster.ark("snapshot", "create", f"{locked.name}@kept")
    cluster.fails("policy", "set", locked.name, "--lock", "1s", "--yes", saying="locked")
    cluster.fails("policy", "set", locked.name, "--keep", "none", saying="locked")
    cluster.ark("rm", locked.name, "--yes")
    cluster.fails("snapshot", "rm", f"{locked.name}@kept", "--yes", saying="lock keeps")

    wait_until(lambda: free.timeline()["stored"] < 1.1 * MIB, "the journal to be merged")
    cluster.fails("export", early[free][0], "-", saying="before its history starts")
    held.check(early[held])
    cluster.ark("hold", "release", held.name, "audit")
    wait_until(lambda: held.timeline()["stored"] < 1.1 * MIB, "the released journal to be merged")
    wait_until(lambda: all(bytes_in(path) < 13 * MIB for path in store_paths(cluster)), "space")
    locked.check(early[locked])
    for guest in guests:
        guest.check_latest()


def test_merging_gives_way_to_a_guest_and_still_frees_space(cluster, scratch, rng):
    cluster.ark("cluster", "set", "--latency-limit", "1us")
    busy = cluster.create("8M")
    cluster.ark("policy", "set", busy, "--keep", "none", "--yes")
    cluster.spawn("exec", "fio", "--name=guest", "--thread", "--ioengine=ark", f"--volume={busy}",
                  "--rw=randread", "--time_based", "--runtime=600", "--rate_iops=600")
    guest = Guest(cluster, scratch, rng, 16 * MIB, keep="continuous=1s")
    log = cluster.dir / "logs" / "store-1.log"

    def merged_gently():
        guest.write(0, rng.randbytes(16 * MIB))
        cluster.ark("sync", guest.name)
        wait_until(lambda: guest.timeline()["stored"] < 17 * MIB, "the journal to be merged")
        return "gave way to guests" in log.read_text()

    wait_until(merged_gently, "a merge to give way")
    # A server that does not answer holds nothing up.
    guest.write(0, rng.randbytes(16 * MIB))
    cluster.ark("sync", guest.name)
    cluster.freeze("chunk")
    wait_until(lambda: all(bytes_in(path) < 17 * MIB for path in store_paths(cluster)), "space")
    guest.check_latest(stores=store_paths(cluster)[:1])


@pytest.mark.parametrize("kills", [4, pytest.param(25, marks=pytest.mark.long)])
def test_a_store_killed_while_merging_keeps_every_point(make_cluster, scratch, rng, kills):
    cluster = make_cluster()
    cluster.up("--stores", "0")
    layers = scratch / "layers"
    cluster.ark("store", "add", scratch / "journal", "--layers", layers)
    guest = Guest(cluster, scratch, rng, keep="continuous=1s,1s=3")
    states = [(time.time(), time.time(), bytes(guest.model))]
    snapshots, interrupted = [], 0
    for turn in range(kills):
        pid = cluster.daemon("store-1")["pid"]
        began = time.time()
        guest.write(rng.randrange(2) * MIB, rng.randbytes(MIB) * 7)
        states.append((began, time.time(), bytes(guest.model)))
        if turn % 3 == 0:
            cluster.ark("snapshot", "create", f"{guest.name}@s{turn}")
            snapshots.append((f"{guest.name}@s{turn}", bytes(guest.model)))
        # A new file among the layers is a merge that has begun.
        old, deadline = set(os.listdir(layers)), time.monotonic() + 120
        while not (new := set(os.listdir(layers)) - old):
            assert time.monotonic() < deadline, "no merge began"
            time.sleep(0.0005)
        time.sleep(rng.choice([0, rng.uniform(0, 0.03)]))
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: cluster.daemon("store-1")["state"] == "dead", "the store's death")
        interrupted += any(not finished(layers / name) for name in new)

        journal = scratch / "journal"
        for point in cluster.json("--store-dir", journal, "timeline", guest.name)["points"]:
            after = [state for state in states if state[1] <= point["at"]][-1:]
            if after and not any(start <= point["at"] < end for start, end, _ in states):
                guest.check((f"{guest.name}@{point['at']:.6f}", after[0][2]), stores=[journal])
        cluster.up()
    assert interrupted > 0, "no kill fell inside a merge"
    cluster.ark("sync", guest.name)
    guest.check(*snapshots)
    guest.check_latest()
    assert cluster.json("verify")["repaired"] == 0


def finished(layer):
    """A layer's header is written after its data."""
    return not layer.exists() or layer.read_bytes()[:4] == b"ARKT"


def test_clock_steps_expire_nothing(make_cluster, scratch, rng):
    shim, step = scratch / "clock.so", scratch / "step"
    run("cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("stepped_clock.c"))
    step.write_bytes(bytes(8))

    def stepped():
        return struct.unpack("q", step.read_bytes())[0]

    def step_by(seconds):
        total = stepped() + seconds
        with step.open("r+b") as file:
            file.write(struct.pack("q", total))

    cluster = make_cluster()
    cluster.env.update(LD_PRELOAD=str(shim), ARK_TEST_CLOCK=str(step))
    cluster.up()
    guest = Guest(cluster, scratch, rng, now=lambda: time.time() + stepped())
    # Its merges show that the stores have looked at expiry since each step.
    witness = Guest(cluster, scratch, rng, MIB, keep="continuous=1s")
    moments = []
    for seconds in (-3600, 30 * DAY, 0):
        guest.scribble()
        moments.append(guest.synced_moment())
        cluster.ark("sync", guest.name)
        step_by(seconds)
        # A step is dated to the agent's last look at the clock.
        assert abs(cluster.json("sync", guest.name)["at"] - guest.now()) < 600
        if seconds:
            for _ in range(3):
                witness.write(0, rng.randbytes(MIB))
            cluster.ark("sync", witness.name)
            wait_until(lambda: witness.timeline()["stored"] < 1.5 * MIB, "the witness's merge")
    guest.check(*moments)
    guest.check_latest()
    witness.check_latest()
    assert len(guest.timeline()["ranges"]) == 3
    cluster.fails("export", f"{guest.name}@{time.time() + DAY:.0f}", "-", saying="stepped forward")


def test_timeline_diff_and_info_describe_what_was_written(shared, scratch, rng):
    guest = Guest(shared, scratch, rng, 16 * MIB)
    guest.fill(7)
    quiet, _ = guest.synced_moment()
    # Activity is counted by the second.
    second = int(time.time())
    wait_until(lambda: time.time() > second + 1, "the next second")
    guest.write(MIB, rng.randbytes(6 * MIB))
    guest.fill(8, 10 * MIB + 512, KIB)
    shared.ark("sync", guest.name)

    assert second + 1 <= guest.timeline()["burst"] <= time.time()
    assert "incompressible writes began" in shared.ark("timeline", guest.name).stdout
    assert shared.json("diff", quiet, f"{guest.name}@latest")["ranges"] == [
        {"offset": MIB, "length": 6 * MIB}, {"offset": 10 * MIB + 512, "length": KIB}]
    info = shared.json("info", guest.name)
    assert 6 * MIB < info["history_bytes"] < 7 * MIB and info["stores_full_in_seconds"] > 0

    shared.ark("snapshot", "create", f"{guest.name}@before", "--at", quiet.partition("@")[2])
    guest.check((f"{guest.name}@before", bytes([7]) * 16 * MIB))
    shared.fails("snapshot", "create", f"{guest.name}@old", "--at", "-1d", saying="no point")


def test_a_group_takes_policies_and_holds_and_a_removed_history_can_be_shortened(shared):
    disks, group = [shared.create("1M"), shared.create("1M")], shared.new_name()
    shared.ark("group", "create", group, *disks)
    shared.ark("policy", "set", group, "--keep", "continuous=1h")
    shared.ark("hold", "create", group, "audit")
    for disk in disks:
        assert shared.json("policy", "show", disk)["keep"] == "continuous=1h"
        assert len(shared.json("hold", "ls", disk)) == 1
    assert len(shared.json("verify", group, "--against-live")["volumes"]) == 2
    assert shared.json("verify", group)["lost"] == 0
    shared.ark("hold", "release", group, "audit")

    shared.ark("rm", disks[0], "--yes")
    shared.ark("policy", "set", disks[0], "--keep", "continuous=1s", "--yes")
    wait_until(lambda: shared.ark("timeline", disks[0], check=False).returncode, "the expiry")
