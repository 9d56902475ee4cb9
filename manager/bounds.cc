#include "manager/bounds.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/text/quantities.h"
#include "proto/history/point.h"

namespace ark {
namespace {

// By then every store and agent that is running has learnt of the removal.
constexpr Duration kRemovalKept = std::chrono::hours(24);
constexpr std::size_t kVolumeRecordBytesMax = 4 * kKiB;
constexpr std::size_t kHolderBytesMax = 512;
// Leaves room for every writer that there will ever be.
constexpr std::uint64_t kFirstEpochMax = std::uint64_t{1} << 62;
constexpr std::size_t kReportItemsMax = 256 * kKiB;
constexpr std::size_t kFailureTextBytesMax = 16 * kKiB;
constexpr std::size_t kAgentHeartbeatBytesMax = 4 * kMiB;
constexpr std::size_t kStoreHeartbeatBytesMax = 256 * kKiB;

Status CheckBytes(std::string_view what, std::size_t bytes, std::size_t most) {
  if (bytes <= most) return {};
  return Error(ErrorCode::kInvalid,
               fmt::format("{} has {} bytes, and the limit is {}", what, bytes, FormatSize(most)));
}

}  // namespace

Status CheckRoom(const Records& records) {
  if (records.stored_bytes() < kRecordsBytesMax) return {};
  return Error(ErrorCode::kNoSpace,
               fmt::format("the cluster's records have reached their limit of {}; those of removed "
                           "volumes make room a day after the removal",
                           FormatSize(kRecordsBytesMax)));
}

Status MakeRoomForVolume(const Records& records, std::int64_t now_ns, Change& change) {
  const std::uint64_t added =
      change.head().next_volume_serial() - records.head.next_volume_serial();
  if (records.volume_ids.size() + added >= kVolumesMax) {
    return Error(ErrorCode::kNoSpace,
                 fmt::format("a cluster has at most {} volumes; remove some", kVolumesMax));
  }
  Status room = CheckRoom(records);
  if (records.volumes.size() - records.volume_ids.size() >= kRemovedVolumesMax) {
    room = Error(ErrorCode::kNoSpace,
                 fmt::format("{} volumes were removed within a day, which is the limit; wait",
                             kRemovedVolumesMax));
  }
  if (room) return {};
  // The volumes that this change has added already have taken the places of the first ones.
  std::vector<std::pair<std::int64_t, std::uint64_t>> old;
  for (const auto& [id, volume] : records.volumes) {
    if (volume.removed_ns() != 0 && volume.removed_ns() < now_ns - kRemovalKept.count()) {
      old.emplace_back(volume.removed_ns(), id);
    }
  }
  if (old.size() <= added) return room;
  const auto next = old.begin() + static_cast<std::ptrdiff_t>(added);
  std::ranges::nth_element(old, next);
  change.EraseVolume(next->second);
  return {};
}

Status CheckRecord(const v1::VolumeRecord& volume) {
  if (std::cmp_greater(volume.lanes_size(), kLanesMax) ||
      volume.parent().first_epoch() > kFirstEpochMax || volume.parent().size() > kVolumeBytesMax) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("volume '{}' would have over {} lanes, or an impossible parent",
                             volume.name(), kLanesMax));
  }
  return CheckBytes("the volume's record", volume.ByteSizeLong(), kVolumeRecordBytesMax);
}

Status CheckHolder(const v1::WriterHolder& holder) {
  if (holder.agent().empty()) return Error(ErrorCode::kInvalid, "a writer must name its agent");
  return CheckBytes("the writer's description", holder.ByteSizeLong(), kHolderBytesMax);
}

Status CheckHeartbeat(const ServerReport& report) {
  std::size_t items = report.unreachable.size() + report.losses.size();
  for (const GroupReport& group : report.groups) {
    items += 1 + group.caught_up.size() + group.scrub_lost_volumes.size();
  }
  if (items > kReportItemsMax) {
    return Error(ErrorCode::kInvalid,
                 fmt::format("a server's heartbeat lists {} items, and the limit is {}", items,
                             kReportItemsMax));
  }
  return CheckBytes("a server's failure", report.failure.size(), kFailureTextBytesMax);
}

Status CheckHeartbeat(const v1::AgentHeartbeat& heartbeat) {
  return CheckBytes("an agent's heartbeat", heartbeat.ByteSizeLong(), kAgentHeartbeatBytesMax);
}

Status CheckHeartbeat(const v1::StoreHeartbeat& heartbeat) {
  return CheckBytes("a store's heartbeat", heartbeat.ByteSizeLong(), kStoreHeartbeatBytesMax);
}

}  // namespace ark
