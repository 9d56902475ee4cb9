"""Calls the daemons' gRPC methods with a credential of the test's choice."""

import base64
import contextlib
import functools
import importlib
import json
import re
import sys
import tempfile
from pathlib import Path

import grpc

from harness import PATIENCE, ROOT, listeners, run

PROTOS = ["proto/control/manager.proto", "proto/control/admin.proto", "proto/control/access.proto",
          "proto/history/store.proto", "agent/agent.proto"]


@functools.cache
def messages(name):
    """The module for one of PROTOS, such as "store"."""
    path, = (ROOT / each for each in PROTOS if each.endswith(f"/{name}.proto"))
    with tempfile.TemporaryDirectory() as folder:
        run("protoc", f"--proto_path={path.parent}", f"--python_out={folder}", path)
        sys.path.insert(0, folder)
        try:
            return importlib.import_module(f"{name}_pb2")
        finally:
            sys.path.remove(folder)


def block(path, label):
    """The first of that label in a PEM file."""
    pattern = f"-----BEGIN {label}-----.*?-----END {label}-----\n"
    return re.search(pattern, Path(path).read_text(), re.S)[0].encode()


def body_of(path):
    return base64.b64decode(b"".join(block(path, "ARK CREDENTIAL").splitlines()[1:-1]))


def grpc_ports(cluster):
    """The address of each daemon that serves gRPC, by its name."""
    found = {"manager": json.loads((cluster.dir / "cluster.json").read_text())["managers"][0]}
    found |= {store["name"]: store["address"] for store in cluster.json("store", "ls")}
    own = set(listeners(cluster.daemon("agent")["pid"])) - {cluster.metrics_addresses()["agent"]}
    (host, port), = own
    return found | {"agent": f"{host}:{port}"}


class Caller(contextlib.AbstractContextManager):
    """One connection. Without a credential it has no certificate, and with `plain` no TLS."""

    def __init__(self, cluster, address, credential=None, plain=False):
        options = [("grpc.ssl_target_name_override", "member.ark"), ("grpc.enable_http_proxy", 0),
                   ("grpc.use_local_subchannel_pool", 1)]
        own = [block(credential, each) for each in ("PRIVATE KEY", "CERTIFICATE") if credential]
        tls = grpc.ssl_channel_credentials((cluster.dir / "credentials/ca.pem").read_bytes(), *own)
        self.channel = (grpc.insecure_channel(address, options[1:]) if plain
                        else grpc.secure_channel(address, tls, options))

    def __exit__(self, *_):
        self.channel.close()

    def call(self, method, request=None):
        """The answer's bytes. `method` is such as "Manager/GetStatus"."""
        body = request if isinstance(request, bytes | None) else request.SerializeToString()
        return self.channel.unary_unary(f"/ark.v1.{method}")(body or b"", timeout=PATIENCE)

    def failure(self, method, request=None):
        """The error's message, or "" for none."""
        try:
            self.call(method, request)
        except grpc.RpcError as error:
            return f"{error.code().name}: {error.details()}"
        return ""

    def open(self, method, requests):
        return self.channel.stream_stream(f"/ark.v1.{method}")(requests)
