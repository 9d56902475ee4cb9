"""A cluster laid out as an operator would: each chunk server and hypervisor on its own host."""

import contextlib
import json
import os
import signal
import subprocess

import pytest

from harness import ARK, BUILD_DIR, PATIENCE, Cluster, run, wait_until
from multihost.network import Network
from multihost.writer import Writer

CHUNK_SERVER = BUILD_DIR / "chunk-server/daemon/ark-chunk"
EVERY_ROLE = "administrator,hypervisor,manager,storage"


class Daemon:
    def __init__(self, site, name, host, *command):
        self.name = name
        self.host = host
        self.log = site.folder / f"{name}.log"
        self.process = None
        self._command = host.command(*command)
        self._env = {**os.environ, "ARK_DIR": str(site.folder)}
        site.daemons.append(self)

    def start(self):
        with self.log.open("a") as log:
            # SIGXFSZ stays ignored, as it is in Python, so a file size limit makes writes fail.
            self.process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=log,
                                            stderr=log, restore_signals=False, env=self._env)

    def kill(self):
        """Also fails the test if the daemon had ended by itself."""
        process, self.process = self.process, None
        assert process.poll() is None, f"{self.name} exited with {process.returncode}"
        process.kill()
        process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


class Node(Cluster):
    """A host where `ark` runs."""

    def __init__(self, site, name):
        self.host = site.network.add_host(name)
        launcher, *self._prefix = self.host.command(ARK)
        super().__init__(site.folder / name, launcher)

    def ark(self, *arguments, **options):
        return super().ark(*self._prefix, *arguments, **options)

    def spawn(self, *arguments, **options):
        return super().spawn(*self._prefix, *arguments, **options)


class Hypervisor(Node):
    """A host with an agent, where QEMU runs."""

    def __init__(self, site, name):
        super().__init__(site, name)
        self.dir.mkdir()
        (self.dir / "cluster.json").symlink_to(site.folder / "cluster.json")
        # For the tests' commands. The agent has only the role hypervisor.
        self.env["ARK_CREDENTIAL"] = str(site.founder.credential("administrator"))
        self.agent = Daemon(site, name, self.host, BUILD_DIR / "agent/ark-agent", "--name", name,
                            "--dir", self.dir, "--data", self.dir / "agent",
                            "--listen", f"{self.host.address}:0")


