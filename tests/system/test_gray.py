"""Rollouts through ark-switch, with real packets, etcd and BGP."""

import os
import re
import signal
from contextlib import closing
from types import SimpleNamespace

import pytest

from fabric.network import Fabric
from fabric.traffic import Flow, Greeter, Tap, greeting
from harness import ROOT, process_state, wait_until
from sidecars import BRISK, Site, backend

VIP, PORT = "192.0.2.10", 80


@pytest.fixture
def rack():
    """A switch with a router, two stable servers and a gray one. No sidecar runs yet."""
    with Fabric() as fabric, Site() as site:
        switch = fabric.add_switch()
        router = switch.add_host("router")
        servers = [switch.add_host(name, VIP) for name in ("stable1", "stable2", "gray")]
        greeters = {host.name: Greeter(host, PORT) for host in servers}

        def rules(*stages, **more):
            return {"service": "gateway", "switch": "tor1", "vip": VIP,
                    "health": {"port": PORT, **BRISK}, "probing": BRISK,
                    "stable": [backend(host) for host in servers[:2]],
                    "gray": [backend(servers[2])], "stage": list(stages), **more}

        def sidecar(name="a", *flags, **options):
            return site.add_sidecar(name, *flags, switch=switch, neighbours=[router], **options)

        def where(flows):
            # A tap that stayed open would fill up with the health checks.
            with closing(Tap(router, VIP, servers)) as tap:
                return tap.where(flows)

        def gray_tenants():
            names = where([Flow(tenant) for tenant in range(1, 13)])
            return [tenant for tenant, name in enumerate(names, 1) if name == "gray"]

        yield SimpleNamespace(**locals())
        for each in greeters.values():
            each.close()


def events(status):
    return [each["what"] for each in status["history"]]


def test_a_rollout_widens_stage_by_stage_and_explain_agrees_with_the_switch(rack):
    site, sidecar = rack.site, rack.sidecar()
    rules = rack.rules({"name": "canary", "guests": ["build"]}, {"accounts": ["acme"]},
                       {"percent": 30, "hold": "100ms"}, {"name": "half", "percent": "50%"},
                       {"name": "all", "everyone": True}, accounts={"acme": [3, 4]},
                       guests={"build": {"tenant": 3, "address": "192.168.0.5"}})
    plan = site.gray("plan", site.write(rules))
    assert plan["stage"] == "canary" and f"+ VIP {VIP}" in plan["differences"]
    assert site.gray("status")["services"] == []

    assert site.apply(rules)["state"] == "passed"
    assert rack.gray_tenants() == []
    assert rack.where([Flow(3, "192.168.0.5"), Flow(3, destination="192.168.0.5")]) == [
        "gray"] * 2
    assert site.gray("promote", "--wait")["stage"] == "2"
    assert rack.gray_tenants() == [3, 4]
    assert re.search(r"tenant 4 goes to gray: .* by account 'acme' \(.*rules.toml:\d+\)",
                     site.ark("gray", "explain", "--account", "acme").stdout)

    assert site.gray("promote", "--wait")["stage"] == "half"
    flows = [Flow(9, source_port=port) for port in range(40000, 40012)]
    reached = rack.where(flows)
    assert set(reached) == {"stable1", "stable2", "gray"}
    for flow, name in zip(flows, reached):
        verdict, = site.gray("explain", "--tenant", 9, "--flow", f"{flow.source}:{flow.source_port}"
                             f" -> {flow.destination}:{flow.destination_port}")["verdicts"]
        assert (verdict["backend"], verdict["version"]) == (name, name.rstrip("12"))

    site.gray("promote", "--wait")
    assert site.gray("promote", "--wait")["state"] == "complete"
    assert rack.gray_tenants() == list(range(1, 13))
    site.fails("gray", "promote", saying="already complete")
    assert site.gray("rollback", "--wait", "--reason", "too slow")["reason"].endswith("too slow")
    assert rack.gray_tenants() == []
    assert "widened to stage 'half' by its schedule" in site.ark("gray", "status", "gateway").stdout

    sent = 'ark_gray_backend_packets_total{service="gateway",backend="gray",version="gray"}'
    wait_until(lambda: sidecar.metrics()[sent] >= 12, "the counters to be read")
    manual = (ROOT / "docs/gray.md").read_text() + (ROOT / "docs/monitoring.md").read_text()
    assert all(re.match(r"\w+", name)[0] in manual for name in sidecar.metrics())


