#include "agent/history/shared_reads.h"

#include <algorithm>

namespace ark {
namespace {

// A home that is further behind the other than this reads for itself.
constexpr std::uint64_t kUnclaimedBytesMax = 16 * kMiB;
constexpr std::size_t kUnclaimedMax = 1024;

}  // namespace

struct SharedReads::Reading {
  Reading(Loop& loop, ByteRange where, Stamp after) : range(where), finished(after), ended(loop) {}
  ByteRange range;
  Stamp finished;
  bool running = true;
  Buffer data;  // Stays empty if the read fails or is cancelled.
  WaitQueue ended;
};

Task<Result<Buffer>> SharedReads::Read(BlockDevice& disk, ByteRange range, Stamp head,
                                       Stamp finished) {
  const auto found = std::ranges::find_if(unclaimed_, [&](const auto& other) {
    return other->range == range && other->finished >= head;
  });
  if (found != unclaimed_.end()) {
    const std::shared_ptr<Reading> other = std::move(*found);
    unclaimed_.erase(found);
    unclaimed_bytes_ -= range.length;
    while (other->running) co_await other->ended.Wait();
    if (!other->data.empty()) co_return other->data;
  }

  const auto own = std::make_shared<Reading>(loop_, range, finished);
  const auto end = [](Reading* reading) {
    reading->running = false;
    reading->ended.WakeAll();
  };
  const std::unique_ptr<Reading, decltype(end)> ending(own.get(), end);
  unclaimed_.push_back(own);
  unclaimed_bytes_ += range.length;
  while (unclaimed_bytes_ > kUnclaimedBytesMax || unclaimed_.size() > kUnclaimedMax) {
    unclaimed_bytes_ -= unclaimed_.front()->range.length;
    unclaimed_.pop_front();
  }
  const Buffer data = Buffer::Allocate(range.length);
  MemorySink sink(range.offset, data.bytes());
  ARK_CO_TRY(co_await disk.Read(range, sink));
  own->data = data;
  co_return data;
}

void SharedReads::Clear() {
  unclaimed_.clear();
  unclaimed_bytes_ = 0;
}

}  // namespace ark
