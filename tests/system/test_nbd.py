"""The NBD gateway, with clients that know nothing of Ark."""

import contextlib
import json
import re
import resource
import signal
import subprocess
import time
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from harness import KIB, MIB, PATIENCE, QemuIo, assert_same_bytes, process_state, run, wait_until


def uri(cluster, name):
    return f"nbd+unix:///ark/{quote(name)}?socket={quote(str(cluster.dir))}/nbd.sock"


def info(cluster, name):
    return json.loads(run("nbdinfo", "--json", uri(cluster, name)).stdout)["exports"][0]


def nbd_io(cluster, name, *commands, **options):
    script = [word for command in commands for word in ("-c", command)]
    return run("qemu-io", "-f", "raw", "-d", "unmap", *script, uri(cluster, name), **options)


def paths(cluster, name):
    return [each["path"] for each in cluster.status()["attachments"] if each["volume"] == name]


class Client(QemuIo):
    """A qemu-io without the driver. The gateway takes it for whatever `program` is named."""

    def __init__(self, cluster, name, program="qemu-io"):
        self.process = subprocess.Popen(
            ["qemu-io", "-f", "raw", uri(cluster, name)], executable=program, bufsize=0,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        self.answer()

    def close(self):
        # Its status would tell of the failures that a test has provoked.
        self.process.communicate(timeout=PATIENCE)


def test_exports_are_listed_with_every_feature(shared):
    name = shared.create("3M")
    socket = shared.status()["nbd_socket"]
    listing = json.loads(run("nbdinfo", "--json", "--list", f"nbd+unix://?socket={socket}").stdout)
    export = next(each for each in listing["exports"] if each["export-name"] == f"ark/{name}")
    assert export["export-size"] == 3 * MIB and not export["is_read_only"]
    for feature in "flush", "fua", "trim", "zero", "fast_zero", "multi_conn":
        assert export[f"can_{feature}"], feature


def test_nbdcopy_keeps_bytes_and_holes_over_many_connections(shared, scratch, rng):
    contents = rng.randbytes(9 * MIB) + bytes(6 * MIB) + rng.randbytes(MIB + 512)
    name = shared.create(str(len(contents)))
    (scratch / "in").write_bytes(contents)
    run("nbdcopy", "--connections=4", "--threads=4", "--flush", scratch / "in", uri(shared, name))
    assert_same_bytes(shared.read(name), contents)
    run("nbdcopy", uri(shared, name), scratch / "out")
    assert_same_bytes((scratch / "out").read_bytes(), contents)
    extents = json.loads(run("nbdinfo", "--json", "--map", uri(shared, name)).stdout)
    assert [(each["offset"], each["length"]) for each in extents if each["type"] == 3] == [
        (9 * MIB, 6 * MIB)]


def test_unaligned_writes_trims_and_zeroes_change_exactly_their_bytes(shared):
    name = shared.create("16M")
    nbd_io(shared, name, "write -P 1 0 9M", "write -f -P 2 1001 7", "write -z 5000 1000",
           "discard 64k 64k")
    model = bytearray(b"\1" * 9 * MIB + bytes(7 * MIB))
    model[1001:1008] = b"\2" * 7
    model[5000:6000] = bytes(1000)
    model[64 * KIB:128 * KIB] = bytes(64 * KIB)
    assert_same_bytes(shared.read(name), model)


def test_fio_verifies_what_two_processes_wrote(shared, scratch):
    name = shared.create("8M")
    run("fio", "--name=job", "--ioengine=nbd", f"--uri={uri(shared, name)}", "--rw=randwrite",
        "--bs=4k", "--iodepth=16", "--numjobs=2", "--size=4M", "--offset_increment=4M",
        "--verify=crc32c", cwd=scratch)
    assert shared.json("info", name)["allocated"] == 8 * MIB


def test_points_are_read_only_and_multi_connection_only_when_fixed(shared):
    name = shared.create("1M")
    nbd_io(shared, name, "write -P 1 0 4k")
    moment = time.time()
    nbd_io(shared, name, "write -P 2 0 4k")
    shared.ark("sync", name)
    for when, fill, fixed in (f"{moment:.6f}", 1, True), ("latest", 2, False), ("-1ms", 2, False):
        export = info(shared, f"{name}@{when}")
        assert export["is_read_only"] and export["can_multi_conn"] == fixed
        run("qemu-io", "-r", "-f", "raw", "-c", f"read -P {fill} 0 4k",
            uri(shared, f"{name}@{when}"))
    assert shared.json("timeline", name)["gaps"] == []


@pytest.mark.parametrize("name", ["absent", "a/b", "", "absent@25:61:00"])
def test_bad_export_is_refused_and_logged(shared, name):
    assert run("nbdinfo", uri(shared, name), check=False).returncode != 0
    assert f"ark/{name}: " in (shared.dir / "logs/nbd.log").read_text()


def test_gateway_is_the_writer_from_the_first_write_until_the_writers_leave(shared):
    name = shared.create("1M")
    with Client(shared, name) as reader:
        with Client(shared, name) as writer:
            with shared.open(name) as native:
                native("write -P 1 0 4k")
                assert paths(shared, name) == ["native"]
                assert "not permitted" in writer("write -P 9 0 4k", check=False)
                writer("read -P 1 0 4k")
            writer("write -P 2 0 4k")
            assert paths(shared, name) == ["gateway"]
            assert "in use by nbdkit" in shared.qemu_io(name, "length", check=False).stderr
        wait_until(lambda: not paths(shared, name), "the gateway to let go")
        reader("read -P 2 0 4k")


def test_connection_to_a_removed_volume_never_writes_its_successor(shared):
    name = shared.create("1M")
    with Client(shared, name) as old:
        shared.ark("rm", "--yes", name)
        shared.ark("create", name, "1M")
        with Client(shared, name) as new:
            new("write -P 1 0 4k")
            assert "failed" in old("write -P 2 0 4k", check=False)
            new("read -P 1 0 4k")


def refusals(cluster):
    return [each["summary"] for each in cluster.status()["problems"]
            if each["kind"] == "gateway-refuses"]


def write_again(client, command):
    """What becomes of a write once the client has found the gateway again."""
    wait_until(lambda: "failed" not in client("read 0 512", check=False), "a reconnection")
    return client(command, check=False)


def test_killed_gateway_loses_nothing_and_resumes_its_tenure_again_and_again(cluster):
    name = cluster.create("1M")
    with Client(cluster, name) as client:
        client("write -P 1 0 4k")
        cluster.kill("nbd")
        assert cluster.status()["health"] == "degraded"
        assert cluster.up()["started"] == ["nbd"]
        assert "wrote" in write_again(client, "write -P 2 4k 4k")
        # The next agent fences the dead gateway to catch up, which makes it no other writer.
        cluster.kill("agent")
        cluster.kill("nbd")
        cluster.up()
        cluster.ark("sync", name)
        assert "fenced the dead writer" in (cluster.dir / "logs/agent.log").read_text()
        assert "wrote" in write_again(client, "write -P 3 8k 4k") and not refusals(cluster)
    nbd_io(cluster, name, "read -P 1 0 4k", "read -P 2 4k 4k", "read -P 3 8k 4k")
    wait_until(lambda: not list(cluster.dir.glob("nbd/*")), "the claim to go")


def test_client_from_before_a_restart_cannot_write_after_another_writer(cluster):
    names = native, reverted, shared = [cluster.create("1M") for _ in range(3)]
    with Client(cluster, native) as first, Client(cluster, reverted) as second, \
            Client(cluster, shared) as third:
        clients = first, second, third
        for client in clients:
            client("write -P 1 0 4k")
        cluster.kill("nbd")
        cluster.qemu_io(native, "write -P 2 0 4k")
        cluster.ark("revert", f"{reverted}@latest")
        cluster.up()
        nbd_io(cluster, shared, "write -P 2 0 4k")
        # The refusal outlasts an orderly restart too.
        for _ in range(2):
            for client in clients:
                assert "not permitted" in write_again(client, "write -P 9 0 4k")
            [pid] = cluster.signal(signal.SIGTERM, "nbd")
            wait_until(lambda: not process_state(pid), "the gateway to end")
            cluster.up()
        for name, fill in zip(names, (2, 1, 2)):
            nbd_io(cluster, name, f"read -P {fill} 0 4k")
        assert len(refusals(cluster)) == 3 and cluster.status()["health"] == "ok"
        assert f"ark nbd release {native}" in (cluster.dir / "logs/nbd.log").read_text()

        cluster.fails("nbd", "release", native, saying=f"qemu-io .pid {first.process.pid}.*--yes")
        cluster.fails("nbd", "release", "absent", saying="does not exist")
        assert len(cluster.json("nbd", "release", native, "--yes")["released"]) == 1
        assert "wrote" in write_again(first, "write -P 3 0 4k")
        assert cluster.json("nbd", "release", native)["released"] == []
        assert "not permitted" in write_again(second, "write -P 9 0 4k")
    assert not refusals(cluster)


def test_claim_of_a_possible_tunnel_binds_every_client_until_it_is_released(cluster, scratch):
    name = cluster.create("1M")
    (scratch / "tunnel").symlink_to("/usr/bin/qemu-io")
    with Client(cluster, name, scratch / "tunnel") as tunnel:
        tunnel("write -P 1 0 4k")
        pid = tunnel.process.pid
        started = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[19]
        birth = Path("/proc/sys/kernel/random/boot_id").read_text().strip() + "." + started
        claim = cluster.dir / f"nbd/{name}@{pid}.{birth}"
        golden = f"ark-nbd-claim 1\n[0-9a-f]{{16}}\n{pid}\n{re.escape(birth)}\ntunnel\n"
        assert re.fullmatch(golden, claim.read_text())
        cluster.kill("nbd")
    cluster.up()
    nbd_io(cluster, name, "write -P 2 0 4k")
    # A claim that cannot be understood is refused like one that has been superseded.
    text = claim.read_text()
    claim.write_text(text.replace("claim 1", "claim 2"))
    assert "not permitted" in nbd_io(cluster, name, "write -P 9 0 4k", check=False).stdout
    claim.write_text(text)
    cluster.qemu_io(name, "read -P 2 0 4k", "write -P 3 0 4k")
    assert "not permitted" in nbd_io(cluster, name, "write -P 9 0 4k", check=False).stdout
    assert "every client" in refusals(cluster)[0]
    cluster.ark("nbd", "release", name, "--yes")
    nbd_io(cluster, name, "read -P 3 0 4k", "write -P 4 0 4k")


def test_guest_shares_its_disk_with_no_other_client(shared, scratch):
    name = shared.create("1M")
    (scratch / "qemu-system-x").symlink_to("/usr/bin/qemu-io")
    with Client(shared, name) as other:
        with Client(shared, name, scratch / "qemu-system-x") as guest:
            guest("write -P 1 0 4k")
            assert "not permitted" in other("write -P 9 0 4k", check=False)
            guest("read -P 1 0 4k")
        other("write -P 2 0 4k")


def test_gateway_in_a_deep_folder_ends_by_itself_under_an_idle_client(make_cluster, scratch):
    cluster = make_cluster("deep" * 30)
    cluster.up()
    name = cluster.create("1M")
    (scratch / "short").symlink_to(cluster.dir)
    with Client(SimpleNamespace(dir=scratch / "short"), name) as client:
        client("write -P 1 0 4k")
        [pid] = cluster.signal(signal.SIGTERM, "nbd")
        wait_until(lambda: not process_state(pid), "the gateway to end")
        cluster.ark("down")
        cluster.up()
        assert "wrote" in write_again(client, "write -P 2 4k 4k")
    cluster.ark("sync", name)
    cluster.qemu_io(f"{name}@latest", "read -P 1 0 4k", "read -P 2 4k 4k")
    assert cluster.json("timeline", name)["gaps"] == []


@pytest.mark.long
def test_200_volumes_fit_the_default_descriptor_limit_in_every_daemon(make_cluster):
    cluster = make_cluster(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024)))
    cluster.up()
    names = [cluster.create("1M") for _ in range(200)]
    with contextlib.ExitStack() as clients:
        for name in names:
            clients.enter_context(Client(cluster, name))("write -P 1 0 4k")
        assert len(cluster.status()["attachments"]) == 200
        cluster.ark("sync", names[-1])
        cluster.ark("wait")
    assert "Too many open files" not in cluster.logs(10000)
