"""Stores alone, damaged, encrypted, and coming and going."""

import json
import shutil

from harness import MIB, assert_same_bytes, wait_until
from past import Guest, bytes_in, export, store_paths
from store_reader import read_snapshot


def make_history(cluster, scratch, rng, size=8 * MIB):
    """A guest that has gone, and moments that include a snapshot and the end."""
    guest = Guest(cluster, scratch, rng, size)
    guest.scribble(30)
    moments = [guest.moment()]
    guest.scribble()
    cluster.ark("snapshot", "create", f"{guest.name}@named")
    moments.append((f"{guest.name}@named", bytes(guest.model)))
    guest.scribble()
    guest.disk.close()
    cluster.ark("sync", guest.name)
    return guest, [*moments, (f"{guest.name}@latest", bytes(guest.model))]


def flip(folder, marker):
    """Damages the stored copy of data that does not compress, and returns what it now is."""
    table, = (path for path in folder.glob("*.table") if marker in path.read_bytes())
    with table.open("r+b") as file:
        file.seek(file.read().index(marker))
        file.write(bytes([marker[0] ^ 1]))
    return bytes([marker[0] ^ 1]) + marker[1:]


def test_one_surviving_store_restores_everything(make_cluster, scratch, rng):
    lost = make_cluster()
    lost.up()
    guest, moments = make_history(lost, scratch, rng)
    lost.kill("store", "agent", "chunk", "manager", "etcd")
    survivor = scratch / "survivor"
    shutil.move(lost.dir / "store-2", survivor)
    lost.destroy()

    assert [each["name"] for each in lost.json("--store-dir", survivor, "ls")] == [guest.name]
    assert lost.json("--store-dir", survivor, "verify")["lost"] == 0
    guest.check(*moments, stores=[survivor])

    fresh = make_cluster()
    fresh.up("--stores", "1")
    fresh.ark("store", "add", survivor)
    for number, (point, contents) in enumerate(moments):
        fresh.ark("restore", point, f"back{number}", "--wait")
        assert_same_bytes(fresh.read(f"back{number}"), contents)
    # The old name is free, and the new volume's id is the old one's.
    fresh.ark("restore", moments[0][0], guest.name, "--wait")
    fresh.qemu_io(guest.name, "write -P 5 0 512")
    fresh.ark("sync", guest.name)
    assert_same_bytes(export(fresh, f"{guest.name}@latest"), b"\5" * 512 + moments[0][1][512:])
    fresh.ark("wait")
    guest.check(*moments[:2], stores=[fresh.dir / "store-1"])


def test_a_group_survives_total_loss(make_cluster, scratch, rng):
    lost = make_cluster()
    lost.up()
    guests = [Guest(lost, scratch, rng, MIB) for _ in range(3)]
    disks = [guest.name for guest in guests[:2]]
    lost.ark("group", "create", "vm", *disks, guests[2].name)
    lost.ark("group", "rm", "vm")
    lost.ark("group", "create", "vm", *disks)
    for guest in guests:
        guest.scribble()
    moment = lost.json("snapshot", "create", "vm@named")["at"]
    named = [bytes(guest.model) for guest in guests]
    for guest in guests:
        guest.scribble()
        guest.disk.close()
    lost.ark("sync", "vm")
    lost.kill("store", "agent", "chunk", "manager", "etcd")
    survivor = scratch / "survivor"
    shutil.move(lost.dir / "store-2", survivor)
    lost.destroy()

    alone = ("--store-dir", survivor)
    assert [each["group"] for each in lost.json(*alone, "ls")] == ["vm", "vm", ""]
    timeline = lost.json(*alone, "timeline", "vm")
    assert len(timeline["ranges"]) == 1 and timeline["points"][0]["name"] == "named"
    assert lost.json(*alone, "verify", "vm")["checked"] < lost.json(*alone, "verify")["checked"]
    lost.fails(*alone, "export", "vm@named", "-", saying=f"group.*{', '.join(disks)} at")

    fresh = make_cluster()
    fresh.up("--stores", "0")
    fresh.ark("store", "add", survivor)
    assert fresh.json("group", "ls", "--all") == [{"name": "vm", "volumes": disks}]
    fresh.ark("snapshot", "create", "vm@again", "--at", f"{moment:.6f}")
    assert [each["name"] for each in fresh.json("snapshot", "ls", "vm")] == ["again", "named"]
    fresh.ark("restore", "vm@again", "old")
    fresh.ark("restore", "vm@latest", "vm")
    for guest, contents in zip(guests[:2], named):
        assert_same_bytes(fresh.read(f"old-{guest.name}"), contents)
        assert_same_bytes(fresh.read(guest.name), guest.model)
    assert {"name": "vm", "volumes": disks} in fresh.json("group", "ls")


