"""Clients of a switch: the product's reconciler on a pipe, and a bare P4Runtime client."""

import ipaddress
import json
import queue
import subprocess

import grpc

from fabric.messages import DEVICE_ID, SERVICE, p4, shortest
from harness import BUILD_DIR, PATIENCE

STABLE, GRAY = 1, 2


def as_number(address):
    return int(ipaddress.IPv4Address(address))


def as_prefix(text):
    network = ipaddress.IPv4Network(text)
    return [int(network.network_address), network.prefixlen]


def as_row(flow):
    return [flow.tenant, as_number(flow.source), as_number(flow.destination), flow.source_port,
            flow.destination_port]


class Tables:
    """SwitchTables with one service. Rules map their keys to groups."""

    def __init__(self, vip):
        self.vips = [vip]
        self.hash = {"tenant", "source", "destination", "ports"}
        self.next_hops = {1: (1, 2, 3), 2: (2, 2, 4)}  # Port, source MAC, destination MAC.
        self.routes = {}
        self.groups = {STABLE: [1], GRAY: [2]}  # Next hops, which take the buckets in turn.
        self.shards = [STABLE] * 64
        self.share = None  # The group and its slots.
        self.tenants, self.flows = {}, {}
        self.sources, self.destinations = {}, {}  # By tenant and prefix.

    def connect(self, switch):
        """Gives each host a route, and a next hop whose id is its port."""
        def mac(host):
            return int(host.mac.replace(":", ""), 16)
        self.next_hops = {host.port: (host.port, mac(switch), mac(host)) for host in switch.hosts}
        self.routes = {host.address: host.port for host in switch.hosts}

    def as_json(self):
        def by_prefix(rules):
            return [[tenant, *as_prefix(text), group] for (tenant, text), group in rules.items()]
        fields = [field in self.hash for field in ("tenant", "source", "destination", "ports")]
        return {
            "next_hops": [[id, *hop] for id, hop in self.next_hops.items()],
            "routes": [[*as_prefix(text), hop] for text, hop in self.routes.items()],
            "groups": [[id, (hops * 256)[:256]] for id, hops in self.groups.items()],
            "vips": [[as_number(vip), 0, *fields] for vip in self.vips],
            "services": [{
                "id": 0, "shards": self.shards, "share": self.share,
                "tenants": list(self.tenants.items()),
                "flows": [[*as_row(flow), group] for flow, group in self.flows.items()],
                "sources": by_prefix(self.sources), "destinations": by_prefix(self.destinations)}]}


class Refused(Exception):
    pass


class Reconciler:
    """tests/system/programs/reconcile.cc. The options are those of SwitchOptions."""

    def __init__(self, server, **options):
        options = {"address": server.address, "device_id": server.device_id,
                   "p4info_file": server.p4info, "device_config_file": server.device_config,
                   "replace_program": server.replace_program, **options}
        self.process = subprocess.Popen(
            [BUILD_DIR / "tests/system/programs/reconcile", json.dumps(options, default=str)],
            stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def send(self, verb, tables=None, **request):
        request = {"verb": verb, "tables": tables and tables.as_json(), "audit": False, **request}
        print(json.dumps(request), file=self.process.stdin, flush=True)

    def answer(self):
        answer = json.loads(self.process.stdout.readline())
        if "error" in answer:
            raise Refused(answer["error"])
        return answer["value"]

    def __call__(self, *arguments, **request):
        self.send(*arguments, **request)
        return self.answer()

    def apply(self, tables, audit=False):
        return self("reconcile", tables, audit=audit)

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdin.close()
        self.process.stdout.close()


class BareClient:
    """Reads and writes entries as it is told, right or wrong."""

    def __init__(self, server):
        self._channel = grpc.insecure_channel(server.address, [
            ("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0)])
        self._bids = queue.SimpleQueue()
        self._notices = None
        self.election_id = None

    def call(self, method, request, response_type=p4.Empty):
        request.device_id = request.device_id or DEVICE_ID
        call = self._channel.unary_unary(f"/{SERVICE}/{method}")
        return response_type.FromString(call(request.SerializeToString(), timeout=PATIENCE))

    def bid(self, high, low=1):
        """Returns the switch's next notice."""
        self._notices = self._notices or self._channel.stream_stream(f"/{SERVICE}/StreamChannel")(
            iter(self._bids.get, None), timeout=PATIENCE)
        self.election_id = p4.ElectionId(high=high, low=low)
        bid = p4.Arbitration(device_id=DEVICE_ID, election_id=self.election_id)
        self._bids.put(p4.StreamMessage(arbitration=bid).SerializeToString())
        return self.notice()

    def take_over(self):
        return self.bid(self.bid(0).election_id.high + 1).status.code == 0

    def notice(self):
        return p4.StreamMessage.FromString(next(self._notices)).arbitration

    def table_id(self, name):
        request = p4.GetPipelineRequest(response_type="P4INFO_AND_COOKIE")
        info = self.call("GetForwardingPipelineConfig", request, p4.GetPipelineResponse).config
        return next(each.preamble.id for each in info.p4info.tables if each.preamble.alias == name)

    def read(self, table):
        request = p4.ReadRequest(device_id=DEVICE_ID)
        request.entities.add().table_entry.table_id = self.table_id(table)
        call = self._channel.unary_stream(f"/{SERVICE}/Read")
        return [entity.table_entry for part in call(request.SerializeToString(), timeout=PATIENCE)
                for entity in p4.ReadResponse.FromString(part).entities]

    def rows(self, table):
        """The parameters of each entry of an exact table, by its key."""
        return {tuple(int.from_bytes(match.exact.value, "big") for match in entry.match):
                [int.from_bytes(param.value, "big") for param in entry.action.action.params]
                for entry in self.read(table)}

    def write(self, *updates):
        """Each is a type's name and an entry. Returns the code of each, where 0 is success."""
        request = p4.WriteRequest(election_id=self.election_id, updates=[
            p4.Update(type=kind, entity=p4.Entity(table_entry=entry)) for kind, entry in updates])
        try:
            self.call("Write", request)
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNKNOWN:
                raise
            status = p4.RpcStatus.FromString(
                dict(error.trailing_metadata())["grpc-status-details-bin"])
            return [p4.UpdateError.FromString(each.value).canonical_code for each in status.details]
        return [0] * len(updates)

    def close(self):
        self._bids.put(None)
        self._channel.close()


def edited(entry, last_field=None, first_param=None):
    """A copy of an entry, in which a number or raw bytes replace a value."""
    def raw(value):
        return value if isinstance(value, bytes) else shortest(value)
    copy = p4.TableEntry.FromString(entry.SerializeToString())
    if last_field is not None:
        copy.match[-1].exact.value = raw(last_field)
    if first_param is not None:
        copy.action.action.params[0].value = raw(first_param)
    return copy