def test_refused_rules_leave_the_switch_alone_and_one_new_rule_is_one_update(rack):
    site = rack.site
    rack.sidecar()
    site.apply(rack.rules({"tenants": [7]}))
    before = rack.switch.control()["updates"]
    for rules, saying in [
        (rack.rules({"tenants": [7]}, {"tenants": ["5-9"]}), r"\d+: tenant 7 overlaps .* on line"),
        (rack.rules({"tenants": [7]}, service="other"),
         r"3: .* already a VIP of service 'gateway'"),
        (rack.rules({"tenants": [7]}, switch="tor9"), r"1: no sidecar runs for switch 'tor9'"),
        (rack.rules({"tenants": [7]}, {"tenants": ["100-140000"]}), r"1: .*gray_tenant.* 131072"),
        (rack.rules({"name": "renamed", "tenants": [7]}), r"\d+: .* at stage '1'.*--restart"),
    ]:
        site.fails("gray", "apply", site.write(rules), saying="rules.toml:" + saying)
    assert not site.gray("plan", site.write(rack.rules({"tenants": [7]})))["changes"]
    assert rack.switch.control()["updates"] == before
    site.apply(rack.rules({"tenants": [7, 9]}))
    assert rack.switch.control()["updates"] == before + 1
    assert rack.gray_tenants() == [7, 9]


def test_a_broken_gray_version_is_rolled_back_unaided(rack):
    site = rack.site
    rack.sidecar()
    # The sidecar's own packets are the second stage's, and only the stable servers answer well.
    rules = rack.rules({"tenants": [7], "hold": 0},
                       {"guests": [{"tenant": 0, "address": rack.switch.cpu.address}], "hold": 0},
                       {"everyone": True}, probe=[{"tcp": f"{VIP}:{PORT}", "expect": "stable"}])
    site.fails("gray", "apply", site.write(rules), "--wait",
               saying="rolled back: probe .*its answer, 'gray', lacks 'stable'")
    status = site.await_service(state="rolled-back", stage="2")
    assert "stage '1' passed" in events(status)
    assert rack.gray_tenants() == []
    assert greeting(rack.switch.cpu, VIP, PORT).startswith("stable")
    # A tool that applies the same file every hour does not try the broken version every hour.
    site.fails("gray", "apply", site.write(rules), saying="--restart")
    assert site.service()["history"] == status["history"]

    # The next version passes, and dies while the rollout waits for a person.
    assert site.apply(rack.rules({"tenants": [7]}, version="2"))["state"] == "passed"
    assert rack.gray_tenants() == [7]
    rack.greeters["gray"].close()
    site.await_service(state="rolled-back", reason="no gray backend passes its health check")
    assert rack.gray_tenants() == []


def test_a_failing_version_loses_its_traffic_even_while_etcd_is_away(rack):
    site, sidecar = rack.site, rack.sidecar()
    site.add_probe("works", f"! [ -e {site.dir}/broken ] || {{ echo $ARK_STAGE hurts; exit 3; }}")
    site.apply(rack.rules({"name": "few", "tenants": [7]}, probe=[{"program": ["works"]}]))
    site.etcd.stop()
    sidecar.await_log("keeping the last rules")
    assert rack.gray_tenants() == [7]
    site.fails("gray", "status", saying="no sidecar could answer.*etcd")
    (site.dir / "broken").touch()
    wait_until(lambda: rack.gray_tenants() == [], "the sidecar to act alone")
    (site.dir / "broken").unlink()
    # The verdict outlasts a reboot, in which the sidecar ceases to be the primary.
    rack.switch.stop()
    wait_until(lambda: sidecar.metrics()["ark_switch_primary"] == 0, "the switch to be missed")
    rack.switch.start()
    up = 'ark_gray_backend_up{service="gateway",backend="gray",version="gray"}'
    wait_until(lambda: sidecar.metrics().items() >= {("ark_switch_ready", 1), (up, 1)},
               "the switch to be back")
    assert rack.gray_tenants() == []
    site.etcd.start()
    assert site.await_service(state="rolled-back")["reason"].endswith("exited with 3: few hurts")


def test_a_faltering_stage_is_not_promoted_and_a_dead_switch_ends_it(rack):
    site = rack.site
    rack.sidecar()
    site.add_probe("works", f"! [ -e {site.dir}/broken ]")

    def rules(**probing):
        return rack.rules({"tenants": [7]}, {"tenants": [8]}, probe=[{"program": ["works"]}],
                          probing={**BRISK, "failures": 1000, "interval": "200ms", **probing})

    site.apply(rules())
    (site.dir / "broken").touch()
    wait_until(lambda: site.service()["note"], "the probe to fail")
    site.fails("gray", "promote", saying="does not pass now: .*exited with 1.*--force")
    assert site.gray("promote", "--force")["stage"] == "2"

    rack.switch.stop()
    wait_until(lambda: site.gray("status")["sidecars"][0]["role"] != "primary", "the switch to go")
    site.fails("gray", "apply", site.write(rules(patience="500ms")), "--wait",
               saying="rolled back: .*switch 'tor1'")


