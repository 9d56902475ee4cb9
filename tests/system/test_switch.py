"""Where real packets go while ark-switch carries out rollouts.

fabric/network.py says how to run these against bmv2.
"""

import contextlib
import socket
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from fabric.client import BareClient
from fabric.network import Fabric, ip
from fabric.traffic import (OVERLAY_SERVICE, Flow, Greeter, Tap, gre, greeting, join_overlay,
                            overlay_mac, vxlan)
from harness import run, wait_until
from sidecars import BRISK, Site, backend

VIP, PORT, NBD_PORT = "192.0.2.10", 80, 10809


@pytest.fixture
def make_rack():
    """A switch with its sidecar, two clients, stable servers and a gray one."""
    with contextlib.ExitStack() as stack:
        def keep(thing):
            return stack.enter_context(contextlib.closing(thing))

        def make(stable_count=1, flags=(), **options):
            fabric, site = keep(Fabric()), keep(Site())
            switch = fabric.add_switch(**options)
            client, gray = switch.add_host("client"), switch.add_host("gray", VIP)
            canary = switch.add_host("canary")
            stable = [switch.add_host(f"stable{each}", VIP) for each in range(stable_count)]
            servers = [*stable, gray]
            greeters = {host.name: keep(Greeter(host, PORT)) for host in servers}
            sidecar = site.add_sidecar("a", *flags, switch=switch, neighbours=[client, canary])

            def rules(*stages, **more):
                return {"service": "gateway", "switch": "tor1", "vip": VIP,
                        "health": {"port": PORT, **BRISK}, "probing": BRISK,
                        "stable": [backend(host) for host in stable], "gray": [backend(gray)],
                        "stage": list(stages), **more}

            return SimpleNamespace(
                fabric=fabric, site=site, switch=switch, client=client, gray=gray, stable=stable,
                servers=servers, greeters=greeters, sidecar=sidecar, rules=rules, keep=keep,
                canary=canary, tap=lambda: keep(Tap(client, VIP, servers)))

        yield make


def random_flows(rng, count):
    return [Flow(rng.randrange(1000, 2000), f"192.168.{rng.randrange(256)}.{rng.randrange(256)}",
                 source_port=rng.randrange(1024, 65536)) for _ in range(count)]


class Stream:
    """Sends the flows round and round until it is closed. A lost packet fails the test."""

    def __init__(self, tap, flows):
        self.rounds = []  # Of each, what Tap.deliver() gave.
        self._ending = threading.Event()
        self._failure = None
        self._thread = threading.Thread(target=self._run, args=(tap, flows), daemon=True)
        self._thread.start()

    def _run(self, tap, flows):
        try:
            while not self._ending.wait(0.002):
                self.rounds.append(tap.deliver(flows))
        except Exception as failure:
            self._failure = failure

    def next_round(self):
        """One that began after this call."""
        index = len(self.rounds) + 1
        wait_until(lambda: len(self.rounds) > index or self._failure, "a round of packets")
        assert not self._failure
        return self.rounds[index]

    def close(self):
        self._ending.set()
        self._thread.join()
        assert not self._failure


def test_only_the_chosen_tenant_guest_or_flow_reaches_gray(make_rack):
    rack = make_rack()
    client, tap = rack.client, rack.tap()
    for tenant in 7, 8, 9, 10:
        join_overlay(client, tenant, f"192.168.0.{tenant}", VIP)
        for server in rack.servers:
            join_overlay(server, tenant, OVERLAY_SERVICE, client.address)
            rack.keep(Greeter(server, 81, f"vx{tenant}"))
    # A flow's rule, unlike a guest's, does not take the guest's ARP.
    ip(rack.gray, f"neighbor add 192.168.0.9 lladdr {overlay_mac('192.168.0.9')} dev vx9")
    rack.site.apply(rack.rules({
        "tenants": [7, 0x1000007], "guests": [{"tenant": 8, "address": "192.168.0.8"}],
        "flows": [{"tenant": 9, "tcp": f"192.168.0.9:5001 -> {OVERLAY_SERVICE}:81"},
                  {"tenant": 0, "tcp": f"{client.address}:5001 -> {VIP}:{PORT}"}]}))

    assert {tenant: [greeting(client, OVERLAY_SERVICE, 81, port, f"vx{tenant}")
                     for port in (5000, 5001)] for tenant in (7, 8, 9, 10)} == {
        7: ["gray", "gray"], 8: ["gray", "gray"], 9: ["stable0", "gray"], 10: ["stable0"] * 2}
    assert [greeting(client, VIP, PORT, port) for port in (5000, 5001)] == ["stable0", "gray"]

    flow = Flow(9, "192.168.0.9", OVERLAY_SERVICE, 5001, 81)
    chosen = [Flow(7), Flow(0x1000007), Flow(8, "192.168.0.8"), flow]
    others = [Flow(7 + 64), Flow(0x2000007), Flow(8), Flow(10, "192.168.0.8"),
              flow._replace(tenant=10), flow._replace(protocol=socket.IPPROTO_UDP)]
    assert tap.where(chosen + others, gre) == ["gray"] * len(chosen) + ["stable0"] * len(others)


