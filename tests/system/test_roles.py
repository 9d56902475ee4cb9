"""Each role is refused what it must not do, and a lock holds against the cluster's own
administrator."""

import re
import shutil
import struct
import time

import pytest

from callers import PROTOS, Caller, body_of, grpc_ports, messages
from harness import ROOT, Cluster, crc32c, run, wait_until

MEMBERS = {"administrator", "hypervisor", "read-only", "manager", "storage", "switch"}
ADMINISTERS = {"administrator", "manager"}
ATTACHES = ADMINISTERS | {"hypervisor"}
FEEDS = {"administrator", "hypervisor"}
# As docs/security.md has it. By daemon, then by who may call.
ALLOWED = {
    "manager": [
        (MEMBERS, "Manager/GetVolume Manager/ListVolumes Manager/GetCatalog Manager/GetStatus "
                  "Admin/GetTopology Admin/GetRebalance Admin/Inspect Admin/ChangeSettings "
                  "Admin/ChangeMaintenance Access/List"),
        (ATTACHES, "Manager/CreateVolume Manager/ResizeVolume Manager/UpdateVolumes "
                   "Manager/AcquireWriter Manager/ReleaseWriter"),
        ({"hypervisor"}, "Manager/AgentSession"),
        ({"storage"}, "Manager/RegisterDevice Manager/RegisterStore Manager/ServerSession "
                      "Manager/StoreSession"),
        (ADMINISTERS, "Manager/RemoveVolume Admin/CreatePool Admin/SetPool Admin/RemovePool "
                      "Admin/ChangeDevice Admin/ChangeStore Admin/RemoveNode Admin/StartScrub"),
        (MEMBERS | {"etcd"}, "Access/Watch Access/Refresh"),
        ({"token"}, "Access/Join"),
        ({"administrator"}, "Access/Issue Access/Change"),
        ({"administrator", "read-only"}, "Audit/Read")],
    "store-1": [
        (MEMBERS, "Store/Query Store/Diff"),
        (FEEDS, "Store/Open Store/Append Store/Keep"),
        ({"administrator"}, "Store/Verify"),
        ({"storage"}, "Store/Fetch"),
        (set(), "StoreAdministration/ShortenLock StoreAdministration/TrustPeers"),
        ({"administrator", "read-only"}, "Audit/Read")],
    "agent": [
        (MEMBERS, "Agent/GetActivity"),
        ({"hypervisor"}, "Agent/Sync"),
        ({"administrator", "read-only"}, "Audit/Read")],
}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A cluster, with a credential of each role in `files`."""
    cluster = Cluster(tmp_path_factory.mktemp("roles") / "ark")
    try:
        cluster.up("--chunk-servers", "1", "--device-size", "128M")
        cluster.files = {role: cluster.dir.parent / role for role in (*MEMBERS, "etcd", "token")}
        for role in (*MEMBERS, "etcd"):
            cluster.ark("credential", "issue", f"a-{role}", "--role", role, "--output",
                        cluster.files[role], *(["--address", "127.0.0.1"] * (role == "etcd")))
        cluster.ark("node", "token", "a-token", "--output", cluster.files["token"])
        yield cluster
    finally:
        print(cluster.logs(15))
        cluster.destroy()


def acting_as(cluster, credential):
    return {"env": cluster.env | {"ARK_CREDENTIAL": str(credential)}}


def facts_of(cluster, name, **changes):
    """As the first store has them."""
    store = messages("store")
    with Caller(cluster, grpc_ports(cluster)["store-1"], cluster.credential("administrator")) as at:
        reply = store.QueryReply.FromString(at.call("Store/Query", store.QueryRequest(name=name)))
    history, = reply.histories
    history.facts.MergeFrom(store.Facts(**changes))
    return history.facts


def gap_at(history, epoch, sequence=0):
    """An append that moves the history's head there."""
    table = struct.pack("<IIQQqQQ", 10, 0, epoch, sequence, time.time_ns(), 0, history.facts.size)
    rest = struct.pack("<HH6I", 1, 0, 1, 0, 0, len(table), len(table), crc32c(table))
    return messages("store").AppendRequest(
        key=key_of(history.facts), serial=history.position.serial,
        batches=[b"ARKB" + struct.pack("<I", crc32c(rest)) + rest + table])


