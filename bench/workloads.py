"""The workloads whose speed is compared."""

from bench.fio import Workload

WRITE_1 = Workload("4 KiB write, depth 1", "randwrite", "4k", 1)
READ_1 = Workload("4 KiB read, depth 1", "randread", "4k", 1)
WRITE_32 = Workload("4 KiB write, depth 32", "randwrite", "4k", 32)
READ_32 = Workload("4 KiB read, depth 32", "randread", "4k", 32)
LARGE_READ = Workload("1 MiB sequential read", "read", "1M", 4)
LARGE_WRITE = Workload("1 MiB sequential write", "write", "1M", 4)

SMALL = [WRITE_1, READ_1, WRITE_32, READ_32]
ALL = [*SMALL, LARGE_READ, LARGE_WRITE]

AGEING = Workload("ageing", "randwrite", "4k", 128)


def headline(workload: Workload) -> tuple[str, str]:
    """The field of a Run that matters most for the workload, and its unit."""
    if workload.depth == 1:
        return "mean_us", "µs"
    return ("iops", "IOPS") if workload in SMALL else ("mib_per_second", "MiB/s")
