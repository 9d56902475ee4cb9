"""The block driver, in the installed QEMU's own programs."""

import json
import re
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from guest import BARE, Machine
from harness import KIB, MIB, PATIENCE, assert_same_bytes, run, wait_until


def qemu_img(cluster, *arguments):
    return cluster.ark("exec", "qemu-img", *arguments).stdout


def data_extents(cluster, volume):
    extents = json.loads(qemu_img(cluster, "map", "--output=json", "-f", "raw", f"ark://{volume}"))
    assert all(each["data"] != each["zero"] for each in extents)
    return [(each["start"], each["length"]) for each in extents if each["data"]]


def drive(volume, extra=""):
    return "-drive", f"file=ark://{volume},format=raw,if=none,id=disk{extra}"


def is_held(cluster, volume):
    attempt = cluster.qemu_io(volume, "length", check=False)
    assert attempt.returncode == 0 or re.search("in use|writer|writing", attempt.stderr), attempt
    return attempt.returncode != 0


@pytest.fixture
def past(shared):
    """A volume, and a moment at which its second MiB held ones, which have since been replaced."""
    name = shared.create("4M")
    shared.qemu_io(name, "write -P 1 1M 1M")
    moment = time.time()
    shared.qemu_io(name, "write -P 2 0 3M")
    shared.ark("sync", name)
    return name, moment


def test_every_kind_of_write_changes_exactly_its_bytes(shared):
    name = shared.create("16M")
    shared.qemu_io(
        name, "write -P 1 512 9M", "write -f -P 2 1536 512", "writev -P 3 8k 512 1k 2560",
        "write -P 4 20001 7", "write -z 32256 1k", "write -z -u -n 1M 1049088",
        "discard 3146240 8k", "aio_write -P 5 12M 4k", "aio_write -P 6 12M 512", "flush",
    )
    model = bytearray(16 * MIB)
    for fill, offset, length in [
        (1, 512, 9 * MIB), (2, 1536, 512), (3, 8 * KIB, 4 * KIB), (4, 20001, 7), (0, 32256, KIB),
        (0, MIB, 1049088), (0, 3146240, 8 * KIB), (5, 12 * MIB, 4 * KIB), (6, 12 * MIB, 512),
    ]:
        model[offset:offset + length] = bytes([fill]) * length
    assert_same_bytes(shared.read(name), model)


def test_block_status_shows_zeroes_and_discards_as_holes(shared):
    name = shared.create("8M")
    shared.qemu_io(name, "write 1M 4M", "write -z 2M 64k", "discard 3M 1M")
    expected = [(MIB, MIB), (2 * MIB + 64 * KIB, 960 * KIB), (4 * MIB, MIB)]
    assert data_extents(shared, name) == expected
    info = json.loads(qemu_img(shared, "info", "--output=json", f"ark://{name}"))
    assert (info["filename"], info["virtual-size"]) == (f"ark://{name}", 8 * MIB)
    assert info["actual-size"] == sum(length for _, length in expected)


def test_shrinking_and_growing_again_shows_zeros(shared):
    name = shared.create("2M")
    shared.qemu_io(name, "write -P 7 0 2M", "truncate 1536")
    qemu_img(shared, "resize", "-f", "raw", f"ark://{name}", "3M")
    assert_same_bytes(shared.read(name), b"\7" * 1536 + bytes(3 * MIB - 1536))
    shared.fails("exec", "qemu-img", "resize", "-f", "raw", "--preallocation=full",
                 f"ark://{name}", "4M", saying="thin")


def test_qemu_img_creates_volumes_but_never_replaces_one(shared, scratch, rng):
    name, contents = shared.new_name(), rng.randbytes(MIB) + bytes(4 * MIB) + rng.randbytes(512)
    (scratch / "image").write_bytes(contents)
    qemu_img(shared, "convert", "-O", "raw", scratch / "image", f"ark://{name}")
    shared.fails("exec", "qemu-img", "create", f"ark://{name}", "1M", saying="exists")
    assert_same_bytes(shared.read(name), contents)
    assert data_extents(shared, name) == [(0, MIB), (5 * MIB, 512)]

    (scratch / "image").write_bytes(bytes(len(contents)))
    qemu_img(shared, "convert", "-n", "-O", "raw", scratch / "image", f"ark://{name}")
    assert_same_bytes(shared.read(name), bytes(len(contents)))

    qemu_img(shared, "create", "-f", "raw", f"ark://{name}-empty", "1T")
    assert shared.json("info", f"{name}-empty")["size"] == 1 << 40


