"""Guests under a real libvirtd, with stock QEMU running as an unprivileged user."""

import hashlib
import json
import os
import shutil
import socket
import struct
import time
import zlib
from pathlib import Path

from harness import MIB, PATIENCE, crc32c, run, wait_until
from virt.fixtures import host, site  # noqa: F401
from virt.guests import STOCK, ark_disk, bare, emulator_of, linux

# flake8: noqa: F811 (pytest finds a fixture by the name of a parameter)


def file_disk(path, target, form):
    return f"""<disk type='file'><driver name='qemu' type='{form}'/><source file='{path}'/>
               <target dev='{target}' bus='virtio'/></disk>"""


def group(cluster, name):
    return next((sorted(each["volumes"]) for each in cluster.json("group", "ls")
                 if each["name"] == name), None)


def paths(cluster):
    return {each["volume"]: each["path"] for each in cluster.status()["attachments"]
            if not each["volume"].endswith(".libvirt")}


def snapshots(cluster, domain):
    return {each["name"]: each["consistency"]
            for each in cluster.json("libvirt", "snapshots", domain)}


def define_bare(host, name, *devices, disks=1, **options):
    volumes = [host.cluster.create("4M") for _ in range(disks)]
    elements = [ark_disk(host.cluster, each, f"vd{'abc'[i]}") for i, each in enumerate(volumes)]
    host.define(bare(name, emulator_of(host.cluster, volumes[0]), *elements, *devices, **options))
    return volumes


def virsh_snapshot(host, domain, name, *flags, disks=("vda",)):
    specs = [word for disk in disks for word in ("--diskspec", f"{disk},snapshot=manual")]
    memory = f"/var/lib/libvirt/qemu/snapshot/{time.monotonic_ns()}.mem"
    host.virsh("snapshot-create-as", domain, name, "--memspec", memory, *specs, *flags)
    return host.path(memory)


def guest_writes(host, domain, fill):
    host.virsh("qemu-monitor-command", "--hmp", domain, "qemu-io -d "
               f'/machine/peripheral/virtio-disk0/virtio-backend "write -P {fill} 0 4k"')


def make_qcow2_guest(host, name, *devices):
    """Defines a guest that knows nothing of Ark, with an ext4 on each of two images."""
    folder = host.folder / name
    (folder / "files").mkdir(parents=True)
    (folder / "files/note").write_text("adopted")
    run("/sbin/mkfs.ext4", "-q", "-b", "4096", "-d", folder / "files", folder / "data", "32M")
    run("qemu-img", "convert", "-O", "qcow2", folder / "data", folder / "base")
    run("qemu-img", "create", "-f", "qcow2", "-F", "qcow2", "-b", "base", folder / "root")
    host.define(linux(host.folder, name, STOCK, file_disk(folder / "root", "vda", "qcow2"),
                      file_disk(folder / "data", "vdb", "raw"), *devices))
    return [folder / each for each in ("base", "root", "data")]


MOUNT = "mkdir -p /a /b; mount /dev/vda /a; mount /dev/vdb /b"


def await_disk(name):
    """A shell command. The node of a plugged disk appears before it can be opened."""
    return f"until head -c 1 /dev/{name} >/dev/null 2>&1; do sleep 0.1; done"