def test_a_tenth_takes_a_tenth_of_the_flows_and_widening_moves_none_back(make_rack, rng):
    rack = make_rack(stable_count=2)
    tap = rack.tap()
    # Many guests, and one guest's consecutive ports, which a linear hash could treat unevenly.
    flows = random_flows(rng, 2500) + [Flow(5, source_port=40000 + each) for each in range(500)]
    rack.site.apply(rack.rules({"percent": 10}, {"percent": 50}, health=BRISK,
                               probe=[{"tcp": f"{rack.gray.address}:{PORT}"}]))
    tenth = tap.where(flows, vxlan)
    assert 0.08 <= tenth[:2500].count("gray") / 2500 <= 0.12
    assert 0.08 <= tenth[2500:].count("gray") / 500 <= 0.12

    rack.site.gray("promote", "--wait")
    half = tap.where(flows, gre)
    assert 0.46 <= half.count("gray") / len(flows) <= 0.54
    assert all(after in (before, "gray") for before, after in zip(tenth, half))


def test_losing_a_backend_moves_only_its_flows(make_rack, rng):
    rack = make_rack(stable_count=4)
    tap, flows = rack.tap(), random_flows(rng, 600)
    rack.site.apply(rack.rules({"tenants": [7]}))
    wait_until(lambda: len(set(tap.where(flows[:100]))) == 4, "every backend to be in use")
    # A Read waits for the Write that is still moving buckets.
    rack.keep(BareClient(rack.switch)).read("vip")
    before = tap.where(flows)
    assert all(0.15 < before.count(host.name) / len(flows) < 0.35 for host in rack.stable)
    orphans = [flow for flow, name in zip(flows, before) if name == "stable1"]

    rack.greeters["stable1"].close()
    wait_until(lambda: "stable1" not in tap.where(orphans), "the backend to be taken out")
    after = tap.where(flows)
    assert [flow for flow, old, new in zip(flows, before, after) if old != new] == orphans
    assert set(tap.where(orphans)) == {"stable0", "stable2", "stable3"}

    rack.keep(Greeter(rack.stable[1], PORT))
    wait_until(lambda: set(tap.where(orphans)) == {"stable1"}, "the backend to be put back")
    assert tap.where(flows) == before


def test_killing_the_sidecar_at_any_point_of_an_update_drops_no_packet(make_rack, rng):
    rack = make_rack(stable_count=3, flags=["--lease", "2s"], own=True)
    site, switch = rack.site, rack.switch

    def rules(stable, tenants):
        return rack.rules({"tenants": [tenants]}, stable=[backend(host) for host in stable])

    def has_the_leaver():
        return rack.stable[0].port in (port for port, _, _ in bare.rows("next_hop").values())

    bare = rack.keep(BareClient(switch))
    site.apply(rules(rack.stable[:2], "1-1500"))
    stable_flows = [flow._replace(tenant=flow.tenant + 5000) for flow in random_flows(rng, 29)]
    stream = rack.keep(Stream(rack.tap(), [Flow(1), Flow(1500), Flow(3000), *stable_flows]))
    # A next hop comes and one goes, buckets move, and 1500 rules come and 1499 go. Each sidecar is
    # killed inside a Write, which the switch then finishes.
    switch.control(stall_after=0)
    site.gray("apply", site.write(rules(rack.stable[1:], "1500-3000")))
    for further_updates in 20, 20, 600, 20, None:
        wait_until(lambda: switch.control()["stalled"], "the update to be under way")
        rack.sidecar.stop()
        stream.next_round()
        switch.control(resume=1)
        assert has_the_leaver(), "the update has ended"
        stream.next_round()
        if further_updates:
            switch.control(stall_after=further_updates)
        rack.sidecar.start()

    site.await_service(state="passed")
    wait_until(lambda: not has_the_leaver(), "the update to end")
    assert [server.name == "gray" for server, _ in stream.next_round()[:3]] == [False, True, True]
    wait_until(lambda: {server.name for server, _ in stream.next_round()[3:]} == {
        "stable1", "stable2"}, "the new backend to be in use")
    stream.close()
    for each in stream.rounds:
        assert [server.name == "gray" for server, _ in each[3:]] == [False] * len(stable_flows)
        assert each[1][0].name == "gray"
    assert switch.control()["refused"] == 0


