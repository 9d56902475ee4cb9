"""What the P4 pipeline does with real packets, once the reconciler has filled its tables.

fabric/network.py says how to run these against bmv2, and so against the P4 program itself.
"""

import contextlib
import socket
import struct
from types import SimpleNamespace

import pytest

from fabric.client import GRAY, STABLE, Reconciler, Tables, as_number, as_row
from fabric.network import Fabric, ip
from fabric.pipeline import BGP_PORT, BRIDGING, GRE, TCP, UDP
from fabric.traffic import (OVERLAY_SERVICE, Flow, Greeter, Tap, checksum, gre, greeting,
                            inner_frame, join_overlay, overlay_mac, vxlan)

VIP = "10.99.0.1"


@pytest.fixture(scope="module")
def wiring():
    with Fabric() as fabric, contextlib.ExitStack() as stack:
        switch = fabric.add_switch()
        client = switch.add_host("client")
        servers = [switch.add_host(name, VIP) for name in ("stable", "gray", "spare")]
        yield SimpleNamespace(
            switch=switch, client=client, servers=servers, **{each.name: each for each in servers},
            reconciler=stack.enter_context(contextlib.closing(Reconciler(switch))))


@pytest.fixture
def site(wiring):
    """The wiring, with tables that send everything to the stable server."""
    tables = wiring.tables = Tables(VIP)
    tables.connect(wiring.switch)
    tables.groups = {STABLE: [wiring.stable.port], GRAY: [wiring.gray.port]}
    wiring.apply = lambda: wiring.reconciler.apply(tables)
    wiring.apply()
    with contextlib.ExitStack() as stack:
        wiring.keep = lambda thing: stack.enter_context(contextlib.closing(thing))
        wiring.afterwards = stack.callback
        wiring.tap = wiring.keep(Tap(wiring.client, VIP, wiring.servers))
        yield wiring


def at_gray(site, flows, *arguments, **options):
    names = site.tap.where(flows, *arguments, **options)
    return [flow for flow, name in zip(flows, names) if name == "gray"]


@pytest.mark.parametrize("tunnel", [gre, vxlan])
def test_each_kind_of_rule_takes_its_packets_and_no_others(site, tunnel):
    flow = Flow(9, "192.168.3.3", "192.168.4.4", 1234, 443)
    site.tables.tenants = {7: GRAY}
    site.tables.sources = {(8, "192.168.1.0/24"): GRAY}
    site.tables.destinations = {(8, "192.168.2.2"): GRAY, (10, "0.0.0.0/0"): GRAY}
    site.tables.flows = {flow: GRAY}
    site.tables.shards[63] = GRAY
    site.apply()

    chosen = [Flow(7), Flow(7, protocol=UDP), Flow(8, "192.168.1.255"), Flow(10), flow,
              Flow(8, destination="192.168.2.2"), Flow(63), Flow(0xffffff)]
    others = [Flow(7 + 64), Flow(0), Flow(8), Flow(8, "192.168.2.2"), Flow(9, "192.168.1.1"),
              Flow(8, destination="192.168.2.3"), Flow(62), flow._replace(tenant=11),
              flow._replace(source="192.168.3.4"), flow._replace(destination="192.168.4.5"),
              flow._replace(source_port=1235), flow._replace(destination_port=444),
              flow._replace(protocol=UDP)]
    assert at_gray(site, chosen + others, tunnel) == chosen


def test_a_narrow_rule_overrides_a_wide_one(site):
    flow = Flow(7, "192.168.1.1", "192.168.2.2")
    tables = site.tables
    steps = [lambda: setattr(tables, "share", (GRAY, 1024)),
             lambda: tables.tenants.update({7: STABLE}),
             lambda: tables.destinations.update({(7, "192.168.2.2"): GRAY}),
             lambda: tables.sources.update({(7, "192.168.0.0/16"): STABLE}),
             lambda: tables.sources.update({(7, "192.168.1.0/24"): GRAY}),
             lambda: tables.flows.update({flow: STABLE})]
    for step, expected in zip(steps, ["gray", "stable"] * 3):
        step()
        assert site.apply()["updates"] == 1
        assert site.tap.where([flow]) == [expected]


@pytest.mark.parametrize("fields", ["tenant source destination ports", "tenant", "source",
                                    "destination ports"])
def test_packets_go_where_the_sidecars_model_says(site, rng, fields):
    def address():
        return f"192.168.{rng.randrange(256)}.{rng.randrange(256)}"

    site.tables.hash = set(fields.split())
    site.tables.groups[STABLE] = [site.stable.port, site.spare.port, site.spare.port]
    site.tables.share = GRAY, 300
    site.tables.sources = {(3, "192.168.0.0/17"): GRAY, (3, "192.168.0.0/18"): STABLE}
    site.apply()
    flows = [Flow(rng.choice([3, rng.getrandbits(32)]), address(), address(), rng.getrandbits(16),
                  rng.getrandbits(16)) for _ in range(200)]

    hops = site.reconciler("steer", site.tables, vip=as_number(VIP),
                           flows=[[*as_row(flow), True] for flow in flows])
    names = {server.port: server.name for server in site.servers}
    assert site.tap.where(flows) == [names[hop] for hop in hops]
    assert set(hops) == set(names)


