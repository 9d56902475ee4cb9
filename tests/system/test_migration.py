"""Live migration between two hosts, each with its own libvirtd and agent."""

import os
import signal
import time

import pytest

from harness import MIB, PATIENCE, process_state, wait_until
from virt.fixtures import host, site  # noqa: F401
from virt.guests import STOCK, ark_disk, emulator_of, linux
from virt.host import Host

# flake8: noqa: F811 (pytest finds a fixture by the name of a parameter)

# Sector N gets the number N, and /count is the last that was acknowledged.
WRITER = """(n=0; while printf '%-512s' $n |
    dd of=/dev/vda bs=512 seek=$n count=1 iflag=fullblock oflag=direct; do
      echo $n >/new; mv /new /count; n=$((n + 1)); sleep 0.1
    done; touch /failed) >/dev/null 2>&1 &"""
LOG_BYTES = 2 * MIB


@pytest.fixture(scope="module")
def other(site):
    first = site[0]
    site.append(Host(first.folder, "second", neighbour=first))
    site[1].cluster.join(first.cluster, "second", "--address", "127.0.0.1")
    site[1].cluster.ark("libvirt", "setup")
    site[1].start_libvirtd()
    return site[1]


class Traveller:
    """A guest that never stops writing."""

    def __init__(self, home, name, volume, emulator=None, devices=()):
        self.name, self.volume, self.cluster = name, volume, home.cluster
        home.define(linux(home.folder, name, emulator or emulator_of(self.cluster, volume),
                          ark_disk(self.cluster, volume), *devices))
        home.virsh("start", name)
        home.shell(name, WRITER + " until [ -e /count ]; do sleep 0.1; done")

    def migrate(self, source, target, slowly=False):
        source.virsh("migrate-setspeed", self.name, "1" if slowly else "10000")
        uri = f"qemu+unix:///system?socket={target.path('/run/libvirt/libvirt-sock')}"
        job = source.spawn_virsh("migrate", "--live", "--persistent", "--auto-converge",
                                 self.name, uri, "tcp://127.0.0.1")
        if slowly:
            wait_until(lambda: "Memory processed" in source.virsh("domjobinfo", self.name).stdout,
                       "memory to flow")
        return job

    def logged(self, point=""):
        """How many sectors are written, which must be without a hole."""
        numbers = self.cluster.read(self.volume + point)[:LOG_BYTES].rstrip(b"\0").split()
        assert numbers == [b"%d" % each for each in range(len(numbers))]
        return len(numbers)

    def writers(self):
        return [each["agent"] for each in self.cluster.status()["attachments"]
                if each["volume"] == self.volume]

    def assert_writes_on(self, place):
        def count():
            return int(place.shell(self.name, "[ ! -e /failed ]; cat /count"))

        place.await_state(self.name, "running")
        before = count()
        wait_until(lambda: count() > before + 1, "more writes")
        assert count() < self.logged()
        assert self.writers() == ["agent" if place.name == "first" else place.name]


def finish(job):
    output = job.communicate(timeout=PATIENCE)[0]
    print(output)
    return job.returncode == 0


def test_guest_migrates_there_and_back_while_filling_with_an_unbroken_timeline(host, other, rng):
    cluster = host.cluster
    contents = rng.randbytes(8 * MIB)
    (host.folder / "image").write_bytes(bytes(LOG_BYTES) + contents)
    cluster.ark("import", host.folder / "image", "origin")
    cluster.ark("restore", "origin@latest", "filling", "--bwlimit", "1k")
    read_only = ark_disk(cluster, "origin", "vdb").replace("</disk>", "<readonly/></disk>")
    guest = Traveller(host, "there", "filling", devices=[read_only])
    moments = []
    for source, target in (host, other), (other, host):
        moments.append(time.time())
        assert finish(guest.migrate(source, target))
        moments.append(time.time())
        guest.assert_writes_on(target)
        assert source.state("there") == "shut off"
    assert cluster.json("info", "filling")["restore_progress"] < 1
    assert "in use" in other.virsh("start", "there", check=False).stderr
    assert cluster.read("filling")[LOG_BYTES:] == contents

    cluster.ark("sync", "filling")
    timeline = cluster.json("timeline", "filling")
    assert timeline["gaps"] == [] and len(timeline["ranges"]) == 1
    counts = [guest.logged(f"@{moment:.6f}") for moment in moments]
    assert counts == sorted(counts) and counts[0] < counts[-1]


