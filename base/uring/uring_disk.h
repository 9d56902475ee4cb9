#pragma once

#include "base/disk.h"
#include "base/uring/device_file.h"
#include "base/uring/uring_reactor.h"

namespace ark {

// One range of a device, on one reactor. Both must outlive it.
class UringDisk final : public Disk {
 public:
  UringDisk(UringReactor& reactor, const DeviceFile& file, ByteRange range)
      : reactor_(reactor), file_(file), range_(range) {}

  std::uint64_t size() const override { return range_.length; }
  Task<Status> Read(std::uint64_t offset, Buffer into) override;
  Task<Status> Write(std::uint64_t offset, std::span<const Buffer> parts) override;
  Task<Status> Sync() override;

 private:
  // The offset in the file.
  std::uint64_t Locate(std::uint64_t offset, std::uint64_t bytes) const;

  UringReactor& reactor_;
  const DeviceFile& file_;
  ByteRange range_;
};

}  // namespace ark
