#include "libvirt-hooks/domain_xml.h"

#include <fmt/core.h>
#include <glib.h>

#include <algorithm>
#include <filesystem>

#include "base/crc32c.h"
#include "base/text/names.h"
#include "frontends/vhost-user/paths.h"
#include "proto/cluster_folder.h"

namespace ark::virt {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kExportPrefix = "ark/";
// Leaves room for ".libvirt", a disk's target or a time.
constexpr std::size_t kStemBytesMax = 100;

std::string Tame(const std::string& text) {
  std::string tame = text.substr(0, kStemBytesMax - 10);
  std::ranges::replace_if(tame, [](char c) { return !g_ascii_isalnum(c) && c != '-'; }, '_');
  return fmt::format("{}{}-{:08x}", g_ascii_isalpha(tame[0]) ? "" : "x", tame,
                     Crc32c(std::as_bytes(std::span(text))));
}

void GiveNewIdentity(const Element& domain, const std::string& name) {
  domain.Child("name").SetText(name);
  gchar* uuid = g_uuid_string_random();
  domain.Child("uuid").SetText(uuid);
  g_free(uuid);
  // A new generation id tells the guest that it has gone back in time.
  for (const Element& generation : domain.All("genid")) generation.SetText("");
  domain.Remove("@id | sysinfo/system/entry[@name='uuid'] | seclabel[@type='dynamic']/*");
  if (const auto nvram = domain.First("os/nvram")) {
    const fs::path old = nvram->First("source") ? nvram->Text("source/@file") : nvram->Text(".");
    nvram->Remove("source | @type");
    nvram->SetText(old.empty() ? "" : old.parent_path() / (ArkNameOf(name) + "_VARS.fd"));
  }
}

void GiveOwnEndpoints(const Element& devices, const std::string& name) {
  // A virtual switch gives the port to whoever last showed its id.
  devices.Remove("interface/virtualport/parameters/@interfaceid");
  devices.Remove("interface/target | channel[@type='unix'][target/@type='virtio']/source");
  for (const Element& source : devices.All("*[@type='file']/source[@path] | "
                                           "*[@type='unix']/source[@path][@mode='bind']")) {
    source.Set("path", source.Text("@path") + "." + ArkNameOf(name));
  }
  for (const Element& log : devices.All("*/log[@file]")) {
    log.Set("file", log.Text("@file") + "." + ArkNameOf(name));
  }
  for (const Element& graphics : devices.All("graphics[@port]")) {
    graphics.Remove("@port | @tlsPort | @websocket");
    graphics.Set("autoport", "yes");
  }
  devices.Remove("graphics/@socket | graphics/listen/@socket");
}

}  // namespace

std::optional<ArkDisk> AsArkDisk(const Element& disk) {
  if (const fs::path path = disk.Text("self::*[@type='vhostuser']/source/@path");
      path.parent_path().filename() == vhost::kFolderName &&
      path.extension() == vhost::kSocketSuffix) {
    const std::string name = path.stem();
    return ArkDisk{disk,
                   disk.Text("target/@dev"),
                   name,
                   path.parent_path().parent_path(),
                   name.find('@') == std::string::npos,
                   true};
  }
  const std::string name = disk.Text("source[@protocol='nbd']/@name");
  const fs::path socket = disk.Text("source/host[@transport='unix']/@socket");
  if (!name.starts_with(kExportPrefix) || socket.filename() != kNbdSocketName) return std::nullopt;
  return ArkDisk{disk, disk.Text("target/@dev"), name.substr(kExportPrefix.size()),
                 socket.parent_path(),
                 !disk.First("readonly") && name.find('@') == std::string::npos};
}

std::vector<ArkDisk> ArkDisksOf(const Element& domain) {
  std::vector<ArkDisk> disks;
  for (const Element& element : domain.All("devices/disk")) {
    if (auto disk = AsArkDisk(element)) disks.push_back(std::move(*disk));
  }
  return disks;
}

std::vector<ArkDisk> GuestDisksOf(const Element& domain, const std::string& ark_dir) {
  std::vector<ArkDisk> disks = ArkDisksOf(domain);
  std::erase_if(disks, [&](const ArkDisk& disk) {
    return !disk.writable || !SameFolder(disk.ark_dir, ark_dir);
  });
  return disks;
}

std::vector<std::string> NamesOf(const std::vector<ArkDisk>& disks) {
  std::vector<std::string> names(disks.size());
  std::ranges::transform(disks, names.begin(), &ArkDisk::name);
  return names;
}

