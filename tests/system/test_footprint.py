"""What an IO, a volume and a chunk server cost in allocations, locks, descriptors and memory."""

import json
import os
import re
import resource
import time
from pathlib import Path

import pytest

from guest import BARE, Machine
from harness import KIB, MIB, assert_same_bytes, wait_until
from probes import PROGRAMS, Program, counting, create_volumes, status_of, threads_of


@pytest.mark.parametrize("transmit_threads", [0, 2])
def test_steady_io_takes_no_allocation_and_no_lock(make_cluster, scratch, transmit_threads):
    cluster = make_cluster()
    counts = counting(cluster, scratch)
    cluster.up("--device-size", "128M", "--prefill")
    name, blocks = cluster.create("16M"), 4096
    servers = [each["pid"] for each in cluster.daemons("chunk")]
    with Program(cluster, PROGRAMS / "load", name, transmit_threads) as load:
        # Each server is the primary of some of these shards, and a replica of the others.
        watched = {pid: threads_of(pid, "ark-serve") for pid in servers}
        watched[load.pid] = threads_of(load.pid)
        assert len(watched[load.pid]) == 1 + transmit_threads
        load("write", 64, 2 * blocks, 0, blocks)
        load("read", 64, blocks, 0, blocks)
        for kind, depth, requests in [
            ("write", 1, 1500), ("read", 1, 3000), ("write", 32, 12000), ("read", 32, 12000),
        ]:
            began, before = time.monotonic(), {pid: counts(pid, watched[pid]) for pid in watched}
            assert all(each["allocations"] > 0 for each in before.values())
            load(kind, depth, requests, 0, blocks)
            for pid, threads in watched.items():
                spent = counts(pid, threads) - before[pid]
                seconds = time.monotonic() - began
                print(kind, depth, "libark" if pid == load.pid else "server", spent, seconds)
                # A pool still grows when requests bunch up more than before, and a server reports
                # to the manager by the clock.
                allowed = 50 + requests / 200 + (0 if pid == load.pid else 150 * seconds)
                assert spent["allocations"] < allowed and spent["locks"] < allowed
    # The tee was on throughout.
    cluster.ark("sync", name)
    assert cluster.json("timeline", name)["gaps"] == []
    assert_same_bytes(cluster.read(f"{name}@latest"), cluster.read(name))


def test_threads_that_submit_but_never_complete_do_not_allocate_either(make_cluster, scratch):
    cluster = make_cluster()
    counts = counting(cluster, scratch)
    cluster.up("--device-size", "64M")
    with Program(cluster, PROGRAMS / "queues", 0, cluster.create("8M")) as queues:
        queues()
        threads = threads_of(queues.pid, "queue")
        before = counts(queues.pid, threads)
        for _ in range(5):
            queues()
        spent = counts(queues.pid, threads) - before
    print(spent)
    # For at least 2,000 requests, of sizes that the pool may not have seen yet.
    assert len(threads) == 4 and before["allocations"] > 0 and spent["allocations"] < 500


def test_64_tib_cost_what_1_gib_does(make_cluster, scratch):
    cluster = make_cluster()
    counts = counting(cluster, scratch)
    cluster.up("--device-size", "64M")
    daemons = [each["pid"] for each in cluster.daemons() if each["role"] not in ("etcd", "nbd")]

    def bytes_allocated(pids):
        return sum(counts(pid, threads_of(pid))["bytes"] for pid in pids)

    spent = {}
    # The first one pays for what all share.
    for size, blocks in ("2G", 1 << 19), ("1G", 1 << 18), ("64T", 1 << 34):
        before = bytes_allocated(daemons)
        name = cluster.create(size)
        with Program(cluster, PROGRAMS / "load", name, 0) as load:
            load("write", 1, 1, blocks - 1, 1)
            mapped = int(status_of(load.pid)["VmSize"].split()[0]) * KIB
            spent[size] = bytes_allocated([load.pid]), mapped, bytes_allocated(daemons) - before
    print(spent)
    # One bit for each shard would be 8 MiB.
    for small, large, slack in zip(spent["1G"], spent["64T"], (MIB, MIB, 6 * MIB)):
        assert large < small + slack


