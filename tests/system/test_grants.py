"""What the holder of a grant gets from the agent's and the gateway's sockets, and how much."""

import contextlib
import json
import os
import signal
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from harness import MIB, PATIENCE, run, wait_until

NOT_FOUND, BUSY, UNSUPPORTED, DENIED, READ_ONLY = 2, 4, 13, 14, 15
(OPEN, POINT, CREATE, MAP, SYNC, ACTIVATE, RING, _, RESIZE, DEACTIVATE, METER) = range(1, 12)
VOLUMES, SNAPSHOTS, ADD_SNAPSHOT, REMOVE_SNAPSHOT, TICKET = range(16, 21)
PARENT, FILLED, GRANT, GRANTS, PREVIEW, ON_BEHALF = 24, 25, 40, 41, 42, 43
_users = iter(range(61000, 62000))


@pytest.fixture
def user(shared):
    """A uid that nothing has been granted to."""
    assert os.geteuid() == 0, "these tests need root, to be other users"
    shared.dir.parent.chmod(0o711)
    return next(_users)


def numbers(*values):
    return struct.pack(f"<{len(values)}Q", *values)


def connect(cluster, name, user):
    """The kernel notes who connects."""
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(PATIENCE)
    os.seteuid(user)
    try:
        connection.connect(str(cluster.dir / name))
    finally:
        os.seteuid(0)
    return connection


def receive(connection, count):
    """Fewer bytes if the other end hangs up."""
    data = b""
    with contextlib.suppress(ConnectionResetError):
        while len(data) < count and (piece := connection.recv(count - len(data))):
            data += piece
    return data


class Agent:
    def __init__(self, cluster, user):
        self.socket = connect(cluster, "agent.sock", user)

    def __call__(self, op, body=b""):
        """The status and body of the reply."""
        body = body.encode() if isinstance(body, str) else body
        with contextlib.suppress(BrokenPipeError):
            self.socket.sendall(struct.pack("<4sHBBIIHH", b"ARKA", 1, op, 0, 1, len(body), 0, 0)
                                + body)
        *_, length, status, _ = struct.unpack("<4sHBBIIHH", receive(self.socket, 20))
        return status, receive(self.socket, length)


class Nbd:
    """A client that is as slow or as greedy as a test likes."""

    def __init__(self, cluster, user, name=None):
        self.socket = connect(cluster, "nbd.sock", user)
        self.admitted = receive(self.socket, 18).startswith(b"NBDMAGIC")
        if name:
            name = f"ark/{name}".encode()
            self.socket.sendall(struct.pack(">I8sII", 3, b"IHAVEOPT", 1, len(name)) + name)
            assert len(receive(self.socket, 10)) == 10

    def read(self, count):
        """None if it fails."""
        with contextlib.suppress(BrokenPipeError):
            self.socket.sendall(struct.pack(">IHHQQI", 0x25609513, 0, 0, 1, 0, count))
        return receive(self.socket, count) if receive(self.socket, 16)[4:8] == bytes(4) else None


def as_user(user, *command):
    return run(*command, user=user, group=user, extra_groups=[], cwd="/", check=False)


def uri(cluster, name):
    return f"nbd+unix:///ark/{name}?socket={cluster.dir}/nbd.sock"


def nbd_io(cluster, user, name, command):
    flags = ["-r"] if command.startswith("read") else []
    return as_user(user, "qemu-io", "-f", "raw", *flags, "-c", command,
                   uri(cluster, name)).returncode == 0


def volume_of(cluster, fill, name=None):
    name = name or cluster.new_name()
    cluster.ark("create", name, "8M")
    cluster.qemu_io(name, f"write -P {fill} 0 8k")
    cluster.ark("snapshot", "create", f"{name}@s{fill}")
    return name


def id_of(cluster, name):
    return struct.unpack_from("<Q", Agent(cluster, 0)(OPEN, name)[1])[0]


