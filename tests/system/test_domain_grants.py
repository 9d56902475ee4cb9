"""libvirt's guests share a user, and each still reaches only its own disks."""

import json
import os
import stat
from pathlib import Path

import pytest

from harness import run, wait_until
from virt.fixtures import host, site  # noqa: F401
from virt.guests import STOCK, ark_disk, bare, emulator_of

# flake8: noqa: F811 (pytest finds a fixture by the name of a parameter)

QEMU_UID = 64055
NOBODY = 65534
both_paths = pytest.mark.parametrize("path", ["native", "gateway"])


def become(uid):
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]


def uri(name):
    return f"nbd+unix:///ark/{name}?socket=/run/ark/nbd.sock"


def volume_of(host, fill):
    """With a snapshot named "then"."""
    name = host.cluster.create("4M")
    host.cluster.qemu_io(name, f"write -P {fill} 0 8k")
    host.cluster.ark("snapshot", "create", f"{name}@then")
    return name


def granted(host, domain):
    return {disk["name"]: disk["writable"] for each in host.cluster.json("grant", "ls")
            if each["domain"] == domain for disk in each["disks"]}


class Qemu:
    """A domain. Its monitor stands for what somebody who has broken into its QEMU might try."""

    def __init__(self, host, path, volume, *devices):
        self.host, self.name, self._nodes = host, f"guest-{volume}", 0
        emulator = emulator_of(host.cluster, volume) if path == "native" else STOCK
        host.define(bare(self.name, emulator, ark_disk(host.cluster, volume), *devices))
        host.virsh("start", self.name)

    def open(self, name, read_only=True):
        """The new node's name, or None."""
        self._nodes += 1
        node = {"driver": "nbd", "node-name": f"n{self._nodes}", "export": f"ark/{name}",
                "read-only": read_only, "server": {"type": "unix", "path": "/run/ark/nbd.sock"}}
        command = json.dumps({"execute": "blockdev-add", "arguments": node})
        reply = json.loads(self.host.virsh("qemu-monitor-command", self.name, command).stdout)
        return node["node-name"] if "return" in reply else None

    def io(self, target, command):
        """On a node, or on the guest's disk of that number. Whether it succeeded."""
        if isinstance(target, int):
            target = f"-d /machine/peripheral/virtio-disk{target}/virtio-backend"
        log = self.host.path(f"/var/log/libvirt/qemu/{self.name}.log")
        before = len(log.read_text())
        self.host.virsh("qemu-monitor-command", "--hmp", self.name, f'qemu-io {target} "{command}"')
        said = log.read_text()[before:]
        print(said)
        assert "failed" in said or "bytes at offset" in said
        return "failed" not in said


@both_paths
def test_domain_is_refused_the_volumes_of_others_and_their_past(host, path):
    mine, theirs, idle = (volume_of(host, fill) for fill in (1, 2, 3))
    guest, neighbour = Qemu(host, path, mine), Qemu(host, path, theirs)
    assert guest.io(0, "read -P 1 0 4k") and neighbour.io(0, "read -P 2 0 4k")
    assert guest.io(guest.open(f"{mine}@then"), "read -P 1 0 4k")
    assert granted(host, guest.name) == {mine: True}

    assert guest.open(theirs) is None and guest.open("absent") is None
    # These might be disks that libvirt is plugging in, so they open. No grant follows.
    past, stopped = guest.open(f"{theirs}@then"), guest.open(idle, read_only=False)
    assert not (guest.io(past, "read 0 4k") if path == "native"
                else guest.io(stopped, "write -P 9 0 4k"))
    host.cluster.qemu_io(idle, "read -P 3 0 4k", "write 0 4k")

    # The same user, command line and environment do not make a process that domain.
    loader = emulator_of(host.cluster, mine).replace("ark-emulator", "ark-qemu.so")
    pid = host.qemu_pid(guest.name)
    words, variables = (Path(f"/proc/{pid}/{file}").read_text().rstrip("\0").split("\0")
                        for file in ("cmdline", "environ"))
    pretend = ["env", *variables, f"LD_PRELOAD={loader if path == 'native' else ''}",
               "/bin/bash", "-c", 'exec -a "$0" /usr/bin/qemu-io -r -f raw -c "read 0 4k" "$1"',
               " ".join(words), uri(mine)]
    host.run(*pretend)
    assert host.run(*become(QEMU_UID), *pretend, check=False).returncode == 1
    if path == "native":
        spying = host.run(*become(QEMU_UID), "cat", f"/proc/{pid}/maps", check=False)
        assert "Permission denied" in spying.stderr