def key_of(facts):
    return {"cluster": facts.cluster, "volume": facts.volume}


def histories_at(caller, name):
    store = messages("store")
    return store.QueryReply.FromString(
        caller.call("Store/Query", store.QueryRequest(name=name))).histories


def test_every_method_admits_its_roles_and_no_other(own):
    declared = {f"{service}/{method}" for path in PROTOS for service, body in re.findall(
        r"^service (\w+) \{(.*?)^\}", (ROOT / path).read_text(), re.S | re.M)
        for method in re.findall(r"^  rpc (\w+)", body, re.M)}
    assert declared == {method for rows in ALLOWED.values() for _, methods in rows
                        for method in methods.split()}
    ports = grpc_ports(own)
    for daemon, rows in ALLOWED.items():
        for role, credential in own.files.items():
            with Caller(own, ports[daemon], credential) as caller:
                for roles, methods in rows:
                    for method in methods.split():
                        # Malformed, so that whoever is admitted changes nothing.
                        failure = caller.failure(method, b"\xff")
                        assert ("has the role" in failure) == (role not in roles), (
                            role, method, failure)
                        assert "does not exist" not in failure and "UNAVAILABLE" not in failure


def test_a_reader_sees_the_cluster_and_changes_nothing(own):
    name, reader = own.create("8M"), acting_as(own, own.files["read-only"])
    own.qemu_io(name, "write 0 4k")
    own.ark("snapshot", "create", f"{name}@kept")
    for command in (["ls"], ["status"], ["timeline", name], ["cluster", "set"], ["pool", "ls"]):
        own.ark(*command, **reader)
    for command in (["create", "other", "8M"], ["rm", name], ["snapshot", "rm", f"{name}@kept"],
                    ["policy", "set", name, "--keep", "none"], ["rebalance", "pause"],
                    ["node", "token", "other"], ["credential", "revoke", "agent"]):
        own.fails(*command, "--yes", saying="permission denied: 'a-read-only'", **reader)
    assert [each["name"] for each in own.json("snapshot", "ls", name)] == ["kept"]


def test_a_hypervisor_destroys_nothing_and_is_no_other_node(own):
    name, host = own.create("8M"), acting_as(own, own.files["hypervisor"])
    own.qemu_io(name, "write 0 4k")
    own.ark("snapshot", "create", f"{name}@kept", **host)
    own.ark("hold", "create", name, "case")
    for command in (["rm", name], ["snapshot", "rm", f"{name}@kept"], ["limit", name, "--iops", 1],
                    ["hold", "release", name, "case"], ["hold", "create", name, "case"],
                    ["policy", "set", name, "--keep", "continuous=1s"], ["pool", "rm", "default"]):
        own.fails(*command, "--yes", saying="permission denied: 'a-hypervisor'", **host)

    manager, store, ports = messages("manager"), messages("store"), grpc_ports(own)
    true = facts_of(own, name)
    with own.open(name), Caller(own, ports["manager"], own.files["hypervisor"]) as caller:
        epoch = manager.VolumeAndMap.FromString(caller.call(
            "Manager/GetVolume", manager.GetVolumeRequest(name=name))).volume.writer_epoch
        for method, request in {
            "AgentSession": manager.AgentHeartbeat(agent="agent"),
            "AcquireWriter": manager.AcquireWriterRequest(name=name, holder={"agent": "agent"}),
            "ReleaseWriter": manager.ReleaseWriterRequest(id=true.volume, writer_epoch=epoch),
            "ResizeVolume": manager.ResizeVolumeRequest(id=true.volume, writer_epoch=epoch),
        }.items():
            assert "cannot act as node 'agent'" in caller.failure(f"Manager/{method}", request)

    forged = facts_of(own, name, revision=1 << 60, removed=time.time_ns(), policy="continuous=1s")
    with Caller(own, ports["store-1"], own.files["hypervisor"]) as caller:
        caller.call("Store/Open", store.OpenRequest(facts=forged))
        history, = store.QueryReply.FromString(
            caller.call("Store/Query", store.QueryRequest(name=name, facts=[forged]))).histories
        assert (history.facts.removed, history.facts.policy) == (0, true.policy)
        ids = [each.id for each in (*history.pins, *history.holds)]
        request = store.KeepRequest(key={"cluster": true.cluster, "volume": true.volume},
                                    removed=ids)
        assert len(ids) == 2 and "permission denied" in caller.failure("Store/Keep", request)
        request.add_snapshot.CopyFrom(history.pins[0])
        caller.call("Store/Keep", request)
    assert len(own.json("snapshot", "ls", name)) == len(own.json("hold", "ls", name)) == 1


