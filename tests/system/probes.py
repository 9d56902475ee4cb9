"""Looks into running processes, and drives the programs in programs/."""

import ctypes
import select
import struct
import subprocess
from collections import Counter
from pathlib import Path

from harness import BUILD_DIR, PATIENCE

PROGRAMS = BUILD_DIR / "tests/system/programs"


def status_of(pid, thread=None):
    text = Path(f"/proc/{pid}/task/{thread or pid}/status").read_text()
    return {key: value.strip() for key, _, value in (x.partition(":") for x in text.splitlines())}


def threads_of(pid, name=None):
    """In the order of their creation, barring a wrap of ids."""
    found = []
    for task in Path(f"/proc/{pid}/task").iterdir():
        try:
            if name in (None, (task / "comm").read_text().strip()):
                found.append(int(task.name))
        except (FileNotFoundError, ProcessLookupError):
            pass
    return sorted(found)


def counting(cluster, folder):
    """Has what the cluster starts from now on counted. Returns counts(pid, threads)."""
    cluster.env.update(LD_PRELOAD=str(PROGRAMS / "counter.so"), ARK_COUNTS=str(folder))

    def counts(pid, threads):
        total = Counter()
        for thread, *values in struct.iter_unpack("4Q", (folder / str(pid)).read_bytes()):
            if thread in threads:
                total.update(dict(zip(("allocations", "bytes", "locks"), values)))
        return total

    return counts


def create_volumes(cluster, count, size):
    """Through libark, which is quicker than starting ark for each."""
    libark = ctypes.CDLL(str(BUILD_DIR / "client/api/libark.so"))
    folder = ctypes.create_string_buffer(bytes(cluster.dir))
    client = ctypes.c_void_p()
    options = struct.pack("NP", struct.calcsize("NP"), ctypes.addressof(folder))
    assert libark.ark_client_create(options, ctypes.byref(client)) == 0
    names = [cluster.new_name() for _ in range(count)]
    for name in names:
        assert libark.ark_create(client, name.encode(), ctypes.c_uint64(size), None, None) == 0
    libark.ark_client_destroy(client)
    return names


class Program:
    """One that prints "ready" before each line that it reads."""

    def __init__(self, cluster, *command, **variables):
        self.process = subprocess.Popen(
            [str(word) for word in command], env={**cluster.env, **variables}, text=True,
            stdin=subprocess.PIPE, stdout=subprocess.PIPE,
        )
        self.pid = self.process.pid

    def _wait(self):
        assert select.select([self.process.stdout], [], [], PATIENCE)[0], "it hangs"
        assert self.process.stdout.readline() == "ready\n"

    def __call__(self, *words):
        print(*words, file=self.process.stdin, flush=True)
        self._wait()

    def __enter__(self):
        try:
            self._wait()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, failure, *_):
        try:
            if not failure:
                self.process.communicate(timeout=PATIENCE)
                assert self.process.returncode == 0
        finally:
            self.process.kill()
            self.process.wait()
