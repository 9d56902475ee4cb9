"""The Debian packages, made from the build at hand and installed in a Debian that has nothing else.

It takes root, and the archives that apt is configured with.
"""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from harness import BUILD_DIR, ROOT, run

pytestmark = pytest.mark.long

SLOW = 1200
JOB_UNIT = """\
[Unit]
After=multi-user.target
SuccessAction=poweroff-force
FailureAction=poweroff-force

[Service]
Type=oneshot
User=root
ExecStart=/bin/bash /root/job
TimeoutStartSec=900
StandardOutput=tty
"""


@pytest.fixture(scope="module")
def work():
    # Not /tmp, which may be in memory.
    folder = Path(tempfile.mkdtemp(prefix="ark-packages-", dir="/var/tmp"))
    folder.chmod(0o755)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def debs(work):
    run(ROOT / "tools/package", "--output", work / "debs", timeout=SLOW,
        env=os.environ | {"ARK_BUILD_DIR": str(BUILD_DIR), "DEB_BUILD_OPTIONS": "noautodbgsym"})
    return sorted((work / "debs").glob("*.deb"))


def archives():
    """This release's name, its sources, and apt's proxies as options of mmdebstrap."""
    release = platform.freedesktop_os_release()["VERSION_CODENAME"]
    targets = run("apt-get", "indextargets", "--no-release-info", "--format",
                  "deb $(REPO_URI) $(RELEASE) main", "Component: main").stdout
    sources = re.findall(rf"^deb \S+ {release}(?:-updates|-security)? main$", targets, re.M)
    assert sources, "apt's sources name no Debian archive for this release"
    proxies = re.findall(r"^Acquire::https?::.*", run("apt-config", "dump").stdout, re.M)
    return release, sorted(set(sources)), [f"--aptopt={line}" for line in proxies]


def inside(root, *command, **options):
    """Its mounts and processes end with it, so that removing the root removes only the root."""
    script = """mount --bind "$1" "$1" && mount --rbind /dev "$1/dev" &&
        mount -t proc proc "$1/proc" && exec chroot "$@"
    """
    return run("unshare", "--mount", "--pid", "--fork", "--kill-child", "sh", "-c", script, "sh",
               root, *command, timeout=SLOW,
               env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"}, **options)


@pytest.fixture(scope="module")
def root(work, debs):
    """Debian's essential packages, an init, and what ours depend on."""
    release, sources, proxies = archives()
    run("unshare", "--mount", "mmdebstrap", "--variant=apt", "--mode=root", *proxies,
        "--dpkgopt=force-unsafe-io", "--hook-dir=/usr/share/mmdebstrap/hooks/file-mirror-automount",
        "--include=systemd-sysv,udev", *(f"--include={deb}" for deb in debs),
        release, work / "root", *sources, timeout=SLOW)
    return work / "root"


def test_lintian_finds_no_error(debs):
    assert len(debs) == (ROOT / "packaging/debian/control").read_text().count("\nPackage: ")
    print(run("lintian", "--fail-on", "error", *debs, timeout=SLOW).stdout)


def test_systemd_accepts_the_installed_units(root):
    units = [unit.name.replace("@", "@dev-vdb") for unit in root.glob("lib/systemd/system/ark-*")]
    assert len(units) == len(list(ROOT.glob("packaging/systemd/*.service.in")))
    done = inside(root, "systemd-analyze", "verify", "--man=no", *units)
    assert not done.stdout + done.stderr
    assert not list(root.glob("etc/systemd/system/*/ark-*"))


def test_the_units_run_a_cluster_under_systemd(work, root):
    shutil.copy(Path(__file__).with_name("packaged_job.sh"), root / "root/job")
    (root / "etc/systemd/system/job.service").write_text(JOB_UNIT)
    # An installer would have written it.
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")
    run("mkfs.ext4", "-q", "-d", root, work / "root.raw", "3G", timeout=SLOW)
    drives = ["-drive", f"file={work}/root.raw,format=raw,if=virtio,cache=unsafe"]
    for index in range(3):
        run("truncate", "-s", "256M", work / f"{index}.raw")
        drives += ["-drive", f"file={work}/{index}.raw,format=raw,if=virtio,cache=unsafe"]
    kernel = ("console=ttyS0 loglevel=1 panic=-1 no_timer_check cryptomgr.notests system=/dev/vda "
              "systemd.wants=job.service systemd.mask=serial-getty@ttyS0.service "
              "systemd.show_status=no systemd.default_timeout_start_sec=600 mitigations=off")
    # The guest's clock counts instructions, so a busy host does not run the daemons' leases out.
    # With that and a second processor, this kernel does not boot.
    machine = "-m", "2G", "-cpu", "Westmere", "-icount", "shift=0"
    with open(work / "console", "w+", errors="replace") as console:
        try:
            subprocess.run([ROOT / "tools/guest", *machine, "-append", kernel, *drives],
                           stdin=subprocess.DEVNULL, stdout=console, stderr=console, timeout=SLOW,
                           check=True)
        finally:
            console.seek(0)
            print(output := console.read())
    assert "\nThe job is done." in output


def test_the_main_job_runs_in_the_clean_root(root):
    # Only now, so that the tests above had no package that ours fail to depend on.
    shutil.copytree(ROOT / "tools", root / "root/tools")
    inside(root, "/root/tools/install-packages", "guest")
    inside(root, "apt-get", "install", "-y", "--no-install-recommends", "python3")
    kernel = Path(run(ROOT / "tools/fetch-deps", "--path", "kernel").stdout.strip())
    shutil.copytree(kernel, root / "root/.cache/ark" / kernel.name)
    assert "Every file is back" in inside(root, "/root/tools/demo", "--ark", "/usr/bin/ark").stdout
