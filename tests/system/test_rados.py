"""Pools in a real Ceph. The tests that are imported run here again, with no chunk server at all."""

import os
import select
import shutil
import signal
import tempfile
import time
from pathlib import Path

import pytest

from harness import BUILD_DIR, MIB, Cluster, assert_same_bytes, process_state, run, wait_until
from past import Guest
from real_ceph import Ceph
from test_catch_up import (  # noqa: F401
    test_host_lost_and_the_guest_never_starts_again,
    test_qemu_killed_with_records_unsent,
)
from test_guest import test_writing_guest_migrates_live_with_its_history_unbroken  # noqa: F401
from test_model import test_the_disk_and_its_past_match_a_model_byte_for_byte  # noqa: F401
from test_qemu import (  # noqa: F401
    test_block_status_shows_zeroes_and_discards_as_holes,
    test_second_writer_is_refused_until_the_first_is_killed,
)
from test_restore import (  # noqa: F401
    CRAWL,
    make_past,
    scribble,
    test_a_restore_under_a_writer_survives_kills_at_random_moments,
    test_a_revert_is_refused_under_a_writer_and_can_be_undone,
    test_trap8_an_unfilled_volume_takes_any_change_and_has_its_own_history,
)
from test_volumes import test_info_follows_writes_and_discards  # noqa: F401

pytestmark = pytest.mark.rados


@pytest.fixture(scope="module")
def ceph():
    with tempfile.TemporaryDirectory(prefix="ark-test-") as folder, Ceph(Path(folder)) as running:
        yield running


def start(cluster, *options):
    cluster.up("--chunk-servers", "0")
    cluster.ark("pool", "create", "ceph", *options)
    return cluster


@pytest.fixture
def cluster(make_cluster, ceph):
    return start(make_cluster(), *ceph.options(), "--shard-size", "1M")


@pytest.fixture(scope="module")
def common(ceph):
    made = Cluster(ceph.dir.with_name("ark"))
    try:
        yield start(made, *ceph.options())
    finally:
        made.destroy()


@pytest.fixture
def shared(common):
    yield common
    common.end_children()


def problems(cluster):
    return {each["kind"]: each for each in cluster.status()["problems"]}


def test_conformance(ceph):
    run(BUILD_DIR / "tests/conformance/conformance-rados", "--gtest_brief=1", timeout=600,
        env={**os.environ, "ARK_CEPH_CONFIG": str(ceph.config)})


def test_ceph_itself_refuses_a_writer_that_was_given_up_for_dead(cluster, ceph):
    volume = cluster.create("64T")
    listed = ceph.blocklist()
    cluster.qemu_io(volume, "write -P 1 0 4k")
    old = cluster.open(volume)
    old("write -P 2 0 4k")
    assert ceph.blocklist() == listed, "a writer that had closed the volume was fenced"

    os.kill(old.process.pid, signal.SIGSTOP)
    wait_until(lambda: process_state(old.process.pid) == "T", "the writer to stop")
    # As on another host, the next agent finds no sign of it.
    cluster.kill("agent")
    shutil.rmtree(Path(cluster.daemon("agent")["path"]) / "writers")
    cluster.up()
    with cluster.open(volume) as new:
        assert len(ceph.blocklist() - listed) == 1
        # Nobody but Ceph can tell the old one.
        cluster.freeze("agent")
        os.kill(old.process.pid, signal.SIGCONT)
        assert "failed" in old("write -P 3 33T 4k", check=False)
        assert "failed" in old("write -P 3 0 4k", check=False)
        cluster.thaw("agent")
        new("read -P 2 0 4k")
        new("read -P 0 33T 4k")
        new("write -P 4 4k 4k")
    cluster.ark("sync", volume)
    cluster.qemu_io(f"{volume}@latest", "read -P 2 0 4k", "read -P 4 4k 4k", "read -P 0 33T 4k")


def test_a_point_restores_across_backends_both_ways(make_cluster, ceph, scratch, rng):
    cluster = make_cluster()
    cluster.up()
    cluster.ark("pool", "create", "ceph", *ceph.options())
    _, point, model = make_past(cluster, scratch, rng)
    for name, pool in ("there", "ceph"), ("back", "default"):
        cluster.ark("restore", point, name, "--pool", pool, *CRAWL)
        with cluster.open(name) as disk:
            scribble(disk, model, rng, 20)
            maps = Path(f"/proc/{disk.process.pid}/maps").read_text()
            assert ("librados" in maps) == (pool == "ceph")
            cluster.ark("job", "resume", name, "--bwlimit", "0")
            scribble(disk, model, rng, 20)
        cluster.ark("job", "watch", name)
        assert cluster.json("info", name)["pool"] == pool
        point = f"{name}@{time.time():.6f}"
        cluster.ark("sync", name)
        assert_same_bytes(cluster.read(point), model)
        if pool == "ceph":
            there = bytes(model)
    cluster.ark("wait")
    cluster.ark("scrub", "--wait")
    cluster.kill("store")
    assert_same_bytes(cluster.read("back"), model)
    cluster.kill("chunk")
    assert_same_bytes(cluster.read("there"), there)


