#pragma once

// The gateway is one writer for each volume, however many connections write through it: from the
// first write of any until the last of those that wrote has left. Safe on any thread.

#include <condition_variable>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>

#include "frontends/nbdkit/disk.h"

namespace ark::gateway {

class Writers {
 public:
  // Sets `writer` to the disk that writes `own`'s volume, activating `own` if there is none.
  Outcome Join(const std::shared_ptr<Disk>& own, std::shared_ptr<Disk>& writer);
  // The last to leave seals the history and gives the volume up.
  void Leave(const std::shared_ptr<Disk>& writer);
  // A newer writer has fenced this one. Its connections go on failing, and new ones start afresh.
  void Retire(const std::shared_ptr<Disk>& writer);

 private:
  struct Entry {
    std::shared_ptr<Disk> disk;
    std::size_t connections = 0;  // Zero while it is being activated or deactivated.
  };

  std::mutex mutex_;
  std::condition_variable settled_;
  std::map<std::uint64_t, Entry> entries_;  // By volume id, since a name can pass to another.
};

}  // namespace ark::gateway
