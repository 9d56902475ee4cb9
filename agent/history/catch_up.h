#pragma once

#include <cstdint>
#include <string>

#include "agent/history/range_set.h"
#include "agent/history/source.h"
#include "proto/history/batch.h"

namespace ark {

// Covers every change after `since` within `size` bytes: exactly while its writer lives
// and remembers, and otherwise by whole shards.
Task<Result<RangeSet>> FindChanges(Surroundings& surroundings, Stamp since, std::uint64_t size);
// Adds to `dirty` the part of `changes` that lies in the lane.
void AddLaneShare(RangeSet changes, std::uint32_t lane, std::uint32_t lanes, RangeSet& dirty);

// Takes a few MiB from the start of `dirty`, reads them from the disk, and adds them as copies.
Task<Status> CopySome(Source& source, BlockDevice& disk, RangeSet& dirty, Stamp head,
                      BatchBuilder& batch);

// What a store keeps of a catch-up's progress: outside the hull of `dirty`, it is up to date.
std::string EncodeResume(const RangeSet& dirty);
// The whole volume if `resume` is not understood.
ByteRange DecodeResume(std::string_view resume);

}  // namespace ark
