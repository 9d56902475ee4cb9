#include "chunk-server/daemon/label.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/copy.h"
#include "base/crc32c.h"

namespace ark {
namespace {

std::uint32_t ChecksumOf(const Label& label) {
  return Crc32c(BytesOf(label).subspan(offsetof(Label, version)));
}

}  // namespace

Buffer Label::Encode() const {
  Label sealed = *this;
  sealed.crc32c = ChecksumOf(sealed);
  Buffer block = Buffer::Zeroed(kBlockBytes);
  CopyBytes(BytesOf(sealed), block.data());
  return block;
}

Result<Label> Label::Decode(Bytes block) {
  const auto label = LoadAs<Label>(block);
  if (label.magic != kMagic) return Error(ErrorCode::kNotFound, "it has no Ark label");
  const Error damaged(ErrorCode::kCorrupt, "its label is damaged");
  if (label.crc32c != ChecksumOf(label)) return damaged;
  if (label.version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("its label has version {}, and this program knows only {}; use a "
                             "newer ark-chunk",
                             label.version, kVersion));
  }
  if (label.threads == 0 || label.threads > kThreadsMax || label.share_bytes % kMiB != 0 ||
      label.share_bytes > UINT64_MAX / 2 / kThreadsMax) {
    return damaged;
  }
  return label;
}

std::string Label::UuidText() const {
  std::string text;
  for (std::size_t i = 0; i < uuid.size(); ++i) {
    text += fmt::format("{}{:02x}", i >= 4 && i <= 10 && i % 2 == 0 ? "-" : "", uuid[i]);
  }
  return text;
}

}  // namespace ark
