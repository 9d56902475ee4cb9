"""The reconciler as a P4Runtime client, and the strictness of the server that it is tested on."""

import contextlib
import re
import signal

import grpc
import pytest
from google.protobuf import text_format

from fabric.client import GRAY, STABLE, BareClient, Reconciler, Refused, Tables, edited
from fabric.messages import SWITCH_CTL, p4, read_p4info
from fabric.network import Server, any_server
from harness import run, wait_until

# Two next hops, two groups, the shards and the VIP.
BASE_ENTRIES = 2 + 2 * 256 + 64 + 1
OK, INVALID, NOT_FOUND, EXISTS, DENIED, OUT_OF_RANGE = 0, 3, 5, 6, 7, 11


@pytest.fixture
def keep():
    with contextlib.ExitStack() as stack:
        yield lambda thing: stack.enter_context(contextlib.closing(thing))


@pytest.fixture
def start(scratch):
    with contextlib.ExitStack() as stack:
        def start_server(**options):
            server = Server(scratch, **options) if options else any_server(scratch)
            stack.callback(server.stop)
            return server
        yield start_server


@pytest.fixture
def tables():
    return Tables("10.99.0.1")


def gray_tenants(count, first=0):
    return dict.fromkeys(range(first, first + count), GRAY)


def apply_when_possible(reconciler, tables):
    def attempt():
        with contextlib.suppress(Refused):
            return reconciler.apply(tables)
    return wait_until(attempt, "the reconciler to succeed")


def write_p4info(path, change):
    info = read_p4info()
    change(info)
    path.write_bytes(info.SerializeToString() if path.suffix == ".bin"
                     else text_format.MessageToBytes(info))
    return path


def table_of(info, name):
    return next(table for table in info.tables if table.preamble.name == name)


def test_rules_go_in_batches_and_a_change_of_one_is_one_update(start, keep, tables):
    server = start()
    reconciler, bare = keep(Reconciler(server)), keep(BareClient(server))
    assert not reconciler("holds", tables)
    first = reconciler.apply(tables)
    assert first["loaded_program"] and first["inserted"] == BASE_ENTRIES

    def change():
        report = reconciler.apply(tables)
        assert bare.rows("gray_tenant") == {(0, tenant): [group]
                                            for tenant, group in tables.tenants.items()}
        return [report[key] for key in ("inserted", "modified", "deleted", "writes")]

    tables.tenants = gray_tenants(2500)
    assert change() == [2500, 0, 0, 3]
    assert change() == [0, 0, 0, 0]
    tables.tenants[0xffffffff] = GRAY
    assert change() == [1, 0, 0, 1]
    tables.tenants[0] = STABLE
    assert change() == [0, 1, 0, 1]
    del tables.tenants[256]
    assert not reconciler("holds", tables)
    assert change() == [0, 0, 1, 1]
    assert reconciler("holds", tables)


def test_the_program_its_p4info_and_the_sidecar_agree_on_the_tables(start, keep, tables):
    source = (SWITCH_CTL / "p4" / "pipeline.p4").read_text()
    declared = {name: (re.findall(r'(\w+) @name\("(\w+)"\)', body), int(size))
                for name, body, size in re.findall(r"table (\w+) {(.*?)size = (\d+)", source, re.S)}
    assert declared == {
        table.preamble.name: ([(field.Kind.Name(field.match_type).lower(), field.name)
                               for field in table.match_fields], table.size)
        for table in read_p4info().tables}

    reconciler = keep(Reconciler(start()))
    assumed = reconciler("sizes")
    reconciler.apply(tables)
    assert reconciler("sizes") == assumed


def test_a_successor_finds_nothing_to_do(start, keep, tables):
    server = start()
    tables.routes = {"0.0.0.0/0": 1, "0.0.0.0/1": 2, "10.1.2.3": 1}
    tables.sources = {(0, "0.0.0.0/0"): GRAY, (5, "10.0.0.0/8"): STABLE}
    tables.share = GRAY, 0
    with contextlib.closing(Reconciler(server)) as first:
        first.apply(tables)
    report = apply_when_possible(keep(Reconciler(server)), tables)
    assert (report["updates"], report["loaded_program"], report["other_program"]) == (0, 0, 0)


