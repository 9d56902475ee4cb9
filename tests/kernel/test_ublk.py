"""ark map and ark unmap; see docs/ublk.md."""

import json

import pytest

from harness import MIB

CHECKSUMS = "(cd mnt && find . -type f | sort | xargs cksum)"


@pytest.fixture(autouse=True)
def _filesystem(guest):
    guest("modprobe -a crc32c_generic ext4 && mkdir -p mnt")


def sysfs(device):
    return "/sys/block/" + device.removeprefix("/dev/")


def test_without_kernel_support_the_error_says_what_is_needed(guest):
    guest("modprobe -r ublk_drv")
    guest.fails("unshare -m sh -c 'mount -t tmpfs none /lib/modules && ark map any'",
                saying="needs Linux 6.4 or later with CONFIG_BLK_DEV_UBLK.* this is Linux 6.12")


def test_ext4_is_made_filled_restored_and_checked(guest):
    guest("ark create files 64M")
    mapped = guest.json("map files")
    device = mapped["device"]
    assert (mapped["size"], mapped["queues"]) == (64 * MIB, 2)
    assert guest(f"ls {sysfs(device)}/mq").split() == ["0", "1"]
    guest(f"mkfs.ext4 -q {device} && mount {device} mnt && cp -R /usr/include/linux/netfilter mnt"
          " && head -c 4M /dev/urandom >mnt/large && sync -f mnt")
    wanted = guest(CHECKSUMS + " | cksum")
    guest("ark snapshot create files@full")
    guest.fails("ark unmap files", saying="is in use: it is mounted")

    before = guest.json("info files")["allocated"]
    guest("rm -r mnt/large mnt/netfilter && sync -f mnt && fstrim mnt && umount mnt")
    assert guest.json("info files")["allocated"] <= before - 4 * MIB
    guest(f"ark unmap {device} && [ ! -e {device} ]")

    # The snapshot is of a mounted filesystem, as a power cut would have left it.
    guest("ark restore files@full restored")
    device = guest("ark map restored")
    guest(f"e2fsck -p {device} && e2fsck -fn {device} && mount -o ro {device} mnt")
    assert guest(CHECKSUMS + " | cksum") == wanted
    guest("umount mnt && ark unmap restored")

    past = guest.json("map files@full")
    assert past["read_only"] and guest(f"cat {sysfs(past['device'])}/ro") == "1"
    guest(f"mount -o ro,noload {past['device']} mnt")
    guest.kill(past["pid"])
    assert guest.json("map files@full")["device"] == past["device"]
    assert guest(CHECKSUMS + " | cksum") == wanted
    guest("umount mnt && ark unmap files@full")
    assert guest.json("map") == []


def test_ext4_sees_no_error_while_the_server_is_killed_and_replaced(guest):
    guest("ark create busy 64M")
    mapped = guest.json("map busy")
    device = mapped["device"]
    guest(f"mkfs.ext4 -q -b 4096 {device} && mount {device} mnt && dmesg -C")
    # Deeper than a queue, and on one CPU, so that its queue is full when the server dies.
    guest.start("fio", "fio --name=load --filename=mnt/file --size=6M --rw=randwrite --direct=1"
                " --ioengine=libaio --iodepth=256 --cpus_allowed=0 --randseed=1 --verify=crc32c")
    guest(f"until read -r reads writes <{sysfs(device)}/inflight && [ $writes -ge 127 ]; do"
          f" [ ! -e fio.status ] || exit; done; kill -KILL {mapped['pid']}")
    guest.wait_until(f"[ ! -e /proc/{mapped['pid']} ]")
    assert guest.json("map")[0]["state"] == "waiting" and guest.is_running("fio")
    record = json.loads(guest(f"cat ark-ublk/{device.removeprefix('/dev/ublkb')}.json"))
    assert record | {"token": 1, "device": 0} == {
        "format": "ark-ublk-mapping", "version": 1, "device": 0, "token": 1, "dir": "/run/ark",
        "asked": "busy", "name": "busy", "point_ns": 0, "size": 64 * MIB}
    guest.fails("ark unmap busy", saying="has no server")

    second = guest.json("map busy")
    third = guest.json(f"map --restart {device}")
    assert {second["device"], third["device"]} == {device} and second["pid"] != third["pid"]
    guest.finish("fio")
    guest(f"umount mnt && e2fsck -fn {device} && ! dmesg | grep -i error")

    # The history has healed, and has every write.
    guest("ark sync busy && ark export busy@latest history.raw")
    guest(f"cmp history.raw {device} && rm history.raw && ark unmap busy")


def test_a_server_is_not_taken_from_its_unit(guest):
    guest("ark create kept 1M")
    mapped = guest.json("map kept")
    group = "groups/ark-ublk@kept.service"
    guest(f"mkdir groups && mount -t cgroup2 none groups && mkdir {group}"
          f" && echo {mapped['pid']} >{group}/cgroup.procs")
    guest.fails("ark map --restart kept", saying="'systemctl restart ark-ublk@kept.service'")
    assert guest.json("map kept")["pid"] == mapped["pid"]
    guest("ark unmap kept && umount groups")


def test_a_device_is_not_recovered_once_another_writer_has_had_its_volume(guest):
    guest("ark create shared 1M")
    mapped = guest.json("map shared")
    device = mapped["device"]
    write = "ark exec qemu-io -f raw -c 'write -P 7 0 4k' ark://shared"
    guest.fails(write, saying="in use|writer")
    guest.kill(mapped["pid"], "TERM")
    guest.start("stale", f"! dd if=/dev/urandom of={device} bs=4k count=1 oflag=direct")
    guest(write)
    guest.fails("ark map shared", saying=f"has been written .* 'ark unmap --force {device}'")
    assert guest.is_running("stale")
    guest(f"ark unmap --force --yes {device}")
    guest.finish("stale")
    guest("ark export shared shared.raw")
    assert guest("od -An -v -tu1 -w1 -N4096 shared.raw | sort -u") == "7"
    guest.fails("ark map missing", saying="cannot map 'missing'.*does not exist")
    assert guest("echo /dev/ublk*") == "/dev/ublk-control"
