"""The limits of docs/limits.md that take real daemons to show, and what a new volume can read."""

import contextlib

from harness import KIB, MIB, assert_same_bytes, wait_until
from probes import status_of
from wire import WRITE, Connection, chunk_servers, frame, ticket_for


def test_callers_that_stop_inside_large_writes_take_bounded_memory_and_stall_no_guest(make_cluster):
    cluster = make_cluster()
    cluster.up("--chunk-servers", "1", "--stores", "0", "--device-size", "64M")
    name, pid = cluster.create("16M"), cluster.daemon("chunk-1")["pid"]
    identity, servers = chunk_servers(cluster)
    (server, address), = servers.items()
    ticket = ticket_for(cluster)
    # 400 MiB in all, were each one taken in.
    unfinished = frame(WRITE, lengths=(0, MIB), length=MIB) + bytes(MIB - 512)
    with contextlib.ExitStack() as stack:
        callers = {}
        for _ in range(400):
            connection = stack.enter_context(Connection(address, ticket))
            assert connection.greet(identity, server)[0] == 0
            caller = connection.socket
            caller.setblocking(False)
            callers[caller] = memoryview(unfinished)

        def send_more():
            for caller, rest in callers.items():
                try:
                    callers[caller] = rest[caller.send(rest):] if rest else rest
                except BlockingIOError:
                    pass
                except ConnectionError:
                    callers[caller] = b""
            return not any(callers.values())

        send_more()
        cluster.qemu_io(name, "write -P 1 0 4k", "read -P 1 0 4k")
        wait_until(send_more, "the server to take or drop every caller")
        cluster.qemu_io(name, "write -P 2 0 8M", "read -P 2 0 8M")
    peak = int(status_of(pid)["VmHWM"].split()[0]) * KIB
    print("peaked at", peak / MIB, "MiB")
    assert peak < 140 * MIB
    assert "others were waiting for" in cluster.logs(lines=2000)


def test_a_new_volume_reads_none_of_a_deleted_ones_bytes(make_cluster, rng):
    cluster = make_cluster()
    cluster.up("--chunk-servers", "1", "--stores", "1", "--device-size", "32M")
    size = 32 * MIB
    cluster.ark("create", "disk", size)
    # Over and over, so that every block of the device and every buffer on the way has held it.
    cluster.qemu_io("disk", *(f"write -P 0xdd {n % 20}M 1M" for n in range(100)),
                    *(f"write -P 0xdd {n}k {n % 16 + 1}k" for n in range(200)))
    cluster.ark("sync", "disk")
    cluster.ark("rm", "--yes", "disk")
    cluster.ark("wait")
    assert (cluster.dir / "chunk-1.img").read_bytes().count(b"\xdd" * 4096) > 20 * MIB // 4096

    cluster.ark("create", "disk", size // 2)
    model, commands = bytearray(size), []
    for _ in range(300):
        offset, length = rng.randrange(size // 2 // 512 - 24) * 512, rng.randrange(1, 24) * 512
        fill = rng.choice([0, 1, 2])
        model[offset:offset + length] = bytes([fill]) * length
        commands.append(f"write -q {f'-P {fill}' if fill else '-z'} {offset} {length}")
    cluster.qemu_io("disk", *commands)
    cluster.ark("resize", "disk", size)
    cluster.ark("sync", "disk")
    assert_same_bytes(cluster.read("disk"), model)
    assert_same_bytes(cluster.read("disk@latest"), model)
    cluster.kill("chunk")
    cluster.up()
    assert_same_bytes(cluster.read("disk"), model)
    cluster.ark("restore", "disk@latest", "copy")
    assert_same_bytes(cluster.read("copy"), model)
