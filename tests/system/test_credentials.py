"""Strangers, and expired and revoked credentials, are refused everywhere; the rest rotate under a
writing guest."""

import contextlib
import json
import queue
import re
import shutil
import socket
import subprocess
import sys
import threading
import time

import grpc
import pytest

from callers import Caller, block, body_of, grpc_ports, messages
from harness import BUILD_DIR, PATIENCE, ROOT, run, wait_until
from multihost.site import Node, site_fixture  # noqa: F401
from multihost.writer import Writer

SMALL = "--chunk-servers", "1", "--stores", "1", "--device-size", "64M"
# Every gRPC server has it.
PROBE = "Audit/Read"


def issue(cluster, folder, name, role="read-only", *options):
    made = cluster.json("credential", "issue", name, "--role", role, "--output", folder / name,
                        *options)
    return folder / name, made["expires"]


def outlive(expires):
    wait_until(lambda: time.time() > expires + 1, "the expiry")


def test_every_grpc_port_refuses_strangers_and_the_expired_and_the_revoked(make_cluster, scratch):
    cluster, other = make_cluster(), make_cluster()
    cluster.up(*SMALL)
    other.ark("cluster", "init", "--credentials-only", "--address", "127.0.0.1")
    good, _ = issue(cluster, scratch, "good")
    doomed, _ = issue(cluster, scratch, "doomed")
    ports = grpc_ports(cluster)
    with contextlib.ExitStack() as stack:
        def everywhere(credential=None, **options):
            return [stack.enter_context(Caller(cluster, address, credential, **options))
                    for address in ports.values()]

        brief, expires = issue(cluster, scratch, "brief", "read-only", "--valid-for", "4s")
        expiring, standing = everywhere(brief), everywhere(doomed)
        for caller in expiring:
            assert not caller.failure(PROBE) or time.time() > expires
        assert not any(caller.failure(PROBE) for caller in (*standing, *everywhere(good)))
        for caller in (*everywhere(), *everywhere(plain=True),
                       *everywhere(other.credential("administrator"))):
            assert caller.failure(PROBE).startswith("UNAVAILABLE")

        # Calls that wait for their request.
        silence = queue.Queue()
        streams = [caller.open(PROBE, iter(silence.get, None)) for caller in standing]
        cluster.ark("credential", "revoke", "doomed", "--yes")
        for stream in streams:
            assert isinstance(stream.exception(PATIENCE), grpc.RpcError)
        for _ in streams:
            silence.put(None)
        for caller in (*standing, *everywhere(doomed)):
            assert "has been revoked" in caller.failure(PROBE)

        outlive(expires)
        assert all(re.search("expired|UNAVAILABLE", caller.failure(PROBE)) for caller in expiring)
        assert all(each.failure(PROBE).startswith("UNAVAILABLE") for each in everywhere(brief))
        cluster.fails("ls", saying="'brief' has expired",
                      env=cluster.env | {"ARK_CREDENTIAL": str(brief)})
    assert {each["name"]: each["state"] for each in cluster.json("credential", "ls")}.items() >= {
        "good": "valid", "doomed": "revoked", "brief": "expired"}.items()

    # A daemon remembers, without a manager to ask.
    cluster.ark("down")
    with run_in_background(cluster, BUILD_DIR / "ark-store/ark-store", "--data",
                           cluster.dir / "store-1", "--dir", cluster.dir) as log:
        address = re.search(r"serving \S+ at (\S+),", next(
            line for line in log if "serving" in line))[1]
        with Caller(cluster, address, doomed) as caller:
            assert "has been revoked" in caller.failure(PROBE)
        with Caller(cluster, address, good) as caller:
            assert not caller.failure(PROBE)


@contextlib.contextmanager
def run_in_background(cluster, *command):
    process = cluster.spawn("exec", *command)
    try:
        yield process.stderr
    finally:
        cluster.end_children()


def test_a_client_refuses_a_server_of_another_role(shared, scratch):
    (scratch / "cluster.json").write_text(
        json.dumps({"version": 1, "managers": [grpc_ports(shared)["agent"]]}))
    shared.fails("ls", saying="'agent' answers there, which is no manager", env=shared.env | {
        "ARK_DIR": str(scratch), "ARK_CREDENTIAL": str(shared.credential("administrator"))})


