"""Real guests on disks that qemu-storage-daemon serves over vhost-user-blk."""

import os
import signal
import time
from pathlib import Path

from guest import Guest, Machine
from harness import KIB, MIB, ROOT, process_state, wait_until
from virt.fixtures import host, site  # noqa: F401
from virt.guests import STOCK, ark_disk, bare, linux

# flake8: noqa: F811 (pytest finds a fixture by the name of a parameter)

SHARED_MEMORY = "<memoryBacking><source type='memfd'/><access mode='shared'/></memoryBacking>"


class VhostGuest(Guest):
    """Its QEMU has no Ark driver."""

    def __init__(self, cluster, socket):
        Machine.__init__(
            self, cluster, "-object", "memory-backend-memfd,id=ram,size=256M,share=on",
            "-machine", "memory-backend=ram",
            "-chardev", f"socket,id=disk,path={socket},reconnect=1",
            "-device", "vhost-user-blk-pci,chardev=disk",
            program=["env", "-u", "LD_PRELOAD", ROOT / "tools/guest"])
        self._answer()

    def write(self, block, text):
        return (f"printf '%-4096s' {text} | dd of=/dev/vda bs=4096 seek={block} iflag=fullblock "
                "oflag=direct 2>/dev/null")

    def await_file(self, name):
        self(f"until [ -e {name} ]; do sleep 0.05; done")


def daemon_of(server):
    """The pid of its qemu-storage-daemon, once it has one."""
    children = Path(f"/proc/{server['pid']}/task/{server['pid']}/children")
    return int(wait_until(children.read_text, "qemu-storage-daemon"))


def kill(pid, number=signal.SIGKILL):
    os.kill(pid, number)
    wait_until(lambda: not process_state(pid), f"process {pid} to end")


def log_of(cluster, name):
    return (cluster.dir / f"logs/vhost-user-{name}.log").read_text()


def test_guest_outlives_restarts_with_requests_in_flight_and_is_still_teed(cluster):
    name = cluster.create("16M")
    server = cluster.json("vhost-user", "start", name)
    assert cluster.json("vhost-user", "start", name) == server == cluster.json("vhost-user", "ls")[0]
    guest = VhostGuest(cluster, server["socket"])
    guest(guest.write(0, "first"))
    moment = time.time()
    cluster.ark("sync", name)

    def stall_a_write(block):
        """One request waits, and a later one, which needs no server, overtakes it."""
        cluster.freeze("chunk")
        guest(f"({guest.write(block, f'block{block}')}; echo $? >/new; mv /new /done{block}) &")
        guest("until grep -q '1$' /sys/block/vda/inflight; do sleep 0.05; done")
        assert guest("cat /sys/block/vda/serial") == "vhost_user_blk"

    def finish(block):
        cluster.thaw("chunk")
        guest.await_file(f"/done{block}")
        assert guest(f"cat /done{block}") == "0\n"

    stall_a_write(1)
    kill(daemon_of(server))
    finish(1)

    stall_a_write(2)
    daemon = daemon_of(server)
    kill(server["pid"])
    wait_until(lambda: not process_state(daemon), "the daemon to die with its server")
    server = cluster.json("vhost-user", "start", name)
    finish(2)

    # Pausing waits for the request, so the same daemon goes on afterwards.
    stall_a_write(3)
    daemon = daemon_of(server)
    guest.send_qmp("stop")
    cluster.thaw("chunk")
    guest.await_qmp()
    guest.qmp("cont")
    finish(3)
    assert daemon_of(server) == daemon

    cluster.ark("vhost-user", "stop", name)
    assert cluster.json("vhost-user", "ls") == []
    wait_until(lambda: cluster.status()["attachments"] == [], "the manager to hear of it")
    # The next daemon cannot get the volume at first.
    cluster.kill("agent")
    cluster.spawn("vhost-user", "serve", name, stderr=(cluster.dir / "logs/by-hand.log").open("w"))
    wait_until(lambda: "waits for its disk" in cluster.logs(), "a daemon to fail")
    cluster.up()
    guest(f"{guest.write(4, 'last')} && blkdiscard -o 0 -l 4096 /dev/vda")
    assert guest("dmesg | grep -ci 'i/o error\\|not a head'; true") == "0\n"
    cluster.ark("sync", name)
    texts = [b"block1", b"block2", b"block3", b"last"]
    contents = (bytes(4 * KIB) + b"".join(each.ljust(4 * KIB) for each in texts)).ljust(16 * MIB, b"\0")
    assert cluster.read(name) == cluster.read(f"{name}@latest") == contents
    assert cluster.read(f"{name}@{moment:.6f}").rstrip(b"\0 ") == b"first"


