#include "proto/agent/ring.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cerrno>

#include "base/copy.h"

namespace ark {
namespace {

Error Malformed(std::string_view what) {
  return Error(ErrorCode::kInvalid, fmt::format("the ring holds {}", what));
}

}  // namespace

void RingMemory::Unmap::operator()(std::byte* memory) const { munmap(memory, bytes); }

Result<Fd> RingMemory::Create(std::uint64_t capacity) {
  Fd file(memfd_create("ark-ring", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  const RingHeader header;
  if (!file.valid() ||
      ftruncate(file.get(), static_cast<off_t>(kRingHeaderBytes + capacity)) != 0 ||
      pwrite(file.get(), &header, offsetof(RingHeader, version) + sizeof header.version, 0) < 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Error::FromErrno(errno, "creating a ring");
  }
  return file;
}

Result<RingMemory> RingMemory::Map(const Fd& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) return Error::FromErrno(errno, "inspecting a ring");
  const auto bytes = static_cast<std::size_t>(status.st_size);
  if (bytes <= kRingHeaderBytes) return Malformed("no room for records");
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (memory == MAP_FAILED) return Error::FromErrno(errno, "mapping a ring");
  RingMemory ring(memory, bytes);
  if (ring.header().magic != RingHeader::kMagic) return Malformed("the wrong magic number");
  if (ring.header().version != RingHeader::kVersion) {
    return Error(ErrorCode::kUnsupported,
                 fmt::format("the ring has version {}, and this libark knows only {}",
                             ring.header().version, RingHeader::kVersion));
  }
  return ring;
}

void RingMemory::CopyIn(std::uint64_t position, Bytes bytes) const {
  std::byte* const records = memory_.get() + kRingHeaderBytes;
  const std::size_t at = position % capacity();
  const std::size_t first = std::min(bytes.size(), capacity() - at);
  CopyBytes(bytes.first(first), records + at);
  CopyBytes(bytes.subspan(first), records);
}

void RingMemory::CopyOut(std::uint64_t position, MutableBytes bytes) const {
  const std::byte* const records = memory_.get() + kRingHeaderBytes;
  const std::size_t at = position % capacity();
  const std::size_t first = std::min(bytes.size(), capacity() - at);
  std::copy_n(records + at, first, bytes.data());
  std::copy_n(records, bytes.size() - first, bytes.data() + first);
  // Without this the compiler may read the shared bytes again in place of the copy.
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

void RingMemory::Discard() const {
  madvise(memory_.get() + kRingHeaderBytes, capacity(), MADV_REMOVE);
}

bool RingWriter::TryPush(const RingRecord& record, Bytes payload) {
  const std::uint64_t end = head_ + sizeof record + payload.size();
  if (end - tail_ > capacity()) tail_ = memory_.header().tail.load(std::memory_order_acquire);
  if (end - tail_ > capacity()) return false;
  memory_.CopyIn(head_, BytesOf(record));
  memory_.CopyIn(head_ + sizeof record, payload);
  head_ = end;
  memory_.header().head.store(head_);
  return true;
}

void RingWriter::SetWithheld(std::optional<BootTime> since) {
  memory_.header().withheld_since_ns.store(
      since ? std::max<std::int64_t>(since->time_since_epoch().count(), 1) : 0);
}

bool RingWriter::TakeDoorbell() {
  std::atomic<std::uint32_t>& wanted = memory_.header().wants_doorbell;
  return wanted.load() != 0 && wanted.exchange(0) != 0;
}

bool RingWriter::IsEmpty() const {
  return memory_.header().tail.load(std::memory_order_acquire) == head_;
}

bool RingWriter::Trim() {
  if (!IsEmpty()) return false;
  memory_.Discard();
  return true;
}

std::optional<BootTime> RingReader::Look() {
  // In this order, a change that moves into the ring meanwhile is seen twice rather than never.
  const std::int64_t withheld = memory_.header().withheld_since_ns.load();
  head_ = memory_.header().head.load();
  if (withheld == 0) return std::nullopt;
  return BootTime(Duration(std::max<std::int64_t>(withheld, 1)));
}

Result<std::optional<RingRecord>> RingReader::Next(Buffer& payload) {
  const std::uint64_t available = head_ - tail_;
  if (available == 0) return std::optional<RingRecord>();
  RingRecord record;
  if (available > memory_.capacity() || available < sizeof record) {
    return Malformed("an impossible head");
  }
  memory_.CopyOut(tail_, std::as_writable_bytes(std::span(&record, 1)));
  ARK_TRY(Check(record));
  if (record.payload_bytes() > available - sizeof record) return Malformed("part of a record");
  payload = Buffer::Allocate(record.payload_bytes());
  memory_.CopyOut(tail_ + sizeof record, payload.bytes());
  tail_ += sizeof record + payload.size();
  memory_.header().tail.store(tail_, std::memory_order_release);
  return std::optional(record);
}

Status RingReader::Check(const RingRecord& record) {
  if ((record.kind == RingKind::kStart) == sequence_.has_value()) {
    return Malformed("a misplaced start");
  }
  const bool skips = record.kind == RingKind::kOverflowed || record.kind == RingKind::kFailed;
  if (sequence_ &&
      (record.sequence <= *sequence_ || (!skips && record.sequence - 1 != *sequence_))) {
    return Malformed("a record out of sequence");
  }
  if (record.offset % kSectorBytes != 0 || record.length % kSectorBytes != 0) {
    return Malformed("a misaligned record");
  }
  if (record.kind == RingKind::kWrite || record.kind == RingKind::kZero) {
    if (record.length == 0 || record.length > size_ || record.offset > size_ - record.length ||
        record.payload_bytes() > kChangeBytesMax) {
      return Malformed("a change that is empty, too long or outside the volume");
    }
  } else if (skips || record.kind == RingKind::kStart || record.kind == RingKind::kResize) {
    if (record.length > kVolumeBytesMax) return Malformed("an impossible size");
    size_ = record.length;
  } else {
    return Malformed("a record of an unknown kind");
  }
  sequence_ = record.sequence;
  return {};
}

bool RingReader::Sleep() {
  memory_.header().wants_doorbell.store(1);
  return memory_.header().head.load() == tail_;
}

}  // namespace ark