def test_a_token_works_once_and_not_for_long(cluster, make_cluster):
    first, second = make_cluster(), make_cluster()
    join = "node", "join", "--credentials-only", "--token", "-"
    brief = cluster.json("node", "token", "late", "--valid-for", "1s")
    token, withdrawn = cluster.token("first", "hypervisor"), cluster.token("withdrawn")
    first.fails(*join[:-2], "--token=" + token, saying="others can read", status=2)
    first.fails(*join, input=token[:-100], saying="cut short")
    first.fails(*join, input=cluster.credential("storage").read_text(), saying="not a token")
    first.ark(*join, input=token.replace("\n", "\r\n"))
    assert [path.parent.name for path in first.dir.glob("credentials/*/*")] == ["hypervisor"]
    first.ark("ls")
    first.fails("up", saying="did not make")
    second.fails(*join, input=token, saying="has been used")
    cluster.ark("credential", "revoke", "withdrawn", "--yes", "--timeout", 1)
    second.fails(*join, input=withdrawn, saying="revoked")
    outlive(brief["expires"])
    second.fails(*join, input=brief["token"], saying="token has expired")
    assert not (second.dir / "credentials").exists()


def test_keys_rotate_under_a_writing_guest_and_stay_secret(cluster):
    def held():
        files = [cluster.credential(role) for role in ("manager", "storage", "hypervisor")]
        body = messages("access").Body.FromString(body_of(files[1]))
        return [block(each, "PRIVATE KEY") for each in files], [key.secret for key in body.keys]

    cluster.ark("create", "disk", "16M")
    writer = Writer(cluster, "disk", 16)
    writer.write_every_shard()
    writer.start()
    daemons, (keys, [data_key]) = cluster.daemons(), held()
    assert cluster.json("credential", "rotate", "--all", "--timeout", PATIENCE)["behind"] == []
    writer.progress()
    cluster.ark("credential", "rotate", "--data-key", "--timeout", PATIENCE)
    new_keys, new_data_keys = held()
    assert not set(keys) & set(new_keys)
    assert len(new_data_keys) == 1 and data_key != new_data_keys[0]
    for setting in ("on", "off"):
        assert cluster.json("pool", "set", "default", "--encryption", setting)
        assert cluster.json("pool", "ls")[0]["encryption"] == setting
        writer.progress()
    writer.stop()
    cluster.ark("sync", "disk")
    assert cluster.read("disk@latest") == writer.image()
    assert cluster.json("timeline", "disk")["gaps"] == []
    assert [each["pid"] for each in cluster.daemons()] == [each["pid"] for each in daemons]

    public = cluster.logs(10**6) + "".join(
        open(f"/proc/{each['pid']}/{name}", encoding="latin-1").read()
        for each in daemons for name in ("cmdline", "environ"))
    for secret in (*(key.split(b"\n")[2].decode() for key in keys + new_keys), data_key.hex()):
        assert secret not in public
    assert {path.stat().st_mode & 0o77 for path in cluster.dir.glob("credentials/*/*")} == {0}


def test_a_point_that_has_left_the_history_is_read_across_a_new_data_key(cluster):
    name = cluster.create("8M")
    cluster.qemu_io(name, "write -P 1 0 2M")
    cluster.ark("snapshot", "create", f"{name}@gone")
    with cluster.open(f"{name}@gone", "-r") as point:
        point("read -P 1 0 1M")
        cluster.ark("snapshot", "rm", f"{name}@gone", "--yes")
        cluster.ark("credential", "rotate", "--data-key", "--timeout", PATIENCE)
        point("read -P 1 1M 1M")


def test_a_node_that_joins_again_holds_up_no_rotation(cluster, make_cluster):
    node = make_cluster()
    node.join(cluster, "node", "--address", "127.0.0.1", roles="hypervisor")
    node.ark("node", "join", "--token", "-",
             input=cluster.token("node", "hypervisor,storage", "--again"))
    cluster.ark("credential", "rotate", "--data-key", "--timeout", PATIENCE / 2)
    assert cluster.json("credential", "rotate", "node", "--timeout", PATIENCE / 2)["behind"] == []


def test_an_expired_credential_does_not_hide_one_that_is_good(cluster, make_cluster, scratch):
    node = make_cluster()
    node.join(cluster, "node", "--credentials-only", roles="administrator,hypervisor")
    brief, expires = issue(cluster, scratch, "brief", "administrator", "--valid-for", "1s")
    shutil.copy(brief, node.credential("administrator"))
    outlive(expires)
    node.ark("ls")
    node.credential("hypervisor").unlink()
    node.fails("ls", saying="'brief' has expired")