@both_paths
def test_grant_follows_plugging_and_outlasts_the_daemons(host, path):
    cluster = host.cluster
    own, extra, other = (volume_of(host, fill) for fill in (1, 2, 3))
    guest = Qemu(host, path, own)
    for name, target in (extra, "vdb"), (f"{other}@then", "vdc"):
        host.virsh("attach-device", guest.name, "/dev/stdin", input=ark_disk(cluster, name, target))
    assert guest.io(1, "write -P 4 0 4k") and guest.io(2, "read -P 3 0 4k")
    assert granted(host, guest.name) == {own: True, extra: True, f"{other}@then": False}
    cluster.qemu_io(extra, "read -P 4 0 4k", read_only=True)

    # Without the listener, only the agent's own memory can bring the grant back.
    cluster.freeze("libvirt")
    try:
        cluster.kill("agent", "nbd")
        restart = cluster.spawn("up")
        wait_until(lambda: cluster.ark("grant", "ls", check=False).returncode == 0, "the agent")
        assert len(granted(host, guest.name)) == 3
        wait_until(lambda: guest.io(1, "write -P 5 0 4k"), "the gateway")
        assert guest.io(guest.open(f"{extra}@then"), "read -P 2 0 4k")
    finally:
        cluster.thaw("libvirt")
    restart.wait()
    cluster.up()
    host.virsh("destroy", guest.name)
    assert granted(host, guest.name) == {}


def test_unplugged_disk_is_withdrawn_and_can_move_to_another_domain(host):
    cluster = host.cluster
    one, two, moved = (volume_of(host, fill) for fill in (1, 2, 3))
    # A guest need not agree to the removal of a SCSI disk.
    scsi = "<controller type='scsi' model='virtio-scsi'/>"
    disk = ark_disk(cluster, moved, "sda")
    first, second = Qemu(host, "native", one, scsi, disk), Qemu(host, "native", two, scsi)
    refusal = host.virsh("attach-device", second.name, "/dev/stdin", input=disk, check=False)
    assert "in use" in refusal.stderr
    host.virsh("detach-disk", first.name, "sda")
    host.virsh("attach-device", second.name, "/dev/stdin", input=disk)
    assert second.io("-d scsi0-0-0-0", "write -P 4 0 4k")
    assert granted(host, first.name) == {one: True}
    cluster.qemu_io(moved, "read -P 4 0 4k", read_only=True)


@both_paths
def test_backing_file_and_read_only_disk_are_granted_for_reading(host, path):
    own, base, plugged = (volume_of(host, fill) for fill in (1, 2, 3))
    overlay = host.folder / f"{base}.qcow2"
    run("qemu-img", "create", "-u", "-f", "qcow2", "-F", "raw", "-b", uri(base), overlay, "4M")
    guest = Qemu(host, path, own, f"""<disk type='file'><driver type='qcow2'/>
        <source file='{overlay}'/><target dev='vdb' bus='virtio'/></disk>""")
    assert guest.io(1, "write -P 3 0 4k") and guest.io(1, "read -P 2 4k 4k")
    disk = ark_disk(host.cluster, plugged, "vdc").replace("</disk>", "<readonly/></disk>")
    host.virsh("attach-device", guest.name, "/dev/stdin", input=disk)
    assert guest.io(2, "read -P 3 0 4k")
    assert granted(host, guest.name) == {own: True, base: False, plugged: False}
    assert not {base, plugged} & {each["volume"] for each in host.cluster.status()["attachments"]}


def test_another_user_gets_nothing_from_any_socket_or_file(host):
    cluster = host.cluster
    volume = volume_of(host, 1)
    Qemu(host, "gateway", volume).io(0, "write 0 4k")
    loader = emulator_of(cluster, volume).replace("ark-emulator", "ark-qemu.so")
    for command in (["nbdinfo", uri(volume)],
                    ["nbdinfo", "--list", "nbd+unix://?socket=/run/ark/nbd.sock"],
                    ["env", f"LD_PRELOAD={loader}", "qemu-img", "info", uri(volume)],
                    ["env", "ARK_DIR=/run/ark", loader.replace("qemu-block/ark-qemu.so", "cli/ark"),
                     "grant", "ls"]):
        host.run(*command)
        for uid in NOBODY, QEMU_UID:
            assert host.run(*become(uid), *command, check=False).returncode == 1

    # All that opens is the two sockets, which decide for themselves, and a public certificate.
    inside = ["/run/ark", *(f"/run/ark/{each.relative_to(cluster.dir)}"
                            for each in cluster.dir.rglob("*"))]
    script = 'for each; do if [ -r "$each" ] || [ -w "$each" ]; then echo "$each"; fi; done'
    assert len(inside) > 30
    assert sorted(host.run(*become(NOBODY), "sh", "-c", script, "sh", *inside).stdout.split()) == [
        "/run/ark/agent.sock", "/run/ark/credentials", "/run/ark/credentials/ca.pem",
        "/run/ark/nbd.sock"]
    assert "PRIVATE" not in (cluster.dir / "credentials/ca.pem").read_text()
    assert stat.S_IMODE(os.stat(cluster.dir).st_mode) == 0o711
