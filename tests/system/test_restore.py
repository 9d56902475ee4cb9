"""Instant restore, thin clones and revert."""

import json
import re
import select
import time
from pathlib import Path

from harness import KIB, MIB, PATIENCE, assert_same_bytes, run, wait_until

SIZE = 24 * MIB
# A fill that does not finish while a test runs.
CRAWL = ("--bwlimit", "1K")


def make_past(cluster, scratch, rng):
    """Returns a volume's name, a point of it, and what it held then. It has since been zeroed."""
    contents = bytearray(rng.randbytes(12 * MIB) + bytes(8 * MIB) + rng.randbytes(4 * MIB))
    (scratch / "image").write_bytes(contents)
    name = cluster.new_name()
    cluster.ark("import", scratch / "image", name)
    cluster.ark("sync", name)
    point = f"{name}@{time.time():.6f}"
    cluster.ark("sync", name)
    cluster.qemu_io(name, f"discard 0 {SIZE}")
    return name, point, contents


def scribble(disk, model, rng, count):
    """Sector-sized and larger writes and discards, in the volume and in its model."""
    for _ in range(count):
        length = 512 * rng.choice([1, 1, 3, 8, 300])
        offset = 512 * rng.randrange((len(model) - length) // 512)
        pattern = rng.choice([0, rng.randrange(1, 256)])
        disk(f"write {f'-P {pattern}' if pattern else '-z -u'} {offset} {length}")
        model[offset:offset + length] = bytes([pattern]) * length


def progress(cluster, name):
    return cluster.json("info", name)["restore_progress"]


def job(cluster, name):
    return next((each for each in cluster.json("job", "ls") if each["name"] == name), None)


def test_trap8_an_unfilled_volume_takes_any_change_and_has_its_own_history(shared, scratch, rng):
    _, point, model = make_past(shared, scratch, rng)
    clone, second = shared.new_name(), shared.new_name()
    shared.ark("restore", point, clone, *CRAWL)
    assert_same_bytes(shared.read(f"{clone}@latest"), model)
    with shared.open(clone) as disk:
        scribble(disk, model, rng, 60)
        disk(f"discard {2 * MIB} {MIB}")
        model[2 * MIB:3 * MIB] = bytes(MIB)
    kept = 21 * MIB + 512
    shared.ark("resize", clone, kept, "--yes")
    shared.ark("resize", clone, SIZE)
    model[kept:] = bytes(SIZE - kept)
    assert 0 <= progress(shared, clone) < 1
    assert_same_bytes(shared.read(clone), model)

    shared.ark("sync", clone)
    shared.ark("restore", f"{clone}@latest", second, "--wait")
    shared.ark("rm", clone, "--yes")
    assert progress(shared, second) is None
    assert_same_bytes(shared.read(second), model)


def test_a_dry_run_and_a_refused_restore_change_nothing(shared, scratch, rng):
    name, point, _ = make_past(shared, scratch, rng)
    plan = shared.json("restore", point, "never", "--dry-run", "--bwlimit", "4M")
    assert (plan["size"], plan["needed"], plan["eta_seconds"]) == (SIZE, 16 * MIB, 4)
    shared.fails("restore", point, "never", "--dry-run", "--pool", "absent", saying="pool 'absent'")
    shared.fails("info", "never", saying="does not exist")
    shared.fails("restore", point, name, saying="exists")
    shared.fails("restore", point, "never", "--no-fill", "--wait", saying="no fill", status=2)


def test_a_revert_is_refused_under_a_writer_and_can_be_undone(shared, scratch, rng):
    name, point, past = make_past(shared, scratch, rng)
    present = bytearray(SIZE)
    with shared.open(name) as disk:
        scribble(disk, present, rng, 10)
        shared.fails("revert", point, saying="cannot revert")
    assert shared.json("timeline", name)["points"] == []

    undo = shared.json("revert", point)["undo"]
    assert_same_bytes(shared.read(name), past)
    assert_same_bytes(shared.read(undo), present)
    shared.ark("revert", undo, "--wait")
    assert_same_bytes(shared.read(name), present)
    assert_same_bytes(shared.read(point), past)
    wait_until(lambda: shared.json("timeline", name)["gaps"] == [], "a timeline without gaps")


def test_the_undo_of_a_revert_has_the_last_write_of_a_guest_that_is_just_leaving(shared, rng):
    name = shared.create("1M")
    shared.ark("snapshot", "create", f"{name}@empty")
    for _ in range(6):
        with shared.open(name) as disk:
            revert = shared.spawn("--json", "revert", f"{name}@empty")
            for last in range(1, rng.randrange(2, 100)):
                disk(f"write -P {last} 0 4k")
        answer, complaint = revert.communicate(timeout=PATIENCE)
        assert revert.returncode == 0 or "cannot revert" in complaint
        shared.qemu_io(json.loads(answer)["undo"] if revert.returncode == 0 else name,
                       f"read -P {last} 0 4k")


def test_a_revert_keeps_the_last_write_of_a_guest_that_died_with_its_agent(cluster):
    name = cluster.create("1M")
    cluster.ark("snapshot", "create", f"{name}@empty")
    disk = cluster.open(name)
    cluster.kill("agent")
    disk("write -P 9 0 4k")
    disk.process.kill()
    cluster.up()
    cluster.qemu_io(cluster.json("revert", f"{name}@empty")["undo"], "read -P 9 0 4k")
    cluster.qemu_io(name, "read -P 0 0 4k")


def test_a_revert_gets_past_stores_that_the_damage_has_filled(make_cluster, rng, scratch):
    cluster = make_cluster()
    cluster.up("--store-size", "16M")
    name = cluster.create("32M")
    cluster.qemu_io(name, "write -P 1 0 1M")
    cluster.ark("snapshot", "create", f"{name}@good")
    (scratch / "noise").write_bytes(rng.randbytes(32 * MIB))
    cluster.qemu_io(name, f"write -s {scratch / 'noise'} 0 32M")
    wait_until(lambda: cluster.json("info", name)["protection"] == "stalled", "full stores")
    cluster.fails("revert", f"{name}@good", saying="lack the newest writes(?s:.*)--yes")
    assert cluster.json("revert", f"{name}@good", "--yes", "--wait")["undo"] is None
    assert_same_bytes(cluster.read(name), b"\1" * MIB + bytes(31 * MIB))


def test_a_group_is_restored_and_reverted_at_one_instant_or_not_at_all(shared):
    log, data, group, copy = (shared.create("8M"), shared.create("4M"), shared.new_name(),
                              shared.new_name())
    shared.ark("group", "create", group, log, data)

    def write(pattern):
        for disk in log, data:
            shared.qemu_io(disk, f"write -P {pattern} 0 1M")

    def check(pattern, prefix=""):
        for disk in log, data:
            shared.qemu_io(prefix + disk, f"read -P {pattern} 0 1M", read_only=True)

    write(1)
    restored = shared.json("restore", f"{group}@latest", copy)
    write(2)
    check(1, f"{copy}-")
    assert {"name": copy, "volumes": restored["volumes"]} in shared.json("group", "ls")

    for disk in log, data:
        with shared.open(disk):
            shared.fails("revert", restored["point"], saying=f"cannot revert.*{disk}")
        check(2)
    assert shared.json("snapshot", "ls", group) == []
    undo = shared.json("revert", restored["point"])["undo"]
    check(1)
    shared.ark("revert", undo, "--wait")
    check(2)
    wait_until(lambda: shared.json("timeline", group)["gaps"] == [], "a timeline without gaps")


def test_a_fill_gathers_a_volume_that_no_one_store_holds(make_cluster):
    cluster = make_cluster()
    cluster.up("--stores", "3")
    name = cluster.create("400M")
    parts = [f"-P {n + 1} {n * 33 * MIB + 512} 3M" for n in range(12)]
    cluster.qemu_io(name, *(f"write {part}" for part in parts))
    cluster.ark("restore", f"{name}@latest", "new", "--wait")
    cluster.kill("store")
    cluster.qemu_io("new", *(f"read {part}" for part in parts), read_only=True)
    assert cluster.json("info", "new")["allocated"] == 12 * (3 * MIB + 4 * KIB)


def test_a_job_is_paused_resumed_and_watched(shared, scratch, rng):
    name, point, model = make_past(shared, scratch, rng)
    slow, thin = shared.new_name(), shared.new_name()
    shared.ark("restore", point, slow, *CRAWL)
    shared.ark("restore", point, thin, "--no-fill")
    assert (job(shared, slow)["state"], job(shared, thin)["state"]) == ("running", "thin")
    shared.ark("job", "pause", slow)
    assert job(shared, slow)["state"] == "paused"
    shared.fails("job", "watch", slow, saying="ark job resume")
    shared.fails("job", "pause", name, saying="no job")
    for volume in slow, thin:
        shared.ark("job", "resume", volume, "--bwlimit", "0")
        shared.ark("job", "watch", volume)
        assert job(shared, volume) is None
        assert shared.json("info", volume)["allocated"] == 16 * MIB
        assert_same_bytes(shared.read(volume), model)


def test_a_clone_is_protected_from_its_first_write_without_a_second_copy(cluster, scratch, rng):
    def stored():
        folder = cluster.daemon("store-1")["path"]
        return int(run("du", "-sb", folder).stdout.split()[0])

    _, point, model = make_past(cluster, scratch, rng)
    before = stored()
    cluster.ark("restore", point, "clone", *CRAWL)
    with cluster.open("clone") as disk:
        disk("write -P 7 512 512")
        first = time.time()
        disk("write -P 8 512 512")
    model[512:1024] = b"\7" * 512
    cluster.ark("snapshot", "create", "clone@filling")
    assert cluster.json("timeline", "clone")["gaps"] == []
    assert_same_bytes(cluster.read(f"clone@{first:.6f}"), model)
    assert stored() - before < MIB

    model[512:1024] = b"\10" * 512
    folder = cluster.daemon("store-1")["path"]
    cluster.ark("down")
    cluster.ark("--store-dir", folder, "export", "clone@filling", scratch / "alone")
    assert_same_bytes((scratch / "alone").read_bytes(), model)


def test_a_store_that_missed_the_restore_still_gets_the_clones_history(cluster, scratch, rng):
    _, point, model = make_past(cluster, scratch, rng)
    cluster.kill("store-2")
    cluster.ark("restore", point, "clone", "--no-fill")
    with cluster.open("clone") as disk:
        scribble(disk, model, rng, 10)
    cluster.up()
    cluster.ark("wait")
    cluster.ark("sync", "clone")
    cluster.kill("store-1")
    assert_same_bytes(cluster.read("clone@latest"), model)


def test_absent_blocks_wait_for_the_stores_and_are_never_zeros(cluster, scratch, rng):
    name = cluster.create("8M")
    cluster.qemu_io(name, "write -P 5 0 8M")
    cluster.ark("restore", f"{name}@latest", "new", *CRAWL)
    with cluster.open("new") as disk:
        cluster.kill("store")
        disk("write -P 6 0 4k")
        disk("read -P 6 0 4k")
        disk.send("read -P 5 4M 64k")
        assert not select.select([disk.process.stdout], [], [], 4)[0]
        cluster.up()
        assert re.match("read 65536/65536", disk.answer())


def test_a_restore_whose_point_is_damaged_everywhere_reports_failure(cluster, scratch, rng):
    _, point, _ = make_past(cluster, scratch, rng)
    cluster.ark("restore", point, "new", "--no-fill")
    for store in cluster.daemons("store"):
        table = max(Path(store["path"]).glob("*.table"), key=lambda path: path.stat().st_size)
        with table.open("r+b") as file:
            file.seek(table.stat().st_size // 2)
            file.write(bytes(2 * MIB))
    cluster.ark("job", "resume", "new")
    cluster.fails("job", "watch", "new", saying="not yet filled")
    assert job(cluster, "new")["state"] == "failed" and progress(cluster, "new") < 1
    cluster.fails("export", "new", scratch / "copy", saying="restored from")


def test_a_restore_under_a_writer_survives_kills_at_random_moments(cluster, scratch, rng):
    _, point, model = make_past(cluster, scratch, rng)
    cluster.ark("restore", point, "new", "--bwlimit", "512K")
    disk = cluster.open("new")
    victims = ["qemu", "qemu", "agent", "store-1", "store", "manager"]
    victims += ["chunk-2", "chunk"] if cluster.daemons("chunk") else []
    for victim in rng.sample(victims, len(victims)):
        scribble(disk, model, rng, rng.randrange(8))
        # Many requests are in flight when the victim dies.
        pattern, first = rng.randrange(1, 256), rng.randrange(SIZE - 2 * MIB) // 512 * 512
        writes = [(first + 64 * KIB * n, 512 * rng.randrange(1, 128)) for n in range(30)]
        for offset, length in writes:
            disk.send(f"aio_write -q -P {pattern} {offset} {length}")
            disk.answer()
        if victim == "qemu":
            disk.process.kill()
            disk = cluster.open("new")
            found = cluster.read("new")
            for offset, length in writes:
                for at in range(offset, offset + length, 512):
                    if found[at:at + 512] == bytes([pattern]) * 512:
                        model[at:at + 512] = found[at:at + 512]
            assert_same_bytes(found, model)
            continue
        cluster.kill(victim)
        cluster.up()
        disk("aio_flush")
        for offset, length in writes:
            model[offset:offset + length] = bytes([pattern]) * length
        # The fill must outlast the victims, on any machine.
        if job(cluster, "new")["done"] > 4 * MIB:
            cluster.ark("job", "resume", "new", "--bwlimit", "32K")
    cluster.ark("job", "resume", "new", "--bwlimit", "0")
    scribble(disk, model, rng, 10)
    cluster.ark("job", "watch", "new")
    scribble(disk, model, rng, 10)
    disk.close()
    cluster.ark("sync", "new")
    assert_same_bytes(cluster.read("new@latest"), model)
    cluster.kill("store")
    assert_same_bytes(cluster.read("new"), model)


def test_trap9_a_clone_outlives_its_parents_history_and_then_lets_it_go(cluster, scratch, rng):
    name, point, model = make_past(cluster, scratch, rng)
    cluster.ark("restore", point, "thin", "--no-fill")
    cluster.ark("restore", point, "full", "--wait")
    cluster.ark("policy", "set", name, "--keep", "continuous=1s", "--yes")
    cluster.ark("rm", name, "--yes")
    at = float(point.partition("@")[2])
    wait_until(lambda: cluster.json("timeline", name)["ranges"][0]["from"] > at, "it to expire")
    assert_same_bytes(cluster.read("thin"), model)
    assert cluster.json("info", "thin")["allocated"] < 64 * KIB

    cluster.ark("rm", "thin", "--yes")
    wait_until(lambda: cluster.ark("timeline", name, check=False).returncode, "the history to go")
    assert_same_bytes(cluster.read("full"), model)
    assert_same_bytes(cluster.read("full@latest"), model)
