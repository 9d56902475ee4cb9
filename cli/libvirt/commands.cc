#include "cli/libvirt/commands.h"

namespace ark {
namespace {

template <LibvirtCommand Which>
Status Run(Invocation& call) {
  return RunLibvirtCommand(Which, call);
}

const CommandFamily kFamily(Section::kImages, [] {
  using enum LibvirtCommand;
  const Parameter domain = Argument("DOMAIN", "The guest's name in libvirt");
  const Parameter connect = Option("--connect", "URI", "libvirt's address, as for virsh");
  const Parameter pool = Option("--pool", "POOL", "Where the new volumes live");
  return std::vector<Command>{
      {"libvirt setup",
       "Install this host's hook, listener and AppArmor rules",
       Run<kSetup>,
       {RepeatedOption("--user", "USER", "Whom QEMU runs as; by default libvirt-qemu"), connect}},
      {"libvirt xml",
       "Print the <disk> element for a volume or point",
       Run<kXml>,
       {Argument("NAME", "VOLUME, or VOLUME@WHEN for a read-only disk"),
        Option("--target", "DEVICE", "Such as vdb, or sda for SCSI").Default("vda"),
        Option("--iothread", "N", "Which of the domain's serves it; 0 for none").Default("1"),
        Flag("--vhost-user", "Through qemu-storage-daemon, for an emulator without the driver")}},
      {"libvirt adopt",
       "Move a stopped guest's disks into Ark",
       Run<kAdopt>,
       {domain, pool, connect}},
      {"libvirt snapshot",
       "Snapshot a guest's disks with its filesystems frozen",
       Run<kSnapshot>,
       {domain, Argument("SNAP", "The snapshot's name"),
        Option("--freeze-timeout", "SECONDS", "Then do without the guest agent").Default("10"),
        Option("--timeout", "SECONDS", "Fail if the stores take longer").Default("30"), connect}},
      {"libvirt snapshots",
       "List a guest's snapshots and their consistency",
       Run<kSnapshots>,
       {domain}},
      {"libvirt revert",
       "Roll a guest back, with its memory if that was saved",
       Run<kRevert>,
       {domain, Argument("SNAP", "A snapshot of Ark's or libvirt's, or any WHEN"),
        Flag("--no-memory", "Boot from the disks instead"), connect}},
      {"libvirt restore",
       "Define and start a copy of a guest as it was",
       Run<kRestore>,
       {Argument("DOMAIN@WHEN", "Such as web@14:03:07 or web@before-upgrade"),
        Argument("NEWDOMAIN", "The copy's name"),
        Flag("--network", "Connect its network, with the original's MAC addresses"),
        Flag("--no-start", "Only define it"), pool,
        Option("--bwlimit", "RATE", "Of each disk's fill, such as 50M"), connect}},
      {"libvirt freeze",
       "Freeze and thaw a guest, and print an instant between",
       Run<kFreeze>,
       {domain, connect}},
      {"libvirt listen",
       "Run the listener, as 'ark up' does after the setup",
       Run<kListen>,
       {connect, Option("--metrics-listen", "HOST:PORT", "Serve Prometheus metrics here"),
        Option("--metrics-target-file", "FILE", "Write that address here, for file_sd_configs"),
        Option("--name", "NAME", "What to call it there and in its log")}},
      {"libvirt hook",
       "What libvirtd runs, with a domain's XML as input",
       Run<kHook>,
       {Argument("OPERATION", "Such as prepare or stopped")}}};
});

}  // namespace
}  // namespace ark
