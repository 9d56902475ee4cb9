"""`ark doctor` finds what is wrong, says what to change, and changes nothing."""

import ctypes
import json
import os
import resource
import shutil
import struct
from pathlib import Path

from harness import MIB, run
from test_images import loop_device


def examine(cluster, *arguments, **options):
    """Returns the findings by check and subject."""
    done = cluster.ark("doctor", "--json", *arguments, check=False, **options)
    report = json.loads(done.stdout)
    verdicts = {each["verdict"] for each in report["checks"]}
    assert done.returncode == ("failed" in verdicts) == (report["verdict"] == "failed"), done
    assert all(each["advice"] for each in report["checks"]
               if each["verdict"] in ("warning", "failed"))
    return {(each["check"], each["subject"]): each for each in report["checks"]}


def having(findings, check):
    return [finding for (name, _), finding in findings.items() if name == check]


def test_a_working_cluster_fails_no_check(shared):
    findings = examine(shared)
    assert [each for each in findings.values() if each["verdict"] == "failed"] == []
    assert {check for check, _ in findings} == {
        "kernel", "io-uring", "memfd", "huge-pages", "clock-sync", "clock-source", "clock-skew",
        "descriptors", "locked-memory", "cpu-isolation", "write-cache", "flush-latency", "release",
        "driver", "qemu", "manager", "etcd-member", "etcd", "credentials"}
    for check in ("io-uring", "qemu", "release", "manager", "clock-skew", "etcd", "cpu-isolation"):
        assert {each["verdict"] for each in having(findings, check)} == {"ok"}, check
    assert {each["subject"] for each in having(findings, "flush-latency")} == {
        each["path"] for each in shared.daemons("chunk")}
    assert findings["driver", None]["summary"].split()[-1] in run("qemu-img", "--version").stdout
    etcd, = having(findings, "etcd-member")
    assert run("etcd", "--version").stdout.split()[2] in etcd["summary"]
    assert "qemu-img: qemu-img version" in shared.ark("doctor").stdout


def forbid_io_uring():
    """As a container's seccomp profile does: io_uring_setup fails with EPERM."""
    steps = [(0x20, 0, 0, 0), (0x15, 0, 1, 425), (0x06, 0, 0, 0x50001), (0x06, 0, 0, 0x7FFF0000)]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    no_new_privileges, set_seccomp, filter_mode = 38, 22, 2
    prctl = ctypes.CDLL(None).prctl
    assert prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert prctl(set_seccomp, filter_mode, struct.pack("HP", len(steps), ctypes.addressof(code)),
                 0, 0) == 0


def test_a_cramped_shell_and_a_foreign_qemu_are_named(shared, scratch):
    def cramp():
        resource.setrlimit(resource.RLIMIT_NOFILE, (512, 512))
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (65536, 65536))
        forbid_io_uring()

    # The real program, but for the release that it gives.
    real = Path(shutil.which("qemu-img")).read_bytes()
    version = run("qemu-img", "--version").stdout.split()[2]
    other = "0" + version[1:]
    foreign = real.replace(f" {version} (".encode(), f" {other} (".encode())
    (scratch / "qemu-img").write_bytes(foreign)
    (scratch / "qemu-img").chmod(0o755)

    findings = examine(shared, preexec_fn=cramp,
                       env={**shared.env, "PATH": f"{scratch}:{os.environ['PATH']}"})
    for key, verdict, advice in [(("descriptors", "this shell"), "failed", "LimitNOFILE"),
                                 (("locked-memory", "this shell"), "warning", "LimitMEMLOCK"),
                                 (("io-uring", None), "failed", "seccomp"),
                                 (("qemu", "qemu-img"), "failed", f"QEMU {version}")]:
        assert findings[key]["verdict"] == verdict and advice in findings[key]["advice"]
    assert other in findings["qemu", "qemu-img"]["summary"]


def test_devices_are_measured_and_never_written_to(shared, scratch, rng):
    contents = rng.randbytes(MIB)
    image = scratch / "image"
    image.write_bytes(contents)
    os.mkfifo(scratch / "pipe")
    modified = image.stat().st_mtime_ns
    with loop_device(image) as device:
        sysfs = Path("/sys/block", Path(device).name)

        def sectors_written():
            return sysfs.joinpath("stat").read_text().split()[6]

        before = sectors_written()
        findings = examine(shared, "--device", device, "--device", image,
                           "--device", scratch / "pipe", "--device", scratch / "none")
        assert sectors_written() == before
        volatile = sysfs.joinpath("queue/write_cache").read_text() == "write back\n"
    assert ("has a volatile cache" in findings["write-cache", device]["summary"]) == volatile
    assert "with no write takes" in findings["flush-latency", device]["summary"]
    assert "beside it takes" in findings["flush-latency", str(image)]["summary"]
    assert image.read_bytes() == contents and image.stat().st_mtime_ns == modified
    assert sorted(os.listdir(scratch)) == ["image", "pipe"]
    assert "neither" in findings["device", str(scratch / "pipe")]["summary"]
    assert "No such file" in findings["device", str(scratch / "none")]["summary"]
    shared.fails("doctor", "--device", "", saying="empty", status=2)


def test_troubles_of_the_cluster_are_found(make_cluster, scratch):
    cluster = make_cluster()
    assert examine(cluster)["cluster", None]["verdict"] == "skipped"
    assert not cluster.dir.exists()
    cluster.up("--device-size", "64M", "--chunk-cpus", min(os.sched_getaffinity(0)))
    resource.prlimit(cluster.daemon("chunk-2")["pid"], resource.RLIMIT_NOFILE, (2000, 2000))
    shim, step = scratch / "clock.so", scratch / "step"
    run("cc", "-shared", "-fPIC", "-o", shim, Path(__file__).with_name("stepped_clock.c"))
    step.write_bytes(struct.pack("q", 3600))

    findings = examine(cluster, env={**cluster.env, "LD_PRELOAD": str(shim),
                                     "ARK_TEST_CLOCK": str(step)})
    assert "3 server threads are pinned to only 1 CPU" in findings["cpu-isolation", None]["summary"]
    assert findings["descriptors", "chunk-2"]["verdict"] == "warning"
    assert "ahead of" in having(findings, "clock-skew")[0]["summary"]

    cluster.kill("etcd")
    assert examine(cluster)["etcd", None]["verdict"] == "failed"
    cluster.kill("manager")
    assert "no manager answers" in examine(cluster)["cluster", None]["summary"]
