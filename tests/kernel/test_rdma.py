"""The data path over soft-RoCE; see docs/rdma.md."""

import base64
import contextlib
import itertools
import re

import pytest

from harness import BUILD_DIR, wait_until
from host_guest import PATIENCE
from wire import CLAIM_BYTES, narrowed, ticket_in

PACKETS = "/sys/class/infiniband/rxe0/ports/1/hw_counters/sent_pkts"
FIO = ("ark exec fio --name=load --ioengine=ark --volume=verified --size=12M --rw=randwrite"
       " --bsrange=4k-256k --iodepth=8 --randseed=1 --verify=crc32c --verify_fatal=1")


@pytest.fixture(scope="module", autouse=True)
def _fabric(_with_cluster):
    guest = _with_cluster
    guest("modprobe -a crc32_generic dummy rdma_rxe rdma_ucm")
    for number, name in enumerate(("fast", "plain")):
        guest(f"ip link add {name} mtu 9000 up type dummy"
              f" && ip address add 192.0.{number + 2}.1/24 dev {name}")
    guest("rdma link add rxe0 type rxe netdev fast")
    # Or reading it gives what it was up to 10 ms before.
    guest("echo 0 >/sys/class/infiniband/rxe0/ports/1/hw_counters/lifespan")
    assert guest.json("rdma enable fast")["address"] == "192.0.2.1"
    for daemon in guest.json("status")["daemons"]:
        if daemon["role"] in ("chunk", "agent") and daemon["pid"]:
            guest.kill(daemon["pid"])
    guest("ark up && ark wait")


@contextlib.contextmanager
def holding(guest, volume, wrapper="sh -c"):
    """A qemu-io that keeps a new volume open. Yields a function that has it write that much."""
    guest(f"ark create {volume} 8M && mkfifo {volume}.in")
    guest.start(volume, f"{wrapper} 'exec ark exec qemu-io -f raw ark://{volume}' 0<>{volume}.in")
    counts = itertools.count(1)

    def write(size="4k", wait=True):
        count = next(counts)
        guest(f"echo 'write -P {count % 256} 0 {size}' 1<>{volume}.in")
        if wait:
            guest.wait_until(f"[ $(grep -c wrote {volume}.log) -ge {count} ]")

    yield write
    guest(f"echo quit 1<>{volume}.in")
    guest.finish(volume)


def transports(guest):
    # The guest's time passes faster while it sleeps than while it asks.
    guest("sleep 2")
    return guest.json("status")["transports"]


def await_transports(guest, wanted, meanwhile=lambda: None):
    """Waits until `wanted` are the (traffic, transport) pairs in use, and returns their rows."""
    def rows():
        meanwhile()
        uses = transports(guest)
        return {(use["traffic"], use["transport"]) for use in uses} == wanted and uses

    return wait_until(rows, wanted, timeout=PATIENCE)


def all_on(transport):
    return {("clients", transport), ("replication", transport)}


def test_an_interface_without_rdma_is_refused(guest):
    guest.fails("ark rdma enable plain", saying="no RDMA device has the address 192.0.3.1")
    guest.fails("ark rdma enable absent", saying="interface absent does not exist")
    assert guest("cat ark/rdma.conf") == "ark-rdma 1\ninterface fast\nfallback on"


def test_strangers_and_the_expired_and_the_revoked_are_refused(guest):
    guest("ark credential issue host --role hypervisor --output host.pem")
    own = ticket_in(guest("cat host.pem"))
    address = re.search(r"LISTEN .*src-addr (\S+)", guest("rdma resource show cm_id"))[1]

    def greeting(ticket):
        return guest(f"echo {base64.b64encode(ticket).decode()} | base64 -d"
                     f" | {BUILD_DIR}/tests/kernel/rdma-caller fast {address}")

    def check_refused(ticket, saying):
        answer = greeting(ticket)
        assert answer.startswith("refused: ") and saying in answer, answer

    # Only a caller that was let in has its hello read.
    assert "belongs to another server" in greeting(own)
    check_refused(b"", "only callers with a ticket")
    check_refused(own[:CLAIM_BYTES] + bytes(32), "data key")
    # The guest's clock lags behind this one.
    check_refused(narrowed(own, -86400), "expired")
    guest("ark credential revoke host --yes")
    check_refused(own, "revoked")


