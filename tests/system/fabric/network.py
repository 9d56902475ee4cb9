"""Switches and hosts in anonymous network namespaces, joined by veth pairs.

Every host has one address, and sends everything to its switch's CPU address as its gateway. So
nothing passes, not even ARP, until the switch has a route to the host.

By default a switch is fabric/server.py. To test against another P4Runtime server:
  ARK_P4_SERVER          its command, in which {address} is where it must listen as device 1, and
                         {ports} becomes "-i PORT@INTERFACE" for each port
  ARK_P4_DEVICE_CONFIG   the program, compiled for it
  ARK_P4INFO             the P4Info of that compilation, if not the committed one
  ARK_P4_ADDRESS         or, for whatever needs no packets and no reboot, the address of a server
                         that is already running. Its program and its entries are REPLACED.
"""

import contextlib
import itertools
import json
import os
import shlex
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import grpc

from fabric.client import BareClient
from fabric.messages import CPU_PORT, DEVICE_ID, P4INFO, SWITCH_CTL, p4, read_p4info
from harness import PATIENCE, wait_until
from multihost.network import IS_ROOT, Namespace

PORTS = 10
OWN_SERVER = "/usr/bin/python3 -B -m fabric.server {address} {ports}"
# The pipeline ignores the MAC address that a frame comes with, so the CPU needs no real gateway.
NOWHERE, NOWHERE_MAC = "10.78.255.254", "02:00:00:00:ff:fe"
SOCKET_MAKER = """
import socket
parent = socket.socket(fileno=0)
while wish := parent.recv(100):
    with socket.socket(*map(int, wish.split())) as made:
        socket.send_fds(parent, [b"."], [made.fileno()])
"""


def ip(namespace, script):
    namespace.admin("ip", "-batch", "-", script=script)


class Host(Namespace):
    def __init__(self, switch, name, port, address):
        super().__init__(switch.namespace.command("unshare", "--net"))
        self.name, self.port, self.address = name, port, address
        self.mac = "02:00:" + socket.inet_aton(address).hex(":")
        self.interfaces = ["eth0"]
        self._maker = self._line = None
        self._children = []
        ip(switch.namespace, f"link set far{port} netns {self.pid} name eth0")
        ip(self, f"""link set lo up
            link set eth0 address {self.mac} up
            address add {address}/{24 if port == CPU_PORT else 32} dev eth0""")
        # A switch passes bytes on, so the checksums must be in them.
        self.admin("ethtool", "--offload", "eth0", "tx", "off")
        # A server must not name a VIP as the sender of its ARP.
        self.admin("sysctl", "-qw", "net.ipv4.conf.all.arp_announce=2",
                   "net.ipv4.conf.all.rp_filter=0", "net.ipv4.conf.default.rp_filter=0")

    def own(self, vip):
        ip(self, f"address add {vip}/32 dev lo")

    def socket(self, kind=socket.SOCK_STREAM, protocol=0, family=socket.AF_INET):
        """A socket of this host, for use in the test's own process."""
        if not self._maker:
            self._line, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with far:
                self._maker = self.spawn("/usr/bin/python3", "-ISc", SOCKET_MAKER, stdin=far)
        self._line.send(b"%d %d %d" % (family, kind, protocol))
        made = socket.socket(fileno=socket.recv_fds(self._line, 1, 1)[1][0])
        made.set_inheritable(False)
        made.settimeout(PATIENCE)
        return made

    def spawn(self, *words, **options):
        """Starts a program here. It is killed when the fabric closes."""
        self._children.append(subprocess.Popen(self.command(*words), **options))
        return self._children[-1]

    def close(self):
        for child in self._children:
            child.kill()
            child.wait()
        if self._line:
            self._line.close()
        super().close()


