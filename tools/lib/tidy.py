"""Runs clang-tidy for tools/lint, from the root of the checkout.

Nearly all of clang-tidy's time goes on library headers, so the sources of one target are checked
as one unit that includes them all. Sources that cannot share a unit, because their private names
clash, are checked again apart. A clean source is remembered under a digest of all that decides its
result, which does not include where the checkout is.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

TIDY = "clang-tidy-19"
ROOT = Path.cwd()
INCLUDE = re.compile(rb'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)
FINDING = re.compile(r"^(?:(\S.*?):\d+:\d+: )?(?:warning|error|fatal error): (.*)$", re.MULTILINE)
# The flags that change what a source means. The rest may be gcc's alone.
FLAG_PREFIXES = ("-D", "-U", "-std=", "-m", "-pthread", "-fno-exceptions", "-fno-rtti")
FOLDER_FLAGS = ("-I", "-isystem", "-iquote", "-idirafter")
UNIT_SOURCES_MAX = 16
CACHE_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Source:
    path: Path
    target: str
    flags: tuple[str, ...]
    folders: tuple[Path, ...]  # Where its includes are looked for, system headers aside.


def parse_command(entry: dict[str, str], build: Path) -> Source:
    flags: list[str] = []
    folders: list[Path] = []
    words = iter(shlex.split(entry["command"]))
    for word in words:
        if flag := next((flag for flag in FOLDER_FLAGS if word.startswith(flag)), None):
            folder = (build / (word[len(flag):] or next(words))).resolve()
            ours = folder.is_relative_to(ROOT) and not folder.is_relative_to(build)
            # Findings in system headers are dropped, and generated code is not ours to mend.
            flags += ["-I" if ours else "-isystem", str(folder)]
            if ours or folder.is_relative_to(build):
                folders.append(folder)
        elif word.startswith(FLAG_PREFIXES):
            flags.append(word)
    path = (build / entry["file"]).resolve()
    return Source(path, entry["output"].split(".p/")[0], tuple(flags), tuple(folders))


def load_sources(build: Path) -> list[Source]:
    entries = json.loads((build / "compile_commands.json").read_text())
    sources = {source.path: source for source in (parse_command(e, build) for e in entries)}
    return [source for source in sources.values() if not source.path.is_relative_to(build)]


def generate_headers(build: Path) -> None:
    targets = json.loads((build / "meson-info/intro-targets.json").read_text())
    outputs = [name for target in targets for name in target["filename"] if name.endswith(".h")]
    if outputs:
        command = ["ninja", "-C", str(build), *(os.path.relpath(name, build) for name in outputs)]
        if (ninja := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(ninja.stdout + ninja.stderr)


@functools.cache
def direct_includes(path: Path, folders: tuple[Path, ...]) -> list[Path]:
    found = []
    for name in INCLUDE.findall(path.read_bytes()):
        candidates = (folder / name.decode() for folder in (path.parent, *folders))
        if header := next((candidate for candidate in candidates if candidate.is_file()), None):
            found.append(header.resolve())
    return found


@functools.cache
def inputs_of(source: Source) -> list[Path]:
    """The source and the project's headers that it reaches, generated ones included."""
    inputs = [source.path]
    for path in inputs:
        inputs += [h for h in dict.fromkeys(direct_includes(path, source.folders))
                   if h not in inputs]
    return inputs


def select(sources: list[Source], files: set[Path]) -> list[Source]:
    """The sources among the files, and for each header that they miss, one that includes it."""
    chosen = [source for source in sources if source.path in files]
    for file in sorted(files):
        if any(file in inputs_of(source) for source in chosen):
            continue
        if users := [source for source in sources if file in inputs_of(source)]:
            chosen.append(min(users, key=lambda user: len(inputs_of(user))))
        else:
            print(f"note: no target compiles {file.relative_to(ROOT)}; clang-tidy left it out")
    return chosen


