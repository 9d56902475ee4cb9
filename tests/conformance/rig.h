#pragma once

#include <functional>
#include <memory>

#include "client/backend.h"

namespace ark {

// What the conformance suite needs of a backend. Each program links one implementation.
class Rig {
 public:
  static constexpr std::uint32_t kShardBytes = 256 * kKiB;
  static std::unique_ptr<Rig> Create();
  // It outlives its devices.
  virtual ~Rig() = default;

  template <typename T>
  T Await(Task<T> task) {
    RunUntil([&task] { return !task.running(); });
    return task.Take();
  }

  virtual VolumeId NewVolume() = 0;
  virtual WriterEpoch NextEpoch(VolumeId volume) = 0;
  // When it returns, the space is free.
  virtual void Remove(VolumeId volume) = 0;
  // As in Backend. Each device stands for a process of its own.
  virtual std::unique_ptr<BlockDevice> Open(BackendOptions options) = 0;
  virtual Result<WritableDevice> OpenWriter(BackendOptions options) = 0;
  virtual Status Fence(VolumeId volume, WriterEpoch writer) = 0;

 private:
  virtual void RunUntil(const std::function<bool()>& done) = 0;
};

}  // namespace ark
