#pragma once

#include <cstdint>
#include <deque>
#include <future>
#include <string>

#include "base/buffer.h"
#include "base/fd.h"
#include "base/result.h"

namespace ark {

// Writes parts of a file or block device that do not overlap. Large parts go past the page cache,
// several at a time: copying them there would cost more CPU than all the rest of an export, and
// push out what the host needs. A failure may be reported by a later call.
class ImageWriter {
 public:
  // `fd` outlives the writer. `path` is for messages.
  ImageWriter(int fd, std::string path);

  Status Write(std::uint64_t offset, Buffer data);
  // Waits for the writes so far. They still need an fsync.
  Status Drain() { return AwaitAllBut(0); }

 private:
  struct Pending {
    Buffer data;
    std::future<Status> written;  // Last, so that it is waited for before its buffer goes.
  };

  Status AwaitAllBut(std::size_t count);

  int fd_;
  std::string path_;
  Fd direct_;  // Not valid if the filesystem has no direct IO.
  std::deque<Pending> pending_;
};

}  // namespace ark
