#pragma once

// Copies a disk's data, and not its holes, with many requests in flight. Import, export and restore
// are this with different ends.

#include <cstdint>
#include <functional>
#include <vector>

#include "base/loop.h"
#include "client/block_device.h"

namespace ark {

class CopySource {
 public:
  virtual ~CopySource() = default;
  // A positive multiple of 512.
  virtual std::uint64_t size() const = 0;
  // As BlockDevice::BlockStatus(). All but kData reads as zeros.
  virtual Task<Result<std::vector<Extent>>> Map(ByteRange range) = 0;
  virtual Task<Status> Read(std::uint64_t offset, MutableBytes into) = 0;
};

// Destroying one before Finish() abandons the copy.
class CopyTarget {
 public:
  virtual ~CopyTarget() = default;
  // The calls ascend and do not overlap. What they skip is to read as zeros.
  virtual Task<Status> Write(std::uint64_t offset, Buffer data) = 0;
  // Makes the copy complete and durable.
  virtual Task<Status> Finish() = 0;
};

// `Device` is a BlockDevice or a Volume.
template <typename Device>
class DeviceSource final : public CopySource {
 public:
  explicit DeviceSource(Device& device) : device_(device), size_(device.size()) {}
  std::uint64_t size() const override { return size_; }
  Task<Result<std::vector<Extent>>> Map(ByteRange range) override {
    return device_.BlockStatus(range);
  }
  Task<Status> Read(std::uint64_t offset, MutableBytes into) override {
    MemorySink sink(offset, into);
    co_return co_await device_.Read({offset, into.size()}, sink);
  }

 private:
  Device& device_;
  std::uint64_t size_;
};

struct CopyOptions {
  std::uint64_t bytes_per_second = 0;  // Zero for no limit.
  // Counts the bytes that have to be read.
  std::function<void(std::uint64_t done, std::uint64_t total)> progress{};
};

// How many bytes a copy would have to read.
Task<Result<std::uint64_t>> CountData(Loop& loop, CopySource& source);

// Returns how many bytes were written: blocks of zeros become holes too. The caller finishes the
// target.
Task<Result<std::uint64_t>> CopyData(Loop& loop, CopySource& source, CopyTarget& target,
                                     CopyOptions options);

}  // namespace ark
