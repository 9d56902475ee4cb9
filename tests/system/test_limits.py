"""The limits of docs/limits.md that take real daemons to show, and what a new volume can read."""

import contextlib
import socket
import struct

from harness import KIB, MIB, PATIENCE, assert_same_bytes, wait_until
from probes import status_of
from test_volumes import frame


def first_server(cluster):
    """The hello and the address of the first chunk server in the agent's map."""
    with socket.socket(socket.AF_UNIX) as agent, agent.makefile("rb") as stream:
        agent.settimeout(PATIENCE)
        agent.connect(str(cluster.dir / "agent.sock"))
        agent.sendall(struct.pack("<4sHBBIIHH", b"ARKA", 1, 4, 0, 1, 0, 0, 0))
        cluster_map = stream.read(struct.unpack("<12xI4x", stream.read(20))[0])
    cluster_id, server, length = struct.unpack_from("<8xQ12xI9xI", cluster_map)
    host, port = cluster_map[45:45 + length].decode().split(":")
    return frame(1, struct.pack("<QIHHQ", cluster_id, server, 1, 1, 1)), (host, int(port))


def test_callers_that_stop_inside_large_writes_take_bounded_memory_and_stall_no_guest(make_cluster):
    cluster = make_cluster()
    cluster.up("--chunk-servers", "1", "--stores", "0", "--device-size", "64M")
    name, pid = cluster.create("16M"), cluster.daemon("chunk-1")["pid"]
    hello, address = first_server(cluster)
    # 400 MiB in all, were each one taken in.
    unfinished = hello + frame(10, lengths=(0, MIB), length=MIB) + bytes(MIB - 512)
    with contextlib.ExitStack() as stack:
        callers = {}
        for _ in range(400):
            caller = stack.enter_context(socket.create_connection(address, PATIENCE))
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
