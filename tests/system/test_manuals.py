"""What the programs say about themselves: versions, manual pages, completions and units."""

import os
import pty
import re
import select
import subprocess

import pytest

from harness import ARK, BUILD_DIR, PATIENCE, ROOT, run
from test_configuration import DAEMONS

PACKAGING = BUILD_DIR / "packaging"
PROGRAMS = {program.name: program for program in (ARK, *DAEMONS.values())}
LISTENER = BUILD_DIR / "cli/libvirt/ark-libvirt"


def rendered(page):
    done = run("man", "--warnings=w", "--local-file", PACKAGING / page,
               env=os.environ | {"MANWIDTH": "400", "LC_ALL": "C.UTF-8"})
    assert not done.stderr
    return done.stdout


def options_in(text):
    return set(re.findall(r"^ +(?:-\w,)?(--[\w-]+)", text, re.M))


def test_every_program_and_command_tells_the_version():
    version = re.search(r" version: '(.*)'", (ROOT / "meson.build").read_text())[1]
    for name, program in PROGRAMS.items():
        assert run(program, "--version").stdout == f"{name} {version}\n"
    for command in ([LISTENER], [ARK, "create"], [ARK, "snapshot"], [ARK, "exec"]):
        assert run(*command, "--version").stdout == f"ark {version}\n"


@pytest.mark.parametrize("role", DAEMONS)
def test_a_daemons_page_has_the_options_of_its_help(role):
    assert options_in(rendered(f"ark-{role}.8")) == options_in(run(DAEMONS[role], "--help").stdout)


def test_the_page_of_ark_has_every_command_with_its_options():
    page = rendered("ark.1")
    entries = re.split(r"^ {7}(?=ark )", page, flags=re.M)
    names = re.findall(r"^  ([a-z]\S*(?: [a-z]\S*)?) +[A-Z]", run(ARK, "--help").stdout, re.M)
    assert {"up", "snapshot create", "libvirt adopt"} <= set(names)
    for name in names:
        entry = "".join(each for each in entries if re.match(rf"ark {name}\s", each))
        wanted = options_in(run(ARK, *name.split(), "--help").stdout)
        assert entry and wanted <= options_in(entry) | {"--help", "--json", "--yes"}, name


def in_bash(line, environment):
    script = """source /usr/share/bash-completion/bash_completion
        COMP_LINE=$1 COMP_POINT=${#1}
        read -ra COMP_WORDS <<<"$1"
        [[ $1 != *' ' ]] || COMP_WORDS+=('')
        COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        source "$2/${COMP_WORDS[0]}.bash"
        $(complete -p "${COMP_WORDS[0]}" | sed -E 's/.* -F (\\S+) .*/\\1/')
        printf '%s\\n' "${COMPREPLY[@]}"
    """
    return run("bash", "-c", script, "bash", line, PACKAGING, env=environment).stdout.split()


def in_fish(line, environment):
    script = "set fish_complete_path $argv[2]; complete -C $argv[1]"
    lines = run("fish", "--no-config", "-c", script, line, PACKAGING, env=environment).stdout
    return [each.split("\t")[0] for each in lines.splitlines()]


@pytest.fixture
def environment(shared, tmp_path):
    folders = [str(program.parent) for program in PROGRAMS.values()]
    return {"PATH": ":".join([*folders, os.environ["PATH"]]), "HOME": str(tmp_path),
            "ARK_DIR": str(shared.dir), "TERM": "xterm"}


@pytest.mark.parametrize("complete", [in_bash, in_fish])
def test_shells_complete_commands_options_choices_and_volumes(shared, environment, complete):
    volume = f"for-{complete.__name__}"
    shared.ark("create", volume, "1M")
    for line, wanted in {
        "ark sna": ["snapshot"],
        "ark --json snapshot cre": ["create"],
        "ark --store-dir ls timel": ["timeline"],
        "ark up --device": ["--device-size"],
        "ark export a b --format ": ["qcow2", "raw"],
        f"ark info {volume[:-1]}": [volume],
        f"ark import file {volume} {volume[:-1]}": [],
        "ark exec qemu-img --js": [],
        "ark-chunk --device x --thr": ["--threads"],
    }.items():
        assert complete(line, environment) == wanted, line


def test_zsh_completes_at_its_prompt(environment):
    ours, theirs = pty.openpty()
    shell = subprocess.Popen(["zsh", "-f", "-i"], stdin=theirs, stdout=theirs, stderr=theirs,
                             env=environment, start_new_session=True)
    os.close(theirs)

    def answer(typed, wanted):
        os.write(ours, typed.encode())
        seen = b""
        while wanted.encode() not in seen:
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 4096)

    try:
        answer(f"fpath+=({PACKAGING}); autoload compinit; compinit -u -D; echo $((6*7))k\n", "42k")
        # Ctrl-A and "echo" show the finished line without running it.
        answer("ark snap\tcre\t--js\t\x01echo \x05 $((6*7))\n", "ark snapshot create --json 42")
    finally:
        shell.kill()
        shell.wait()
        os.close(ours)


def test_systemd_accepts_the_units_and_finds_them_confined(tmp_path):
    programs = PROGRAMS | {LISTENER.name: LISTENER}
    units = []
    for unit in PACKAGING.glob("*.service"):
        units.append(tmp_path / unit.name.replace("@", "@dev-vdb"))
        units[-1].write_text(re.sub(r"/usr/bin/(\S+)", lambda found: f'"{programs[found[1]]}"',
                                    unit.read_text()))
    assert len(units) == len(DAEMONS) + 1
    # It only warns of a key that it does not know.
    done = run("systemd-analyze", "verify", "--man=no", *units)
    assert "ark-" not in done.stdout + done.stderr
    for unit in units:
        # By default systemd gives up after five starts, which a short outage of the agent uses up.
        assert "\nStartLimitIntervalSec=0\n" in unit.read_text().partition("[Service]")[0]
        # Exposure, of 100. A unit with no confinement has 96.
        run("systemd-analyze", "security", "--offline=yes", "--threshold=25", unit)


@pytest.mark.parametrize("typed, readings", [
    ("2025-10-26 02:30", "2025-10-26T02:30:00+02:00 or 2025-10-26T02:30:00+01:00"),
    ("2025-03-30 02:30", "2025-03-30T01:30:00+01:00 or 2025-03-30T03:30:00+02:00"),
])
def test_an_hour_that_daylight_saving_repeats_or_skips_is_refused(shared, typed, readings):
    volume = shared.create()
    for command in (["restore", f"{volume}@{typed}", "copy"],
                    ["hold", "create", volume, "tag", "--since", typed]):
        shared.fails(*command, saying=re.escape(readings), status=2,
                     env=shared.env | {"TZ": "Europe/Berlin"})
