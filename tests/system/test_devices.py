"""What ark-chunk does with its device, in a real cluster."""

import shutil
import signal
import subprocess
from pathlib import Path

from harness import KIB, MIB, PATIENCE, assert_same_bytes, run, wait_until


def chunk_command(cluster, device, *flags):
    program = Path(f"/proc/{cluster.daemon('chunk-1')['pid']}/exe").resolve()
    return [program, "--device", device, "--dir", cluster.dir, "--host", "localhost", *flags]


def fill(cluster, scratch, rng):
    """Returns the name and the contents of a new volume."""
    contents = rng.randbytes(16 * MIB)
    (scratch / "image").write_bytes(contents)
    volume = cluster.create("16M")
    cluster.ark("exec", "qemu-img", "convert", "-n", scratch / "image", f"ark://{volume}")
    return volume, contents


def test_threads_keep_their_data_and_ports_through_kill_and_rotten_metadata(
    make_cluster, scratch, rng
):
    cluster = make_cluster()
    cluster.up("--device-size", "128M", "--chunk-threads", "2")
    volume, contents = fill(cluster, scratch, rng)
    ports = cluster.data_listeners("chunk-1")
    assert len(ports) == 2
    cluster.kill("chunk")
    cluster.up()
    assert cluster.data_listeners("chunk-1") == ports

    devices = [each["path"] for each in cluster.daemons("chunk")]
    cluster.ark("down")
    for path in devices:
        with open(path, "r+b") as device:
            # The label, the first share's superblock, and the start of its log.
            for offset in [0, *range(MIB, MIB + 256 * KIB, 4 * KIB)]:
                device.seek(offset + 20)
                device.write(b"rot")
    cluster.up()
    assert_same_bytes(cluster.read(volume), contents)


def test_a_device_in_use_or_with_a_filesystem_is_refused_unharmed(shared, scratch):
    busy = run(*chunk_command(shared, shared.daemon("chunk-1")["path"], "--force"), check=False)
    assert busy.returncode == 1 and "in use" in busy.stderr

    image = scratch / "filesystem"
    run(shutil.which("mke2fs", path="/usr/sbin:/sbin"), "-q", image, "16M")
    before = image.read_bytes()
    refused = run(*chunk_command(shared, image), check=False)
    assert refused.returncode == 1
    assert "ext filesystem" in refused.stderr and "--force" in refused.stderr
    assert_same_bytes(image.read_bytes(), before)


def test_another_clusters_device_joins_only_when_forced(make_cluster, scratch):
    first, second = make_cluster(), make_cluster()
    first.up("--device-size", "64M")
    device = first.daemon("chunk-1")["path"]
    first.ark("down")
    second.up("--device-size", "64M")
    refused = run(*chunk_command(second, device), check=False)
    assert refused.returncode == 1 and "cluster" in refused.stderr and "--force" in refused.stderr

    log = scratch / "log"
    with open(log, "w", encoding="utf-8") as output:
        with subprocess.Popen(chunk_command(second, device, "--force"), stderr=output) as forced:
            try:
                wait_until(lambda: "serving as" in log.read_text(), "the device to join")
            finally:
                forced.send_signal(signal.SIGTERM)
            assert forced.wait(PATIENCE) == 0
    assert "erasing" in log.read_text()
