"""ark import and export, checked with qemu-img."""

import contextlib
import os
import pty
import re
import resource
import signal
import stat

import pytest

from harness import GIB, MIB, PATIENCE, TIB, assert_same_bytes, run, wait_until


def make_raw(path, size, rng, pieces=()):
    with open(path, "wb") as file:
        file.truncate(size)
        for offset, length in pieces:
            file.seek(offset)
            file.write(rng.randbytes(length))
    return path


def make_qcow2(path, *commands, backing=None, size="64M"):
    chain = ["-b", backing, "-F", "raw" if backing.endswith("raw") else "qcow2"] if backing else []
    run("qemu-img", "create", "-f", "qcow2", *chain, path, size)
    run("qemu-io", *[word for command in commands for word in ("-c", command)], path)
    return path


def names(cluster):
    return [each["name"] for each in cluster.json("ls")]


@pytest.mark.parametrize("size", [64 * MIB + 512, TIB])
def test_holes_stay_holes_in_and_out_in_both_formats(shared, scratch, rng, size):
    pieces = [(0, 512), (MIB - 512, 3 * MIB), (size // 2 // 512 * 512, 8192), (size - 512, 512)]
    original = source = make_raw(scratch / "in.img", size, rng, pieces)
    with open(source, "r+b") as file:
        file.seek(8 * MIB)
        file.write(bytes(8 * MIB))
    for kind in ("qcow2", "raw"):
        volume = shared.new_name()
        assert shared.json("import", source, volume)["size"] == size
        assert 3 * MIB <= shared.json("info", volume)["allocated"] < 4 * MIB
        source = scratch / f"out.{kind}"
        shared.ark(
            "export", f"{volume}@latest", source, *(["--format", kind] if kind != "raw" else [])
        )
        run("qemu-img", "compare", "-f", "raw", "-F", kind, original, source)
        assert source.stat().st_blocks * 512 < 5 * MIB
    assert source.stat().st_size == size
    run("qemu-img", "check", scratch / "out.qcow2")


def test_a_backing_chain_is_flattened(shared, scratch, rng):
    make_raw(scratch / "base.raw", 8 * MIB, rng, [(0, 8 * MIB)])
    make_qcow2(
        scratch / "middle.qcow2", "write -c -P 1 1M 64k", "write -z 2M 1M", backing="base.raw"
    )
    top = make_qcow2(
        scratch / "top.qcow2", "write -P 2 1M 512", "write -P 3 63M 1M", backing="middle.qcow2"
    )
    volume = shared.new_name()
    assert "base.raw" in shared.ark("import", top, volume).stderr
    shared.ark("exec", "qemu-img", "compare", "-F", "raw", top, f"ark://{volume}")
    (scratch / "base.raw").unlink()
    shared.fails("import", top, "orphan", saying="base.raw")


@pytest.mark.parametrize("name", ["nbd:a:b.qcow2", "-h.qcow2", "a,b c.qcow2", "json:{}.qcow2"])
def test_a_file_name_is_only_a_file_name(shared, scratch, name):
    volume, copy = shared.create("1M"), shared.new_name()
    shared.qemu_io(volume, "write -P 4 0 4k")
    shared.ark("export", "--format", "qcow2", "--", volume, name, cwd=scratch)
    assert os.listdir(scratch) == [name]
    shared.ark("import", "--", name, copy, cwd=scratch)
    shared.qemu_io(copy, "read -P 4 0 4k")


def test_a_qcow2_header_on_a_raw_disk_does_not_pull_in_files_of_the_host(shared, scratch, rng):
    make_raw(scratch / "private.raw", MIB, rng, [(0, MIB)])
    disk = make_qcow2(scratch / "disk.img", "write 0 512", backing="private.raw")
    shared.fails("import", disk, "leak", saying="private.raw.*--format qcow2.*--format raw")
    os.link(disk, scratch / "disk.raw")
    for arguments in ([disk, "--format", "raw"], [scratch / "disk.raw"]):
        volume = shared.new_name()
        shared.ark("import", *arguments, volume)
        assert_same_bytes(shared.read(volume), disk.read_bytes())


def test_a_partial_last_sector_is_completed_with_zeros(shared, scratch, rng):
    image = make_raw(scratch / "odd.img", 5000, rng, [(0, 5000)])
    volume = shared.new_name()
    assert "120 zero bytes" in shared.ark("import", image, volume).stderr
    assert_same_bytes(shared.read(volume), image.read_bytes() + bytes(120))


def test_a_damaged_image_is_refused_and_leaves_no_volume(shared, scratch, rng):
    good = make_qcow2(scratch / "good.qcow2", "write -P 1 40M 256k").read_bytes()
    packed = make_qcow2(scratch / "packed.qcow2", "write -c -P 1 40M 64k").read_bytes()
    # The header, three tables, then the data, in clusters of 64 KiB.
    damaged = [
        good[:length] for length in (0, 30, 3 << 16, (4 << 16) + 512, 5 << 16, len(good) - 512)
    ]
    damaged += [bytes(4) + good[4:], good[: 3 << 16] + rng.randbytes(1 << 16) + good[4 << 16:]]
    damaged += [packed[: 5 << 16] + b"\xff" * (len(packed) - (5 << 16))]
    damaged += [packed[:(5 << 16) + 20]]
    for contents in damaged:
        (scratch / "bad.qcow2").write_bytes(contents)
        shared.fails("import", scratch / "bad.qcow2", "bad", saying="bad.qcow2.*(damaged|empty)")
    top = make_qcow2(scratch / "top.qcow2", "write 0 512", backing="good.qcow2")
    os.truncate(scratch / "good.qcow2", len(good) - 512)
    shared.fails("import", top, "bad", saying="good.qcow2.*truncated")
    os.mkfifo(scratch / "fifo")
    for path in (scratch / "missing", scratch, scratch / "fifo"):
        shared.fails("import", path, "bad", saying=re.escape(str(path)))
    shared.fails("info", "bad", saying="bad")


def test_an_import_that_fills_the_pool_fails_and_gives_the_space_back(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--device-size", "32M")
    cluster.fails(
        "import",
        make_raw(scratch / "big.raw", 48 * MIB, rng, [(0, 48 * MIB)]),
        "disk",
        saying="(?i)space|full",
    )
    assert names(cluster) == []
    cluster.ark("wait")
    cluster.ark("import", make_raw(scratch / "small.raw", GIB, rng, [(0, 8 * MIB)]), "disk")


def interrupt(cluster, number, *arguments):
    """Signals a slow copy, like a terminal, once its progress bar shows a rate."""
    ours, theirs = pty.openpty()
    copy = cluster.spawn(*arguments, "--bwlimit", "4M", stderr=theirs, start_new_session=True)
    os.close(theirs)
    shown = b""
    while not re.search(rb"\d+% of .* [\d.]+ MiB/s +ETA \d", shown):
        shown += os.read(ours, 4096)
    os.killpg(copy.pid, number)
    assert copy.wait(PATIENCE) == -number
    os.close(ours)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_copy_leaves_no_half_volume_and_no_half_file(shared, scratch, rng, number):
    image = make_raw(scratch / "in.raw", 32 * MIB, rng, [(0, 32 * MIB)])
    volume = shared.new_name()
    interrupt(shared, number, "import", image, volume)
    assert volume not in names(shared)
    shared.ark("import", image, volume)
    (scratch / "old").write_text("precious")
    interrupt(shared, number, "export", f"{volume}@latest", scratch / "old", "--yes")
    interrupt(shared, number, "export", f"{volume}@latest", scratch / "new", "--format", "qcow2")
    assert sorted(os.listdir(scratch)) == ["in.raw", "old"]
    assert (scratch / "old").read_text() == "precious"
    shared.ark("rm", volume, "--yes")


def test_export_replaces_a_file_only_with_consent_and_only_whole(shared, scratch):
    volume = shared.create("8M")
    shared.qemu_io(volume, "write -P 4 0 8M")
    old, link = scratch / "old", scratch / "link"
    old.write_text("precious")
    old.chmod(0o640)
    link.symlink_to(old)
    shared.fails("export", f"{volume}@latest", link, saying="exists.*--yes")
    for kind in ("raw", "qcow2"):
        shared.fails(
            "export",
            f"{volume}@latest",
            link,
            "--yes",
            "--format",
            kind,
            saying=str(scratch),
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (MIB, MIB)),
        )
    assert old.read_text() == "precious"
    shared.ark("export", f"{volume}@latest", link, "--yes")
    assert link.is_symlink() and stat.S_IMODE(old.stat().st_mode) == 0o640
    assert_same_bytes(old.read_bytes(), b"\4" * 8 * MIB)
    shared.fails("export", f"{volume}@latest", scratch / "no/folder", saying="no/folder")


def test_export_writes_to_a_pipe_holes_included(shared):
    volume = shared.create("8M")
    with shared.open(volume) as disk:
        disk("write -P 4 1M 512")
        done = shared.ark("export", volume, "-", text=False)
    assert_same_bytes(done.stdout, bytes(MIB) + b"\4" * 512 + bytes(7 * MIB - 512))
    assert f"{volume}@20".encode() in done.stderr
    shared.fails("export", volume, "-", "--format", "qcow2", saying="regular file")
    shared.fails("export", volume, "/dev/full", saying="No space")


@contextlib.contextmanager
def loop_device(file, sector_bytes=512):
    """Needs root."""
    device = run("losetup", "--find", "--show", "--sector-size", sector_bytes, file).stdout.strip()
    try:
        yield device
    finally:
        run("losetup", "--detach", device)


@pytest.mark.parametrize("sector_bytes", [512, 4096])
def test_export_overwrites_a_block_device_and_no_more_of_it(shared, scratch, rng, sector_bytes):
    size, volume, copy = 12 * MIB + 512, shared.new_name(), shared.new_name()
    pieces = [(4096, 512), (MIB + 512, 6 * MIB), (9 * MIB, 8)]
    image = make_raw(scratch / "in.raw", size, rng, pieces)
    shared.ark("import", image, volume)
    old = rng.randbytes(16 * MIB)
    (scratch / "disk").write_bytes(old)
    with loop_device(scratch / "disk", sector_bytes) as device:
        export = ("export", f"{volume}@latest", device)
        shared.fails(*export, saying="destroys(?s:.*)--yes")
        shared.fails(*export, "--yes", "--format", "qcow2", saying="regular file")
        shared.fails("export", shared.create("17M"), device, "--yes", saying="too small")
        # As a mounted filesystem holds it.
        with os.fdopen(os.open(device, os.O_RDONLY | os.O_EXCL), "rb") as claimed:
            shared.fails(*export, "--yes", saying="busy")
            assert_same_bytes(claimed.read(), old)
        shared.ark(*export, "--yes")
        # Below the device's cache.
        assert_same_bytes((scratch / "disk").read_bytes(), image.read_bytes() + old[size:])
        shared.ark("import", device, copy)
    assert_same_bytes(shared.read(copy), image.read_bytes() + old[size:])


def test_export_blames_a_silent_manager_and_not_the_agent(cluster, scratch):
    volume = cluster.create("1M")
    cluster.freeze("manager")
    cluster.fails("export", f"{volume}@latest", scratch / "out", saying="no manager could serve")


def test_a_live_export_fails_if_a_writer_comes_meanwhile(shared):
    volume = shared.create("8M")
    shared.qemu_io(volume, "write 0 8M")
    export = shared.spawn("export", volume, "-", text=False)
    wait_until(lambda: export.stdout.read(1), "the export to begin")
    shared.qemu_io(volume, "write -P 1 0 8M")
    assert b"opened for writing meanwhile" in export.communicate(timeout=PATIENCE)[1]
    assert export.returncode == 1