def test_rm_frees_the_objects_and_keys_even_if_the_agent_was_away(cluster, ceph):
    before = set(ceph.keys())
    volume = cluster.create("1T")
    cluster.qemu_io(volume, "write -P 1 0 3M", "write -P 1 900G 4k", "truncate 2M")
    cluster.qemu_io(volume, "read -P 1 0 2M", read_only=True)
    entities = set(ceph.keys()) - before
    namespace, = {name[len("client."):-len(".rw")] for name in entities}
    assert len(entities) == 2 and len(ceph.objects(namespace)) == 7
    cluster.ark("sync", volume)
    cluster.kill("agent")
    cluster.ark("rm", volume, "--yes")
    cluster.fails("pool", "rm", "ceph", saying="still freeing")
    cluster.up()
    cluster.ark("wait")
    assert ceph.objects(namespace) == ["head"] and not entities & set(ceph.keys())
    cluster.qemu_io(f"{volume}@latest", "read -P 1 0 2M")
    cluster.ark("pool", "rm", "ceph")


def test_no_key_is_in_a_file_of_arks_or_on_a_command_line(shared, ceph):
    with shared.open(shared.create()) as disk:
        disk("write -P 1 0 4k")
        keys = [key.encode() for name, key in ceph.keys().items() if name.startswith("client.ark")]
        pids = [disk.process.pid, *(each["pid"] for each in shared.daemons())]
        places = [Path(f"/proc/{pid}/{part}") for pid in pids for part in ("cmdline", "environ")]
        places += [*shared.dir.glob("logs/*"), *shared.dir.glob("*.json"),
                   *shared.dir.glob("etcd/member/wal/*.wal")]
        assert len(keys) >= 2 and places[-1].suffix == ".wal"
        for place in places:
            content = place.read_bytes().rstrip(b"\0")
            assert not any(key in content for key in keys), place


def test_librados_leaves_the_programs_output_blocking(shared):
    with shared.open(shared.create()) as disk:
        flags = Path(f"/proc/{disk.process.pid}/fdinfo/2").read_text().split("flags:")[1].split()[0]
        assert not int(flags, 8) & os.O_NONBLOCK


def test_a_guest_waits_for_ceph_and_needs_no_control_plane(cluster, ceph, scratch, rng):
    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    with ceph.frozen():
        guest.disk.send("write -q -P 7 0 8M")
        wait_until(lambda: cluster.status()["health"] == "unavailable", "the status to show it")
        assert "did not answer" in problems(cluster)["ceph-unreachable"]["summary"]
        assert not select.select([guest.disk.process.stdout], [], [], 0)[0]
    assert guest.disk.answer() == ""
    guest.model[:] = bytes([7]) * 8 * MIB
    cluster.ark("wait")
    cluster.kill("agent", "manager", "etcd")
    guest.scribble()
    cluster.up()
    cluster.ark("sync", guest.name)
    guest.check_latest()


def test_status_and_the_listing_show_cephs_own_account(shared):
    shared.qemu_io(shared.create(), "write -P 1 0 8M")
    shared.ark("wait")
    assert shared.status()["health"] == "ok"
    assert "noscrub" in problems(shared)["ceph"]["summary"]
    wait_until(lambda: shared.json("pool", "ls")[0]["stored"] >= 8 * MIB, "the pool's usage")
    pool, = shared.json("pool", "ls")
    assert pool["available"] > 0 and pool["shard_size"] == 4 * MIB and pool["ceph"]["pool"] == "rbd"


def test_a_full_pool_is_enospc_and_a_deleted_one_is_never_zeros(make_cluster, ceph):
    ceph.ask("osd pool create", pool="small", pg_num=1)
    ceph.ask("osd pool set-quota", pool="small", field="max_bytes", val=str(2 * MIB))
    cluster = start(make_cluster(), "--ceph", "small", "--ceph-user", "client.admin",
                    "--ceph-config", ceph.dir / "ceph.conf")
    disk = cluster.open(cluster.create())
    disk("write -P 1 0 4M")
    offsets = iter(range(4 * MIB, 64 * MIB, 4096))
    wait_until(lambda: "No space" in disk(f"write {next(offsets)} 4k", check=False), "ENOSPC")
    disk("discard 1M 63M")
    wait_until(lambda: "failed" not in disk("write 8M 4k", check=False), "room")
    disk("read -P 1 0 1M")
    ceph.ask("osd pool rm", pool="small", pool2="small", yes_i_really_really_mean_it=True)
    answers = []

    def refused():
        answers.append(disk("read -P 1 0 4k", check=False))
        return "failed" in answers[-1]

    wait_until(refused, "the read to fail")
    assert not any("verification" in answer for answer in answers)
    wait_until(lambda: "deleted" in str(problems(cluster).get("ceph-unreachable")), "the status")


def test_a_pool_that_cannot_work_is_refused_with_the_cause(shared, ceph, scratch):
    def refused(*options, **expected):
        shared.fails("pool", "create", "other", *options, **expected)

    refused(*ceph.options("missing"), saying="no pool 'missing'")
    refused(*ceph.options("a b"), saying="only letters")
    refused("--ceph", "rbd", "--ceph-config", scratch / "none", saying="none: No such file")
    refused(*ceph.options(), "--ceph-user", "nobody", saying="client.nobody.*key")
    refused(*ceph.options(), "--replicas", "2", saying="does not go with --ceph", status=2)
    refused("--ceph-user", "ark", saying="needs --ceph", status=2)
    ceph.ask("osd erasure-code-profile set", name="two",
             profile=["k=2", "m=1", "crush-failure-domain=osd"])
    ceph.ask("osd pool create", pool="coded", pg_num=1, pool_type="erasure",
             erasure_code_profile="two")
    refused(*ceph.options("coded"), saying="erasure-coded")
    ceph.ask("osd pool rm", pool="coded", pool2="coded", yes_i_really_really_mean_it=True)
    assert len(shared.json("pool", "ls")) == 1
    shared.fails("pool", "set", "ceph", "--encryption", "on", saying="ms_client_mode")
