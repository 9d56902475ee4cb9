#include "client/api/scatter.h"

#include <ark/ark.h>
#include <fmt/core.h>

#include <algorithm>

namespace ark {

Result<std::uint64_t> TransferBytes(std::span<const iovec> pieces) {
  constexpr std::uint64_t kBytesMax = ARK_TRANSFER_BYTES_MAX;
  std::uint64_t bytes = 0;
  for (const iovec& piece : pieces) {
    if (piece.iov_len > kBytesMax - bytes) {
      return Error(ErrorCode::kInvalid,
                   fmt::format("a request carries at most {} MiB; split it", kBytesMax / kMiB));
    }
    bytes += piece.iov_len;
  }
  return bytes;
}

Buffer Gather(std::span<const iovec> pieces, std::uint64_t bytes) {
  Buffer whole = Buffer::Allocate(bytes);
  std::byte* next = whole.data();
  for (const iovec& piece : pieces) {
    next = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, next);
  }
  return whole;
}

MutableBytes ScatterSink::Seek(ByteRange range) {
  const std::span<const iovec> pieces = pieces_.As<iovec>();
  while (range.offset < piece_offset_) {
    ARK_CHECK(piece_ > 0);
    piece_offset_ -= pieces[--piece_].iov_len;
  }
  while (range.offset - piece_offset_ >= pieces[piece_].iov_len) {
    piece_offset_ += pieces[piece_++].iov_len;
    ARK_CHECK(piece_ < pieces.size());
  }
  const std::uint64_t skip = range.offset - piece_offset_;
  return {static_cast<std::byte*>(pieces[piece_].iov_base) + skip,
          std::min(range.length, pieces[piece_].iov_len - skip)};
}

void ScatterSink::OnData(std::uint64_t offset, Bytes bytes) {
  for (std::size_t done = 0; done < bytes.size();) {
    const MutableBytes into = Seek({offset + done, bytes.size() - done});
    std::memcpy(into.data(), bytes.data() + done, into.size());
    done += into.size();
  }
}

void ScatterSink::OnHole(ByteRange range, BlockState /*state*/) {
  for (std::uint64_t done = 0; done < range.length;) {
    const MutableBytes into = Seek({range.offset + done, range.length - done});
    std::memset(into.data(), 0, into.size());
    done += into.size();
  }
}

}  // namespace ark
