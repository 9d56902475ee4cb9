#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "base/loop.h"
#include "manager/manager.h"
#include "manager/records.h"
#include "manager/server_health.h"
#include "manager/upkeep.h"

namespace ark {

// An agent or a store, as this leader knows it.
template <typename Heartbeat>
struct Presence {
  std::optional<Heartbeat> heartbeat{};
  BootTime heard{};  // Or when the leader began to listen.
  bool up = false;
  bool presumed_alive = true;  // Not yet silent for kAgentGrace.
  std::uint64_t probe = 0;     // The last that an agent was asked to answer.
};

// An agent that is silent for this long no longer speaks for its writers.
inline constexpr Duration kAgentGrace = 10s;

// One term of leadership. Changes are made one at a time, each computed from the records that the
// last one left, and guarded in etcd by the term and by the head that they were computed from.
class Leader {
 public:
  using Agents = std::map<std::string, Presence<v1::AgentHeartbeat>>;
  using Stores = std::map<std::uint32_t, Presence<v1::StoreHeartbeat>>;
  // Runs when its turn comes, perhaps after its caller has gone, so it owns what it uses. If it
  // fails, nothing is written.
  template <typename Response>
  using Edit = std::function<Result<Response>(const Leader&, Change&)>;

  Leader(Loop& loop, KeyValueStore& store, const ManagerOptions& options,
         KeyValueStore::Revision term, Records records, std::function<void()> on_change);

  // Fails once it has resigned.
  const Status& standing() const { return standing_; }
  bool ready() const { return state_ != nullptr; }
  // Past this, another manager may lead: it answers nobody, and so blames nobody.
  BootTime lease_ends() const { return lease_ends_; }
  void set_lease_ends(BootTime when) { lease_ends_ = when; }
  void Resign(const Error& why);
  Task<> AwaitResignation(Duration limit) { return resigned_.WaitFor(limit); }

  // A request id that was carried out before gets the same response again.
  template <typename Response>
  Task<Result<Response>> Mutate(std::uint64_t request_id, Edit<Response> edit) {
    return Parse<Response>(Submit(
        request_id,
        [edit = std::move(edit)](const Leader& leader, Change& change) -> Result<std::string> {
          ARK_ASSIGN(const Response response, edit(leader, change));
          return response.SerializeAsString();
        }));
  }
  // Asks the holder's agent afresh: kBusy if the writer is alive, kBehind if it is too soon to say.
  Task<Status> CheckWriterGone(v1::VolumeRecord volume);
  // By what its agent last said.
  bool WriterSeemsAlive(const v1::VolumeRecord& volume) const;

  Status Report(const ServerReport& report);
  Status Report(const v1::AgentHeartbeat& heartbeat);
  Status Report(const v1::StoreHeartbeat& heartbeat);
  void ConnectionLost(ServerId server, std::uint64_t incarnation);
  void AgentLost(const std::string& agent);
  void StoreLost(std::uint32_t store);

  KeyValueStore::Revision term() const { return term_; }
  const ManagerOptions& options() const { return options_; }
  const Records& records() const { return records_; }
  const std::shared_ptr<const ClusterState>& state() const { return state_; }
  const ServerHealth& health() const { return health_; }
  const Upkeep& upkeep() const { return upkeep_; }
  const Agents& agents() const { return agents_; }
  const Stores& stores() const { return stores_; }
  BootTime Now() const { return loop_.Now(); }
  // Unix nanoseconds, never zero.
  std::int64_t WallNs() const;
  // Whoever has not yet reported this revision may have work to do that it does not know of.
  std::uint64_t work_revision() const { return work_revision_; }
  BootTime map_changed() const { return map_changed_; }
  // Whether something has happened that the map may not reflect yet.
  bool upkeep_pending() const { return upkeep_due_ || upkeep_running_ || upkeep_timer_.running(); }

 private:
  struct Job {
    std::uint64_t request_id;
    Edit<std::string> edit;
    std::optional<Result<std::string>> outcome{};
  };

  template <typename Response>
  static Task<Result<Response>> Parse(Task<Result<std::string>> submitted) {
    ARK_CO_ASSIGN(const std::string bytes, co_await submitted);
    Response response;
    if (!response.ParseFromString(bytes)) {
      co_return Error(ErrorCode::kInvalid, "the request's id was used for another request");
    }
    co_return response;
  }
  Task<Result<std::string>> Submit(std::uint64_t request_id, Edit<std::string> edit);
  Task<> Work();
  Task<Result<std::string>> Perform(const Job& job);
  Task<Status> Commit(Change& change);
  Task<Result<KeyValueStore::Revision>> Send(const KeyValueStore::Transaction& transaction);
  Task<> Compact(KeyValueStore::Revision revision);
  void Publish();
  void Tick();
  void ForgiveIfDeaf();
  void RequestUpkeep();

  Loop& loop_;
  KeyValueStore& store_;
  const ManagerOptions options_;
  const KeyValueStore::Revision term_;
  const std::function<void()> on_change_;
  Status standing_;
  BootTime lease_ends_;

  Records records_;
  std::shared_ptr<const ClusterState> state_;
  std::uint64_t work_revision_ = 0;
  std::uint64_t homes_digest_ = 0;
  BootTime map_changed_;
  std::size_t uncompacted_bytes_ = 0;

  ServerHealth health_;
  Agents agents_;
  Stores stores_;
  std::uint64_t last_probe_;
  BootTime last_tick_;

  Upkeep upkeep_;
  bool upkeep_due_ = true;
  bool upkeep_running_ = false;
  std::deque<std::shared_ptr<Job>> jobs_;
  WaitQueue has_work_;
  WaitQueue job_done_;
  WaitQueue agent_heard_;
  WaitQueue resigned_;
  Timer tick_;
  Timer upkeep_timer_;
  TaskScope tasks_;
};

// The whole of a call that is one edit.
template <typename Request, typename Response>
Task<Result<Response>> Mutate(Result<std::shared_ptr<Leader>> leader, Request request,
                              Result<Response> (*edit)(const Request&, const Leader&, Change&)) {
  if (!leader) co_return leader.error();
  const Leader::Edit<Response> bound = std::bind_front(edit, request);
  co_return co_await (*leader)->Mutate(request.request_id(), bound);
}

}  // namespace ark
