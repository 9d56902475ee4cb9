"""An installed copy stands alone."""

import os
import shutil

import pytest

from harness import BUILD_DIR, ROOT, run


def output_of(*command, **environment):
    return run(*command, env=os.environ | environment, cwd="/", timeout=600).stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Installed in one place and then moved, so that no absolute path can be what works."""
    folder = tmp_path_factory.mktemp("install")
    output_of(ROOT / "tools/install", "--prefix", folder / "first", ARK_BUILD_DIR=str(BUILD_DIR))
    yield (folder / "first").rename(folder / "my ark")
    shutil.rmtree(folder)


def without_checkout(*command):
    """The command, in a mount namespace where the checkout and the build folder are empty."""
    user = [] if os.geteuid() == 0 else ["--user", "--map-root-user"]
    hide = 'mount -t tmpfs none "$1" && mount -t tmpfs none "$2" && shift 2 && exec "$@"'
    return ["unshare", "--mount", *user, "sh", "-c", hide, "sh", BUILD_DIR, ROOT, *command]


def test_installed_copy_runs_the_main_job_with_the_checkout_gone(prefix, tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")
    output = output_of(*without_checkout(tmp_path / "tools/demo", "--ark", prefix / "bin/ark"))
    assert "Every file is back" in output


def test_installed_programs_look_for_no_library_in_the_checkout(prefix):
    programs = [*prefix.glob("bin/*"), *prefix.glob("lib/*.so*"), *prefix.glob("lib/ark/*.so")]
    assert {"ark", "ark-chunk", "ark-manager", "ark-agent", "ark-store", "libark.so",
            "ark-qemu.so", "ark-fio.so"} <= {program.name for program in programs}
    for program in programs:
        dynamic = output_of("readelf", "--dynamic", program)
        assert str(ROOT) not in dynamic and str(BUILD_DIR) not in dynamic, program


def test_c_program_builds_against_the_installed_library(prefix, tmp_path):
    (tmp_path / "ark").symlink_to(prefix)
    flags = output_of("pkg-config", "--cflags", "--libs", "ark",
                      PKG_CONFIG_PATH=str(tmp_path / "ark/lib/pkgconfig")).split()
    shutil.copy(ROOT / "client/api/example.c", tmp_path)
    run(*without_checkout("gcc", "-o", tmp_path / "example", tmp_path / "example.c", *flags))
    libraries = output_of("ldd", tmp_path / "example", LD_LIBRARY_PATH=str(prefix / "lib"))
    assert str(prefix / "lib/libark.so") in libraries and "not found" not in libraries


@pytest.mark.long
def test_ark_builds_and_serves_without_any_optional_part(make_cluster):
    # Beside the usual folder, so that most objects come from ccache.
    folder = BUILD_DIR.with_name(f"{BUILD_DIR.name}-minimal")
    environment = {**os.environ, "CC": "ccache gcc", "CXX": "ccache g++", "CC_LD": "mold",
                   "CXX_LD": "mold", "CCACHE_BASEDIR": str(ROOT)}
    shutil.rmtree(folder, ignore_errors=True)
    try:
        run("meson", "setup", folder, ROOT, "-Dauto_features=disabled", "-Dtests=false",
            "-Doptimization=2", "-Ddebug=false", "-Dc_args=-g1", "-Dcpp_args=-g1", env=environment)
        run("ninja", "-C", folder, "-j", os.cpu_count(), env=environment, timeout=3000)
        cluster = make_cluster(program=folder / "cli/ark")
        cluster.up()
        name = cluster.create("1M")
        cluster.ark("export", name, cluster.dir / "image")
        assert (cluster.dir / "image").read_bytes() == bytes(1 << 20)
        for command in ("gray", "map", "vhost-user"):
            cluster.fails(command, saying="unknown command", status=2)
        cluster.fails("pool", "create", "other", "--ceph", "rbd", saying="built without")
        cluster.ark("down")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