def test_every_operation_of_the_agent_is_held_to_the_grant(shared, user):
    origin, readable, foreign = (volume_of(shared, 1) for _ in range(3))
    own, clone = shared.new_name(), shared.new_name()
    for name in own, clone:
        shared.ark("restore", f"{origin}@s1", name, "--bwlimit", "1")
    shared.ark("snapshot", "create", f"{own}@s1")
    shared.ark("grant", "add", own, f"{origin}@s1", "--user", user)
    shared.ark("grant", "add", readable, "--read-only", "--user", user)
    assert all(Agent(shared, user + 1000)(op)[0] == DENIED for op in (MAP, VOLUMES, GRANTS))

    def ask(op, body=b""):
        return Agent(shared, user)(op, body)

    def requests(name):
        number = id_of(shared, name)
        return {OPEN: name, POINT: f"{name}@latest", SNAPSHOTS: name,
                SYNC: numbers(10**9, 1) + name.encode(), TICKET: numbers(number, 0, 0),
                PARENT: numbers(number), FILLED: numbers(number),
                ACTIVATE: numbers(number, 0, 0, 0, 0, 0)}

    for name, refused in (own, []), (readable, [ACTIVATE]), (clone, None), (origin, None):
        asked = requests(name)
        statuses = {op: ask(op, body)[0] for op, body in asked.items()}
        denied = [op for op in asked if statuses[op] in (DENIED, READ_ONLY)]
        assert denied == (list(asked) if refused is None else refused), name
        assert name != own or not any(statuses.values()), statuses
    assert ask(POINT, f"{origin}@s1")[0] == 0 and ask(POINT, f"{foreign}@s1")[0] == DENIED
    assert ask(TICKET, numbers(id_of(shared, readable), 1, 1))[0] == DENIED
    listing = ask(VOLUMES)[1]
    assert {listing[at + 8:at + 136].rstrip(b"\0").decode()
            for at in range(0, len(listing), 136)} == {own, readable}
    [grant] = json.loads(ask(GRANTS)[1])["grants"]
    assert grant["user"] == user and len(grant["disks"]) == 3
    for op, body in [(CREATE, numbers(MIB) + b"made"), (ADD_SNAPSHOT, f"{own}@made"),
                     (REMOVE_SNAPSHOT, f"{own}@s1"), (GRANT, numbers(1)),
                     (PREVIEW, numbers(0) + foreign.encode()),
                     (ON_BEHALF, numbers(0, 1, POINT) + f"{foreign}@s1".encode())]:
        assert ask(op, body)[0] == DENIED, op
    assert ask(99)[0] == UNSUPPORTED and ask(MAP)[0] == 0
    for name in own, clone:
        shared.ark("job", "resume", name, "--bwlimit", "0")


def test_gateway_lists_and_serves_only_what_is_granted(shared, user):
    own, readable, foreign = (volume_of(shared, 1) for _ in range(3))
    shared.ark("grant", "add", own, f"{foreign}@s1", "--user", user)
    shared.ark("grant", "add", readable, "--read-only", "--user", user)
    listing = as_user(user, "nbdinfo", "--json", "--list", uri(shared, "").replace("/ark/?", "?"))
    assert {each["export-name"]: each["is_read_only"]
            for each in json.loads(listing.stdout)["exports"]} == {
        f"ark/{own}": False, f"ark/{readable}": True}
    assert nbd_io(shared, user, own, "write -P 2 0 8M")
    assert not nbd_io(shared, user, readable, "write 0 4k")
    for name, allowed in [(f"{own}@s1", True), (readable, True), (f"{foreign}@s1", True),
                          (foreign, False), (f"{foreign}@latest", False)]:
        assert nbd_io(shared, user, name, "read -P 1 0 4k") == allowed, name


def test_past_of_an_earlier_volume_of_the_same_name_is_refused(shared, user):
    name = volume_of(shared, 1)
    earlier = id_of(shared, name)
    shared.ark("rm", "--yes", name)
    volume_of(shared, 2, name)
    shared.ark("grant", "add", name, "--user", user)
    shared.qemu_io(f"{name}@s1", "read -P 1 0 4k")
    assert Agent(shared, user)(POINT, f"{name}@s1")[0] == DENIED
    assert Agent(shared, user)(TICKET, numbers(earlier, 0, 0))[0] in (DENIED, NOT_FOUND)
    assert not nbd_io(shared, user, f"{name}@s1", "read 0 4k")
    shared.ark("revert", "--yes", f"{name}@s2")
    assert nbd_io(shared, user, f"{name}@s2", "read -P 2 0 4k")


def test_grant_of_a_process_is_not_for_its_children_or_the_next_with_its_pid(cluster, user):
    cluster.dir.parent.chmod(0o711)
    name = volume_of(cluster, 1)
    read = ["qemu-io", "-r", "-f", "raw", "-c", "read -P 1 0 4k", uri(cluster, name)]

    def outcomes(prepare):
        """Of a child of the process, and of the process itself."""
        shell = subprocess.Popen(["sh", "-c", 'read go; "$@" >&2; echo $?; exec "$@" >&2', "sh",
                                  *read], stdin=subprocess.PIPE, stdout=subprocess.PIPE, user=user)
        cluster.ark("grant", "add", name, "--pid", shell.pid)
        prepare(shell.pid)
        return int(shell.communicate(b"\n", PATIENCE)[0]), shell.returncode

    def age(pid):
        """As if the grant were that of an earlier process."""
        cluster.kill("agent")
        file = cluster.dir / "agent/running-grants.json"
        start = Path(f"/proc/{pid}/stat").read_text().split()[21]
        assert f'.{start}"' in file.read_text()
        file.write_text(file.read_text().replace(f'.{start}"', f'.{int(start) - 1}"'))
        cluster.up()

    def restart(_):
        cluster.kill("agent")
        cluster.up()

    assert outcomes(restart) == (1, 0)
    assert outcomes(age) == (1, 1)
    assert not any(each["pid"] for each in cluster.json("grant", "ls"))


