#include "libvirt-hooks/hook.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <thread>
#include <tuple>

#include "base/log.h"
#include "base/text/quantities.h"
#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/grants.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

// A QEMU that has ended stops being the writer within this time.
constexpr Duration kReleaseLimit = 1s;
// And its qemu-storage-daemon, which first seals the history, within this.
constexpr Duration kDaemonReleaseLimit = 10s;

// Only the "migrate" call tells that a start is the far end of a migration, so it leaves this file
// for the later calls. A stale one merely leaves a refusal to QEMU.
std::string IncomingMark(const std::string& ark_dir, const Element& domain) {
  return fmt::format("{}/run/incoming-{}", ark_dir, ArkNameOf(domain.Text("uuid")));
}

Status CheckDisk(const ArkDisk& disk, bool incoming) {
  using Mode = OpenDisk::Mode;
  if (!disk.writable && !disk.vhost_user && !disk.element.First("readonly")) {
    return Error(ErrorCode::kReadOnly,
                 fmt::format("{} is a point in history; add <readonly/>, or make it a volume with "
                             "'ark restore'",
                             Quote(disk.name)));
  }
  ARK_TRY(OpenDisk::Open(disk.ark_dir, disk.name, Mode::kRead));
  if (!disk.writable || incoming) return {};
  ARK_ASSIGN(const bool held, HasWriter(disk.ark_dir, disk.name));
  // The writer on record may be dead, and only asking for its place finds that out.
  if (held) ARK_TRY(OpenDisk::Open(disk.ark_dir, disk.name, Mode::kWrite));
  return {};
}

bool AwaitRelease(const std::string& ark_dir, const Names& disks, Duration limit) {
  const BootTime deadline = SystemClock().Now() + limit;
  for (const std::string& disk : disks) {
    for (;; std::this_thread::sleep_for(20ms)) {
      const Result<bool> held = HasWriter(ark_dir, disk);
      if (!held || (*held && SystemClock().Now() > deadline)) return false;
      if (!*held) break;
    }
  }
  return true;
}

// libvirt hides them from hooks, and a guest must not come back with its display open to all.
void KeepPasswords(const Element& domain, const Ledger& ledger) {
  const std::optional<Element> last = LastDefinition(ledger);
  if (!last) return;
  for (const Element& old : last->All("devices/graphics[@passwd]")) {
    for (const Element& graphics : domain.All("devices/graphics[not(@passwd)]")) {
      if (graphics.Text("@type") != old.Text("@type")) continue;
      graphics.Set("passwd", old.Text("@passwd"));
      if (old.First("@passwdValidTo")) graphics.Set("passwdValidTo", old.Text("@passwdValidTo"));
    }
  }
}

Status Save(const std::string& ark_dir, const Element& domain) {
  ARK_ASSIGN(Ledger ledger, Ledger::Lock(ark_dir, domain.Text("name")));
  KeepPasswords(domain, ledger);
  ARK_ASSIGN(const Fields state, CaptureState(domain));
  ARK_TRY(RecordState(ark_dir, ledger, state, Present()));
  return {};
}

}  // namespace

Status RunHook(const std::string& ark_dir, const std::string& operation, const std::string& xml) {
  ARK_ASSIGN(const Element domain, Element::Parse(xml, "domain"));
  std::vector<ArkDisk> disks = ArkDisksOf(domain);
  std::erase_if(disks, [&](const ArkDisk& disk) { return !SameFolder(disk.ark_dir, ark_dir); });
  if (operation == "start") {
    // A guest without Ark disks starts whatever becomes of Ark, and the listener makes up for it.
    const Status granted = GrantDisks(ark_dir, domain);
    if (!granted && !disks.empty()) {
      return granted.error().While("cannot grant the domain its disks");
    }
  }
  // The grant ends with its process in any case.
  if (operation == "release") std::ignore = WithdrawDisks(ark_dir, domain);
  if (disks.empty()) return {};
  const std::string mark = IncomingMark(ark_dir, domain);
  const bool incoming = access(mark.c_str(), F_OK) == 0;
  const Names own = NamesOf(GuestDisksOf(domain, ark_dir));

  if (operation == "migrate") return ReplaceFile(mark, "", 0600);
  if (operation == "prepare") {
    for (const ArkDisk& disk : disks) {
      if (const Status usable = CheckDisk(disk, incoming); !usable) {
        return usable.error().While(fmt::format("domain {} cannot use its disk {}",
                                                Quote(domain.Text("name")), disk.target));
      }
    }
    return {};
  }
  if (operation != "start" && operation != "stopped" && operation != "release") return {};
  unlink(mark.c_str());
  const Duration limit =
      std::ranges::any_of(disks, &ArkDisk::vhost_user) ? kDaemonReleaseLimit : kReleaseLimit;
  // The NVRAM and TPM of a guest that is arriving, or has left, are not on this host.
  if (own.empty() || incoming || operation == "release" ||
      (operation == "stopped" && !AwaitRelease(ark_dir, own, limit))) {
    return {};
  }
  if (const Status saved = Save(ark_dir, domain); !saved) {
    Log(LogLevel::kWarning, "cannot save the definition of {}: {}", Quote(domain.Text("name")),
        saved.error().message());
  }
  return {};
}

}  // namespace ark::virt