def test_guest_does_not_come_back_to_a_volume_that_another_has_written(shared):
    name = shared.create("4M")
    server = shared.json("vhost-user", "start", name)
    guest = VhostGuest(shared, server["socket"])
    guest(guest.write(0, "guest"))
    assert "in use by qemu-storage" in shared.qemu_io(name, "length", check=False).stderr
    shared.ark("vhost-user", "stop", name)
    shared.qemu_io(name, "write -P 7 0 4k")
    guest(f"({guest.write(0, 'stale')}; touch /done) &")
    shared.ark("vhost-user", "start", name)
    wait_until(lambda: "restart the guest" in log_of(shared, name), "the refusal")
    guest("[ ! -e /done ]")
    shared.qemu_io(name, "read -P 7 0 4k", read_only=True)

    # A new QEMU has no cache of the disk.
    guest.process.kill()
    guest.process.wait()
    guest = VhostGuest(shared, server["socket"])
    guest(guest.write(0, "fresh"))
    assert shared.read(name).startswith(b"fresh")
    assert len(list(shared.dir.glob(f"vhost-user/claims/{name}@*"))) == 1
    shared.ark("vhost-user", "stop", name)


def test_guest_does_not_come_back_to_a_snapshot_that_was_made_anew(shared):
    name = shared.create("4M")
    point = f"{name}@nightly"

    def snapshot(letter):
        shared.qemu_io(name, f"write -P {ord(letter)} 0 4k")
        shared.ark("snapshot", "create", point)

    read = "dd if=/dev/vda bs=4096 count=1 iflag=direct 2>/dev/null | head -c 1"
    snapshot("a")
    server = shared.json("vhost-user", "start", point)
    guest = VhostGuest(shared, server["socket"])
    assert guest(f"{read}; echo") == "a\n"
    kill(daemon_of(server))
    assert guest(f"{read}; echo") == "a\n"
    shared.ark("vhost-user", "stop", point)
    shared.ark("snapshot", "rm", point, "--yes")
    snapshot("b")
    guest(f"({read} >/read; touch /done) &")
    shared.ark("vhost-user", "start", point)
    wait_until(lambda: "another point" in log_of(shared, point), "the refusal")
    guest("[ ! -e /done ]")
    shared.ark("vhost-user", "stop", point)


def test_bad_input_is_refused(shared):
    name = shared.create("1M")
    shared.ark("create", "n" * 100, "1M")
    for arguments, saying, status in [
        (["vhost-user", "start", "absent"], "'absent' does not exist", 1),
        (["vhost-user", "start", f"{name}@latest"], "name a snapshot or a time", 2),
        (["vhost-user", "start", "n" * 100], "longer than the 107 bytes", 1),
        (["vhost-user", "stop", name], "not being served", 1),
        (["libvirt", "xml", name, "--vhost-user", "--target", "sda"], "is a vdX", 2),
    ]:
        shared.fails(*arguments, saying=saying, status=status)


def test_libvirt_guest_needs_only_the_xml_and_its_socket_is_closed_to_others(host):
    cluster = host.cluster
    name, other = cluster.create("4M"), cluster.create("4M")
    cluster.qemu_io(other, "write -P 0x78 0 4k")
    cluster.ark("snapshot", "create", f"{other}@then")
    disks = [cluster.ark("libvirt", "xml", each, "--vhost-user", "--target", target).stdout
             for each, target in [(name, "vda"), (f"{other}@then", "vdb")]]

    def with_shared_memory(xml):
        return xml.replace("<os>", SHARED_MEMORY + "<os>")

    host.define(with_shared_memory(linux(host.folder, "web", STOCK, *disks)))
    host.virsh("start", "web")
    assert host.shell("web", "echo one >/dev/vda; sync; head -c 2 /dev/vdb; "
                             "cat /sys/block/vdb/ro") == "xx1"
    [server] = [each for each in cluster.json("vhost-user", "ls") if each["name"] == name]
    daemon = daemon_of(server)
    assert "Uid:\t64055\t64055" in Path(f"/proc/{daemon}/status").read_text()
    assert {"pid": daemon, "user": None, "domain": None,
            "disks": [{"name": name, "writable": True}]} in cluster.json("grant", "ls")
    kill(daemon)
    host.shell("web", "echo two | dd of=/dev/vda conv=fsync")
    cluster.ark("libvirt", "snapshot", "web", "two", "--freeze-timeout", "100")
    host.virsh("destroy", "web")
    assert cluster.read(f"{name}@two").startswith(b"two")

    # Nobody is using the socket now.
    host.define(with_shared_memory(bare("thief", STOCK, ark_disk(cluster, other))))
    host.virsh("start", "thief")
    assert host.virsh("attach-device", "thief", "/dev/stdin", check=False,
                      input=disks[0].replace("vda", "vdb")).returncode != 0
    assert "is not granted to domain 'thief'" in log_of(cluster, name)
    ask = f"""import socket
connection = socket.socket(socket.AF_UNIX)
connection.connect("{server['socket']}")
connection.sendall(bytes([1, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0]))
assert connection.recv(1)"""
    for uid, served in (65534, False), (64055, False), (0, True):
        asked = host.run("setpriv", f"--reuid={uid}", "/usr/bin/python3", "-c", ask, check=False)
        assert (asked.returncode == 0) == served, asked

    cluster.ark("libvirt", "restore", "--no-start", "web@two", "copy")
    source = host.xml("copy").find("devices/disk/source")
    assert source.get("path") == "/run/ark/vhost-user/copy-vda.sock"
