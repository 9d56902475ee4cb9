"""Instant restore, thin clones and revert."""

import time

from harness import KIB, MIB, assert_same_bytes, wait_until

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


def test_a_restore_under_a_writer_survives_the_death_of_every_daemon(cluster, scratch, rng):
    _, point, model = make_past(cluster, scratch, rng)
    cluster.ark("restore", point, "new", "--bwlimit", "3M")
    with cluster.open("new") as disk:
        victims = ["agent", "store", "chunk", "manager"]
        for victim in rng.sample(victims, len(victims)):
            scribble(disk, model, rng, 10)
            cluster.kill(victim)
            cluster.up()
        scribble(disk, model, rng, 10)
        cluster.ark("wait")
        assert progress(cluster, "new") is None
        scribble(disk, model, rng, 10)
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
    wait_until(
        lambda: cluster.ark("restore", point, "x", "--dry-run", check=False).returncode,
        "the point to expire",
    )
    assert_same_bytes(cluster.read("thin"), model)
    assert cluster.json("info", "thin")["allocated"] < 64 * KIB

    cluster.ark("rm", "thin", "--yes")
    wait_until(lambda: cluster.ark("timeline", name, check=False).returncode, "the history to go")
    assert_same_bytes(cluster.read("full"), model)
    assert_same_bytes(cluster.read("full@latest"), model)
