"""The control plane, or everything, goes down and comes back."""

import random

import pytest

from harness import assert_same_bytes, wait_until
from multihost.site import site_fixture  # noqa: F401


def assert_history_matches(site, writer):
    site.ark("sync", writer.volume)
    assert_same_bytes(site.hypervisor.read(f"{writer.volume}@latest"), writer.image())


def test_io_goes_on_while_the_manager_the_agent_and_etcd_are_down(site):
    site.start()
    writer = site.writer()
    writer.start()
    control_plane = [site.manager, site.hypervisor.agent, *site.etcd]
    for daemon in control_plane:
        daemon.kill()
        writer.progress()
    writer.progress(300)
    for daemon in control_plane:
        daemon.start()
    site.settle()

    # Failover still works, so the guest has found its way back to the control plane.
    site.servers[0].kill()
    writer.progress()
    writer.stop()
    assert_history_matches(site, writer)


def test_commands_outlive_whichever_etcd_member_the_manager_talks_to(site):
    site.start(etcd_members=3)
    for number, member in enumerate(site.etcd):
        member.kill()
        site.ark("create", f"without-{number}", "1M")
        member.start()
        site.await_health("ok")


def test_guest_outlives_the_loss_of_etcds_quorum(site):
    site.start(etcd_members=3)
    writer = site.writer()
    writer.start()
    site.etcd[0].kill()
    site.ark("create", "with-quorum", "1M")
    site.etcd[1].kill()
    site.await_health("unavailable", "degraded")
    writer.progress()

    # Nobody can take the server out of its groups now, so writes have to wait.
    site.servers[0].kill()
    batches = writer.batches
    assert site.ark("create", "without-quorum", "1M", check=False).returncode == 1
    writer.check()
    assert writer.batches <= batches + 1

    site.etcd[0].start()
    writer.progress()
    site.etcd[1].start()
    site.servers[0].start()
    site.settle()
    writer.stop()


@pytest.mark.parametrize("seed", [0, pytest.param(1, marks=pytest.mark.long)])
def test_cold_start_in_any_order_keeps_every_acknowledged_write(site, seed):
    site.start()
    writer = site.writer()
    writer.start()
    writer.progress(100)
    for daemon in site.daemons:
        daemon.freeze()
    writer.crash()
    for daemon in site.daemons:
        daemon.kill()

    # The worst order first: everything before what it depends on.
    order = site.daemons[::-1]
    if seed:
        random.Random(seed).shuffle(order)
    for daemon in order:
        logged = daemon.log.stat().st_size
        daemon.start()
        wait_until(lambda: daemon.log.stat().st_size > logged, f"a word from {daemon.name}")
    site.settle()
    writer.reopen(site.hypervisor)
    writer.start()
    writer.stop()
    assert_history_matches(site, writer)
