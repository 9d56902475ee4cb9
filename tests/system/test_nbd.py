"""The NBD gateway, with clients that know nothing of Ark."""

import json
import subprocess
import time
from types import SimpleNamespace
from urllib.parse import quote

import pytest

from harness import KIB, MIB, PATIENCE, QemuIo, assert_same_bytes, run, wait_until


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
    """A qemu-io without the driver."""

    def __init__(self, cluster, name):
        self.process = subprocess.Popen(
            ["qemu-io", "-f", "raw", uri(cluster, name)], bufsize=0,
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


def test_killed_gateway_loses_nothing_and_up_restarts_it(cluster):
    name = cluster.create("1M")
    with Client(cluster, name) as client:
        client("write -P 1 0 4k")
        cluster.kill("nbd")
        assert cluster.status()["health"] == "degraded"
        assert cluster.up()["started"] == ["nbd"]
        wait_until(lambda: "wrote" in client("write -P 2 4k 4k", check=False), "a reconnection")
    nbd_io(cluster, name, "read -P 1 0 4k", "read -P 2 4k 4k")


@pytest.mark.long
def test_gateway_serves_a_deep_folder_and_ends_with_a_client_attached(make_cluster, scratch):
    cluster = make_cluster("deep" * 30)
    cluster.up()
    name = cluster.create("1M")
    (scratch / "short").symlink_to(cluster.dir)
    with Client(SimpleNamespace(dir=scratch / "short"), name) as client:
        client("write -P 1 0 4k")
        cluster.ark("down")
    cluster.up()
    cluster.ark("sync", name)
    cluster.qemu_io(f"{name}@latest", "read -P 1 0 4k")
    assert cluster.json("timeline", name)["gaps"] == []