class Site:
    def __init__(self, folder):
        self.folder = folder
        self.founder = Cluster(folder)
        self.network = Network()
        self.daemons = []
        self.hypervisors = []
        self.writers = []

    def lay_out(self, servers=3, device_mib=128, etcd_members=1, hypervisors=1):
        self.control = self.network.add_host("control")
        self.founder.ark("cluster", "init", "--credentials-only", "--name", "control",
                         "--address", self.control.address)
        self.etcd = self.etcd_members(etcd_members)
        self.manager = Daemon(
            self, "manager", self.control, BUILD_DIR / "manager/ark-manager", "--name", "manager",
            "--etcd", ",".join(f"{member.host.address}:2379" for member in self.etcd),
            "--listen", f"{self.control.address}:7400", "--write-config", self.folder,
            "--default-pool", servers, "--expect-stores", 1)
        self.store = Daemon(
            self, "store", self.control, BUILD_DIR / "ark-store/ark-store", "--name", "store",
            "--data", self.folder / "store", "--manager", f"{self.control.address}:7400",
            "--listen", f"{self.control.address}:0", "--data-listen", f"{self.control.address}:0")
        self.servers = [self._server(f"node{n + 1}", device_mib) for n in range(servers)]
        self.hypervisors = [Hypervisor(self, f"hypervisor{n + 1}") for n in range(hypervisors)]
        self.hypervisor = self.hypervisors[0]
        self.ark = self.hypervisor.ark
        self.json = self.hypervisor.json

    def start(self, **layout):
        self.lay_out(**layout)
        agents = [hypervisor.agent for hypervisor in self.hypervisors]
        for daemon in self.daemons:
            if daemon not in agents:
                daemon.start()
        self.await_health("ok")
        for each in self.hypervisors:
            each.join(each, each.host.name, "--credentials-only", roles="hypervisor")
            each.agent.start()
        self.settle()
        for hypervisor in self.hypervisors:
            wait_until((hypervisor.dir / "agent.sock").exists, "the agent's socket")

    def etcd_members(self, count):
        return self.etcd_on([self.network.add_host(f"etcd{n + 1}") for n in range(count)])

    def etcd_on(self, hosts):
        """As docs/deployment.md sets it up. Not yet started."""
        members = ",".join(f"{host.name}=https://{host.address}:2380" for host in hosts)
        authority = self.founder.dir / "credentials/ca.pem"
        made = []
        for host in hosts:
            name = f"etcd-{host.name}"
            own = self.folder / f"{name}.pem"
            # On that host, so that its search for a manager stays in the private network.
            run(*host.command(ARK, "credential", "issue", name, "--role", "etcd", "--address",
                              host.address, "--output", own), env=self.founder.env)
            tls = [word for side in ("", "peer-") for word in (
                f"--{side}cert-file={own}", f"--{side}key-file={own}",
                f"--{side}trusted-ca-file={authority}", f"--{side}client-cert-auth")]
            made.append(Daemon(
                self, name, host, "etcd", "--name", host.name, "--data-dir", self.folder / name,
                "--initial-cluster", members, "--enable-grpc-gateway=false", *tls,
                f"--client-crl-file={own}", "--client-cert-allowed-hostname=etcd-client.ark",
                f"--peer-crl-file={own}", "--peer-cert-allowed-hostname=etcd.role.ark",
                "--listen-peer-urls", f"https://{host.address}:2380",
                "--initial-advertise-peer-urls", f"https://{host.address}:2380",
                "--listen-client-urls", f"https://{host.address}:2379",
                "--advertise-client-urls", f"https://{host.address}:2379"))
            made[-1].credential = own
        return made

    def etcdctl(self, credential, *words, **options):
        host = self.etcd[0].host
        own = [f"--cert={credential}", f"--key={credential}"] if credential else []
        return run(*host.command("etcdctl", f"--endpoints=https://{host.address}:2379", *own,
                                 f"--cacert={self.founder.dir}/credentials/ca.pem", *words),
                   env={"PATH": os.environ["PATH"]}, **options)

    def compact_etcd(self):
        """Drops all of etcd's past."""
        manager = self.founder.credential("manager")
        header = json.loads(self.etcdctl(manager, "get", "x", "-w", "json").stdout)["header"]
        self.etcdctl(manager, "compact", header["revision"])

    def _server(self, name, device_mib):
        host = self.network.add_host(name)
        device = self.folder / f"{name}.device"
        server = Daemon(self, name, host, CHUNK_SERVER, "--name", name,
                        "--host", name, "--device", device, "--create", f"{device_mib}M",
                        "--threads", 1, "--manager", f"{self.control.address}:7400",
                        "--listen", f"{host.address}:0")
        server.device = device
        return server

    def writer(self, mib=32, volume="disk"):
        """A writer of a new volume."""
        self.ark("create", volume, f"{mib}M")
        self.writers.append(Writer(self.hypervisor, volume, mib))
        return self.writers[-1]

    def status(self):
        """None if `ark status` reaches no manager."""
        output = self.ark("status", "--json", check=False).stdout
        return json.loads(output) if output else None

    def health(self):
        return (self.status() or {"health": "unavailable"})["health"]

    def state_of(self, server):
        return next(daemon["state"] for daemon in self.status()["daemons"]
                    if daemon["name"] == server.name)

    def await_health(self, *accepted):
        wait_until(lambda: self.health() in accepted, f"the health to be {' or '.join(accepted)}")

    def settle(self):
        with contextlib.ExitStack() as stack:
            for writer in self.writers:
                stack.enter_context(writer.slowly())
            self.await_health("ok")
            self.ark("wait", "--timeout", PATIENCE // 2)

    def close(self):
        """Returns the daemons that had ended by themselves."""
        running = [daemon for daemon in self.daemons if daemon.process]
        ended = [daemon.name for daemon in running if daemon.process.poll() is not None]
        for hypervisor in self.hypervisors:
            hypervisor.end_children()
        for daemon in running:
            daemon.process.kill()
            daemon.process.wait()
        self.network.close()
        return ended


@pytest.fixture(name="site")
def site_fixture(scratch):
    """Not yet started. pytest shows the ends of the logs if the test fails."""
    site = Site(scratch)
    yield site
    ended = site.close()
    for log in sorted(scratch.glob("*.log")):
        lines = log.read_text(errors="replace").splitlines()
        print(f"--- {log}", *lines[-3 if "etcd" in log.name else -25:], sep="\n")
    assert not ended, "daemons ended by themselves"
