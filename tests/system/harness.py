"""Runs real clusters for the system tests. The fixtures are in conftest.py.

ARK_PROGRAM names an installed `ark`; otherwise the one in ARK_BUILD_DIR (default: build/) is used.
"""

import contextlib
import fcntl
import ipaddress
import json
import os
import re
import select
import shutil
import signal
import struct
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD_DIR = Path(os.environ.get("ARK_BUILD_DIR", ROOT / "build")).resolve()
ARK = Path(os.environ.get("ARK_PROGRAM", BUILD_DIR / "cli" / "ark"))

KIB, MIB, GIB, TIB = 1 << 10, 1 << 20, 1 << 30, 1 << 40
# Only a hang takes this long, even on a machine that is busy with a build.
PATIENCE = 120


def wait_until(condition, what, timeout=PATIENCE):
    """Returns the first true value of condition()."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return value


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def run(*command, check=True, timeout=PATIENCE, **options):
    """Runs a program with its output captured as text, and without a terminal."""
    if "input" not in options:
        options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("text", True)
    words = [str(word) for word in command]
    done = subprocess.run(words, capture_output=True, timeout=timeout, check=False, **options)
    assert (
        not check or done.returncode == 0
    ), f"{words} exited with {done.returncode}:\n{done.stdout[-2000:]}\n{done.stderr[-4000:]}"
    return done


def process_state(pid):
    """The letter that ps shows, or None once all threads are gone."""
    try:
        state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
        return None if state == "Z" and len(os.listdir(f"/proc/{pid}/task")) == 1 else state
    except (FileNotFoundError, ProcessLookupError):
        return None


def listeners(pid):
    """The (host, port) of each TCP socket that a process listens on."""
    own = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            own.add(os.readlink(descriptor))
    found = []
    for table in Path(f"/proc/{pid}/net").glob("tcp*"):
        for fields in map(str.split, table.read_text().splitlines()[1:]):
            if fields[3] == "0A" and f"socket:[{fields[9]}]" in own:
                words, port = fields[1].split(":")
                host = ipaddress.ip_address(
                    b"".join(bytes.fromhex(word)[::-1] for word in re.findall(".{8}", words))
                )
                found.append((str(getattr(host, "ipv4_mapped", None) or host), int(port, 16)))
    return found


def assert_same_bytes(actual, expected, what="the disk"):
    """Like ==, but names the first sector that differs instead of printing both."""
    assert len(actual) == len(expected), f"{what} has the wrong size"
    if actual != expected:
        at = next(
            offset
            for offset in range(0, len(actual), 512)
            if actual[offset:offset + 512] != expected[offset:offset + 512]
        )
        raise AssertionError(
            f"{what} differs at offset {at}: "
            f"{actual[at:at + 16].hex()} instead of {expected[at:at + 16].hex()}"
        )


class QemuIo:
    """A qemu-io that holds a volume open and takes one command at a time."""

    PROMPT = b"qemu-io> "

    def __init__(self, cluster, volume, *flags):
        self.process = cluster.spawn(
            "exec",
            "qemu-io",
            "-f",
            "raw",
            "-d",
            "unmap",
            *flags,
            f"ark://{volume}",
            stdin=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=False,
            bufsize=0,
        )
        self.answer()

    def send(self, command):
        self.process.stdin.write(command.encode() + b"\n")

    def answer(self, timeout=PATIENCE):
        """What it printed up to its next prompt."""
        output = b""
        while not output.endswith(self.PROMPT):
            ready = select.select([self.process.stdout], [], [], timeout)[0]
            assert ready, f"qemu-io hangs after {output!r}"
            piece = self.process.stdout.read(65536)
            assert piece, f"qemu-io ended: {output!r}"
            output += piece
        return output[: -len(self.PROMPT)].decode()

    def __call__(self, command, check=True):
        self.send(command)
        output = self.answer()
        assert not check or not re.search("fail|error|invalid", output, re.I), (command, output)
        return output

    def close(self):
        self.process.communicate(timeout=PATIENCE)
        assert self.process.returncode == 0

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure or self.process.poll() is not None:
            self.process.kill()
        else:
            self.close()


class Cluster:
    """One ARK_DIR. Its daemons are etcd, manager, chunk-1..., store-1... and agent."""

    def __init__(self, folder, program=ARK, **process_options):
        self.dir = Path(folder)
        self.program = program
        self.env = {**os.environ, "ARK_DIR": str(folder)}
        self._process_options = process_options
        self._children = []
        self._volumes = 0

    def ark(self, *arguments, **options):
        """Runs ark, which must succeed unless check=False."""
        return run(
            self.program, *arguments, **{"env": self.env, **self._process_options, **options}
        )

    def json(self, *arguments, **options):
        return json.loads(self.ark("--json", *arguments, **options).stdout)

    def fails(self, *arguments, saying, status=1, **options):
        """Runs ark, which must exit with `status` and an error that matches the regex `saying`."""
        done = self.ark(*arguments, check=False, **options)
        assert done.returncode == status and re.search(saying, done.stderr), done
        return done

    def spawn(self, *arguments, **options):
        """Starts ark in the background. It is killed when the test ends."""
        defaults = {
            "env": self.env,
            "text": True,
            "stdin": subprocess.DEVNULL,
            "stdout": subprocess.PIPE,
            "stderr": subprocess.PIPE,
            **self._process_options,
        }
        words = [str(word) for word in (self.program, *arguments)]
        self._children.append(subprocess.Popen(words, **{**defaults, **options}))
        return self._children[-1]

    def up(self, *arguments):
        """Starts the cluster with small devices, or restarts its dead daemons."""
        small = "--device-size" not in arguments and not (self.dir / "local.json").exists()
        return self.json("up", *(["--device-size", "512M"] if small else []), *arguments)

    def token(self, node, roles="hypervisor,storage", *options):
        return self.ark("node", "token", node, "--role", roles, *options).stdout

    def join(self, sponsor, node, *options, roles="administrator,hypervisor,storage"):
        """Makes this folder a node of the sponsor's cluster."""
        return self.ark("node", "join", "--token", "-", *options, input=sponsor.token(node, roles))

    def credential(self, role):
        return self.dir / "credentials" / role / "credential.pem"

    def new_name(self):
        self._volumes += 1
        return f"vol{self._volumes}"

    def create(self, size="64M"):
        """Creates a volume, and returns its name."""
        name = self.new_name()
        self.ark("create", name, size)
        return name

    def qemu_io(self, volume, *commands, read_only=False, **options):
        """Runs commands on VOLUME or VOLUME@WHEN. Any that fails makes qemu-io fail."""
        flags = ["-r"] if read_only or "@" in volume else ["-d", "unmap"]
        script = [word for command in commands for word in ("-c", command)]
        return self.ark(
            "exec", "qemu-io", "-f", "raw", *flags, *script, f"ark://{volume}", **options
        )

    def open(self, volume, *flags):
        return QemuIo(self, volume, *flags)

    def read(self, volume):
        """Every byte of VOLUME or VOLUME@WHEN, as QEMU sees it."""
        with tempfile.NamedTemporaryFile() as copy:
            self.ark("exec", "qemu-img", "convert", "-U", "-f", "raw", f"ark://{volume}", copy.name)
            return Path(copy.name).read_bytes()

    def status(self):
        return json.loads(self.ark("status", "--json", check=False).stdout)

    def daemons(self, role=None):
        return [each for each in self.status()["daemons"] if role in (None, each["role"])]

    def daemon(self, name):
        return next(each for each in self.daemons() if each["name"] == name)

    def metrics_addresses(self):
        """The (host, port) at which each daemon serves its metrics, by its name."""
        found = {}
        for group in self.json("metrics", "targets"):
            host, port = group["targets"][0].split(":")
            found[group["labels"]["instance"]] = host, int(port)
        return found

    def data_listeners(self, name):
        """All that a daemon listens on, but for its metrics."""
        return sorted(set(listeners(self.daemon(name)["pid"])) - {self.metrics_addresses()[name]})

    def signal(self, number, *names):
        """Signals daemons, each named by its name or role, and returns their pids."""
        daemons = self.daemons()
        chosen = [each for each in daemons if each["name"] in names or each["role"] in names]
        pids = [each["pid"] for each in chosen if each["pid"]]
        assert pids, f"none of {names} is running"
        for pid in pids:
            os.kill(pid, number)
        return pids

    def kill(self, *names):
        pids = self.signal(signal.SIGKILL, *names)
        wait_until(lambda: not any(map(process_state, pids)), f"{names} to die")

    def freeze(self, *names):
        pids = self.signal(signal.SIGSTOP, *names)
        wait_until(lambda: all(process_state(pid) == "T" for pid in pids), f"{names} to stop")

    def thaw(self, *names):
        self.signal(signal.SIGCONT, *names)

    def logs(self, lines=40):
        return "\n".join(
            f"--- {log}\n" + "\n".join(log.read_text(errors="replace").splitlines()[-lines:])
            for log in sorted(self.dir.glob("logs/*.log"))
        )

    def end_children(self):
        for child in self._children:
            child.kill()
            child.wait()
        self._children.clear()

    def destroy(self):
        """Kills whatever the cluster runs, without relying on ark, and removes its folder."""
        self.end_children()
        pids = [pid for lock in self.dir.glob("run/*.lock") if (pid := _lock_holder(lock))]
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not any(map(process_state, pids)), "the daemons to die")
        shutil.rmtree(self.dir, ignore_errors=True)


def _lock_holder(path):
    layout = "hhqqi4x"
    with open(path, "rb") as lock:
        answer = fcntl.fcntl(lock, fcntl.F_GETLK, struct.pack(layout, fcntl.F_WRLCK, 0, 0, 0, 0))
    kind, *_, pid = struct.unpack(layout, answer)
    return pid if kind != fcntl.F_UNLCK and pid > 0 else None