def test_a_hypervisor_cannot_remove_or_hide_by_means_of_a_decoy(own):
    name, store = own.create("8M"), messages("store")
    own.qemu_io(name, "write 0 4k")
    own.ark("snapshot", "create", f"{name}@kept")
    own.ark("hold", "create", name, "case")
    with Caller(own, grpc_ports(own)["store-1"], own.files["hypervisor"]) as caller:
        victim, = histories_at(caller, name)
        key, hold = key_of(victim.facts), victim.holds[0].id
        for number, each in enumerate((victim.pins[0].id, hold)):
            pin = f"ark-restore.1.{number}"
            caller.call("Store/Keep",
                        store.KeepRequest(key=key, add_snapshot={"snapshot": pin, "id": each}))
            caller.call("Store/Keep", store.KeepRequest(key=key, remove_snapshot=pin))
        assert "not for snapshots" in caller.failure("Store/Keep", store.KeepRequest(
            key=key, add_snapshot={"snapshot": "decoy", "id": hold}))
        assert len(own.json("snapshot", "ls", name)) == len(own.json("hold", "ls", name)) == 1

        own.ark("rm", name, "--yes")
        own.ark("create", name, "8M")
        heir, = wait_until(lambda: [each.facts for each in histories_at(caller, name)
                                    if each.facts.volume != victim.facts.volume], "its history")
        assert "has a snapshot of that name" in caller.failure("Store/Keep", store.KeepRequest(
            key=key_of(heir), add_snapshot={"snapshot": "kept", "id": 1}))


def test_a_hypervisor_opens_no_history_that_the_manager_has_not_placed(own):
    name, store = own.create("8M"), messages("store")
    own.qemu_io(name, "write 0 4k")
    own.ark("sync", name)
    true = facts_of(own, name)
    with Caller(own, grpc_ports(own)["store-1"], own.files["hypervisor"]) as caller:
        for request in (store.OpenRequest(facts=facts_of(own, name, volume=true.volume + 1)),
                        store.OpenRequest(facts=facts_of(own, name, lanes=2), lane=1)):
            assert "has not given this store" in caller.failure("Store/Open", request)
        assert len(histories_at(caller, name)) == 1


