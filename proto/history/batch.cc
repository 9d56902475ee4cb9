#include "proto/history/batch.h"

#include <fmt/core.h>
#include <zstd.h>

#include <algorithm>
#include <array>
#include <memory>

#include "base/codec.h"
#include "base/copy.h"
#include "base/crc32c.h"

namespace ark {
namespace {

// Small records lie scattered over the disk, and reading one unpacks its whole piece.
constexpr std::size_t kSharedPieceBytes = 16 * kKiB;
constexpr std::size_t kRecordBytes = 48;
constexpr int kCompressionLevel = 1;
// A payload that outgrows the first gets the second at once, instead of being copied at each
// doubling.
constexpr std::size_t kSmallPayloadBytes = 128 * kKiB;
constexpr std::size_t kLargePayloadBytes = 3 * kMiB;

ZSTD_CCtx* Compressor() {
  thread_local const std::unique_ptr<ZSTD_CCtx, decltype(&ZSTD_freeCCtx)> context(ZSTD_createCCtx(),
                                                                                  &ZSTD_freeCCtx);
  return context.get();
}

ZSTD_DCtx* Decompressor() {
  thread_local const std::unique_ptr<ZSTD_DCtx, decltype(&ZSTD_freeDCtx)> context(ZSTD_createDCtx(),
                                                                                  &ZSTD_freeDCtx);
  return context.get();
}

// Tells encrypted or compressed data from a sample, at a tenth of what trying to compress it costs:
// its bytes are evenly spread, and no two sectors begin alike. It depends on the bytes alone,
// because mending must pack a piece exactly as it was.
bool LooksRandom(Bytes raw) {
  constexpr std::size_t kSectorsMin = 16;
  constexpr std::size_t kSampleBytes = 16;
  const std::size_t sectors = raw.size() / kSectorBytes;
  if (sectors < kSectorsMin) return false;
  std::array<std::uint32_t, 256> counts{};
  std::array<std::uint64_t, 256> openings{};
  std::size_t equal_pairs = 0;
  for (std::size_t index = 0; index < sectors; ++index) {
    const Bytes sector = raw.subspan(index * kSectorBytes, kSectorBytes);
    const auto opening = LoadAs<std::uint64_t>(sector);
    if (std::exchange(openings[opening % openings.size()], opening) == opening) return false;
    const std::size_t at = index * 13 * kSampleBytes % kSectorBytes;
    for (const std::byte byte : sector.subspan(at, kSampleBytes)) {
      equal_pairs += counts[std::to_integer<std::size_t>(byte)]++;
    }
  }
  // Bytes uneven enough to shrink by a sixteenth are equal 1.4 times as often as by chance.
  const std::size_t samples = sectors * kSampleBytes;
  const std::size_t by_chance = samples * (samples - 1) / 2 / counts.size();
  return equal_pairs < by_chance + by_chance / 4;
}

std::uint32_t ChecksumOf(const BatchHeader& header) {
  return Crc32c(BytesOf(header).subspan(offsetof(BatchHeader, version)));
}

Error Malformed(std::string_view what) {
  return {ErrorCode::kInvalid, fmt::format("the batch is malformed: {}", what)};
}

bool IsWellFormed(const Record& record) {
  const bool inside = (record.offset | record.length) % kSectorBytes == 0 &&
                      record.length <= kVolumeBytesMax &&
                      record.offset <= kVolumeBytesMax - record.length;
  const bool sized = record.length % kSectorBytes == 0 && record.length <= kVolumeBytesMax;
  switch (record.kind) {
    case RecordKind::kWrite:
    case RecordKind::kCopy:
      return inside && record.length > 0 && record.data_bytes == record.length;
    case RecordKind::kZero:
    case RecordKind::kCopyZero:
      return inside && record.data_bytes == 0;
    case RecordKind::kResize:
    case RecordKind::kBegin:
      return sized && record.data_bytes == 0;
    case RecordKind::kGap:
      return sized && record.data_bytes <= kGapReasonBytesMax;
    case RecordKind::kSkip:
    case RecordKind::kSeal:
    case RecordKind::kTick:
    case RecordKind::kMark:
    case RecordKind::kClockStep:
    case RecordKind::kValid:
      return record.data_bytes == 0;
  }
  return false;
}

void PutRecord(Encoder& out, const Record& record) {
  out.Put(static_cast<std::uint32_t>(record.kind), record.data_bytes, record.stamp,
          std::int64_t{record.time.time_since_epoch().count()}, record.offset, record.length);
}

Record GetRecord(Decoder& in) {
  Record record;
  const auto kind = in.Get<std::uint32_t>();
  record.kind = static_cast<RecordKind>(kind);
  record.data_bytes = in.Get<std::uint32_t>();
  record.stamp = in.Get<Stamp>();
  record.time = WallTime(Duration(in.Get<std::int64_t>()));
  record.offset = in.Get<std::uint64_t>();
  record.length = in.Get<std::uint64_t>();
  in.Require(kind <= UINT8_MAX && IsWellFormed(record));
  return record;
}

}  // namespace

Piece PackPiece(Bytes raw, std::string& out) {
  const std::size_t start = out.size();
  if (LooksRandom(raw)) {
    out.append(AsText(raw));
    const auto bytes = static_cast<std::uint32_t>(raw.size());
    return {bytes, bytes, Crc32c(raw)};
  }
  out.resize(start + ZSTD_compressBound(raw.size()));
  std::size_t stored = ZSTD_compressCCtx(Compressor(), &out[start], out.size() - start, raw.data(),
                                         raw.size(), kCompressionLevel);
  if (ZSTD_isError(stored) != 0 || stored >= raw.size() - raw.size() / 16) {
    stored = raw.size();
    out.replace(start, stored, AsText(raw));
  }
  out.resize(start + stored);
  return {static_cast<std::uint32_t>(stored), static_cast<std::uint32_t>(raw.size()),
          Crc32c(AsBytes(out).subspan(start))};
}

Status UnpackPiece(const Piece& piece, Bytes stored, MutableBytes raw) {
  if (stored.size() != piece.stored_bytes || Crc32c(stored) != piece.crc32c) {
    return Error(ErrorCode::kCorrupt, "stored bytes fail their checksum");
  }
  if (piece.stored_bytes == piece.raw_bytes) {
    if (raw.data() != stored.data()) CopyBytes(stored, raw.data());
  } else if (ZSTD_decompressDCtx(Decompressor(), raw.data(), raw.size(), stored.data(),
                                 stored.size()) != raw.size()) {
    return Error(ErrorCode::kCorrupt, "stored bytes do not decompress");
  }
  return {};
}

void BatchBuilder::Add(Record record, Bytes data) {
  if (record.kind == RecordKind::kGap) data = data.first(std::min(data.size(), kGapReasonBytesMax));
  ARK_CHECK(!full() && data.size() <= kRecordDataBytesMax);
  record.data_bytes = static_cast<std::uint32_t>(data.size());
  if (record.kind == RecordKind::kWrite || record.kind == RecordKind::kCopy) {
    record.length = data.size();
  }
  records_.push_back(record);
  data_bytes_ += data.size();
  if (data_bytes_ > kSmallPayloadBytes) payload_.reserve(kLargePayloadBytes);
  // A reason has a piece of its own, so that all others hold whole sectors of the disk alone.
  if (data.size() < kSharedPieceBytes && record.kind != RecordKind::kGap) {
    open_piece_.append(AsText(data));
    if (open_piece_.size() >= kSharedPieceBytes) ClosePiece();
    return;
  }
  ClosePiece();
  while (!data.empty()) {
    const std::size_t length = std::min(data.size(), kPieceBytesMax);
    pieces_.push_back(PackPiece(data.first(length), payload_));
    data = data.subspan(length);
  }
}

void BatchBuilder::ClosePiece() {
  if (open_piece_.empty()) return;
  pieces_.push_back(PackPiece(AsBytes(open_piece_), payload_));
  open_piece_.clear();
}

std::string BatchBuilder::Finish() {
  ARK_CHECK(resume_.size() <= kResumeBytesMax);
  ClosePiece();
  Encoder table;
  for (const Record& record : records_) PutRecord(table, record);
  for (const Piece& piece : pieces_) table.Put(piece);
  table.PutBytes(AsBytes(resume_));

  std::string batch(sizeof(BatchHeader), '\0');
  BatchHeader header{.resume_bytes = static_cast<std::uint16_t>(resume_.size()),
                     .records = static_cast<std::uint32_t>(records_.size()),
                     .pieces = static_cast<std::uint32_t>(pieces_.size()),
                     .payload_bytes = static_cast<std::uint32_t>(payload_.size()),
                     .table = PackPiece(table.bytes(), batch)};
  header.crc32c = ChecksumOf(header);
  batch.replace(0, sizeof(header), AsText(BytesOf(header)));
  batch.reserve(batch.size() + payload_.size());
  batch.append(payload_);
  *this = {};
  return batch;
}

Result<BatchHeader> ParseBatchHeader(Bytes bytes) {
  if (bytes.size() < sizeof(BatchHeader)) {
    return Error(ErrorCode::kCorrupt, "the batch is cut short");
  }
  const auto header = LoadAs<BatchHeader>(bytes);
  if (header.magic != BatchHeader::kMagic || header.crc32c != ChecksumOf(header)) {
    return Error(ErrorCode::kCorrupt, "the batch's header fails its checksum");
  }
  if (header.version != BatchHeader::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("batch version {} is unknown; this program reads version {}",
                             header.version, BatchHeader::kVersion));
  }
  if (header.records > kBatchRecordsMax || header.pieces > 2 * kBatchRecordsMax ||
      header.resume_bytes > kResumeBytesMax || header.payload_bytes > kBatchDataBytesMax ||
      header.table.stored_bytes > header.table.raw_bytes ||
      header.table.raw_bytes !=
          header.records * kRecordBytes + header.pieces * sizeof(Piece) + header.resume_bytes) {
    return Malformed("its sizes are out of bounds");
  }
  return header;
}

