"""Writes an NTFS log like that of a Windows which lost power, since Linux logs nothing on NTFS.

The layout is that of ntfs-3g's logfile.h.
"""

import re
import struct

from harness import run

SECTOR, RECORD, PAGE = 512, 1024, 4096
PAGE_HEAD, RECORD_HEAD, ATTRIBUTE_HEAD = 64, 48, 24
UPDATE_RESIDENT_VALUE, FORGET_TRANSACTION, COMPENSATION = 7, 27, 1
# Beyond the two restart pages, and the 32 in which version 2 keeps copies of the newest page.
FIRST_PAGE = 34


def protect(page):
    """Adds the update sequence, which shows a torn write."""
    page = bytearray(page.ljust(PAGE, b"\0"))
    (array,) = struct.unpack_from("<H", page, 4)
    page[array:array + 2] = b"\1\0"
    for n, end in enumerate(range(SECTOR, PAGE + 1, SECTOR), 1):
        page[array + 2 * n:array + 2 * n + 2], page[end - 2:end] = page[end - 2:end], b"\1\0"
    return page


def action(lsn, redo, undo, new=b"", old=b"", file=0, position=0):
    """`position` is that of the file's value on the disk, after its attribute's header."""
    body = struct.pack("<12Hqq", redo, undo, 40, len(new), 40 + len(new), len(old), 24, 1,
                       max(position % RECORD - ATTRIBUTE_HEAD, 0), ATTRIBUTE_HEAD,
                       file * RECORD % PAGE // SECTOR, 2, file * RECORD // PAGE, position // PAGE)
    body += new + old
    return struct.pack("<QQQIIIIH6x", lsn, 0, 0, len(body), 0, 1, 24, 0) + body


def record_page(first_field, last_lsn, records):
    head = struct.pack("<4sHHQIHHH6xQ", b"RCRD", 40, 9, first_field, 1, 1, 1,
                       PAGE_HEAD + len(records), last_lsn)
    return protect(head.ljust(PAGE_HEAD, b"\0") + records)


def log_a_change(image, old, new, version, redo=UPDATE_RESIDENT_VALUE):
    """Commits to the log, and only to the log, that the small file which holds `old` holds `new`.

    Windows writes version 2 since Windows 8, and version 1 before.
    """
    assert len(old) == len(new) and len(old) % 8 == 0
    runs = run("ntfsinfo", "-v", "-i", "2", image).stdout.partition("Runlist:")[2]
    start, size = (int(word, 16) * PAGE for word in re.findall("0x[0-9a-f]+", runs)[1:3])
    disk = bytearray(image.read_bytes())
    position = disk.index(old)
    (file,) = struct.unpack_from("<I", disk, position // RECORD * RECORD + 44)

    offset_bits = size.bit_length() - 3
    newest = FIRST_PAGE + 1

    def lsn(page, offset):
        return 2 << offset_bits | (page * PAGE + PAGE_HEAD + offset) >> 3

    # The page before is full of what has been applied.
    filler = bytes((PAGE - PAGE_HEAD - 88) // 16 * 8)
    pages = {FIRST_PAGE: record_page(lsn(FIRST_PAGE, 0), lsn(FIRST_PAGE, 0),
                                     action(lsn(FIRST_PAGE, 0), 0, 0, filler, filler))}
    change = action(lsn(newest, 0), redo, redo, new, old, file, position)
    last = lsn(newest, len(change))
    records = change + action(last, FORGET_TRANSACTION, COMPENSATION)
    pages[newest] = record_page(last, last, records)
    for page in range(2, FIRST_PAGE):
        pages[page] = record_page(0, 0, b"")
    pages[2] = pages[3] = record_page(newest * PAGE if version == 1 else last, last, records)

    head = struct.pack("<4sHHQIIHhh", b"RSTR", 30, 9, 0, PAGE, PAGE, 48, version % 2, version)
    area = struct.pack("<QHHHHIHHqIHH", last, 1, 0xffff, 0, 0, 64 - offset_bits, 224, 64, size,
                       40, RECORD_HEAD, PAGE_HEAD)
    client = struct.pack("<QQHHH6xI", lsn(newest, 0), lsn(newest, 0), 0xffff, 0xffff, 0, 8)
    pages[0] = pages[1] = protect(head.ljust(48, b"\0") + area.ljust(64, b"\0") + client +
                                  "NTFS".encode("utf-16-le"))
    for number, page in pages.items():
        disk[start + number * PAGE:start + (number + 1) * PAGE] = page
    image.write_bytes(disk)
