"""The volume commands, and what they make of bad input."""

import contextlib
import os
import pty
import socket
import time
from datetime import datetime, timedelta, timezone

import pytest

from harness import GIB, MIB, PATIENCE, TIB, listeners, wait_until
from wire import Connection, frame, ticket_for


@pytest.mark.parametrize(
    "size, exact",
    [("512", 512), ("1.5 gib", 3 * GIB // 2), ("64T", 64 * TIB), (64 * TIB - 512, 64 * TIB - 512)],
)
def test_sizes_are_kept_exactly_and_the_last_sector_works(shared, size, exact):
    volume = shared.create(size)
    info = shared.json("info", volume)
    assert (info["size"], info["allocated"], info["restore_progress"]) == (exact, 0, None)
    assert [each["size"] for each in shared.json("ls") if each["name"] == volume] == [exact]
    shared.qemu_io(volume, f"write -P 9 {exact - 512} 512", f"read -P 9 {exact - 512} 512")
    shared.qemu_io(f"{volume}@latest", f"read -P 9 {exact - 512} 512")


def test_info_follows_writes_and_discards(shared):
    volume = shared.create()
    shared.qemu_io(volume, "write 0 8M", "discard 1M 2M")
    shared.ark("sync", volume)
    info = shared.json("info", volume)
    assert (info["allocated"], info["protection"]) == (6 * MIB, "current")
    assert info["lag_seconds"] >= 0


def test_info_and_sync_admit_it_when_no_store_takes_the_writes(cluster):
    volume = cluster.create()
    with cluster.open(volume) as disk:
        cluster.kill("store")
        disk("write -P 3 0 1M")
        cluster.fails("sync", volume, "--timeout", "0.5", saying=volume)
        wait_until(lambda: cluster.json("info", volume)["protection"] == "stalled", "a stall")
        cluster.up()
        cluster.ark("sync", volume)
        cluster.qemu_io(f"{volume}@latest", "read -P 3 0 1M")
    cluster.kill("agent")
    info = cluster.json("info", volume)
    assert (info["allocated"], info["protection"]) == (MIB, "stalled")
    assert info["lag_seconds"] > 0


def test_shrinking_needs_consent_and_what_was_cut_off_stays_gone(shared):
    volume = shared.create("8M")
    shared.qemu_io(volume, "write -P 5 0 8M")
    before = time.time()
    shared.fails("resize", volume, "1049088", saying="destroys.*--yes")
    shared.ark("resize", volume, "1049088", "--yes")
    shared.ark("resize", volume, "16M")
    for name in (volume, f"{volume}@latest"):
        assert shared.read(name) == b"\5" * 1049088 + bytes(16 * MIB - 1049088)
    assert shared.read(f"{volume}@{before}") == b"\5" * 8 * MIB


def test_a_volume_in_use_is_neither_resized_nor_removed_nor_written_twice(shared):
    volume = shared.create()
    with shared.open(volume) as disk:
        shared.fails("resize", volume, "1G", saying=f"{volume}.*blockresize")
        shared.fails("rm", volume, "--yes", saying=f"{volume}.*in use")
        assert shared.qemu_io(volume, "write 0 4k", check=False).returncode == 1
        disk("write 0 4k")
    shared.ark("rm", volume, "--yes")


@pytest.mark.parametrize("answer, status", [("y\n", 0), ("n\n", 1), ("\n", 1)])
def test_rm_asks_on_a_terminal(shared, answer, status):
    volume = shared.create()
    ours, theirs = pty.openpty()
    os.write(ours, answer.encode())
    done = shared.ark("rm", volume, stdin=theirs, check=False)
    os.close(ours)
    os.close(theirs)
    assert done.returncode == status and "[y/N]" in done.stderr
    assert (volume in [each["name"] for each in shared.json("ls")]) == bool(status)


def test_rm_frees_the_name_and_the_space_but_keeps_the_history(cluster):
    volume = cluster.create()
    cluster.qemu_io(volume, "write -P 5 0 32M")
    before = time.time()
    cluster.ark("wait")
    used = wait_until(lambda: (used := cluster.status()["used"]) >= 96 * MIB and used, "a report")
    cluster.fails("rm", volume, saying="--yes")
    cluster.ark("rm", volume, "--yes")
    cluster.fails("info", volume, saying=volume)
    cluster.qemu_io(f"{volume}@latest", "read -P 5 0 32M")
    wait_until(lambda: cluster.status()["used"] <= used - 64 * MIB, "the space to come back")
    cluster.ark("create", volume, "64M")
    cluster.qemu_io(volume, "read -P 0 0 32M")
    cluster.ark("restore", f"{volume}@{before}", f"{volume}-back")
    cluster.qemu_io(f"{volume}-back", "read -P 5 0 32M")


def test_every_spelling_of_a_time_finds_the_same_point_and_is_printed(shared):
    volume = shared.create("1M")
    shared.qemu_io(volume, "write -P 1 0 4k")
    between = datetime.now(timezone(timedelta(hours=9)))
    shared.qemu_io(volume, "write -P 2 0 4k")
    # A rule rather than a zone file's name.
    tokyo = {**shared.env, "TZ": "JST-9"}
    for when in (f"{between.timestamp():.6f}", between.isoformat(), f"{between:%F %T.%f}"):
        name = shared.new_name()
        answer = shared.json("restore", f"{volume}@{when}", name, "--wait", env=tokyo)
        assert answer["at"] == between.timestamp()
        assert answer["point"].startswith(f"{volume}@{between:%FT%T}")
        shared.qemu_io(name, "read -P 1 0 4k")
        shared.qemu_io(f"{volume}@{when}", "read -P 1 0 4k", env=tokyo)
    shared.qemu_io(f"{volume}@-0s", "read -P 2 0 4k")


def test_both_ends_of_the_timeline_are_restorable_and_times_beyond_them_are_not(shared, scratch):
    volume = shared.create("1M")
    shared.qemu_io(volume, "write -P 1 0 4k")
    asked = time.time()
    timeline = shared.json("timeline", volume)
    [span] = timeline["ranges"]
    assert timeline["gaps"] == [] and span["to"] >= asked
    shared.qemu_io(f"{volume}@{span['from']}", "read -P 0 0 4k")
    shared.qemu_io(f"{volume}@{span['to']}", "read -P 1 0 4k")
    assert "restorable" in shared.ark("timeline", volume).stdout
    for when in (span["from"] - 1, span["to"] + 3600, "no-such-snapshot"):
        shared.fails("restore", f"{volume}@{when}", "never", saying=volume)
        shared.fails("export", f"{volume}@{when}", scratch / "never", saying=volume)
    shared.fails("info", "never", saying="never")
    assert not list(scratch.iterdir())


def test_an_unknown_or_taken_name_is_an_error_that_names_it(shared, scratch):
    for command in (
        "info ghost",
        "rm ghost --yes",
        "resize ghost 1G",
        "sync ghost",
        "timeline ghost",
        "restore ghost@latest new",
        f"export ghost@latest {scratch}/x",
        f"export ghost {scratch}/x",
    ):
        shared.fails(*command.split(), saying="ghost")
    volume = shared.create()
    shared.fails("create", volume, "1G", saying=f"{volume}.*exists")
    shared.fails("restore", f"{volume}@latest", volume, saying=f"{volume}.*exists")


@pytest.mark.parametrize(
    "command, saying",
    [
        ("frobnicate", "unknown command"),
        ("create a", "SIZE"),
        ("create a 1000", "multiple of 512"),
        ("create a 65T", "64 TiB"),
        ("create a lots", "invalid size 'lots'"),
        ("create a 0", "at least"),
        ("create a/b 1G", "invalid volume name"),
        (f"create {'a' * 129} 1G", "128"),
        ("restore a@25:00:00 b", "invalid time"),
        ("restore a b", "a@latest"),
        ("restore a@latest b --bwlimit fast", "invalid rate"),
        ("export a@latest f --format vmdk", "raw or qcow2"),
        ("sync a --timeout soon", "invalid duration"),
        ("up --chunk-servers 1000", "--chunk-servers"),
        ("up --device-size 1K", "too small"),
    ],
)
def test_wrong_usage_exits_with_2_and_touches_nothing(make_cluster, command, saying):
    cluster = make_cluster()
    assert cluster.fails(*command.split(), saying=saying, status=2).stdout == ""
    assert not cluster.dir.exists()


def test_without_a_cluster_every_command_says_how_to_start_one(make_cluster, scratch):
    cluster = make_cluster()
    (scratch / "disk.raw").write_bytes(bytes(512))
    for command in (
        "status",
        "wait",
        "ls",
        "create a 1G",
        "info a",
        "rm a --yes",
        "resize a 1G",
        "sync a",
        "timeline a",
        "restore a@latest b",
        "export a@latest x",
        "import disk.raw a",
    ):
        cluster.fails(*command.split(), saying="ark up", cwd=scratch)


def bad_frames():
    hello, read, write, most = 1, 8, 10, 0xFFFFFFFF
    return [
        frame(hello),
        frame(hello, bytes(24)),
        frame(hello, bytes(24))[:50],
        frame(hello, version=99),
        frame(hello, lengths=(most, 0)),
        frame(write, lengths=(0, most)),
        frame(write, lengths=(0, MIB)),
        frame(read, offset=2**64 - 512, length=most),
        frame(255),
        b"ARKA\x01\x00\x01\x00" + b"\xff" * 64,
        b"ARKA" + b"\xff" * 64,
    ]


def test_malformed_and_oversized_frames_harm_no_daemon(cluster, rng):
    volume = cluster.create()
    daemons = cluster.daemons()
    doors = [(socket.AF_INET, address) for each in daemons for address in listeners(each["pid"])]
    doors.append((socket.AF_UNIX, str(cluster.dir / "agent.sock")))
    grpc = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
    messages = [
        b"",
        b"\0",
        bytes(4096),
        b"\xff" * 100_000,
        rng.randbytes(100_000),
        grpc + b"\xff" * 4096,
        b"GET / HTTP/1.1\r\n\r\n",
        *bad_frames(),
    ]
    with cluster.open(volume) as disk:
        disk("write -P 1 0 4M")
        stalled = []
        for family, address in doors:
            for message in messages:
                door = socket.socket(family)
                door.settimeout(PATIENCE)
                door.connect(address)
                with contextlib.suppress(ConnectionError):
                    door.sendall(message)
                # Left open: half a frame must not hold up anyone else.
                stalled.append(door)
        # The same from a guest, which gets past the handshake.
        for address in cluster.data_listeners("chunk-1"):
            for message in messages:
                stalled.append(Connection(address, ticket_for(cluster)).socket)
                with contextlib.suppress(ConnectionError):
                    stalled[-1].sendall(message)
        disk("write -P 2 4M 4M")
    for name in (volume, f"{volume}@latest"):
        cluster.qemu_io(name, "read -P 1 0 4M", "read -P 2 4M 4M")
    for door in stalled:
        door.close()
    assert [each["pid"] for each in cluster.daemons()] == [each["pid"] for each in daemons]
    cluster.ark("wait")