def test_adopted_guest_runs_natively_and_confined_through_every_disk_operation(host):
    cluster = host.cluster
    images = make_qcow2_guest(host, "web")
    digests = [hashlib.sha256(each.read_bytes()).digest() for each in images]
    assert cluster.json("libvirt", "adopt", "web")["volumes"] == ["web-vda", "web-vdb"]
    assert group(cluster, "web") == ["web-vda", "web-vdb"]
    host.virsh("start", "web")
    assert host.shell("web", f"{MOUNT}; cat /a/note /b/note") == "adoptedadopted"
    cluster.fails("libvirt", "adopt", "web", saying="running.*virsh shutdown")
    assert paths(cluster) == {"web-vda": "native", "web-vdb": "native"}
    status = Path(f"/proc/{host.qemu_pid('web')}/status").read_text()
    assert "Uid:\t64055\t64055" in status and "Seccomp:\t2" in status

    host.shell("web", "yes | head -c 8388608 >/a/big; sync")
    counters = dict(line.split()[1:] for line in host.virsh("domblkstat", "web", "vda").stdout
                    .strip().splitlines())
    assert int(counters["wr_bytes"]) >= 8 * MIB
    full = cluster.json("info", "web-vda")["allocated"]
    host.shell("web", "rm /a/big; sync; fstrim /a")
    assert cluster.json("info", "web-vda")["allocated"] <= full - 7 * MIB

    host.virsh("blockresize", "web", "vdb", "48M")
    assert cluster.json("info", "web-vdb")["size"] == 48 * MIB
    wait_until(lambda: host.shell("web", "blockdev --getsize64 /dev/vdb") == str(48 * MIB), "48M")

    extra = cluster.create("4M")
    host.virsh("attach-device", "web", "/dev/stdin", input=ark_disk(cluster, extra, "vdc"))
    host.shell("web", f"{await_disk('vdc')}; echo plugged >/dev/vdc; sync")
    wait_until(lambda: group(cluster, "web") == [extra, "web-vda", "web-vdb"], "the group to grow")

    plain = host.folder / "plain"
    plain.write_bytes(b"not Ark's\n".ljust(MIB, b"\0"))
    cluster.spawn("exec", "nbdkit", "-f", "-U", "/run/plain.sock", "file", plain)
    wait_until(host.path("/run/plain.sock").exists, "nbdkit")
    host.path("/run/plain.sock").chmod(0o666)
    host.virsh("attach-device", "web", "/dev/stdin", input="""<disk type='network'>
        <source protocol='nbd' name='ark/web-vda'><host transport='unix' socket='/run/plain.sock'/>
        </source><driver type='raw'/><target dev='vdd' bus='virtio'/></disk>""")
    assert host.shell("web", f"{await_disk('vdd')}; head -n 1 /dev/vdd") == "not Ark's"

    host.virsh("detach-disk", "web", "vdc")
    wait_until(lambda: group(cluster, "web") == ["web-vda", "web-vdb"], "the group to shrink")
    assert extra not in paths(cluster) and cluster.read(extra).startswith(b"plugged")
    host.virsh("destroy", "web")
    assert [hashlib.sha256(each.read_bytes()).digest() for each in images] == digests
    cluster.ark("sync", "web-vda")
    assert cluster.json("timeline", "web-vda")["gaps"] == []


def test_guest_goes_back_to_snapshots_of_both_kinds_and_is_restored_whole(host):
    cluster = host.cluster
    make_qcow2_guest(host, "db", "<interface type='user'><model type='virtio'/></interface>")
    cluster.ark("libvirt", "adopt", "db")
    host.virsh("start", "db")

    def write(text, then="true"):
        host.shell("db", f"echo {text} | tee /a/note /b/note /in-memory; {then}")

    host.shell("db", MOUNT)
    # Only a freeze can bring this to the disks.
    write("frozen")
    made = cluster.json("libvirt", "snapshot", "db", "quiet", "--freeze-timeout", "100")
    assert made["consistency"] == "filesystem-consistent"
    assert host.agent("db", "guest-fsfreeze-status") == "thawed"
    cluster.fails("libvirt", "snapshot", "db", "quiet", saying="already")

    host.shell("db", "rm /freezes; touch /hang")
    made = cluster.json("libvirt", "snapshot", "db", "hung", "--freeze-timeout", "0.5")
    assert made["consistency"] == "crash-consistent"
    serial = host.path("/var/log/libvirt/qemu/db-serial.log")
    wait_until(lambda: "hanging" in serial.read_text(), "the agent to hang")
    with socket.socket(socket.AF_UNIX) as console:
        console.connect(str(host.path("/run/db.serial")))
        console.sendall(b"go on\n")
        # The late freeze does happen, and nobody but Ark thaws it.
        ask = json.dumps({"execute": "guest-fsfreeze-status"})
        wait_until(lambda: "thawed" in host.virsh("qemu-agent-command", "db", ask,
                                                  check=False).stdout, "the thaw")
    assert host.shell("db", "rm /hang; cat /freezes").split() == ["freeze", "thaw"]

    write("saved", then="sync")
    virsh_snapshot(host, "db", "whole", disks=("vda", "vdb"))
    host.await_state("db", "running")
    wait_until(lambda: "whole" in snapshots(cluster, "db"), "the snapshot")
    assert snapshots(cluster, "db") == {
        "quiet": "filesystem-consistent", "hung": "crash-consistent", "whole": "with-memory"}
    assert [each["name"] for each in cluster.json("snapshot", "ls", "db")] == [
        "quiet", "hung", "whole"]
    write("later", then="sync")
    moment = time.time()
    write("ruined", then="sync")

    cluster.ark("libvirt", "restore", f"db@{moment:.6f}", "copy", "--bwlimit", "1k")
    assert host.shell("copy", f"{MOUNT}; cat /a/note /b/note").split() == ["later", "later"]
    assert cluster.json("info", "copy-vda")["restore_progress"] < 1
    assert host.xml("copy").find("devices/interface/link").get("state") == "down"
    assert group(cluster, "copy") == ["copy-vda", "copy-vdb"] and host.state("db") == "running"
    host.virsh("destroy", "copy")

    cluster.fails("libvirt", "revert", "db", "whole", saying="destroys.*--yes")
    cluster.fails("libvirt", "revert", "db", "absent", "--yes", saying="no snapshot 'absent'")
    assert host.shell("db", "cat /in-memory") == "ruined"
    assert cluster.json("libvirt", "revert", "db", "whole", "--yes")["memory"]
    assert host.shell("db", "echo 3 >/proc/sys/vm/drop_caches; cat /in-memory /a/note /b/note"
                      ).split() == ["saved"] * 3
    assert not cluster.json("libvirt", "revert", "db", "quiet", "--yes")["memory"]
    assert host.shell("db", f"[ ! -e /in-memory ]; {MOUNT}; cat /a/note /b/note").split() == [
        "frozen"] * 2


