"""One guest and one cluster in it serve all these tests. Each leaves the cluster healthy."""

import subprocess
import tempfile

import pytest

from harness import MIB, ROOT
from host_guest import HostGuest


@pytest.fixture(scope="session")
def booted():
    with tempfile.NamedTemporaryFile(prefix="ark-test-nvme-") as namespace:
        namespace.truncate(256 * MIB)
        qemu = subprocess.Popen(
            [ROOT / "tools/host-guest",
             "-drive", f"file={namespace.name},format=raw,if=none,id=nvme,cache=unsafe",
             "-device", "nvme,drive=nvme,serial=ark"],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            guest = HostGuest(qemu.stdin.fileno(), qemu.stdout.fileno())
            guest.answer()
            assert guest("uname -r").startswith("6.12.")
            yield guest
        finally:
            qemu.kill()
            qemu.wait()


@pytest.fixture(scope="session")
def _with_cluster(booted):
    booted("ark up --device-size 256M --stores 1")
    return booted


@pytest.fixture
def guest(_with_cluster, request):
    failures = request.session.testsfailed
    yield _with_cluster
    if request.session.testsfailed > failures:
        print(_with_cluster.attempt("tail -n 15 ark/logs/* ark-ublk/*; dmesg | tail")[1])
