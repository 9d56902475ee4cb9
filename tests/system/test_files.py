"""ark files. Without KVM each call boots a machine for many seconds, so there are few."""

import os
import re
import stat
import time

import pytest

from guest import Guest
from harness import ARK, MIB, PATIENCE, ROOT, assert_same_bytes, run
from ntfs_log import log_a_change

SLOW = {"timeout": 5 * PATIENCE}
# The guest has no device mapper and no udev.
LVM = "--driverloaded n --nolocking --config devices/obtain_device_list_from_udev=0"


@pytest.fixture(scope="module", autouse=True)
def kernel():
    """An installed Ark has it already."""
    run(ROOT / "tools/appliance-kernel", ARK.parent / "../lib/ark/kernel")


@pytest.fixture(autouse=True)
def emulate(shared, monkeypatch):
    """Like every guest of the tests, whatever the host's KVM is worth."""
    monkeypatch.setitem(shared.env, "LIBGUESTFS_BACKEND_SETTINGS", "force_tcg")


def make_partitions(scratch):
    """A disk with NTFS, and with XFS where a logical volume is going to start."""
    disk, part, text = scratch / "disk.raw", scratch / "part", scratch / "text"

    def resize(path, mib):
        path.write_bytes(b"")
        os.truncate(path, mib * MIB)

    def place(mib):
        run("dd", f"if={part}", f"of={disk}", "bs=1M", f"seek={mib}", "conv=sparse,notrunc")

    resize(disk, 330)
    run("sfdisk", disk, input="1M,16M,7\n17M,,8e\n")
    resize(part, 16)
    text.write_text("on NTFS")
    run("mkntfs", "-qFf", part)
    run("ntfscp", part, text, "report.txt")
    place(1)
    resize(part, 304)
    text.write_text("on XFS")
    (scratch / "tree").write_text(f"-\n0 0\nd--755 0 0\ntable.db ---644 0 0 {text}\n$\n")
    run("mkfs.xfs", "-q", "-p", scratch / "tree", part)
    place(18)
    return disk


def test_a_file_is_read_from_a_point_and_nothing_is_left_behind(shared, scratch, rng):
    contents, name = rng.randbytes(300000), shared.new_name()
    for folder in "tree", "tmp":
        (scratch / folder).mkdir()
    (scratch / "tree/photo").write_bytes(contents)
    run("mkfs.ext4", "-q", "-d", scratch / "tree", scratch / "disk.raw", "8M")
    shared.ark("import", scratch / "disk.raw", name)
    shared.ark("snapshot", "create", f"{name}@before")
    shared.qemu_io(name, "discard 0 8M")
    printed = shared.ark("files", "cat", f"{name}@before", "/photo", text=False, **SLOW,
                         env={**shared.env, "TMPDIR": str(scratch / "tmp")}).stdout
    assert_same_bytes(printed, contents, "the file")
    assert not list(scratch.glob("tmp/ark-files*"))


@pytest.mark.long
def test_files_come_from_partitions_lvm_xfs_ntfs_and_a_dirty_ext4(shared, scratch):
    first, second, group = shared.create("32M"), shared.new_name(), shared.new_name()
    shared.ark("import", make_partitions(scratch), second)
    shared.ark("group", "create", group, *sorted([first, second]))
    outside, target = scratch / "outside", scratch / "target"
    outside.mkdir()
    guest = Guest(shared, first, "-drive", f"file=ark://{second},format=raw,if=none,id=second",
                  "-device", "virtio-blk-pci,drive=second", "--with", "lvm")
    guest(f"lvm vgcreate {LVM} vg /dev/vdb2 && lvm lvcreate {LVM} -an -Zn -L 304M -n data vg")
    guest("mkfs.ext4 -q /dev/vda && mount -t ext4 /dev/vda /mnt && cd /mnt && mkdir home && "
          f"ln -s {outside} home/escape && mkfifo home/pipe && "
          "echo x >home/\"$(printf 'a\\nb')\" && "
          "echo x >home/su && chmod 4755 home/su && "
          "seq 100000 | dd of=home/thesis conv=fsync status=none")
    point = f"{group}@{time.time():.6f}"
    guest("rm -r /mnt/home && umount /mnt")
    guest.quit()
    # Only the journal knows of the files.
    shared.ark("export", point.replace(group, first), scratch / "dirty")
    assert "home" not in run("debugfs", "-R", "ls", scratch / "dirty").stdout

    target.mkdir()
    done = shared.json("files", "get", point, "/", target, **SLOW)
    ext4, other = ("sda", "sdb") if first < second else ("sdb", "sda")
    home = target / ext4 / "home"
    assert (home / "thesis").read_text() == "".join(f"{n + 1}\n" for n in range(100000))
    assert (target / f"{other}1/report.txt").read_text() == "on NTFS"
    assert (target / "vg-data/table.db").read_text() == "on XFS"
    assert (home / "a\nb").exists() and stat.S_IMODE((home / "su").stat().st_mode) == 0o755
    assert (home / "escape").readlink() == outside and not list(outside.iterdir())
    assert (done["skipped"], done["failed"]) == ([f"/{ext4}/home/pipe"], [])