def test_a_node_renews_by_itself_and_returns_from_revocation_by_a_new_token(cluster, make_cluster):
    node = make_cluster()
    node.ark("node", "join", "--token", "-", "--address", "127.0.0.1",
             input=cluster.token("node", "hypervisor", "--renew-every", "3s"))
    first = block(node.credential("hypervisor"), "PRIVATE KEY")
    volume = cluster.create("8M")
    wait_until(lambda: block(node.credential("hypervisor"), "PRIVATE KEY") != first, "a renewal")
    node.qemu_io(volume, "write -P 1 0 1M")
    node.ark("sync", volume)
    cluster.ark("credential", "revoke", "node", "--yes")
    node.fails("ls", saying="revoked")
    node.ark("node", "join", "--token", "-", input=cluster.token("node", "hypervisor", "--again"))
    node.ark("down")
    node.ark("up")
    node.qemu_io(volume, "read -P 1 0 1M")


def test_a_node_without_a_disk_holds_up_no_rotation_and_a_revoked_one_loses_none(
        cluster, make_cluster):
    node = make_cluster()
    node.join(cluster, "node", "--address", "127.0.0.1")
    cluster.ark("credential", "rotate", "--data-key", "--timeout", 30)

    device = node.dir / "disk"
    node.ark("device", "add", device, "--size", "64M")
    cluster.ark("wait")
    node.ark("down")
    cluster.fails("credential", "rotate", "--data-key", "--timeout", 1, saying=r"node \(storage\)")
    cluster.ark("credential", "revoke", "node", "--yes", "--timeout", 1)
    with device.open("rb") as file:
        label = file.read(4096)
    refused = run(BUILD_DIR / "chunk-server/daemon/ark-chunk", "--device", device, "--force",
                  "--dir", node.dir, check=False).stderr
    assert "revoked" in refused and "--force" not in refused and "erasing" not in refused
    with device.open("rb") as file:
        assert file.read(4096) == label


def test_up_replaces_credentials_that_are_lost_or_have_expired(make_cluster, scratch):
    cluster = make_cluster()
    cluster.up(*SMALL)
    volume = cluster.create("8M")
    cluster.qemu_io(volume, "write -P 5 0 1M")
    cluster.credential("administrator").write_text("damaged")
    cluster.fails("ls", saying="not an Ark credential")
    cluster.up()
    cluster.ark("down")
    shutil.rmtree(cluster.dir / "credentials")
    cluster.up()
    cluster.ark("down")
    shim, step = scratch / "clock.so", scratch / "step"
    run("cc", "-shared", "-fPIC", "-o", shim, ROOT / "tests/system/stepped_clock.c")
    step.write_bytes((400 * 86400).to_bytes(8, sys.byteorder))
    cluster.env.update(LD_PRELOAD=str(shim), ARK_TEST_CLOCK=str(step))
    cluster.up()
    cluster.qemu_io(volume, "read -P 5 0 1M")


def test_one_holders_silent_calls_starve_no_other(shared, scratch):
    greedy, _ = issue(shared, scratch, "greedy")
    address, release = grpc_ports(shared)["store-1"], threading.Event()
    with contextlib.ExitStack() as stack:
        stack.callback(release.set)
        mute = [stack.enter_context(socket.create_connection(address.split(":"), PATIENCE))
                for _ in range(50)]
        caller = stack.enter_context(Caller(shared, address, greedy))
        calls = [caller.open(PROBE, iter(release.wait, True)) for _ in range(1024)]
        wait_until(lambda: "1024 calls in progress" in caller.failure(PROBE), "the limit")
        shared.ark("audit", "--store", address)
        assert mute and sum(not call.done() for call in calls) >= 1024 - 16
    with Caller(shared, grpc_ports(shared)["agent"], greedy) as caller:
        assert caller.failure(PROBE, bytes(5 << 20))


