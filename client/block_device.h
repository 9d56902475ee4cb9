#pragma once

#include <cstdint>
#include <vector>

#include "base/buffer.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/task.h"
#include "base/units.h"
#include "proto/blocks.h"

namespace ark {

// Receives every byte of a successful read exactly once, verified, in any order.
class ReadSink {
 public:
  virtual void OnData(std::uint64_t offset, Bytes bytes) = 0;
  // `state` is kZero or kAbsent.
  virtual void OnHole(ByteRange range, BlockState state) = 0;

 protected:
  ~ReadSink() = default;
};

// Reads into memory that stands for the bytes from `offset` on. Holes become zeros.
class MemorySink final : public ReadSink {
 public:
  MemorySink(std::uint64_t offset, MutableBytes into) : offset_(offset), into_(into) {}
  void OnData(std::uint64_t offset, Bytes bytes) override;
  void OnHole(ByteRange range, BlockState state) override;

 private:
  std::uint64_t offset_;
  MutableBytes into_;
};

struct Extent {
  ByteRange range;
  BlockState state;
  friend bool operator==(const Extent&, const Extent&) = default;
};

// Adds to an ascending list, merging with the last extent where that is possible.
void AppendExtent(std::vector<Extent>& extents, Extent extent);

// Verifies the blocks that `range` touches, and then gives the sink the bytes inside it.
Status DeliverBlocks(const Blocks& blocks, ByteRange range, ReadSink& sink);

// The one interface inside libark: backends implement it and layers wrap it.
//
// Ranges are non-empty multiples of 512 inside the device; the caller checks. A change is durable
// when its task succeeds, and overlapping changes take effect in the order of the calls. A failed
// change may have been applied in part, but no part of it is applied after a later one. The device
// outlives its tasks.
class BlockDevice {
 public:
  virtual ~BlockDevice() = default;

  virtual std::uint64_t size() const = 0;
  virtual Task<Status> Read(ByteRange range, ReadSink& sink) = 0;
  virtual Task<Status> Write(std::uint64_t offset, Buffer data, Stamp stamp) = 0;
  // Also frees the space.
  virtual Task<Status> Zero(ByteRange range, Stamp stamp) = 0;
  // Stores those of the blocks that are absent here. It changes no stamp, and needs no writer.
  virtual Task<Status> WriteIfAbsent(std::uint64_t offset, Blocks blocks) = 0;
  // Shrinking zeroes what is cut off, so growing always shows zeros. Recording the new size in the
  // control plane is the caller's job.
  virtual Task<Status> Resize(std::uint64_t size, Stamp stamp) = 0;

  // Ascending extents without gaps from the start of `range`: at least one, and perhaps not all.
  virtual Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) = 0;
  // Ascending ranges that cover every change with a stamp above `since`, clipped to the size.
  virtual Task<Result<std::vector<ByteRange>>> ChangedSince(Stamp since) = 0;
  // Of one replica.
  virtual Task<Result<std::uint64_t>> AllocatedBytes() = 0;
};

}  // namespace ark
