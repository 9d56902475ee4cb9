#!/usr/bin/python3
"""Usage: tests/golden/make.py NAME

Saves a small stopped cluster of the build's formats as NAME.tar.xz beside this script, for
tests/system/test_golden.py to open. Run it for each release that changes a stored format, and keep
the earlier ones. It works in namespaces of its own, so that the archive names no real path.
"""

import base64
import hashlib
import io
import json
import os
import signal
import sys
import tarfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.dont_write_bytecode = True
sys.path.append(str(HERE.parent / "system"))
from harness import MIB, Cluster, process_state, run, wait_until  # noqa: E402

# Hidden under a new tmpfs, so it must not hold the checkout.
MOUNT = Path("/media")


class Volume:
    """Writes patterns, and says what it must hold from those alone."""

    def __init__(self, cluster, name, model):
        self.cluster, self.name, self.model = cluster, name, bytearray(model)

    def write(self, *pieces):
        """Each is (byte, offset, length). Zeros are discards."""
        commands = []
        for byte, offset, length in pieces:
            commands.append(f"write {f'-P {byte}' if byte else '-z -u'} {offset} {length}")
            self.model[offset:offset + length] = bytes([byte]) * length
        self.cluster.qemu_io(self.name, *commands)
        self.cluster.ark("sync", self.name)

    def digest(self):
        return hashlib.sha256(self.model).hexdigest()


def populate(cluster):
    """Returns the digests of the live volumes, and of points by their names and by time."""
    snapshots, moments = {}, {}

    def create(name, size, *options):
        cluster.ark("create", name, size, *options)
        return Volume(cluster, name, bytes(size))

    def snapshot(volume, name):
        cluster.ark("snapshot", "create", f"{volume.name}@{name}")
        snapshots[f"{volume.name}@{name}"] = volume.digest()

    # A journal of several writers, with parts of blocks, a discard and a shard's boundary.
    disk = create("disk", 3 * MIB + 512)
    disk.write((1, 0, 32768), (2, MIB - 1024, 2048), (3, 3 * MIB, 512))
    snapshot(disk, "first")
    disk.write((4, 512, 512), (0, 8192, 8192))
    moments[f"disk@{time.time():.6f}"] = disk.digest()
    disk.write((5, 2 * MIB, 4096))

    # Absent blocks over a parent, and inherited tables.
    cluster.ark("snapshot", "create", "disk@second")
    snapshots["disk@second"] = disk.digest()
    cluster.ark("restore", "disk@second", "clone", "--no-fill")
    clone = Volume(cluster, "clone", disk.model)
    clone.write((6, 1024, 512))

    # Layers, in a second pool.
    cluster.ark("pool", "create", "pair", "--replicas", 2, "--domain", "device",
                "--shard-size", "256K")
    merged = create("merged", MIB, "--pool", "pair")
    merged.write((7, 0, 16384), (8, 512 * 1024, 4096))
    snapshot(merged, "kept")
    merged.write((9, 4096, 4096))
    passing = f"merged@{time.time():.6f}"
    merged.write((11, 8192, 512))
    cluster.ark("policy", "set", "merged", "--keep", "continuous=1s", "--yes")
    wait_until(lambda: cluster.ark("export", passing, "-", check=False, text=False).returncode,
               "the journal to be merged", 30)
    cluster.ark("policy", "set", "merged", "--keep", "continuous=12h", "--yes")

    # A history that has outlived its volume.
    gone = create("gone", MIB)
    gone.write((10, 0, 4096))
    snapshot(gone, "last")
    cluster.ark("rm", "gone", "--yes")
    cluster.ark("hold", "create", "disk", "audit")
    cluster.ark("wait")
    return {"volumes": {each.name: each.digest() for each in (disk, clone, merged)},
            "snapshots": snapshots, "moments": moments}


def stop_and_list_keys(cluster):
    daemons = cluster.daemons()
    for role in ("nbd", "agent", "manager"):
        pid = next(each["pid"] for each in daemons if each["role"] == role)
        os.kill(pid, signal.SIGTERM)
        wait_until(lambda: not process_state(pid), f"the {role} to end")
    listed = run("etcdctl", "--endpoints", "unix://etcd.sock:0", "get", "--prefix", "/ark/records/",
                 "--write-out", "json", cwd=cluster.dir / "run")
    # One device is left as a crash leaves it.
    os.kill(next(each["pid"] for each in daemons if each["role"] == "chunk"), signal.SIGKILL)
    cluster.ark("down")
    return {base64.b64decode(each["key"]).decode(): base64.b64decode(each["value"]).hex()
            for each in json.loads(listed.stdout)["kvs"]}


def main(name):
    run("mount", "-t", "tmpfs", "none", MOUNT)
    run("ip", "link", "set", "lo", "up")
    cluster = Cluster(MOUNT / "ark")
    try:
        cluster.up("--device-size", "32M", "--chunk-threads", 2)
        expected = populate(cluster)
        keys = stop_and_list_keys(cluster)
        files = {"expected.json": json.dumps(expected, indent=1).encode(),
                 "etcd.json": json.dumps(keys, indent=1).encode()}
        for pattern in ("local.json", "chunk-*.img", "store-*/*"):
            for path in sorted(cluster.dir.glob(pattern)):
                files[str(path.relative_to(cluster.dir))] = path.read_bytes()
    finally:
        cluster.destroy()
    with tarfile.open(HERE / f"{name}.tar.xz", "w:xz") as archive:
        for path, contents in files.items():
            entry = tarfile.TarInfo(path)
            entry.size = len(contents)
            archive.addfile(entry, io.BytesIO(contents))


if __name__ == "__main__":
    if sys.argv[2:] == ["--inside"]:
        main(sys.argv[1])
    elif len(sys.argv) == 2 and not sys.argv[1].startswith("-"):
        os.execvp("unshare", ["unshare", "--map-root-user", "--mount", "--net", sys.executable,
                              __file__, sys.argv[1], "--inside"])
    else:
        sys.exit(__doc__)
