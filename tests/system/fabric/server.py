"""A strict P4Runtime server, with the limits of Stratum, in front of a data plane.

Run as `python3 -m fabric.server`. Whatever the product's .proto file leaves out is refused:
atomic batches, roles, action profiles and ternary matches among it. Each batch is shuffled.
"""

import argparse
import json
import queue
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
from grpc import StatusCode

from fabric.messages import DEVICE_ID, SERVICE, p4
from fabric.pipeline import Ports
from fabric.tables import Refusal, invalid, make_tables

CLIENTS_MAX = 5


def election_id(message):
    if not message.HasField("election_id"):
        return None
    return message.election_id.high, message.election_id.low


def check(request):
    size = request.ByteSize()
    request.DiscardUnknownFields()
    if request.ByteSize() != size:
        raise Refusal(StatusCode.UNIMPLEMENTED, "the request uses a feature that this switch lacks")
    if request.device_id != DEVICE_ID:
        raise Refusal(StatusCode.NOT_FOUND, f"there is no device {request.device_id}")


class Switch:
    def __init__(self):
        self.by_name = {}
        self._by_id = {}
        self._config = None
        # A new primary waits for the Write in progress.
        self._lock = threading.Lock()
        self._clients = {}  # The election id of each stream, by its queue of notices.
        self._highest = None
        self._random = random.Random(1)
        self._counts = {"writes": 0, "updates": 0, "refused": 0, "loads": 0, "stalled": False}
        self._stall_after = None
        self._resumed = threading.Event()

    def _has_primary(self):
        return self._highest is not None and self._highest in self._clients.values()

    def _notify(self, clients):
        for client in clients:
            notice = p4.Arbitration(device_id=DEVICE_ID)
            if self._highest:
                notice.election_id.high, notice.election_id.low = self._highest
            code = (StatusCode.NOT_FOUND if not self._has_primary()
                    else StatusCode.OK if self._clients[client] == self._highest
                    else StatusCode.ALREADY_EXISTS)
            notice.status.code = code.value[0]
            client.put(p4.StreamMessage(arbitration=notice))

    def _arbitrate(self, client, bid):
        check(bid)
        offered = election_id(bid)
        if offered and any(id == offered for other, id in self._clients.items() if other != client):
            raise invalid("another client has that election id")
        if client not in self._clients and len(self._clients) == CLIENTS_MAX:
            raise Refusal(StatusCode.RESOURCE_EXHAUSTED, "too many clients")
        was_primary = self._has_primary() and self._clients.get(client) == self._highest
        self._clients[client] = offered
        wins = offered and offered >= (self._highest or offered)
        if wins:
            self._highest = offered
        self._notify(self._clients if wins or was_primary else [client])

    def _listen(self, client, requests):
        end = None
        try:
            for request in requests:
                with self._lock:
                    self._arbitrate(client, request.arbitration)
        except Refusal as refusal:
            end = refusal
        except grpc.RpcError:
            pass
        with self._lock:
            if self._clients.pop(client, ()) == self._highest:
                self._notify(self._clients)
        client.put(end)

    def stream(self, requests, context):
        client = queue.SimpleQueue()
        threading.Thread(target=self._listen, args=(client, requests), daemon=True).start()
        while (notice := client.get()) is not None:
            if isinstance(notice, Refusal):
                context.abort(notice.code, str(notice))
            yield notice

    def _need_primary(self, request):
        if not self._has_primary() or election_id(request) != self._highest:
            raise Refusal(StatusCode.PERMISSION_DENIED, "only the primary may write")

    def _need_program(self):
        if not self._config:
            raise Refusal(StatusCode.FAILED_PRECONDITION, "no program has been loaded")

    def _table(self, id):
        if id not in self._by_id:
            raise Refusal(StatusCode.NOT_FOUND, f"there is no table {id}")
        return self._by_id[id]

    def set_pipeline(self, request, _):
        self._need_primary(request)
        if request.action != request.VERIFY_AND_COMMIT:
            raise Refusal(StatusCode.UNIMPLEMENTED, "only VERIFY_AND_COMMIT is supported")
        if not request.config.p4info.tables or not request.config.p4_device_config:
            raise invalid("a program has a P4Info and a device configuration")
        self._config = request.config
        self._by_id = make_tables(request.config.p4info)
        self.by_name = {table.name: table for table in self._by_id.values()}
        self._counts["loads"] += 1
        return p4.Empty()

    def get_pipeline(self, request, _):
        self._need_program()
        response = p4.GetPipelineResponse(config=self._config)
        if request.response_type != request.ALL:
            response.config.ClearField("p4_device_config")
        if request.response_type == request.COOKIE_ONLY:
            response.config.ClearField("p4info")
        return response

    def write(self, request, context):
        self._need_primary(request)
        self._need_program()
        self._counts["writes"] += 1
        updates = list(enumerate(request.updates))
        self._random.shuffle(updates)
        refusals, touched = {}, set()
        for index, update in updates:
            if self._counts["updates"] == self._stall_after:
                self._counts["stalled"] = True
                self._resumed.wait()
                self._counts["stalled"] = False
            self._counts["updates"] += 1
            entry = update.entity.table_entry
            try:
                self._table(entry.table_id).write(update.type, entry, touched)
            except Refusal as refusal:
                refusals[index] = p4.UpdateError(canonical_code=refusal.code.value[0],
                                                 message=str(refusal))
        if not refusals:
            return p4.Empty()
        self._counts["refused"] += len(refusals)
        status = p4.RpcStatus(code=StatusCode.UNKNOWN.value[0], message="some updates failed")
        for index in range(len(updates)):
            status.details.add(type_url="type.googleapis.com/p4.v1.Error",
                               value=refusals.get(index, p4.UpdateError()).SerializeToString())
        context.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
        raise Refusal(StatusCode.UNKNOWN, status.message)

    def read(self, request, _):
        self._need_program()
        response = p4.ReadResponse()
        for entity in request.entities:
            id = entity.table_entry.table_id
            for table in [self._table(id)] if id else self._by_id.values():
                table.read(entity.table_entry, response)
        return iter([response])

    def control(self, request, _):
        """For the tests alone. Returns the counts."""
        if "stall_after" in request:
            self._resumed.clear()
            self._stall_after = self._counts["updates"] + request["stall_after"]
        if "resume" in request:
            self._resumed.set()
        for name, size in request.get("sizes", {}).items():
            self.by_name[name].size = size
        return self._counts

    def handlers(self):
        def encode(message):
            return message.SerializeToString()

        def method(function, request_type, kind=grpc.unary_unary_rpc_method_handler):
            def guarded(request, context):
                try:
                    check(request)
                    with self._lock:
                        return function(request, context)
                except Refusal as refusal:
                    return context.abort(refusal.code, str(refusal))
            return kind(guarded, request_type.FromString, encode)

        return [
            grpc.method_handlers_generic_handler(SERVICE, {
                "StreamChannel": grpc.stream_stream_rpc_method_handler(
                    self.stream, p4.StreamMessage.FromString, encode),
                "SetForwardingPipelineConfig": method(self.set_pipeline, p4.SetPipelineRequest),
                "GetForwardingPipelineConfig": method(self.get_pipeline, p4.GetPipelineRequest),
                "Write": method(self.write, p4.WriteRequest),
                "Read": method(self.read, p4.ReadRequest, grpc.unary_stream_rpc_method_handler)}),
            grpc.method_handlers_generic_handler("ark.test.Switch", {
                "Control": grpc.unary_unary_rpc_method_handler(
                    self.control, json.loads, lambda counts: json.dumps(counts).encode())})]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("-i", dest="ports", action="append", default=[], metavar="PORT@INTERFACE")
    parser.add_argument("--tls", nargs=3, type=Path, metavar=("CA", "CERTIFICATE", "KEY"),
                        help="also demands a certificate of each client")
    options = parser.parse_args()
    switch = Switch()
    ports = Ports({int(port): name for port, name in (each.split("@") for each in options.ports)})
    server = grpc.server(ThreadPoolExecutor(4 * CLIENTS_MAX), switch.handlers())
    if options.tls:
        authority, certificate, key = (file.read_bytes() for file in options.tls)
        server.add_secure_port(options.address, grpc.ssl_server_credentials(
            [(key, certificate)], authority, require_client_auth=True))
    else:
        server.add_insecure_port(options.address)
    server.start()
    ports.run(lambda: switch.by_name)


if __name__ == "__main__":
    main()
