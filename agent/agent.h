#pragma once

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "agent/activity.h"
#include "agent/external_pools.h"
#include "agent/filler.h"
#include "agent/host.h"
#include "agent/idle_ticks.h"
#include "agent/local_volume.h"
#include "base/text/names.h"
#include "proto/control/manager_link.h"

namespace ark {

// Follows the manager's catalog, looks after the volumes that fall to this host, and reports on
// them. A volume falls to the agent of its writer; without one, to the agent that had the last, or
// if that is gone to one of the others.
class Agent {
 public:
  // `origin` tells it from another of its name. If one is running, the process ends.
  Agent(Host& host, std::string origin);
  // Serves other agents and `ark top`, which learn the address from the manager, and joins the
  // metrics. If it succeeds, the loop must run for as long as the process does.
  Status Listen(const std::string& address);

  // Looks after the volume for at least as long as the result is held.
  std::shared_ptr<LocalVolume> Adopt(const v1::VolumeRecord& record);
  // Whether it is the volume's current one, as far as this agent has heard.
  bool Honours(const Lease& lease) const;
  void SendHeartbeat();
  // Null if the catalog lacks it. Valid until the caller next waits.
  const v1::VolumeRecord* FindInCatalog(VolumeId volume) const;
  // As far as this agent can tell.
  bool HasLiveWriter(const v1::VolumeRecord& record) const;
  // Gives a lease back in the background.
  void Release(const Lease& lease);

  Task<Result<ProtectionReport>> Sync(std::string name, SyncMode mode, Duration limit);
  Task<Result<PointDescriptor>> Resolve(PointName point);
  // Whether the catalog calls the restored volume filled, now or within `limit`.
  Task<bool> AwaitFill(VolumeId volume, Duration limit);
  // Before exiting: sends the writers away, and gives the stores a moment to take all that they
  // have handed over. The next agent then goes on without a gap.
  Task<> Drain();
  // How Drain() sends them away.
  void OnDismissal(std::function<void()> dismiss) { dismiss_ = std::move(dismiss); }

 private:
  void OnCatalog(v1::Catalog catalog);
  void OnTick();
  std::string StewardOf(const v1::VolumeRecord& record) const;
  Task<Result<ProtectionReport>> SyncHere(v1::VolumeRecord record, SyncMode mode, Duration limit);
  Task<Result<ProtectionReport>> SyncThere(std::string agent, VolumeId volume, SyncMode mode,
                                           Duration limit);
  Task<> ServeSync(VolumeId volume, SyncMode mode, Duration limit,
                   std::function<void(Result<ProtectionReport>)> answer);
  Task<> ReleaseWriter(Lease lease);
  v1::agent::Activity Survey();
  // Blocks until the loop has done so. On any other thread.
  v1::agent::Activity AwaitSurvey();
  Task<> HandOver();

  Host& host_;
  std::string origin_;
  std::string address_;
  std::function<void()> dismiss_;
  v1::Catalog catalog_;
  WaitQueue catalog_changed_;
  std::map<VolumeId, std::shared_ptr<LocalVolume>> volumes_;
  IdleTicks idle_ticks_;
  Timer tick_;
  Timer report_;
  ExternalPools external_pools_{host_, [this] { SendHeartbeat(); }};
  TaskScope tasks_;
  std::unique_ptr<Filler> filler_;
  std::unique_ptr<RpcServer> server_;
  AgentLink link_;
  std::optional<MetricsSource> metrics_;
};

}  // namespace ark
