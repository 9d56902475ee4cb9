"""How much is measured, and where."""

from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20


@dataclass(frozen=True)
class Scale:
    volume_mib: int
    rounds: int  # Of the speed section.
    run_seconds: float  # Of one workload on one target.
    fault_rounds: int
    watch_seconds: float  # For how long a steady state is watched.


FULL = Scale(volume_mib=1024, rounds=3, run_seconds=3, fault_rounds=3, watch_seconds=12)
QUICK = Scale(volume_mib=256, rounds=3, run_seconds=0.8, fault_rounds=1, watch_seconds=6)
SMOKE = Scale(volume_mib=64, rounds=1, run_seconds=0.3, fault_rounds=1, watch_seconds=2)


@dataclass(frozen=True)
class Settings:
    scale: Scale
    ark: Path
    folder: Path  # Empty, on the disk under test.
    ceph: bool
    peers: dict[str, list[str]]  # The fio arguments of each further peer.
