"""The daemons' configuration files; see docs/configuration.md."""

import json
import os
import re
import subprocess
import tomllib

import pytest

from harness import BUILD_DIR, Cluster, listeners, run, wait_until

DAEMONS = {
    "agent": BUILD_DIR / "agent/ark-agent",
    "chunk": BUILD_DIR / "chunk-server/daemon/ark-chunk",
    "manager": BUILD_DIR / "manager/ark-manager",
    "nbd": BUILD_DIR / "cli/ark-nbd",
    "store": BUILD_DIR / "ark-store/ark-store",
    "switch": BUILD_DIR / "switch-ctl/daemon/ark-switch",
    "ublk": BUILD_DIR / "frontends/ublk/ark-ublk",
}

CHUNK = """\
# The café's rack.
manager = ["127.0.0.1:7400", "[::1]:7400"]
rack = "r1"
prefill = true
threads = 2

["/dev/a"]
threads = 4
prefill = false
memory-limit = "1.5 GiB"

["/dev/b"]
"""


def understood(role, path, *arguments):
    """The options that the daemon would run with."""
    return tomllib.loads(run(DAEMONS[role], "--config", path, "--print-config", *arguments).stdout)


def refusal(role, path, *arguments):
    done = run(DAEMONS[role], "--config", path, "--check-config", *arguments, check=False)
    assert done.returncode == 2 and not done.stdout, done
    return done.stderr


def as_notepad_saves(text):
    return b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()


