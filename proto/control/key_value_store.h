#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/result.h"
#include "base/task.h"

namespace ark {

// What the manager needs of etcd. Every call is linearizable and ends within a few seconds. After
// kUnavailable or kTimedOut, or if its task is destroyed, a call may yet take effect, at any time.
//
// Used only on one loop's thread.
class KeyValueStore {
 public:
  using Revision = std::int64_t;
  using Lease = std::int64_t;

  // etcd's default limits on one transaction.
  static constexpr std::size_t kOperationsMax = 128;
  static constexpr std::size_t kTransactionBytesMax = 1'500'000;

  struct Entry {
    std::string key{};
    std::string value{};
    Revision modified = 0;
  };
  struct Guard {
    std::string key{};
    Revision modified = 0;  // Zero if the key must not exist.
  };
  struct Write {
    std::string key{};
    std::string value{};  // Empty deletes the key.
    Lease lease = 0;      // The key is deleted when this expires.
  };
  struct Transaction {
    std::vector<Guard> guards{};
    std::vector<Write> writes{};
  };

  virtual ~KeyValueStore() = default;

  // Every key that starts with `prefix`, in order, at one revision.
  virtual Task<Result<std::vector<Entry>>> List(std::string prefix) = 0;
  // kStale if a guard does not hold.
  virtual Task<Result<Revision>> Commit(Transaction transaction) = 0;
  virtual Task<Result<Lease>> GrantLease(Duration lifetime) = 0;
  // kNotFound if it has expired.
  virtual Task<Status> RenewLease(Lease lease) = 0;
  // Frees the values that were replaced before `revision`.
  virtual Task<Status> Compact(Revision revision) = 0;
};

template <typename T>
bool OutcomeUnknown(const Result<T>& result) {
  return result.Is(ErrorCode::kUnavailable) || result.Is(ErrorCode::kTimedOut);
}

}  // namespace ark