def qemu_reasons(guest, transport):
    return [use["reason"] for use in transports(guest)
            if use["transport"] == transport and any("qemu-io" in name for name in use["from"])]


def await_qemu_on(guest, transport):
    return wait_until(lambda: qemu_reasons(guest, transport), transport, timeout=PATIENCE)[0]


def test_a_client_without_a_device_uses_tcp(guest):
    blind = "unshare -m sh -c 'mount -t tmpfs none /dev/infiniband && eval \"$0\"'"
    with holding(guest, "lacking", blind) as write:
        write()
        assert "there is no RDMA device" in await_qemu_on(guest, "tcp")


def test_clients_return_to_rdma_and_one_without_fallback_waits_for_it(guest):
    guest("ip link set fast name elsewhere")
    with holding(guest, "lenient") as lenient:
        lenient()
        assert await_qemu_on(guest, "tcp") == "RDMA failed: interface fast does not exist"
        guest("ark rdma enable elsewhere --no-fallback && sed -i s/elsewhere/fast/ ark/rdma.conf")
        with holding(guest, "strict") as strict:
            strict("1M", wait=False)
            assert await_qemu_on(guest, "none").startswith("fallback is off")
            guest("! grep wrote strict.log")

            guest("ip link set elsewhere name fast && ark rdma enable fast")
            strict()
            await_transports(guest, all_on("rdma"), meanwhile=lenient)
    guest("ark exec qemu-io -r -f raw -c 'read -P 2 0 4k' -c 'read -P 1 4k 1020k' ark://strict")


# These two come last: soft-RoCE can never connect again once it has sent on a link that was down.
def test_verified_io_falls_back_to_tcp_in_mid_run(guest):
    guest("ark create verified 12M && ark pool set default --encryption on && ark wait")
    with holding(guest, "held") as write:
        # Many times the window, three times over. A breach of the credits would break the link.
        before = int(guest(f"cat {PACKETS}"))
        write("4M")
        assert (int(guest(f"cat {PACKETS}")) - before) * 4096 >= 3 * (4 << 20)
        await_transports(guest, all_on("rdma"))
        assert "RDMA" not in guest("cat held.log")

        # The link fails when a quarter of the data has crossed it.
        goal = int(guest(f"cat {PACKETS}")) + 3 * (3 << 20) // 4096
        guest.start("cut", f"until read -r sent <{PACKETS} && [ $sent -ge {goal} ]; do sleep 0.005;"
                    " done; ip link set fast down")
        assert "falling back to TCP" in guest(FIO)
        guest.finish("cut")
        uses = await_transports(guest, all_on("tcp"), meanwhile=write)
        assert all(use["reason"].startswith("RDMA failed: ") for use in uses), uses
        guest("ark status | grep -E '^replication +tcp .*RDMA failed: '")
    guest("ark wait")
    scrub = guest.json("scrub --wait")
    assert (scrub["repaired"], scrub["lost"]) == (0, 0)


def test_a_server_that_cannot_listen_for_rdma_serves_tcp_and_says_why(guest):
    guest("ip link set fast down")
    guest.kill(guest.daemon("chunk-1")["pid"])
    guest("ark up && ark wait")

    def rows():
        return [use for use in transports(guest) if use["to"] == "chunk-1"]

    for use in wait_until(rows, "its peers to connect", timeout=PATIENCE):
        assert use["transport"] == "tcp"
        assert use["reason"] == "the server cannot use RDMA: interface fast is down"
    guest("ark rdma disable && [ ! -e ark/rdma.conf ]")
