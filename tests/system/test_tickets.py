"""What the chunk servers and stores let a caller do, tried by hand-made callers."""

import re
import struct
import subprocess

from harness import PATIENCE
from multihost.site import site_fixture  # noqa: F401
from wire import (CLAIM_BYTES, DENIED, FENCE, LIST_SHARDS, OPEN_POINT, PING, READ, RELAY, REMOVE,
                  WRITE, Connection, ask_agent, chunk_servers, narrowed, ticket_for, ticket_in)

# Says whether a run of one byte crosses its host's network card before its input ends.
LISTENER = """
import select, socket, sys
card = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
card.bind(("eth0", 0))
print(flush=True)
while card in select.select([card, sys.stdin], [], [])[0]:
    if bytes([int(sys.argv[1])]) * 64 in card.recv(70000):
        sys.exit("seen")
"""


def id_of(cluster, name):
    return int(cluster.json("info", name)["id"], 16)


def point_of(cluster, name):
    """The meta that opens the point's first lane, the address of a home, and the ticket."""
    status, point = ask_agent(cluster, 2, name.encode())
    assert status == 0, point
    at = 44 + struct.unpack_from("<I", point, 40)[0] + 4
    length, = struct.unpack_from("<I", point, at + 20)
    host, port = point[at + 24:at + 24 + length].decode().split(":")
    opening = point[8:24] + point[at:at + 16] + bytes(8)
    return opening, (host, int(port)), point[-CLAIM_BYTES - 32:]


def test_a_ticket_for_one_volume_is_refused_on_another(shared):
    mine, others = (id_of(shared, shared.create()) for _ in range(2))
    cluster, servers = chunk_servers(shared)
    survey = struct.pack("<4QII", 0, 64, 0, 0, 64, 0)
    for server, address in servers.items():
        # Also through a relay, whose own ticket reaches everything.
        relay = next(other for other in servers.values() if other != address)
        for door, flags in ((address, 0), (relay, RELAY)):
            with Connection(door, ticket_for(shared)) as guest:
                assert guest.greet(cluster, server, flags)[0] == 0
                assert guest.ask(LIST_SHARDS, survey, volume=mine)[0] == DENIED
                assert guest.show(ticket_for(shared, mine))[0] == 0
                assert guest.ask(LIST_SHARDS, survey, volume=mine)[0] == 0
                assert guest.ask(LIST_SHARDS, survey, volume=others)[0] == DENIED
                assert guest.ask(READ, volume=others, length=4096)[0] == DENIED
                for op in (WRITE, FENCE, REMOVE):
                    for writer in (0, 1):
                        assert guest.ask(op, volume=mine, writer=writer)[0] == DENIED
                forged = ticket_for(shared, mine).replace(*(struct.pack("<Q", each)
                                                            for each in (mine, others)))
                assert guest.show(forged)[0] == DENIED


def test_only_the_writer_gets_a_writers_ticket(shared):
    name = shared.create()
    fenced = 5
    with shared.open(name):
        assert ask_agent(shared, 20, struct.pack("<3Q", id_of(shared, name), 1, 7))[0] == fenced


def test_a_ticket_for_one_point_opens_no_other(shared):
    mine, others = shared.create(), shared.create()
    for name, snapshot in ((mine, "early"), (mine, "late"), (others, "early")):
        shared.qemu_io(name, "write -P 1 0 4k")
        shared.ark("snapshot", "create", f"{name}@{snapshot}")
    opening, home, ticket = point_of(shared, f"{mine}@early")
    with Connection(home, ticket) as guest:
        assert guest.greet()[0] == 0
        for other in (f"{mine}@late", f"{others}@early"):
            assert guest.ask(OPEN_POINT, point_of(shared, other)[0])[0] == DENIED
        assert guest.ask(READ, length=4096)[0] != 0
        assert guest.ask(OPEN_POINT, opening)[0] == 0
        assert guest.ask(READ, length=4096)[0] == 0
    with Connection(home, ticket_for(shared, id_of(shared, others))) as guest:
        assert guest.greet()[0] == 0 and guest.ask(OPEN_POINT, opening)[0] == DENIED


def test_every_data_port_refuses_strangers_and_the_expired_and_the_revoked(cluster, scratch):
    name = cluster.create()
    cluster.ark("sync", name)
    identity, servers = chunk_servers(cluster)
    doors = [(address, server) for server, address in servers.items()]
    point = ask_agent(cluster, 2, f"{name}@latest".encode())[1]
    doors += [(("127.0.0.1", int(port)), 0) for port in re.findall(rb"127\.0\.0\.1:(\d+)", point)]
    assert len(doors) == 5

    cluster.ark("credential", "issue", "host", "--role", "hypervisor", "--output", scratch / "pem")
    own = ticket_in((scratch / "pem").read_text())

    def greeting(address, server, ticket):
        with Connection(address, ticket) as caller:
            return caller.greet(identity, server) if caller.shaken else (DENIED, b"no handshake")

    def check_refused(ticket, saying):
        for door in doors:
            status, message = greeting(*door, ticket)
            assert status == DENIED and saying in message

    check_refused(None, b"only callers with a ticket")
    check_refused(own[:CLAIM_BYTES] + bytes(32), b"no handshake")
    check_refused(narrowed(own, -1), b"expired")
    standing = [Connection(address, narrowed(own, 3600)) for address, _ in doors]
    for caller, (_, server) in zip(standing, doors):
        assert caller.greet(identity, server)[0] == 0
    cluster.ark("credential", "revoke", "host", "--yes")
    check_refused(own, b"revoked")
    check_refused(narrowed(own, 3600), b"revoked")
    for caller in standing:
        with caller:
            assert caller.ask(PING)[0] == DENIED


def test_data_crosses_the_network_encrypted_unless_its_pool_says_otherwise(site):
    site.start()
    site.ark("create", "disk", "16M")
    hosts = [site.hypervisor.host, *(server.host for server in site.servers)]
    with site.hypervisor.open("disk") as disk:

        def seen_at(pattern, action):
            listeners = [subprocess.Popen(host.command("python3", "-c", LISTENER, pattern),
                                          stdin=subprocess.PIPE, stdout=subprocess.PIPE,
                                          stderr=subprocess.PIPE) for host in hosts]
            assert all(listener.stdout.readline() for listener in listeners)
            action()
            return [listener.communicate(timeout=PATIENCE)[1] == b"seen\n"
                    for listener in listeners]

        def write_and_read(pattern):
            # A few at a time, which no listener's buffer drops.
            for verb in ("write", "read"):
                for mib in range(16):
                    disk(f"{verb} -P {pattern} {mib}M 4k")

        assert not any(seen_at(65, lambda: write_and_read(65)))
        for pattern, setting in enumerate(("off", "auto"), 66):
            site.ark("pool", "set", "default", "--encryption", setting, "--yes")
            site.settle()
            # The guest learns of it from the first server that it asks.
            write_and_read(1)
            assert set(seen_at(pattern, lambda: write_and_read(pattern))) == {setting == "off"}
    site.ark("sync", "disk")
    assert not any(seen_at(67, lambda: site.hypervisor.qemu_io("disk@latest", "read -P 67 0 4k")))