class Server:
    """A P4Runtime server's process. `own` insists on fabric/server.py, which has control()."""

    device_id = DEVICE_ID
    replace_program = False

    def __init__(self, folder, own=False, tls=(), launcher=(), ports=()):
        other = None if own or tls else os.environ.get("ARK_P4_SERVER")
        self.p4info = Path(other and os.environ.get("ARK_P4INFO") or P4INFO)
        # Our server takes any bytes as its program.
        self.device_config = Path(os.environ["ARK_P4_DEVICE_CONFIG"] if other
                                  else SWITCH_CTL / "p4" / "pipeline.p4")
        self._socket = Path(tempfile.mkdtemp(dir=folder)) / "p4runtime"
        self.address = f"unix:{self._socket}"
        words = shlex.split((other or OWN_SERVER).format(
            address=self.address, ports=" ".join(f"-i {port}@port{port}" for port in ports)))
        self._command = [*(launcher or ["setpriv", "--pdeathsig", "KILL"]), *words,
                         *(["--tls", *tls] if tls else [])]
        self.start()

    def start(self):
        """With no program and no entries, as after a reboot."""
        self._socket.unlink(missing_ok=True)
        self.process = subprocess.Popen(self._command, cwd=Path(__file__).parents[1],
                                        stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
        wait_until(self._listens, "the switch to listen")

    def _listens(self):
        assert self.process.poll() is None, f"{self._command} has ended"
        with socket.socket(socket.AF_UNIX) as probe:
            return probe.connect_ex(str(self._socket)) == 0

    def stop(self):
        self.process.kill()
        self.process.wait()

    def control(self, **request):
        """Returns how many writes, updates, refused updates and loads there have been.

        stall_after=N stops in the middle of a Write once N more updates are done, until resume=1.
        sizes={TABLE: N} gives tables less room than the P4Info says.
        """
        with grpc.insecure_channel(self.address) as channel:
            call = channel.unary_unary("/ark.test.Switch/Control")
            return json.loads(call(json.dumps(request).encode(), timeout=PATIENCE))


class RunningServer:
    """Somebody else's server. It cannot be rebooted, so it is emptied by loading the program."""

    device_id = DEVICE_ID
    # What we load has no cookie, so a reconciler loads it again, as into a new switch.
    replace_program = True

    def __init__(self, address):
        self.address = address
        self.p4info = Path(os.environ.get("ARK_P4INFO", P4INFO))
        self.device_config = Path(os.environ["ARK_P4_DEVICE_CONFIG"])
        with contextlib.closing(BareClient(self)) as client:
            assert client.take_over()
            client.call("SetForwardingPipelineConfig", p4.SetPipelineRequest(
                election_id=client.election_id, action="VERIFY_AND_COMMIT",
                config=p4.PipelineConfig(p4info=read_p4info(self.p4info),
                                         p4_device_config=self.device_config.read_bytes())))
            # Last in line, so that it is in nobody's way while the server notices that it has left.
            client.bid(0)

    def stop(self):
        pass


def any_server(folder):
    address = os.environ.get("ARK_P4_ADDRESS")
    return RunningServer(address) if address else Server(folder)


class Switch(Server):
    """`cpu` is the switch's own Linux, on the CPU port. Its MAC address is the switch's."""

    def __init__(self, fabric, number, **options):
        self.namespace = Namespace(fabric.root.command("unshare", "--net"))
        ports = [*range(1, PORTS + 1), CPU_PORT]
        ip(self.namespace, "\n".join(f"link add port{port} up type veth peer name far{port}"
                                     for port in ports))
        self._subnet = f"10.78.{number}"
        self._free_ports = itertools.count(1)
        self.cpu = Host(self, "cpu", CPU_PORT, f"{self._subnet}.254")
        self.mac = self.cpu.mac
        ip(self.cpu, f"""neighbor add {NOWHERE} lladdr {NOWHERE_MAC} dev eth0
            route add default via {NOWHERE} dev eth0 onlink""")
        self.hosts = [self.cpu]
        super().__init__(fabric.folder, launcher=self.namespace.command(), ports=ports, **options)

    def add_host(self, name, *vips):
        port = next(self._free_ports)
        host = Host(self, name, port, f"{self._subnet}.{port}")
        self.hosts.append(host)
        ip(host, f"route add default via {self.cpu.address} dev eth0 onlink")
        for vip in vips:
            host.own(vip)
        return host

    def add_cable_to(self, host):
        """To another switch's host, which only receives on it. Returns the port."""
        port = next(self._free_ports)
        host.interfaces.append(name := f"eth{len(host.interfaces)}")
        ip(self.namespace, f"link set far{port} netns {host.pid} name {name}")
        ip(host, f"link set {name} address {host.mac} up")
        return port

    def link(self, other):
        """Cables two switches together. Returns the port of this one, and of the other."""
        here, there = next(self._free_ports), next(other._free_ports)
        ip(other.namespace, f"link set far{there} netns {self.namespace.pid} name other{here}")
        ip(self.namespace, f"""link add cable{here} up type bridge ageing_time 0
            link set far{here} up master cable{here}
            link set other{here} up master cable{here}""")
        return here, there

    def close(self):
        self.stop()
        for namespace in (*self.hosts, self.namespace):
            namespace.close()


class Fabric:
    def __init__(self):
        user = [] if IS_ROOT else ["--user", "--map-root-user"]
        self.root = Namespace(["unshare", "--net", *user])
        self.folder = Path(tempfile.mkdtemp(prefix="ark-test-"))
        self.switches = []

    def add_switch(self, **options):
        """The options are Server's."""
        self.switches.append(Switch(self, len(self.switches), **options))
        return self.switches[-1]

    def close(self):
        for each in (*self.switches, self.root):
            each.close()
        shutil.rmtree(self.folder)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()
