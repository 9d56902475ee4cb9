"""Runs this build's programs in tools/host-guest's Linux 6.12."""

import json
import os
import re
import select
import shlex
import time

from harness import ARK

# Only a hang takes this long, even for an emulator on a busy machine.
PATIENCE = 900


class HostGuest:
    def __init__(self, commands, answers):
        """Takes the descriptors of the guest's console."""
        self._commands, self._answers = commands, answers

    def answer(self):
        """The next command's status and output."""
        output = b""
        while not (end := re.search(rb"@status (\d+)\n", output)):
            assert select.select([self._answers], [], [], PATIENCE)[0], f"hang: {output!r}"
            piece = os.read(self._answers, 65536)
            assert piece, f"the guest ended: {output!r}"
            output += piece
        return int(end[1]), output[:end.start()].decode(errors="replace")

    def attempt(self, command):
        assert "\n" not in command
        started = time.monotonic()
        path = shlex.quote(str(ARK.parent))
        os.write(self._commands, f"export ARK_DIR=/run/ark PATH={path}:$PATH; {command}\n".encode())
        status, output = self.answer()
        print(f"{time.monotonic() - started:5.1f} s, status {status}: {command}\n{output[-600:]}")
        return status, output

    def __call__(self, command):
        """Runs a shell command, which must succeed, and returns its output."""
        status, output = self.attempt(command)
        assert status == 0, f"{command}\n{output}"
        return output.strip()

    def fails(self, command, saying, status=1):
        got, output = self.attempt(command)
        assert got == status and re.search(saying, output), f"{command}\n{output}"

    def json(self, arguments):
        return json.loads(self(f"ark --json {arguments} 2>stderr || ! cat stderr"))

    def wait_until(self, condition):
        """Waits for a shell condition, by the guest's clock."""
        self(f"n=0; until {condition}; do [ $((n += 1)) -lt 6000 ] || exit; sleep 0.01; done")

    def start(self, job, command):
        """Runs a command in the background."""
        self(f"rm -f {job}.status; ({command}; echo $? >{job}.end; mv {job}.end {job}.status)"
             f" >{job}.log 2>&1 &")

    def is_running(self, job):
        return self.attempt(f"test -e {job}.status")[0] != 0

    def finish(self, job):
        """Waits for the job, which must succeed."""
        self(f"until [ -e {job}.status ]; do sleep 0.1; done; cat {job}.log;"
             f" exit $(cat {job}.status)")

    def kill(self, pid, signal="KILL"):
        self(f"kill -{signal} {pid}")
        self.wait_until(f"[ ! -e /proc/{pid} ]")

    def daemon(self, name):
        return next(each for each in self.json("status")["daemons"] if each["name"] == name)
