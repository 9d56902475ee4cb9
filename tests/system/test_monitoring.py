"""Metrics, alerts, the dashboard, `ark top` and logs tell the truth about a real cluster."""

import contextlib
import json
import math
import mmap
import os
import pty
import re
import socket
import struct
import subprocess
import time
import urllib.parse
import urllib.request
from datetime import datetime

import pytest
import yaml

from harness import KIB, MIB, PATIENCE, ROOT, listeners, run, wait_until
from past import Guest
from probes import PROGRAMS, Program

MONITORING = ROOT / "packaging/monitoring"
RULES = [rule for group in yaml.safe_load((MONITORING / "ark.rules.yml").read_text())["groups"]
         for rule in group["rules"]]
DASHBOARD = json.loads((MONITORING / "ark.dashboard.json").read_text())


def get(address, path):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"http://{address[0]}:{address[1]}{path}", timeout=PATIENCE) as reply:
        return reply.read().decode()


class Metrics:
    """Scrapes one daemon afresh for each question."""

    def __init__(self, cluster, daemon):
        self.address = cluster.metrics_addresses()[daemon]

    def text(self):
        return get(self.address, "/metrics")

    def __call__(self, name, **labels):
        """The sum of the samples that have these labels, or NaN without any."""
        values = [
            float(value)
            for given, value in re.findall(rf"^{name}(\{{.*\}})? (\S+)$", self.text(), re.M)
            if all(f'{key}="{wanted}"' in given for key, wanted in labels.items())
        ]
        return sum(values) if values else math.nan


class Prometheus:
    def __init__(self, process):
        def started():
            assert process.poll() is None, "Prometheus has ended"
            with contextlib.suppress(OSError):
                for address in listeners(process.pid):
                    get(address, "/-/ready")
                    return address
            return None

        self.address = wait_until(started, "Prometheus")

    def api(self, path, **arguments):
        reply = get(self.address, f"/api/v1/{path}?{urllib.parse.urlencode(arguments)}")
        return json.loads(reply)["data"]

    def query(self, expression):
        return self.api("query", query=expression)["result"]

    def alerts(self):
        """Pending ones too: how long they wait is promtool's to test."""
        return {alert["labels"]["alertname"] for alert in self.api("alerts")["alerts"]}


@pytest.fixture
def prometheus(cluster, scratch):
    config = cluster.ark("metrics", "config").stdout
    assert yaml.safe_load(config) == cluster.json("metrics", "config")
    (scratch / "prometheus.yml").write_text(config.replace(": 15s", ": 1s"))
    process = subprocess.Popen([
        "prometheus", f"--config.file={scratch}/prometheus.yml", "--log.level=warn",
        f"--storage.tsdb.path={scratch}/tsdb", "--web.listen-address=127.0.0.1:0",
    ])
    try:
        yield Prometheus(process)
    finally:
        process.kill()
        process.wait()


def metrics_in(expression):
    """Every word that is no function, keyword, label or number."""
    bare = re.sub(r"\{.*?\}|\[.*?\]|\b(by|on) \(.*?\)", "", expression)
    words = re.findall(r"\b[a-zA-Z_][\w:]*(?![\w:]|\s*\()", bare)
    return set(words) - {"or", "and", "unless", "Inf"}


def test_every_alert_passes_promtool_and_has_a_runbook_entry():
    run("promtool", "check", "rules", MONITORING / "ark.rules.yml")
    run("promtool", "test", "rules", MONITORING / "ark.rules.test.yml")
    alerts = {rule["alert"]: rule for rule in RULES if "alert" in rule}
    cases = yaml.safe_load((MONITORING / "ark.rules.test.yml").read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if "exp_alerts" in check} == set(alerts)
    assert {check["alertname"] for check in checks if "exp_alerts" not in check} == set(alerts)
    runbook = (ROOT / "docs/runbook.md").read_text()
    assert re.findall("^### (.*)", runbook, re.M) == list(alerts)
    for name, rule in alerts.items():
        assert rule["annotations"]["runbook"] == f"docs/runbook.md#{name.lower()}"


