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

void Feed::Append(std::vector<std::string> batches, const Place& to) {
  Entry entry{.from = *tail_};
  for (std::string& batch : batches) {
    batch.shrink_to_fit();
    const std::size_t bytes = batch.size();
    entry.bytes += bytes;
    entry.parts.push_back(
        {.bytes = bytes, .batch = std::make_shared<const std::string>(std::move(batch))});
  }
  Push(std::move(entry), to);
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
  auto position = static_cast<off_t>(entry.position - spool_origin_);
  for (Part& part : entry.parts) {
    const auto bytes = static_cast<ssize_t>(part.bytes);
    if (pwrite(spool_.get(), part.batch->data(), part.bytes, position) != bytes) {
      return Error(ErrorCode::kIo, "the spool cannot be written");
    }
    position += bytes;
    part.crc32c = Crc32c(AsBytes(*part.batch));
    part.batch.reset();
  }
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

Result<SharedBatch> Feed::Load(std::uint64_t number, std::uint32_t lane) const {
  const Entry& entry = at(number);
  const Part& part = entry.parts[lane];
  if (part.batch) return part.batch;
  std::uint64_t position = entry.position - spool_origin_;
  for (std::uint32_t earlier = 0; earlier < lane; ++earlier) position += entry.parts[earlier].bytes;
  std::string batch(part.bytes, '\0');
  if (pread(spool_.get(), batch.data(), batch.size(), static_cast<off_t>(position)) < 0 ||
      Crc32c(AsBytes(batch)) != part.crc32c) {
    return Error(ErrorCode::kCorrupt, "the spool is damaged");
  }
  return std::make_shared<const std::string>(std::move(batch));
}

}  // namespace ark
