"""How much is measured, and where."""

from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
DISK = "disk"
MEMORY = "memory"


@dataclass(frozen=True)
class Scale:
    volume_mib: int
    rounds: int  # Of the speed section.
    run_seconds: float  # Of one workload on one target.
    fault_rounds: int
    watch_seconds: float  # For how long a steady state is watched.
    stored_mib: int  # The most that the footprint section puts on one server.


FULL = Scale(volume_mib=1024, rounds=5, run_seconds=3, fault_rounds=3, watch_seconds=12,
             stored_mib=20480)
QUICK = Scale(volume_mib=256, rounds=5, run_seconds=0.8, fault_rounds=1, watch_seconds=6,
              stored_mib=2560)
SMOKE = Scale(volume_mib=64, rounds=1, run_seconds=0.2, fault_rounds=1, watch_seconds=2,
              stored_mib=80)


@dataclass(frozen=True)
class Medium:
    """What the devices of the speed section are kept on."""

    name: str
    ceph: bool
    peers: dict[str, list[str]]  # The fio arguments of each further peer that runs on it.


@dataclass(frozen=True)
class Settings:
    scale: Scale
    ark: Path
    folder: Path  # Empty, on the disk under test.
    memory: Path  # A folder in memory, which others may use too.
    media: list[Medium]
    rival: str | None  # The peer that the targets of speed are set against.
