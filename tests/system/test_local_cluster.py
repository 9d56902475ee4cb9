"""ark up, down, status, wait and exec."""

import json
import os
import pwd
import shutil
import signal
import socket
import stat
from pathlib import Path

import pytest

from harness import BUILD_DIR, PATIENCE, listeners, process_state, run

SMALL = ["--device-size", "64M"]


def pids(cluster):
    return {daemon["name"]: daemon["pid"] for daemon in cluster.daemons()}


def test_up_starts_every_daemon_detached_private_and_on_loopback(cluster):
    status = cluster.json("status")
    assert status["health"] == "ok" and "nbd_socket" in status
    roles = sorted(daemon["role"] for daemon in status["daemons"] if daemon["role"] != "nbd")
    assert roles == ["agent", "chunk", "chunk", "chunk", "etcd", "manager", "store", "store"]
    assert stat.S_IMODE(cluster.dir.stat().st_mode) == 0o700
    for daemon in status["daemons"]:
        pid = daemon["pid"]
        assert daemon["state"] == "running" and Path(daemon["path"]).exists()
        assert os.getsid(pid) == pid
        assert os.readlink(f"/proc/{pid}/fd/2") == f"{cluster.dir}/logs/{daemon['name']}.log"
        assert all(host == "127.0.0.1" for host, _ in listeners(pid))
    assert cluster.json("up")["started"] == []


def test_a_rerun_starts_only_the_dead_on_their_data_with_the_same_options(make_cluster):
    cluster = make_cluster()
    cluster.up("--chunk-servers", "4", "--stores", "1", *SMALL)
    volume = cluster.create()
    cluster.qemu_io(volume, "write -P 7 0 4M")
    before = pids(cluster)
    # Without waiting for them to die, as a script would.
    cluster.signal(signal.SIGKILL, "chunk-4", "agent", "etcd")
    assert sorted(cluster.json("up")["started"]) == ["agent", "chunk-4", "etcd"]
    after = pids(cluster)
    assert [name for name in before if before[name] != after[name]] == ["etcd", "chunk-4", "agent"]
    cluster.qemu_io(volume, "read -P 7 0 4M")
    cluster.fails("up", "--chunk-servers", "3", saying="would abandon chunk-4")


def test_down_ends_frozen_daemons_too_and_up_survives_its_ports_being_taken(cluster):
    volume = cluster.create()
    cluster.qemu_io(volume, "write -P 7 0 4M")
    running = pids(cluster).values()
    addresses = [address for pid in running for address in listeners(pid)]
    cluster.freeze("chunk-1", "store-2")
    cluster.ark("down")
    assert not any(map(process_state, running))
    assert cluster.status()["health"] == "unavailable"
    for command in (["status"], ["wait"], ["ls"], ["info", volume], ["sync", volume]):
        cluster.fails(*command, saying="not running.*ark up")
    assert cluster.json("down")["stopped"] == []

    squatters = [socket.create_server(address) for address in addresses]
    cluster.up()
    cluster.qemu_io(volume, "read -P 7 0 4M")
    cluster.qemu_io(f"{volume}@latest", "read -P 7 0 4M")
    for squatter in squatters:
        squatter.close()


@pytest.mark.parametrize("harm, state", [("kill", "dead"), ("freeze", "frozen")])
def test_status_tells_the_truth_about_any_daemon(cluster, harm, state):
    for name in ("agent", "store-1", "chunk-2", "manager", "etcd"):
        getattr(cluster, harm)(name)
        status = cluster.json("status")
        assert status["health"] == ("unavailable" if name in ("manager", "etcd") else "degraded")
        assert cluster.daemon(name)["state"] == state
        assert any(f"{name} is {state}" in problem["summary"] for problem in status["problems"])
        cluster.fails("wait", "--timeout", "0.1", saying="timed out")
    if harm == "freeze":
        cluster.thaw("agent", "store", "chunk", "manager", "etcd")
    cluster.up()
    cluster.ark("wait")
    assert cluster.status()["health"] == "ok"


def test_clusters_started_at_once_are_one_per_folder_and_share_nothing(make_cluster):
    # Longer than a socket's address can be.
    first, second = make_cluster(), make_cluster("a folder with spaces " + "x" * 120)
    runs = [each.spawn("up", "--json", *SMALL) for each in (first, first, first, second)]
    # This returns only if no daemon keeps our pipes open.
    answers = [each.communicate(timeout=PATIENCE) for each in runs]
    assert [each.returncode for each in runs] == [0] * 4, answers
    assert sorted(bool(json.loads(out)["started"]) for out, _ in answers[:3]) == [
        False,
        False,
        True,
    ]
    for pattern, each in enumerate((first, second), 1):
        each.ark("create", "disk", "8M")
        each.qemu_io("disk", f"write -P {pattern} 0 1M")
    first.qemu_io("disk", "read -P 1 0 1M")
    first.ark("down")
    second.qemu_io("disk@latest", "read -P 2 0 1M")
    assert second.status()["health"] == "ok"


