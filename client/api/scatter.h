#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <span>

#include "client/block_device.h"

namespace ark {

// The bytes in a caller's vector. Refuses more than one request may carry.
Result<std::uint64_t> TransferBytes(std::span<const iovec> pieces);

Buffer Gather(std::span<const iovec> pieces, std::uint64_t bytes);

// Reads into a vector that stands for the bytes from `offset` on. Holes become zeros.
class ScatterSink final : public ReadSink {
 public:
  // Copies the vector, but not the memory that it describes.
  ScatterSink(std::uint64_t offset, std::span<const iovec> pieces)
      : pieces_(Buffer::CopyOf(std::as_bytes(pieces))), piece_offset_(offset) {}
  void OnData(std::uint64_t offset, Bytes bytes) override;
  void OnHole(ByteRange range, BlockState state) override;

 private:
  // The longest contiguous memory at the start of `range`.
  MutableBytes Seek(ByteRange range);

  Buffer pieces_;
  // Where the last delivery ended, which is usually where the next begins.
  std::size_t piece_ = 0;
  std::uint64_t piece_offset_;
};

}  // namespace ark
