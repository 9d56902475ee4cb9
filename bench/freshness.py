"""The age of the newest restorable point under a steady writer."""

import random
import statistics
import time

from bench import fio
from bench.cluster import PROTECTED, Cluster
from bench.process import note
from bench.report import Report, number, print_table
from bench.settings import Settings

BYTES_PER_SECOND = 20_000_000
WRITER = ["--rw=randwrite", "--bs=64k", "--iodepth=8", f"--rate={BYTES_PER_SECOND}"]


def run_section(cluster: Cluster, settings: Settings, report: Report) -> None:
    note("Freshness of restore points")
    ages: list[float] = []
    daemons = cluster.query("status")["daemons"]
    store = next(daemon["path"] for daemon in daemons if daemon["role"] == "store")
    with fio.guest(cluster.fio(PROTECTED, WRITER)) as ios:
        began = time.time()
        while time.time() < began + settings.scale.watch_seconds:
            # From a store's files: asking the cluster makes the agent flush, which would flatter.
            ranges = cluster.query("--store-dir", store, "timeline", PROTECTED)["ranges"]
            ages.append(time.time() - ranges[-1]["to"])
            # Irregular, so as not to fall into step with the agent's uploads.
            time.sleep(random.uniform(0.05, 0.25))
        ended = time.time()
    rate = sum(io.size for io in ios if began <= io.ended < ended) / (ended - began)
    flaw = cluster.protection_flaw(began)
    if rate < 0.95 * BYTES_PER_SECOND:
        flaw = f"the guest wrote only {number(rate / 1e6)} MB/s"

    report.sections["freshness"] = {"ages_seconds": ages, "bytes_per_second": rate}
    print_table("Age of the newest restorable point",
                ["Writing, MB/s", "Samples", "Median, s", "Oldest, s"],
                [[number(rate / 1e6), str(len(ages)), number(statistics.median(ages)),
                  number(max(ages))]])
    report.at_most("Age of the newest point at 20 MB/s", max(ages), 1, " s", flaw)
