"""libark as a C program meets it."""

import os
import re

from harness import BUILD_DIR, ROOT, run

LIBRARY = BUILD_DIR / "client/api/libark.so"


def test_library_exports_its_header_and_nothing_else():
    header = run("cpp", "-P", ROOT / "client/api/ark/ark.h").stdout
    declared = set(re.findall(r"^(?!typedef)\w.*?\b(ark_\w+)\(", header, re.M))
    symbols = run("nm", "--dynamic", "--defined-only", "--just-symbols", LIBRARY).stdout.split()
    assert {symbol.partition("@")[0] for symbol in symbols} - {"ARK_1"} == declared


def test_library_brings_no_rpc_stack_into_its_host():
    assert not re.search("grpc|protobuf|absl|libssl|libcrypto", run("ldd", LIBRARY).stdout)


def test_example_builds_against_the_installed_library_and_runs(shared, scratch):
    run("meson", "install", "-C", BUILD_DIR, "--no-rebuild", "--destdir", scratch)
    folder = next(scratch.rglob("ark.pc")).parent
    flags = run("pkg-config", "--define-prefix", "--cflags", "--libs", "ark",
                env={**os.environ, "PKG_CONFIG_PATH": str(folder)}).stdout.split()
    run("gcc", "-std=c99", "-Wall", "-Wextra", "-Wpedantic", "-Werror", "-o", scratch / "example",
        ROOT / "client/api/example.c", *flags, f"-Wl,-rpath,{folder.parent}")

    name = shared.create("1M")
    assert run(scratch / "example", name, env=shared.env).stdout == "Hello from libark\n"
    assert shared.read(name).startswith(b"Hello from libark\0")
    missing = run(scratch / "example", "absent", env=shared.env, check=False)
    assert missing.returncode == 1 and "absent" in missing.stderr
