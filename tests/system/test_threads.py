"""Transmission threads, many queues, and the threads of a chunk server."""

import os
import signal
import time
from pathlib import Path

import pytest

from guest import BARE, Machine
from harness import BUILD_DIR, MIB, ROOT, assert_same_bytes, run, wait_until
from probes import PROGRAMS, Program, counting, create_volumes, status_of, threads_of

CPUS = sorted(os.sched_getaffinity(0))


def cpus_of(pid, name):
    return [status_of(pid, thread)["Cpus_allowed_list"] for thread in threads_of(pid, name)]


def cpu_ns(pid, thread):
    return int(Path(f"/proc/{pid}/task/{thread}/schedstat").read_text().split()[0])


def sleeps(pid, thread):
    """No measure of work: a busy server thread polls, and may never sleep."""
    return int(status_of(pid, thread)["voluntary_ctxt_switches"])


def test_libark_starts_no_thread_unless_asked_and_then_uses_each(shared):
    name = shared.create("32M")
    with Program(shared, PROGRAMS / "load", name, 0) as load:
        load("write", 8, 100, 0, 8192)
        assert threads_of(load.pid) == [load.pid]
    with Program(shared, PROGRAMS / "load", name, 3) as load:
        load("write", 8, 100, 0, 8192)
        threads = threads_of(load.pid, "ark-transmit")
        before = [cpu_ns(load.pid, each) for each in threads]
        load("write", 1, 600, 0, 8192)
        spent = [cpu_ns(load.pid, each) - start for each, start in zip(threads, before)]
        assert len(threads) == 3 and min(spent) > sum(spent) / 50
        for thread in threads:
            assert int(status_of(load.pid, thread)["SigBlk"], 16) >> (signal.SIGTERM - 1) & 1


def test_fio_verifies_through_transmission_threads(shared):
    name = shared.create("32M")
    shared.ark("exec", "fio", "--name=job", "--ioengine=ark", f"--volume={name}", "--rw=randwrite",
               "--bsrange=512-2M", "--iodepth=32", "--verify=crc32c", "--verify_state_save=0",
               "--transmit_threads=2", f"--transmit_cpus={CPUS[-1]}")
    shared.ark("sync", name)
    assert_same_bytes(shared.read(f"{name}@latest"), shared.read(name))


def test_overlapping_writes_keep_their_order_across_threads(shared, rng):
    name, model, commands = shared.create("8M"), bytearray(8 * MIB), []
    for fill in range(1, 200):
        # Across the borders of shards, so that the parts take different threads.
        offset, length = rng.randrange(1, 8) * MIB - rng.randrange(1, 64) * 512, 64 * 512
        model[offset:offset + length] = bytes([fill]) * length
        commands += ["-c", f"aio_write -q -P {fill} {offset} {length}"]
    shared.ark("exec", "qemu-io", "--image-opts", f"driver=ark,volume={name},transmit-threads=3",
               *commands, "-c", "aio_flush")
    shared.ark("sync", name)
    assert_same_bytes(shared.read(name), model)
    assert_same_bytes(shared.read(f"{name}@latest"), model)


def test_qemu_pins_its_transmission_threads(shared):
    options = f"driver=ark,volume={shared.create()},transmit-threads=2,transmit-cpus={CPUS[-1]}"
    qemu = shared.spawn("exec", "qemu-io", "--image-opts", options, "-c", "sleep 600000")
    wait_until(lambda: cpus_of(qemu.pid, "ark-transmit") == [str(CPUS[-1])] * 2, "the threads")


@pytest.mark.parametrize("options, saying", [
    ("transmit-threads=65", "at most 64"),
    ("transmit-threads=many", "transmit-threads"),
    ("transmit-threads=1,transmit-cpus=3-1", "not a list of CPUs"),
    ("transmit-threads=1,transmit-cpus=1023", "CPU 1023 does not exist"),
    ("transmit-cpus=0", "no threads"),
])
def test_bad_transmission_settings_are_refused(shared, options, saying):
    shared.fails("exec", "qemu-img", "info", "--image-opts", f"driver=ark,volume=any,{options}",
                 saying=saying)


def test_a_sandbox_that_forbids_pinning_is_named(shared):
    drive = f"file=ark://{shared.create()},format=raw,if=none,file.transmit-threads=1"
    sandboxed = *BARE, "-sandbox", "on,resourcecontrol=deny"
    shared.fails("exec", *sandboxed, "-drive", f"{drive},file.transmit-cpus={CPUS[0]}",
                 saying="a sandbox forbids pinning.*from outside")
    machine = Machine(shared, "-drive", drive, program=sandboxed)
    wait_until(lambda: threads_of(machine.process.pid, "ark-transmit"), "the thread")
    assert machine.quit() == ""


def run_queues(cluster, program, transmit_threads, **variables):
    # More volumes than the bridge has clients.
    names = create_volumes(cluster, 10, 8 * MIB)
    with Program(cluster, *program, transmit_threads, *names, **variables) as queues:
        queues()
        cluster.kill("chunk-2")
        queues()
        cluster.up()
        queues()
    cluster.ark("sync", names[0])
    assert_same_bytes(cluster.read(f"{names[0]}@latest"), cluster.read(names[0]))


def test_many_queues_read_what_they_wrote_while_a_server_dies(cluster):
    run_queues(cluster, [PROGRAMS / "queues"], 2)