def test_same_xml_boots_through_the_gateway_once_qemu_is_upgraded(host):
    cluster = host.cluster
    volume = cluster.create("4M")
    host.define(linux(host.folder, "old", emulator_of(cluster, volume), ark_disk(cluster, volume)))
    # Not in /run, which may forbid programs. QEMU finds its firmware relative to itself.
    tree = host.folder / "upgrade"
    (tree / "bin").mkdir(parents=True)
    for name in "share", "lib":
        (tree / name).symlink_to(f"/usr/{name}")
    release = run(STOCK, "--version").stdout.split()[3].encode()
    newer = Path(shutil.copy(STOCK, tree / "bin"))
    newer.write_bytes(newer.read_bytes().replace(release + b" (", b"9" + release[1:] + b" ("))
    link = host.path("/run/bin/qemu-system-x86_64")
    link.symlink_to(newer)
    try:
        host.virsh("start", "old")
    finally:
        link.unlink()
    host.shell("old", "echo fallback >/dev/vda; sync")
    assert paths(cluster) == {volume: "gateway"}
    assert "NBD gateway" in host.path("/var/log/libvirt/qemu/old.log").read_text()
    assert cluster.read(volume).startswith(b"fallback")


def test_hook_refuses_a_missing_or_busy_volume_and_runs_beside_others(host):
    cluster = host.cluster
    [volume] = define_bare(host, "refused")
    neighbour = host.path("/etc/libvirt/hooks/qemu.d/neighbour")
    neighbour.write_text('#!/bin/sh\necho "$1 $2" >>/run/calls\n')
    neighbour.chmod(0o755)
    with cluster.open(volume):
        refusal = host.virsh("start", "refused", check=False).stderr
        assert f"cannot use its disk vda: volume '{volume}' is in use by qemu-io" in refusal
    assert group(cluster, "refused") is None
    # A writer that was killed is no obstacle.
    with cluster.open(volume) as holder:
        holder.process.kill()
        holder.process.wait()
    host.virsh("start", "refused", "--paused")
    host.virsh("destroy", "refused")
    cluster.ark("rm", "--yes", volume)
    refusal = host.virsh("start", "refused", check=False).stderr
    assert "cannot use its disk vda" in refusal and f"'{volume}' does not exist" in refusal
    host.define(bare("stranger", STOCK))
    host.virsh("start", "stranger", "--paused")
    neighbour.unlink()
    assert {"refused started", "stranger started"} <= set(
        host.path("/run/calls").read_text().splitlines())


