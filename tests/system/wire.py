"""Peers for the data path and the agent's socket, written from docs/formats/."""

import base64
import ctypes
import hmac
import socket
import struct
import time

from harness import PATIENCE

HELLO, PING, SHOW, READ, WRITE, FENCE, LIST_SHARDS = 1, 2, 3, 8, 10, 13, 14
REMOVE, OPEN_POINT = 40, 64
RELAY = 4
DENIED = 14
CLAIM_BYTES = 112


def frame(op, meta=b"", version=1, lengths=None, flags=0, volume=0, offset=0, length=0, writer=0):
    """A data-path frame whose checksum is right, so that the rest of it gets looked at."""
    sizes = lengths or (len(meta), 0)
    rest = struct.pack("<HBB4xIIQQQI12xQ8x", version, op, flags, *sizes, 9, volume, offset, length,
                       writer) + meta
    crc = 0xFFFFFFFF
    for byte in rest:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return b"ARKW" + struct.pack("<I", crc ^ 0xFFFFFFFF) + rest


def ask_agent(cluster, op, body=b""):
    """The status and body of the answer to one request. Both are None if no agent listens."""
    with socket.socket(socket.AF_UNIX) as connection:
        if connection.connect_ex(str(cluster.dir / "agent.sock")):
            return None, None
        connection.sendall(struct.pack("<4sHBBIIHH", b"ARKA", 1, op, 0, 1, len(body), 0, 0) + body)
        length, status = struct.unpack("<12xIH2x", connection.recv(20, socket.MSG_WAITALL))
        return status, connection.recv(length, socket.MSG_WAITALL) if length else b""


def ticket_for(cluster, volume=0):
    """From the agent: one for connecting, or for reading a volume."""
    status, ticket = ask_agent(cluster, 20, struct.pack("<3Q", volume, 0, 0))
    assert status == 0 and ticket
    return ticket


def ticket_in(credential):
    """The host's own, from the text of its credential's file."""
    body = base64.b64decode(credential.split("ARK CREDENTIAL-----")[1][:-10])
    return body[body.index(b"ARKT"):][:CLAIM_BYTES + 32]


def narrowed(own, seconds):
    """A ticket for connecting that expires that long from now."""
    narrowing = struct.pack("<QQq56x", 1, 1, time.time_ns() + seconds * 10**9)
    return own[:32] + narrowing + hmac.digest(own[CLAIM_BYTES:], narrowing, "sha256")


def chunk_servers(cluster):
    """The cluster's id, and each server's address by its id."""
    encoded = ask_agent(cluster, 4)[1]
    identity, count = struct.unpack_from("<8xQ8xI", encoded)
    at, servers = 28, {}
    for _ in range(count):
        server, length = struct.unpack_from("<I9xI", encoded, at)
        at += 17 + length
        host, port = encoded[at - length:at].decode().split(":")
        servers[server] = host, int(port)
    return identity, servers


class _Datum(ctypes.Structure):
    _fields_ = [("data", ctypes.c_char_p), ("size", ctypes.c_uint)]


def _shake_hands(connection, ticket):
    """Whether the server accepted the ticket's key. Python's own TLS has no pre-shared keys."""
    tls = ctypes.CDLL("libgnutls.so.30")
    client, psk, raw = 2, 4, 0
    session, keys = ctypes.c_void_p(), ctypes.c_void_p()
    claim, secret, plain = (ctypes.byref(_Datum(each, len(each))) for each in
                            (ticket[:CLAIM_BYTES], ticket[CLAIM_BYTES:], b"ark-plain"))
    assert not any([
        tls.gnutls_init(ctypes.byref(session), client),
        tls.gnutls_psk_allocate_client_credentials(ctypes.byref(keys)),
        tls.gnutls_psk_set_client_credentials2(keys, claim, secret, raw),
        tls.gnutls_credentials_set(session, psk, keys),
        tls.gnutls_priority_set_direct(session, b"NORMAL:-VERS-ALL:+VERS-TLS1.3:+ECDHE-PSK", None),
        tls.gnutls_alpn_set_protocols(session, plain, 1, 0)])
    tls.gnutls_transport_set_int2(session, connection.fileno(), connection.fileno())
    tls.gnutls_handshake_set_timeout(session, PATIENCE * 1000)
    connection.setblocking(True)
    outcome = tls.gnutls_handshake(session)
    connection.settimeout(PATIENCE)
    tls.gnutls_deinit(session)
    tls.gnutls_psk_free_client_credentials(keys)
    return outcome == 0


class Connection:
    """To a chunk server or a store, unencrypted, and without a handshake if there is no ticket."""

    def __init__(self, address, ticket):
        self.socket = socket.create_connection(address, PATIENCE)
        self.stream = self.socket.makefile("rb")
        self.ticket = ticket
        self.shaken = ticket is None or _shake_hands(self.socket, ticket)

    def ask(self, op, meta=b"", **fields):
        """The reply's status and meta."""
        self.socket.sendall(frame(op, meta, **fields))
        status, meta_bytes, data_bytes = struct.unpack_from("<12xH2xII", self.stream.read(80))
        return status, self.stream.read(meta_bytes + data_bytes)[:meta_bytes]

    def greet(self, cluster=0, server=0, flags=0):
        return self.ask(HELLO, struct.pack("<QIHHQ", cluster, server, 1, 1, 1), flags=flags)

    def show(self, ticket):
        claim, secret = ticket[:CLAIM_BYTES], ticket[CLAIM_BYTES:]
        proof = hmac.digest(secret, claim + self.ticket[CLAIM_BYTES:], "sha256")
        return self.ask(SHOW, claim + proof)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stream.close()
        self.socket.close()