def test_verify_mends_from_the_other_copy_or_names_the_loss(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    before = guest.synced_moment()
    data = rng.randbytes(MIB)
    guest.write(2 * MIB, data)
    guest.disk.close()
    cluster.ark("sync", guest.name)
    first, second = store_paths(cluster)

    flip(first, data[:32])
    assert cluster.json("verify")["repaired"] == 1
    guest.check_latest(stores=[first])

    flip(first, data[:32])
    flip(second, data[:32])
    report = json.loads(cluster.fails("verify", "--json", saying="--salvage").stdout)
    assert report["lost"] == 2 and f"at offset {2 * MIB}" in report["findings"][0]
    cluster.fails("export", f"{guest.name}@latest", scratch / "whole", saying="checksum")
    guest.check(before)
    salvaged = cluster.fails("--json", "export", f"{guest.name}@latest", scratch / "rest",
                             "--salvage", saying="zeros for the ranges")
    lost, = json.loads(salvaged.stdout)["lost"]
    assert lost["offset"] == 2 * MIB and lost["length"] < MIB
    guest.model[2 * MIB:2 * MIB + lost["length"]] = bytes(lost["length"])
    assert_same_bytes((scratch / "rest").read_bytes(), guest.model)


def test_against_live_allows_for_a_writer_and_finds_a_real_difference(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--stores", "1")
    name = cluster.create("8M")
    cluster.ark("down")
    twin = make_cluster()
    shutil.copytree(cluster.dir, twin.dir, ignore=shutil.ignore_patterns("run", "*.sock", "*.img"))
    for device in cluster.dir.glob("*.img"):
        cluster.ark("exec", "cp", "--sparse=always", device, twin.dir)
    # Two futures of one cluster: the same stamps, and other bytes.
    for each, byte in ((twin, 1), (cluster, 2)):
        each.up()
        each.qemu_io(name, "write -P 7 0 8M", f"write -P {byte} {3 * MIB} 1024")
        each.ark("sync", name)
        assert each.json("verify", "--against-live")["lost"] == 0
    twin.ark("down")
    cluster.kill("store")
    shutil.rmtree(cluster.dir / "store-1")
    shutil.move(twin.dir / "store-1", cluster.dir)
    cluster.up()

    cluster.spawn("exec", "fio", "--name=guest", "--thread", "--ioengine=ark", f"--volume={name}",
                  "--rw=randwrite", "--size=2M", "--time_based", "--runtime=100", "--rate_iops=300")
    wait_until(lambda: cluster.json("info", name)["writer"], "the guest")
    found = json.loads(cluster.fails("verify", "--against-live", "--json", saying="differs").stdout)
    assert found["volumes"][0]["different"] == [{"offset": 3 * MIB, "length": 1024}]


def test_an_encrypted_store_needs_its_key(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--stores", "0")
    key, other, offline, store = (scratch / name for name in ("key", "other", "offline", "store"))
    fingerprint = cluster.json("key", "create", key)["fingerprint"]
    cluster.ark("key", "create", other)
    cluster.fails("key", "create", key, saying="exists")
    cluster.ark("store", "add", store, "--key-file", key)
    guest, moments = make_history(cluster, scratch, rng)
    guest.check(*moments)
    stored = b"".join(path.read_bytes() for path in store.iterdir())
    secrets = [guest.model[at:at + 16] for at in range(0, len(guest.model), 64 * 1024)]
    secrets = [guest.name.encode() + b"\x20", b"named", *filter(any, secrets)]
    assert len(secrets) > 5 and not any(secret in stored for secret in secrets)

    cluster.kill("store")
    key.rename(offline)
    cluster.fails("up", saying=f"encrypted with the key {fingerprint}")
    cluster.fails("--store-dir", store, "ls", saying=f"key {fingerprint}.*No such file.*--key-file")
    cluster.fails("--store-dir", store, "ls", "--key-file", other, saying="another key")
    cluster.fails("--store-dir", store, "ls", "--key-file", __file__, saying="not a key file")
    for point, contents in moments:
        assert_same_bytes(export(cluster, point, store, options=["--key-file", offline]), contents)
    offline.rename(key)
    cluster.up()
    assert cluster.json("verify")["lost"] == 0
    guest.check(*moments)


def test_a_store_is_replaced_and_a_lost_one_rebuilt_under_a_writer(cluster, scratch, rng):
    gone, gone_moments = make_history(cluster, scratch, rng)
    cluster.ark("rm", gone.name, "--yes")
    guest, moments = make_history(cluster, scratch, rng)
    moments.pop()
    guest.disk = cluster.open(guest.name)

    def expect_whole(*stores):
        guest.scribble()
        cluster.ark("wait")
        cluster.ark("sync", guest.name)
        for store in stores:
            guest.check(*moments, *gone_moments, stores=[store])
            guest.check_latest(stores=[store])

    cluster.fails("store", "rm", "store-1", "--yes", saying="drain")
    cluster.ark("store", "replace", "store-1", scratch / "third")
    expect_whole(scratch / "third")
    assert cluster.json("store", "ls")[0]["state"] == "drained"
    cluster.ark("store", "rm", "store-1", "--yes")

    # A blank disk in the same place.
    cluster.kill("store-2")
    shutil.rmtree(cluster.dir / "store-2")
    cluster.up()
    expect_whole(cluster.dir / "store-2")

    # A store that is gone for good.
    cluster.ark("store", "add", scratch / "fourth")
    cluster.kill("store-3")
    shutil.rmtree(scratch / "third")
    cluster.ark("store", "rm", "store-3", "--yes")
    expect_whole(scratch / "fourth")
    assert [store["name"] for store in cluster.json("store", "ls")] == ["store-2", "store-4"]
    assert cluster.status()["health"] == "ok"


def test_lanes_spread_a_volume_over_the_stores_and_survive_any_one(make_cluster, scratch, rng):
    cluster = make_cluster()
    cluster.up("--stores", "3")
    guest = Guest(cluster, scratch, rng, 130 * MIB)
    for stripe in range(3):
        guest.write(stripe * 64 * MIB, rng.randbytes(2 * MIB))
    guest.write(64 * MIB - 1024, rng.randbytes(4096))
    before = guest.synced_moment()
    stores = store_paths(cluster)
    assert all(4 * MIB < bytes_in(store) < 5 * MIB for store in stores)

    cluster.kill("store-1")
    cluster.freeze("agent")
    guest.scribble(20)
    cluster.kill("agent")
    cluster.up()
    guest.disk(f"write -q -z -u {MIB} {128 * MIB}")
    guest.model[MIB:129 * MIB] = bytes(128 * MIB)
    cluster.ark("sync", guest.name)
    guest.check(before)
    for missing in stores:
        guest.check_latest(stores=[store for store in stores if store != missing])
    for command in (["export", f"{guest.name}@latest", "-"], ["verify"]):
        cluster.fails("--store-dir", stores[0], *command, saying="lane . .* in none of these")


def test_the_documented_format_is_enough_to_read_layers_and_journal(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng, keep="continuous=1s")
    guest.scribble(20)
    guest.fill(3, MIB, MIB)
    cluster.ark("snapshot", "create", f"{guest.name}@merged")
    expected = {"merged": bytes(guest.model)}
    guest.scribble()
    moment, _ = guest.synced_moment()
    guest.scribble()
    wait_until(lambda: cluster.ark("export", moment, "-", check=False, text=False).returncode,
               "the journal to be merged")
    cluster.ark("hold", "create", guest.name, "journal")
    guest.scribble()
    guest.disk(f"truncate {4 * MIB}")
    guest.disk(f"truncate {8 * MIB}")
    guest.model[4 * MIB:] = bytes(4 * MIB)
    cluster.ark("snapshot", "create", f"{guest.name}@recent")
    expected["recent"] = bytes(guest.model)
    volume_id, store = cluster.json("info", guest.name)["id"], store_paths(cluster)[0]
    guest.disk.close()
    cluster.ark("down")
    for name, contents in expected.items():
        assert_same_bytes(read_snapshot(store, volume_id, name), contents, name)


def test_a_store_that_was_away_gets_the_snapshots_and_holds_that_it_missed(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    cluster.ark("sync", guest.name)
    cluster.kill("store-2")
    guest.scribble()
    cluster.ark("snapshot", "create", f"{guest.name}@away")
    away = (f"{guest.name}@away", bytes(guest.model))
    cluster.ark("restore", away[0], "thin", "--no-fill")
    cluster.ark("hold", "create", guest.name, "audit")
    guest.scribble()
    # What the agent kept for that store is lost, so the snapshot falls in its gap.
    cluster.kill("agent")
    cluster.up()
    cluster.ark("wait")
    cluster.kill("store-1")
    guest.check(away)
    assert [hold["tag"] for hold in cluster.json("hold", "ls", guest.name)] == ["audit"]
    assert_same_bytes(cluster.read("thin"), away[1])


def test_what_is_removed_while_a_store_is_away_stays_removed(cluster, scratch, rng):
    guest, _ = make_history(cluster, scratch, rng)
    cluster.ark("hold", "create", guest.name, "audit")
    cluster.kill("store-2")
    cluster.ark("snapshot", "rm", f"{guest.name}@named", "--yes")
    cluster.ark("hold", "release", guest.name, "audit")
    cluster.kill("store-1")
    cluster.up()
    assert cluster.json("snapshot", "ls", guest.name) == []
    cluster.ark("wait")
    for store in store_paths(cluster):
        timeline = cluster.json("--store-dir", store, "timeline", guest.name)
        assert timeline["points"] == timeline["holds"] == []


def test_a_snapshot_or_a_past_that_cannot_be_copied_is_reported(cluster, scratch, rng):
    def expect_degraded(saying):
        wait_until(lambda: saying in json.dumps(cluster.status()), f"the report '{saying}'")
        assert cluster.status()["health"] == "degraded"

    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    cluster.ark("sync", guest.name)
    cluster.kill("store-2")
    data = rng.randbytes(MIB)
    guest.write(0, data)
    cluster.ark("snapshot", "create", f"{guest.name}@once")
    once = (f"{guest.name}@once", bytes(guest.model))
    guest.fill(1)
    guest.disk.close()
    cluster.kill("agent")
    damaged = flip(cluster.dir / "store-1", data[:32])
    cluster.up()
    expect_degraded("only another store holds the snapshot 'once'")

    cluster.kill("store-2")
    shutil.rmtree(cluster.dir / "store-2")
    cluster.up()
    expect_degraded("its past cannot be copied yet")

    flip(cluster.dir / "store-1", damaged)
    cluster.ark("wait")
    guest.check(once, stores=[cluster.dir / "store-2"])


def test_a_store_that_the_manager_calls_down_is_not_waited_for(cluster, scratch, rng):
    guest, moments = make_history(cluster, scratch, rng)
    cluster.freeze("store-2")
    wait_until(lambda: cluster.json("store", "ls")[1]["state"] == "down", "the manager to notice")
    warning, = guest.timeline()["warnings"]
    assert "which is down" in warning
    guest.check(*moments)
    cluster.thaw("store-2")


def test_a_store_lost_after_a_restart_gets_the_past_of_idle_volumes(cluster, scratch, rng):
    guest, moments = make_history(cluster, scratch, rng)
    cluster.ark("restore", moments[0][0], "copy", "--wait")
    cluster.ark("down")
    cluster.up()
    cluster.kill("store-2")
    shutil.rmtree(cluster.dir / "store-2")
    cluster.up()
    cluster.ark("wait")
    guest.check(*moments, ("copy@latest", moments[0][1]), stores=[cluster.dir / "store-2"])
