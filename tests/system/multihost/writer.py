"""A guest that knows what every sector of its volume must hold.

It drives the stock qemu-io, so each request takes the path of a real guest's.
"""

import contextlib
import itertools
import random
import threading

from harness import MIB, wait_until

SECTOR = 512
SHARD_SECTORS = MIB // SECTOR


class Writer:
    """Fills each sector with one repeated byte, so the model of the volume is a byte a sector."""

    def __init__(self, hypervisor, volume, mib, seed=1):
        self.volume = volume
        self.model = bytearray(mib * SHARD_SECTORS)
        self.batches = 0
        self._random = random.Random(seed)
        self._unacknowledged = []
        self._thread = None
        self._stopping = threading.Event()
        self._failure = None
        # Leaves the two cores to the cluster.
        self._pause = 0.005
        self.qemu = hypervisor.open(volume, "-t", "none")

    def write(self, start, count, byte):
        self._write_together([(start, count, byte)])

    def write_every_shard(self):
        for start in range(0, len(self.model), SHARD_SECTORS):
            self.write(start, SHARD_SECTORS, self._random.randint(1, 255))

    def verify(self, start=0, end=None):
        for byte, run in itertools.groupby(self.model[start:end]):
            count = len(list(run))
            self.qemu(f"read -q -P {byte} {start * SECTOR} {count * SECTOR}")
            start += count

    def start(self):
        """Writes and verifies in the background."""
        self._stopping.clear()
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()
        self.progress()

    def progress(self, batches=30):
        """Waits for more IO. The default is enough to need every server."""
        goal = self.batches + batches
        wait_until(lambda: self.check() or self.batches >= goal, "the guest's IO to go on")

    @contextlib.contextmanager
    def slowly(self):
        """Few enough requests that the latency guard lets repair run flat out."""
        usual, self._pause = self._pause, 0.4
        yield
        self._pause = usual

    def check(self):
        if self._failure:
            raise self._failure

    def stop(self):
        """Ends the background work, and verifies the whole volume."""
        self._stopping.set()
        self._thread.join()
        self.check()
        self.verify()

    def crash(self):
        self.qemu.process.kill()
        self._thread.join()
        if isinstance(self._failure, BrokenPipeError) or "qemu-io ended: b''" in str(self._failure):
            self._failure = None
        self.check()

    def reopen(self, hypervisor):
        """Opens the volume after a crash. Only unacknowledged writes may have been lost."""
        self.qemu = hypervisor.open(self.volume, "-t", "none")
        for start, count, byte in self._unacknowledged:
            for sector in range(start, start + count):
                if not self.qemu(f"read -q -P {byte} {sector * SECTOR} {SECTOR}", check=False):
                    self.model[sector] = byte
        self._unacknowledged = []
        self.verify()

    def image(self):
        return b"".join(bytes([byte]) * SECTOR for byte in self.model)

    def _extent(self):
        pick = self._random.randrange
        sectors = len(self.model)
        kind = pick(8)
        if kind < 2:
            return pick(sectors), 1
        if kind < 4:
            before = pick(1, 20)
            boundary = pick(SHARD_SECTORS, sectors, SHARD_SECTORS)
            return boundary - before, before + pick(1, 20)
        if kind < 6:
            return pick(0, sectors, 8), 8
        count = pick(2, 300)
        return pick(sectors - count), count

    def _write_together(self, writes):
        self._unacknowledged = writes
        output = ""
        for start, count, byte in writes:
            content = f"-P {byte}" if byte else "-z -u"
            output += self.qemu(f"aio_write -q {content} {start * SECTOR} {count * SECTOR}")
        output += self.qemu("aio_flush")
        assert not output
        for start, count, byte in writes:
            self.model[start:start + count] = bytes([byte]) * count
        self._unacknowledged = []

    def _step(self):
        writes = []
        for start, count in (self._extent() for _ in range(4)):
            # QEMU may reorder writes that are in flight together.
            if all(start + count <= other or other + length <= start
                   for other, length, _ in writes):
                zero = self._random.randrange(16) == 0
                writes.append((start, count, 0 if zero else self._random.randint(1, 255)))
        self._write_together(writes)
        # A fresh write with its neighbours in the same 4 KiB, and something older.
        for start, count in (writes[0][:2], self._extent()):
            self.verify(max(start - 8, 0), start + count + 8)

    def _work(self):
        try:
            while not self._stopping.wait(self._pause):
                self._step()
                self.batches += 1
        except Exception as failure:
            self._failure = failure