def test_a_sidecar_that_dies_among_many_rules_is_succeeded_without_loss(make_rack, rng):
    """Unlike the test above, this needs nothing of the server but P4Runtime."""
    rack = make_rack(flags=["--lease", "2s"])
    rack.site.apply(rack.rules({"tenants": [7]}))
    stream = rack.keep(Stream(rack.tap(), [Flow(7), *random_flows(rng, 15)]))
    bare = rack.keep(BareClient(rack.switch))
    held = 1
    # If the update outruns the kill, there is a longer one.
    for count in 20000, 60000, 130000:
        rules = rack.rules({"tenants": [7, f"10001-{10000 + count}"]})
        applying = rack.site.spawn("gray", "apply", rack.site.write(rules))
        wait_until(lambda: len(bare.read("gray_tenant")) > held, "the update to begin")
        rack.sidecar.stop()
        applying.wait()
        stream.next_round()
        at_death = len(bare.read("gray_tenant"))
        rack.sidecar.start()
        rack.site.await_service(state="passed")
        held = len(bare.read("gray_tenant"))
        assert held == 1 + count
        if at_death < held:
            break
    assert at_death < held
    stream.close()
    for each in stream.rounds:
        assert [server.name for server, _ in each] == ["gray"] + ["stable0"] * 15


def test_an_old_switch_is_drained_into_a_new_one(make_rack):
    rack = make_rack(stable_count=2)
    site, old, new = rack.site, rack.switch, rack.fabric.add_switch()
    to_new, to_old = old.link(new)
    servers = [backend(host, **{"switch-port": {"tor1": host.port, "tor2": new.add_cable_to(host)}})
               for host in rack.stable]
    site.add_sidecar("b", switch=new, switch_name="tor2", neighbours=[("default", to_old, old.mac)])

    def rules(port, **more):
        return rack.rules({"tenants": [40], "guests": [{"tenant": 0, "address": old.cpu.address}]},
                          {"shards": ["0-31"]}, {"everyone": True}, health=BRISK, stable=servers,
                          gray=[{"switch": "tor2", "mac": new.mac, "switch-port": port}],
                          probe=[{"tcp": f"{VIP}:{PORT}"}], **more)

    miswired = rules(rack.canary.port, probing={**BRISK, "timeout": "200ms"})
    site.fails("gray", "apply", site.write(miswired), "--wait", saying="rolled back: probe")
    site.apply(rules(to_new), "--restart")
    tenants = range(128)
    stream = rack.keep(Stream(rack.tap(), [Flow(tenant) for tenant in tenants]))

    def through_new():
        return [tenant for tenant, (_, frame) in zip(tenants, stream.next_round())
                if frame[6:12].hex(":") == new.mac]

    assert through_new() == [40]
    site.gray("promote", "--wait")
    assert through_new() == [each for each in tenants if each % 64 < 32 or each == 40]
    site.gray("promote", "--wait")
    assert through_new() == list(tenants)
    stream.close()
    # Both switches fill their buckets alike, so no connection has changed its server.
    servers_of_rounds = {tuple(server.name for server, _ in each) for each in stream.rounds}
    assert len(servers_of_rounds) == 1 and len(set(*servers_of_rounds)) == 2


def test_nbd_clients_are_steered_between_two_real_gateways(make_rack, cluster):
    rack = make_rack()
    canary, volume = rack.canary, cluster.create("8M")

    # The second gateway is the cluster's own command with another socket.
    sockets = {"stable0": cluster.dir / "nbd.sock", "gray": cluster.dir / "gray.sock"}
    words = Path(f"/proc/{cluster.daemon('nbd')['pid']}/cmdline").read_text().split("\0")[:-1]
    words = [word.replace("nbd.sock", "gray.sock") for word in words if "metrics" not in word]
    gray_gateway = subprocess.Popen([*words[:1], "--exit-with-parent", *words[1:]])
    rack.keep(SimpleNamespace(close=lambda: (gray_gateway.kill(), gray_gateway.wait())))
    wait_until(sockets["gray"].exists, "the second gateway")
    # A gateway listens on a unix socket, so each server has nbdkit's own relay before it.
    for server in rack.servers:
        server.spawn("nbdkit", "--foreground", "--ipv4-only", "--port", NBD_PORT, "nbd",
                     f"socket={sockets[server.name]}", "dynamic-export=true")
    rack.site.apply(rack.rules({"guests": [{"tenant": 0, "address": canary.address}]},
                               health={"port": NBD_PORT, **BRISK}))

    def io(host, command, **options):
        return run(*host.command("qemu-io", "-f", "raw", "-c", command,
                                 f"nbd://{VIP}:{NBD_PORT}/ark/{volume}"), **options)

    io(rack.client, "write -P 1 0 256k")
    io(canary, "read -P 1 0 256k")
    io(canary, "write -P 2 256k 256k")
    io(rack.client, "read -P 2 256k 256k")

    # Only the canary depends on the gray gateway, and only until the rollback.
    gray_gateway.kill()
    gray_gateway.wait()
    assert io(canary, "read 0 4k", check=False).returncode != 0
    io(rack.client, "read -P 1 0 256k")
    rack.site.gray("rollback", "--wait")
    io(canary, "read -P 2 256k 256k")