def test_drift_and_a_reboot_are_mended(start, keep, tables):
    # An option makes it a server that we have started, and so can reboot.
    server = start(own=False)
    reconciler = keep(Reconciler(server))
    tables.tenants = gray_tenants(3)
    reconciler.apply(tables)
    with contextlib.closing(BareClient(server)) as intruder:
        assert intruder.take_over()
        first, second, third = intruder.read("gray_tenant")
        assert intruder.write(("DELETE", first), ("MODIFY", edited(second, first_param=9)),
                              ("INSERT", edited(third, last_field=77))) == [OK] * 3
        wait_until(lambda: not reconciler("primary"), "the reconciler to stand down")
    report = apply_when_possible(reconciler, tables)
    assert [report[key] for key in ("drifted", "inserted", "modified", "deleted")] == [3, 1, 1, 1]

    server.stop()
    with pytest.raises(Refused, match="UNAVAILABLE"):
        reconciler.apply(tables, audit=True)
    server.start()
    report = reconciler.apply(tables)
    assert report["loaded_program"] and report["inserted"] == BASE_ENTRIES + 3


def test_drift_without_a_change_of_primary_is_found_by_an_audit_or_a_failed_write(
        start, keep, tables):
    server = start()
    reconciler, bare = keep(Reconciler(server)), keep(BareClient(server))
    tables.tenants = gray_tenants(1)
    reconciler.apply(tables)
    # As a switch's own shell could, it writes in the primary's name.
    bare.election_id = bare.bid(0).election_id
    entry, = bare.read("gray_tenant")
    assert bare.write(("DELETE", entry)) == [OK]
    assert reconciler.apply(tables)["updates"] == 0
    assert reconciler.apply(tables, audit=True)["drifted"] == 1

    assert bare.write(("INSERT", edited(entry, last_field=5, first_param=STABLE))) == [OK]
    tables.tenants = gray_tenants(10)
    assert reconciler.apply(tables)["modified"] == 1
    assert reconciler("holds", tables)


def test_one_of_two_sidecars_is_primary_and_the_other_succeeds_it(start, keep, tables):
    server = start()
    first = keep(Reconciler(server))
    first.apply(tables)
    # Each has a new random id, and none may win by it.
    for _ in range(3):
        second = keep(Reconciler(server))
        with pytest.raises(Refused, match="another client is primary"):
            second.apply(tables)
        assert second("holds", tables) and first("primary")
        first.close()
        wait_until(lambda: second("primary"), "the backup to take over")
        assert second.apply(tables)["updates"] == 0
        first = second

    first.process.send_signal(signal.SIGSTOP)
    second = keep(Reconciler(server))
    second("take_over")
    tables.tenants = {1: GRAY}
    assert second.apply(tables)["inserted"] == 1
    first.process.send_signal(signal.SIGCONT)
    tables.tenants = {2: GRAY}
    with pytest.raises(Refused, match="another client is primary|PERMISSION_DENIED"):
        first.apply(tables)
    assert list(keep(BareClient(server)).rows("gray_tenant")) == [(0, 1)]


def test_ids_and_sizes_are_the_switchs_and_an_overflow_writes_nothing(start, keep, tables, scratch):
    def renumber(info):
        for table in info.tables:
            table.preamble.id += 1000
            table.preamble.name = "pipe.Ingress." + table.preamble.name
            for field in table.match_fields:
                field.id = 20 - field.id
            table.action_refs[0].id += 500
            if table.preamble.alias == "gray_tenant":
                table.size = 10
        for action in info.actions:
            action.preamble.id += 0 if action.preamble.name == "NoAction" else 500
            for param in action.params:
                param.id = 20 - param.id

    server = start(own=True)
    with contextlib.closing(Reconciler(
            server, p4info_file=write_p4info(scratch / "other.bin", renumber))) as loader:
        loader.apply(tables)
    reconciler = keep(Reconciler(server))
    tables.tenants = gray_tenants(10)
    report = apply_when_possible(reconciler, tables)
    assert report["other_program"] and report["updates"] == 10

    before = server.control()
    tables.tenants = gray_tenants(11)
    tables.shards[0] = GRAY
    with pytest.raises(Refused, match="need 11 entries in .* gray_tenant, which holds 10"):
        reconciler.apply(tables)
    assert server.control() == before
    # A full table's entries can still be exchanged.
    tables.tenants = gray_tenants(10, first=5)
    assert reconciler.apply(tables)["updates"] == 11

    reconciler.close()
    replacer = keep(Reconciler(server, replace_program=True))
    assert apply_when_possible(replacer, tables)["loaded_program"]
    assert not replacer.apply(tables, audit=True)["loaded_program"]
    assert server.control()["refused"] == 0


