#pragma once

// What the libvirt integration asks of a cluster. Every call blocks, for a bounded time.

#include <ark/ark.h>

#include <memory>
#include <string>
#include <vector>

#include "base/clock.h"
#include "base/result.h"

namespace ark::virt {

using Names = std::vector<std::string>;

// An open volume or point, with a client of its own.
class OpenDisk {
 public:
  enum class Mode : std::uint8_t { kRead, kWrite };
  static Result<std::unique_ptr<OpenDisk>> Open(const std::string& ark_dir, const std::string& name,
                                                Mode mode);
  OpenDisk() = default;
  OpenDisk(const OpenDisk&) = delete;
  OpenDisk& operator=(const OpenDisk&) = delete;
  ~OpenDisk();

  std::uint64_t size() const { return ark_size(volume_); }
  Result<std::string> Read(std::uint64_t offset, std::size_t length);
  Status Write(std::uint64_t offset, std::string bytes);
  // Of a point.
  WallTime time() const;

 private:
  Status Check(int result) const;

  ark_client* client_ = nullptr;
  ark_volume* volume_ = nullptr;
};

// The instant of VOLUME@WHEN, if it can be restored.
Result<WallTime> ResolvePoint(const std::string& ark_dir, const std::string& point);
Status CreateVolume(const std::string& ark_dir, const std::string& name, std::uint64_t size);
// Whether the cluster has a writer on record for the volume. kNotFound if there is no such volume.
Result<bool> HasWriter(const std::string& ark_dir, const std::string& name);

// Makes `disks` a group, which `former` disks leave, and returns its name. A group that holds only
// this guest's disks keeps its name; a new one is `wanted`, or else `wanted` with ".group".
Result<std::string> Regroup(const std::string& ark_dir, const std::string& wanted,
                            const Names& disks, const Names& former);

// Waits until the stores hold all that was written, and so can keep a point of the present.
Status SyncDisks(const std::string& ark_dir, const Names& disks, Duration limit);
bool HasSnapshot(const std::string& ark_dir, const Names& disks, const std::string& snapshot);
// Names an instant on all of the disks or on none. Repeating it is harmless.
Status PinSnapshot(const std::string& ark_dir, const Names& disks, const std::string& snapshot,
                   WallTime time, Duration limit);
// In whole microseconds, as snapshots need.
WallTime Present();

}  // namespace ark::virt