def test_listener_resumes_only_what_a_snapshot_paused_across_restarts(host):
    cluster = host.cluster
    [volume] = define_bare(host, "idle")
    host.virsh("start", "idle")

    def taken(name):
        wait_until(lambda: name in snapshots(cluster, "idle"), f"snapshot {name}")

    host.virsh("suspend", "idle")
    virsh_snapshot(host, "idle", "by-hand")
    taken("by-hand")
    cluster.kill("libvirt")
    assert host.state("idle") == "paused (user)"
    host.virsh("resume", "idle")

    # Nobody listens, and a person resumes the guest, which then writes.
    virsh_snapshot(host, "idle", "missed", "--live")
    assert host.state("idle").startswith("paused")
    host.virsh("resume", "idle")
    guest_writes(host, "idle", 1)
    cluster.qemu_io(volume, "read -P 1 0 4k", read_only=True)
    virsh_snapshot(host, "idle", "waiting")
    host.kill_libvirtd()
    assert cluster.up()["started"] == ["libvirt"]
    host.start_libvirtd()
    host.await_state("idle", "running")
    taken("waiting")
    cluster.qemu_io(f"{volume}@missed", "read -P 0 0 4k")
    cluster.qemu_io(f"{volume}@waiting", "read -P 1 0 4k")

    for flag in "--no-metadata", "--live":
        virsh_snapshot(host, "idle", "live", flag)
        host.await_state("idle", "running")

    # libvirt reports this pause just as the last one. A change of the XML shows a full round.
    mark = cluster.dir / f"run/resumed-{host.xml('idle').findtext('uuid')}"
    wait_until(lambda: mark.read_text().endswith("live"), "the listener to see it run")
    cluster.kill("libvirt")
    host.virsh("qemu-monitor-command", "--hmp", "idle", "stop")
    host.virsh("desc", "idle", "--live", "changed")
    before = cluster.json("info", "idle.libvirt")["allocated"]
    cluster.up()
    wait_until(lambda: cluster.json("info", "idle.libvirt")["allocated"] > before, "a round")
    assert host.state("idle") == "paused (unknown)"
    host.virsh("resume", "idle")

    # A name that comes back must not pair new memory with the old disks.
    host.virsh("snapshot-delete", "idle", "missed", "--metadata")
    memory = virsh_snapshot(host, "idle", "missed")
    wait_until(lambda: len(snapshots(cluster, "idle")) == 5, "the second of that name")
    cluster.ark("libvirt", "revert", "idle", "missed", "--yes")
    cluster.qemu_io(volume, "read -P 1 0 4k", read_only=True)
    os.utime(memory)
    cluster.fails("libvirt", "revert", "idle", "missed", "--yes", saying="changed.*--no-memory")
    assert host.state("idle") == "running"


def test_guest_is_resumed_while_the_stores_are_away_and_its_snapshot_outlasts_it(host):
    cluster = host.cluster
    define_bare(host, "alone")
    host.virsh("start", "alone")
    cluster.kill("store")
    try:
        virsh_snapshot(host, "alone", "late")
        host.await_state("alone", "running")
        cluster.kill("libvirt")
        host.virsh("destroy", "alone")
    finally:
        cluster.up()
    wait_until(lambda: "late" in snapshots(cluster, "alone"), "the snapshot")
    wait_until(lambda: not list(cluster.dir.glob("libvirt/*.pin")), "the note to go")


def test_snapshot_without_memory_is_taken_beside_an_older_one_of_its_name(host):
    cluster = host.cluster
    image = "/var/lib/libvirt/qemu/snapshot/outside"
    host.run("qemu-img", "create", "-f", "qcow2", image, "1M")
    [volume] = define_bare(host, "mixed", file_disk(image, "vdb", "qcow2"))
    cluster.ark("snapshot", "create", f"{volume}@disks")
    host.virsh("start", "mixed")
    guest_writes(host, "mixed", 1)
    host.virsh("snapshot-create-as", "mixed", "disks", "--disk-only",
               "--diskspec", "vda,snapshot=manual", "--diskspec", "vdb,snapshot=external")
    host.await_state("mixed", "running")
    [(name, consistency)] = wait_until(lambda: snapshots(cluster, "mixed"), "the snapshot").items()
    assert name.startswith("disks-") and consistency == "crash-consistent"
    cluster.qemu_io(f"{volume}@disks", "read -P 0 0 4k")
    cluster.qemu_io(f"{volume}@{name}", "read -P 1 0 4k")


