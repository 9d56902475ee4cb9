#include "client/chunk/retry.h"

#include <fmt/core.h>

namespace ark {
namespace {
// Damage on the way does not repeat; damage that every replica shares does.
constexpr int kCorruptionsMax = 3;
}  // namespace

Task<Status> Retry::After(Error failure) {
  const ErrorCode code = failure.code();
  const bool passing = code == ErrorCode::kUnavailable || code == ErrorCode::kStale ||
                       code == ErrorCode::kBehind ||
                       (code == ErrorCode::kCorrupt && ++corruptions_ < kCorruptionsMax);
  if (!passing) co_return failure;
  if (limit_ != Duration::zero() && elapsed() >= limit_) {
    co_return Error(
        ErrorCode::kTimedOut,
        fmt::format("the chunk servers did not serve within {} s ({}); see 'ark status'",
                    limit_ / 1s, failure.message()));
  }
  co_await client_.AwaitRetry(map_version_, attempts_++);
  map_version_ = client_.map().version;
  co_return {};
}

}  // namespace ark
