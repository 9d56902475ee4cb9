#include "libvirt-hooks/record.h"

#include <fmt/core.h>
#include <zlib.h>

#include <cstring>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/units.h"

namespace ark::virt {
namespace {

// Several times the largest NVRAM, and less than one write of libark's may carry.
constexpr std::size_t kFieldBytesMax = 32 * kMiB;

struct Header {
  static constexpr std::uint32_t kMagic = 0x444b5241;  // "ARKD"
  static constexpr std::uint16_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint16_t version = kVersion;
  std::uint16_t kind = 0;
  std::int64_t unix_ns = 0;
  std::uint32_t stored_bytes = 0;
  std::uint32_t raw_bytes = 0;
  std::uint32_t reserved_zero = 0;
  std::uint32_t crc32c = 0;  // Of the whole record, with this as zero.
};
static_assert(sizeof(Header) == 32);

std::size_t LengthOf(const Header& header) {
  return (sizeof header + header.stored_bytes + Record::kAlignment - 1) / Record::kAlignment *
         Record::kAlignment;
}

// Stores the header at the start of `bytes`, with the checksum that they call for.
std::uint32_t Seal(Header header, std::string& bytes) {
  header.crc32c = 0;
  std::memcpy(bytes.data(), &header, sizeof header);
  header.crc32c = Crc32c(AsBytes(bytes));
  std::memcpy(bytes.data(), &header, sizeof header);
  return header.crc32c;
}

void AppendText(std::string& raw, const std::string& text) {
  const auto length = static_cast<std::uint32_t>(text.size());
  raw.append(AsText(BytesOf(length))).append(text);
}

std::optional<std::string> TakeText(std::string_view& raw) {
  if (raw.size() < sizeof(std::uint32_t)) return std::nullopt;
  const auto length = LoadAs<std::uint32_t>(AsBytes(raw));
  raw.remove_prefix(sizeof length);
  if (raw.size() < length) return std::nullopt;
  std::string text(raw.substr(0, length));
  raw.remove_prefix(length);
  return text;
}

}  // namespace

Result<Record> Record::Pack(Kind kind, WallTime time, const Fields& fields) {
  std::string raw;
  for (const auto& [key, value] : fields) {
    AppendText(raw, key);
    AppendText(raw, value);
  }
  uLongf stored = compressBound(raw.size());
  std::string bytes(sizeof(Header) + stored, '\0');
  if (raw.size() > kFieldBytesMax ||
      compress(reinterpret_cast<Bytef*>(&bytes[sizeof(Header)]), &stored,
               reinterpret_cast<const Bytef*>(raw.data()), raw.size()) != Z_OK) {
    return Error(ErrorCode::kNoSpace, "the domain's XML, NVRAM and TPM state exceed 32 MiB");
  }
  const Header header{.kind = static_cast<std::uint16_t>(kind),
                      .unix_ns = time.time_since_epoch().count(),
                      .stored_bytes = static_cast<std::uint32_t>(stored),
                      .raw_bytes = static_cast<std::uint32_t>(raw.size())};
  bytes.resize(LengthOf(header));
  Seal(header, bytes);
  return Record{kind, time, std::move(bytes)};
}

Result<std::size_t> Record::Measure(std::string_view first_block) {
  if (first_block.size() < sizeof(Header)) return std::size_t{0};
  const auto header = LoadAs<Header>(AsBytes(first_block));
  if (header.magic != Header::kMagic) return std::size_t{0};
  if (header.version != Header::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("it has version {}, and this ark reads version {}; use a newer ark",
                             header.version, Header::kVersion));
  }
  if (header.stored_bytes > compressBound(kFieldBytesMax)) return std::size_t{0};
  return LengthOf(header);
}

std::optional<Record> Record::Check(std::string bytes) {
  if (bytes.empty() || Measure(bytes).value_or(0) != bytes.size()) return std::nullopt;
  const auto header = LoadAs<Header>(AsBytes(bytes));
  if (Seal(header, bytes) != header.crc32c) return std::nullopt;
  return Record{static_cast<Kind>(header.kind), WallTime(Duration(header.unix_ns)),
                std::move(bytes)};
}

Result<Fields> Record::Unpack() const {
  const Error malformed(ErrorCode::kCorrupt, "a record of the domain's ledger is malformed");
  const auto header = LoadAs<Header>(AsBytes(bytes));
  if (header.raw_bytes > kFieldBytesMax) return malformed;
  std::string raw(header.raw_bytes, '\0');
  uLongf length = raw.size();
  if (uncompress(reinterpret_cast<Bytef*>(raw.data()), &length,
                 reinterpret_cast<const Bytef*>(&bytes[sizeof header]),
                 header.stored_bytes) != Z_OK ||
      length != raw.size()) {
    return malformed;
  }
  Fields fields;
  for (std::string_view rest = raw; !rest.empty();) {
    const auto key = TakeText(rest);
    auto value = TakeText(rest);
    if (!key || !value) return malformed;
    fields[*key] = std::move(*value);
  }
  return fields;
}

}  // namespace ark::virt
