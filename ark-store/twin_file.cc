#include "ark-store/twin_file.h"

#include <fmt/core.h>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/units.h"

namespace ark {
namespace {

constexpr std::uint32_t kMagic = 0x4d4b5241;  // "ARKM"
constexpr std::uint32_t kVersion = 1;
constexpr std::size_t kChecksumEnd = 8;
constexpr std::uint64_t kFileBytesMax = 256 * kMiB;

}  // namespace

Result<TwinFile::Copy> TwinFile::Read(int copy) {
  ARK_ASSIGN(const auto file, folder_.Open(NameOf(copy)));
  ARK_ASSIGN(const std::uint64_t size, file->Size());
  std::vector<std::byte> bytes(std::min(size, kFileBytesMax));
  ARK_TRY(file->Read(0, bytes));
  Decoder in(bytes);
  in.Require(in.Get<std::uint32_t>() == kMagic);
  const auto checksum = in.Get<std::uint32_t>();
  const auto version = in.Get<std::uint32_t>();
  Copy whole{.generation = in.Get<std::uint64_t>(), .value = in.GetString()};
  const std::string path = folder_.PathOf(NameOf(copy));
  const Bytes used = Bytes(bytes).first(bytes.size() - in.remaining());
  if (!in.ok() || Crc32c(used.subspan(kChecksumEnd)) != checksum) {
    return Error(ErrorCode::kCorrupt, path + " fails its checksum");
  }
  if (version != kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("{} has format version {}; this program reads version {}", path,
                             version, kVersion));
  }
  return whole;
}

Result<std::string> TwinFile::Load() {
  auto a = Read(0);
  auto b = Read(1);
  if (a.Is(ErrorCode::kUnsupported)) return a.error();
  if (b.Is(ErrorCode::kUnsupported)) return b.error();
  if (!a && !b) {
    // The second file is made only once the first is whole.
    return a.Is(ErrorCode::kCorrupt) || a.Is(ErrorCode::kNotFound) ? b.error() : a.error();
  }
  const bool a_is_newest = a && (!b || a->generation >= b->generation);
  Copy& newest = a_is_newest ? *a : *b;
  generation_ = newest.generation;
  first_ = a_is_newest ? 1 : 0;
  return std::move(newest.value);
}

Status TwinFile::Write(int copy, const std::string& bytes) {
  ARK_ASSIGN(const auto file, folder_.Create(NameOf(copy)));
  ARK_TRY(file->Write(0, AsBytes(bytes)));
  ARK_TRY(file->Truncate(bytes.size()));
  return file->Sync();
}

Status TwinFile::Save(const std::string& value) {
  if (value.size() > kFileBytesMax - kKiB) {
    return Error(ErrorCode::kNoSpace, fmt::format("{} would exceed {} MiB, and be unreadable",
                                                  folder_.PathOf(name_), kFileBytesMax / kMiB));
  }
  Encoder body;
  body.Put(kVersion, ++generation_);
  body.PutString(value);
  Encoder out;
  out.Put(kMagic, Crc32c(body.bytes()));
  out.PutBytes(body.bytes());
  const std::string bytes = out.Take();
  for (int written = 0; written < 2; ++written) {
    ARK_TRY(Write(first_, bytes));
    first_ = 1 - first_;
  }
  return {};
}

int TwinFile::CountBadCopies() {
  int bad = 0;
  for (const int copy : {0, 1}) {
    const auto found = Read(copy);
    if (!found || found->generation != generation_) ++bad;
  }
  return bad;
}

Status TwinFile::Remove() {
  ARK_TRY(folder_.Remove(NameOf(1)));
  return folder_.Remove(NameOf(0));
}

}  // namespace ark