def test_a_hypervisor_cannot_shut_out_a_volumes_writers(cluster, scratch):
    name, credential = cluster.create("8M"), scratch / "other"
    cluster.ark("credential", "issue", "other", "--role", "hypervisor", "--output", credential)
    cluster.qemu_io(name, "write 0 4k")
    with Caller(cluster, grpc_ports(cluster)["store-1"], credential) as caller:

        def refusal(epochs, sequence=0):
            def attempt():
                history, = histories_at(caller, name)
                request = gap_at(history, history.facts.writer_epoch + epochs, sequence)
                failure = caller.failure("Store/Append", request)
                return "open it again" not in failure and (failure or "taken")
            return wait_until(attempt, "an append at the history's position")

        with cluster.open(name):
            cluster.ark("sync", name)
            wait_until(lambda: histories_at(caller, name)[0].facts.writer_epoch >= 2, "the writer")
            assert "writes that volume" in refusal(0, 2**64 - 1)
            for epochs in 1, 2**63:
                assert "knows of no writer" in refusal(epochs)
        # Without a manager it may have missed a few writers.
        cluster.kill("manager")
        assert "knows of no writer" in refusal(17)
        assert refusal(16) == "taken"
        assert "knows of no writer" in refusal(17)


def test_a_store_that_lags_takes_a_new_writers_history_without_a_manager(cluster):
    name, store = cluster.create("8M"), grpc_ports(cluster)["store-1"]
    cluster.qemu_io(name, "write 0 4k")
    cluster.ark("sync", name)
    before = facts_of(cluster, name).writer_epoch
    credential = cluster.credential("hypervisor")
    cluster.freeze("store-1")
    with cluster.open(name) as guest, Caller(cluster, store, credential) as at:
        cluster.kill("manager")
        cluster.thaw("store-1")
        guest("write 0 4k")

        def has_the_write():
            point = histories_at(at, name)[0].position.complete
            return point.epoch > before and point.sequence > 0
        wait_until(has_the_write, "the store to get the write")


def test_the_audit_log_names_who_destroyed_what_and_who_was_refused(own):
    name = own.create("8M")
    own.qemu_io(name, "write 0 4k")
    own.ark("snapshot", "create", f"{name}@old")
    alice = acting_as(own, own.files["administrator"])
    stubborn = own.dir / "stubborn.pem"
    own.ark("credential", "issue", "stubborn", "--role", "read-only", "--output", stubborn)
    since = time.time()
    for _ in range(5):
        own.fails("rm", name, "--yes", saying="denied", **acting_as(own, stubborn))
    own.ark("snapshot", "rm", f"{name}@old", "--yes", **alice)
    own.ark("rm", name, "--yes", **alice)
    own.kill("manager", "store")
    own.up()
    entries = [(each["daemon"], each["caller"], each["outcome"], each["act"])
               for each in own.json("audit", "--since", f"{since:.6f}")]
    assert entries[0] == ("manager", "stubborn", "refused", "/ark.v1.Manager/RemoveVolume")
    # The log's minute may have ended among them.
    assert entries.count(entries[0]) <= 2
    assert sorted(each for each in entries if each != entries[0]) == [
        ("manager", "a-administrator", "done", f"remove volume '{name}'"),
        *((store, "a-administrator", "done", f"remove the snapshot 'old' of volume '{name}'")
          for store in ("store-1", "store-2"))]


