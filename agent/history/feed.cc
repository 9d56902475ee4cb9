#include "agent/history/feed.h"

#include <fcntl.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>

#include "base/codec.h"
#include "base/crc32c.h"
#include "base/log.h"

namespace ark {
namespace {

// About 10 MiB of entries, and hours of a trickle of writes.
constexpr std::size_t kEntriesMax = 64 * kKiB;
constexpr std::uint64_t kVolumesPerBudget = 4;

}  // namespace

void Feed::Append(std::string batch, const Place& to) {
  batch.shrink_to_fit();
  const std::size_t bytes = batch.size();
  Push({.from = *tail_,
        .bytes = bytes,
        .batch = std::make_shared<const std::string>(std::move(batch))},
       to);
}

void Feed::Jump(const Place& to, const char* reason) { Push({.from = to, .reason = reason}, to); }

void Feed::Push(Entry entry, const Place& to) {
  entry.position = std::exchange(appended_bytes_, appended_bytes_ + entry.bytes);
  entry.to = to;
  budget_.memory_bytes += entry.bytes;
  entries_.push_back(std::move(entry));
  tail_ = to;

  while (spilled_ < end() &&
         (BytesFrom(spilled_) > budget_.memory_bytes_max ||
          budget_.memory_bytes > kVolumesPerBudget * budget_.memory_bytes_max)) {
    if (const Status spilled = Spill(entries_[spilled_ - begin_]); spilled) {
      ++spilled_;
    } else {
      Log(LogLevel::kDebug, "{}", spilled.error().message());
      DropBefore(spilled_ + 1);
    }
  }
  while (entries_.size() > kEntriesMax ||
         BytesFrom(begin_) - BytesFrom(spilled_) > budget_.spool_bytes_max ||
         (begin_ < spilled_ && budget_.spool_bytes > kVolumesPerBudget * budget_.spool_bytes_max)) {
    DropBefore(begin_ + 1);
  }
}

Status Feed::Spill(Entry& entry) {
  if (entry.bytes == 0) return {};
  if (!spool_.valid()) {
    std::string path = budget_.spool_folder + "/spool.XXXXXX";
    spool_ = Fd(mkostemp(path.data(), O_CLOEXEC));
    if (!spool_.valid()) return Error::FromErrno(errno, "creating " + path);
    unlink(path.c_str());
    spool_origin_ = entry.position;
  }
  if (pwrite(spool_.get(), entry.batch->data(), entry.bytes,
             static_cast<off_t>(entry.position - spool_origin_)) !=
      static_cast<ssize_t>(entry.bytes)) {
    return Error(ErrorCode::kIo, "the spool cannot be written");
  }
  entry.crc32c = Crc32c(AsBytes(*entry.batch));
  entry.batch.reset();
  budget_.memory_bytes -= entry.bytes;
  budget_.spool_bytes += entry.bytes;
  return {};
}

void Feed::DropBefore(std::uint64_t number) {
  if (number <= begin_) return;
  for (; begin_ < number; ++begin_) {
    (begin_ < spilled_ ? budget_.spool_bytes : budget_.memory_bytes) -= entries_.front().bytes;
    entries_.pop_front();
  }
  spilled_ = std::max(spilled_, begin_);
  if (spilled_ == begin_) spool_ = {};
  if (spool_.valid()) {
    fallocate(spool_.get(), FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
              static_cast<off_t>(entries_.front().position - spool_origin_));
  }
}

Result<SharedBatch> Feed::Load(std::uint64_t number) const {
  const Entry& entry = at(number);
  if (entry.batch) return entry.batch;
  std::string batch(entry.bytes, '\0');
  if (pread(spool_.get(), batch.data(), batch.size(),
            static_cast<off_t>(entry.position - spool_origin_)) < 0 ||
      Crc32c(AsBytes(batch)) != entry.crc32c) {
    return Error(ErrorCode::kCorrupt, "the spool is damaged");
  }
  return std::make_shared<const std::string>(std::move(batch));
}

}  // namespace ark
