"""The block driver, built for and run in the tools of QEMU 10."""

import os
import shutil
import sys
from pathlib import Path

import pytest

from harness import BUILD_DIR, ROOT, run

# They start the installed system emulator.
NOT_THESE = ["never_writable", "no_exit_short", "absent_servers", "are_dispatched"]


def build_driver(qemu, folder):
    version = (qemu / "VERSION").read_text().strip()
    assert version.startswith("10.")
    source = ROOT / "qemu-block"
    compiler = ["gcc", "-std=gnu11", "-shared", "-fPIC", "-O2", "-Wall", "-Werror", "-D_GNU_SOURCE"]
    run(*compiler, f'-DARK_QEMU_VERSION="{version}"', source / "loader.c",
        "-o", folder / "ark-qemu.so")
    run(*compiler, "-fno-strict-aliasing", "-fwrapv", "-fvisibility=hidden", f"-I{ROOT}",
        f"-I{ROOT}/client/api", f"-isystem{qemu}/generated", f"-isystem{qemu}/include",
        *(each for each in source.glob("*.c") if each.stem not in ("loader", "emulator")),
        *run("pkg-config", "--cflags", "--libs", "glib-2.0").stdout.split(),
        f"-L{BUILD_DIR}/client/api", f"-Wl,-rpath,{BUILD_DIR}/client/api", "-lark",
        "-o", folder / "ark-qemu-driver.so")


@pytest.mark.long
def test_driver_passes_its_tests_in_qemu_10(scratch):
    run(ROOT / "tools/fetch-deps", "qemu10", timeout=900)
    qemu = Path(run(ROOT / "tools/fetch-deps", "--path", "qemu10").stdout.strip())
    # A build folder that differs from ours only in the driver. ark looks beside its real self.
    for entry in BUILD_DIR.iterdir():
        if entry.name not in ("cli", "qemu-block"):
            (scratch / entry.name).symlink_to(entry)
    for name in "cli", "qemu-block":
        (scratch / name).mkdir()
    shutil.copy(BUILD_DIR / "cli/ark", scratch / "cli")
    build_driver(qemu, scratch / "qemu-block")
    environment = {**os.environ, "ARK_PROGRAM": str(scratch / "cli/ark"),
                   "PATH": f"{qemu}/bin:{os.environ['PATH']}"}
    assert " 10." in run("qemu-io", "--version", env=environment).stdout
    run(sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no",
        Path(__file__).with_name("test_qemu.py"), "-k", f"not ({' or '.join(NOT_THESE)})",
        env=environment, timeout=900)