def test_prometheus_finds_all_that_the_alerts_and_the_dashboard_use(cluster, prometheus):
    daemons = {each["name"] for each in cluster.daemons()} - {"etcd"}

    def all_are_up():
        return {each["metric"]["instance"] for each in prometheus.query("up == 1")} == daemons

    panels = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", [])]
    with Program(cluster, PROGRAMS / "load", cluster.create(), 0) as load:
        wait_until(all_are_up, "every daemon to be scraped")
        # A healthy cluster has no problems to count.
        cluster.kill("chunk-3")
        wait_until(lambda: {"ArkPoolDegraded", "ArkDaemonDown", "ArkClusterUnhealthy"}
                   <= prometheus.alerts(), "the alerts")
        for panel in panels:
            expression = panel.replace("$job", "ark").replace("$volume", ".*")

            def shows_something():
                for kind in "write", "read":
                    load(kind, 1, 1, 0, 1)
                return prometheus.query(expression.replace("$__rate_interval", "1m"))

            wait_until(shows_something, panel)

    variables = [re.fullmatch(r"label_values\((.*), (\w+)\)", each["query"]).groups()
                 for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
    for series, label in variables:
        assert prometheus.query(series.replace("$job", "ark"))[0]["metric"][label]
    used = set().union(*map(metrics_in, panels + [rule["expr"] for rule in RULES]))
    assert {"up", "ark_pool_copies", "pool:ark_full_in_seconds:1h"} <= used
    wait_until(lambda: prometheus.query("volume:ark_latency_seconds:p99_5m"), "the records")
    known = set(prometheus.api("label/__name__/values"))
    assert used - known == set()
    for group in prometheus.api("rules")["groups"]:
        assert [rule for rule in group["rules"] if rule["health"] == "err"] == []

    manual = set(re.findall(r"`(ark_\w+)", (ROOT / "docs/monitoring.md").read_text()))
    assert manual == {re.sub("_(bucket|count|sum)$", "", name) for name in known
                      if name.startswith("ark_")}

    # The restarted daemon is found on its new port.
    cluster.up()
    wait_until(all_are_up, "the restarted daemon to be scraped")
    wait_until(lambda: not prometheus.alerts() - {"ArkPoolFillingUp", "ArkStoreFillingUp",
                                                  "ArkVolumeSlow"}, "the alerts to clear")


def test_every_daemon_serves_well_formed_metrics(shared):
    shared.qemu_io(shared.create(), "write 0 4k")
    for daemon in shared.metrics_addresses():
        metrics = Metrics(shared, daemon)
        assert metrics("ark_build_info") == 1 and metrics("process_resident_memory_bytes") > MIB
        lint = run("promtool", "check", "metrics", input=metrics.text(), check=False)
        # The library's own are not ours to name.
        assert [line for line in lint.stderr.splitlines() if not line.startswith("exposer_")] == []


def test_the_libvirt_listener_serves_metrics_too(shared, scratch):
    target = scratch / "target.json"
    shared.spawn("libvirt", "listen", "--connect=test:///default", "--name=listener",
                 "--metrics-listen=127.0.0.1:0", f"--metrics-target-file={target}")
    wait_until(target.exists, "the listener")
    group, = json.loads(target.read_text())
    assert group["labels"] == {"instance": "listener"}
    assert 'daemon="ark-libvirt"' in get(group["targets"][0].split(":"), "/metrics")


def test_requests_are_counted_exactly_through_writers_that_end_or_fail(shared):
    name = shared.create("16M")
    agent = Metrics(shared, "agent")
    with Program(shared, PROGRAMS / "load", name, 0) as load:
        began = time.monotonic()
        load("write", 1, 70, 0, 64)
        elapsed = time.monotonic() - began
        load("read", 8, 300, 0, 64)
        assert agent("ark_volume_attached", volume=name) == 1
        assert 0 < agent("ark_volume_latency_seconds_sum", volume=name, op="write") <= elapsed
    shared.qemu_io(name, "write 0 1M", "discard 0 64k")
    # One block past the end, upon which the program exits without closing.
    past_the_end = run(PROGRAMS / "load", name, 0, input="write 1 1 4096 1\n", env=shared.env,
                       check=False)
    assert "past the end" in past_the_end.stderr
    for op, requests, size, errors in [
        ("read", 300, 1200 * KIB, 0), ("write", 72, 280 * KIB + MIB, 1), ("zero", 1, 64 * KIB, 0),
    ]:
        assert agent("ark_volume_latency_seconds_count", volume=name, op=op) == requests
        assert agent("ark_volume_bytes_total", volume=name, op=op) == size
        assert agent("ark_volume_errors_total", volume=name, op=op) == errors
    wait_until(lambda: agent("ark_volume_attached", volume=name) == 0, "the writer to be gone")


def test_a_hanging_request_shows_at_once_and_to_a_restarted_agent(cluster):
    name = cluster.create()
    manager = Metrics(cluster, "manager")
    wait_until(lambda: manager("ark_pool_copies") == 3, "a whole pool")
    with cluster.open(name) as disk:
        cluster.kill("chunk-1", "chunk-2")
        disk.send("write 0 4k")
        agent = Metrics(cluster, "agent")
        wait_until(lambda: agent("ark_volume_longest_wait_seconds") > 1, "the wait to show")
        wait_until(lambda: manager("ark_pool_copies") < manager("ark_pool_write_quorum"),
                   "the pool to show as unavailable")
        wait_until(lambda: manager("ark_member_up", role="chunk") == 1, "one device to be left")
        row, = wait_until(lambda: cluster.json("top", "--interval", "100ms")["volumes"], "top")
        assert row["pending"] == 1 and row["longest_wait_seconds"] > 1

        # The first agent cannot have counted it, and the next is there before the chunk servers.
        command = open(f"/proc/{cluster.daemon('agent')['pid']}/cmdline").read().split("\0")[:-1]
        cluster.kill("agent")
        (cluster.dir / "run/agent.metrics.json").unlink()
        successor = subprocess.Popen(command, cwd=cluster.dir / "run")
        try:
            wait_until(lambda: "agent" in cluster.metrics_addresses(), "the new agent")
            agent = Metrics(cluster, "agent")
            wait_until(lambda: agent("ark_volume_pending_requests") == 1, "the request")
            assert agent("ark_volume_longest_wait_seconds") > 1
        finally:
            successor.kill()
            successor.wait()
        cluster.up()
        assert "wrote 4096" in disk.answer()
        agent = Metrics(cluster, "agent")
        wait_until(lambda: agent("ark_volume_pending_requests") == 0, "the third agent's meter")
        assert agent("ark_volume_longest_wait_seconds") == 0


def test_the_newest_point_ages_without_stores_and_a_gap_is_counted(cluster, scratch, rng):
    guest = Guest(cluster, scratch, rng)
    guest.scribble()
    cluster.ark("sync", guest.name)
    agent = Metrics(cluster, "agent")
    wait_until(lambda: agent("ark_volume_newest_point_age_seconds") == 0
               and agent("ark_volume_history_copies") == 2, "a current history")
    store = Metrics(cluster, "store-1")
    assert store("ark_history_gaps") == store("ark_history_last_gap_timestamp_seconds") == 0
    wait_until(lambda: 0 < store("ark_history_bytes") <= store("ark_store_used_bytes"), "its size")

    cluster.kill("store-2")
    guest.scribble()
    wait_until(lambda: agent("ark_volume_history_copies") == 1
               and agent("ark_volume_newest_point_age_seconds") == 0, "one store to suffice")
    cluster.kill("store-1")
    stopped = time.time()
    guest.fill(1)
    wait_until(lambda: agent("ark_volume_protection", state="stalled") == 1, "the stall")
    unrecorded = time.time() - stopped
    assert agent("ark_volume_newest_point_age_seconds") >= unrecorded
    wait_until(lambda: agent("ark_agent_unsent_bytes") > 0, "the unsent history")

    cluster.kill("agent")
    cluster.up()
    cluster.ark("sync", guest.name)
    for store in Metrics(cluster, "store-1"), Metrics(cluster, "store-2"):
        wait_until(lambda: store("ark_history_gaps") >= 1, "the gap")
        assert stopped < store("ark_history_last_gap_timestamp_seconds") <= time.time()


def test_a_writer_that_fills_its_meter_with_nonsense_misreports_only_itself(shared, rng):
    honest, name = shared.create(), shared.create()
    shared.qemu_io(honest, "write 0 4k")
    agent = Metrics(shared, "agent")
    fenced, activate, meter = 5, 6, 11
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(str(shared.dir / "agent.sock"))

        def ask(op, body=b""):
            request = struct.pack("<4sHBBIIHH", b"ARKA", 1, op, 0, 1, len(body), 0, 0)
            connection.sendall(request + body)
            header, descriptors, *_ = socket.recv_fds(connection, 20, 1)
            length, status = struct.unpack_from("<IH", header, 12)
            if length:
                connection.recv(length, socket.MSG_WAITALL)
            return status, [open(each, "r+b") for each in descriptors]

        assert ask(meter) == (fenced, [])
        volume = int(shared.json("info", name)["id"], 16)
        status, lock = ask(activate, struct.pack("<6Q", volume, 0, 0, 0, 0, 0))
        assert status == 0 and lock
        with ask(meter)[1][0] as file:
            page = mmap.mmap(file.fileno(), 4096)
        last = 0
        for contents in b"\1" * 4096, bytes(4096), rng.randbytes(4096), b"\xff" * 4096:
            page[:] = contents
            count = agent("ark_volume_latency_seconds_count", volume=name, op="read")
            assert last <= count < 2 ** 63 and count > 0
            last = count
            assert agent("ark_volume_longest_wait_seconds", volume=name) >= 0
        assert name in shared.ark("top", "--interval", "100ms").stdout
    assert agent("ark_volume_bytes_total", volume=honest) == 4 * KIB


def test_top_puts_the_busy_volume_first_and_names_what_it_cannot_see(cluster):
    cluster.ark("create", "a-idle", "16M")
    cluster.ark("create", "busy", "16M")
    cluster.spawn("exec", "fio", "--name=job", "--thread", "--ioengine=ark", "--volume=busy",
                  "--rw=randwrite", "--bs=8k", "--rate_iops=100", "--time_based", "--runtime=1h")

    def busy_report():
        report = cluster.json("top", "--interval", "300ms")
        return report if any(row["write"]["iops"] >= 10 for row in report["volumes"]) else None

    report = wait_until(busy_report, "fio's writes")
    busy, idle = report["volumes"]
    assert (busy["name"], busy["attached"], busy["agent"]) == ("busy", True, "agent")
    assert 0 < busy["write"]["p50_seconds"] <= busy["write"]["p99_seconds"]
    assert busy["write"]["bytes_per_second"] == pytest.approx(busy["write"]["iops"] * 8192, rel=0.5)
    assert not idle["attached"] and idle["write"]["p99_seconds"] is None
    cluster.end_children()

    reader, terminal = pty.openpty()
    with open(reader, "rb", 0) as screen, open(terminal, "wb", 0) as output:
        live = cluster.spawn("top", "--interval=100ms", "--count=2", "--sort=name", stdout=output)
        assert live.wait(PATIENCE) == 0
        drawn = b""
        while drawn.count(b"\x1b[J") < 2:
            drawn += screen.read(4096)
    assert re.search(rb"\x1b\[H.*Health.*VOLUME.*a-idle.*busy", drawn, re.S)

    cluster.fails("top", "--sort", "size", status=2, saying="latency")
    cluster.fails("top", "--interval", "0", status=2, saying="interval")
    cluster.kill("agent")
    report = cluster.json("top", "--interval", "100ms")
    assert report["volumes"] == [] and "agent 'agent' are missing" in str(report["warnings"])


def test_json_logs_and_fixed_ports(make_cluster):
    cluster = make_cluster()
    cluster.fails("up", "--metrics-listen", "9561", status=2, saying="not HOST:PORT")
    cluster.fails("up", "--metrics-listen", "localhost:9561", status=2, saying="numeric")
    cluster.fails("metrics", "config", saying="runs no daemons")
    # An address of this test's own, and ports that the kernel does not hand out.
    host = "127.{}.{}.{}".format(*(os.getpid() + (64 << 16)).to_bytes(3, "big"))
    cluster.env.update(ARK_LOG_FORMAT="json", ARK_LOG="1")
    cluster.up("--chunk-servers", "1", "--stores", "1", "--metrics-listen", f"{host}:19000")
    cluster.up("--stores", "2")
    ports = {"manager": 0, "agent": 1, "nbd": 2, "store-1": 10, "store-2": 11, "chunk-1": 100}
    assert cluster.metrics_addresses() == {name: (host, 19000 + ports[name]) for name in ports}
    wait_until(lambda: Metrics(cluster, "manager")("ark_manager_leader") == 1, "the leader")

    from_grpc = re.compile(r"[DIE]\d{4} ")
    logs = {name: [json.loads(line) for line in open(cluster.dir / f"logs/{name}.log")
                   if not from_grpc.match(line)]
            for name in ports.keys() - {"nbd"}}
    for name, records in logs.items():
        daemon = cluster.daemon(name)
        assert {(each["name"], each["daemon"], each["pid"]) for each in records} == {
            (name, f"ark-{daemon['role']}", daemon["pid"])}
        assert records[0]["level"] == "info" and host in records[0]["message"]
        assert abs(datetime.fromisoformat(records[0]["time"]).timestamp() - time.time()) < 900
    assert any(each.get("agent") == "agent" for each in logs["agent"])

    cluster.kill("store-2")
    with socket.create_server((host, 19011)):
        cluster.fails("up", saying="cannot serve metrics: listening on .*:19011: Address already")
