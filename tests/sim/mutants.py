"""Shows that the simulator notices when a safeguard is taken out of the production code.

Usage: mutants.py BUILD_DIR

Each mutant is one source file with one edit. It is compiled as the build compiles the original, and
linked ahead of the library that holds the original, so the build folder is left as it was.
"""

import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
SIMULATOR = "tests/sim/cluster-sim"
STORMS = "Storm.Every*"

# The tests that must notice, the file, and the edit.
MUTANTS = {
    "the flush": (STORMS, "chunk-server/engine/committer.cc",
                  "co_return co_await disk_.Sync();", "co_return Status();"),
    "the fence": (STORMS, "chunk-server/replication/client_service.cc",
                  "header.writer_epoch < known->second", "false"),
    "the in-sync check": (STORMS, "manager/membership.cc",
                          "if (Has(caught_up, server)) group_.in_sync.push_back(server);",
                          "(void)caught_up, group_.in_sync.push_back(server);"),
    "the recopying of changed blocks": ("*HalfCopied*", "chunk-server/replication/term.cc",
                                        "mutation.block_count, true);", "0, true);"),
    "the wait for leases": ("*ALeaseEnds*", "chunk-server/replication/promises.cc",
                            "end = std::max(end, until);", ""),
}


def with_output(command: list[str], output: Path) -> list[str]:
    at = command.index("-o") + 1
    return [*command[:at], str(output), *command[at + 1:]]


def build_mutant(build: Path, folder: Path, source: str, old: str, new: str) -> Path:
    text = (ROOT / source).read_text()
    if text.count(old) != 1:
        sys.exit(f"{source} no longer has exactly one '{old}'; update {__file__}")
    mutant, compiled, program = folder / "mutant.cc", folder / "mutant.o", folder / "simulator"
    mutant.write_text(text.replace(old, new))

    entry = next(entry for entry in json.loads((build / "compile_commands.json").read_text())
                 if (build / entry["file"]).resolve() == ROOT / source)
    command = with_output(shlex.split(entry["command"]), compiled)
    command[command.index(entry["file"])] = str(mutant)
    command[command.index("-MF") + 1] = str(folder / "mutant.d")
    subprocess.run(command, cwd=build, check=True)

    link = subprocess.run(["ninja", "-t", "commands", "-s", SIMULATOR], cwd=build, check=True,
                          stdout=subprocess.PIPE, text=True).stdout
    command = with_output(shlex.split(link), program)
    command.insert(command.index("-o"), str(compiled))
    subprocess.run(command, cwd=build, check=True)
    return program


def first_violation(program: Path, tests: str) -> str:
    """Only a broken promise counts: a crash could be the mutant's own fault."""
    with subprocess.Popen([program, f"--gtest_filter={tests}"], stdout=subprocess.PIPE,
                          text=True, env={**os.environ, "ARK_SEEDS": "0:500"}) as storms:
        assert storms.stdout
        found = next((line for line in storms.stdout if line.startswith("violation: ")), "")
        storms.kill()
    return found.strip()


def main() -> int:
    survivors = 0
    for name, (tests, *edit) in MUTANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            found = first_violation(build_mutant(Path(sys.argv[1]), Path(folder), *edit), tests)
        print(f"without {name}: {found or 'NOT NOTICED'}", flush=True)
        survivors += not found
    return 1 if survivors else 0


if __name__ == "__main__":
    sys.exit(main())