@pytest.mark.long
@pytest.mark.parametrize("transmit_threads", [0, 2])
def test_thread_sanitizer_finds_no_race_in_libark_or_the_bridge(cluster, transmit_threads):
    folder, program = BUILD_DIR / "tsan", "tests/system/programs/queues"
    if not (folder / "build.ninja").exists():
        run("meson", "setup", folder, ROOT, "-Db_sanitize=thread", "-Doptimization=1",
            "-Ddebug=false", "-Dc_args=-g1", "-Dcpp_args=-g1", "-Dqemu=disabled", "-Dfio=disabled",
            env={"CC": "ccache gcc", "CXX": "ccache g++", **os.environ})
    run("ninja", "-C", folder, "-j", len(CPUS), program, timeout=1800)
    assert "__tsan_write8" in run("nm", "-D", folder / "client/api/libark.so").stdout
    # GCC 12's sanitizer does not know the address space of newer kernels.
    run_queues(cluster, ["setarch", "--addr-no-randomize", folder / program], transmit_threads,
               TSAN_OPTIONS="halt_on_error=1 report_thread_leaks=0", G_SLICE="always-malloc")


def test_two_threads_of_a_server_share_nothing(make_cluster, scratch):
    cluster = make_cluster()
    counts = counting(cluster, scratch)
    cluster.up("--chunk-servers", "1", "--chunk-threads", "2", "--device-size", "128M", "--stores",
               "0", "--prefill", "--chunk-cpus", f"{CPUS[0]},{CPUS[-1]}")
    pid = cluster.daemon("chunk-1")["pid"]
    threads = threads_of(pid, "ark-serve")
    assert sorted(cpus_of(pid, "ark-serve")) == sorted([str(CPUS[0]), str(CPUS[-1])])
    rings = sum("io_uring" in str(each.resolve()) for each in Path(f"/proc/{pid}/fd").iterdir())
    assert rings == len(cluster.data_listeners("chunk-1")) == len(threads) == 2

    def activity(thread):
        spent = counts(pid, [thread])
        return cpu_ns(pid, thread), sleeps(pid, thread), spent["locks"], spent["allocations"]

    served, requests = set(), 1000
    with Program(cluster, PROGRAMS / "load", cluster.create("64M"), 0) as load:
        for shard in range(64):
            load("write", 32, 256, shard * 256, 256)
            began, before = time.monotonic(), [activity(thread) for thread in threads]
            load("write", 1, requests, shard * 256, 256)
            idle, busy = sorted(
                [new - old for new, old in zip(activity(thread), start)] + [thread]
                for thread, start in zip(threads, before)
            )
            print(shard, idle, busy)
            # The thread that lacks the shard is not even woken, and the other locks nothing.
            seconds = time.monotonic() - began
            assert idle[1] < requests / 4 + 300 * seconds
            assert max(idle[2:4] + busy[2:4]) < 50 + 150 * seconds
            served.add(busy[-1])
            if len(served) == 2:
                break
    assert served == set(threads)


def test_up_deals_out_cpus_and_remembers_the_settings(make_cluster):
    cluster = make_cluster()
    first, last = str(CPUS[0]), str(CPUS[-1])
    cluster.up("--device-size", "64M", "--stores", "0", "--chunk-cpus", f"{last},{first}",
               "--chunk-poll", "50us", "--chunk-memory", "1G")
    cluster.kill("chunk-2")
    cluster.up()
    pids = [each["pid"] for each in cluster.daemons("chunk")]
    assert [cpus_of(pid, "ark-serve") for pid in pids] == [[last], [first], [last]]
    words = Path(f"/proc/{pids[1]}/cmdline").read_text().split("\0")
    assert "--poll=50us" in words and f"--memory-limit={1 << 30}" in words
    # Only the serving threads take the isolated cores.
    assert os.sched_getaffinity(pids[1]) == set(CPUS)
    cluster.qemu_io(cluster.create(), "write -P 1 0 4M", "read -P 1 0 4M")

    cluster.kill("chunk-1")
    cluster.up("--chunk-cpus", "any", "--chunk-poll", "0", "--chunk-memory", "0")
    words = Path(f"/proc/{cluster.daemon('chunk-1')['pid']}/cmdline").read_text()
    assert "--cpus" not in words and "--poll" not in words and "--memory" not in words


@pytest.mark.parametrize("of_up, of_server, value, saying", [
    ("--chunk-threads", "--threads", "0", "1.*64"),
    ("--chunk-cpus", "--cpus", "1,,2", "not a list of CPUs"),
    ("--chunk-cpus", "--cpus", "0-5000", "not a list of CPUs"),
    ("--chunk-cpus", "--cpus", "1023", "CPU 1023 does not exist"),
    ("--chunk-poll", "--poll", "often", "often"),
    ("--chunk-poll", "--poll", "100", "give a unit"),
    ("--chunk-memory", "--memory-limit", "plenty", "plenty"),
    ("--chunk-memory", "--memory-limit", "32M", "too little.*57 MiB"),
])
def test_bad_server_settings_are_refused_before_anything_is_made(
    make_cluster, scratch, of_up, of_server, value, saying
):
    cluster = make_cluster()
    cluster.fails("up", of_up, value, saying=saying, status=2)
    assert not cluster.dir.exists()
    cluster.program = BUILD_DIR / "chunk-server/daemon/ark-chunk"
    cluster.fails("--device", scratch / "device", "--create", "64M", "--dir", cluster.dir,
                  of_server, value, saying=f"{of_server}.*{saying}",
                  status=1 if "little" in saying else 2)
    assert not any(scratch.iterdir())