std::vector<Element> ForeignDisksOf(const Element& domain, const std::string& ark_dir) {
  std::vector<Element> disks = domain.All("devices/disk[source][not(readonly)]");
  std::erase_if(disks, [&](const Element& element) {
    const auto disk = AsArkDisk(element);
    return disk && SameFolder(disk->ark_dir, ark_dir);
  });
  return disks;
}

bool SameFolder(const std::string& one, const std::string& other) {
  std::error_code ignored;
  return one == other || fs::equivalent(one, other, ignored);
}

void PointAtArk(const Element& disk, const std::string& name, const std::string& ark_dir,
                unsigned iothread) {
  disk.Remove(
      "source | backingStore | @snapshot | driver/@io | driver/@copy_on_read | "
      "driver/metadata_cache");
  disk.Set("type", "network");
  const Element driver = disk.Child("driver");
  driver.Set("name", "qemu");
  driver.Set("type", "raw");
  // libvirt calls a migration unsafe with any other mode.
  driver.Set("cache", "none");
  driver.Set("discard", "unmap");
  // A full pool, a restarted gateway or a lost writer's role pause the guest, which can be undone.
  // An error in its filesystem cannot.
  driver.Set("error_policy", "stop");
  driver.Set("rerror_policy", "stop");
  if (iothread != 0) driver.Set("iothread", std::to_string(iothread));
  disk.Add("source", {{"protocol", "nbd"}})
      .Add("host", {{"transport", "unix"}, {"socket", fs::path(ark_dir) / kNbdSocketName}});
  RenameSource(disk, name);
  if (name.find('@') != std::string::npos) disk.Child("readonly");
}

void PointAtVhostUser(const Element& disk, const std::string& name, const std::string& ark_dir) {
  disk.Set("type", "vhostuser");
  disk.Add("driver", {{"name", "qemu"}, {"type", "raw"}});
  disk.Add("source", {{"type", "unix"}, {"path", vhost::SocketPath(ark_dir, name)}})
      .Add("reconnect", {{"enabled", "yes"}, {"timeout", "1"}});
}

void RenameSource(const Element& disk, const std::string& name) {
  if (const std::optional<ArkDisk> old = AsArkDisk(disk); old && old->vhost_user) {
    disk.Child("source").Set("path", vhost::SocketPath(old->ark_dir, name));
  } else {
    disk.Child("source").Set("name", std::string(kExportPrefix) + name);
  }
}

std::vector<std::string> MakeSeparate(const Element& domain, const std::string& name,
                                      const std::string& ark_dir, bool connected) {
  GiveNewIdentity(domain, name);
  std::vector<std::string> left_out;
  for (const Element& disk : ForeignDisksOf(domain, ark_dir)) {
    left_out.push_back("disk " + disk.Text("target/@dev") + ", which is not in Ark");
    disk.Remove(".");
  }
  const Element devices = domain.Child("devices");
  for (const auto& [path, what] :
       {std::pair("hostdev | interface[@type='hostdev'] | tpm[backend/@type='passthrough'] | "
                  "input[@type='passthrough' or @type='evdev'] | *[@type='dev' or @type='pipe']",
                  "a device of the host"),
        std::pair("filesystem[not(readonly)] | shmem | memory[source/path]",
                  "storage that is shared with the host"),
        std::pair("*[@type='tcp'][source/@mode='bind']", "a device that listens on a fixed port"),
        std::pair("*[@type='tcp' or @type='unix'][source/@mode='connect'] | lease",
                  "a connection or lease of the original's")}) {
    left_out.insert(left_out.end(), devices.All(path).size(), what);
    devices.Remove(path);
  }
  for (const Element& socket : devices.All("vsock/cid")) {
    socket.Remove("@address");
    socket.Set("auto", "yes");
  }
  GiveOwnEndpoints(devices, name);
  if (connected) return left_out;
  // Even with its link down, such a one takes the original's socket, device or address on the host.
  for (const Element& interface : devices.All("interface[not(@type='network' or @type='bridge' or "
                                              "@type='user' or @type='ethernet')]")) {
    left_out.push_back(fmt::format("the host's end of interface {}, which is now of type 'user'",
                                   interface.Text("mac/@address")));
    interface.Remove("@* | *[not(self::mac or self::model or self::address or self::boot)]");
    interface.Set("type", "user");
  }
  for (const Element& interface : devices.All("interface")) {
    interface.Child("link").Set("state", "down");
  }
  return left_out;
}

std::string ArkNameOf(const std::string& text) {
  return CheckName(text) && text.size() <= kStemBytesMax ? text : Tame(text);
}

std::string SnapshotNameOf(const std::string& text) {
  return CheckSnapshotName(text) && text.size() <= kStemBytesMax ? text : Tame(text);
}

}  // namespace ark::virt
