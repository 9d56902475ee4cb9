"""Random IO through qemu-io against a model of the disk, now and at past moments."""

import threading
import time

import pytest

from harness import MIB, PATIENCE, assert_same_bytes, wait_until

SECTOR = 512


class Model:
    """Does each operation to a disk and to the bytes that it should then hold."""

    def __init__(self, rng, scratch, size):
        self.rng, self.source, self.bytes = rng, scratch / "data", bytearray(size)
        self.last = 0

    def extent(self):
        rng, size = self.rng, len(self.bytes)
        length = min(SECTOR * rng.randint(1, rng.choice([1, 8, 24, 256, 4096, 10240])), size)
        near = rng.choice(
            [self.last, rng.randrange(0, size, MIB), rng.randrange(0, size, SECTOR), size]
        )
        self.last = max(0, min(near - SECTOR * rng.randint(0, length // SECTOR), size - length))
        return self.last, length

    def write(self, disk):
        offset, length = self.extent()
        data = self.rng.randbytes(length)
        self.source.write_bytes(data)
        disk(f"write {self.rng.choice(['', '-f'])} -s {self.source} {offset} {length}")
        self.bytes[offset:offset + length] = data

    def burst(self, disk):
        """Many writes in flight, which share blocks but no sectors."""
        offset, length = self.extent()
        edges = sorted({offset + SECTOR * self.rng.randint(0, length // SECTOR) for _ in range(16)})
        pieces = list(zip(edges, edges[1:]))
        self.rng.shuffle(pieces)
        for begin, end in pieces:
            pattern = self.rng.randrange(256)
            disk(f"aio_write -q -P {pattern} {begin} {end - begin}")
            self.bytes[begin:end] = bytes([pattern]) * (end - begin)
        disk("aio_flush")

    def zero(self, disk):
        offset, length = self.extent()
        disk(f"{self.rng.choice(['write -z', 'write -z -u', 'discard'])} {offset} {length}")
        self.bytes[offset:offset + length] = bytes(length)

    def resize(self, disk):
        size = self.rng.randrange(2 * MIB, 12 * MIB, SECTOR)
        disk(f"truncate {size}")
        self.bytes = self.bytes[:size].ljust(size, b"\0")

    def read(self, disk):
        offset, length = self.extent()
        length = min(length, 32 * SECTOR)
        lines = disk(f"read -v {offset} {length}").splitlines()[: length // 16]
        actual = b"".join(bytes.fromhex(line.split(":  ")[1][:48]) for line in lines)
        assert_same_bytes(actual, self.bytes[offset:offset + length], f"the read at {offset}")

    def step(self, disk):
        operations = [self.write, self.burst, self.zero, self.read, self.resize]
        self.rng.choices(operations, weights=[8, 2, 4, 5, 1])[0](disk)


@pytest.mark.parametrize("sessions", [3, pytest.param(20, marks=pytest.mark.long)])
def test_the_disk_and_its_past_match_a_model_byte_for_byte(shared, scratch, rng, sessions):
    volume = shared.create(8 * MIB)
    model = Model(rng, scratch, 8 * MIB)
    past = [(time.time(), bytes(model.bytes))]
    for _ in range(sessions):
        with shared.open(volume) as disk:
            for _ in range(10):
                for _ in range(10):
                    model.step(disk)
                past.append((time.time(), bytes(model.bytes)))
            assert_same_bytes(shared.read(volume), model.bytes)
        # The last two are checked only at the end, many writers later.
        for when, expected in past[-10:-2]:
            assert_same_bytes(shared.read(f"{volume}@{when}"), expected, f"the point {when}")
        del past[-10:-2]
    for when, expected in past:
        assert_same_bytes(shared.read(f"{volume}@{when}"), expected, f"the point {when}")
    when, expected = rng.choice(past[1:])
    shared.ark("restore", f"{volume}@{when}", f"{volume}-back")
    assert_same_bytes(shared.read(f"{volume}-back"), expected, "the restored volume")
    assert_same_bytes(shared.read(f"{volume}@latest"), model.bytes, "the newest point")
    assert shared.json("timeline", volume)["gaps"] == []


class Writer(threading.Thread):
    """Writes until stopped, and knows what was acknowledged and what is in doubt."""

    SIZE = 16 * MIB

    def __init__(self, cluster, rng):
        super().__init__(daemon=True)
        self.volume = cluster.create(self.SIZE)
        self.disk, self.rng = cluster.open(self.volume), rng
        self.bytes, self.count, self.pending = bytearray(self.SIZE), 0, None
        self.stopping, self.failure = False, None
        self.start()

    def run(self):
        try:
            while not self.stopping:
                length = SECTOR * self.rng.randint(1, self.rng.choice([1, 16, 256, 3000]))
                offset = self.rng.randrange(0, self.SIZE - length, SECTOR)
                pattern = 1 + self.count % 255
                self.pending = (offset, length, pattern)
                self.disk(f"write -P {pattern} {offset} {length}")
                self.bytes[offset:offset + length] = bytes([pattern]) * length
                self.count, self.pending = self.count + 1, None
        except (AssertionError, OSError) as failure:
            self.failure = failure

    def await_progress(self):
        goal = self.count + 50
        wait_until(lambda: self.count >= goal or self.failure, "writes")
        assert not self.failure

    def check(self, actual):
        """Each sector of the write in doubt may be old or new."""
        offset, length, pattern = self.pending or (0, 0, 0)
        for at in range(offset, offset + length, SECTOR):
            if actual[at:at + SECTOR] == bytes([pattern]) * SECTOR:
                self.bytes[at:at + SECTOR] = actual[at:at + SECTOR]
        assert_same_bytes(actual, self.bytes)


@pytest.mark.parametrize("writer_dies_too", [False, True])
def test_acknowledged_writes_survive_kill_9_of_every_chunk_server(cluster, rng, writer_dies_too):
    writers = [Writer(cluster, type(rng)(rng.random())) for _ in range(3)]
    for last in (False, False, True):
        for writer in writers:
            writer.await_progress()
        cluster.kill("chunk")
        for writer in writers if last else []:
            writer.stopping = True
            if writer_dies_too:
                writer.disk.process.kill()
        cluster.up()
    for writer in writers:
        writer.join(PATIENCE)
        if not writer_dies_too:
            assert not writer.failure and not writer.pending
            writer.disk.close()
        cluster.ark("sync", writer.volume)
        live = cluster.read(writer.volume)
        writer.check(live)
        assert_same_bytes(cluster.read(f"{writer.volume}@latest"), live, "the newest point")