@pytest.mark.long
def test_an_ntfs_log_is_replayed_on_the_side_or_else_the_user_is_told(shared, scratch):
    old, new, unknown_action = b"the first draft.", b"the final text..", 36
    logs = [{"version": 1}, {"version": 2}, {"version": 2, "redo": unknown_action}, None]
    disk, part, name = scratch / "disk.raw", scratch / "part", shared.new_name()
    (scratch / "text").write_bytes(old)
    disk.write_bytes(bytes(33 * MIB))
    run("sfdisk", disk, input="".join(f"{1 + 8 * n}M,8M,7\n" for n in range(len(logs))))
    for n, log in enumerate(logs):
        part.write_bytes(bytes(8 * MIB))
        run("mkntfs", "-qFf", part)
        run("ntfslabel", f"--new-serial={n + 1:016x}", part)
        run("ntfscp", part, scratch / "text", "report.txt")
        if log:
            log_a_change(part, old, new, **log)
        assert run("ntfscat", part, "report.txt", text=False).stdout == old
        run("dd", f"if={part}", f"of={disk}", "bs=1M", f"seek={1 + 8 * n}", "conv=notrunc")
    shared.ark("import", disk, name)

    notes = shared.ark("files", "get", f"{name}@latest", "/", scratch, **SLOW).stderr
    assert [(scratch / f"sda{n}/report.txt").read_bytes() for n in (1, 2, 3, 4)] == [
        new, new, old, old]
    assert re.findall("Replayed the NTFS log of '/dev/sda(.)'", notes) == ["1", "2"]
    assert re.findall("NTFS log of '/dev/sda(.)' cannot be replayed", notes) == ["3"]
    assert_same_bytes(shared.read(f"{name}@latest"), disk.read_bytes())


@pytest.mark.long
def test_an_installed_system_is_listed_as_it_mounts_itself(shared, scratch):
    for path, text in {"root/etc/fstab": "/dev/sda1 / ext4\n/dev/sda2 /home ext4 defaults\n",
                       "root/etc/debian_version": "12\n", "root/bin/sh": "", "root/home/hidden": "",
                       "home/\033[2Jnote": "hello"}.items():
        (scratch / path).parent.mkdir(parents=True, exist_ok=True)
        (scratch / path).write_text(text)
    disk, name = scratch / "disk.raw", shared.new_name()
    disk.write_bytes(bytes(17 * MIB))
    run("sfdisk", disk, input="1M,8M\n9M,8M\n")
    for tree, mib in ("root", 1), ("home", 9):
        run("mkfs.ext4", "-qF", "-d", scratch / tree, "-E", f"offset={mib * MIB}", disk, "8M")
    shared.ark("import", disk, name)

    listing = shared.json("files", "ls", f"{name}@latest", "/home", **SLOW)
    assert [(each["name"], each["size"]) for each in listing if each["type"] == "file"] == [
        ("\033[2Jnote", 5)]


@pytest.mark.long
def test_a_kvm_that_runs_nothing_is_given_up(shared, scratch):
    """Where there is no KVM to try, the machine is emulated from the start."""
    stuck, name = scratch / "qemu", shared.new_name()
    stuck.write_text('#!/bin/bash\n[[ $* != *-pidfile* ]] || set -- "$@" -S\n'
                     'exec qemu-system-x86_64 "${@/accel=kvm:tcg/accel=tcg}"\n')
    stuck.chmod(0o755)
    run("mkfs.ext4", "-q", scratch / "disk.raw", "8M")
    shared.ark("import", scratch / "disk.raw", name)
    done = shared.ark("files", "ls", f"{name}@latest", **SLOW, env={
        **shared.env, "LIBGUESTFS_HV": str(stuck), "LIBGUESTFS_BACKEND_SETTINGS": ""})
    assert "lost+found" in done.stdout
    assert ("does not start under KVM" in done.stderr) == os.access("/dev/kvm", os.R_OK | os.W_OK)


def test_files_refuses_bad_input_before_it_boots_anything(shared, scratch):
    name = shared.create()
    (scratch / "taken").write_text("precious")
    shared.fails("files", "ls", name, "/", saying="no point", status=2)
    shared.fails("files", "cat", "absent@latest", "/a", saying="absent")
    shared.fails("files", "cat", f"{name}@1000000000", "/a", saying="2001")
    shared.fails("files", "get", f"{name}@latest", "/a", scratch / "taken", saying="exists")
