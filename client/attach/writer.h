#pragma once

#include <memory>
#include <optional>
#include <string>

#include "base/reactor.h"
#include "client/attach/meter.h"
#include "client/attach/tee.h"
#include "client/attach/throttle.h"
#include "client/backends/backends.h"
#include "client/volume.h"
#include "proto/agent/messages.h"
#include "proto/agent/socket.h"

namespace ark {

// Longer than the manager waits for the silent agent of a volume's holder.
inline constexpr Duration kAgentCallLimit = 25s;

std::unique_ptr<BlockDevice> OpenForReading(Reactor& reactor, const std::string& ark_dir,
                                            ClusterClient& cluster, const VolumeInfo& info,
                                            const OpenOptions& options);

// One writer epoch of one volume: its lease, its tee, and a connection to the agent that mends
// itself. Changes need no agent, so they go on while it is away.
class Writer {
 public:
  // `throttle` is given the volume's limits whenever they change, and `meter` each agent's page.
  Writer(Reactor& reactor, std::string ark_dir, ClusterClient& cluster, Throttle& throttle,
         Meter& meter, OpenOptions options);
  Writer(const Writer&) = delete;
  Writer& operator=(const Writer&) = delete;
  ~Writer() = default;

  // Takes a lease and fences older writers. Nothing else may be called unless it succeeds.
  Task<Status> Start(VolumeId volume, Tenure tenure);
  // Seals the history and gives the lease back, as far as that can be done promptly.
  Task<> Stop();

  const VolumeInfo& info() const { return info_; }
  const std::shared_ptr<BlockDevice>& device() const { return device_; }
  Tee& tee() { return *tee_; }
  Task<Status> Resize(std::uint64_t size);
  // The agent has said that the lease is void.
  const std::optional<Error>& revoked() const { return revoked_; }

 private:
  // Connects, and takes or resumes the lease.
  Task<Status> Greet();
  Task<Status> FollowSettings();
  Task<Status> AskForMeter();
  Task<> StayConnected();
  Task<Status> RecordSize(std::uint64_t size);
  void OnRequest(const AgentHeader& request, std::string_view body);

  Reactor& reactor_;
  std::string ark_dir_;
  ClusterClient& cluster_;
  Throttle& throttle_;
  Meter& meter_;
  OpenOptions options_;
  Tenure tenure_;
  VolumeInfo info_;
  std::optional<Settings> pushed_settings_;  // Newer than any in a reply.
  std::optional<Error> revoked_;
  Fd lock_;  // While it is open, even a restarted agent knows that this writer lives.
  Keyring::Hold ticket_;
  std::optional<AgentSocket> socket_;
  bool greeted_ = false;
  bool wants_meter_ = false;
  std::shared_ptr<BlockDevice> device_;
  std::function<Task<>()> retire_;  // Of `device_`.
  std::optional<Tee> tee_;
  WaitQueue news_;
  Task<> connection_;
};

}  // namespace ark
