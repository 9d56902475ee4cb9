#pragma once

// The unit in which history travels and is stored; docs/formats/store.md describes it. The agent
// builds and compresses a batch, and each store keeps its bytes as they are.

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/ids.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// A history's *head* is the stamp of its last record. The store enforces each rule below, and
// refuses a batch that breaks one (kStale, or kFenced if the record's epoch is behind the head's).
enum class RecordKind : std::uint8_t {
  // Changes. The stamp is the one after the head, and the epoch is not sealed.
  kWrite = 1,   // `offset`, and data.
  kZero = 2,    // `offset`, `length`.
  kResize = 3,  // `length` is the new size.
  // Moves the head by `length` sequence numbers, to the record's stamp, that changed nothing here.
  kSkip = 4,

  // The stamp is (epoch, 0), `length` the size, and `offset` the epoch of the previous writer. The
  // history must be sealed in that epoch, which a new one is in epoch zero.
  kBegin = 5,
  // The stamp is the head, and the epoch has no more changes.
  kSeal = 6,
  // The stamp is the head, and still was at `time`. A batch of ticks alone is not written at once.
  // Here and in kMark and kValid, `offset` and `length` are a ClockSetting.
  kTick = 7,
  // A tick that is durable when acknowledged.
  kMark = 8,
  // The stamp is the head. The wall clock went from `offset` (Unix nanoseconds) to `time`. A change
  // whose time runs backwards counts as a step too.
  kClockStep = 9,

  // Changes are missing. The head jumps to the stamp, which is at least the head and above the last
  // complete stamp; for a writer that died use a new epoch, or kLastSequence. `length` is the size
  // at that stamp, and the data is the reason, for people. A gap may follow a gap.
  kGap = 10,
  // In a gap only: bytes read from the live disk. The stamp, from the last kGap's up to the head,
  // places the copy: over everything so far up to that stamp, and beneath all higher stamps. So the
  // gap's stamp puts it beneath every change since, and the head's applies it in order.
  kCopy = 11,      // `offset`, and data.
  kCopyZero = 12,  // `offset`, `length`.
  // The stamp is the head, and the history now equals the disk as it was at `time`. Ends the gap.
  kValid = 13,
};

inline constexpr std::uint64_t kLastSequence = ~std::uint64_t{0};
inline constexpr std::size_t kRecordDataBytesMax = 4 * kMiB;
inline constexpr std::size_t kBatchDataBytesMax = 8 * kMiB;
inline constexpr std::size_t kBatchRecordsMax = 32 * kKiB;
inline constexpr std::size_t kResumeBytesMax = kKiB;
inline constexpr std::size_t kGapReasonBytesMax = 256;

// How a host's wall clock stood. Those from before and after a gap tell whether it was stepped.
struct ClockSetting {
  std::uint64_t boot = 0;  // Tells one boot of one host from all others. Zero if unknown.
  Duration offset{};       // Wall time less boot time.
};

// Offsets, lengths and sizes are multiples of 512.
struct Record {
  RecordKind kind{};
  Stamp stamp{};
  WallTime time{};  // For a change, when it was submitted. Unused in copies.
  std::uint64_t offset = 0;
  std::uint64_t length = 0;
  std::uint32_t data_bytes = 0;  // Set by the builder, as is `length` for kWrite and kCopy.
  friend bool operator==(const Record&, const Record&) = default;
};

// A piece of payload that is compressed and checked by itself, so that a small read stays small.
struct Piece {
  std::uint32_t stored_bytes = 0;  // Equal to `raw_bytes` if it is not compressed.
  std::uint32_t raw_bytes = 0;
  std::uint32_t crc32c = 0;  // Of the stored bytes.
  friend bool operator==(const Piece&, const Piece&) = default;
};
inline constexpr std::size_t kPieceBytesMax = 128 * kKiB;

// Appends `raw` to `out`, compressed if that is worth it. The same input gives the same bytes.
Piece PackPiece(Bytes raw, std::string& out);
// Checks `stored`, and fills `raw`, which has piece.raw_bytes. kCorrupt otherwise.
Status UnpackPiece(const Piece& piece, Bytes stored, MutableBytes raw);

class BatchBuilder {
 public:
  // Copies and compresses `data`. Requires !full().
  void Add(Record record, Bytes data = {});
  // Opaque to the store, which returns the last one that is not empty in StreamPosition.
  void SetResume(std::string resume) { resume_ = std::move(resume); }

  bool empty() const { return records_.empty(); }
  // Finish it before adding more. Finishing at 1 MiB or so keeps the newest point fresh.
  bool full() const {
    return records_.size() >= kBatchRecordsMax ||
           data_bytes_ + kRecordDataBytesMax > kBatchDataBytesMax;
  }
  std::size_t data_bytes() const { return data_bytes_; }
  // Leaves the builder empty.
  std::string Finish();

 private:
  void ClosePiece();

  std::vector<Record> records_;
  std::vector<Piece> pieces_;
  std::string payload_;
  std::string open_piece_;
  std::string resume_;
  std::size_t data_bytes_ = 0;
};

struct BatchHeader {
  static constexpr std::uint32_t kMagic = 0x424b5241;  // "ARKB"
  static constexpr std::uint16_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint32_t crc32c = 0;  // Of the rest of the header.
  std::uint16_t version = kVersion;
  std::uint16_t resume_bytes = 0;
  std::uint32_t records = 0;
  std::uint32_t pieces = 0;
  std::uint32_t payload_bytes = 0;
  Piece table{};  // The records, the pieces and the resume bytes. The payload follows it.

  std::size_t payload_position() const { return sizeof(BatchHeader) + table.stored_bytes; }
  std::size_t batch_bytes() const { return payload_position() + payload_bytes; }
};
static_assert(sizeof(BatchHeader) == 36);

// All of a batch but its payload: the records' data back to back, cut into the pieces.
struct Batch {
  BatchHeader header;
  std::vector<Record> records;
  std::vector<Piece> pieces;
  std::string resume;
};

// These take untrusted bytes, which start with the batch and may go on past it.
Result<BatchHeader> ParseBatchHeader(Bytes bytes);
// Needs only the bytes before the payload.
Result<Batch> ParseBatch(Bytes bytes);
// Checks the payload's checksums without decompressing it.
Status CheckPayload(const Batch& batch, Bytes bytes);
// The data of batch.records[index].
Result<std::string> RecordData(const Batch& batch, Bytes bytes, std::size_t index);

}  // namespace ark
