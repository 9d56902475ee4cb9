"""Chunk servers die, hang and are cut off under a guest that verifies all that it writes."""

import pytest

from harness import wait_until
from multihost.site import site_fixture  # noqa: F401


def survive(site, writer, fault, mend):
    """IO goes on during the fault, which shows in the status, and the cluster heals after it."""
    fault()
    site.await_health("degraded")
    writer.progress()
    mend()
    writer.progress()
    site.settle()


def test_guest_survives_the_death_of_each_server(site):
    site.start()
    writer = site.writer()
    writer.start()
    for server in site.servers:
        survive(site, writer, server.kill, server.start)
    writer.stop()


def test_guest_survives_each_server_frozen(site):
    site.start()
    writer = site.writer()
    writer.start()
    for server in site.servers:
        survive(site, writer, server.freeze, server.thaw)
    writer.stop()


# Each cuts the network around the first server.
PARTITIONS = {
    "isolated": lambda site, host: site.network.isolate(host),
    "deaf": lambda site, host: host.deafen(site.network.hosts),
    "mute": lambda site, host: site.network.mute(host),
    "deaf_to_one_peer": lambda site, host: host.deafen([site.servers[1].host]),
    "deaf_to_both_peers": lambda site, host: host.deafen([s.host for s in site.servers]),
    "unheard_by_the_manager": lambda site, host: site.control.deafen([host]),
}


@pytest.mark.parametrize("partition", [
    name if name == "deaf_to_one_peer" else pytest.param(name, marks=pytest.mark.long)
    for name in PARTITIONS])
def test_guest_survives_a_partition(site, partition):
    site.start()
    writer = site.writer()
    writer.start()
    PARTITIONS[partition](site, site.servers[0].host)
    site.await_health("degraded")
    writer.progress()
    assert site.network.heal() > 0
    site.settle()
    writer.stop()


@pytest.mark.long
def test_guest_cut_off_from_one_server_sees_no_error(site):
    site.start()
    writer = site.writer()
    writer.start()
    site.hypervisor.host.deafen([site.servers[0].host])
    wait_until(lambda: site.hypervisor.host.dropped_packets() > 15, "the client to try again")
    site.network.heal()
    writer.progress()
    writer.stop()


def test_stale_server_started_first_after_an_interrupted_rebuild_never_wins(site):
    site.start()
    stale, *current = site.servers
    writer = site.writer()
    writer.write_every_shard()
    stale.kill()
    writer.write_every_shard()
    writer.start()

    # Of the 32 MiB that it lacks, the server gets 8.
    stale.host.deafen([server.host for server in current], after_mib=8)
    stale.start()
    wait_until(stale.host.dropped_packets, "the rebuild to be cut short")
    assert site.health() == "degraded"
    for server in site.servers:
        server.kill()
    site.network.heal()

    # The guest is still asking, and would notice an answer from the old data.
    site.await_health("unavailable")
    stale.start()
    wait_until(lambda: site.state_of(stale) == "running", "the stale server to report")
    assert site.health() == "unavailable"
    for server in current:
        server.start()
    site.settle()
    writer.stop()

    # Each of the others leaves once, so that the rebuilt copies are read too.
    for server in current:
        server.kill()
        writer.verify()
        server.start()
        site.settle()


def test_volume_of_a_dead_hypervisor_opens_elsewhere(site):
    site.start(hypervisors=2)
    first, second = site.hypervisors
    writer = site.writer()
    writer.start()
    refused = second.qemu_io("disk", "write 0 512", check=False)
    assert refused.returncode == 1 and first.agent.name in refused.stderr
    writer.progress()

    first.agent.freeze()
    writer.crash()
    first.agent.kill()
    writer.reopen(second)
    writer.start()
    writer.stop()


@pytest.mark.long
def test_writer_on_a_cut_off_hypervisor_is_fenced_when_it_returns(site):
    site.start(hypervisors=2)
    first, second = site.hypervisors
    writer = site.writer()
    writer.write_every_shard()
    deposed = writer.qemu

    site.network.isolate(first.host)
    deposed("aio_write -q -P 7 0 8M")
    writer.reopen(second)
    writer.write_every_shard()
    assert site.network.heal() > 0
    assert "aio_write failed" in deposed("aio_flush", check=False)
    assert "write failed" in deposed("write -P 7 16M 512", check=False)
    writer.verify()