def test_revert_takes_all_disks_or_none_asks_before_any_loss_and_can_be_undone(host):
    cluster = host.cluster
    volumes = define_bare(host, "undone", disks=2)

    def holds(fill):
        for volume in volumes:
            cluster.qemu_io(volume, f"read -P {fill} 0 4k", read_only=True)

    cluster.ark("libvirt", "snapshot", "undone", "empty")
    for volume in volumes:
        cluster.qemu_io(volume, "write -P 1 0 4k")
    # A writer that comes after the checks, as the guest is being stopped.
    gate = host.path("/etc/libvirt/hooks/qemu.d/gate")
    gate.write_text('#!/bin/sh\n[ "$2" = release ] || exit 0\n'
                    'touch /run/stopped; while [ -e "$0" ]; do sleep 0.05; done\n')
    gate.chmod(0o755)
    try:
        host.virsh("start", "undone", "--paused")
        revert = cluster.spawn("libvirt", "revert", "undone", "empty", "--yes")
        wait_until(host.path("/run/stopped").exists, "the guest to stop")
        intruder = cluster.open(volumes[1])
    finally:
        gate.unlink()
    with intruder:
        assert "in use" in revert.communicate(timeout=PATIENCE)[1] and revert.returncode == 1
    holds(1)

    undo = cluster.json("libvirt", "revert", "undone", "empty")["undo"]
    holds(0)
    cluster.ark("libvirt", "revert", "undone", undo)
    holds(1)

    host.virsh("detach-disk", "undone", "vdb", "--config")
    cluster.fails("libvirt", "revert", "undone", "empty", saying="no longer its disk.*--yes")
    cluster.ark("policy", "set", volumes[0], "--keep", "none", "--yes")
    cluster.fails("libvirt", "revert", "undone", "empty", saying="protection is off.*--yes")
    holds(1)


def test_copy_keeps_its_display_password_and_takes_no_endpoint_of_the_original(host):
    cluster = host.cluster
    define_bare(
        host, "shy", "<graphics type='vnc' passwd='secret'><listen type='socket'/></graphics>",
        """<interface type='server'><source address='127.0.0.1' port='5558'/>
           <model type='virtio'/></interface>""",
        "<serial type='dev'><source path='/dev/null'/></serial>")
    cluster.ark("libvirt", "snapshot", "shy", "first")
    # The newest state is then the hook's, from which libvirt withholds passwords.
    host.virsh("start", "shy", "--paused")
    host.virsh("destroy", "shy")
    moment = time.time()
    host.virsh("start", "shy", "--paused")
    notes = cluster.ark("libvirt", "restore", f"shy@{moment:.6f}", "bold").stderr
    assert "host's end of interface" in notes and "a device of the host" in notes
    copy = host.xml("bold", "--security-info")
    assert copy.find("devices/graphics").get("passwd") == "secret"
    macs = [each.find("devices/interface/mac").attrib for each in (copy, host.xml("shy"))]
    assert macs[0] == macs[1] and copy.find("devices/serial") is None


def test_xml_nvram_and_tpm_come_back_from_the_stores_for_a_guest_with_an_awkward_name(host):
    cluster = host.cluster
    name, copy = "a b&<c>'$(d)@e", "-x \"y\" &amp;"
    firmware = """<loader readonly='yes' type='pflash'>/usr/share/OVMF/OVMF_CODE.fd</loader>
                  <nvram template='/usr/share/OVMF/OVMF_VARS.fd'/>"""
    [volume] = define_bare(
        host, name, "<tpm model='tpm-tis'><backend type='emulator' version='2.0'/></tpm>",
        boot=firmware)

    def files(domain):
        xml = host.xml(f"--domain={domain}")
        tpm = f"/var/lib/libvirt/swtpm/{xml.findtext('uuid')}/tpm2/tpm2-00.permall"
        return host.path(xml.findtext("os/nvram")), host.path(tpm)

    def mark_nvram(text):
        with files(name)[0].open("r+b") as nvram:
            nvram.seek(-16, os.SEEK_END)
            nvram.write(text)

    host.virsh("start", name, "--paused")
    mark_nvram(b"then")
    host.virsh("destroy", name)
    then, moment = [each.read_bytes() for each in files(name)], time.time()
    mark_nvram(b"later")
    host.virsh("setmaxmem", name, "64M", "--config")
    assert cluster.json("libvirt", "snapshot", name, "last")["consistency"] == "shut-off"
    host.virsh("undefine", name, "--nvram")
    [ledger] = [each["name"] for each in cluster.json("ls") if each["name"].startswith("a_b")]
    for each in ledger, volume:
        cluster.ark("sync", each)
        cluster.ark("rm", "--yes", each)

    cluster.ark("libvirt", "restore", "--no-start", "--", f"{name}@{moment:.6f}", copy)
    assert [each.read_bytes() for each in files(copy)] == then
    assert host.xml(f"--domain={copy}").findtext("memory") == "32768"
    host.virsh("start", f"--domain={copy}", "--paused")
    host.virsh("destroy", f"--domain={copy}")
    cluster.ark("libvirt", "restore", "--no-start", f"{name}@last", "newer")
    assert b"later" in files("newer")[0].read_bytes()
    assert host.xml("newer").findtext("memory") == "65536"