def test_kernel_vxlan_and_plain_tcp_connect_to_the_right_server(site):
    for tenant in 7, 8, 9:
        join_overlay(site.client, tenant, f"192.168.0.{tenant}", VIP)
        # Or its ARP and IPv6 chatter would go on to the VIP, and into later tests' counts.
        site.afterwards(ip, site.client, f"link delete vx{tenant}")
        for server in site.stable, site.gray:
            join_overlay(server, tenant, OVERLAY_SERVICE, site.client.address)
            site.keep(Greeter(server, 80, f"vx{tenant}"))
    for server in site.stable, site.gray:
        site.keep(Greeter(server, 81))
    site.tables.tenants = {7: GRAY}
    site.tables.sources = {(9, "192.168.0.9"): GRAY}
    # A flow's rule, unlike a guest's, does not take the guest's ARP.
    ip(site.gray, f"neighbor add 192.168.0.8 lladdr {overlay_mac('192.168.0.8')} dev vx8")
    site.tables.flows = {Flow(8, "192.168.0.8", OVERLAY_SERVICE, 5001, 80): GRAY,
                         Flow(0, site.client.address, VIP, 5001, 81): GRAY}
    site.apply()

    assert [greeting(site.client, OVERLAY_SERVICE, 80, port, f"vx{tenant}")
            for tenant in (7, 8) for port in (5000, 5001)] == ["gray", "gray", "stable", "gray"]
    assert greeting(site.client, OVERLAY_SERVICE, 80, device="vx9") == "gray"
    assert [greeting(site.client, VIP, 81, port) for port in (5000, 5001)] == ["stable", "gray"]
    assert greeting(site.switch.cpu, VIP, 81) == "stable"


def test_what_cannot_be_parsed_further_is_steered_by_what_can(site):
    flow = Flow(7)
    site.tables.tenants = {7: GRAY}
    site.tables.flows = {flow: STABLE}
    site.apply()

    def inner(**options):
        return lambda flow, payload: gre(flow, payload, **options)

    def behind(header):
        return lambda flow, payload: (GRE, header + inner_frame(flow, payload))

    def ipv6(flow, payload):
        return GRE, struct.pack("!HHI12xH40x", 0x2000, BRIDGING, flow.tenant, 0x86dd) + payload

    # No ports, so not the flow's rule but the tenant's.
    assert not at_gray(site, [flow], inner(fragment=0x4000))
    for tunnel in inner(fragment=0x2000), inner(fragment=5), inner(options=b"\1" * 4), ipv6:
        assert at_gray(site, [flow], tunnel)
    # No tenant.
    other = [flow._replace(source_port=1)]
    assert at_gray(site, other)
    assert not at_gray(site, other, fragment=0x2000)
    assert not at_gray(site, other, options=b"\1" * 4)
    assert not at_gray(site, other, behind(struct.pack("!HH", 0, BRIDGING)))
    assert not at_gray(site, other, behind(struct.pack("!HHII", 0x3000, BRIDGING, 7, 0)))


def test_a_packet_changes_only_in_its_macs_and_ttl_and_dies_with_its_ttl(site):
    # These take the header's checksum through the values at which adjusting it carries.
    site.tap.send(Flow(1), identification=0)
    sent = struct.unpack_from("!H", site.tap.receive()[2], 24)[0] - 0x100
    for wanted in 0, 0x1234, 0xfefe, 0xfeff, 0xff00, 0xfffe:
        site.tap.send(Flow(1), identification=(sent - wanted) % 0xffff)
        _, server, frame = site.tap.receive()
        assert frame[:12].hex(":") == f"{server.mac}:{site.switch.mac}"
        assert frame[22] == 63 and checksum(frame[14:34]) == 0
        assert frame[34:-17] == gre(Flow(1), bytes(17))[1][:-17]

    site.tap.send(Flow(1), ttl=1)
    site.tap.send(Flow(1), lambda flow, payload: (GRE, struct.pack("!HHI", 0x2000, BRIDGING, 1)
                                                  + struct.pack("!12xH", 0x0800) + payload))
    survivor = site.tap.send(Flow(1), ttl=2)
    assert site.tap.receive()[0] == survivor


def test_arp_and_bgp_reach_the_cpu_without_a_route_to_it(site):
    cpu = site.switch.cpu
    del site.tables.routes[cpu.address]
    site.apply()
    for host in cpu, site.client:
        ip(host, "neighbor flush dev eth0")
    site.keep(Greeter(cpu, BGP_PORT))
    site.keep(Greeter(site.client, BGP_PORT))
    assert greeting(site.client, cpu.address, BGP_PORT) == "cpu"
    ip(cpu, "neighbor flush dev eth0")
    assert greeting(cpu, site.client.address, BGP_PORT) == "client"

    # A client of the VIP may have any port.
    with site.client.socket(socket.SOCK_RAW, TCP) as raw, site.stable.socket(
            socket.SOCK_RAW, TCP) as listener:
        raw.sendto(struct.pack("!HH16x", BGP_PORT, 82), (VIP, 0))
        assert listener.recv(100)[20:24] == struct.pack("!HH", BGP_PORT, 82)


def test_counters_count_each_vip_and_next_hop(site):
    def counts():
        return {id: (packets, size) for id, packets, size in site.reconciler("counters")}

    vip = "10.99.0.2"
    site.tables.vips.append(vip)
    site.tables.next_hops[100] = site.tables.next_hops[site.gray.port]
    site.tables.groups[GRAY] = [100]
    site.tables.tenants = {7: GRAY}
    site.apply()
    site.keep(Tap(site.client, vip, site.servers)).where([Flow(7)] * 3 + [Flow(8)] * 2)
    size = 34 + len(gre(Flow(7), bytes(17))[1])
    assert counts()[as_number(vip)] == (5, 5 * size)
    assert counts()[100] == (3, 3 * size)
