"""Devices rot, fail and fill up."""

import json
import os
import resource

from guest import Guest
from harness import wait_until
from multihost.site import site_fixture  # noqa: F401
from multihost.writer import SHARD_SECTORS

BLOCK = 4096
SHARDS = 30


def marked_writer(site):
    """Each shard is full of its number plus one, so that it can be found on a device."""
    writer = site.writer(mib=SHARDS)
    for shard in range(SHARDS):
        writer.write(shard * SHARD_SECTORS, SHARD_SECTORS, shard + 1)
    return writer


def flip_bits(server, shards):
    """Flips one bit of each of these shards, under the running server."""
    wanted = {bytes([shard + 1]) * BLOCK for shard in shards}
    with server.device.open("r+b") as device:
        content = device.read()
        for offset in range(0, len(content), BLOCK):
            if (block := content[offset:offset + BLOCK]) in wanted:
                wanted.remove(block)
                os.pwrite(device.fileno(), bytes([block[0] ^ 0x80]), offset + 1234)
        os.fsync(device.fileno())
    assert not wanted


def test_flipped_bits_are_mended_by_reads_and_by_scrub(site):
    site.start()
    writer = marked_writer(site)
    for number, server in enumerate(site.servers):
        flip_bits(server, range(number, SHARDS, 3))

    # Reads meet the rot on primaries, and leave that on replicas to the scrub.
    writer.verify()
    scrub = site.json("scrub", "--wait")
    assert 0 < scrub["repaired"] < SHARDS and scrub["lost"] == 0
    assert site.json("scrub", "--wait")["repaired"] == 0
    assert [site.state_of(server) for server in site.servers] == ["running"] * 3

    # The first server's copies really are whole again: now they are the only ones.
    for server in site.servers[1:]:
        flip_bits(server, range(0, SHARDS, 3))
    writer.verify()


def test_block_rotten_on_every_replica_is_an_error_and_never_wrong_data(site):
    site.start()
    writer = marked_writer(site)
    for server in site.servers:
        flip_bits(server, [0])

    assert "read failed: Input/output error" in writer.qemu("read -P 1 0 1M", check=False)
    writer.verify(start=SHARD_SECTORS)
    wait_until(lambda: "at least 1 block" in site.ark("status").stdout, "the loss to be recorded")
    for server in site.servers:
        server.kill()
        server.start()
    writer.verify(start=SHARD_SECTORS)
    assert f"at least 1 block of volume '{writer.volume}'" in site.ark("status").stdout
    scrub = site.ark("scrub", "--wait", "--json", check=False)
    assert scrub.returncode == 1 and json.loads(scrub.stdout)["lost"] > 0
    assert site.health() != "ok" and f"of volume '{writer.volume}'" in site.ark("status").stdout

    writer.write(0, SHARD_SECTORS, 99)
    writer.verify()
    assert site.json("scrub", "--wait")["lost"] == 0


def test_device_failing_under_a_live_daemon_is_evicted_and_named(site):
    site.start()
    writer = site.writer()
    writer.start()
    victim = site.servers[1]
    # Every write to the device's data area now fails, while the log can still grow.
    resource.prlimit(victim.process.pid, resource.RLIMIT_FSIZE, (1 << 18, 1 << 18))

    wait_until(lambda: site.state_of(victim) == "failed", "the device to be reported")
    writer.progress()
    assert site.health() == "degraded"
    assert victim.name in site.ark("status", check=False).stdout

    victim.kill()
    victim.start()
    site.settle()
    writer.stop()


def fill_pool(site):
    """Returns the writer of a volume that has taken all the space."""
    filler = site.writer(mib=128, volume="filler")
    for shard in range(128):
        output = filler.qemu(f"write -P 9 {shard}M 1M", check=False)
        if "failed" in output:
            assert "No space left on device" in output
            return filler
    raise AssertionError("the pool never filled")


def remove(site, filler):
    filler.qemu.process.communicate()
    site.ark("rm", filler.volume, "--yes")
    site.settle()


def test_full_pool_refuses_new_data_and_serves_the_rest(site):
    site.start(device_mib=64)
    writer = site.writer(mib=16)
    writer.write(0, 8 * SHARD_SECTORS, 1)
    filler = fill_pool(site)

    site.await_health("degraded", "unavailable")
    assert "No space left on device" in filler.qemu("write -P 9 120M 8M", check=False)
    writer.verify()

    remove(site, filler)
    writer.start()
    writer.stop()


def test_guest_pauses_on_a_full_pool_and_resumes_intact(site):
    site.start(device_mib=64)
    site.ark("create", "disk", "16M")
    guest = Guest(site.hypervisor, "disk")
    guest("head -c 8388608 /dev/urandom >/tmp/data")
    filler = fill_pool(site)

    # Not awaited: the guest may pause before it can answer.
    guest.process.stdin.write(b"dd if=/tmp/data of=/dev/vda bs=1M oflag=direct\n")
    wait_until(lambda: guest.qmp("query-status")["status"] == "io-error", "the guest to pause")
    assert guest.qmp("query-block")[0]["io-status"] == "nospace"

    remove(site, filler)
    guest.qmp("cont")
    assert "8+0 records out" in guest._answer()
    guest("dd if=/dev/vda bs=1M count=8 iflag=direct | cmp - /tmp/data")
