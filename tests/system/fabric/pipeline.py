"""The test switch's data plane: switch-ctl/p4 once more, in Python, between real interfaces."""

import contextlib
import select
import socket
import struct
import zlib
from collections import namedtuple

from fabric.messages import CPU_PORT

IPV4, ARP, BRIDGING = 0x0800, 0x0806, 0x6558
TCP, UDP, GRE = 6, 17, 47
BGP_PORT, VXLAN_PORT = 179, 4789
ALL_PROTOCOLS = 3
SO_RCVBUFFORCE = 33

# `protocol` is 0 unless the ports were read.
Flow = namedtuple("Flow", "source destination protocol source_port destination_port")


def parse_ipv4(frame, at):
    """Returns the flow, and the protocol that follows the 20 bytes if it can be parsed."""
    first, fragment, protocol, source, destination = struct.unpack_from("!B5xHxB2xII", frame, at)
    if first & 15 != 5 or fragment & 0x3fff:
        protocol = 0
    if protocol in (TCP, UDP):
        ports = struct.unpack_from("!HH", frame, at + 20)
        return Flow(source, destination, protocol, *ports), protocol
    return Flow(source, destination, 0, 0, 0), protocol


def parse_innermost(frame):
    """Returns the tenant and the flow of an IPv4 frame."""
    flow, protocol = parse_ipv4(frame, 14)
    tunnel = struct.unpack_from("!HH", frame, 34) if protocol == GRE else None
    if protocol == UDP and flow.destination_port == VXLAN_PORT:
        tenant, inner = struct.unpack_from("!I", frame, 46)[0] >> 8, 50
    elif tunnel == (0x2000, BRIDGING):
        tenant, inner = struct.unpack_from("!I", frame, 38)[0], 42
    elif tunnel == (0, BRIDGING):
        tenant, inner = 0, 38
    else:
        return 0, flow
    kind, = struct.unpack_from("!H", frame, inner + 12)
    if kind == ARP:
        return tenant, Flow(*struct.unpack_from("!14xI6xI", frame, inner + 14), 0, 0, 0)
    if kind != IPV4:
        return tenant, Flow(0, 0, 0, 0, 0)
    return tenant, parse_ipv4(frame, inner + 14)[0]


def count(entry, frame):
    entry.packets += 1
    entry.bytes += len(frame)


def steer(tables, vip, tenant, flow):
    """Returns the bucket's entry."""
    service, tenant_mask, source_mask, destination_mask, port_mask = vip.params
    digest = zlib.crc32(struct.pack(
        "!IIIHH", tenant & tenant_mask, flow.source & source_mask,
        flow.destination & destination_mask, flow.source_port & port_mask,
        flow.destination_port & port_mask))
    share = tables["gray_share"].exact(service)
    rule = (flow.protocol == TCP and tables["gray_flow"].exact(
                service, tenant, flow.source, flow.destination, flow.source_port,
                flow.destination_port)
            or tables["gray_source"].longest(service, tenant, flow.source)
            or tables["gray_destination"].longest(service, tenant, flow.destination)
            or tables["gray_tenant"].exact(service, tenant)
            or share and (digest >> 16) % 1024 < share.params[1] and share
            or tables["shard"].exact(service, tenant % 64))
    return rule and tables["bucket"].exact(rule.params[0], digest % 256)


def forward(tables, in_port, frame):
    """Returns the port and the frame that leaves by it, or None. A short frame is struct.error."""
    kind, = struct.unpack_from("!H", frame, 12)
    if kind == ARP:
        target, = struct.unpack_from("!I", frame, 38)
        if in_port != CPU_PORT:
            return CPU_PORT, frame
        way = tables["route"].longest(target)
    elif kind == IPV4:
        tenant, flow = parse_innermost(frame)
        destination, = struct.unpack_from("!I", frame, 30)
        if vip := tables["vip"].exact(destination):
            count(vip, frame)
            way = steer(tables, vip, tenant, flow)
        elif in_port != CPU_PORT and frame[23] == TCP and BGP_PORT in flow[3:]:
            return CPU_PORT, frame
        else:
            way = tables["route"].longest(destination)
    else:
        return None
    hop = way and tables["next_hop"].exact(*way.params)
    if not hop:
        return None
    count(hop, frame)
    port, source_mac, destination_mac = hop.params
    frame = bytearray(frame)
    frame[:12] = (destination_mac << 48 | source_mac).to_bytes(12, "big")
    if kind == IPV4 and CPU_PORT not in (in_port, port):
        if frame[22] <= 1:
            return None
        frame[22] -= 1
        checksum, = struct.unpack_from("!H", frame, 24)
        struct.pack_into("!H", frame, 24, (checksum + 0x100) % 0xffff)
    return port, frame


class Ports:
    def __init__(self, interfaces):
        """`interfaces` has a name for each port's number."""
        self._sockets = {}
        for port, name in interfaces.items():
            raw = self._sockets[port] = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
            # Packets wait here while a Write has the interpreter.
            for option in socket.SO_RCVBUF, SO_RCVBUFFORCE:
                with contextlib.suppress(PermissionError):
                    raw.setsockopt(socket.SOL_SOCKET, option, 16 << 20)
            raw.bind((name, ALL_PROTOCOLS))

    def run(self, current_tables):
        """Forwards for ever, by the tables that the function gives by their names."""
        numbers = {raw: port for port, raw in self._sockets.items()}
        while True:
            for raw in select.select(list(numbers), [], [])[0]:
                # A port may have no carrier, and a frame may be cut short.
                with contextlib.suppress(OSError, struct.error):
                    frame, (_, _, direction, *_) = raw.recvfrom(65536)
                    tables = current_tables()
                    if direction != socket.PACKET_OUTGOING and tables:
                        port, frame = forward(tables, numbers[raw], frame) or (None, None)
                        if port in self._sockets:
                            self._sockets[port].send(frame)
