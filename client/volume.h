#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "base/ids.h"
#include "base/reactor.h"
#include "client/block_device.h"

namespace ark {

// The cluster folder: $ARK_DIR, or the default.
std::string DefaultArkDir();

// Names a writer across its own restarts.
struct Tenure {
  std::uint64_t id = 0;  // Zero for one that will not come back.
  bool resume = false;   // kFenced unless the volume's last writer had this id too.
};

// An open volume or point. Every call checks its arguments. It outlives its tasks.
class Volume {
 public:
  virtual ~Volume() = default;

  // Zero for a point.
  virtual VolumeId id() const = 0;
  virtual std::uint64_t size() const = 0;
  // For a point, the instant that its name resolved to.
  virtual std::optional<WallTime> point_time() const = 0;

  virtual Task<Status> Read(ByteRange range, ReadSink& sink) = 0;
  // Durable when it succeeds, so there is nothing to flush. `data` must not change afterwards.
  virtual Task<Status> Write(std::uint64_t offset, Buffer data) = 0;
  virtual Task<Status> Zero(ByteRange range) = 0;
  virtual Task<Status> Resize(std::uint64_t size) = 0;
  virtual Task<Result<std::vector<Extent>>> BlockStatus(ByteRange range) = 0;
  virtual Task<Result<std::uint64_t>> AllocatedBytes() = 0;

  // Becomes the one writer, and learns the current size. kBusy while another writer is alive.
  virtual Task<Status> Activate(Tenure tenure) = 0;
  // Waits for changes in flight, seals the history and lets go. Reads still work. Await it before
  // destroying an active volume, or its history has a gap to heal.
  virtual Task<Status> Deactivate() = 0;
};

struct OpenOptions {
  bool activate = false;
  // For imports and restores: changes wait for the history to keep up instead of leaving a gap, and
  // latency is not a guest's.
  bool bulk = false;
  Duration stall_limit{};  // See BackendOptions.
};

struct Listed {
  std::string name;
  WallTime time;
};

// libark's root object: the link to the host's agent, and the connections that its volumes share.
// Used by one thread at a time, the reactor's. It outlives its volumes.
class Client {
 public:
  // Nothing is contacted until it is needed.
  static std::unique_ptr<Client> Create(Reactor& reactor, const std::string& ark_dir);
  virtual ~Client() = default;

  // `name` is VOLUME or VOLUME@WHEN.
  virtual Task<Result<std::unique_ptr<Volume>>> Open(std::string name, OpenOptions options) = 0;
  virtual Task<Status> CreateVolume(std::string name, std::uint64_t size) = 0;
  // With the times of their creation.
  virtual Task<Result<std::vector<Listed>>> ListVolumes() = 0;
  virtual Task<Result<std::vector<Listed>>> ListSnapshots(std::string volume) = 0;
  virtual Task<Status> CreateSnapshot(std::string volume, std::string snapshot) = 0;
  virtual Task<Status> RemoveSnapshot(std::string volume, std::string snapshot) = 0;
};

}  // namespace ark
