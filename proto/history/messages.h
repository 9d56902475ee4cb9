#pragma once

// Between store.proto's messages and the plain types. For .cc files only: it includes protobuf.

#include "proto/history/store.pb.h"
#include "proto/history/store_api.h"

namespace ark {

namespace store_rpc {
inline constexpr const char* kOpen = "/ark.v1.Store/Open";
inline constexpr const char* kAppend = "/ark.v1.Store/Append";
inline constexpr const char* kQuery = "/ark.v1.Store/Query";
inline constexpr const char* kKeep = "/ark.v1.Store/Keep";
inline constexpr const char* kVerify = "/ark.v1.Store/Verify";
inline constexpr const char* kDiff = "/ark.v1.Store/Diff";
inline constexpr const char* kFetch = "/ark.v1.Store/Fetch";
}  // namespace store_rpc

inline std::int64_t NanosOf(WallTime time) { return time.time_since_epoch().count(); }
inline WallTime WallTimeOf(std::int64_t nanos) { return WallTime(Duration(nanos)); }

inline Stamp FromMessage(const spb::Stamp& stamp) {
  return {WriterEpoch(stamp.epoch()), stamp.sequence()};
}
inline void Assign(spb::Stamp* to, Stamp stamp) {
  to->set_epoch(stamp.epoch.value);
  to->set_sequence(stamp.sequence);
}

HistoryKey FromMessage(const spb::Key& key);
spb::Key ToMessage(const HistoryKey& key);
VolumeFacts FromMessage(const spb::Facts& facts);
spb::Facts ToMessage(const VolumeFacts& facts);
StreamPosition FromMessage(const spb::Position& position);
spb::Position ToMessage(const StreamPosition& position);

HistoryKey KeyOf(const spb::Facts& facts, std::uint32_t lane);
bool Covers(const spb::Run& run, Stamp stamp);
// Whether `stamp` is a point of the history.
bool Holds(const spb::History& history, Stamp stamp);

}  // namespace ark