def test_only_a_stores_own_administrator_shortens_a_lock(cluster, scratch):
    keeper, impostor = scratch / "keeper", scratch / "impostor"
    for path in keeper, impostor:
        cluster.ark("store", "new-admin", "keeper", "--output", path)
    for store in ("store-1", "store-2"):
        shutil.copy(f"{keeper}.crt", cluster.dir / store / "administrator.crt")
    cluster.kill("store")
    cluster.up()
    name = cluster.create("8M")
    cluster.ark("policy", "set", name, "--lock", "1h", "--yes")
    cluster.qemu_io(name, "write -P 7 0 1M")
    cluster.ark("snapshot", "create", f"{name}@kept")
    ports, manager, store = grpc_ports(cluster), messages("manager"), messages("store")
    shorten = "store", "shorten-lock", ports["store-1"], name, "--to", "0", "--yes"

    cluster.fails("policy", "set", name, "--lock", "1s", "--yes", saying="locked")
    cluster.fails(*shorten, saying="takes store-administrator")
    cluster.fails(*shorten, saying="administrator.crt", **acting_as(cluster, impostor))
    cluster.fails("credential", "issue", "me", "--role", "store-administrator", "--output",
                  scratch / "me", saying="cannot appoint", status=2)
    # An administrator can get the authority's key, by making a manager.
    (scratch / "template").write_text('cn = "keeper"\nserial = 0x4000000000000001\nsigning_key\n'
                                      'dns_name = "store-administrator.role.ark"\n')
    authority = messages("access").Body.FromString(body_of(cluster.credential("manager")))
    (scratch / "ca.key").write_text(authority.authority_key)
    minted = run("certtool", "--generate-certificate", "--load-privkey", impostor, "--template",
                 scratch / "template", "--load-ca-privkey", scratch / "ca.key",
                 "--load-ca-certificate", cluster.dir / "credentials/ca.pem").stdout
    (scratch / "minted").write_text(minted + impostor.read_text())
    with Caller(cluster, ports["store-1"], scratch / "minted") as caller:
        assert "has the role nobody" in caller.failure("StoreAdministration/ShortenLock")

    owner = cluster.credential("administrator")
    with Caller(cluster, ports["manager"], owner) as caller:
        caller.call("Manager/UpdateVolumes", manager.UpdateVolumesRequest(
            changes=[{"name": name, "retention": "continuous=1s"}]))
    forged = facts_of(cluster, name, revision=1 << 60, removed=1, policy="continuous=1s,lock=1s")
    with Caller(cluster, ports["store-1"], owner) as caller:
        history, = store.QueryReply.FromString(
            caller.call("Store/Query", store.QueryRequest(name=name, facts=[forged]))).histories
        assert history.facts.removed and history.lock == 3600 * 10**9
        caller.call("Store/Keep", store.KeepRequest(
            key={"cluster": forged.cluster, "volume": forged.volume},
            removed=[pin.id for pin in history.pins]))
    cluster.fails("snapshot", "rm", f"{name}@kept", "--yes", saying="lock keeps")
    cluster.qemu_io(f"{name}@kept", "read -P 7 0 1M")

    cluster.fails("ls", saying="does not answer", **acting_as(cluster, keeper))
    for each in ("store-1", "store-2"):
        cluster.ark(*shorten[:2], ports[each], *shorten[3:], **acting_as(cluster, keeper))
    cluster.ark("snapshot", "rm", f"{name}@kept", "--yes")
    acts = cluster.json("audit", "--store", ports["store-1"], **acting_as(cluster, keeper))
    assert [each["caller"] for each in acts if "shorten the lock" in each["act"]] == ["keeper"]


def test_a_copy_replaces_a_locked_history_only_by_leave_of_the_stores_administrator(
    cluster, scratch
):
    keeper, folder = scratch / "keeper", cluster.dir / "store-1"
    cluster.ark("store", "new-admin", "keeper", "--output", keeper)
    name = cluster.create("8M")
    cluster.ark("policy", "set", name, "--lock", "1h", "--yes")
    cluster.qemu_io(name, "write -P 7 0 1M")
    cluster.ark("snapshot", "create", f"{name}@early")
    cluster.qemu_io(name, "write -P 8 0 1M")
    cluster.ark("sync", name)
    # An empty store catches up with the present, and wants the past from the other.
    cluster.kill("store-1")
    shutil.rmtree(folder)
    folder.mkdir()
    shutil.copy(f"{keeper}.crt", folder / "administrator.crt")
    cluster.up()
    wait_until(lambda: "trust-peers" in str(cluster.status()["problems"]), "the store to refuse")
    address = grpc_ports(cluster)["store-1"]
    cluster.ark("store", "trust-peers", address, **acting_as(cluster, keeper))
    cluster.ark("wait")
    cluster.kill("store-2")
    cluster.qemu_io(f"{name}@early", "read -P 7 0 1M")