def test_source_carries_on_when_the_destination_dies_during_the_handover(host, other):
    cluster = host.cluster
    guest = Traveller(host, "back", cluster.create("4M"))
    job = guest.migrate(host, other, slowly=True)
    # The source lets go of its disk, and the destination is kept from taking it.
    other.cluster.freeze("second")
    try:
        host.virsh("migrate-setspeed", "back", "10000")
        wait_until(lambda: not guest.writers(), "the source to let go")
        os.kill(other.qemu_pid("back"), signal.SIGKILL)
    finally:
        other.cluster.thaw("second")
    assert not finish(job)
    guest.assert_writes_on(host)
    cluster.ark("sync", guest.volume)
    assert cluster.json("timeline", guest.volume)["gaps"] == []


def test_guest_migrates_there_and_back_through_the_gateways(host, other):
    guest = Traveller(host, "slow", host.cluster.create("4M"), STOCK)
    for source, target in (host, other), (other, host):
        assert finish(guest.migrate(source, target))
        guest.assert_writes_on(target)
    host.cluster.ark("sync", guest.volume)
    assert host.cluster.json("timeline", guest.volume)["gaps"] == []


@pytest.mark.long
def test_one_writer_remains_when_either_side_is_killed_or_frozen_in_mid_migration(host, other):
    guest = Traveller(host, "torn", host.cluster.create("4M"))

    job = guest.migrate(host, other, slowly=True)
    os.kill(other.qemu_pid("torn"), signal.SIGKILL)
    assert not finish(job)
    guest.assert_writes_on(host)

    # The destination wakes after its migration has been called off.
    job = guest.migrate(host, other, slowly=True)
    sleeper = other.qemu_pid("torn")
    os.kill(sleeper, signal.SIGSTOP)
    host.virsh("domjobabort", "torn")
    guest.assert_writes_on(host)
    if process_state(sleeper):
        os.kill(sleeper, signal.SIGCONT)
    assert not finish(job)
    wait_until(lambda: other.state("torn") in ("", "shut off"), "the destination to end")
    guest.assert_writes_on(host)

    # A frozen source is still the writer, and finishes its migration when it wakes.
    job = guest.migrate(host, other, slowly=True)
    sleeper = host.qemu_pid("torn")
    os.kill(sleeper, signal.SIGSTOP)
    assert "in use" in other.cluster.qemu_io(guest.volume, "length", check=False).stderr
    os.kill(sleeper, signal.SIGCONT)
    host.virsh("migrate-setspeed", "torn", "10000")
    assert finish(job)
    guest.assert_writes_on(other)
    host.cluster.ark("sync", guest.volume)
    assert host.cluster.json("timeline", guest.volume)["gaps"] == []

    # The source's whole host freezes, and somebody gives up on it and takes the disk.
    job = guest.migrate(other, host, slowly=True)
    sleeper = other.qemu_pid("torn")
    other.cluster.freeze("second")
    os.kill(sleeper, signal.SIGSTOP)
    host.virsh("destroy", "torn")
    with host.cluster.open(guest.volume) as usurper:
        usurper("write -P 7 3M 4k")
        fenced_at = guest.logged()
        os.kill(sleeper, signal.SIGCONT)
        other.cluster.thaw("second")
        assert not finish(job)
        other.await_state("torn", "paused (I/O error)")
        usurper("write -P 8 3M 4k")
        assert guest.logged() == fenced_at and guest.writers() == ["agent"]
    other.virsh("destroy", "torn")

    # A killed source takes the migration with it, and leaves the disk to whoever starts next.
    host.virsh("start", "torn")
    job = guest.migrate(host, other, slowly=True)
    os.kill(host.qemu_pid("torn"), signal.SIGKILL)
    assert not finish(job)
    other.await_state("torn", "shut off")
    other.virsh("start", "torn", "--paused")
    assert guest.writers() == ["second"] and guest.logged() == fenced_at
    assert "in use" in host.virsh("start", "torn", check=False).stderr