def test_a_rollout_resumes_in_the_sidecar_that_survives(rack):
    site = rack.site
    first = rack.sidecar("a", "--lease", "2s")
    site.add_probe("gate", f"touch {site.dir}/at-$ARK_STAGE; echo $$ >{site.dir}/probe.pid\n"
                           f"while [ -e {site.dir}/shut-$ARK_STAGE ]; do sleep 0.05; done")
    for stage in "23":
        (site.dir / f"shut-{stage}").touch()
    rules = rack.rules(*({"tenants": [tenant], "hold": 0} for tenant in (1, 2, 3)),
                       {"tenants": [4]}, probe=[{"program": ["gate"]}],
                       probing={**BRISK, "timeout": "10m"})
    site.gray("apply", site.write(rules))
    wait_until((site.dir / "at-2").exists, "the second stage's probe")
    site.fails("gray", "promote", saying="has not passed its probes")
    second = rack.sidecar("b", "--lease", "2s")

    def roles():
        return {each["name"]: each["role"] for each in site.gray("status")["sidecars"]}

    wait_until(lambda: roles() == {"a": "primary", "b": "standby"}, "b to stand by")
    first.stop()
    assert rack.gray_tenants() == [1, 2]
    (site.dir / "shut-2").unlink()
    wait_until((site.dir / "at-3").exists, "b to go on")
    first.start()
    wait_until(lambda: roles() == {"a": "standby", "b": "primary"}, "a to stand by")

    # One that hangs keeps its connection to the switch, and has to be displaced.
    second.process.send_signal(signal.SIGSTOP)
    site.env["ARK_SIDECARS"] = first.address
    (site.dir / "shut-3").unlink()
    status = site.await_service(state="passed", stage="4")
    first.await_log("takes over")
    assert rack.gray_tenants() == [1, 2, 3, 4]
    assert [each for each in events(status) if "widened" in each] == [
        f"widened to stage '{stage}' by its schedule" for stage in "234"]
    second.process.send_signal(signal.SIGCONT)
    second.await_log("another client is now the primary")
    assert rack.switch.control()["loads"] == 1


def test_a_probe_that_hangs_fails_and_is_killed(rack):
    site = rack.site
    rack.sidecar()
    site.add_probe("hang", f"sleep 600 & echo $! >>{site.dir}/pids; wait")
    rules = rack.rules({"tenants": [7]}, probe=[{"program": ["hang"]}],
                       probing={**BRISK, "timeout": "500ms"})
    site.fails("gray", "apply", site.write(rules), "--wait", saying="did not end within 500ms")
    pids = (site.dir / "pids").read_text().split()
    wait_until(lambda: not any(map(process_state, pids)), "the probe's children to die")


def test_the_vip_is_announced_only_while_the_pipeline_is_ready(rack):
    site, switch = rack.site, rack.switch
    bird, peer = site.add_bird(switch.cpu, rack.router), site.add_bird(rack.router, switch.cpu)
    sidecar = rack.sidecar(bird=bird)

    def offered():
        return VIP in bird.ask("show route protocol ark_vips")

    switch.control(stall_after=300)
    site.gray("apply", site.write(rack.rules({"tenants": [7]})))
    # The routes come before the buckets, so BGP is up while the pipeline is half written.
    wait_until(lambda: switch.control()["stalled"], "the switch to stall")
    wait_until(lambda: "Established" in peer.ask("show protocols"), "the BGP session")
    assert not offered() and not peer.heard_from(VIP)
    switch.control(resume=1)
    wait_until(lambda: peer.heard_from(VIP) == {switch.cpu.address}, "the announcement")
    site.await_service(state="passed", announced_by=["tor1"])

    # The switch forwards without its sidecar, so a restart withdraws nothing and writes nothing.
    before = switch.control()["updates"]
    assert sidecar.stop(signal.SIGTERM) == 0
    sidecar.start()
    site.await_service(state="passed", announced_by=["tor1"])
    assert switch.control()["updates"] == before
    assert re.search(r"Import withdraws: +0 ", peer.ask("show protocols all"))

    # A slip in bird's own configuration does not keep a dead switch announced.
    good = bird.config.read_text()
    bird.config.write_text(good + "nonsense")
    switch.stop()
    wait_until(lambda: not offered(), "the withdrawal")
    assert "is not ready" in site.service()["pending"]
    bird.config.write_text(good)
    switch.start()
    site.await_service(state="passed", announced_by=["tor1"])
    wait_until(lambda: rack.gray_tenants() == [7], "the rules to be back")

    site.fails("gray", "rm", "gateway", saying="--yes")
    site.gray("rm", "gateway", "--yes")
    wait_until(lambda: not peer.heard_from(VIP), "the peer to hear the withdrawal")
    assert "Established" in peer.ask("show protocols")


