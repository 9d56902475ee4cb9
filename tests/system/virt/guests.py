"""Domain XML for the tests, and a small Linux that runs QEMU's guest agent."""

import re
import shutil
from pathlib import Path
from xml.sax.saxutils import escape

from harness import ROOT, run

STOCK = "/usr/bin/qemu-system-x86_64"
MODULES = ["virtio/virtio_ring", "virtio/virtio", "virtio/virtio_pci_legacy_dev",
           "virtio/virtio_pci_modern_dev", "virtio/virtio_pci", "block/virtio_blk",
           "char/virtio_console"]

INIT = """#!/bin/busybox sh
/bin/busybox --install -s /bin
mount -t devtmpfs dev /dev
mount -t proc proc /proc
mount -t sysfs sys /sys
ln -s /proc/mounts /etc/mtab
for module in /modules/*; do insmod $module; done
until port=$(ls /dev/vport*); do sleep 0.1; done
exec qemu-ga --path=$port --statedir=/tmp --fsfreeze-hook=/freeze-hook
"""

# With /hang, a freeze waits for a line on the serial port.
FREEZE_HOOK = """#!/bin/sh
if [ $1 = freeze ] && [ -e /hang ]; then echo hanging >/dev/ttyS0; read -r line </dev/ttyS0; fi
echo $1 >>/freezes
"""


def build_linux(folder):
    """Puts vmlinuz and initrd in the folder."""
    kernel = Path(run(ROOT / "tools/fetch-deps", "--path", "kernel").stdout.strip())
    tree = folder / "tree"
    for name in "bin", "dev", "etc", "mnt", "modules", "proc", "sys", "tmp":
        (tree / name).mkdir(parents=True)
    for program in "/bin/busybox", "/usr/sbin/qemu-ga":
        shutil.copy(program, tree / "bin")
    libraries = re.findall(r"(/\S+) \(", run("ldd", "/usr/sbin/qemu-ga").stdout)
    run("cp", "--parents", "-t", tree, *libraries)
    for order, module in enumerate(MODULES):
        shutil.copy(kernel / f"modules/drivers/{module}.ko", tree / f"modules/{order}.ko")
    for name, script in ("init", INIT), ("freeze-hook", FREEZE_HOOK):
        (tree / name).write_text(script)
        (tree / name).chmod(0o755)
    run("sh", "-c", "find . | cpio --quiet -o -H newc -R 0:0 >../initrd", cwd=tree)
    shutil.rmtree(tree)
    shutil.copy(kernel / "vmlinuz", folder)


def bare(name, emulator, *devices, boot="", memory=32):
    """A machine with nothing to boot, which costs little to start."""
    return f"""<domain type='qemu'>
      <name>{escape(name)}</name><memory unit='MiB'>{memory}</memory><iothreads>1</iothreads>
      <os><type arch='x86_64' machine='pc'>hvm</type>{boot}</os><features><acpi/></features>
      <devices>
        <emulator>{emulator}</emulator>{"".join(devices)}
        <controller type='usb' model='none'/><memballoon model='none'/>
      </devices>
    </domain>"""


def linux(folder, name, emulator, *devices):
    return bare(
        name, emulator, *devices,
        "<channel type='unix'><target type='virtio' name='org.qemu.guest_agent.0'/></channel>",
        f"""<serial type='unix'><source mode='bind' path='/run/{name}.serial'/>
            <log file='/var/log/libvirt/qemu/{name}-serial.log'/></serial>""",
        boot=f"""<kernel>{folder}/vmlinuz</kernel><initrd>{folder}/initrd</initrd>
            <cmdline>console=ttyS0 loglevel=1 no_timer_check cryptomgr.notests</cmdline>""",
        memory=192)


def ark_disk(cluster, name, target="vda"):
    return cluster.ark("libvirt", "xml", name, "--target", target).stdout


def emulator_of(cluster, volume):
    return cluster.json("libvirt", "xml", volume)["emulator"]