Result<Batch> ParseBatch(Bytes bytes) {
  Batch batch;
  ARK_ASSIGN(batch.header, ParseBatchHeader(bytes));
  const BatchHeader& header = batch.header;
  if (bytes.size() < header.payload_position()) {
    return Error(ErrorCode::kCorrupt, "the batch is cut short");
  }
  std::vector<std::byte> table(header.table.raw_bytes);
  ARK_TRY(
      UnpackPiece(header.table, bytes.subspan(sizeof(header), header.table.stored_bytes), table));

  Decoder in(table);
  std::uint64_t data_bytes = 0;
  batch.records.reserve(header.records);
  for (std::uint32_t i = 0; i < header.records; ++i) {
    data_bytes += batch.records.emplace_back(GetRecord(in)).data_bytes;
    if (!in.ok()) return Malformed(fmt::format("record {} has a bad kind, range or size", i));
  }
  std::uint64_t raw_bytes = 0;
  std::uint64_t stored_bytes = 0;
  for (std::uint32_t i = 0; i < header.pieces; ++i) {
    const Piece& piece = batch.pieces.emplace_back(in.Get<Piece>());
    in.Require(piece.stored_bytes > 0 && piece.stored_bytes <= piece.raw_bytes &&
               piece.raw_bytes <= kPieceBytesMax);
    raw_bytes += piece.raw_bytes;
    stored_bytes += piece.stored_bytes;
  }
  batch.resume = AsText(in.GetBytes(header.resume_bytes));
  if (!in.ok() || raw_bytes != data_bytes || stored_bytes != header.payload_bytes ||
      raw_bytes > kBatchDataBytesMax) {
    return Malformed("its pieces do not add up to its records");
  }
  return batch;
}

