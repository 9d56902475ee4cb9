#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "base/clock.h"
#include "client/block_device.h"

namespace ark {

struct BackendOptions {
  VolumeId volume{};
  std::uint64_t size = 0;
  WriterEpoch writer{};     // Zero for a reader.
  bool has_parent = false;  // Absent blocks do not read as zeros.
  // Whether its latency is a guest's, which repair must respect.
  bool guest = true;
  // How long a request may go unserved before it fails with kTimedOut. Zero is for ever, as a guest
  // wants. A change that timed out might still arrive, so every later change fails too.
  Duration stall_limit{};
};

struct WritableDevice {
  std::unique_ptr<BlockDevice> device;
  // Promises that no change follows, which spares the next writer a fence. It is prompt, and is
  // called while the device exists. May be empty.
  std::function<Task<>()> retire{};
};

// How a pool outside Ark is doing.
struct PoolReport {
  std::string trouble{};  // In that system's words.
  bool degraded = false;  // The trouble is more than a warning.
  std::uint64_t stored_bytes = 0;
  std::uint64_t available_bytes = 0;
};

// How a process without the host's credentials comes by the result of Backend::Admit().
using AskAccess = std::function<Task<Result<std::string>>(VolumeId, WriterEpoch)>;

// Where one pool keeps its volumes' present. It outlives its tasks, but its devices may outlive it.
// A `limit` is on each wait for the storage, and ends in kTimedOut.
class Backend {
 public:
  virtual ~Backend() = default;

  // For reading and filling. It contacts nobody yet.
  virtual std::unique_ptr<BlockDevice> Open(BackendOptions options) = 0;
  // Fences the writers before `options.writer` first.
  virtual Task<Result<WritableDevice>> OpenWriter(BackendOptions options, Duration limit) = 0;

  // The rest needs the host's credentials.

  // When it succeeds, no change of a writer before `writer` is under way or can be accepted.
  virtual Task<Status> Fence(VolumeId volume, WriterEpoch writer, Duration limit) = 0;
  // The secret with which another process opens this volume alone: for reading if `writer` is zero.
  virtual Task<Result<std::string>> Admit(VolumeId volume, WriterEpoch writer, Duration limit) = 0;
  // Gives back the space of a volume that the manager has removed. It may be repeated.
  virtual Task<Status> Free(VolumeId volume, Duration limit) = 0;
  virtual Task<Result<PoolReport>> Inspect(Duration limit) = 0;
};

}  // namespace ark
