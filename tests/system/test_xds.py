"""The same rules as xDS, for gRPC's own client."""

import json
import os
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from callers import Caller
from harness import BUILD_DIR, PATIENCE, run, wait_until
from multihost.network import Network
from sidecars import ARK_SWITCH, BRISK, Site

# In a process of its own, because gRPC reads its bootstrap once. It keeps one channel throughout.
CLIENT = """
import grpc, json, sys
call = grpc.insecure_channel("xds:///shop").unary_unary("/shop.Shop/Who")
for line in sys.stdin:
    count, metadata = json.loads(line)
    def ask():
        try:
            return call(b"", metadata=[tuple(pair) for pair in metadata], timeout=100).decode()
        except grpc.RpcError as error:
            return error.code().name
    print(json.dumps([ask() for _ in range(count)]), flush=True)
"""


class Instance:
    """A gRPC server that answers with its name."""

    def __init__(self, name):
        self.name = name
        who = grpc.unary_unary_rpc_method_handler(lambda *_: name.encode())
        handler = grpc.method_handlers_generic_handler("shop.Shop", {"Who": who})
        self.server = grpc.server(ThreadPoolExecutor(2), [handler],
                                  options=[("grpc.so_reuseport", 0)])
        self.address = f"127.0.0.1:{self.server.add_insecure_port('127.0.0.1:0')}"
        self.server.start()


class Shop:
    def __init__(self, site):
        self.site = site
        self.instances = {name: Instance(name) for name in ("stable1", "stable2", "gray")}
        address = f"unix:{site.dir}/xds.sock"
        self.sidecar = site.add_sidecar("a", "--xds-listen", address)
        bootstrap = {"node": {"id": "test"}, "xds_servers": [{
            "server_uri": address, "channel_creds": [{"type": "insecure"}],
            "server_features": ["xds_v3"]}]}
        self._client = subprocess.Popen(
            [sys.executable, "-c", CLIENT], stdin=subprocess.PIPE, stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"GRPC_XDS_BOOTSTRAP_CONFIG": json.dumps(bootstrap),
                              "GRPC_CLIENT_CHANNEL_BACKUP_POLL_INTERVAL_MS": "20",
                              "no_grpc_proxy": "127.0.0.1"})

    def rules(self, *stages, **more):
        backends = [{"name": name, "api": each.address} for name, each in self.instances.items()]
        return {"service": "shop", "health": BRISK, "probing": BRISK, "stable": backends[:2],
                "gray": backends[2:], "stage": list(stages), **more}

    def calls(self, count, *metadata):
        print(json.dumps([count, metadata]), file=self._client.stdin, flush=True)
        return Counter(json.loads(self._client.stdout.readline()))

    def version(self, *metadata):
        """Of the instances that several such calls reach."""
        return "/".join(sorted({name.rstrip("12") for name in self.calls(6, *metadata)}))

    def await_version(self, version, *metadata):
        wait_until(lambda: self.version(*metadata) == version, f"{metadata} to reach {version}")

    def close(self):
        self._client.kill()
        self._client.wait()
        for each in self.instances.values():
            each.server.stop(None).wait(PATIENCE)


@pytest.fixture
def shop():
    with Site() as site:
        made = Shop(site)
        yield made
        made.close()


def account(name):
    return "x-ark-account", name


def test_grpcs_client_is_routed_by_account_header_cookie_and_share(shop):
    site = shop.site
    site.apply(shop.rules({"accounts": ["acme"]},
                          {"headers": ["X-Canary: yes"], "cookies": ["ring=v1.5"]},
                          {"percent": 25}, {"everyone": True}))
    assert shop.version(account("acme")) == "gray"
    for other in ([], [account("acme2")], [("x-canary", "yes")]):
        assert shop.version(*other) == "stable"
    wait_until(lambda: shop.calls(4) == {"stable1": 2, "stable2": 2}, "both stable instances")

    site.gray("promote", "--wait")
    shop.await_version("gray", ("x-canary", "yes"))
    for cookie, version in {"ring=v1.5": "gray", "a=b; ring=v1.5; c=d": "gray", "a=b": "stable",
                            "string=v1.5": "stable", "ring=v1.55": "stable",
                            "ring=v125": "stable"}.items():
        assert shop.version(("cookie", cookie)) == version, cookie
    for words, version in [(["--cookie", "ring=v1.5"], "gray"), (["--account", "acme"], "gray"),
                           (["--header", "x-canary=no"], "stable")]:
        assert site.gray("explain", *words)["verdicts"][0]["version"] == version

    site.gray("promote", "--wait")
    shop.await_version("gray/stable")
    # More than six standard deviations either way.
    assert 160 < shop.calls(1000)["gray"] < 340
    assert shop.version(account("acme")) == "gray"
    site.gray("promote", "--wait")
    wait_until(lambda: shop.calls(60) == {"gray": 60}, "everyone to reach gray")
    site.gray("rollback", "--wait")
    shop.await_version("stable", account("acme"))
    assert shop.sidecar.metrics()["ark_xds_rejections_total"] == 0


