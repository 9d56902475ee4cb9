#include "libvirt-hooks/grants.h"

#include <array>

#include "libvirt-hooks/domain_xml.h"
#include "proto/agent/grants.h"

namespace ark::virt {
namespace {

// libvirt escapes the name in this file's as it would in XML.
std::string PidFileOf(std::string_view name) {
  constexpr std::string_view kSpecial = "&<>\"'";
  constexpr std::array kEscaped{"&amp;", "&lt;", "&gt;", "&quot;", "&apos;"};
  std::string path = "/run/libvirt/qemu/";
  for (const char letter : name) {
    if (const std::size_t at = kSpecial.find(letter); at != std::string_view::npos) {
      path += kEscaped.at(at);
    } else {
      path += letter;
    }
  }
  return path + ".pid";
}

Grant HolderOf(const Element& domain) {
  const std::string name = domain.Text("name");
  return {.kind = Grant::Kind::kDomain, .domain = name, .pid_file = PidFileOf(name)};
}

}  // namespace

Status GrantDisks(const std::string& ark_dir, const Element& domain) {
  using Mode = GrantedDisk::Mode;
  Grant grant = HolderOf(domain);
  // A mirror is the target of a block copy, or of a commit.
  for (const auto& [path, mode] : {std::pair("devices/disk | devices/disk/mirror", Mode::kWrite),
                                   std::pair("devices/disk//backingStore", Mode::kBacking)}) {
    for (const Element& element : domain.All(path)) {
      const std::optional<ArkDisk> disk = AsArkDisk(element);
      if (!disk || !SameFolder(disk->ark_dir, ark_dir)) continue;
      const bool writable = disk->writable && !element.First("transient");
      grant.disks.push_back({disk->name, writable ? mode : Mode::kRead});
    }
  }
  return ChangeGrant(ark_dir, GrantChange::kReplace, grant);
}

Status WithdrawDisks(const std::string& ark_dir, const Element& domain) {
  return ChangeGrant(ark_dir, GrantChange::kRemove, HolderOf(domain));
}

}  // namespace ark::virt
