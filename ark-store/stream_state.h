#pragma once

// What a history's records add up to: which record may come next, and which moments are points.

#include <string>

#include "ark-store/manifest.pb.h"
#include "proto/history/batch.h"
#include "proto/history/store_api.h"

namespace ark {

// The part of the state that decides whether a record may come next.
struct Cursor {
  StreamPosition position{};
  Stamp gap_stamp{};
};

Cursor CursorOf(const spb::StreamState& state);
// Checks the rules in batch.h. After a failure the cursor is of no use.
Status Advance(Cursor& cursor, const Batch& batch);

// From 1970 to 2160, so that neither a difference of two nor one with a policy's span overflows.
constexpr bool IsKeptTime(std::int64_t nanos) {
  return nanos >= 0 && nanos < 6'000'000'000'000'000'000;
}

// Bounds the runs, gaps and sizes of a state, which a writer can add at will and only expiry takes
// away.
class BreakCount {
 public:
  static constexpr std::size_t kMax = 64 * kKiB;

  explicit BreakCount(const spb::StreamState& state);
  // kNoSpace if the batch might take them past the limit. One that adds none always passes.
  Status Add(const Batch& batch);

 private:
  std::size_t count_;
  WallTime time_;  // No earlier than the end of the last run.
};

// An empty disk at stamp zero.
spb::StreamState NewStreamState(WallTime created, std::uint64_t size);
// Requires that Advance() took the batch. `bytes` is needed only if the batch has a gap record.
void Apply(spb::StreamState& state, const Batch& batch, Bytes bytes);

// Whether the record gives the disk a new stamp at its time.
bool IsChange(RecordKind kind);
bool HasOnlyTicks(const Batch& batch);
bool HasGap(const Batch& batch);
std::uint64_t SizeAt(const spb::StreamState& state, Stamp stamp);

}  // namespace ark
