"""The first process of a host: gives it folders of its own, and is the parent of all its orphans.

It runs in new mount and UTS namespaces. When its standard input ends, it kills what it has adopted.
"""

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import uuid
from pathlib import Path

QEMU_UID = 64055
PR_SET_CHILD_SUBREAPER = 36


def mount(*words):
    subprocess.run(["mount", "--no-mtab", *map(str, words)], check=True)


def prepare(name, ark_dir, ark_tree):
    socket.sethostname(name)
    for folder in ("/run", "/var/lib", "/var/log", "/var/cache", "/etc/libvirt", "/etc/apparmor.d",
                   "/sys/fs/cgroup"):
        mount("-t", "tmpfs", "-o", "mode=755", "none", folder)
    # The same paths on each host, and ones that QEMU's user can reach.
    for source, target in (ark_dir, "/run/ark"), (ark_tree, "/run/ark-tree"):
        mount("--mkdir", "--bind", source, target)
    for folder in "/run/bin", "/var/log/libvirt/qemu":
        Path(folder).mkdir(parents=True)
    for file, line in [("passwd", f"libvirt-qemu:x:{QEMU_UID}:{QEMU_UID}::/:/bin/false"),
                       ("group", f"libvirt-qemu:x:{QEMU_UID}:\nkvm:x:{QEMU_UID + 1}:"),
                       ("hosts", f"127.0.0.1 {name}")]:
        Path("/run", file).write_text(f"{line}\n" + Path("/etc", file).read_text())
        mount("--bind", f"/run/{file}", f"/etc/{file}")
    # With a KVM that QEMU's user may not open, libvirt probes QEMU anew many times for each call.
    if Path("/dev/kvm").exists():
        Path("/run/no-kvm").touch(0)
        mount("--bind", "/run/no-kvm", "/dev/kvm")
    Path("/etc/libvirt/libvirtd.conf").write_text(
        f'auth_unix_rw = "none"\nauth_unix_ro = "none"\nhost_uuid = "{uuid.uuid4()}"\n')
    Path("/etc/libvirt/qemu.conf").write_text(
        'user = "libvirt-qemu"\ngroup = "libvirt-qemu"\nswtpm_user = "root"\nswtpm_group = "root"\n'
        'remember_owner = 0\nsecurity_driver = "none"\ncgroup_controllers = []\nnamespaces = []\n'
        'stdio_handler = "file"\n')


def main():
    prepare(*sys.argv[1:])
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    print(flush=True)
    # Each line asks for a libvirtd, and is answered with its pid.
    while sys.stdin.readline():
        print(os.posix_spawn(
            "/usr/sbin/libvirtd", ["libvirtd"], {"PATH": "/run/bin:/usr/sbin:/usr/bin"},
            file_actions=[(os.POSIX_SPAWN_OPEN, 0, "/dev/null", os.O_RDONLY, 0),
                          (os.POSIX_SPAWN_DUP2, 2, 1)],
            setsigdef=[signal.SIGCHLD, signal.SIGINT]), flush=True)
    while children := Path(f"/proc/self/task/{os.getpid()}/children").read_text().split():
        for child in children:
            with contextlib.suppress(ProcessLookupError):
                os.kill(int(child), signal.SIGKILL)
        select.select([], [], [], 0.02)


if __name__ == "__main__":
    main()
