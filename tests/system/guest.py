"""QEMU system emulators for the tests: a bare machine, and one that runs tools/guest's Linux."""

import json
import re
import select
import socket
import subprocess

from harness import PATIENCE, ROOT

BARE = ("qemu-system-x86_64", "-machine", "none", "-nodefaults", "-display", "none")


class Machine:
    """A QEMU with a monitor. It is killed when the test ends."""

    def __init__(self, cluster, *options, program=BARE):
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.process = cluster.spawn(
                "exec", *program, *options,
                "-chardev", f"socket,id=qmp,fd={theirs.fileno()}", "-mon", "qmp,mode=control",
                pass_fds=[theirs.fileno()], stdin=subprocess.PIPE, stderr=None, text=False,
                bufsize=0,
            )
            ours.settimeout(PATIENCE)
            self._monitor = ours.makefile("rw")
        assert "QMP" in self._monitor.readline(), "QEMU did not start"
        self.qmp("qmp_capabilities")

    def qmp(self, command, **arguments):
        self.send_qmp(command, **arguments)
        return self.await_qmp()

    def send_qmp(self, command, **arguments):
        arguments = {key.replace("_", "-"): value for key, value in arguments.items()}
        print(json.dumps({"execute": command, "arguments": arguments}), file=self._monitor)
        self._monitor.flush()

    def await_qmp(self):
        while "event" in (reply := json.loads(self._monitor.readline())):
            pass
        assert "return" in reply, reply
        return reply["return"]

    def io(self, drive, command):
        """Runs a qemu-io command inside QEMU. What it prints goes to standard output."""
        assert not self.qmp("human-monitor-command", command_line=f'qemu-io {drive} "{command}"')

    def quit(self):
        """Ends QEMU cleanly, and returns its standard output."""
        self.process.terminate()
        output = self.process.communicate(timeout=PATIENCE)[0].decode()
        assert self.process.returncode == 0
        return output


class Guest(Machine):
    """Linux with VOLUME as /dev/vda, served by an iothread. The drive's name is "disk"."""

    def __init__(self, cluster, volume, *options, drive="",
                 device="virtio-blk-pci,drive=disk,iothread=io"):
        super().__init__(
            cluster,
            "-object", "iothread,id=io",
            "-drive",
            f"file=ark://{volume},format=raw,if=none,id=disk,cache=none,discard=unmap{drive}",
            "-device", device,
            *options, program=[ROOT / "tools/guest"],
        )
        if "-incoming" not in options:
            self._answer()

    def __call__(self, command):
        """Runs a shell command in the guest, which must succeed, and returns its output."""
        self.process.stdin.write(command.encode() + b"\n")
        return self._answer()

    def _answer(self):
        output = b""
        while not (end := re.search(rb"@status (\d+)\n", output)):
            assert select.select([self.process.stdout], [], [], PATIENCE)[0], f"hang: {output!r}"
            piece = self.process.stdout.read(65536)
            assert piece, f"the guest ended: {output!r}"
            output += piece
        assert end[1] == b"0", output.decode()
        return output[:end.start()].decode()