def test_200_disks_share_connections_and_fit_1024_descriptors(cluster):
    names = create_volumes(cluster, 200, 4 * MIB)
    drives = [f"file=ark://{name},format=raw,if=none,id={name},node-name=n{name}" for name in names]
    machine = Machine(cluster, "-object", "iothread,id=io",
                      *(word for drive in drives for word in ("-drive", drive)),
                      program=["prlimit", "--nofile=1024", *BARE])
    pid = machine.process.pid
    assert resource.prlimit(pid, resource.RLIMIT_NOFILE) == (1024, 1024)
    for name in names[::3]:
        machine.qmp("x-blockdev-set-iothread", node_name=f"n{name}", iothread="io", force=True)
    for number, name in enumerate(names):
        for shard in range(4):
            machine.io(name, f"write -q -P {number + 1} {shard}M 4k")
    # The others on its connections go on when a disk leaves.
    assert not machine.qmp("human-monitor-command", command_line=f"drive_del {names[1]}")
    cluster.qemu_io(names[1], "read -P 2 3M 4k", "write 0 4k")
    for number, name in list(enumerate(names))[2:]:
        machine.io(name, f"read -q -P {number + 1} 3M 4k")

    descriptors = {os.readlink(each) for each in Path(f"/proc/{pid}/fd").iterdir()}
    table = Path(f"/proc/{pid}/net/tcp").read_text().splitlines()[1:]
    connections = sum(f"socket:[{row.split()[9]}]" in descriptors for row in table)
    count = len(os.listdir(f"/proc/{pid}/fd"))
    print(connections, "connections,", count, "descriptors")
    assert 3 <= connections <= 8 * 3 and count < 512
    assert machine.quit() == ""
    cluster.ark("sync", names[-1])
    cluster.qemu_io(f"{names[-1]}@latest", "read -P 200 3M 4k")


def fio(cluster, volume, *options, **how):
    return cluster.ark("exec", "fio", "--output-format=json", "--name=job", "--ioengine=ark",
                       f"--volume={volume}", "--verify_state_save=0", "--thread", *options, **how)


def assert_inside(cluster, limit):
    for server in cluster.daemons("chunk"):
        peak = int(status_of(server["pid"])["VmHWM"].split()[0]) * KIB
        print(server["name"], "peaked at", peak / MIB, "MiB")
        assert peak <= limit


def test_a_crowd_of_large_requests_waits_rather_than_exceed_the_memory_limit(make_cluster):
    cluster = make_cluster()
    cluster.up("--device-size", "384M", "--stores", "0", "--chunk-memory", "57M")
    for number in range(12):
        cluster.ark("create", f"crowd{number}", "16M")
    # 192 MiB are in flight, first as writes and then as replies.
    fio(cluster, "crowd$jobnum", "--numjobs=12", "--rw=write", "--bs=1M", "--iodepth=16",
        "--verify=crc32c")
    fio(cluster, "crowd0", "--numjobs=12", "--rw=read", "--bs=1M", "--iodepth=16")
    assert_inside(cluster, 57 * MIB)

    # A failure leaves a shard to settle for each small write in flight, and a rejoin copies more.
    with Program(cluster, PROGRAMS / "load", cluster.create("32M"), 0) as load:
        load("write", 32, 8192, 0, 8192)
        cluster.freeze("chunk-2")
        load("write", 256, 1024, 0, 8192)
        cluster.kill("chunk-2")
        cluster.up()
        load("write", 256, 1024, 0, 8192)
    cluster.ark("wait")
    assert cluster.json("scrub", "--wait")["lost"] == 0
    assert_inside(cluster, 57 * MIB)


def test_at_its_memory_limit_a_server_is_full_and_loses_nothing(make_cluster):
    cluster = make_cluster()
    cluster.up("--device-size", "256M", "--stores", "0", "--chunk-memory", "60M")
    name = cluster.create("64G")
    # One block in each shard takes little of the device, and much memory.
    sparse = "--bs=4k", "--rw=write:1020k", "--iodepth=8", "--verify=pattern", "--verify_pattern=%o"
    refused = fio(cluster, name, *sparse, "--do_verify=0", check=False)
    assert re.search("the pool is full.*memory limit", refused.stdout + refused.stderr)
    wait_until(lambda: "memory limit" in str(cluster.status()["problems"]), "the advice")
    held = cluster.json("info", name)["allocated"]
    assert 12 * MIB < held < 32 * MIB
    assert_inside(cluster, 60 * MIB)

    def check_data():
        # The last few raced for the last room.
        shards = held // (4 * KIB) - 8
        done = fio(cluster, name, *sparse, "--rw=read:1020k", f"--io_size={shards * 4}k")
        assert json.loads(done.stdout)["jobs"][0]["read"]["total_ios"] == shards

    cluster.qemu_io(name, "write -P 0 0 4k")
    cluster.kill("chunk")
    cluster.fails("up", "--chunk-memory", "57M", saying="intact, but needs more memory")
    wait_until(lambda: not any(each["pid"] for each in cluster.daemons("chunk")), "the refusals")
    cluster.up("--chunk-memory", "60M")
    check_data()
    assert_inside(cluster, 60 * MIB)

    cluster.ark("rm", "--yes", name)
    cluster.ark("wait")
    cluster.qemu_io(cluster.create(), "write -P 1 0 8M", "read -P 1 0 8M")
