"""Running programs and waiting, always with a time limit."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path


class BenchError(Exception):
    """A measurement could not be made."""


def note(text: str) -> None:
    print(f"[{time.strftime('%H:%M:%S')}] {text}", file=sys.stderr, flush=True)


def run(command: Sequence[str], limit_seconds: float = 600) -> str:
    """Returns the output of a command that must succeed."""
    try:
        result = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True,
                                timeout=limit_seconds)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise BenchError(str(error)) from error
    if result.returncode:
        raise BenchError(f"{shlex.join(command)} exited with {result.returncode}:\n"
                         f"{result.stderr or result.stdout}")
    return result.stdout


def wait_until(condition: Callable[[], bool], what: str, limit_seconds: float = 120,
               pace: float = 0.05) -> None:
    deadline = time.monotonic() + limit_seconds
    while not condition():
        if time.monotonic() > deadline:
            raise BenchError(f"waited {limit_seconds:g} s in vain for {what}")
        time.sleep(pace)


def proc_figure(file: str, key: str) -> int:
    """The number after `key` in a file under /proc, in that file's unit."""
    lines = Path("/proc", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(key + ":"))
