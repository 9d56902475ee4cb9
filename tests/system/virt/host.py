"""A host with a libvirtd and an Ark folder of its own, in a network namespace without a way out."""

import base64
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from harness import ARK, Cluster, process_state, run, wait_until


class Host:
    """`cluster` runs ark in the host, where its folder is /run/ark. Neighbours share a loopback."""

    def __init__(self, folder, name, neighbour=None):
        assert os.geteuid() == 0, "these tests need root, since libvirt runs QEMU as another user"
        self.name = name
        self.folder = folder
        self._log = folder / f"{name}.log"
        ark_dir = folder / name
        ark_dir.mkdir()
        network = ["nsenter", "-n", "-t", str(neighbour.pid)] if neighbour else ["unshare", "-n"]
        with self._log.open("w") as log:
            self._init = subprocess.Popen(
                [*network, "unshare", "--mount", "--uts", sys.executable,
                 Path(__file__).with_name("init.py"), name, ark_dir, ARK.parents[1]],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, text=True)
        assert self._init.stdout.readline(), self._log.read_text()
        self.pid = self._init.pid
        self._enter = ["nsenter", "--mount", "--net", "--uts", "--target", str(self.pid)]
        self.run("ip", "link", "set", "lo", "up")
        program = folder / f"ark-{name}"
        inner = f"/run/ark-tree/{ARK.parent.name}/ark"
        program.write_text(
            f'#!/bin/sh\nARK_DIR=/run/ark exec {shlex.join(self._enter)} {inner} "$@"\n')
        program.chmod(0o755)
        self.cluster = Cluster(ark_dir, program)
        self.libvirtd = None

    def path(self, inner):
        """How the tests reach a file of this host."""
        return Path(f"/proc/{self.pid}/root{inner}")

    def run(self, *command, **options):
        return run(*self._enter, *command, **options)

    def start_libvirtd(self):
        print(file=self._init.stdin, flush=True)
        self.libvirtd = int(self._init.stdout.readline())
        wait_until(lambda: self.virsh("list", check=False).returncode == 0, "libvirtd")

    def kill_libvirtd(self):
        os.kill(self.libvirtd, signal.SIGKILL)
        wait_until(lambda: not process_state(self.libvirtd), "libvirtd to die")

    def virsh(self, *arguments, **options):
        return self.run("virsh", "-q", "-c", "qemu:///system", *arguments, **options)

    def spawn_virsh(self, *arguments):
        return subprocess.Popen([*self._enter, "virsh", "-q", "-c", "qemu:///system", *arguments],
                                stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def define(self, xml):
        self.virsh("define", "/dev/stdin", input=xml)

    def xml(self, domain, *flags):
        return ElementTree.fromstring(self.virsh("dumpxml", domain, *flags).stdout)

    def state(self, domain):
        """Such as "running" or "paused (user)"; empty for a domain that is not here."""
        state = self.virsh("domstate", "--reason", domain, check=False).stdout.strip()
        return state if state.startswith("paused") else state.partition(" (")[0]

    def await_state(self, domain, state):
        wait_until(lambda: self.state(domain) == state, f"{domain} to be {state}")

    def qemu_pid(self, domain):
        return int(self.path(f"/run/libvirt/qemu/{domain}.pid").read_text())

    def agent(self, domain, command, **arguments):
        request = json.dumps({"execute": command, "arguments": arguments})
        answer = self.virsh("qemu-agent-command", "--timeout", "100", domain, request)
        return json.loads(answer.stdout)["return"]

    def shell(self, domain, command):
        """Runs a command in a Linux guest, once that has booted, and returns its output."""
        wait_until(lambda: self.xml(domain).find("devices/channel/target[@state='connected']")
                   is not None, f"{domain} to boot")
        pid = self.agent(domain, "guest-exec", path="/bin/sh", arg=["-ec", f"exec 2>&1; {command}"],
                         **{"capture-output": True})["pid"]

        def outcome():
            status = self.agent(domain, "guest-exec-status", pid=pid)
            return status if status["exited"] else None

        status = wait_until(outcome, command)
        output = base64.b64decode(status.get("out-data", "")).decode()
        assert status.get("exitcode") == 0, f"{command}: {output}"
        return output.strip()

    def destroy_domains(self):
        for domain in self.virsh("list", "--name").stdout.splitlines():
            if domain:
                self.virsh("destroy", domain, check=False)

    def logs(self):
        files = [self._log, *self.path("/var/log/libvirt/qemu").glob("*.log"),
                 *self.cluster.dir.glob("logs/*.log")]
        return "\n".join(
            f"--- {self.name}: {file.name}\n"
            + "\n".join(file.read_text(errors="replace").splitlines()[-12:]) for file in files)

    def close(self):
        self._init.communicate()
        self.cluster.destroy()
