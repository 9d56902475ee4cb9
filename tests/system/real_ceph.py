"""A real Ceph with cephx, set up for Ark as docs/ceph.md says."""

import contextlib
import json
import os
import re
import signal
import socket

import rados

from harness import ROOT, process_state, run, wait_until

SCRIPT = ROOT / "bench" / "ceph-up.sh"


def _free_port():
    """Below those that the kernel hands out."""
    for port in range(20000 + os.getpid() % 100 * 100, 32000, 100):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError("there is no free port for Ceph")


class Ceph:
    """Its pool is "rbd". `config` is a host's ceph.conf, with only the key of client.ark."""

    def __init__(self, folder):
        self.dir = folder / "ceph"
        self.config = folder / "ceph.conf"
        self.keyring = folder / "ceph.client.ark.keyring"
        self.client = None

    def __enter__(self):
        settings = {"TESTING": "1", "TUNED": "1", "OSD_MIB": "4096", "PORT": str(_free_port())}
        run(SCRIPT, self.dir, env={**os.environ, **settings}, timeout=300)
        try:
            self._set_up()
        except BaseException:
            self.__exit__()
            raise
        return self

    def _set_up(self):
        own = self.dir / "ceph.conf"
        manual = re.search(r"```sh\n(pool=.*?)```", (ROOT / "docs/ceph.md").read_text(), re.S)[1]
        run("bash", "-ec", manual.replace("/etc/ceph", str(self.keyring.parent)),
            env={**os.environ, "CEPH_CONF": str(own)})
        self.config.write_text(own.read_text().replace(f"{self.dir}/keyring", str(self.keyring)))
        self.client = rados.Rados(conffile=str(own))
        self.client.connect()

    def __exit__(self, *_):
        run(SCRIPT, self.dir, "stop")

    def ask(self, prefix, **arguments):
        command = json.dumps({"prefix": prefix, "format": "json", **arguments})
        result, output, remark = self.client.mon_command(command, b"")
        assert result == 0, remark
        return json.loads(output or "null")

    def options(self, pool="rbd"):
        """For `ark pool create`."""
        return "--ceph", pool, "--ceph-config", self.config

    def keys(self):
        return {each["entity"]: each["key"] for each in self.ask("auth ls")["auth_dump"]}

    def blocklist(self):
        return set(self.ask("osd dump")["blocklist"])

    def objects(self, namespace):
        with self.client.open_ioctx("rbd") as pool:
            pool.set_namespace(namespace)
            return sorted(each.key for each in pool.list_objects())

    @contextlib.contextmanager
    def frozen(self):
        """All its OSDs."""
        pids = [int(path.read_text()) for path in self.dir.glob("osd.*.pid")]
        try:
            for pid in pids:
                os.kill(pid, signal.SIGSTOP)
            wait_until(lambda: all(process_state(pid) == "T" for pid in pids), "the OSDs to stop")
            yield
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGCONT)
