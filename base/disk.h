#pragma once

#include <cstdint>
#include <span>

#include "base/buffer.h"
#include "base/result.h"
#include "base/task.h"

namespace ark {

// A device, or one thread's share of it. Offsets, lengths and memory are block-aligned. Calls may
// overlap and finish in any order. A cancelled call may still take effect; the disk keeps its
// buffers alive until then.
class Disk {
 public:
  virtual ~Disk() = default;
  virtual std::uint64_t size() const = 0;
  virtual Task<Status> Read(std::uint64_t offset, Buffer into) = 0;
  // Until a later Sync() completes, a power cut may keep any subset of the 512-byte sectors.
  virtual Task<Status> Write(std::uint64_t offset, std::span<const Buffer> parts) = 0;
  // Covers the writes that had completed when it was called, and no others.
  virtual Task<Status> Sync() = 0;
};

}  // namespace ark
