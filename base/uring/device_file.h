#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "base/buffer.h"
#include "base/fd.h"
#include "base/result.h"
#include "base/units.h"

namespace ark {

// An open block device or regular file. Its methods block, and are safe on any thread.
struct DeviceFile {
  // With O_DIRECT wherever that is possible. A block device that is mounted is kBusy.
  static Result<DeviceFile> Open(const std::string& path);

  // Everything is block-aligned.
  Result<Buffer> Read(ByteRange range) const;
  Status Write(std::uint64_t offset, const Buffer& data) const;
  Status WriteZeros(ByteRange range) const;
  Status Sync() const;
  // The parts of a regular file that were never written, in order. They read as zeros.
  std::vector<ByteRange> Unwritten(ByteRange range) const;

  Fd fd;
  std::uint64_t size = 0;
  bool regular = false;
  bool in_memory = false;   // On tmpfs: no call has a device to wait for.
  bool needs_flush = true;  // Unless a block device reports that it has no volatile cache.
};

}  // namespace ark
