// The fields are those of docs/interop/qcow2.txt in QEMU. All are big-endian.

#include "restore/qcow2_truncation.h"

#include <endian.h>
#include <zlib.h>

#include <array>
#include <vector>

#include "base/units.h"
#include "restore/file_io.h"

namespace ark {
namespace {

constexpr std::uint64_t kTableOffsetMask = 0x00ff'ffff'ffff'fe00;
constexpr unsigned kCompressedBit = 62;

struct Header {
  unsigned cluster_bits = 0;
  ByteRange top_table{};
  bool zstd = false;
  bool wide_entries = false;  // Each is followed by a bitmap of subclusters.

  std::uint64_t cluster_bytes() const { return std::uint64_t{1} << cluster_bits; }
};

Result<Header> ReadHeader(int fd, const std::string& path) {
  std::array<std::byte, 80> bytes{};
  ARK_TRY(ReadFully(fd, 0, bytes, path));
  const auto u32 = [&](std::size_t at) {
    return be32toh(LoadAs<std::uint32_t>(Bytes(bytes).subspan(at)));
  };
  const auto u64 = [&](std::size_t at) {
    return be64toh(LoadAs<std::uint64_t>(Bytes(bytes).subspan(at)));
  };
  const std::uint64_t features = u32(4) >= 3 ? u64(72) : 0;
  const Header header{.cluster_bits = u32(20),
                      .top_table = {u64(40), u32(36) * sizeof(std::uint64_t)},
                      .zstd = (features & 8) != 0,
                      .wide_entries = (features & 16) != 0};
  if (header.cluster_bits < 9 || header.cluster_bits > 21) {
    return Error(ErrorCode::kCorrupt, path + " has an impossible cluster size");
  }
  return header;
}

class Checker {
 public:
  Checker(int fd, std::uint64_t file_bytes, const std::string& path, Header header)
      : fd_(fd), file_bytes_(file_bytes), path_(path), header_(header) {}

  Result<bool> EndsEarly() const {
    if (!Holds(header_.top_table)) return true;
    ARK_ASSIGN(const std::vector<std::uint64_t> top, ReadTable(header_.top_table));
    for (const std::uint64_t pointer : top) {
      const ByteRange range{be64toh(pointer) & kTableOffsetMask, header_.cluster_bytes()};
      if (range.offset == 0) continue;
      if (!Holds(range)) return true;
      ARK_ASSIGN(const std::vector<std::uint64_t> table, ReadTable(range));
      for (std::size_t i = 0; i < table.size(); i += header_.wide_entries ? 2 : 1) {
        const std::uint64_t entry = be64toh(table[i]);
        if (((entry >> kCompressedBit) & 1) != 0 && IsCutShort(entry)) return true;
      }
    }
    return false;
  }

 private:
  bool Holds(ByteRange range) const {
    return range.length == 0 ||
           (range.offset <= file_bytes_ && range.length <= file_bytes_ - range.offset);
  }

  Result<std::vector<std::uint64_t>> ReadTable(ByteRange range) const {
    std::vector<std::uint64_t> table(range.length / sizeof(std::uint64_t));
    ARK_TRY(ReadFully(fd_, range.offset, std::as_writable_bytes(std::span(table)), path_));
    return table;
  }

  // The entry gives only the sector in which the cluster ends, and a whole file may end there too.
  bool IsCutShort(std::uint64_t entry) const {
    const unsigned offset_bits = kCompressedBit - (header_.cluster_bits - 8);
    const std::uint64_t offset = entry % (std::uint64_t{1} << offset_bits);
    const std::uint64_t more_sectors =
        (entry % (std::uint64_t{1} << kCompressedBit)) >> offset_bits;
    const std::uint64_t last_sector = RoundDown(offset, kSectorBytes) + more_sectors * kSectorBytes;
    if (last_sector + kSectorBytes <= file_bytes_) return false;
    if (last_sector >= file_bytes_ || offset >= file_bytes_) return true;
    // A zstd block is decoded from its end, where zeros are an error.
    return !header_.zstd && !Inflates(offset);
  }

  bool Inflates(std::uint64_t offset) const {
    std::vector<Bytef> packed(file_bytes_ - offset);
    std::vector<Bytef> cluster(header_.cluster_bytes());
    z_stream stream{.next_in = packed.data(),
                    .avail_in = static_cast<uInt>(packed.size()),
                    .next_out = cluster.data(),
                    .avail_out = static_cast<uInt>(cluster.size())};
    if (!ReadFully(fd_, offset, std::as_writable_bytes(std::span(packed)), path_) ||
        inflateInit2(&stream, -MAX_WBITS) != Z_OK) {
      return false;
    }
    inflate(&stream, Z_FINISH);
    inflateEnd(&stream);
    return stream.avail_out == 0;
  }

  int fd_;
  std::uint64_t file_bytes_;
  const std::string& path_;
  Header header_;
};

}  // namespace

Result<bool> Qcow2EndsEarly(int fd, std::uint64_t file_bytes, const std::string& path) {
  ARK_ASSIGN(const Header header, ReadHeader(fd, path));
  return Checker(fd, file_bytes, path, header).EndsEarly();
}

}  // namespace ark
