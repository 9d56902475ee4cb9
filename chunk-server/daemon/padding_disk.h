#pragma once

#include <vector>

#include "base/disk.h"
#include "base/loop.h"
#include "base/units.h"

namespace ark {

// Makes a freshly preallocated file fast without filling it first. Each write to an unwritten
// extent costs the filesystem a journal commit, so the first small write to a chunk is padded with
// zeros to cover all of it, and the writes that follow find it written.
class PaddingDisk final : public Disk {
 public:
  static constexpr std::uint64_t kChunkBytes = 512 * kKiB;

  // `unwritten` lists ranges of `inner` that read as zeros.
  PaddingDisk(Loop& loop, Disk& inner, std::span<const ByteRange> unwritten);

  std::uint64_t size() const override { return inner_.size(); }
  Task<Status> Read(std::uint64_t offset, Buffer into) override {
    return inner_.Read(offset, std::move(into));
  }
  Task<Status> Write(std::uint64_t offset, std::span<const Buffer> parts) override;
  Task<Status> Sync() override { return inner_.Sync(); }

 private:
  // A padded write that is cancelled may land at any time, so its chunks stay kPadding for good.
  enum class Chunk : std::uint8_t { kWritten, kUnwritten, kPadding };

  std::span<Chunk> ChunksOf(ByteRange range);
  Task<Status> WriteFirst(ByteRange range, std::vector<Buffer> parts);

  Disk& inner_;
  std::vector<Chunk> chunks_;  // Any beyond the end are written.
  Buffer zeros_;
  WaitQueue padded_;
};

}  // namespace ark