def test_withdrawn_and_silent_connections_are_dropped_and_the_volume_is_free(shared, user):
    kept, lost = volume_of(shared, 1), volume_of(shared, 1)
    shared.ark("grant", "add", kept, lost, "--user", user)
    writers = [Agent(shared, user) for _ in range(2)]
    for writer, name in zip(writers, (kept, lost)):
        assert writer(ACTIVATE, numbers(id_of(shared, name), 0, 0, 0, 0, 0))[0] == 0
    reader, silent = Nbd(shared, user, lost), Agent(shared, user)
    assert reader.read(512) == b"\1" * 512
    shared.ark("grant", "rm", lost, "--user", user)
    assert writers[1](RING)[0] == DENIED and writers[1](RESIZE, numbers(MIB))[0] == DENIED
    for each in writers[1], silent, reader:
        assert receive(each.socket, 1) == b""
    shared.qemu_io(lost, "write 0 4k")
    assert writers[0](METER)[0] == 0 and writers[0](DEACTIVATE, numbers(1))[0] == 0


def test_greedy_holder_is_held_to_its_share_and_starves_nobody(cluster, user):
    cluster.dir.parent.chmod(0o711)
    name, other = volume_of(cluster, 1), next(_users)
    for each in user, other:
        cluster.ark("grant", "add", name, "--user", each)
    # Accepted in one go, and so before any can have been dropped for its silence.
    [pid] = cluster.signal(signal.SIGSTOP, "agent")
    hogs = [Agent(cluster, user) for _ in range(20)]
    os.kill(pid, signal.SIGCONT)
    assert [hog(MAP)[0] for hog in hogs] == [0] * 18 + [BUSY] * 2
    assert Agent(cluster, other)(OPEN, name)[0] == 0
    hogs[0].socket.sendall(struct.pack("<4sHBBIIHH", b"ARKA", 1, OPEN, 0, 1, 2048, 0, 0))
    assert receive(hogs[0].socket, 1) == b""

    clients = [Nbd(cluster, user, name) for _ in range(5)] + [Nbd(cluster, user) for _ in range(2)]
    assert [each.admitted for each in clients] == [True] * 6 + [False]
    assert nbd_io(cluster, other, name, "read -P 1 0 4k")
    # The one that has chosen no export costs the process all of them.
    assert receive(clients[5].socket, 1) == b"" and clients[0].read(512) is None
    wait_until(lambda: Nbd(cluster, user).admitted, "the share to come back")

    greedy = Nbd(cluster, other, name)
    assert len(greedy.read(4 * MIB)) == 4 * MIB
    assert greedy.read(8 * MIB) is None and receive(greedy.socket, 1) == b""
    assert len(Nbd(cluster, 0, name).read(8 * MIB)) == 8 * MIB


def test_grants_of_users_have_their_documented_bytes_and_bad_input_is_refused(cluster):
    cluster.ark("grant", "add", "a", "b@then", "--user", "nobody")
    file = cluster.dir / "agent/grants.json"
    page = (Path(__file__).parents[2] / "docs/formats/grants.md").read_text()
    assert file.read_text() == page.split("```json\n")[1].split("```")[0]
    for arguments, saying, status in [
        (["add", "a"], "either --user or --pid", 2),
        (["add", "a/b", "--user", "1"], "name", 2),
        (["add", "a", "--user", "nobody-at-all"], "no user", 1),
        (["add", "a", "--pid", 2**31 - 1], "no process", 1),
        (["rm", "c", "--user", "nobody"], "'c' is not granted", 1),
        (["rm", "--user", "1"], "has no grant", 1),
    ]:
        cluster.fails("grant", *arguments, saying=saying, status=status)
    cluster.kill("agent")
    saved = file.read_text()
    file.write_text(saved.replace('"version": 1', '"version": 2'))
    cluster.fails("up", saying="version 2.*newer ark")
    file.write_text(saved)
    cluster.up()
    assert cluster.ark("grant", "ls").stdout == "user 65534: a, b@then (read-only)\n"
    cluster.ark("grant", "rm", "--user", "nobody")
    assert cluster.json("grant", "ls") == []