@pytest.mark.parametrize("arguments, saying", [
    (["info", "ark://absent"], "absent"),
    (["info", "ark://"], "names no Ark volume"),
    (["info", "ark:disk"], "names no Ark volume"),
    (["info", "ark://a/b"], "a/b"),
    (["info", "ark://absent@25:61:00"], "25:61:00"),
    (["info", "--image-opts", "driver=ark"], "name the Ark volume"),
    (["info", "--image-opts", "driver=ark,volume=a,stall-limit=soon"], "stall-limit"),
    (["info", "--image-opts", "driver=ark,volume=a,dir=/nonexistent"], "ark up"),
    (["create", "ark://odd", "1000"], "512"),
    (["create", "ark://a@b", "1M"], "a@b"),
    (["create", "-f", "qcow2", "ark://layered", "1M"], "raw"),
])
def test_mistakes_are_refused_with_their_cause(shared, arguments, saying):
    shared.fails("exec", "qemu-img", *arguments, saying=saying)


def test_qemu_img_reads_a_point_whose_name_has_colons_and_spaces(shared, past, scratch):
    name, moment = past
    point = f"{name}@{datetime.fromtimestamp(moment):%Y-%m-%d %H:%M:%S.%f}"
    then = bytes(MIB) + b"\1" * MIB + bytes(2 * MIB)
    assert_same_bytes(shared.read(point), then)
    assert data_extents(shared, point) == [(MIB, MIB)]
    assert "4 MiB" in qemu_img(shared, "info", f"ark://{point}")
    (scratch / "then").write_bytes(then)
    qemu_img(shared, "compare", f"ark://{point}", scratch / "then")
    shared.qemu_io(point, "read -P 1 1M 1M")


def test_point_is_never_writable(shared, past):
    point = "{}@{:.6f}".format(*past)
    shared.fails("exec", "qemu-io", "-f", "raw", f"ark://{point}", "-c", "write 0 512",
                 saying="point in history.*read-only")
    shared.fails("exec", "qemu-io", "-r", "-f", "raw", f"ark://{point}", "-c", "reopen -w",
                 saying="point in history")
    # -drive has auto-read-only on.
    machine = Machine(shared, *drive(point))
    assert [node["ro"] for node in machine.qmp("query-named-block-nodes")
            if node["drv"] == "ark"] == [True]
    machine.quit()


def test_qcow2_overlay_reads_a_point_and_commits_to_a_volume(shared, past, scratch):
    name, moment = past
    overlay = scratch / "overlay.qcow2"
    qemu_img(shared, "create", "-f", "qcow2", "-F", "raw", "-b", f"ark://{name}@{moment:.6f}",
             overlay)
    shared.ark("exec", "qemu-io", overlay, "-c", "write -P 9 1M 512", "-c", "read -P 1 1025k 1023k")
    qemu_img(shared, "rebase", "-u", "-F", "raw", "-b", f"ark://{name}", overlay)
    qemu_img(shared, "commit", overlay)
    shared.qemu_io(name, "read -P 2 0 1M", "read -P 9 1M 512", "read -P 1 1025k 63k")


def test_json_name_reaches_the_cluster_that_it_names(shared):
    name = shared.create("1M")
    options = {"driver": "raw", "file": {"driver": "ark", "volume": name, "dir": str(shared.dir)}}
    info = shared.ark("exec", "env", "ARK_DIR=/nonexistent", "qemu-img", "info", "--output=json",
                      f"json:{json.dumps(options)}")
    assert json.loads(json.loads(info.stdout)["filename"].removeprefix("json:")) == options


def test_only_a_writable_node_is_the_writer(shared):
    name = shared.create("1M")
    disk = shared.open(name, "-r")
    shared.qemu_io(name, "write -P 1 0 4k")
    disk("read -P 1 0 4k")
    disk("reopen -w")
    assert is_held(shared, name)
    disk("write -P 2 0 4k")
    shared.qemu_io(name, "read -P 2 0 4k", read_only=True)
    disk("reopen -r")
    with shared.open(name):
        assert name in disk("reopen -w", check=False)
    disk("read -P 2 0 4k")


def test_second_writer_is_refused_until_the_first_is_killed(shared):
    name = shared.create("1M")
    with shared.open(name) as first:
        first("write -P 1 0 4k")
        assert is_held(shared, name)
        first("write -P 2 4k 4k")
        first.process.kill()
        first.process.wait()
    shared.qemu_io(name, "read -P 1 0 4k", "read -P 2 4k 4k", "write -P 3 0 4k")


def test_no_exit_short_of_a_crash_leaves_a_gap(shared, scratch):
    name = shared.create("8M")
    shared.qemu_io(name, "write -P 1 0 1M")
    qemu_img(shared, "bench", "-w", "-c", "100", "-f", "raw", f"ark://{name}")

    machine = Machine(shared, *drive(name))
    machine.io("disk", "write -P 2 1M 1M")
    machine.quit()
    # This QEMU calls exit() with the disk open.
    shared.fails("exec", *BARE, *drive(name), "-device", "absent", saying="absent")

    server = shared.spawn("exec", "qemu-nbd", "-t", "-f", "raw", "-k", scratch / "nbd",
                          f"--pid-file={scratch}/pid", f"ark://{name}")
    wait_until((scratch / "pid").exists, "qemu-nbd")
    run("qemu-io", "-f", "raw", f"nbd+unix://?socket={scratch}/nbd", "-c", "write -P 3 2M 1M")
    server.terminate()
    assert server.wait(PATIENCE) == 0

    shared.ark("sync", name)
    assert shared.json("timeline", name)["gaps"] == []
    assert_same_bytes(shared.read(f"{name}@latest"), shared.read(name))


