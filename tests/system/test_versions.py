"""Each protocol serves a newer peer that still speaks today's version, and refuses one that does
not, naming the versions. The peers here are written from docs/formats/."""

import json
import socket
import ssl
import struct

import pytest

from harness import PATIENCE
from wire import HELLO, PING, Connection, chunk_servers, ticket_for

UNSUPPORTED = 13


@pytest.fixture
def agent(shared):
    """Asks on one connection, and returns the reply's version, newest version, status and body."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(PATIENCE)
        connection.connect(str(shared.dir / "agent.sock"))
        stream = connection.makefile("rb")

        def ask(op, body=b"", version=1, newest=0):
            header = struct.pack("<4sHBBIIHH", b"ARKA", version, op, 0, 1, len(body), 0, newest)
            connection.sendall(header + body)
            version, length, status, newest = struct.unpack("<4xH6xIHH", stream.read(20))
            return version, newest, status, stream.read(length)

        with stream:
            yield ask


def test_the_agents_socket(agent):
    get_map = 4
    assert agent(get_map)[:3] == (1, 1, 0)
    assert agent(200, newest=9)[:3] == (1, 1, UNSUPPORTED)
    assert agent(get_map, newest=9)[:3] == (1, 1, 0)
    *_, status, message = agent(get_map, version=8, newest=9)
    assert status == UNSUPPORTED and b"1 to 1; upgrade the daemon" in message


def test_the_ring(shared, agent):
    activate, ring = 6, 7
    volume = int(shared.json("info", shared.create())["id"], 16)
    assert agent(activate, struct.pack("<6Q", volume, 0, 0, 0, 0, 0))[2] == 0
    *_, status, message = agent(ring, struct.pack("<2Q", 2, 9))
    assert status == UNSUPPORTED and b"versions 2 to 9 of the ring" in message
    assert agent(ring, struct.pack("<2Q", 1, 9))[2] == 0
    assert agent(ring)[2] == 0


def test_the_data_path(shared):
    cluster, servers = chunk_servers(shared)
    server, address = min(servers.items())

    def hello(oldest, newest):
        # A later version's may be longer.
        return struct.pack("<QIHHQ", cluster, server, oldest, newest, 1) + bytes(8)

    with Connection(address, ticket_for(shared)) as connection:
        status, greeting = connection.ask(HELLO, hello(1, 9))
        assert status == 0 and struct.unpack_from("<HH", greeting, 12) == (1, 1)
        assert connection.ask(200)[0] == UNSUPPORTED and connection.ask(PING)[0] == 0
    with Connection(address, ticket_for(shared)) as connection:
        status, message = connection.ask(HELLO, hello(2, 9))
        assert status == UNSUPPORTED and b"versions 2 to 9" in message


def test_grpc(shared):
    manager, = json.loads((shared.dir / "cluster.json").read_text())["managers"]
    data, headers, settings, end_stream, end_headers = 0, 1, 4, 1, 4
    tls = ssl.create_default_context(cafile=shared.dir / "credentials/ca.pem")
    tls.load_cert_chain(shared.credential("administrator"))
    tls.set_alpn_protocols(["h2"])

    def http2(kind, flags, stream, payload=b""):
        return len(payload).to_bytes(3, "big") + struct.pack(">BBI", kind, flags, stream) + payload

    def field(name, value):
        return bytes([len(name)]) + name.encode() + bytes([len(value)]) + value.encode()

    def call(versions=None):
        """The answer's headers and trailers, which gRPC does not compress."""
        fields = {":method": "POST", ":scheme": "https", ":path": "/ark.v1.Manager/GetCatalog",
                  ":authority": manager, "content-type": "application/grpc", "te": "trailers",
                  **({"ark-versions": versions} if versions else {})}
        block = b"".join(b"\0" + field(*each) for each in fields.items())
        with tls.wrap_socket(socket.create_connection(manager.split(":"), PATIENCE),
                             server_hostname="manager.role.ark") as connection, \
                connection.makefile("rb") as stream:
            connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + http2(settings, 0, 0)
                               + http2(headers, end_headers, 1, block)
                               + http2(data, end_stream, 1, bytes(5)))
            answer = b""
            while True:
                length, kind, flags = struct.unpack(">3sBB4x", stream.read(9))
                payload = stream.read(int.from_bytes(length, "big"))
                if kind == headers:
                    answer += payload
                    if flags & end_stream:
                        return answer

    for answer in (call(), call("1-9")):
        assert field("ark-version", "1") in answer and field("grpc-status", "0") in answer
    assert b"versions 2 to 9 of the control protocol" in call("2-9")
    for nonsense in ("1", "1-", "-1", "2-1", "1-1x", "1-" + "9" * 30):
        assert b"is not OLDEST-NEWEST" in call(nonsense)
