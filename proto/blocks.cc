#include "proto/blocks.h"

#include <algorithm>

#include "base/crc32c.h"

namespace ark {

Blocks Blocks::OfData(Buffer data) {
  ARK_CHECK(data.size() % kBlockBytes == 0);
  return {ChecksumPieces(0, data.bytes()), std::move(data)};
}

Result<Blocks> Blocks::Parse(Buffer infos, Buffer data, std::size_t count) {
  Blocks blocks{std::move(infos), std::move(data)};
  bool valid = blocks.infos.size() == count * sizeof(BlockInfo);
  std::size_t data_bytes = 0;
  for (const BlockInfo& block : blocks.info()) {
    valid = valid && block.state <= BlockState::kData;
    if (block.state == BlockState::kData) data_bytes += kBlockBytes;
  }
  if (!valid || data_bytes != blocks.data.size()) {
    return Error(ErrorCode::kInvalid, "the block list does not match the data sent with it");
  }
  return blocks;
}

std::size_t Blocks::CountDamaged() const {
  std::size_t damaged = 0;
  ForEach([&](std::size_t, const BlockInfo& block, Bytes bytes) {
    if (IsDamaged(block, bytes)) ++damaged;
  });
  return damaged;
}

bool IsDamaged(const BlockInfo& info, Bytes bytes) {
  return info.state == BlockState::kData && Crc32c(bytes) != info.crc32c;
}

Buffer ChecksumPieces(std::uint64_t offset, Bytes data) {
  if (data.empty()) return {};
  Buffer infos = Buffer::Allocate(BlocksTouched({offset, data.size()}) * sizeof(BlockInfo));
  for (BlockInfo& info : infos.As<BlockInfo>()) {
    const std::size_t length = std::min(data.size(), kBlockBytes - offset % kBlockBytes);
    info = {.crc32c = Crc32c(data.first(length)), .state = BlockState::kData};
    data = data.subspan(length);
    offset += length;
  }
  return infos;
}

}  // namespace ark