Status CheckPayload(const Batch& batch, Bytes bytes) {
  if (bytes.size() < batch.header.batch_bytes()) {
    return Error(ErrorCode::kCorrupt, "the batch is cut short");
  }
  Bytes rest = bytes.subspan(batch.header.payload_position());
  for (const Piece& piece : batch.pieces) {
    if (Crc32c(rest.first(piece.stored_bytes)) != piece.crc32c) {
      return Error(ErrorCode::kCorrupt, "the batch's data fails its checksum");
    }
    rest = rest.subspan(piece.stored_bytes);
  }
  return {};
}

Result<std::string> RecordData(const Batch& batch, Bytes bytes, std::size_t index) {
  if (bytes.size() < batch.header.batch_bytes()) {
    return Error(ErrorCode::kCorrupt, "the batch is cut short");
  }
  std::size_t skip = 0;
  for (std::size_t i = 0; i < index; ++i) skip += batch.records[i].data_bytes;
  const std::size_t wanted = batch.records[index].data_bytes;
  std::string data;
  std::size_t position = batch.header.payload_position();
  for (const Piece& piece : batch.pieces) {
    if (data.size() == wanted) break;
    if (skip < piece.raw_bytes) {
      std::vector<std::byte> raw(piece.raw_bytes);
      ARK_TRY(UnpackPiece(piece, bytes.subspan(position, piece.stored_bytes), raw));
      data.append(AsText(raw).substr(skip, wanted - data.size()));
    }
    skip -= std::min<std::size_t>(skip, piece.raw_bytes);
    position += piece.stored_bytes;
  }
  return data;
}

}  // namespace ark