class Linter:
    def __init__(self, build: Path, cache: Path) -> None:
        self.build = build
        self.cache = cache
        self.command = [TIDY, "--quiet", f"--config-file={ROOT}/.clang-tidy"]
        version = subprocess.check_output([TIDY, "--version"]).splitlines()[0]
        self.setup = version + (ROOT / ".clang-tidy").read_bytes() + Path(__file__).read_bytes()
        cache.mkdir(parents=True, exist_ok=True)
        for record in cache.iterdir():
            if record.stat().st_mtime < time.time() - CACHE_SECONDS:
                record.unlink(missing_ok=True)

    def record_of(self, source: Source) -> Path:
        """The file whose existence says that the source is clean."""
        words = "\0".join([*self.command, *source.flags, *map(str, inputs_of(source))])
        words = words.replace(str(self.build), "BUILD").replace(str(ROOT), "ROOT")
        digest = hashlib.sha256(self.setup + words.encode())
        for path in inputs_of(source):
            digest.update(hashlib.sha256(path.read_bytes()).digest())
        return self.cache / digest.hexdigest()

    def run(self, unit: list[Source]) -> dict[str, Path | None]:
        """Returns the text of each finding, with the file that it is in."""
        with tempfile.NamedTemporaryFile("w", suffix=unit[0].path.suffix) as joint:
            joint.writelines(f'#include "{source.path}"\n' for source in unit)
            joint.flush()
            main = joint.name if len(unit) > 1 else str(unit[0].path)
            result = subprocess.run(
                [*self.command, main, "--", *unit[0].flags, "-w", "-ferror-limit=0"],
                capture_output=True, text=True, errors="replace")
        matches = list(FINDING.finditer(result.stdout))
        if result.returncode and not matches:
            return {f"{unit[0].path}: {TIDY} failed:\n{result.stderr[-2000:]}\n": None}
        ends = [match.start() for match in matches[1:]] + [len(result.stdout)]
        return {result.stdout[match.start():end]: Path(match[1]).resolve() if match[1] else None
                for match, end in zip(matches, ends)}

    def check(self, unit: list[Source]) -> list[str]:
        """Returns the findings in the sources, and remembers those that have none."""
        # Taken first, so that a source edited during the run is not remembered as clean.
        records = {source: self.record_of(source) for source in unit}
        findings = self.run(unit)
        errors = {text: path for text, path in findings.items()
                  if path is None or "[clang-diagnostic-error]" in text}
        again: list[list[Source]] = []
        if errors and len(unit) > 1:
            clashing = [source for source in unit if source.path in errors.values()]
            # A missing header silences all later diagnostics, and an error in a header names no
            # source: either way nothing was learnt.
            if (len(set(errors.values())) > len(clashing) or len(clashing) == len(unit)
                    or any("file not found" in text for text in errors)):
                again, findings = [unit[::2], unit[1::2]], {}
                records.clear()
            else:
                again = [clashing]
                for source in clashing:
                    del records[source]
                    findings = {text: p for text, p in findings.items() if p != source.path}
        known = {path for source in unit for path in inputs_of(source)}
        if known.issuperset(findings.values()):
            for source, record in records.items():
                if not set(findings.values()).intersection(inputs_of(source)):
                    record.touch()
        return [*findings, *(text for part in again for text in self.check(part))]


def form_units(sources: list[Source]) -> list[list[Source]]:
    groups = defaultdict(list)
    for source in sources:
        shares = source.path.suffix == ".cc"
        groups[source.target if shares else source.path].append(source)
    units = []
    for group in groups.values():
        count = -(-len(group) // UNIT_SOURCES_MAX)
        units += [group[first::count] for first in range(count)]
    return sorted(units, key=len, reverse=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("files", type=Path, nargs="+")
    options = parser.parse_args()

    build = options.build.resolve()
    generate_headers(build)
    sources = select(load_sources(build), {file.resolve() for file in options.files})
    linter = Linter(build, options.cache)
    unknown = [source for source in sources if not linter.record_of(source).exists()]
    units = form_units(unknown)
    print(f"clang-tidy: {len(sources) - len(unknown)} sources known to be clean, "
          f"{len(unknown)} to check in {len(units)} units", flush=True)
    reported: set[str] = set()
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        for findings in pool.map(linter.check, units):
            for text in findings:
                if (headline := text.partition("\n")[0]) not in reported:
                    reported.add(headline)
                    print(text.replace(f"{ROOT}/", ""), end="", flush=True)
    return 1 if reported else 0


if __name__ == "__main__":
    sys.exit(main())
