#pragma once

// What both copy-on-read and the fill need from the point that a volume was restored from.

#include <vector>

#include "client/block_device.h"

namespace ark {

// The whole blocks of `range`, none absent. Whatever lies at or beyond `limit` is zero, and so is
// a block of zeros.
Task<Result<Blocks>> ReadAsBlocks(BlockDevice& device, ByteRange range, std::uint64_t limit);

// Turns absent blocks and blocks of zeros into zero blocks, in place.
Blocks WithExplicitZeros(Blocks blocks);

// Ascending, disjoint parts of `range` that cover the device's data there. Holes between data in
// one MiB are covered too, which bounds the list.
Task<Result<std::vector<ByteRange>>> FindDataIn(BlockDevice& device, ByteRange range);

// Sorts, and joins ranges that overlap or touch.
void Coalesce(std::vector<ByteRange>& ranges);

// Empty if they do not overlap.
ByteRange Overlap(ByteRange a, ByteRange b);

}  // namespace ark
