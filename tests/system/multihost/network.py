"""Hosts on a private bridge, with nftables between them.

Each namespace is anonymous and held by a child process, and none has a route out: no packet can
leave, and nothing is left behind however the test ends.
"""

import os
import re
import subprocess

IS_ROOT = os.geteuid() == 0


class Namespace:
    def __init__(self, launcher):
        self._holder = subprocess.Popen([*launcher, "cat"], stdin=subprocess.PIPE,
                                        stdout=subprocess.PIPE, bufsize=0)
        self.pid = self._holder.pid
        self._holder.stdin.write(b"\n")
        assert self._holder.stdout.read(1), "these tests need root, or unprivileged user namespaces"

    def command(self, *words):
        """The command line that runs a program here, for no longer than the test's process."""
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        return ["nsenter", "--target", str(self.pid), "--net", *user,
                "setpriv", "--pdeathsig", "KILL", *map(str, words)]

    def admin(self, *words, script=None):
        environment = dict(os.environ, PATH="/usr/sbin:/usr/bin:/sbin:/bin")
        return subprocess.run(self.command(*words), input=script, text=True, check=True, timeout=60,
                              stdout=subprocess.PIPE, env=environment).stdout

    def close(self):
        self._holder.communicate()


class Host(Namespace):
    def __init__(self, name, address, launcher):
        super().__init__(launcher)
        self.name = name
        self.address = address

    def deafen(self, senders, after_mib=0):
        """Drops what the senders send here, once so much has come. The other way stays open."""
        addresses = ", ".join(sender.address for sender in senders if sender is not self)
        quota = f"quota over {after_mib} mbytes" if after_mib else ""
        self.admin("nft", "-f", "-", script=f"""
            add table ip faults
            add chain ip faults input {{ type filter hook input priority 0; }}
            add rule ip faults input ip saddr {{ {addresses} }} {quota} counter drop
        """)

    def dropped_packets(self):
        return sum(map(int, re.findall(r"packets (\d+)", self.admin("nft", "list", "ruleset"))))


class Network:
    def __init__(self):
        user = [] if IS_ROOT else ["--user", "--map-root-user"]
        self._switch = Namespace(["unshare", "--net", *user])
        self._switch.admin("ip", "link", "add", "switch", "up", "type", "bridge")
        self.hosts = []

    def add_host(self, name):
        host = Host(name, f"10.77.0.{len(self.hosts) + 1}",
                    self._switch.command("unshare", "--net"))
        self.hosts.append(host)
        self._switch.admin("ip", "link", "add", name, "up", "master", "switch", "type", "veth",
                           "peer", "name", "eth0", "netns", host.pid)
        host.admin("ip", "-batch", "-", script=f"""link set lo up
            address add {host.address}/24 dev eth0
            link set eth0 up""")
        return host

    def isolate(self, host):
        host.deafen(self.hosts)
        self.mute(host)

    def mute(self, host):
        """Nobody hears the host, but it hears everybody."""
        for other in self.hosts:
            if other is not host:
                other.deafen([host])

    def heal(self):
        """Removes every fault, and returns how many packets they dropped."""
        dropped = sum(host.dropped_packets() for host in self.hosts)
        for host in self.hosts:
            host.admin("nft", "flush", "ruleset")
        return dropped

    def close(self):
        for namespace in (*self.hosts, self._switch):
            namespace.close()
