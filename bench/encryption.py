"""What encrypting the data path costs: two pools on the same devices, in interleaved runs."""

from dataclasses import asdict

from bench import speed, workloads
from bench.cluster import running_cluster
from bench.report import Report, number, print_table
from bench.settings import Settings
from bench.targets import ArkVolume, Target

PLAIN, ENCRYPTED = "plain", "encrypted"


def run_section(settings: Settings, report: Report) -> None:
    mib = settings.scale.volume_mib
    with running_cluster(settings, "ark-encryption", 3, [], spare_mib=4 * mib) as cluster:
        targets: list[Target] = []
        for name, setting in ((PLAIN, "off"), (ENCRYPTED, "on")):
            cluster.ark("pool", "create", name, "--domain", "device", "--encryption", setting)
            cluster.ark("wait")
            cluster.ark("create", name, f"{mib}M", "--pool", name)
            cluster.ark("policy", "set", name, "--keep", "none", "--yes")
            volume = ArkVolume(cluster, name)
            volume.name = name
            volume.fill()
            targets.append(volume)
        runs = speed.interleave(targets, settings.scale, speed.PHASES)
    report.sections["encryption"] = [asdict(run) for run in runs.runs]

    rows = []
    for workload in workloads.ALL:
        plain, encrypted = (runs.median(name, workload) or 0 for name in (PLAIN, ENCRYPTED))
        rows.append([f"{workload.name}, {workloads.headline(workload)[1]}", number(plain),
                     number(encrypted), number(encrypted / plain),
                     *(number(runs.median(name, workload, "cpu_us_per_io"))
                       for name in (PLAIN, ENCRYPTED))])
    print_table("Encryption: medians",
                ["", "Plain", "Encrypted", "Ratio", "CPU µs per IO, plain", "Encrypted"], rows)
