"""The fio engine."""

import json

import pytest

from harness import MIB, assert_same_bytes


def fio(cluster, *arguments):
    """Returns the report of each job."""
    output = cluster.ark("exec", "fio", "--output-format=json", *arguments).stdout
    return json.loads(output)["jobs"]


def job(volume, *options):
    return "--name=job", "--ioengine=ark", f"--volume={volume}", "--verify_state_save=0", *options


@pytest.mark.parametrize("shape", [
    ["--bs=4k"],
    ["--bsrange=512-256k", "--thread", "--fsync=16", "--iodepth_batch=8",
     "--iodepth_batch_complete_max=32"],
])
def test_crc32c_verifies_at_depth_32(shared, shape):
    name = shared.create("32M")
    [report] = fio(shared, *job(name, "--rw=randwrite", "--iodepth=32", "--verify=crc32c", *shape))
    assert report["read"]["io_bytes"] == report["write"]["io_bytes"] >= 32 * MIB
    assert report["iodepth_level"]["32"] > 0


def test_verify_notices_a_changed_sector(shared):
    name = shared.create("1M")
    writing = job(name, "--rw=write", "--iodepth=32", "--verify=crc32c")
    fio(shared, *writing)
    fio(shared, *writing, "--verify_only")
    shared.qemu_io(name, "write -P 1 8704 512")
    shared.fails("exec", "fio", *writing, "--verify_only", saying="verify failed.*offset 8192")


def test_job_file_runs_writers_in_turn_and_side_by_side(shared, scratch):
    name = shared.new_name()
    for number in "01":
        shared.ark("create", f"{name}-{number}", "2M")
    (scratch / "jobs.fio").write_text(f"""
[global]
ioengine=ark
iodepth=4
bs=64k
[fill]
volume={name}-$jobnum
numjobs=2
rw=write
buffer_pattern=0x07
[trim]
stonewall
volume={name}-1
rw=randtrim
size=1M
""")
    fio(shared, scratch / "jobs.fio")
    assert_same_bytes(shared.read(f"{name}-0"), b"\7" * 2 * MIB)
    assert_same_bytes(shared.read(f"{name}-1"), bytes(MIB) + b"\7" * MIB)


def test_readers_share_a_volume_with_its_writer_but_writers_do_not(shared):
    name = shared.create("1M")
    with shared.open(name):
        reports = fio(shared, *job(name, "--rw=randread", "--numjobs=2"))
        assert [report["read"]["io_bytes"] for report in reports] == [MIB, MIB]
        shared.fails("exec", "fio", *job(name, "--rw=write"), saying=f"ark: .*{name}")


def test_mistakes_end_the_job_with_their_cause(shared):
    name = shared.create("1M")
    shared.fails("exec", "fio", *job("absent"), saying="absent")
    shared.fails("exec", "fio", "--name=job", "--ioengine=ark", saying="--volume")
    shared.fails("exec", "fio", *job(name, "--bs=1000", "--iodepth=8"), saying="512")
    shared.fails("exec", "fio", *job(name, "--offset=2M"), saying="offset")
