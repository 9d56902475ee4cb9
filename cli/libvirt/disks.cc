// ark libvirt xml, adopt

#include <fmt/format.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "cli/libvirt/handlers.h"
#include "cli/local/installation.h"
#include "cli/terminal.h"
#include "libvirt-hooks/domain_xml.h"
#include "libvirt-hooks/state.h"

namespace ark::virt {
namespace {

constexpr std::uint64_t kIothreadMax = 4096;

struct Image {
  Element disk;
  std::string path;
  std::string format;
  std::string identity;
  std::string volume;
};

Result<std::string> PathOf(const Connection& connection, const Element& disk) {
  if (disk.Text("@type") != "volume") return disk.Text("source/@file | source/@dev");
  const std::string doing = "cannot find disk " + disk.Text("target/@dev");
  const std::unique_ptr<virStoragePool, decltype(&virStoragePoolFree)> pool(
      virStoragePoolLookupByName(connection.get(), disk.Text("source/@pool").c_str()),
      virStoragePoolFree);
  if (!pool) return LastError(doing);
  const std::unique_ptr<virStorageVol, decltype(&virStorageVolFree)> volume(
      virStorageVolLookupByName(pool.get(), disk.Text("source/@volume").c_str()),
      virStorageVolFree);
  if (!volume) return LastError(doing);
  return Taken(virStorageVolGetPath(volume.get()), doing);
}

// Why a disk must stay where it is; empty if it can move.
std::string_view Obstacle(const Element& disk, const Image& image) {
  if (disk.Text("@device") != "disk") return "it is not a plain disk";
  if (disk.First("shareable | transient")) return "it is shared or transient";
  if (disk.First(".//encryption | source/slices")) return "it is encrypted or a slice";
  if (!image.path.starts_with('/')) return "it is no file or device of this host";
  if (image.format != "raw" && image.format != "qcow2") return "it is neither raw nor qcow2";
  return "";
}

Result<std::vector<Image>> FindImages(const std::string& ark_dir, const Guest& guest,
                                      const NewVolumes& volumes) {
  std::vector<Image> images;
  for (const Element& disk : ForeignDisksOf(guest.definition, ark_dir)) {
    const std::string target = disk.Text("target/@dev");
    Image image{disk, {}, disk.First("driver/@type") ? disk.Text("driver/@type") : "raw"};
    ARK_ASSIGN(image.path, PathOf(guest.connection, disk));
    if (const std::string_view obstacle = Obstacle(disk, image); !obstacle.empty()) {
      Note(fmt::format("Disk {} stays outside Ark: {}.", target, obstacle));
      continue;
    }
    image.identity = IdentityOf(image.path);
    ARK_ASSIGN(image.volume, volumes.Choose(guest.name, target));
    images.push_back(std::move(image));
  }
  return images;
}

Status CheckStopped(const Guest& guest) {
  if (virDomainIsActive(guest.domain.get()) == 0 &&
      virDomainHasManagedSaveImage(guest.domain.get(), 0) == 0) {
    return {};
  }
  return Error(ErrorCode::kBusy,
               fmt::format("domain {} is running or saved; stop it with 'virsh shutdown' first",
                           Quote(guest.name)));
}

// Only virtio-blk takes an iothread in the disk's own element.
unsigned IothreadFor(const Element& domain, const Element& disk) {
  if (disk.Text("target/@bus") != "virtio" || disk.First("driver/@iothread")) return 0;
  if (!domain.First("iothreads[. > 0]")) domain.Child("iothreads").SetText("1");
  const std::string first = domain.Text("iothreadids/iothread/@id");
  return first.empty() ? 1 : static_cast<unsigned>(std::strtoul(first.c_str(), nullptr, 10));
}

}  // namespace

Status PrintDisk(Invocation& call) {
  ARK_ASSIGN(PointName point, call.Point("NAME"));
  ARK_ASSIGN(const std::uint64_t iothread, call.Number("--iothread", 0, kIothreadMax));
  const std::string& target = call.Text("--target");
  const bool virtio = target.starts_with("vd");
  if (target.size() < 3 || (!virtio && !target.starts_with("sd")) ||
      !std::ranges::all_of(target, [](char c) { return c >= 'a' && c <= 'z'; })) {
    return call.WrongUsage(fmt::format("--target {} is neither vdX nor sdX", Quote(target)));
  }
  const bool vhost_user = call.Has("--vhost-user");
  if (vhost_user && (!virtio || call.Has("--iothread"))) {
    return call.WrongUsage("a vhost-user disk is a vdX, and has no iothread");
  }
  if (point.kind == PointName::Kind::kLive) {
    ARK_TRY(HasWriter(call.ark_dir(), point.volume));
  } else {
    ARK_ASSIGN(point.time, ResolvePoint(call.ark_dir(), FormatPoint(point)));
    // The name is resolved again at each start.
    if (point.kind == PointName::Kind::kLatest) point.kind = PointName::Kind::kTime;
  }
  if (vhost_user) {
    const Element disk = Element::New("disk", {{"type", "vhostuser"}, {"device", "disk"}});
    PointAtVhostUser(disk, FormatPoint(point), call.ark_dir());
    disk.Add("target", {{"dev", target}, {"bus", "virtio"}});
    call.Report(Json::Object({{"xml", disk.Dump()}, {"emulator", Json()}}), disk.Dump());
    if (!call.json()) {
      Note(
          "The domain needs <memoryBacking><source type='memfd'/><access "
          "mode='shared'/></memoryBacking>.");
    }
    return {};
  }
  ARK_ASSIGN(const std::string emulator, FindPreload("ark-emulator"));
  const Element disk = Element::New("disk", {{"type", "network"}, {"device", "disk"}});
  PointAtArk(disk, FormatPoint(point), call.ark_dir(),
             virtio ? static_cast<unsigned>(iothread) : 0);
  disk.Add("target", {{"dev", target}, {"bus", virtio ? "virtio" : "scsi"}});
  call.Report(Json::Object({{"xml", disk.Dump()}, {"emulator", emulator}}), disk.Dump());
  if (!call.json()) {
    Note(fmt::format(
        "The domain needs {}<emulator>{}</emulator>; with another emulator, the disk "
        "goes through the slower NBD gateway.",
        virtio && iothread != 0 ? fmt::format("<iothreads>{}</iothreads> and ", iothread) : "",
        emulator));
  }
  return {};
}

Status Adopt(Invocation& call) {
  const std::string& ark_dir = call.ark_dir();
  ARK_ASSIGN(const Guest guest, Guest::Find(call));
  ARK_TRY(CheckStopped(guest));
  ARK_ASSIGN(const std::string emulator, FindPreload("ark-emulator"));
  NewVolumes volumes(call);
  ARK_ASSIGN(const std::vector<Image> images, FindImages(ark_dir, guest, volumes));
  const Element& definition = guest.definition;
  if (images.empty() && GuestDisksOf(definition, ark_dir).empty()) {
    return Error(ErrorCode::kNotFound,
                 fmt::format("domain {} has no raw or qcow2 disk to adopt; see 'virsh domblklist'",
                             Quote(guest.name)));
  }
  const std::string original = definition.Dump();
  CatchInterrupts();
  for (const Image& image : images) {
    const auto imported =
        RunArk(call, {"import", image.path, image.volume, "--format=" + image.format}, {"--pool"});
    if (!imported) return imported.error().While("the domain is unchanged");
    volumes.Add(image.volume);
    PointAtArk(image.disk, image.volume, ark_dir, IothreadFor(definition, image.disk));
  }
  ARK_TRY(CheckStopped(guest));
  ARK_ASSIGN(const Element unchanged, DefinitionOf(guest.domain));
  if (unchanged.Dump() != original || std::ranges::any_of(images, [](const Image& image) {
        return IdentityOf(image.path) != image.identity;
      })) {
    return Error(ErrorCode::kStale, fmt::format("domain {} ran or was edited during the import; "
                                                "keep it stopped, and try again",
                                                Quote(guest.name)));
  }
  const Element program = definition.Child("devices").Child("emulator");
  const std::string old_program = program.Text(".");
  if (old_program == "/usr/bin/kvm" || old_program == "/usr/bin/qemu-system-" ARK_CPU_FAMILY ||
      old_program.ends_with("/ark-emulator")) {
    program.SetText(emulator);
  } else {
    Note(fmt::format("The emulator stays {}, so the disks go through the NBD gateway.",
                     old_program));
  }
  const std::string backup = fmt::format("{}/libvirt/{}.xml", ark_dir, ArkNameOf(guest.name));
  if (!images.empty()) ARK_TRY(ReplaceFile(backup, original + "\n", 0600));
  ARK_TRY(Define(guest.connection, definition));
  volumes.Keep();
  const Result<std::string> group = SaveDefinition(ark_dir, definition);
  if (!group) return group.error().While("the disks are in Ark, but run this again to group them");

  const Names disks = NamesOf(GuestDisksOf(definition, ark_dir));
  std::string text = fmt::format("Adopted {}: its disks are {}, in the group {}.", guest.name,
                                 fmt::join(disks, ", "), *group);
  if (!images.empty())
    text += "\nIts images are untouched. To go back to them: virsh define " + backup;
  call.Report(Json::Object({{"domain", guest.name},
                            {"group", *group},
                            {"volumes", disks},
                            {"old_definition", images.empty() ? Json() : Json(backup)}}),
              text);
  return {};
}

}  // namespace ark::virt
