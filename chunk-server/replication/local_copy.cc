#include "chunk-server/replication/local_copy.h"

#include <algorithm>

#include "base/copy.h"
#include "base/log.h"

namespace ark {
namespace {

// Two seconds, counted in checks so that a process that was frozen does not blame its device.
constexpr Duration kCheckPeriod = 250ms;
constexpr int kChecksUntilStalled = 8;
// A few bad sectors are mended; a device that reads nothing any more has failed.
constexpr int kReadErrorsMax = 16;

// Covers what several primaries may have in flight before they hear that this server is full.
std::uint64_t ReserveOf(std::uint64_t capacity) {
  return std::max(capacity / 50, std::min(48 * kMiB, capacity / 4));
}

}  // namespace

class LocalCopy::Busy {
 public:
  Busy(LocalCopy& copy, Traffic& traffic) : traffic_(traffic) {
    ++traffic.in_flight;
    if (!copy.watchdog_.running()) copy.watchdog_.Start(kCheckPeriod);
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    --traffic_.in_flight;
    traffic_.checks_without_progress = 0;
  }

 private:
  Traffic& traffic_;
};

LocalCopy::LocalCopy(Loop& loop, Engine& engine, std::function<void()> on_trouble)
    : engine_(engine),
      on_trouble_(loop, std::move(on_trouble)),
      reserve_bytes_(ReserveOf(engine.capacity_bytes())),
      watchdog_(loop, [this] { CheckProgress(); }) {}

Task<Status> LocalCopy::Watched(Task<Status> change) {
  std::optional<Busy> busy;
  if (change.running()) busy.emplace(*this, changes_);
  Status outcome = co_await change;
  if (outcome || outcome.Is(ErrorCode::kNoSpace)) co_return outcome;
  Fail(outcome.error());
  // To a client this is a server that went away, not a request that failed.
  co_return Error(ErrorCode::kUnavailable, outcome.error().message());
}

// Not watched, as it may take minutes. If the device hangs, the next change shows it.
Task<Status> LocalCopy::RewriteMetadata() {
  Status outcome = co_await engine_.RewriteMetadata();
  if (!outcome) Fail(outcome.error());
  co_return outcome;
}

Task<Blocks> LocalCopy::Read(ShardKey key, std::uint32_t first_block, std::uint32_t block_count) {
  const Task<Result<Blocks>> reading = engine_.Read(key, first_block, block_count);
  // Taken now: should the read fail, the shard may have been freed by then, and must not pass for a
  // hole.
  Buffer infos = engine_.Describe(key, first_block, block_count);
  std::optional<Busy> busy;
  if (reading.running()) busy.emplace(*this, reads_);
  Result<Blocks> blocks = co_await reading;
  if (blocks) {
    if (!blocks->data.empty()) read_errors_in_a_row_ = 0;
    co_return std::move(*blocks);
  }
  Log(LogLevel::kWarning, "reading shard {} of volume {:x}: {}", key.index, key.volume.value,
      blocks.error().message());
  co_return co_await Salvage(key, first_block, std::move(infos));
}

// One bad sector must not cost its neighbours. Should a block change meanwhile, it fails its old
// checksum and is no worse than unreadable.
Task<Blocks> LocalCopy::Salvage(ShardKey key, std::uint32_t first_block, Buffer infos) {
  Blocks blocks{.infos = std::move(infos)};
  const auto count = std::ranges::count(blocks.info(), BlockState::kData, &BlockInfo::state);
  blocks.data = Buffer::Zeroed(static_cast<std::size_t>(count) * kBlockBytes);
  std::byte* next = blocks.data.data();
  for (std::uint32_t index = 0; index < blocks.info().size() && !failure_; ++index) {
    if (blocks.info()[index].state != BlockState::kData) continue;
    const Result<Blocks> one = co_await engine_.Read(key, first_block + index, 1);
    reads_.checks_without_progress = 0;
    if (one) CopyBytes(one->data.bytes(), next);
    next += kBlockBytes;
    read_errors_in_a_row_ = one ? 0 : read_errors_in_a_row_ + 1;
    if (read_errors_in_a_row_ >= kReadErrorsMax) Fail(one.error());
  }
  co_return blocks;
}

std::uint64_t LocalCopy::free_bytes() const {
  return capacity_bytes() - std::min(capacity_bytes(), engine_.used_bytes());
}

bool LocalCopy::HasRoomForRepair() const {
  return engine_.used_bytes() < engine_.capacity_bytes() - reserve_bytes_ / 4;
}

void LocalCopy::Fail(const Error& why) {
  if (failure_) return;
  Log(LogLevel::kError, "the device has failed: {}", why.message());
  failure_ = why.message();
  on_trouble_.Schedule();
}

void LocalCopy::CheckProgress() {
  bool stalled = false;
  for (Traffic* traffic : {&reads_, &changes_}) {
    if (traffic->in_flight == 0) continue;
    watchdog_.Start(kCheckPeriod);
    stalled = ++traffic->checks_without_progress > kChecksUntilStalled || stalled;
  }
  if (std::exchange(stalled_, stalled) == stalled) return;
  Log(LogLevel::kWarning, "the device {}", stalled ? "hangs" : "answers again");
  on_trouble_.Schedule();
}

}  // namespace ark
