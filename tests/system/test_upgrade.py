"""What docs/upgrading.md promises: daemons and whole hosts stop in turn, and guests do not care."""

import json
import signal

import pytest

from harness import MIB, PATIENCE, assert_same_bytes, process_state, wait_until
from multihost.site import EVERY_ROLE, Node, site_fixture  # noqa: F401
from multihost.writer import Writer
from past import Guest, export


def stop(cluster, name):
    pids = cluster.signal(signal.SIGTERM, name)
    wait_until(lambda: not any(map(process_state, pids)), f"{name} to end")


def start_steady_writes(cluster):
    """Writes that never pause, so that some are in the ring whenever the agent stops."""
    volume = cluster.create("2M")
    fio = cluster.spawn("exec", "fio", "--name=steady", "--thread", "--ioengine=ark",
                        f"--volume={volume}", "--rw=randwrite", "--bs=512", "--iodepth=2",
                        "--rate_iops=1000", "--time_based", "--runtime=1h", "--output-format=json")
    wait_until(lambda: cluster.json("info", volume)["allocated"] > 0, "fio to write")
    return volume, fio


def assert_whole_history(cluster, volume):
    cluster.ark("sync", volume)
    timeline = cluster.json("timeline", volume)
    assert timeline["gaps"] == [] and len(timeline["ranges"]) == 1, timeline


def test_every_daemon_restarts_in_turn_under_writing_guests_with_no_error_and_no_gap(cluster):
    writer = Writer(cluster, cluster.create("4M"), 4)
    writer.write_every_shard()
    writer.start()
    steady, fio = start_steady_writes(cluster)
    daemons = cluster.daemons()
    assert {each["role"] for each in daemons} == {
        "etcd", "manager", "chunk", "store", "agent", "nbd"}

    for daemon in daemons:
        stop(cluster, daemon["name"])
        writer.progress(5)
        cluster.up()
        cluster.ark("wait", "--timeout", PATIENCE - 10)
        assert cluster.daemon(daemon["name"])["pid"] not in (None, daemon["pid"])
        writer.progress(5)

    writer.stop()
    assert fio.poll() is None
    fio.send_signal(signal.SIGINT)
    report = fio.communicate(timeout=PATIENCE)[0]
    assert json.loads(report[report.index("{"):])["jobs"][0]["error"] == 0
    for volume, contents in ((writer.volume, writer.image()), (steady, cluster.read(steady))):
        assert_whole_history(cluster, volume)
        # Each store by itself: one's gap would hide behind the other.
        for store in cluster.daemons("store"):
            assert cluster.json("--store-dir", store["path"], "timeline", volume)["gaps"] == []
        assert_same_bytes(export(cluster, f"{volume}@latest"), contents)


def test_moments_without_an_agent_are_restorable_and_a_frozen_guest_holds_up_no_stop(
    cluster, scratch, rng
):
    guest = Guest(cluster, scratch, rng, MIB)
    moments = []
    for frozen in (False, True):
        guest.scribble()
        moments.append(guest.moment())
        if frozen:
            guest.disk.process.send_signal(signal.SIGSTOP)
        stop(cluster, "agent")
        guest.disk.process.send_signal(signal.SIGCONT)
        for _ in range(2):
            guest.scribble(3)
            moments.append(guest.moment())
        cluster.up()
        cluster.ark("sync", guest.name)
    assert_whole_history(cluster, guest.name)
    guest.check(*moments)


def test_maintenance_of_the_only_host_is_refused_with_every_reason(shared):
    shared.create()
    refused = shared.fails("--json", "node", "maintenance", "localhost", saying="cannot stop now")
    answer = json.loads(refused.stdout)
    assert not answer["safe"] and not answer["maintenance"]
    for reason in ("fewer than 2 current copies", "no working store", "no other manager"):
        assert any(reason in hazard for hazard in answer["hazards"]), answer
    shared.fails("node", "maintenance", "nowhere", saying="'nowhere' does not exist")
    shared.fails("node", "maintenance", "localhost", "--end", "--check", saying="only one",
                 status=2)
    assert not any(node["maintenance"] for node in shared.json("node", "ls"))


@pytest.fixture
def nodes(site):
    """Three hosts, each with a member of etcd, a manager and a device. The last two have stores."""
    made = [Node(site, f"host{n + 1}") for n in range(3)]
    try:
        site.founder = made[0]
        made[0].ark("cluster", "init", "--credentials-only", "--name", made[0].host.name,
                    *(f"--manager={each.host.address}:7400" for each in made))
        for node, member in zip(made, site.etcd_on([node.host for node in made])):
            node.etcd = member
            member.start()
        etcd = ",".join(f"https://{node.host.address}:2379" for node in made)
        for node in made:
            options = "--etcd", etcd, "--address", node.host.address
            if node is made[0]:
                node.ark("cluster", "init", *options)
            else:
                node.join(made[0], node.host.name, *options, roles=EVERY_ROLE)
            node.ark("device", "add", node.dir / "disk", "--size", "128M")
        for node in made[1:]:
            node.ark("store", "add", node.dir / "history")
        made[0].ark("pool", "create", "default")
        made[0].ark("wait", "--timeout", 60)
        yield made
    finally:
        for node in made:
            print(node.logs(15))
            node.destroy()


def test_a_host_in_maintenance_is_needed_by_nobody_and_keeps_others_from_going(nodes):
    first, second, third = nodes

    def groups_on(host):
        return next(each["groups"] for each in third.json("device", "ls") if each["host"] == host)

    third.ark("create", "disk", "4M")
    writer = Writer(third, "disk", 4)
    writer.write_every_shard()
    writer.start()
    assert third.json("node", "maintenance", "host3", "--check")["writers"] == ["disk"]
    assert groups_on("host1") > 0 and groups_on("host3") > 0

    assert third.json("node", "maintenance", "host1")["safe"]
    assert groups_on("host1") == 0
    assert [node["maintenance"] for node in third.json("node", "ls")] == [True, False, False]
    third.fails("node", "maintenance", "host2",
                saying="fewer than 2 current copies.*etcd would have 1 of 3")

    # With every manager stopped nothing can fail over, so the guest cannot have needed the host.
    for node in (second, third):
        node.freeze("manager")
    first.ark("down")
    first.etcd.kill()
    writer.progress()
    for node in (second, third):
        node.thaw("manager")
    wait_until(lambda: third.ark("node", "ls", check=False).returncode == 0, "another manager")
    first.ark("up")
    assert "maintenance" in {problem["kind"] for problem in third.status()["problems"]}
    assert groups_on("host1") == 0

    third.ark("node", "maintenance", "host1", "--end")
    with writer.slowly():
        third.ark("wait", "--timeout", 60)
    assert groups_on("host1") > 0
    third.fails("node", "maintenance", "host2", saying="now: etcd would have 1 of 3")
    doctor = {each["check"]: each for each in third.json("doctor", check=False)["checks"]}
    assert doctor["etcd"]["verdict"] == "warning" and "2 of 3" in doctor["etcd"]["summary"]
    assert "no majority" in third.ark("node", "maintenance", "host2", "--force").stderr
    writer.stop()
    assert_whole_history(third, "disk")
