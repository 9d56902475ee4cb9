"""The block driver, built for and run in QEMU 10."""

import hashlib
import json
import os
import shutil
import sys
from pathlib import Path

import pytest

from guest import BARE, Guest
from harness import BUILD_DIR, ROOT, run
from probes import status_of


def build_driver(qemu, folder):
    version = (qemu / "VERSION").read_text().strip()
    assert version.startswith("10.")
    source = ROOT / "qemu-block"
    compiler = ["gcc", "-std=gnu11", "-shared", "-fPIC", "-O2", "-Wall", "-Werror", "-D_GNU_SOURCE"]
    run(*compiler, f'-DARK_QEMU_VERSION="{version}"', source / "loader.c",
        "-o", folder / "ark-qemu.so")
    run(*compiler, "-fno-strict-aliasing", "-fwrapv", "-fvisibility=hidden", f"-I{ROOT}",
        f"-I{ROOT}/client/api", f"-isystem{qemu}/generated", f"-isystem{qemu}/include",
        *(each for each in source.glob("*.c") if each.stem not in ("loader", "emulator")),
        *run("pkg-config", "--cflags", "--libs", "glib-2.0").stdout.split(),
        f"-L{BUILD_DIR}/client/api", f"-Wl,-rpath,{BUILD_DIR}/client/api", "-lark",
        "-o", folder / "ark-qemu-driver.so")


@pytest.fixture
def qemu10(scratch):
    """The environment in which ark runs QEMU 10."""
    run(ROOT / "tools/fetch-deps", "qemu10", timeout=900)
    qemu = Path(run(ROOT / "tools/fetch-deps", "--path", "qemu10").stdout.strip())
    # A build folder that differs from ours only in the driver. ark looks beside its real self.
    for entry in BUILD_DIR.iterdir():
        if entry.name not in ("cli", "qemu-block"):
            (scratch / entry.name).symlink_to(entry)
    for name in "cli", "qemu-block":
        (scratch / name).mkdir()
    shutil.copy(BUILD_DIR / "cli/ark", scratch / "cli")
    build_driver(qemu, scratch / "qemu-block")
    environment = {**os.environ, "ARK_PROGRAM": str(scratch / "cli/ark"),
                   "PATH": f"{qemu}/bin:{os.environ['PATH']}"}
    for program in "qemu-io", BARE[0]:
        assert " 10." in run(program, "--version", env=environment).stdout
    return environment


@pytest.mark.long
def test_driver_passes_its_tests_in_qemu_10(qemu10):
    run(sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no",
        Path(__file__).with_name("test_qemu.py"), env=qemu10, timeout=900)


@pytest.mark.long
@pytest.mark.parametrize("transmit_threads", [0, 2])
def test_guest_with_a_queue_in_each_iothread_reads_what_it_wrote(
    qemu10, make_cluster, transmit_threads
):
    cluster = make_cluster(program=qemu10["ARK_PROGRAM"])
    cluster.env["PATH"] = qemu10["PATH"]
    cluster.up()
    name, queues = cluster.create("12M"), ["io", "io1", "io2"]
    device = {"driver": "virtio-blk-pci", "drive": "disk", "num-queues": len(queues),
              "iothread-vq-mapping": [{"iothread": queue} for queue in queues]}
    guest = Guest(
        cluster, name, "--qemu", shutil.which(BARE[0], path=qemu10["PATH"]), "-smp", len(queues),
        "-object", "iothread,id=io1", "-object", "iothread,id=io2",
        drive=f",file.transmit-threads={transmit_threads}", device=json.dumps(device),
    )
    # Each CPU has its own queue, on which two jobs write and read back 2 MiB each.
    guest("for j in 0 1 2 3 4 5; do head -c 2097152 /dev/urandom >/tmp/$j; done")
    guest("for j in 0 1 2 3 4 5; do (on=\"taskset -c $((j % 3))\";"
          " $on dd if=/tmp/$j of=/dev/vda bs=4k seek=$((j * 512)) oflag=direct &&"
          " $on dd if=/dev/vda bs=4k skip=$((j * 512)) count=512 iflag=direct | cmp - /tmp/$j"
          ") & jobs=\"$jobs $!\"; done; for job in $jobs; do wait $job || exit 1; done")
    digest = guest("cat /tmp/[0-5] | md5sum").split()[0]
    for iothread in guest.qmp("query-iothreads"):
        status = status_of(guest.process.pid, iothread["thread-id"])
        assert int(status["voluntary_ctxt_switches"]) > 300, iothread
    guest.quit()
    cluster.ark("sync", name)
    assert cluster.json("timeline", name)["gaps"] == []
    for point in name, f"{name}@latest":
        assert hashlib.md5(cluster.read(point)).hexdigest() == digest