def test_full_pool_is_enospc_and_discarding_cures_it(make_cluster):
    cluster = make_cluster()
    cluster.up("--device-size", "64M")
    name = cluster.new_name()
    cluster.ark("create", name, "1G")
    disk = cluster.open(name)
    assert "write failed: No space left on device" in disk("write -P 1 0 80M", check=False)
    disk("read -P 1 0 1M")
    disk("discard 0 1G")
    wait_until(lambda: "wrote" in disk("write -P 2 512M 1M", check=False), "free space")


def test_absent_servers_hang_neither_the_monitor_nor_a_disk_with_a_stall_limit(cluster):
    name = cluster.create("1M")
    machine = Machine(cluster, *drive(name, ",read-only=on,file.stall-limit=1"))
    cluster.freeze("chunk")
    assert "actual-size" not in machine.qmp("query-block")[0]["inserted"]["image"]
    machine.io("disk", "read 0 512")
    cluster.thaw("chunk")
    machine.io("disk", "read -P 0 0 1k")
    output = machine.quit()
    assert "read failed: Input/output error" in output and "read 1024/1024" in output


def test_other_release_of_qemu_is_refused_and_still_runs(shared, scratch):
    release = run("qemu-img", "--version").stdout.split()[2].encode()
    other = scratch / "qemu-img"
    program = Path(shutil.copy(shutil.which("qemu-img"), other))
    program.write_bytes(program.read_bytes().replace(release + b" (", b"9" + release[1:] + b" ("))
    shared.fails("exec", other, "info", f"ark://{shared.create()}",
                 saying=f"(?s)built for Debian's QEMU {release.decode()}.*Unknown protocol")
    shared.ark("exec", other, "create", scratch / "plain", "1M")


def test_preload_does_nothing_in_other_programs(shared):
    done = shared.ark("exec", "env", "LD_BIND_NOW=1", "cat", "/proc/self/maps")
    assert "ark-qemu.so" in done.stdout and "ark-qemu-driver.so" not in done.stdout
    assert done.stderr == ""


def test_qemu_img_snapshots_are_ark_snapshots(shared):
    name = shared.create("1M")
    shared.qemu_io(name, "write -P 1 0 4k")
    qemu_img(shared, "snapshot", "-c", "first", f"ark://{name}")
    shared.qemu_io(name, "write -P 2 0 4k")
    shared.ark("snapshot", "create", f"{name}@second")
    listing = qemu_img(shared, "snapshot", "-l", f"ark://{name}")
    assert [line.split()[1] for line in listing.splitlines()[2:]] == ["first", "second"]
    shared.qemu_io(f"{name}@first", "read -P 1 0 4k")
    for option, snapshot, saying in [("-c", "first", "already"), ("-c", "1st", "letter"),
                                     ("-a", "first", "ark revert"), ("-d", "absent", "not found")]:
        shared.fails("exec", "qemu-img", "snapshot", option, snapshot, f"ark://{name}",
                     saying=saying)
    qemu_img(shared, "snapshot", "-d", "first", f"ark://{name}")
    assert [each["name"] for each in shared.json("snapshot", "ls", name)] == ["second"]


def test_only_exports_of_the_gateway_are_dispatched_to_the_driver(shared, scratch):
    name = shared.create("1M")
    # Another server, with the same names.
    (scratch / "plain").write_bytes(b"\5" * 4096)
    shared.spawn("exec", "qemu-nbd", "-t", "-f", "raw", "-k", scratch / "nbd.sock", "-x",
                 f"ark/{name}", f"--pid-file={scratch}/pid", scratch / "plain")
    wait_until((scratch / "pid").exists, "qemu-nbd")
    machine = Machine(shared)
    for node, folder in ("ours", shared.dir), ("theirs", scratch):
        machine.qmp("blockdev-add", driver="nbd", node_name=node, export=f"ark/{name}",
                    server={"type": "unix", "path": f"{folder}/nbd.sock"})
    nodes = {node["node-name"]: node for node in machine.qmp("query-named-block-nodes")}
    assert (nodes["ours"]["drv"], nodes["theirs"]["drv"]) == ("ark", "nbd")
    assert nodes["ours"]["file"] == f"nbd+unix:///ark/{name}?socket={shared.dir}/nbd.sock"
    machine.io("ours", "write -P 1 0 4k")
    machine.io("theirs", "read -P 5 0 4k")
    machine.qmp("blockdev-del", node_name="ours")
    shared.qemu_io(name, "read -P 1 0 4k")
    assert "fail" not in machine.quit()
