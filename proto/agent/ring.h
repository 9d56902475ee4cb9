#pragma once

// The shared memory through which a writer's tee hands finished changes to the agent; see
// docs/formats/ring.md. A ring belongs to one volume and one writer epoch, both chosen by the
// agent, so nothing in it can name another.

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "base/buffer.h"
#include "base/clock.h"
#include "base/fd.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// A longer write becomes several changes.
inline constexpr std::uint64_t kChangeBytesMax = kMiB;
inline constexpr std::uint64_t kRingHeaderBytes = 4 * kKiB;

enum class RingKind : std::uint32_t {
  // First in every ring: changes up to `sequence` have finished, older writers are fenced, and the
  // volume has `length` bytes.
  kStart = 1,
  kWrite = 2,  // Followed by `length` bytes.
  kZero = 3,
  kResize = 4,  // To `length` bytes.
  // Like kStart, after changes that did not fit or that failed. They are not in the ring.
  kOverflowed = 5,
  kFailed = 6,
};

struct RingRecord {
  RingKind kind{};
  std::uint32_t reserved_zero = 0;
  std::uint64_t sequence = 0;
  std::int64_t submitted_ns = 0;  // CLOCK_BOOTTIME.
  std::uint64_t offset = 0;
  std::uint64_t length = 0;

  BootTime submitted() const { return BootTime(Duration(submitted_ns)); }
  std::uint64_t payload_bytes() const { return kind == RingKind::kWrite ? length : 0; }
};
static_assert(sizeof(RingRecord) == 40);

struct RingHeader {
  static constexpr std::uint32_t kMagic = 0x524b5241;  // "ARKR"
  static constexpr std::uint32_t kVersion = 1;

  std::uint32_t magic = kMagic;
  std::uint32_t version = kVersion;
  // The writer's. `head` and `tail` count bytes since the ring was made.
  alignas(64) std::atomic<std::uint64_t> head = 0;
  // When the oldest change that is not in the ring was submitted, or zero if there is none.
  std::atomic<std::int64_t> withheld_since_ns = 0;
  // The reader's.
  alignas(64) std::atomic<std::uint64_t> tail = 0;
  alignas(64) std::atomic<std::uint32_t> wants_doorbell = 0;
};
static_assert(offsetof(RingHeader, head) == 64 && offsetof(RingHeader, tail) == 128 &&
              offsetof(RingHeader, wants_doorbell) == 192);

// One mapping of a ring.
class RingMemory {
 public:
  // A memfd whose size is sealed, so that its other user cannot make this one fault.
  static Result<Fd> Create(std::uint64_t capacity);
  static Result<RingMemory> Map(const Fd& file);

  RingHeader& header() const { return *reinterpret_cast<RingHeader*>(memory_.get()); }
  std::uint64_t capacity() const { return memory_.get_deleter().bytes - kRingHeaderBytes; }
  void CopyIn(std::uint64_t position, Bytes bytes) const;
  void CopyOut(std::uint64_t position, MutableBytes bytes) const;
  // Gives the pages of the records back to the kernel.
  void Discard() const;

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* memory) const;
  };
  RingMemory(void* memory, std::size_t bytes) : memory_(static_cast<std::byte*>(memory), {bytes}) {}

  std::unique_ptr<std::byte, Unmap> memory_;
};

class RingWriter {
 public:
  explicit RingWriter(RingMemory memory) : memory_(std::move(memory)) {}
  RingWriter(const RingWriter&) = delete;
  RingWriter& operator=(const RingWriter&) = delete;
  ~RingWriter() = default;

  // False if there is no room.
  bool TryPush(const RingRecord& record, Bytes payload = {});
  // Set before a change leaves for the chunk servers, and moved on after its record is pushed.
  void SetWithheld(std::optional<BootTime> since);
  // True once after each time that the reader went to sleep.
  bool TakeDoorbell();
  bool IsEmpty() const;
  // Frees the memory of an empty ring; false if it is not empty.
  bool Trim();
  std::uint64_t pushed_bytes() const { return head_; }
  std::uint64_t capacity() const { return memory_.capacity(); }

 private:
  RingMemory memory_;
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;  // As last seen; looking costs a cache miss.
};

// Trusts nothing in the shared memory: every value is copied out once, and checked afterwards.
// What it returns is a well-formed history. After an error the ring must be dropped.
class RingReader {
 public:
  explicit RingReader(RingMemory memory) : memory_(std::move(memory)) {}

  // Fixes how far Next() will read. Returns when the oldest change beyond that was submitted, if
  // there is any; changes that follow it leave for the chunk servers only after this call began.
  std::optional<BootTime> Look();
  // Nothing once it has read as far as Look() saw.
  Result<std::optional<RingRecord>> Next(Buffer& payload);
  // Asks for the doorbell. False if a record arrived first.
  bool Sleep();

 private:
  Status Check(const RingRecord& record);

  RingMemory memory_;
  std::uint64_t head_ = 0;
  std::uint64_t tail_ = 0;
  std::optional<std::uint64_t> sequence_;
  std::uint64_t size_ = 0;
};

}  // namespace ark
