"""Traffic for a VIP, and who receives it."""

import contextlib
import ctypes
import itertools
import select
import socket
import struct
import threading
from collections import namedtuple

from fabric.network import ip
from fabric.pipeline import BRIDGING, GRE, IPV4, TCP, UDP, VXLAN_PORT
from harness import PATIENCE

# Inside a tenant's network, the service has this address on every server.
OVERLAY_SERVICE = "192.168.0.1"
MARK = b"ark-probe"
# Packets in flight. No queue on the way is shorter, so a loss is the switch's doing.
WINDOW = 32
SO_ATTACH_FILTER = 26

Flow = namedtuple("Flow", "tenant source destination source_port destination_port protocol",
                  defaults=("192.168.0.7", OVERLAY_SERVICE, 40000, 80, TCP))


def checksum(header):
    return 0xffff - (sum(struct.unpack(f"!{len(header) // 2}H", header)) % 0xffff or 0xffff)


def ipv4(source, destination, protocol, payload, ttl=64, fragment=0, identification=1, options=b""):
    def header(sum):
        return struct.pack("!BBHHHBBH4s4s", 0x45 + len(options) // 4, 0,
                           20 + len(options) + len(payload), identification, fragment, ttl,
                           protocol, sum, socket.inet_aton(source),
                           socket.inet_aton(destination)) + options
    return header(checksum(header(0))) + payload


def inner_frame(flow, payload, **options):
    ports = struct.pack("!HH16x", flow.source_port, flow.destination_port)
    return (struct.pack("!12xH", IPV4)
            + ipv4(flow.source, flow.destination, flow.protocol, ports + payload, **options))


def gre(flow, payload, **options):
    """Like vxlan(), returns the outer protocol and what follows the outer IP header."""
    return GRE, (struct.pack("!HHI", 0x2000, BRIDGING, flow.tenant)
                 + inner_frame(flow, payload, **options))


def vxlan(flow, payload, **options):
    frame = inner_frame(flow, payload, **options)
    return UDP, struct.pack("!HHHHII", 50000, VXLAN_PORT, 16 + len(frame), 0, 1 << 27,
                            flow.tenant << 8) + frame


def keep_only_marked(raw):
    """Other traffic, such as health checks, would fill the socket while nobody reads it."""
    program = [(0x80, 0, 0, 0),  # A = the frame's length
               (0x14, 0, 0, len(MARK) + 8),  # A -= the mark and the number
               (0x07, 0, 0, 0),  # X = A
               (0x40, 0, 0, 0),  # A = the word at X
               (0x15, 0, 1, int.from_bytes(MARK[:4], "big")),  # If A is the mark's,
               (0x06, 0, 0, 0xffff),  # keep the frame,
               (0x06, 0, 0, 0)]  # and otherwise not.
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    raw.setsockopt(socket.SOL_SOCKET, SO_ATTACH_FILTER,
                   struct.pack("HP", len(program), ctypes.addressof(code)))


class Tap:
    """Sends crafted packets from a client to a VIP, and sees which of the servers gets each."""

    def __init__(self, client, vip, servers):
        self._client, self._vip = client, vip
        self._numbers = itertools.count()
        self._out = client.socket(socket.SOCK_DGRAM, family=socket.AF_PACKET)
        self._in = {}
        for server in servers:
            for interface in server.interfaces:
                raw = server.socket(socket.SOCK_RAW, family=socket.AF_PACKET)
                keep_only_marked(raw)
                raw.bind((interface, IPV4))
                self._in[raw] = server

    def send(self, flow, tunnel=gre, **outer):
        """Returns the packet's number."""
        number = next(self._numbers)
        packet = ipv4(self._client.address, self._vip,
                      *tunnel(flow, MARK + number.to_bytes(8, "big")), **outer)
        self._out.sendto(packet, ("eth0", IPV4, 0, 0, b"\2\0\0\0\0\1"))
        return number

    def receive(self):
        """The number, the server and the frame of the next packet to arrive."""
        while True:
            ready = select.select(list(self._in), [], [], PATIENCE)[0]
            assert ready, "a packet was lost"
            frame = ready[0].recv(65536)
            if frame[-8 - len(MARK):-8] == MARK:
                return int.from_bytes(frame[-8:], "big"), self._in[ready[0]], frame

    def deliver(self, flows, tunnel=gre, **outer):
        """The server and the frame of each flow's packet. Every one must arrive, once."""
        results = []
        for start in range(0, len(flows), WINDOW):
            sent = [self.send(flow, tunnel, **outer) for flow in flows[start:start + WINDOW]]
            arrived = {number: rest for number, *rest in (self.receive() for _ in sent)}
            assert sorted(arrived) == sent
            results += [arrived[number] for number in sent]
        return results

    def where(self, *arguments, **outer):
        """The name of the server that each flow reaches."""
        return [server.name for server, _ in self.deliver(*arguments, **outer)]

    def close(self):
        for each in (self._out, *self._in):
            each.close()


def overlay_mac(address):
    """Every server has the same inner MAC address, as it has the same inner IP address."""
    return "02:01:" + socket.inet_aton(address).hex(":")


def join_overlay(host, tenant, address, remote):
    """Gives the host a VXLAN device of the kernel's, which sends to `remote`."""
    mac = overlay_mac(address)
    ip(host, f"""link add vx{tenant} address {mac} up type vxlan id {tenant} remote {remote} \
            dstport {VXLAN_PORT} nolearning dev eth0
        address add {address}/24 dev vx{tenant}""")


class Greeter:
    """A TCP service that tells each client the host's name, and then hangs up."""

    def __init__(self, host, port, device=None):
        self._listener = host.socket()
        self._listener.settimeout(None)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if device:
            self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        self._listener.bind(("0.0.0.0", port))
        self._listener.listen(128)
        self._thread = threading.Thread(target=self._serve, args=(host.name,), daemon=True)
        self._thread.start()

    def _serve(self, name):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as client, contextlib.suppress(OSError):
                    client.sendall(name.encode())

    def close(self):
        if self._thread.is_alive():
            self._listener.shutdown(socket.SHUT_RDWR)
            self._thread.join()
            self._listener.close()


def greeting(client, address, port, source_port=0, device=None):
    """The name of the server that answers a real TCP connection."""
    with client.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if device:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
        connection.bind(("0.0.0.0", source_port))
        connection.connect((address, port))
        return connection.makefile().read()
