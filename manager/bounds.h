#pragma once

// What the manager refuses to keep; docs/limits.md states it. All records travel in one message,
// from etcd to a new leader and from there to agents and stores, so a cluster whose records outgrew
// that message could never start again.

#include <cstddef>
#include <cstdint>

#include "base/units.h"
#include "manager/records.h"
#include "proto/cluster_state.h"

namespace ark {

inline constexpr std::size_t kVolumesMax = 65536;
// Older ones are forgotten.
inline constexpr std::size_t kRemovedVolumesMax = 65536;
// Half of a message. The rest is for what cannot be refused, such as attaching and removing.
inline constexpr std::size_t kRecordsBytesMax = 32 * kMiB;

// kNoSpace if nothing may be added.
Status CheckRoom(const Records& records);
// For one more volume. It may forget one that was removed long ago.
Status MakeRoomForVolume(const Records& records, std::int64_t now_ns, Change& change);
Status CheckRecord(const v1::VolumeRecord& volume);
Status CheckHolder(const v1::WriterHolder& holder);

// The leader keeps each member's last one.
Status CheckHeartbeat(const ServerReport& report);
Status CheckHeartbeat(const v1::AgentHeartbeat& heartbeat);
Status CheckHeartbeat(const v1::StoreHeartbeat& heartbeat);

}  // namespace ark
