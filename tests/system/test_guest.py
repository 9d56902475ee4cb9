"""Real Linux guests on Ark disks."""

import hashlib
import os
import re
import time

from guest import Guest
from harness import ARK, MIB, ROOT, assert_same_bytes, run, wait_until


def test_demo_brings_back_destroyed_files_and_leaves_nothing_behind(scratch):
    environment = {**os.environ, "TMPDIR": str(scratch), "ARK_DIR": str(scratch / "the user's")}
    output = run(ROOT / "tools/demo", "--ark", ARK, env=environment, timeout=600).stdout
    assert "The only copy of the thesis.\n" in output and "Every file is back" in output
    assert "/dev/vda / ext4" in output and "thesis.txt.locked" in output
    assert re.search(r"rescued .* running ", output) and "fsck: clean" in output
    assert not list(scratch.iterdir())
    assert run("pgrep", "-f", scratch, check=False).stdout == ""


def test_a_busy_filesystem_passes_fsck_at_20_random_points(shared, scratch, rng):
    name = shared.create("64M")
    guest = Guest(shared, name)
    guest("mkfs.ext4 -q /dev/vda && mount -t ext4 -o commit=1 /dev/vda /mnt && sync")
    began = time.time()
    guest("cd /mnt; for w in a b c; do (for i in $(seq 30); do mkdir -p $w/$i; "
          "dd if=/bin/busybox of=$w/$i/new bs=$((i * 3000)) count=1 conv=fsync status=none; "
          "mv $w/$i/new $w/$i/kept; ln $w/$i/kept $w/link$i; rm -rf $w/$((i - 5)); "
          "[ $((i % 10)) != 0 ] || fstrim /mnt; done) & done; wait")
    ended = time.time()
    guest.quit()
    shared.ark("sync", name)

    image, states = scratch / "disk", set()
    for _ in range(20):
        shared.ark("export", f"{name}@{rng.uniform(began, ended):.6f}", image, "--yes")
        states.add(hashlib.md5(image.read_bytes()).digest())
        assert "needs_recovery" in run("dumpe2fs", "-h", image).stdout
        # As a mount would: this replays the journal, and checks nothing.
        replay = run("e2fsck", "-p", image, check=False)
        assert replay.returncode in (0, 1) and "check forced" not in replay.stdout, replay
        run("e2fsck", "-fn", image)
    assert len(states) > 5


def test_guest_with_an_iothread_writes_trims_and_grows_its_disk(shared):
    name = shared.create("64M")
    guest = Guest(shared, name)
    guest("head -c 8388608 /dev/urandom >/tmp/data")
    digest = guest("md5sum </tmp/data")
    guest("dd if=/tmp/data of=/dev/vda bs=1536k oflag=direct,seek_bytes seek=512 conv=fsync")
    assert hashlib.md5(shared.read(name)[512:512 + 8 * MIB]).hexdigest() in digest
    assert guest.qmp("query-block")[0]["inserted"]["image"]["actual-size"] >= 8 * MIB

    # Resetting the device moves the disk to QEMU's main loop, and starting it moves it back.
    guest("rmmod virtio_blk && insmod /modules/virtio_blk.ko")
    guest("blkdiscard /dev/vda")
    assert_same_bytes(shared.read(name), bytes(64 * MIB))

    guest.qmp("block_resize", device="disk", size=96 * MIB)
    wait_until(lambda: int(guest("blockdev --getsize64 /dev/vda")) == 96 * MIB, "the new size")
    guest("dd if=/tmp/data of=/dev/vda bs=1M seek=88 oflag=direct")
    assert guest("dd if=/dev/vda bs=1M skip=88 iflag=direct status=none | md5sum") == digest
    guest.quit()
    assert shared.json("info", name)["size"] == 96 * MIB


def test_writing_guest_migrates_live_with_its_history_unbroken(shared, scratch):
    name = shared.create("64M")
    address = f"unix:{scratch}/migration"
    source = Guest(shared, name)
    source("mkfs.ext4 -q /dev/vda && mount -t ext4 /dev/vda /mnt && mkdir /tmp/copy")
    source("(for i in $(seq 5000); do [ -e /tmp/stop ] && break; "
           "head -c 5000 /dev/urandom | tee /tmp/copy/$i >/mnt/$i; sync; done; touch /tmp/stopped)"
           " >/dev/null 2>&1 &")
    # Both have the disk open, and the source is still its writer.
    target = Guest(shared, name, "-incoming", address)
    source("touch /mnt/before /tmp/copy/before && sync")

    source.qmp("migrate-set-parameters", max_bandwidth=1 << 33)
    source.qmp("migrate", uri=address)
    wait_until(lambda: source.qmp("query-migrate")["status"] in ("completed", "failed"), "the end")
    wait_until(lambda: target.qmp("query-status")["running"], "the target to run")
    source.quit()

    target("touch /mnt/after /tmp/copy/after /tmp/stop; until [ -e /tmp/stopped ]; do sync; done")
    target("umount /mnt && fsck.ext4 -fn /dev/vda && mount -t ext4 -r /dev/vda /mnt")
    target("cd /tmp/copy && for file in *; do cmp $file /mnt/$file || exit; done")
    target.quit()
    shared.ark("sync", name)
    assert shared.json("timeline", name)["gaps"] == []
    assert_same_bytes(shared.read(f"{name}@latest"), shared.read(name))