def test_a_failed_update_is_named_and_nothing_that_needs_it_is_written(start, keep, tables):
    server = start(own=True)
    reconciler = keep(Reconciler(server, batch_updates=10000))
    reconciler.apply(tables)
    # A hash table may fill up before its nominal size.
    server.control(sizes={"bucket": 600})
    tables.groups |= {group: [1] for group in range(3, 33)}
    tables.shards[5] = 3
    with pytest.raises(Refused, match=r"table bucket: 7592 of 7680 updates failed, first INSERT "
                                      r"\d+: bucket is full \(RESOURCE_EXHAUSTED\)"):
        reconciler.apply(tables)
    assert keep(BareClient(server)).rows("shard")[0, 5] == [STABLE]
    server.control(sizes={"bucket": 65536})
    assert reconciler.apply(tables)["updates"] == 7592 + 1


def test_a_switch_that_hangs_is_given_up_and_found_again(start, keep, tables):
    server = start(own=True)
    reconciler = keep(Reconciler(server, call_limit_ms=1500))
    apply_when_possible(reconciler, tables)
    server.control(stall_after=2)
    tables.tenants = gray_tenants(5)
    with pytest.raises(Refused, match="DEADLINE_EXCEEDED"):
        reconciler.apply(tables)
    server.control(resume=1)
    apply_when_possible(reconciler, tables)
    assert len(keep(BareClient(server)).read("gray_tenant")) == 5
    assert server.control()["refused"] == 0


def test_tls_checks_both_sides(start, keep, tables, scratch):
    def issue(name, authority=None):
        signer = ["-CA", f"{authority}.pem", "-CAkey", f"{authority}.key"] if authority else []
        run("openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
            "-nodes", "-subj", f"/CN={name}", "-addext", f"subjectAltName=DNS:{name}", "-keyout",
            f"{name}.key", "-out", f"{name}.pem", *signer, cwd=scratch)
        return {"certificate_file": scratch / f"{name}.pem", "key_file": scratch / f"{name}.key"}

    issue("ca")
    stranger = issue("stranger")
    server = start(tls=[scratch / "ca.pem", *issue("tofino", "ca").values()])
    right = {"ca_file": scratch / "ca.pem", "server_name": "tofino", **issue("sidecar", "ca")}
    anonymous = {"certificate_file": "", "key_file": ""}
    for wrong in (stranger, anonymous, {"server_name": "other"}, {"ca_file": "", **anonymous},
                  {"ca_file": scratch / "stranger.pem"}):
        with pytest.raises(Refused, match="UNAVAILABLE"):
            keep(Reconciler(server, **right | wrong)).apply(tables)
    assert keep(Reconciler(server, **right)).apply(tables)["inserted"] == BASE_ENTRIES


