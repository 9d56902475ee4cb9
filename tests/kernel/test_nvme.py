"""A chunk server on a namespace of QEMU's emulated NVMe controller."""


def test_a_chunk_server_keeps_its_replicas_on_an_nvme_namespace(guest):
    guest("modprobe nvme")
    guest.wait_until("[ -b /dev/nvme0n1 ]")
    assert guest("cat /sys/block/nvme0n1/queue/write_cache") == "write back"
    guest("ark device add /dev/nvme0n1 && ark device drain chunk-3 && ark wait")
    # Of three devices, each has a replica of everything.
    guest("ark device rm chunk-3 --yes")
    guest("head -c 4M /dev/urandom >image && ark import image on-nvme")

    counters = [int(word) for word in guest("cat /sys/block/nvme0n1/stat").split()]
    written_sectors, flushes = counters[6], counters[15]
    assert written_sectors * 512 >= 4 << 20 and flushes > 0

    def server():
        return next(each for each in guest.json("status")["daemons"]
                    if each["path"] == "/dev/nvme0n1")

    guest.kill(server()["pid"])
    guest("ark up && ark wait")
    assert server()["used"] >= 4 << 20
    scrub = guest.json("scrub --wait")
    assert (scrub["repaired"], scrub["lost"]) == (0, 0)
    guest("ark export on-nvme copy && cmp image copy")