def test_a_device_that_holds_something_is_left_alone_and_named(make_cluster):
    cluster = make_cluster()
    cluster.dir.mkdir()
    device = cluster.dir / "chunk-2.img"
    with device.open("wb") as file:
        file.truncate(64 << 20)
    run("/sbin/mkfs.ext4", "-q", device)
    contents = device.read_bytes()
    cluster.fails("up", *SMALL, saying=r"(?s)chunk-2 failed to start.*chunk-2.img.*holds")
    assert device.read_bytes() == contents
    assert sorted(path.name for path in cluster.dir.iterdir()) == [
        "chunk-2.img",
        "logs",
        "run",
    ]
    device.unlink()
    cluster.up("--chunk-servers", "1", "--stores", "0", *SMALL)
    volume = cluster.create()
    cluster.qemu_io(volume, "write -P 7 0 1M", "read -P 7 0 1M")


def test_up_founds_no_new_cluster_over_devices_whose_etcd_is_missing(cluster, scratch):
    volume = cluster.create()
    cluster.qemu_io(volume, "write -P 7 0 1M")
    cluster.ark("down")
    (cluster.dir / "etcd").rename(scratch / "etcd")
    cluster.fails("up", saying="etcd is missing")
    (scratch / "etcd").rename(cluster.dir / "etcd")
    cluster.up()
    cluster.qemu_io(volume, "read -P 7 0 1M")


def test_up_says_at_once_that_every_device_is_gone(cluster):
    cluster.ark("down")
    for device in cluster.dir.glob("chunk-*.img"):
        device.unlink()
    # Waiting would take as long as the harness allows a command.
    cluster.fails("up", saying="lost every current copy.*put the old devices back")


def test_a_second_host_cannot_take_the_name_of_another(cluster, make_cluster):
    first, second = make_cluster(), make_cluster()
    first.join(cluster, "twin", "--address", "127.0.0.1")
    shutil.copytree(first.dir / "credentials", second.dir / "credentials")
    for name in "cluster.json", "local.json":
        (second.dir / name).write_text((first.dir / name).read_text())
    second.fails("up", saying=f"(?s)'twin' is already running, in {first.dir}/agent")
    second.ark("down")
    first.kill("twin")
    cluster.kill("manager")
    cluster.up()
    for node in first, second:
        (node.dir / "cluster.json").write_text((cluster.dir / "cluster.json").read_text())
    second.fails("up", saying=f"(?s)'twin' belongs to the agent in {first.dir}/agent")
    assert first.json("up")["started"] == ["twin"]


def test_a_stopped_cluster_can_be_moved(cluster, make_cluster):
    volume, moved = cluster.create(), make_cluster()
    cluster.qemu_io(volume, "write -P 7 0 1M")
    cluster.ark("down")
    cluster.dir.rename(moved.dir)
    moved.up()
    moved.qemu_io(volume, "read -P 7 0 1M", "write 0 4k")


def test_up_leaves_another_clusters_configuration_alone(make_cluster):
    cluster = make_cluster()
    cluster.dir.mkdir()
    (cluster.dir / "cluster.json").write_text("theirs")
    for command in ("up", "down"):
        cluster.fails(command, saying="did not make")
    assert [path.read_text() for path in cluster.dir.iterdir()] == ["theirs"]


def test_an_unprivileged_user_runs_an_installed_copy_from_a_path_with_spaces(make_cluster, scratch):
    prefix = scratch / "my ark"
    run("meson", "install", "-C", BUILD_DIR, "--no-rebuild", "--destdir", scratch / "stage")
    next((scratch / "stage").rglob("bin")).parent.rename(prefix)
    nobody = pwd.getpwnam("nobody")
    user = (
        {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        if os.getuid() == 0
        else {}
    )
    cluster = make_cluster(program=prefix / "bin/ark", cwd="/", **user)
    for folder in (scratch, cluster.dir.parent):
        folder.chmod(0o777)
    cluster.up(*SMALL)
    assert all(os.stat(f"/proc/{pid}").st_uid != 0 for pid in pids(cluster).values())
    volume = cluster.create("8M")
    cluster.qemu_io(volume, "write -P 7 0 1M")
    cluster.ark("export", f"{volume}@latest", scratch / "disk.qcow2", "--format", "qcow2")
    run("qemu-io", "-r", "-c", "read -P 7 0 1M", scratch / "disk.qcow2")
    cluster.ark("down")


def test_exec_becomes_the_program_with_its_arguments_untouched(shared):
    script = 'echo $$ "$ARK_DIR" "$@"; exit 42'
    relative = {"cwd": shared.dir.parent, "env": {**shared.env, "ARK_DIR": shared.dir.name}}
    shell = shared.spawn("exec", "sh", "-c", script, "sh", "--json", "--help", "--", **relative)
    assert shell.communicate()[0] == f"{shell.pid} {shared.dir} --json --help --\n"
    assert shell.returncode == 42
    shared.fails("exec", "no-such-program", saying="cannot run 'no-such-program'")