@pytest.mark.parametrize("etcd", ["away", "new"])
def test_a_sidecar_without_rules_withdraws_what_the_switch_has_lost(rack, etcd):
    site, bird = rack.site, rack.site.add_bird(rack.switch.cpu, rack.router)
    sidecar = rack.sidecar(bird=bird)
    site.apply(rack.rules())
    wait_until(lambda: VIP in bird.ask("show route protocol ark_vips"), "the offer")
    sidecar.stop()
    if etcd == "away":
        site.etcd.stop()
    else:
        site.etcdctl("del", "--prefix", "/ark/gray/")
    rack.switch.stop()
    rack.switch.start()
    sidecar.start()
    wait_until(lambda: VIP not in bird.ask("show route protocol ark_vips"), "the withdrawal")
    assert rack.switch.control()["loads"] == 0


def test_a_switch_that_hangs_is_withdrawn_until_it_answers(rack):
    site, bird = rack.site, rack.site.add_bird(rack.switch.cpu, rack.router)
    sidecar = rack.sidecar(bird=bird)

    def offered():
        return VIP in bird.ask("show route protocol ark_vips")

    site.apply(rack.rules())
    wait_until(offered, "the offer")
    rack.switch.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: not offered(), "the withdrawal")
    # Had it waited as long as for a write, it would have hung up, and failed to connect anew.
    sidecar.await_log("DEADLINE_EXCEEDED")
    rack.switch.process.send_signal(signal.SIGCONT)
    wait_until(offered, "the offer to be back")


def test_a_new_and_empty_etcd_does_not_empty_the_switch(rack):
    site, sidecar = rack.site, rack.sidecar()
    site.apply(rack.rules({"tenants": [7]}))
    site.etcdctl("del", "--prefix", "/ark/gray/")
    wait_until(lambda: sidecar.metrics()["ark_switch_ready"] == 0, "the sidecar to notice")
    assert rack.gray_tenants() == [7]
    site.apply(rack.rules({"tenants": [8]}))
    assert rack.gray_tenants() == [8]


def test_a_drained_switch_hands_the_vip_over_without_a_gap(rack):
    site, old = rack.site, rack.switch
    new = rack.fabric.add_switch()
    to_new, _ = old.link(new)
    server = new.add_host("behind-new", VIP)
    peers = {}
    for name, switch, router in [("tor1", old, rack.router), ("tor2", new, new.add_host("router"))]:
        peers[switch] = site.add_bird(router, switch.cpu)
        site.add_sidecar(name, switch=switch, switch_name=name, neighbours=[router],
                         bird=site.add_bird(switch.cpu, router))
    ports = {"switch-port": {"tor1": to_new, "tor2": server.port}}
    site.add_probe("works", "true")
    site.apply(rack.rules({"shards": ["0-31"]}, {"everyone": True}, health=BRISK,
                          stable=[backend(server, **ports)], probe=[{"program": ["works"]}],
                          gray=[{"switch": "tor2", "mac": new.mac, "switch-port": to_new}]))
    wait_until(lambda: peers[old].heard_from(VIP), "the old switch's announcement")
    site.gray("promote", "--wait")
    assert not peers[new].heard_from(VIP) and site.service()["retirable"] == []

    # With nobody to hear the new switch, the old one must not fall silent.
    peers[new].stop()
    site.gray("promote", "--wait")
    site.sidecars[1].await_log("bird has no BGP session")
    assert peers[old].heard_from(VIP) and site.service()["announced_by"] == ["tor1"]
    moved = rack.rules(switch="tor2", health=BRISK, gray=[],
                       stable=[backend(server, **{"switch-port": server.port})])
    site.fails("gray", "apply", site.write(moved), saying="announces the VIPs while 'tor2' does")
    peers[new].start()
    wait_until(lambda: not peers[old].heard_from(VIP), "the handover")
    assert peers[new].heard_from(VIP)
    site.await_service(state="complete", announced_by=["tor2"], retirable=["tor1"])
    site.gray("rollback")
    wait_until(lambda: not peers[new].heard_from(VIP), "the handover back")
    assert peers[old].heard_from(VIP)


def test_two_sidecars_of_one_name_do_not_fight():
    with Site() as site:
        first = site.add_sidecar("twin")
        os.rename(site.dir / "twin.sock", site.dir / "first.sock")
        site.add_sidecar("twin")
        assert wait_until(first.process.poll, "the older to give way") == 2
        assert "give each its own name" in first.log()
