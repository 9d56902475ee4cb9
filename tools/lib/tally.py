"""Prints the closing line of tools/test: `tally.py MESON_LOG [FAILED_STEP...]`.

Meson counts programs; this counts the GoogleTest and pytest cases inside them.
"""

import json
import re
import sys
from pathlib import Path

PYTEST_SUMMARY = re.compile(r"^[= ]*(\d+ \w+.*) in [\d.]+s", re.MULTILINE)


def count_cases(output: str, succeeded: bool) -> tuple[int, int]:
    """Returns the passed and failed cases of one program. A skipped case counts as failed."""
    if summaries := PYTEST_SUMMARY.findall(output):
        counts = {word: int(n) for n, word in re.findall(r"(\d+) (\w+)", summaries[-1])}
        passed = counts.get("passed", 0)
        failed = sum(counts.get(word, 0) for word in ("failed", "error", "errors", "skipped"))
    elif started := output.count("[ RUN      ]"):
        passed = output.count("[       OK ]")
        failed = started - passed
    else:
        passed, failed = int(succeeded), 0
    return passed, failed if succeeded else max(failed, 1)


def main(log: Path, failed_steps: list[str]) -> int:
    passed = failed = 0
    for line in log.read_text().splitlines() if log.exists() else []:
        program = json.loads(line)
        good, bad = count_cases(program.get("stdout", ""), program["result"] == "OK")
        if bad:
            print(f"FAILED: {program['name']} ({bad})")
        passed += good
        failed += bad
    for step in failed_steps:
        if step != "tests" or not failed:
            print(f"FAILED: {step}")
            failed += 1
    print(f"{passed} passed, {failed} failed")
    return 1 if failed or not passed else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), sys.argv[2:]))
