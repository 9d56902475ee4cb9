"""For tests of history: a guest that remembers what its disk held, and ways to read the past."""

import time
from pathlib import Path

from harness import KIB, MIB, assert_same_bytes


def export(cluster, point, *stores, options=()):
    """The bytes of a point, from the cluster or else from the folders `stores` alone."""
    flags = [word for store in stores for word in ("--store-dir", store)]
    return cluster.ark(*flags, "export", point, "-", *options, text=False).stdout


def store_paths(cluster):
    return [Path(store["path"]) for store in cluster.daemons("store")]


def bytes_in(folder):
    total = 0
    for path in Path(folder).iterdir():
        try:
            total += path.stat().st_size
        except FileNotFoundError:  # A merge took it.
            continue
    return total


class Guest:
    """Holds a new volume open, and keeps a model of it."""

    def __init__(self, cluster, scratch, rng, size=8 * MIB, keep=None, now=time.time):
        self.cluster, self.rng, self.now = cluster, rng, now
        self.name = cluster.create(size)
        if keep:
            cluster.ark("policy", "set", self.name, "--keep", keep, "--yes")
        self.model = bytearray(size)
        self._data = scratch / f"{self.name}.data"
        self.disk = cluster.open(self.name)

    def write(self, offset, data):
        self._data.write_bytes(data)
        self.disk(f"write -q -s {self._data} {offset} {len(data)}")
        self.model[offset:offset + len(data)] = data

    def fill(self, byte, offset=0, length=None):
        length = length or len(self.model)
        self.disk(f"write -q -P {byte} {offset} {length}")
        self.model[offset:offset + length] = bytes([byte]) * length

    def scribble(self, count=10, longest=64 * KIB):
        """Writes that do not compress, and a few discards."""
        for _ in range(count):
            length = 512 * self.rng.randint(1, longest // 512)
            offset = 512 * self.rng.randrange((len(self.model) - length) // 512 + 1)
            if self.rng.random() < 0.15:
                self.disk(f"write -q -z -u {offset} {length}")
                self.model[offset:offset + length] = bytes(length)
            else:
                self.write(offset, self.rng.randbytes(length))

    def moment(self):
        """The present as a point, and what it must hold."""
        return f"{self.name}@{self.now():.6f}", bytes(self.model)

    def synced_moment(self):
        moment = self.moment()
        self.cluster.ark("sync", self.name)
        return moment

    def kill(self):
        self.disk.process.kill()
        self.disk.process.wait()

    def check(self, *moments, stores=()):
        for point, contents in moments:
            assert_same_bytes(export(self.cluster, point, *stores), contents, point)

    def check_latest(self, stores=()):
        self.check((f"{self.name}@latest", self.model), stores=stores)

    def timeline(self):
        return self.cluster.json("timeline", self.name)
