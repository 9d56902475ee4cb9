"""This build opens what earlier ones stored. tests/golden/make.py makes the archives."""

import hashlib
import json
import re
import subprocess
import tarfile

import pytest

from harness import ROOT, run, wait_until
from multihost.site import Node, site_fixture  # noqa: F401
from past import export

ARCHIVES = sorted((ROOT / "tests/golden").glob("*.tar.xz"))
assert ARCHIVES


def digest(contents):
    return hashlib.sha256(contents).hexdigest()


def load_etcd(folder, keys):
    """Makes the data of an etcd like that of `ark up`, with these keys."""
    (folder / "seed").mkdir()
    client, peer = "unix://etcd.sock:0", "unix://peer.sock:0"

    def put(key, **options):
        return run("etcdctl", "--endpoints", client, "put", key, input=bytes.fromhex(keys[key]),
                   text=False, cwd=folder / "seed", **options)

    with subprocess.Popen(
        ["etcd", "--name=ark", f"--data-dir={folder}/etcd", f"--listen-client-urls={client}",
         f"--advertise-client-urls={client}", f"--listen-peer-urls={peer}",
         f"--initial-advertise-peer-urls={peer}", f"--initial-cluster=ark={peer}",
         "--enable-grpc-gateway=false", "--heartbeat-interval=50", "--election-timeout=250"],
        cwd=folder / "seed", stderr=subprocess.DEVNULL,
    ) as etcd:
        try:
            wait_until((folder / "seed/etcd.sock:0").exists, "etcd to listen")
            wait_until(lambda: put("/ark/records/head", check=False).returncode == 0, "etcd")
            for key in keys:
                put(key)
        finally:
            etcd.terminate()


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def golden(request, site):
    """On a host of its own, since the archive names ports that are others' here."""
    node = Node(site, "golden")
    with tarfile.open(request.param) as archive:
        archive.extractall(node.dir)
    yield node
    print(node.logs(15))
    node.destroy()


def test_old_devices_stores_and_etcd_keys_open_and_carry_on(golden):
    expected = json.loads((golden.dir / "expected.json").read_text())
    keys = json.loads((golden.dir / "etcd.json").read_text())
    assert {key.split("/")[3] for key in keys} == {
        "head", "map", "devices", "pools", "stores", "volumes", "agents", "replies"}
    paths = re.findall(rb"(?:/[a-z][\w.-]+){2,}", b" ".join(map(bytes.fromhex, keys.values())))
    assert paths and all(path.startswith(b"/media/ark/") for path in paths)

    for store in ("store-1", "store-2"):
        assert golden.json("--store-dir", golden.dir / store, "verify")["lost"] == 0
        for point, wanted in (expected["snapshots"] | expected["moments"]).items():
            assert digest(export(golden, point, golden.dir / store)) == wanted, point

    load_etcd(golden.dir, keys)
    golden.up()
    golden.ark("wait")
    assert {volume["name"] for volume in golden.json("ls")} == set(expected["volumes"])
    for name, wanted in (expected["volumes"] | expected["snapshots"]).items():
        assert digest(golden.read(name)) == wanted, name
    scrub = golden.json("scrub", "--wait")
    assert (scrub["repaired"], scrub["lost"]) == (0, 0)

    for name in expected["volumes"]:
        before = golden.read(name)
        golden.qemu_io(name, "write -P 99 512 4096")
        golden.ark("sync", name)
        assert export(golden, f"{name}@latest") == before[:512] + b"c" * 4096 + before[4608:]