@pytest.mark.parametrize("program, options", [
    ("manager/ark-manager", ["--etcd", "127.0.0.1:2379", "--listen"]),
    ("manager/ark-manager", ["--etcd", "127.0.0.1:2379", "--metrics-listen"]),
    ("agent/ark-agent", ["--dir", ".", "--data", "agent", "--listen"]),
    ("ark-store/ark-store", ["--data", "store", "--data-listen", "127.0.0.1:0", "--listen"]),
])
def test_without_credentials_nothing_listens_off_loopback(site, program, options):
    host = site.network.add_host("host")
    done = run(*host.command(BUILD_DIR / program, *options, f"{host.address}:0"), cwd=site.folder,
               check=False)
    assert done.returncode == 1 and "ark node join" in done.stderr, done


SCRAPE = """if True:
    import socket, ssl, sys
    address, authority, *own = sys.argv[1:]
    tls = ssl.create_default_context(cafile=authority)
    if own:
        tls.load_cert_chain(*own)
    with tls.wrap_socket(socket.create_connection(address.split(":"), 60),
                         server_hostname="member.ark") as connection:
        connection.sendall(b"GET /metrics HTTP/1.1\\r\\n\\r\\n")
        print(connection.makefile().read())
"""


def test_etcd_and_metrics_ports_admit_only_those_who_belong(site):
    node = site.founder = Node(site, "node")
    address = node.host.address
    try:
        node.ark("cluster", "init", "--credentials-only", "--address", address)
        site.etcd = site.etcd_on([node.host])
        site.etcd[0].start()
        node.ark("cluster", "init", "--address", address, "--etcd", f"{address}:2379")
        node.ark("down")
        node.ark("up", "--metrics-listen", f"{address}:0")
        doomed, _ = issue(node, site.folder, "doomed", "switch")
        brief, expires = issue(node, site.folder, "brief", "switch", "--valid-for", "1s")
        node.ark("node", "token", "guest", "--output", site.folder / "token")
        ports = [f"{host}:{port}" for host, port in node.metrics_addresses().values()]
        assert len(ports) == 3

        def in_etcd(*credentials):
            results = []
            threads = [threading.Thread(target=lambda own=own: results.append(site.etcdctl(
                own, "get", "x", "--command-timeout=2s", check=False).returncode == 0))
                for own in credentials]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
            return results

        def scraped(*own):
            return {"ark_build_info" in run(*node.host.command(
                sys.executable, "-c", SCRAPE, port, node.dir / "credentials/ca.pem", *own),
                check=False).stdout for port in ports}

        wait_until(lambda: in_etcd(doomed) == [True], "etcd to admit a switch")
        assert scraped(doomed) == {True}
        node.ark("credential", "revoke", "doomed", "--yes", "--timeout", 1)
        node.ark("credential", "refresh", site.etcd[0].credential)
        wait_until(lambda: scraped(doomed) == {False}, "the revocation")
        outlive(expires)
        assert not any(in_etcd(None, doomed, brief, site.folder / "token", *map(
            node.credential, ("administrator", "hypervisor", "storage"))))
        assert scraped() == scraped(brief) == scraped(site.folder / "token") == {False}
        assert scraped(node.credential("administrator")) == {True}
        (site.folder / "prometheus.yml").write_text(
            node.ark("metrics", "config").stdout.replace("15s", "1s"))
        with subprocess.Popen(node.host.command(
            "prometheus", f"--config.file={site.folder}/prometheus.yml",
            f"--storage.tsdb.path={site.folder}/tsdb", "--web.listen-address=127.0.0.1:9090",
        ), stderr=subprocess.DEVNULL) as prometheus:
            try:
                wait_until(lambda: time.sleep(0.5) or "holder=" in run(*node.host.command(
                    "promtool", "query", "instant", "http://127.0.0.1:9090",
                    "ark_certificate_expiry_timestamp_seconds"), check=False).stdout, "a scrape")
            finally:
                prometheus.kill()
        wait_until(lambda: in_etcd(node.credential("manager")) == [True], "etcd to admit a manager")
        doctor = json.loads(node.ark("doctor", "--json", check=False).stdout)["checks"]
        assert {each["subject"]: each["verdict"] for each in doctor
                if each["check"] == "credentials"} == {
            "administrator": "ok", "hypervisor": "ok", "manager": "ok", "storage": "ok",
            "brief (switch)": "failed"}
        # No device or store has taken up the first host's storage credential.
        node.ark("credential", "rotate", "--data-key", "--timeout", PATIENCE / 2)
    finally:
        print(node.logs(15))
        node.destroy()
