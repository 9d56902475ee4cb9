"""Reads a snapshot from a store's folder by docs/formats/store.md alone, without Ark's code.

It keeps that page honest. It handles one lane in one folder, unencrypted, and checks no checksums.
"""

import ctypes
import struct
from collections import defaultdict


def fields(message):
    """A protobuf message, as lists of values by field number."""
    found, at = defaultdict(list), 0

    def varint():
        nonlocal at
        value = shift = 0
        while True:
            byte, at = message[at], at + 1
            value, shift = value | (byte & 127) << shift, shift + 7
            if byte < 128:
                return value

    while at < len(message):
        number, kind = divmod(varint(), 8)
        if kind == 0:
            found[number].append(varint())
        else:
            length = varint() if kind == 2 else {1: 8, 5: 4}[kind]
            found[number].append(message[at:at + length])
            at += length
    return found


def unpack(data, position, stored, raw):
    if stored == raw:
        return data[position:position + raw]
    into = ctypes.create_string_buffer(raw)
    assert raw == ctypes.CDLL("libzstd.so.1").ZSTD_decompress(
        into, ctypes.c_size_t(raw), data[position:position + stored], ctypes.c_size_t(stored))
    return into.raw


def indexed_entries(data, info):
    """Each is a stamp, a serial, an offset and bytes."""
    (end,), (stored,), (raw,) = info[5], info[6], info[7]
    *fences, _ = struct.iter_unpack("<QQIIII", unpack(data, end - stored, stored, raw))
    for _, _, *page, _ in fences:
        for entry in struct.iter_unpack("<QQQQIIIIII", unpack(data, *page)):
            offset, length, epoch, sequence, serial, position, skip, stored, raw, _ = entry
            piece = unpack(data, position, stored, raw) if raw else bytes(length)
            yield (epoch, sequence), serial, offset, piece[skip:skip + length]


def open_entries(data, size):
    position, serial = 16, 0
    while position < len(data):
        magic, records, pieces, stored, raw = struct.unpack_from("<4s8xII4xII", data, position)
        assert magic == b"ARKB"
        table = unpack(data, position + 36, stored, raw)
        position += 36 + stored
        payload = b""
        for stored, raw, _ in struct.iter_unpack("<III", table[48 * records:][:12 * pieces]):
            payload += unpack(data, position, stored, raw)
            position += stored
        for record in struct.iter_unpack("<IIQQqQQ", table[:48 * records]):
            kind, count, epoch, sequence, _, offset, length = record
            own, payload, serial = payload[:count], payload[count:], serial + 1
            if kind in (1, 2, 11, 12):
                yield (epoch, sequence), serial, offset, own or bytes(length)
            elif kind in (3, 5, 10):
                yield (epoch, sequence), serial, length, bytes(max(size - length, 0))
                size = length


def read_snapshot(folder, volume_id, name):
    twins = [path.read_bytes() for path in folder.glob(f"*-{volume_id}-0.manifest-?")]
    newest = max(twins, key=lambda twin: struct.unpack_from("<Q", twin, 12))
    manifest = fields(newest[24:][:struct.unpack_from("<I", newest, 20)[0]])
    pin, = (pin for pin in map(fields, manifest[7]) if pin[4] == [name.encode()])
    wanted = tuple(sum(fields(pin[2][0])[number]) for number in (1, 2))

    def table(number):
        path, = folder.glob(f"*-{volume_id}-0.{number:08}.table")
        return path.read_bytes()

    sources = {info[1][0]: indexed_entries(table(info[1][0]), info)
               for info in map(fields, manifest[4])}
    for number in manifest[5]:
        position = fields(fields(manifest[3][0])[1][0])
        sources[number] = open_entries(table(number), position[6][0])
    disk = bytearray(pin[3][0])
    for stamp, _, _, offset, data in sorted((stamp, number, *rest)
                                            for number, entries in sources.items()
                                            for stamp, *rest in entries):
        if stamp <= wanted:
            data = data[:max(len(disk) - offset, 0)]
            disk[offset:offset + len(data)] = data
    return bytes(disk)
