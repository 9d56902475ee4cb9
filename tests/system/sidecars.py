"""Runs ark-switch, with the etcd and the birds around it, for the tests of gray releases."""

import json
import re
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from harness import BUILD_DIR, PATIENCE, Cluster, run, wait_until

ARK_SWITCH = BUILD_DIR / "switch-ctl/daemon/ark-switch"
# Quick to notice a refusal, yet patient with a machine that is busy.
BRISK = {"interval": "50ms", "timeout": "20s", "passes": 2, "failures": 2}


def toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{json.dumps(k)} = {toml(v)}" for k, v in value.items()) + " }"
    if isinstance(value, (list, tuple)):
        return "[" + ", ".join(map(toml, value)) + "]"
    return json.dumps(value)


def rules_text(rules):
    """A rules file with each key, and each element of a list, on a line of its own."""
    def lines(value):
        if isinstance(value, list):
            return "[\n" + "".join(f"  {toml(each)},\n" for each in value) + "]"
        return toml(value)
    return "".join(f"{key} = {lines(value)}\n" for key, value in rules.items())


def backend(host, **more):
    """Of a fabric's host."""
    return {"name": host.name, "address": host.address, "mac": host.mac, "switch-port": host.port,
            **more}


class Daemon:
    """A process with a log, in the namespace of `host` if there is one."""

    def __init__(self, folder, name, words, host=None, ready=None):
        self.name, self.log_path = name, folder / "logs" / f"{name}.log"
        self._folder, self._ready = folder, ready
        launcher = host.command() if host else ["setpriv", "--pdeathsig", "KILL"]
        self._command = [*launcher, *map(str, words)]
        self.start()

    def start(self):
        with open(self.log_path, "a") as log:
            self._log_start = log.tell()
            self.process = subprocess.Popen(self._command, cwd=self._folder, stdout=log, stderr=log,
                                            stdin=subprocess.DEVNULL)
        self.await_log(self._ready)

    def log(self):
        """Since the last start."""
        return self.log_path.read_bytes()[self._log_start:].decode(errors="replace")

    def await_log(self, pattern):
        def found():
            alive = self.process.poll() is None
            match = re.search(pattern, self.log())
            assert match or alive, f"{self.name} has ended: {self.log()}"
            return match
        return wait_until(found, f"{self.name} to say {pattern}")

    def stop(self, number=signal.SIGKILL):
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)


class Etcd(Daemon):
    """On unix sockets, which every namespace reaches."""

    def __init__(self, folder):
        client, peer = "unix://etcd.sock:0", "unix://peer.sock:0"
        super().__init__(folder, "etcd", [
            "etcd", "--name=etcd", "--data-dir=etcd", "--heartbeat-interval=20",
            "--election-timeout=100", f"--initial-cluster=etcd={peer}",
            f"--listen-client-urls={client}", f"--advertise-client-urls={client}",
            f"--listen-peer-urls={peer}", f"--initial-advertise-peer-urls={peer}",
        ], ready="serving insecure client")

    def start(self):
        for stale in self._folder.glob("*.sock:0"):
            stale.unlink()
        super().start()


class Bird(Daemon):
    """Speaks BGP to each of `peers`, which are hosts. On a switch's CPU it exports the VIPs."""

    def __init__(self, folder, host, peers):
        name = f"bird-{host.address}"
        self.socket, self.include = folder / f"{name}.ctl", folder / f"{name}.vips"
        self.config = folder / f"{name}.conf"

        def number(each):
            return 4200000000 + int.from_bytes(socket.inet_aton(each.address)[2:], "big")

        self.config.write_text(f"""
            log stderr all;
            router id {host.address};
            protocol device {{ }}
            include "{self.include}*.conf";
        """ + "".join(f"""
            protocol bgp {{
              local {host.address} as {number(host)};
              neighbor {peer.address} as {number(peer)};
              multihop; connect delay time 1; connect retry time 1; error wait time 1, 2;
              ipv4 {{ import all; export where proto = "ark_vips"; }};
            }}
        """ for peer in peers))
        self.include = Path(f"{self.include}.conf")
        super().__init__(folder, name, ["/usr/sbin/bird", "-f", "-c", self.config, "-s",
                                        self.socket], host, "Started")

    def ask(self, command):
        return run("/usr/sbin/birdc", "-s", self.socket, command, check=False).stdout

    def heard_from(self, vip):
        """The addresses of the peers that announce it."""
        return set(re.findall(r"BGP\.next_hop: (\S+)", self.ask(f"show route {vip}/32 all")))


