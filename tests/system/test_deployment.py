"""docs/deployment.md, followed step by step on hosts that are network namespaces."""

import pytest

from harness import wait_until
from multihost.site import EVERY_ROLE, Node, site_fixture  # noqa: F401
from multihost.writer import Writer


@pytest.fixture
def nodes(site):
    made = [Node(site, f"host{n + 1}") for n in range(4)]
    yield made
    for node in made:
        print(node.logs(15))
        node.destroy()


def test_a_cluster_is_built_by_command_and_outlives_its_leaders_host(site, nodes):
    first, second, third, fourth = nodes
    managers = [word for node in nodes[:3] for word in ("--manager", f"{node.host.address}:7400")]
    first.ark("cluster", "init", "--credentials-only", "--name", "host1", *managers)
    site.founder = first
    site.etcd = site.etcd_members(3)
    for member in site.etcd:
        member.start()
    etcd = ",".join(f"{member.host.address}:2379" for member in site.etcd)

    def enrol(node, *options, **roles):
        options += ("--address", node.host.address, "--rack", f"rack-{node.host.name}")
        if node is first:
            node.ark("cluster", "init", *options)
        else:
            node.join(first, node.host.name, *options, **roles)
        node.ark("device", "add", node.dir / "disk", "--size", "128M")

    enrol(first, "--etcd", etcd)
    first.fails("pool", "create", "default", saying="there are 1")
    enrol(second, "--etcd", etcd, roles=EVERY_ROLE)
    enrol(third, "--etcd", etcd, roles=EVERY_ROLE)
    for node in (second, third):
        node.ark("store", "add", node.dir / "history")
    first.ark("pool", "create", "default", "--domain", "rack")
    first.ark("wait", "--timeout", 60)
    third.ark("create", "disk", "32M")
    writer = Writer(third, "disk", 32)
    writer.write_every_shard()
    writer.start()

    first.fails("node", "token", "host2", saying="already has a node 'host2'")
    enrol(fourth)
    with writer.slowly():
        fourth.ark("wait", "--timeout", 60)
    assert all(node["used"] > 0 and node["agent"] == "up" for node in fourth.json("node", "ls"))
    fourth.fails("device", "replace", "host2-device-1", fourth.dir / "other", "--size", "128M",
                 saying="is on node 'host2'")

    # The managers watch no keys, so they need none of etcd's past.
    site.compact_etcd()

    # The first manager leads, and the guest needs another to take over before it can go on.
    site.etcd[0].kill()
    first.kill("manager", "chunk", "agent")
    writer.progress()
    wait_until(lambda: second.status()["health"] == "degraded", "another manager to answer")
    assert "manager-down" in {problem["kind"] for problem in second.status()["problems"]}
    second.ark("node", "rm", "host1", "--yes")
    with writer.slowly():
        second.ark("wait", "--timeout", 60)
    assert [node["name"] for node in second.json("node", "ls")] == ["host2", "host3", "host4"]
    writer.stop()
    third.ark("sync", "disk")
    assert fourth.read("disk@latest") == writer.image()

    # The host returns. Its device is refused, and the host can forget it too.
    first.fails("up", saying="removed from the cluster")
    first.ark("device", "rm", "host1-device-1", "--yes")
    first.ark("up")
    first.ark("wait", "--timeout", 60)
