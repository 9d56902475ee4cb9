#pragma once

// The snapshots that the listener has promised, and that the stores do not hold yet. Each is a file
// until they do, so it outlasts its guest and the listener. Safe on any thread.

#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "libvirt-hooks/cluster.h"

namespace ark::virt {

class Pins {
 public:
  // Carries on with those of an earlier listener.
  explicit Pins(std::string ark_dir);

  Status Owe(const Names& disks, const std::string& snapshot, WallTime time);
  // Returns once each that is owed has been tried, or after `limit`.
  void AwaitAttempt(Duration limit);

 private:
  void Run(const std::stop_token& stop);
  // Returns whether any is left.
  bool Attempt();

  const std::string ark_dir_;
  const std::string folder_;
  std::string last_failure_;  // Only for `thread_`.
  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::uint64_t owed_ = 0;   // Counts the calls of Owe().
  std::uint64_t tried_ = 0;  // What `owed_` was when the last finished attempt began.
  std::jthread thread_;
};

}  // namespace ark::virt