class Sidecar(Daemon):
    def __init__(self, site, name, flags, host):
        self.address = f"unix:{site.dir}/{name}.sock"
        self._host = host
        words = [ARK_SWITCH, "--name", name, "--etcd", site.etcd_address, "--listen", self.address,
                 "--dir", site.env["ARK_DIR"], "--data", site.dir,
                 "--probe-dir", site.dir / "probes", "--metrics-listen", "127.0.0.1:0",
                 "--metrics-target-file", site.dir / f"{name}.metrics", *flags]
        super().__init__(site.dir, name, words, host, "listening on")

    def metrics(self):
        """By the name with its labels, as Prometheus is sent it."""
        target = json.loads((self._folder / f"{self.name}.metrics").read_text())[0]["targets"][0]
        with self._host.socket() if self._host else socket.socket() as connection:
            connection.connect(("127.0.0.1", int(target.split(":")[1])))
            connection.sendall(b"GET /metrics HTTP/1.0\r\n\r\n")
            text = connection.makefile().read()
        return {name: float(value) for name, value in re.findall(r"^(ark_\S+) (\S+)$", text, re.M)}


class Site(Cluster):
    """An etcd and its sidecars. ark(), json() and fails() reach the sidecars that run.

    With a `cluster`, they have its credentials.
    """

    def __init__(self, cluster=None):
        super().__init__(tempfile.mkdtemp(prefix="ark-test-"))
        if cluster:
            self.env["ARK_DIR"] = str(cluster.dir)
            own = cluster.dir / "credentials/switch/credential.pem"
            own.parent.mkdir(exist_ok=True)
            cluster.ark("credential", "issue", "sidecar", "--role", "switch", "--output", own)
        for folder in ("logs", "probes"):
            (self.dir / folder).mkdir()
        self.etcd_address = f"unix:{self.dir}/etcd.sock:0"
        self.sidecars, self._others = [], []
        self.etcd = Etcd(self.dir)

    def etcdctl(self, *words, **options):
        return run("etcdctl", "--endpoints", "unix://etcd.sock:0", *words, cwd=self.dir,
                   **options).stdout

    def add_bird(self, host, *peers):
        self._others.append(Bird(self.dir, host, peers))
        return self._others[-1]

    def add_daemon(self, name, *words):
        self._others.append(Daemon(self.dir, name, words, ready="listening on"))
        return self._others[-1]

    def add_sidecar(self, name, *flags, switch=None, switch_name="tor1", neighbours=(), bird=None):
        """With a fabric's `switch`, it runs on that CPU, and has a route to each of `neighbours`.

        A neighbour is a host, or (address, port, mac).
        """
        flags = list(flags)
        if switch:
            flags += ["--switch", switch_name, "--p4runtime", switch.address, "--mac", switch.mac,
                      "--address", switch.cpu.address, "--p4info", switch.p4info,
                      "--device-config", switch.device_config]
        for each in neighbours:
            address, port, mac = each if isinstance(each, tuple) else (
                each.address, each.port, each.mac)
            flags += ["--route", f"{address} port {port} mac {mac}"]
        if bird:
            flags += ["--bird-socket", bird.socket, "--bird-include", bird.include]
        sidecar = Sidecar(self, name, flags, switch and switch.cpu)
        self.sidecars.append(sidecar)
        self.env["ARK_SIDECARS"] = ",".join(each.address for each in self.sidecars)
        wait_until(lambda: name in self.etcdctl("get", f"/ark/gray/live/sidecars/{name}",
                                                "--keys-only"), f"{name} to report")
        return sidecar

    def add_probe(self, name, script):
        (self.dir / "probes" / name).write_text(f"#!/bin/sh\n{script}\n")
        (self.dir / "probes" / name).chmod(0o755)

    def write(self, rules):
        """The path of a file with these rules, which are a dict or the file's text."""
        path = self.dir / "rules.toml"
        path.write_text(rules if isinstance(rules, str) else rules_text(rules))
        return path

    def gray(self, *words, **options):
        return self.json("gray", *words, **options)

    def apply(self, rules, *flags):
        """Returns the service's status once its rollout rests."""
        return self.gray("apply", self.write(rules), "--wait", *flags)

    def service(self, *name):
        return self.gray("status", *name)["services"][0]

    def await_service(self, **wanted):
        """Returns the status of the only service, once it has these values and is in place."""
        def reached():
            done = self.ark("--json", "gray", "status", check=False)
            status = json.loads(done.stdout)["services"][0] if done.returncode == 0 else {}
            return (status.items() >= {"pending": None, **wanted}.items()) and status
        return wait_until(reached, f"the service to have {wanted}")

    def close(self):
        self.end_children()
        for daemon in (*self.sidecars, *self._others, self.etcd):
            daemon.stop()
        # pytest shows this if the test has failed.
        self.etcd.log_path.unlink()
        print(self.logs())
        shutil.rmtree(self.dir)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