def test_wrong_options_and_programs_are_refused_by_name(start, keep, tables, scratch):
    def changed(name, change):
        return {"p4info_file": write_p4info(scratch / name, change)}

    server = start(own=True)
    (scratch / "junk").write_text("tables {\n  colour: 1\n}\n")
    for options, saying in [
        ({"address": "nowhere"}, "neither HOST:PORT nor unix:PATH"),
        ({"device_id": 2}, r"no device 2 \(NOT_FOUND\)"),
        ({"batch_updates": 0}, "from 1 to 10000 updates"),
        ({"ca_file": scratch / "junk"}, "junk is not a PEM file"),
        ({"key_file": scratch / "junk"}, "go together"),
        ({"device_config_file": ""}, "takes both"),
        ({"device_config_file": scratch / "absent"}, "absent: No such file"),
        ({"p4info_file": "", "device_config_file": ""}, "it has no program"),
        ({"p4info_file": scratch / "junk"}, "junk:2: .*colour"),
        (changed("a", lambda info: info.tables.remove(table_of(info, "shard"))),
         "table shard: it is missing"),
        (changed("b", lambda info: setattr(table_of(info, "vip").match_fields[0], "bitwidth", 128)),
         "table vip: it has no field address of 32 bits"),
        (changed("c", lambda info: table_of(info, "vip").match_fields.add()),
         "2 fields instead of 1"),
        (changed("d", lambda info: setattr(table_of(info, "route").match_fields[0], "match_type",
                                           p4.P4Info.MatchField.TERNARY)),
         "address is not matched by prefix"),
    ]:
        with contextlib.closing(Reconciler(server, **options)) as reconciler:
            with pytest.raises(Refused, match=saying):
                reconciler("take_over")
                reconciler.apply(tables)
    assert server.control()["loads"] == 0


def test_plain_text_to_another_host_is_refused_before_any_connection(start, keep):
    # This verb never connects, so only the check of the options can refuse it.
    with pytest.raises(Refused, match="not on this host, so it needs TLS"):
        keep(Reconciler(start(own=True), address="10.78.0.254:9559"))("primary")


def test_the_test_server_refuses_what_a_real_one_may(start, keep, tables):
    def code_of(call):
        with pytest.raises(grpc.RpcError) as failure:
            call()
        return failure.value.code().name

    server = start(own=True)
    bare = keep(BareClient(server))
    assert code_of(lambda: bare.read("vip")) == "FAILED_PRECONDITION"
    tables.routes = {"10.0.0.0/8": 1}
    keep(Reconciler(server)).apply(tables)
    shard, route = edited(bare.read("shard")[0], last_field=1), bare.read("route")[0]
    assert bare.bid(0).status.code == EXISTS
    assert code_of(lambda: bare.write(("DELETE", shard))) == "PERMISSION_DENIED"
    assert bare.bid(9).status.code == OK
    assert code_of(lambda: keep(BareClient(server)).bid(9)) == "INVALID_ARGUMENT"
    atomic = p4.WriteRequest.FromString(b"\x28\x02")
    assert code_of(lambda: bare.call("Write", atomic)) == "UNIMPLEMENTED"

    def altered(entry, change):
        change(copy := edited(entry))
        return copy

    for kind, entry, code in [
        ("MODIFY", shard, OK),
        ("INSERT", shard, EXISTS),
        ("UNSPECIFIED", shard, INVALID),
        ("MODIFY", edited(shard, last_field=b"\0\1"), OUT_OF_RANGE),
        ("MODIFY", edited(shard, last_field=b""), OUT_OF_RANGE),
        ("INSERT", edited(shard, last_field=64), OUT_OF_RANGE),
        ("MODIFY", edited(shard, first_param=1 << 16), OUT_OF_RANGE),
        ("MODIFY", altered(shard, lambda each: each.match.pop()), INVALID),
        ("MODIFY", altered(shard, lambda each: each.match.append(shard.match[0])), INVALID),
        ("MODIFY", altered(shard, lambda each: each.action.CopyFrom(route.action)), INVALID),
        ("MODIFY", altered(shard, lambda each: each.action.action.params.pop()), INVALID),
        ("MODIFY", altered(shard, lambda each: setattr(each, "priority", 1)), INVALID),
        ("MODIFY", altered(shard, lambda each: setattr(each, "is_default_action", True)), DENIED),
        ("INSERT", edited(route, last_field=1), INVALID),
        *(("DELETE", altered(route, lambda each: setattr(each.match[0].lpm, "prefix_len", length)),
           code) for length, code in [(0, INVALID), (4, INVALID), (9, NOT_FOUND)]),
    ]:
        assert bare.write((kind, entry)) == [code], (kind, entry)
    assert sorted(bare.write(("MODIFY", shard), ("MODIFY", shard))) == [OK, INVALID]