def test_ledger_has_its_documented_bytes_and_refuses_another_version(host):
    cluster = host.cluster
    define_bare(host, "golden")
    at = cluster.json("libvirt", "snapshot", "golden", "one")["at"]
    exported = host.folder / "ledger"
    cluster.ark("exec", "qemu-img", "dd", "-f", "raw", "bs=4k", "count=3",
                "if=ark://golden.libvirt", f"of={exported}")
    record = exported.read_bytes()[4096:]
    fields = b"".join(struct.pack("<I", len(each)) + each for each in [
        b"consistency", b"shut-off", b"libvirt-name", b"", b"libvirt-time", b"", b"memory-file",
        b"", b"memory-identity", b"", b"name", b"one"])
    body = zlib.compress(fields)
    head = b"ARKD\1\0\2\0" + struct.pack("<qIII", round(at * 1e6) * 1000, len(body), len(fields), 0)
    tail = body.ljust(4096 - 32, b"\0")
    assert record == head + struct.pack("<I", crc32c(head + bytes(4) + tail)) + tail + bytes(4096)
    cluster.qemu_io("golden.libvirt", "write -P 2 4100 1")
    cluster.fails("libvirt", "snapshots", "golden", saying="version 2.*newer ark")


def test_torn_record_of_a_ledger_is_ignored_and_overwritten(host):
    cluster = host.cluster
    define_bare(host, "torn")
    for name in "one", "two":
        cluster.ark("libvirt", "snapshot", "torn", name)
    cluster.qemu_io("torn.libvirt", "write -P 1 8704 512")
    assert list(snapshots(cluster, "torn")) == ["one"]
    cluster.ark("libvirt", "snapshot", "torn", "three")
    assert list(snapshots(cluster, "torn")) == ["one", "three"]


def test_failed_adoption_and_restore_leave_nothing_behind(host):
    cluster = host.cluster
    images = make_qcow2_guest(host, "half")
    images[2].unlink()
    before = host.virsh("dumpxml", "half").stdout
    cluster.fails("libvirt", "adopt", "half", saying="(?s)half/data.*unchanged")
    assert host.virsh("dumpxml", "half").stdout == before

    define_bare(host, "pair", disks=2)
    cluster.ark("create", "twin-vdb", "1M")
    cluster.fails("libvirt", "restore", "pair@latest", "twin", saying="'twin-vdb', which exists")
    names = [each["name"] for each in cluster.json("ls")]
    assert "half-vda" not in names and "twin-vda" not in names and host.state("twin") == ""

    for arguments, saying, status in [
        (["xml", "absent"], "'absent' does not exist", 1),
        (["xml", "a'/><b"], "name", 2),
        (["xml", "twin-vdb", "--target", "vd'"], "neither", 2),
        (["adopt", "absent"], "does not exist.*virsh list", 1),
        (["adopt", "half", "--connect", "qemu:///system?socket=/run/none"], "cannot reach", 1),
        (["snapshot", "half", "s"], "no disk in the cluster", 1),
        (["snapshot", "pair", "1st"], "letter", 2),
        (["restore", "pair", "new"], "DOMAIN@WHEN", 2),
        (["restore", "pair@latest", "half"], "exists", 1),
        (["restore", "pair@2001-01-01 00:00:00", "new"], "2001", 1),
        (["restore", "absent@latest", "new"], "knows a domain", 1),
        (["setup", "--user", "absent"], "no user", 1),
    ]:
        cluster.fails("libvirt", *arguments, saying=saying, status=status)


def test_setup_adds_apparmor_rules_that_compile_and_keeps_local_ones(host):
    folder = host.path("/etc/apparmor.d")
    for name in "abstractions/libvirt-qemu", "local/abstractions/libvirt-qemu":
        (folder / name).parent.mkdir(parents=True)
        (folder / name).write_text("/etc/hosts r,\n")
    for _ in range(2):
        assert host.cluster.json("libvirt", "setup")["apparmor"]
    assert (folder / "local/abstractions/libvirt-qemu").read_text() == (
        "/etc/hosts r,\ninclude if exists <abstractions/ark-qemu>\n")
    for local, path in ("abstractions/libvirt-qemu", "nbd"), ("usr.sbin.libvirtd", "ark-libvirt"):
        compiled = host.run("apparmor_parser", "--skip-kernel-load", "--skip-cache", "--debug",
                            input=f"profile test {{\n include <local/{local}>\n}}\n")
        assert path in compiled.stdout