@pytest.mark.parametrize("save", [
    str.encode,
    as_notepad_saves,
    lambda text: text.rstrip().encode(),
    lambda text: ("\n \t" + text.replace("\n", " \t\n  ").replace(" = ", "\t=")).encode(),
    lambda text: text.replace(" ", "\N{NO-BREAK SPACE}").encode(),
    lambda text: re.sub(r'"(.*?)"', r'" \1 "', text).encode(),
    lambda text: text.replace('", "', ", ").replace('"', "'").replace("= 4", "= '4'").encode(),
], ids=["plain", "notepad", "unended", "spaces", "pasted", "spaces-in-quotes", "other-quotes"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, save):
    path = tmp_path / "chunk.toml"
    path.write_bytes(save(CHUNK))
    assert understood("chunk", path, "--device", "/dev/a") == {
        "device": "/dev/a", "manager": ["127.0.0.1:7400", "[::1]:7400"], "rack": "r1",
        "threads": 4, "memory-limit": "1.5 GiB"}


def test_the_command_line_overrides_the_file_and_a_table_is_for_its_device_alone(tmp_path):
    path = tmp_path / "chunk.toml"
    path.write_text(CHUNK)
    assert understood("chunk", path, "--device", "/dev/b", "--manager", "127.0.0.2:1") == {
        "device": "/dev/b", "manager": ["127.0.0.2:1"], "rack": "r1", "threads": 2, "prefill": True}
    assert 'no table ["/dev/aa"]; add it, or correct the nearest, ["/dev/a"]' in refusal(
        "chunk", path, "--device", "/dev/aa")
    path.write_text(CHUNK + "thread = 1\n")
    assert ":13: unknown key 'thread'" in refusal("chunk", path, "--device", "/dev/a")


@pytest.mark.parametrize("role, line, saying", [
    ("chunk", "thraeds = 2", "unknown key 'thraeds'; the nearest valid key is 'threads'"),
    ("chunk", 'memory = "1G"', "nearest valid key is 'memory-limit'"),
    ("store", 'Store_Size = "1G"', "nearest valid key is 'store-size'"),
    ("agent", 'managers = ["a:1"]', "nearest valid key is 'manager'"),
    ("nbd", 'config = "other.toml"', "unknown key 'config'"),
    ("chunk", "threads = 0", "bad value for 'threads': .*1 to 64"),
    ("chunk", "threads = [1, 2]", "bad value for 'threads': give one value"),
    ("chunk", 'prefill = "yes"', "bad value for 'prefill': give true or false"),
    ("chunk", "rack = true", "bad value for 'rack'"),
    ("chunk", "poll = 100", "bad value for 'poll': .*give a unit"),
    ("chunk", "force = true", "--force is taken only on the command line"),
    ("chunk", 'manager = ["127.0.0.1:1", "127.0.0.1"]', "'manager': '127.0.0.1' is not a HOST"),
    ("manager", 'etcd = "ftp://127.0.0.1:2379"', "bad value for 'etcd': .*HOST:PORT"),
    ("manager", 'listen = "127.0.0.1:70000"', "bad value for 'listen'"),
    ("manager", "expect-stores = -1", "bad value for 'expect-stores': '-1'"),
    ("manager", "expect-stores = 1.5", "bad value for 'expect-stores': '1.5'"),
    ("agent", 'spool = "lots"', "bad value for 'spool': .*'lots'"),
    ("agent", 'data = " "', "bad value for 'data': it is empty"),
    ("agent", 'allow-uid = [0, "nobody-at-all"]', "'allow-uid': there is no user 'nobody-at-all'"),
    ("agent", 'log-format = "xml"', "bad value for 'log-format': .*text,json"),
    ("store", 'store-size = "1K"', "bad value for 'store-size': .*at least 1M"),
    ("store", "store-size = 500G", "cannot read 'store-size = 500G'"),
    ("store", "name = “one”", "cannot read 'name = "),
    ("switch", 'route = ["default port 1"]', "bad value for 'route': .*is not a route"),
    ("switch", 'lease = "1s"', "bad value for 'lease': give from 2s"),
    ("store", "[store]", "this file has no tables; remove 'store'"),
])
def test_a_mistake_is_named_with_its_file_line_and_key(tmp_path, role, line, saying):
    path = tmp_path / "the file.toml"
    path.write_bytes(as_notepad_saves(f"# A comment.\n\n{line}\n"))
    assert re.match(f"error: {re.escape(str(path))}:3: .*{saying}", refusal(role, path))


def test_what_is_no_configuration_is_refused(tmp_path):
    path = tmp_path / "nbd.toml"
    assert f"cannot read {path}: No such file" in refusal("nbd", path)
    assert "Is a directory" in refusal("nbd", tmp_path)
    for content, saying in [(b"", "--dir is required"),
                            (b'dir = "a"\ndir = "b"\n', ":2: cannot read"),
                            ('dir = "a"\n'.encode("utf-16"), "save it as UTF-8"),
                            (bytes(2 << 20), "larger than 1 MiB")]:
        path.write_bytes(content)
        assert saying in refusal("nbd", path)


@pytest.mark.parametrize("role", DAEMONS)
def test_the_shipped_file_is_valid_and_has_every_option(tmp_path, role):
    shipped = BUILD_DIR / "packaging" / f"{role}.toml"
    device = {"chunk": ["--device", "/dev/a"], "ublk": ["--volume", "a"]}.get(role, [])
    assert not run(DAEMONS[role], "--config", shipped, "--check-config", *device).stdout
    text = shipped.read_text()
    options = set(re.findall(r"^ +(?:-\w,)?--([\w-]+)", run(DAEMONS[role], "--help").stdout, re.M))
    keys = set(re.findall(r"^# .+\n#?([\w-]+) = ", text, re.M))
    assert keys == options - {"help", "version", "config", "check-config", "print-config", "force",
                              "detach"}
    # Each default that it shows may be uncommented. Capitals stand for something else.
    (tmp_path / "all.toml").write_text(re.sub(r'^#([\w-]+ = (?!\[?"[A-Z]|.*\|))', r"\1", text,
                                              flags=re.M))
    run(DAEMONS[role], "--config", tmp_path / "all.toml", "--check-config", *device)


def test_an_agent_and_a_gateway_serve_from_their_files_alone(cluster, scratch):
    managers = json.loads((cluster.dir / "cluster.json").read_text())["managers"]
    volume = cluster.create()
    Cluster(scratch).join(cluster, "second", "--credentials-only", roles="hypervisor")
    files = {"agent": f'dir = "{scratch}"\ndata = "{scratch}/agent"\nname = "second"\n'
                      f'manager = {json.dumps(managers)}\nallow-uid = ["nobody"]\n',
             "nbd": f'dir = "{scratch}"\nmetrics-listen = "127.0.0.1:0"\n'
                    f'metrics-target-file = "{scratch}/target.json"\n'}
    for role, text in files.items():
        (scratch / f"{role}.toml").write_bytes(as_notepad_saves(text))
    started = []

    def start(role):
        started.append(subprocess.Popen([DAEMONS[role], "--config", scratch / f"{role}.toml"]))

    def over_nbd(command):
        address = f"nbd+unix:///ark/{volume}?socket={scratch}/nbd.sock"
        return run("qemu-io", "-f", "raw", "-c", command, address, check=False).returncode == 0

    try:
        start("agent")
        wait_until(lambda: "second" in [each["name"] for each in cluster.daemons("agent")], "agent")
        assert volume in cluster.ark("ls", env=os.environ | {"ARK_DIR": str(scratch)}).stdout
        start("nbd")
        wait_until(lambda: over_nbd("write -P 7 0 64k"), "the gateway")
        [(host, port)] = listeners(started[-1].pid)
        assert f"{host}:{port}" in (scratch / "target.json").read_text()
        second = run(DAEMONS["nbd"], "--config", scratch / "nbd.toml", check=False)
        assert second.returncode == 1 and "another gateway is serving" in second.stderr
        # This leaves its socket behind.
        started[-1].kill()
        started[-1].wait()
        start("nbd")
        wait_until(lambda: over_nbd("read -P 7 0 64k"), "the next gateway")
    finally:
        for process in started:
            process.kill()
            process.wait()