def test_calls_avoid_dead_instances_and_outlast_the_sidecar(shop):
    site = shop.site
    site.apply(shop.rules({"accounts": ["acme"]}))
    assert shop.version(account("acme")) == "gray"
    shop.sidecar.stop()
    assert (shop.version(account("acme")), shop.version()) == ("gray", "stable")
    shop.sidecar.start()
    for name in ("stable1", "gray"):
        shop.instances[name].server.stop(None).wait(PATIENCE)
    status = site.await_service(state="rolled-back")
    assert {"name": "gray", "version": "gray", "health": "down"} in status["backends"]
    wait_until(lambda: shop.calls(6, account("acme")) == {"stable2": 6}, "the one that is left")


def test_large_rules_replace_each_other_in_etcd_and_a_newer_format_is_refused(shop):
    site = shop.site

    def parts():
        return site.etcdctl("get", "--prefix", "--keys-only", "/ark/gray/rules/").split()

    # More than one transaction of etcd takes.
    site.apply(shop.rules({"accounts": ["acme"]}, accounts={"acme": ["3000000-3399999"]}))
    assert len(parts()) > 3
    site.apply(shop.rules({"accounts": ["acme", "zeta"]}))
    assert len(parts()) == 1
    assert shop.version(account("zeta")) == "gray"
    site.etcdctl("put", "/ark/gray/live/rollouts/shop", input="ARKG\2\0\0\0")
    site.fails("gray", "status", saying="has format 2, and this ark-switch reads format 1")
    assert shop.version(account("zeta")) == "gray"


def test_ark_tries_a_new_manager_on_one_account_and_only_administrators_change_rules(cluster):
    leader, = json.loads((cluster.dir / "cluster.json").read_text())["managers"]
    reader = cluster.dir / "reader.pem"
    cluster.ark("credential", "issue", "rita", "--role", "read-only", "--output", reader)
    with Site(cluster) as site:
        sidecar = site.add_sidecar("a")
        (site.dir / "front").mkdir()
        front = site.add_daemon("front", BUILD_DIR / "manager/ark-manager", "--front", leader,
                                "--dir", cluster.dir, "--data", site.dir / "front")
        address = front.await_log(r"listening on (\S+)")[1]
        rules = {"service": "manager", "health": BRISK, "probing": BRISK, "stable": {"api": leader},
                 "gray": {"api": address}, "stage": {"accounts": ["qa"]}}

        def as_(account, **more):
            return {"env": site.env | {"ARK_XDS": "manager", "ARK_ACCOUNT": account, **more}}

        site.fails("ls", saying="ARK_XDS .* there is no service.* Unset it", **as_("qa"))
        site.apply(rules)
        for name in ("qa", "prod"):
            site.ark("create", f"of-{name}", "1M", **as_(name))
            site.fails("rm", f"of-{name}", "--yes", saying="permission denied: 'rita'",
                       **as_(name, ARK_CREDENTIAL=str(reader)))
            site.ark("rm", f"of-{name}", "--yes", **as_(name))
        assert "of-qa" in front.log() and "of-prod" not in front.log()
        assert site.json("credential", "ls", **as_("qa"))

        as_reader = {"env": site.env | {"ARK_CREDENTIAL": str(reader)}}
        for words in (["apply", site.write(rules)], ["promote"], ["rollback"], ["rm", "manager"]):
            site.fails("gray", *words, "--yes", saying="permission denied: 'rita'", **as_reader)
        assert site.gray("status", **as_reader)["services"][0]["state"] == "passed"
        acts = [(each["daemon"], each["outcome"], each["act"])
                for each in site.json("audit", "--also", address)]
        assert (address, "done", "remove volume 'of-qa'") in acts
        assert [outcome for daemon, outcome, _ in acts if daemon == sidecar.address] == [
            "done", *["refused"] * 4]
        discover = ("/envoy.service.discovery.v3.AggregatedDiscoveryService"
                    "/StreamAggregatedResources")
        for plain in (False, True):
            with Caller(cluster, sidecar.address, plain=plain) as stranger:
                with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                    list(stranger.channel.stream_stream(discover)(iter([b""]), timeout=PATIENCE))

        front.stop()
        site.await_service(state="rolled-back")
        assert site.json("ls", **as_("qa")) == []


def test_a_sidecar_refuses_the_expired_and_the_revoked(cluster, scratch):
    def issue(name, *options):
        return cluster.json("credential", "issue", name, "--role", "read-only", "--output",
                            scratch / name, *options)["expires"]

    issue("doomed")
    expires = issue("brief", "--valid-for", "1s")
    with Site(cluster) as site:
        address = site.add_sidecar("a").address
        with Caller(cluster, address, scratch / "doomed") as standing:
            assert not standing.failure("Audit/Read")
            cluster.ark("credential", "revoke", "doomed", "--yes")
            wait_until(lambda: "has been revoked" in standing.failure("Audit/Read"), "the refusal")
        wait_until(lambda: time.time() > expires + 1, "the expiry")
        for name, saying in {"doomed": "has been revoked", "brief": "UNAVAILABLE"}.items():
            with Caller(cluster, address, scratch / name) as caller:
                assert saying in caller.failure("Audit/Read")


def test_no_listener_is_open_to_strangers_off_loopback(tmp_path):
    network = Network()
    try:
        host = network.add_host("host")
        for flag, saying in {"--listen": "no credentials", "--xds-listen": "on loopback"}.items():
            done = run(*host.command(ARK_SWITCH, "--etcd", f"unix:{tmp_path}/none", "--dir",
                                     tmp_path, flag, f"{host.address}:7410"), check=False)
            assert done.returncode == 1 and saying in done.stderr, done
    finally:
        network.close()
