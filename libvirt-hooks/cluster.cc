#include "libvirt-hooks/cluster.h"

#include <fmt/core.h>

#include <algorithm>
#include <tuple>

#include "proto/agent/history_control.h"
#include "proto/control/manager_client.h"
#include "proto/history/cluster_history.h"

namespace ark::virt {
namespace {

// libvirt waits for its hooks, and a paused guest for the listener.
constexpr Duration kStallLimit = 10s;

using Volumes = google::protobuf::RepeatedPtrField<v1::VolumeRecord>;

bool Has(const Names& names, const std::string& name) {
  return std::ranges::count(names, name) > 0;
}

Result<std::string> ChooseGroup(const Volumes& volumes, const std::string& wanted,
                                const Names& disks, const Names& former) {
  Names candidates;
  for (const v1::VolumeRecord& volume : volumes) {
    if (Has(disks, volume.name()) && !volume.group().empty()) candidates.push_back(volume.group());
  }
  std::ranges::stable_partition(candidates, [&](const auto& name) { return name == wanted; });
  candidates.insert(candidates.end(), {wanted, wanted + ".group"});
  for (const std::string& group : candidates) {
    if (std::ranges::none_of(volumes, [&](const v1::VolumeRecord& volume) {
          return volume.name() == group || (volume.group() == group && !Has(disks, volume.name()) &&
                                            !Has(former, volume.name()));
        })) {
      return group;
    }
  }
  return Error(ErrorCode::kExists,
               fmt::format("the names '{0}' and '{0}.group' are taken; group the disks under "
                           "another with 'ark group create'",
                           wanted));
}

Status PinDisk(const std::string& ark_dir, ManagerClient& manager, const std::string& disk,
               const std::string& snapshot, WallTime time, Duration limit) {
  ARK_TRY(SyncVolume(ark_dir, disk, limit));
  ARK_ASSIGN(const ClusterHistory history, LocateHistory(manager, disk));
  if (!history.live) return Error(ErrorCode::kNotFound, fmt::format("volume '{}' is gone", disk));
  return history.client.CreateSnapshot(*history.live, snapshot, time, limit);
}

}  // namespace

Result<std::unique_ptr<OpenDisk>> OpenDisk::Open(const std::string& ark_dir,
                                                 const std::string& name, Mode mode) {
  auto disk = std::make_unique<OpenDisk>();
  const ark_client_options where{.struct_size = sizeof where, .directory = ark_dir.c_str()};
  if (const int result = ark_client_create(&where, &disk->client_); result < 0) {
    return Error::FromErrno(-result, "cannot create an Ark client");
  }
  const ark_open_options how{.struct_size = sizeof how,
                             .flags = mode == Mode::kWrite ? std::uint64_t{ARK_OPEN_ACTIVATE} : 0,
                             .stall_limit_ns = kStallLimit.count()};
  ARK_TRY(
      disk->Check(ark_open(disk->client_, name.c_str(), &how, &disk->volume_, nullptr, nullptr)));
  return disk;
}

OpenDisk::~OpenDisk() {
  if (volume_ != nullptr) ark_close(volume_, nullptr, nullptr);
  ark_client_destroy(client_);
}

Status OpenDisk::Check(int result) const {
  if (result == 0) return {};
  return Error(Error::FromErrno(-result, "").code(), ark_last_error(client_));
}

Result<std::string> OpenDisk::Read(std::uint64_t offset, std::size_t length) {
  std::string bytes(length, '\0');
  const iovec piece{bytes.data(), bytes.size()};
  ARK_TRY(Check(ark_readv(volume_, offset, &piece, 1, nullptr, nullptr)));
  return bytes;
}

Status OpenDisk::Write(std::uint64_t offset, std::string bytes) {
  const iovec piece{bytes.data(), bytes.size()};
  return Check(ark_writev(volume_, offset, &piece, 1, nullptr, nullptr));
}

WallTime OpenDisk::time() const {
  std::int64_t unix_ns = 0;
  ark_point_time(volume_, &unix_ns);
  return WallTime(Duration(unix_ns));
}

Result<WallTime> ResolvePoint(const std::string& ark_dir, const std::string& point) {
  ARK_ASSIGN(const auto disk, OpenDisk::Open(ark_dir, point, OpenDisk::Mode::kRead));
  return disk->time();
}

Status CreateVolume(const std::string& ark_dir, const std::string& name, std::uint64_t size) {
  v1::CreateVolumeRequest request;
  request.set_name(name);
  request.set_size(size);
  ARK_TRY(ManagerClient(ark_dir).Call(manager_rpc::kCreateVolume, request));
  return {};
}

Result<bool> HasWriter(const std::string& ark_dir, const std::string& name) {
  v1::GetVolumeRequest request;
  request.set_name(name);
  ARK_ASSIGN(const v1::VolumeAndMap found,
             ManagerClient(ark_dir).Call(manager_rpc::kGetVolume, request));
  return found.volume().has_holder();
}

Result<std::string> Regroup(const std::string& ark_dir, const std::string& wanted,
                            const Names& disks, const Names& former) {
  ManagerClient manager(ark_dir);
  ARK_ASSIGN(const v1::VolumeList list, manager.Call(manager_rpc::kListVolumes, {}));
  ARK_ASSIGN(std::string group, ChooseGroup(list.volumes(), wanted, disks, former));
  v1::UpdateVolumesRequest request;
  for (const v1::VolumeRecord& volume : list.volumes()) {
    const bool belongs = Has(disks, volume.name());
    if (belongs == (volume.group() == group)) continue;
    v1::VolumeChange& change = *request.add_changes();
    change.set_id(volume.id());
    change.set_group(belongs ? group : "");
  }
  if (!request.changes().empty()) ARK_TRY(manager.Call(manager_rpc::kUpdateVolumes, request));
  return group;
}

Status SyncDisks(const std::string& ark_dir, const Names& disks, Duration limit) {
  for (const std::string& disk : disks) ARK_TRY(SyncVolume(ark_dir, disk, limit));
  return {};
}

bool HasSnapshot(const std::string& ark_dir, const Names& disks, const std::string& snapshot) {
  return std::ranges::any_of(disks, [&](const std::string& disk) {
    return ResolvePoint(ark_dir, disk + "@" + snapshot).has_value();
  });
}

Status PinSnapshot(const std::string& ark_dir, const Names& disks, const std::string& snapshot,
                   WallTime time, Duration limit) {
  ManagerClient manager(ark_dir);
  for (auto disk = disks.begin(); disk != disks.end(); ++disk) {
    Status pinned = PinDisk(ark_dir, manager, *disk, snapshot, time, limit);
    if (pinned) continue;
    for (auto done = disks.begin(); done != disk; ++done) {
      const auto history = LocateHistory(manager, *done);
      if (history && history->client.RemoveSnapshot(*done, snapshot)) continue;
      pinned = Error(pinned.error().code(), fmt::format("{}; 'ark snapshot rm {}@{}' is left to do",
                                                        pinned.error().message(), *done, snapshot));
    }
    return pinned;
  }
  return {};
}

WallTime Present() {
  return std::chrono::floor<std::chrono::microseconds>(SystemClock().WallNow());
}

}  // namespace ark::virt
